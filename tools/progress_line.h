#pragma once

#include "graft/ir/support/progress.h"

namespace graft::tools {

// Shows long tasks on a line of stderr that is erased when they end. It shows
// nothing unless that is a terminal.
ProgressListener::Report ProgressLine();

}  // namespace graft::tools

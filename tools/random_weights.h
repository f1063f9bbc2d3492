// What --random-weights makes up.
#pragma once

#include "graft/tools/commands.h"

namespace graft::tools {

// Null without that flag.
StandIn StandInFor(const Arguments& arguments);

}  // namespace graft::tools

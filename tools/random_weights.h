// What --random-weights makes up.
#pragma once

#include "graft/tools/commands.h"

namespace graft::tools {

// Null without that flag.
StandIn StandInFor(const Arguments& arguments);

// Rounding made-up weights would take minutes on a large model, so packed
// matrices of one shape become copies of the first.
void RepeatPackedWeights(Graph& graph);

}  // namespace graft::tools

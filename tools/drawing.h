#pragma once

#include <string>

#include "graft/ir/graph.h"

namespace graft::tools {

// The graph in Graphviz's DOT language. A Branch is a box around a box for each
// arm, and an arm that some phase selects is bold.
std::string Draw(const Graph& graph);

}  // namespace graft::tools

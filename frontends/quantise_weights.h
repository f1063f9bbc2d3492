// Quantises the weights of a float model.
#pragma once

#include <string_view>

#include "graft/ir/graph.h"

namespace graft {

// `format` is "int8", "fp8", "int4", or "int4:N" for groups of N rather than
// 128. The weights are rounded when they are first read, so those of a model
// that LoadGenerativeModel converts are never all in memory as floats. A model
// that has quantised weights already is refused.
absl::StatusOr<Graph> QuantiseWeights(const Graph& graph,
                                      std::string_view format);

}  // namespace graft

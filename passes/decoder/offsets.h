// A decoder that is told where its tokens are, and slices by that.
#pragma once

#include <set>
#include <string>

#include "graft/ir/graph.h"

namespace graft {

// Puts the columns of a call's tokens in place of an input: all of them if its
// last extent is `added`, and else the first.
absl::StatusOr<Graph> WithColumnsFor(const Graph& graph,
                                     const std::string& input,
                                     const Dim& added);

// Removes each measure of the body whose number follows from the sizes of a
// call. That may give a meaning to any symbol but the `kept` ones.
absl::StatusOr<Graph> SettleMeasures(const Graph& graph,
                                     const std::set<std::string>& kept);

// Drops the limits that ONNX puts on slices, where they cannot apply to a
// sequence of up to `room` tokens.
absl::StatusOr<Graph> WithoutClamps(const Graph& graph, int64_t room);

}  // namespace graft

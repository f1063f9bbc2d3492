// The state of a graph that a C caller builds.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "graft/c_builder.h"
#include "graft/ir/folding_builder.h"

struct graft_builder {  // NOLINT(readability-identifier-naming)
  explicit graft_builder(const graft::SymbolRanges& ranges)
      : nodes(ranges), symbols(ranges) {}

  graft::FoldingBuilder nodes;
  graft::SymbolRanges symbols;
  absl::flat_hash_set<std::string> input_names;
  std::vector<std::string> output_names;
  std::vector<graft::Value> outputs;
};

namespace graft::c {

graft_value NumberOf(Value value);
absl::StatusOr<Value> ValueOf(const graft_builder& builder, graft_value number);

// What the outputs need.
struct Built {
  Graph graph;
  std::vector<int> origins;  // For each node, its place in the builder.
};

absl::StatusOr<Built> Snapshot(const graft_builder& builder);

}  // namespace graft::c

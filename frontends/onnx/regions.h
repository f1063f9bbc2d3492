// Writes the regions of `if` and `loop` ops.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// One round of writing a region.
class RegionWriter {
 public:
  RegionWriter(NodeContext& outer, SizeSolver& solver);

  // It adds to the region, and has the outer node's attributes but no inputs.
  NodeContext& context() { return context_; }
  // A value of the outer context, within the region.
  Value Capture(Value outer);
  // Those that have become the last parameters.
  const std::vector<Value>& captured() const { return captured_; }

  // The region checks what it has assumed of the outer sizes.
  absl::StatusOr<Region> Finish(std::vector<Value> results);

 private:
  std::optional<Value> Rebuild(Value outer, int depth);

  NodeContext& outer_;
  FoldingBuilder builder_;
  NodeContext context_;
  std::vector<Value> captured_;
  std::map<Value, Value> copies_;
};

struct WrittenRegion {
  Region region;
  std::vector<Value> captured;
  SizeSolver solver;
};

using Values = absl::StatusOr<std::vector<Value>>;

// Calls `write` for the region's results, until it learns nothing new.
absl::StatusOr<WrittenRegion> WriteRegion(
    NodeContext& c, const std::function<Values(RegionWriter&)>& write);

// The results of an `if`, whose regions the solver has taken note of. An extent
// that its regions disagree on is a new symbol.
Values AddIf(NodeContext& c, Value condition, const WrittenRegion& then,
             const WrittenRegion& otherwise);

// What an iteration gives.
struct Yield {
  std::vector<Value> carried;
  std::vector<Value> pieces;  // Each is joined with the others on axis 0.
  Value goes_on;              // A bool scalar. Invalid means true.
};

using LoopBody = std::function<absl::StatusOr<Yield>(
    RegionWriter& body, const Dim& index, const std::vector<Value>& carried)>;

// The last carried values, then the joined pieces. `count` is an i64 scalar,
// and `condition` a bool one; either may be invalid. `body` may be called
// several times, to find out which extents change.
Values AddLoop(NodeContext& c, Value count, Value condition,
               const std::vector<Value>& initial, const LoopBody& body);

}  // namespace graft::onnx

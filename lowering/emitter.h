// Gives a graph's values their memory, and collects the instructions.
#pragma once

#include <map>

#include "graft/lowering/lowering.h"

namespace graft {

View Place(const Placement& placement, const Type& type);

// What concerns a node is of the current one.
class Emitter {
 public:
  const Node& node() const { return *node_; }
  const View& ViewOf(Value value) const {
    return views_[value.node][value.index];
  }
  const View& Operand(size_t i) const { return ViewOf(node_->operands[i]); }
  const Type& ResultType() const { return node_->types[0]; }

  View NewScratch(const Type& type);
  // Without gaps, though its strides may then follow a live symbol.
  View NewDense(const Type& type);
  // Where the current node's result is wanted, if it is an output.
  const View* Destination(int result = 0) const;
  View NewResult(int result = 0);
  // If only a transpose of whole rows reads the result, it is laid out so that
  // the transpose is dense. Merging attention's heads then copies nothing.
  View NewResultForReader();
  View Emit(InstructionOp op, std::vector<View> inputs, const View& output,
            std::vector<View> more_outputs = {});
  View Copy(const View& from, const View& to);
  // Room for a result that starts with `first`, which is already there if the
  // result is wanted in its place. Only a whole input may be joined on to: the
  // rest of one may still be read.
  View BeginConcat(const View& first, int64_t axis, int result = 0);
  // Where an instruction can turn `operand` into `result`: in the operand's own
  // memory if the result is wanted there and nothing else reads it, or else in
  // a copy.
  View ToUpdate(Value operand, int result);

 protected:
  Emitter(const Graph& graph, const LoweringOptions& options)
      : graph_(graph), options_(options) {}

  int CurrentId() const {
    return static_cast<int>(node_ - graph_.body.nodes.data());
  }

  // Whether the value is in scratch memory that nothing else reads.
  bool IsSoleReadOfResult(Value value) const;

  const Graph& graph_;
  const LoweringOptions& options_;
  Program program_;
  const Node* node_ = nullptr;
  // Empty until a node is lowered.
  std::vector<std::vector<View>> views_{graph_.body.nodes.size()};
  std::map<int, View> input_views_;  // By buffer.
  std::map<Value, View> destinations_;
  SizeChecks checks_{graph_.symbols};

 private:
  bool IsWholeInput(const View& view) const;
  // Both look through reshapes and transposes. The first gives the node that a
  // value comes from, or null if something else reads that.
  const Node* SoleSource(Value value) const;
  bool IsWantedAt(Value value, View view) const;

  std::vector<std::vector<int>> users_ = FindUsers(graph_.body);
};

}  // namespace graft

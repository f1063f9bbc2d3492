// What the lowerings of ONNX's and ONNX Runtime's attention ops share.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// [batch, tokens, heads * size] as [batch, heads, tokens, size], and back.
Value SplitHeads(NodeContext& c, Value x, const Dim& heads);
Value MergeHeads(NodeContext& c, Value x);

// Rotates the first channels of `x`, which is [batch, heads, tokens, size].
// `cos` and `sin` are [batch or 1, tokens or 1, pairs].
struct Rotation {
  Value cos;
  Value sin;
  bool interleaved = false;

  // With the rows of both tables that `positions` of rank 2 pick.
  Rotation At(NodeContext& c, Value positions) const;
  Value Apply(NodeContext& c, Value x) const;
};

// Collects an `attention` op and its operands.
class AttentionCall {
 public:
  // The operands are [batch, heads, tokens, size].
  AttentionCall(NodeContext& c, Value query, Value key, Value value);

  Attention& op() { return op_; }
  Value query() const { return operands_[0]; }
  Value& query() { return operands_[0]; }
  Value& key() { return operands_[1]; }
  Value& value() { return operands_[2]; }
  // [batch, heads, queries, keys].
  Shape ScoreShape() const;

  // Puts earlier keys and values before the new ones.
  void Prepend(Value past_key, Value past_value);
  // The default is 1 / sqrt(size).
  void SetScale(std::optional<double> scale);
  // A bool keeps scores, and a float is added to them. It broadcasts.
  void AddMask(Value mask);
  void AddInput(AttentionInput input, Value value);

  Value Output();
  // The rest are in the query's type. The scaled products, capped or not:
  Value Products(double softcap);
  Value Scores();
  Value Weights();

 private:
  NodeContext& c_;
  Attention op_;
  std::vector<Value> operands_;
};

}  // namespace graft::onnx

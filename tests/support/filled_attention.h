// Attention that hides keys with a fill, in the ways that exporters spell it.
#pragma once

#include "graft/ir/builder.h"
#include "graft/tests/support/testing.h"

namespace graft::test {

enum class Filling : uint8_t {
  kSelectedCausal,
  kAddedCausal,
  kBlendedWindow,  // scores * shown + fill * (1 - shown)
  kSelectedPadding,
  kAddedPadding,
  kSelectedCausalAndPadding,
  kSelectedCausalAddedPadding,
  kAddedTensor,  // An input with an element for each query and key.
};

constexpr auto EnumNames(Filling) {
  return std::array{"selected causal",
                    "added causal",
                    "blended window",
                    "selected padding",
                    "added padding",
                    "selected causal and padding",
                    "selected causal, added padding",
                    "added tensor"};
}

inline constexpr int64_t kFilledWindow = 150;

inline Value Filled(Builder& b, Filling filling, Value scores, double fill) {
  const Shape shape = b.type(scores).shape;
  const Dim& length = shape[3];
  const Value key = b.Add(Iota{length});
  const Value query = b.ReshapeTo(key, {length, 1});
  const Value causal = b.Apply(Fn::kLe, {key, query});
  const Value kept = b.Input("kept", {DType::kBool, {shape[0], 1, 1, length}});
  const auto selected = [&](Value shown, Value x) {
    return b.Apply(Fn::kSelect, {shown, x, b.Scalar(DType::kF32, fill)});
  };
  const auto added = [&](Value shown, Value x) {
    const Value hidden = b.Apply(
        Fn::kSub, {b.Scalar(DType::kF32, 1), b.CastTo(shown, DType::kF32)});
    return b.Apply(Fn::kAdd, {x, b.Apply(Fn::kMul, hidden, fill)});
  };
  switch (filling) {
    case Filling::kSelectedCausal:
      return selected(causal, scores);
    case Filling::kAddedCausal:
      return added(causal, scores);
    case Filling::kBlendedWindow: {
      const Value shown = b.Apply(
          Fn::kAnd, {causal, b.Apply(Fn::kLt, b.Apply(Fn::kSub, {query, key}),
                                     kFilledWindow)});
      return added(shown,
                   b.Apply(Fn::kMul, {scores, b.CastTo(shown, DType::kF32)}));
    }
    case Filling::kSelectedPadding:
      return selected(kept, scores);
    case Filling::kAddedPadding:
      return added(kept, scores);
    case Filling::kSelectedCausalAndPadding:
      return selected(b.Apply(Fn::kAnd, {causal, kept}), scores);
    case Filling::kSelectedCausalAddedPadding:
      return added(kept, selected(causal, scores));
    case Filling::kAddedTensor:
      break;
  }
  return b.Apply(
      Fn::kAdd,
      {scores, b.Input("added", {DType::kF32, {1, 1, length, length}})});
}

// `query` is the type of "q". All its heads share those of "k" and "v".
inline Graph FilledAttention(Filling filling, const Type& query, double fill) {
  Builder b;
  Type cache = query;
  cache.shape[1] = 1;
  const Value q = b.Input("q", query);
  const Value k = b.Input("k", cache);
  const Value v = b.Input("v", cache);
  const Value products =
      b.CastTo(b.Add(MatMul{}, {q, b.Permute(k, {0, 1, 3, 2})}), DType::kF32);
  const Value weights =
      b.Add(Softmax{3},
            {Filled(b, filling, b.Apply(Fn::kMul, products, 0.25), fill)});
  return Must(b.Finish(
      {{"out", b.Add(MatMul{}, {b.CastTo(weights, query.dtype), v})}}));
}

}  // namespace graft::test

// A decoder with random weights, whose blocks can be split among ranks.
#pragma once

#include "graft/ir/builder.h"
#include "graft/tests/support/testing.h"

namespace graft::test::split {

enum class Mixer : uint8_t {
  kAttention,
  kFused,  // One product for queries, keys and values; and sinks.
  kWindow,
  kLatent,
  kRecurrent,
};

struct Design {
  static constexpr int64_t kHidden = 64;
  static constexpr int64_t kHeadDim = 32;
  static constexpr int64_t kPositions = 160;

  std::vector<Mixer> layers = {Mixer::kAttention, Mixer::kFused};
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t inner = 128;
  int64_t experts = 0;
  int64_t vocabulary = 131;
  bool one_token = false;

  Graph Build() const;
};

class Writer {
 public:
  explicit Writer(const Design& design) : d_(design) {}

  Graph Run() {
    const Type ids{DType::kI64, {batch_, new_}};
    Value x = Sum(Lookup(d_.vocabulary, b_.Input("input_ids", ids)),
                  Lookup(Design::kPositions, b_.Input("position_ids", ids)));
    outputs_.emplace_back("logits", x);
    for (const Mixer mixer : d_.layers) {
      x = Sum(x, Project(Mix(mixer, Norm(x)), kHidden));
      x = Sum(x, d_.experts > 0 ? Sum(Experts(Norm(x)), Gated(Norm(x)))
                                : Gated(Norm(x)));
      ++layer_;
    }
    outputs_[0].second = Project(Norm(x), d_.vocabulary);
    return Must(b_.Finish(outputs_));
  }

 private:
  static constexpr int64_t kHidden = Design::kHidden;
  static constexpr int64_t kDim = Design::kHeadDim;

  Value Weights(const Extents& shape, double spread) {
    return b_.Add(Constant{random_.Values(DType::kF32, shape, spread)});
  }
  Value Sum(Value a, Value b) { return b_.Apply(Fn::kAdd, {a, b}); }
  Value Times(Value a, Value b) { return b_.Apply(Fn::kMul, {a, b}); }
  Value Lookup(int64_t rows, Value ids) {
    return b_.Add(Gather{0}, {Weights({rows, kHidden}, 1), ids});
  }
  Value Project(Value x, int64_t width) {
    const int64_t depth = b_.type(x).shape.back().offset();
    return b_.Add(MatMul{}, {x, Weights({depth, width}, 1 / std::sqrt(depth))});
  }
  Value Norm(Value x) {
    const Value mean = b_.Add(Reduce{Reduction::kMean, 2}, {Times(x, x)});
    return b_.Apply(Fn::kDiv,
                    {x, b_.Apply(Fn::kSqrt, {b_.Apply(Fn::kAdd, mean, 1e-5)})});
  }
  Value Gated(Value x) {
    return Project(Times(b_.Apply(Fn::kSigmoid, {Project(x, d_.inner)}),
                         Project(x, d_.inner)),
                   kHidden);
  }

  Value Experts(Value x) {
    const Dim tokens = batch_ * new_;
    const Value rows = b_.ReshapeTo(x, {tokens, kHidden});
    const Value chances = b_.Add(Softmax{1}, {Project(rows, d_.experts)});
    const Value best = b_.Add(TopK{1, 2}, {chances});
    const Value own = b_.ReshapeTo(b_.Add(Iota{tokens}), {tokens, 1});
    const auto product = [&](Value left, int64_t depth, int64_t width) {
      const Value stack =
          Weights({d_.experts, depth, width}, 1 / std::sqrt(depth));
      return b_.Add(MatMul{}, {left, b_.Add(Gather{0}, {stack, best})});
    };
    const Value both = product(b_.ReshapeTo(x, {tokens, 1, 1, kHidden}),
                               kHidden, 2 * d_.inner);
    const Value each = product(
        Times(b_.Apply(Fn::kSigmoid, {b_.Add(Slice{3, 0, d_.inner}, {both})}),
              b_.Add(Slice{3, d_.inner, d_.inner}, {both})),
        d_.inner, kHidden);
    const Value gates = b_.ReshapeTo(b_.Add(Gather{0}, {chances, own, best}),
                                     {tokens, 2, 1, 1});
    return b_.ReshapeTo(
        b_.Add(Reduce{Reduction::kSum, 1}, {Times(each, gates)}),
        {batch_, new_, kHidden});
  }

  Value Heads(Value x, int64_t heads) {
    const Shape shape = b_.type(x).shape;
    return b_.Permute(
        b_.ReshapeTo(x, {batch_, shape[1], heads, shape[2].offset() / heads}),
        {0, 2, 1, 3});
  }
  Value Projected(Value x, int64_t heads) {
    return Heads(Project(x, heads * kDim), heads);
  }

  Value Cached(const char* name, Value added, int64_t axis) {
    Type past = b_.type(added);
    past.shape[axis] = Dim::Symbol("p");
    const Value all = b_.Add(
        Concat{axis},
        {b_.Input(fmt::format("past_key_values.{}.{}", layer_, name), past),
         added});
    outputs_.emplace_back(fmt::format("present.{}.{}", layer_, name), all);
    return all;
  }

  Value Recur(Value x) {
    const auto gate = [&] {
      return b_.Permute(b_.Apply(Fn::kSigmoid, {Project(x, d_.heads)}),
                        {0, 2, 1});
    };
    const std::vector<Value> results = b_.AddNode(
        {LinearAttention{.update_rule = UpdateRule::kGatedDelta},
         {Projected(x, d_.kv_heads),
          b_.Apply(Fn::kMul, Projected(x, d_.kv_heads), 0.125),
          Projected(x, d_.heads), b_.Apply(Fn::kNeg, {gate()}), gate(),
          b_.Input(fmt::format("past_key_values.{}.recurrent", layer_),
                   {DType::kF32, {batch_, d_.heads, kDim, kDim}})}});
    outputs_.emplace_back(fmt::format("present.{}.recurrent", layer_),
                          results.at(1));
    return results[0];
  }

  Value Attend(Mixer mixer, Value x) {
    Attention op{.scale = 0.25, .causal = true};
    if (mixer == Mixer::kWindow) op.window = 5;
    if (mixer == Mixer::kLatent) {
      const Value latent = Cached("latent", Project(x, kDim), 1);
      return b_.Add(op, {Projected(x, d_.heads), Projected(latent, d_.heads),
                         Projected(latent, d_.heads)});
    }
    const bool fused = mixer == Mixer::kFused;
    const Value all =
        fused ? Project(x, (d_.heads + 2 * d_.kv_heads) * kDim) : Value{};
    int64_t at = 0;
    const auto next = [&](int64_t heads) {
      const Slice part{2, std::exchange(at, at + heads * kDim), heads * kDim};
      return fused ? Heads(b_.Add(part, {all}), heads) : Projected(x, heads);
    };
    std::vector<Value> operands = {next(d_.heads),
                                   Cached("key", next(d_.kv_heads), 2),
                                   Cached("value", next(d_.kv_heads), 2)};
    if (fused) {
      op.inputs = {AttentionInput::kSinks};
      operands.push_back(Weights({d_.heads}, 2));
    }
    return b_.Add(op, operands);
  }

  Value Mix(Mixer mixer, Value x) {
    const Value heads =
        mixer == Mixer::kRecurrent ? Recur(x) : Attend(mixer, x);
    return b_.ReshapeTo(b_.Permute(heads, {0, 2, 1, 3}),
                        {batch_, new_, d_.heads * kDim});
  }

  const Design& d_;
  const Dim batch_ = Dim::Symbol("b");
  const Dim new_ = d_.one_token ? Dim(1) : Dim::Symbol("n");
  Builder b_;
  Random random_{7};
  int layer_ = 0;
  std::vector<std::pair<std::string, Value>> outputs_;
};

inline Graph Design::Build() const { return Writer(*this).Run(); }

}  // namespace graft::test::split

#include "graft/tests/passes/speller.h"

#include "graft/tests/passes/phrases.h"

namespace graft::test {
namespace {

class Speller : Phrases {
 public:
  using Phrases::Phrases;

  Spelling Softmax() {
    const Value q = Scaled(Stored("q", {batch_, heads_, queries_, width_}));
    const Value k = Scaled(Repeated(Stored("k", PerKey(width_))));
    const Value v = Repeated(Stored("v", PerKey(2)));
    Value scores = Modified(Scaled(Product(q, Turned(k))));
    if (const Value keep = Visible(); keep.valid())
      scores = Masked(scores, keep);
    return Finish(Attended(scores, v));
  }

  Spelling Linear() {
    const Value q = Mapped(Stored("q", {batch_, heads_, queries_, width_}));
    const Value k = Repeated(Mapped(Stored("k", PerKey(width_))));
    const Value v = Repeated(Stored("v", PerKey(2)));
    result_.causal = random_.OneIn(2);
    Value above;
    Value below;
    if (random_.OneIn(2)) {
      Value weights = Product(q, Turned(k));
      if (result_.causal) weights = Zeroed(weights, AtMost(Key(), Position(0)));
      above = Product(weights, v);
      below = Sum(weights, 3);
    } else if (result_.causal) {
      const Shape rows = {batch_, heads_, keys_, width_, 1};
      const Value pairs = Apply(Fn::kMul, b_.ReshapeTo(k, rows),
                                b_.ReshapeTo(v, {batch_, heads_, keys_, 1, 2}));
      const auto running = [&](Value x) {
        return b_.Add(Slice{2, past_, queries_}, {b_.Add(CumSum{2}, {x})});
      };
      const Value each = b_.ReshapeTo(q, {batch_, heads_, queries_, width_, 1});
      above = b_.ReshapeTo(Sum(Apply(Fn::kMul, each, running(pairs)), 3),
                           {batch_, heads_, queries_, 2});
      below = Sum(Apply(Fn::kMul, running(k), q), 3);
    } else {
      below = Product(q, Turned(Sum(k, 2)));
      const Value state = Product(Turned(k), v);
      if (random_.OneIn(3)) return Finish(Product(Divided(q, below), state));
      above = Product(q, state);
    }
    if (random_.OneIn(2)) below = b_.Apply(Fn::kAdd, below, 0.25);
    return Finish(Divided(above, below));
  }

 private:
  Value Mapped(Value x) {
    const Value positive = b_.Apply(random_.Pick({Fn::kGt, Fn::kGe}), x, 0);
    switch (random_.Int(0, 2)) {
      case 0:
        return Where(positive, Apply(Fn::kAdd, x, Number(1)), Exp(x));
      case 1:
        return Apply(Fn::kAdd, Where(positive, x, b_.Apply(Fn::kExpm1, {x})),
                     Number(1));
      default:
        return Apply(Fn::kAdd, Apply(Fn::kMax, x, Number(0)),
                     Exp(Apply(Fn::kMin, x, Number(0))));
    }
  }
};

void Perturb(Op& op, Random& random) {
  std::visit(
      [&]<class T>(T& held) {
        if constexpr (std::is_same_v<T, Elementwise>) {
          held.fn =
              random.Pick({Fn::kAdd, Fn::kSub, Fn::kMul, Fn::kMin, Fn::kMax,
                           Fn::kLt, Fn::kLe, Fn::kGe, Fn::kEq, Fn::kAnd,
                           Fn::kOr, Fn::kXor, Fn::kNeg, Fn::kTanh, Fn::kAbs});
        } else if constexpr (std::is_same_v<T, Constant>) {
          Tensor changed = Tensor::FromDoubles(
              held.value.dtype(), held.value.shape(), held.value.ToDoubles());
          changed.SetDouble(random.Int(0, changed.size() - 1),
                            random.Pick({0, 1, 2, -1}));
          held.value = changed;
        } else if constexpr (std::is_same_v<T, Size>) {
          held.value = held.value + random.Pick({-2, -1, 1});
        } else if constexpr (std::is_same_v<T, Transpose>) {
          std::ranges::shuffle(held.order, random.engine());
        } else if constexpr (std::is_same_v<T, Slice>) {
          held.start = held.start + random.Pick({-1, 1});
        } else if constexpr (std::is_same_v<T, Reduce>) {
          if (random.OneIn(2))
            held.kind = random.Pick(
                {Reduction::kMean, Reduction::kMax, Reduction::kMin});
          else
            held.axis = random.Int(0, 3);
        } else if constexpr (requires { held.axis; }) {
          held.axis = random.Int(0, 3);
        }
      },
      op);
}

}  // namespace

Spelling SpellSoftmaxAttention(Random& random) {
  return Speller(random).Softmax();
}
Spelling SpellLinearAttention(Random& random) {
  return Speller(random).Linear();
}

std::optional<Graph> Mutate(const Graph& graph, Random& random) {
  Graph changed = graph;
  const auto id =
      static_cast<int>(random.Int(1, std::ssize(graph.body.nodes) - 1));
  Node& node = changed.body.nodes[id];
  if (node.operands.empty() || random.OneIn(2)) {
    Perturb(node.op, random);
  } else if (random.OneIn(3)) {
    std::ranges::shuffle(node.operands, random.engine());
  } else if (random.OneIn(4)) {
    changed.body.results.push_back({id});
    changed.result_names.emplace_back("escaped");
  } else {
    node.operands[random.Int(0, std::ssize(node.operands) - 1)] = {
        static_cast<int>(random.Int(std::max(id - 8, 0), id - 1))};
  }
  Builder builder;
  absl::StatusOr<Graph> checked = Rewrite(changed, builder);
  return checked.ok() ? std::optional(*std::move(checked)) : std::nullopt;
}

}  // namespace graft::test

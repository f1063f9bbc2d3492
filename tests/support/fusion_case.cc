#include "graft/tests/support/fusion_case.h"

#include <cmath>

#include "graft/ir/builder.h"

namespace graft::test {
namespace {

class Blocks : public Builder {
 public:
  Blocks(DType dtype, Random& random) : dtype_(dtype), random_(random) {}

  int64_t Last(Value x) const { return type(x).rank() - 1; }
  int64_t Width(Value x) const { return type(x).shape.back().offset(); }

  Value Weights(Extents shape, double spread = 1) {
    return Add(Constant{random_.Values(dtype_, std::move(shape), spread)});
  }

  // Exporters store weights either way round.
  Value Project(Value x, int64_t width) {
    const double spread = 1 / std::sqrt(Width(x));
    const Value weights =
        random_.OneIn(2) ? Weights({Width(x), width}, spread)
                         : Permute(Weights({width, Width(x)}, spread), {1, 0});
    return Add(MatMul{}, {x, weights});
  }

  Value Norm(Value x, bool centred) {
    const auto mean = [&](Value v) {
      return Add(Reduce{Reduction::kMean, Last(v)}, {v});
    };
    Value wide = CastTo(x, DType::kF32);
    if (centred) wide = Apply(Fn::kSub, {wide, mean(wide)});
    const Value size = Apply(
        Fn::kSqrt, {Apply(Fn::kAdd, mean(Apply(Fn::kPow, wide, 2)), 0.01)});
    return Apply(Fn::kMul, {Weights({Width(x)}),
                            CastTo(Apply(Fn::kDiv, {wide, size}), dtype_)});
  }

  Value TurnHalves(Value x) {
    const int64_t half = Width(x) / 2;
    const Value second = Add(Slice{Last(x), half, Width(x) - half}, {x});
    const Value first = Add(Slice{Last(x), 0, half}, {x});
    return Add(Concat{Last(x)}, {Apply(Fn::kNeg, {second}), first});
  }

 private:
  DType dtype_;
  Random& random_;
};

}  // namespace

Graph DecoderLayers(const LayerShape& s, Random& random) {
  Blocks b(s.dtype, random);
  Value x = b.Input("x", {s.dtype, {s.batch, 1, s.hidden}});
  const Value angles =
      b.Input("angles", {s.dtype, {s.batch, 1, 1, s.head_dim}});
  const Value cos = b.Apply(Fn::kCos, {angles});
  const Value sin = b.Apply(Fn::kSin, {angles});
  const auto project = [&](Value from, int64_t width) {
    const Value product = b.Project(from, width);
    return s.classic ? b.Apply(Fn::kAdd, {product, b.Weights({width})})
                     : product;
  };
  const auto add = [&](Value from) {
    const Value product = project(from, s.hidden);
    x = b.Apply(Fn::kAdd,
                {x, s.extra_norms ? b.Norm(product, false) : product});
  };
  std::vector<std::pair<std::string, Value>> outputs;
  for (int64_t layer = 0; layer < s.layers; ++layer) {
    Value normed = b.Norm(x, s.classic);
    std::vector<Value> operands;
    for (const std::string name : {"query", "key", "value"}) {
      const int64_t heads = name == "query" ? s.heads : s.kv_heads;
      Value v = b.ReshapeTo(project(normed, heads * s.head_dim),
                            {s.batch, 1, heads, s.head_dim});
      if (name != "value" && s.extra_norms) v = b.Norm(v, false);
      v = b.Permute(v, {0, 2, 1, 3});
      if (name != "value" && !s.classic) {
        v = b.Apply(Fn::kAdd, {b.Apply(Fn::kMul, {v, cos}),
                               b.Apply(Fn::kMul, {b.TurnHalves(v), sin})});
      }
      if (name != "query") {
        const Value past =
            b.Input(fmt::format("past_{}{}", name, layer),
                    {s.dtype, {s.batch, heads, s.past, s.head_dim}});
        v = b.Add(Concat{2}, {past, v});
        outputs.emplace_back(fmt::format("{}{}", name, layer), v);
      }
      operands.push_back(v);
    }
    const Value attended = b.Add(Attention{.scale = 1 / std::sqrt(s.head_dim),
                                           .causal = true,
                                           .window = s.window},
                                 operands);
    add(b.ReshapeTo(b.Permute(attended, {0, 2, 1, 3}),
                    {s.batch, 1, s.heads * s.head_dim}));
    normed = b.Norm(x, s.classic);
    const Value gate = project(normed, s.inner);
    const Value active = b.Apply(
        Fn::kMul, {gate, b.Apply(s.classic ? Fn::kErf : Fn::kSigmoid, {gate})});
    add(s.classic ? active
                  : b.Apply(Fn::kMul, {active, project(normed, s.inner)}));
  }
  outputs.emplace_back("y", b.Project(b.Norm(x, s.classic), 50));
  return Must(b.Finish(outputs));
}

Graph RecurrentToken(const TokenShape& s) {
  Builder b;
  const int64_t keys = s.key_heads * s.head_dim;
  const int64_t channels = 2 * keys + s.heads * s.value_dim;
  const auto input = [&](const char* name, const Shape& shape) {
    return b.CastTo(b.Input(name, {s.dtype, shape}), DType::kF32);
  };
  const auto normed = [&](Value x, Reduction kind) {
    const Value size = b.Add(Reduce{kind, 3}, {b.Apply(Fn::kMul, {x, x})});
    return b.Apply(Fn::kDiv,
                   {x, b.Apply(Fn::kSqrt, {b.Apply(Fn::kAdd, size, 1e-6)})});
  };
  const Value window = input("window", {s.batch, channels, 4});
  const Value taps = b.Apply(Fn::kMul, {window, input("taps", {channels, 4})});
  const Value mixed =
      b.Apply(Fn::kTanh, {b.Add(Reduce{Reduction::kSum, 2}, {taps})});
  const auto part = [&](int64_t first, int64_t heads, int64_t width) {
    return b.ReshapeTo(b.Add(Slice{1, first, heads * width}, {mixed}),
                       {s.batch, heads, 1, width});
  };
  const LinearAttention op{.update_rule = s.rule, .scale = 0.5};
  std::vector<Value> operands = {
      normed(part(0, s.key_heads, s.head_dim), Reduction::kSum),
      normed(part(keys, s.key_heads, s.head_dim), Reduction::kSum),
      part(2 * keys, s.heads, s.value_dim)};
  Shape gate = {s.batch, s.heads, 1};
  const Value beta = b.Apply(Fn::kSigmoid, {input("beta", gate)});
  if (s.decays_by_channel) gate.emplace_back(s.head_dim);
  const Value decay =
      b.Apply(Fn::kNeg, {b.Apply(Fn::kAbs, {input("g", gate)})});
  if (op.has_decay()) operands.push_back(decay);
  if (op.has_beta()) operands.push_back(beta);
  Shape state = {s.batch, s.heads, s.head_dim, s.value_dim};
  std::vector<int64_t> order = {0, 1, 2, 3};
  if (s.turned) {
    std::swap(state[2], state[3]);
    std::swap(order[2], order[3]);
  }
  operands.push_back(
      b.Permute(b.Input("past_state", {DType::kF32, state}), order));
  const std::vector<Value> results = b.AddNode({op, operands});
  const Value gated = b.Apply(
      Fn::kMul, {normed(results[0], Reduction::kMean),
                 b.Apply(Fn::kSigmoid,
                         {input("z", {s.batch, s.heads, 1, s.value_dim})})});
  return Must(b.Finish({{"y", b.CastTo(gated, s.dtype)},
                        {"state", b.Permute(results.at(1), order)}}));
}

Graph RandomFusable(DType dtype, Random& random) {
  Blocks b(dtype, random);
  const int64_t rows = random.Pick<int64_t>({1, 1, 2, 3, 8, 9});
  const auto width = [&] { return random.Pick<int64_t>({8, 24, 24, 40, 21}); };
  std::vector<Value> values = {b.Input("x", {dtype, {rows, width()}})};
  // Mostly a recent one, so that chains form.
  const auto pick = [&] {
    const int64_t reach = random.OneIn(4) ? std::ssize(values) : 2;
    return values.end()[-random.Int(1, std::min(reach, std::ssize(values)))];
  };
  const auto like = [&](Value x) {
    for (int tries = 0; tries < 4; ++tries) {
      if (const Value other = pick(); b.Width(other) == b.Width(x))
        return other;
    }
    return b.Weights({b.Width(x)});
  };
  const auto next = [&](Value x) {
    const int64_t n = b.Width(x);
    const Shape halves = {rows, 2 - n % 2, n / (2 - n % 2)};
    switch (random.Int(0, 11)) {
      case 0:
        return b.Apply(random.Pick({Fn::kTanh, Fn::kSigmoid, Fn::kNeg}), {x});
      case 1:
        return b.Norm(x, random.OneIn(2));
      case 2:
        return b.TurnHalves(x);
      case 3:
        return b.ReshapeTo(b.Norm(b.ReshapeTo(x, halves), false), {rows, n});
      case 4:
        return b.ReshapeTo(b.Permute(b.ReshapeTo(x, halves), {0, 2, 1}),
                           {rows, n});
      case 5:
        return b.Apply(
            Fn::kSub,
            {x, b.Add(Reduce{random.Pick({Reduction::kMax, Reduction::kMean,
                                          Reduction::kSum}),
                             random.Int(0, 1)},
                      {x})});
      case 6: {
        const Value down = b.Apply(Fn::kMul, b.Add(Iota{rows}), -1);
        return b.Add(Gather{0, true}, {x, down});
      }
      case 7:
      case 8:
      case 9:
        return b.Project(x, width());
      default:
        return b.Apply(random.Pick({Fn::kAdd, Fn::kMul, Fn::kMax}),
                       {x, like(x)});
    }
  };
  std::vector<std::pair<std::string, Value>> outputs;
  for (int count = 14; count-- > 0;) {
    values.push_back(next(pick()));
    if (count < 2 || random.OneIn(6))
      outputs.emplace_back(fmt::format("y{}", count), values.back());
  }
  return Must(b.Finish(outputs));
}

Graph ProductThen(DType dtype, int n, std::string_view tail, Random& random) {
  Graph graph = ParseGraph(fmt::format(
      R"(graph(%w: {0}[40,24], %x: {0}[3,{1},40], %wide: {0}[3,{1},25],
               %b: {0}[24], %r: {0}[3,{1},24]) {{
        %p = matmul(%x, %w)  {2}  return %y }})",
      Name(dtype), n, tail));
  graph.body.nodes[0].op = Constant{random.Values(dtype, {40, 24})};
  return graph;
}

Graph LargeChains(DType dtype) {
  return ParseGraph(Replaced(R"(symbol n in [1, 5000]
    graph(%a: T[n,4,72], %b: T[72], %c: T[n,1,1]) {
      %s = add(%a, %b)  %m = mul(%s, %c)  %chain = tanh(%m)
      %odd = slice(%a) {axis=2, start=2, length=64}  %single = neg(%odd)
      %t = transpose(%a) {order=[1,0,2]}  %copy = reshape(%t) {shape=[4*n,72]}
      %wide = cast(%odd) {to=f64}  %rows = reshape(%a) {shape=[n,288]}
      %mean = reduce(%rows) {kind=mean, axis=1}  %centred = sub(%rows, %mean)
      %picks = constant() {value=i64[8] [3, 0, 1, 1, 2, 0, 3, 2]}
      %g = gather(%a, %picks) {axis=1}  %gathered = neg(%g)
      %e = gather(%a, %picks) {axis=2}  %each = neg(%e)
      return %chain, %single, %copy, %wide, %centred, %gathered, %each })",
                             "T", std::string(Name(dtype))));
}

}  // namespace graft::test

// ONNX Runtime's mixtures of experts, with float or quantised weights.
#include "graft/frontends/onnx/chosen_product.h"
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/quantised/stored.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

constexpr std::string_view kPrepacked =
    "the experts' weights are prepacked for one provider; export them with "
    "weights_prepacked=0, or for the CPU";

struct ExpertLayer {
  Value weights;  // [experts, n, k]
  Value bias;
};

// The first layer, the second, and one that multiplies the first's activation.
using ExpertLayers = std::array<ExpertLayer, 3>;

Formula SwiGlu(NodeContext& c, Formula gate, Formula linear) {
  const double limit = c.Float("swiglu_limit", HUGE_VAL);
  const bool late = c.Flag("swiglu_limit_after_activation");
  const auto limited = [&](Formula x, bool now) {
    return now && std::isfinite(limit) ? x.Apply(Fn::kMin, limit) : x;
  };
  gate = limited(gate, !late);
  gate =
      limited(gate.Like(LowerWith(c, "Swish", {gate},
                                  {{"alpha", c.Float("activation_alpha", 1)}})),
              late);
  if (std::isfinite(limit)) linear = linear.Clamped(-limit, limit);
  return gate * (linear + c.Float("activation_beta", 0));
}

// `third` is invalid if there is no third layer.
Result ExpertActivation(NodeContext& c, Formula first, Formula third) {
  GRAFT_ASSIGN_OR_RETURN(
      const std::string kind,
      c.Choice("activation_type", {"relu", "relu2", "gelu", "silu", "swiglu",
                                   "geglu", "identity"}));
  if (kind.ends_with("glu") && !third.valid()) {
    // Without a third layer, ONNX Runtime takes fusion 0 to be interleaved.
    const bool halves = c.Int("swiglu_fusion", 0) == 2;
    const Dim width = FloorDiv(first.extent(2), 2);
    const auto part = [&](const Dim& start) {
      return first.Like(
          c.builder().Add(Slice{2, start, width, halves ? 1 : 2}, {first}));
    };
    third = part(halves ? width : 1);
    first = part(0);
  }
  if (kind == "swiglu") return Value(SwiGlu(c, first, third));
  if (kind.starts_with("relu")) first = first.Apply(Fn::kMax, 0);
  if (kind == "relu2") first = first * first;
  if (kind == "silu") first = first.Like(LowerWith(c, "Swish", {first}, {}));
  if (kind.starts_with("ge"))
    first = first.Like(LowerWith(c, "com.microsoft.FastGelu", {first}, {}));
  return Value(third.valid() ? first * third : first);
}

// `shares`, if valid, weigh the experts in place of the router's softmax.
Result Mixture(NodeContext& c, const ExpertLayers& layers, Value shares) {
  if (c.Flag("use_sparse_mixer"))
    return Unimplemented("use_sparse_mixer is not supported");
  const Formula input = Formula::Input(c, 0);
  const Shape shape = input.shape();
  if (shape.size() < 2) return InvalidArgument("input 0 has no rows");
  const Dim tokens = ElementCount({shape.begin(), shape.end() - 1});
  const Dim experts = c.extent(layers[0].weights, 0);
  const auto of_tokens = [&](Value numbers, const char* role) {
    return c.Widened(c.Expect(numbers, {tokens, experts}, role));
  };
  const Value logits = of_tokens(c.input(1), "router_probs");
  const int64_t count = c.Int("k", 1);
  if (count < 1 || count > experts.Bounds({}).max)
    return InvalidArgument("k is {}, of {} experts", count, experts.ToString());
  const Value chosen = c.builder().Add(TopK{1, count}, {logits});
  Formula share(
      c, c.TakeAlong(shares.valid() ? of_tokens(shares, "router_weights")
                                    : c.builder().Add(Softmax{1}, {logits}),
                     chosen, 1));
  if (c.Flag("normalize_routing_weights"))
    share = share / c.Reduced(share, Reduction::kSum, {1});
  const auto through = [&](const ExpertLayer& layer, Value x) {
    if (!layer.weights.valid()) return input.Like(Value{});
    return input.Like(c.Widened(MultiplyChosen(
        c, x, c.MoveAxis(layer.weights, 2, 1), layer.bias, chosen)));
  };
  const Value x = input.Reshaped({tokens, 1, shape.back()});
  GRAFT_ASSIGN_OR_RETURN(
      const Value hidden,
      ExpertActivation(c, through(layers[0], x), through(layers[2], x)));
  const Formula y =
      through(layers[1], c.builder().CastTo(hidden, input.dtype()));
  return Value(
      (y * c.WithAxis(share, 2)).Summed(1).As(input.dtype()).Reshaped(shape));
}

Result Moe(NodeContext& c) {
  if (!c.has(4)) return InvalidArgument("input 4 is missing");
  ExpertLayers layers;
  for (size_t i = 0; i < layers.size(); ++i) {
    layers[i] = {c.input(2 + 2 * i), c.input(3 + 2 * i)};
    if (layers[i].weights.valid() && c.rank(layers[i].weights) != 3)
      return InvalidArgument("input {} is not of rank 3", 2 + 2 * i);
  }
  // Older files give the first layer's shape as [experts, hidden, inner].
  if (c.extent(layers[0].weights, 2) != c.extent(c.input(0), -1)) {
    for (ExpertLayer& layer : layers) {
      if (!layer.weights.valid()) continue;
      const Shape own = c.shape(layer.weights);
      layer.weights =
          c.builder().ReshapeTo(layer.weights, {own[0], own[2], own[1]});
    }
  }
  return Mixture(c, layers, {});
}

// A number for each row, or for each of its blocks.
absl::StatusOr<quantised::Field> OfBlocks(const Stored& numbers,
                                          quantised::NumberType type,
                                          const Extents& shape,
                                          const Extents& blocks) {
  Extents grid(3);
  for (size_t i = 0; i < grid.size(); ++i)
    grid[i] = CeilDiv(shape[i], blocks[i]);
  // Rows of one zero point are packed together.
  const bool flat = numbers.shape.size() == 2;
  const int64_t bytes =
      flat ? grid[0] * CeilDiv(grid[1] * grid[2] * type.bits, 8)
           : grid[0] * grid[1] * CeilDiv(grid[2] * type.bits, 8);
  if (bytes != numbers.data.byte_size()) {
    return InvalidArgument("scales or zero points of [{}] do not fit [{}]",
                           Join(numbers.shape, ","), Join(shape, ","));
  }
  auto field = quantised::Field::Dense(numbers.data, type, grid, blocks, !flat);
  field.axes[0].stride = bytes / grid[0] * 8;
  return field;
}

Result QuantisedExperts(NodeContext& c, size_t layer) {
  constexpr size_t kFirstZeros = 11;
  constexpr size_t kFirstGlobalScale = 15;
  const size_t first = 2 + 3 * layer;
  GRAFT_ASSIGN_OR_RETURN(const std::string kind,
                         c.Choice("quant_type", {"int", "fp8"}));
  GRAFT_ASSIGN_OR_RETURN(const Stored codes, ConstantInput(c, first));
  const bool integers = kind == "int";
  const int64_t bits = c.Int(fmt::format("fc{}_expert_weight_bits", layer + 1),
                             c.Int("expert_weight_bits", 4));
  if (codes.shape.size() != 3 || codes.data.size() == 0 ||
      codes.type.bits != 8 || codes.type.is_integer() != integers ||
      !IsCodeWidth(bits))
    return InvalidArgument("input {} is not a stack of such codes", first);
  const auto type =
      integers ? quantised::NumberType::Unsigned(bits) : codes.type;
  quantised::Affine affine{
      {codes.shape[0], codes.shape[1], codes.shape[2] * 8 / type.bits}};
  affine.codes =
      quantised::Field::Dense(codes.data, type, affine.shape, {}, true);
  const int64_t block = std::min(c.Int("block_size", 0), kMaxSymbolValue);
  Extents blocks = {1, integers ? 1 : block, block};
  size_t scale_input = first + 1;
  if (block <= 0) {
    blocks = {1, integers ? 1 : affine.shape[1], affine.shape[2]};
    if (!integers) scale_input = kFirstGlobalScale + layer % 2;
  }
  GRAFT_ASSIGN_OR_RETURN(const Stored scales, ConstantInput(c, scale_input));
  // Exports for CUDA do not say so, but their weights are [experts, k, n].
  if (integers && scales.shape.size() > 1 &&
      scales.shape[1] != affine.shape[1] && scales.shape[1] == affine.shape[2])
    return Unimplemented("{}", kPrepacked);
  GRAFT_ASSIGN_OR_RETURN(affine.scales,
                         OfBlocks(scales, scales.type, affine.shape, blocks));
  if (c.has(kFirstZeros + layer)) {
    GRAFT_ASSIGN_OR_RETURN(const Stored zeros,
                           ConstantInput(c, kFirstZeros + layer));
    GRAFT_ASSIGN_OR_RETURN(affine.zeros,
                           OfBlocks(zeros, type, affine.shape, blocks));
  } else if (integers) {
    affine.zero = int64_t{1} << (bits - 1);
  }
  affine.narrows = integers && block > 0 && c.Int("accuracy_level", 0) == 4;
  return WeightsOf(c, affine, c.dtype(c.input(0)));
}

Result QMoe(NodeContext& c) {
  constexpr size_t kRouterWeights = 14;
  if (c.Int("weights_prepacked", -1) == 1)
    return Unimplemented("{}", kPrepacked);
  ExpertLayers layers;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (i == 2 && !c.has(2 + 3 * i)) continue;
    GRAFT_ASSIGN_OR_RETURN(layers[i].weights, QuantisedExperts(c, i));
    layers[i].bias = c.input(4 + 3 * i);
  }
  return Mixture(c, layers, c.input(kRouterWeights));
}

}  // namespace

Lowerings ExpertLowerings() {
  return {{"com.microsoft.MoE", {3, Moe}},
          {"com.microsoft.QMoE", {3, QMoe, false, true}}};
}

}  // namespace graft::onnx

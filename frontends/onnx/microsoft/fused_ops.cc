// ONNX Runtime's ops that stand for a few standard ones.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

// A convolution lists its activation's parameters, and a product names them.
Result Activated(NodeContext& c, Value x) {
  const std::string name = c.String("activation", "");
  if (name.empty()) return x;
  if (name == "Softmax" || name == "LogSoftmax") {
    GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                           ToAxis(c.Int("activation_axis", -1), c.rank(x)));
    const int64_t last = c.rank(x) - 1;
    const Formula rows = Formula(c, x).Moved(axis, last);
    return rows.Like(LowerWith(c, name, {rows}, {})).Moved(last, axis);
  }
  GRAFT_ASSIGN_OR_RETURN(Activation activation, Activation::Named(name));
  const std::vector<double> listed = c.FloatList("activation_params");
  for (size_t i = 0; i < activation.parameters().size(); ++i) {
    const std::string& parameter = activation.parameters()[i];
    if (i < listed.size()) activation.Set(parameter, listed[i]);
    if (c.Has("activation_" + parameter))
      activation.Set(parameter, c.Float("activation_" + parameter, 0));
  }
  return activation.Apply(c, x);
}

// The op `type`, and then the node's activation.
Lowering ThenActivated(const std::string& type) {
  return {2, [type](NodeContext& c) {
            return Activated(c, LowerAs(c, type, c.inputs()));
          }};
}

enum class Channels : uint8_t { kFirst, kLast };

template <Channels OfImages, Channels OfWeights>
Result FusedConv(NodeContext& c) {
  const int64_t last = c.rank(c.input(0)) - 1;
  const int64_t axis = OfImages == Channels::kLast ? last : 1;
  const Value x = Formula::Input(c, 0).Moved(axis, 1);
  const Value weights =
      Formula::Input(c, 1).Moved(OfWeights == Channels::kLast ? last : 1, 1);
  const Formula y =
      Formula(c, LowerAs(c, "Conv", {x, weights, c.input(2)})).Moved(1, axis);
  return Activated(c, c.has(3) ? y + c.input(3) : y);
}

Result GemmFastGelu(NodeContext& c) {
  return LowerAs(c, "com.microsoft.FastGelu",
                 {LowerAs(c, "MatMul", c.inputs()), c.input(2)});
}

Result BiasAdd(NodeContext& c) {
  return (Formula::WideInput(c, 0) + Formula::WideInput(c, 1) +
          Formula::WideInput(c, 2))
      .As(c.dtype(c.input(0)));
}

std::array<Formula, 2> Halves(NodeContext& c, Formula x) {
  const int64_t last = c.rank(x) - 1;
  Shape shape = x.shape();
  const Dim half = FloorDiv(x.extent(last), 2);
  if (last >= 0) shape.back() = half * 2;
  x = x.Like(c.Expect(x, shape, "the input"));
  return {x.Part(last, 0, half), x.Part(last, half, half)};
}

Result BiasSplitGelu(NodeContext& c) {
  const auto [linear, gate] =
      Halves(c, Formula::WideInput(c, 0) + Formula::WideInput(c, 1));
  return (linear * LowerAs(c, "com.microsoft.Gelu", {gate}))
      .As(c.dtype(c.input(0)));
}

Result ClampedSwiGlu(NodeContext& c) {
  const DType dtype = c.dtype(c.input(0));
  const Formula x = Formula::WideInput(c, 0);
  auto [gate, linear] =
      c.has(1) ? std::array{x, Formula::WideInput(c, 1)} : Halves(c, x);
  if (const double limit = c.Float("limit", 0); limit > 0) {
    gate = gate.Apply(Fn::kMin, limit);
    linear = linear.Clamped(-limit, limit);
  }
  gate = gate.Like(LowerWith(c, "Swish", {gate},
                             {{"alpha", c.Float("activation_alpha", 1)}}));
  if (c.Flag("round_activation")) gate = gate.As(dtype).As(x.dtype());
  if (const double beta = c.Float("activation_beta", 0); beta != 0)
    linear = linear + beta;
  return (gate * linear).As(dtype);
}

// The bias has the rows of the first or of the last few axes before `axis`.
Result BiasSoftmax(NodeContext& c) {
  const Formula x = Formula::Input(c, 0);
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 1), c.rank(x)));
  Formula bias = Formula::Input(c, 1);
  Shape shape = x.shape();
  const Dim count = ElementCount(bias.shape());
  for (int64_t i = 0; i < axis && ElementCount(shape) != count; ++i)
    shape[c.Flag("is_inner_broadcast") ? axis - 1 - i : i] = 1;
  if (ElementCount(shape) == count) bias = bias.Reshaped(shape);
  const Formula scores = x + bias;
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  shape = scores.shape();
  Shape rows(shape.begin(), shape.begin() + axis);
  rows.push_back(ElementCount({shape.begin() + axis, shape.end()}));
  return x.Like(c.builder().Add(Softmax{axis}, {scores.Reshaped(rows)}))
      .Reshaped(shape);
}

Result BiasDropout(NodeContext& c) {
  const Value sum = Formula::Input(c, 0) + c.input(1);
  const Formula y(c, LowerAs(c, "Dropout", {sum, c.input(3), c.input(4)}));
  return c.has(2) ? y + c.input(2) : y;
}

Result BlockedConv(NodeContext&) {
  return Unimplemented(
      "ORT_ENABLE_ALL has laid its weights out for a CPU that the file does "
      "not "
      "name; save the model with ORT_ENABLE_EXTENDED");
}

Lowering SameAs(const std::string& type, int required_inputs) {
  return {required_inputs,
          [type](NodeContext& c) { return LowerAs(c, type, c.inputs()); }};
}

}  // namespace

Lowerings FusedLowerings() {
  constexpr Channels kFirst = Channels::kFirst;
  constexpr Channels kLast = Channels::kLast;
  return {
      // A model that ONNX Runtime optimised for a GPU says where data moves.
      {"MemcpyFromHost", SameAs("Identity", 1)},
      {"MemcpyToHost", SameAs("Identity", 1)},
      {"com.microsoft.BiasAdd", {3, BiasAdd}},
      {"com.microsoft.BiasDropout", {2, BiasDropout}},
      {"com.microsoft.BiasSoftmax", {2, BiasSoftmax}},
      {"com.microsoft.BiasSplitGelu", {2, BiasSplitGelu}},
      {"com.microsoft.FusedConv", {2, FusedConv<kFirst, kFirst>}},
      {"com.microsoft.FusedGemm", ThenActivated("Gemm")},
      {"com.microsoft.FusedMatMulActivation",
       ThenActivated("com.microsoft.FusedMatMul")},
      {"com.microsoft.GemmFastGelu", {2, GemmFastGelu}},
      {"com.microsoft.GridSample", SameAs("GridSample", 2)},
      {"com.microsoft.NhwcConv", {2, FusedConv<kLast, kLast>}},
      {"com.microsoft.NhwcFusedConv", {2, FusedConv<kLast, kFirst>}},
      {"com.microsoft.SwiGLU", {1, ClampedSwiGlu}},
      {"com.microsoft.TransposeMatMul", SameAs("com.microsoft.FusedMatMul", 2)},
      {"com.microsoft.Trilu", SameAs("Trilu", 1)},
      {"com.microsoft.nchwc.Conv", {2, BlockedConv}},
  };
}

}  // namespace graft::onnx

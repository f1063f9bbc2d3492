// The short convolution of recurrent layers, with the samples that it keeps.
#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

// Each is an op of the graph.
constexpr int64_t kMostTaps = 256;

Result CausalConv(NodeContext& c) {
  enum : uint8_t { kBias = 2, kPast, kInputs };
  GRAFT_RETURN_IF_ERROR(c.AllowOnly(
      {"activation", "channels_last", "dilation", "ndim", "state_window"},
      kInputs));
  GRAFT_ASSIGN_OR_RETURN(const std::string activation,
                         c.Choice("activation", {"none", "silu", "swish"}));
  if (c.Int("ndim", 1) != 1 || c.Flag("state_window") ||
      c.rank(c.input(0)) != 3)
    return Unimplemented("it takes an input of rank 3, and no state_window");
  const Dim taps = c.extent(c.input(1), 2);
  const int64_t dilation = c.Int("dilation", 1);
  if (!Range{1, kMaxSymbolValue}.Contains(dilation) || taps == 0)
    return InvalidArgument("has {} taps with a dilation of {}", taps.ToString(),
                           dilation);
  if (!taps.is_constant() || taps.offset() > kMostTaps)
    return Unimplemented("the taps must be a constant up to {}", kMostTaps);
  const int64_t time = c.Flag("channels_last") ? 1 : 2;
  const Formula x = Formula::Input(c, 0);
  const Dim length = x.extent(time);
  const Dim channels = x.extent(3 - time);
  Shape kept = x.shape();
  kept[time] = (taps - 1) * dilation;
  const Value past = c.has(kPast) ? c.Expect(c.input(kPast), kept, "past_state")
                                  : c.Filled({x.dtype(), kept}, 0);
  const Formula all(c, c.Join({past, x}, time));
  c.further_outputs() = {all.Part(time, length, kept[time])};
  const auto by_channel = [&](Value numbers) {
    return x.Like(c.Widened(numbers))
        .Reshaped(time == 1 ? Shape{channels} : Shape{channels, 1});
  };
  const Formula weights(c, c.Expect(c.input(1), {channels, 1, taps}, "weight"));
  const auto tap = [&](int64_t j) {
    return x.Like(c.Widened(all.Part(time, j * dilation, length))) *
           by_channel(weights.Part(2, j, 1));
  };
  Formula y = tap(0);
  for (int64_t j = 1; j < taps.offset(); ++j) y = y + tap(j);
  if (c.has(kBias)) y = y + by_channel(c.input(kBias));
  if (activation != "none") y = y * y.Apply(Fn::kSigmoid);
  return Value(y.As(x.dtype()));
}

}  // namespace

Lowerings CausalConvLowerings() {
  return {{"CausalConvWithState", {2, CausalConv}},
          {"com.microsoft.CausalConvWithState", {2, CausalConv}}};
}

}  // namespace graft::onnx

// ONNX's Resize, and Upsample before it.
#include <cmath>

#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/spatial/interpolation.h"

namespace graft::onnx {
namespace {

// The most source entries on each side of one result, when antialiasing.
constexpr double kMaxRadius = 1 << 16;

struct ResizedAxis {
  int64_t axis = 0;
  Dim from;
  Dim to;
  // The scale is up / down, both f64. Whole numbers divide exactly.
  Value up;
  Value down;
  std::optional<double> scale;  // If it is constant.
};

struct Method {
  std::string mode;
  std::string coordinates;
  std::string rounding;
};

// Resamples one axis. Coordinates and weights are f64 tensors of the graph, so
// both extents may be symbolic.
class Resampler {
 public:
  // `roi` has the start and the end of this axis, if the method crops.
  Resampler(NodeContext& c, const Method& method, const ResizedAxis& axis,
            Value roi)
      : c_(c), method_(method), axis_(axis), roi_(c, roi) {}

  Formula Run(const Formula& x) {
    const Formula source = Source();
    const Formula y = method_.mode == "nearest" ? Pick(x, Nearest(source))
                                                : Interpolate(x, source);
    if (!roi_.valid()) return y;
    return y.If(OnAxis(Inside(source), x), c_.Float("extrapolation_value", 0));
  }

 private:
  Formula Inside(const Formula& at) const {
    return (at >= 0) & (at <= axis_.from - 1);
  }

  // `value` reshaped so that it lines up with the resized axis of `x`.
  Formula OnAxis(const Formula& value, Value x) {
    Shape shape = value.shape();
    shape.insert(shape.end(), c_.rank(x) - 1 - axis_.axis, 1);
    return value.Reshaped(shape);
  }

  // Where each result lies in the source.
  Formula Source() {
    const std::string& how = method_.coordinates;
    const Formula at = Formula::Count(c_, axis_.to).As(DType::kF64);
    const auto unscaled = [&](const Formula& x) {
      return x * axis_.down / axis_.up;
    };
    const Dim last = axis_.from - 1;
    const Formula many = at.Like(axis_.to) > 1;
    if (how == "asymmetric") return unscaled(at);
    if (how == "tf_half_pixel_for_nn") return unscaled(at + 0.5);
    if (how == "align_corners") return (at * last / (axis_.to - 1)).If(many, 0);
    if (roi_.valid()) {
      const Formula start = roi_.Entry(0, 0);
      const Formula part = roi_.Entry(0, 1) - start;
      return (at * part * last / (axis_.to - 1)).If(many, part / 2 * last) +
             start * last;
    }
    const Formula centred = unscaled(at + 0.5) - 0.5;
    if (how == "pytorch_half_pixel") return centred.If(many, 0);
    if (how == "half_pixel") return centred;
    return centred + (axis_.from - unscaled(at.Like(axis_.to))) * 0.5;
  }

  Formula Nearest(const Formula& source) const {
    const std::string& how = method_.rounding;
    if (how == "round_prefer_floor") return (source - 0.5).Apply(Fn::kCeil);
    if (how == "round_prefer_ceil") return (source + 0.5).Apply(Fn::kFloor);
    if (how == "floor") return source.Apply(Fn::kFloor);
    const Formula above = source.Apply(Fn::kCeil);
    if (how == "ceil") return above;
    return above.If(source.Like(axis_.up) < axis_.down,
                    source.Apply(Fn::kFloor));
  }

  // The edges continue outwards.
  Formula Pick(const Formula& x, const Formula& at) const {
    return x.At(axis_.axis, at.Clamped(0, axis_.from - 1).As(DType::kI64));
  }

  Formula Interpolate(const Formula& x, Formula source) {
    const bool linear = method_.mode == "linear";
    const double shrink =
        c_.Flag("antialias") ? std::min(axis_.scale.value_or(0), 1.0) : 1;
    const double radius = std::ceil((linear ? 1 : 2) / shrink);
    if (!(radius <= kMaxRadius)) {
      c_.builder().Fail(Unimplemented(
          "antialias needs a constant scale of at least {}", 2 / kMaxRadius));
      return x;
    }
    const auto taps = 2 * static_cast<int64_t>(radius);
    source = source.Reshaped({axis_.to, 1});
    const Formula at =
        source.Apply(Fn::kFloor) +
        (Formula::Count(c_, taps).As(DType::kF64) + (1 - radius));
    const Formula distance = (at - source).Apply(Fn::kAbs) * shrink;
    Formula weights =
        linear ? LinearWeight(distance)
               : CubicWeight(distance, c_.Float("cubic_coeff_a", kCubicSlope));
    if (c_.Flag("exclude_outside")) weights = weights.If(Inside(at), 0);
    weights = weights / c_.Reduced(weights, Reduction::kSum, {1});
    return (Pick(x, at) * OnAxis(weights.As(x.dtype()), x))
        .Summed(axis_.axis + 1);
  }

  NodeContext& c_;
  const Method& method_;
  const ResizedAxis& axis_;
  const Formula roi_;
};

// The fraction with the least denominator that rounds to this float, by
// continued fractions. A model that says 1 / 300 means it.
std::pair<int64_t, int64_t> SimplestFraction(float scale) {
  std::pair<int64_t, int64_t> earlier = {0, 1};
  std::pair<int64_t, int64_t> fraction = {1, 0};
  double rest = scale;
  do {
    const auto whole = static_cast<int64_t>(rest);
    earlier =
        std::exchange(fraction, {whole * fraction.first + earlier.first,
                                 whole * fraction.second + earlier.second});
    rest = 1 / (rest - static_cast<double>(whole));
  } while (static_cast<float>(static_cast<double>(fraction.first) /
                              static_cast<double>(fraction.second)) != scale);
  return fraction;
}

void SetScale(NodeContext& c, ResizedAxis& axis, const Dim& up,
              const Dim& down) {
  axis.up = Formula::OfSize(c, up).As(DType::kF64);
  axis.down = Formula::OfSize(c, down).As(DType::kF64);
  if (up.is_constant() && down.is_constant() && down != 0) {
    axis.scale =
        static_cast<double>(up.offset()) / static_cast<double>(down.offset());
  }
}

absl::Status ApplyConstantScale(NodeContext& c, ResizedAxis& axis,
                                double given) {
  if (!(given >= 0x1p-16 && given <= 0x1p16))
    return InvalidArgument("a scale is {}", given);
  const auto [up, down] = SimplestFraction(static_cast<float>(given));
  SetScale(c, axis, up, down);
  axis.to = FloorDiv(axis.from * up, down);
  return absl::OkStatus();
}

// A scalar. Exports join constant scales to computed ones, and stay constant.
Formula ElementOf(NodeContext& c, Value vector, Dim index) {
  const Node producer = c.builder().region().node(vector);
  for (size_t i = 0; producer.Is<Concat>() && i < producer.operands.size();
       ++i) {
    const Dim rest = index - c.extent(producer.operands[i], 0);
    if (!rest.is_constant())
      return {c, c.Entry(producer.operands[i], 0, index)};
    if (rest.offset() < 0) return ElementOf(c, producer.operands[i], index);
    index = rest;
  }
  return {c, c.Entry(vector, 0, index)};
}

absl::Status ApplyScales(NodeContext& c, Value scales,
                         std::vector<ResizedAxis>& axes) {
  if (!scales.valid() || c.dtype(scales) != DType::kF32 ||
      c.shape(scales) != Shape{std::ssize(axes)})
    return InvalidArgument("needs {} scales of f32, or sizes", axes.size());
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    const Formula scale = ElementOf(c, scales, i);
    if (const KnownTensor* known = c.builder().Known(scale)) {
      GRAFT_RETURN_IF_ERROR(
          ApplyConstantScale(c, axes[i], known->elements[0].real));
      continue;
    }
    axes[i].up = scale.As(DType::kF64);
    axes[i].down = c.builder().Scalar(DType::kF64, 1);
    GRAFT_ASSIGN_OR_RETURN(axes[i].to,
                           c.Measure((scale * axes[i].from).As(DType::kI64)));
  }
  return absl::OkStatus();
}

absl::Status ApplySizes(NodeContext& c, std::vector<ResizedAxis>& axes) {
  GRAFT_ASSIGN_OR_RETURN(const Shape sizes, c.Sizes(3, Signs::kNotNegative));
  GRAFT_ASSIGN_OR_RETURN(const std::string policy,
                         c.Choice("keep_aspect_ratio_policy",
                                  {"stretch", "not_larger", "not_smaller"}));
  if (sizes.size() != axes.size())
    return InvalidArgument("has {} sizes for {} axes", sizes.size(),
                           axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    axes[i].to = sizes[i];
    SetScale(c, axes[i], sizes[i], axes[i].from);
    if (!axes[i].scale && policy != "stretch")
      return Unimplemented("{} needs constant sizes", policy);
  }
  if (policy == "stretch" || axes.empty()) return absl::OkStatus();
  const auto [least, most] = std::ranges::minmax(axes, {}, &ResizedAxis::scale);
  const ResizedAxis& chosen = policy == "not_larger" ? least : most;
  for (ResizedAxis& axis : axes) {
    SetScale(c, axis, chosen.to, chosen.from);
    axis.to =
        FloorDiv(axis.from * chosen.to * 2 + chosen.from, chosen.from * 2);
  }
  return absl::OkStatus();
}

// `scales` is invalid if the node has sizes.
Result ResizeBy(NodeContext& c, const Method& method, Value scales) {
  Formula x = Formula::Input(c, 0);
  GRAFT_ASSIGN_OR_RETURN(
      const Extents listed,
      ToAxes(c.IntList("axes", AxesFrom(0, c.rank(x))), c.rank(x)));
  std::vector<ResizedAxis> axes;
  for (const int64_t axis : listed) axes.push_back({axis, x.extent(axis)});
  GRAFT_RETURN_IF_ERROR(c.has(3) ? ApplySizes(c, axes)
                                 : ApplyScales(c, scales, axes));
  if (method.mode != "nearest") {
    if (!IsFloat(x.dtype()))
      return Unimplemented("mode {} takes only floats", method.mode);
    x = Formula::WideInput(c, 0);
  }
  const bool crops = method.coordinates == "tf_crop_and_resize";
  if (crops && !c.has(1)) return InvalidArgument("needs a region of interest");
  for (int64_t i = 0; i < std::ssize(axes) && x.valid(); ++i) {
    const ResizedAxis& axis = axes[i];
    Value roi;
    if (crops) {
      roi = Formula::Input(c, 1)
                .Reshaped({2, std::ssize(axes)})
                .Entry(1, i)
                .As(DType::kF64);
    }
    if (crops || axis.to != axis.from || axis.scale.value_or(1) != 1)
      x = Resampler(c, method, axis, roi).Run(x);
  }
  return x.As(c.dtype(c.input(0)));
}

// Before opset 11 there is no choice of coordinates. Its way to round is down,
// but up where an axis shrinks.
Result Upsample(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const std::string mode,
                         c.Choice("mode", {"nearest", "linear", "bilinear"}));
  const std::vector<double> stated = c.FloatList("scales");
  const Value scales = c.has(1)
                           ? c.input(1)
                           : c.builder().Add(Constant{Tensor::FromDoubles(
                                 DType::kF32, {std::ssize(stated)}, stated)});
  return ResizeBy(
      c, {mode == "nearest" ? mode : "linear", "asymmetric", "by_scale"},
      scales);
}

Result Resize(NodeContext& c) {
  if (c.opset() < 11) return Upsample(c);
  Method method;
  GRAFT_ASSIGN_OR_RETURN(method.mode,
                         c.Choice("mode", {"nearest", "linear", "cubic"}));
  GRAFT_ASSIGN_OR_RETURN(
      method.coordinates,
      c.Choice("coordinate_transformation_mode",
               {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                "align_corners", "asymmetric", "tf_crop_and_resize",
                "tf_half_pixel_for_nn"}));
  GRAFT_ASSIGN_OR_RETURN(
      method.rounding,
      c.Choice("nearest_mode",
               {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  return ResizeBy(c, method, c.input(2));
}

}  // namespace

Lowerings ResizeLowerings() {
  return {{"Resize", {1, Resize}}, {"Upsample", {1, Upsample}}};
}

}  // namespace graft::onnx

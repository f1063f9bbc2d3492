// ONNX's Resize, which vision models use on their position tables.
#include <cmath>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

// The most source entries on each side of one result, when antialiasing.
constexpr double kMaxRadius = 1 << 16;

struct ResizedAxis {
  int64_t axis = 0;
  Dim from;
  Dim to;
  std::optional<double> scale;  // Else to / from, which depends on the inputs.
  double roi_start = 0;
  double roi_end = 1;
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
  Resampler(NodeContext& c, const Method& method, const ResizedAxis& axis)
      : c_(c), b_(c.builder()), method_(method), axis_(axis) {}

  Value Run(Value x) {
    const Value source = Source();
    const Value y = method_.mode == "nearest" ? Pick(x, Nearest(source))
                                              : Interpolate(x, source);
    if (method_.coordinates != "tf_crop_and_resize") return y;
    const Value fill =
        b_.Scalar(c_.dtype(y), c_.Float("extrapolation_value", 0));
    return b_.Apply(Fn::kSelect,
                    {OnAxis(Inside(source), x, {axis_.to}), y, fill});
  }

 private:
  Value Real(const Dim& size) {
    return b_.CastTo(b_.Add(Size{size}), DType::kF64);
  }
  Value Number(double value) { return b_.Scalar(DType::kF64, value); }
  Value Do(Fn fn, Value left, Value right) {
    return b_.Apply(fn, {left, right});
  }
  Value Do(Fn fn, Value left, double right) {
    return b_.Apply(fn, left, right);
  }

  Value Inside(Value at) {
    return Do(Fn::kAnd, Do(Fn::kGe, at, 0),
              Do(Fn::kLe, at, Real(axis_.from - 1)));
  }

  // `value` reshaped so that it lines up with the resized axis of `x`.
  Value OnAxis(Value value, Value x, Shape shape) {
    shape.insert(shape.end(), c_.rank(x) - 1 - axis_.axis, 1);
    return b_.ReshapeTo(value, shape);
  }

  // Where each result lies in the source.
  Value Source() {
    const std::string& how = method_.coordinates;
    const Value at = b_.CastTo(b_.Add(Iota{axis_.to}), DType::kF64);
    const Value scale = axis_.scale
                            ? Number(*axis_.scale)
                            : Do(Fn::kDiv, Real(axis_.to), Real(axis_.from));
    const Value last = Real(axis_.from - 1);
    const auto unless_single = [&](Value many, Value one) {
      return b_.Apply(Fn::kSelect, {Do(Fn::kGt, Real(axis_.to), 1), many, one});
    };
    const auto between_corners = [&](double part) {
      return Do(Fn::kDiv, Do(Fn::kMul, Do(Fn::kMul, at, part), last),
                Real(axis_.to - 1));
    };
    if (how == "asymmetric") return Do(Fn::kDiv, at, scale);
    if (how == "align_corners") return unless_single(between_corners(1), at);
    if (how == "tf_crop_and_resize") {
      const double part = axis_.roi_end - axis_.roi_start;
      return Do(
          Fn::kAdd,
          unless_single(between_corners(part), Do(Fn::kMul, last, part / 2)),
          Do(Fn::kMul, last, axis_.roi_start));
    }
    const Value centred =
        Do(Fn::kSub, Do(Fn::kDiv, Do(Fn::kAdd, at, 0.5), scale), 0.5);
    if (how == "pytorch_half_pixel") return unless_single(centred, at);
    if (how == "half_pixel") return centred;
    const Value unused =
        Do(Fn::kSub, Real(axis_.from), Do(Fn::kDiv, Real(axis_.to), scale));
    return Do(Fn::kAdd, centred, Do(Fn::kMul, unused, 0.5));
  }

  Value Nearest(Value source) {
    const std::string& how = method_.rounding;
    if (how == "round_prefer_floor")
      return b_.Apply(Fn::kCeil, {Do(Fn::kSub, source, 0.5)});
    if (how == "round_prefer_ceil")
      return b_.Apply(Fn::kFloor, {Do(Fn::kAdd, source, 0.5)});
    return b_.Apply(how == "floor" ? Fn::kFloor : Fn::kCeil, {source});
  }

  // The edges continue outwards.
  Value Pick(Value x, Value at) {
    at = Do(Fn::kMin, Do(Fn::kMax, at, 0), Real(axis_.from - 1));
    return b_.Add(Gather{axis_.axis}, {x, b_.CastTo(at, DType::kI64)});
  }

  Value Polynomial(Value x, std::initializer_list<double> from_highest) {
    Value sum = Number(0);
    for (const double coefficient : from_highest)
      sum = Do(Fn::kAdd, Do(Fn::kMul, sum, x), coefficient);
    return sum;
  }

  Value Weight(Value distance) {
    if (method_.mode == "linear")
      return Do(Fn::kMax, Do(Fn::kSub, Number(1), distance), 0);
    const double a = c_.Float("cubic_coeff_a", -0.75);
    return b_.Apply(
        Fn::kSelect,
        {Do(Fn::kLe, distance, 1), Polynomial(distance, {a + 2, -a - 3, 0, 1}),
         Polynomial(Do(Fn::kMin, distance, 2), {a, -5 * a, 8 * a, -4 * a})});
  }

  Value Interpolate(Value x, Value source) {
    const double shrink =
        c_.Flag("antialias") ? std::min(axis_.scale.value_or(0), 1.0) : 1;
    const double radius =
        std::ceil((method_.mode == "linear" ? 1 : 2) / shrink);
    if (!(radius <= kMaxRadius)) {
      b_.Fail(Unimplemented("antialias needs a constant scale of at least {}",
                            2 / kMaxRadius));
      return {};
    }
    const auto taps = 2 * static_cast<int64_t>(radius);
    source = b_.ReshapeTo(source, {axis_.to, 1});
    const Value at = Do(
        Fn::kAdd, b_.Apply(Fn::kFloor, {source}),
        Do(Fn::kAdd, b_.CastTo(b_.Add(Iota{taps}), DType::kF64), 1 - radius));
    Value weights = Weight(
        Do(Fn::kMul, b_.Apply(Fn::kAbs, {Do(Fn::kSub, at, source)}), shrink));
    if (c_.Flag("exclude_outside"))
      weights = b_.Apply(Fn::kSelect, {Inside(at), weights, Number(0)});
    weights = Do(Fn::kDiv, weights, c_.Reduced(weights, Reduction::kSum, {1}));
    const Value terms =
        Do(Fn::kMul, Pick(x, at),
           OnAxis(b_.CastTo(weights, c_.dtype(x)), x, {axis_.to, taps}));
    return c_.Entry(c_.Reduced(terms, Reduction::kSum, {axis_.axis + 1}),
                    axis_.axis + 1, 0);
  }

  NodeContext& c_;
  Builder& b_;
  const Method& method_;
  const ResizedAxis& axis_;
};

absl::StatusOr<std::vector<double>> Reals(NodeContext& c, size_t input,
                                          size_t count) {
  const KnownTensor* known = c.builder().Known(c.input(input));
  if (known == nullptr || !IsFloat(known->dtype) ||
      known->elements.size() != count)
    return Unimplemented("input {} must be {} constant floats", input, count);
  std::vector<double> reals;
  reals.reserve(count);
  for (const KnownElement& element : known->elements)
    reals.push_back(element.real);
  return reals;
}

absl::Status ApplyScales(NodeContext& c, std::vector<ResizedAxis>& axes) {
  GRAFT_ASSIGN_OR_RETURN(const auto scales, Reals(c, 2, axes.size()));
  for (size_t i = 0; i < axes.size(); ++i) {
    if (!(scales[i] >= 0x1p-16 && scales[i] <= 0x1p16))
      return InvalidArgument("a scale is {}", scales[i]);
    // A float is a whole number over a power of two.
    double whole = scales[i];
    int64_t power = 1;
    for (; whole != std::floor(whole) && power < (int64_t{1} << 40); power *= 2)
      whole *= 2;
    axes[i].scale = scales[i];
    axes[i].to = FloorDiv(axes[i].from * static_cast<int64_t>(whole), power);
  }
  return absl::OkStatus();
}

absl::Status ApplySizes(NodeContext& c, std::vector<ResizedAxis>& axes) {
  GRAFT_ASSIGN_OR_RETURN(const Shape sizes, c.Sizes(3));
  GRAFT_ASSIGN_OR_RETURN(const std::string policy,
                         c.Choice("keep_aspect_ratio_policy",
                                  {"stretch", "not_larger", "not_smaller"}));
  if (sizes.size() != axes.size())
    return InvalidArgument("has {} sizes for {} axes", sizes.size(),
                           axes.size());
  std::set<double> scales;
  for (size_t i = 0; i < axes.size(); ++i) {
    ResizedAxis& axis = axes[i];
    axis.to = sizes[i];
    if (axis.to.is_constant() && axis.from.is_constant() && axis.from != 0) {
      axis.scale = static_cast<double>(axis.to.offset()) /
                   static_cast<double>(axis.from.offset());
      scales.insert(*axis.scale);
    } else if (policy != "stretch") {
      return Unimplemented("{} needs constant sizes", policy);
    }
  }
  if (policy == "stretch") return absl::OkStatus();
  for (ResizedAxis& axis : axes) {
    const double scale =
        policy == "not_larger" ? *scales.begin() : *scales.rbegin();
    axis.scale = scale;
    axis.to = std::llround(scale * static_cast<double>(axis.from.offset()));
  }
  return absl::OkStatus();
}

Result Resize(NodeContext& c) {
  Method method;
  GRAFT_ASSIGN_OR_RETURN(method.mode,
                         c.Choice("mode", {"nearest", "linear", "cubic"}));
  GRAFT_ASSIGN_OR_RETURN(
      method.coordinates,
      c.Choice("coordinate_transformation_mode",
               {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                "align_corners", "asymmetric", "tf_crop_and_resize"}));
  GRAFT_ASSIGN_OR_RETURN(
      method.rounding,
      c.Choice("nearest_mode",
               {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  Value x = c.input(0);
  GRAFT_ASSIGN_OR_RETURN(
      const Extents listed,
      ToAxes(c.IntList("axes", AxesFrom(0, c.rank(x))), c.rank(x)));
  std::vector<ResizedAxis> axes;
  for (const int64_t axis : listed) axes.push_back({axis, c.extent(x, axis)});
  GRAFT_RETURN_IF_ERROR(c.has(3) ? ApplySizes(c, axes) : ApplyScales(c, axes));
  if (method.coordinates == "tf_crop_and_resize") {
    GRAFT_ASSIGN_OR_RETURN(const auto roi, Reals(c, 1, 2 * axes.size()));
    for (size_t i = 0; i < axes.size(); ++i) {
      axes[i].roi_start = roi[i];
      axes[i].roi_end = roi[axes.size() + i];
    }
  }
  if (method.mode != "nearest") {
    if (!IsFloat(c.dtype(x)))
      return Unimplemented("mode {} takes only floats", method.mode);
    x = c.Widened(x);
  }
  for (const ResizedAxis& axis : axes) {
    const bool same = axis.to == axis.from && axis.scale.value_or(1) == 1 &&
                      axis.roi_start == 0 && axis.roi_end == 1;
    if (!same && x.valid()) x = Resampler(c, method, axis).Run(x);
  }
  return c.builder().CastTo(x, c.dtype(c.input(0)));
}

}  // namespace

Lowerings ResizeLowerings() { return {{"Resize", {1, Resize}}}; }

}  // namespace graft::onnx

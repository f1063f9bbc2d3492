// Reads an image between its pixels.
#pragma once

#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/spatial/interpolation.h"

namespace graft::onnx {

// Reads all channels of a pixel at once, one corner of the points at a time.
class Sampler {
 public:
  enum class Mode : uint8_t { kNearest, kLinear, kCubic };
  enum class Outside : uint8_t {
    kZero,
    kBorder,
    kMirrorAtEdge,
    kMirrorAtCentre
  };

  // The images as rows of channels, and then a row of zeros.
  static Formula Pixels(const Formula& images) {
    if (!images.valid()) return images;
    Shape shape = images.shape();
    const Dim channels = images.extent(1);
    shape[1] = 1;
    const Dim count = ElementCount(shape);
    return images.Moved(1, std::ssize(shape) - 1)
        .Reshaped({count, channels})
        .Resized(0, count + 1);
  }

  // `sides` are the extents of one image.
  Sampler(NodeContext& c, Value pixels, Shape sides, Mode mode, Outside outside)
      : c_(c),
        pixels_(c, pixels),
        sides_(std::move(sides)),
        mode_(mode),
        outside_(outside) {}

  // `image` is an i64, and `point` has a coordinate in pixels for each side.
  // They broadcast, and the result has the channels after their axes. `join`
  // combines the weighted corners.
  Formula Read(const Formula& image, const std::vector<Formula>& point,
               Fn join = Fn::kAdd) {
    std::vector<std::vector<Tap>> taps;
    Extents counts;
    for (size_t i = 0; i < sides_.size(); ++i)
      counts.push_back(
          std::ssize(taps.emplace_back(Taps(point[i], sides_[i]))));
    std::optional<Formula> result;
    Extents corner(counts.size());
    do {
      Tap whole{image, image.Like(Value{}), image.Like(Value{})};
      for (size_t i = 0; i < sides_.size(); ++i)
        whole = Within(whole, taps[i][corner[i]], sides_[i]);
      const Formula term = Weighted(whole);
      result = result ? result->Apply(join, term) : term;
    } while (NextIndex(corner, counts));
    return *result;
  }

 private:
  struct Tap {
    Formula index;
    Formula weight;  // Invalid for 1.
    Formula inside;  // Invalid if it always is.
  };

  static Tap Within(const Tap& outer, const Tap& inner, const Dim& side) {
    return {outer.index * side + inner.index,
            outer.weight.valid() ? outer.weight * inner.weight : inner.weight,
            outer.inside.valid() ? outer.inside & inner.inside : inner.inside};
  }

  Formula Weighted(const Tap& tap) {
    const Formula read = pixels_.At(
        0, tap.inside.valid() ? tap.index.If(tap.inside, pixels_.extent(0) - 1)
                              : tap.index);
    if (!tap.weight.valid()) return read;
    return read * c_.WithAxis(tap.weight, c_.rank(tap.weight));
  }

  std::vector<Tap> Taps(Formula at, const Dim& side) {
    // Infinities have no fraction, and no integer holds them.
    constexpr double kFar = 0x1p40;
    at = at.Clamped(-kFar, kFar);
    if (mode_ == Mode::kNearest) {
      const Formula nearest(c_, LowerWith(c_, "Round", {at}, {}));
      return {Placed(nearest.As(DType::kI64), at.Like(Value{}), side)};
    }
    const Formula below = at.Apply(Fn::kFloor);
    const int radius = mode_ == Mode::kLinear ? 1 : 2;
    std::vector<Tap> taps;
    for (int offset = 1 - radius; offset <= radius; ++offset) {
      const Formula distance = (at - below - offset).Apply(Fn::kAbs);
      const Formula weight = radius == 1 ? LinearWeight(distance)
                                         : CubicWeight(distance, kCubicSlope);
      taps.push_back(Placed(below.As(DType::kI64) + offset,
                            weight.As(pixels_.dtype()), side));
    }
    return taps;
  }

  Tap Placed(const Formula& index, const Formula& weight, const Dim& side) {
    const Formula always = index.Like(Value{});
    if (outside_ == Outside::kZero)
      return {index, weight, (index >= 0) & (index < side)};
    if (outside_ == Outside::kBorder)
      return {index.Clamped(0, side - 1), weight, always};
    const bool at_edge = outside_ == Outside::kMirrorAtEdge;
    const Dim period = side * 2 - (at_edge ? 0 : 2);
    const Formula folded = index.Like(c_.Modulo(index, index.Like(period)));
    return {folded.Apply(Fn::kMin, period - (at_edge ? 1 : 0) - folded), weight,
            always};
  }

  NodeContext& c_;
  Formula pixels_;
  Shape sides_;
  Mode mode_;
  Outside outside_;
};

}  // namespace graft::onnx

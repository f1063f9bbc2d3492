// ONNX's RoiAlign. Each iteration of a loop takes one sample of every bin, so
// regions of any size need no more memory than the result.
#include <limits>

#include "graft/frontends/onnx/regions.h"
#include "graft/frontends/onnx/spatial/sampler.h"

namespace graft::onnx {
namespace {

// The bins of each region along one side, all as [regions, 1, 1].
struct Bins {
  Formula start;
  Formula size;
  Formula samples;  // In each bin.
};

class RoiAlign {
 public:
  explicit RoiAlign(NodeContext& c) : c_(c) {}

  Result Lower() {
    GRAFT_ASSIGN_OR_RETURN(const std::string mode,
                           c_.Choice("mode", {"avg", "max"}));
    GRAFT_ASSIGN_OR_RETURN(const std::string coordinates,
                           c_.Choice("coordinate_transformation_mode",
                                     {"half_pixel", "output_half_pixel"}));
    if (c_.rank(x_) != 4) return InvalidArgument("X must have rank 4");
    join_ = mode == "avg" ? Fn::kAdd : Fn::kMax;
    centred_ = c_.opset() >= 16 && coordinates == "half_pixel";
    bins_ = {BinsAlong(0), BinsAlong(1)};
    pixels_ = Sampler::Pixels(x_);
    // Looking them up refuses any that the batch does not hold.
    images_ = Formula::Count(c_, x_.extent(0))
                  .At(0, c_.Expect(c_.input(2), {grid_[0]}, "batch_indices"))
                  .Reshaped({grid_[0], 1, 1});
    const Formula samples = bins_[0].samples * bins_[1].samples;
    const Formula most = samples.Reshaped({grid_[0]}).Resized(0, grid_[0] + 1);
    const Value count = most.Like(c_.Reduced(most, Reduction::kMax, {0}))
                            .Reshaped({})
                            .As(DType::kI64);
    const Value nothing = c_.Filled(
        {x_.dtype(), {grid_[0], grid_[1], grid_[2], x_.extent(1)}},
        join_ == Fn::kAdd ? 0 : -std::numeric_limits<double>::infinity());
    GRAFT_RETURN_IF_ERROR(c_.builder().status());
    GRAFT_ASSIGN_OR_RETURN(const std::vector<Value> results,
                           AddLoop(c_, count, {}, {nothing},
                                   std::bind_front(&RoiAlign::Iterate, this)));
    const Formula taken = samples.Reshaped({grid_[0], 1, 1, 1}).As(x_.dtype());
    const Formula all(c_, results[0]);
    return (join_ == Fn::kAdd ? all / taken : all)
        .If(taken > 0, 0)
        .Moved(3, 1)
        .As(c_.dtype(c_.input(0)));
  }

 private:
  // A region is x1, y1, x2, y2.
  Bins BinsAlong(int64_t side) {
    const Formula corners(
        c_, c_.Widened(c_.Expect(c_.input(1), {grid_[0], 4}, "rois")));
    const auto edge = [&](int64_t column) {
      return corners.Entry(1, column - side).Reshaped({grid_[0], 1, 1}) *
                 c_.Float("spatial_scale", 1) -
             (centred_ ? 0.5 : 0);
    };
    const Formula length = edge(3) - edge(1);
    const Formula size =
        (centred_ ? length : length.Apply(Fn::kMax, 1)) / grid_[1 + side];
    const auto ratio = static_cast<double>(c_.Int("sampling_ratio", 0));
    return {edge(1), size,
            ratio > 0 ? size.Like(c_.Filled(c_.type(size), ratio))
                      : size.Apply(Fn::kCeil).Apply(Fn::kMax, 0)};
  }

  // A sample more than a pixel outside the image is zero.
  absl::StatusOr<Yield> Iterate(RegionWriter& body, const Dim& index,
                                const std::vector<Value>& carried) {
    NodeContext& c = body.context();
    const auto captured = [&](Value outer) {
      return Formula(c, body.Capture(outer));
    };
    const Formula columns = captured(bins_[1].samples);
    const std::array sample = {(index / columns).Apply(Fn::kFloor),
                               index % columns};
    const Shape sides = {x_.extent(2), x_.extent(3)};
    std::vector<Formula> point;
    for (int64_t side = 0; side < 2; ++side) {
      const Bins& bins = bins_[side];
      const Formula size = captured(bins.size);
      const Formula bin = Formula::Along(c, grid_, 1 + side).As(size.dtype());
      point.push_back(captured(bins.start) + bin * size +
                      (sample[side] + 0.5) * size / captured(bins.samples));
    }
    const auto near = [&](int64_t side) {
      return (point[side] >= -1) & (point[side] <= sides[side]);
    };
    const Formula read =
        Sampler(c, captured(pixels_), sides, Sampler::Mode::kLinear,
                Sampler::Outside::kBorder)
            .Read(captured(images_),
                  {point[0].Clamped(0, sides[0] - 1),
                   point[1].Clamped(0, sides[1] - 1)},
                  join_)
            .If(c.WithAxis(near(0) & near(1), 3), 0);
    const Value due = c.WithAxis(sample[0] < captured(bins_[0].samples), 3);
    return Yield{{read.Apply(join_, carried[0]).If(due, carried[0])}};
  }

  NodeContext& c_;
  const Formula x_ = Formula::WideInput(c_, 0);
  const Shape grid_ = {c_.extent(c_.input(1), 0), c_.Int("output_height", 1),
                       c_.Int("output_width", 1)};
  Fn join_ = Fn::kAdd;
  bool centred_ = false;
  std::vector<Bins> bins_;  // Down, and across.
  Value pixels_;
  Value images_;
};

}  // namespace

Lowerings RoiAlignLowerings() {
  return {
      {"RoiAlign", {3, [](NodeContext& c) { return RoiAlign(c).Lower(); }}}};
}

}  // namespace graft::onnx

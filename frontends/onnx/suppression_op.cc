// ONNX's NonMaxSuppression. An iteration picks one box for every class.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/regions.h"

namespace graft::onnx {
namespace {

// All are [batch, classes, boxes, 1 or 2], with the best box first.
struct RankedBoxes {
  Formula number;
  Formula low;
  Formula high;
};

RankedBoxes RankBoxes(NodeContext& c, Value boxes, Value scores) {
  Builder& b = c.builder();
  const Value order = b.Add(TopK{2, c.extent(scores, 2)}, {scores});
  const Formula ranked(
      c, b.Add(Gather{}, {boxes, c.Coordinate(c.shape(order), 0), order}));
  const Formula number(c, c.WithAxis(order, 3));
  const Formula first = ranked.Part(3, 0, 2);
  const Formula second = ranked.Part(3, 2, 2);
  if (c.Flag("center_point_box"))
    return {number, first - second / 2, first + second / 2};
  return {number, first.Apply(Fn::kMin, second), first.Apply(Fn::kMax, second)};
}

Formula AreaBetween(Formula low, Formula high) {
  const Formula sides = (high - low).Apply(Fn::kMax, 0);
  return sides.Part(3, 0, 1) * sides.Part(3, 1, 1);
}

Value AnyOf(Formula flags) {
  return flags.As(DType::kI64)
             .Reshaped({ElementCount(flags.shape())})
             .Summed(0) > 0;
}

// The piece is the number of each class's best box that is left, or -1.
Yield PickBoxes(NodeContext& c, const RankedBoxes& boxes, Formula left,
                Value threshold) {
  const Formula at(c, c.Reduced(left.As(DType::kI32), Reduction::kArgMax, {2}));
  const auto best = [&](Formula x) {
    const Broadcast row{x.Part(2, 0, 1).shape()};
    return x.Like(c.TakeAlong(x, c.builder().Add(row, {at}), 2));
  };
  const Formula areas = AreaBetween(boxes.low, boxes.high);
  const Formula shared =
      AreaBetween(boxes.low.Apply(Fn::kMax, best(boxes.low)),
                  boxes.high.Apply(Fn::kMin, best(boxes.high)));
  const Formula overlaps = shared / (areas + best(areas) - shared) > threshold;
  const Formula rest =
      left & overlaps.Apply(Fn::kNot) & (at < c.Coordinate(left.shape(), 2));
  const Formula picked = best(boxes.number).If(best(left), -1);
  return {{rest},
          {picked.Reshaped({1, left.extent(0), left.extent(1)})},
          AnyOf(rest)};
}

// From [batch, classes, picks] to a row (batch, class, box) for each pick.
Value ListPicks(NodeContext& c, Formula picks) {
  const Formula places(c, LowerAs(c, "NonZero", {picks >= 0}));
  const Value boxes =
      c.builder().Add(Gather{}, {picks, places.Part(0, 0, 1),
                                 places.Part(0, 1, 1), places.Part(0, 2, 1)});
  return c.builder().Permute(c.Join({places.Part(0, 0, 2), boxes}, 0), {1, 0});
}

Result NonMaxSuppression(NodeContext& c) {
  Builder& b = c.builder();
  const Value scores = c.input(1);
  if (c.rank(scores) != 3)
    return InvalidArgument("the scores must have rank 3");
  const auto is_given = [&](size_t input) {
    return c.has(input) && ElementCount(c.shape(c.input(input))) != 0;
  };
  const auto scalar = [&](size_t input, DType dtype) {
    return is_given(input) ? b.ReshapeTo(c.input(input), {})
                           : b.Scalar(dtype, 0);
  };
  const RankedBoxes boxes = RankBoxes(
      c,
      c.Expect(c.input(0), {c.extent(scores, 0), c.extent(scores, 2), 4},
               "the boxes"),
      scores);
  const Formula ranked(c, c.TakeAlong(c.WithAxis(scores, 3), boxes.number, 2));
  const Formula admitted =
      is_given(4) ? ranked > scalar(4, DType::kF32) : boxes.number >= 0;
  const Value threshold = scalar(3, DType::kF32);
  const auto iterate = [&](RegionWriter& body, const Dim&,
                           const std::vector<Value>& carried) {
    NodeContext& inner = body.context();
    const auto within = [&](Value x) {
      return Formula(inner, body.Capture(x));
    };
    return PickBoxes(
        inner, {within(boxes.number), within(boxes.low), within(boxes.high)},
        {inner, carried[0]}, within(threshold));
  };
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<Value> results,
      AddLoop(c, scalar(2, DType::kI64), AnyOf(admitted), {admitted}, iterate));
  return ListPicks(c, Formula(c, results[1]).Moved(0, 2));
}

}  // namespace

Lowerings SuppressionLowerings() {
  return {{"NonMaxSuppression", {2, NonMaxSuppression}}};
}

}  // namespace graft::onnx

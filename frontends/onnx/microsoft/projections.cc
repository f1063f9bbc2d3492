#include "graft/frontends/onnx/microsoft/projections.h"

#include "graft/ir/support/text.h"

namespace graft::onnx {

std::optional<double> GivenScale(const NodeContext& c) {
  const double scale = c.Float("scale", 0);
  return scale == 0 ? std::nullopt : std::optional(scale);
}

Projections Unpack(NodeContext& c, Value packed, int64_t axis,
                   const std::array<Dim, 3>& lengths) {
  packed = c.Fit(packed, axis, lengths[0] + lengths[1] + lengths[2]);
  if (c.extent(packed, axis) != lengths[0] + lengths[1] + lengths[2]) {
    c.builder().Fail(InvalidArgument("{} does not hold projections of {}",
                                     ToString(c.shape(packed)),
                                     Join(lengths, ", ")));
  }
  return {c.Part(packed, axis, 0, lengths[0]),
          c.Part(packed, axis, lengths[0], lengths[1]),
          c.Part(packed, axis, lengths[0] + lengths[1], lengths[2])};
}

Value PositionsFrom(NodeContext& c, Value first, const Dim& count, int64_t rank,
                    int64_t axis) {
  Builder& b = c.builder();
  Shape shape(rank, 1);
  shape[0] = ElementCount(c.shape(first));
  first = b.ReshapeTo(first, shape);
  shape[axis] = count;
  return b.Apply(Fn::kAdd, {first, c.Coordinate(shape, axis)});
}

Value WriteTokens(NodeContext& c, Value cache, Value added, Value first) {
  Builder& b = c.builder();
  const Shape room = {c.extent(added, 0), c.extent(added, 1),
                      c.extent(cache, 2), c.extent(added, 3)};
  const Value positions = PositionsFrom(c, first, c.extent(added, 2), 4, 2);
  return b.Add(Scatter{2},
               {c.Expect(cache, room, "the past"),
                b.Add(Broadcast{c.shape(added)}, {positions}), added});
}

}  // namespace graft::onnx

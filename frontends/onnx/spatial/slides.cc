#include "graft/frontends/onnx/spatial/slides.h"

#include <algorithm>

#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

void Place(NodeContext& c, Slide& s, const Dim& extent,
           std::string_view padding) {
  const SymbolRanges& ranges = c.solver().ranges();
  if (padding.starts_with("SAME")) {
    s.stops = FloorDiv(extent + s.stride - 1, s.stride);
    const Dim total = Max(s.Reach(s.stops) - extent, 0).Simplify(ranges);
    s.before = FloorDiv(total + (padding == "SAME_LOWER" ? 1 : 0), 2);
    s.after = total - s.before;
    return;
  }
  const Dim padded = extent + s.before + s.after;
  s.stops = FloorDiv(padded - s.Reach(1), s.stride) + 1;
  if (!c.Flag("ceil_mode")) return;
  // No window starts in the padding at the end.
  s.stops = Min(FloorDiv(padded - s.Reach(1) + s.stride - 1, s.stride),
                FloorDiv(extent + s.before - 1, s.stride))
                .Simplify(ranges) +
            1;
  s.overhang = Max(s.Reach(s.stops) - padded, 0).Simplify(ranges);
}

}  // namespace

absl::StatusOr<std::string> AutoPad(const NodeContext& c) {
  return c.Choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

absl::StatusOr<Slides> StatedSlides(NodeContext& c, const Extents& kernel,
                                    const Shape& image) {
  const size_t count = kernel.size();
  GRAFT_ASSIGN_OR_RETURN(const std::string padding, AutoPad(c));
  const Extents strides = c.IntList("strides", Extents(count, 1));
  const Extents dilations = c.IntList("dilations", Extents(count, 1));
  const Extents pads = padding == "NOTSET"
                           ? c.IntList("pads", Extents(2 * count))
                           : Extents(2 * count);
  const auto valid = [](const Extents& list, size_t size, int64_t least) {
    return list.size() == size &&
           std::all_of(list.begin(), list.end(), [&](int64_t x) {
             return Range{least, kMaxSymbolValue}.Contains(x);
           });
  };
  if (count == 0 || image.size() != count + 2 || !valid(kernel, count, 1) ||
      !valid(strides, count, 1) || !valid(dilations, count, 1) ||
      !valid(pads, 2 * count, 0)) {
    return InvalidArgument(
        "kernel [{}], strides [{}], dilations [{}] and pads [{}] do not fit {}",
        Join(kernel, ","), Join(strides, ","), Join(dilations, ","),
        Join(pads, ","), ToString(image));
  }
  Slides slides;
  for (size_t i = 0; i < count; ++i) {
    slides.push_back(
        {kernel[i], strides[i], dilations[i], pads[i], pads[count + i]});
  }
  return slides;
}

absl::StatusOr<Slides> ReadSlides(NodeContext& c, const Extents& kernel,
                                  const Shape& image) {
  GRAFT_ASSIGN_OR_RETURN(const std::string padding, AutoPad(c));
  GRAFT_ASSIGN_OR_RETURN(Slides slides, StatedSlides(c, kernel, image));
  for (size_t i = 0; i < slides.size(); ++i) {
    Place(c, slides[i], image[2 + i], padding);
    c.solver().AssumePositive(slides[i].stops);
  }
  return slides;
}

Shape Stops(const Slides& slides) {
  Shape stops;
  for (const Slide& slide : slides) stops.push_back(slide.stops);
  return stops;
}

Value PadForSlide(NodeContext& c, Value x, int64_t axis, const Slide& s,
                  double fill) {
  return c.Padded(x, axis, s.before, s.after + s.overhang,
                  c.builder().Scalar(c.dtype(x), fill));
}

}  // namespace graft::onnx

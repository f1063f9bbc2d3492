#include <algorithm>

#include "graft/passes/decoder/rules.h"
#include "graft/passes/recognition/constants.h"

namespace graft::dependence {
namespace {

// Larger constants are weights, and not worth reading.
constexpr int64_t kMaxScanned = 1 << 16;

}  // namespace

Description OfConstant(const Frame& frame, const Tensor& tensor) {
  Element element{.magnitude = Magnitude::Any()};
  bool counts = IsInteger(tensor.dtype()) &&
                std::ranges::count(tensor.shape(), tensor.size()) == 1;
  if (tensor.size() > 0 && tensor.size() <= kMaxScanned) {
    const double first = tensor.GetDouble(0);
    bool uniform = true;
    element.magnitude = Magnitude::Of(first);
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const double value = tensor.GetDouble(i);
      uniform &= value == first;
      counts &= value == static_cast<double>(i);
      element.magnitude = element.magnitude | Magnitude::Of(value);
    }
    if (uniform) element = Element::Number(first);
    if (counts && !uniform) {
      return frame.Reshaped(OfIota(frame, tensor.size()), tensor.type().shape);
    }
  }
  Layout layout;
  for (const int64_t extent : tensor.shape()) {
    layout.push_back(PlainAxis(extent, element.number ? Factor::Kind::kRepeats
                                                      : Factor::Kind::kPlain));
  }
  return frame.Describe(std::move(layout),
                        [&](const Case&) { return element; });
}

std::optional<Description> OfMaskTable(const Frame& frame,
                                       const Tensor& tensor) {
  recognition::ConstantInspector inspector;
  const std::optional<recognition::Band> band = inspector.Inspect(tensor).band;
  if (!band || !band->inside || (band->lower && band->prefix != 0))
    return std::nullopt;
  Layout layout;
  for (const int64_t extent : tensor.shape())
    layout.push_back(PlainAxis(extent));
  for (const int slot : {0, 1}) {
    const int axis = slot == 0 ? band->row_axis : band->column_axis;
    layout[axis] = {frame.TokenFactor(0, tensor.shape()[axis])};
    layout[axis][0].slot = slot;
  }
  return frame.Describe(std::move(layout), [&](const Case& where) {
    const Computation at{frame.node, DType::kBool, where};
    const auto ahead = [&](Fn fn, int64_t edge) {
      return Apply(fn,
                   std::array{Element::Integer(Position(1) - Position(0)),
                              Element::Integer(edge)},
                   at);
    };
    Element inside = ahead(Fn::kLe, band->upper);
    if (band->lower)
      inside =
          Apply(Fn::kAnd, std::array{inside, ahead(Fn::kGe, *band->lower)}, at);
    return Apply(Fn::kSelect,
                 std::array{inside, Element::Number(*band->inside),
                            Element::Number(band->outside)},
                 at);
  });
}

}  // namespace graft::dependence

#include "graft/passes/decoder/affine.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/passes/decoder/binding.h"

namespace graft {
namespace {

View Linear(const Dim& offset, Shape shape, Shape strides) {
  return {.offset = offset,
          .shape = std::move(shape),
          .strides = std::move(strides)};
}

bool IsConstantView(const View& view) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != 0) return false;
  }
  return true;
}

View Times(View view, const Dim& factor) {
  view.offset = view.offset * factor;
  for (Dim& stride : view.strides) stride = stride * factor;
  return view;
}

View Sum(View a, const View& b) {
  a.offset = a.offset + b.offset;
  for (int axis = 0; axis < a.rank(); ++axis)
    a.strides[axis] = a.strides[axis] + b.strides[axis];
  return a;
}

std::optional<View> FitLine(const Tensor& tensor) {
  if (tensor.size() == 0) return std::nullopt;
  const Extents& shape = tensor.shape();
  View view =
      Linear(tensor.GetInt(0), tensor.type().shape, Shape(shape.size()));
  int64_t step = tensor.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    step /= shape[axis];
    if (shape[axis] > 1) view.strides[axis] = tensor.GetInt(step) - view.offset;
  }
  Extents index(shape.size());
  for (int64_t i = 0; i < tensor.size(); ++i, NextIndex(index, shape)) {
    Dim element = view.offset;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      element = element + view.strides[axis] * index[axis];
    if (element != tensor.GetInt(i)) return std::nullopt;
  }
  return view;
}

}  // namespace

std::optional<View> AffineValues::Flat(Value value) {
  while (std::ssize(known_) <= value.node) {
    const Node& node = region_.nodes[known_.size()];
    const bool counts =
        node.types.size() == 1 && (node.types[0].dtype == DType::kI64 ||
                                   node.types[0].dtype == DType::kI32);
    known_.push_back(counts ? OfNode(node) : std::nullopt);
  }
  return known_[value.node];
}

std::optional<View> AffineValues::Shaped(Value value) {
  const std::optional<View> flat = Flat(value);
  const Shape& shape = region_.type(value).shape;
  return !flat || flat->shape == shape ? flat : flat->Reshaped(shape);
}

std::optional<View> AffineValues::OfNode(const Node& node) {
  const Shape& shape = node.types[0].shape;
  if (const auto* op = node.As<Size>()) return Linear(op->value, {}, {});
  if (const auto* op = node.As<Measure>()) return Linear(op->size, {}, {});
  if (const auto* op = node.As<Constant>()) return FitLine(op->value);
  if (node.Is<Iota>()) return Linear(0, shape, {1});
  if (node.Is<Parameter>()) {
    if ((node.name != kCachePosition && node.name != kPositionIds) ||
        shape.empty())
      return std::nullopt;
    return Linear(Dim::Symbol(kPastSymbol), {shape.back()}, {1})
        .BroadcastTo(shape);
  }
  if (node.Is<Elementwise>()) return OfElementwise(node);
  if (node.Is<Gather>()) return OfGather(node);
  if (node.Is<Cast>() || node.Is<Reshape>()) return Flat(node.operands[0]);
  const std::optional<View> x =
      node.IsLayout() ? Shaped(node.operands[0]) : std::nullopt;
  if (!x) return std::nullopt;
  if (const auto* op = node.As<Transpose>()) return x->Transposed(op->order);
  if (const auto* op = node.As<Slice>()) return x->Sliced(*op);
  return x->BroadcastTo(shape);
}

std::optional<View> AffineValues::OfElementwise(const Node& node) {
  std::vector<View> x;
  for (const Value operand : node.operands) {
    const std::optional<View> view = Shaped(operand);
    if (!view) return std::nullopt;
    x.push_back(view->BroadcastTo(node.types[0].shape));
  }
  if (node.Is(Fn::kNeg)) return Times(x[0], -1);
  if (node.Is(Fn::kAdd)) return Sum(x[0], x[1]);
  if (node.Is(Fn::kSub)) return Sum(x[0], Times(x[1], -1));
  if (x.size() != 2) return std::nullopt;
  if (!IsConstantView(x[1])) std::swap(x[0], x[1]);
  if (!IsConstantView(x[1])) return std::nullopt;
  if (node.Is(Fn::kMul)) return Times(x[0], x[1].offset);
  if (!IsConstantView(x[0]) || !(node.Is(Fn::kMax) || node.Is(Fn::kMin)))
    return std::nullopt;
  const Dim &a = x[0].offset, &b = x[1].offset;
  x[0].offset = (node.Is(Fn::kMax) ? Max(a, b) : Min(a, b)).Simplify(ranges_);
  return x[0];
}

// An index past the end is an error, so it need not be ruled out.
std::optional<View> AffineValues::OfGather(const Node& node) {
  if (node.operands.size() != 2) return std::nullopt;
  const std::optional<View> data = Shaped(node.operands[0]);
  std::optional<View> index = Flat(node.operands[1]);
  if (!data || !index || data->rank() != 1) return std::nullopt;
  if (node.As<Gather>()->wrap && IsConstantView(*index) &&
      ProveLessEqual(index->offset, -1, ranges_))
    index->offset = index->offset + data->shape[0];
  const auto never_negative = [&](const Dim& dim) {
    return ProveLessEqual(0, dim, ranges_);
  };
  if (!never_negative(index->offset) ||
      !std::ranges::all_of(index->strides, never_negative))
    return std::nullopt;
  View result = Times(*index, data->strides[0]);
  result.offset = result.offset + data->offset;
  return result;
}

}  // namespace graft

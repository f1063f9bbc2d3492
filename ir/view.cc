#include "graft/ir/view.h"

#include <numeric>

#include "graft/ir/graph.h"

namespace graft {

Shape DenseStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::vector<AxisRun> RunsOfReshape(const Shape& from, const Shape& to) {
  std::vector<AxisRun> runs;
  int i = 0;
  int j = 0;
  Dim taken = 1;
  Dim given = 1;
  while (i < std::ssize(from) || j < std::ssize(to)) {
    const bool takes = j == std::ssize(to) ||
                       (i < std::ssize(from) && DivideExactly(given, taken));
    const int axis = takes ? i++ : j++;
    const Dim& extent = (takes ? from : to)[axis];
    if (extent == 1) continue;
    if (taken == given) runs.emplace_back();
    (takes ? runs.back().from : runs.back().to).push_back(axis);
    (takes ? taken : given) = (takes ? taken : given) * extent;
  }
  return runs;
}

int64_t CommonFactor(const Dim& dim) {
  int64_t factor = dim.offset();
  for (const Dim::Term& term : dim.terms())
    factor = std::gcd(factor, term.coefficient);
  return factor;
}

int64_t View::VectorWidth() const {
  if (shape.empty() || strides.back() != 1) return 1;
  int64_t width =
      std::gcd(16 / SizeOf(dtype),
               std::gcd(CommonFactor(offset), CommonFactor(shape.back())));
  for (int axis = 0; axis < rank() - 1; ++axis) {
    if (shape[axis] != 1) width = std::gcd(width, CommonFactor(strides[axis]));
  }
  return width;
}

bool View::Uses(const std::string& symbol) const {
  const auto uses = [&](const Dim& dim) { return dim.Uses(symbol); };
  return uses(offset) || std::any_of(shape.begin(), shape.end(), uses) ||
         std::any_of(strides.begin(), strides.end(), uses);
}

View View::Transposed(std::span<const int64_t> order) const {
  View result = *this;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    result.shape[axis] = shape[order[axis]];
    result.strides[axis] = strides[order[axis]];
  }
  return result;
}

View View::WithAxisLast(int64_t axis) const {
  Extents order(rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  return Transposed(order);
}

View View::BroadcastTo(const Shape& target) const {
  View result{buffer, dtype, offset, target, Shape(target.size(), 0)};
  for (int back = 1; back <= rank(); ++back) {
    if (shape.end()[-back] != 1)
      result.strides.end()[-back] = strides.end()[-back];
  }
  return result;
}

View View::Sliced(const Slice& slice) const {
  View result = *this;
  result.offset = offset + slice.start * strides[slice.axis];
  result.shape[slice.axis] = slice.length;
  if (slice.length != 1)
    result.strides[slice.axis] = strides[slice.axis] * slice.step;
  return result;
}

std::optional<View> View::Reshaped(const Shape& target) const {
  View result{buffer, dtype, offset, target, Shape(target.size(), 0)};
  if (ElementCount(shape) == 0 && ElementCount(target) == 0) return result;
  // From the last axis on, `run` elements that are `stride` apart are unspent.
  Dim run = 1;
  Dim stride = 1;
  int from = rank();
  for (size_t axis = target.size(); axis-- > 0;) {
    std::optional<Dim> rest;
    while (!(rest = DivideExactly(run, target[axis]))) {
      if (--from < 0) return std::nullopt;
      if (shape[from] == 1) continue;
      if (run == 1) stride = strides[from];
      if (strides[from] != run * stride) return std::nullopt;
      run = run * shape[from];
    }
    result.strides[axis] = stride;
    stride = stride * target[axis];
    run = *rest;
  }
  return run * ElementCount({shape.begin(), shape.begin() + from}) == 1
             ? std::optional(result)
             : std::nullopt;
}

std::optional<View> View::After(const Node& node) const {
  if (const auto* op = node.As<Transpose>()) return Transposed(op->order);
  if (const auto* op = node.As<Slice>()) return Sliced(*op);
  if (node.Is<Broadcast>()) return BroadcastTo(node.types[0].shape);
  if (node.Is<Reshape>()) return Reshaped(node.types[0].shape);
  return std::nullopt;
}

TensorRef View::Resolve(std::span<void* const> buffers,
                        const SymbolValues& sizes) const {
  const auto value = [&](const Dim& dim) {
    return dim.is_constant() ? dim.offset() : dim.Evaluate(sizes).value_or(0);
  };
  TensorRef ref{buffers[buffer], dtype, Extents(rank()), Extents(rank())};
  std::transform(shape.begin(), shape.end(), ref.shape.begin(), value);
  std::transform(strides.begin(), strides.end(), ref.strides.begin(), value);
  if (ref.size() > 0) ref.data = ref.At(value(offset));
  return ref;
}

}  // namespace graft

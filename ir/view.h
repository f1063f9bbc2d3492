// Tensors as strided windows on buffers, with symbolic sizes.
#pragma once

#include <optional>
#include <span>

#include "graft/ir/ops.h"
#include "graft/ir/tensor_ref.h"

namespace graft {

struct Node;

struct View {
  int buffer = 0;
  DType dtype = DType::kF32;
  Dim offset;  // In elements, as are the strides.
  Shape shape;
  Shape strides;

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const View&) const = default;
  bool Uses(const std::string& symbol) const;
  // The most elements, a power of two within 16 bytes, that can move at a time
  // along the last axis.
  int64_t VectorWidth() const;

  View Transposed(std::span<const int64_t> order) const;
  View WithAxisLast(int64_t axis) const;
  View BroadcastTo(const Shape& target) const;
  View Sliced(const Slice& slice) const;
  // Empty if no strides can give the same elements in the new shape.
  std::optional<View> Reshaped(const Shape& target) const;
  // As the result of a layout op on it. Empty for any other op, and for one
  // that needs a copy.
  std::optional<View> After(const Node& node) const;

  // Every symbol must have a value.
  TensorRef Resolve(std::span<void* const> buffers,
                    const SymbolValues& sizes) const;
};

Shape DenseStrides(const Shape& shape);

// Neighbouring axes of a reshape's operand and result that hold the same
// elements. Axes of extent 1 are in no run.
struct AxisRun {
  std::vector<int> from;
  std::vector<int> to;
};

std::vector<AxisRun> RunsOfReshape(const Shape& from, const Shape& to);

// The greatest number that always divides `dim`.
int64_t CommonFactor(const Dim& dim);

}  // namespace graft

// How a plan reads a caller's tensor where it lies.
#pragma once

#include <string>
#include <vector>

#include "graft/backends/tensor_ref.h"
#include "graft/lowering/lowering.h"

namespace graft {

// Strides in a form that holds for other extents too: a transposed tensor stays
// one, whatever its length. By default it is dense.
class BoundLayout {
 public:
  BoundLayout() = default;
  // Strides that follow from no other are symbols with this prefix, or
  // constants if that is empty.
  BoundLayout(const TensorRef& tensor, std::string prefix);

  // Whether it describes the tensor. If so, `sizes` has gained its symbols.
  bool Fits(const TensorRef& tensor, SymbolValues& sizes) const;
  // The aligned address from which the tensor is placed.
  void* BaseOf(const TensorRef& tensor) const;
  void* FirstOf(void* base, DType dtype) const {
    return TensorRef{base, dtype}.At(offset_);
  }
  Placement Place(int buffer, const Shape& shape) const;

  bool is_dense() const { return axes_.empty(); }
  bool operator==(const BoundLayout&) const = default;

 private:
  struct Axis {
    // If not negative, the stride spans all of that axis.
    int spans = -1;
    int64_t factor = 0;  // Otherwise it is this, times a symbol if `free`.
    bool free = false;

    bool operator==(const Axis&) const = default;
  };

  std::string SymbolOf(size_t axis) const;

  std::vector<Axis> axes_;
  std::vector<int> order_;  // From the innermost axis on.
  int64_t offset_ = 0;      // In elements.
  std::string prefix_;
};

}  // namespace graft

// The formats in which a weight is (code - zero) * scale: those of ONNX, GPTQ,
// AWQ, compressed-tensors and the fp8 and fp4 checkpoints.
#pragma once

#include <optional>

#include "graft/frontends/quantised/field.h"

namespace graft::quantised {

struct Affine {
  Extents shape;
  Field codes;
  std::optional<Field> scales;
  std::optional<Field> zeros;
  std::optional<Field> outer_scales;  // One for at least a whole row.
  int64_t zero = 0;                   // Besides `zeros`.
  bool narrows = false;               // As Dequantize::narrows.
  // The group of each position on the last axis, if they are not in order.
  // Scales and zeros have their usual block there.
  std::optional<Tensor> groups;

  // Whether a dequantize op can hold it, along some axis.
  bool IsPackable() const;
};

// A tensor of `dtype` that PackWeights can pack. Unimplemented unless
// IsPackable.
absl::StatusOr<Tensor> TensorOf(const Affine& affine, DType dtype);

}  // namespace graft::quantised

// What the quantised ops share: their constant inputs, and the linear formula.
#pragma once

#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/quantised/affine.h"

namespace graft::onnx {

// A constant input as the file has it.
struct Stored {
  Tensor data;
  quantised::NumberType type;
  Extents shape;

  quantised::Field AsField(const Extents& blocks = {}) const {
    return quantised::Field::Dense(data, type, shape, blocks);
  }
};

// Nothing if the input is absent, or is not constant.
absl::StatusOr<std::optional<Stored>> StoredInput(NodeContext& c, size_t input);
// Unimplemented for those.
absl::StatusOr<Stored> ConstantInput(NodeContext& c, size_t input);
// An input, which may be a constant of a narrow type, in one that the IR has.
Result PlainInput(NodeContext& c, size_t input);

// A constant of what the codes stand for.
Result WeightsOf(NodeContext& c, const quantised::Affine& affine, DType dtype);

// Where the scales and zeros of a tensor apply.
struct Granularity {
  int64_t axis = 1;
  int64_t block = 0;  // 0: one for each index of the axis, or one for all.
};

// As DequantizeLinear, of three inputs. Constant codes stay packed.
Result Dequantized(NodeContext& c, size_t codes, size_t scale, size_t zero,
                   Granularity granularity = {});

// As QuantizeLinear, of `x` that has been divided by its scale. `zero` may be
// invalid, and broadcasts.
Value Quantized(NodeContext& c, Value x, Value zero, DType to);

// Numbers for each index of an axis, for each block, or for all, so that they
// broadcast against `x`.
Result Aligned(NodeContext& c, Value numbers, Value x, Granularity granularity);

// Input `codes` less input `zero`, with rows along `axis`, as a packed i32
// constant. Nothing if they are not constants that allow it.
absl::StatusOr<std::optional<Value>> IntegerWeights(NodeContext& c,
                                                    size_t codes, size_t zero,
                                                    int64_t axis);

}  // namespace graft::onnx

#pragma once

#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {

// `x` [rows, 1 or slots, k] times the matrices of `stack` [count, k, n] that
// `chosen` [rows, slots] names, plus their rows of any `bias` [count, n].
inline Value MultiplyChosen(NodeContext& c, Value x, Value stack, Value bias,
                            Value chosen) {
  const Formula y = Formula(c, c.WithAxis(x, 2))
                        .Times(Formula(c, stack).At(0, chosen))
                        .Entry(2, 0);
  return bias.valid() ? y + Formula(c, bias).At(0, chosen) : y;
}

}  // namespace graft::onnx

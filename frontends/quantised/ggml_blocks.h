// The block formats of GGUF files.
#pragma once

#include <string_view>

#include "graft/ir/tensor.h"

namespace graft::quantised {

// Of the type with that number in a file, such as "q4_k"; or else the number.
std::string GgmlTypeName(int64_t number);

// The bytes of a tensor. Unimplemented for a format that cannot be read.
absl::StatusOr<int64_t> BlockedBytes(std::string_view format,
                                     const Extents& shape);

// A tensor of `dtype` that PackWeights can pack.
absl::StatusOr<Tensor> FromBlocks(std::string_view format, const Tensor& bytes,
                                  DType dtype, const Extents& shape,
                                  bool narrows);

}  // namespace graft::quantised

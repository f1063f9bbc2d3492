// The host's side of an attention call.
#pragma once

#include <span>

#include "graft/backends/calls/linear_params.h"
#include "graft/backends/calls/params.h"
#include "graft/backends/calls/recurrent_params.h"
#include "graft/backends/tensor_ref.h"
#include "graft/ir/attention.h"
#include "graft/ir/linear_attention.h"

namespace graft::attention {

struct Call {
  Params params;
  DType dtype =
      DType::kF32;  // Of queries, new keys and values, and the output.
  DType cache_dtype = DType::kF32;
  DType bias_dtype = DType::kF32;
  int head_dim = 0;
  int value_dim = 0;
  // Upper bounds, for sizing launches: of one request, and of all together.
  int max_queries = 0;
  int max_keys = 0;
  int64_t total_queries = 0;
  int64_t cache_rows = 0;  // Or pages.
  // A request's bits must not depend on the rest of the batch.
  bool batch_invariant = false;
  ScoreProgram program;
  std::vector<DType> side_dtypes;

  // Of the rows of `params.key`.
  int key_dim() const {
    return params.latent ? head_dim - value_dim : head_dim;
  }
};

struct LinearCall {
  LinearParams params;
  DType dtype = DType::kF32;
};

struct RecurrentCall {
  RecurrentParams params;
  DType dtype = DType::kF32;
};

// A rank-4 tensor. Axes of extent 1 get stride 0, which broadcasts them.
Strided ToStrided(const TensorRef& tensor);
// A scalar or a vector, or absent.
Indices ToIndices(const TensorRef& tensor);
// A scalar, a vector of rows or a matrix, or absent.
Table ToTable(const TensorRef& tensor);

// That an output is present, and of the type that the op gives.
absl::Status CheckOutput(std::string_view name, const TensorRef& given,
                         const Type& wanted);

// The call for an `attention` op on operands that it accepts.
Call MakeCall(const Attention& op, std::span<const TensorRef> operands,
              const TensorRef& output, const SymbolValues& sizes);
// For the normalised rule, and for the others.
LinearCall MakeLinearCall(const LinearAttention& op,
                          std::span<const TensorRef> operands,
                          const TensorRef& output);
RecurrentCall MakeRecurrentCall(const LinearAttention& op,
                                std::span<const TensorRef> operands,
                                const TensorRef& output);

}  // namespace graft::attention

// The interface of the module ml::gpu_cuda_attention, on Graft's kernels.
//
// Buffers are row-major and contiguous: q and out
// [batch][heads][seqLen][headDim], k and v [batch][kvHeads][kvLen][headDim].
// They may be larger than that, and out is none of the others. Query i is at
// position i + kvLen - seqLen.
//
// A call returns 1 once its work is queued on cuda_stream(); the _f32 forms,
// once it is done. It returns 0 for a bad shape or buffer, or without a GPU.
// Make one call of each shape before capturing a graph.
#pragma once

#include "graft/runtime/compat/gpu_cuda.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the interface's.
namespace ml {

struct CudaAttnShape {
  int batch = 1;
  int heads = 0;
  int kvHeads = 0;  // Query head h reads KV head h / (heads / kvHeads).
  int seqLen = 0;
  int kvLen = 0;
  int headDim = 0;  // 32, 64, 96, 128 or 256.
  int window = 0;   // If positive, hides keys up to position - window.
};

// softmax(scale * q k^T) v. A scale of zero or less means 1 / sqrt(headDim),
// and a query that sees no key gives zeros. The buffers of the half form are
// all f16 or all bf16; the others are f32.
int cuda_flash_attention(const CudaBuffer& q, const CudaBuffer& k,
                         const CudaBuffer& v, const CudaBuffer& out, int heads,
                         int seqLen, int kvLen, int headDim, float scale,
                         bool causal);
int cuda_flash_attention_f32(const float* q, const float* k, const float* v,
                             float* out, int heads, int seqLen, int kvLen,
                             int headDim, float scale, bool causal);
int cuda_flash_attention_ex(const CudaBuffer& q, const CudaBuffer& k,
                            const CudaBuffer& v, const CudaBuffer& out,
                            const CudaAttnShape& shape, float scale,
                            bool causal);
int cuda_half_flash_attention(const CudaBuffer& q, const CudaBuffer& k,
                              const CudaBuffer& v, const CudaBuffer& out,
                              const CudaAttnShape& shape, float scale,
                              bool causal);

// Linear attention with the feature map elu + 1. It refuses a window, and
// causal with kvLen < seqLen.
int cuda_linear_attention(const CudaBuffer& q, const CudaBuffer& k,
                          const CudaBuffer& v, const CudaBuffer& out, int heads,
                          int seqLen, int kvLen, int headDim, bool causal);
int cuda_linear_attention_f32(const float* q, const float* k, const float* v,
                              float* out, int heads, int seqLen, int kvLen,
                              int headDim, bool causal);
int cuda_linear_attention_ex(const CudaBuffer& q, const CudaBuffer& k,
                             const CudaBuffer& v, const CudaBuffer& out,
                             const CudaAttnShape& shape, bool causal);
int cuda_half_linear_attention(const CudaBuffer& q, const CudaBuffer& k,
                               const CudaBuffer& v, const CudaBuffer& out,
                               const CudaAttnShape& shape, bool causal);

}  // namespace ml
// NOLINTEND(readability-identifier-naming)

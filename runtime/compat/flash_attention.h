// CuFlash-Attn's interface, on Graft's kernels. Include it as
// "cuflash/flash_attention.h", and link graft::graft.
//
// Tensors are contiguous, on the thread's current GPU: L is
// [batch_size, num_heads, seq_len], and the others add an axis of head_dim,
// which is 32, 64 or 128. What a call writes must not overlap its other
// tensors.
//
// A call only queues work on its stream, and can be captured into a CUDA graph.
// Threads may call at once. The same inputs give the same bits.
#pragma once

// The names are the interface's, and CUDA's.
// NOLINTBEGIN(*-identifier-naming, *-use-using, *-reserved-identifier)

// The types are only pointed to, so CUDA's headers are optional.
#if defined(__cplusplus) && \
    __has_include(<cuda_runtime.h>) && __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#else
typedef struct CUstream_st* cudaStream_t;
typedef struct __half half;
struct __nv_bfloat16;
#endif

#define GRAFT_CUFLASH_API __attribute__((visibility("default")))

#ifdef __cplusplus
#include <cmath>
extern "C" {
#else
#include <stdbool.h>
#endif

// These return the value of a FlashAttentionError.
GRAFT_CUFLASH_API int cuflash_attention_forward_f32(
    const float* Q, const float* K, const float* V, float* O, float* L,
    int batch_size, int num_heads, int seq_len, int head_dim, float scale,
    bool causal, cudaStream_t stream);
GRAFT_CUFLASH_API int cuflash_attention_forward_f16(
    const half* Q, const half* K, const half* V, half* O, half* L,
    int batch_size, int num_heads, int seq_len, int head_dim, float scale,
    bool causal, cudaStream_t stream);
GRAFT_CUFLASH_API int cuflash_attention_backward_f32(
    const float* Q, const float* K, const float* V, const float* O,
    const float* L, const float* dO, float* dQ, float* dK, float* dV,
    int batch_size, int num_heads, int seq_len, int head_dim, float scale,
    bool causal, cudaStream_t stream);
GRAFT_CUFLASH_API int cuflash_attention_backward_f16(
    const half* Q, const half* K, const half* V, const half* O, const half* L,
    const half* dO, half* dQ, half* dK, half* dV, int batch_size, int num_heads,
    int seq_len, int head_dim, float scale, bool causal, cudaStream_t stream);

#ifdef __cplusplus
}  // extern "C"

namespace cuflash {

using ::cuflash_attention_backward_f16;
using ::cuflash_attention_backward_f32;
using ::cuflash_attention_forward_f16;
using ::cuflash_attention_forward_f32;

// Pointers are checked first, then sizes, then head_dim, then the scale.
// graft_last_error() of "graft/c_api.h" has the particulars.
enum class FlashAttentionError {
  SUCCESS = 0,
  INVALID_DIMENSION,   // Or a scale that is negative or not finite.
  DIMENSION_MISMATCH,  // Reserved.
  NULL_POINTER,
  CUDA_ERROR,  // Or no GPU, driver or NVRTC.
  OUT_OF_MEMORY,
  UNSUPPORTED_HEAD_DIM,
  UNSUPPORTED_DTYPE  // Reserved.
};

GRAFT_CUFLASH_API const char* get_error_string(FlashAttentionError error);

// O = softmax(scale * Q K^T) V, and L the log-sum-exp of each row's scores.
// Scores, the softmax and all sums are in f32.
//
// The forms with half-precision tensors and an f32 L are templates only so that
// a literal nullptr for L is not ambiguous.
GRAFT_CUFLASH_API FlashAttentionError flash_attention_forward(
    const float* Q, const float* K, const float* V, float* O, float* L,
    int batch_size, int num_heads, int seq_len, int head_dim, float scale,
    bool causal, cudaStream_t stream = nullptr);
GRAFT_CUFLASH_API FlashAttentionError flash_attention_forward(
    const half* Q, const half* K, const half* V, half* O, half* L,
    int batch_size, int num_heads, int seq_len, int head_dim, float scale,
    bool causal, cudaStream_t stream = nullptr);
template <class = void>
GRAFT_CUFLASH_API FlashAttentionError flash_attention_forward(
    const half* Q, const half* K, const half* V, half* O, float* L,
    int batch_size, int num_heads, int seq_len, int head_dim, float scale,
    bool causal, cudaStream_t stream = nullptr);
GRAFT_CUFLASH_API FlashAttentionError flash_attention_forward(
    const __nv_bfloat16* Q, const __nv_bfloat16* K, const __nv_bfloat16* V,
    __nv_bfloat16* O, __nv_bfloat16* L, int batch_size, int num_heads,
    int seq_len, int head_dim, float scale, bool causal,
    cudaStream_t stream = nullptr);
template <class = void>
GRAFT_CUFLASH_API FlashAttentionError flash_attention_forward(
    const __nv_bfloat16* Q, const __nv_bfloat16* K, const __nv_bfloat16* V,
    __nv_bfloat16* O, float* L, int batch_size, int num_heads, int seq_len,
    int head_dim, float scale, bool causal, cudaStream_t stream = nullptr);

// The gradients of that call. They are overwritten. The weights are recomputed
// in f32, so a rounded L costs no accuracy.
GRAFT_CUFLASH_API FlashAttentionError flash_attention_backward(
    const float* Q, const float* K, const float* V, const float* O,
    const float* L, const float* dO, float* dQ, float* dK, float* dV,
    int batch_size, int num_heads, int seq_len, int head_dim, float scale,
    bool causal, cudaStream_t stream = nullptr);
GRAFT_CUFLASH_API FlashAttentionError flash_attention_backward(
    const half* Q, const half* K, const half* V, const half* O, const half* L,
    const half* dO, half* dQ, half* dK, half* dV, int batch_size, int num_heads,
    int seq_len, int head_dim, float scale, bool causal,
    cudaStream_t stream = nullptr);
template <class = void>
GRAFT_CUFLASH_API FlashAttentionError flash_attention_backward(
    const half* Q, const half* K, const half* V, const half* O, const float* L,
    const half* dO, half* dQ, half* dK, half* dV, int batch_size, int num_heads,
    int seq_len, int head_dim, float scale, bool causal,
    cudaStream_t stream = nullptr);
GRAFT_CUFLASH_API FlashAttentionError flash_attention_backward(
    const __nv_bfloat16* Q, const __nv_bfloat16* K, const __nv_bfloat16* V,
    const __nv_bfloat16* O, const __nv_bfloat16* L, const __nv_bfloat16* dO,
    __nv_bfloat16* dQ, __nv_bfloat16* dK, __nv_bfloat16* dV, int batch_size,
    int num_heads, int seq_len, int head_dim, float scale, bool causal,
    cudaStream_t stream = nullptr);
template <class = void>
GRAFT_CUFLASH_API FlashAttentionError flash_attention_backward(
    const __nv_bfloat16* Q, const __nv_bfloat16* K, const __nv_bfloat16* V,
    const __nv_bfloat16* O, const float* L, const __nv_bfloat16* dO,
    __nv_bfloat16* dQ, __nv_bfloat16* dK, __nv_bfloat16* dV, int batch_size,
    int num_heads, int seq_len, int head_dim, float scale, bool causal,
    cudaStream_t stream = nullptr);

}  // namespace cuflash
#endif

// NOLINTEND(*-identifier-naming, *-use-using, *-reserved-identifier)

#include "cuflash/flash_attention.h"

#include <algorithm>
#include <cmath>

#include "graft/backends/cuda/caller.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/calls/managed_call.h"

namespace graft::compat {
namespace {

using cuflash::FlashAttentionError;

struct Pointer {
  // NOLINTBEGIN(google-explicit-constructor): it stands for any of these.
  Pointer(const float* data) : data(data), dtype(DType::kF32) {}
  Pointer(const half* data) : data(data), dtype(DType::kF16) {}
  Pointer(const __nv_bfloat16* data) : data(data), dtype(DType::kBF16) {}
  // NOLINTEND(google-explicit-constructor)

  const void* data;
  DType dtype;
};

// In the order of the arguments. A forward call has the first five.
constexpr std::array kTensorNames = {"Q",  "K",  "V",  "O", "L",
                                     "dO", "dQ", "dK", "dV"};
constexpr size_t kLogSumExp = 4;

struct FlashCall {
  std::span<const Pointer> pointers;
  int batch = 0;
  int heads = 0;
  int length = 0;
  int head_dim = 0;
  float scale = 0;
  bool causal = false;
  void* stream = nullptr;

  TensorRef operator[](size_t i) const {
    Extents shape = {batch, heads, length};
    if (i != kLogSumExp) shape.push_back(head_dim);
    return TensorRef::Dense(const_cast<void*>(pointers[i].data),
                            pointers[i].dtype, std::move(shape));
  }
  Attention options() const { return {.scale = scale, .causal = causal}; }
};

// Sets `error` to the code of the check that fails, if that has one of its own.
absl::Status CheckArguments(const FlashCall& call, FlashAttentionError& error) {
  for (size_t i = 0; i < call.pointers.size(); ++i) {
    if (call.pointers[i].data != nullptr) continue;
    error = FlashAttentionError::NULL_POINTER;
    return InvalidArgument("{} is null", kTensorNames[i]);
  }
  const auto bad_sizes = [&](std::string_view rule) {
    return InvalidArgument(
        "batch_size {}, num_heads {}, seq_len {} and head_dim {} must {}",
        call.batch, call.heads, call.length, call.head_dim, rule);
  };
  if (std::min({call.batch, call.heads, call.length, call.head_dim}) <= 0)
    return bad_sizes("be positive");
  if (call.head_dim != 32 && call.head_dim != 64 && call.head_dim != 128) {
    error = FlashAttentionError::UNSUPPORTED_HEAD_DIM;
    return InvalidArgument("head_dim {} is not 32, 64 or 128", call.head_dim);
  }
  if (!std::isfinite(call.scale) || call.scale < 0)
    return InvalidArgument("scale {} is negative or not finite", call.scale);
  if (1.0 * call.batch * call.heads * call.length * call.head_dim >
      kMaxBufferBytes)
    return bad_sizes("fit a GPU");
  return absl::OkStatus();
}

absl::Status Forward(Device& device, const FlashCall& call) {
  FlashArguments arguments{.query = call[0],
                           .key = call[1],
                           .value = call[2],
                           .output = call[3],
                           .log_sum_exp = call[kLogSumExp],
                           .options = call.options()};
  TensorRef& exact = arguments.log_sum_exp;
  if (exact.dtype == DType::kF32)
    return ManagedCall(device, arguments, call.stream);
  const int gpu = device.info().ordinal;
  exact.dtype = DType::kF32;
  GRAFT_ASSIGN_OR_RETURN(
      const Buffer scratch,
      cuda::AllocateOnStream(gpu, exact.size() * SizeOf(exact.dtype),
                             call.stream));
  exact.data = scratch.get();
  GRAFT_RETURN_IF_ERROR(ManagedCall(device, arguments, call.stream));
  return cuda::RoundToHalf(gpu, static_cast<const float*>(exact.data),
                           call[kLogSumExp], call.stream);
}

absl::Status Backward(Device& device, const FlashCall& call) {
  return ManagedCall(device,
                     BackwardArguments{.query = call[0],
                                       .key = call[1],
                                       .value = call[2],
                                       .output = call[3],
                                       .output_gradient = call[5],
                                       .query_gradient = call[6],
                                       .key_gradient = call[7],
                                       .value_gradient = call[8],
                                       .options = call.options()},
                     call.stream);
}

FlashAttentionError Run(const FlashCall& call) {
  auto invalid = FlashAttentionError::INVALID_DIMENSION;
  switch (c::Guard([&]() -> absl::Status {
    GRAFT_RETURN_IF_ERROR(CheckArguments(call, invalid));
    GRAFT_ASSIGN_OR_RETURN(const int gpu, cuda::CurrentGpu());
    GRAFT_ASSIGN_OR_RETURN(Device* const device,
                           SharedDevice(Backend::kCuda, gpu));
    return call.pointers.size() == kTensorNames.size() ? Backward(*device, call)
                                                       : Forward(*device, call);
  })) {
    case GRAFT_OK:
      return FlashAttentionError::SUCCESS;
    case GRAFT_INVALID_ARGUMENT:
    case GRAFT_OUT_OF_RANGE:
      return invalid;
    case GRAFT_OUT_OF_MEMORY:
      return FlashAttentionError::OUT_OF_MEMORY;
    default:
      return FlashAttentionError::CUDA_ERROR;
  }
}

}  // namespace
}  // namespace graft::compat

// NOLINTBEGIN(readability-identifier-naming, bugprone-macro-parentheses): the
// names are the interface's, and the macros' arguments are types.
#define GRAFT_FLASH_CALL(...)                                                  \
  graft::compat::Run(                                                          \
      {std::initializer_list<graft::compat::Pointer>{__VA_ARGS__}, batch_size, \
       num_heads, seq_len, head_dim, scale, causal, stream})

#define GRAFT_FORWARD(Result, name, T, Sum)                             \
  Result name(const T* Q, const T* K, const T* V, T* O, Sum* L,         \
              int batch_size, int num_heads, int seq_len, int head_dim, \
              float scale, bool causal, cudaStream_t stream) {          \
    return static_cast<Result>(GRAFT_FLASH_CALL(Q, K, V, O, L));        \
  }

#define GRAFT_BACKWARD(Result, name, T, Sum)                                   \
  Result name(const T* Q, const T* K, const T* V, const T* O, const Sum* L,    \
              const T* dO, T* dQ, T* dK, T* dV, int batch_size, int num_heads, \
              int seq_len, int head_dim, float scale, bool causal,             \
              cudaStream_t stream) {                                           \
    return static_cast<Result>(                                                \
        GRAFT_FLASH_CALL(Q, K, V, O, L, dO, dQ, dK, dV));                      \
  }

// clang-format off
GRAFT_FORWARD(int, cuflash_attention_forward_f32, float, float)
GRAFT_FORWARD(int, cuflash_attention_forward_f16, half, half)
GRAFT_BACKWARD(int, cuflash_attention_backward_f32, float, float)
GRAFT_BACKWARD(int, cuflash_attention_backward_f16, half, half)

namespace cuflash {

GRAFT_FORWARD(FlashAttentionError, flash_attention_forward, float, float)
GRAFT_FORWARD(FlashAttentionError, flash_attention_forward, half, half)
GRAFT_FORWARD(FlashAttentionError, flash_attention_forward, __nv_bfloat16, __nv_bfloat16)
template <> GRAFT_FORWARD(FlashAttentionError, flash_attention_forward<>, half, float)
template <> GRAFT_FORWARD(FlashAttentionError, flash_attention_forward<>, __nv_bfloat16, float)

GRAFT_BACKWARD(FlashAttentionError, flash_attention_backward, float, float)
GRAFT_BACKWARD(FlashAttentionError, flash_attention_backward, half, half)
GRAFT_BACKWARD(FlashAttentionError, flash_attention_backward, __nv_bfloat16, __nv_bfloat16)
template <> GRAFT_BACKWARD(FlashAttentionError, flash_attention_backward<>, half, float)
template <> GRAFT_BACKWARD(FlashAttentionError, flash_attention_backward<>, __nv_bfloat16, float)
        // clang-format on

        const char* get_error_string(FlashAttentionError error) {
  constexpr std::array kTexts = {
      "Success",
      "Invalid dimension: sizes must be positive, and the scale finite and not "
      "negative",
      "Dimension mismatch",
      "Null pointer: an input or an output is null",
      "CUDA error",
      "Out of memory on the GPU",
      "Unsupported head_dim: it must be 32, 64 or 128",
      "Unsupported data type"};
  const auto index = static_cast<size_t>(error);
  return index < kTexts.size() ? kTexts[index] : "Unknown error";
}

}  // namespace cuflash
// NOLINTEND(readability-identifier-naming, bugprone-macro-parentheses)

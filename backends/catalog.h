// The built-in kernels and known GPUs, as data that needs no CUDA.
#pragma once

#include <string_view>
#include <vector>

#include "graft/ir/target.h"

namespace graft {

inline constexpr std::string_view kFlashDecode = "flash_decode";
inline constexpr std::string_view kFlashPrompt = "flash_prompt";
inline constexpr std::string_view kFlashGeneral = "flash_general";
inline constexpr std::string_view kFlashHopper = "flash_hopper";
inline constexpr std::string_view kFlashTf32 = "flash_tf32";
inline constexpr std::string_view kCudnn = "cudnn";  // Also its library.
inline constexpr std::string_view kCudnnPadded = "cudnn_padded";
inline constexpr std::string_view kLinearHopper = "linear_hopper";
inline constexpr std::string_view kLinearChunked = "linear_chunked";
inline constexpr std::string_view kLinearRecurrent = "linear_recurrent";
inline constexpr std::string_view kRecurrenceChunked = "recurrence_chunked";
inline constexpr std::string_view kRecurrenceTokens = "recurrence_tokens";
inline constexpr std::string_view kBackwardHopper = "backward_hopper";
inline constexpr std::string_view kBackwardMma = "backward_mma";
inline constexpr std::string_view kBackwardTf32 = "backward_tf32";
inline constexpr std::string_view kBackwardGeneral = "backward_general";
inline constexpr std::string_view kBackwardCudnn = "backward_cudnn";
inline constexpr std::string_view kCpuFlash = "cpu_flash";
inline constexpr std::string_view kCpuLinear = "cpu_linear";
inline constexpr std::string_view kCpuRecurrence = "cpu_recurrence";
inline constexpr std::string_view kCpuBackward = "cpu_backward";

inline constexpr int64_t kMaxHeadDim = 256;
// Of the flash kernels that split a head's channels among their warps.
inline constexpr int64_t kMaxWideHeadDim = 576;
inline constexpr int64_t kMaxWideValueDim = 512;
inline constexpr int64_t kMaxBackwardHeadDim = 128;
inline constexpr int64_t kMaxDecodeQueries = 16;

std::vector<KernelEnvelope> BuiltinKernels();

DeviceInfo CpuInfo();

// A data-centre GPU of that compute capability (90 for sm_90).
DeviceInfo TypicalGpu(int sm);

}  // namespace graft

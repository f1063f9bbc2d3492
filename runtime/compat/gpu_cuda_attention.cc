#include "graft/runtime/compat/gpu_cuda_attention.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"
#include "graft/runtime/calls/managed_call.h"
#include "graft/runtime/compat/shared_gpu.h"

namespace graft::compat {
namespace {

using ml::CudaAttnShape;
using ml::CudaBuffer;

constexpr std::array kNames = {"q", "k", "v", "out"};
using Buffers = std::array<CudaBuffer, kNames.size()>;

enum class Precision : uint8_t { kSingle, kHalf };

struct Request {
  CudaAttnShape shape;
  bool causal = false;
  std::optional<float> scale;  // Linear attention has none.

  Extents ShapeOf(size_t buffer) const {
    const bool keys = buffer == 1 || buffer == 2;
    return {shape.batch, keys ? shape.kvHeads : shape.heads,
            keys ? shape.kvLen : shape.seqLen, shape.headDim};
  }
};

CudaAttnShape OneBatch(int heads, int queries, int keys, int head_dim) {
  return {1, heads, heads, queries, keys, head_dim, 0};
}

absl::Status CheckShape(const Request& request) {
  const CudaAttnShape& s = request.shape;
  if (std::min({s.batch, s.heads, s.kvHeads, s.seqLen, s.kvLen}) < 1 ||
      s.heads % s.kvHeads != 0 || s.window < 0 ||
      1.0 * s.batch * s.heads * std::max(s.seqLen, s.kvLen) * s.headDim >
          kMaxBufferBytes) {
    return InvalidArgument(
        "batch {}, heads {}, kvHeads {}, seqLen {} and kvLen {} must be "
        "positive and fit a GPU, with kvHeads dividing heads, and window {} "
        "not negative",
        s.batch, s.heads, s.kvHeads, s.seqLen, s.kvLen, s.window);
  }
  if (!std::set{32, 64, 96, 128, 256}.contains(s.headDim))
    return InvalidArgument("headDim {} is not 32, 64, 96, 128 or 256",
                           s.headDim);
  if (request.scale) return absl::OkStatus();
  if (s.window > 0)
    return InvalidArgument("linear attention takes no window, not {}",
                           s.window);
  if (request.causal && s.kvLen < s.seqLen)
    return InvalidArgument(
        "causal linear attention needs kvLen {} to be at least seqLen {}",
        s.kvLen, s.seqLen);
  return absl::OkStatus();
}

absl::Status CheckBuffers(const Buffers& buffers, const Request& request,
                          Precision precision) {
  for (size_t i = 0; i < buffers.size(); ++i) {
    const DType dtype = ToDType(buffers[i].dtype());
    if (IsHalf(dtype) != (precision == Precision::kHalf) ||
        buffers[i].dtype() != buffers[0].dtype()) {
      return InvalidArgument(
          "{} is {}, but the buffers must be {}", kNames[i], Name(dtype),
          precision == Precision::kHalf ? "all f16 or all bf16" : "f32");
    }
    if (const int64_t needed = Product(request.ShapeOf(i));
        buffers[i].size() < needed)
      return InvalidArgument("{} has {} elements, but the shape needs {}",
                             kNames[i], buffers[i].size(), needed);
    if (i < 3 && buffers[i].data() == buffers[3].data())
      return InvalidArgument("out is the same buffer as {}", kNames[i]);
  }
  return absl::OkStatus();
}

template <class Arguments>
absl::Status Queue(Device& gpu, const Buffers& buffers, const Request& request,
                   Arguments arguments) {
  const std::array tensors = {&arguments.query, &arguments.key,
                              &arguments.value, &arguments.output};
  for (size_t i = 0; i < buffers.size(); ++i)
    *tensors[i] = TensorRef::Dense(
        buffers[i].data(), ToDType(buffers[i].dtype()), request.ShapeOf(i));
  arguments.options.causal = request.causal;
  return ManagedCall(gpu, arguments, gpu.queue());
}

int OnDevice(const Buffers& buffers, const Request& request,
             Precision precision = Precision::kSingle) {
  if (Report(CheckShape(request)) == 0) return 0;
  return WithGpu([&](Device& gpu) {
    GRAFT_RETURN_IF_ERROR(CheckBuffers(buffers, request, precision));
    if (!request.scale) return Queue(gpu, buffers, request, LinearArguments{});
    const double scale = *request.scale <= 0
                             ? 1 / std::sqrt(request.shape.headDim)
                             : *request.scale;
    return Queue(gpu, buffers, request,
                 FlashArguments{.options = {.scale = scale,
                                            .window = request.shape.window}});
  });
}

int OnHost(const float* q, const float* k, const float* v, float* out,
           const Request& request) {
  if (Report(CheckShape(request)) == 0) return 0;
  const std::array<const float*, kNames.size()> arrays = {q, k, v, out};
  if (const auto* null = std::find(arrays.begin(), arrays.end(), nullptr);
      null != arrays.end())
    return Report(InvalidArgument("{} is null", kNames[null - arrays.begin()]));
  Buffers buffers;
  for (size_t i = 0; i < buffers.size(); ++i) {
    buffers[i] = CudaBuffer(Product(request.ShapeOf(i)));
    if (buffers[i].size() == 0 ||
        (i < 3 &&
         buffers[i].upload(std::span(arrays[i], buffers[i].size())) == 0))
      return 0;
  }
  if (OnDevice(buffers, request) == 0) return 0;
  return buffers[3].download(std::span(out, buffers[3].size()));
}

}  // namespace
}  // namespace graft::compat

// NOLINTBEGIN(readability-identifier-naming): the names are the interface's.
namespace ml {

using graft::compat::OnDevice;
using graft::compat::OneBatch;
using graft::compat::OnHost;
using graft::compat::Precision;

int cuda_flash_attention(const CudaBuffer& q, const CudaBuffer& k,
                         const CudaBuffer& v, const CudaBuffer& out, int heads,
                         int seqLen, int kvLen, int headDim, float scale,
                         bool causal) {
  return OnDevice({q, k, v, out},
                  {OneBatch(heads, seqLen, kvLen, headDim), causal, scale});
}

int cuda_flash_attention_f32(const float* q, const float* k, const float* v,
                             float* out, int heads, int seqLen, int kvLen,
                             int headDim, float scale, bool causal) {
  return OnHost(q, k, v, out,
                {OneBatch(heads, seqLen, kvLen, headDim), causal, scale});
}

int cuda_flash_attention_ex(const CudaBuffer& q, const CudaBuffer& k,
                            const CudaBuffer& v, const CudaBuffer& out,
                            const CudaAttnShape& shape, float scale,
                            bool causal) {
  return OnDevice({q, k, v, out}, {shape, causal, scale});
}

int cuda_half_flash_attention(const CudaBuffer& q, const CudaBuffer& k,
                              const CudaBuffer& v, const CudaBuffer& out,
                              const CudaAttnShape& shape, float scale,
                              bool causal) {
  return OnDevice({q, k, v, out}, {shape, causal, scale}, Precision::kHalf);
}

int cuda_linear_attention(const CudaBuffer& q, const CudaBuffer& k,
                          const CudaBuffer& v, const CudaBuffer& out, int heads,
                          int seqLen, int kvLen, int headDim, bool causal) {
  return OnDevice({q, k, v, out},
                  {OneBatch(heads, seqLen, kvLen, headDim), causal});
}

int cuda_linear_attention_f32(const float* q, const float* k, const float* v,
                              float* out, int heads, int seqLen, int kvLen,
                              int headDim, bool causal) {
  return OnHost(q, k, v, out,
                {OneBatch(heads, seqLen, kvLen, headDim), causal});
}

int cuda_linear_attention_ex(const CudaBuffer& q, const CudaBuffer& k,
                             const CudaBuffer& v, const CudaBuffer& out,
                             const CudaAttnShape& shape, bool causal) {
  return OnDevice({q, k, v, out}, {shape, causal});
}

int cuda_half_linear_attention(const CudaBuffer& q, const CudaBuffer& k,
                               const CudaBuffer& v, const CudaBuffer& out,
                               const CudaAttnShape& shape, bool causal) {
  return OnDevice({q, k, v, out}, {shape, causal}, Precision::kHalf);
}

}  // namespace ml
// NOLINTEND(readability-identifier-naming)

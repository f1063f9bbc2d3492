#include "graft/backends/cuda/libraries/cudnn_padded.h"

#include <algorithm>
#include <array>
#include <bit>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/flash/copy.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"

namespace graft::cuda {
namespace {

using attention::Call;
using attention::Params;
using attention::Strided;

constexpr int kShortestCopy = 128;
constexpr int kLongestCopy = 1 << 24;
// cuDNN multiplies whole tiles, so the rest of the last one must not hold NaN.
// Its tiles divide this length.
constexpr int kClearedTokens = 512;
constexpr int kChunkElements = 8;

struct Padded {
  Strided Params::* tensor;
  Extents shape;
};

std::array<Padded, 4> TensorsOf(const Call& call) {
  const Params& p = call.params;
  const int64_t heads = int64_t{p.kv_heads} * p.group;
  return {{{&Params::query, {p.batch, heads, p.queries, call.head_dim}},
           {&Params::key, {p.batch, p.kv_heads, p.keys, call.head_dim}},
           {&Params::value, {p.batch, p.kv_heads, p.keys, call.value_dim}},
           {&Params::output, {p.batch, heads, p.queries, call.value_dim}}}};
}

int PaddedLength(int length) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::max(length, kShortestCopy))));
}

// Puts the call's tensors and lengths at `start`; returns the bytes they take.
int64_t LayOut(Call& call, uintptr_t start) {
  int64_t bytes = 0;
  const auto reserve = [&](int64_t size) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): planning has no memory yet.
    return reinterpret_cast<void*>(
        start + std::exchange(bytes, bytes + RoundUp(size, kBufferAlignment)));
  };
  for (const auto& [tensor, shape] : TensorsOf(call)) {
    call.params.*tensor = attention::ToStrided(TensorRef::Dense(
        reserve(Product(shape) * SizeOf(call.dtype)), call.dtype, shape));
  }
  call.params.key_length = {
      reserve(2 * RoundUp(call.params.batch, 4) * int64_t{sizeof(int)}), 1};
  return bytes;
}

// Of `tokens` tokens, in chunks of 16 bytes.
CopyLaunch CopyOfChunks(Strided from, Strided to, const Extents& shape,
                        int64_t tokens) {
  for (Strided* tensor : {&from, &to}) {
    for (auto* stride : {&tensor->batch, &tensor->head, &tensor->token})
      *stride /= kChunkElements;
  }
  return CopyOf(from, to,
                {shape[0], shape[1], tokens, shape[3] / kChunkElements});
}

absl::Status QueuePadded(const Call& call, Call padded,
                         const CudnnPlan<Call>& library,
                         const LaunchSite& site) {
  const Params& p = call.params;
  if (p.queries == 0) return absl::OkStatus();
  const int64_t copy_bytes =
      LayOut(padded, reinterpret_cast<uintptr_t>(site.workspace));
  auto* lengths =
      static_cast<int*>(const_cast<void*>(padded.params.key_length.data));
  const std::array<Padded, 4> tensors = TensorsOf(padded);
  for (const auto& [tensor, shape] : std::span(tensors).first(3)) {
    const bool queries = tensor == &Params::query;
    const int length = queries ? p.queries : p.keys;
    CopyLaunch copy =
        CopyOfChunks(p.*tensor, padded.params.*tensor, shape,
                     std::min(RoundUp(length, kClearedTokens), shape[2]));
    copy.length = length;
    copy.lengths = lengths + (queries ? RoundUp(p.batch, 4) : 0);
    GRAFT_RETURN_IF_ERROR(
        LaunchCopy(*site.gpu, site.kernels[0], copy, site.stream));
  }
  GRAFT_RETURN_IF_ERROR(
      library.launch(padded, site.WorkspaceAt(copy_bytes), site.stream));
  return LaunchCopy(*site.gpu, site.kernels[0],
                    CopyOfChunks(padded.params.output, p.output,
                                 tensors.back().shape, p.queries),
                    site.stream);
}

}  // namespace

absl::StatusOr<Launches> PlanPaddedCudnn(Cudnn& cudnn, const Call& call) {
  GRAFT_RETURN_IF_ERROR(CheckCudnnSupport(call));
  if (std::max(call.params.queries, call.params.keys) > kLongestCopy)
    return Unavailable("copies for cuDNN have at most {} tokens", kLongestCopy);
  Call padded = call;
  padded.params.queries = PaddedLength(call.params.queries);
  padded.params.keys = PaddedLength(call.params.keys);
  const int64_t copy_bytes = LayOut(padded, kBufferAlignment);
  GRAFT_ASSIGN_OR_RETURN(const CudnnPlan<Call> library, cudnn.Plan(padded));
  return Launches{.kernel = std::string(kCudnnPadded),
                  .sources = {PaddingSource()},
                  .workspace_bytes = copy_bytes + library.workspace_bytes,
                  .queue = [padded, library](const KernelCall& bound,
                                             const LaunchSite& site) {
                    return QueuePadded(bound.As<Call>(), padded, library, site);
                  }};
}

KernelSource PaddingSource() { return CopySource("uint4"); }

}  // namespace graft::cuda

#include "graft/bench/harness.h"

#include <algorithm>

#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/ir/support/status.h"

namespace graft::bench {
namespace {

// Several times any L2 cache.
constexpr double kRotatedBytes = 400 << 20;
constexpr int64_t kMaxRotationBytes = int64_t{20} << 30;
constexpr int64_t kMaxCopies = 1024;
constexpr int kReplays = 15;
constexpr int kThreads = 256;

struct Arguments {
  void* data;
  int64_t count;
  unsigned seed;
  float spread;
};

cuda::KernelSource Source(const std::string& body) {
  return {R"(#include "graft/backends/cuda/tile/scalar.cuh"
using namespace graft;
struct Arguments { void* data; Int64 count; unsigned seed; float spread; };
extern "C" __global__ void kernel(Arguments a) {)" +
              body + "}",
          kThreads};
}

// The sum of four uniform numbers from one hash of the position.
cuda::KernelSource RandomSource(DType dtype) {
  return Source(fmt::format(R"(
  for (Int64 i = blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += gridDim.x * blockDim.x) {{
    UInt64 h = (i + (UInt64{{a.seed}} << 40)) * 0x9e3779b97f4a7c15;
    h = (h ^ h >> 31) * 0xd6e8feb86659fd93;
    h ^= h >> 32;
    const float sum = (h & 0xffff) + (h >> 16 & 0xffff) + (h >> 32 & 0xffff) + (h >> 48);
    static_cast<{0}*>(a.data)[i] = Narrow<{0}>((sum / 65536 - 2) * 1.732F * a.spread);
  }})",
                            cuda::DeviceType(dtype)));
}

// The store never happens on random data, but keeps the loads alive.
cuda::KernelSource ReadSource(int loads) {
  return Source(fmt::format(R"(
  const Int64 first = Int64{{blockIdx.x}} * blockDim.x * {0} + threadIdx.x;
  uint4 x[{0}];
#pragma unroll
  for (int i = 0; i < {0}; ++i) x[i] = static_cast<const uint4*>(a.data)[min(first + i * blockDim.x, a.count - 1)];
  unsigned all = ~0U;
#pragma unroll
  for (int i = 0; i < {0}; ++i) all &= x[i].x & x[i].y & x[i].z & x[i].w;
  if (all == ~0U) *static_cast<unsigned*>(a.data) = all;)",
                            loads));
}

}  // namespace

absl::StatusOr<double> CheckResult(const Tensor& output,
                                   const reference::Array& expected) {
  const reference::Error errors = reference::Compare(output, expected);
  const double error = std::max(errors.max, errors.relative);
  if (error <= reference::Tolerance(output.dtype())) return error;
  return absl::DataLossError(
      fmt::format("the result is off by {:.2g}, above {}", error,
                  reference::Tolerance(output.dtype())));
}

absl::StatusOr<Harness> Harness::Open(int ordinal) {
  Harness harness;
  GRAFT_ASSIGN_OR_RETURN(harness.gpu_, cuda::Gpu::Open(ordinal));
  GRAFT_ASSIGN_OR_RETURN(harness.stream_, harness.gpu_->NewStream());
  harness.cudnn_ = std::make_shared<cuda::Cudnn>(*harness.gpu_);
  return harness;
}

absl::StatusOr<DenseRunner> Harness::Prepare(
    const cuda::DensePlan& plan) const {
  constexpr int64_t kFaultBytes = 256;
  constexpr int64_t kZeroBytes =
      kFaultBytes + cuda::kMaxFlashCounters * sizeof(unsigned);
  GRAFT_ASSIGN_OR_RETURN(const std::vector<cuda::Kernel> kernels,
                         gpu_->Load(plan.Sources()));
  GRAFT_ASSIGN_OR_RETURN(const Buffer memory,
                         gpu_->Allocate(kZeroBytes + plan.workspace_bytes()));
  GRAFT_RETURN_IF_ERROR(gpu_->Fill(memory.get(), 0, kZeroBytes, stream()));
  return [this, plan, kernels, memory](const attention::Call& call) {
    auto* bytes = static_cast<std::byte*>(memory.get());
    return plan.Launch(*gpu_, kernels, call, bytes + kZeroBytes,
                       {reinterpret_cast<unsigned*>(bytes + kFaultBytes),
                        reinterpret_cast<float*>(bytes + kZeroBytes),
                        reinterpret_cast<attention::Fault*>(bytes)},
                       stream());
  };
}

absl::StatusOr<Buffer> Harness::Random(DType dtype, int64_t count,
                                       float spread) {
  GRAFT_ASSIGN_OR_RETURN(Buffer buffer, gpu_->Allocate(count * SizeOf(dtype)));
  GRAFT_ASSIGN_OR_RETURN(const cuda::Kernel kernel,
                         gpu_->Load(RandomSource(dtype)));
  GRAFT_RETURN_IF_ERROR(gpu_->Launch(
      kernel, 4096, Arguments{buffer.get(), count, ++seed_, spread}, stream()));
  return buffer;
}

absl::StatusOr<Rotation> Harness::RandomRotation(DType dtype, int64_t count,
                                                 float spread, double share) {
  Rotation rotation{.bytes = (count * SizeOf(dtype) + 255) / 256 * 256};
  const auto wanted = static_cast<int64_t>(
      kRotatedBytes / (share * static_cast<double>(rotation.bytes)));
  rotation.copies = std::max<int64_t>(
      std::min({wanted, kMaxRotationBytes / rotation.bytes, kMaxCopies}), 2);
  GRAFT_ASSIGN_OR_RETURN(
      rotation.memory,
      Random(dtype, rotation.bytes / SizeOf(dtype) * rotation.copies, spread));
  return rotation;
}

absl::StatusOr<Buffer> Harness::Upload(const Tensor& tensor) const {
  GRAFT_ASSIGN_OR_RETURN(Buffer buffer, gpu_->Allocate(tensor.byte_size()));
  GRAFT_RETURN_IF_ERROR(
      gpu_->Write(buffer.get(), tensor.data(), tensor.byte_size(), stream()));
  return buffer;
}

absl::StatusOr<Tensor> Harness::Download(const void* data, DType dtype,
                                         Extents shape) const {
  Tensor tensor(dtype, std::move(shape));
  GRAFT_RETURN_IF_ERROR(
      gpu_->Read(tensor.mutable_data(), data, tensor.byte_size(), stream()));
  return tensor;
}

absl::StatusOr<double> Harness::Time(
    int64_t turns, const std::function<absl::Status(int64_t)>& call) const {
  GRAFT_RETURN_IF_ERROR(call(0));
  GRAFT_ASSIGN_OR_RETURN(const cuda::Recording recording,
                         gpu_->Record(stream(), [&] {
                           for (int64_t turn = 0; turn < turns; ++turn)
                             GRAFT_RETURN_IF_ERROR(call(turn));
                           return absl::OkStatus();
                         }));
  std::array<double, kReplays> times = {};
  for (double& time : times) {
    GRAFT_ASSIGN_OR_RETURN(time, gpu_->Time(recording, stream()));
  }
  std::sort(times.begin(), times.end());
  return times[kReplays / 2] / static_cast<double>(turns);
}

absl::StatusOr<double> Harness::ReadLimit(const Rotation& rotation,
                                          int64_t bytes) {
  const int64_t count = (bytes + 15) / 16;
  double best = 0;
  for (const int64_t loads : {2, 4, 8}) {
    GRAFT_ASSIGN_OR_RETURN(const cuda::Kernel kernel,
                           gpu_->Load(ReadSource(static_cast<int>(loads))));
    const int64_t blocks = (count + loads * kThreads - 1) / (loads * kThreads);
    GRAFT_ASSIGN_OR_RETURN(
        const double time, Time(rotation.turns(), [&](int64_t turn) {
          return gpu_->Launch(kernel, blocks,
                              Arguments{rotation.At(turn), count}, stream());
        }));
    best = best == 0 ? time : std::min(best, time);
  }
  return best;
}

}  // namespace graft::bench

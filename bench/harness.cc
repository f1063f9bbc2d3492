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

// A small elementwise op of someone else's model: it overlaps no other launch.
cuda::KernelSource SpacerSource() {
  return Source(
      "static_cast<float*>(a.data)[blockIdx.x * blockDim.x + threadIdx.x] += "
      "1;");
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
  harness.device_ = harness.NewDevice();
  return harness;
}

absl::StatusOr<cuda::Launches> Harness::Tune(
    absl::StatusOr<CheckedCall> checked,
    const cuda::PlanOptions& options) const {
  GRAFT_RETURN_IF_ERROR(checked.status());
  return PlanFirstCandidate(
      *checked, gpu_->info(), [&](const KernelCall& call) {
        return cuda::PlanLaunches(call, gpu_->info(), options);
      });
}

absl::StatusOr<PlanRunner> Harness::Load(const cuda::Launches& launches) const {
  GRAFT_ASSIGN_OR_RETURN(const KernelPlan plan,
                         cuda::LoadPlan(*gpu_, launches, stream()));
  GRAFT_ASSIGN_OR_RETURN(const Buffer workspace,
                         gpu_->Allocate(plan.workspace_bytes()));
  return [plan, workspace](const KernelCall& call) {
    return plan.Launch({&call, workspace.get()}, {});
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

absl::StatusOr<double> Harness::Time(int64_t turns, const Turn& call) const {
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

absl::StatusOr<CallTimes> Harness::TimeBothWays(int64_t turns,
                                                const Turn& call) {
  constexpr int64_t kSpacerBlocks = 16;
  constexpr int64_t kSpacerTurns = 256;
  GRAFT_ASSIGN_OR_RETURN(const cuda::Kernel kernel, gpu_->Load(SpacerSource()));
  GRAFT_ASSIGN_OR_RETURN(const Buffer data,
                         Random(DType::kF32, kSpacerBlocks * kThreads));
  const Turn spacer = [&](int64_t) {
    return gpu_->Launch(kernel, kSpacerBlocks, Arguments{data.get()}, stream());
  };
  GRAFT_ASSIGN_OR_RETURN(const double together, Time(turns, call));
  GRAFT_ASSIGN_OR_RETURN(const double alone, Time(kSpacerTurns, spacer));
  GRAFT_ASSIGN_OR_RETURN(const double pair, Time(turns, [&](int64_t turn) {
                           GRAFT_RETURN_IF_ERROR(spacer(turn));
                           return call(turn);
                         }));
  return CallTimes{together, pair - alone};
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

absl::StatusOr<double> Harness::ReadRate(int64_t bytes) {
  // A larger read streams at the same rate, and might not fit beside a model.
  bytes = std::clamp<int64_t>(bytes, 16, int64_t{2} << 30);
  GRAFT_ASSIGN_OR_RETURN(const Rotation rotation,
                         RandomRotation(DType::kBF16, bytes / 2));
  GRAFT_ASSIGN_OR_RETURN(const double time, ReadLimit(rotation, bytes));
  return static_cast<double>(bytes) / time;
}

}  // namespace graft::bench

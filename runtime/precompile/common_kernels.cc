#include "graft/runtime/precompile/common_kernels.h"

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/caller.h"
#include "graft/backends/cuda/planner.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/calls/direct_call.h"

namespace graft {
namespace {

// A size on each side of every threshold at which a kernel's block changes.
constexpr std::array kLengths = {1,  2,  8,   9,   16,  17,   32,
                                 33, 64, 128, 200, 512, 1024, 16384};
constexpr std::array kBatches = {1, 1024};
// Some sizes between those also launch a merge.
constexpr cuda::FlashTuning kEveryLaunch = {.splits = 2,
                                            .merge = MergePlace::kOwnLaunch};

constexpr double kNearCost = 1.15;

struct CallShape {
  DType dtype;
  int64_t head_dim;
  int64_t batch;
  int64_t group;
  int64_t queries;
  int64_t keys;
};

// Nothing reads it; kernels depend only on its alignment.
TensorRef Placeholder(DType dtype, Extents shape) {
  return TensorRef::Dense(reinterpret_cast<void*>(256), dtype,
                          std::move(shape));
}

FlashArguments ForwardCall(const CallShape& s) {
  const TensorRef rows =
      Placeholder(s.dtype, {s.batch, s.group, s.queries, s.head_dim});
  const TensorRef keys = Placeholder(s.dtype, {s.batch, 1, s.keys, s.head_dim});
  return {.query = rows, .key = keys, .value = keys, .output = rows};
}

class Collector {
 public:
  explicit Collector(int sm) : gpu_(TypicalGpu(sm)) {}

  void AddTraining(const CallShape& shape) {
    FlashArguments f = ForwardCall(shape);
    f.log_sum_exp = Placeholder(DType::kF32, {shape.batch, 1, shape.queries});
    Add(f);
    const TensorRef& x = f.query;
    Add(BackwardArguments{x, x, x, x, {}, x, x, x, x});
    if (IsHalf(shape.dtype))
      sources_.insert(cuda::RoundToHalfSource(shape.dtype));
  }

  void AddInference(const CallShape& shape) { Add(ForwardCall(shape)); }

  absl::StatusOr<std::set<std::string>> Finish() {
    GRAFT_RETURN_IF_ERROR(status_);
    return std::move(sources_);
  }

 private:
  // Which candidate is cheapest also depends on the GPU's size and speed, so
  // this takes all whose estimates are near.
  template <class Arguments>
  void Add(Arguments arguments) {
    for (const bool causal : {false, true}) {
      arguments.options.causal = causal;
      status_.Update(AddCall(CheckCall(arguments)));
    }
  }

  absl::Status AddCall(absl::StatusOr<CheckedCall> checked) {
    GRAFT_RETURN_IF_ERROR(checked.status());
    const std::vector<Admission> ranked =
        RankKernels(checked->problem, kernels_, gpu_);
    for (const Admission& candidate : ranked) {
      if (candidate.microseconds >
          kNearCost * ranked[0].microseconds.value_or(0))
        break;
      checked->call.kernel = candidate.kernel;
      GRAFT_ASSIGN_OR_RETURN(
          cuda::Launches launches,
          cuda::PlanLaunches(checked->call, gpu_,
                             {.dense = {.tuning = kEveryLaunch}}));
      for (cuda::KernelSource& source : launches.sources)
        sources_.insert(std::move(source.text));
    }
    return absl::OkStatus();
  }

  std::vector<KernelEnvelope> kernels_ = BuiltinKernels();
  DeviceInfo gpu_;
  std::set<std::string> sources_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::set<std::string>> CommonKernelSources(int sm) {
  Collector collector(sm);
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const int64_t head_dim : {32, 64, 128}) {
      for (const int64_t batch : kBatches) {
        for (const int64_t length : kLengths)
          collector.AddTraining({dtype, head_dim, batch, 1, length, length});
        if (!IsHalf(dtype) || head_dim < 64) continue;
        for (const int64_t group : {1, 2, 4, 8}) {
          for (const auto& [queries, keys] :
               {std::pair(1, 128), {1, 4096}, {128, 128}, {4096, 4096}})
            collector.AddInference(
                {dtype, head_dim, batch, group, queries, keys});
        }
      }
    }
  }
  return collector.Finish();
}

}  // namespace graft

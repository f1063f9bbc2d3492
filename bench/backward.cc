#include "graft/bench/backward.h"

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/bench/prompt.h"
#include "graft/ir/support/status.h"

namespace graft::bench {
namespace {

using reference::Array;

constexpr int64_t kGradientQueries = 8;
// So few queries would leave long rows of keys with subnormal f16 gradients.
constexpr double kSampleGain = 64;

// Each copy starts on 16 bytes.
int64_t LogSumExpPitch(const PromptShape& shape) {
  return RoundUp(shape.batch * shape.heads * shape.length, 4);
}

std::array<TensorRef, 3> GradientsOf(const BackwardArguments& a) {
  return {a.query_gradient, a.key_gradient, a.value_gradient};
}

int64_t HeadSize(const TensorRef& tensor) {
  return tensor.shape[2] * tensor.shape[3];
}

void* LastHeadOf(const TensorRef& tensor) {
  return tensor.At(tensor.size() - HeadSize(tensor));
}

}  // namespace

Backward::Backward(Harness& harness, const PromptShape& shape)
    : harness_(&harness), shape_(shape) {}

absl::StatusOr<Backward> Backward::Create(Harness& harness,
                                          const PromptShape& shape) {
  Backward backward(harness, shape);
  GRAFT_ASSIGN_OR_RETURN(
      backward.tensors_,
      harness.RandomRotation(shape.dtype, 4 * shape.batch *
                                              (shape.heads + shape.kv_heads) *
                                              shape.length * shape.head_dim));
  GRAFT_ASSIGN_OR_RETURN(
      backward.log_sum_exps_,
      harness.gpu().Allocate(backward.tensors_.copies * LogSumExpPitch(shape) *
                             int64_t{sizeof(float)}));
  GRAFT_RETURN_IF_ERROR(backward.KernelOf("").status());
  GRAFT_RETURN_IF_ERROR(backward.RunForward());
  GRAFT_RETURN_IF_ERROR(backward.PrepareCheck());
  return backward;
}

BackwardArguments Backward::Arguments(int64_t turn,
                                      std::string_view kernel) const {
  const PromptShape& s = shape_;
  void* next = tensors_.At(turn);
  const auto take = [&](int64_t heads) {
    TensorRef tensor =
        TensorRef::Dense(next, s.dtype, {s.batch, heads, s.length, s.head_dim});
    next = tensor.At(tensor.size());
    return tensor;
  };
  float* log_sum_exp = static_cast<float*>(log_sum_exps_.get()) +
                       turn % tensors_.copies * LogSumExpPitch(s);
  Attention options = OptionsOf(s);
  options.kernel = kernel;
  return {.query = take(s.heads),
          .key = take(s.kv_heads),
          .value = take(s.kv_heads),
          .output = take(s.heads),
          .log_sum_exp = TensorRef::Dense(log_sum_exp, DType::kF32,
                                          {s.batch, s.heads, s.length}),
          .output_gradient = take(s.heads),
          .query_gradient = take(s.heads),
          .key_gradient = take(s.kv_heads),
          .value_gradient = take(s.kv_heads),
          .options = options,
          .deterministic = kernel.empty()};
}

absl::Status Backward::RunForward() {
  for (int64_t turn = 0; turn < tensors_.copies; ++turn) {
    const BackwardArguments a = Arguments(turn);
    const FlashArguments forward{.query = a.query,
                                 .key = a.key,
                                 .value = a.value,
                                 .output = a.output,
                                 .log_sum_exp = a.log_sum_exp,
                                 .options = a.options};
    GRAFT_RETURN_IF_ERROR(harness_->Call(forward));
  }
  return harness_->gpu().Wait(harness_->stream());
}

absl::StatusOr<Tensor> Backward::LastHead(const TensorRef& tensor) const {
  return harness_->Download(LastHeadOf(tensor), tensor.dtype,
                            {1, 1, shape_.length, shape_.head_dim});
}

absl::Status Backward::PrepareCheck() {
  BackwardArguments a = Arguments(0);
  std::vector<Array> arrays;
  for (const TensorRef* tensor :
       {&a.query, &a.key, &a.value, &a.output_gradient}) {
    GRAFT_ASSIGN_OR_RETURN(const Tensor head, LastHead(*tensor));
    arrays.push_back(Array::From(head));
  }
  for (double& x : arrays[3].values) x *= kSampleGain;
  const int64_t width = shape_.head_dim;
  Tensor sparse(shape_.dtype, arrays[3].shape);
  expected_.assign(3, Array::From(sparse));
  const int64_t stride = CeilDiv(shape_.length, kGradientQueries) | 1;
  for (int64_t query = shape_.length - 1; query >= 0; query -= stride) {
    const auto row_of = [&](const Array& array) {
      const auto first = array.values.begin() + query * width;
      return Array{{1, 1, 1, width}, {first, first + width}};
    };
    Attention op = a.options;
    op.offset = query + 1 - shape_.length;
    const std::vector<Array> own = reference::AttendBackward(
        op, std::array{row_of(arrays[0]), arrays[1], arrays[2]},
        row_of(arrays[3]));
    for (size_t i = 0; i < own.size(); ++i) {
      const auto to =
          expected_[i].values.begin() + (i == 0 ? query * width : 0);
      std::transform(own[i].values.begin(), own[i].values.end(), to, to,
                     std::plus());
    }
    for (int64_t i = query * width; i < (query + 1) * width; ++i)
      sparse.SetDouble(i, arrays[3].values[i]);
  }
  const std::unique_ptr<Device> device = harness_->NewDevice();
  GRAFT_ASSIGN_OR_RETURN(
      sparse_, device->Allocate(a.output.size() * SizeOf(shape_.dtype)));
  a.output_gradient.data = sparse_.get();
  return device->Write(LastHeadOf(a.output_gradient), sparse.data(),
                       sparse.byte_size());
}

absl::StatusOr<cuda::Launches> Backward::Tune(
    std::string_view kernel, const cuda::BackwardTuning& tuning) const {
  return harness_->Tune(CheckCall(Arguments(0, kernel)), {.backward = tuning});
}

absl::StatusOr<CallTimes> Backward::TimeCall(std::string_view kernel) {
  return CheckAndTime(
      kernel, [&](const BackwardArguments& a) { return harness_->Call(a); });
}

absl::StatusOr<CallTimes> Backward::Time(const cuda::Launches& launches) {
  GRAFT_ASSIGN_OR_RETURN(const PlanRunner run, harness_->Load(launches));
  return CheckAndTime(
      "", [&](const BackwardArguments& a) { return run(BindCall(a)); });
}

absl::StatusOr<CallTimes> Backward::CheckAndTime(
    std::string_view kernel,
    const std::function<absl::Status(const BackwardArguments&)>& run) {
  const cuda::Gpu& gpu = harness_->gpu();
  BackwardArguments check = Arguments(0, kernel);
  check.output_gradient.data = sparse_.get();
  const std::array<TensorRef, 3> gradients = GradientsOf(check);
  for (const TensorRef& gradient : gradients) {
    GRAFT_RETURN_IF_ERROR(gpu.Fill(LastHeadOf(gradient), 0xff,
                                   HeadSize(gradient) * SizeOf(gradient.dtype),
                                   harness_->stream()));
  }
  GRAFT_RETURN_IF_ERROR(run(check));
  for (size_t i = 0; i < gradients.size(); ++i) {
    GRAFT_ASSIGN_OR_RETURN(const Tensor got, LastHead(gradients[i]));
    GRAFT_RETURN_IF_ERROR(CheckResult(got, expected_[i]).status());
  }
  return harness_->TimeBothWays(tensors_.copies, [&](int64_t turn) {
    return run(Arguments(turn, kernel));
  });
}

absl::StatusOr<PromptResult> MeasureBackward(int gpu,
                                             const PromptShape& shape) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  GRAFT_ASSIGN_OR_RETURN(Backward backward, Backward::Create(harness, shape));
  PromptResult result{shape};
  GRAFT_ASSIGN_OR_RETURN(result.routed, backward.KernelOf(""));
  for (const KernelEnvelope& kernel : BuiltinKernels()) {
    // The kernel on ordinary cores is for other GPUs, and would take seconds.
    if (kernel.name == kBackwardGeneral && kernel.name != result.routed)
      continue;
    if (backward.KernelOf(kernel.name).value_or("") != kernel.name) continue;
    GRAFT_ASSIGN_OR_RETURN(const CallTimes times,
                           In(kernel.name, backward.TimeCall(kernel.name)));
    result.times[kernel.name] = times.back_to_back;
    if (kernel.name == result.routed) result.routed_apart = times.apart;
  }
  return result;
}

}  // namespace graft::bench

#include "graft/bench/prompt.h"

#include <cmath>
#include <limits>

#include "graft/backends/catalog.h"
#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/plan.h"

namespace graft::bench {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();
constexpr int64_t kSampleQueries = 4;
// The three stages hold several query-by-key tensors at once.
constexpr int64_t kMaxScores = int64_t{1} << 32;

ScoreProgram ProgramOf(ScoreFunction function) {
  ScoreProgram terms = {{TermKind::kScore},
                        {TermKind::kPosition, DType::kI32},
                        {TermKind::kKey, DType::kI32}};
  const auto add = [&](ScoreTerm term) {
    terms.push_back(std::move(term));
    return std::ssize(terms) - 1;
  };
  const auto number = [&](DType type, double value) {
    return add({.kind = TermKind::kConstant, .type = type, .value = value});
  };
  const auto apply = [&](Fn fn, std::vector<int64_t> of) {
    return add({TermKind::kApply,
                IsComparison(fn) ? DType::kBool : terms[of.back()].type, fn,
                of});
  };
  if (function == ScoreFunction::kDecay) {
    const int64_t distance =
        add({.kind = TermKind::kCast,
             .of = {apply(Fn::kAbs, {apply(Fn::kSub, {1, 2})})}});
    apply(Fn::kSub,
          {0, apply(Fn::kMul, {distance, number(DType::kF32, 1.0 / 256)})});
  } else if (function == ScoreFunction::kPrefix) {
    const int64_t shown =
        apply(Fn::kOr, {apply(Fn::kLe, {2, 1}),
                        apply(Fn::kLt, {2, number(DType::kI32, 1024)})});
    apply(Fn::kSelect, {shown, 0, number(DType::kF32, kHidden)});
  } else {
    return {};
  }
  return terms;
}

absl::StatusOr<Graph> ThreeStages(const std::array<TensorRef, 4>& tensors,
                                  const Attention& op) {
  Builder b;
  const Value q = b.Input("q", tensors[0].type());
  const Value k = b.Input("k", tensors[1].type());
  const Value v = b.Input("v", tensors[2].type());
  Value scores = b.Apply(
      Fn::kMul, b.Add(MatMul{}, {q, b.Permute(k, {0, 1, 3, 2})}), op.scale);
  if (op.causal) {
    const Value key = b.Add(Iota{tensors[1].shape[2]});
    const Value shown =
        b.Apply(Fn::kLe, {key, b.ReshapeTo(key, {tensors[1].shape[2], 1})});
    scores = b.Apply(Fn::kSelect,
                     {shown, scores, b.Scalar(tensors[0].dtype, kHidden)});
  }
  return b.Finish({{"out", b.Add(MatMul{}, {b.Add(Softmax{3}, {scores}), v})}});
}

}  // namespace

Attention OptionsOf(const PromptShape& shape) {
  return {.scale = 1 / std::sqrt(shape.head_dim),
          .softcap = shape.score == ScoreFunction::kSoftcap ? 50.0 : 0,
          .causal = shape.causal,
          .window = shape.score == ScoreFunction::kWindow ? 1024 : 0,
          .program = ProgramOf(shape.score)};
}

Prompt::Prompt(Harness& harness, const PromptShape& shape)
    : harness_(&harness), shape_(shape), op_(OptionsOf(shape)) {}

absl::StatusOr<Prompt> Prompt::Create(Harness& harness,
                                      const PromptShape& shape) {
  Prompt prompt(harness, shape);
  GRAFT_ASSIGN_OR_RETURN(
      prompt.tensors_,
      harness.RandomRotation(shape.dtype, 2 * shape.batch *
                                              (shape.heads + shape.kv_heads) *
                                              shape.length * shape.head_dim));
  const int64_t count = std::min(kSampleQueries, shape.length);
  for (const int64_t first : {(shape.length - count) / 7, shape.length - count})
    GRAFT_RETURN_IF_ERROR(prompt.AddSample(first, count));
  return prompt;
}

std::array<TensorRef, 4> Prompt::Tensors(int64_t turn) const {
  std::array<TensorRef, 4> tensors;
  void* next = tensors_.At(turn);
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = TensorRef::Dense(
        next, shape_.dtype,
        {shape_.batch, i % 3 == 0 ? shape_.heads : shape_.kv_heads,
         shape_.length, shape_.head_dim});
    next = tensors[i].At(tensors[i].size());
  }
  return tensors;
}

attention::Call Prompt::FlashCall(int64_t turn) const {
  const std::array<TensorRef, 4> tensors = Tensors(turn);
  return attention::MakeCall(op_, tensors, tensors[3], {});
}

attention::LinearCall Prompt::LinearCall(int64_t turn) const {
  const std::array<TensorRef, 4> tensors = Tensors(turn);
  return attention::MakeCall(LinearAttention{shape_.causal},
                             std::span(tensors).first(3), tensors[3]);
}

AttentionProblem Prompt::Problem() const {
  const std::array<TensorRef, 4> t = Tensors(0);
  const std::array types = {t[0].type(), t[1].type(), t[2].type()};
  return shape_.kind == AttentionKind::kLinear
             ? DescribeProblem(LinearAttention{shape_.causal}, types)
             : DescribeProblem(op_, types);
}

std::string Prompt::Routed() const {
  return ChooseKernel(Problem(), {BuiltinKernels(), {harness_->gpu().info()}},
                      Backend::kCuda)
      .kernel;
}

std::vector<std::string> Prompt::Admitted() const {
  std::vector<std::string> names;
  for (const KernelEnvelope& kernel : BuiltinKernels()) {
    if (Admit(Problem(), kernel, harness_->gpu().info()).admitted())
      names.push_back(kernel.name);
  }
  return names;
}

cuda::DensePlan Prompt::Plan(std::string_view kernel,
                             const cuda::FlashTuning& tuning) const {
  attention::Call call = FlashCall(0);
  call.kernel = kernel;
  return {call, harness_->gpu().limits(), &harness_->cudnn(), tuning};
}

cuda::LinearPlan Prompt::PlanLinear(std::string_view kernel,
                                    const cuda::LinearTuning& tuning) const {
  attention::LinearCall call = LinearCall(0);
  call.kernel = kernel;
  return {call, harness_->gpu().limits(), tuning};
}

absl::Status Prompt::AddSample(int64_t first, int64_t count) {
  const std::array<TensorRef, 4> tensors = Tensors(0);
  const int64_t keys = shape_.causal ? first + count : shape_.length;
  std::vector<reference::Array> operands;
  for (size_t i = 0; i < 3; ++i) {
    const int64_t start =
        tensors[i].size() -
        (shape_.length - (i == 0 ? first : 0)) * shape_.head_dim;
    GRAFT_ASSIGN_OR_RETURN(
        const Tensor rows,
        harness_->Download(tensors[i].At(start), shape_.dtype,
                           {1, 1, i == 0 ? count : keys, shape_.head_dim}));
    operands.push_back(reference::Array::From(rows));
  }
  Sample& sample = samples_.emplace_back(Sample{first});
  if (shape_.kind == AttentionKind::kLinear) {
    sample.expected = reference::AttendLinearly({shape_.causal}, operands)[0];
    return absl::OkStatus();
  }
  Attention op = op_;
  op.offset = first + count - keys;
  GRAFT_ASSIGN_OR_RETURN(sample.expected, reference::Attend(op, operands));
  return absl::OkStatus();
}

absl::StatusOr<double> Prompt::CheckAndTime(
    int64_t turns, const std::function<absl::Status(int64_t)>& call) {
  const TensorRef output = Tensors(0)[3];
  const int64_t head = shape_.length * shape_.head_dim;
  GRAFT_RETURN_IF_ERROR(harness_->gpu().Fill(output.At(output.size() - head),
                                             0xff, head * SizeOf(output.dtype),
                                             harness_->stream()));
  GRAFT_RETURN_IF_ERROR(call(0));
  for (const auto& [first, expected] : samples_) {
    GRAFT_ASSIGN_OR_RETURN(
        const Tensor got, harness_->Download(output.At(output.size() - head +
                                                       first * shape_.head_dim),
                                             output.dtype, expected.shape));
    GRAFT_RETURN_IF_ERROR(CheckResult(got, expected).status());
  }
  return harness_->Time(turns, call);
}

absl::StatusOr<double> Prompt::Time(const cuda::DensePlan& plan) {
  GRAFT_ASSIGN_OR_RETURN(const DenseRunner run, harness_->Prepare(plan));
  return CheckAndTime(tensors_.copies,
                      [&](int64_t turn) { return run(FlashCall(turn)); });
}

absl::StatusOr<double> Prompt::Time(const cuda::LinearPlan& plan) {
  cuda::Gpu& gpu = harness_->gpu();
  GRAFT_ASSIGN_OR_RETURN(const std::vector<cuda::Kernel> kernels,
                         gpu.Load(plan.Sources()));
  GRAFT_ASSIGN_OR_RETURN(const Buffer workspace,
                         gpu.Allocate(plan.workspace_bytes()));
  return CheckAndTime(tensors_.turns(), [&](int64_t turn) {
    return plan.Launch(gpu, kernels, LinearCall(turn), workspace.get(),
                       harness_->stream());
  });
}

absl::StatusOr<double> Prompt::TimeThreeStages() {
  if (shape_.score != ScoreFunction::kPlain ||
      shape_.heads != shape_.kv_heads ||
      shape_.batch * shape_.heads * shape_.length > kMaxScores / shape_.length)
    return Unimplemented(
        "it is timed only for plain, ungrouped heads of up to {} scores",
        kMaxScores);
  const std::array<TensorRef, 4> tensors = Tensors(0);
  GRAFT_ASSIGN_OR_RETURN(const Graph graph, ThreeStages(tensors, op_));
  std::vector<Buffer> buffers;
  buffers.reserve(tensors.size());
  for (const TensorRef& tensor : tensors)
    buffers.emplace_back(tensors_.memory, tensor.data);
  const std::unique_ptr<Device> device = harness_->NewDevice();
  GRAFT_ASSIGN_OR_RETURN(
      const std::unique_ptr<graft::Plan> plan,
      graft::Plan::Create({graph}, {{{0}, {1}, {2}}, {{3}}}, buffers, *device));
  return CheckAndTime(1, [&](int64_t) { return plan->Launch({}); });
}

absl::StatusOr<double> Prompt::TimeRead() {
  return harness_->ReadLimit(tensors_, tensors_.bytes);
}

absl::StatusOr<PromptResult> MeasurePrompt(int gpu, const PromptShape& shape) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  GRAFT_ASSIGN_OR_RETURN(Prompt prompt, Prompt::Create(harness, shape));
  PromptResult result{shape, prompt.Routed()};
  const bool linear = shape.kind == AttentionKind::kLinear;
  if (linear) {
    GRAFT_ASSIGN_OR_RETURN(result.times[kRead], prompt.TimeRead());
  }
  for (const std::string& kernel : prompt.Admitted()) {
    // Kernels on ordinary cores are for other GPUs, and would take seconds.
    if (kernel != result.routed &&
        (kernel == kFlashGeneral || kernel == kLinearRecurrent))
      continue;
    if ((kernel == kCudnn || kernel == kCudnnPadded) &&
        kernel != result.routed && !prompt.Plan(kernel).uses_cudnn())
      continue;
    GRAFT_ASSIGN_OR_RETURN(
        result.times[kernel],
        In(kernel, linear ? prompt.Time(prompt.PlanLinear(kernel))
                          : prompt.Time(prompt.Plan(kernel))));
  }
  if (linear) return result;
  const absl::StatusOr<double> stages = prompt.TimeThreeStages();
  if (absl::IsDataLoss(stages.status()))
    return In(kThreeStages, stages.status());
  if (stages.ok()) result.times[kThreeStages] = *stages;
  return result;
}

}  // namespace graft::bench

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
  } else if (function == ScoreFunction::kSelectedFill) {
    apply(Fn::kSelect, {apply(Fn::kLe, {2, 1}), 0, number(DType::kF32, -1e4)});
  } else if (function == ScoreFunction::kAddedFill) {
    apply(Fn::kAdd, {0, apply(Fn::kSelect,
                              {apply(Fn::kLe, {2, 1}), number(DType::kF32, 0),
                               number(DType::kF32, -1e4)})});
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

template <class Use>
auto Prompt::WithArguments(int64_t turn, std::string_view kernel,
                           Use use) const {
  const auto with = [&](auto arguments) {
    const std::array<TensorRef, 4> t = Tensors(turn);
    arguments.query = t[0];
    arguments.key = t[1];
    arguments.value = t[2];
    arguments.output = t[3];
    arguments.options.kernel = kernel;
    return use(arguments);
  };
  return shape_.kind == AttentionKind::kLinear
             ? with(LinearArguments{.options = {shape_.causal}})
             : with(FlashArguments{.options = op_});
}

absl::StatusOr<std::vector<std::string>> Prompt::Admitted() const {
  GRAFT_ASSIGN_OR_RETURN(
      const CheckedCall checked,
      WithArguments(0, "", [](const auto& a) { return CheckCall(a); }));
  std::vector<std::string> names;
  for (const Admission& each :
       RankKernels(checked.problem, BuiltinKernels(), harness_->gpu().info()))
    names.push_back(each.kernel);
  if (names.empty()) return Unimplemented("no kernel admits it");
  return names;
}

bool Prompt::Runs(std::string_view kernel) const {
  return WithArguments(0, kernel, [&](const auto& a) {
    return harness_->KernelOf(a).value_or("") == kernel;
  });
}

absl::StatusOr<cuda::Launches> Prompt::Tune(
    std::string_view kernel, const cuda::PlanOptions& options) const {
  return harness_->Tune(
      WithArguments(0, kernel, [](const auto& a) { return CheckCall(a); }),
      options);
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

absl::Status Prompt::Check(const Turn& call) {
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
  return absl::OkStatus();
}

absl::StatusOr<CallTimes> Prompt::CheckAndTime(const Turn& call) {
  GRAFT_RETURN_IF_ERROR(Check(call));
  return harness_->TimeBothWays(shape_.kind == AttentionKind::kLinear
                                    ? tensors_.turns()
                                    : tensors_.copies,
                                call);
}

absl::StatusOr<CallTimes> Prompt::TimeCall(std::string_view kernel) {
  return CheckAndTime([&](int64_t turn) {
    return WithArguments(turn, kernel,
                         [&](const auto& a) { return harness_->Call(a); });
  });
}

absl::StatusOr<CallTimes> Prompt::Time(const cuda::Launches& launches) {
  GRAFT_ASSIGN_OR_RETURN(const PlanRunner run, harness_->Load(launches));
  return CheckAndTime([&](int64_t turn) {
    return WithArguments(turn, "",
                         [&](const auto& a) { return run(BindCall(a)); });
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
  const Turn call = [&](int64_t) { return plan->Launch({}); };
  GRAFT_RETURN_IF_ERROR(Check(call));
  return harness_->Time(1, call);
}

absl::StatusOr<double> Prompt::TimeRead() {
  return harness_->ReadLimit(tensors_, tensors_.bytes);
}

absl::StatusOr<PromptResult> MeasurePrompt(int gpu, const PromptShape& shape) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  GRAFT_ASSIGN_OR_RETURN(Prompt prompt, Prompt::Create(harness, shape));
  PromptResult result{shape};
  const bool linear = shape.kind == AttentionKind::kLinear;
  if (linear) {
    GRAFT_ASSIGN_OR_RETURN(result.times[kRead], prompt.TimeRead());
  }
  GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> kernels,
                         prompt.Admitted());
  for (const std::string& kernel : kernels) {
    // Kernels on ordinary cores are for other GPUs, and would take seconds.
    if ((!result.routed.empty() &&
         (kernel == kFlashGeneral || kernel == kLinearRecurrent)) ||
        !prompt.Runs(kernel))
      continue;
    GRAFT_ASSIGN_OR_RETURN(const CallTimes times,
                           In(kernel, prompt.TimeCall(kernel)));
    result.times[kernel] = times.back_to_back;
    if (!result.routed.empty()) continue;
    result.routed = kernel;
    result.routed_apart = times.apart;
  }
  if (linear) return result;
  const absl::StatusOr<double> stages = prompt.TimeThreeStages();
  if (absl::IsDataLoss(stages.status()))
    return In(kThreeStages, stages.status());
  if (stages.ok()) result.times[kThreeStages] = *stages;
  return result;
}

}  // namespace graft::bench

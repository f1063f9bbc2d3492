#include "graft/backends/cuda/launchers.h"

#include <numeric>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/codegen/step_params.h"
#include "graft/backends/cuda/flash/varlen.h"
#include "graft/backends/cuda/linear/linear.h"
#include "graft/backends/cuda/product/projection.h"
#include "graft/backends/cuda/sample/sample.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"

namespace graft::cuda {
namespace {

// Enough rounds of blocks to even out; a larger step loops instead.
constexpr int64_t kMaxWaves = 4;

// `dim` for sizing a launch: at its largest over the live symbol's range.
int64_t Bound(const Dim& dim, const Program& program,
              const SymbolValues& sizes) {
  if (!program.live) return dim.Evaluate(sizes).value_or(0);
  SymbolRanges ranges = program.symbols;
  for (const auto& [name, value] : sizes) {
    if (name != program.live->name) ranges[name] = {value, value};
  }
  return dim.Bounds(ranges).max;
}

StepParams ParamsOf(const Step& step, size_t inputs,
                    const LaunchContext& context, const ReadAhead& ahead = {}) {
  static_assert(kMaxFusedInputs <= kMaxStepInputs &&
                kMaxFusedOutputs <= kMaxStepOutputs);
  const auto address = [&](const View& view) {
    return TensorRef{context.buffers[view.buffer], view.dtype}.At(
        view.offset.offset());
  };
  StepParams params{.outputs = {address(step.output)},
                    .sizes = context.sizes,
                    .fault = context.scratch.fault,
                    .step = context.scratch.step,
                    .ahead_bytes = ahead.bytes};
  if (ahead.bytes > 0)
    std::ranges::transform(ahead.starts, params.ahead, address);
  std::transform(step.inputs.begin(), step.inputs.begin() + inputs,
                 params.inputs, address);
  std::transform(step.more_outputs.begin(), step.more_outputs.end(),
                 params.outputs + 1, address);
  return params;
}

Launcher GeneratedLauncher(GeneratedKernel generated, const Step& step,
                           const Program& program,
                           const ReadAhead& ahead = {}) {
  return {{std::move(generated.source)},
          [&step, &program, ahead, blocks = generated.blocks](
              const LaunchContext& context, std::span<const Kernel> kernels,
              const SymbolValues& sizes) {
            const int64_t most = kMaxWaves *
                                 context.gpu->limits().multiprocessors *
                                 kernels[0].blocks_per_multiprocessor;
            return context.gpu->Launch(
                kernels[0],
                std::clamp<int64_t>(Bound(blocks, program, sizes), 0, most),
                ParamsOf(step, step.inputs.size(), context, ahead),
                context.stream, Ordering::kOverlapsPrevious);
          }};
}

// A tensor as large, and as badly aligned, as the view can be.
TensorRef WorstCase(const View& view, const SymbolRanges& symbols) {
  alignas(kBufferAlignment) static std::array<std::byte, 2 * kBufferAlignment>
      anywhere;
  TensorRef tensor{anywhere.data(), view.dtype, {}, {}};
  tensor.data = tensor.At(CommonFactor(view.offset) & 15);
  for (int axis = 0; axis < view.rank(); ++axis) {
    tensor.shape.push_back(
        std::min<int64_t>(view.shape[axis].Bounds(symbols).max, INT32_MAX));
    const Dim& stride = view.strides[axis];
    // A symbolic stride is not known to be 1; tripling it keeps its alignment.
    tensor.strides.push_back(CommonFactor(stride) *
                             (stride.is_constant() ? 1 : 3));
  }
  return tensor;
}

std::vector<TensorRef> WorstInputs(const Step& step, const Program& program) {
  std::vector<TensorRef> tensors;
  tensors.reserve(step.inputs.size());
  for (const View& view : step.inputs)
    tensors.push_back(WorstCase(view, program.symbols));
  return tensors;
}

std::vector<TensorRef> Inputs(const Step& step, const LaunchContext& context,
                              const SymbolValues& sizes) {
  std::vector<TensorRef> tensors;
  tensors.reserve(step.inputs.size());
  for (const View& view : step.inputs)
    tensors.push_back(view.Resolve(context.buffers, sizes));
  return tensors;
}

// Keys may follow the live symbol one for one; nothing else of a call may.
bool FollowsLiveKeys(const Step& step, const Attention& op,
                     const std::string& live) {
  const Dim& keys = step.inputs[1].shape[2];
  const bool own_length =
      op.Find(AttentionInput::kKeyLength, step.inputs) != nullptr;
  if (keys.Uses(live) && (own_length || (keys - Dim::Symbol(live)).Uses(live)))
    return false;
  // A look-up is clamped to the extents that its side has at the launch.
  const std::vector<View> sides = op.Sides(step.inputs);
  for (const ScoreTerm& term : op.program) {
    if (term.kind == TermKind::kSide && !term.of.empty() &&
        sides[term.side].Uses(live))
      return false;
  }
  return !op.offset.Uses(live) && !step.output.Uses(live) &&
         std::none_of(step.inputs.begin(), step.inputs.end(),
                      [&](const View& view) { return view.offset.Uses(live); });
}

bool IsFixed(const View& view) {
  const auto fixed = [](const Dim& dim) { return dim.is_constant(); };
  return std::all_of(view.shape.begin(), view.shape.end(), fixed) &&
         std::all_of(view.strides.begin(), view.strides.end(), fixed);
}

template <class Test>
bool AnyView(const Step& step, Test test) {
  return test(step.output) ||
         std::any_of(step.inputs.begin(), step.inputs.end(), test);
}

bool UsesLiveSymbol(const Step& step, const Program& program) {
  return program.live && AnyView(step, [&](const View& view) {
           return view.Uses(program.live->name);
         });
}

// Whether one plan of cuDNN's serves the step at all its sizes.
bool OnePlanServes(const Step& step, const Attention& op,
                   const Program& program) {
  if (op.kernel != kCudnnPadded) return !AnyView(step, std::not_fn(IsFixed));
  const Shape& query = step.inputs[0].shape;
  const Dim& keys = step.inputs[1].shape[2];
  return query[0].is_constant() && query[1].is_constant() &&
         step.inputs[1].shape[1].is_constant() &&
         !UsesLiveSymbol(step, program) &&
         keys.Bounds(program.symbols).min > 0 &&
         (!op.causal || (keys - query[2]).Bounds(program.symbols).min >= 0);
}

// The attention of a fused step, as a step of its own.
Step AttentionOf(const Step& step) {
  const auto* fused = std::get_if<FusedRegion>(&step.op);
  if (fused == nullptr) return step;
  return {fused->attention,
          step.label,
          {step.inputs.begin() + std::ssize(fused->region.parameters()),
           step.inputs.end()},
          step.output};
}

Launcher AttentionLauncher(const Step& whole, const Program& program,
                           const GpuLimits& limits, Cudnn* cudnn) {
  const Step step = AttentionOf(whole);
  const bool appends = std::holds_alternative<FusedRegion>(whole.op);
  const auto& op = std::get<Attention>(step.op);
  const bool replayable =
      !program.live || FollowsLiveKeys(step, op, program.live->name);
  const bool live_keys = program.live && replayable &&
                         step.inputs[1].shape[2].Uses(program.live->name);
  attention::Call worst =
      attention::MakeCall(op, WorstInputs(step, program),
                          WorstCase(step.output, program.symbols), {});
  // Any address will do, to say that lengths are read on the device.
  if (live_keys) worst.params.key_length.data = worst.params.key.data;
  const DensePlan plan(worst, limits,
                       OnePlanServes(step, op, program) ? cudnn : nullptr);
  const auto launch = [&whole, step, op, &program, plan, live_keys, appends](
                          const LaunchContext& context,
                          std::span<const Kernel> kernels, SymbolValues sizes) {
    const std::string live = live_keys ? program.live->name : "";
    if (live_keys) sizes[live] = program.symbols.at(live).max;
    attention::Call call =
        attention::MakeCall(op, Inputs(step, context, sizes),
                            step.output.Resolve(context.buffers, sizes), sizes);
    if (live_keys) {
      call.params.key_length = {context.sizes + SymbolPosition(program, live),
                                0, true};
      call.params.key_length_offset =
          static_cast<int>(call.max_keys - sizes[live]);
    }
    std::optional<StepParams> append;
    if (appends)
      append =
          ParamsOf(whole, whole.inputs.size() - step.inputs.size(), context);
    return plan.Launch(*context.gpu, kernels, call, context.workspace,
                       context.scratch, context.stream, append);
  };
  return {.sources = plan.Sources(
              appends ? AppendFunctions(whole, program.symbols) : ""),
          .launch = launch,
          .uses_flash_scratch = !plan.uses_cudnn(),
          .workspace_bytes = plan.uses_cudnn() ? plan.workspace_bytes() : 0,
          .replayable = replayable};
}

Launcher LinearLauncher(const Step& step, const Program& program,
                        const GpuLimits& limits) {
  const auto& op = std::get<LinearAttention>(step.op);
  const LinearPlan plan(
      attention::MakeCall(op, WorstInputs(step, program),
                          WorstCase(step.output, program.symbols)),
      limits);
  const auto launch = [&step, &op, plan](const LaunchContext& context,
                                         std::span<const Kernel> kernels,
                                         const SymbolValues& sizes) {
    return plan.Launch(
        *context.gpu, kernels,
        attention::MakeCall(op, Inputs(step, context, sizes),
                            step.output.Resolve(context.buffers, sizes)),
        context.workspace, context.stream);
  };
  return {.sources = plan.Sources(),
          .launch = launch,
          .workspace_bytes = plan.workspace_bytes(),
          .replayable = !UsesLiveSymbol(step, program)};
}

absl::StatusOr<Launcher> VarlenLauncher(const Step& step,
                                        const Program& program,
                                        const GpuLimits& limits) {
  const auto& op = std::get<VarlenAttention>(step.op);
  GRAFT_ASSIGN_OR_RETURN(
      const attention::VarlenCall worst,
      attention::MakeStepCall(op, WorstInputs(step, program),
                              WorstCase(step.output, program.symbols)));
  const VarlenPlan plan(worst, limits);
  const auto launch = [&step, &op, plan](
                          const LaunchContext& context,
                          std::span<const Kernel> kernels,
                          const SymbolValues& sizes) -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(
        const attention::VarlenCall packed,
        attention::MakeStepCall(op, Inputs(step, context, sizes),
                                step.output.Resolve(context.buffers, sizes)));
    return plan.Launch(*context.gpu, kernels, packed, context.workspace,
                       context.scratch, context.stream);
  };
  return Launcher{.sources = plan.Sources(),
                  .launch = launch,
                  .workspace_bytes = plan.workspace_bytes(),
                  .replayable = !UsesLiveSymbol(step, program)};
}

}  // namespace

int64_t SymbolPosition(const Program& program, const std::string& name) {
  return std::distance(program.symbols.begin(), program.symbols.find(name));
}

absl::StatusOr<Launcher> MakeLauncher(const Step& step, const Program& program,
                                      const GpuLimits& limits, Cudnn* cudnn) {
  const auto* fused = std::get_if<FusedRegion>(&step.op);
  if (fused != nullptr && fused->kind == Fused::Kind::kProjection)
    return GeneratedLauncher(GenerateProjection(step, program, limits), step,
                             program, ReadAheadOf(step, program, limits));
  if (std::holds_alternative<Attention>(step.op) ||
      (fused != nullptr && fused->kind == Fused::Kind::kAppend))
    return AttentionLauncher(step, program, limits, cudnn);
  if (std::holds_alternative<LinearAttention>(step.op))
    return LinearLauncher(step, program, limits);
  if (std::holds_alternative<VarlenAttention>(step.op))
    return VarlenLauncher(step, program, limits);
  if (std::holds_alternative<Sample>(step.op))
    return SampleLauncher(step, program);
  // cuBLASLt has no bf16 products before sm_80.
  std::optional<BlasProduct> product =
      step.output.dtype == DType::kBF16 && limits.sm < 80
          ? std::nullopt
          : BlasProduct::For(step, program);
  if (!product)
    return GeneratedLauncher(Generate(step, program.symbols), step, program);
  return Launcher{.launch =
                      [product = *product](const LaunchContext& context,
                                           std::span<const Kernel>,
                                           const SymbolValues& sizes) mutable {
                        return product.Launch(*context.blas, context.buffers,
                                              sizes, context.stream);
                      },
                  .uses_blas = true};
}

}  // namespace graft::cuda

#include "graft/backends/cuda/launchers.h"

#include <numeric>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/codegen/step_params.h"
#include "graft/backends/cuda/libraries/blas.h"
#include "graft/backends/cuda/planner.h"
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
                    .fault = context.fault,
                    .step = context.step,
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
              const LaunchContext& context, const SymbolValues& sizes) {
            const int64_t most = kMaxWaves *
                                 context.gpu->info().multiprocessors *
                                 context.kernels[0].blocks_per_multiprocessor;
            return context.Launch(
                0, std::clamp<int64_t>(Bound(blocks, program, sizes), 0, most),
                ParamsOf(step, step.inputs.size(), context, ahead));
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

// The call of a step of any attention op.
absl::StatusOr<KernelCall> CallOf(const Step& step,
                                  std::span<const TensorRef> inputs,
                                  const TensorRef& output,
                                  const SymbolValues& sizes) {
  if (const auto* op = std::get_if<Attention>(&step.op))
    return KernelCall{attention::MakeCall(*op, inputs, output, sizes),
                      op->kernel};
  if (const auto* op = std::get_if<LinearAttention>(&step.op))
    return KernelCall{attention::MakeCall(*op, inputs, output), op->kernel};
  const auto& op = std::get<VarlenAttention>(step.op);
  GRAFT_ASSIGN_OR_RETURN(attention::VarlenCall packed,
                         attention::MakeStepCall(op, inputs, output));
  return KernelCall{std::move(packed), op.kernel};
}

// The call at these sizes. With `live_keys` it is sized for the most keys, and
// reads their number on the device.
absl::StatusOr<KernelCall> BindStep(
    const Step& step, const Program& program, const LaunchContext& context,
    SymbolValues sizes, const std::optional<LiveSymbol>& live_keys) {
  if (live_keys)
    sizes[live_keys->name] = program.symbols.at(live_keys->name).max;
  GRAFT_ASSIGN_OR_RETURN(
      KernelCall call,
      CallOf(step, Inputs(step, context, sizes),
             step.output.Resolve(context.buffers, sizes), sizes));
  if (!live_keys) return call;
  auto& dense = std::get<attention::Call>(call.of);
  dense.params.key_length = {
      context.sizes + SymbolPosition(program, live_keys->name), 0, true};
  dense.params.key_length_offset =
      static_cast<int>(dense.max_keys - sizes[live_keys->name]);
  return call;
}

absl::StatusOr<Launcher> AttentionLauncher(const Step& whole,
                                           const Program& program,
                                           const DeviceInfo& gpu,
                                           Cudnn* cudnn) {
  const Step step = AttentionOf(whole);
  const bool appends = std::holds_alternative<FusedRegion>(whole.op);
  GRAFT_ASSIGN_OR_RETURN(KernelCall worst,
                         CallOf(step, WorstInputs(step, program),
                                WorstCase(step.output, program.symbols), {}));
  PlanOptions options{
      .dense = {AnyView(step, std::not_fn(IsFixed)),
                appends ? AppendFunctions(whole, program.symbols) : ""}};
  bool replayable = !UsesLiveSymbol(step, program);
  std::optional<LiveSymbol> live_keys;
  if (const auto* op = std::get_if<Attention>(&step.op)) {
    if (OnePlanServes(step, *op, program)) options.cudnn = cudnn;
    replayable =
        !program.live || FollowsLiveKeys(step, *op, program.live->name);
    if (program.live && replayable &&
        step.inputs[1].shape[2].Uses(program.live->name)) {
      live_keys = program.live;
      // Any address will do, to say that lengths are read on the device.
      attention::Params& p = std::get<attention::Call>(worst.of).params;
      p.key_length.data = p.key.data;
    }
  }
  GRAFT_ASSIGN_OR_RETURN(Launches plan, PlanLaunches(worst, gpu, options));
  const auto launch = [&whole, step, &program, queue = plan.queue, live_keys,
                       appends](const LaunchContext& context,
                                const SymbolValues& sizes) -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(const KernelCall call,
                           BindStep(step, program, context, sizes, live_keys));
    if (!appends) return queue(call, context);
    const StepParams append =
        ParamsOf(whole, whole.inputs.size() - step.inputs.size(), context);
    LaunchContext appending = context;
    appending.append = &append;
    return queue(call, appending);
  };
  return Launcher{.sources = std::move(plan.sources),
                  .launch = launch,
                  .workspace_bytes = plan.workspace_bytes,
                  .replayable = replayable};
}

}  // namespace

absl::StatusOr<Launcher> MakeLauncher(const Step& step, const Program& program,
                                      const DeviceInfo& gpu, Cudnn* cudnn) {
  const auto* fused = std::get_if<FusedRegion>(&step.op);
  if (fused != nullptr && fused->kind == Fused::Kind::kProjection)
    return GeneratedLauncher(GenerateProjection(step, program, gpu), step,
                             program, ReadAheadOf(step, program, gpu));
  if (std::holds_alternative<Attention>(step.op) ||
      std::holds_alternative<LinearAttention>(step.op) ||
      std::holds_alternative<VarlenAttention>(step.op) ||
      (fused != nullptr && fused->kind == Fused::Kind::kAppend))
    return AttentionLauncher(step, program, gpu, cudnn);
  if (std::holds_alternative<Sample>(step.op))
    return SampleLauncher(step, program);
  // cuBLASLt has no bf16 products before sm_80.
  std::optional<BlasProduct> product =
      step.output.dtype == DType::kBF16 && gpu.sm < 80
          ? std::nullopt
          : BlasProduct::For(step, program);
  if (!product)
    return GeneratedLauncher(Generate(step, program.symbols), step, program);
  return Launcher{.launch =
                      [product = *product](const LaunchContext& context,
                                           const SymbolValues& sizes) mutable {
                        return product.Launch(*context.blas, context.buffers,
                                              sizes, context.stream);
                      },
                  .uses_blas = true};
}

}  // namespace graft::cuda

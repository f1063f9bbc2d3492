#include "graft/backends/cuda/launchers.h"

#include <numeric>

#include "graft/backends/catalog.h"
#include "graft/backends/communicator.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/flash/layers.h"
#include "graft/backends/cuda/libraries/blas.h"
#include "graft/backends/cuda/planner.h"
#include "graft/backends/cuda/product/projection.h"
#include "graft/backends/cuda/product/read_ahead.h"
#include "graft/backends/cuda/product/weight_product.h"
#include "graft/backends/cuda/sample/sample.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"

namespace graft::cuda {
namespace {

// Enough rounds of blocks to even out; a larger instruction loops instead.
constexpr int64_t kMaxWaves = 4;

Launcher GeneratedLauncher(GeneratedKernel generated,
                           const Instruction& instruction,
                           const Program& program,
                           const ReadAhead& ahead = {}) {
  return {
      {std::move(generated.source)},
      [&instruction, &program, ahead, blocks = generated.blocks,
       loops = generated.loops](const LaunchContext& context,
                                const SymbolValues& sizes) {
        const int64_t most =
            !loops ? INT32_MAX
                   : kMaxWaves * context.gpu->info().multiprocessors *
                         context.kernels[0].blocks_per_multiprocessor;
        return context.Launch(
            0, std::clamp<int64_t>(Bound(blocks, program, sizes), 0, most),
            ParamsOf(instruction, instruction.inputs.size(), context, ahead));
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

std::vector<TensorRef> WorstInputs(const Instruction& instruction,
                                   const Program& program) {
  std::vector<TensorRef> tensors;
  tensors.reserve(instruction.inputs.size());
  for (const View& view : instruction.inputs)
    tensors.push_back(WorstCase(view, program.symbols));
  return tensors;
}

std::vector<TensorRef> Inputs(const Instruction& instruction,
                              const LaunchContext& context,
                              const SymbolValues& sizes) {
  std::vector<TensorRef> tensors;
  tensors.reserve(instruction.inputs.size());
  for (const View& view : instruction.inputs)
    tensors.push_back(view.Resolve(context.buffers, sizes));
  return tensors;
}

// Keys may follow a live symbol one for one; nothing else of a call may.
bool FollowsLiveKeys(const Instruction& instruction, const Attention& op,
                     const std::string& live) {
  const Dim& keys = instruction.inputs[1].shape[2];
  const bool own_length =
      op.Find(AttentionInput::kKeyLength, instruction.inputs) != nullptr;
  if (keys.Uses(live) && (own_length || (keys - Dim::Symbol(live)).Uses(live)))
    return false;
  const View* list = op.Find(AttentionInput::kKeyList, instruction.inputs);
  if (list != nullptr && list->Uses(live)) return false;
  // A look-up is clamped to the extents that its side has at the launch.
  const std::vector<View> sides = op.Sides(instruction.inputs);
  for (const ScoreTerm& term : op.program) {
    if (term.kind == TermKind::kSide && !term.of.empty() &&
        sides[term.side].Uses(live))
      return false;
  }
  return !op.offset.Uses(live) && !instruction.output.Uses(live) &&
         std::none_of(instruction.inputs.begin(), instruction.inputs.end(),
                      [&](const View& view) { return view.offset.Uses(live); });
}

bool IsFixed(const View& view) {
  const auto fixed = [](const Dim& dim) { return dim.is_constant(); };
  return std::all_of(view.shape.begin(), view.shape.end(), fixed) &&
         std::all_of(view.strides.begin(), view.strides.end(), fixed);
}

template <class Test>
bool AnyView(const Instruction& instruction, Test test) {
  return test(instruction.output) ||
         std::any_of(instruction.inputs.begin(), instruction.inputs.end(),
                     test);
}

bool UsesLiveSymbol(const Instruction& instruction, const Program& program) {
  return AnyView(instruction,
                 [&](const View& view) { return UsesAny(view, program.live); });
}

// The live symbol that a call's keys follow, or "" if none does. Nothing if a
// replay would not follow the call.
std::optional<std::string> LiveKeysOf(const Instruction& instruction,
                                      const Attention& op,
                                      const LiveSymbols& symbols) {
  std::string followed;
  for (const std::string& live : symbols) {
    if (!FollowsLiveKeys(instruction, op, live)) return std::nullopt;
    if (!instruction.inputs[1].shape[2].Uses(live)) continue;
    if (!followed.empty()) return std::nullopt;
    followed = live;
  }
  return followed;
}

// Whether one plan of cuDNN's serves the instruction at all its sizes.
bool OnePlanServes(const Instruction& instruction, const Attention& op,
                   const Program& program) {
  if (op.kernel != kCudnnPadded)
    return !AnyView(instruction, std::not_fn(IsFixed));
  const Shape& query = instruction.inputs[0].shape;
  const Dim& keys = instruction.inputs[1].shape[2];
  return query[0].is_constant() && query[1].is_constant() &&
         instruction.inputs[1].shape[1].is_constant() &&
         !UsesLiveSymbol(instruction, program) &&
         keys.Bounds(program.symbols).min > 0 &&
         (!op.causal || (keys - query[2]).Bounds(program.symbols).min >= 0);
}

// The attention of a fused instruction, as an instruction of its own.
Instruction AttentionOf(const Instruction& instruction) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  if (fused == nullptr) return instruction;
  const Region& region = fused->region;
  if (fused->kind == Fused::Kind::kAppend)
    return AttentionOfAppend(instruction);
  // Only the state is in memory. The other views give their shapes.
  const auto stand_in = [&](const Type& type) {
    return View{instruction.output.buffer, type.dtype, 0, type.shape,
                DenseStrides(type.shape)};
  };
  const Node& token = region.nodes[fused->recurrence];
  Instruction own{*token.As<LinearAttention>(), instruction.label};
  for (const Type& type : region.types(token.operands))
    own.inputs.push_back(stand_in(type));
  own.inputs.back() = instruction.more_outputs[0];
  own.output = stand_in(token.types[0]);
  return own;
}

// The call of an instruction of any attention op.
absl::StatusOr<KernelCall> CallOf(const Instruction& instruction,
                                  std::span<const TensorRef> inputs,
                                  const TensorRef& output,
                                  const SymbolValues& sizes) {
  if (const auto* op = std::get_if<Attention>(&instruction.op))
    return KernelCall{attention::MakeCall(*op, inputs, output, sizes),
                      op->kernel};
  if (const auto* op = std::get_if<LinearAttention>(&instruction.op))
    return graft::CallOf(*op, inputs, output);
  const auto& op = std::get<VarlenAttention>(instruction.op);
  GRAFT_ASSIGN_OR_RETURN(attention::VarlenCall packed,
                         attention::MakeInstructionCall(op, inputs, output));
  return KernelCall{std::move(packed), op.kernel};
}

// The call at these sizes. With `live_keys` it is sized for the most keys, and
// reads their number on the device.
absl::StatusOr<KernelCall> BindStep(const Instruction& instruction,
                                    const Program& program,
                                    const LaunchContext& context,
                                    SymbolValues sizes,
                                    const std::string& live_keys) {
  if (!live_keys.empty()) sizes[live_keys] = program.symbols.at(live_keys).max;
  GRAFT_ASSIGN_OR_RETURN(
      KernelCall call,
      CallOf(instruction, Inputs(instruction, context, sizes),
             instruction.output.Resolve(context.buffers, sizes), sizes));
  if (live_keys.empty()) return call;
  auto& dense = std::get<attention::Call>(call.of);
  dense.params.key_length = {context.sizes + SymbolPosition(program, live_keys),
                             0, true};
  dense.params.key_length_offset =
      static_cast<int>(dense.params.keys - sizes[live_keys]);
  return call;
}

absl::StatusOr<Launcher> AttentionLauncher(const Instruction& whole,
                                           const Program& program,
                                           const DeviceInfo& gpu,
                                           Cudnn* cudnn) {
  const Instruction instruction = AttentionOf(whole);
  const auto* fused = std::get_if<FusedRegion>(&whole.op);
  GRAFT_ASSIGN_OR_RETURN(
      KernelCall worst,
      CallOf(instruction, WorstInputs(instruction, program),
             WorstCase(instruction.output, program.symbols), {}));
  PlanOptions options{.dense = {AnyView(instruction, std::not_fn(IsFixed))}};
  if (fused != nullptr && fused->kind == Fused::Kind::kAppend) {
    options.dense.append_functions = AppendFunctions(whole, program.symbols);
  } else if (fused != nullptr) {
    options.recurrence.functions = TokenFunctions(whole, program.symbols);
  }
  const std::vector<const Instruction*> layers = LayersOf(whole, program);
  options.layers = {
      static_cast<int>(layers.size()),
      static_cast<int>(std::ranges::find(layers, &whole) - layers.begin())};
  bool replayable = !UsesLiveSymbol(instruction, program);
  std::string live_keys;
  if (const auto* op = std::get_if<Attention>(&instruction.op)) {
    if (OnePlanServes(instruction, *op, program)) options.cudnn = cudnn;
    const std::optional<std::string> followed =
        LiveKeysOf(instruction, *op, program.live);
    replayable = followed.has_value();
    live_keys = followed.value_or("");
    if (!live_keys.empty()) {
      // Any address will do, to say that lengths are read on the device.
      attention::Params& p = std::get<attention::Call>(worst.of).params;
      p.key_length.data = p.key.data;
    }
  }
  GRAFT_ASSIGN_OR_RETURN(Launches plan, PlanLaunches(worst, gpu, options));
  const auto launch = [&whole, instruction, &program, queue = plan.queue,
                       live_keys,
                       fused](const LaunchContext& context,
                              const SymbolValues& sizes) -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(
        const KernelCall call,
        BindStep(instruction, program, context, sizes, live_keys));
    if (fused == nullptr) return queue(call, context);
    const InstructionParams params =
        ParamsOf(whole, fused->region.parameters().size(), context);
    LaunchContext with_params = context;
    with_params.fused = &params;
    return queue(call, with_params);
  };
  return Launcher{.sources = std::move(plan.sources),
                  .launch = launch,
                  .workspace_bytes = plan.workspace_bytes,
                  .replayable = replayable,
                  .kept_bytes = plan.kept_bytes,
                  .keeper = layers[0]};
}

Launcher CollectiveLauncher(const Instruction& instruction,
                            const Program& program) {
  const auto launch = [&instruction](const LaunchContext& context,
                                     const SymbolValues& sizes) {
    Collectives& all = context.peers->collectives();
    const TensorRef output = instruction.output.Resolve(context.buffers, sizes);
    return std::holds_alternative<AllReduce>(instruction.op)
               ? all.AllReduce(output, context.stream)
               : all.AllGather(Inputs(instruction, context, sizes)[0],
                               output.data, context.stream);
  };
  return {.launch = launch,
          .replayable = !UsesLiveSymbol(instruction, program)};
}

}  // namespace

absl::StatusOr<Launcher> MakeLauncher(const Instruction& instruction,
                                      const Program& program,
                                      const DeviceInfo& gpu, Cudnn* cudnn) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  if (fused != nullptr && fused->kind == Fused::Kind::kProjection)
    return GeneratedLauncher(GenerateProjection(instruction, program, gpu),
                             instruction, program,
                             ReadAheadOf(instruction, program, gpu));
  if (fused != nullptr && fused->product)
    return WeightProductLauncher(instruction, program, gpu);
  if (std::holds_alternative<Attention>(instruction.op) ||
      std::holds_alternative<LinearAttention>(instruction.op) ||
      std::holds_alternative<VarlenAttention>(instruction.op) ||
      (fused != nullptr && (fused->kind == Fused::Kind::kAppend ||
                            fused->kind == Fused::Kind::kRecurrence)))
    return AttentionLauncher(instruction, program, gpu, cudnn);
  if (instruction.IsCollective())
    return CollectiveLauncher(instruction, program);
  if (std::holds_alternative<Sample>(instruction.op))
    return SampleLauncher(instruction, program);
  // cuBLASLt has no bf16 products before sm_80, and picks its kernel by size.
  std::optional<BlasProduct> product =
      (instruction.output.dtype == DType::kBF16 && gpu.sm < 80) ||
              program.traits.batch_invariant
          ? std::nullopt
          : BlasProduct::For(instruction, program);
  if (!product)
    return GeneratedLauncher(Generate(instruction, program.symbols),
                             instruction, program);
  return Launcher{.launch =
                      [product = *product](const LaunchContext& context,
                                           const SymbolValues& sizes) mutable {
                        return product.Launch(*context.blas, context.buffers,
                                              sizes, context.stream);
                      },
                  .uses_blas = true};
}

}  // namespace graft::cuda

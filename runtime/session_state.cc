#include "graft/runtime/session_state.h"

#include <algorithm>

#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/stretch.h"

namespace graft {
namespace {

absl::StatusOr<Tensor> AsType(const Tensor& given, DType dtype) {
  if (given.dtype() == dtype) return given;
  if (!IsFloat(given.dtype()) && !IsFloat(dtype)) {
    Tensor converted = given.Cast(dtype);
    // A u64 and an i64 of the same bits may differ in their sign.
    if (converted.Cast(DType::kI64) == given.Cast(DType::kI64) &&
        converted.Cast(DType::kF32) == given.Cast(DType::kF32))
      return converted;
  }
  return InvalidArgument("is {}, but the model takes {}", Name(given.dtype()),
                         Name(dtype));
}

bool IsAligned(const void* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace

TensorMap LaunchArguments::Outlines() const {
  TensorMap all = host_inputs;
  for (const auto& [name, tensor] : inputs) {
    all[name] = Tensor::Deferred(tensor.dtype, tensor.shape,
                                 tensor.size() * SizeOf(tensor.dtype), nullptr)
                    .value_or(Tensor());
  }
  return all;
}

absl::StatusOr<std::unique_ptr<Session::State>> Session::State::Create(
    Graph graph, std::shared_ptr<Device> device,
    const SessionOptions& options) {
  const Phase phase{kRunPhase, options.bounds};
  Pipeline pipeline = PipelineFor(
      device->info(),
      {.arm = options.arm, .phases = {phase}, .fusions = options.fusions},
      options.observer);
  pipeline.watch_overflow = IsNarrowedToF16(graph.body);
  GRAFT_ASSIGN_OR_RETURN(std::vector<Remark> remarks, pipeline.Optimise(graph));
  graph.symbols = RangesIn(graph, phase);
  auto state = std::make_unique<State>(std::move(device), std::move(graph));
  state->remarks = std::move(remarks);
  state->context.observer = options.stage_observer;
  state->context.specialise = [pipeline](const Graph& stage,
                                         const SymbolRanges& ranges) {
    return pipeline.Specialise(stage, {kRunPhase, ranges});
  };
  for (const auto& [name, range] : options.bounds)
    state->context.bounded.insert(name);
  state->seed = options.seed.value_or(0);
  GRAFT_RETURN_IF_ERROR(state->Open(options.no_copies));
  return state;
}

absl::Status Session::State::Open(bool no_copies) {
  const Region& body = graph.body;
  context.symbols = graph.symbols;
  inputs = NewSlots(body.types(parameters));
  outputs = NewSlots(body.types(body.results));
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Node& input = body.node(parameters[i]);
    context.bounded.merge(SymbolsOf(input));
    if (no_copies) continue;
    GRAFT_RETURN_IF_ERROR(
        In(input.ToString(),
           inputs[i]->Reserve(*device, input.types[0], graph.symbols)));
  }
  for (const char* name : {kDrawSymbol, kSeedSymbol}) {
    if (context.bounded.contains(name))
      return InvalidArgument("the size {} is reserved", name);
  }
  GRAFT_ASSIGN_OR_RETURN(plan,
                         RegionPlan::Create(context, graph, inputs, outputs));
  if (!no_copies) GRAFT_RETURN_IF_ERROR(plan->Prepare());
  Summarise();
  return absl::OkStatus();
}

void Session::State::Summarise() {
  if (std::exchange(summarised_, context.plannings) == context.plannings)
    return;
  fusions.clear();
  fused_sites = 0;
  for (const StagePlan* stage : context.stages) {
    const Plan* planned = stage->plan();
    if (planned == nullptr) continue;
    fusions.insert(fusions.end(), planned->fusions().begin(),
                   planned->fusions().end());
    fused_sites += planned->fused_sites();
    AmendRemarks(planned->replacements(), kRunPhase, remarks);
  }
}

absl::StatusOr<SymbolValues> Session::State::SizesFor(
    const TensorMap& given) const {
  return BindOrAdvise(graph, given,
                      "a planned session cannot stretch an axis of 1, so make "
                      "another with Session::CreateFor");
}

absl::StatusOr<SymbolValues> Session::State::SizesFor(
    const LaunchArguments& arguments) {
  launched_shapes_.resize(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto given =
        arguments.inputs.find(graph.body.node(parameters[i]).name);
    if (given != arguments.inputs.end() &&
        given->second.shape == launched_shapes_[i])
      continue;
    launched_sizes_.reset();
    launched_shapes_[i] =
        given == arguments.inputs.end() ? Extents{-1} : given->second.shape;
  }
  if (!launched_sizes_) {
    GRAFT_ASSIGN_OR_RETURN(launched_sizes_, SizesFor(arguments.Outlines()));
  }
  return launched_sizes_.value_or(SymbolValues{});
}

absl::Status Session::State::CopyInput(size_t index, const Tensor& given) {
  const Node& input = graph.body.node(parameters[index]);
  Slot& slot = *inputs[index];
  GRAFT_ASSIGN_OR_RETURN(const Tensor tensor, In("input " + Quote(input.name),
                                                 AsType(given, slot.dtype)));
  slot.shape = tensor.shape();
  slot.bound = nullptr;
  slot.layout = {};
  GRAFT_RETURN_IF_ERROR(slot.Reserve(*device, tensor.byte_size()));
  return device->Write(slot.buffer.get(), tensor.data(), tensor.byte_size());
}

absl::Status Session::State::BindInput(size_t index, const TensorRef& given,
                                       SymbolValues& sizes) {
  const Node& input = graph.body.node(parameters[index]);
  Slot& slot = *inputs[index];
  if (given.dtype != slot.dtype) {
    return InvalidArgument("input {}: is {}, but the model takes {}",
                           Quote(input.name), Name(given.dtype),
                           Name(slot.dtype));
  }
  if (given.strides.size() != given.shape.size() ||
      !IsAligned(given.data, SizeOf(given.dtype)) ||
      (given.data == nullptr && given.size() > 0)) {
    return InvalidArgument(
        "input {} needs a stride for each axis, and an aligned address",
        Quote(input.name));
  }
  if (!slot.layout.Fits(given, sizes)) {
    const bool fixed =
        std::ranges::all_of(input.types[0].shape, [&](const Dim& extent) {
          const Range range = extent.Bounds(graph.symbols);
          return range.min == range.max;
        });
    slot.layout = {given, fixed ? "" : fmt::format("graft.stride.{}.", index)};
    if (!slot.layout.Fits(given, sizes))
      return OutOfRange("input {} has the strides [{}], which are too large",
                        Quote(input.name), Join(given.strides, ","));
  }
  slot.shape = given.shape;
  slot.bound = slot.layout.BaseOf(given);
  // Even an empty tensor has an address.
  return slot.bound == nullptr ? slot.Reserve(*device, kBoundAlignment)
                               : absl::OkStatus();
}

absl::Status Session::State::Queue(const SymbolValues& sizes, int times) {
  absl::Status status = CatchInterrupt([&] {
    for (int run = 0; run < times; ++run) {
      SymbolValues own = sizes;
      own[kDrawSymbol] = context.NextDraw();
      own[kSeedSymbol] = static_cast<int64_t>(seed % kMaxSymbolValue);
      GRAFT_RETURN_IF_ERROR(plan->Run(own));
    }
    return absl::OkStatus();
  });
  Summarise();
  return status;
}

absl::Status Session::State::Finish(const absl::Status& queued) {
  absl::Status status = context.Wait();
  status.Update(queued);
  return status;
}

absl::StatusOr<TensorMap> Session::State::Run(const TensorMap& given) {
  last_sizes.reset();
  GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, SizesFor(given));
  for (size_t i = 0; i < parameters.size(); ++i) {
    GRAFT_RETURN_IF_ERROR(
        CopyInput(i, given.at(graph.body.node(parameters[i]).name)));
  }
  for (const std::shared_ptr<Slot>& slot : outputs) slot->provide = nullptr;
  GRAFT_RETURN_IF_ERROR(Finish(Queue(sizes)));
  TensorMap results;
  auto slot = outputs.begin();
  for (const std::string& name : graph.result_names) {
    GRAFT_ASSIGN_OR_RETURN(results[name], (*slot++)->Read(*device));
  }
  last_sizes = sizes;
  return results;
}

absl::Status Session::State::CheckCapturable(
    const LaunchArguments& arguments) const {
  const char* obstacle = nullptr;
  if (!IsStraight(graph.body)) obstacle = "the graph has control ops";
  if (IsNarrowedToF16(graph.body))
    obstacle = "the graph checks for f16 overflows";
  for (const Node& node : graph.body.nodes) {
    if (SymbolsOf(node).contains(kDrawSymbol))
      obstacle = "each replay would draw the same numbers";
  }
  if (!arguments.host_inputs.empty()) obstacle = "an input is in host memory";
  return obstacle == nullptr
             ? absl::OkStatus()
             : Unimplemented("the launch cannot be captured: {}", obstacle);
}

absl::Status Session::State::Launch(const LaunchArguments& arguments) {
  last_sizes.reset();
  if (!arguments.allocate)
    return InvalidArgument("there is nothing to allocate outputs");
  if (device->is_captured()) GRAFT_RETURN_IF_ERROR(CheckCapturable(arguments));
  GRAFT_ASSIGN_OR_RETURN(SymbolValues sizes, SizesFor(arguments));
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::string& name = graph.body.node(parameters[i]).name;
    const auto given = arguments.inputs.find(name);
    GRAFT_RETURN_IF_ERROR(given != arguments.inputs.end()
                              ? BindInput(i, given->second, sizes)
                              : CopyInput(i, arguments.host_inputs.at(name)));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i]->provide = [&arguments,
                           i](const Slot& slot) -> absl::StatusOr<void*> {
      GRAFT_ASSIGN_OR_RETURN(void* const address,
                             arguments.allocate(i, slot.dtype, slot.shape));
      if (slot.bytes() == 0 ||
          (address != nullptr && IsAligned(address, kBoundAlignment)))
        return address;
      return InvalidArgument("output {} got no memory at a multiple of {}", i,
                             kBoundAlignment);
    };
  }
  absl::Status queued = Queue(sizes);
  if (device->is_captured()) return queued;
  const bool waits =
      !queued.ok() || (!arguments.asynchronous &&
                       std::ranges::any_of(context.queued, &Plan::can_fault));
  return waits ? Finish(queued) : queued;
}

}  // namespace graft

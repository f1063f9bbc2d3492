#include "graft/runtime/session.h"

#include <chrono>
#include <random>

#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/region_plan.h"
#include "graft/runtime/stretch.h"

namespace graft {
namespace {

// Runs are timed in batches, so that waiting for the device counts for little.
constexpr std::chrono::microseconds kShortestBatch(500);
constexpr std::chrono::milliseconds kTimeToMeasure(8);
constexpr int kLeastBatches = 3;

Extents Evaluate(const Shape& shape, const SymbolValues& sizes) {
  Extents extents;
  for (const Dim& extent : shape)
    extents.push_back(extent.Evaluate(sizes).value_or(-1));
  return extents;
}

absl::Status CheckGiven(const Shape& shape, const SymbolValues& sizes) {
  for (const Dim& extent : shape) {
    for (const std::string& name : extent.Symbols()) {
      if (!sizes.contains(name))
        return InvalidArgument("no input gives the size {}",
                               QuoteIfNeeded(name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckBounds(const Graph& graph, const SymbolRanges& bounds) {
  for (const auto& [name, range] : bounds) {
    const Range allowed = Dim::Symbol(name).Bounds(graph.symbols);
    if (std::max(range.min, allowed.min) > std::min(range.max, allowed.max)) {
      return InvalidArgument("the bounds {} of {} leave none of the model's {}",
                             range.ToString(), QuoteIfNeeded(name),
                             allowed.ToString());
    }
  }
  return absl::OkStatus();
}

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

}  // namespace

absl::StatusOr<SymbolValues> BindSizes(const Graph& graph,
                                       const TensorMap& inputs) {
  SymbolValues sizes;
  std::vector<std::pair<const Node*, const Tensor*>> bound;
  std::vector<std::string> missing;
  for (const Value parameter : graph.body.parameters()) {
    const Node& node = graph.body.node(parameter);
    const auto found = inputs.find(node.name);
    if (found == inputs.end()) {
      missing.push_back(Quote(node.name));
      continue;
    }
    bound.emplace_back(&node, &found->second);
    const Shape& shape = node.types[0].shape;
    for (size_t axis = 0;
         axis < std::min(shape.size(), found->second.shape().size()); ++axis) {
      if (const std::string* name = shape[axis].AsSymbol())
        sizes.try_emplace(*name, found->second.shape()[axis]);
    }
  }
  if (!missing.empty())
    return InvalidArgument("missing inputs: {}", Join(missing, ", "));
  for (const auto& [name, range] : graph.symbols) {
    if (range.min == range.max) sizes.try_emplace(name, range.min);
  }
  for (const auto& [node, tensor] : bound) {
    const Shape& shape = node->types[0].shape;
    GRAFT_RETURN_IF_ERROR(
        In("input " + Quote(node->name), CheckGiven(shape, sizes)));
    const std::string given =
        fmt::format("input {} has shape [{}]", Quote(node->name),
                    Join(tensor->shape(), ","));
    if (const Extents wanted = Evaluate(shape, sizes);
        wanted != tensor->shape()) {
      const bool telling =
          !ConstantExtents(shape) && wanted.size() == tensor->shape().size();
      return InvalidArgument(
          "{}, but the model takes {}{}", given, ToString(shape),
          telling ? ", here [" + Join(wanted, ",") + "]" : "");
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const Range range = shape[axis].Bounds(graph.symbols);
      if (!range.Contains(tensor->shape()[axis])) {
        return OutOfRange("{}, but {} must be in {}", given,
                          shape[axis].ToString(), range.ToString());
      }
    }
  }
  return sizes;
}

struct Session::State {
  State(std::shared_ptr<Device> own, Graph model)
      : device(std::move(own)), graph(std::move(model)), context{*device} {}

  // Once the context says how to specialise.
  absl::Status Open() {
    const Region& body = graph.body;
    context.symbols = graph.symbols;
    inputs = NewSlots(body.types(body.parameters()));
    outputs = NewSlots(body.types(body.results));
    auto slot = inputs.begin();
    for (const Value input : body.parameters()) {
      context.bounded.merge(SymbolsOf(body.node(input)));
      GRAFT_RETURN_IF_ERROR(
          In(body.node(input).ToString(),
             (*slot++)->Reserve(*device, body.type(input), graph.symbols)));
    }
    for (const char* name : {kDrawSymbol, kSeedSymbol}) {
      if (context.bounded.contains(name))
        return InvalidArgument("the size {} is reserved", name);
    }
    GRAFT_ASSIGN_OR_RETURN(plan,
                           RegionPlan::Create(context, graph, inputs, outputs));
    GRAFT_RETURN_IF_ERROR(plan->Prepare());
    Summarise();
    return absl::OkStatus();
  }

  void Summarise() {
    if (std::exchange(summarised, context.plannings) == context.plannings)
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

  // Runs `times` times, and leaves nothing queued.
  absl::Status Execute(const SymbolValues& sizes, int times = 1) {
    const absl::Status launched = CatchInterrupt([&] {
      for (int run = 0; run < times; ++run) {
        SymbolValues own = sizes;
        own[kDrawSymbol] = context.NextDraw();
        own[kSeedSymbol] = static_cast<int64_t>(seed % kMaxSymbolValue);
        GRAFT_RETURN_IF_ERROR(plan->Run(own));
      }
      return absl::OkStatus();
    });
    // A fault comes before what it has led to.
    absl::Status status = context.Wait();
    status.Update(launched);
    Summarise();
    return status;
  }

  std::shared_ptr<Device> device;
  Graph graph;  // Its symbols' ranges are the planned ones.
  StageContext context;
  Slots inputs;
  Slots outputs;
  std::unique_ptr<RegionPlan> plan;
  std::vector<Remark> remarks;
  std::vector<Remark> fusions;
  int fused_sites = 0;
  int64_t summarised = 0;  // The plannings that those three reflect.
  uint64_t seed = 0;
  std::optional<SymbolValues> last_sizes;
};

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

absl::StatusOr<Session> Session::Create(Graph graph,
                                        std::shared_ptr<Device> device,
                                        const SessionOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckSupported({&graph}));
  GRAFT_RETURN_IF_ERROR(CheckBounds(graph, options.bounds));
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
  state->seed = options.seed ? *options.seed : std::random_device()();
  GRAFT_RETURN_IF_ERROR(state->Open());
  return Session(std::move(state));
}

absl::StatusOr<Session> Session::CreateAsIs(const Specialised& planned,
                                            std::shared_ptr<Device> device) {
  auto state = std::make_unique<State>(std::move(device), planned.graph);
  state->context.specialise = [planned](const Graph&, const SymbolRanges&) {
    return planned;
  };
  GRAFT_RETURN_IF_ERROR(state->Open());
  return Session(std::move(state));
}

absl::StatusOr<Session> Session::CreateFor(Graph graph, const TensorMap& inputs,
                                           std::shared_ptr<Device> device,
                                           const ArmRequest& arm,
                                           const Fusions& fusions,
                                           const PassObserver& observer) {
  return CreateFor(
      std::move(graph), inputs, std::move(device),
      SessionOptions{.arm = arm, .fusions = fusions, .observer = observer});
}

absl::StatusOr<Session> Session::CreateFor(Graph graph, const TensorMap& inputs,
                                           std::shared_ptr<Device> device,
                                           SessionOptions options) {
  GRAFT_RETURN_IF_ERROR(CheckSupported({&graph}));
  GRAFT_ASSIGN_OR_RETURN(graph, Stretched(std::move(graph), inputs));
  GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(graph, inputs));
  for (const auto& [name, value] : sizes) options.bounds[name] = {value, value};
  return Create(std::move(graph), std::move(device), options);
}

absl::StatusOr<TensorMap> Session::Run(const TensorMap& inputs) {
  const Graph& graph = state_->graph;
  Device& device = *state_->device;
  state_->last_sizes.reset();
  GRAFT_ASSIGN_OR_RETURN(
      const SymbolValues sizes,
      BindOrAdvise(graph, inputs,
                   "a planned session cannot stretch an axis of 1, so make "
                   "another with Session::CreateFor"));
  auto slot = state_->inputs.begin();
  for (const Value parameter : graph.body.parameters()) {
    const std::string& name = graph.body.node(parameter).name;
    Slot& input = **slot++;
    GRAFT_ASSIGN_OR_RETURN(
        const Tensor tensor,
        In("input " + Quote(name), AsType(inputs.at(name), input.dtype)));
    input.shape = tensor.shape();
    GRAFT_RETURN_IF_ERROR(
        device.Write(input.buffer.get(), tensor.data(), tensor.byte_size()));
  }
  GRAFT_RETURN_IF_ERROR(state_->Execute(sizes));
  TensorMap outputs;
  slot = state_->outputs.begin();
  for (const std::string& name : graph.result_names) {
    GRAFT_ASSIGN_OR_RETURN(outputs[name], (*slot++)->Read(device));
  }
  state_->last_sizes = sizes;
  return outputs;
}

absl::StatusOr<double> Session::TimeLastRun() {
  if (!state_->last_sizes)
    return absl::FailedPreconditionError("there is no successful run to time");
  using Clock = std::chrono::steady_clock;
  const Clock::time_point end = Clock::now() + kTimeToMeasure;
  double best = std::numeric_limits<double>::infinity();
  for (int batch = 0, runs = 1; batch < kLeastBatches || Clock::now() < end;
       ++batch) {
    const Clock::time_point start = Clock::now();
    GRAFT_RETURN_IF_ERROR(state_->Execute(*state_->last_sizes, runs));
    const std::chrono::duration<double, std::micro> taken =
        Clock::now() - start;
    best = std::min(best, taken.count() / runs);
    if (taken < kShortestBatch) runs *= 2;
  }
  return best;
}

const std::vector<Remark>& Session::remarks() const { return state_->remarks; }

const std::vector<Remark>& Session::fusions() const { return state_->fusions; }

int64_t Session::planned_bytes() const {
  int64_t bytes = 0;
  for (const StagePlan* stage : state_->context.stages) bytes += stage->bytes();
  return bytes;
}

int Session::fused_sites() const { return state_->fused_sites; }

}  // namespace graft

#include "graft/runtime/session.h"

#include <chrono>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/plan.h"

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
    if (converted.Cast(DType::kI64) == given.Cast(DType::kI64))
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
  std::shared_ptr<Device> device;
  Graph graph;  // Its symbols' ranges are the planned ones.
  std::vector<Remark> remarks;
  std::vector<Buffer> buffers;  // The inputs, then the outputs.
  std::vector<std::pair<std::string, Type>> outputs;
  OverflowWatch overflow;
  std::unique_ptr<Plan> plan;
  std::optional<SymbolValues> last_sizes;
};

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

absl::StatusOr<Session> Session::Create(Graph graph,
                                        std::shared_ptr<Device> device,
                                        const SessionOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckBounds(graph, options.bounds));
  const Phase phase{kRunPhase, options.bounds};
  Pipeline pipeline = PipelineFor(
      device->info(),
      {.arm = options.arm, .phases = {phase}, .fusions = options.fusions},
      options.observer);
  pipeline.watch_overflow = true;
  GRAFT_ASSIGN_OR_RETURN(std::vector<Remark> remarks, pipeline.Optimise(graph));
  GRAFT_ASSIGN_OR_RETURN(const Specialised planned,
                         pipeline.Specialise(graph, phase));
  GRAFT_ASSIGN_OR_RETURN(Session session,
                         CreateAsIs(planned, std::move(device)));
  // Errors then speak of the model's own sizes.
  graph.symbols = planned.graph.symbols;
  session.state_->graph = std::move(graph);
  AmendRemarks(session.state_->plan->replacements(), phase.name, remarks);
  session.state_->remarks = std::move(remarks);
  return session;
}

absl::StatusOr<Session> Session::CreateAsIs(const Specialised& planned,
                                            std::shared_ptr<Device> device) {
  const Graph& graph = planned.graph;
  auto state = std::make_unique<State>();
  LoweringOptions layout;
  for (const auto& [values, placements] :
       {std::pair(graph.body.parameters(), &layout.inputs),
        {graph.body.results, &layout.outputs}}) {
    for (const Value value : values) {
      placements->push_back({static_cast<int>(state->buffers.size())});
      GRAFT_ASSIGN_OR_RETURN(
          state->buffers.emplace_back(),
          In(graph.body.node(value).ToString(),
             AllocateFor(*device, graph.body.type(value), graph.symbols)));
    }
  }
  GRAFT_ASSIGN_OR_RETURN(
      state->plan, Plan::Create(planned, layout, state->buffers, *device));
  for (size_t i = 0; i < graph.result_names.size(); ++i)
    state->outputs.emplace_back(graph.result_names[i],
                                graph.body.type(graph.body.results[i]));
  state->overflow = planned.overflow;
  state->device = std::move(device);
  state->graph = graph;
  return Session(std::move(state));
}

absl::StatusOr<Session> Session::CreateFor(Graph graph, const TensorMap& inputs,
                                           std::shared_ptr<Device> device,
                                           const ArmRequest& arm,
                                           const Fusions& fusions,
                                           const PassObserver& observer) {
  GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(graph, inputs));
  SessionOptions options{.arm = arm, .fusions = fusions, .observer = observer};
  for (const auto& [name, value] : sizes) options.bounds[name] = {value, value};
  return Create(std::move(graph), std::move(device), options);
}

absl::StatusOr<TensorMap> Session::Run(const TensorMap& inputs) {
  const Graph& graph = state_->graph;
  Device& device = *state_->device;
  state_->last_sizes.reset();
  GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(graph, inputs));
  auto buffer = state_->buffers.begin();
  for (const Value parameter : graph.body.parameters()) {
    const std::string& name = graph.body.node(parameter).name;
    GRAFT_ASSIGN_OR_RETURN(
        const Tensor tensor,
        In("input " + Quote(name),
           AsType(inputs.at(name), graph.body.type(parameter).dtype)));
    GRAFT_RETURN_IF_ERROR(
        device.Write((buffer++)->get(), tensor.data(), tensor.byte_size()));
  }
  GRAFT_RETURN_IF_ERROR(state_->plan->Launch(sizes));
  GRAFT_RETURN_IF_ERROR(state_->plan->Wait());
  TensorMap outputs;
  for (const auto& [name, type] : state_->outputs) {
    Tensor& tensor = outputs[name] =
        Tensor(type.dtype, Evaluate(type.shape, sizes));
    GRAFT_RETURN_IF_ERROR(device.Read(tensor.mutable_data(), (buffer++)->get(),
                                      tensor.byte_size()));
  }
  GRAFT_RETURN_IF_ERROR(state_->overflow.Check(outputs));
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
    for (int run = 0; run < runs; ++run)
      GRAFT_RETURN_IF_ERROR(state_->plan->Launch(*state_->last_sizes));
    GRAFT_RETURN_IF_ERROR(state_->plan->Wait());
    const std::chrono::duration<double, std::micro> taken =
        Clock::now() - start;
    best = std::min(best, taken.count() / runs);
    if (taken < kShortestBatch) runs *= 2;
  }
  return best;
}

const std::vector<Remark>& Session::remarks() const { return state_->remarks; }

const std::vector<Remark>& Session::fusions() const {
  return state_->plan->fusions();
}

int Session::fused_sites() const { return state_->plan->fused_sites(); }

}  // namespace graft

#include "graft/runtime/session.h"

#include <chrono>
#include <random>

#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/shard.h"
#include "graft/runtime/rank_memory.h"
#include "graft/runtime/ranks/fingerprint.h"
#include "graft/runtime/ranks/ranked.h"
#include "graft/runtime/session_state.h"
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

// A graph for each of the device's ranks in this process.
absl::StatusOr<Sharding> GraphsFor(Graph graph, const Device& device,
                                   const PassObserver& observer,
                                   const std::shared_ptr<TensorParts>& known) {
  ranks::Group* group = ranks::Group::Of(device);
  Sharding sharding;
  if (group == nullptr) {
    sharding.graphs.push_back(std::move(graph));
    return sharding;
  }
  GRAFT_ASSIGN_OR_RETURN(const int64_t room, group->FreeBytes());
  GRAFT_ASSIGN_OR_RETURN(sharding, Shard(graph, {.ranks = group->ranks(),
                                                 .written = group->numbers(),
                                                 .parts = known}));
  const Graph& first = sharding.graphs[0];
  if (known == nullptr)
    GRAFT_RETURN_IF_ERROR(CheckRoomOfRank(
        group->ranks(), WeightBytes(std::array{&first}), 0, room));
  if (observer) observer(kShardPass, "", first);
  return sharding;
}

// All ranks draw the same numbers.
absl::StatusOr<uint64_t> SeedFor(const SessionOptions& options,
                                 Device& device) {
  uint64_t seed = options.seed ? *options.seed : std::random_device()();
  GRAFT_ASSIGN_OR_RETURN(
      const std::string first,
      ShareFromFirstRank(device,
                         {reinterpret_cast<char*>(&seed), sizeof(seed)}));
  first.copy(reinterpret_cast<char*>(&seed), sizeof(seed));
  return seed;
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

Session::Session(std::unique_ptr<Ranked<State>> state)
    : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

absl::StatusOr<Session> Session::Create(Graph graph,
                                        const std::shared_ptr<Device>& device,
                                        const SessionOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckSupported({&graph}));
  GRAFT_RETURN_IF_ERROR(CheckBounds(graph, options.bounds));
  GRAFT_ASSIGN_OR_RETURN(Sharding sharding,
                         GraphsFor(std::move(graph), *device, options.observer,
                                   options.beside != nullptr
                                       ? options.beside->state_->first().shards
                                       : nullptr));
  for (const Graph& own : sharding.graphs)
    GRAFT_RETURN_IF_ERROR(ReadShard(own, options.files.get()));
  GRAFT_ASSIGN_OR_RETURN(const uint64_t seed, SeedFor(options, *device));
  const auto make = [&](size_t local, std::shared_ptr<Device> own) {
    SessionOptions wanted = options;
    wanted.seed = seed;
    if (local > 0) wanted.observer = nullptr;
    if (local > 0) wanted.stage_observer = nullptr;
    return State::Create(std::move(sharding.graphs[local]), std::move(own),
                         wanted);
  };
  GRAFT_ASSIGN_OR_RETURN(
      auto state, Ranked<State>::Create(device, {"making a session"}, make));
  state->first().shards = sharding.parts;
  return Session(std::move(state));
}

absl::StatusOr<Session> Session::CreateAsIs(const Specialised& planned,
                                            std::shared_ptr<Device> device) {
  auto state = std::make_unique<State>(std::move(device), planned.graph);
  state->context.specialise = [planned](const Graph&, const SymbolRanges&) {
    return planned;
  };
  GRAFT_RETURN_IF_ERROR(state->Open(false));
  return Session(std::make_unique<Ranked<State>>(std::move(state)));
}

absl::StatusOr<Session> Session::CreateFor(
    Graph graph, const TensorMap& inputs, const std::shared_ptr<Device>& device,
    const ArmRequest& arm, const Fusions& fusions,
    const PassObserver& observer) {
  return CreateFor(
      std::move(graph), inputs, device,
      SessionOptions{.arm = arm, .fusions = fusions, .observer = observer});
}

absl::StatusOr<Session> Session::CreateFor(
    Graph graph, const TensorMap& inputs, const std::shared_ptr<Device>& device,
    SessionOptions options) {
  GRAFT_RETURN_IF_ERROR(CheckSupported({&graph}));
  GRAFT_ASSIGN_OR_RETURN(graph, Stretched(std::move(graph), inputs));
  GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(graph, inputs));
  for (const auto& [name, value] : sizes) options.bounds[name] = {value, value};
  return Create(std::move(graph), device, options);
}

absl::StatusOr<TensorMap> Session::Run(const TensorMap& inputs) {
  return state_->Each({"a run", ranks::Arguments(inputs), false},
                      [&](State& state) { return state.Run(inputs); });
}

absl::Status Session::Launch(const LaunchArguments& arguments) {
  if (state_->group() != nullptr)
    return Unimplemented(
        "a session of several ranks takes tensors on the host");
  State& state = state_->first();
  return state.device->OnStream(arguments.stream,
                                [&] { return state.Launch(arguments); });
}

absl::Status Session::Wait() {
  // A caller's replays may have run since they were last waited for.
  absl::Status status = state_->first().context.Wait();
  for (const std::shared_ptr<Plan>& plan : state_->first().context.captured)
    status.Update(plan->Wait());
  return status;
}

bool Session::was_captured() const {
  return !state_->first().context.captured.empty();
}

absl::StatusOr<double> Session::TimeLastRun() {
  if (state_->group() != nullptr)
    return Unimplemented("a session of several ranks cannot be timed");
  if (!state_->first().last_sizes)
    return absl::FailedPreconditionError("there is no successful run to time");
  using Clock = std::chrono::steady_clock;
  const Clock::time_point end = Clock::now() + kTimeToMeasure;
  double best = std::numeric_limits<double>::infinity();
  for (int batch = 0, runs = 1; batch < kLeastBatches || Clock::now() < end;
       ++batch) {
    const Clock::time_point start = Clock::now();
    GRAFT_RETURN_IF_ERROR(state_->first().Finish(
        state_->first().Queue(*state_->first().last_sizes, runs)));
    const std::chrono::duration<double, std::micro> taken =
        Clock::now() - start;
    best = std::min(best, taken.count() / runs);
    if (taken < kShortestBatch) runs *= 2;
  }
  return best;
}

const std::vector<Remark>& Session::remarks() const {
  return state_->first().remarks;
}

const std::vector<Remark>& Session::fusions() const {
  return state_->first().fusions;
}

int64_t Session::planned_bytes() const {
  int64_t bytes = 0;
  for (const StagePlan* stage : state_->first().context.stages)
    bytes += stage->bytes();
  return bytes;
}

int64_t Session::draws() const { return state_->first().context.draws; }

void Session::set_draws(int64_t count) {
  const size_t ranks = state_->size();
  for (size_t i = 0; i < ranks; ++i) state_->at(i).context.draws = count;
}

int Session::fused_sites() const { return state_->first().fused_sites; }

}  // namespace graft

#include "graft/runtime/decode/shard_model.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/runtime/rank_memory.h"
#include "graft/runtime/ranks/group.h"

namespace graft {
namespace {

// A rank has room for a block more than its share, so it takes a few turns.
constexpr int64_t kLeastTurns = 4;

std::vector<const Graph*> GraphsOf(const DecoderModel& model) {
  std::vector<const Graph*> graphs = {&model.bound.graph};
  if (model.first) graphs.push_back(&model.first->graph);
  if (model.encoder) graphs.push_back(&*model.encoder);
  return graphs;
}

// Why a call cannot end with a block of keys.
Doubt WhyKeysStayWhole(const DecoderModel& model) {
  if (model.first) return "its first call has a graph of its own";
  return model.invariance.straight ? model.invariance.straight
                                   : model.invariance.parts;
}

absl::Status Measure(ShardedDecoder& sharded, DecoderOptions options) {
  const DecoderModel& model = sharded.models[0];
  sharded.weight_bytes = WeightBytes(GraphsOf(model));
  const int64_t copies =
      model.bound.rows() == 1 ? std::exchange(options.batch, 1) : 1;
  GRAFT_ASSIGN_OR_RETURN(
      StepGraph step,
      MakeStepGraph(model.bound, model.StepFor(options, RowLayout::kEqual)));
  sharded.state = std::move(step.state);
  for (StateTensor& tensor : sharded.state) tensor.bytes *= copies;
  sharded.step = std::move(step.graph);
  if (step.divided.empty()) {
    for (DecoderModel& each : sharded.models) each.keys = {};
  }
  return absl::OkStatus();
}

absl::StatusOr<ShardedDecoder> ShardOneWay(const DecoderModel& model,
                                           const DecoderOptions& options,
                                           const ShardRequest& request,
                                           bool split_keys) {
  ShardOptions wanted{.ranks = request.ranks,
                      .written = request.written,
                      .keeps_state = true,
                      .for_split_keys = split_keys};
  ShardedDecoder sharded{.models = std::vector(request.written.size(), model)};
  const auto shard = [&](const Graph& whole,
                         auto own) -> absl::StatusOr<Sharding> {
    GRAFT_ASSIGN_OR_RETURN(Sharding parts, Shard(whole, wanted));
    for (size_t i = 0; i < parts.graphs.size(); ++i)
      own(sharded.models[i]) = std::move(parts.graphs[i]);
    return parts;
  };
  GRAFT_ASSIGN_OR_RETURN(
      const Sharding main,
      shard(model.bound.graph,
            [](DecoderModel& each) -> Graph& { return each.bound.graph; }));
  sharded.splits = main.splits;
  if (model.first) {
    wanted.state = main.state;
    wanted.parts = main.parts;
    GRAFT_RETURN_IF_ERROR(
        shard(model.first->graph, [](DecoderModel& each) -> Graph& {
          return each.first->graph;
        }).status());
  }
  if (model.encoder) {
    wanted = {request.ranks, request.written};
    GRAFT_ASSIGN_OR_RETURN(
        const Sharding encoder,
        shard(*model.encoder,
              [](DecoderModel& each) -> Graph& { return *each.encoder; }));
    sharded.splits.insert(sharded.splits.begin(), encoder.splits.begin(),
                          encoder.splits.end());
  }
  const int64_t block = std::clamp<int64_t>(
      model.capacity() / (kLeastTurns * main.copies), 1, options.prompt_chunk);
  for (size_t i = 0; split_keys && i < sharded.models.size(); ++i)
    sharded.models[i].keys = {request.written[i], request.ranks, main.copies,
                              block};
  GRAFT_RETURN_IF_ERROR(Measure(sharded, options));
  return sharded;
}

}  // namespace

absl::StatusOr<ShardedDecoder> ShardDecoder(const DecoderModel& model,
                                            const DecoderOptions& options,
                                            const ShardRequest& request) {
  const Doubt whole = WhyKeysStayWhole(model);
  if (whole && request.split_keys == true)
    return Unimplemented("the keys cannot be split: {}", *whole);
  GRAFT_ASSIGN_OR_RETURN(ShardedDecoder by_heads,
                         ShardOneWay(model, options, request, false));
  const auto need = [](const ShardedDecoder& sharded) {
    return sharded.weight_bytes + BytesOf(sharded.state);
  };
  const bool fits = !request.room || need(by_heads) <= *request.room;
  if (whole || !request.split_keys.value_or(!fits)) return by_heads;
  GRAFT_ASSIGN_OR_RETURN(ShardedDecoder by_keys,
                         ShardOneWay(model, options, request, true));
  const bool helps = by_keys.models[0].keys.divides() &&
                     (request.split_keys || need(by_keys) < need(by_heads));
  return helps ? std::move(by_keys) : std::move(by_heads);
}

absl::StatusOr<std::vector<DecoderModel>> ModelsFor(
    DecoderModel model, const InputFiles* files, const DecoderOptions& options,
    const Device& device, bool flexible) {
  ranks::Group* group = ranks::Group::Of(device);
  if (group == nullptr) {
    GRAFT_RETURN_IF_ERROR(ReadWeights(model, files));
    return std::vector{std::move(model)};
  }
  GRAFT_ASSIGN_OR_RETURN(const int64_t room, group->FreeBytes());
  GRAFT_ASSIGN_OR_RETURN(ShardedDecoder sharded,
                         ShardDecoder(model, options,
                                      {group->ranks(), group->numbers(),
                                       group->split_keys(), room}));
  const bool shrinks = flexible && !sharded.models[0].keys.divides();
  GRAFT_RETURN_IF_ERROR(CheckRoomOfRank(group->ranks(), sharded.weight_bytes,
                                        shrinks ? 0 : BytesOf(sharded.state),
                                        room));
  if (options.observer)
    options.observer(kShardPass, "", sharded.models[0].bound.graph);
  for (const DecoderModel& each : sharded.models)
    GRAFT_RETURN_IF_ERROR(ReadWeights(each, files));
  return std::move(sharded.models);
}

absl::Status ReadWeights(const DecoderModel& model, const InputFiles* files) {
  for (const Graph* graph : GraphsOf(model))
    GRAFT_RETURN_IF_ERROR(ReadShard(*graph, files));
  return absl::OkStatus();
}

}  // namespace graft

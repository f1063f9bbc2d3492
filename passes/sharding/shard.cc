#include "graft/passes/shard.h"

#include <numeric>

#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/sharding/rank_writer.h"
#include "graft/passes/sharding/sums.h"

namespace graft {

absl::StatusOr<Sharding> Shard(const Graph& graph,
                               const ShardOptions& options) {
  if (!Range{2, kMaxRanks}.Contains(options.ranks))
    return InvalidArgument("a graph is split among 2 to {} ranks, not {}",
                           kMaxRanks, options.ranks);
  std::vector<int> written = options.written;
  if (written.empty()) {
    written.resize(options.ranks);
    std::iota(written.begin(), written.end(), 0);
  }
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  GRAFT_ASSIGN_OR_RETURN(const Graph plain,
                         WithoutArms(WithDistinctNames(graph)));
  for (const Node& node : plain.body.nodes) {
    if (node.IsCollective())
      return InvalidArgument("{}: the graph is already that of one rank",
                             node.ToString());
  }
  const sharding::Weights weights(plain.body, options.ranks);
  sharding::ShardPlan plan = PlanShards(plain, weights, options);
  plan.sums = PlaceSums(plain.body, plan);
  Sharding result{.state = std::make_shared<StateCuts>(plan.state),
                  .parts = options.parts != nullptr
                               ? options.parts
                               : std::make_shared<TensorParts>(),
                  .copies = plan.copies};
  for (const auto& [id, choice] : plan.choices) {
    const sharding::AxisCut& held = choice.division.held;
    result.splits.push_back(
        {plain.body.nodes[id].name, choice.kind, held.extent, held.share()});
  }
  for (const int rank : written) {
    if (rank < 0 || rank >= options.ranks)
      return OutOfRange("there is no rank {} of {}", rank, options.ranks);
    GRAFT_ASSIGN_OR_RETURN(
        result.graphs.emplace_back(),
        In(kShardPass,
           WriteRank(plain, weights, plan, options, rank, *result.parts)));
  }
  return result;
}

}  // namespace graft

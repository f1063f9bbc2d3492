#include "graft/runtime/rank_report.h"

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/decode/shard_model.h"
#include "graft/runtime/rank_memory.h"

namespace graft {
namespace {

void CountTraffic(const Graph& graph, int64_t rows, RankReport& report) {
  const int64_t others = report.ranks - 1;
  for (const Node& node : graph.body.nodes) {
    if (!node.IsCollective()) continue;
    const Type& type = node.types[0];
    const Dim count = ElementCount(type.shape);
    SymbolValues sizes;
    for (const std::string& name : count.Symbols())
      sizes[name] = name == kPastSymbol ? 0 : 1;
    const int64_t bytes =
        count.Evaluate(sizes).value_or(0) * SizeOf(type.dtype) / rows;
    ++(node.Is<AllReduce>() ? report.all_reduces : report.all_gathers);
    report.sent_bytes +=
        (node.Is<AllReduce>() ? 2 : 1) * bytes * others / report.ranks;
  }
}

}  // namespace

absl::StatusOr<RankReport> ReportRanks(const Graph& model,
                                       const DeviceInfo& device, int ranks,
                                       const DecoderOptions& options,
                                       std::optional<bool> split_keys) {
  RankReport report{.ranks = ranks,
                    .whole_weight_bytes = WeightBytes(std::array{&model})};
  if (device.memory_bytes > 0) report.memory_bytes = device.memory_bytes;
  const absl::StatusOr<DecoderModel> proved =
      DecoderModel::From({model}, options);
  const bool decodes = proved.ok() && !proved->bound.state.empty();
  GRAFT_ASSIGN_OR_RETURN(Sharding plain,
                         Shard(model, {ranks, {0}, decodes, nullptr}));
  report.graph = std::move(plain.graphs[0]);
  if (decodes) {
    GRAFT_ASSIGN_OR_RETURN(
        const ShardedDecoder sharded,
        ShardDecoder(*proved, options,
                     {ranks, {0}, split_keys, report.memory_bytes}));
    report.splits = sharded.splits;
    report.key_parts = sharded.models[0].keys.parts;
    report.weight_bytes = sharded.weight_bytes;
    report.state = sharded.state;
    CountTraffic(sharded.step, proved->bound.rows() == 1 ? 1 : options.batch,
                 report);
  } else {
    report.splits = std::move(plain.splits);
    report.weight_bytes =
        WeightBytes(std::array<const Graph*, 1>{&report.graph});
    CountTraffic(report.graph, 1, report);
  }
  GRAFT_RETURN_IF_ERROR(
      CheckRoomOfRank(ranks, report.weight_bytes, BytesOf(report.state),
                      report.memory_bytes.value_or(INT64_MAX)));
  return report;
}

}  // namespace graft

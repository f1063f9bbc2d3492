#include "graft/passes/padding.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

// The input, if something reads it.
Value ReadInput(const Graph& graph, std::string_view name) {
  const Value input = graph.FindParameter(name);
  const bool read =
      std::ranges::any_of(graph.body.nodes, [&](const Node& node) {
        return std::ranges::find(node.operands, input) != node.operands.end();
      });
  return read ? input : Value{};
}

struct MaskUses {
  bool summed = false;   // To a length, which takes the ones to come first.
  bool counted = false;  // By a running sum, which gives positions.
};

MaskUses FindUses(const Region& body, Value mask) {
  MaskUses uses;
  std::vector<bool> is_mask(body.nodes.size());
  is_mask[mask.node] = true;
  for (size_t id = 0; id < body.nodes.size(); ++id) {
    const Node& node = body.nodes[id];
    if (node.operands.empty() || !is_mask[node.operands[0].node]) continue;
    is_mask[id] = node.Is<Cast>() || node.Is<Reshape>() || node.Is<Slice>() ||
                  node.Is(Fn::kEq) || node.Is(Fn::kNe) || node.Is(Fn::kGt);
    uses.counted |= node.Is<CumSum>();
    uses.summed |=
        node.Is<Reduce>() && node.As<Reduce>()->kind == Reduction::kSum;
  }
  return uses;
}

}  // namespace

absl::Status CheckTakesPadding(const Graph& decoder) {
  const Region& body = decoder.body;
  const Dim& batch = body.type(decoder.FindParameter(kInputIds)).shape[0];
  const auto has_rows = [&](Value input) {
    return input.valid() && body.type(input).rank() == 2 &&
           body.type(input).shape[0].is_constant() == batch.is_constant() &&
           body.type(input).shape[0] != 1;
  };
  const Value mask = ReadInput(decoder, kAttentionMask);
  if (!has_rows(mask))
    return Unimplemented("the model reads no {} with a row for each sequence",
                         kAttentionMask);
  const MaskUses uses = FindUses(body, mask);
  if (uses.summed) {
    return Unimplemented(
        "the model sums its {} to a length, so it cannot hide the first keys",
        kAttentionMask);
  }
  if (!uses.counted && !has_rows(ReadInput(decoder, kPositionIds))) {
    return Unimplemented(
        "the model reads no {} with a row for each sequence, and does not "
        "count positions along its {}",
        kPositionIds, kAttentionMask);
  }
  for (const CachePair& cache : FindCachePairs(decoder)) {
    if (body.type(cache.past) == body.type(cache.present) &&
        !ReadInput(decoder, kCachePosition).valid()) {
      return Unimplemented(
          "the model has a cache of fixed size, and reads no {} to write it by",
          kCachePosition);
    }
  }
  return absl::OkStatus();
}

}  // namespace graft

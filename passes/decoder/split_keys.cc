#include "graft/passes/decoder/split_keys.h"

#include <algorithm>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/cache_readers.h"
#include "graft/passes/decoder/edits.h"

namespace graft {
namespace {

// Whether a query sees all earlier keys alike, wherever they lie.
bool IsPlain(const Node& node, bool one_token) {
  const auto* op = node.As<Attention>();
  return op != nullptr && (op->causal || one_token) && op->window == 0 &&
         !op->log_sum_exp &&
         std::ranges::count(op->inputs, AttentionInput::kSinks) ==
             std::ssize(op->inputs);
}

// `node` attends to the rank's rows and the call's.
Value AttendAndMerge(Builder& b, Node node, const KeySplit& split) {
  auto& op = std::get<Attention>(node.op);
  const Type whole = node.types[0];
  const Dim& queries = whole.shape[2];
  const Dim& channels = whole.shape[3];
  const Dim keeps = Dim::Symbol(kKeepsSymbol);
  const Slice own{2, 0, Dim::Symbol(kHeldKeysSymbol) + keeps * queries};
  for (const int i : {1, 2}) node.operands[i] = b.Add(own, {node.operands[i]});
  op.offset = (Dim(1) - keeps) * (queries - 1);
  op.empty_row = EmptyRow::kZero;
  op.log_sum_exp = true;
  if (split.rank % split.parts != 0) {
    op.inputs.clear();
    node.operands.resize(3);
  }
  b.set_default_name(node.name + ".ranks");
  const std::vector<Value> results = b.AddNode(std::move(node));
  if (!b.status().ok()) return {};
  const Value part =
      b.Add(Concat{3}, {b.CastTo(results[0], b.type(results[1]).dtype),
                        b.Add(Slice{3, 0, 1}, {results[1]})});
  const Shape one = {1, whole.shape[0], whole.shape[1], queries, channels + 1};
  const Value parts =
      b.Add(Slice{0, split.rank / split.parts * split.parts, split.parts},
            {b.Add(AllGather{0, split.ranks}, {b.ReshapeTo(part, one)})});
  const Value weights =
      b.Add(Softmax{0}, {b.Add(Slice{4, channels, 1}, {parts})});
  const Value merged = b.Add(
      Reduce{Reduction::kSum, 0},
      {b.Apply(Fn::kMul, {b.Add(Slice{4, 0, channels}, {parts}), weights})});
  return b.CastTo(b.ReshapeTo(merged, whole.shape), whole.dtype);
}

}  // namespace

int64_t KeySplit::RoomFor(int64_t capacity) const {
  return (CeilDiv(capacity, block * parts) + 1) * block;
}

void KeySplit::SetSizes(int64_t past, SymbolValues& sizes) const {
  const int64_t round = block * parts;
  const int64_t into = past % round - rank % parts * block;
  sizes[kHeldKeysSymbol] =
      past / round * block + std::clamp<int64_t>(into, 0, block);
  sizes[kKeepsSymbol] = into >= 0 && into < block ? 1 : 0;
}

absl::StatusOr<std::set<std::string>> SplitKeys(Graph& graph,
                                                const StateForms& forms,
                                                const KeySplit& split,
                                                int64_t capacity) {
  const bool one_token = graph.symbols.at(kNewSymbol).max == 1;
  const auto is_plain = [&](const Node& node) {
    return IsPlain(node, one_token);
  };
  GRAFT_ASSIGN_OR_RETURN(Graph divided, WithAttentionOps(graph, is_plain));
  std::set<std::string> caches;
  std::set<int> sites;
  for (const CacheReaders& group : FindCacheReaders(divided, forms)) {
    std::vector<Node>& nodes = divided.body.nodes;
    if (group.stranger || std::ranges::any_of(group.nodes, [&](int id) {
          return nodes[id].IsAttention() && !is_plain(nodes[id]);
        }))
      continue;
    caches.insert(group.caches.begin(), group.caches.end());
    for (const int id : group.nodes) {
      SetRows(nodes[id], Dim::Symbol(kHeldKeysSymbol));
      if (nodes[id].IsAttention()) sites.insert(id);
    }
  }
  if (caches.empty()) return caches;
  divided.symbols[kHeldKeysSymbol] = {0, split.RoomFor(capacity) - split.block};
  divided.symbols[kKeepsSymbol] = {0, 1};
  Range& tokens = divided.symbols[kNewSymbol];
  tokens.max = std::min(tokens.max, split.block);
  FoldingBuilder b(divided.symbols);
  GRAFT_ASSIGN_OR_RETURN(
      graph, Rewrite(divided, b, [&](int id, const Node& node) {
        return sites.contains(id)
                   ? std::optional(std::vector{AttendAndMerge(b, node, split)})
                   : std::nullopt;
      }));
  return caches;
}

}  // namespace graft

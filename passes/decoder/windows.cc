#include "graft/passes/decoder/windows.h"

#include <algorithm>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/cache_readers.h"
#include "graft/passes/decoder/edits.h"

namespace graft {
namespace {

// Most models compare positions once, and so need not be searched for sites.
bool MayHaveWindow(const Graph& graph) {
  int edges = graph.symbols.at(kNewSymbol).max == 1 ? 1 : 0;
  for (const Node& node : graph.body.nodes) {
    const auto* op = node.As<Elementwise>();
    if (op != nullptr && IsComparison(op->fn) &&
        std::ranges::any_of(node.types[0].shape, FollowsPast))
      ++edges;
    const bool cuts_table = node.Is<Slice>() &&
                            FollowsPast(node.As<Slice>()->length) &&
                            graph.body.node(node.operands[0]).Is<Constant>();
    const bool has_window =
        node.Is<Attention>() && node.As<Attention>()->window > 0;
    if (edges > 1 || cuts_table || has_window || node.Is<Branch>()) return true;
  }
  return false;
}

// A single query of a model that keeps only some rows needs no mask to have a
// window. Gives how many earlier rows the group reads.
absl::StatusOr<int64_t> SettleReach(Graph& graph, const CacheReaders& group,
                                    const StateForms& forms) {
  int64_t kept = kMaxSymbolValue;
  for (const std::string& name : group.caches) {
    if (forms.at(name).kind == StateKind::kWindowed)
      kept = std::min(kept, forms.at(name).kept);
  }
  std::optional<int> stranger = group.stranger;
  int64_t reach = 0;
  for (const int id : group.nodes) {
    auto* op = std::get_if<Attention>(&graph.body.nodes[id].op);
    if (op == nullptr || stranger) continue;
    if (op->window == 0 || op->window > kept + 1) {
      if (kept == kMaxSymbolValue) return kept;
      if (graph.symbols.at(kNewSymbol).max > 1) stranger = id;
      op->window = kept + 1;
      op->causal = true;
    }
    reach = std::max(reach, op->window - 1);
  }
  if (!stranger) return reach;
  if (kept == kMaxSymbolValue) return kept;
  return Unimplemented(
      "input {}: the model keeps its last {} rows, but {} is not proved to "
      "look back no further",
      Quote(group.caches[0]), kept, graph.body.nodes[*stranger].ToString());
}

// `rows` has the symbol that takes the place of `past` in a node.
absl::StatusOr<Graph> WithLastRows(Graph graph,
                                   const std::map<int, Dim>& rows) {
  const Dim past = Dim::Symbol(kPastSymbol);
  for (const auto& [id, held] : rows) SetRows(graph.body.nodes[id], held);
  FoldingBuilder b(graph.symbols);
  return Rewrite(graph, b, [&](int id, Node node) {
    const bool cut = node.Is<Attention>() && rows.contains(id);
    for (size_t i = 3; cut && i < node.operands.size(); ++i) {
      if (KeyAxis(b.type(node.operands[i])) < 0) continue;
      // A slice would start at a live offset, which no recording can follow.
      const Value columns =
          b.Apply(Fn::kAdd, {b.Add(Iota{b.type(node.operands[1]).shape[2]}),
                             b.Add(Size{past - rows.at(id)})});
      node.operands[i] = b.Add(Gather{3}, {node.operands[i], columns});
    }
    return std::optional(b.AddNode(std::move(node)));
  });
}

}  // namespace

absl::StatusOr<HeldWindows> HoldWindows(Graph& graph, const StateForms& forms,
                                        const WindowOptions& options) {
  const bool trims = std::ranges::any_of(forms, [](const auto& entry) {
    return entry.second.kind == StateKind::kWindowed;
  });
  if (!trims && (options.most_rows <= 0 || !IsStraight(graph.body) ||
                 !MayHaveWindow(graph)))
    return HeldWindows();
  GRAFT_ASSIGN_OR_RETURN(
      Graph explicit_ops, WithAttentionOps(graph, [&](const Node& node) {
        const auto* op = node.As<Attention>();
        return op != nullptr &&
               (trims ||
                (op->window > 0 && op->window - 1 <= options.most_rows));
      }));
  HeldWindows windows;
  std::map<int, Dim> rows;
  for (const CacheReaders& group : FindCacheReaders(explicit_ops, forms)) {
    GRAFT_ASSIGN_OR_RETURN(const int64_t reach,
                           SettleReach(explicit_ops, group, forms));
    if (reach == 0 || reach > options.most_rows) continue;
    const std::string symbol = fmt::format("{}{}", kHeldPrefix, reach);
    const int64_t room = reach + options.spare_rows;
    explicit_ops.symbols[symbol] = {0, room - 1};
    for (const int id : group.nodes) rows[id] = Dim::Symbol(symbol);
    for (const std::string& name : group.caches)
      windows[name] = {forms.at(name).axis, reach, room, symbol};
  }
  if (trims || !windows.empty()) {
    GRAFT_ASSIGN_OR_RETURN(graph, WithLastRows(std::move(explicit_ops), rows));
  }
  return windows;
}

}  // namespace graft

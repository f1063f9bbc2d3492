#include "graft/passes/decoder/windows.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/edits.h"

namespace graft {
namespace {

bool FollowsPast(const Dim& extent) { return extent.Uses(kPastSymbol); }

// The one axis that follows the length, or else -1.
int64_t KeyAxis(const Type& type) {
  return std::ranges::count_if(type.shape, FollowsPast) == 1
             ? std::ranges::find_if(type.shape, FollowsPast) -
                   type.shape.begin()
             : -1;
}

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

// Caches, all that is computed from them row by row, and the attention ops that
// read those, as far as they are connected.
struct Readers {
  std::vector<std::string> caches;
  std::vector<int> nodes;
  std::optional<int> stranger;  // The first that may read any row.
};

class ReaderFinder {
 public:
  ReaderFinder(const Graph& graph, const StateForms& forms)
      : graph_(graph), body_(graph.body), leader_(body_.nodes.size(), -1) {
    for (const auto& [name, form] : forms) {
      if (form.kind != StateKind::kGrowing && form.kind != StateKind::kWindowed)
        continue;
      const int past = graph.FindParameter(name).node;
      leader_[past] = past;
      appended_to_[graph.FindResult(PresentName(name)).node].push_back(past);
    }
  }

  std::map<int, Readers> Run() {
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      for (const Value operand : body_.nodes[id].operands) {
        if (HasRows(operand)) Join(id, operand.node);
      }
    }
    for (const auto& [present, pasts] : appended_to_) {
      for (const int past : pasts) Join(present, past);
    }
    std::map<int, Readers> groups;
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      if (leader_[id] < 0) continue;
      const Node& node = body_.nodes[id];
      Readers& group = groups[LeaderOf(id)];
      group.nodes.push_back(id);
      if (node.Is<Parameter>()) {
        group.caches.push_back(node.name);
      } else if (!group.stranger && !IsUnderstood(id)) {
        group.stranger = id;
      }
    }
    return groups;
  }

 private:
  bool HasRows(Value value) const {
    return leader_[value.node] >= 0 &&
           std::ranges::any_of(body_.type(value).shape, FollowsPast);
  }

  int LeaderOf(int id) const {
    while (leader_[id] != id) id = leader_[id];
    return id;
  }

  void Join(int id, int other) {
    if (leader_[id] < 0) leader_[id] = id;
    leader_[LeaderOf(id)] = LeaderOf(other);
  }

  // Whether its rows are those of all tokens so far.
  bool IsWhole(const Type& type) const {
    const int64_t axis = KeyAxis(type);
    if (axis < 0) return false;
    const Dim added = type.shape[axis] - Dim::Symbol(kPastSymbol);
    return added == Dim::Symbol(kNewSymbol) ||
           (added == 1 && graph_.symbols.at(kNewSymbol).max == 1);
  }

  bool IsUnderstood(int id) const {
    const Node& node = body_.nodes[id];
    if (const auto found = appended_to_.find(id); found != appended_to_.end()) {
      return node.Is<Concat>() && node.operands.size() == 2 &&
             found->second == std::vector{node.operands[0].node} &&
             !HasRows(node.operands[1]);
    }
    if (node.Is<Attention>()) return ReadsByDistance(node);
    return IsWhole(node.types[0]) && KeepsRowsApart(node) &&
           std::ranges::all_of(node.operands, [&](Value operand) {
             const Type& type = body_.type(operand);
             return HasRows(operand)
                        ? IsWhole(type)
                        : std::ranges::none_of(type.shape, FollowsPast);
           });
  }

  // Whether each row of its result comes from that row of its operands.
  bool KeepsRowsApart(const Node& node) const {
    const Shape& shape = node.types[0].shape;
    const int64_t axis = KeyAxis(node.types[0]);
    if (node.Is<Reshape>()) {
      const Type& from = body_.type(node.operands[0]);
      return KeyAxis(from) >= 0 &&
             ElementCount({shape.begin(), shape.begin() + axis}) ==
                 ElementCount(
                     {from.shape.begin(), from.shape.begin() + KeyAxis(from)});
    }
    if (const auto* op = node.As<Slice>())
      return op->axis != axis && !FollowsPast(op->start);
    if (const auto* op = node.As<Concat>()) return op->axis != axis;
    if (node.Is<MatMul>())
      return !FollowsPast(body_.type(node.operands[0]).shape.back());
    return node.Is<Transpose>() || node.Is<Broadcast>() || node.Is<Cast>() ||
           node.Is<Elementwise>() || node.Is<Reduce>();
  }

  // Whether an attention op's result stays the same without keys that it hides.
  bool ReadsByDistance(const Node& node) const {
    const Attention& op = *node.As<Attention>();
    const bool counts_keys =
        std::ranges::any_of(op.program, [](const ScoreTerm& term) {
          return term.kind == TermKind::kKey ||
                 term.kind == TermKind::kPosition ||
                 (term.kind == TermKind::kSide && !term.of.empty());
        });
    if (counts_keys || op.kept_prefix != 0 || op.offset != 0 ||
        op.Find(AttentionInput::kKeyLength, node.operands) != nullptr)
      return false;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Type& type = body_.type(node.operands[i]);
      const bool cached = i == 1 || i == 2;
      if (HasRows(node.operands[i]) != cached) return false;
      if (std::ranges::any_of(type.shape, FollowsPast) &&
          (i == 0 || !IsWhole(type) || KeyAxis(type) != (cached ? 2 : 3)))
        return false;
    }
    return true;
  }

  const Graph& graph_;
  const Region& body_;
  std::vector<int> leader_;  // Of a node's group, by steps; -1 without one.
  std::map<int, std::vector<int>> appended_to_;  // The inputs of each output.
};

// A single query of a model that keeps only some rows needs no mask to have a
// window. Gives how many earlier rows the group reads.
absl::StatusOr<int64_t> SettleReach(Graph& graph, const Readers& group,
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
  for (const auto& [id, held] : rows) {
    Node& node = graph.body.nodes[id];
    const auto cut = [&](Dim& size) {
      size = size.Substitute({{kPastSymbol, held}});
    };
    ForEachDim(node.op, cut);
    std::ranges::for_each(node.types[0].shape, cut);
  }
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
  for (const auto& [leader, group] : ReaderFinder(explicit_ops, forms).Run()) {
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

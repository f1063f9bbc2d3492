#include "graft/passes/decoder/cache_readers.h"

#include <algorithm>

#include "graft/passes/decoder/binding.h"

namespace graft {
namespace {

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

  std::map<int, CacheReaders> Run() {
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      for (const Value operand : body_.nodes[id].operands) {
        if (HasRows(operand)) Join(id, operand.node);
      }
    }
    for (const auto& [present, pasts] : appended_to_) {
      for (const int past : pasts) Join(present, past);
    }
    std::map<int, CacheReaders> groups;
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      if (leader_[id] < 0) continue;
      const Node& node = body_.nodes[id];
      CacheReaders& group = groups[LeaderOf(id)];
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

}  // namespace

bool FollowsPast(const Dim& extent) { return extent.Uses(kPastSymbol); }

int64_t KeyAxis(const Type& type) {
  return std::ranges::count_if(type.shape, FollowsPast) == 1
             ? std::ranges::find_if(type.shape, FollowsPast) -
                   type.shape.begin()
             : -1;
}

std::vector<CacheReaders> FindCacheReaders(const Graph& graph,
                                           const StateForms& forms) {
  std::vector<CacheReaders> groups;
  for (auto& [leader, group] : ReaderFinder(graph, forms).Run())
    groups.push_back(std::move(group));
  return groups;
}

void SetRows(Node& node, const Dim& rows) {
  const auto cut = [&](Dim& size) {
    size = size.Substitute({{kPastSymbol, rows}});
  };
  ForEachDim(node.op, cut);
  std::ranges::for_each(node.types[0].shape, cut);
}

}  // namespace graft

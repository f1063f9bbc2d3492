// Copies a group's ops out of the graph, as arm 0 of its site.
#include <map>

#include "graft/passes/grouping/draft.h"

namespace graft::grouping {
namespace {

class RegionCutter {
 public:
  RegionCutter(const Region& body, const GroupRules& rules,
               const Drafts& drafts, int group)
      : body_(body),
        owner_(drafts.owner),
        number_(group),
        rows_only_(rules.rows_only) {}

  Site Cut(const Draft& draft) {
    site_ = {draft.position, draft.results, draft.members};
    for (const Value result : draft.results) {
      const Value copy = Copy(result);
      site_.original.results.push_back(copy);
    }
    if (draft.kind == Fused::Kind::kAppend)
      body_.nodes[draft.position].Is<Attention>() ? AddAttention()
                                                  : AddPackedAttention();
    return std::move(site_);
  }

 private:
  // So far the results are the query, the new key and the new value.
  void AddAttention() {
    Node attention = body_.nodes[site_.position];
    std::vector<Value>& results = site_.original.results;
    site_.roots[0] = {site_.position};
    for (const int i : {1, 2}) {
      site_.roots[i] = attention.operands[i];
      site_.interior.push_back(attention.operands[i].node);
      Node concat = body_.node(attention.operands[i]);
      concat.operands = {Read(concat.operands[0]), results[i]};
      results[i] = Add(std::move(concat));
    }
    for (size_t i = 0; i < attention.operands.size(); ++i)
      attention.operands[i] = i < 3 ? results[i] : Read(attention.operands[i]);
    results[0] = Add(std::move(attention));
  }

  void AddPackedAttention() {
    Node attention = body_.nodes[site_.position];
    const VarlenAttention& op = *attention.As<VarlenAttention>();
    const std::array made = {attention.operands.data(),
                             op.Find(VarlenInput::kKey, attention.operands),
                             op.Find(VarlenInput::kValue, attention.operands)};
    std::vector<Value>& results = site_.original.results;
    for (Value& operand : attention.operands) {
      const size_t i = std::ranges::find(made, &operand) - made.begin();
      operand = i < made.size() ? results[i] : Read(operand);
    }
    results = site_.original.ResultsOf(Add(std::move(attention)).node);
    site_.roots = body_.ResultsOf(site_.position);
  }

  // A layout of what is in memory stays outside, as a view.
  bool IsInside(Value value) const {
    if (rows_only_) return owner_[value.node] == number_;
    for (size_t moves = 0; moves <= kMaxMoves; ++moves) {
      const Node& node = body_.node(value);
      if (owner_[value.node] == number_ || IsFree(node)) return true;
      if (!node.IsLayout() || owner_[value.node] != kNone) break;
      value = node.operands[0];
    }
    return false;
  }

  Value Add(Node node) {
    std::vector<Node>& nodes = site_.original.nodes;
    nodes.push_back(std::move(node));
    return {static_cast<int>(nodes.size() - 1)};
  }

  Value Read(Value value) {
    const auto [entry, added] = parameters_.try_emplace(value);
    if (!added) return entry->second;
    site_.operands.push_back(value);
    const Type& type = body_.type(value);
    return entry->second = Add({.op = Parameter{type},
                                .name = body_.node(value).name,
                                .types = {type}});
  }

  // Other products may share these nodes, so they are members of no group.
  Value CopyWeights(Value value) {
    Node node = body_.node(value);
    for (Value& operand : node.operands)
      operand = node.Is<Dequantize>() ? Read(operand) : CopyWeights(operand);
    return Add(std::move(node));
  }

  Value Copy(Value value) {
    if (!IsInside(value)) return Read(value);
    if (const auto found = copies_.find(value.node); found != copies_.end())
      return {found->second, value.index};
    Node node = body_.node(value);
    const bool packed =
        node.Is<MatMul>() && PackedWeightsOf(body_, node).valid();
    if (packed) node.operands[1] = CopyWeights(node.operands[1]);
    for (size_t i = 0; i < node.operands.size() - packed; ++i) {
      Value& operand = node.operands[i];
      const bool in_memory =
          node.Is<LinearAttention>()
              ? i + 1 == node.operands.size()
              : i == 0 &&
                    (node.Is<Gather>() ||
                     (node.Is<MatMul>() && !IsStaged(body_.type(operand))));
      operand = in_memory ? Read(operand) : Copy(operand);
    }
    return {copies_[value.node] = Add(std::move(node)).node, value.index};
  }

  const Region& body_;
  const std::vector<int>& owner_;
  int number_;
  bool rows_only_;
  Site site_;
  std::map<Value, Value> parameters_;
  std::map<int, int> copies_;
};

}  // namespace

Group CutOutGroup(const Region& body, const GroupRules& rules,
                  const Drafts& drafts, int group) {
  const Draft& draft = drafts.all[group];
  Site site = RegionCutter(body, rules, drafts, group).Cut(draft);
  LimitNarrowing(site.original, rules);
  return {draft.kind, std::move(site)};
}

}  // namespace graft::grouping

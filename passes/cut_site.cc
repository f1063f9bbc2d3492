#include "graft/passes/cut_site.h"

#include <algorithm>
#include <map>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

// More nodes around a site than any one op of an embedder stands for.
constexpr int kMostCopies = 512;

bool IsMadeAnew(const Node& node) {
  return node.Is<Size>() || node.Is<Iota>() ||
         (node.Is<Constant>() &&
          node.As<Constant>()->value.size() <= kMaxKnownElements);
}

class SiteCutter {
 public:
  SiteCutter(const Graph& graph, const std::vector<std::vector<int>>& users,
             const std::set<Value>& held)
      : graph_(graph),
        body_(graph.body),
        users_(users),
        held_(held),
        arm_(graph.symbols) {}

  absl::StatusOr<CutSite> Run(const Site& site) {
    const std::vector<std::vector<int>> readers = FindUsers(site.fused);
    std::vector<Value> arguments;
    for (const Value parameter : site.fused.parameters()) {
      const Value operand = site.operands[arguments.size()];
      arguments.push_back(readers[parameter.node].empty() ? Value{}
                                                          : Copy(operand));
    }
    const std::vector<Value> results = arm_.Inline(site.fused, arguments);
    for (size_t i = 0; i < results.size(); ++i)
      copies_[site.roots[i]] = results[i];
    std::vector<std::pair<std::string, Value>> outputs;
    for (const Value root : site.roots) {
      cut_.results.push_back(Extend(root));
      outputs.emplace_back(std::to_string(outputs.size()),
                           Copy(cut_.results.back()));
    }
    GRAFT_ASSIGN_OR_RETURN(cut_.arm, arm_.Finish(outputs, graph_.symbols));
    return std::move(cut_);
  }

 private:
  // Invalid unless one node alone reads the value.
  Value SoleReader(Value value) const {
    const std::vector<int>& readers = users_[value.node];
    const bool sole =
        !readers.empty() && body_.node(value).types.size() == 1 &&
        std::ranges::count(readers, readers[0]) == std::ssize(readers);
    return sole ? Value{readers[0]} : Value{};
  }

  // The last held value that the arm can take over.
  Value Extend(Value root) {
    Value end = held_.contains(root) ? root : Value{};
    for (Value next = SoleReader(root); next.valid(); next = SoleReader(next)) {
      const Node& node = body_.node(next);
      if (end.valid() && !node.Is<Reshape>() && !node.Is<Transpose>()) break;
      followers_.insert(next);
      if (held_.contains(next)) end = next;
    }
    if (end.valid()) return end;
    Refuse(body_.node(root));
    return root;
  }

  void Refuse(const Node& node) {
    arm_.Fail(Unimplemented("{} is inside an op that cannot be taken apart",
                            node.ToString()));
  }

  Value Copy(Value outer) {
    if (const auto found = copies_.find(outer); found != copies_.end())
      return found->second;
    Node node = body_.node(outer);
    if (held_.contains(outer) && !followers_.contains(outer) &&
        !IsMadeAnew(node)) {
      cut_.operands.push_back(outer);
      return copies_[outer] = arm_.Input(
                 std::to_string(cut_.operands.size() - 1), body_.type(outer));
    }
    if (node.Is<Opaque>() || node.Is<Parameter>() || node.IsCollective() ||
        ++copied_ > kMostCopies) {
      Refuse(node);
      return {};
    }
    for (Value& operand : node.operands) operand = Copy(operand);
    const std::vector<Value> results = arm_.AddNode(std::move(node));
    return copies_[outer] = arm_.status().ok() ? results[outer.index] : Value{};
  }

  const Graph& graph_;
  const Region& body_;
  const std::vector<std::vector<int>>& users_;
  const std::set<Value>& held_;
  FoldingBuilder arm_;
  CutSite cut_;
  std::map<Value, Value> copies_;
  std::set<Value> followers_;  // Those after a root that the arm computes.
  int copied_ = 0;
};

}  // namespace

absl::StatusOr<CutSite> Cut(const Graph& graph,
                            const std::vector<std::vector<int>>& users,
                            const Site& site, const std::set<Value>& held) {
  return SiteCutter(graph, users, held).Run(site);
}

}  // namespace graft

// Finds the projections, and grows each forward over the ops that follow it.
#include <algorithm>
#include <map>

#include "graft/passes/grouping/draft.h"

namespace graft {

bool MultipliesWeights(const Region& body, const Node& node) {
  if (!node.Is<MatMul>()) return false;
  const Node& right = body.node(node.operands[1]);
  return right.types[0].rank() == 2 &&
         (right.Is<Transpose>() ? body.node(right.operands[0]) : right)
             .Is<Constant>();
}

Dim RowsOfProduct(const Node& product) {
  const Shape& shape = product.types[0].shape;
  return ElementCount({shape.begin(), shape.end() - 1});
}

bool IsProjection(const Region& body, int id, const GroupRules& rules) {
  const Node& node = body.nodes[id];
  if (!node.Is<MatMul>() || !rules.fusions.contains(Fusion::kProjections))
    return false;
  const Type& weights = body.type(node.operands[1]);
  if (!IsStreamable(weights) ||
      !Range{1, rules.max_rows}.Contains(
          RowsOfProduct(node).Bounds(rules.symbols).max))
    return false;
  const bool tiles = rules.max_rows > kFewRows;
  if (MultipliesWeights(body, node))
    return HasFewRows(node.types[0]) || (tiles && IsHalf(weights.dtype));
  return tiles && rules.fusions.contains(Fusion::kPackedProducts) &&
         PackedWeightsOf(body, node).valid() &&
         weights.shape[0].offset() % 8 == 0 && FindWeightProduct(body, id);
}

namespace grouping {
namespace {

using Bundle = std::vector<int>;

constexpr size_t kMaxSiblings = 4;
constexpr size_t kMaxBundled = 2;

class ProjectionFinder {
 public:
  ProjectionFinder(const Region& body, const GroupRules& rules)
      : body_(body), rules_(rules), users_(FindUsers(body)) {
    drafts_.owner.assign(body.nodes.size(), kNone);
  }

  Drafts Run() {
    if (!rules_.fusions.contains(Fusion::kProjections))
      return std::move(drafts_);
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      const Node& node = body_.nodes[id];
      const bool given = node.Is<Parameter>() || node.Is<Constant>();
      ready_.push_back(node.IsLayout()         ? ready_[node.operands[0].node]
                       : given || IsFree(node) ? kNone
                                               : id);
      if (IsProjection(body_, id, rules_)) {
        AddProduct(id);
      } else if (rules_.fusions.contains(Fusion::kEpilogues)) {
        AddToEpilogue(id);
      }
    }
    for (Draft& draft : drafts_.all) Finish(draft);
    return std::move(drafts_);
  }

 private:
  void Join(int id, int group, int inputs) {
    drafts_.owner[id] = group;
    drafts_.all[group].members.push_back(id);
    drafts_.all[group].inputs += inputs;
  }

  // Empty for plain weights. Siblings have the same.
  std::vector<int64_t> FormatOf(Value packed) const {
    if (!packed.valid()) return {};
    const Node& node = body_.node(packed);
    const Dequantize& op = *node.As<Dequantize>();
    std::vector<int64_t> format = {
        static_cast<int64_t>(op.codebook),
        op.group,
        op.outer_group,
        op.zero,
        op.narrows,
        body_.type(node.operands[0]).shape[2].offset()};
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      format.push_back(static_cast<int64_t>(op.inputs[i]));
      format.push_back(
          static_cast<int64_t>(body_.type(node.operands[i + 1]).dtype));
    }
    return format;
  }

  void AddProduct(int id) {
    const Value input = body_.nodes[id].operands[0];
    const Value packed = PackedWeightsOf(body_, body_.nodes[id]);
    const int inputs = packed.valid() ? InputsOf(body_, body_.node(packed)) : 1;
    int& group =
        by_input_.try_emplace({input, FormatOf(packed)}, kNone).first->second;
    if (group == kNone || !rules_.fusions.contains(Fusion::kSiblings) ||
        drafts_.all[group].bundles.size() == kMaxSiblings ||
        !drafts_.all[group].HasRoomFor(inputs)) {
      const Shape& shape = body_.type(input).shape;
      group = static_cast<int>(drafts_.all.size());
      drafts_.all.push_back(
          {.kind = Fused::Kind::kProjection,
           .position = id,
           .inputs = 1,
           .rows = ElementCount({shape.begin(), shape.end() - 1}),
           .length = shape.back()});
    }
    Join(id, group, inputs);
    drafts_.all[group].bundles.push_back({id});
    product_of_[id] = id;
  }

  Bundle& BundleOf(int id) {
    std::vector<Bundle>& bundles = drafts_.all[drafts_.owner[id]].bundles;
    return *std::find_if(bundles.begin(), bundles.end(), [&](const Bundle& b) {
      return std::count(b.begin(), b.end(), product_of_[id]);
    });
  }

  static bool HasSameColumns(const Shape& a, const Shape& b) {
    return !a.empty() && a.back() == b.back() &&
           ElementCount(a) == ElementCount(b);
  }

  void AddToEpilogue(int id) {
    const Node& node = body_.nodes[id];
    if (!node.Is<Elementwise>() && !node.Is<Cast>() && !node.Is<Reshape>())
      return;
    int group = kNone;
    for (const Value operand : node.operands)
      group = std::max(group, drafts_.owner[operand.node]);
    if (group == kNone) return;
    std::vector<Bundle*> bundles;
    size_t products = 0;
    int inputs = InputsOf(body_, node);
    for (const Value operand : node.operands) {
      if (drafts_.owner[operand.node] != group) {
        if (ready_[operand.node] >= drafts_.all[group].position) return;
        continue;
      }
      if (!HasSameColumns(node.types[0].shape, body_.type(operand).shape))
        return;
      --inputs;
      Bundle* bundle = &BundleOf(operand.node);
      if (std::count(bundles.begin(), bundles.end(), bundle) != 0) continue;
      bundles.push_back(bundle);
      products += bundle->size();
    }
    if (products > kMaxBundled || !drafts_.all[group].HasRoomFor(inputs))
      return;
    if (bundles.size() == 2)
      bundles[0]->push_back(std::exchange(*bundles[1], {})[0]);
    Join(id, group, inputs);
    product_of_[id] = bundles[0]->front();
  }

  // Whether anything outside its group reads a member, but for `ignored`.
  bool IsStored(int id, int ignored = kReturned - 1) const {
    return std::any_of(users_[id].begin(), users_[id].end(), [&](int user) {
      return user != ignored &&
             (user == kReturned || drafts_.owner[user] != drafts_.owner[id] ||
              body_.nodes[user].Is<MatMul>());
    });
  }

  // Whether the launch after this one had better take a last op of an epilogue:
  // a norm's widening and squaring would only add to what is stored.
  bool ShouldLeave(int id) const {
    const Node& node = body_.nodes[id];
    const int group = drafts_.owner[id];
    bool inlined_there = true;
    for (const int user : users_[id]) {
      if (user != kReturned && drafts_.owner[user] == group) return false;
      inlined_there = inlined_there && user != kReturned &&
                      (IsPointwise(body_, body_.nodes[user]) ||
                       IsRowReduction(body_, body_.nodes[user]));
    }
    int64_t instead = 0;
    for (const Value operand : node.operands) {
      if (drafts_.owner[operand.node] == group && !IsStored(operand.node, id))
        instead += SizeOf(body_.type(operand).dtype);
    }
    return node.Is<Reshape>() ||
           (inlined_there && instead < SizeOf(node.types[0].dtype));
  }

  void Finish(Draft& draft) {
    const auto leave_if = [&](auto should) {
      for (size_t i = draft.members.size(); i-- > 0;) {
        const int id = draft.members[i];
        if (!body_.nodes[id].Is<MatMul>() && should(id))
          drafts_.owner[id] = kNone;
      }
      std::erase_if(draft.members,
                    [&](int id) { return drafts_.owner[id] == kNone; });
    };
    leave_if([&](int id) { return ShouldLeave(id); });
    if (std::count_if(draft.members.begin(), draft.members.end(),
                      [&](int id) { return IsStored(id); }) > kMaxFusedOutputs)
      leave_if([](int) { return true; });
    for (const int id : draft.members) {
      if (IsStored(id)) draft.results.push_back({id});
    }
  }

  const Region& body_;
  const GroupRules& rules_;
  const std::vector<std::vector<int>> users_;
  Drafts drafts_;
  // The position after which each node's value can be had.
  std::vector<int> ready_;
  std::map<std::pair<Value, std::vector<int64_t>>, int> by_input_;
  std::map<int, int> product_of_;  // A product of each member's bundle.
};

}  // namespace

Drafts FindProjections(const Region& body, const GroupRules& rules) {
  return ProjectionFinder(body, rules).Run();
}

}  // namespace grouping
}  // namespace graft

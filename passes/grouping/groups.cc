// Grows groups backward: an op joins the group that alone reads it, and
// otherwise starts a chain. So what several launches share is worked out once.
#include "graft/passes/grouping/groups.h"

#include <algorithm>
#include <map>

#include "graft/ir/row_chain.h"
#include "graft/ir/view.h"
#include "graft/passes/grouping/draft.h"

namespace graft {
namespace grouping {
namespace {

// An inlined op is written out once for each route to it.
constexpr size_t kMaxRoutes = 12;
constexpr size_t kMaxParts = 4;
// And once for each term of the short sums on that route.
constexpr int64_t kMaxTerms = 64;
// Every block of an attention works its queries out again. Wider ones are
// quicker to make in a launch of their own.
constexpr int64_t kMaxOwnQuery = 256;
// One block holds the state of a fused token's head in its registers.
constexpr int64_t kMaxHeadState = int64_t{256} * 128;

// How a launch gets at a value.
struct Use {
  int group = kNone;  // kNone: it needs the value in memory.
  int position = 0;
  bool in_epilogue = false;
  // The axes whose coordinates differ between the threads of a row's team.
  unsigned varying = 0;
  std::vector<int> moves;  // The ops on the route that move elements.
  int64_t terms = 1;
  Dim length;  // Of the row that the team works on.

  bool operator==(const Use&) const = default;
};

unsigned Bit(int64_t axis) { return 1U << axis; }

unsigned LastAxis(const Shape& shape) {
  return shape.empty() || shape.back() == 1 ? 0 : Bit(std::ssize(shape) - 1);
}

// The varying axes of an operand, from those of the node's result.
unsigned VaryingAxes(const Node& node, const Shape& operand, unsigned result) {
  const Shape& shape = node.types[0].shape;
  unsigned axes = 0;
  if (const auto* reduce = node.As<Reduce>()) return result | Bit(reduce->axis);
  if (const auto* transpose = node.As<Transpose>()) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if ((result >> axis & 1) != 0) axes |= Bit(transpose->order[axis]);
    }
    return axes;
  }
  if (node.Is<Reshape>()) {
    for (const AxisRun& run : RunsOfReshape(operand, shape)) {
      if (std::none_of(run.to.begin(), run.to.end(),
                       [&](int axis) { return (result & Bit(axis)) != 0; }))
        continue;
      for (const int axis : run.from) axes |= Bit(axis);
    }
    return axes;
  }
  // Where a gather's indices lie among its axes is not followed.
  if (node.Is<Gather>()) return ~0U;
  return result >> (shape.size() - operand.size());
}

class Grower {
 public:
  Grower(const Region& body, const GroupRules& rules)
      : body_(body),
        fusions_(rules.fusions),
        attention_kernels_(rules.attention_kernels),
        token_kernels_(rules.token_kernels),
        rows_only_(rules.rows_only),
        users_(FindUsers(body)),
        drafts_(FindProjections(body, rules)),
        uses_(body.nodes.size()),
        appended_(body.nodes.size()) {}

  Drafts Run() {
    const int count = static_cast<int>(body_.nodes.size());
    for (const Value result : body_.results) Note(result, {.position = count});
    for (int id = 0; id < count; ++id) {
      if (IsToken(body_.nodes[id]))
        epilogue_ends_.insert(epilogues_[id] =
                                  EndOfTokenEpilogue(body_, users_, id));
    }
    for (int id = count; id-- > 0;) {
      const Node& node = body_.nodes[id];
      if (drafts_.owner[id] != kNone) {
        VisitProjected(id);
      } else if (node.IsLayout() && !rows_only_) {
        PassOn(id, uses_[id]);
      } else if (MayJoin(node)) {
        Place(id);
      } else if (epilogues_.contains(id)) {
        AddToken(id);
      } else if (!StartAppend(id) && !StartPackedAppend(id)) {
        for (size_t i = 0; i < node.operands.size() - appended_[id]; ++i)
          Note(node.operands[i], {.position = id});
      }
      uses_[id] = {};
    }
    return std::move(drafts_);
  }

 private:
  bool MayJoin(const Node& node) const {
    return rows_only_ ? IsRowOp(body_, node)
                      : IsPointwise(body_, node) || IsRowReduction(body_, node);
  }

  // 1 but for a sum that each thread works out by itself.
  int64_t TermsOf(const Node& node) const {
    if (rows_only_ || !IsShortSum(body_, node)) return 1;
    return body_.type(node.operands[0]).shape[node.As<Reduce>()->axis].offset();
  }
  bool NeedsTeam(const Node& node) const {
    return node.Is<Reduce>() && TermsOf(node) == 1;
  }

  // Whether a value has one element for each element or each row of a chain.
  static bool Spans(const Shape& shape, const Draft& draft) {
    const Dim length = shape.empty() ? 1 : shape.back();
    return (length == draft.length ||
            (length == 1 && IsRowLength(draft.length))) &&
           ElementCount(shape) == draft.rows * length;
  }

  void Note(Value value, Use use) {
    if (value.index > 0) return;  // It is always in memory.
    const Shape& shape = body_.type(value).shape;
    unsigned moving = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      moving |= shape[axis] == 1 ? 0 : 1U << axis;
    use.varying &= moving;
    std::vector<Use>& uses = uses_[value.node];
    if (std::find(uses.begin(), uses.end(), use) != uses.end()) return;
    uses.push_back(std::move(use));
    if (uses.size() <= kMaxRoutes && uses.back().moves.size() <= kMaxMoves)
      return;
    uses = {{.position = Earliest(uses).position}};
  }

  static const Use& Earliest(const std::vector<Use>& uses) {
    return *std::min_element(
        uses.begin(), uses.end(),
        [](const Use& a, const Use& b) { return a.position < b.position; });
  }

  // A launch that works out whole rows of `value`.
  Use RowsOf(Value value, int group) const {
    const Shape& shape = body_.type(value).shape;
    return {.group = group,
            .position = drafts_.all[group].position,
            .varying = LastAxis(shape),
            .length = shape.empty() ? 1 : shape.back()};
  }

  void PassOn(int id, const std::vector<Use>& uses) {
    const Node& node = body_.nodes[id];
    for (size_t i = 0; i < node.operands.size(); ++i) {
      for (Use use : uses) {
        if (use.group == kNone || (node.Is<Gather>() && i == 0)) {
          use = {.position = use.position};
        } else {
          use.varying = VaryingAxes(node, body_.type(node.operands[i]).shape,
                                    use.varying);
          if (!node.Is<Elementwise>() && !node.Is<Cast>())
            use.moves.push_back(id);
          use.terms *= TermsOf(node);
        }
        Note(node.operands[i], std::move(use));
      }
    }
  }

  void VisitProjected(int id) {
    const Node& node = body_.nodes[id];
    const int group = drafts_.owner[id];
    const Draft& draft = drafts_.all[group];
    if (!node.Is<MatMul>()) {
      PassOn(id, {{group, draft.position, true}});
      return;
    }
    const Value input = node.operands[0];
    Note(input,
         fusions_.contains(Fusion::kPrologues) && IsStaged(body_.type(input))
             ? RowsOf(input, group)
             : Use{.position = draft.position});
  }

  // The new token of a cache that only this attention and the caller read.
  Value AppendedTo(Value cache, int attention) const {
    const Node& node = body_.node(cache);
    const std::vector<int>& users = users_[cache.node];
    const bool appends =
        node.Is<Concat>() && node.As<Concat>()->axis == 2 &&
        node.operands.size() == 2 && !IsPointwise(body_, node) &&
        body_.type(node.operands[1]).shape[2] == 1 &&
        std::count(users.begin(), users.end(), attention) == 1 &&
        std::count(users.begin(), users.end(), kReturned) ==
            std::ssize(users) - 1;
    return appends ? node.operands[1] : Value{};
  }

  bool StartAppend(int id) {
    const Node& node = body_.nodes[id];
    const auto* op = node.As<Attention>();
    if (op == nullptr || op->log_sum_exp ||
        !fusions_.contains(Fusion::kAppend) ||
        !attention_kernels_.contains(op->kernel) ||
        op->Find(AttentionInput::kKeyLength, node.operands) != nullptr ||
        op->Find(AttentionInput::kKeyList, node.operands) != nullptr)
      return false;
    const Shape& shape = body_.type(node.operands[0]).shape;
    const std::vector<Value> results = {node.operands[0],
                                        AppendedTo(node.operands[1], id),
                                        AppendedTo(node.operands[2], id)};
    if (shape[2] != 1 || !results[1].valid() || !results[2].valid() ||
        !ConstantExtents(node.types[0].shape) || !shape[3].is_constant() ||
        ElementCount(node.types[0].shape) == 0)
      return false;
    const int group = AddAppend(id, results);
    for (const Value result : results) {
      Note(result, result == results[0] && shape[3].offset() > kMaxOwnQuery
                       ? Use{.position = id}
                       : RowsOf(result, group));
    }
    for (size_t i = 1; i < node.operands.size(); ++i)
      Note(node.operands[i], {.position = id});
    appended_[node.operands[1].node] = appended_[node.operands[2].node] = true;
    return true;
  }

  // Likewise for requests of one token, which the op takes as they are.
  bool StartPackedAppend(int id) {
    using enum VarlenInput;
    const Node& node = body_.nodes[id];
    const auto* op = node.As<VarlenAttention>();
    if (op == nullptr || !fusions_.contains(Fusion::kAppend) ||
        !attention_kernels_.contains(op->kernel) || node.types.size() != 3 ||
        op->options.max_seqlen_q != 1 || op->options.batch_invariant ||
        node.types[1].dtype != node.types[0].dtype ||
        op->Find(kRopeCos, node.operands) != nullptr)
      return false;
    const std::vector<Value> results = {node.operands[0],
                                        *op->Find(kKey, node.operands),
                                        *op->Find(kValue, node.operands)};
    if (std::ranges::any_of(results,
                            [&](Value x) { return body_.type(x).rank() != 3; }))
      return false;
    const int group = AddAppend(id, results);
    for (const Value result : results) Note(result, RowsOf(result, group));
    for (size_t i = 1; i < node.operands.size(); ++i) {
      if (i < 3 || (op->inputs[i - 3] != kKey && op->inputs[i - 3] != kValue))
        Note(node.operands[i], {.position = id});
    }
    return true;
  }

  int AddAppend(int id, const std::vector<Value>& results) {
    drafts_.all.push_back({.kind = Fused::Kind::kAppend,
                           .position = id,
                           .members = {id},
                           .results = results,
                           .inputs = 3});
    return drafts_.owner[id] = static_cast<int>(drafts_.all.size() - 1);
  }

  bool IsToken(const Node& node) const {
    const auto* op = node.As<LinearAttention>();
    if (op == nullptr || !op->is_recurrence() || node.types.size() < 2 ||
        !fusions_.contains(Fusion::kRecurrence) ||
        !token_kernels_.contains(op->kernel) || node.types[0].shape[2] != 1 ||
        users_[node.operands.back().node].size() != 1)
      return false;
    const std::optional<Extents> state = ConstantExtents(node.types[1].shape);
    return state && ElementCount(node.types[1].shape) != 0 &&
           (*state)[3] * ((*state)[2] > 128 ? 256 : 128) <= kMaxHeadState;
  }

  // It takes over the chain of its epilogue, if that alone reads its output.
  void AddToken(int id) {
    const Node& node = body_.nodes[id];
    const int inputs = static_cast<int>(node.operands.size());
    int group = drafts_.owner[epilogues_.at(id)];
    if (group == kNone || drafts_.all[group].kind != Fused::Kind::kChain ||
        !drafts_.all[group].HasRoomFor(inputs) ||
        std::ranges::any_of(
            uses_[id], [&](const Use& use) { return use.group != group; })) {
      group = static_cast<int>(drafts_.all.size());
      drafts_.all.push_back({.position = id, .results = {{id}}});
    }
    Draft& draft = drafts_.all[group];
    draft.kind = Fused::Kind::kRecurrence;
    draft.members.push_back(id);
    draft.results.push_back({id, 1});
    draft.inputs += inputs;
    drafts_.owner[id] = group;
    for (const Value operand : std::span(node.operands).first(inputs - 1))
      Note(operand, RowsOf(operand, group));
    Note(node.operands.back(), {.position = draft.position});
  }

  // A team works a reduction out once for its row.
  bool CanReduce(const Node& node, const std::vector<Use>& uses,
                 const Draft& draft) const {
    const Dim& length =
        body_.type(node.operands[0]).shape[node.As<Reduce>()->axis];
    const bool chain = draft.kind == Fused::Kind::kChain;
    return std::ranges::none_of(uses,
                                [&](const Use& use) {
                                  return use.in_epilogue || use.varying != 0 ||
                                         (!chain && use.length != length);
                                }) &&
           (!chain || ((length == draft.length || draft.length == 1) &&
                       ElementCount(node.types[0].shape) == draft.rows));
  }

  // Whether a projection can store, for later launches, a value that its
  // prologue works out anyway.
  static bool CanExport(const Node& node, const std::vector<Use>& uses,
                        const Draft& draft) {
    const Shape& shape = node.types[0].shape;
    return draft.kind == Fused::Kind::kProjection &&
           std::ssize(draft.results) < kMaxFusedOutputs && !shape.empty() &&
           shape.back() == draft.length &&
           ElementCount(shape) == draft.rows * draft.length &&
           std::all_of(
               uses.begin(), uses.end(),
               [&](const Use& use) {
                 return use.position > draft.position ||
                        (use.group != kNone && !use.in_epilogue);
               });
  }

  // Leaves the uses that the node passes on.
  bool JoinReader(int id, std::vector<Use>& uses) {
    const Node& node = body_.nodes[id];
    const int group = uses.empty() ? kNone : Earliest(uses).group;
    if (group == kNone) return false;
    Draft& draft = drafts_.all[group];
    const auto other = [&](const Use& use) { return use.group != group; };
    const bool shared = std::any_of(uses.begin(), uses.end(), other);
    const int inputs = InputsOf(body_, node) - 1;
    // A bad index of a packed op is one of its own.
    if (node.Is<Gather>() && body_.nodes[draft.position].Is<VarlenAttention>())
      return false;
    if (!draft.HasRoomFor(inputs) ||
        (draft.kind == Fused::Kind::kChain &&
         !fusions_.contains(Fusion::kChains)) ||
        (rows_only_ && !Spans(node.types[0].shape, draft)) ||
        (shared && !CanExport(node, uses, draft)) ||
        std::ranges::any_of(uses,
                            [&](const Use& use) {
                              return use.terms * TermsOf(node) > kMaxTerms;
                            }) ||
        (NeedsTeam(node) && !CanReduce(node, uses, draft)))
      return false;
    if (shared) {
      std::erase_if(uses, other);
      uses.push_back(RowsOf({id}, group));
      draft.results.push_back({id});
    }
    draft.inputs += inputs;
    drafts_.owner[id] = group;
    return true;
  }

  void Place(int id) {
    const Node& node = body_.nodes[id];
    std::vector<Use> uses = std::move(uses_[id]);
    if (epilogue_ends_.contains(id) || !JoinReader(id, uses)) {
      const Shape& shape = node.types[0].shape;
      drafts_.owner[id] = static_cast<int>(drafts_.all.size());
      drafts_.all.push_back(
          {.position = id,
           .results = {{id}},
           .inputs = InputsOf(body_, node),
           .rows = ElementCount({shape.begin(), shape.end() - !shape.empty()}),
           .length = shape.empty() ? 1 : shape.back()});
      uses = {RowsOf({id}, drafts_.owner[id])};
      if (NeedsTeam(node) && !CanReduce(node, uses, drafts_.all.back())) {
        drafts_.all.pop_back();
        drafts_.owner[id] = kNone;
        Note(node.operands[0], {.position = id});
        return;
      }
    }
    Draft& draft = drafts_.all[drafts_.owner[id]];
    draft.members.push_back(id);
    if (NeedsTeam(node))
      draft.length =
          body_.type(node.operands[0]).shape[node.As<Reduce>()->axis];
    PassOn(id, uses);
  }

  const Region& body_;
  const Fusions& fusions_;
  const std::set<std::string>& attention_kernels_;
  const std::set<std::string>& token_kernels_;
  bool rows_only_;
  const std::vector<std::vector<int>> users_;
  Drafts drafts_;
  std::vector<std::vector<Use>> uses_;
  std::vector<bool> appended_;    // Concats whose last part attention writes.
  std::map<int, int> epilogues_;  // Where that of each token ends.
  std::set<int> epilogue_ends_;
};

}  // namespace

bool IsPointwise(const Region& body, const Node& node) {
  const auto* concat = node.As<Concat>();
  if (concat == nullptr)
    return node.Is<Elementwise>() || node.Is<Cast>() || node.Is<Gather>() ||
           IsShortSum(body, node);
  const bool may_append = body.node(node.operands[0]).Is<Parameter>() &&
                          std::ranges::any_of(body.results, [&](Value result) {
                            return &body.node(result) == &node;
                          });
  return node.operands.size() <= kMaxParts && !may_append &&
         std::all_of(node.operands.begin(), node.operands.end(), [&](Value v) {
           const Dim& extent = body.type(v).shape[concat->axis];
           return extent.is_constant() && extent.offset() > 0;
         });
}

bool IsRowReduction(const Region& body, const Node& node) {
  const auto* op = node.As<Reduce>();
  if (op == nullptr || op->kind == Reduction::kArgMax) return false;
  const Dim& length = body.type(node.operands[0]).shape[op->axis];
  return length.is_constant() &&
         Range{2, INT32_MAX / 2}.Contains(length.offset());
}

int InputsOf(const Region& body, const Node& node) {
  return static_cast<int>(
      node.Is<Gather>() +
      std::count_if(
          node.operands.begin(), node.operands.end(),
          [&](Value operand) { return !IsFree(body.node(operand)); }));
}

}  // namespace grouping

std::vector<Group> FindGroups(const Region& body, const GroupRules& rules) {
  std::vector<Group> groups;
  if (rules.fusions.empty()) return groups;
  const grouping::Drafts drafts = grouping::Grower(body, rules).Run();
  for (int i = 0; i < std::ssize(drafts.all); ++i) {
    if (drafts.all[i].kind != Fused::Kind::kChain ||
        rules.fusions.contains(Fusion::kChains))
      groups.push_back(grouping::CutOutGroup(body, rules, drafts, i));
  }
  std::ranges::sort(groups, {},
                    [](const Group& group) { return group.site.position; });
  return groups;
}

}  // namespace graft

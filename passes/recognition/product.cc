// Finds query and key: behind the scores, or as an `attention` op's operands.
#include <algorithm>
#include <bit>

#include "graft/ir/support/status.h"
#include "graft/passes/recognition/softmax_match.h"

namespace graft::recognition {
namespace {

// Each takes variables, and scores rarely hold more than two products.
constexpr int kMaxProducts = 4;

// Fills in the side of `operands` that `read` gives.
Miss ReadProduct(Probe& probe, int anchor, Expr read, Operands& operands) {
  const Element element = *probe.f.AsElement(read);
  const int id = element.value.node;
  const Node& node = probe.region.nodes[id];
  operands.features = probe.InnerAxis(id);
  const std::optional<Summand> summand = probe.explorer.OpenProduct(
      element, probe.space.Position(operands.features));
  if (!summand) {
    return probe.Stop(Reason::kNoContraction, id,
                      "this sum is not over a product of query and key",
                      "multiply query and key, and sum over their features");
  }
  std::array<std::optional<Source>, 2> sources;
  for (const size_t side : {0, 1}) {
    sources[side] = probe.explorer.Trace(summand->factors[side],
                                         Scales::kCollect, Cuts::kAllow);
    if (!sources[side]) return probe.MixedAxes(id);
  }
  const VarSet keys = SetOf(operands.keys);
  const size_t query =
      operands.QuerySide(sources[0]->vars(), sources[1]->vars());
  if ((sources[query]->vars() & keys) != 0) {
    return probe.Stop(
        Reason::kSoftmaxAxis, anchor,
        "the softmax is over neither the rows nor the columns of the product",
        "normalise over the keys");
  }
  operands.query = *sources[query];
  operands.query.scale *= summand->gain;
  operands.key = *sources[1 - query];
  operands.product_type = node.types[0].dtype;
  const Vars own = Among(Flatten(operands.result),
                         operands.query.vars() & ~operands.key.vars());
  operands.rows = node.Is<MatMul>()
                      ? Among(own, element.index.end()[-2 + query].vars())
                      : Vars(own.end() - (own.empty() ? 0 : 1), own.end());
  return std::nullopt;
}

// The read in the scores that hides most of them.
Decision NoProduct(Probe& probe, int anchor, Expr scores) {
  int blamed = anchor;
  int most = -1;
  for (const Expr x : probe.f.TermsOf(scores)) {
    const Term& term = probe.f[x];
    if (term.form != Form::kRead || std::popcount(term.vars) < most ||
        probe.region.node(term.tensor).operands.empty())
      continue;
    most = std::popcount(term.vars);
    blamed = probe.f.AsElement(x) ? term.tensor.node : probe.Origin(x);
  }
  const Node& node = probe.region.nodes[blamed];
  if (node.IsLayout()) return probe.MixedAxes(blamed);
  return probe.Stop(
      Reason::kNoContraction, blamed,
      fmt::format(
          "the scores come from {}, not from a product of query and key",
          OpName(node.op)),
      "keep only elementwise and layout ops between the product and the "
      "softmax");
}

// Of a tensor that broadcasts to the scores.
Expr LiftSide(Probe& probe, Value side, std::span<const Affine> index) {
  return probe.lifter.Lift(
      {side, Unbroadcast(index, probe.region.type(side).shape)});
}

// `index` is batch, head, query and key.
Expr ScoresOf(Probe& probe, const Attention& op,
              const std::vector<Affine>& index, const Dim& lead) {
  Formula& f = probe.f;
  const std::vector<Value>& operands = probe.region.nodes[probe.root].operands;
  const auto number = [&](double x) { return f.Number(DType::kF32, x); };
  const VarSet vars = Element{{}, index}.vars();
  Expr scores =
      f.Apply(Fn::kMul, {f.Score(DType::kF32, vars), number(op.scale)});
  if (op.softcap > 0) {
    scores =
        f.Apply(Fn::kTanh, {f.Apply(Fn::kDiv, {scores, number(op.softcap)})});
    scores = f.Apply(Fn::kMul, {scores, number(op.softcap)});
  }
  if (const Value* bias = op.Find(AttentionInput::kBias, operands)) {
    scores =
        f.Apply(Fn::kAdd,
                {scores, f.CastTo(LiftSide(probe, *bias, index), DType::kF32)});
  }
  if (const Value* mask = op.Find(AttentionInput::kMask, operands))
    scores = f.Where(LiftSide(probe, *mask, index), scores, op.mask_fill);
  const Affine behind = index[2] - index[3] + (lead + op.offset);
  if (op.causal) scores = f.Where(f.Test(behind), scores, -kInfinity);
  if (op.window > 0) {
    const Expr shown =
        f.Apply(Fn::kOr, {f.Test(behind * -1 + (op.window - 1)),
                          f.Test(index[3] * -1 + (op.kept_prefix - 1))});
    scores = f.Where(shown, scores, -kInfinity);
  }
  return scores;
}

}  // namespace

// Among several products, the best shares its keys among the most queries. The
// others are biases.
Miss MatchProduct(Probe& probe, int anchor, SoftmaxMatch& match,
                  Expr& product) {
  const Formula& f = probe.f;
  const VarSet keys = SetOf(match.operands.keys);
  Miss first_miss;
  int tried = 0;
  int best = -1;
  for (const Expr x : f.TermsOf(match.scores)) {
    if (!f.AsElement(x) || (f[x].vars & keys) != keys) continue;
    const Node& node = probe.region.node(f[x].tensor);
    if (!IsProduct(node) || InnerExtent(probe.region, node) == 0 ||
        ++tried > kMaxProducts)
      continue;
    Operands operands = match.operands;
    const Miss miss = ReadProduct(probe, anchor, x, operands);
    if (!first_miss) first_miss = miss;
    const int merit =
        std::popcount(operands.query.vars() & ~operands.key.vars()) +
        2 * std::popcount(operands.key.vars() & operands.value.vars()) -
        std::popcount(operands.key.vars() & ~operands.value.vars()) + kMaxRank;
    if (miss || merit <= best) continue;
    best = merit;
    product = x;
    match.operands = std::move(operands);
  }
  if (best >= 0) return std::nullopt;
  return first_miss ? first_miss : NoProduct(probe, anchor, match.scores);
}

Expr Scored(Formula& f, Expr x, Expr product) {
  return f.Replace(x, {{product, f.Score(f[product].type, f[product].vars)}});
}

bool MatchAttentionOp(Probe& probe, SoftmaxMatch& match) {
  const Node& node = probe.region.nodes[probe.root];
  const Attention& op = *node.As<Attention>();
  const auto is_plain = [](AttentionInput input) {
    return input == AttentionInput::kBias || input == AttentionInput::kMask ||
           input == AttentionInput::kSinks;
  };
  const Shape& k = probe.region.type(node.operands[1]).shape;
  if (!op.program.empty() || op.log_sum_exp || op.latent ||
      !std::ranges::all_of(op.inputs, is_plain) || ElementCount(k) == 0 ||
      node.types[0].dtype == DType::kF64)
    return false;
  IndexSpace& space = probe.space;
  Operands& operands = match.operands;
  const std::vector<Affine> at = probe.AtRoot(operands.result).index;
  operands.keys = space.Axis(probe.root, kMaxRank, k[2]);
  operands.features = space.Axis(probe.root, kMaxRank + 1, k[3]);
  operands.rows = operands.result[2];
  operands.product_type = node.types[0].dtype;
  const Affine key = space.Position(operands.keys);
  const Affine feature = space.Position(operands.features);
  const bool grouped = op.head_order == HeadOrder::kGrouped;
  const auto head = space.Divide(
      at[1], grouped ? FloorDiv(node.types[0].shape[1], k[1]) : k[1]);
  if (!head) return false;
  const Affine& kv_head = grouped ? head->first : head->second;
  const std::array<std::vector<Affine>, 3> indices = {
      {{at[0], at[1], at[2], feature},
       {at[0], kv_head, key, feature},
       {at[0], kv_head, key, at[3]}}};
  const std::array sources = {&operands.query, &operands.key, &operands.value};
  for (size_t i = 0; i < sources.size(); ++i) {
    const std::optional<Source> source =
        probe.explorer.Trace({node.operands[i], indices[i]},
                             i < 2 ? Scales::kCollect : Scales::kStop);
    if (!source) return false;
    *sources[i] = *source;
  }
  match.scores = ScoresOf(probe, op, {at[0], at[1], at[2], key},
                          k[2] - node.types[0].shape[2]);
  match.empty_row = op.empty_row;
  const Value* sinks = op.Find(AttentionInput::kSinks, node.operands);
  if (sinks != nullptr) match.sink = probe.lifter.Lift({*sinks, {at[1]}});
  const bool repeats =
      (kv_head.vars() & ~operands.key.vars() & ~operands.value.vars()) != 0;
  return repeats || op.inputs.size() > (sinks != nullptr ? 1 : 0);
}

}  // namespace graft::recognition

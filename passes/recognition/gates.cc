// Reads what the graph does to the weights once it has them: guards against
// rows without a visible key, masks and factors.
#include <algorithm>

#include "graft/passes/recognition/visibility.h"
#include "graft/passes/recognition/weights.h"

namespace graft::recognition {
namespace {

// A row's scores, or some of them, at any of their columns.
struct ScoreRow {
  Expr scores = 0;
  Vars keys;
};

class GateReader {
 public:
  GateReader(Probe& probe, const WeightsPath& path, Company company,
             Weights& weights)
      : p_(probe),
        f_(probe.f),
        path_(path),
        company_(company),
        w_(weights),
        total_(weights.denominator.total),
        match_(weights.match) {}

  Miss Run() {
    Factors& factors = w_.factors;
    const auto by_key = [&] {
      return std::tuple(match_.on_values, match_.on_pairs, match_.pair_mask);
    };
    const auto summed = by_key();
    const auto is_shared = [&](Expr mask) {
      return std::ranges::count(w_.shared_masks, mask) > 0;
    };
    for (const Guard& guard : factors.guards) {
      // Before the division, a zero still meets a total that is NaN.
      if (IsNormalised(guard.kept)) {
        ReadGuard(guard);
      } else {
        factors.masks.push_back(guard.keep);
      }
    }
    for (const Expr mask : factors.masks) {
      if (is_shared(mask) || (UsesKey(mask) && RepeatsScoreMask(mask, false)))
        continue;
      for (const Expr part : f_.Conjuncts(mask)) Multiply(part, Fn::kMul);
    }
    for (const Expr factor : factors.above) Multiply(factor, Fn::kMul);
    for (const Expr divisor : factors.below) Multiply(divisor, Fn::kDiv);
    Multiply(f_.Number(DType::kF32, factors.gain), Fn::kMul);
    if (match_.renormaliser && by_key() != summed) {
      return p_.Stop(Reason::kNormalisation, p_.Origin(*total_),
                     "the weights have factors or masks that their sum lacks",
                     "apply those before the sum is taken");
    }
    return CheckPairFactor();
  }

 private:
  const Vars& keys() const { return match_.operands.keys; }
  bool UsesKey(Expr x) const { return (f_[x].vars & SetOf(keys())) != 0; }
  // Whether the weights are a softmax of the scores.
  bool normalises() const {
    return !w_.denominator.segments.empty() && !match_.renormaliser;
  }
  Expr WithScore(Expr x) { return w_.product ? Scored(f_, x, *w_.product) : x; }

  bool IsNormalised(Expr x) {
    const Factors factors = Factorise(f_, x);
    std::vector<Expr> held = f_.TermsOf(x);
    held.insert(held.end(), factors.above.begin(), factors.above.end());
    held.insert(held.end(), factors.below.begin(), factors.below.end());
    return std::ranges::count(held, w_.numerator) > 0 &&
           (!total_ || std::ranges::count(held, *total_) > 0);
  }

  bool GuardsAgainstNan(const Guard& guard) {
    const Term& test = f_[f_.Not(guard.keep)];
    if (!test.Is(Fn::kIsNan) || f_.Bare(test.of[0]) != f_.Bare(guard.kept))
      return false;
    const Factors tested = Factorise(f_, guard.kept);
    return tested.above == std::vector{w_.numerator} &&
           tested.below.size() == (total_ ? 1 : 0);
  }

  // Values that a reduction's operand has at hidden keys and at visible ones.
  // The second may be ordinary, and then stands for all such values.
  std::optional<std::pair<Expr, Expr>> HiddenAndVisible(Expr scores,
                                                        Expr operand) {
    if (f_.Bare(operand) == scores)
      return std::pair(f_.Number(f_[operand].type, -kInfinity), operand);
    for (const Expr x : f_.TermsOf(operand)) {
      const Term& term = f_[x];
      if (term.Is(Fn::kEq) && f_.Bare(term.of[0]) == scores &&
          f_.AsNumber(term.of[1]) == -kInfinity)
        return std::pair(f_.Assume(operand, x), f_.Assume(operand, f_.Not(x)));
    }
    // Ordinary scores are never hidden, so any value stands for that case.
    if (f_[operand].cases == 1 && f_.IsOrdinary(scores))
      return std::pair(f_.Number(f_[operand].type, 0), operand);
    const Masks masks = PeelMasks(f_, scores);
    if (masks.hard.empty() || !masks.soft.empty() ||
        !f_.IsOrdinary(masks.shown))
      return std::nullopt;
    const Expr hidden = f_.Assume(operand, f_.Not(masks.hard[0]));
    Expr visible = operand;
    for (const Expr condition : masks.hard) {
      if (f_.Assume(visible, f_.Not(condition)) != hidden) return std::nullopt;
      visible = f_.Assume(visible, condition);
    }
    if (!f_.IsOrdinary(visible)) return std::nullopt;
    return std::pair(hidden, visible);
  }

  // Whether `keep` fails for just the rows whose scores are all -inf.
  bool TestsForEmptyRow(Expr keep, const ScoreRow& row) {
    return std::ranges::any_of(f_.TermsOf(keep), [&](Expr x) {
      const Node* node = p_.ReadNode(x);
      const bool most = node != nullptr && IsReduction(*node, Reduction::kMax);
      if (node == nullptr || (!most && !IsReduction(*node, Reduction::kMin)) ||
          !p_.RunsOver(*node, p_.space.Extent(row.keys)))
        return false;
      const auto values = HiddenAndVisible(
          f_.Bare(row.scores),
          WithScore(p_.LiftInside(x, p_.space.Position(row.keys))));
      if (!values) return false;
      const auto [hidden, visible] = *values;
      const auto gives = [&](Expr value) {
        return f_.AsNumber(f_.Replace(keep, {{x, value}}));
      };
      if (f_[visible].cases != 1) {
        const Term& test = f_[f_.Not(keep)];
        return most && f_.AsNumber(hidden) == -kInfinity && test.Is(Fn::kEq) &&
               f_.Bare(test.of[0]) == x && gives(hidden) == 0.0;
      }
      return f_.Apply(most ? Fn::kMax : Fn::kMin, {hidden, visible}) ==
                 visible &&
             gives(hidden) == 0.0 && gives(visible) == 1.0;
    });
  }

  // Of this term's keys, or of all the columns of its softmax.
  bool TestsForEmptyRow(Expr keep) {
    if (TestsForEmptyRow(keep, {given_scores_, keys()})) return true;
    const Denominator& all = w_.denominator;
    if (all.segments.size() != 1 || all.sink || w_.LeavesOut(p_.space, 0))
      return false;
    const Vars columns = p_.InnerAxis(f_[all.segments[0].read].tensor.node);
    const std::optional<Expr> logit =
        LogitAt(p_, all, all.segments[0], p_.space.Position(columns));
    return logit && TestsForEmptyRow(keep, {*logit, columns});
  }

  // A mask that the scores have had already changes only the rows that it
  // empties. `removes_nan` tells a guard from a multiplication.
  bool RepeatsScoreMask(Expr mask, bool removes_nan) {
    if (company_ == Company::kShared || !normalises()) return false;
    const std::optional<double> fill =
        f_.AsNumber(f_.Assume(match_.scores, f_.Not(mask)));
    const Expr shown = f_.Assume(match_.scores, mask);
    if (!fill || !Swamps(*fill, f_[f_.Bare(match_.scores)].type) ||
        !f_.IsOrdinary(shown))
      return false;
    match_.scores = f_.Where(mask, shown, -kInfinity);
    const bool was_finite = *fill != -kInfinity && !match_.underflows;
    if (match_.empty_row == EmptyRow::kNan && (removes_nan || was_finite))
      match_.empty_row = EmptyRow::kZero;
    return true;
  }

  Gate& GateFor(Expr x) {
    if (!UsesKey(x)) return match_.on_output;
    const Operands& operands = match_.operands;
    const VarSet queries = SetOf(operands.rows) & ~operands.key.vars();
    return (f_[x].vars & queries) == 0 ? match_.on_values : match_.on_pairs;
  }

  void Multiply(Expr x, Fn fn) {
    Gate& gate = GateFor(x);
    if (&gate == &match_.on_pairs && f_[x].type == DType::kBool) {
      match_.pair_mask = f_.Apply(Fn::kAnd, {match_.pair_mask, x});
    } else {
      gate.factor = f_.Apply(fn, {gate.factor, f_.CastTo(x, DType::kF32)});
    }
  }

  void ReadGuard(const Guard& guard) {
    if (normalises() && GuardsAgainstNan(guard)) {
      match_.empty_row = EmptyRow::kGuarded;
    } else if (normalises() && !UsesKey(guard.keep) &&
               TestsForEmptyRow(guard.keep)) {
      // A sink alone gives zero too.
      if (match_.empty_row == EmptyRow::kNan)
        match_.empty_row = EmptyRow::kZero;
    } else if (!UsesKey(guard.keep) || !RepeatsScoreMask(guard.keep, true)) {
      for (const Expr part : f_.Conjuncts(guard.keep)) {
        Gate& gate = GateFor(part);
        gate.keep = f_.Apply(Fn::kAnd, {gate.keep, part});
      }
    }
  }

  // Weights that meet another product, or the probabilities themselves, are a
  // gated layer. That product would be built in any case.
  Miss CheckPairFactor() {
    const Gate& gate = match_.on_pairs;
    for (const Expr whole : {gate.factor, gate.keep, match_.pair_mask}) {
      for (const Expr x : f_.TermsOf(whole)) {
        const Node* node = p_.ReadNode(x);
        if (node == nullptr || (!node->Is<MatMul>() && !node->Is<Softmax>()))
          continue;
        return p_.Stop(Reason::kNoContraction, Meeting(whole),
                       "each weight gets a factor or a mask that comes from a "
                       "product or a softmax",
                       "apply it to the scores instead");
      }
    }
    return std::nullopt;
  }

  // The node that brings `x` and the probabilities together.
  int Meeting(Expr x) {
    int first = path_.product;
    for (const int id : path_.reached) {
      for (const Value operand : p_.region.nodes[id].operands) {
        if (id != path_.anchor &&
            std::ranges::count(f_.Homes(x), operand, &Element::value) > 0)
          first = std::min(first, id);
      }
    }
    return first;
  }

  Probe& p_;
  Formula& f_;
  const WeightsPath& path_;
  Company company_;
  Weights& w_;
  const std::optional<Expr>& total_;
  SoftmaxMatch& match_;
  const Expr given_scores_ = match_.scores;
};

}  // namespace

Miss ReadGates(Probe& probe, const WeightsPath& path, Company company,
               Weights& weights) {
  return GateReader(probe, path, company, weights).Run();
}

}  // namespace graft::recognition

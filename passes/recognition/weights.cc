// Proves that the weights on the values are a normalised exponential. Whatever
// sums or takes a maximum is opened at the key's own variables, and must give
// the very term that the weights hold.
#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/passes/recognition/factors.h"
#include "graft/passes/recognition/softmax_match.h"
#include "graft/passes/recognition/visibility.h"

namespace graft::recognition {
namespace {

// With the maximum subtracted a sum is at least 1, so this much more is lost in
// the rounding of its terms.
constexpr double kNegligible = 1.1e-6;

// One logit of a row, and where it is along the normalised axis.
struct Column {
  Affine place;
  Expr logit = 0;
};

class WeightsMatcher {
 public:
  WeightsMatcher(Probe& probe, const WeightsPath& path, SoftmaxMatch& match)
      : p_(probe), f_(probe.f), path_(path), match_(match) {}

  Miss Run() {
    if (Miss miss = OpenValueProduct()) return miss;
    if (Miss miss = FindExponential()) return miss;
    FindTotal();
    if (Miss miss = is_softmax() ? ReadSoftmax() : ReadExponential())
      return miss;
    if (Miss miss = MatchProduct(p_, path_.anchor, match_, product_))
      return miss;
    match_.scores = Scored(match_.scores);
    for (const Expr mask : shared_masks_)
      match_.scores = f_.Where(Scored(mask), match_.scores, -kInfinity);
    return ReadGates();
  }

 private:
  const Vars& keys() const { return match_.operands.keys; }
  bool UsesKey(Expr x) const { return (f_[x].vars & SetOf(keys())) != 0; }
  bool is_softmax() const { return f_[exponential_].form == Form::kRead; }
  Expr Scored(Expr x) {
    const Expr score = f_.Score(f_[product_].type, f_[product_].vars);
    return f_.Replace(x, {{product_, score}});
  }

  const Node* ReadNode(Expr x) const {
    return f_.AsElement(x) ? &p_.region.node(f_[x].tensor) : nullptr;
  }

  Expr LiftInside(Expr read, const Affine& place) {
    return p_.lifter.Lift(p_.explorer.Open(*f_.AsElement(read), place)[0]);
  }

  Decision Interrupted(int id) const {
    const Node& node = p_.region.nodes[id];
    if (node.IsLayout()) return p_.MixedAxes(id);
    return p_.Stop(
        Reason::kNoContraction, id,
        fmt::format("the probabilities pass through {} before the values",
                    OpName(node.op)),
        "multiply them by the values directly, or by nothing but a factor for "
        "each head, query or key");
  }

  Miss OpenValueProduct() {
    Operands& operands = match_.operands;
    factors_ = Factorise(f_, p_.lifter.Lift(p_.AtRoot(operands.result)));
    const auto read = std::ranges::find_if(factors_.above, [&](Expr x) {
      return ReadNode(x) == &p_.region.nodes[path_.product];
    });
    if (read == factors_.above.end()) return Interrupted(p_.root);
    operands.keys = p_.InnerAxis(path_.product);
    key_ = p_.space.Position(keys());
    const std::optional<Summand> summand =
        p_.explorer.OpenProduct(*f_.AsElement(*read), key_);
    if (!summand) return Interrupted(path_.product);
    factors_.above.erase(read);
    const size_t weights =
        path_.reached.contains(summand->factors[0].value.node) ? 0 : 1;
    const Element& values = summand->factors[1 - weights];
    const std::optional<Source> source =
        p_.explorer.Trace(values, Scales::kStop);
    if (!source) return p_.MixedAxes(path_.product);
    operands.value = *source;
    factors_.gain *= summand->gain;
    factors_.Include(f_, p_.lifter.Lift(summand->factors[weights]));
    return std::nullopt;
  }

  Miss FindExponential() {
    const bool from_softmax = p_.region.nodes[path_.anchor].Is<Softmax>();
    const auto found = std::ranges::find_if(factors_.above, [&](Expr x) {
      if (from_softmax) return ReadNode(x) == &p_.region.nodes[path_.anchor];
      return f_[x].Is(Fn::kExp) && (UsesKey(x) || keys().empty());
    });
    if (found != factors_.above.end()) {
      exponential_ = *found;
      factors_.above.erase(found);
      return std::nullopt;
    }
    for (const Expr x : factors_.above) {
      if (path_.reached.contains(p_.Origin(x)))
        return Interrupted(p_.Origin(x));
    }
    return Interrupted(path_.product);
  }

  // The factors of what `x` sums over the keys, if that is the exponential,
  // under masks that the weights have too.
  std::optional<Factors> AsSum(Expr x) {
    const Node* node = ReadNode(x);
    if (node == nullptr || !IsProduct(*node) ||
        !p_.RunsOver(*node, p_.space.Extent(keys())))
      return std::nullopt;
    Factors summed;
    for (const Element& factor : p_.explorer.Open(*f_.AsElement(x), key_))
      summed.Include(f_, p_.lifter.Lift(factor));
    for (const Guard& guard : summed.guards) summed.masks.push_back(guard.keep);
    const auto on_weights = [&](Expr mask) {
      return std::ranges::count(factors_.masks, mask) +
                 std::ranges::count(factors_.guards, mask, &Guard::keep) >
             0;
    };
    if (summed.above != std::vector{exponential_} || !summed.below.empty() ||
        summed.gain != 1 || !std::ranges::all_of(summed.masks, on_weights))
      return std::nullopt;
    return summed;
  }

  void FindTotal() {
    for (const Expr divisor : factors_.below) {
      if (UsesKey(divisor)) continue;
      const Term& term = f_[divisor];
      const bool two = term.Is(Fn::kAdd) || term.Is(Fn::kMax);
      for (size_t side = 0; side < (two ? 2 : 1); ++side) {
        const std::optional<Factors> sum =
            AsSum(f_.Bare(two ? term.of[side] : divisor));
        if (!sum) continue;
        total_ = divisor;
        if (two) surplus_ = f_.Bare(term.of[1 - side]);
        shared_masks_ = sum->masks;
        factors_.below.erase(std::ranges::find(factors_.below, *total_));
        return;
      }
    }
  }

  bool IsMaximumOf(Expr x, const std::vector<Column>& columns,
                   const Dim& extent) {
    const Node* node = ReadNode(x);
    return node != nullptr && IsReduction(*node, Reduction::kMax) &&
           !UsesKey(x) && p_.RunsOver(*node, extent) &&
           std::ranges::all_of(columns, [&](const Column& column) {
             return f_.Bare(LiftInside(x, column.place)) ==
                    f_.Bare(column.logit);
           });
  }

  // Takes `logit - shift` apart in all columns, if the shift is the same.
  std::optional<Expr> SplitShift(std::vector<Column>& columns) const {
    std::optional<Expr> shift;
    for (Column& column : columns) {
      const Term& term = f_[f_.Bare(column.logit)];
      if (!term.Is(Fn::kSub) || shift.value_or(term.of[1]) != term.of[1])
        return std::nullopt;
      shift = term.of[1];
      column.logit = term.of[0];
    }
    return f_.Bare(*shift);
  }

  Miss ReadSoftmax() {
    const Node& node = p_.region.nodes[path_.anchor];
    Element others = *f_.AsElement(exponential_);
    const Affine place =
        std::exchange(others.index[node.As<Softmax>()->axis], {});
    const Dim length = p_.space.Extent(keys());
    const Dim extent = p_.space.Known(InnerExtent(p_.region, node));
    if (place.vars() != SetOf(keys()) || (others.vars() & place.vars()) != 0 ||
        !p_.space.Digits({0, place.steps}, length)) {
      return p_.Stop(
          Reason::kSoftmaxAxis, path_.anchor,
          "the softmax is not over the axis that the values are summed over",
          "normalise over the keys");
    }
    std::vector<Column> columns = {{place, LiftInside(exponential_, place)}};
    if (extent == length + 1 && (place.offset == 0 || place.offset == 1)) {
      const Affine spare{place.offset == 0 ? length : 0};
      columns.push_back({spare, LiftInside(exponential_, spare)});
    } else if (extent != length || place.offset != 0) {
      return p_.Stop(
          Reason::kSoftmaxAxis, path_.anchor,
          fmt::format("the softmax is over {} columns, but there are {} values",
                      extent.ToString(), length.ToString()),
          "give each column a value, except for at most one sink");
    }
    if (total_ && (surplus_ || columns.size() > 1))
      return Unnormalised(*total_);
    std::vector<Column> unshifted = columns;
    if (const std::optional<Expr> shift = SplitShift(unshifted);
        shift && IsMaximumOf(*shift, unshifted, extent))
      columns = unshifted;
    match_.scores = columns[0].logit;
    if (columns.size() > 1) match_.sink = columns[1].logit;
    return std::nullopt;
  }

  Decision Unnormalised(Expr x) {
    return p_.Stop(
        Reason::kNormalisation, p_.Origin(x),
        "the exponentials are not divided by their own sum over the keys",
        "subtract the row's maximum or nothing, and add nothing to the sum but "
        "the exponential of a sink");
  }

  // The sink whose exponential is the surplus.
  std::optional<Expr> SinkOfSurplus(std::optional<Expr> shift) {
    const Term& term = f_[*surplus_];
    if (!f_[*total_].Is(Fn::kAdd)) return std::nullopt;
    if (!shift && f_.AsNumber(*surplus_).value_or(0) > 0)
      return f_.Number(DType::kF32, std::log(term.number));
    if (!term.Is(Fn::kExp)) return std::nullopt;
    if (!shift) return term.of[0];
    const Term& power = f_[f_.Bare(term.of[0])];
    if ((!power.Is(Fn::kSub) && !power.Is(Fn::kNeg)) ||
        f_.Bare(power.of.back()) != *shift)
      return std::nullopt;
    return power.Is(Fn::kSub) ? power.of[0] : f_.Number(DType::kF32, 0);
  }

  // Any shift cancels. But to keep what a row without a visible key gives, it
  // must be the row's maximum, at most with a stand-in for an infinite one.
  bool KeepsFiniteMaximum(Expr shift, Expr maximum) {
    const DType type = f_[maximum].type;
    const double lowest = type == DType::kF16 ? -65504 : -0x1.FEp127;
    return std::ranges::all_of(
        std::array{lowest, -1.0, 1.0, -lowest}, [&](double x) {
          const Expr number = f_.Number(type, x);
          return f_.AsNumber(f_.Replace(shift, {{maximum, number}})) == x;
        });
  }

  Miss ReadExponential() {
    if (!total_) return Unnormalised(exponential_);
    match_.scores = f_[exponential_].of[0];
    std::vector<Column> row = {{key_, match_.scores}};
    std::optional<Expr> shift = SplitShift(row);
    std::optional<Expr> maximum;
    for (const Expr x : shift ? f_.TermsOf(*shift) : std::vector<Expr>{}) {
      if (!UsesKey(*shift) && IsMaximumOf(x, row, p_.space.Extent(keys())))
        maximum = x;
    }
    match_.underflows = !maximum;
    if (maximum) match_.scores = row[0].logit;
    if (!maximum) shift.reset();
    if (!surplus_) {
      return !shift || KeepsFiniteMaximum(*shift, *maximum)
                 ? Miss()
                 : Unnormalised(*shift);
    }
    if (const double epsilon = f_.AsNumber(*surplus_).value_or(-1);
        shift && shift == maximum && shared_masks_.empty() && epsilon >= 0 &&
        epsilon < kNegligible)
      return std::nullopt;
    match_.sink = SinkOfSurplus(shift);
    if (!match_.sink) return Unnormalised(*total_);
    match_.underflows = false;
    const auto is_joint_maximum = [&] {
      const Expr sink = f_.CastTo(*match_.sink, f_[*maximum].type);
      return *shift == f_.Apply(Fn::kMax, {*maximum, sink}) ||
             (shift == maximum && f_.IsOrdinary(match_.scores));
    };
    return !shift || is_joint_maximum() ? Miss() : Unnormalised(*shift);
  }

  bool IsNormalised(Expr x) {
    const Factors factors = Factorise(f_, x);
    return std::ranges::count(factors.above, exponential_) > 0 &&
           (!total_ || std::ranges::count(factors.below, *total_) > 0);
  }

  bool GuardsAgainstNan(const Guard& guard) {
    const Term& test = f_[f_.Not(guard.keep)];
    if (!test.Is(Fn::kIsNan) || f_.Bare(test.of[0]) != f_.Bare(guard.kept))
      return false;
    const Factors tested = Factorise(f_, guard.kept);
    return tested.above.size() == 1 && tested.below.size() == (total_ ? 1 : 0);
  }

  // Values that a reduction's operand has at hidden keys and at visible ones.
  // The second may be ordinary, and then stands for all such values.
  std::optional<std::pair<Expr, Expr>> HiddenAndVisible(Expr operand) {
    const Expr scores = f_.Bare(match_.scores);
    if (f_.Bare(operand) == scores)
      return std::pair(f_.Number(f_[operand].type, -kInfinity), operand);
    for (const Expr x : f_.TermsOf(operand)) {
      const Term& term = f_[x];
      if (term.Is(Fn::kEq) && f_.Bare(term.of[0]) == scores &&
          f_.AsNumber(term.of[1]) == -kInfinity)
        return std::pair(f_.Assume(operand, x), f_.Assume(operand, f_.Not(x)));
    }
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
  bool TestsForEmptyRow(Expr keep) {
    return std::ranges::any_of(f_.TermsOf(keep), [&](Expr x) {
      const Node* node = ReadNode(x);
      const bool most = node != nullptr && IsReduction(*node, Reduction::kMax);
      if (node == nullptr || (!most && !IsReduction(*node, Reduction::kMin)) ||
          !p_.RunsOver(*node, p_.space.Extent(keys())))
        return false;
      const auto values = HiddenAndVisible(Scored(LiftInside(x, key_)));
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

  // A mask that the scores have had already changes only the rows that it
  // empties. `removes_nan` tells a guard from a multiplication.
  bool RepeatsScoreMask(Expr mask, bool removes_nan) {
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

  // Null for what varies with both query and key.
  Gate* GateFor(Expr x) {
    if (!UsesKey(x)) return &match_.on_output;
    const Operands& operands = match_.operands;
    const VarSet queries = SetOf(operands.rows) & ~operands.key.vars();
    return (f_[x].vars & queries) == 0 ? &match_.on_values : nullptr;
  }

  Decision ReweighsPairs(Expr x) {
    // The node that brings `x` and the probabilities together.
    int blamed = path_.product;
    for (const int id : path_.reached) {
      for (const Value operand : p_.region.nodes[id].operands) {
        for (const Expr spelt :
             {x, f_[x].type == DType::kBool ? f_.Not(x) : x}) {
          if (std::ranges::count(f_.Homes(spelt), operand, &Element::value) > 0)
            blamed = std::min(blamed, id);
        }
      }
    }
    return p_.Stop(
        Reason::kNoContraction, blamed,
        "after the softmax, each pair of query and key gets a factor "
        "or a mask of its own",
        "mask the scores with -inf instead, and export in eval mode "
        "to drop dropout");
  }

  Miss Multiply(Expr x, Fn fn) {
    Gate* gate = GateFor(x);
    if (gate == nullptr) return ReweighsPairs(x);
    gate->factor = f_.Apply(fn, {gate->factor, f_.CastTo(x, DType::kF32)});
    return std::nullopt;
  }

  Miss ReadGuard(const Guard& guard) {
    if (GuardsAgainstNan(guard)) {
      match_.empty_row = EmptyRow::kGuarded;
    } else if (!UsesKey(guard.keep) && TestsForEmptyRow(guard.keep)) {
      // A sink alone gives zero too.
      if (match_.empty_row == EmptyRow::kNan)
        match_.empty_row = EmptyRow::kZero;
    } else if (!UsesKey(guard.keep) || !RepeatsScoreMask(guard.keep, true)) {
      Gate* gate = GateFor(guard.keep);
      if (gate == nullptr) return ReweighsPairs(guard.keep);
      gate->keep = f_.Apply(Fn::kAnd, {gate->keep, guard.keep});
    }
    return std::nullopt;
  }

  // What is left of the weights' factors.
  Miss ReadGates() {
    const auto is_shared = [&](Expr mask) {
      return std::ranges::count(shared_masks_, mask) > 0;
    };
    for (const Guard& guard : factors_.guards) {
      if (is_shared(guard.keep) && !IsNormalised(guard.kept)) continue;
      // Before the division, a zero still meets a total that is NaN.
      if (!IsNormalised(guard.kept)) {
        factors_.masks.push_back(guard.keep);
      } else if (Miss miss = ReadGuard(guard)) {
        return miss;
      }
    }
    for (const Expr mask : factors_.masks) {
      if (is_shared(mask) || (UsesKey(mask) && RepeatsScoreMask(mask, false)))
        continue;
      if (Miss miss = Multiply(mask, Fn::kMul)) return miss;
    }
    for (const Expr factor : factors_.above) {
      if (Miss miss = Multiply(factor, Fn::kMul)) return miss;
    }
    for (const Expr divisor : factors_.below) {
      if (Miss miss = Multiply(divisor, Fn::kDiv)) return miss;
    }
    return Multiply(f_.Number(DType::kF32, factors_.gain), Fn::kMul);
  }

  Probe& p_;
  Formula& f_;
  const WeightsPath& path_;
  SoftmaxMatch& match_;
  Affine key_;
  // Of one weight. Those that are understood are taken out.
  Factors factors_;
  Expr exponential_ = 0;  // An exp, or a read of a softmax.
  std::optional<Expr> total_;
  std::optional<Expr> surplus_;     // What the total holds beside the sum.
  std::vector<Expr> shared_masks_;  // On the weights and inside the total.
  Expr product_ = 0;
};

}  // namespace

Miss MatchSoftmax(Probe& probe, const WeightsPath& path, SoftmaxMatch& match) {
  return WeightsMatcher(probe, path, match).Run();
}

}  // namespace graft::recognition

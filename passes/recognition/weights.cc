// Proves that the weights on the values are a normalised exponential. Whatever
// sums or takes a maximum is opened at the key's own variables, and must give
// the very term that the weights hold.
#include "graft/passes/recognition/weights.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "graft/ir/support/status.h"

namespace graft::recognition {
namespace {

// With the maximum subtracted a sum is at least 1, so this much more is lost in
// the rounding of its terms.
constexpr double kNegligible = 1.1e-6;
constexpr size_t kMaxSegments = 8;

// One logit of a row, and where it is along the normalised axis.
struct Column {
  Affine place;
  Expr logit = 0;
};

// Of a function like the sigmoid, however it is spelled.
bool IsSquashed(Formula& f, Expr x) {
  // First, since the bounds of a stack of experts cost a read of all of it.
  if (std::ranges::none_of(f.TermsOf(x),
                           [&](Expr at) { return IsExponential(f[at]); }))
    return false;
  const Interval range = f.Bounds(x);
  return range.min >= 0 && std::isfinite(range.max);
}

// Takes one `x` out of `terms`, if there is one.
bool Remove(std::vector<Expr>& terms, Expr x) {
  const auto found = std::ranges::find(terms, x);
  if (found == terms.end()) return false;
  terms.erase(found);
  return true;
}

// The operands of nested applications of `fn`.
std::vector<Expr> Leaves(const Formula& f, Expr x, Fn fn) {
  std::vector<Expr> leaves = {f.Bare(x)};
  for (size_t i = 0; i < leaves.size() && leaves.size() <= kMaxSegments;) {
    const Term& term = f[leaves[i]];
    if (!term.Is(fn)) {
      ++i;
      continue;
    }
    leaves[i] = f.Bare(term.of[0]);
    leaves.push_back(f.Bare(term.of[1]));
  }
  std::ranges::sort(leaves);
  return leaves;
}

class WeightsReader {
 public:
  WeightsReader(Probe& probe, Weights& weights)
      : p_(probe),
        f_(probe.f),
        w_(weights),
        d_(weights.denominator),
        match_(weights.match) {}

  Miss Run() {
    FindTotal();
    Miss miss = IsSoftmaxRead(p_, w_.numerator) ? ReadSoftmax()
                : f_[w_.numerator].Is(Fn::kExp) ? ReadExponential()
                                                : ReadSquashed();
    if (miss || match_.renormaliser) return miss;
    for (const Expr mask : w_.shared_masks)
      match_.scores = f_.Where(mask, match_.scores, -kInfinity);
    return std::nullopt;
  }

 private:
  const Vars& keys() const { return match_.operands.keys; }
  bool UsesKey(Expr x) const { return (f_[x].vars & SetOf(keys())) != 0; }

  // Any column of a segment.
  Affine Anywhere(const Segment& segment) {
    return w_.segment && &segment == &d_.segments[*w_.segment] &&
                   segment.extent == length_
               ? key_
               : p_.space.Position(p_.InnerAxis(f_[segment.read].tensor.node));
  }

  // Where the keys may start in a sum: at 0, or where a tensor has them.
  std::vector<Dim> PossibleStarts() {
    std::vector<Dim> starts = {0};
    for (const Element& home : f_.Homes(w_.numerator)) {
      for (const Affine& along : home.index) {
        if (along.steps == key_.steps) starts.push_back(along.offset);
      }
    }
    return starts;
  }

  // Whether the segment sums the numerator, under masks that the weights have
  // too.
  bool Locate(const Segment& segment) {
    const auto on_weights = [&](Expr mask) {
      return std::ranges::count(w_.factors.masks, mask) +
                 std::ranges::count(w_.factors.guards, mask, &Guard::keep) >
             0;
    };
    for (const Dim& start : PossibleStarts()) {
      if (!p_.space.Within(key_ + start, segment.extent)) continue;
      summed_ = OpenSum(p_, segment.read, key_ + start);
      if (!Remove(summed_.above, w_.numerator) || !summed_.below.empty() ||
          summed_.gain != 1 ||
          !std::ranges::all_of(summed_.masks, on_weights) ||
          (!summed_.above.empty() && !IsSoftmaxRead(p_, w_.numerator)))
        continue;
      w_.start = start;
      w_.shared_masks = summed_.masks;
      return true;
    }
    return false;
  }

  // Sums, one of which has the numerator, and at most one other term.
  bool IsTotal(Expr divisor) {
    const Fn fn = f_[divisor].Is(Fn::kMax) ? Fn::kMax : Fn::kAdd;
    std::vector<Segment> sums;
    std::vector<Expr> others;
    for (const Expr leaf : Leaves(f_, divisor, fn)) {
      const Node* node = p_.ReadNode(leaf);
      if (node == nullptr || !IsProduct(*node) ||
          !p_.explorer.IsOpen({f_[leaf].tensor})) {
        others.push_back(leaf);
      } else if (const Dim& extent = InnerExtent(p_.region, *node);
                 extent != 0) {
        sums.push_back({leaf, p_.space.Known(extent)});
      }
    }
    if (others.size() > 1 || sums.empty() || sums.size() > kMaxSegments ||
        (fn == Fn::kMax && sums.size() > 1))
      return false;
    for (size_t i = 0; i < sums.size() && !w_.segment; ++i) {
      if (Locate(sums[i])) w_.segment = i;
    }
    if (!w_.segment && others != std::vector{w_.numerator}) return false;
    d_.segments = sums;
    if (!others.empty()) surplus_ = others[0];
    return true;
  }

  void FindTotal() {
    std::vector<Expr>& below = w_.factors.below;
    const auto found = std::ranges::find_if(
        below, [&](Expr x) { return !UsesKey(x) && IsTotal(x); });
    if (found == below.end()) return;
    d_.total = *found;
    below.erase(found);
  }

  bool IsMaximumOf(Expr x, const std::vector<Column>& columns,
                   const Dim& extent) {
    const Node* node = p_.ReadNode(x);
    return node != nullptr && IsReduction(*node, Reduction::kMax) &&
           !UsesKey(x) && p_.RunsOver(*node, extent) &&
           std::ranges::all_of(columns, [&](const Column& column) {
             return f_.Bare(p_.LiftInside(x, column.place)) ==
                    f_.Bare(column.logit);
           });
  }

  // Takes `logit - shift` apart in all columns, if the shift is the same.
  std::optional<Expr> SplitShift(std::vector<Column>& columns) const {
    std::optional<Expr> shift;
    for (Column& column : columns) {
      const Term& term = f_[f_.Bare(column.logit)];
      if (!term.Is(Fn::kSub) ||
          shift.value_or(f_.Bare(term.of[1])) != f_.Bare(term.of[1]) ||
          (f_[term.of[1]].vars & column.place.vars()) != 0)
        return std::nullopt;
      shift = f_.Bare(term.of[1]);
      column.logit = term.of[0];
    }
    return shift;
  }

  // Columns that stand for all of a softmax op's.
  std::vector<Column> ColumnsOfSoftmax() {
    std::vector<Affine> places = {key_ + w_.start};
    if (w_.LeavesOut(p_.space, 1) && (w_.start == 0 || w_.start == 1)) {
      places.push_back({w_.start == 0 ? length_ : 0});
    } else {
      places = {Anywhere(d_.segments[0])};
    }
    std::vector<Column> columns;
    columns.reserve(places.size());
    for (const Affine& place : places)
      columns.push_back({place, p_.LiftInside(w_.numerator, place)});
    return columns;
  }

  // Probabilities that are masked and divided by their new sum are the softmax
  // of masked scores. Factors or an epsilon make that a step of its own.
  bool ReadRenormaliser() {
    if (!surplus_ && summed_.above.empty()) return true;
    const std::optional<double> epsilon = surplus_ ? f_.AsNumber(*surplus_) : 0;
    if (!epsilon) return false;
    match_.renormaliser = {f_[*d_.total].Is(Fn::kMax) ? Fn::kMax : Fn::kAdd,
                           *epsilon};
    Gate& gate = match_.on_pairs;
    for (const Expr x : summed_.above) {
      if (!Remove(w_.factors.above, x)) return false;
      gate.factor =
          f_.Apply(Fn::kMul, {gate.factor, f_.CastTo(x, DType::kF32)});
    }
    for (const Expr mask : summed_.masks) {
      const bool selects =
          std::ranges::count(summed_.guards, mask, &Guard::keep) > 0 &&
          std::ranges::count(w_.factors.masks, mask) == 0;
      Expr& all = selects ? gate.keep : match_.pair_mask;
      all = f_.Apply(Fn::kAnd, {all, mask});
    }
    return true;
  }

  Miss ReadSoftmax() {
    const Node& node = *p_.ReadNode(w_.numerator);
    Element row = *f_.AsElement(w_.numerator);
    const Affine place = std::exchange(row.index[node.As<Softmax>()->axis], {});
    const Dim extent = p_.space.Known(InnerExtent(p_.region, node));
    if (place.vars() != SetOf(keys()) || (row.vars() & place.vars()) != 0 ||
        !p_.space.Digits({0, place.steps}, length_)) {
      return p_.Stop(
          Reason::kSoftmaxAxis, row.value.node,
          "the softmax is not over the axis that the values are summed over",
          "normalise over the keys");
    }
    if (d_.total && (!w_.LeavesOut(p_.space, 0) || extent != length_ ||
                     !ReadRenormaliser()))
      return Unnormalised(*d_.total);
    d_.segments = {{f_.Read(row), extent}};
    w_.segment = 0;
    w_.start = place.offset;
    key_ = {0, place.steps};
    std::vector<Column> columns = ColumnsOfSoftmax();
    if (const std::optional<Expr> shift = SplitShift(columns);
        shift && IsMaximumOf(*shift, columns, extent))
      d_.shift = shift;
    match_.scores = *LogitAt(p_, d_, d_.segments[0], place);
    return std::nullopt;
  }

  Decision Unnormalised(Expr x) const {
    return p_.Stop(
        Reason::kNormalisation, p_.Origin(x),
        "the exponentials are not divided by their own sum over the keys",
        "subtract the row's maximum or nothing, and add nothing to the sum but "
        "the exponential of a sink");
  }

  // The logarithm of such a weight serves as its score.
  Miss ReadSquashed() {
    if (d_.total && (surplus_ || !w_.LeavesOut(p_.space, 0)))
      return Unnormalised(*d_.total);
    match_.scores = f_.Apply(
        Fn::kLog, {f_.CastTo(w_.numerator, AtLeastF32(f_[w_.numerator].type))});
    return std::nullopt;
  }

  // The sink whose exponential is the surplus.
  std::optional<Expr> SinkOfSurplus() {
    const Term& term = f_[*surplus_];
    if (!f_[*d_.total].Is(Fn::kAdd)) return std::nullopt;
    if (!d_.shift && f_.AsNumber(*surplus_).value_or(0) > 0)
      return f_.Number(DType::kF32, std::log(term.number));
    if (!term.Is(Fn::kExp)) return std::nullopt;
    if (!d_.shift) return term.of[0];
    const Term& power = f_[f_.Bare(term.of[0])];
    if ((!power.Is(Fn::kSub) && !power.Is(Fn::kNeg)) ||
        f_.Bare(power.of.back()) != *d_.shift)
      return std::nullopt;
    return power.Is(Fn::kSub) ? power.of[0] : f_.Number(DType::kF32, 0);
  }

  // Any shift cancels. But to keep what a row without a visible key gives, it
  // must be the row's maximum, at most with a stand-in for an infinite one.
  bool KeepsFiniteMaximum(const std::vector<Expr>& maxima) {
    for (const Expr maximum : f_.TermsOf(*d_.shift)) {
      if (Leaves(f_, maximum, Fn::kMax) != maxima) continue;
      const DType type = f_[maximum].type;
      const double lowest = type == DType::kF16 ? -65504 : -0x1.FEp127;
      return std::ranges::all_of(
          std::array{lowest, -1.0, 1.0, -lowest}, [&](double x) {
            const Expr number = f_.Number(type, x);
            return f_.AsNumber(f_.Replace(*d_.shift, {{maximum, number}})) == x;
          });
    }
    return false;
  }

  // Sets the shift, if it is made from a maximum of each segment, and returns
  // those.
  std::vector<Expr> FindMaxima(std::vector<Column> columns) {
    const std::optional<Expr> shift = SplitShift(columns);
    if (!shift) return {};
    const std::vector<Expr> terms = f_.TermsOf(*shift);
    std::vector<Expr> maxima;
    for (size_t i = 0; i < columns.size(); ++i) {
      const auto found = std::ranges::find_if(terms, [&](Expr x) {
        return IsMaximumOf(x, {columns[i]}, d_.segments[i].extent);
      });
      if (found == terms.end()) return {};
      maxima.push_back(*found);
    }
    d_.shift = shift;
    std::ranges::sort(maxima);
    return maxima;
  }

  Miss ReadExponential() {
    if (!d_.total) return Unnormalised(w_.numerator);
    std::vector<Column> columns;
    for (const Segment& segment : d_.segments) {
      const Affine place = Anywhere(segment);
      const Factors summed = OpenSum(p_, segment.read, place);
      const std::optional<Expr> exponent = ExponentOf(f_, summed);
      if (!exponent) return Unnormalised(*d_.total);
      masked_ = masked_ || !summed.masks.empty();
      columns.push_back({place, *exponent});
    }
    const std::vector<Expr> maxima = FindMaxima(columns);
    match_.underflows = !d_.shift;
    match_.scores = Unshifted(f_, f_[w_.numerator].of[0], d_.shift);
    if (surplus_) return ReadSurplus(maxima);
    return !d_.shift || KeepsFiniteMaximum(maxima) ? Miss()
                                                   : Unnormalised(*d_.shift);
  }

  Miss ReadSurplus(std::vector<Expr> maxima) {
    const std::vector<Expr> shifts =
        d_.shift ? Leaves(f_, *d_.shift, Fn::kMax) : std::vector<Expr>{};
    if (const double epsilon = f_.AsNumber(*surplus_).value_or(-1);
        d_.shift && shifts == maxima && !masked_ && epsilon >= 0 &&
        epsilon < kNegligible)
      return std::nullopt;
    d_.sink = SinkOfSurplus();
    if (!d_.sink) return Unnormalised(*d_.total);
    match_.underflows = false;
    if (!w_.segment) match_.scores = *d_.sink;
    if (!d_.shift ||
        (shifts == maxima && d_.segments.size() == 1 &&
         w_.LeavesOut(p_.space, 0) && f_.IsOrdinary(match_.scores)))
      return std::nullopt;
    std::ranges::copy(
        Leaves(f_, f_.CastTo(*d_.sink, f_[*d_.shift].type), Fn::kMax),
        std::back_inserter(maxima));
    std::ranges::sort(maxima);
    return shifts == maxima ? Miss() : Unnormalised(*d_.shift);
  }

  Probe& p_;
  Formula& f_;
  Weights& w_;
  Denominator& d_;
  SoftmaxMatch& match_;
  Affine key_ = p_.space.Position(keys());
  Dim length_ = p_.space.Extent(keys());
  Factors summed_;               // What the own sum has beside the numerator.
  std::optional<Expr> surplus_;  // What the total holds beside the sums.
  bool masked_ = false;          // A sum has masks of its own.
};

// The ways to see the factors as a numerator and a rest, the likeliest first.
std::vector<Weights> Readings(Probe& p, const WeightsPath& path,
                              const Weights& weights) {
  Formula& f = p.f;
  const Vars& keys = weights.match.operands.keys;
  std::multimap<int, Weights> ranked;
  for (const auto side : {&Factors::above, &Factors::below}) {
    for (const Expr factor : weights.factors.*side) {
      const Expr x =
          side == &Factors::above
              ? factor
              : f.Apply(Fn::kDiv, {f.Number(f[factor].type, 1), factor});
      const bool anchored = p.ReadNode(x) == &p.region.nodes[path.anchor];
      if (!anchored && !IsNumerator(p, keys, x)) continue;
      const int rank = anchored              ? 0
                       : IsSoftmaxRead(p, x) ? 1
                       : f[x].Is(Fn::kExp)   ? 2
                                             : 3;
      Weights& reading = ranked.emplace(rank, weights)->second;
      reading.numerator = x;
      Remove(reading.factors.*side, factor);
    }
  }
  std::vector<Weights> readings;
  for (auto& [rank, reading] : ranked) readings.push_back(std::move(reading));
  return readings;
}

}  // namespace

bool Weights::LeavesOut(const IndexSpace& space, int64_t count) const {
  return segment && denominator.segments.size() == 1 &&
         denominator.segments[0].extent ==
             space.Extent(match.operands.keys) + count;
}

bool IsNumerator(Probe& probe, const Vars& keys, Expr x) {
  Formula& f = probe.f;
  return (keys.empty() || (f[x].vars & SetOf(keys)) != 0) &&
         (IsSoftmaxRead(probe, x) || f[x].Is(Fn::kExp) || IsSquashed(f, x));
}

Miss ReadWeights(Probe& probe, const WeightsPath& path, Weights& weights) {
  Miss first;
  for (Weights& reading : Readings(probe, path, weights)) {
    const Miss miss = WeightsReader(probe, reading).Run();
    if (!miss) {
      weights = std::move(reading);
      return std::nullopt;
    }
    if (!first) first = miss;
    if (IsSoftmaxRead(probe, reading.numerator)) break;
  }
  if (first) return first;
  for (const Expr x : weights.factors.above) {
    if (path.reached.contains(probe.Origin(x)))
      return Interrupted(probe, probe.Origin(x));
  }
  return Interrupted(probe, path.product);
}

Decision Interrupted(const Probe& probe, int id) {
  const Node& node = probe.region.nodes[id];
  if (node.IsLayout()) return probe.MixedAxes(id);
  return probe.Stop(
      Reason::kNoContraction, id,
      fmt::format("the probabilities pass through {} before the values",
                  OpName(node.op)),
      "multiply them by the values directly, or by nothing but factors and "
      "masks");
}

}  // namespace graft::recognition

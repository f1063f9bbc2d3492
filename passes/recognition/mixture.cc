// Takes the root apart into a sum of terms, each with one product of query and
// key, one numerator and one tensor of values. Then it finds the other columns
// of their denominators.
#include <algorithm>
#include <bit>

#include "graft/ir/weight_product.h"
#include "graft/passes/recognition/visibility.h"
#include "graft/passes/recognition/weights.h"

namespace graft::recognition {
namespace {

// Of all terms and spare columns together.
constexpr int kMaxPieces = 32;

// Consecutive places along an axis.
struct Stretch {
  Dim start;
  Dim length;
};

// The pieces of `stretch` between the seams of the most varied concatenation
// that `x` reads along `keys`; none if there is no such seam.
std::vector<Stretch> CutAtSeams(const Probe& p, Expr x, const Vars& keys,
                                const Stretch& stretch) {
  std::vector<Stretch> best;
  int most = 0;
  for (const Expr read : p.f.TermsOf(x)) {
    const Node* node = p.ReadNode(read);
    if (node == nullptr || !node->Is<Concat>() || keys.empty()) continue;
    const int64_t axis = node->As<Concat>()->axis;
    const Affine place = p.f.AsElement(read)->index[axis];
    if (place.steps != p.space.Position(keys).steps) continue;
    std::vector<Stretch> pieces;
    Dim seam = place.offset * -1;
    Dim done = 0;
    for (const Value part : node->operands) {
      seam = seam + p.space.Known(p.region.type(part).shape[axis]);
      if (seam == done || seam == stretch.length ||
          !p.space.NonNegative({seam - done}) ||
          !p.space.NonNegative({stretch.length - seam}))
        continue;
      pieces.push_back({stretch.start + done, seam - done});
      done = seam;
    }
    if (pieces.empty() || std::popcount(p.f[read].vars) <= most) continue;
    most = std::popcount(p.f[read].vars);
    pieces.push_back({stretch.start + done, stretch.length - done});
    best = std::move(pieces);
  }
  return best;
}

class MixtureMatcher {
 public:
  MixtureMatcher(Probe& probe, const WeightsPath& path)
      : p_(probe), f_(probe.f), path_(path) {}

  Miss Run(Mixture& mixture) {
    if (Miss miss = FindTerms()) return miss;
    const auto keys_of = [&](const Weights& term) {
      return p_.space.Extent(term.match.operands.keys);
    };
    const bool in_parts = std::ranges::any_of(terms_, [&](const Weights& term) {
      return keys_of(term) != keys_of(terms_[0]) ||
             (!term.denominator.segments.empty() && !IsAlone(term));
    });
    // One part may be empty while the others are not.
    if (in_parts && p_.space.AllowEmptyAxes()) return Decision{};
    for (const std::vector<Weights*>& row : Rows()) {
      if (Miss miss = Complete(row, mixture.emplace_back())) return miss;
    }
    return CheckKeys();
  }

 private:
  bool IsValueProduct(Expr x) const {
    const Node* node = p_.ReadNode(x);
    return node != nullptr && IsProduct(*node);
  }

  Miss FindTerms() {
    const Factors whole = Factorise(f_, p_.lifter.Lift(p_.AtRoot(result_)));
    const Node* own = &p_.region.nodes[path_.product];
    bool found = false;
    // Another product that is a factor of the whole sum only gates it.
    const auto is_summed = [&](Expr x) {
      return p_.ReadNode(x) == own ||
             (IsValueProduct(x) && std::ranges::count(whole.above, x) == 0);
    };
    for (Factors& outer : SplitSums(f_, whole, is_summed)) {
      auto read = std::ranges::find_if(
          outer.above, [&](Expr x) { return p_.ReadNode(x) == own; });
      found = found || read != outer.above.end();
      if (read == outer.above.end()) {
        if (!AddColumn(outer)) continue;
        read = std::ranges::find_if(outer.above,
                                    [&](Expr x) { return IsValueProduct(x); });
      }
      if (read == outer.above.end()) return Interrupted(p_, p_.root);
      const Element product = *f_.AsElement(*read);
      outer.above.erase(read);
      const Dim& extent = InnerExtent(p_.region, p_.explorer.node(product));
      if (extent == 0) continue;
      if (Miss miss = AddTerms(product, outer, {0, p_.space.Known(extent)}))
        return miss;
    }
    return found && !terms_.empty() ? Miss() : Interrupted(p_, p_.root);
  }

  Weights Blank(const Vars& keys, const Factors& factors) {
    Weights weights{SoftmaxMatch(f_), factors};
    weights.match.operands.result = result_;
    weights.match.operands.keys = keys;
    return weights;
  }

  // One probability times a value, with no product of its own.
  Miss AddColumn(const Factors& factors) {
    Weights weights = Blank({}, factors);
    if (Miss miss = ReadWeights(p_, path_, weights)) return miss;
    if (weights.denominator.segments.empty()) return Interrupted(p_, p_.root);
    terms_.push_back(std::move(weights));
    return std::nullopt;
  }

  Miss TooManyParts() const {
    return p_.Stop(Reason::kLayout, path_.anchor,
                   "the scores come in too many parts",
                   "join the keys before the product");
  }

  size_t SideOfWeights(const Summand& summand, const Vars& keys) {
    for (const size_t side : {0, 1}) {
      if (path_.reached.contains(summand.factors[side].value.node)) return side;
    }
    return std::ranges::any_of(f_.TermsOf(p_.lifter.Lift(summand.factors[0])),
                               [&](Expr x) { return IsNumerator(p_, keys, x); })
               ? 0
               : 1;
  }

  // The terms of a product over one stretch of its keys, or else of its pieces.
  Miss AddTerms(const Element& product, const Factors& outer,
                const Stretch& stretch) {
    if (!p_.space.has_room() || ++parts_ > kMaxPieces) return TooManyParts();
    const int id = product.value.node;
    const Vars keys = p_.space.Axis(id, kMaxRank, stretch.length);
    const std::optional<Summand> summand = p_.explorer.OpenProduct(
        product, p_.space.Position(keys) + stretch.start);
    if (!summand) return Interrupted(p_, id);
    const size_t side = SideOfWeights(*summand, keys);
    const Element& values = summand->factors[1 - side];
    const std::optional<Source> source =
        p_.explorer.Trace(values, Scales::kStop, Cuts::kAllow);
    if (!source) return p_.MixedAxes(id);
    Expr stuck = p_.lifter.Lift(summand->factors[side]);
    if (f_.AsNumber(stuck) == 0.0) return std::nullopt;
    Factors inner = outer;
    inner.gain *= summand->gain;
    inner.Include(f_, stuck);
    const size_t before = terms_.size();
    Miss miss;
    for (Factors& factors : SplitSums(
             f_, inner, [&](Expr x) { return IsNumerator(p_, keys, x); })) {
      Weights weights = Blank(keys, factors);
      weights.match.operands.value = *source;
      miss = AddTerm(std::move(weights), stuck);
      if (miss && keys.empty()) {
        factors.Include(f_, p_.lifter.Lift(values));
        if (!AddColumn(factors)) miss.reset();
      }
      if (miss) break;
    }
    if (!miss) return std::nullopt;
    terms_.erase(terms_.begin() + static_cast<ptrdiff_t>(before), terms_.end());
    for (const Stretch& piece : CutAtSeams(p_, stuck, keys, stretch)) {
      miss = AddTerms(product, outer, piece);
      if (miss) break;
    }
    return miss;
  }

  // If the scores hold no product, they become `stuck`.
  Miss AddTerm(Weights weights, Expr& stuck) {
    if (!p_.space.has_room()) return TooManyParts();
    if (Miss miss = ReadWeights(p_, path_, weights)) return miss;
    SoftmaxMatch& match = weights.match;
    if (!weights.denominator.segments.empty() && !weights.segment)
      return Interrupted(p_, path_.product);
    if (Miss miss =
            MatchProduct(p_, path_.anchor, match, weights.product.emplace())) {
      stuck = match.scores;
      return miss;
    }
    match.scores = Scored(f_, match.scores, *weights.product);
    terms_.push_back(std::move(weights));
    return std::nullopt;
  }

  // Whether its scores are in the denominator of no other term.
  bool IsAlone(const Weights& term) const {
    if (term.LeavesOut(p_.space, 0) && !term.denominator.sink) return true;
    return (term.LeavesOut(p_.space, 0) || term.LeavesOut(p_.space, 1)) &&
           std::ranges::count(terms_, term.denominator,
                              &Weights::denominator) == 1;
  }

  // The terms that have one denominator between them.
  std::vector<std::vector<Weights*>> Rows() {
    std::vector<std::vector<Weights*>> rows;
    for (Weights& term : terms_) {
      const auto row = std::ranges::find_if(rows, [&](const auto& others) {
        return !term.denominator.segments.empty() && !IsAlone(term) &&
               !IsAlone(*others[0]) &&
               others[0]->denominator == term.denominator;
      });
      (row == rows.end() ? rows.emplace_back() : *row).push_back(&term);
    }
    return rows;
  }

  // Columns that no term's op computes.
  Miss AddSpares(const Weights& like, const Segment& segment,
                 const Stretch& stretch, SoftmaxParts& parts) {
    if (stretch.length == 0) return std::nullopt;
    if (!p_.space.has_room() || ++parts_ > kMaxPieces) return TooManyParts();
    const int id = f_[segment.read].tensor.node;
    const Vars keys = p_.space.Axis(id, kMaxRank, stretch.length);
    const std::optional<Expr> logit = LogitAt(
        p_, like.denominator, segment, p_.space.Position(keys) + stretch.start);
    if (!logit) return Interrupted(p_, id);
    SoftmaxMatch spare = Blank(keys, {}).match;
    spare.scores = *logit;
    spare.underflows = like.match.underflows;
    spare.operands.value = like.match.operands.value;
    if (Expr product = 0;
        !keys.empty() && !MatchProduct(p_, path_.anchor, spare, product)) {
      spare.scores = Scored(f_, spare.scores, product);
      p_.skipped.push_back(f_[product].tensor.node);
      parts.spares.push_back(std::move(spare));
      return std::nullopt;
    }
    const std::vector<Stretch> pieces = CutAtSeams(p_, *logit, keys, stretch);
    if (pieces.empty()) parts.logits.push_back({keys, *logit});
    for (const Stretch& piece : pieces) {
      if (Miss miss = AddSpares(like, segment, piece, parts)) return miss;
    }
    return std::nullopt;
  }

  // A term whose weights are masked or reweighed sums less than its columns.
  // What is missing takes a second op, unless it is a fill.
  void Count(size_t index, SoftmaxParts& parts) {
    const SoftmaxMatch& term = parts.terms[index];
    const Expr shown = f_.Apply(Fn::kAnd, {term.on_pairs.keep, term.pair_mask});
    std::set<std::optional<double>> fills;
    for (const Expr condition : f_.Conjuncts(shown))
      fills.insert(f_.AsNumber(f_.Assume(term.scores, f_.Not(condition))));
    const std::optional<double> fill =
        fills.empty() ? -kInfinity : *fills.begin();
    const bool stored = std::ranges::any_of(f_.TermsOf(shown), [&](Expr x) {
      return f_[x].form == Form::kRead && f_[x].vars == f_[shown].vars;
    });
    if (f_.AsNumber(term.on_pairs.factor) == 1.0 && fills.size() <= 1 && fill &&
        (*fill == -kInfinity || (stored && !term.underflows))) {
      parts.counted.push_back(index);
      if (*fill == -kInfinity) return;
      parts.logits.push_back(
          {term.operands.keys,
           f_.Where(f_.Not(shown), f_.Number(DType::kF32, *fill), -kInfinity)});
      return;
    }
    SoftmaxMatch& plain = parts.spares.emplace_back(f_);
    plain.operands = term.operands;
    plain.scores = term.scores;
    plain.underflows = term.underflows;
  }

  // Goes along a segment, from term to term.
  Miss Cover(const std::vector<Weights*>& row, size_t segment,
             SoftmaxParts& parts) {
    const Segment& columns = row[0]->denominator.segments[segment];
    std::vector<bool> used(row.size());
    for (Dim done = 0;;) {
      std::optional<size_t> next;
      for (size_t i = 0; i < row.size(); ++i) {
        if (!used[i] && row[i]->product && row[i]->segment == segment &&
            p_.space.NonNegative({row[i]->start - done}) &&
            (!next ||
             !p_.space.NonNegative({row[i]->start - row[*next]->start})))
          next = i;
      }
      const Dim end = next ? row[*next]->start : columns.extent;
      if (Miss miss = AddSpares(*row[0], columns, {done, end - done}, parts))
        return miss;
      if (!next) return std::nullopt;
      used[*next] = true;
      Count(*next, parts);
      done = end + p_.space.Extent(row[*next]->match.operands.keys);
    }
  }

  // The softmax, exponential or sigmoid that makes a term's numerator.
  int AnchorOf(const Weights& term) const {
    if (p_.ReadNode(term.numerator) != nullptr)
      return f_[term.numerator].tensor.node;
    int anchor = path_.anchor;
    for (const Expr x : f_.TermsOf(term.numerator)) {
      if (IsExponential(f_[x])) anchor = f_.Origin(x).value_or(anchor);
    }
    return anchor;
  }

  Miss Complete(const std::vector<Weights*>& row, SoftmaxParts& parts) {
    if (std::ranges::none_of(
            row, [](const Weights* term) { return term->product.has_value(); }))
      return NoProductOf(*row[0]);
    parts.anchor = p_.root;
    for (Weights* term : row) {
      parts.anchor = std::min(parts.anchor, AnchorOf(*term));
      if (Miss miss = ReadGates(
              p_, path_, IsAlone(*term) ? Company::kAlone : Company::kShared,
              *term))
        return miss;
      if (term->product) p_.skipped.push_back(f_[*term->product].tensor.node);
      parts.terms.push_back(term->match);
    }
    const Denominator& denominator = row[0]->denominator;
    for (size_t i = 0; i < denominator.segments.size(); ++i) {
      if (Miss miss = Cover(row, i, parts)) return miss;
    }
    if (denominator.sink) parts.logits.push_back({{}, *denominator.sink});
    return std::nullopt;
  }

  Decision NoProductOf(const Weights& term) const {
    return p_.Stop(Reason::kNoContraction, p_.Origin(term.match.scores),
                   "the scores do not come from a product of query and key",
                   "keep only elementwise and layout ops between the product "
                   "and the softmax");
  }

  // A linear layer whose softmax weighs other values for each row is a mixture
  // of experts, and one with a sigmoid is a perceptron.
  Miss CheckKeys() const {
    for (const Weights& term : terms_) {
      const Operands& own = term.match.operands;
      if (!term.product) continue;
      const bool routes =
          (own.value.vars() & own.query.vars() & ~own.key.vars()) != 0;
      const bool are_weights =
          p_.region.node(own.key.value).Is<Constant>() ||
          MultipliesWeights(p_.region, f_[*term.product].tensor.node);
      if (!are_weights || (!routes && !term.denominator.segments.empty()))
        return std::nullopt;
    }
    return p_.Stop(Reason::kNoContraction, p_.skipped[0],
                   "the scores come from a layer of weights, not from keys",
                   "keep only elementwise and layout ops between the product "
                   "of query and key and the softmax");
  }

  Probe& p_;
  Formula& f_;
  const WeightsPath& path_;
  Axes result_;
  std::vector<Weights> terms_;
  int parts_ = 0;
};

}  // namespace

Miss MatchSoftmax(Probe& probe, const WeightsPath& path, Mixture& mixture) {
  return MixtureMatcher(probe, path).Run(mixture);
}

}  // namespace graft::recognition

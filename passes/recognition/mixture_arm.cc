// Writes a sum of terms. Each is an `attention` op over its own keys, which
// counts by its share of the denominator: the exponential of its log-sum-exp
// over that of all columns.
#include <algorithm>

#include "graft/ir/decompose.h"
#include "graft/passes/recognition/softmax_arm.h"

namespace graft::recognition {
namespace {

class MixtureArm {
 public:
  MixtureArm(Probe& probe, const Axes& result)
      : p_(probe),
        f_(probe.f),
        b_(probe.arm),
        writer_(probe),
        result_(result),
        dtype_(probe.region.nodes[probe.root].types[0].dtype),
        wide_(AtLeastF32(dtype_)) {}

  // A softmax that one op computes.
  Miss AddWhole(const SoftmaxMatch& match) {
    Attended attended;
    if (Miss miss = WriteAttention(p_, match, {}, attended)) return miss;
    AddToSum(match, attended);
    return std::nullopt;
  }

  Miss Add(const SoftmaxParts& parts) {
    if (const std::optional<SoftmaxMatch> whole = AsWhole(parts))
      return AddWhole(*whole);
    std::vector<Attended> attended(parts.terms.size());
    if (Miss miss = WriteDenominator(parts, attended)) return miss;
    for (size_t i = 0; i < parts.terms.size(); ++i) {
      if (Miss miss = AddTerm(parts.terms[i], attended[i])) return miss;
    }
    return std::nullopt;
  }

  void Finish() { p_.result = b_.CastTo(sum_, dtype_); }

 private:
  // Whether the greatest log-sum-exp is still to be subtracted from a term's.
  enum class Shift : uint8_t { kOwed, kDone };

  // The output of a term's ops and the sum of its weights, both normalised over
  // all columns.
  struct Weighted {
    Value output;
    Value mass;
  };

  bool IsTrue(Expr x) const { return f_.AsNumber(x) == 1.0; }
  Expr Shown(const SoftmaxMatch& term) {
    return f_.Apply(Fn::kAnd, {term.on_pairs.keep, term.pair_mask});
  }
  Value Where(Value keep, Value x) {
    if (!keep.valid()) return x;
    return b_.Apply(Fn::kSelect, {keep, x, b_.Scalar(b_.type(x).dtype, 0)});
  }

  // The op takes a sink that varies with nothing but fixed axes.
  std::optional<SoftmaxMatch> AsWhole(const SoftmaxParts& parts) {
    if (parts.terms.size() != 1 || parts.counted.empty() ||
        !parts.spares.empty() || parts.logits.size() > 1 ||
        !IsTrue(Shown(parts.terms[0])) || parts.terms[0].renormaliser)
      return std::nullopt;
    SoftmaxMatch match = parts.terms[0];
    for (const auto& [keys, logit] : parts.logits) {
      if (!keys.empty() ||
          !p_.space.Extent(Among(Flatten(result_), f_[logit].vars))
               .is_constant())
        return std::nullopt;
      match.sink = logit;
    }
    return match;
  }

  void AddToSum(const SoftmaxMatch& term, const Attended& attended) {
    const Value x = Pass(p_, term.on_output,
                         Where(attended.kept, attended.output), result_);
    sum_ =
        !sum_.valid()
            ? x
            : b_.Apply(Fn::kAdd, {b_.CastTo(sum_, wide_), b_.CastTo(x, wide_)});
  }

  // The op of a term, or of spare keys. Its empty rows are zero.
  Miss WriteOp(SoftmaxMatch match, const OpRequest& request,
               Attended& attended) {
    match.scores = f_.Where(Shown(match), match.scores, -kInfinity);
    if (match.empty_row == EmptyRow::kNan) match.empty_row = EmptyRow::kZero;
    return WriteAttention(p_, match, request, attended);
  }

  Attended OfLogits(const Logits& logits) {
    const Expr logit = f_.CastTo(logits.logit, wide_);
    Attended attended{.rows = Only(f_[logit].vars)};
    Axes axes = attended.rows;
    axes.push_back(logits.keys);
    attended.log_sum_exp = LogSumExp(b_, writer_.Fill(logit, axes));
    return attended;
  }

  Axes Only(VarSet vars) const { return recognition::Only(result_, vars); }

  // One number of each pair, on `axes`.
  Value Half(const Attended& attended, int64_t which, const Axes& axes) {
    const Value half = b_.Add(Slice{std::ssize(attended.rows), which, 1},
                              {attended.log_sum_exp});
    return b_.CastTo(p_.space.Arrange(b_, half, attended.rows, axes), wide_);
  }

  // The sum of a part's exponentials, with `shift` subtracted if it is valid.
  Value SumOf(const Attended& part, Value shift, const Axes& axes) {
    Value power = Half(part, 0, axes);
    if (shift.valid()) power = b_.Apply(Fn::kSub, {power, shift});
    return b_.Apply(Fn::kExp,
                    {b_.Apply(Fn::kAdd, {power, Half(part, 1, axes)})});
  }

  // Also writes the ops of the terms that it counts.
  Miss WriteDenominator(const SoftmaxParts& parts,
                        std::vector<Attended>& terms) {
    std::vector<Attended> columns;
    for (const size_t i : parts.counted) {
      if (Miss miss = WriteOp(parts.terms[i], {Results::kBoth}, terms[i]))
        return miss;
      columns.push_back(terms[i]);
    }
    for (const SoftmaxMatch& spare : parts.spares) {
      if (Miss miss =
              WriteOp(spare, {Results::kLogSumExp}, columns.emplace_back()))
        return miss;
    }
    for (const Logits& logits : parts.logits)
      columns.push_back(OfLogits(logits));
    shift_ = total_ = {};
    row_vars_ = 0;
    for (const Attended& part : columns) row_vars_ |= SetOf(Flatten(part.rows));
    const Axes rows = Only(row_vars_);
    for (const Attended& part : columns) {
      const Value own = Half(part, 0, rows);
      shift_ = shift_.valid() ? b_.Apply(Fn::kMax, {shift_, own}) : own;
    }
    if (columns.empty()) return std::nullopt;
    shift_ = Where(b_.Apply(Fn::kNe, shift_, -kInfinity), shift_);
    for (const Attended& part : columns) {
      const Value own = SumOf(part, shift_, rows);
      total_ = total_.valid() ? b_.Apply(Fn::kAdd, {total_, own}) : own;
    }
    return std::nullopt;
  }

  Weighted Weigh(const SoftmaxMatch& term, const Attended& attended,
                 Shift shift) {
    const Axes axes =
        ThinOut(result_, row_vars_ | SetOf(Flatten(attended.rows)));
    const auto spread = [&](Value x) {
      return x.valid() ? p_.space.Arrange(b_, x, Only(row_vars_), axes) : x;
    };
    Value share =
        SumOf(attended, shift == Shift::kOwed ? spread(shift_) : Value{}, axes);
    if (const Value total = spread(total_); total.valid()) {
      share = b_.Apply(Fn::kDiv, {share, total});
      if (term.empty_row != EmptyRow::kNan) {
        const bool guarded = term.empty_row == EmptyRow::kGuarded;
        share = Where(b_.Apply(guarded ? Fn::kGt : Fn::kNe, total, 0), share);
      }
      // A product over no keys is zero, even in a row of NaN.
      const Dim keys = p_.space.Extent(term.operands.keys);
      if (!keys.is_constant())
        share = Where(b_.Apply(Fn::kGt, b_.Add(Size{keys}), 0), share);
    }
    return {b_.Apply(Fn::kMul, {b_.CastTo(attended.output, wide_), share}),
            share};
  }

  // The logarithm of a factor joins the scores, but only once they are near
  // zero: a low fill would absorb it. Negative factors take a second op.
  Miss WriteReweighed(const SoftmaxMatch& term, Value& kept, Weighted& sum) {
    const Expr factor = term.on_pairs.factor;
    std::vector<Expr> addends;
    if (shift_.valid())
      addends.push_back(p_.Give(b_.Apply(Fn::kNeg, {shift_}), Only(row_vars_)));
    for (const Expr part : {factor, f_.Apply(Fn::kNeg, {factor})}) {
      if (part != factor && f_.Bounds(factor).min >= 0) break;
      OpRequest request{Results::kBoth, addends};
      request.addends.push_back(f_.Apply(
          Fn::kLog, {f_.Apply(Fn::kMax, {part, f_.Number(DType::kF32, 0)})}));
      Attended attended;
      if (Miss miss = WriteOp(term, request, attended)) return miss;
      const Weighted own = Weigh(term, attended, Shift::kDone);
      kept = attended.kept;
      sum = part == factor
                ? own
                : Weighted{b_.Apply(Fn::kSub, {sum.output, own.output}),
                           b_.Apply(Fn::kSub, {sum.mass, own.mass})};
    }
    return std::nullopt;
  }

  // `attended` is set if the denominator counts the term.
  Miss AddTerm(const SoftmaxMatch& term, Attended attended) {
    Weighted weighted;
    Miss miss;
    if (!term.has_product()) {
      attended = OfLogits({{}, term.scores});
      attended.output = b_.Scalar(wide_, 1);
    } else if (!IsTrue(term.on_pairs.factor)) {
      miss = WriteReweighed(term, attended.kept, weighted);
    } else if (!attended.output.valid()) {
      miss = WriteOp(term, {Results::kBoth}, attended);
    }
    if (miss) return miss;
    if (attended.output.valid()) weighted = Weigh(term, attended, Shift::kOwed);
    const Value kept = KeptPairs(term, attended);
    attended.output = Where(kept, weighted.output);
    if (const std::optional<Renormaliser>& again = term.renormaliser) {
      attended.output = b_.Apply(
          Fn::kDiv,
          {attended.output,
           b_.Apply(again->fn, Where(kept, weighted.mass), again->epsilon)});
    }
    AddToSum(term, attended);
    return std::nullopt;
  }

  // Whether a row has a weight that the graph does not replace by zero. It
  // tells zero from NaN in a row whose softmax is NaN. Invalid if all have.
  Value KeptPairs(const SoftmaxMatch& term, const Attended& attended) {
    if (IsTrue(term.on_pairs.keep) || !total_.valid()) return {};
    const Expr keep =
        f_.Apply(Fn::kAnd, {term.on_pairs.keep, term.on_values.keep});
    const Vars& keys = term.operands.keys;
    const Positions positions = {
        FindQueries(f_, p_.space, keep, keys, SetOf(Flatten(result_))), keys};
    if (FindKeyBand(f_, p_.space, positions, f_.Conjuncts(keep))
            .NeverEmpty(p_.space, positions))
      return {};
    const Masks masks = PeelMasks(f_, f_.Assume(term.scores, keep));
    const bool finite = masks.hard.empty() && f_.IsOrdinary(masks.shown) &&
                        !term.underflows && IsTrue(term.pair_mask) &&
                        IsTrue(term.on_values.keep);
    if (attended.log_sum_exp.valid() &&
        (finite || term.empty_row != EmptyRow::kNan)) {
      return b_.Apply(
          Fn::kNe,
          Half(attended, 0, ThinOut(result_, SetOf(Flatten(attended.rows)))),
          -kInfinity);
    }
    return writer_.Any(keep, keys, result_);
  }

  Probe& p_;
  Formula& f_;
  ArmBuilder& b_;
  FormulaWriter writer_;
  const Axes& result_;
  DType dtype_;
  DType wide_;
  Value sum_;
  // Of the current softmax: the greatest log-sum-exp of its parts, and their
  // sum after that is subtracted. Both are invalid if it has no denominator.
  Value shift_;
  Value total_;
  VarSet row_vars_ = 0;  // What those vary with.
};

}  // namespace

Miss WriteSoftmaxArm(Probe& probe, const SoftmaxMatch& match) {
  MixtureArm arm(probe, match.operands.result);
  if (Miss miss = arm.AddWhole(match)) return miss;
  arm.Finish();
  return std::nullopt;
}

Miss WriteMixtureArm(Probe& probe, const Mixture& mixture) {
  MixtureArm arm(probe, mixture[0].terms[0].operands.result);
  for (const SoftmaxParts& parts : mixture) {
    if (Miss miss = arm.Add(parts)) return miss;
  }
  arm.Finish();
  return std::nullopt;
}

}  // namespace graft::recognition

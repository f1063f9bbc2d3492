// Writes a match as one `attention` op: as attributes where they are proved,
// since kernels skip tiles only by those, and the rest as a score program.
#include "graft/passes/recognition/softmax_arm.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/passes/recognition/factors.h"
#include "graft/passes/recognition/score_compiler.h"

namespace graft::recognition {
namespace {

// The exponential of anything lower is 0 in f32.
constexpr double kUnderflow = -104;
// An op that is needed only for its log-sum-exp weighs this much of its keys.
constexpr int64_t kSpareChannels = 16;

class SoftmaxArm {
 public:
  SoftmaxArm(Probe& probe, const SoftmaxMatch& match, const OpRequest& request,
             Roles roles)
      : p_(probe),
        f_(probe.f),
        b_(probe.arm),
        match_(match),
        request_(request),
        writer_(probe, match.operands, std::move(roles)),
        roles_(writer_.roles()),
        op_{.scale = match.operands.query.scale * match.operands.key.scale,
            .head_order = roles_.head_order,
            .empty_row = match.empty_row,
            .log_sum_exp = request.results != Results::kOutput} {}

  Miss Write(Attended& attended) {
    operands_ = {writer_.Query(), writer_.Key()};
    operands_.push_back(Values());
    if (match_.sink) {
      AddInput(
          AttentionInput::kSinks,
          writer_.Fill(f_.CastTo(*match_.sink, DType::kF32), {roles_.heads}));
    }
    PeelScores();
    WriteVisibility();
    if (Miss miss = WriteScoreFunction()) return miss;
    const std::vector<Value> results = b_.AddNode({op_, operands_});
    attended.rows = {roles_.batch, roles_.heads, roles_.queries};
    if (op_.log_sum_exp) attended.log_sum_exp = WithFills(results.back());
    if (request_.results == Results::kLogSumExp) return std::nullopt;
    attended.output = writer_.Result(results[0]);
    // A row whose weights are all replaced is zero even if they were NaN.
    if (const Expr keep = match_.on_values.keep; f_.AsNumber(keep) != 1.0)
      attended.kept = writer_.Any(keep, roles_.keys, match_.operands.result);
    return std::nullopt;
  }

 private:
  void AddInput(AttentionInput input, Value value) {
    op_.inputs.push_back(input);
    operands_.push_back(value);
  }

  Value Values() {
    if (request_.results == Results::kLogSumExp) {
      const Dim width = Min(p_.space.Extent(roles_.features), kSpareChannels);
      return b_.Add(Slice{3, 0, width}, {operands_[1]});
    }
    return b_.CastTo(
        Pass(p_, match_.on_values, writer_.Values(),
             {roles_.batch, roles_.kv_heads, roles_.keys, roles_.channels}),
        writer_.dtype());
  }

  // A row that the op averages has the fill at every key, and not -inf.
  Value WithFills(Value pairs) {
    if (!op_.averages_empty_rows()) return pairs;
    const DType type = b_.type(pairs).dtype;
    const Value count = b_.Apply(
        Fn::kLog,
        {b_.ReshapeTo(
            b_.CastTo(b_.Add(Size{p_.space.Extent(roles_.keys)}), type), {1})});
    const Value filled =
        b_.Add(Concat{0},
               {b_.Apply(Fn::kAdd, b_.Apply(Fn::kMin, count, 0), masks_.fill),
                b_.Apply(Fn::kMax, count, 0)});
    const Value rounded = b_.Add(Slice{3, 0, 1}, {pairs});
    return b_.Apply(Fn::kSelect,
                    {b_.Apply(Fn::kEq, rounded, -kInfinity), filled, pairs});
  }

  // Without the casts that only widen it.
  Expr Narrowest(Expr x) const {
    while (f_[x].form == Form::kCast &&
           IsArithmeticFloat(f_[f_[x].of[0]].type) &&
           SizeOf(f_[f_[x].of[0]].type) < SizeOf(f_[x].type) &&
           IsArithmeticFloat(f_[x].type))
      x = f_[x].of[0];
    return x;
  }

  Expr Score() {
    return f_.Score(DType::kF32, SetOf(Flatten(roles_.scores())));
  }

  void PeelScores() {
    masks_ = PeelMasks(f_, Narrowest(match_.scores));
    if (!match_.underflows) return;
    if (masks_.fill < kUnderflow) {
      masks_.hard.insert(masks_.hard.end(), masks_.soft.begin(),
                         masks_.soft.end());
      masks_.soft.clear();
    }
    std::map<Expr, Expr> flat;
    for (const Expr x : f_.TermsOf(masks_.shown)) {
      if (f_[x].form == Form::kScore) flat[x] = f_.Number(f_[x].type, 0);
    }
    Expr& shown = masks_.shown;
    if (f_.Bounds(f_.Replace(shown, flat)).min >= kUnderflow / 2) return;
    const Expr low =
        f_.Apply(Fn::kLt, {shown, f_.Number(f_[shown].type, kUnderflow)});
    shown = f_.Where(f_.Not(low), shown, -kInfinity);
  }

  KeyBand BandOf(const std::vector<Expr>& conditions) const {
    return FindKeyBand(f_, p_.space, roles_.positions(), conditions);
  }

  // Whether the soft masks leave no weight on a key beside a visible one.
  bool SoftMasksHide() {
    return !masks_.soft.empty() && Swamps(masks_.fill, f_[masks_.shown].type) &&
           f_.IsOrdinary(masks_.shown);
  }

  // A fill that swamps the scores differs from -inf only in a row without a
  // visible key, which is the mean of the values.
  KeyBand Harden() {
    KeyBand hard = BandOf(masks_.hard);
    if (!SoftMasksHide()) return hard;
    std::vector<Expr> all = masks_.hard;
    all.insert(all.end(), masks_.soft.begin(), masks_.soft.end());
    KeyBand band = BandOf(all);
    if (band.rest.size() >= hard.rest.size() + masks_.soft.size()) return hard;
    if (!band.NeverEmpty(p_.space, roles_.positions())) {
      if (!masks_.hard.empty() || !request_.addends.empty()) return hard;
      op_.empty_row =
          op_.guards_nan() ? EmptyRow::kGuardedMean : EmptyRow::kMean;
    }
    masks_.soft.clear();
    return band;
  }

  // The keys that some query may see. A live length takes over from an offset
  // that is not constant, so that one launch serves every length.
  Dim LiveKeys(KeyBand& band) {
    Dim keys = p_.space.Extent(roles_.keys);
    const Dim queries = p_.space.Extent(roles_.queries);
    if (op_.averages_empty_rows()) {
      // The mean is over the hidden keys too.
      if (band.length) {
        band.rest.push_back(
            f_.Test(p_.space.Position(roles_.keys) * -1 + (*band.length - 1)));
      }
      return keys;
    }
    Dim live = p_.space.Simplify(Min(keys, band.length.value_or(keys)));
    if (band.upper && !(*band.upper + queries - live).is_constant()) {
      live = p_.space.Simplify(
          Min(keys, Min(band.length.value_or(*band.upper + queries),
                        *band.upper + queries)));
    }
    if (live == p_.space.Simplify(keys)) return keys;
    AddInput(AttentionInput::kKeyLength, b_.Add(Size{Max(live, 0)}));
    return p_.space.Simplify(Max(live, 0));
  }

  // The most keys that a row of each batch entry sees, or with kMin the fewest.
  Value OverQueries(Expr count, Reduction kind) {
    Value counts = writer_.Thin(count, {roles_.batch, roles_.queries});
    if (b_.type(counts).rank() != 2) return counts;
    if (b_.type(counts).shape[1] != 1)
      counts = b_.Add(Reduce{kind, 1}, {counts});
    const Dim entries = b_.type(counts).shape[0];
    return b_.ReshapeTo(counts, entries == 1 ? Shape{} : Shape{entries});
  }

  // A condition that compares the key with a tensor bounds the live keys.
  void WriteRuntimeLength() {
    const bool soft =
        masks_.hard.empty() && masks_.soft.size() == 1 && SoftMasksHide();
    std::vector<Expr>& conditions = soft ? masks_.soft : masks_.hard;
    for (const Expr condition : conditions) {
      const std::optional<Expr> count =
          AsKeyCount(f_, p_.space, roles_.keys, condition);
      if (!count || (f_[*count].vars & ~SetOf(roles_.batch) &
                     ~SetOf(roles_.queries)) != 0)
        continue;
      Value length = OverQueries(*count, Reduction::kMax);
      if (soft) {
        // A row that sees no key needs them all, for their mean.
        length = b_.Apply(
            Fn::kSelect,
            {b_.Apply(Fn::kGt, OverQueries(*count, Reduction::kMin), 0), length,
             b_.Add(Size{p_.space.Extent(roles_.keys)})});
      } else if ((f_[*count].vars & SetOf(roles_.queries)) == 0) {
        std::erase(conditions, Expr{condition});
      }
      AddInput(AttentionInput::kKeyLength, length);
      lead_.reset();
      return;
    }
  }

  void WriteVisibility() {
    KeyBand band = Harden();
    const Dim aligned = LiveKeys(band) - p_.space.Extent(roles_.queries);
    masks_.hard = band.rest;
    lead_ = band.upper.value_or(aligned);
    if (band.lower) {
      const Dim width = *lead_ - *band.lower;
      if (!width.is_constant() || width.offset() < 0) lead_ = band.lower;
      op_.window = (*lead_ - *band.lower).offset() + 1;
      op_.kept_prefix = band.prefix;
    }
    op_.causal = band.upper.has_value();
    op_.offset = *lead_ - aligned;
    if (!band.upper && !band.lower && !band.length &&
        !op_.averages_empty_rows())
      WriteRuntimeLength();
  }

  // Sets scale and softcap if `core` has their form.
  bool WriteCore(const Addend& core) {
    const Term& term = f_[core.term];
    if (term.form == Form::kScore) {
      op_.scale *= core.weight;
      return true;
    }
    if (!term.Is(Fn::kTanh) || core.weight == 0) return false;
    const std::vector<Addend> inner =
        Addends(f_, term.of[0], [&](Expr x) { return f_[x].scored; });
    if (inner.size() != 1 || f_[inner[0].term].form != Form::kScore)
      return false;
    // g * tanh(x) is a softcap of |g| on g * x.
    op_.scale *= core.weight * inner[0].weight;
    op_.softcap = std::abs(core.weight);
    return true;
  }

  // A slope for each head times key - query. The op counts from its own
  // position, which may add a constant to a row. Without a sink, a finite
  // fill or other keys to compare with, that changes nothing.
  bool WriteAlibi(const Addend& addend) {
    if (op_.Find(AttentionInput::kAlibi, operands_) != nullptr) return false;
    const Factors factors = Factorise(f_, addend.term);
    Expr slopes = f_.Number(DType::kF32, addend.weight * factors.gain);
    std::optional<Diagonal> line;
    for (const Expr x : factors.above) {
      const Term& term = f_[x];
      if ((term.vars & ~SetOf(roles_.heads)) == 0) {
        slopes = f_.Apply(Fn::kMul, {slopes, f_.CastTo(x, DType::kF32)});
        continue;
      }
      if (line || term.form != Form::kCast || term.type != DType::kF32 ||
          f_[term.of[0]].form != Form::kIndex)
        return false;
      line = AsDiagonal(p_.space, roles_.positions(), f_[term.of[0]].index);
      if (!line) return false;
    }
    if (!line || !line->slope.is_constant() || !line->rest.steps.empty() ||
        !factors.below.empty() || !factors.masks.empty() ||
        !factors.guards.empty() || !lead_)
      return false;
    const Dim shift = line->rest.offset + line->slope * *lead_;
    if (shift != 0 && (match_.sink || op_.log_sum_exp || !masks_.soft.empty()))
      return false;
    slopes = f_.Apply(
        Fn::kMul,
        {slopes,
         f_.Number(DType::kF32, static_cast<double>(line->slope.offset()))});
    AddInput(AttentionInput::kAlibi, writer_.Fill(slopes, {roles_.heads}));
    return true;
  }

  Expr Plus(std::optional<Expr> sum, const Addend& addend) {
    const DType type = AtLeastF32(writer_.dtype());
    const Expr term = f_.Apply(Fn::kMul, {f_.CastTo(addend.term, type),
                                          f_.Number(type, addend.weight)});
    return sum ? f_.Apply(Fn::kAdd, {f_.CastTo(*sum, type), term}) : term;
  }

  // Writes what the op has attributes for, and returns what it must do next.
  Expr WriteAttributes() {
    std::vector<Addend> addends = Addends(f_, masks_.shown, [&](Expr x) {
      return f_[x].scored || (writer_.IsWide(x) && f_[f_.Bare(x)].Is(Fn::kAdd));
    });
    const auto is_scored = [&](const Addend& x) { return f_[x.term].scored; };
    if (std::ranges::count_if(addends, is_scored) != 1 ||
        !WriteCore(*std::ranges::find_if(addends, is_scored)))
      return masks_.shown;
    std::erase_if(addends, [&](const Addend& x) {
      return is_scored(x) || (writer_.IsWide(x.term) && WriteAlibi(x));
    });
    std::optional<Expr> bias;
    Expr rest = Score();
    for (const Addend& addend : addends) {
      const Expr sum = Narrowest(Plus(bias, addend));
      if (!writer_.IsWide(sum) || writer_.IsStored(sum)) {
        bias = sum;
      } else {
        rest = Plus(rest, addend);
      }
    }
    if (bias) AddInput(AttentionInput::kBias, writer_.Side(*bias));
    return rest;
  }

  Miss WriteScoreFunction() {
    Expr scores = WriteAttributes();
    const Expr hard = f_.All(masks_.hard);
    const Expr soft = f_.All(masks_.soft);
    if (scores == Score() && request_.addends.empty() &&
        (masks_.hard.empty() || masks_.soft.empty())) {
      const Expr mask = masks_.soft.empty() ? hard : soft;
      if (f_.AsNumber(mask) == 1.0) return std::nullopt;
      if (!writer_.IsWide(mask) || writer_.IsStored(mask)) {
        if (!masks_.soft.empty()) op_.mask_fill = masks_.fill;
        AddInput(AttentionInput::kMask, writer_.Side(mask));
        return std::nullopt;
      }
    }
    scores = f_.Where(hard, f_.Where(soft, scores, masks_.fill), -kInfinity);
    for (const Expr addend : request_.addends)
      scores = f_.Apply(Fn::kAdd, {f_.CastTo(scores, f_[addend].type), addend});
    Expr culprit = scores;
    const std::optional<CompiledScores> compiled =
        writer_.dtype() == DType::kF64
            ? std::nullopt
            : CompileScores(p_, writer_, scores, lead_, culprit);
    if (!compiled) return Uncompiled(scores, culprit);
    op_.program = compiled->program;
    for (const Value side : compiled->sides)
      AddInput(AttentionInput::kSide, side);
    return std::nullopt;
  }

  Decision Uncompiled(Expr scores, Expr culprit) {
    const DType type = std::max(f_[culprit].type, writer_.dtype());
    if (culprit != scores || type == DType::kF64) {
      return p_.Stop(
          Reason::kScoreFunction, p_.Origin(culprit),
          fmt::format("the scores are worked on as {}, and kernels use f32",
                      Name(culprit != scores ? f_[culprit].type : type)),
          "keep the scores in f32, f16 or bf16");
    }
    return p_.Stop(
        Reason::kScoreFunction, p_.Origin(match_.scores),
        fmt::format("the work on the scores takes more than {} steps or {} "
                    "tensors",
                    kMaxScoreTerms, kMaxScoreSides),
        "combine biases and masks before they meet the scores");
  }

  Probe& p_;
  Formula& f_;
  ArmBuilder& b_;
  const SoftmaxMatch& match_;
  const OpRequest& request_;
  ArmWriter writer_;
  const Roles& roles_;
  Attention op_;
  std::vector<Value> operands_;
  Masks masks_;              // Those that are written are taken out.
  std::optional<Dim> lead_;  // The position of query 0, if it is a size.
};

}  // namespace

Value Pass(Probe& probe, const Gate& gate, Value x, const Axes& axes) {
  ArmBuilder& b = probe.arm;
  FormulaWriter writer(probe);
  if (probe.f.AsNumber(gate.factor) != 1.0) {
    const DType type = AtLeastF32(b.type(x).dtype);
    x = b.Apply(Fn::kMul, {b.CastTo(x, type),
                           b.CastTo(writer.Thin(gate.factor, axes), type)});
  }
  if (probe.f.AsNumber(gate.keep) == 1.0) return x;
  return b.Apply(Fn::kSelect, {writer.Thin(gate.keep, axes), x,
                               b.Scalar(b.type(x).dtype, 0)});
}

Miss WriteAttention(Probe& probe, SoftmaxMatch match, const OpRequest& request,
                    Attended& attended) {
  Formula& f = probe.f;
  const VarSet per_head = match.sink ? f[*match.sink].vars : 0;
  Operands& operands = match.operands;
  if (!probe.space.Extent(Among(Flatten(operands.result), per_head))
           .is_constant()) {
    return probe.Stop(Reason::kNormalisation, probe.Origin(*match.sink),
                      "the sink varies along an axis whose size is not fixed",
                      "give each head one sink");
  }
  if (request.results == Results::kLogSumExp) operands.value = operands.key;
  Expr scores = match.scores;
  for (const Expr addend : request.addends)
    scores = f.Apply(Fn::kAdd, {f.CastTo(scores, f[addend].type), addend});
  const Roles roles = AssignRoles(
      probe, operands,
      {scores, per_head,
       f[match.on_values.factor].vars | f[match.on_values.keep].vars});
  return SoftmaxArm(probe, match, request, roles).Write(attended);
}

}  // namespace graft::recognition

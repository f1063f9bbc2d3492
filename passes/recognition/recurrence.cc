// Multiplied out, a new state has up to three terms: the old one times a decay,
// a key times a value, and minus beta times that key times what the decayed
// state holds for it.
#include "graft/passes/recognition/recurrence.h"

#include <algorithm>
#include <cmath>

#include "graft/passes/recognition/arm_writer.h"
#include "graft/passes/recognition/monomials.h"

namespace graft::recognition {
namespace {

class RecurrenceMatcher {
 public:
  RecurrenceMatcher(Probe& probe, const StateUpdate& update)
      : p_(probe),
        f_(probe.f),
        update_(update),
        scope_{update.state, update.dependent},
        wide_(AtLeastF32(probe.region.nodes[probe.root].types[0].dtype)) {}

  Miss Run() {
    if (!ReadOutput() || !ReadTerms() || !FindChannels())
      return Decision{Reason::kNoContraction};
    if (Miss miss = ReadDecay()) return miss;
    if (!erased_) {
      ReadPlainWrite();
    } else if (!ReadDeltaRule()) {
      return p_.Stop(Reason::kScoreFunction, update_.updated,
                     "the state does not lose beta k k^T times its decayed "
                     "self, with the key and beta of the new value",
                     "decay the state first, and erase and write with one key");
    }
    Write();
    return std::nullopt;
  }

 private:
  VarSet features() const { return SetOf(scope_.features); }

  bool ReadOutput() {
    const Element root = p_.AtRoot(result_);
    scope_.features = p_.InnerAxis(p_.root);
    const std::optional<Summand> summand =
        p_.explorer.OpenProduct(root, p_.space.Position(scope_.features));
    if (!summand || scope_.features.empty()) return false;
    const size_t side =
        scope_.dependent.contains(summand->factors[0].value.node) ? 0 : 1;
    const Element& query = summand->factors[1 - side];
    if (scope_.dependent.contains(query.value.node)) return false;
    Element at = summand->factors[side];
    while (at.value.node != update_.updated) {
      std::optional<Element> next = p_.explorer.Behind(at);
      if (!next && p_.explorer.IsOpen(at) &&
          IsPrecisionCast(p_.region, p_.explorer.node(at)))
        next = p_.explorer.Operand(at, 0);
      if (!next) return false;
      at = *std::move(next);
    }
    const std::optional<Axes> axes = p_.explorer.AxesOf(at);
    if (!axes || at.vars() != (root.vars() | features())) return false;
    op_.scale = summand->gain;
    updated_ = at;
    updated_axes_ = *axes;
    query_ = p_.lifter.Lift(query);
    scope_.channels = root.vars() & ~f_[query_].vars;
    return true;
  }

  // Whether `x` is 1 where the variables are equal, and 0 elsewhere.
  bool IsIdentity(Expr x, Var row, Var column) {
    const Affine both = p_.space.Position({row}) + p_.space.Position({column});
    const auto at = [&](Var var, const Affine& value) {
      return f_.AsNumber(Substitute(p_, x, var, value));
    };
    return !f_[x].reads && at(column, p_.space.Position({row})) == 1.0 &&
           at(column, both + Dim(1)) == 0.0 && at(row, both + Dim(1)) == 0.0;
  }

  // Moves the summed variables to those of the features. `inside` gets the
  // factors that were summed over, and the term keeps the others.
  bool Rename(StateMonomial& term, Powers& inside) {
    const Vars& to = scope_.features;
    const VarSet sum = SetOf(term.sum);
    if (!std::ranges::equal(term.sum, to,
                            [&](Var a, Var b) {
                              return p_.space.Extent({a}) ==
                                     p_.space.Extent({b});
                            }) ||
        (term.state->vars() & features()) != 0)
      return false;
    for (size_t i = 0; i < to.size(); ++i) {
      for (Affine& index : term.state->index) {
        if (auto step = index.steps.extract(term.sum[i]))
          index.steps[to[i]] = step.mapped();
      }
    }
    bool apart = true;
    for (const int sign : {1, -1}) {
      std::erase_if(sign > 0 ? term.atoms : term.divisors, [&](Expr x) {
        if ((f_[x].vars & sum) == 0) return false;
        apart &= (f_[x].vars & features()) == 0;
        for (size_t i = 0; i < to.size(); ++i)
          x = Substitute(p_, x, term.sum[i], p_.space.Position({to[i]}));
        inside.Include(f_, x, sign);
        inner_atoms_.push_back(x);
        return true;
      });
    }
    return apart;
  }

  Powers PowersOf(const StateMonomial& term) {
    Powers powers{term.gain};
    for (const Expr x : term.atoms) powers.Include(f_, x);
    for (const Expr x : term.divisors) powers.Include(f_, x, -1);
    return powers;
  }

  bool ReadStateTerm(StateMonomial term) {
    const bool identity = term.sum.size() == 1 && scope_.features.size() == 1 &&
                          std::ranges::any_of(term.atoms, [&](Expr& x) {
                            const bool found =
                                IsIdentity(x, scope_.features[0], term.sum[0]);
                            if (found) x = f_.Number(wide_, 1);
                            return found;
                          });
    Powers inside;
    if (!term.sum.empty() && !Rename(term, inside)) return false;
    if (old_.value_or(*term.state) != *term.state) return false;
    old_ = term.state;
    if (term.sum.empty() || identity)
      return !std::exchange(kept_, PowersOf(term) * inside);
    held_ = inside;
    return !std::exchange(erased_, std::move(term));
  }

  bool ReadTerms() {
    const auto terms = MultiplyOut(p_, scope_, p_.lifter.Lift(updated_));
    if (!terms) return false;
    for (const StateMonomial& term : *terms) {
      if (!std::isfinite(term.gain) || term.gain == 0) return false;
      if (term.state ? !ReadStateTerm(term)
                     : !term.sum.empty() || std::exchange(written_, term))
        return false;
    }
    return kept_ && written_ && old_->vars() == updated_.vars() &&
           p_.explorer.AxesOf(*old_);
  }

  // Only the value may vary along them.
  bool FindChannels() {
    VarSet others = 0;
    for (const Powers& powers :
         {*kept_, held_, erased_ ? PowersOf(*erased_) : Powers{}}) {
      for (const auto& [factor, power] : powers.of) others |= f_[factor].vars;
    }
    for (const auto* list : {&written_->atoms, &written_->divisors}) {
      for (const Expr x : *list)
        others |= (f_[x].vars & features()) != 0 ? f_[x].vars : 0;
    }
    channels_ = Among(Flatten(updated_axes_), scope_.channels & ~others);
    std::erase_if(channels_, [&](Var var) {
      return !p_.space.Extent({var}).is_constant();
    });
    return !channels_.empty();
  }

  Miss ReadDecay() {
    const auto add = [&](Expr log, double weight) {
      log =
          f_.Apply(Fn::kMul, {f_.CastTo(log, wide_), f_.Number(wide_, weight)});
      decay_ = decay_ ? f_.Apply(Fn::kAdd, {*decay_, log}) : log;
    };
    bool positive = kept_->gain > 0;
    if (kept_->gain != 1) add(f_.Number(wide_, std::log(kept_->gain)), 1);
    for (const auto& [factor, power] : kept_->of) {
      const bool exponential = f_[factor].Is(Fn::kExp);
      positive &= exponential || f_.Bounds(factor).min >= 0;
      add(exponential ? f_[factor].of[0]
                      : f_.Apply(Fn::kLog, {f_.CastTo(factor, wide_)}),
          power);
    }
    if (positive) return std::nullopt;
    return p_.Stop(Reason::kScoreFunction, update_.updated,
                   "the state is multiplied by a factor that may be negative",
                   "write the decay as an exponential or a sigmoid");
  }

  // The atoms of the written term, whole, that vary along the features or not.
  Powers WrittenAtoms(bool by_feature) {
    Powers atoms{by_feature ? 1 : written_->gain};
    for (const int sign : {1, -1}) {
      for (const Expr x : sign > 0 ? written_->atoms : written_->divisors) {
        if (((f_[x].vars & features()) != 0) == by_feature)
          atoms = atoms * Powers{1, {{x, sign}}};
      }
    }
    return atoms;
  }

  void ReadPlainWrite() {
    key_ = WrittenAtoms(true).Product(f_, wide_);
    value_ = WrittenAtoms(false).Product(f_, wide_);
  }

  // Factors for a whole head, such as beta or a norm, may have been multiplied
  // into any of the three keys. One of those must be the key itself.
  bool ReadDeltaRule() {
    const Powers erasing = PowersOf(*erased_);
    std::vector<Expr> candidates = inner_atoms_;
    for (const StateMonomial* term : {&*erased_, &*written_})
      std::ranges::copy(term->atoms, std::back_inserter(candidates));
    return std::ranges::any_of(candidates, [&](Expr candidate) {
      Powers key;
      key.Include(f_, candidate);
      const Powers along = key.Along(f_, features());
      std::optional<Powers> beta =
          (erasing * held_ * Powers{-1}).Over(key * key * *kept_);
      if (along.of.empty() || erasing.Along(f_, features()).of != along.of ||
          !beta || !beta->Along(f_, features()).of.empty())
        return false;
      key_ = candidate;
      beta_ = beta->Product(f_, wide_);
      return ReadValue(key * *beta);
    });
  }

  // It stays whole, unless it has to give up some of the `rest`.
  bool ReadValue(const Powers& rest) {
    const VarSet channels = SetOf(channels_);
    StateMonomial others = *written_;
    Powers whole;
    std::erase_if(others.atoms, [&](Expr x) {
      if ((f_[x].vars & channels) != 0) ++whole.of[x];
      return (f_[x].vars & channels) != 0;
    });
    std::optional<Powers> value = (PowersOf(others) * whole).Over(rest);
    if (!value) value = PowersOf(*written_).Over(rest);
    if (!value || !value->Along(f_, features()).of.empty()) return false;
    value_ = value->Product(f_, wide_);
    return true;
  }

  // Before it was widened.
  Expr Stored(Expr x) const {
    while (f_[x].form == Form::kCast && IsHalf(f_[f_[x].of[0]].type) &&
           !IsHalf(f_[x].type))
      x = f_[x].of[0];
    return x;
  }

  void Write() {
    const Vars all =
        Among(Flatten(updated_axes_), ~features() & ~SetOf(channels_));
    const Vars batch =
        Among(all, updated_axes_.size() > 3 ? SetOf(updated_axes_[0]) : 0);
    const Vars heads = Among(all, ~SetOf(batch));
    const auto serving = [&](Expr x) {
      Vars own = heads;
      while (!own.empty() && (f_[x].vars & SetOf({own.back()})) == 0)
        own.pop_back();
      return Axes{batch, own, {}, scope_.features};
    };
    const Axes outputs = {batch, heads, {}, channels_};
    const Axes states = {batch, heads, scope_.features, channels_};
    const std::array tokens = {Stored(query_), Stored(key_), Stored(value_)};
    const bool alike = std::ranges::all_of(
        tokens, [&](Expr x) { return f_[x].type == f_[tokens[0]].type; });
    const DType dtype = alike ? f_[tokens[0]].type : wide_;
    ArmBuilder& b = p_.arm;
    FormulaWriter writer(p_);
    std::vector<Value> operands;
    operands.reserve(Recurrence::kArity);
    for (size_t i = 0; i < tokens.size(); ++i) {
      operands.push_back(b.CastTo(
          writer.Fill(tokens[i], i < 2 ? serving(tokens[i]) : outputs), dtype));
    }
    const auto add_gate = [&](Expr x, const Axes& axes) {
      operands.push_back(b.CastTo(writer.Thin(x, axes), DType::kF32));
    };
    if (decay_) add_gate(*decay_, {batch, heads, {}, scope_.features});
    if (beta_) add_gate(*beta_, {batch, heads, {}});
    operands.push_back(
        b.CastTo(writer.Fill(f_.Read(*old_), states), DType::kF32));
    op_.update_rule = RuleWith(decay_.has_value(), beta_.has_value());
    std::vector<Value> results = b.AddNode({op_, operands});
    results.resize(2);
    const auto as_node = [&](Value x, const Axes& from, const Axes& to,
                             int id) {
      const Type& type = p_.region.nodes[id].types[0];
      return b.ReshapeTo(b.CastTo(p_.space.Arrange(b, x, from, to), type.dtype),
                         type.shape);
    };
    p_.result = as_node(results[0], outputs, result_, p_.root);
    p_.further_results = {
        {{update_.updated},
         as_node(results[1], states, updated_axes_, update_.updated)}};
    p_.skipped.push_back(update_.updated);
  }

  Probe& p_;
  Formula& f_;
  const StateUpdate& update_;
  StateScope scope_;
  DType wide_;
  LinearAttention op_;
  Axes result_;
  Element updated_;
  Axes updated_axes_;
  Vars channels_;
  std::optional<Element> old_;
  // The three terms. What the last one sums over is in `held_`.
  std::optional<Powers> kept_;
  std::optional<StateMonomial> written_;
  std::optional<StateMonomial> erased_;
  Powers held_;
  std::vector<Expr> inner_atoms_;
  Expr query_ = 0;
  Expr key_ = 0;
  Expr value_ = 0;
  std::optional<Expr> decay_;
  std::optional<Expr> beta_;
};

}  // namespace

Miss MatchRecurrence(Probe& probe, const StateUpdate& update) {
  return RecurrenceMatcher(probe, update).Run();
}

}  // namespace graft::recognition

#include "graft/passes/recognition/monomials.h"

#include <algorithm>

#include "graft/passes/recognition/factors.h"

namespace graft::recognition {
namespace {

using Polynomial = std::vector<StateMonomial>;

constexpr int kMaxExpansions = 96;
constexpr size_t kMaxMonomials = 6;

class Multiplier {
 public:
  Multiplier(Probe& probe, const StateScope& scope)
      : p_(probe), f_(probe.f), scope_(scope) {}

  // `inner` has the variables of the sum that `x` is in.
  Polynomial Expand(Expr x, VarSet inner) {
    const bool stateful = IsStateful(x);
    const VarSet vars = f_[x].vars;
    const bool by_feature = (vars & SetOf(scope_.features)) != 0;
    const bool square = by_feature && (vars & inner) != 0;
    if (const std::optional<double> number = f_.AsNumber(x))
      return {{.gain = *number}};
    if (!stateful && !square && !(by_feature && (vars & scope_.channels) != 0))
      return {{.atoms = {x}}};
    if (++steps_ > kMaxExpansions) return Fail();
    const Expr bare = f_.Bare(x);
    const Term& term = f_[bare];
    if (term.Is(Fn::kMul))
      return Times(Expand(term.of[0], inner), Expand(term.of[1], inner));
    if (term.Is(Fn::kNeg))
      return Times({{.gain = -1}}, Expand(term.of[0], inner));
    if (term.Is(Fn::kDiv) && !IsStateful(term.of[1]))
      return Times(Expand(term.of[0], inner), {{.divisors = {term.of[1]}}});
    if ((stateful || square) && (term.Is(Fn::kAdd) || term.Is(Fn::kSub))) {
      Polynomial sum = Expand(term.of[0], inner);
      std::ranges::move(Times({{.gain = term.Is(Fn::kAdd) ? 1.0 : -1.0}},
                              Expand(term.of[1], inner)),
                        std::back_inserter(sum));
      return sum;
    }
    if (const std::optional<Element> element = f_.AsElement(bare)) {
      if (element->value == scope_.state) return {{.state = element}};
      const Node& node = p_.explorer.node(*element);
      if (IsProduct(node) && p_.explorer.IsOpen(*element) &&
          (InnerExtent(p_.region, node) == 1 || (stateful && inner == 0)))
        return Open(*element, inner);
    }
    return stateful ? Fail() : Polynomial{{.atoms = {x}}};
  }

  bool failed() const { return failed_; }

 private:
  Polynomial Fail() {
    failed_ = true;
    return {};
  }

  bool IsStateful(Expr x) const {
    return std::ranges::any_of(f_.TermsOf(x), [&](Expr part) {
      return f_[part].form == Form::kRead &&
             scope_.dependent.contains(f_[part].tensor.node);
    });
  }

  Polynomial Open(const Element& element, VarSet inner) {
    const int id = element.value.node;
    if (InnerExtent(p_.region, p_.region.nodes[id]) == 0) return Fail();
    const Vars vars = p_.InnerAxis(id);
    p_.skipped.push_back(id);
    Polynomial all = {{.sum = vars}};
    for (const Element& factor :
         p_.explorer.Open(element, p_.space.Position(vars)))
      all = Times(all, Expand(p_.lifter.Lift(factor), inner | SetOf(vars)));
    return all;
  }

  Polynomial Times(const Polynomial& left, const Polynomial& right) {
    if (left.size() * right.size() > kMaxMonomials) return Fail();
    Polynomial product;
    for (const StateMonomial& a : left) {
      for (const StateMonomial& b : right) {
        if ((a.state && b.state) || (!a.sum.empty() && !b.sum.empty()))
          return Fail();
        StateMonomial& both = product.emplace_back(a);
        both.gain *= b.gain;
        std::ranges::copy(b.atoms, std::back_inserter(both.atoms));
        std::ranges::copy(b.divisors, std::back_inserter(both.divisors));
        if (b.state) both.state = b.state;
        if (!b.sum.empty()) both.sum = b.sum;
      }
    }
    return product;
  }

  Probe& p_;
  Formula& f_;
  const StateScope& scope_;
  int steps_ = 0;
  bool failed_ = false;
};

}  // namespace

std::optional<Polynomial> MultiplyOut(Probe& probe, const StateScope& scope,
                                      Expr element) {
  Multiplier multiplier(probe, scope);
  Polynomial all = multiplier.Expand(element, 0);
  if (multiplier.failed()) return std::nullopt;
  return all;
}

Expr Substitute(Probe& probe, Expr x, Var var, const Affine& value) {
  Formula& f = probe.f;
  const auto moved = [&](Affine index) {
    const Dim step = index.StepOf(var);
    index.steps.erase(var);
    return index + value * step;
  };
  if ((f[x].vars & SetOf({var})) == 0) return x;
  // Through a tensor that holds it, the result has a home too.
  if (!f.Homes(x).empty()) {
    Element home = f.Homes(x)[0];
    for (Affine& index : home.index) index = moved(index);
    return probe.lifter.Lift(home);
  }
  std::map<Expr, Expr> replacements;
  for (const Expr part : f.TermsOf(x)) {
    const Term& term = f[part];
    if (term.form == Form::kIndex)
      replacements[part] = f.Index(moved(term.index), term.type);
    if (term.form == Form::kTest)
      replacements[part] = f.Test(moved(term.index));
  }
  return f.Replace(x, std::move(replacements));
}

void Powers::Include(Formula& f, Expr x, int sign) {
  Factors factors = Factorise(f, x);
  if (!factors.masks.empty() || !factors.guards.empty() || factors.gain == 0)
    factors = {.above = {f.Bare(x)}};
  gain *= sign > 0 ? factors.gain : 1 / factors.gain;
  for (const Expr factor : factors.above) of[factor] += sign;
  for (const Expr factor : factors.below) of[factor] -= sign;
  std::erase_if(of, [](const auto& entry) { return entry.second == 0; });
}

Powers Powers::Along(const Formula& f, VarSet vars) const {
  Powers along{1, of};
  std::erase_if(along.of,
                [&](const auto& x) { return (f[x.first].vars & vars) == 0; });
  return along;
}

Powers Powers::operator*(const Powers& other) const {
  Powers product{gain * other.gain, of};
  for (const auto& [factor, power] : other.of) {
    product.of[factor] += power;
    if (product.of[factor] == 0) product.of.erase(factor);
  }
  return product;
}

std::optional<Powers> Powers::Over(const Powers& other) const {
  Powers rest{gain / other.gain, of};
  for (const auto& [factor, power] : other.of) {
    int& own = rest.of[factor];
    if (own / power < 1) return std::nullopt;
    own -= power;
    if (own == 0) rest.of.erase(factor);
  }
  return rest;
}

Expr Powers::Product(Formula& f, DType type) const {
  if (gain == 1 && of.size() == 1 && of.begin()->second == 1)
    return of.begin()->first;
  Expr product = f.Number(type, gain);
  for (const auto& [factor, power] : of) {
    for (int i = 0; i < std::abs(power); ++i)
      product = f.Apply(power > 0 ? Fn::kMul : Fn::kDiv,
                        {product, f.CastTo(factor, type)});
  }
  return product;
}

}  // namespace graft::recognition

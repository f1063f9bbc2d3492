// Multiplies out one element of a recurrence's new state.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "graft/passes/recognition/probe.h"

namespace graft::recognition {

// gain * all `atoms` / all `divisors`, times an element of the old state if it
// has one, and summed over the variables of `sum` if it has any.
struct StateMonomial {
  double gain = 1;
  std::vector<Expr> atoms;
  std::vector<Expr> divisors;
  std::optional<Element> state;
  Vars sum;
};

struct StateScope {
  Value state;              // The old one.
  std::set<int> dependent;  // The nodes that follow from it.
  Vars features;            // That the query is summed over.
  VarSet channels = 0;      // At most these.
};

// Nothing if the element is not linear in the state. No atom depends on that.
std::optional<std::vector<StateMonomial>> MultiplyOut(Probe& probe,
                                                      const StateScope& scope,
                                                      Expr element);

// `x` at another value of a variable.
Expr Substitute(Probe& probe, Expr x, Var var, const Affine& value);

// A product of factors that are no products themselves.
struct Powers {
  double gain = 1;
  std::map<Expr, int> of;

  void Include(Formula& f, Expr x, int sign = 1);
  // Those that vary along one of `vars`, without the gain.
  Powers Along(const Formula& f, VarSet vars) const;
  Powers operator*(const Powers& other) const;
  // Nothing unless it has all of the other's factors, which may be zero.
  std::optional<Powers> Over(const Powers& other) const;
  // Computed in `type`, unless it is a single factor.
  Expr Product(Formula& f, DType type) const;
};

}  // namespace graft::recognition

// Takes a term apart into factors, or into addends.
#pragma once

#include <vector>

#include "graft/passes/recognition/formula.h"

namespace graft::recognition {

// select(keep, kept, 0), which unlike a multiplication also removes NaN.
struct Guard {
  Expr keep = 0;
  Expr kept = 0;
};

// gain * all of `above` * all `masks` / all of `below`, under all `guards`.
struct Factors {
  double gain = 1;
  std::vector<Expr> above;
  std::vector<Expr> below;
  std::vector<Expr> masks;  // Conditions, as 1 or 0.
  std::vector<Guard> guards;

  // Multiplies by `x`. Casts between float types are dropped.
  void Include(Formula& f, Expr x);
};

Factors Factorise(Formula& f, Expr x);

// A sum that equals `factors`. Sums among them are multiplied out until each
// addend has a factor above that is `wanted`, or no sum holds such a term.
std::vector<Factors> SplitSums(Formula& f, const Factors& factors,
                               const std::function<bool(Expr)>& wanted);

struct Addend {
  double weight = 1;
  Expr term = 0;
};

// `x` as a weighted sum. Only terms for which `divisible` holds are taken
// apart.
std::vector<Addend> Addends(const Formula& f, Expr x,
                            const std::function<bool(Expr)>& divisible);

}  // namespace graft::recognition

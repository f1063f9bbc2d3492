// Turns an element of a tensor into a formula.
#pragma once

#include <map>
#include <vector>

#include "graft/passes/recognition/formula.h"

namespace graft::recognition {

class Lifter {
 public:
  Lifter(const Region& region, IndexSpace& space, ConstantInspector& constants,
         Explorer& explorer, Formula& formula)
      : region_(region),
        space_(space),
        constants_(constants),
        explorer_(explorer),
        f_(formula) {}

  // Looks behind every op that makes an element from one element of each
  // operand. What else it meets, it reads.
  Expr Lift(const Element& element);

 private:
  std::optional<Expr> Expand(const Element& element);
  std::optional<Expr> FromConstant(const Element& element);
  Expr FromBand(const Element& element, const Band& band);
  std::optional<Expr> FromConcat(const Element& element);
  std::optional<Expr> FromGather(const Element& element);
  std::optional<Expr> FromScatter(const Element& element);
  std::optional<Expr> FromCumSum(const Element& element);

  const Region& region_;
  IndexSpace& space_;
  ConstantInspector& constants_;
  Explorer& explorer_;
  Formula& f_;
  std::map<Value, std::vector<std::pair<Element, Expr>>> lifted_;
  int steps_ = 0;
  int depth_ = 0;
};

}  // namespace graft::recognition

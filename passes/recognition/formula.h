// What one element of a tensor is, as a scalar expression over index variables.
// Expressions are simplified as they are made and equal ones are one, so that
// different spellings meet.
#pragma once

#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "graft/passes/recognition/constants.h"
#include "graft/passes/recognition/explorer.h"

namespace graft::recognition {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The number of a term in its Formula.
using Expr = int;

enum class Form : uint8_t {
  kNumber,  // A float or a bool: `number`.
  kIndex,   // An integer: `index`.
  kTest,    // index >= 0
  kRead,    // tensor[of...]
  kScore,   // The product of a query and a key.
  kGiven,   // An element of `tensor`, which is in arm 1.
  kCast,
  kApply,  // `fn` of the terms in `of`.
};

struct Term {
  Form form = Form::kNumber;
  DType type = DType::kF32;
  Fn fn = Fn::kAdd;
  double number = 0;
  Affine index;
  Value tensor;
  bool wrap = false;  // Of a read: negative indices count from the end.
  std::vector<Expr> of;

  // These follow from the fields above.
  VarSet vars = 0;
  bool scored = false;  // It depends on the score.
  bool reads = false;   // It depends on a tensor.
  // The number of constants that it selects among; 0 if it does more.
  int cases = 0;

  bool Is(Fn other) const { return form == Form::kApply && fn == other; }
};

// Whether `fill` is so low that an ordinary score is lost when added to it, and
// that it has no weight beside one.
bool Swamps(double fill, DType type);

class Formula {
 public:
  Formula(const Region& region, IndexSpace& space, ConstantInspector& constants)
      : region_(region), space_(space), constants_(constants) {}

  const Term& operator[](Expr expr) const { return terms_[expr]; }

  Expr Number(DType type, double value);
  Expr Bool(bool value) { return Number(DType::kBool, value ? 1 : 0); }
  Expr Index(const Affine& index, DType type = DType::kI64);
  Expr Test(const Affine& index);
  Expr Read(const Element& element);
  Expr Read(Value tensor, std::vector<Expr> index, bool wrap);
  Expr Score(DType type, VarSet vars);
  Expr Given(Value tensor, DType type, VarSet vars);
  Expr CastTo(Expr x, DType type);
  Expr Apply(Fn fn, std::vector<Expr> of);
  Expr Not(Expr x);
  Expr Select(Expr condition, Expr then, Expr otherwise);
  // `then` where `condition` holds, and a number elsewhere.
  Expr Where(Expr condition, Expr then, double otherwise);
  Expr All(const std::vector<Expr>& conditions);

  std::optional<double> AsNumber(Expr x) const;
  // For a read whose indices are all affine.
  std::optional<Element> AsElement(Expr x) const;
  // Without the casts between float types around it.
  Expr Bare(Expr x) const;
  // The terms of `x`, each once, operands first.
  std::vector<Expr> TermsOf(Expr x) const;
  // The conditions that `x` is the conjunction of.
  std::vector<Expr> Conjuncts(Expr x) const;

  // `x` with terms exchanged for others.
  Expr Replace(Expr x, std::map<Expr, Expr> replacements);
  // What `x` comes to wherever `condition` holds.
  Expr Assume(Expr x, Expr condition);

  // The values that `x` can have, if products of tensors are of ordinary size.
  Interval Bounds(Expr x);
  // Whether `x` stays far from the fills that swamp a score.
  bool IsOrdinary(Expr x);

  // Tensors of the graph that hold `x`, the earliest first.
  const std::vector<Element>& Homes(Expr x) { return homes_[x]; }
  void AddHome(Expr x, const Element& element);
  // The node that made `x`, or the term that `x` was rewritten from.
  std::optional<int> Origin(Expr x) const;

 private:
  using Maker = std::function<Expr(std::vector<Expr>)>;

  Expr Intern(Term term);
  Expr Plain(Fn fn, std::vector<Expr> of);
  bool NonNegative(const Affine& index) const;
  bool IsZero(Expr x) const;
  std::optional<Expr> IndexIfFits(const Affine& index, DType type);
  std::optional<Expr> Fold(const Op& op, DType type,
                           const std::vector<Expr>& of);
  std::optional<Expr> Distribute(const std::vector<Expr>& of,
                                 const Maker& make);
  std::optional<Expr> SimplifyLogic(Fn fn, Expr a, Expr b);
  std::optional<Expr> SimplifyIndices(Fn fn, Expr a, Expr b);
  std::optional<Expr> SimplifyComparison(Fn fn, Expr a, Expr b);
  std::optional<Expr> SimplifyArithmetic(Fn fn, Expr a, Expr b);
  Expr Rebuild(Expr x, std::map<Expr, Expr>& done);
  Interval ReadBounds(const Term& term);
  Interval ApplyBounds(const Term& term);

  const Region& region_;
  IndexSpace& space_;
  ConstantInspector& constants_;
  std::deque<Term> terms_;
  std::unordered_multimap<size_t, Expr> by_hash_;
  std::map<Expr, Expr> negations_;
  std::map<Expr, Interval> bounds_;
  std::map<Expr, std::vector<Element>> homes_;
  std::map<Expr, int> origins_;
  bool assuming_ = false;
  std::vector<Affine> facts_;  // While assuming: indices that are not negative.
};

}  // namespace graft::recognition

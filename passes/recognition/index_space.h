// Indices as affine functions of variables. An axis is a mixed-radix number
// whose digits are variables; a reshape regroups digits, splitting one if it
// must. So an axis is known by where it came from, never by its size.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "graft/ir/builder.h"
#include "graft/passes/recognition/size_facts.h"

namespace graft::recognition {

// Runs from 0 to its extent - 1, which is never the constant 0.
using Var = int;
// Most significant first. An axis of extent 1 has none.
using Vars = std::vector<Var>;
// The variables of each axis of a tensor.
using Axes = std::vector<Vars>;
// One bit for each variable.
using VarSet = uint64_t;

VarSet SetOf(const Vars& vars);
Vars Flatten(const Axes& axes);
// Those of `vars` that are in `set`, in their order.
Vars Among(const Vars& vars, VarSet set);
// `axes` with no variables but those in `set`,
Axes Only(Axes axes, VarSet set);
// and with extent 1 for those that have none of them.
Axes ThinOut(Axes axes, VarSet set);

// offset + the sum of step * variable.
struct Affine {
  Dim offset;
  std::map<Var, Dim> steps;

  bool valid() const;
  VarSet vars() const;
  bool is_number() const { return steps.empty() && offset.is_constant(); }
  Dim StepOf(Var var) const;

  bool operator==(const Affine&) const = default;
  Affine operator+(const Affine& other) const;
  Affine operator-(const Affine& other) const { return *this + other * -1; }
  Affine operator+(const Dim& size) const { return {offset + size, steps}; }
  Affine operator*(const Dim& size) const;
};

class IndexSpace {
 public:
  explicit IndexSpace(const SymbolRanges& ranges)
      : ranges_(&ranges), facts_(ranges) {}

  // The digits of the axis called (`owner`, `number`) that has this extent,
  // made on first use.
  Vars Axis(int owner, int number, const Dim& extent);
  // Starts over, and from now on takes only the extents given to KnowPositive
  // to be so. False if it has done that before.
  bool AllowEmptyAxes();
  void KnowPositive(const Dim& extent) { facts_.KnowPositive(extent); }
  // Grows whenever a variable is split or a size is learnt, which outdates the
  // indices made so far.
  int revision() const { return revision_; }
  // Whether variables that a match can do without may still be made.
  bool has_room() const;

  Dim Extent(const Vars& vars) const;
  Affine Position(const Vars& vars) const;
  // The reverse of Position, if `index` visits each of `extent` places once.
  std::optional<Vars> Digits(const Affine& index, const Dim& extent) const;
  // Quotient and remainder, if both are affine.
  std::optional<std::pair<Affine, Affine>> Divide(const Affine& index,
                                                  const Dim& divisor);

  // Proofs hold wherever the variables have a value, so they take every axis to
  // have an element. False means "not proved".
  bool NonNegative(const Affine& index) const;
  bool Within(const Affine& index, const Dim& extent) const;
  Range Bounds(const Affine& index) const;
  Dim Simplify(const Dim& size) const { return size.Simplify(facts_.ranges()); }

  // A size of the graph, in the terms that the variables' extents use.
  Dim Known(const Dim& size) const { return facts_.Known(size); }
  Shape Known(Shape shape) const;
  // Learns what it can from two shapes having equally many elements.
  void LearnFromReshape(Shape a, Shape b);

  // Adds the layout ops that take `value` from one set of axes to another.
  // Variables that only `to` has are broadcast.
  Value Arrange(Builder& builder, Value value, const Axes& from,
                const Axes& to) const;

 private:
  struct Entry {
    Dim extent;
    Vars parts;
  };

  Var NewVar(const Dim& extent);
  Vars Leaves(Var var) const;
  Affine InLeaves(const Affine& index) const;
  bool SplitAt(Var var, const Dim& step, const Dim& divisor);
  std::optional<Dim> Lowest(const Affine& index) const;

  const SymbolRanges* ranges_;
  SizeFacts facts_;
  bool allows_empty_ = false;
  std::vector<Entry> entries_;
  std::map<std::tuple<int, int, std::string>, Var> named_;
  int revision_ = 0;
};

}  // namespace graft::recognition

// Finds the conditions that hide a key, and proves which depend on nothing but
// the positions of query and key.
#pragma once

#include <optional>
#include <vector>

#include "graft/passes/recognition/formula.h"

namespace graft::recognition {

// select(all of hard, select(all of soft, shown, fill), -inf)
struct Masks {
  std::vector<Expr> hard;
  std::vector<Expr> soft;
  double fill = -kInfinity;
  Expr shown = 0;
};

// A condition is a mask if the scores come to a constant wherever it fails. So
// it does not matter by what arithmetic it reaches them.
Masks PeelMasks(Formula& f, Expr scores);

// The query's and the key's number along their axes.
struct Positions {
  Vars queries;
  Vars keys;
};

// slope * (key - query) + rest, where `rest` depends on neither.
struct Diagonal {
  Dim slope;
  Affine rest;
};

std::optional<Diagonal> AsDiagonal(const IndexSpace& space,
                                   const Positions& positions,
                                   const Affine& index);

// The variables among `candidates` that `x` sets against the keys as a
// position; empty if there are none.
Vars FindQueries(const Formula& f, const IndexSpace& space, Expr x,
                 const Vars& keys, VarSet candidates);

// A key is visible if key - query <= upper, key < length, either
// key - query >= lower or key < prefix, and all of `rest` hold. If both edges
// are there, they are a positive constant apart.
struct KeyBand {
  std::optional<Dim> upper;
  std::optional<Dim> lower;
  std::optional<Dim> length;
  int64_t prefix = 0;
  std::vector<Expr> rest;

  // Whether every query is proved to see a key.
  bool NeverEmpty(const IndexSpace& space, const Positions& positions) const;
};

KeyBand FindKeyBand(const Formula& f, const IndexSpace& space,
                    const Positions& positions,
                    const std::vector<Expr>& conditions);

// The number of leading keys that `condition` shows, as an i64, if it compares
// the key with a value that is known only at run time.
std::optional<Expr> AsKeyCount(Formula& f, const IndexSpace& space,
                               const Vars& keys, Expr condition);

}  // namespace graft::recognition

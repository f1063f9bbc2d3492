// What is known of the sizes while a site runs.
#pragma once

#include <vector>

#include "graft/ir/dim.h"

namespace graft::recognition {

// A range cannot bound a sum. So where a table is sliced by `past + new`, the
// slice's size is a minimum, and only the ops after it say which side wins.
class SizeFacts {
 public:
  explicit SizeFacts(SymbolRanges ranges) : ranges_(std::move(ranges)) {}

  const SymbolRanges& ranges() const { return ranges_; }
  void KnowPositive(const Dim& size);
  // `smaller` equals `size`. False if that tells nothing new.
  bool KnowEqual(const Dim& smaller, const Dim& size);

  // Tries both sides of each minimum and maximum. False means "not proved".
  bool AtMost(const Dim& a, const Dim& b) const;
  // Without the minima and maxima that KnowEqual has decided.
  Dim Known(const Dim& size) const;

 private:
  SymbolRanges ranges_;
  std::vector<Dim> slacks_;  // None is negative.
};

}  // namespace graft::recognition

// What weights are normalised over, and how to look into it.
#pragma once

#include <optional>
#include <vector>

#include "graft/passes/recognition/factors.h"
#include "graft/passes/recognition/probe.h"

namespace graft::recognition {

// A softmax op's row, or a sum of exponentials.
struct Segment {
  Expr read = 0;
  Dim extent;

  bool operator==(const Segment&) const = default;
};

// The columns that a weight is normalised over.
struct Denominator {
  std::vector<Segment> segments;  // None if it is not normalised.
  std::optional<Expr> sink;       // One more column.
  std::optional<Expr> shift;      // Subtracted from each logit, so it cancels.
  std::optional<Expr> total;      // The divisor, unless the softmax op has it.

  bool operator==(const Denominator&) const = default;
};

bool IsSoftmaxRead(const Probe& p, Expr x);

// What a sum adds up at `place`. Its guards are among the masks too.
Factors OpenSum(Probe& p, Expr sum, const Affine& place);
// Its exponent, if that is one exponential under masks.
std::optional<Expr> ExponentOf(const Formula& f, const Factors& summed);

// `logit` before the shift was subtracted.
Expr Unshifted(Formula& f, Expr logit, std::optional<Expr> shift);

// The logit at `place` in a segment, with the masks that its sum has.
std::optional<Expr> LogitAt(Probe& probe, const Denominator& denominator,
                            const Segment& segment, const Affine& place);

}  // namespace graft::recognition

// Finds the rule behind a constant tensor by looking at its elements.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "graft/ir/tensor.h"

namespace graft::recognition {

// The real numbers from `min` to `max`. It says nothing of NaN.
struct Interval {
  double min;
  double max;
};

// Integers that grow evenly along each axis.
struct Ramp {
  int64_t first = 0;
  Extents steps;
};

// Every matrix over two axes holds `outside`, except where column - row is at
// most `upper`, and either is at least `lower` or has a column below `prefix`.
struct Band {
  int row_axis = 0;
  int column_axis = 0;
  int64_t upper = 0;
  std::optional<int64_t> lower;
  int64_t prefix = 0;
  double outside = 0;
  std::optional<double> inside;  // If all those elements are equal.
};

struct Pattern {
  bool uniform = false;
  std::optional<Ramp> ramp;
  std::optional<Band> band;
};

// Remembers its answers, for tensors that outlive it.
class ConstantInspector {
 public:
  const Pattern& Inspect(const Tensor& tensor);
  Interval Extremes(const Tensor& tensor);

 private:
  std::map<const Tensor*, Pattern> patterns_;
  std::map<const Tensor*, Interval> extremes_;
  // The latest tensors with a band. Layers often hold copies of one.
  std::vector<const Tensor*> banded_;
};

}  // namespace graft::recognition

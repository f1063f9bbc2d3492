// Reads coded rows into the operands of a dequantize op, or into plain floats.
#pragma once

#include "graft/ir/quantised.h"

namespace graft::quantised {

struct RowPlace {
  size_t source = 0;
  int64_t row = 0;
};

// Matrices whose rows come from sources of one format.
struct Matrices {
  std::vector<RowSource> sources;
  std::function<RowPlace(int64_t row)> place;  // Of all matrices in turn.
  Extents leading;
  int64_t rows = 0;
  int64_t depth = 0;
};

// The codes, then the format's inputs. All are made when one is first looked
// at.
std::vector<Tensor> PackInPanels(Matrices matrices);

// A tensor of what the codes stand for, which reads them along `axis` if its
// elements are ever looked at.
Tensor AsTensor(Quantised quantised, int64_t axis, DType dtype, Extents shape);

}  // namespace graft::quantised

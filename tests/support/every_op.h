// Graphs that use every op and function between them.
#pragma once

#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft::test {

// Each function that takes `dtype`, on inputs of shapes [rows,37] and [37].
Graph EveryFunction(DType dtype);
// A cast of an input of shape [rows,37] to each type.
Graph EveryCast(DType dtype);
// The layout, indexing, row and product ops. Its symbol is `rows`, from 2 on.
Graph EveryStructuralOp(DType dtype);

}  // namespace graft::test

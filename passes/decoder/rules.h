// The description of each primitive's result, from those of its operands.
#pragma once

#include "graft/ir/ops.h"
#include "graft/ir/view.h"
#include "graft/passes/decoder/description.h"

namespace graft::dependence {

// constant_rules.cc

Description OfConstant(const Frame& frame, const Tensor& tensor);
// For a constant that is a causal or windowed mask of all positions.
std::optional<Description> OfMaskTable(const Frame& frame,
                                       const Tensor& tensor);

// movement_rules.cc

Description OfIota(const Frame& frame, const Dim& length);
Description OfBroadcast(const Frame& frame, Description x, const Shape& shape);
Description OfSlice(const Frame& frame, Description x, const Slice& op);
Description OfGather(const Frame& frame, Description data,
                     std::vector<Description> indices, int64_t axis);
// For a gather of the windows of a short convolution, from tokens that start
// before the call's. `places` are its indices, which may lie outside the data.
std::optional<Description> OfWindows(const Frame& frame, Description data,
                                     const View& places, int64_t axis);

// Whether a node puts a call's new entries into the cache that holds the same
// values for the earlier tokens. Only then is the seam between them no split.
enum class Seam : uint8_t {
  kOther,
  kCache,        // Its result is that cache.
  kBeforeWrite,  // It makes the room that such a scatter fills.
};

Description OfConcat(const Frame& frame, std::vector<Description> parts,
                     int64_t axis, Seam seam);
Description OfScatter(const Frame& frame, std::vector<Description> operands,
                      const Scatter& op, Seam seam);

// arithmetic_rules.cc

Description OfElementwise(const Frame& frame, Fn fn,
                          std::vector<Description> operands, DType result);
Description OfCast(const Frame& frame, const Description& x, DType to);
Description OfReduce(const Frame& frame, Description x, const Reduce& op,
                     DType dtype);
Description OfCumSum(const Frame& frame, Description x, int64_t axis);
Description OfSoftmax(const Frame& frame, const Description& x, int64_t axis,
                      DType dtype);
Description OfMatMul(const Frame& frame, Description left, Description right,
                     DType dtype);
// For an op that makes `extent` values from all of an axis, such as positions.
Description OfWholeAxis(const Frame& frame, Description x, int64_t axis,
                        const Dim& extent);
// The output and the last state, if the first has taken in all earlier tokens
// and only the next call reads the last.
std::vector<Description> OfRecurrence(const Frame& frame,
                                      std::vector<Description> operands);
// For an op of which nothing is known.
Description OfUnknown(const Frame& frame, const Shape& shape);

}  // namespace graft::dependence

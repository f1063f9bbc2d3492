// Axes that an op is told at run time.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// Whether an input is given, and depends on tensor data.
bool IsData(NodeContext& c, size_t input);

// A run fails if an axis is outside the rank.
struct DataAxes {
  int64_t count = 0;
  Value numbers;  // i64[count], none negative.
  Value listed;   // bool[rank].

  static absl::StatusOr<DataAxes> From(NodeContext& c, Value given,
                                       int64_t rank);

  // `values` has one for each listed axis, and `others` one for every axis.
  Value Spread(NodeContext& c, Value values, Value others) const;
  // The extents of the axes that are not listed.
  absl::StatusOr<Shape> Without(NodeContext& c, const Shape& shape) const;
  // The opposite: `shape` with extents of 1 at the listed axes.
  absl::StatusOr<Shape> WithOnes(NodeContext& c, const Shape& shape) const;

 private:
  Value Unlisted(NodeContext& c) const;
};

}  // namespace graft::onnx

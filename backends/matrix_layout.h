#pragma once

#include <optional>

#include "graft/ir/dim.h"

namespace graft {

// How BLAS sees a matrix: rows that are `pitch` apart, or the transpose of
// such.
struct MatrixLayout {
  bool transposed = false;
  Dim pitch;
};

// Empty if BLAS cannot take these strides at every size in `ranges`.
inline std::optional<MatrixLayout> BlasLayout(const Dim& rows,
                                              const Dim& columns,
                                              const Dim& row_stride,
                                              const Dim& column_stride,
                                              const SymbolRanges& ranges = {}) {
  const auto pitch = [&](const Dim& lines, const Dim& length,
                         const Dim& between,
                         const Dim& within) -> std::optional<Dim> {
    const Dim& distance = lines == 1 ? length : between;
    const bool fits = (length == 1 || within == 1) &&
                      ProveLessEqual(length, distance, ranges) &&
                      distance.Bounds(ranges).max <= INT32_MAX &&
                      lines.Bounds(ranges).max <= INT32_MAX;
    return fits ? std::optional(distance) : std::nullopt;
  };
  if (const auto found = pitch(rows, columns, row_stride, column_stride))
    return MatrixLayout{false, *found};
  if (const auto found = pitch(columns, rows, column_stride, row_stride))
    return MatrixLayout{true, *found};
  return std::nullopt;
}

}  // namespace graft

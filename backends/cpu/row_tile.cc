#include "graft/backends/cpu/row_tile.h"

#include <algorithm>

namespace graft::cpu {
namespace {

// Repeats the last of `count` addresses for as long as Rows asks.
Rows Completed(RowAddresses& table, int count, int64_t width, DType dtype) {
  table.resize(WholeTiles(count) + kRowsAhead);
  if (count > 0)
    std::fill(table.begin() + count, table.end(), table[count - 1]);
  return {table.data(), count, Padded(width), dtype};
}

}  // namespace

void LoadRow(DType dtype, const void* from, int64_t stride, int64_t width,
             float* to) {
  Widen(dtype, from, stride, width, to);
  std::fill(to + width, to + Padded(width), 0);
}

Rows RowsOf(Matrix matrix, int count, int64_t width, RowAddresses& table) {
  table.resize(count);
  for (int i = 0; i < count; ++i) table[i] = matrix[i];
  return Completed(table, count, width, DType::kF32);
}

Rows RowTile::InPlace() {
  return loadable() ? Completed(at_, count_, width_, dtype_) : Copied();
}

Rows RowTile::Copied() {
  const Matrix copy = copy_.Take(count_, width_);
  for (int i = 0; i < count_; ++i)
    LoadRow(dtype_, at_[i], stride_, width_, copy[i]);
  return RowsOf(copy, count_, width_, copied_);
}

Rows RowTile::Transposed() {
  const Matrix transposed = transposed_.Take(Padded(width_), count_);
  Transpose(InPlace(), transposed);
  return RowsOf(transposed, static_cast<int>(width_), count_, channels_);
}

}  // namespace graft::cpu

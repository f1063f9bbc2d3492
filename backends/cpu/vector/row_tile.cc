#include "graft/backends/cpu/vector/row_tile.h"

#include <algorithm>

namespace graft::cpu {
namespace {

// A table never shrinks, and has room for the longest run from the start.
void Resize(RowAddresses& table, int count) {
  const size_t size = WholeTiles(std::max(count, kLongestRun)) + kRowsAhead;
  if (table.size() < size) table.resize(size);
}

// Repeats the last of `count` addresses for as long as Rows asks.
Rows Completed(RowAddresses& table, int count, int64_t width, DType dtype) {
  if (count > 0)
    std::fill(table.begin() + count,
              table.begin() + WholeTiles(count) + kRowsAhead, table[count - 1]);
  return {table.data(), count, Padded(width), dtype};
}

}  // namespace

void LoadRow(DType dtype, const void* from, int64_t stride, int64_t width,
             float* to) {
  Widen(dtype, from, stride, width, to);
  std::fill(to + width, to + Padded(width), 0);
}

Rows RowsOf(Matrix matrix, int count, int64_t width, RowAddresses& table) {
  Resize(table, count);
  for (int i = 0; i < count; ++i) table[i] = matrix[i];
  return Completed(table, count, width, DType::kF32);
}

const void** RowTile::Replace(int count) {
  count_ = count;
  Resize(at_, count);
  return at_.data();
}

void RowTile::Replace(int count, const void* first, int64_t stride) {
  const void** to = Replace(count);
  const int64_t step = stride * SizeOf(dtype_);
  for (int i = 0; i < count; ++i)
    to[i] = static_cast<const std::byte*>(first) + i * step;
}

Rows RowTile::InPlace() {
  return loadable() ? Completed(at_, count_, width_, dtype_) : Copied();
}

Rows RowTile::Copied() {
  const Matrix copy = copy_.Take(count_, width_);
  if (loadable()) WidenRows(Completed(at_, count_, width_, dtype_), copy);
  for (int i = 0; !loadable() && i < count_; ++i)
    LoadRow(dtype_, at_[i], stride_, width_, copy[i]);
  return RowsOf(copy, count_, width_, copied_);
}

Rows RowTile::Transposed() {
  const Matrix transposed = transposed_.Take(Padded(width_), count_);
  Transpose(InPlace(), transposed);
  return RowsOf(transposed, static_cast<int>(width_), count_, channels_);
}

}  // namespace graft::cpu

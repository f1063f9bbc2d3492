#include "graft/backends/cpu/row_tile.h"

#include <algorithm>

namespace graft::cpu {

void LoadRow(DType dtype, const void* from, int64_t stride, int64_t width,
             float* to) {
  Widen(dtype, from, stride, width, to);
  std::fill(to + width, to + Padded(width), 0);
}

Rows RowsOf(Matrix matrix, int count, int64_t width,
            std::vector<const void*>& table) {
  table.resize(Padded(count));
  for (int i = 0; i < std::ssize(table); ++i)
    table[i] = matrix[std::min(i, count - 1)];
  return {table.data(), count, Padded(width)};
}

Rows RowTile::InPlace(const RowAddresses& at, int count,
                      const RowAddresses& ahead) {
  return Loadable() ? Rows{at.data(), count, width_, dtype_, ahead.data()}
                    : Copied(at, count);
}

Rows RowTile::Copied(const RowAddresses& at, int count) {
  const Matrix copy = copy_.Take(count, width_);
  for (int i = 0; i < count; ++i)
    LoadRow(dtype_, at[i], stride_, width_, copy[i]);
  return RowsOf(copy, count, width_, copied_);
}

Rows RowTile::Transposed(const RowAddresses& at, int count) {
  const Matrix transposed = transposed_.Take(Padded(width_), kTile);
  Transpose(InPlace(at, count, at), transposed);
  return RowsOf(transposed, static_cast<int>(width_), count, channels_);
}

}  // namespace graft::cpu

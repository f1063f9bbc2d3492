// Rows of a strided tensor, in the forms that products take.
#pragma once

#include <vector>

#include "graft/backends/calls/params.h"
#include "graft/backends/cpu/vector/vector.h"

namespace graft::cpu {

inline void* Address(const attention::Strided& tensor, DType dtype,
                     int64_t offset) {
  return static_cast<std::byte*>(tensor.data) + offset * SizeOf(dtype);
}

// Widens one row, and fills the rest of Padded(width) with zeros.
void LoadRow(DType dtype, const void* from, int64_t stride, int64_t width,
             float* to);

// Few rows wait for memory, which is fastest in long runs. So they are
// multiplied with up to this many at a time.
inline constexpr int kLongestRun = 16 * kTile;

using RowAddresses = std::vector<const void*>;

// The first `count` rows of a matrix; `table` keeps their addresses.
Rows RowsOf(Matrix matrix, int count, int64_t width, RowAddresses& table);

// Some rows at a time. What it returns holds until they are replaced.
class RowTile {
 public:
  void Describe(DType dtype, int64_t width, int64_t channel_stride) {
    dtype_ = dtype;
    width_ = width;
    stride_ = channel_stride;
  }
  // Whether vectors can load the rows where they are.
  bool loadable() const { return stride_ == 1 && width_ % kLanes == 0; }

  // Returns room for the address of each new row.
  const void** Replace(int count);
  // With rows that are `stride` elements apart.
  void Replace(int count, const void* first, int64_t stride);

  // As Copied unless they are loadable.
  Rows InPlace();
  // As neighbouring rows of f32, which is worth it if they are read often.
  Rows Copied();
  // A row for each channel.
  Rows Transposed();

 private:
  DType dtype_ = DType::kF32;
  int64_t width_ = 0;
  int64_t stride_ = 0;
  int count_ = 0;
  RowAddresses at_;
  Scratch copy_;
  Scratch transposed_;
  RowAddresses copied_;
  RowAddresses channels_;
};

}  // namespace graft::cpu

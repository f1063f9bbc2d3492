// Up to kTile rows of a strided tensor, in the forms that products take.
#pragma once

#include <array>

#include "graft/backends/attention/params.h"
#include "graft/backends/cpu/vector/vector.h"

namespace graft::cpu {

inline void* Address(const attention::Strided& tensor, DType dtype,
                     int64_t offset) {
  return static_cast<std::byte*>(tensor.data) + offset * SizeOf(dtype);
}

// Widens one row, and fills the rest of Padded(width) with zeros.
void LoadRow(DType dtype, const void* from, int64_t stride, int64_t width,
             float* to);

// The first `count` rows of a matrix; `table` keeps their addresses.
Rows RowsOf(Matrix matrix, int count, int64_t width,
            std::vector<const void*>& table);

// The addresses of a tile's rows. Those past its end repeat the last.
using RowAddresses = std::array<const void*, kTile>;

// What it returns holds until the next call.
class RowTile {
 public:
  void Describe(DType dtype, int64_t width, int64_t channel_stride) {
    dtype_ = dtype;
    width_ = width;
    stride_ = channel_stride;
  }

  // Where they are, if vectors can load them there; else as Copied.
  Rows InPlace(const RowAddresses& at, int count, const RowAddresses& ahead);
  // As neighbouring rows of f32, which is worth it if they are read often.
  Rows Copied(const RowAddresses& at, int count);
  // A row for each channel.
  Rows Transposed(const RowAddresses& at, int count);

 private:
  bool Loadable() const { return stride_ == 1 && width_ % kLanes == 0; }

  DType dtype_ = DType::kF32;
  int64_t width_ = 0;
  int64_t stride_ = 0;
  Scratch copy_;
  Scratch transposed_;
  std::vector<const void*> copied_;
  std::vector<const void*> channels_;
};

}  // namespace graft::cpu

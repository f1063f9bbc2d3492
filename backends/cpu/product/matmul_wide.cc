// Matrix products of f64 and of integers.
#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/product/matmul.h"
#include "graft/backends/cpu/vector/cursor.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/backends/cpu/vector/wide_products.h"
#include "graft/ir/support/interrupt.h"

namespace graft::cpu {
namespace {

// A panel of this depth stays in the L1 cache, and a task's sums in the L2.
constexpr int64_t kWideDepth = 128;
constexpr int64_t kWideTaskRows = 192;
constexpr int64_t kWideTaskColumns = 256;

struct WideBlock {
  int64_t row;
  int64_t column;
  int64_t rows;
  int64_t columns;
};

// The matrix at a position in the leading axes.
class WideMatrix {
 public:
  WideMatrix(const TensorRef& tensor, const Extents& batch, int64_t position)
      : tensor_(tensor),
        row_stride_(tensor.strides.end()[-2]),
        column_stride_(tensor.strides.back()) {
    for (auto axis = std::ssize(batch) - 3; axis >= 0; --axis) {
      offset_ += position % batch[axis] * tensor.strides[axis];
      position /= batch[axis];
    }
  }

  template <class T>
  void Read(const WideBlock& block, int64_t pitch, T* to) const {
    for (int64_t i = 0; i < block.rows; ++i) {
      LoadRun(tensor_.dtype, Row(block, i), column_stride_, block.columns,
              to + i * pitch);
    }
  }

  template <class T>
  void Write(const WideBlock& block, int64_t pitch, const T* from) const {
    for (int64_t i = 0; i < block.rows; ++i) {
      StoreRun(tensor_.dtype, Row(block, i), column_stride_, block.columns,
               from + i * pitch);
    }
  }

 private:
  void* Row(const WideBlock& block, int64_t i) const {
    return tensor_.At(offset_ + (block.row + i) * row_stride_ +
                      block.column * column_stride_);
  }

  const TensorRef& tensor_;
  int64_t row_stride_;
  int64_t column_stride_;
  int64_t offset_ = 0;
};

// Sums wrap around.
void MultiplyAddIntegers(const int64_t* a, int rows, int depth,
                         const int64_t* panel, int64_t* c) {
  for (int64_t i = 0; i < rows; ++i, c += kWideColumns) {
    for (int64_t k = 0; k < depth; ++k) {
      const auto factor = static_cast<uint64_t>(a[i * depth + k]);
      for (int64_t j = 0; j < kWideColumns; ++j)
        c[j] =
            static_cast<int64_t>(c[j] + factor * panel[k * kWideColumns + j]);
    }
  }
}

// The sums of a tile lie panel after panel. Those past its edge are dropped.
template <class T, auto kMultiplyAdd>
void MultiplyWideTile(const WideMatrix& left, const WideMatrix& right,
                      int64_t depth, const WideBlock& tile,
                      const WideMatrix& output) {
  const int64_t most = std::min(kWideDepth, depth);
  std::vector<T> a(tile.rows * most);
  std::vector<T> panel(most * kWideColumns);
  std::vector<T> sums(tile.rows * RoundUp(tile.columns, kWideColumns));
  const auto columns_from = [&](int64_t j) {
    return std::min<int64_t>(kWideColumns, tile.columns - j);
  };
  for (int64_t k = 0; k < depth; k += kWideDepth) {
    CheckInterrupt();
    const int64_t part = std::min(kWideDepth, depth - k);
    left.Read({tile.row, k, tile.rows, part}, part, a.data());
    for (int64_t j = 0; j < tile.columns; j += kWideColumns) {
      right.Read({k, tile.column + j, part, columns_from(j)}, kWideColumns,
                 panel.data());
      kMultiplyAdd(a.data(), static_cast<int>(tile.rows),
                   static_cast<int>(part), panel.data(), &sums[j * tile.rows]);
    }
  }
  for (int64_t j = 0; j < tile.columns; j += kWideColumns) {
    output.Write({tile.row, tile.column + j, tile.rows, columns_from(j)},
                 kWideColumns, &sums[j * tile.rows]);
  }
}

}  // namespace

void MultiplyWide(const TensorRef& left, const TensorRef& right,
                  const TensorRef& output) {
  if (output.size() == 0) return;
  const int64_t m = output.shape.end()[-2];
  const int64_t n = output.shape.back();
  const int64_t depth = left.shape.back();
  const int64_t across = CeilDiv(n, kWideTaskColumns);
  const int64_t each = CeilDiv(m, kWideTaskRows) * across;
  const auto multiply = IsFloat(output.dtype)
                            ? MultiplyWideTile<double, MultiplyAddWide>
                            : MultiplyWideTile<int64_t, MultiplyAddIntegers>;
  const double work =
      static_cast<double>(output.size()) * static_cast<double>(depth);
  RunTasks(output.size() / (m * n) * each, work, [&](size_t i) {
    const auto task = static_cast<int64_t>(i);
    const auto matrix = [&](const TensorRef& tensor) {
      return WideMatrix(tensor, output.shape, task / each);
    };
    const int64_t row = task % each / across * kWideTaskRows;
    const int64_t column = task % across * kWideTaskColumns;
    multiply(matrix(left), matrix(right), depth,
             {row, column, std::min(kWideTaskRows, m - row),
              std::min(kWideTaskColumns, n - column)},
             matrix(output));
  });
}

}  // namespace graft::cpu

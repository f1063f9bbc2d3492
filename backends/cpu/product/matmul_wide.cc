// Matrix products of f64, which go to BLAS, and of integers.
#include <cblas.h>

#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/product/matmul.h"
#include "graft/backends/cpu/vector/cursor.h"
#include "graft/backends/matrix_layout.h"
#include "graft/ir/support/interrupt.h"

namespace graft::cpu {
namespace {

// The matrix at one index of the leading axes.
TensorRef MatrixAt(const TensorRef& tensor, const Extents& index) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < index.size(); ++axis)
    offset += index[axis] * tensor.strides[axis];
  return {tensor.At(offset),
          tensor.dtype,
          {tensor.shape.end() - 2, tensor.shape.end()},
          {tensor.strides.end() - 2, tensor.strides.end()}};
}

// A matrix of T that BLAS can read: the original if possible, else a copy.
template <class T>
class WideOperand {
 public:
  void Load(TensorRef matrix) {
    const auto layout = BlasLayout(matrix.shape[0], matrix.shape[1],
                                   matrix.strides[0], matrix.strides[1]);
    transposed_ = layout && layout->transposed;
    if (layout && std::is_same_v<T, double>) {
      data_ = static_cast<const T*>(matrix.data);
      pitch_ = layout->pitch.offset();
      return;
    }
    if (transposed_) {
      std::swap(matrix.shape[0], matrix.shape[1]);
      std::swap(matrix.strides[0], matrix.strides[1]);
    }
    copy_.resize(matrix.size());
    Cursor(matrix).Read(std::span(copy_));
    data_ = copy_.data();
    pitch_ = matrix.shape[1];
  }

  const T* data() const { return data_; }
  int pitch() const { return static_cast<int>(pitch_); }
  CBLAS_TRANSPOSE operation() const {
    return transposed_ ? CblasTrans : CblasNoTrans;
  }
  T At(int64_t row, int64_t column) const {
    return transposed_ ? data_[column * pitch_ + row]
                       : data_[row * pitch_ + column];
  }

 private:
  std::vector<T> copy_;
  const T* data_ = nullptr;
  int64_t pitch_ = 0;
  bool transposed_ = false;
};

void Product(const WideOperand<double>& a, const WideOperand<double>& b, int m,
             int n, int k, double* c) {
  cblas_dgemm(CblasRowMajor, a.operation(), b.operation(), m, n, k, 1, a.data(),
              a.pitch(), b.data(), b.pitch(), 0, c, n);
}

void Product(const WideOperand<int64_t>& a, const WideOperand<int64_t>& b,
             int m, int n, int k, int64_t* c) {
  for (int64_t i = 0; i < int64_t{m} * n; ++i) {
    if (i % n == 0) CheckInterrupt();
    uint64_t sum = 0;
    for (int j = 0; j < k; ++j)
      sum += static_cast<uint64_t>(a.At(i / n, j)) *
             static_cast<uint64_t>(b.At(j, i % n));
    c[i] = static_cast<int64_t>(sum);
  }
}

}  // namespace

void MultiplyWide(const TensorRef& left, const TensorRef& right,
                  const TensorRef& output) {
  const auto m = static_cast<int>(output.shape.end()[-2]);
  const auto n = static_cast<int>(output.shape.back());
  const auto k = static_cast<int>(left.shape.back());
  const auto run = [&]<class T>(T) {
    WideOperand<T> a;
    WideOperand<T> b;
    std::vector<T> product(static_cast<size_t>(m) * n);
    Cursor to(output);
    Extents index(output.rank() - 2);
    do {
      CheckInterrupt();
      // Some BLAS kernels scale what is there by zero, which would keep a NaN.
      std::fill(product.begin(), product.end(), 0);
      a.Load(MatrixAt(left, index));
      b.Load(MatrixAt(right, index));
      Product(a, b, m, n, k, product.data());
      to.Write(std::span(product));
    } while (NextIndex(index, output.shape));
  };
  IsFloat(output.dtype) ? run(double{}) : run(int64_t{});
}

}  // namespace graft::cpu

// The `recurrence` primitive, as plainly as it is defined.
#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/vector/tasks.h"

namespace graft::cpu {
namespace {

// One head of a tensor of rank 4.
template <class T>
struct HeadView {
  HeadView(const TensorRef& tensor, int64_t batch, int64_t head)
      : data(static_cast<T*>(tensor.data) + batch * tensor.strides[0] +
             head * tensor.strides[1]),
        row(tensor.strides[2]),
        column(tensor.strides[3]) {}

  T& operator()(int64_t i, int64_t j) const {
    return data[i * row + j * column];
  }

  T* data;
  int64_t row;
  int64_t column;
};

template <class T>
void ScanHead(Inputs inputs, const TensorRef& result, int64_t batch,
              int64_t head) {
  using enum Recurrence::Operand;
  const auto of = [&](const TensorRef& x) {
    return HeadView<T>(x, batch, head);
  };
  const HeadView<T> state = of(inputs[kState]);
  const int64_t width = inputs[kState].shape[2];
  const int64_t channels = result.shape[3];
  std::vector<T> written(channels);
  std::vector<T> sums(channels);
  for (int64_t t = 0; t < result.shape[2]; ++t) {
    for (int64_t c = 0; c < channels; ++c)
      written[c] = of(inputs[kValue])(t, c);
    for (int64_t d = 0; d < width; ++d) {
      const T decay = of(inputs[kDecay])(t, d);
      const T erase = of(inputs[kErase])(t, d);
      for (int64_t c = 0; c < channels; ++c)
        written[c] -= erase * (state(d, c) *= decay);
    }
    std::ranges::fill(sums, 0);
    for (int64_t d = 0; d < width; ++d) {
      const T key = of(inputs[kKey])(t, d);
      const T query = of(inputs[kQuery])(t, d);
      for (int64_t c = 0; c < channels; ++c)
        sums[c] += query * (state(d, c) += key * written[c]);
    }
    for (int64_t c = 0; c < channels; ++c) of(result)(t, c) = sums[c];
  }
}

}  // namespace

void Scan(Inputs inputs, const TensorRef& output) {
  const int64_t heads = output.shape[1];
  const auto scan =
      output.dtype == DType::kF64 ? ScanHead<double> : ScanHead<float>;
  const int64_t work = output.size() * inputs[Recurrence::kState].shape[2];
  RunTasks(output.shape[0] * heads, 16 * static_cast<double>(work),
           [&](size_t i) {
             const auto unit = static_cast<int64_t>(i);
             scan(inputs, output, unit / heads, unit % heads);
           });
}

}  // namespace graft::cpu

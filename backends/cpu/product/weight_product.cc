// Sorts the rows by the matrix that they choose, so that each is read once.
#include "graft/backends/cpu/product/weight_product.h"

#include <numeric>

#include "graft/backends/cpu/product/matmul.h"
#include "graft/backends/cpu/product/packed_product.h"
#include "graft/backends/cpu/vector/row_tile.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/storage.h"

namespace graft::cpu {
namespace {

// This bounds the copy that is made of the rows.
constexpr size_t kRowsAtOnce = 1024;

int64_t OffsetOf(const TensorRef& tensor, int axes, int64_t position) {
  int64_t offset = 0;
  for (int axis = axes; position > 0 && axis-- > 0;) {
    offset += position % tensor.shape[axis] * tensor.strides[axis];
    position /= tensor.shape[axis];
  }
  return offset;
}

void MultiplyExpert(const ChosenRows& chosen, const TensorRef& stack) {
  thread_local Scratch left;
  thread_local Scratch sums;
  // They keep their memory from call to call.
  thread_local std::array<TensorRef, 3> matrices;
  const auto describe = [&](int i, void* data, DType dtype,
                            std::array<int64_t, 4> shape_and_strides) {
    const auto* middle = shape_and_strides.cbegin() + 2;
    matrices[i].data = data;
    matrices[i].dtype = dtype;
    matrices[i].shape.assign(shape_and_strides.cbegin(), middle);
    matrices[i].strides.assign(middle, shape_and_strides.cend());
  };
  const int64_t count = std::ssize(chosen.rows);
  const int64_t depth = stack.shape[1];
  const int64_t columns = stack.shape[2];
  const Matrix a = left.Take(count, depth);
  const Matrix c = sums.Take(count, columns);
  for (int64_t i = 0; i < count; ++i) chosen.Load(i, depth, a[i]);
  describe(0, a.data, DType::kF32, {count, depth, a.pitch, 1});
  describe(1, stack.At(chosen.rows[0].matrix * stack.strides[0]), stack.dtype,
           {depth, columns, stack.strides[1], stack.strides[2]});
  describe(2, c.data, DType::kF32, {count, columns, c.pitch, 1});
  (chosen.invariant ? MultiplyInvariantly : Multiply)(matrices[0], matrices[1],
                                                      matrices[2]);
  for (int64_t i = 0; i < count; ++i) chosen.Store(i, 0, columns, c[i]);
}

void MultiplyExperts(const ChosenRows& chosen, const TensorRef& stack) {
  thread_local std::vector<ChosenRows> own;
  std::vector<ChosenRows>& parts = own;
  chosen.Split(kRowsAtOnce, parts);
  // A few share the threads in turn.
  const bool many = std::ssize(parts) >= kTasksEach * ThreadCount();
  const double work = static_cast<double>(stack.shape[1] * stack.shape[2]) *
                      static_cast<double>(chosen.rows.size());
  RunTasks(parts.size(), many ? work : 0,
           [&](size_t i) { MultiplyExpert(parts[i], stack); });
}

}  // namespace

attention::Fault MultiplyWeights(const FusedRegion& fused,
                                 std::span<const TensorRef> inputs,
                                 const TensorRef& output,
                                 const RunTraits& traits) {
  const WeightProduct& product = *fused.product;
  const TensorRef& x = inputs[0];
  const int axes = output.rank() - 1;
  thread_local std::vector<ChosenRow> own;
  std::vector<ChosenRow>& rows = own;
  rows.resize(output.size() / output.shape.back());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    rows[i] = {0, x.At(OffsetOf(x, axes, i)),
               output.At(OffsetOf(output, axes, i))};
    if (!product.gather) continue;
    const TensorRef& indices = inputs.back();
    const int64_t count = inputs[1].shape[0];
    const auto index = LoadAs<int64_t>(
        indices.dtype, indices.data,
        OffsetOf(indices, axes - 1, i / output.shape[axes - 1]));
    const bool wraps = fused.region.nodes[*product.gather].As<Gather>()->wrap;
    if (index >= count || index < (wraps ? -count : 0))
      return {1, *product.gather, index, count};
    rows[i].matrix = index < 0 ? index + count : index;
  }
  if (product.gather) {
    std::ranges::sort(rows, {}, [](const ChosenRow& row) {
      return std::pair(row.matrix, row.to);
    });
  }
  const ChosenRows all{rows, &x, &output, traits.batch_invariant};
  if (!product.packed) {
    MultiplyExperts(all, inputs[1]);
    return {};
  }
  for (size_t first = 0; first < rows.size(); first += kRowsAtOnce) {
    MultiplyPacked(all.Part(first, std::min(kRowsAtOnce, rows.size() - first)),
                   *product.packed, inputs.subspan(1, product.weights.size()));
  }
  return {};
}

}  // namespace graft::cpu

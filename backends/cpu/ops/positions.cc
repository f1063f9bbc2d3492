// The kernels that write to positions, or find them.
#include <cstring>
#include <numeric>

#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/vector/cursor.h"
#include "graft/ir/scalar_math.h"

namespace graft::cpu {
namespace {

void CombineInto(void* target, const void* update, DType dtype, Fn fn) {
  VisitComputeType(dtype, [&]<class T>(T) {
    T held = 0;
    T added = 0;
    LoadRun(dtype, target, 1, 1, &held);
    LoadRun(dtype, update, 1, 1, &added);
    VisitScalarFunction<T>(
        fn, [&](auto function) { held = function(held, added, T{}); });
    StoreRun(dtype, target, 1, 1, &held);
  });
}

}  // namespace

attention::Fault Put(const Scatter& op, const TensorRef& indices,
                     const TensorRef& updates, const TensorRef& output) {
  if (updates.size() == 0) return {};
  const int64_t extent = output.shape[op.axis];
  const int64_t bytes = SizeOf(output.dtype);
  const std::optional<Fn> fn = EnumFromName<Fn>(Name(op.kind));
  TensorRef first = output;
  first.shape = updates.shape;
  first.strides[op.axis] = 0;
  Cursor at(indices);
  Cursor from(updates);
  Cursor to(first);
  for (int64_t left = updates.size(); left > 0; --left) {
    int64_t index = 0;
    at.Read(std::span(&index, 1));
    if (index >= extent || index < -extent)
      return {.instruction = 1, .index = index, .extent = extent};
    void* target =
        static_cast<std::byte*>(to.data()) +
        (index < 0 ? index + extent : index) * output.strides[op.axis] * bytes;
    if (fn) {
      CombineInto(target, from.data(), output.dtype, *fn);
    } else {
      std::memcpy(target, from.data(), bytes);
    }
    from.Advance(1);
    to.Advance(1);
  }
  return {};
}

void RankRows(const TensorRef& input, const TensorRef& output) {
  VisitComputeType(input.dtype, [&]<class T>(T) {
    Cursor from(input);
    Cursor to(output);
    const int64_t count = output.shape.back();
    thread_local std::vector<T> row;
    thread_local Extents order;
    row.resize(input.shape.back());
    order.resize(row.size());
    const auto before = [&](int64_t a, int64_t b) {
      if (std::isnan(row[a]) != std::isnan(row[b])) return std::isnan(row[a]);
      return row[a] == row[b] || std::isnan(row[a]) ? a < b : row[a] > row[b];
    };
    for (int64_t left = output.size() / count; left > 0; --left) {
      from.Read(std::span(row));
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + count, order.end(),
                        before);
      to.Write(std::span(order).first(count));
    }
  });
}

}  // namespace graft::cpu

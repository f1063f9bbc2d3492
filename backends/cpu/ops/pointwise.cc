#include <absl/container/inlined_vector.h>

#include <array>
#include <cstring>
#include <mutex>

#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/vector/cursor.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/scalar_math.h"

namespace graft::cpu {
namespace {

// Elements handled at a time; a few such arrays stay in the L1 cache.
constexpr int64_t kChunk = 1024;
// Moving an element between caches takes as long as this many multiply-adds.
constexpr double kElementWork = 24;

using Cursors = absl::InlinedVector<Cursor, kMaxRank>;

template <class T>
using Operands = std::array<const T*, 3>;

// `compute(operands, result, count)` works on whole vectors of T. It gets the
// tensors' own memory where that will do, and copies elsewhere.
template <class T, class Compute>
void MapRange(Inputs inputs, const TensorRef& output, int64_t begin,
              int64_t end, const Compute& compute) {
  Cursors from;
  for (const TensorRef& input : inputs) from.emplace_back(input, begin);
  Cursor to(output, begin);
  alignas(kLanes * sizeof(float)) std::array<std::array<T, kChunk>, 4> copies;
  // How much of each copy is filled with the element of a scalar.
  std::array<int64_t, 3> filled = {};
  for (int64_t done = begin; done < end; done += kChunk) {
    const int64_t count = std::min(kChunk, end - done);
    const bool whole = count % kLanes == 0;
    Operands<T> operands;
    for (size_t i = 0; i < from.size(); ++i) {
      operands[i] = whole ? from[i].template InPlace<T>(count) : nullptr;
      if (operands[i] != nullptr) continue;
      T* copy = copies[i].data();
      operands[i] = copy;
      if (filled[i] >= count) continue;
      if (from[i].stride() == 0 && from[i].run() >= end - done)
        filled[i] = count;
      from[i].Read(std::span(copy, count));
      std::fill(copy + count, copy + Padded(count), copy[0]);
    }
    std::fill(operands.begin() + from.size(), operands.end(), operands[0]);
    T* result = whole ? to.InPlace<T>(count) : nullptr;
    compute(operands, result != nullptr ? result : copies[3].data(),
            Padded(count));
    if (result == nullptr) to.Write(std::span(copies[3].data(), count));
  }
}

template <class T, class Compute>
void Map(Inputs inputs, const TensorRef& output, const Compute& compute) {
  RunRanges(output.size(), kElementWork, kChunk,
            [&](int64_t begin, int64_t end) {
              MapRange<T>(inputs, output, begin, end, compute);
            });
}

// The sums of a product of bytes get their zero points so.
void AddWords(const Operands<int32_t>& x, int32_t* to, int64_t count) {
  std::array<uint32_t, kLanes> sums;
  for (int64_t first = 0; first < count; first += kLanes) {
    for (int i = 0; i < kLanes; ++i)
      sums[i] = static_cast<uint32_t>(x[0][first + i]) + x[1][first + i];
    std::memcpy(to + first, sums.data(), sizeof(sums));
  }
}

// Moves neither cursor. `offset` is added to the source, in elements, and
// `slope` to its stride.
void CopyRun(DType dtype, const Cursor& from, int64_t offset, const Cursor& to,
             int64_t count, int64_t slope = 0) {
  VisitStorage(dtype, [&]<class S>(S) {
    const auto* source = static_cast<const S*>(from.data()) + offset;
    auto* target = static_cast<S*>(to.data());
    const int64_t source_stride = from.stride() + slope;
    const int64_t target_stride = to.stride();
    if (source_stride == 1 && target_stride == 1) {
      std::copy_n(source, count, target);
      return;
    }
    for (int64_t i = 0; i < count; ++i)
      target[i * target_stride] = source[i * source_stride];
  });
}

// Likewise, with an offset for each element.
void CopyEach(DType dtype, const Cursor& from, const int64_t* offsets,
              const Cursor& to, int64_t count) {
  VisitStorage(dtype, [&]<class S>(S) {
    const auto* source = static_cast<const S*>(from.data());
    auto* target = static_cast<S*>(to.data());
    const int64_t source_stride = from.stride();
    const int64_t target_stride = to.stride();
    for (int64_t i = 0; i < count; ++i)
      target[i * target_stride] = source[i * source_stride + offsets[i]];
  });
}

// The windows of a convolution have indices that go up evenly for a whole row.
// Copies the elements of those that start so, and returns how many they are.
int64_t PickEvenRun(const TensorRef& axes, const TensorRef& indices,
                    const Cursor& at, const Cursor& from, const Cursor& to,
                    int64_t count) {
  constexpr int64_t kLeastRun = 16;
  if (axes.rank() != 1 || indices.dtype != DType::kI64 || at.stride() != 1 ||
      count < kLeastRun)
    return 0;
  const auto* picks = static_cast<const int64_t*>(at.data());
  const auto inside = [&](int64_t i) {
    return picks[i] >= 0 && picks[i] < axes.shape[0];
  };
  if (!inside(0) || !inside(1)) return 0;
  const int64_t gap = picks[1] - picks[0];
  int64_t run = 2;
  for (int64_t next = picks[1] + gap; run < count && picks[run] == next;
       next += gap)
    ++run;
  if (run < kLeastRun || !inside(run - 1)) return 0;
  CopyRun(axes.dtype, from, picks[0] * axes.strides[0], to, run,
          gap * axes.strides[0]);
  return run;
}

// Gathers the elements from `begin` to `end`, and stops at the first bad index.
attention::Fault PickRange(const Gather& op, Inputs inputs,
                           const TensorRef& output, int64_t begin,
                           int64_t end) {
  const TensorRef& axes = inputs[1];
  Cursor from(inputs[0], begin);
  Cursor to(output, begin);
  Cursors indices;
  for (const TensorRef& index : inputs.subspan(2))
    indices.emplace_back(index, begin);
  std::array<int64_t, kChunk> picks;
  std::array<int64_t, kChunk> offsets;
  for (int64_t count = 0; begin < end; begin += count) {
    count = std::min({from.run(), to.run(), end - begin});
    bool varies = false;
    for (const Cursor& at : indices) {
      count = std::min(count, at.run());
      varies = varies || at.stride() != 0;
    }
    if (varies) count = std::min(count, kChunk);
    if (const int64_t run =
            PickEvenRun(axes, inputs[2], indices[0], from, to, count)) {
      count = run;
      for (Cursor* cursor : {&indices[0], &from, &to}) cursor->Advance(count);
      continue;
    }
    const int64_t distinct = varies ? count : 1;
    std::fill_n(offsets.begin(), distinct, 0);
    for (int axis = 0; axis < axes.rank(); ++axis) {
      const int64_t extent = axes.shape[axis];
      const int64_t stride = axes.strides[axis];
      const int64_t least = op.wrap ? -extent : 0;
      LoadRun(inputs[2 + axis].dtype, indices[axis].data(),
              indices[axis].stride(), distinct, picks.data());
      for (int64_t i = 0; i < distinct; ++i) {
        const int64_t index = picks[i];
        if (index >= extent || index < least)
          return {.instruction = 1, .index = index, .extent = extent};
        offsets[i] += (index < 0 ? index + extent : index) * stride;
      }
      indices[axis].Advance(count);
    }
    varies ? CopyEach(output.dtype, from, offsets.data(), to, count)
           : CopyRun(output.dtype, from, offsets[0], to, count);
    from.Advance(count);
    to.Advance(count);
  }
  return {};
}

}  // namespace

void Copy(const TensorRef& input, const TensorRef& output) {
  RunRanges(output.size(), kElementWork, kChunk,
            [&](int64_t begin, int64_t end) {
              Cursor from(input, begin);
              Cursor to(output, begin);
              for (int64_t count = 0; begin < end; begin += count) {
                count = std::min({from.run(), to.run(), end - begin});
                CopyRun(output.dtype, from, 0, to, count);
                from.Advance(count);
                to.Advance(count);
              }
            });
}

void Count(int64_t first, const TensorRef& output) {
  Cursor to(output);
  std::array<int64_t, kChunk> chunk;
  for (int64_t done = 0, size = output.size(); done < size; done += kChunk) {
    const std::span part(chunk.data(), std::min(kChunk, size - done));
    for (int64_t i = 0; i < std::ssize(part); ++i) part[i] = first + done + i;
    to.Write(part);
  }
}

void CastElements(const TensorRef& input, const TensorRef& output) {
  VisitComputeType(input.dtype, [&]<class T>(T) {
    Map<T>({&input, 1}, output,
           [](const Operands<T>& x, T* result, int64_t count) {
             std::copy_n(x[0], count, result);
           });
  });
}

void Apply(Fn fn, Inputs inputs, const TensorRef& output) {
  if (fn == Fn::kAdd && output.dtype == DType::kI32)
    return Map<int32_t>(inputs, output, AddWords);
  VisitComputeType(inputs.back().dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<T, double> || std::is_same_v<T, uint64_t>) {
      Map<T>(inputs, output, [&](const Operands<T>& x, T* to, int64_t count) {
        VisitScalarFunction<T>(fn, [&](auto function) {
          for (int64_t i = 0; i < count; ++i)
            to[i] = function(x[0][i], x[1][i], x[2][i]);
        });
      });
    } else {
      const TermKernel kernel = KernelFor(fn, kDTypeOf<T>);
      Map<T>(inputs, output, [&](const Operands<T>& x, T* to, int64_t count) {
        kernel(x[0], x[1], x[2], to, count);
      });
    }
  });
}

attention::Fault Pick(const Gather& op, Inputs inputs,
                      const TensorRef& output) {
  // The earliest range's fault is reported, whichever thread ends first.
  std::mutex mutex;
  attention::Fault fault{};
  int64_t earliest = output.size();
  RunRanges(output.size(), kElementWork, kChunk,
            [&](int64_t begin, int64_t end) {
              const attention::Fault found =
                  PickRange(op, inputs, output, begin, end);
              if (found.instruction == 0) return;
              const std::scoped_lock lock(mutex);
              if (begin > earliest) return;
              earliest = begin;
              fault = found;
            });
  return fault;
}

}  // namespace graft::cpu

#include <array>
#include <cstring>
#include <numeric>

#include "graft/backends/cpu/cursor.h"
#include "graft/backends/cpu/kernels.h"
#include "graft/ir/scalar_math.h"

namespace graft::cpu {
namespace {

// Elements handled at a time; a few such arrays stay in the L1 cache.
constexpr int64_t kChunk = 512;

// Loads the inputs as T, has `compute` fill in its first array, and stores it.
template <class T, class Compute>
void Map(Inputs inputs, const TensorRef& output, Compute compute) {
  std::vector<Cursor> from(inputs.begin(), inputs.end());
  Cursor to(output);
  std::array<std::array<T, kChunk>, 3> chunks = {};
  for (int64_t done = 0, size = output.size(); done < size; done += kChunk) {
    const auto count = static_cast<size_t>(std::min(kChunk, size - done));
    for (size_t i = 0; i < from.size(); ++i)
      from[i].Read(std::span(chunks[i].data(), count));
    compute(chunks, count, done);
    to.Write(std::span(chunks[0].data(), count));
  }
}

}  // namespace

void Copy(const TensorRef& input, const TensorRef& output) {
  Cursor from(input);
  Cursor to(output);
  VisitStorage(output.dtype, [&]<class S>(S) {
    for (int64_t left = output.size(); left > 0;) {
      const int64_t count = std::min(from.run(), to.run());
      const auto* source = static_cast<const S*>(from.data());
      auto* target = static_cast<S*>(to.data());
      for (int64_t i = 0; i < count; ++i)
        target[i * to.stride()] = source[i * from.stride()];
      from.Advance(count);
      to.Advance(count);
      left -= count;
    }
  });
}

void Count(int64_t first, const TensorRef& output) {
  Map<int64_t>({}, output, [&](auto& chunks, size_t count, int64_t done) {
    for (size_t i = 0; i < count; ++i)
      chunks[0][i] = first + done + static_cast<int64_t>(i);
  });
}

void CastElements(const TensorRef& input, const TensorRef& output) {
  VisitComputeType(input.dtype, [&]<class T>(T) {
    Map<T>({&input, 1}, output, [](auto&, size_t, int64_t) {});
  });
}

void Apply(Fn fn, Inputs inputs, const TensorRef& output) {
  VisitComputeType(inputs.back().dtype, [&]<class T>(T) {
    Map<T>(inputs, output, [&](auto& chunks, size_t count, int64_t) {
      VisitScalarFunction<T>(fn, [&](auto function) {
        for (size_t i = 0; i < count; ++i)
          chunks[0][i] = function(chunks[0][i], chunks[1][i], chunks[2][i]);
      });
    });
  });
}

attention::Fault Pick(const Gather& op, Inputs inputs,
                      const TensorRef& output) {
  const TensorRef& axes = inputs[1];
  const int64_t bytes = SizeOf(output.dtype);
  Cursor from(inputs[0]);
  Cursor to(output);
  std::vector<Cursor> indices(inputs.begin() + 2, inputs.end());
  std::array<int64_t, kChunk> chunk = {};
  for (int64_t left = output.size(); left > 0; left -= kChunk) {
    const std::span picked(chunk.data(), std::min(kChunk, left));
    std::array<int64_t, kChunk> offsets = {};
    for (int axis = 0; axis < axes.rank(); ++axis) {
      const int64_t extent = axes.shape[axis];
      indices[axis].Read(picked);
      for (size_t i = 0; i < picked.size(); ++i) {
        if (picked[i] >= extent || picked[i] < (op.wrap ? -extent : 0))
          return {.step = 1, .index = picked[i], .extent = extent};
        offsets[i] += (picked[i] < 0 ? picked[i] + extent : picked[i]) *
                      axes.strides[axis];
      }
    }
    for (size_t i = 0; i < picked.size(); ++i, from.Advance(1), to.Advance(1)) {
      std::memcpy(
          to.data(),
          static_cast<const std::byte*>(from.data()) + offsets[i] * bytes,
          bytes);
    }
  }
  return {};
}

}  // namespace graft::cpu

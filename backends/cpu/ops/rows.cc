#include <limits>

#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/vector/cursor.h"
#include "graft/backends/cpu/vector/tasks.h"

namespace graft::cpu {
namespace {

// Of an element, in multiply-adds.
constexpr double kReadWork = 12;
constexpr double kSoftmaxWork = 48;

enum class Access : uint8_t { kRead, kChange };

// Calls `visit(row, output)` on each row, as T. A row that may be changed is a
// copy, with room for whole vectors.
template <class T, class Visit>
void ForEachRow(const TensorRef& input, const TensorRef& output, Access access,
                double work, const Visit& visit) {
  constexpr int64_t kFloatsEach = int64_t{sizeof(T)} / 4;
  const int64_t width = input.shape.back();
  const int64_t results = output.shape.back();
  RunRanges(output.size() / results, work * static_cast<double>(width), 1,
            [&](int64_t begin, int64_t end) {
              thread_local Scratch scratch;
              auto* copy =
                  reinterpret_cast<T*>(scratch.Take(kFloatsEach, width).data);
              Cursor from(input, begin * width);
              Cursor to(output, begin * results);
              for (int64_t i = begin; i < end; ++i) {
                T* row = access == Access::kRead && width > 0
                             ? from.InPlace<T>(width)
                             : nullptr;
                if (row == nullptr) from.Read(std::span(row = copy, width));
                visit(std::span(row, width), to);
              }
            });
}

double Add(double a, double b) { return a + b; }

uint64_t Add(uint64_t a, uint64_t b) { return a + b; }

int64_t Add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) +
                              static_cast<uint64_t>(b));
}

// Floats add up in f64, where long rows stay accurate in any order.
template <class T>
auto Sum(std::span<T> row) {
  if constexpr (std::is_same_v<T, float>) {
    return Total(row.data(), std::ssize(row));
  } else {
    T sum = 0;
    for (const T x : row) sum = Add(sum, x);
    return sum;
  }
}

// The first NaN, else the first of the least or greatest.
template <class T>
int64_t Extreme(std::span<T> row, Reduction kind) {
  if constexpr (std::is_same_v<T, float>) {
    if (!row.empty()) {
      return FindGreatest(row.data(), std::ssize(row),
                          kind == Reduction::kMin ? -1 : 1);
    }
  }
  int64_t best = 0;
  for (int64_t i = 1; i < std::ssize(row) && !std::isnan(row[best]); ++i) {
    if (std::isnan(row[i]) ||
        (kind == Reduction::kMin ? row[i] < row[best] : row[i] > row[best]))
      best = i;
  }
  return best;
}

template <class T>
void ReduceRow(Reduction kind, std::span<T> row, Cursor& to) {
  const auto write = [&](auto value) {
    to.Write(std::span<decltype(value)>(&value, 1));
  };
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (kind == Reduction::kArgMax) return write(Extreme(row, kind));
  if (kind == Reduction::kSum) return write(Sum(row));
  if (kind == Reduction::kMean) {
    const auto sum = Sum(row);
    return row.empty() ? write(std::nan(""))
                       : write(sum / static_cast<decltype(sum)>(row.size()));
  }
  return row.empty() ? write(kind == Reduction::kMin ? kInfinity : -kInfinity)
                     : write(row[Extreme(row, kind)]);
}

void SoftmaxRow(std::span<float> row) {
  Normalise(std::ssize(row), row.data());
}

void SoftmaxRow(std::span<double> row) {
  const double greatest = row[Extreme(row, Reduction::kMax)];
  for (double& x : row) x = std::exp(x - greatest);
  const double sum = Sum(row);
  for (double& x : row) x /= sum;
}

}  // namespace

void ReduceRows(Reduction kind, const TensorRef& input,
                const TensorRef& output) {
  VisitComputeType(input.dtype, [&]<class T>(T) {
    ForEachRow<T>(
        input, output, Access::kRead, kReadWork,
        [&](std::span<T> row, Cursor& to) { ReduceRow(kind, row, to); });
  });
}

void SumUpRows(const TensorRef& input, const TensorRef& output) {
  const auto run = [&]<class T>(T) {
    ForEachRow<T>(input, output, Access::kChange, kSoftmaxWork,
                  [](std::span<T> row, Cursor& to) {
                    for (size_t i = 1; i < row.size(); ++i)
                      row[i] = Add(row[i - 1], row[i]);
                    to.Write(row);
                  });
  };
  IsFloat(input.dtype) ? run(double{}) : run(int64_t{});
}

void SoftmaxRows(const TensorRef& input, const TensorRef& output) {
  const auto run = [&]<class T>(T) {
    ForEachRow<T>(input, output, Access::kChange, kSoftmaxWork,
                  [](std::span<T> row, Cursor& to) {
                    SoftmaxRow(row);
                    to.Write(row);
                  });
  };
  input.dtype == DType::kF64 ? run(double{}) : run(float{});
}

}  // namespace graft::cpu

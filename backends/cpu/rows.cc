#include <limits>

#include "graft/backends/cpu/cursor.h"
#include "graft/backends/cpu/kernels.h"

namespace graft::cpu {
namespace {

// Calls `visit(row, output)` on each row, as doubles or 64-bit integers. Sums
// of long rows stay accurate that way without a pairwise order.
template <class Visit>
void ForEachRow(const TensorRef& input, const TensorRef& output, Visit visit) {
  const auto walk = [&]<class T>(T) {
    Cursor from(input);
    Cursor to(output);
    std::vector<T> row(input.shape.back());
    for (int64_t left = output.size() / output.shape.back(); left > 0; --left) {
      from.Read(std::span(row));
      visit(row, to);
    }
  };
  IsFloat(input.dtype) ? walk(double{}) : walk(int64_t{});
}

double Add(double a, double b) { return a + b; }

int64_t Add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) +
                              static_cast<uint64_t>(b));
}

template <class T>
T Sum(const std::vector<T>& row) {
  T sum = 0;
  for (const T x : row) sum = Add(sum, x);
  return sum;
}

// The first NaN, else the first of the least or greatest.
template <class T>
int64_t Extreme(const std::vector<T>& row, Reduction kind) {
  int64_t best = 0;
  for (int64_t i = 1; i < std::ssize(row) && !std::isnan(row[best]); ++i) {
    if (std::isnan(row[i]) ||
        (kind == Reduction::kMin ? row[i] < row[best] : row[i] > row[best]))
      best = i;
  }
  return best;
}

}  // namespace

void ReduceRows(Reduction kind, const TensorRef& input,
                const TensorRef& output) {
  ForEachRow(
      input, output, [&]<class T>(const std::vector<T>& row, Cursor& to) {
        const auto write = [&](auto value) {
          to.Write(std::span<decltype(value)>(&value, 1));
        };
        constexpr double kInfinity = std::numeric_limits<double>::infinity();
        if (kind == Reduction::kArgMax) return write(Extreme(row, kind));
        if (kind == Reduction::kSum) return write(Sum(row));
        if (kind == Reduction::kMean)
          return row.empty() ? write(std::nan(""))
                             : write(Sum(row) / static_cast<T>(row.size()));
        return row.empty()
                   ? write(kind == Reduction::kMin ? kInfinity : -kInfinity)
                   : write(row[Extreme(row, kind)]);
      });
}

void SumUpRows(const TensorRef& input, const TensorRef& output) {
  ForEachRow(input, output, [](auto& row, Cursor& to) {
    for (size_t i = 1; i < row.size(); ++i) row[i] = Add(row[i - 1], row[i]);
    to.Write(std::span(row));
  });
}

void SoftmaxRows(const TensorRef& input, const TensorRef& output) {
  ForEachRow(input, output, []<class T>(std::vector<T>& row, Cursor& to) {
    if constexpr (std::is_floating_point_v<T>) {
      const T greatest = row[Extreme(row, Reduction::kMax)];
      for (T& x : row) x = std::exp(x - greatest);
      const T sum = Sum(row);
      for (T& x : row) x /= sum;
      to.Write(std::span(row));
    }
  });
}

}  // namespace graft::cpu

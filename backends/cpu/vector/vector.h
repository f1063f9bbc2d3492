// The inner loops of the CPU kernels. Each is compiled for several instruction
// sets, and the best that the processor has is picked at run time.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "graft/ir/dtype.h"
#include "graft/ir/elementwise.h"

namespace graft::cpu {

// Floats in the widest vector. Rows are padded to a multiple of it.
inline constexpr int kLanes = 16;
// Keys that are scored together.
inline constexpr int kTile = 64;
// The most rows that a product fetches ahead.
inline constexpr int kRowsAhead = 16;
// The rows of c that MultiplyAdd keeps in registers.
inline constexpr int kHighestBlock = 6;
inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

constexpr int64_t Padded(int64_t count) {
  return (count + kLanes - 1) / kLanes * kLanes;
}

constexpr int WholeTiles(int count) {
  return (count + kTile - 1) / kTile * kTile;
}

// Such as "AVX2".
std::string InstructionSet();

struct Matrix {
  float* data = nullptr;
  int64_t pitch = 0;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix From(int64_t row) const { return {(*this)[row], pitch}; }
};

// Memory for one matrix at a time, whose rows start on cache lines.
class Scratch {
 public:
  // Its contents are left over from earlier uses.
  Matrix Take(int64_t rows, int64_t width) {
    const auto lines = static_cast<size_t>(rows * Padded(width) / kLanes);
    if (lines > capacity_) {
      capacity_ = std::max({lines, 2 * capacity_, kLeastLines});
      lines_ = std::make_unique_for_overwrite<Lines>(capacity_);
    }
    return {reinterpret_cast<float*>(lines_.get()), Padded(width)};
  }

 private:
  struct alignas(kLanes * sizeof(float)) Line {
    std::array<float, kLanes> values;
  };
  using Lines = Line[];  // NOLINT(modernize-avoid-c-arrays)

  // Pages cost nothing until they are touched. With this many, uses that grow
  // with a sequence rarely allocate a second time.
  static constexpr size_t kLeastLines = 8192;

  std::unique_ptr<Lines> lines_;
  size_t capacity_ = 0;
};

constexpr bool IsRowType(DType dtype) {
  return dtype == DType::kI8 || (IsFloat(dtype) && dtype != DType::kF64);
}

// Contiguous rows anywhere in memory, of f32, f16, bf16, fp8 or i8. `at` has
// WholeTiles(count) + kRowsAhead entries, all of which can be read.
struct Rows {
  const void* const* at = nullptr;
  int count = 0;
  int64_t width = 0;  // A multiple of kLanes.
  DType dtype = DType::kF32;
};

// LoadRun and StoreRun for floats, a vector at a time where they can be.
void Widen(DType dtype, const void* from, int64_t stride, int64_t count,
           float* to);
void Narrow(DType dtype, void* to, int64_t stride, int64_t count,
            const float* from);

// The two products of a few `rows` with many rows of b that are read only once.
// c[i][j] = a[i] . b[j]; it may write WholeTiles(b.count) columns.
void DotRows(Matrix a, int rows, const Rows& b, Matrix c);
// c[i] += the sum of a[i][j] * b[j].
void AddRows(Matrix a, int rows, const Rows& b, Matrix c);

void WidenRows(const Rows& from, Matrix to);
// It may write Padded(from.count) columns.
void Transpose(const Rows& from, Matrix to);

// c[i] = keep[i] * c[i] + the sum of a[i][j] * b[j], where b is f32 and in a
// cache. Without `keep`, c is only written.
void MultiplyAdd(Matrix a, int rows, const Rows& b, const float* keep,
                 Matrix c);

// Equal runs of memory, `pitch` bytes apart.
struct Runs {
  const std::byte* first = nullptr;
  int64_t pitch = 0;
  int64_t bytes = 0;  // Of each.
};

// An odd number of cache lines, so that a strip of a panel uses every set.
inline constexpr int kPanelPitch = kTile + kLanes;
// The columns of a panel that one pass over it multiplies.
int StripWidth();

// Up to kTile columns of a matrix, which stay in the L1 cache.
struct Panel {
  float* values = nullptr;  // Its rows are kPanelPitch apart.
  int depth = 0;
  int64_t width = 0;  // A multiple of kLanes.
  // If there are any, `values` are still to be widened from these rows. That
  // takes a product of at least kHighestBlock rows.
  Runs source;
  DType dtype = DType::kF32;
};

// MultiplyAdd with a panel, which meanwhile fetches from main memory one of the
// runs `ahead` for each of its rows.
void MultiplyPanel(Matrix a, int rows, const Panel& b, Runs ahead,
                   const float* keep, Matrix c);

// What happens to the scores of one row of a tile, in this order.
struct ScoreChange {
  float scale = 1;
  float softcap = 0;
  float slope = 0;  // Times the key's distance from the query.
  int64_t first_distance = 0;
  const float* bias = nullptr;
  const uint8_t* mask = nullptr;
  float mask_fill = 0;
};

// Works on Padded(count) entries of each array.
void ChangeScores(const ScoreChange& change, int count, float* scores);

// One row of the online softmax.
struct SoftmaxState {
  float greatest = kHidden;
  double total = 0;  // Of exp(score - greatest).
};

// Scales the scores from `begin` to `end` and turns them into weights; the rest
// of the `count` become zero. Returns the factor for the row's earlier sums.
float Weigh(float scale, int begin, int end, int count, float* scores,
            SoftmaxState& state);

// The counts of these five are multiples of kLanes.
// The sum of a few `rows` of x, each times its share.
void Mix(const float* shares, int rows, Matrix x, int64_t count, float* sum);
void Divide(int64_t count, float divisor, float* x);
// x becomes elu(x) + 1.
void MapFeatures(int64_t count, float* x);
void Accumulate(int64_t count, const float* addend, float* sum);
// sum += addend, where `lost` carries what rounding has dropped from the sum.
void AddCompensated(int64_t count, const float* addend, float* sum,
                    float* lost);

// Along a row of any length. Sums are taken in f64.
double Total(const float* x, int64_t count);
// The first NaN, else the first of the greatest, or with a sign of -1 of the
// least; `count` is positive.
int64_t FindGreatest(const float* x, int64_t count, float sign = 1);
// In place, on a row that has room for Padded(count) entries.
void Normalise(int64_t count, float* x);

// Computes `count` elements, a multiple of kLanes, from up to three arrays of
// as many, none of which is the result.
using TermKernel = void (*)(const void* a, const void* b, const void* c,
                            void* result, int64_t count);

// Operands and result are floats for f32, and int64_t for any other type.
TermKernel KernelFor(Fn fn, DType type);
TermKernel KernelForCast(DType from, DType to);

}  // namespace graft::cpu

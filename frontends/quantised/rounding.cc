#include "graft/frontends/quantised/rounding.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "graft/ir/storage.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"

namespace graft::quantised {
namespace {

// Loops over this many at a time become vector code.
constexpr size_t kStride = 4;
constexpr float kTopNibble = 15;
// Each refits the scale and the minimum to the codes, by least squares.
constexpr int kRefits = 4;

// To the nearest integer, for magnitudes below 2^22.
float Nearest(float x) {
  constexpr float kShift = 0x1.8p23F;
  return x + kShift - kShift;
}

// NaN gives `least`.
float Clamped(float x, float least, float most) {
  x = x > least ? x : least;
  return x < most ? x : most;
}

struct Line {
  float least = 0;
  float scale = 0;

  float Inverse() const { return std::isnormal(scale) ? 1 / scale : 0; }
};

Line Refit(std::span<const float> x, Line line) {
  const float inverse = line.Inverse();
  // Sums of the codes, their squares, the weights in steps, and the products.
  std::array<std::array<float, kStride>, 4> sums = {};
  const auto add = [&](size_t lane, float weight) {
    const float steps = (weight - line.least) * inverse;
    const float code = Nearest(Clamped(steps, 0, kTopNibble));
    sums[0][lane] += code;
    sums[1][lane] += code * code;
    sums[2][lane] += steps;
    sums[3][lane] += code * steps;
  };
  size_t i = 0;
  for (; i + kStride <= x.size(); i += kStride) {
    for (size_t lane = 0; lane < kStride; ++lane) add(lane, x[i + lane]);
  }
  for (; i < x.size(); ++i) add(0, x[i]);
  const auto mean = [&](int which) {
    return std::accumulate(sums[which].begin(), sums[which].end(), 0.0F) /
           static_cast<float>(x.size());
  };
  const float variance = mean(1) - mean(0) * mean(0);
  if (!(variance > 0)) return line;
  const float slope = (mean(3) - mean(0) * mean(2)) / variance;
  return {line.least + line.scale * (mean(2) - slope * mean(0)),
          line.scale * slope};
}

// A weight that is not finite makes the scale NaN.
float Taint(std::span<const float> x) {
  return std::ranges::all_of(x, [](float y) { return std::isfinite(y); })
             ? 0
             : std::nanf("");
}

void ToInt4(std::span<const float> row, int64_t group, const CodedRow& to) {
  for (int64_t first = 0; first < std::ssize(row); first += group) {
    const auto x = row.subspan(first, std::min(group, std::ssize(row) - first));
    const auto [least, most] = std::ranges::minmax(x);
    Line line{least, most / kTopNibble - least / kTopNibble};
    for (int i = 0; i < kRefits; ++i) line = Refit(x, line);
    line = {RoundTo(DType::kBF16, line.least),
            RoundTo(DType::kBF16, line.scale)};
    const float inverse = line.Inverse();
    uint8_t* codes = to.codes + first;
    for (const float weight : x) {
      *codes++ = static_cast<uint8_t>(
          Nearest(Clamped((weight - line.least) * inverse, 0, kTopNibble)));
    }
    to[GroupInput::kScales][first / group] = line.scale + Taint(x);
    to[GroupInput::kMinima][first / group] = -line.least;
  }
}

void ToBytes(std::span<const float> row, Codebook codebook,
             const CodedRow& to) {
  const float top = codebook == Codebook::kE4M3 ? 448 : 127;
  float largest = 0;
  for (const float weight : row) largest = std::max(largest, std::abs(weight));
  const Line line{0, largest / top};
  const float inverse = line.Inverse();
  uint8_t* codes = to.codes;
  for (const float weight : row) {
    const float steps = Clamped(weight * inverse, -top, top);
    *codes++ = codebook == Codebook::kE4M3
                   ? std::bit_cast<uint8_t>(Float8(steps))
                   : static_cast<uint8_t>(Nearest(steps) + 128);
  }
  to[GroupInput::kScales][0] = line.scale + Taint(row);
}

using Round = std::function<void(std::span<const float>, const CodedRow&)>;

RowSource Rounded(const Tensor& weights, int64_t axis, const CodeFormat& format,
                  const Round& round) {
  const int64_t depth = weights.shape()[axis];
  const int64_t inner = Product(std::span(weights.shape()).subspan(axis + 1));
  const auto open = [=]() -> RowReader {
    const Tensor copy = weights.CopyLater(weights.dtype(), weights.shape());
    copy.data();
    return [=](std::span<const int64_t> rows, const CodedRow* to) {
      std::vector<float> row(depth);
      for (const int64_t number : rows) {
        VisitStorage(copy.dtype(), [&]<class S>(S) {
          const S* from = static_cast<const S*>(copy.data()) +
                          number / inner * depth * inner + number % inner;
          for (int64_t k = 0; k < depth; ++k)
            row[k] = Convert<float>(from[k * inner]);
        });
        round(row, *to++);
      }
    };
  };
  return {
      format, false,
      fmt::format("{} {} {} {}", weights.identity(), depth, inner, format.bits),
      nullptr, open};
}

}  // namespace

RowSource RoundedToInt4(const Tensor& weights, int64_t axis, int64_t group) {
  return Rounded(weights, axis,
                 {.bits = 4,
                  .group = group,
                  .inputs = {{GroupInput::kScales, DType::kBF16},
                             {GroupInput::kMinima, DType::kBF16}}},
                 [group](std::span<const float> row, const CodedRow& to) {
                   ToInt4(row, group, to);
                 });
}

RowSource RoundedToBytes(const Tensor& weights, int64_t axis,
                         Codebook codebook) {
  return Rounded(weights, axis,
                 {.codebook = codebook,
                  .bits = 8,
                  .group = RoundUp(weights.shape()[axis], kChunkCodes),
                  .zero = codebook == Codebook::kInteger ? 128 : 0,
                  .inputs = {{GroupInput::kScales, DType::kF32}}},
                 [codebook](std::span<const float> row, const CodedRow& to) {
                   ToBytes(row, codebook, to);
                 });
}

}  // namespace graft::quantised

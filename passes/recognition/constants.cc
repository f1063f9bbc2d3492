#include "graft/passes/recognition/constants.h"

#include <algorithm>
#include <cmath>

#include "graft/passes/recognition/formula.h"

namespace graft::recognition {
namespace {

// Larger integers are not told apart as doubles, and their ramps may overflow.
constexpr double kMaxInteger = 0x1p31;
constexpr size_t kRememberedBands = 4;

bool IsUniform(const Tensor& tensor) {
  const std::string_view bytes = tensor.bytes();
  const size_t width = SizeOf(tensor.dtype());
  return bytes.substr(width) == bytes.substr(0, bytes.size() - width);
}

std::optional<Ramp> FindRamp(const Tensor& tensor) {
  if (!IsInteger(tensor.dtype())) return std::nullopt;
  const Extents& shape = tensor.shape();
  const auto small = [&](int64_t flat) {
    return std::abs(tensor.GetDouble(flat)) < kMaxInteger;
  };
  if (!small(0)) return std::nullopt;
  Ramp ramp{tensor.GetInt(0), Extents(shape.size())};
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] == 1) continue;
    if (!small(stride)) return std::nullopt;
    ramp.steps[axis] = tensor.GetInt(stride) - ramp.first;
  }
  Extents index(shape.size());
  for (int64_t flat = 0; flat < tensor.size();
       ++flat, NextIndex(index, shape)) {
    int64_t expected = ramp.first;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      expected += index[axis] * ramp.steps[axis];
    if (tensor.GetInt(flat) != expected) return std::nullopt;
  }
  return ramp;
}

// Sets `upper` and `inside`. Unless `outside` is -inf, a band is of use only
// with one value inside.
bool FindUpperEdge(const Tensor& tensor, int64_t rows, int64_t columns,
                   Band& band) {
  bool mixed = false;
  band.upper = -rows;
  for (int64_t flat = 0; flat < tensor.size(); ++flat) {
    const double x = tensor.GetDouble(flat);
    if (!IsFloat(tensor.dtype()) && std::abs(x) >= kMaxInteger) return false;
    if (x == band.outside) continue;
    mixed = mixed || (band.inside && *band.inside != x);
    if (mixed && band.outside != -kInfinity) return false;
    band.inside = x;
    band.upper = std::max(band.upper, flat % columns - flat / columns % rows);
  }
  if (mixed) band.inside.reset();
  return true;
}

// Sets `lower` and `prefix` to the smallest corner that holds all the outside
// values under the upper edge. They must fill it.
bool FindLowerEdge(const Tensor& tensor, int64_t rows, int64_t columns,
                   Band& band) {
  const int64_t lines = tensor.size() / columns;
  int64_t holes = 0;
  band.prefix = columns;
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t row = line % rows;
    for (int64_t column = 0; column < std::min(columns, row + band.upper + 1);
         ++column) {
      if (tensor.GetDouble(line * columns + column) != band.outside) continue;
      ++holes;
      band.lower = std::max(band.lower.value_or(-rows), column - row + 1);
      band.prefix = std::min(band.prefix, column);
    }
  }
  for (int64_t line = 0; line < lines && band.lower; ++line) {
    holes -= std::max<int64_t>(
        std::min(columns, line % rows + *band.lower) - band.prefix, 0);
  }
  return holes == 0;
}

std::optional<Band> FindBand(const Tensor& tensor) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(tensor.shape()); ++axis) {
    if (tensor.shape()[axis] > 1) axes.push_back(axis);
  }
  if (axes.size() < 2) return std::nullopt;
  Band band{.row_axis = axes.end()[-2], .column_axis = axes.back()};
  const int64_t rows = tensor.shape()[band.row_axis];
  const int64_t columns = tensor.shape()[band.column_axis];
  band.outside = tensor.GetDouble(columns - 1);
  if (!FindUpperEdge(tensor, rows, columns, band) ||
      !FindLowerEdge(tensor, rows, columns, band))
    return std::nullopt;
  return band;
}

}  // namespace

const Pattern& ConstantInspector::Inspect(const Tensor& tensor) {
  const auto [entry, added] = patterns_.try_emplace(&tensor);
  Pattern& pattern = entry->second;
  if (!added || tensor.size() == 0) return pattern;
  for (const Tensor* earlier : banded_) {
    if (*earlier == tensor) return pattern = patterns_.at(earlier);
  }
  pattern.uniform = IsUniform(tensor);
  if (!pattern.uniform) pattern.ramp = FindRamp(tensor);
  if (!pattern.uniform && !pattern.ramp) pattern.band = FindBand(tensor);
  if (pattern.band) {
    if (banded_.size() == kRememberedBands) banded_.erase(banded_.begin());
    banded_.push_back(&tensor);
  }
  return pattern;
}

Interval ConstantInspector::Extremes(const Tensor& tensor) {
  const auto [entry, added] =
      extremes_.try_emplace(&tensor, Interval{kInfinity, -kInfinity});
  Interval& range = entry->second;
  for (int64_t i = 0; added && i < tensor.size(); ++i) {
    const double x = tensor.GetDouble(i);
    range = {std::min(range.min, x), std::max(range.max, x)};
  }
  return range.min <= range.max ? range : Interval{-kInfinity, kInfinity};
}

}  // namespace graft::recognition

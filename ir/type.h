// Tensor types.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "graft/ir/dim.h"
#include "graft/ir/dtype.h"

namespace graft {

inline constexpr int kMaxRank = 8;
// More than any device has. Sizes that reach it come from an unbounded symbol.
inline constexpr int64_t kMaxBufferBytes = int64_t{1} << 42;

using Shape = std::vector<Dim>;

struct Type {
  DType dtype = DType::kF32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const Type&) const = default;
  // As in the text form: `f16[batch,8,new + past]`.
  std::string ToString() const;
};

std::string ToString(const Shape& shape);
Dim ElementCount(const Shape& shape);
// Empty unless every extent is a constant.
std::optional<std::vector<int64_t>> ConstantExtents(const Shape& shape);

// NumPy broadcasting. Only an extent that is the constant 1 stretches.
absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b);

}  // namespace graft

// Looks behind the layout ops, casts and scales that lead up to an operand.
#pragma once

#include <optional>
#include <vector>

#include "graft/passes/recognition/index_map.h"

namespace graft {

// A value of the graph and the factors of its axes.
struct Mapped {
  Value value;
  IndexMap map;
};

// The one number that every element of `value` is, if that is a constant.
std::optional<double> UniformConstant(const Region& region, Value value);

// A node that multiplies one operand by a constant.
struct Scaling {
  Value operand;
  double factor = 1;
};
std::optional<Scaling> AsScaling(const Region& region, const Node& node);

// A cast between f16, bf16 and f32, which fused arithmetic may skip.
bool IsPrecisionCast(const Region& region, const Node& node);

struct Source {
  Mapped origin;
  double scale = 1;
  std::vector<int> path;  // The nodes passed on the way.
};

enum class Scales : uint8_t { kStop, kCollect };

// Goes back from `operand` as far as its axes can be followed, to a value of
// its own element type or, from f32, a narrower one.
Source TraceSource(const Region& region, FactorTable& factors,
                   const Mapped& operand, Scales scales);

}  // namespace graft

// The weight of a pixel at some distance from the point that is read.
#pragma once

#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {

// The usual slope of the cubic weight at a distance of 1.
inline constexpr double kCubicSlope = -0.75;

inline Formula LinearWeight(const Formula& distance) {
  return (1 - distance).Apply(Fn::kMax, 0);
}

inline Formula CubicWeight(const Formula& distance, double slope) {
  const Formula near =
      (distance * (slope + 2) - (slope + 3)) * distance * distance + 1;
  const Formula far = distance.Apply(Fn::kMin, 2);
  return near.If(distance <= 1, (((far - 5) * far + 8) * far - 4) * slope);
}

}  // namespace graft::onnx

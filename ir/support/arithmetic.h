// Integer arithmetic on counts and sizes.
#pragma once

#include <cstdint>

namespace graft {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t step) {
  return CeilDiv(a, step) * step;
}

}  // namespace graft

// What the kernels of the sample op agree on. The CPU and CUDA kernels both
// compile this file, so it includes no standard header.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::sampling {

using attention::Int64;

// For a row with no logit above -inf.
inline constexpr Int64 kNoToken = -1;
// On a device that runs on after a bad index, for every row until the fault is
// collected. So a token tells whether its step was sound.
inline constexpr Int64 kAfterFault = -2;

// The operands of one row.
struct Settings {
  float temperature = 0;
  float top_p = 1;
  Int64 top_k = 0;
  Int64 seed = 0;
  Int64 draw = 0;
  float min_p = 0;

  bool greedy() const { return !(temperature > 0) || top_k == 1; }

  // A token weighs 2^(decay * (logit - greatest)). It is finite and positive,
  // so that no weight is NaN.
  float decay() const {
    const float exact = 1.44269504088896341F / temperature;
    return exact < 1e-36F ? 1e-36F : exact > 1e38F ? 1e38F : exact;
  }

  // In [0, 1), by Philox4x32-10 (Salmon et al., "Parallel random numbers: as
  // easy as 1, 2, 3").
  double Uniform(Int64 offset) const {
    using Wide = unsigned long long;  // NOLINT(google-runtime-int)
    const Wide counter = static_cast<Wide>(draw) + static_cast<Wide>(offset);
    auto a = static_cast<unsigned>(counter);
    auto b = static_cast<unsigned>(counter >> 32);
    unsigned c = 0;
    unsigned d = 0;
    for (unsigned round = 0; round < 10; ++round) {
      const Wide left = Wide{0xD2511F53} * a;
      const Wide right = Wide{0xCD9E8D57} * c;
      a = static_cast<unsigned>(right >> 32) ^ b ^
          (static_cast<unsigned>(seed) + round * 0x9E3779B9);
      b = static_cast<unsigned>(right);
      c = static_cast<unsigned>(left >> 32) ^ d ^
          (static_cast<unsigned>(seed >> 32) + round * 0xBB67AE85);
      d = static_cast<unsigned>(left);
    }
    return static_cast<double>((Wide{a} << 32 | b) >> 11) * 0x1p-53;
  }
};

}  // namespace graft::sampling

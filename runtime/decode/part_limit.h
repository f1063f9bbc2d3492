#pragma once

#include "graft/runtime/decoder.h"

namespace graft {

inline constexpr const char* kAllExpertProducts = "expert_product:*";

// The most new tokens that a step's graph should take at once. Where no kernel
// reads the experts in place, each token copies those that it chooses.
int64_t MostTokensOfPart(const Graph& step, const DecoderOptions& options,
                         const DeviceInfo& device);

}  // namespace graft

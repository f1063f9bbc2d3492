// Checks a decoder's tokens against the model with nothing fused.
#pragma once

#include "graft/runtime/decoder.h"

namespace graft {

// All but the first `prompt` tokens of each sequence must be the likeliest, or
// so near it that rounding can explain the choice. Each sequence is run alone;
// of many, eight are, from the first to the last. Returns how many tokens it
// checked, or a DataLoss status.
absl::StatusOr<int64_t> CheckGreedyTokens(const Graph& model,
                                          const std::shared_ptr<Device>& device,
                                          std::span<const Tokens> sequences,
                                          int64_t prompt);

}  // namespace graft

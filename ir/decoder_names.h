// The Hugging Face names of a decoder's inputs and outputs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

inline constexpr std::string_view kInputIds = "input_ids";
inline constexpr std::string_view kAttentionMask = "attention_mask";
inline constexpr std::string_view kPositionIds = "position_ids";
inline constexpr std::string_view kCachePosition = "cache_position";
inline constexpr std::string_view kLogits = "logits";

// The input `past_key_values.X` and the output `present.X`.
struct CachePair {
  std::string past_name;
  std::string present_name;
  Value past;
  Value present;
};

std::vector<CachePair> FindCachePairs(const Graph& graph);

}  // namespace graft

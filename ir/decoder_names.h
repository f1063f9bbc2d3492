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
inline constexpr std::string_view kPastPrefix = "past_key_values.";
inline constexpr std::string_view kPresentPrefix = "present.";

// Beside an encoder. In one graph with it, the decoder's own inputs have the
// prefix.
inline constexpr std::string_view kDecoderPrefix = "decoder_";
inline constexpr std::string_view kDecoderInputIds = "decoder_input_ids";
inline constexpr std::string_view kEncoderStates = "encoder_hidden_states";
inline constexpr std::string_view kEncoderMask = "encoder_attention_mask";

// The input `past_key_values.X` and the output `present.X`.
struct CachePair {
  std::string past_name;
  std::string present_name;
  Value past;
  Value present;
};

std::vector<CachePair> FindCachePairs(const Graph& graph);

// The other name of such a pair.
std::string PresentName(std::string_view past);
std::string PastName(std::string_view present);

// The decoder's own input of this name, which has the prefix in one graph with
// an encoder. Invalid if there is none.
Value FindDecoderInput(const Graph& graph, std::string_view name);

// Whether the graph has an encoder in it, or reads what one gives.
bool NeedsEncoder(const Graph& graph);

}  // namespace graft

// Derives, from a decoder's step, the graph for the tokens of many requests at
// once, on a paged cache.
#pragma once

#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

inline constexpr std::string_view kPackTokensPass = "pack-tokens";

// The sizes of a packed graph, beside `new` for its tokens.
inline constexpr const char* kRequestsSymbol = "requests";
inline constexpr const char* kPicksSymbol = "picks";
inline constexpr const char* kWidthSymbol = "width";  // Of a page table.
inline constexpr const char* kSlotsSymbol = "slots";  // Of recurrent states.
std::string PagesSymbol(size_t group);

// Its inputs, beside the pools. It has only those that it reads, and all but
// the first are i32.
inline constexpr const char* kPackedTokens = "tokens";        // i64 [new]
inline constexpr const char* kPackedPositions = "positions";  // [new]
// [picks]: the tokens whose logits are wanted.
inline constexpr const char* kPackedPicks = "picks";
inline constexpr const char* kQueryStarts = "query_starts";  // [requests + 1]
// The slots that each request's state is read from and written to.
inline constexpr const char* kStateFrom = "state_from";
inline constexpr const char* kStateTo = "state_to";
// These three have a group's number after a dot.
inline constexpr const char* kKeyStarts = "key_starts";  // [requests + 1]
inline constexpr const char* kPageTable = "page_table";  // [requests, width]
inline constexpr const char* kCacheRows = "cache_rows";  // [new]
std::string OfGroup(std::string_view input, size_t group);

enum class RecurrentTokens : uint8_t {
  kOneEach,     // Each request has one.
  kOneRequest,  // All are of one request.
};

struct PackOptions {
  int64_t capacity = 1;  // The most tokens of a request.
  int64_t page_tokens = 16;
  int64_t most_tokens = 1;
  int64_t most_queries = 1;  // Of one request.
  bool picks_all = false;    // Every token gets logits.
  bool fp8_cache = false;
  // Keys and values are written to their cache rows first. Each token then
  // attends as a request of its own, with the same bits in any step.
  bool tokens_apart = false;
  RecurrentTokens recurrent = RecurrentTokens::kOneEach;
  bool narrow = false;  // As UnrollOptions has it.
};

// Memory that the graph updates. It is the input and the result of this name.
struct Pool {
  std::string name;
  Type type;  // Its first axis has the pages, or the slots.
  // Empty for a recurrent state, which is read as the input kStateFrom.NAME.
  std::optional<size_t> group;
};

struct PackedGraph {
  Graph
      graph;  // Its results are the logits, [picks, vocabulary], and the pools.
  // Of each group of layers that share a page table: how many keys a token
  // sees, if the table may leave out those before them, or else 0.
  std::vector<int64_t> windows;
  std::vector<Pool> pools;
};

// `step` is as for UnrollTokens, but has one row, and may take any number of
// tokens. Gives it for one token, with an op for each site of attention.
absl::StatusOr<Graph> TokenStep(const Graph& step);

// `step` is from TokenStep. Each token gets, up to rounding, what a step gives
// it alone at its position. That is proved op by op, and an error names the
// first node that mixes tokens in any other way than attention and recurrent
// states do.
absl::StatusOr<PackedGraph> PackTokens(Graph step, const PackOptions& options);

}  // namespace graft

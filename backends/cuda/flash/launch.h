// The arguments of the attention kernels; the host compiles this file too.
#pragma once

#include "graft/backends/calls/checks.h"
#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/tile/counter_word.h"
#include "graft/backends/cuda/tile/row_pitch.h"

namespace graft::cuda {

// The splits whose states the merge fetches at a time.
inline constexpr int kMergeBatch = 16;

// The lanes that share the splits of one slice in a merge launch. With more,
// each load would touch too many cache lines.
constexpr int MergeLanes(int splits) {
  int lanes = 1;
  while (lanes < 8 && lanes * (kMergeBatch / 2) < splits) lanes *= 2;
  return lanes;
}

// The rows of a request are its (query, head of the group) pairs. A piece is
// one tile of those rows against one split of the keys, and has a block for
// every KV head.
struct alignas(16) Piece {
  int request = -1;  // -1: there is nothing to do.
  int row_tile = 0;
  int split = 0;
  int splits = 1;  // That there is room for; short keys use fewer.
  // The rest of a packed call's Request, to spare its blocks a round trip.
  int first_token = 0;
  int queries = 0;
  int keys = 0;
  int kept_prefix = 0;
};

// Blocks that check a packed call's indices, each leaving a verdict.
inline constexpr int kCheckBlocks = 128;
inline constexpr int kPrologueThreads = 256;

struct Verdicts {
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  alignas(16) int failed[kCheckBlocks];
  attention::Fault faults[kCheckBlocks];
  // NOLINTEND(modernize-avoid-c-arrays)
};

struct FlashLaunch {
  // A dense call gives each request room for `row_tiles` times `splits` pieces.
  int row_tiles = 1;
  int splits = 1;
  int last_heads = 1;   // See BlockInTurn.
  int instruction = 1;  // For a fault.
  int partial_rows = 0;
  bool merges_apart = false;        // A second launch merges the splits.
  float* partials = nullptr;        // [blocks, partial_rows] softmax states.
  CounterWord* counters = nullptr;  // [blocks]
  attention::Fault* fault = nullptr;
  // A packed call has a list of pieces, and does nothing after a bad verdict.
  const Piece* pieces = nullptr;
  const Verdicts* verdicts = nullptr;
  attention::Params params;
};

// For a kernel that works out its query, last key and last value itself.
struct AppendLaunch {
  FlashLaunch flash;
  InstructionParams instruction;
};

// The driver's description of a tensor for TMA.
struct alignas(128) CopyMap {
  unsigned char bytes[128];  // NOLINT(modernize-avoid-c-arrays)
};

struct HopperLaunch {
  // As [batch, token, head, channel].
  CopyMap query_map;
  // As [cache row or page, KV head, token, channel].
  CopyMap key_map;
  CopyMap value_map;
  bool maps_queries = false;
  bool maps_cache = false;
  // Blocks draw the numbers of their work from a counter.
  unsigned tickets = 0;
  CounterWord* drawn = nullptr;
  FlashLaunch flash;
};

// How the requests with `min_queries` to `max_queries` queries become pieces.
struct PieceRule {
  Piece* pieces = nullptr;
  int count = 0;  // Of `pieces`; those left over get no request.
  int min_queries = 1;
  int max_queries = 0;
  int block_rows = 0;
  int tile_keys = 0;
  // Splits share the work evenly among about this many pieces. If 0, they
  // depend on the request's own length alone.
  int balanced_pieces = 0;
  int split_tiles = 1;  // The fewest key tiles worth a split.
  int max_splits = 1;
};

// The launch that comes before those of a packed call.
struct PrologueLaunch {
  Verdicts* verdicts = nullptr;
  attention::Fault* fault = nullptr;  // If set, it gets the first fault too.
  int instruction = 1;
  PieceRule short_requests;
  PieceRule long_requests;
  attention::Limits limits;
  attention::Params params;
};

// Copies [a, b, c, d] elements, unless a verdict is bad.
struct CopyLaunch {
  const Verdicts* verdicts = nullptr;  // Optional.
  attention::Strided from;
  attention::Strided to;
  attention::Int64 count = 0;
  int b = 0;
  int c = 0;
  int d = 0;
  int length = 0;          // Of `from` on axis c. Zeros follow it in `to`.
  int* lengths = nullptr;  // If set, it gets `length` for each of axis a.
};

struct NormLaunch {
  attention::Strided from;  // [1, heads, tokens, width]
  attention::Strided to;
  attention::Table gain;
  attention::Int64 rows = 0;
  int heads = 0;
  int width = 0;
  float epsilon = 0;
};

}  // namespace graft::cuda

// The arguments of the attention kernels; the host compiles this file too.
#pragma once

#include "graft/backends/calls/checks.h"
#include "graft/backends/calls/tile_bounds.h"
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

// The most blocks that check a packed call's indices, each leaving a verdict.
inline constexpr int kCheckBlocks = 128;
inline constexpr int kPrologueThreads = 256;

struct Verdicts {
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  alignas(16) int failed[kCheckBlocks];
  attention::Fault faults[kCheckBlocks];
  // NOLINTEND(modernize-avoid-c-arrays)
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
  // Blocks that deal for themselves pay for each further turn. They make only
  // `first_pieces`, unless the lengths are uneven and have more tiles than
  // this.
  float long_batch_tiles = 0;
  int first_pieces = 0;
};

// The tiles that start from `first` up to `end` only have to be scaled:
// every row sees all their keys.
struct PlainKeys {
  int first = 0;
  int end = 0;
  float scale = 0;

  bool Has(int first_key) const {
    return first_key >= first && first_key < end;
  }
};

// What a survey proves for some rows: only the key tiles from `first` up to
// `end` have weight.
struct alignas(8) TilePlan {
  int first = 0;
  int end = 0;
  PlainKeys plain;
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
  // For blocks that take one piece of work after another.
  CounterWord* drawn = nullptr;
  attention::Fault* fault = nullptr;
  const TilePlan* plans = nullptr;  // If there was a survey.
  // A packed call has a list of pieces, and does nothing after a bad verdict.
  // Blocks that deal for themselves go by the rule and the limits instead.
  const Verdicts* verdicts = nullptr;
  PieceRule rule;
  attention::Limits limits;
  attention::Params params;
};

// A survey sums up a tensor in cells of this many queries and keys.
inline constexpr int kCellSize = 32;
inline constexpr int kSurveyThreads = 128;
// The norms of queries and of keys are numbered on from the score tensors.
inline constexpr int kQueryNorms = attention::kScoreTensors;
inline constexpr int kKeyNorms = kQueryNorms + 1;
inline constexpr int kSurveyedTensors = kKeyNorms + 1;

struct alignas(8) Cell {
  float least;  // NaN if any element is.
  float greatest;
};

struct CellTable {
  // Along batch, head, query and key; 0 if the tensor has no cells.
  int extents[4] = {};  // NOLINT(modernize-avoid-c-arrays)
  unsigned first = 0;

  unsigned Cells(int axis) const {
    return (static_cast<unsigned>(extents[axis]) + kCellSize - 1) / kCellSize;
  }
  unsigned CellOf(int batch, int head, int query, int key) const {
    return first +
           ((batch * extents[1] + head) * Cells(2) + query / kCellSize) *
               Cells(3) +
           key / kCellSize;
  }
  // The first element of the table's cell of that number.
  attention::Box CornerOf(unsigned cell) const {
    const auto at = [](unsigned index) {
      return attention::Span{static_cast<int>(index), static_cast<int>(index)};
    };
    const unsigned row = cell / Cells(3);
    const unsigned head = row / Cells(2);
    return {{at(head / extents[1]), at(head % extents[1]),
             at(row % Cells(2) * kCellSize), at(cell % Cells(3) * kCellSize)}};
  }
};

struct SurveyLaunch {
  CellTable tables[kSurveyedTensors];  // NOLINT(modernize-avoid-c-arrays)
  unsigned cell_count = 0;
  Cell* cells = nullptr;
  unsigned plan_count = 0;
  TilePlan* plans = nullptr;  // Null in the launch that fills the cells.
  FlashLaunch flash;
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

// Of shared memory, for the barriers and the descriptions of work.
inline constexpr int kHopperNoteBytes = 1024;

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
  FlashLaunch flash;
};

// The launch that comes before those of a packed call.
struct PrologueLaunch {
  Verdicts* verdicts = nullptr;
  attention::Fault* fault = nullptr;  // If set, it gets the first fault too.
  int instruction = 1;
  int check_blocks = 1;
  // Whether the next launch starts only when the one before this has ended.
  bool holds_next = false;
  int counter_count = 0;
  CounterWord* counters = nullptr;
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

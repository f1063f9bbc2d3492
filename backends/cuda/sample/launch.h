// The argument of the sampling kernel; the host compiles this file too.
#pragma once

#include "graft/backends/calls/sample_rules.h"
#include "graft/backends/cuda/tile/counter_word.h"

namespace graft::cuda {

inline constexpr int kSampleThreads = 1024;
inline constexpr int kSampleWarps = kSampleThreads / 32;
// A warp reads a tile of logits at a time, 16 bytes a lane in half precision.
inline constexpr int kLogitsPerLane = 8;
inline constexpr int kLogitsPerTile = 32 * kLogitsPerLane;

struct alignas(16) TileSummary {
  float greatest;
  int first;     // The first token with that logit.
  float weight;  // Of the tile, if a token with that logit weighs 1.
};

template <class T>
struct PerRow {
  T* data;
  attention::Int64 stride;

  T& operator[](attention::Int64 row) const { return data[row * stride]; }
};

struct SampleLaunch {
  using Int64 = attention::Int64;

  const void* logits;
  Int64 row_stride;
  Int64 token_stride;
  int vocabulary;
  int blocks_per_row;
  PerRow<const float> temperature;
  PerRow<const float> top_p;
  PerRow<const Int64> top_k;
  PerRow<const Int64> seed;
  PerRow<const Int64> draw;
  PerRow<const float> min_p;  // Its data may be null.
  Int64 offset;
  PerRow<Int64> tokens;
  // If not null, `offset` and `tokens` move on by this times their slopes.
  const Int64* live;
  Int64 offset_slope;
  Int64 tokens_slope;
  TileSummary* summaries;  // [rows, tiles]
  CounterWord* counters;   // One for each row, if a row has several blocks.
  const attention::Fault* fault;
};

}  // namespace graft::cuda

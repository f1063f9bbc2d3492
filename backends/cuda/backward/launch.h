// The arguments of the backward kernels; the host compiles this file too.
//
// Gradients take two passes of one form. A block owns some rows of two tensors,
// and the rows of two others stream past it as the columns of its products:
//
//   pass     owns             streams          writes the gradients of
//   queries  queries, dO      keys, values     queries
//   keys     keys, values     queries, dO      keys and values
//
// No two blocks add to one element, so the bits never vary.
#pragma once

#include "graft/backends/cuda/flash/launch.h"

namespace graft::cuda {

// NOLINTBEGIN(modernize-avoid-c-arrays)

// What the pass over queries leaves for the pass over keys, for eight queries.
// A weight is 2^((score - greatest) * rate + offset). Unlike one log-sum-exp,
// that stays exact where scores are huge.
struct alignas(16) Summaries {
  static constexpr int kQueries = 8;

  struct alignas(16) Pair {
    float greatest[2];
    float offset[2];
  };

  Pair pairs[kQueries / 2];
  float means[kQueries];  // Of the weights' gradients, under the weights.
};

struct BackwardLaunch {
  attention::Strided own[2];
  attention::Strided streamed[2];
  attention::Strided gradients[2];
  attention::Strided output;
  int batch = 0;
  int kv_heads = 0;
  int group = 0;
  int head_step = 0;  // As in attention::Params.
  int group_step = 0;
  int rows = 0;
  int columns = 0;
  // Row r meets column c if least <= c - r <= most.
  int least = 0;
  int most = 0;
  float scale = 1;
  float softcap = 0;
  int row_tiles = 0;
  int splits = 1;      // Of the columns, in the pass over keys.
  int last_heads = 1;  // See PieceInTurn.
  int summary_pitch = 0;
  Summaries* summaries = nullptr;  // [batch, heads, summary_pitch]
  // With splits: [splits, batch, kv_heads, keys, head dim + value dim].
  float* partials = nullptr;
  attention::Strided bias;
  attention::Strided mask;
};

struct BackwardHopperLaunch {
  // As [batch, head, token, channel].
  CopyMap own[2];
  CopyMap streamed[2];
  CopyMap output;
  // As in HopperLaunch.
  unsigned tickets = 0;
  CounterWord* drawn = nullptr;
  BackwardLaunch pass;
};

// NOLINTEND(modernize-avoid-c-arrays)

inline constexpr int kSumSplitsThreads = 256;

}  // namespace graft::cuda

// The arguments of the linear attention kernels; the host compiles this too.
#pragma once

#include "graft/backends/calls/linear_params.h"
#include "graft/backends/cuda/tile/row_pitch.h"

namespace graft::cuda {

inline constexpr int kLinearChunk = 32;       // Tokens a round, on mma.sync.
inline constexpr int kLinearGroupChunk = 64;  // And on warpgroup products.
inline constexpr int kLinearEvents = 16;  // Vectors a round, on ordinary cores.
inline constexpr int kScanThreads = 256;

// Few heads cannot fill a GPU, so their tokens are cut into segments. One
// launch sums each segment's keys, a scan turns those sums into the state
// before each segment, and a third launch answers the queries from there.
enum class LinearPass : unsigned char { kWhole, kSum, kAnswer };

struct LinearLaunch {
  LinearPass pass = LinearPass::kWhole;
  // The lead is the keys that every query sees: all of them unless causal.
  int lead = 0;
  int lead_segments = 0;
  int lead_length = 0;
  // With no lead and no state, the first queries need no sums. The first launch
  // answers this many, as its one segment of lead.
  int opening = 0;
  int query_length = 0;
  int summed = 0;    // Segments of the lead, then of the queries' own keys.
  int segments = 1;  // Of this launch.
  int channel_blocks = 1;
  // [batch * kv_heads, summed + 1, head_dim, pitch]. The normaliser follows the
  // channels of a row.
  float* sums = nullptr;
  int pitch = 0;
  attention::LinearParams params;
};

}  // namespace graft::cuda

// The arguments of the recurrence kernels; the host compiles this too.
#pragma once

#include "graft/backends/calls/recurrent_params.h"
#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/tile/row_pitch.h"

namespace graft::cuda {

struct TokenLaunch {
  attention::RecurrentParams params;
  InstructionParams instruction;  // Of a fused token.
};

inline constexpr int kRecurrenceChunk = 32;  // Tokens.
inline constexpr int kRecordWarps = 4;

// All that the scan needs of one head's chunk and that no state enters, with G
// as the running sum of the decay.
struct ChunkRecord {
  // Two lower triangles, each as ten blocks of 8 by 8 with a word for each
  // lane: the weights that queries give to the chunk's keys, and then, for a
  // delta rule, what turns errors into updates. A lane's words lie four
  // together.
  constexpr int quads() const { return erases ? 5 : 3; }
  // With a decay for each head, exp(G) and exp(last G - G) by token. Otherwise
  // exp(last G) by channel.
  constexpr int factors() const { return quads() * 32 * 16; }
  constexpr int summary_bytes() const {
    return factors() + 4 * (by_channel ? features : 2 * kRecurrenceChunk);
  }
  // With a decay for each channel, rows of q exp(G), k exp(last G - G) and
  // k exp(G).
  constexpr int rows(int which) const {
    return summary_bytes() + which * kRecurrenceChunk * features * 2;
  }
  constexpr int bytes() const { return rows(by_channel ? tiles() : 0); }
  // Of that shape, in a stage of the scan.
  constexpr int tiles() const { return by_channel && erases ? 3 : 2; }

  int features = 0;  // The head dim, padded.
  bool erases = false;
  bool by_channel = false;
};

struct ChunkLaunch {
  attention::RecurrentParams params;
  char* records = nullptr;  // [batch, chunks, heads]
  int chunks = 0;
};

}  // namespace graft::cuda

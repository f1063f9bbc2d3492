// One call of a recurrence as plain data, for the CPU and CUDA kernels alike.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::attention {

// A decay or a beta; absent without `at.data`.
struct Gate {
  Strided at;
  Table::Format format = Table::kF32;

  bool present() const { return at.data != nullptr; }
  float At(int batch, int head, int token, int channel = 0) const {
    return As(format, batch, head, token, channel);
  }
  // With the format as a constant, a kernel's loads wait for no branch.
  float As(int known, int batch, int head, int token, int channel = 0) const {
    return Table{at.data, 1, 0, static_cast<Table::Format>(known)}.At(
        batch * at.batch + head * at.head + token * at.token +
        channel * at.channel);
  }
};

struct RecurrentParams {
  Strided query;
  Strided key;
  Strided value;
  Strided output;
  // Optional, f32, updated in place. `token` steps over a key's channels.
  Strided state;
  Gate decay;
  Gate beta;
  int batch = 0;
  int heads = 0;
  int query_heads = 0;
  int key_heads = 0;
  int tokens = 0;
  int head_dim = 0;
  int value_dim = 0;
  float scale = 1;
  bool tiled_heads = false;

  // Which of the `count` heads of the queries or the keys serves `head`.
  int Serving(int head, int count) const {
    return tiled_heads ? head % count : head / (heads / count);
  }
  bool decays_by_channel() const { return decay.at.channel != 0; }
};

// The offset of a token's row.
inline Int64 TokenOffset(const Strided& tensor, int batch, int head,
                         int token) {
  return batch * tensor.batch + head * tensor.head + token * tensor.token;
}

}  // namespace graft::attention

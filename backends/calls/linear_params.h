// One linear attention call as plain data, for the CPU and CUDA kernels alike.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::attention {

struct LinearParams {
  Strided query;
  Strided key;
  Strided value;
  Strided output;
  // Optional f32 sums, updated in place. `token` steps over a key's channels.
  Strided state;
  Strided normaliser;
  int batch = 0;
  int kv_heads = 0;
  int group = 0;
  int head_step = 0;  // As in Params.
  int group_step = 0;
  int queries = 0;
  int keys = 0;
  int head_dim = 0;
  int value_dim = 0;
  float epsilon = 0;
  bool causal = false;

  // A query sees the keys below this.
  int KeysSeenBy(int row) const {
    return causal ? keys - queries + row + 1 : keys;
  }
};

}  // namespace graft::attention

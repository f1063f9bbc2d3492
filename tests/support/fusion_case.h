// Graphs with much to fuse.
#pragma once

#include "graft/tests/support/testing.h"

namespace graft::test {

struct LayerShape {
  DType dtype = DType::kBF16;
  int64_t batch = 1;
  int64_t hidden = 64;
  int64_t inner = 96;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 16;
  int64_t past = 37;
  int64_t window = 0;
  int64_t layers = 1;
  // Biases, centred norms and a GELU, in place of rotary, RMS norms and a gate.
  bool classic = false;
  // Norms on queries and keys, and on what is added to the residual.
  bool extra_norms = false;
};

// One decode step, from the residual stream `x` and the caches to both again.
Graph DecoderLayers(const LayerShape& shape, Random& random);

struct TokenShape {
  DType dtype = DType::kBF16;
  int64_t batch = 2;
  int64_t key_heads = 2;
  int64_t heads = 4;
  int64_t head_dim = 32;
  int64_t value_dim = 48;
  UpdateRule rule = UpdateRule::kGatedDelta;
  bool decays_by_channel = false;
  bool turned = false;  // The state is [batch, heads, dv, d].
};

// One token of a recurrence, between a short convolution with norms and gates,
// and a gated norm. `past_state` comes back as `state`.
Graph RecurrentToken(const TokenShape& shape);

// Products with weights, norms, layout ops, gathers and elementwise ops on a
// few rows, joined at random.
Graph RandomFusable(DType dtype, Random& random);

// `tail` makes %y from %p, the product of %x[3,n,40] with weights. It may read
// %b[24], %r[3,n,24] and %wide[3,n,25].
Graph ProductThen(DType dtype, int n, std::string_view tail, Random& random);

// Chains, single ops and a copy over `n` rows. Its bound is so great that a
// GPU's thread takes several elements, and a row few threads.
Graph LargeChains(DType dtype);

}  // namespace graft::test

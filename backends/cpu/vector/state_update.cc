#include "graft/backends/cpu/vector/state_update.h"

#include "graft/backends/cpu/vector/targets.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graft/backends/cpu/vector/state_update.cc"
#include <hwy/foreach_target.h>
// Only after that.
#include "graft/backends/cpu/vector/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the vectors'
// attributes.

// kVectors of columns, from `first` on.
template <int kVectors>
HWY_INLINE void UpdateStrip(const TokenUpdate& token, Matrix state,
                            int64_t first) {
  V written[kVectors];
  V sums[kVectors];
  GRAFT_UNROLL
  for (int64_t i = 0; i < kVectors; ++i) sums[i] = All(0);
  for (int64_t d = 0; token.erases && d < token.head_dim; ++d) {
    const V weight = All(token.decay[d] * token.key[d]);
    GRAFT_UNROLL
    for (int64_t i = 0; i < kVectors; ++i)
      sums[i] = hn::MulAdd(weight, Load(state[d] + first + i * kN), sums[i]);
  }
  GRAFT_UNROLL
  for (int64_t i = 0; i < kVectors; ++i) {
    written[i] = hn::Mul(All(token.beta),
                         hn::Sub(Load(token.value + first + i * kN), sums[i]));
    sums[i] = All(0);
  }
  for (int64_t d = 0; d < token.head_dim; ++d) {
    const V decay = All(token.decay[d]);
    const V key = All(token.key[d]);
    const V query = All(token.query[d]);
    GRAFT_UNROLL
    for (int64_t i = 0; i < kVectors; ++i) {
      float* at = state[d] + first + i * kN;
      const V next = hn::MulAdd(key, written[i], hn::Mul(decay, Load(at)));
      Store(next, at);
      sums[i] = hn::MulAdd(query, next, sums[i]);
    }
  }
  GRAFT_UNROLL
  for (int64_t i = 0; i < kVectors; ++i)
    Store(sums[i], token.output + first + i * kN);
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace

void UpdateState(const TokenUpdate& token, Matrix state) {
  constexpr int kVectors = 4;
  constexpr int64_t kStrip = int64_t{kVectors} * kN;
  int64_t c = 0;
  for (; c + kStrip <= token.value_dim; c += kStrip)
    UpdateStrip<kVectors>(token, state, c);
  for (; c < token.value_dim; c += kN) UpdateStrip<1>(token, state, c);
}

void UpdateTransposedState(const TokenUpdate& token, Matrix state) {
  for (int64_t c = 0; c < token.value_dim; ++c) {
    float* row = state[c];
    const auto decayed = [&](int64_t d) GRAFT_LAMBDA {
      return hn::Mul(Load(token.decay + d), Load(row + d));
    };
    float written = token.value[c];
    if (token.erases) {
      V held = All(0);
      for (int64_t d = 0; d < token.head_dim; d += kN)
        held = hn::MulAdd(Load(token.key + d), decayed(d), held);
      written = token.beta * (written - SumOf(held));
    }
    V sum = All(0);
    for (int64_t d = 0; d < token.head_dim; d += kN) {
      const V next = hn::MulAdd(Load(token.key + d), All(written), decayed(d));
      Store(next, row + d);
      sum = hn::MulAdd(Load(token.query + d), next, sum);
    }
    token.output[c] = SumOf(sum);
  }
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

HWY_EXPORT(UpdateState);
HWY_EXPORT(UpdateTransposedState);

void UpdateState(const TokenUpdate& token, Matrix state) {
  HWY_DYNAMIC_DISPATCH(UpdateState)(token, state);
}

void UpdateTransposedState(const TokenUpdate& token, Matrix state) {
  HWY_DYNAMIC_DISPATCH(UpdateTransposedState)(token, state);
}

}  // namespace graft::cpu
#endif

// The recurrent rules of linear attention, a token at a time. A head's state
// stays in the cache from its first token to its last.
#include <cmath>

#include "graft/backends/cpu/linear/linear_attention.h"
#include "graft/backends/cpu/vector/row_tile.h"
#include "graft/backends/cpu/vector/state_update.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/support/interrupt.h"

namespace graft::cpu {
namespace {

struct HeadSpace {
  Scratch state, keys, values;
};

class RecurrentHead {
 public:
  RecurrentHead(const attention::RecurrentCall& call, int batch, int head,
                HeadSpace& space)
      : p_(call.params),
        dtype_(call.dtype),
        batch_(batch),
        head_(head),
        space_(space),
        keys_(space.keys.Take(3, p_.head_dim)),
        values_(space.values.Take(2, p_.value_dim)) {}

  void Run() {
    const attention::Strided& given = p_.state;
    auto* first = static_cast<float*>(
        given.data == nullptr ? nullptr : Row(given, DType::kF32, head_, 0));
    if (first != nullptr && given.channel == 1 && p_.value_dim % kLanes == 0)
      return RunTokens(UpdateState, {first, given.token});
    if (first != nullptr && given.token == 1 && p_.head_dim % kLanes == 0)
      return RunTokens(UpdateTransposedState, {first, given.channel});
    const Matrix state = space_.state.Take(p_.head_dim, p_.value_dim);
    std::fill(state[0], state[p_.head_dim], 0);
    const auto for_rows = [&](auto move) {
      for (int d = 0; first != nullptr && d < p_.head_dim; ++d)
        move(DType::kF32, first + d * given.token, given.channel, p_.value_dim,
             state[d]);
    };
    for_rows(Widen);
    RunTokens(UpdateState, state);
    for_rows(Narrow);
  }

 private:
  void* Row(const attention::Strided& tensor, DType dtype, int head,
            int token) const {
    return Address(tensor, dtype, TokenOffset(tensor, batch_, head, token));
  }

  const float* Load(const attention::Strided& tensor, int heads, int token,
                    int width, float* to) const {
    LoadRow(dtype_, Row(tensor, dtype_, p_.Serving(head_, heads), token),
            tensor.channel, width, to);
    return to;
  }

  const float* DecayFactors(int token, float* to) const {
    const auto factor = [&](int d) {
      return p_.decay.present() ? std::exp(p_.decay.At(batch_, head_, token, d))
                                : 1;
    };
    std::fill_n(to, p_.head_dim, factor(0));
    for (int d = 1; p_.decays_by_channel() && d < p_.head_dim; ++d)
      to[d] = factor(d);
    return to;
  }

  void RunTokens(void (*update)(const TokenUpdate&, Matrix), Matrix state) {
    float* output = values_[1];
    for (int t = 0; t < p_.tokens; ++t) {
      if (t % kTile == kTile - 1) CheckInterrupt();
      update({.decay = DecayFactors(t, keys_[0]),
              .key = Load(p_.key, p_.key_heads, t, p_.head_dim, keys_[1]),
              .query = Load(p_.query, p_.query_heads, t, p_.head_dim, keys_[2]),
              .value = Load(p_.value, p_.heads, t, p_.value_dim, values_[0]),
              .output = output,
              .head_dim = p_.head_dim,
              .value_dim = p_.value_dim,
              .erases = p_.beta.present(),
              .beta = p_.beta.present() ? p_.beta.At(batch_, head_, t) : 1},
             state);
      for (int c = 0; c < p_.value_dim; ++c) output[c] *= p_.scale;
      Narrow(dtype_, Row(p_.output, dtype_, head_, t), p_.output.channel,
             p_.value_dim, output);
    }
  }

  const attention::RecurrentParams& p_;
  DType dtype_;
  int batch_;
  int head_;
  HeadSpace& space_;
  Matrix keys_;    // The decay, the key and the query.
  Matrix values_;  // The value and the output.
};

}  // namespace

void AttendLinearly(const attention::RecurrentCall& call) {
  const attention::RecurrentParams& p = call.params;
  const size_t heads = static_cast<size_t>(p.batch) * p.heads;
  // Moving the state costs about as much as a few tokens.
  const double work = 4.0 * (p.tokens + 4) * p.head_dim * p.value_dim;
  // A state that is updated in place must not be left with some heads ahead.
  const InterruptScope scope(
      p.state.data != nullptr ? nullptr : InterruptScope::Current());
  RunTasks(heads, static_cast<double>(heads) * work, [&](size_t i) {
    thread_local HeadSpace space;
    RecurrentHead(call, static_cast<int>(i / p.heads),
                  static_cast<int>(i % p.heads), space)
        .Run();
  });
}

}  // namespace graft::cpu

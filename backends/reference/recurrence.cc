#include <cmath>

#include "graft/backends/reference/reference.h"
#include "graft/ir/support/interrupt.h"

namespace graft::reference {
namespace {

// What one token does to the states.
struct Token {
  // By channel of the keys.
  std::vector<double> decay, erase, key, query;
  std::vector<double> value;
};

// `state` is one head's matrix.
void Advance(const Token& token, double* state, double* output) {
  const size_t channels = token.value.size();
  for (size_t c = 0; c < channels; ++c) {
    double written = token.value[c];
    for (size_t d = 0; d < token.key.size(); ++d) {
      state[d * channels + c] *= token.decay[d];
      written -= token.erase[d] * state[d * channels + c];
    }
    for (size_t d = 0; d < token.key.size(); ++d) {
      state[d * channels + c] += token.key[d] * written;
      output[c] += token.query[d] * state[d * channels + c];
    }
  }
}

// `token_at(batch, head, token)` gives a Token.
template <class TokenAt>
std::vector<Array> RunTokens(Array state, const Extents& v, TokenAt token_at) {
  Array output{v, std::vector<double>(Product(v))};
  for (int64_t row = 0; row < v[0] * v[1] * v[2]; ++row) {
    CheckInterrupt();
    const int64_t unit = row / v[2];
    Advance(token_at(unit / v[1], unit % v[1], row % v[2]),
            state.values.data() + unit * state.shape[2] * v[3],
            output.values.data() + row * v[3]);
  }
  return {output, state};
}

std::vector<double> Channels(const Array& x, int64_t batch, int64_t head,
                             int64_t token) {
  std::vector<double> row(x.shape[3]);
  for (int64_t c = 0; c < x.shape[3]; ++c)
    row[c] = x.At({batch, head, token, c});
  return row;
}

}  // namespace

std::vector<Array> Recur(std::span<const Array> operands) {
  using enum Recurrence::Operand;
  return RunTokens(operands[kState], operands[kValue].shape,
                   [&](auto... at) -> Token {
                     return {Channels(operands[kDecay], at...),
                             Channels(operands[kErase], at...),
                             Channels(operands[kKey], at...),
                             Channels(operands[kQuery], at...),
                             Channels(operands[kValue], at...)};
                   });
}

std::vector<Array> Recur(const LinearAttention& op,
                         std::span<const Array> operands) {
  const Extents& v = operands[2].shape;
  const int64_t width = operands[0].shape[3];
  const auto token_at = [&](int64_t batch, int64_t head, int64_t t) {
    const auto shared = [&](const Array& x) {
      return Channels(x, batch,
                      op.head_order == HeadOrder::kGrouped
                          ? head / (v[1] / x.shape[1])
                          : head % x.shape[1],
                      t);
    };
    Token token{std::vector<double>(width, 1), std::vector<double>(width),
                shared(operands[1]), shared(operands[0]), shared(operands[2])};
    const double beta =
        op.has_beta() ? operands[op.beta_operand()].At({batch, head, t}) : 1;
    for (double& x : token.value) x *= beta;
    for (int64_t d = 0; d < width; ++d) {
      token.query[d] *= op.scale;
      if (op.has_beta()) token.erase[d] = beta * token.key[d];
      if (!op.has_decay()) continue;
      const Array& decay = operands[LinearAttention::kDecayOperand];
      token.decay[d] =
          std::exp(decay.shape.size() == 4 ? decay.At({batch, head, t, d})
                                           : decay.At({batch, head, t}));
    }
    return token;
  };
  if (operands.size() > op.state_operand())
    return RunTokens(operands.back(), v, token_at);
  const Extents shape = {v[0], v[1], width, v[3]};
  return {
      RunTokens({shape, std::vector<double>(Product(shape))}, v, token_at)[0]};
}

}  // namespace graft::reference

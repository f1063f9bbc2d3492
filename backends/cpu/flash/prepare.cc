#include "graft/backends/cpu/flash/prepare.h"

#include <cmath>
#include <numeric>
#include <span>

#include "graft/backends/cpu/vector/row_tile.h"

namespace graft::cpu {
namespace {

using attention::Call;
using attention::Request;
using attention::Strided;
using attention::Table;

void LoadToken(const Call& call, const Strided& tensor, const Request& request,
               int head, int token, std::span<float> to) {
  Widen(call.dtype,
        Address(tensor, call.dtype, RowOffset(tensor, request, head, token)),
        tensor.channel, std::ssize(to), to.data());
}

// Rotary embedding, then RMS norm, then one rounding.
void Embed(const Call& call, const Request& request, int token,
           const Table& gain, std::span<float> x) {
  const attention::Preparation& prepare = call.params.preparation;
  if (prepare.cos.data == nullptr) return;
  thread_local std::vector<float> plain;
  plain.assign(x.begin(), x.end());
  const int64_t position = RotaryPosition(call.params, request, token);
  for (int i = 0; i < call.head_dim; ++i)
    x[i] = Rotated(prepare, position, i, [&](int j) { return plain[j]; });
  if (gain.data != nullptr) {
    const float root =
        std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0F) /
                      static_cast<float>(x.size()) +
                  prepare.norm_epsilon);
    for (int i = 0; i < call.head_dim; ++i) x[i] *= gain.At(i) / root;
  }
  Narrow(call.dtype, plain.data(), 1, call.head_dim, x.data());
  Widen(call.dtype, plain.data(), 1, call.head_dim, x.data());
}

}  // namespace

void LoadQuery(const Call& call, const Request& request, int kv_head, int head,
               int token, float* to) {
  const attention::Params& p = call.params;
  const std::span query(to, call.head_dim);
  LoadToken(call, p.query, request, head, token, query);
  Embed(call, request, token, p.preparation.query_gain, query);
  for (int i = 0; p.key_scale.data != nullptr && i < call.head_dim; ++i)
    query[i] *= p.key_scale.At(kv_head, i);
  std::fill(to + call.head_dim, to + Padded(call.head_dim), 0);
}

void Append(const Call& call, const Request& request, int kv_head) {
  const attention::Params& p = call.params;
  thread_local Scratch scratch;
  float* row = scratch.Take(1, std::max(call.head_dim, call.value_dim)).data;
  const std::span key(row, call.head_dim);
  const std::span value(row, call.value_dim);
  for (int token = 0; token < request.queries; ++token) {
    const auto store = [&](const Strided& cache, const Table& scale,
                           std::span<float> x) {
      for (int i = 0; scale.data != nullptr && i < std::ssize(x); ++i)
        x[i] /= scale.At(kv_head, i);
      if (call.cache_dtype == DType::kI8) {
        for (float& channel : x) channel = std::nearbyint(channel);
      }
      const int slot = static_cast<int>(request.keys) - request.queries + token;
      Narrow(call.cache_dtype,
             Address(cache, call.cache_dtype,
                     CacheOffset(p, cache, request, kv_head, slot)),
             cache.channel, std::ssize(x), x.data());
    };
    LoadToken(call, p.preparation.new_key, request, kv_head, token, key);
    Embed(call, request, token, p.preparation.key_gain, key);
    store(p.key, p.key_scale, key);
    LoadToken(call, p.preparation.new_value, request, kv_head, token, value);
    store(p.value, p.value_scale, value);
  }
}

}  // namespace graft::cpu

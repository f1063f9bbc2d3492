#include <algorithm>
#include <cmath>

#include "graft/backends/reference/reference.h"
#include "graft/ir/support/interrupt.h"

namespace graft::reference {
namespace {

Array Features(Array x) {
  for (double& value : x.values)
    value = value > 0 ? value + 1 : std::exp(value);
  return x;
}

// Adds the key and the value of token number `token` to the sums of `head`.
// Both count across the batch.
void AddToken(const Array& k, const Array& v, int64_t token, int64_t head,
              Array& state, Array& normaliser) {
  const int64_t width = k.shape[3];
  const int64_t channels = v.shape[3];
  for (int64_t d = 0; d < width; ++d) {
    const double feature = k.values[token * width + d];
    normaliser.values[head * width + d] += feature;
    for (int64_t c = 0; c < channels; ++c) {
      state.values[(head * width + d) * channels + c] +=
          feature * v.values[token * channels + c];
    }
  }
}

void Answer(const double* query, int64_t head, const Array& state,
            const Array& normaliser, double epsilon, double* out) {
  const int64_t width = state.shape[2];
  const int64_t channels = state.shape[3];
  double total = epsilon;
  for (int64_t d = 0; d < width; ++d) {
    total += query[d] * normaliser.values[head * width + d];
    for (int64_t c = 0; c < channels; ++c)
      out[c] += query[d] * state.values[(head * width + d) * channels + c];
  }
  for (int64_t c = 0; c < channels; ++c)
    out[c] = total == 0 ? 0 : out[c] / total;
}

Array Zeros(const Extents& shape) {
  return {shape, std::vector<double>(Product(shape))};
}

}  // namespace

std::vector<Array> AttendLinearly(const LinearAttention& op,
                                  std::span<const Array> operands) {
  if (op.is_recurrence()) return Recur(op, operands);
  const Array q = Features(operands[0]);
  const Array k = Features(operands[1]);
  const Array& v = operands[2];
  const int64_t heads = q.shape[1];
  const int64_t queries = q.shape[2];
  const int64_t kv_heads = k.shape[1];
  const int64_t keys = k.shape[2];
  const bool recurrent = operands.size() > 3;
  Array state = recurrent
                    ? operands[3]
                    : Zeros({k.shape[0], kv_heads, k.shape[3], v.shape[3]});
  Array normaliser =
      recurrent ? operands[4] : Zeros({k.shape[0], kv_heads, k.shape[3]});
  Array out = Zeros({q.shape[0], heads, queries, v.shape[3]});
  for (int64_t unit = 0; unit < k.shape[0] * kv_heads; ++unit) {
    int64_t added = 0;
    const auto add_until = [&](int64_t end) {
      for (; added < end; ++added)
        AddToken(k, v, unit * keys + added, unit, state, normaliser);
    };
    for (int64_t query = 0; query < queries; ++query) {
      CheckInterrupt();
      add_until(op.causal ? keys - queries + query + 1 : keys);
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t kv_head = op.head_order == HeadOrder::kGrouped
                                    ? head / (heads / kv_heads)
                                    : head % kv_heads;
        if (kv_head != unit % kv_heads) continue;
        const int64_t row = (unit / kv_heads * heads + head) * queries + query;
        Answer(q.values.data() + row * q.shape[3], unit, state, normaliser,
               op.epsilon, out.values.data() + row * v.shape[3]);
      }
    }
    add_until(keys);
  }
  if (!recurrent) return {out};
  return {out, state, normaliser};
}

}  // namespace graft::reference

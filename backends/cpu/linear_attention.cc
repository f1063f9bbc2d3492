#include <cmath>

#include "graft/backends/cpu/cursor.h"
#include "graft/backends/cpu/kernels.h"

namespace graft::cpu {
namespace {

using attention::LinearParams;
using attention::Strided;

// The running sums of one KV head. A row of them holds a feature's products
// with the values, then its own total.
class Recurrence {
 public:
  Recurrence(const attention::LinearCall& call, int batch, int kv_head)
      : p_(call.params),
        dtype_(call.dtype),
        batch_(batch),
        kv_head_(kv_head),
        features_(p_.head_dim),
        channels_(p_.value_dim + 1),
        sums_(features_.size() * channels_.size()) {}

  void Run() {
    ForStateRows([](auto... run) { LoadRun(DType::kF32, run...); });
    int key = 0;
    for (int query = 0; query < p_.queries; ++query) {
      for (; key < p_.KeysSeenBy(query); ++key) Add(key);
      for (int g = 0; g < p_.group; ++g)
        Answer(kv_head_ * p_.head_step + g * p_.group_step, query);
    }
    for (; key < p_.keys; ++key) Add(key);
    ForStateRows([](auto... run) { StoreRun(DType::kF32, run...); });
  }

 private:
  void* Row(const Strided& tensor, DType dtype, int head, int token) const {
    return TensorRef{tensor.data, dtype}.At(
        batch_ * tensor.batch + head * tensor.head + token * tensor.token);
  }

  template <class Move>
  void ForStateRows(Move move) {
    for (int d = 0; p_.normaliser.data != nullptr && d < p_.head_dim; ++d) {
      double* row = &sums_[d * channels_.size()];
      move(Row(p_.state, DType::kF32, kv_head_, d), p_.state.channel,
           p_.value_dim, row);
      move(Row(p_.normaliser, DType::kF32, kv_head_, d), 0, 1,
           row + p_.value_dim);
    }
  }

  void LoadFeatures(const Strided& tensor, int head, int token) {
    LoadRun(dtype_, Row(tensor, dtype_, head, token), tensor.channel,
            p_.head_dim, features_.data());
    for (float& x : features_) x = x > 0 ? x + 1 : std::exp(x);
  }

  void Add(int key) {
    LoadFeatures(p_.key, kv_head_, key);
    LoadRun(dtype_, Row(p_.value, dtype_, kv_head_, key), p_.value.channel,
            p_.value_dim, channels_.data());
    channels_.back() = 1;
    double* sum = sums_.data();
    for (const double feature : features_) {
      for (const double channel : channels_) *sum++ += feature * channel;
    }
  }

  void Answer(int head, int query) {
    LoadFeatures(p_.query, head, query);
    std::fill(channels_.begin(), channels_.end(), 0);
    const double* sum = sums_.data();
    for (const double feature : features_) {
      for (double& channel : channels_) channel += feature * *sum++;
    }
    const double total = channels_.back() + p_.epsilon;
    for (double& channel : channels_)
      channel = total == 0 ? 0 : channel / total;
    StoreRun(dtype_, Row(p_.output, dtype_, head, query), p_.output.channel,
             p_.value_dim, channels_.data());
  }

  const LinearParams& p_;
  DType dtype_;
  int batch_;
  int kv_head_;
  std::vector<float> features_;
  std::vector<double> channels_;
  std::vector<double> sums_;  // In f32 they would stop growing.
};

}  // namespace

void AttendLinearly(const attention::LinearCall& call) {
  for (int batch = 0; batch < call.params.batch; ++batch) {
    for (int kv_head = 0; kv_head < call.params.kv_heads; ++kv_head)
      Recurrence(call, batch, kv_head).Run();
  }
}

}  // namespace graft::cpu

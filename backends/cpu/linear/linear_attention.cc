// Linear attention, a tile of tokens at a time. A query takes the keys before
// its tile from the running sums, and those inside it from a masked product.
#include <algorithm>

#include "graft/backends/cpu/linear/linear_attention.h"
#include "graft/backends/cpu/vector/row_tile.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/support/interrupt.h"

namespace graft::cpu {
namespace {

using attention::LinearParams;
using attention::Strided;

struct Workspace {
  Scratch sums, lost, addend, queries, keys, features, values, scores, outputs;
  RowAddresses sum_rows, key_rows, feature_rows, value_rows;
};

// The running sums of one KV head. A row of them holds a feature's products
// with the values, then its own total: values get a last channel of ones.
class RunningSums {
 public:
  RunningSums(const attention::LinearCall& call, int batch, int kv_head,
              Workspace& space)
      : p_(call.params),
        dtype_(call.dtype),
        batch_(batch),
        kv_head_(kv_head),
        width_(int64_t{p_.value_dim} + 1),
        space_(space),
        sums_(space.sums.Take(p_.head_dim, width_)),
        lost_(space.lost.Take(p_.head_dim, width_)) {
    std::fill(sums_[0], sums_[p_.head_dim], 0);
    std::fill(lost_[0], lost_[p_.head_dim], 0);
  }

  void Run() {
    ForStateRows([](auto... run) { Widen(DType::kF32, run...); });
    int key = 0;
    for (int query = 0, count = 0; query < p_.queries; query += count) {
      CheckInterrupt();
      count = std::min(kTile, p_.queries - query);
      const int seen = std::max(0, p_.KeysSeenBy(query + count - 1));
      const int earlier = p_.causal ? std::max(key, seen - count) : seen;
      AddKeys(key, earlier);
      LoadKeys(earlier, seen - earlier);
      for (int g = 0; g < p_.group; ++g)
        Answer(kv_head_ * p_.head_step + g * p_.group_step, query, count,
               earlier);
      AddLoadedKeys();
      key = seen;
    }
    AddKeys(key, p_.keys);
    ForStateRows([](auto... run) { Narrow(DType::kF32, run...); });
  }

 private:
  void* Row(const Strided& tensor, DType dtype, int head, int token) const {
    return Address(
        tensor, dtype,
        batch_ * tensor.batch + head * tensor.head + token * tensor.token);
  }

  template <class Move>
  void ForStateRows(Move move) {
    for (int d = 0; p_.normaliser.data != nullptr && d < p_.head_dim; ++d) {
      move(Row(p_.state, DType::kF32, kv_head_, d), p_.state.channel,
           p_.value_dim, sums_[d]);
      move(Row(p_.normaliser, DType::kF32, kv_head_, d), 0, 1,
           sums_[d] + p_.value_dim);
    }
  }

  Matrix LoadFeatures(const Strided& tensor, int head, int first, int count,
                      Scratch& scratch) const {
    const Matrix features = scratch.Take(count, p_.head_dim);
    for (int i = 0; i < count; ++i) {
      LoadRow(dtype_, Row(tensor, dtype_, head, first + i), tensor.channel,
              p_.head_dim, features[i]);
    }
    MapFeatures(count * features.pitch, features.data);
    return features;
  }

  void LoadKeys(int first, int count) {
    const Matrix keys =
        LoadFeatures(p_.key, kv_head_, first, count, space_.keys);
    features_ = space_.features.Take(keys.pitch, kTile);
    Transpose(RowsOf(keys, count, p_.head_dim, space_.key_rows), features_);
    const Matrix values = space_.values.Take(count, width_);
    for (int i = 0; i < count; ++i) {
      Widen(dtype_, Row(p_.value, dtype_, kv_head_, first + i),
            p_.value.channel, p_.value_dim, values[i]);
      std::fill(values[i] + p_.value_dim, values[i + 1], 1);
    }
    values_ = RowsOf(values, count, width_, space_.value_rows);
  }

  void AddLoadedKeys() {
    if (values_.count == 0) return;
    const Matrix addend = space_.addend.Take(p_.head_dim, width_);
    MultiplyAdd(features_, p_.head_dim, values_, nullptr, addend);
    // Plain f32 sums would stop growing.
    AddCompensated(p_.head_dim * sums_.pitch, addend.data, sums_.data,
                   lost_.data);
  }

  void AddKeys(int first, int end) {
    for (; first < end; first += values_.count) {
      CheckInterrupt();
      LoadKeys(first, std::min(kTile, end - first));
      AddLoadedKeys();
    }
  }

  // Adds what the loaded keys, from `first_key` on, give to a tile of queries.
  void AddOwnKeys(Matrix queries, int first, int count, int first_key,
                  Matrix outputs) {
    const Matrix scores = space_.scores.Take(count, kTile);
    const Rows features =
        RowsOf(features_, p_.head_dim, values_.count, space_.feature_rows);
    MultiplyAdd(queries, count, features, nullptr, scores);
    std::array<float, kLanes> ones;
    ones.fill(1);
    const auto seen = [&](int i) {
      return std::max(0, p_.KeysSeenBy(first + i) - first_key);
    };
    for (int i = 0; i < count; ++i)
      std::fill(scores[i] + seen(i), scores[i + 1], 0);
    for (int i = 0; i < count; i += kLanes) {
      const int rows = std::min(kLanes, count - i);
      Rows values = values_;
      values.count = seen(i + rows - 1);
      MultiplyAdd(scores.From(i), rows, values, ones.data(), outputs.From(i));
    }
  }

  void Answer(int head, int first, int count, int first_key) {
    const Matrix queries =
        LoadFeatures(p_.query, head, first, count, space_.queries);
    const Matrix outputs = space_.outputs.Take(count, width_);
    MultiplyAdd(queries, count,
                RowsOf(sums_, p_.head_dim, width_, space_.sum_rows), nullptr,
                outputs);
    if (values_.count > 0)
      AddOwnKeys(queries, first, count, first_key, outputs);
    for (int i = 0; i < count; ++i) {
      float* row = outputs[i];
      const float total = row[p_.value_dim] + p_.epsilon;
      if (total == 0) {
        std::fill_n(row, p_.value_dim, 0);
      } else {
        Divide(Padded(p_.value_dim), total, row);
      }
      Narrow(dtype_, Row(p_.output, dtype_, head, first + i), p_.output.channel,
             p_.value_dim, row);
    }
  }

  const LinearParams& p_;
  DType dtype_;
  int batch_;
  int kv_head_;
  int64_t width_;
  Workspace& space_;
  Matrix sums_;
  Matrix lost_;
  // Of the loaded keys; a row for each feature.
  Matrix features_;
  Rows values_;
};

}  // namespace

void AttendLinearly(const attention::LinearCall& call) {
  const LinearParams& p = call.params;
  const size_t heads = static_cast<size_t>(p.batch) * p.kv_heads;
  // Moving the sums costs about as much as a vector of tokens.
  const double tokens =
      static_cast<double>(p.queries) * p.group + p.keys + kLanes;
  // A state that is updated in place must not be left with some heads ahead.
  const InterruptScope scope(
      p.normaliser.data != nullptr ? nullptr : InterruptScope::Current());
  RunTasks(heads,
           static_cast<double>(heads) * tokens * p.head_dim * p.value_dim,
           [&](size_t i) {
             thread_local Workspace space;
             RunningSums(call, static_cast<int>(i / p.kv_heads),
                         static_cast<int>(i % p.kv_heads), space)
                 .Run();
           });
}

}  // namespace graft::cpu

// Two passes, in each of which a task owns the rows that it writes. The first
// takes a tile of queries through its keys with an online softmax, and leaves
// each query's Summary. The second takes a tile of keys through its queries.
#include "graft/backends/cpu/flash/backward.h"

#include <algorithm>
#include <utility>

#include "graft/backends/cpu/vector/row_tile.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/support/arithmetic.h"

namespace graft::cpu {
namespace {

using attention::BackwardCall;
using attention::Params;
using attention::Strided;

// A query's weights are exp(score - greatest) * gain.
struct Summary {
  float greatest;
  float gain;
  float mean;  // Of the weights' gradients, under the weights.
};

// Up to kTile neighbouring tokens of one head.
struct Tokens {
  int head = 0;
  int first = 0;
  int count = 0;
};

int64_t TilesOf(int64_t tokens) { return CeilDiv(tokens, kTile); }

Tokens TileOf(int head, int64_t first, int64_t end) {
  return {head, static_cast<int>(first),
          static_cast<int>(std::min<int64_t>(kTile, end - first))};
}

// Rows that grow by products, and do not stop growing when they are large.
class Sums {
 public:
  void Start(int rows, int width) {
    rows_ = rows;
    addend_ = addend_memory_.Take(rows, width);
    sums_ = memory_.Take(int64_t{2} * rows, width);
    std::fill(sums_[0], sums_[int64_t{2} * rows], 0);
  }

  void Add(Matrix factors, const Rows& rows) {
    MultiplyAdd(factors, rows_, rows, nullptr, addend_);
    AddCompensated(rows_ * sums_.pitch, addend_.data, sums_[0], sums_[rows_]);
  }

  void Scale(int row, float factor) {
    if (factor == 1) return;
    for (float* x : {sums_[row], sums_[rows_ + row]}) {
      for (int64_t i = 0; i < sums_.pitch; ++i) x[i] *= factor;
    }
  }

  const float* operator[](int row) const { return sums_[row]; }

 private:
  int rows_ = 0;
  Scratch memory_;
  Scratch addend_memory_;
  Matrix sums_;  // Then as many rows of what rounding has dropped.
  Matrix addend_;
};

// What a thread keeps from task to task, so that it rarely allocates.
struct GradientRows {
  Scratch queries, gradients, weights, slopes, transposed;
  RowTile keys, values;
  RowAddresses factor_rows, token_rows;
  Sums first, second;
};

class Task {
 public:
  Task(const BackwardCall& call, int batch, Summary* summaries,
       GradientRows& space)
      : call_(call),
        p_(call.forward.params),
        dtype_(call.forward.dtype),
        head_dim_(call.forward.head_dim),
        value_dim_(call.forward.value_dim),
        request_(FindRequest(p_, batch)),
        summaries_(summaries + batch * call.heads() * p_.queries),
        space_(space),
        weights_(space.weights.Take(kTile, kTile)),
        slopes_(space.slopes.Take(kTile, kTile)) {}

  void SumQueryGradients(const Tokens& queries, int kv_head) {
    LoadQueries(queries);
    FindMeans(queries);
    Sums& sums = space_.first;
    sums.Start(queries.count, head_dim_);
    std::array<SoftmaxState, kTile> states;
    const int end =
        VisibleKeys(p_, request_, queries.first + queries.count - 1).end;
    for (int64_t first = VisibleKeys(p_, request_, queries.first).begin;
         first < end; first += kTile) {
      const Tokens keys = TileOf(kv_head, first, end);
      LoadKeys(keys);
      Multiply(queries);
      for (int row = 0; row < queries.count; ++row)
        sums.Scale(row, Differentiate(queries, keys, row, 1, states[row]));
      sums.Add(slopes_, space_.keys.Copied());
    }
    for (int row = 0; row < queries.count; ++row) {
      Summary& summary = SummaryOf(queries, row);
      summary.greatest = states[row].greatest;
      summary.gain = states[row].total == 0
                         ? 0
                         : static_cast<float>(1 / states[row].total);
      sums.Scale(row, summary.gain * p_.scale);
    }
    Store(sums, call_.query_gradient, queries, head_dim_);
  }

  void SumKeyGradients(const Tokens& keys) {
    LoadKeys(keys);
    space_.first.Start(keys.count, head_dim_);
    space_.second.Start(keys.count, value_dim_);
    // The query at the position of the first key.
    const int64_t level = keys.first - Position(p_, request_, 0);
    const int64_t begin = p_.causal ? std::max<int64_t>(level, 0) : 0;
    const int64_t end =
        p_.window > 0
            ? std::min<int64_t>(level + keys.count - 1 + p_.window, p_.queries)
            : p_.queries;
    for (int g = 0; g < p_.group; ++g) {
      const int head = keys.head * p_.head_step + g * p_.group_step;
      for (int64_t first = begin; first < end; first += kTile)
        AddQueries(TileOf(head, first, end), keys);
    }
    for (int row = 0; row < keys.count; ++row)
      space_.first.Scale(row, p_.scale);
    Store(space_.first, call_.key_gradient, keys, head_dim_);
    Store(space_.second, call_.value_gradient, keys, value_dim_);
  }

 private:
  void* Row(const Strided& tensor, const Tokens& tokens, int row) const {
    return Address(
        tensor, dtype_,
        RowOffset(tensor, request_, tokens.head, tokens.first + row));
  }

  Summary& SummaryOf(const Tokens& queries, int row) const {
    return summaries_[int64_t{queries.head} * p_.queries + queries.first + row];
  }

  Matrix Load(const Strided& tensor, const Tokens& tokens, int width,
              Scratch& memory) const {
    const Matrix rows = memory.Take(tokens.count, width);
    for (int i = 0; i < tokens.count; ++i)
      LoadRow(dtype_, Row(tensor, tokens, i), tensor.channel, width, rows[i]);
    return rows;
  }

  Rows LoadTransposed(const Strided& tensor, const Tokens& tokens, int width,
                      RowTile& tile) const {
    tile.Describe(dtype_, width, tensor.channel);
    const void** rows = tile.Replace(tokens.count);
    for (int i = 0; i < tokens.count; ++i) rows[i] = Row(tensor, tokens, i);
    return tile.Transposed();
  }

  void Store(const Sums& sums, const Strided& tensor, const Tokens& tokens,
             int width) const {
    for (int i = 0; i < tokens.count; ++i)
      Narrow(dtype_, Row(tensor, tokens, i), tensor.channel, width, sums[i]);
  }

  void LoadQueries(const Tokens& queries) {
    queries_ = Load(p_.query, queries, head_dim_, space_.queries);
    gradients_ =
        Load(call_.output_gradient, queries, value_dim_, space_.gradients);
  }

  void LoadKeys(const Tokens& keys) {
    keys_ = LoadTransposed(p_.key, keys, head_dim_, space_.keys);
    values_ = LoadTransposed(p_.value, keys, value_dim_, space_.values);
  }

  // By the product that gives the weights' gradients, so that the two cancel
  // exactly where a query's output is one of the values.
  void FindMeans(const Tokens& queries) {
    MultiplyAdd(gradients_, queries.count,
                LoadTransposed(p_.output, queries, value_dim_, space_.values),
                nullptr, slopes_);
    for (int row = 0; row < queries.count; ++row)
      SummaryOf(queries, row).mean = slopes_[row][row];
  }

  void Multiply(const Tokens& queries) {
    MultiplyAdd(queries_, queries.count, keys_, nullptr, weights_);
    MultiplyAdd(gradients_, queries.count, values_, nullptr, slopes_);
  }

  void AddBiasAndMask(const Tokens& queries, const Tokens& keys, int row,
                      float scale) {
    const auto first = [&](const Strided& side, DType dtype) {
      return Address(
          side, dtype,
          RowOffset(side, request_, queries.head, queries.first + row) +
              keys.first * side.channel);
    };
    alignas(64) std::array<float, kTile> bias = {};
    alignas(64) std::array<uint8_t, kTile> mask = {};
    ScoreChange change{.scale = scale, .mask_fill = kHidden};
    if (const DType dtype = call_.forward.bias_dtype; p_.bias.data != nullptr) {
      LoadRow(dtype, first(p_.bias, dtype), p_.bias.channel, keys.count,
              bias.data());
      change.bias = bias.data();
    }
    if (p_.mask.data != nullptr) {
      const auto* kept =
          static_cast<const uint8_t*>(first(p_.mask, DType::kBool));
      for (int i = 0; i < keys.count; ++i) mask[i] = kept[i * p_.mask.channel];
      change.mask = mask.data();
    }
    ChangeScores(change, keys.count, weights_[row]);
  }

  // Turns one row of the two products into weights and into the gradients of
  // the scaled scores, both times `gain`. Returns what Weigh does.
  float Differentiate(const Tokens& queries, const Tokens& keys, int row,
                      float gain, SoftmaxState& state) {
    float* __restrict weights = weights_[row];
    float* __restrict slopes = slopes_[row];
    const float mean = SummaryOf(queries, row).mean;
    for (int i = 0; i < kTile; ++i) slopes[i] -= mean;
    const float cap = p_.softcap;
    if (cap > 0) {
      ChangeScores({.scale = p_.scale, .softcap = cap}, keys.count, weights);
      for (int i = 0; i < kTile; ++i)
        slopes[i] *= 1 - weights[i] / cap * (weights[i] / cap);
    }
    float scale = cap > 0 ? 1 : p_.scale;
    if (p_.bias.data != nullptr || p_.mask.data != nullptr)
      AddBiasAndMask(queries, keys, row, std::exchange(scale, 1));
    const auto [begin, end] = VisibleKeys(p_, request_, queries.first + row);
    const auto within = [&](int key) {
      return std::clamp(key - keys.first, 0, keys.count);
    };
    const float keep =
        Weigh(scale, within(begin), within(end), kTile, weights, state);
    for (int i = 0; i < kTile; ++i) {
      weights[i] *= gain;
      slopes[i] *= weights[i];
    }
    return keep;
  }

  void AddQueries(const Tokens& queries, const Tokens& keys) {
    LoadQueries(queries);
    Multiply(queries);
    for (int row = 0; row < queries.count; ++row) {
      const Summary& summary = SummaryOf(queries, row);
      SoftmaxState state{summary.greatest};
      Differentiate(queries, keys, row, summary.gain, state);
    }
    const auto add = [&](Matrix factors, Matrix rows, int width, Sums& sums) {
      const Matrix transposed = space_.transposed.Take(kTile, kTile);
      Transpose(RowsOf(factors, queries.count, keys.count, space_.factor_rows),
                transposed);
      sums.Add(transposed,
               RowsOf(rows, queries.count, width, space_.token_rows));
    };
    add(slopes_, queries_, head_dim_, space_.first);
    add(weights_, gradients_, value_dim_, space_.second);
  }

  const BackwardCall& call_;
  const Params& p_;
  DType dtype_;
  int head_dim_;
  int value_dim_;
  attention::Request request_;
  Summary* summaries_;  // Of the request, by [head, query].
  GradientRows& space_;
  Matrix queries_;
  Matrix gradients_;  // Of the outputs.
  Rows keys_;         // Transposed, as are the values.
  Rows values_;
  Matrix weights_;  // By [query, key], as are the slopes.
  Matrix slopes_;
};

}  // namespace

int64_t BackwardWorkspaceBytes(const BackwardCall& call) {
  return call.heads() * call.forward.total_queries * int64_t{sizeof(Summary)};
}

void AttendBackward(const BackwardCall& call, void* workspace) {
  const Params& p = call.forward.params;
  const auto task = [&](int64_t batch) {
    thread_local GradientRows space;
    return Task(call, static_cast<int>(batch), static_cast<Summary*>(workspace),
                space);
  };
  const double work =
      2 * static_cast<double>(call.heads() * call.forward.total_queries) *
      p.keys *
      (static_cast<double>(call.forward.head_dim) + call.forward.value_dim);
  // Under a causal mask the last queries and the first keys take longest, so
  // they start first.
  const int64_t query_tiles = TilesOf(p.queries);
  RunTasks(p.batch * call.heads() * query_tiles, work, [&](int64_t i) {
    const int64_t place = i / query_tiles % call.heads();
    const auto kv_head = static_cast<int>(place / p.group);
    const auto g = static_cast<int>(place % p.group);
    task(i / query_tiles / call.heads())
        .SumQueryGradients(
            TileOf(kv_head * p.head_step + g * p.group_step,
                   (query_tiles - 1 - i % query_tiles) * kTile, p.queries),
            kv_head);
  });
  const int64_t key_tiles = TilesOf(p.keys);
  RunTasks(key_tiles * p.batch * p.kv_heads, work, [&](int64_t i) {
    task(i / key_tiles / p.kv_heads)
        .SumKeyGradients(TileOf(static_cast<int>(i / key_tiles % p.kv_heads),
                                i % key_tiles * kTile, p.keys));
  });
}

}  // namespace graft::cpu

// From a block's partial results to its outputs.
#include <cmath>

#include "graft/backends/cpu/flash/block.h"
#include "graft/backends/cpu/vector/row_tile.h"

namespace graft::cpu {
namespace {

using attention::Call;
using attention::Params;

struct MergeRows {
  Scratch output;
  Scratch shares;
  std::vector<double> mean;
};

class Finisher {
 public:
  Finisher(const Call& call, const Block& block, int splits, MergeRows& space)
      : call_(call),
        p_(call.params),
        block_(block),
        splits_(splits),
        space_(space),
        output_(space.output.Take(1, call.value_dim)),
        shares_(space.shares.Take(1, splits)) {
    space.mean.clear();
  }

  // `partial` starts at that row.
  void Finish(int row, Partial partial) {
    const int head = block_.Head(p_, row);
    const int token = block_.Token(p_, row);
    const auto [greatest, total] = Merge(head, partial);
    if (p_.log_sum_exp.data != nullptr) {
      StoreLogSumExp(p_.log_sum_exp,
                     RowOffset(p_.log_sum_exp, block_.request, head, token),
                     greatest, static_cast<float>(std::log(total)));
    }
    if (total == 0) {
      FillEmptyRow();
    } else if (std::isnan(total) && p_.empty_row == attention::kNanIsZero) {
      Fill(0);
    } else {
      Mix(shares_.data, splits_,
          {partial.sums.data, partial.sums.pitch * block_.rows}, output_.pitch,
          output_.data);
    }
    for (int i = 0; p_.value_scale.data != nullptr && i < call_.value_dim; ++i)
      output_.data[i] *= p_.value_scale.At(block_.kv_head, i);
    Narrow(call_.dtype,
           Address(p_.output, call_.dtype,
                   RowOffset(p_.output, block_.request, head, token)),
           p_.output.channel, call_.value_dim, output_.data);
  }

 private:
  // Also leaves the factor for each split's sums in `shares_`.
  SoftmaxState Merge(int head, Partial partial) {
    const float sink = p_.sinks.data != nullptr ? p_.sinks.At(head)
                       : p_.zero_sink           ? 0
                                                : kHidden;
    const auto state = [&](int split) -> const SoftmaxState& {
      return partial.states[split * block_.rows];
    };
    float greatest = sink;
    for (int i = 0; i < splits_; ++i)
      greatest = std::max(greatest, state(i).greatest);
    const float shift = greatest == kHidden ? 0 : greatest;
    double total = sink == kHidden ? 0 : std::exp(sink - shift);
    for (int i = 0; i < splits_; ++i) {
      shares_.data[i] = std::exp(state(i).greatest - shift);
      total += state(i).total * shares_.data[i];
    }
    for (int i = 0; i < splits_; ++i)
      shares_.data[i] = static_cast<float>(shares_.data[i] / total);
    return {shift, total};
  }

  void Fill(float value) const {
    std::fill_n(output_.data, call_.value_dim, value);
  }

  void FillEmptyRow() {
    if (!p_.averages_empty_rows) {
      return Fill(p_.empty_row == attention::kEmptyIsNan && p_.keys > 0
                      ? std::numeric_limits<float>::quiet_NaN()
                      : 0);
    }
    if (space_.mean.empty()) AverageValues();
    std::copy(space_.mean.begin(), space_.mean.end(), output_.data);
  }

  void AverageValues() {
    const int64_t keys = block_.request.keys;
    space_.mean.assign(call_.value_dim, 0);
    for (int key = 0; key < keys; ++key) {
      Widen(call_.cache_dtype,
            Address(
                p_.value, call_.cache_dtype,
                CacheOffset(p_, p_.value, block_.request, block_.kv_head, key)),
            p_.value.channel, call_.value_dim, output_.data);
      for (int i = 0; i < call_.value_dim; ++i)
        space_.mean[i] += output_.data[i];
    }
    for (double& sum : space_.mean)
      sum /= static_cast<double>(std::max<int64_t>(keys, 1));
  }

  const Call& call_;
  const Params& p_;
  const Block& block_;
  int splits_;
  MergeRows& space_;
  Matrix output_;
  Matrix shares_;
};

}  // namespace

void FinishBlock(const Call& call, const Block& block, Partial partial,
                 int splits) {
  thread_local MergeRows space;
  Finisher finisher(call, block, splits, space);
  for (int row = 0; row < block.rows; ++row)
    finisher.Finish(row, partial.From(row));
}

}  // namespace graft::cpu

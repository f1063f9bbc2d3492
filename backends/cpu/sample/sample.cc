#include "graft/backends/cpu/sample/sample.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "graft/backends/calls/sample_rules.h"
#include "graft/backends/cpu/vector/vector.h"
#include "graft/ir/support/parallel.h"

namespace graft::cpu {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

// Keeps its memory from one row to the next.
class RowSampler {
 public:
  int64_t Pick(const TensorRef& logits, int64_t row,
               const sampling::Settings& settings, int64_t offset,
               bool strict) {
    logits_.resize(logits.shape[1]);
    Widen(logits.dtype, logits.At(row * logits.strides[0]), logits.strides[1],
          logits.shape[1], logits_.data());
    if (strict && std::ranges::any_of(logits_, [](float logit) {
          return !(logit <= -kLowest);
        }))
      return sampling::kNoToken;
    int64_t first = sampling::kNoToken;
    float greatest = -std::numeric_limits<float>::infinity();
    for (int64_t i = 0; i < std::ssize(logits_); ++i) {
      if (logits_[i] > greatest) [[unlikely]] {
        greatest = logits_[i];
        first = i;
      }
    }
    if (first < 0 || settings.greedy()) return first;
    greatest_ = greatest;
    decay_ = settings.decay();
    KeepTokens(TopKThreshold(settings.top_k));
    if (settings.top_p < 1) KeepTokens(TopPThreshold(settings.top_p));
    if (settings.min_p > 0) DropLighter(std::min(settings.min_p, 1.0F));
    double left = settings.Uniform(offset) * total_;
    for (const Kept& kept : kept_) {
      left -= kept.weight;
      if (left < 0) return kept.token;
    }
    return kept_.back().token;
  }

 private:
  struct Kept {
    int32_t token = 0;
    float weight = 0;
  };

  float Weight(float logit) const {
    return logit == greatest_ ? 1 : std::exp2((logit - greatest_) * decay_);
  }

  void KeepTokens(float threshold) {
    kept_.clear();
    total_ = 0;
    for (int32_t i = 0; i < std::ssize(logits_); ++i) {
      const float weight = logits_[i] >= threshold ? Weight(logits_[i]) : 0;
      if (weight == 0) continue;
      kept_.push_back({i, weight});
      total_ += weight;
    }
  }

  void DropLighter(float least) {
    std::erase_if(kept_, [&](const Kept& kept) { return kept.weight < least; });
    total_ = 0;
    for (const Kept& kept : kept_) total_ += kept.weight;
  }

  // Whenever it holds 2k candidates, it drops the lesser half.
  float TopKThreshold(int64_t k) {
    float threshold = kLowest;
    if (k <= 0 || k >= std::ssize(logits_)) return threshold;
    const auto drop_lesser = [&] {
      std::ranges::nth_element(values_, values_.begin() + k - 1,
                               std::greater());
      values_.resize(k);
      threshold = values_.back();
    };
    values_.clear();
    for (const float logit : logits_) {
      if (!(logit > threshold)) continue;
      values_.push_back(logit);
      if (std::ssize(values_) == 2 * k) drop_lesser();
    }
    if (std::ssize(values_) >= k) drop_lesser();
    return threshold;
  }

  // Of the kept tokens, by halving the range that holds the answer.
  float TopPThreshold(float p) {
    if (p <= 0) return greatest_;
    double wanted = p * total_;
    // Tokens this light cannot together weigh what is to be dropped.
    const double light = (total_ - wanted) / static_cast<double>(kept_.size());
    values_.clear();
    for (const Kept& kept : kept_) {
      if (kept.weight >= light) values_.push_back(logits_[kept.token]);
    }
    std::span<float> range = values_;
    while (range.size() > 1) {
      const size_t half = range.size() / 2;
      std::ranges::nth_element(range, range.begin() + half, std::greater());
      double upper = 0;
      for (const float logit : range.first(half)) upper += Weight(logit);
      range = upper >= wanted ? range.first(half) : range.subspan(half);
      if (upper < wanted) wanted -= upper;
    }
    return range.empty() ? greatest_ : range[0];
  }

  std::vector<float> logits_;
  std::vector<float> values_;
  std::vector<Kept> kept_;
  double total_ = 0;  // Of `kept_`.
  float greatest_ = 0;
  float decay_ = 0;
};

template <class T>
T& Entry(const TensorRef& tensor, int64_t row) {
  return static_cast<T*>(tensor.data)[row * tensor.strides[0]];
}

}  // namespace

void SampleRows(const Sample& op, std::span<const TensorRef> inputs,
                int64_t offset, const TensorRef& output) {
  ParallelFor(output.size(), [&](size_t row) {
    thread_local RowSampler sampler;
    Entry<int64_t>(output, row) =
        sampler.Pick(inputs[Sample::kLogits], row,
                     {Entry<float>(inputs[Sample::kTemperature], row),
                      Entry<float>(inputs[Sample::kTopP], row),
                      Entry<int64_t>(inputs[Sample::kTopK], row),
                      Entry<int64_t>(inputs[Sample::kSeed], row),
                      Entry<int64_t>(inputs[Sample::kDraw], row),
                      inputs.size() > Sample::kMinP
                          ? Entry<float>(inputs[Sample::kMinP], row)
                          : 0},
                     offset, op.strict);
  });
}

}  // namespace graft::cpu

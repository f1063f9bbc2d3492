#include <limits>
#include <numeric>

#include "graft/backends/cpu/cursor.h"
#include "graft/backends/cpu/kernels.h"
#include "graft/backends/cpu/score_evaluator.h"

namespace graft::cpu {
namespace {

using attention::Call;
using attention::Params;
using attention::Request;
using attention::Strided;
using attention::Table;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

void* Address(const Strided& tensor, DType dtype, int64_t offset) {
  return static_cast<std::byte*>(tensor.data) + offset * SizeOf(dtype);
}

void Load(const Strided& tensor, DType dtype, int64_t offset,
          std::vector<float>& to) {
  LoadRun(dtype, Address(tensor, dtype, offset), tensor.channel, std::ssize(to),
          to.data());
}

// Attends for the query heads of one request that share one KV head.
class HeadGroup {
 public:
  HeadGroup(const Call& call, const Request& request, int kv_head)
      : call_(call),
        p_(call.params),
        request_(request),
        kv_head_(kv_head),
        query_(call.head_dim),
        key_(call.head_dim),
        value_(call.value_dim),
        sum_(call.value_dim),
        scores_(request.keys),
        program_(call) {}

  void Append(int token) {
    const attention::Preparation& prepare = p_.preparation;
    const int key = static_cast<int>(request_.keys) - request_.queries + token;
    Load(prepare.new_key, call_.dtype,
         RowOffset(prepare.new_key, request_, kv_head_, token), key_);
    Prepare(token, prepare.key_gain, key_);
    StoreInCache(p_.key, p_.key_scale, key, key_);
    Load(prepare.new_value, call_.dtype,
         RowOffset(prepare.new_value, request_, kv_head_, token), value_);
    StoreInCache(p_.value, p_.value_scale, key, value_);
  }

  void Attend(int head, int token) {
    Load(p_.query, call_.dtype, RowOffset(p_.query, request_, head, token),
         query_);
    Prepare(token, p_.preparation.query_gain, query_);
    const float sink = p_.sinks.data != nullptr ? p_.sinks.At(head)
                       : p_.zero_sink           ? 0
                                                : -kInfinity;
    const attention::KeySpan span = VisibleKeys(p_, request_, token);
    float greatest = sink;
    for (int key = 0; key < span.end; ++key) {
      scores_[key] = span.Shows(key, request_.kept_prefix)
                         ? Score(head, token, key)
                         : -kInfinity;
    }
    const ScoreRow row{request_.index, head, token,
                       Position(p_, request_, token)};
    for (int key = 0; key < span.end; key += ScoreEvaluator::kRun) {
      program_.Run(row, key,
                   std::span(scores_).subspan(
                       key, std::min(ScoreEvaluator::kRun, span.end - key)));
    }
    for (int key = 0; key < span.end; ++key) {
      if (!span.Shows(key, request_.kept_prefix)) scores_[key] = -kInfinity;
      greatest = std::fmax(greatest, scores_[key]);
    }
    const float shift = greatest == -kInfinity ? 0 : greatest;
    double total = std::exp(sink - shift);
    std::fill(sum_.begin(), sum_.end(), 0);
    for (int key = 0; key < span.end; ++key) {
      if (scores_[key] != -kInfinity)
        total += Accumulate(key, std::exp(scores_[key] - shift));
    }
    if (p_.log_sum_exp.data != nullptr) {
      StoreAs(DType::kF32, p_.log_sum_exp.data,
              RowOffset(p_.log_sum_exp, request_, head, token),
              shift + std::log(total));
    }
    Normalise(total);
    StoreRun(call_.dtype,
             Address(p_.output, call_.dtype,
                     RowOffset(p_.output, request_, head, token)),
             p_.output.channel, call_.value_dim, sum_.data());
  }

 private:
  // Rotary embedding, then RMS norm, then one rounding.
  void Prepare(int token, const Table& gain, std::vector<float>& x) const {
    const attention::Preparation& prepare = p_.preparation;
    if (prepare.cos.data == nullptr) return;
    const std::vector<float> plain = x;
    const int64_t position = RotaryPosition(p_, request_, token);
    for (int i = 0; i < call_.head_dim; ++i)
      x[i] = Rotated(prepare, position, i, [&](int j) { return plain[j]; });
    const float mean_square =
        std::inner_product(x.begin(), x.end(), x.begin(), 0.0F) /
        static_cast<float>(x.size());
    for (int i = 0; i < call_.head_dim; ++i) {
      if (gain.data != nullptr)
        x[i] *= gain.At(i) / std::sqrt(mean_square + prepare.norm_epsilon);
      x[i] = RoundTo(call_.dtype, x[i]);
    }
  }

  void StoreInCache(const Strided& cache, const Table& scale, int key,
                    std::vector<float>& x) const {
    for (int i = 0; i < std::ssize(x); ++i) {
      if (scale.data != nullptr) x[i] /= scale.At(kv_head_, i);
      if (call_.cache_dtype == DType::kI8) x[i] = std::nearbyint(x[i]);
    }
    StoreRun(call_.cache_dtype,
             Address(cache, call_.cache_dtype,
                     CacheOffset(p_, cache, request_, kv_head_, key)),
             cache.channel, std::ssize(x), x.data());
  }

  void LoadFromCache(const Strided& cache, const Table& scale, int key,
                     std::vector<float>& x) const {
    Load(cache, call_.cache_dtype,
         CacheOffset(p_, cache, request_, kv_head_, key), x);
    for (int i = 0; scale.data != nullptr && i < std::ssize(x); ++i)
      x[i] *= scale.At(kv_head_, i);
  }

  float Score(int head, int token, int key) {
    const auto at = [&](const Strided& side) {
      return RowOffset(side, request_, head, token) + key * side.channel;
    };
    if (p_.mask.data != nullptr &&
        LoadAs<int>(DType::kBool, p_.mask.data, at(p_.mask)) == 0)
      return p_.mask_fill;
    LoadFromCache(p_.key, p_.key_scale, key, key_);
    float score = p_.scale * std::transform_reduce(query_.begin(), query_.end(),
                                                   key_.begin(), 0.0F);
    if (p_.softcap > 0) score = p_.softcap * std::tanh(score / p_.softcap);
    if (p_.alibi.data != nullptr)
      score += p_.alibi.At(head) *
               static_cast<float>(key - Position(p_, request_, token));
    if (p_.bias.data != nullptr)
      score += LoadAs<float>(call_.bias_dtype, p_.bias.data, at(p_.bias));
    return score;
  }

  double Accumulate(int key, double weight) {
    LoadFromCache(p_.value, p_.value_scale, key, value_);
    for (size_t i = 0; i < sum_.size(); ++i) sum_[i] += weight * value_[i];
    return weight;
  }

  void Normalise(double total) {
    for (int key = 0,
             keys = total == 0 && p_.empty_row == attention::kEmptyIsMean
                        ? static_cast<int>(request_.keys)
                        : 0;
         key < keys; ++key) {
      total += Accumulate(key, 1);
    }
    const bool zero =
        total == 0 ? p_.empty_row != attention::kEmptyIsNan || p_.keys == 0
                   : std::isnan(total) && p_.empty_row == attention::kNanIsZero;
    for (double& x : sum_) x = zero ? 0 : x / total;
  }

  const Call& call_;
  const Params& p_;
  Request request_;
  int kv_head_;
  std::vector<float> query_;
  std::vector<float> key_;
  std::vector<float> value_;
  std::vector<double> sum_;
  std::vector<float> scores_;
  ScoreEvaluator program_;
};

}  // namespace

attention::Fault Attend(const Call& call) {
  const Params& p = call.params;
  for (int index = 0; index < p.batch; ++index) {
    if (const int64_t keys = FindRequest(p, index).keys;
        keys < 0 || keys > p.keys)
      return {.step = 1, .index = keys, .extent = p.keys};
  }
  for (int index = 0; index < p.batch; ++index) {
    const Request request = FindRequest(p, index);
    for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      HeadGroup group(call, request, kv_head);
      for (int token = 0;
           p.preparation.new_key.data != nullptr && token < request.queries;
           ++token)
        group.Append(token);
      for (int token = 0; token < request.queries; ++token) {
        for (int g = 0; g < p.group; ++g)
          group.Attend(kv_head * p.head_step + g * p.group_step, token);
      }
    }
  }
  return {};
}

}  // namespace graft::cpu

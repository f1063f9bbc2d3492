#include <cmath>
#include <limits>

#include "graft/backends/reference/reference.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"

namespace graft::reference {
namespace {

using enum VarlenInput;
using Vector = std::vector<double>;

class Packed {
 public:
  Packed(const VarlenAttention& op, std::span<const Array> operands,
         const VarlenSizes& sizes, OperandTypes types)
      : op_(op),
        options_(op.options),
        operands_(operands),
        sizes_(sizes),
        dtype_(types[0].dtype),
        boolean_mask_(Find(kAttnMask) != nullptr &&
                      op.Find(kAttnMask, types)->dtype == DType::kBool) {
    if (sizes.has_past) caches_ = {*Find(kPastKey), *Find(kPastValue)};
  }

  absl::StatusOr<std::vector<Array>> Run() {
    const int64_t tokens = operands_[0].shape[0];
    Array out{operands_[0].shape.size() == 2
                  ? Extents{tokens, sizes_.heads * sizes_.value_dim}
                  : Extents{tokens, sizes_.heads, sizes_.value_dim},
              {}};
    for (request_ = 0; request_ + 1 < operands_[1].shape[0]; ++request_) {
      first_ = Entry(operands_[1], request_);
      queries_ = Entry(operands_[1], request_ + 1) - first_;
      keys_ = Entry(operands_[2], request_ + 1) - Entry(operands_[2], request_);
      const Array keys = UpdateAndRead(0, kKey, kKScale, sizes_.head_dim);
      const Array values = UpdateAndRead(1, kValue, kVScale, sizes_.value_dim);
      for (int64_t i = 0; i < queries_; ++i) {
        GRAFT_ASSIGN_OR_RETURN(const Array row, AttendToken(i, keys, values));
        out.values.insert(out.values.end(), row.values.begin(),
                          row.values.end());
      }
    }
    std::vector<Array> results = {out};
    if (sizes_.appends)
      results.insert(results.end(), caches_.begin(), caches_.end());
    return results;
  }

 private:
  const Array* Find(VarlenInput input) const {
    return op_.Find(input, operands_);
  }
  static int64_t Entry(const Array& array, int64_t i) {
    return static_cast<int64_t>(array.At({i}));
  }

  Vector VectorOf(const Array& packed, int64_t i, int64_t head,
                  int64_t width) const {
    const int64_t token_size = std::ssize(packed.values) / packed.shape[0];
    const auto begin =
        packed.values.begin() + (first_ + i) * token_size + head * width;
    return {begin, begin + width};
  }

  Vector Embedded(Vector x, int64_t i, const Array* gain) const {
    const Array* cos = Find(kRopeCos);
    if (cos == nullptr) return x;
    const int64_t offset = Find(kKvPositionOffset) != nullptr
                               ? Entry(*Find(kKvPositionOffset), request_)
                               : 0;
    const int64_t row = Find(kPositionIds) != nullptr
                            ? Entry(*Find(kPositionIds), first_ + i)
                            : keys_ - queries_ + i + offset;
    for (int64_t pair = 0, pairs = cos->shape[1]; pair < pairs; ++pair) {
      const bool interleaved = options_.rotary_mode == RotaryMode::kInterleaved;
      double& a = x[interleaved ? 2 * pair : pair];
      double& b = x[interleaved ? 2 * pair + 1 : pairs + pair];
      const double c = cos->At({row, pair});
      const double s = Find(kRopeSin)->At({row, pair});
      std::tie(a, b) = std::pair(a * c - b * s, a * s + b * c);
    }
    double squares = 0;
    for (const double element : x) squares += element * element;
    const double root = std::sqrt(squares / static_cast<double>(x.size()) +
                                  options_.qk_norm_eps.value_or(0));
    for (size_t d = 0; d < x.size(); ++d)
      x[d] = RoundTo(dtype_,
                     gain != nullptr ? x[d] / root * gain->values[d] : x[d]);
    return x;
  }

  double& Cell(Array& cache, int64_t head, int64_t key, int64_t d) const {
    const Extents& shape = cache.shape;
    if (sizes_.page_size == 0) {
      const int64_t slot = Find(kSlotIds) != nullptr
                               ? Entry(*Find(kSlotIds), request_)
                               : request_;
      return cache.values.at(
          ((slot * shape[1] + head) * shape[2] + key) * shape[3] + d);
    }
    const auto block = static_cast<int64_t>(
        Find(kKvcacheStart)->At({request_, key / shape[1]}));
    return cache.values.at(
        ((block * shape[1] + key % shape[1]) * shape[2] + head) * shape[3] + d);
  }

  // The request's real keys or values, [1, kv_heads, keys, width].
  Array UpdateAndRead(size_t which, VarlenInput fresh, VarlenInput scales,
                      int64_t width) {
    Array real{{1, sizes_.kv_heads, keys_, width}, {}};
    const Array* scale = Find(scales);
    for (int64_t head = 0; head < sizes_.kv_heads; ++head) {
      for (int64_t key = 0; key < keys_; ++key) {
        const int64_t i = key - (keys_ - queries_);
        Vector x = sizes_.appends && i >= 0
                       ? VectorOf(*Find(fresh), i, head, width)
                       : Vector();
        if (fresh == kKey && !x.empty()) x = Embedded(x, i, Find(kKNormGain));
        for (int64_t d = 0; d < width; ++d) {
          if (!sizes_.has_past) {
            real.values.push_back(x.at(d));
            continue;
          }
          const double step = scale == nullptr           ? 1
                              : scale->shape.size() == 2 ? scale->At({head, d})
                                                         : scale->At({head});
          double& stored = Cell(caches_[which], head, key, d);
          if (!x.empty())
            stored =
                RoundTo(sizes_.cache_dtype, sizes_.cache_dtype == DType::kI8
                                                ? std::nearbyint(x[d] / step)
                                                : x[d] / step);
          real.values.push_back(stored * step);
        }
      }
    }
    return real;
  }

  absl::StatusOr<Array> AttendToken(int64_t i, const Array& keys,
                                    const Array& values) const {
    Array query{{1, sizes_.heads, 1, sizes_.head_dim}, {}};
    Array bias{{1, sizes_.heads, 1, keys_}, {}};
    Array shown = bias;
    Array sinks{{sizes_.heads}, {}};
    const int64_t position = keys_ - queries_ + i;
    const int64_t kept =
        Find(kKeptPrefix) != nullptr ? Entry(*Find(kKeptPrefix), request_) : 0;
    const double default_sink =
        options_.smooth_softmax ? 0 : -std::numeric_limits<double>::infinity();
    for (int64_t head = 0; head < sizes_.heads; ++head) {
      CheckInterrupt();
      const Vector q =
          Embedded(VectorOf(operands_[0], i, head, sizes_.head_dim), i,
                   Find(kQNormGain));
      query.values.insert(query.values.end(), q.begin(), q.end());
      sinks.values.push_back(Find(kHeadSink) != nullptr
                                 ? Find(kHeadSink)->At({head})
                                 : default_sink);
      for (int64_t key = 0; key < keys_; ++key) {
        const double mask = Find(kAttnMask) != nullptr
                                ? Find(kAttnMask)->At({head, first_ + i, key})
                                : 0;
        const bool in_window = options_.sliding_window <= 0 ||
                               key > position - options_.sliding_window ||
                               key < kept;
        const bool visible = in_window &&
                             (!options_.is_causal || key <= position) &&
                             (!boolean_mask_ || mask != 0);
        shown.values.push_back(visible ? 1 : 0);
        bias.values.push_back(boolean_mask_ ? 0 : mask);
      }
    }
    return Attend({.inputs = {AttentionInput::kBias, AttentionInput::kMask,
                              AttentionInput::kSinks},
                   .scale = options_.q_scale.value_or(
                       1 / std::sqrt(static_cast<double>(sizes_.head_dim))),
                   .softcap = std::max(options_.softcap, 0.0)},
                  std::array{query, keys, values, bias, shown, sinks});
  }

  const VarlenAttention& op_;
  const VarlenOptions& options_;
  std::span<const Array> operands_;
  const VarlenSizes& sizes_;
  DType dtype_;
  bool boolean_mask_;
  std::vector<Array> caches_;
  int64_t request_ = 0;
  int64_t first_ = 0;
  int64_t queries_ = 0;
  int64_t keys_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<Array>> AttendPacked(const VarlenAttention& op,
                                                std::span<const Array> operands,
                                                OperandTypes types) {
  GRAFT_ASSIGN_OR_RETURN(const VarlenSizes sizes, op.Measure(types));
  return Packed(op, operands, sizes, types).Run();
}

}  // namespace graft::reference

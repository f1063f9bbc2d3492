// Each token becomes an attention problem of its own, over a copy of its
// request's keys. That is slow and plain, as an oracle should be.
#include <cmath>
#include <limits>

#include "graft/ir/decompose.h"

namespace graft {
namespace {

using enum VarlenInput;

class VarlenDecomposer {
 public:
  VarlenDecomposer(Builder& builder, const VarlenAttention& op,
                   std::span<const Value> operands, const VarlenSizes& sizes)
      : b_(builder),
        op_(op),
        options_(op.options),
        operands_(operands),
        sizes_(sizes),
        dtype_(builder.type(operands[0]).dtype) {}

  std::vector<Value> Build() {
    Locate();
    std::vector<Value> caches;
    for (const auto& [fresh, past, scale] :
         {std::tuple(kKey, kPastKey, kKScale), {kValue, kPastValue, kVScale}}) {
      caches.push_back(UpdatedCache(fresh, past, scale));
    }
    const Value out =
        Attend(ReadCache(caches[0], kKScale), ReadCache(caches[1], kVScale));
    const Shape shape =
        b_.type(operands_[0]).rank() == 2
            ? Shape{sizes_.tokens, sizes_.heads * sizes_.value_dim}
            : Shape{sizes_.tokens, sizes_.heads, sizes_.value_dim};
    std::vector<Value> results = {b_.ReshapeTo(b_.CastTo(out, dtype_), shape)};
    if (!sizes_.appends || !sizes_.has_past) return results;
    for (const Value cache : caches)
      results.push_back(paged() ? cache : b_.Permute(cache, {0, 2, 1, 3}));
    return results;
  }

 private:
  bool Has(VarlenInput input) const {
    return op_.Find(input, operands_) != nullptr;
  }
  Value Get(VarlenInput input) const { return *op_.Find(input, operands_); }
  Shape ShapeOf(Value value) const { return b_.type(value).shape; }
  bool paged() const { return sizes_.page_size > 0; }

  Value Wide(Value x) { return b_.CastTo(x, DType::kI64); }
  Value Real(Value x) { return b_.CastTo(x, DType::kF32); }
  Value Number(const Dim& dim) { return b_.Add(Size{dim}); }
  Value Pick(Value table, Value index) {
    return b_.Add(Gather{}, {table, index});
  }
  Value Column(Value vector) {
    return b_.ReshapeTo(vector, {ElementCount(ShapeOf(vector)), 1});
  }
  Value Part(Value x, int64_t axis, const Dim& start, const Dim& length,
             int64_t step = 1) {
    return b_.Add(Slice{axis, start, length, step}, {x});
  }
  Value Count(Value truths, int64_t axis) {
    return b_.Add(Reduce{Reduction::kSum, axis}, {Wide(truths)});
  }

  // Fails at run time, under the name `what`, where `holds` is false: it looks
  // up index 1 in a table of one entry.
  void Require(Value holds, const std::string& what) {
    const Value looked_up = b_.Add(
        Gather{}, {b_.Add(Iota{1}), Wide(b_.Apply(Fn::kNot, {holds}))}, what);
    const Value zero =
        Count(b_.ReshapeTo(looked_up, {ElementCount(ShapeOf(looked_up))}), 0);
    checked_ = checked_.valid() ? b_.Apply(Fn::kAdd, {checked_, zero}) : zero;
  }

  void RequireWithin(Value x, const Dim& least, const Dim& most,
                     const std::string& what) {
    Require(b_.Apply(Fn::kAnd, {b_.Apply(Fn::kGe, {x, Number(least)}),
                                b_.Apply(Fn::kLe, {x, Number(most)})}),
            what);
  }

  // Along the last axis of [rows, count], apart from -1.
  void RequireDistinct(Value x, const Dim& rows, const Dim& count,
                       const std::string& what) {
    const Value each = b_.ReshapeTo(x, {rows, count, 1});
    const Value equals =
        Count(b_.Apply(Fn::kEq, {each, b_.ReshapeTo(x, {rows, 1, count})}), 2);
    Require(b_.Apply(Fn::kOr, {b_.Apply(Fn::kEq, equals, 1),
                               b_.Apply(Fn::kLt, each, 0)}),
            what);
  }

  Value Differences(Value starts, const std::string& name) {
    RequireWithin(Part(starts, 0, 0, 1), 0, 0, name + " starts at 0");
    Require(b_.Apply(Fn::kGe, starts, 0), name + " is not negative");
    return b_.Apply(Fn::kSub, {Part(starts, 0, 1, sizes_.requests),
                               Part(starts, 0, 0, sizes_.requests)});
  }

  void CheckCacheIndices(Value queries, Value lengths) {
    const Dim rows = ShapeOf(Get(kPastKey))[0];
    if (!paged()) {
      RequireWithin(rows_, 0, rows - 1, "slot_ids are in range");
      RequireDistinct(rows_, 1, sizes_.requests, "slot_ids are distinct");
      return;
    }
    const Dim entries = ShapeOf(Get(kKvcacheStart))[1];
    RequireWithin(rows_, -1, rows - 1, "kvcache_start is in range");
    RequireDistinct(rows_, sizes_.requests, entries,
                    "kvcache_start names no block twice");
    const Value first_keys =
        b_.Apply(Fn::kMul, {b_.Add(Iota{entries}), Number(sizes_.page_size)});
    const Value dead = b_.Apply(Fn::kGe, {first_keys, Column(lengths)});
    Require(b_.Apply(Fn::kOr, {dead, b_.Apply(Fn::kGe, rows_, 0)}),
            "kvcache_start covers the live keys");
    if (!sizes_.appends) return;
    const Value full = b_.Apply(
        Fn::kLe, {b_.Apply(Fn::kAdd, {first_keys, Number(sizes_.page_size)}),
                  Column(b_.Apply(Fn::kSub, {lengths, queries}))});
    const Value only_read =
        b_.Apply(Fn::kOr, {b_.Apply(Fn::kOr, {dead, full}),
                           b_.Apply(Fn::kEq, Column(queries), 0)});
    RequireDistinct(b_.Apply(Fn::kSelect, {only_read, Number(-1), rows_}), 1,
                    sizes_.requests * entries,
                    "no two requests append to one block");
  }

  void Check(Value starts, Value queries, Value lengths) {
    RequireWithin(Part(starts, 0, sizes_.requests, 1), sizes_.tokens,
                  sizes_.tokens, "cu_seqlens_q ends at the token count");
    RequireWithin(queries, 0, options_.max_seqlen_q.value_or(INT32_MAX),
                  "cu_seqlens_q rises within max_seqlen_q");
    RequireWithin(
        lengths, 0, Min(keys_, options_.max_seqlen_k.value_or(INT32_MAX)),
        "cu_seqlens_k rises within the cache, the mask and max_seqlen_k");
    if (sizes_.appends)
      Require(b_.Apply(sizes_.has_past ? Fn::kGe : Fn::kEq, {lengths, queries}),
              "cu_seqlens_k counts the new keys");
    for (const VarlenInput input : {kKeptPrefix, kKvPositionOffset}) {
      if (Has(input))
        Require(b_.Apply(Fn::kGe, Get(input), 0),
                std::string(Name(input)) + " is not negative");
    }
    if (sizes_.has_past) CheckCacheIndices(queries, lengths);
  }

  // Each token's request, that request's length, and the token's position.
  void Locate() {
    keys_ = Has(kAttnMask) ? Min(sizes_.capacity, ShapeOf(Get(kAttnMask))[2])
                           : sizes_.capacity;
    const Value starts = Wide(operands_[1]);
    const Value ends = Part(starts, 0, 1, sizes_.requests);
    const Value queries = Differences(starts, "cu_seqlens_q");
    const Value lengths = Differences(Wide(operands_[2]), "cu_seqlens_k");
    if (paged() || Has(kSlotIds)) {
      rows_ = Wide(Get(paged() ? kKvcacheStart : kSlotIds));
    } else {
      rows_ = sizes_.has_past ? b_.Add(Iota{sizes_.requests}) : starts;
    }
    Check(starts, queries, lengths);
    // Adding the checks' zero makes everything else wait for them.
    const Value token =
        b_.Apply(Fn::kAdd, {b_.Add(Iota{sizes_.tokens}), checked_});
    request_ = b_.ReshapeTo(Count(b_.Apply(Fn::kLe, {ends, Column(token)}), 1),
                            {sizes_.tokens});
    length_ = Pick(lengths, request_);
    position_ = b_.Apply(
        Fn::kAdd, {token, b_.Apply(Fn::kSub, {length_, Pick(ends, request_)})});
  }

  // For keys [tokens, n] of each token's request, their places among the
  // cache's vectors. Keys that are not live get some place in range.
  Value Places(Value key) {
    const Value request = Column(request_);
    if (!sizes_.has_past)
      return b_.Apply(Fn::kMin,
                      {b_.Apply(Fn::kAdd, {Pick(rows_, request), key}),
                       Number(sizes_.tokens - 1)});
    if (!paged())
      return b_.Apply(
          Fn::kAdd,
          {b_.Apply(Fn::kMul, {Pick(rows_, request), Number(sizes_.capacity)}),
           key});
    const Value size = Number(sizes_.page_size);
    const Value page = b_.Apply(
        Fn::kMax,
        b_.Add(Gather{}, {rows_, request, b_.Apply(Fn::kDiv, {key, size})}), 0);
    return b_.Apply(Fn::kAdd, {b_.Apply(Fn::kMul, {page, size}),
                               b_.Apply(Fn::kRem, {key, size})});
  }

  Value Rotate(Value x) {
    Value row = Has(kPositionIds) ? Get(kPositionIds) : position_;
    if (!Has(kPositionIds) && Has(kKvPositionOffset))
      row = b_.Apply(Fn::kAdd,
                     {row, Pick(Wide(Get(kKvPositionOffset)), request_)});
    const Dim pairs = ShapeOf(Get(kRopeCos))[1];
    const Value cos = Real(Pick(Get(kRopeCos), Column(row)));
    const Value sin = Real(Pick(Get(kRopeSin), Column(row)));
    const bool interleaved = options_.rotary_mode == RotaryMode::kInterleaved;
    const Value first = Part(x, 2, 0, pairs, interleaved ? 2 : 1);
    const Value second =
        Part(x, 2, interleaved ? 1 : pairs, pairs, interleaved ? 2 : 1);
    const auto mix = [&](Fn fn, Value own, Value other) {
      const Value mixed = b_.Apply(fn, {b_.Apply(Fn::kMul, {own, cos}),
                                        b_.Apply(Fn::kMul, {other, sin})});
      return b_.ReshapeTo(mixed,
                          {sizes_.tokens, Heads(x), interleaved ? pairs : 1,
                           interleaved ? 1 : pairs});
    };
    const Value turned =
        b_.Add(Concat{interleaved ? 3 : 2},
               {mix(Fn::kSub, first, second), mix(Fn::kAdd, second, first)});
    return b_.Add(Concat{2},
                  {b_.ReshapeTo(turned, {sizes_.tokens, Heads(x), pairs * 2}),
                   Part(x, 2, pairs * 2, sizes_.head_dim - pairs * 2)});
  }

  Dim Heads(Value x) const { return x.valid() ? ShapeOf(x)[1] : 1; }

  // [tokens, heads, d] after rotary embedding and norm.
  Value Embed(Value x, int64_t heads, VarlenInput gain) {
    x = b_.ReshapeTo(x, {sizes_.tokens, heads, sizes_.head_dim});
    if (!Has(kRopeCos)) return x;
    x = Rotate(Real(x));
    if (Has(gain)) {
      const Value mean =
          b_.Add(Reduce{Reduction::kMean, 2}, {b_.Apply(Fn::kMul, {x, x})});
      const Value root = b_.Apply(
          Fn::kSqrt,
          {b_.Apply(Fn::kAdd, mean, options_.qk_norm_eps.value_or(0))});
      x = b_.Apply(Fn::kMul, {b_.Apply(Fn::kDiv, {x, root}), Real(Get(gain))});
    }
    return b_.CastTo(x, dtype_);
  }

  Value Scale(VarlenInput input) {
    return Real(b_.type(Get(input)).rank() == 2 ? Get(input)
                                                : Column(Get(input)));
  }

  Value Quantise(Value x, VarlenInput scale) {
    if (!Has(scale)) return x;
    x = b_.Apply(Fn::kDiv, {Real(x), Scale(scale)});
    // At 1.5 * 2^23 an f32 has no fraction left, so the sum rounds to even.
    constexpr double kRounder = 0x1.8p23;
    if (sizes_.cache_dtype == DType::kI8)
      x = b_.Apply(Fn::kSub, b_.Apply(Fn::kAdd, x, kRounder), kRounder);
    return b_.CastTo(x, sizes_.cache_dtype);
  }

  // The cache with the new tokens in it, as [rows, tokens of a row, heads, d].
  Value UpdatedCache(VarlenInput fresh, VarlenInput past, VarlenInput scale) {
    Value cache = sizes_.has_past ? Get(past) : Value{};
    if (sizes_.has_past && !paged()) cache = b_.Permute(cache, {0, 2, 1, 3});
    if (!sizes_.appends) return cache;
    Value added =
        fresh == kKey
            ? Embed(Get(kKey), sizes_.kv_heads, kKNormGain)
            : b_.ReshapeTo(Get(kValue),
                           {sizes_.tokens, sizes_.kv_heads, sizes_.value_dim});
    if (!sizes_.has_past)
      return b_.ReshapeTo(added,
                          {sizes_.tokens, 1, sizes_.kv_heads,
                           fresh == kKey ? sizes_.head_dim : sizes_.value_dim});
    if (!b_.status().ok()) return {};
    const Shape shape = ShapeOf(cache);
    // Each place looks for the token that goes there; token 0 means none.
    const Value place = b_.ReshapeTo(b_.Add(Iota{shape[0] * shape[1]}),
                                     {shape[0], shape[1], 1});
    const Value target = b_.Add(
        Concat{0}, {b_.ReshapeTo(Number(-1), {1}),
                    b_.ReshapeTo(Places(Column(position_)), {sizes_.tokens})});
    const Value source =
        b_.Add(Reduce{Reduction::kArgMax, 2},
               {b_.CastTo(b_.Apply(Fn::kEq, {place, target}), DType::kI8)});
    const Value none = b_.Add(Broadcast{{1, shape[2], shape[3]}},
                              {b_.Scalar(sizes_.cache_dtype, 0)});
    added = Pick(b_.Add(Concat{0}, {none, Quantise(added, scale)}),
                 b_.ReshapeTo(source, {shape[0], shape[1]}));
    return b_.Apply(Fn::kSelect, {b_.ReshapeTo(b_.Apply(Fn::kGt, source, 0),
                                               {shape[0], shape[1], 1, 1}),
                                  added, cache});
  }

  // For each token, its request's keys or values: [tokens, heads, keys, d].
  Value ReadCache(Value cache, VarlenInput scale) {
    if (!b_.status().ok()) return {};
    const Shape shape = ShapeOf(cache);
    Value read = Real(
        Pick(b_.ReshapeTo(cache, {shape[0] * shape[1], shape[2], shape[3]}),
             Places(b_.Add(Iota{keys_}))));
    if (Has(scale)) read = b_.Apply(Fn::kMul, {read, Scale(scale)});
    return b_.Permute(read, {0, 2, 1, 3});
  }

  // [tokens, keys]
  Value Visible() {
    const Value key = b_.Add(Iota{keys_});
    const Value ahead = b_.Apply(Fn::kSub, {key, Column(position_)});
    Value shown = b_.Apply(
        Fn::kLe,
        {ahead,
         Number(options_.is_causal ? 0 : std::numeric_limits<int64_t>::max())});
    if (options_.sliding_window <= 0) return shown;
    Value near = b_.Apply(Fn::kGt, {ahead, Number(-options_.sliding_window)});
    if (Has(kKeptPrefix)) {
      const Value kept = Wide(Get(kKeptPrefix));
      near = b_.Apply(
          Fn::kOr,
          {near, b_.Apply(Fn::kLt, {key, b_.type(kept).rank() == 0
                                             ? kept
                                             : Pick(kept, Column(request_))})});
    }
    return b_.Apply(Fn::kAnd, {shown, near});
  }

  Value Attend(Value keys, Value values) {
    const Value query = Real(Embed(operands_[0], sizes_.heads, kQNormGain));
    Attention op{.inputs = {AttentionInput::kKeyLength, AttentionInput::kMask},
                 .scale = options_.q_scale.value_or(
                     1 / std::sqrt(static_cast<double>(sizes_.head_dim))),
                 .softcap = std::max(options_.softcap, 0.0)};
    std::vector<Value> operands = {
        b_.ReshapeTo(query, {sizes_.tokens, sizes_.heads, 1, sizes_.head_dim}),
        keys, values, length_,
        b_.ReshapeTo(Visible(), {sizes_.tokens, 1, 1, keys_})};
    if (Has(kAttnMask)) {
      const Type type = b_.type(Get(kAttnMask));
      const Value mask =
          b_.ReshapeTo(b_.Permute(Part(Get(kAttnMask), 2, 0, keys_), {1, 0, 2}),
                       {sizes_.tokens, type.shape[0], 1, keys_});
      if (type.dtype == DType::kBool) {
        operands.back() = b_.Apply(Fn::kAnd, {operands.back(), mask});
      } else {
        op.inputs.push_back(AttentionInput::kBias);
        operands.push_back(mask);
      }
    }
    if (Has(kHeadSink) || options_.smooth_softmax) {
      op.inputs.push_back(AttentionInput::kSinks);
      operands.push_back(Has(kHeadSink) ? Real(Get(kHeadSink))
                                        : b_.Add(Broadcast{{sizes_.heads}},
                                                 {b_.Scalar(DType::kF32, 0)}));
    }
    return DecomposeAttention(b_, op, operands);
  }

  Builder& b_;
  const VarlenAttention& op_;
  const VarlenOptions& options_;
  std::span<const Value> operands_;
  const VarlenSizes& sizes_;
  DType dtype_;
  Dim keys_;       // The most that a request can have.
  Value checked_;  // Zero, once every check has passed.
  Value rows_;     // The block table, or the cache row of each request.
  Value request_;
  Value length_;
  Value position_;
};

}  // namespace

std::vector<Value> DecomposeVarlen(Builder& builder, const VarlenAttention& op,
                                   std::span<const Value> operands) {
  const absl::StatusOr<VarlenSizes> sizes =
      op.Measure(builder.region().types(operands));
  builder.Fail(sizes.status());
  return sizes.ok() ? VarlenDecomposer(builder, op, operands, *sizes).Build()
                    : std::vector<Value>(1);
}

}  // namespace graft

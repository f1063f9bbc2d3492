// ONNX Runtime's GroupQueryAttention, which its model builder writes.
#include "graft/frontends/onnx/microsoft/projections.h"
#include "graft/frontends/onnx/norms.h"

namespace graft::onnx {
namespace {

// Each sequence of the batch has its own length, and its new keys go after its
// own earlier ones. Where all are as long as the cache, as in a decoder's step,
// that folds into a plain append.
class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(NodeContext& c) : c_(c), b_(c.builder()) {}

  Result Lower() {
    GRAFT_RETURN_IF_ERROR(CheckFeatures());
    Projections x = Project();
    const Value first = FirstPosition();
    x[0] = Rotated(Normalised(x[0], 0), first);
    x[1] =
        reads_only_ ? c_.input(kPastKey) : Rotated(Normalised(x[1], 1), first);
    if (reads_only_) x[2] = c_.input(kPastValue);
    AttentionCall call(c_, x[0], x[1], x[2]);
    if (c_.has(kPastKey) && !reads_only_)
      GRAFT_RETURN_IF_ERROR(Append(call, first));
    c_.further_outputs() = {call.key(), call.value()};
    SetScores(call, first);
    if (c_.wants(3)) {
      if (c_.Int("qk_output", 0) != 2)
        return Unimplemented("output_qk needs qk_output=2, the probabilities");
      c_.further_outputs().push_back(call.Weights());
    }
    return MergeHeads(c_, call.Output());
  }

 private:
  enum Operand : uint8_t {
    kQuery,
    kKey,
    kValue,
    kPastKey,
    kPastValue,
    kLastKey,  // Of each sequence: its length - 1.
    kTotal,
    kCos,
    kSin,
    kPositions,
    kBias,
    kSinks,
    kKeyScale,
    kValueScale,
    kQueryGain,
    kKeyGain,
    kQueryCounts,
    kEnd,
  };

  absl::Status CheckFeatures() const {
    GRAFT_RETURN_IF_ERROR(c_.AllowOnly(
        {"causal", "do_rotary", "k_norm_epsilon", "k_quant_type",
         "kv_cache_bit_width", "kv_num_heads", "local_window_size", "num_heads",
         "q_norm_epsilon", "qk_norm_epsilon", "qk_output", "rotary_interleaved",
         "scale", "sliding_window_cache", "smooth_softmax", "softcap",
         "v_quant_type"},
        kEnd));
    if (c_.has(kKeyScale) || c_.has(kValueScale))
      return Unimplemented("a quantised cache is not supported");
    if (!c_.has(kLastKey) || !c_.has(kTotal))
      return InvalidArgument("needs seqlens_k and total_sequence_length");
    if (c_.has(kKey) != c_.has(kValue) ||
        c_.has(kPastKey) != c_.has(kPastValue))
      return InvalidArgument("a key and its value must come together");
    if (c_.Flag("do_rotary") && !(c_.has(kCos) && c_.has(kSin)))
      return InvalidArgument("do_rotary needs cos_cache and sin_cache");
    return absl::OkStatus();
  }

  Projections Project() {
    const Dim heads = c_.Int("num_heads", 0);
    const Dim shared = c_.Int("kv_num_heads", 0);
    if (!c_.has(kKey)) {
      return Unpack(c_, SplitHeads(c_, c_.input(kQuery), heads + shared * 2), 1,
                    {heads, shared, shared});
    }
    if (reads_only_) return {SplitHeads(c_, c_.input(kQuery), heads)};
    return {SplitHeads(c_, c_.input(kQuery), heads),
            SplitHeads(c_, c_.Fit(c_.input(kKey), 1, tokens_), shared),
            SplitHeads(c_, c_.input(kValue), shared)};
  }

  // Exports give these as [batch] or as [batch, 1].
  Value PerSequence(Operand input, std::string_view role) {
    Value x = c_.input(input);
    if (c_.rank(x) == 2 && c_.extent(x, 1) == 1) x = c_.Entry(x, 1, 0);
    return b_.CastTo(c_.Expect(x, {batch_}, role), DType::kI64);
  }

  Value Lengths() {
    return b_.Apply(Fn::kAdd, PerSequence(kLastKey, "seqlens_k"), 1);
  }

  // Of each sequence's new tokens. A first prompt may be padded at its end.
  Value FirstPosition() {
    const Value count = c_.has(kQueryCounts)
                            ? PerSequence(kQueryCounts, "query_seqlens")
                            : b_.Add(Size{tokens_});
    return b_.Apply(Fn::kMax, b_.Apply(Fn::kSub, {Lengths(), count}), 0);
  }

  Value Normalised(Value x, int which) {
    const Value gain = c_.input(kQueryGain + which);
    if (!gain.valid()) return x;
    return RmsNorm(c_, x, gain,
                   c_.Float(which == 0 ? "q_norm_epsilon" : "k_norm_epsilon",
                            c_.Float("qk_norm_epsilon", 1e-6)));
  }

  Value Rotated(Value x, Value first) {
    if (!c_.Flag("do_rotary")) return x;
    Value positions = PositionsFrom(c_, first, tokens_, 2, 1);
    if (c_.has(kPositions)) {
      // Of a first prompt's positions, only the first counts.
      const Value given = b_.CastTo(c_.input(kPositions), DType::kI64);
      const Value start = c_.Entry(c_.Entry(given, 0, 0), 0, 0);
      const Value total =
          b_.CastTo(b_.ReshapeTo(c_.input(kTotal), {}), DType::kI64);
      const Value is_prompt = b_.Apply(Fn::kEq, {total, b_.Add(Size{tokens_})});
      positions =
          c_.has(kQueryCounts)
              ? given
              : c_.Apply(Fn::kSelect,
                         {is_prompt, PositionsFrom(c_, start, tokens_, 2, 1),
                          given});
    }
    const Rotation tables{c_.input(kCos), c_.input(kSin),
                          c_.Flag("rotary_interleaved")};
    return tables.At(c_, positions).Apply(c_, x);
  }

  // A cache of a constant size is a buffer with room, unless the total is known
  // to be larger. Any other grows by the new tokens.
  absl::StatusOr<bool> Grows() {
    const Dim held = c_.extent(c_.input(kPastKey), 2);
    const std::optional<Dim> total = c_.AsSize(c_.input(kTotal));
    const bool exceeded =
        total && ProveLessEqual(held + 1, *total, c_.solver().ranges());
    const bool fixed = held.is_constant() && held != 0 && !exceeded;
    // A cache that holds every key gives the output of one that evicts.
    if (c_.Flag("sliding_window_cache") && (fixed || !total)) {
      return Unimplemented(
          "sliding_window_cache needs a cache that can grow, and a total that "
          "follows from the input sizes");
    }
    if (fixed) return false;
    if (total && !c_.solver().AssumeEqual(*total, held + tokens_)) {
      return InvalidArgument("a past of {} and {} new tokens do not total {}",
                             held.ToString(), tokens_.ToString(),
                             total->ToString());
    }
    return true;
  }

  absl::Status Append(AttentionCall& call, Value first) {
    GRAFT_ASSIGN_OR_RETURN(const bool grows, Grows());
    const Value key = call.key();
    const Value value = call.value();
    if (grows) call.Prepend(c_.input(kPastKey), c_.input(kPastValue));
    call.key() =
        WriteTokens(c_, grows ? call.key() : c_.input(kPastKey), key, first);
    call.value() = WriteTokens(c_, grows ? call.value() : c_.input(kPastValue),
                               value, first);
    return absl::OkStatus();
  }

  void SetScores(AttentionCall& call, Value first) {
    Attention& op = call.op();
    const Shape scores = call.ScoreShape();
    call.SetScale(GivenScale(c_));
    op.softcap = std::max(c_.Float("softcap", 0), 0.0);
    op.causal = c_.Int("causal", 1) != 0;
    op.window = std::max<int64_t>(c_.Int("local_window_size", -1), 0);
    // A padded prompt counts in full. The op refuses a negative length.
    Value length = Lengths();
    if (op.causal) {
      length = b_.Apply(Fn::kSelect,
                        {b_.Apply(Fn::kLt, length, 0), length,
                         b_.Apply(Fn::kAdd, {first, b_.Add(Size{tokens_})})});
    }
    call.AddInput(AttentionInput::kKeyLength, length);
    if (Value bias = c_.input(kBias); bias.valid()) {
      // It need not cover the unused part of a buffer.
      if (scores[3].is_constant()) {
        bias = c_.Padded(bias, 3, 0, scores[3] - c_.extent(bias, 3),
                         b_.Scalar(c_.dtype(bias), 0));
      }
      call.AddMask(bias);
    }
    if (c_.has(kSinks)) {
      const Value sinks = c_.Expect(c_.input(kSinks), {scores[1]}, "head_sink");
      call.AddInput(AttentionInput::kSinks, b_.CastTo(sinks, DType::kF32));
    } else if (c_.Int("smooth_softmax", 0) == 1) {
      call.AddInput(AttentionInput::kSinks,
                    c_.Filled({DType::kF32, {scores[1]}}, 0));
    }
  }

  NodeContext& c_;
  Builder& b_;
  const Dim batch_ = c_.extent(c_.input(kQuery), 0);
  const Dim tokens_ = c_.extent(c_.input(kQuery), 1);
  // Without new keys, the queries read a cache that another layer has filled.
  const bool reads_only_ =
      c_.has(kKey) && c_.has(kPastKey) && c_.extent(c_.input(kKey), 1) == 0;
};

}  // namespace

Lowerings GroupQueryLowerings() {
  return {{"com.microsoft.GroupQueryAttention",
           {1, [](NodeContext& c) { return GroupQueryAttention(c).Lower(); }}}};
}

}  // namespace graft::onnx

// ONNX Runtime's attention ops, which its optimisers and model builder write.
#include "graft/frontends/onnx/attention_parts.h"
#include "graft/frontends/onnx/norms.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// Query, key and value.
using Projections = std::array<Value, 3>;

// In these ops, a scale of 0 asks for the default.
std::optional<double> GivenScale(const NodeContext& c) {
  const double scale = c.Float("scale", 0);
  return scale == 0 ? std::nullopt : std::optional(scale);
}

Projections Unpack(NodeContext& c, Value packed, int64_t axis,
                   const std::array<Dim, 3>& lengths) {
  packed = c.Fit(packed, axis, lengths[0] + lengths[1] + lengths[2]);
  if (c.extent(packed, axis) != lengths[0] + lengths[1] + lengths[2]) {
    c.builder().Fail(InvalidArgument("{} does not hold projections of {}",
                                     ToString(c.shape(packed)),
                                     Join(lengths, ", ")));
  }
  return {c.Part(packed, axis, 0, lengths[0]),
          c.Part(packed, axis, lengths[0], lengths[1]),
          c.Part(packed, axis, lengths[0] + lengths[1], lengths[2])};
}

// A padding mask in any of its forms, as bools of rank 4.
Value KeptKeys(NodeContext& c, Value mask, const Shape& scores) {
  Builder& b = c.builder();
  const Dim& batch = scores[0];
  if (c.rank(mask) == 2 || c.rank(mask) == 3) {
    while (mask.valid() && c.rank(mask) < 4) mask = c.WithAxis(mask, 1);
    return b.Apply(Fn::kGt, mask, 0);
  }
  // The ends come first. Then come either the starts or a kernel's own tables.
  const Dim given = c.extent(mask, 0);
  if (c.rank(mask) != 1 || (given != batch * 2 && given != batch * 3 + 2))
    mask = c.Expect(mask, {batch}, "the padding mask");
  const auto bound = [&](Fn fn, const Dim& first) {
    const Value bounds = b.CastTo(c.Part(mask, 0, first, batch), DType::kI64);
    return b.Apply(
        fn, {c.Coordinate(scores, 3), b.ReshapeTo(bounds, {batch, 1, 1, 1})});
  };
  const Value before_end = bound(Fn::kLt, 0);
  return given == batch * 2
             ? b.Apply(Fn::kAnd, {before_end, bound(Fn::kGe, batch)})
             : before_end;
}

// The first query is at the first new key. ONNX Runtime shows the last query
// every key, which matters where there are more new keys than queries.
void HideLaterKeys(NodeContext& c, AttentionCall& call, const Dim& past) {
  Builder& b = c.builder();
  const Shape scores = call.ScoreShape();
  if (ProveLessEqual(scores[3], past + scores[2], c.solver().ranges())) {
    call.op().causal = true;
    call.op().offset = past + scores[2] - scores[3];
  } else if (scores[2] != 1) {
    const Value query = c.Coordinate(scores, 2);
    const Value position = b.Apply(Fn::kAdd, {query, b.Add(Size{past})});
    call.AddMask(b.Apply(
        Fn::kOr, {b.Apply(Fn::kLe, {c.Coordinate(scores, 3), position}),
                  b.Apply(Fn::kEq, {query, b.Add(Size{scores[2] - 1})})}));
  }
}

// What MultiHeadAttention and Attention do alike, once the past is in place.
// Padding lowers a score by a finite amount, and does not hide its key.
void SetScores(NodeContext& c, AttentionCall& call, const Dim& past,
               Value padding, Value bias) {
  Builder& b = c.builder();
  const Shape scores = call.ScoreShape();
  call.SetScale(GivenScale(c));
  if (c.Flag("unidirectional")) HideLaterKeys(c, call, past);
  if (padding.valid()) {
    const double filter = c.Float("mask_filter_value", -10000);
    call.AddMask(b.Apply(
        Fn::kSelect, {KeptKeys(c, padding, scores), b.Scalar(DType::kF32, 0),
                      b.Scalar(DType::kF32, filter)}));
  }
  call.AddMask(bias);
}

Projections MultiHeadProjections(NodeContext& c) {
  const int64_t heads = c.Int("num_heads", 0);
  const auto packed = [&](Value x, int64_t index) {
    return c.builder().Permute(c.Entry(x, 3, index), {0, 2, 1, 3});
  };
  const auto own = [&](Value x) {
    return c.rank(x) == 4 ? x : SplitHeads(c, x, heads);
  };
  const Value query = c.input(0);
  const Value key = c.input(1);
  if (c.rank(query) == 5)
    return {packed(query, 0), packed(query, 1), packed(query, 2)};
  if (c.rank(key) == 5) return {own(query), packed(key, 0), packed(key, 1)};
  return {own(query), own(key), own(c.input(2))};
}

Result MultiHeadAttention(NodeContext& c) {
  enum : uint8_t {
    kBias = 3,
    kPadding,
    kScoreBias,
    kPastKey,
    kPastValue,
    kEnd
  };
  GRAFT_RETURN_IF_ERROR(c.AllowOnly(
      {"mask_filter_value", "num_heads", "scale", "unidirectional"}, kEnd));
  if (c.rank(c.input(0)) != 5 && c.rank(c.input(1)) != 5 &&
      !(c.has(1) && c.has(2)))
    return InvalidArgument("needs a key and a value, or packed ones");
  Projections x = MultiHeadProjections(c);
  if (c.has(kBias)) {
    const auto width = [&](size_t i) {
      return c.extent(x[i], 1) * c.extent(x[i], 3);
    };
    const Projections biases =
        Unpack(c, c.input(kBias), 0, {width(0), width(1), width(2)});
    // A key and value that come by heads already have theirs.
    for (size_t i = 0; i < (c.rank(c.input(1)) == 4 ? 1 : 3); ++i) {
      const Shape by_head = {c.extent(x[i], 1), 1, c.extent(x[i], 3)};
      x[i] =
          c.Apply(Fn::kAdd, {x[i], c.builder().ReshapeTo(biases[i], by_head)});
    }
  }
  AttentionCall call(c, x[0], x[1], x[2]);
  call.Prepend(c.input(kPastKey), c.input(kPastValue));
  SetScores(c, call, c.has(kPastKey) ? c.extent(c.input(kPastKey), 2) : 0,
            c.input(kPadding), c.input(kScoreBias));
  c.further_outputs() = {call.key(), call.value()};
  if (c.wants(3)) c.further_outputs().push_back(call.Scores());
  return MergeHeads(c, call.Output());
}

Result ProjectingAttention(NodeContext& c) {
  enum : uint8_t { kBias = 2, kPadding, kPast, kScoreBias, kEnd };
  GRAFT_RETURN_IF_ERROR(
      c.AllowOnly({"do_rotary", "mask_filter_value", "num_heads",
                   "past_present_share_buffer", "qkv_hidden_sizes",
                   "rotary_embedding_dim", "scale", "unidirectional"},
                  kEnd));
  for (const char* flag : {"do_rotary", "past_present_share_buffer"}) {
    if (c.Flag(flag)) return Unimplemented("{} is not supported", flag);
  }
  Value all = c.MatMul(c.input(0), c.input(1));
  if (c.has(kBias)) all = c.Apply(Fn::kAdd, {all, c.input(kBias)});
  std::array<Dim, 3> widths;
  widths.fill(FloorDiv(c.extent(all, 2), 3));
  if (const Extents given = c.IntList("qkv_hidden_sizes"); given.size() == 3)
    std::copy(given.begin(), given.end(), widths.begin());
  Projections x = Unpack(c, all, 2, widths);
  for (Value& part : x) part = SplitHeads(c, part, c.Int("num_heads", 0));
  AttentionCall call(c, x[0], x[1], x[2]);
  const Value past = c.input(kPast);
  if (past.valid()) call.Prepend(c.Entry(past, 0, 0), c.Entry(past, 0, 1));
  SetScores(c, call, past.valid() ? c.extent(past, 3) : 0, c.input(kPadding),
            c.input(kScoreBias));
  if (c.wants(1)) {
    c.further_outputs() = {
        c.Join({c.WithAxis(call.key(), 0), c.WithAxis(call.value(), 0)}, 0)};
  }
  return MergeHeads(c, call.Output());
}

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

  // `first` and what follows it along `axis`, with the batch on axis 0.
  Value Run(Value first, int64_t rank, int64_t axis) {
    Shape shape(rank, 1);
    shape[0] = ElementCount(c_.shape(first));
    first = b_.ReshapeTo(first, shape);
    shape[axis] = tokens_;
    return b_.Apply(Fn::kAdd, {first, c_.Coordinate(shape, axis)});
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
    Value positions = Run(first, 2, 1);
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
              : c_.Apply(Fn::kSelect, {is_prompt, Run(start, 2, 1), given});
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
    const auto write = [&](Value cache, Value added) {
      const Shape room = {batch_, c_.extent(added, 1), c_.extent(cache, 2),
                          c_.extent(added, 3)};
      return b_.Add(
          Scatter{2},
          {c_.Expect(cache, room, "the past"),
           b_.Add(Broadcast{c_.shape(added)}, {Run(first, 4, 2)}), added});
    };
    if (grows) call.Prepend(c_.input(kPastKey), c_.input(kPastValue));
    call.key() = write(grows ? call.key() : c_.input(kPastKey), key);
    call.value() = write(grows ? call.value() : c_.input(kPastValue), value);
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

Lowerings MicrosoftAttentionLowerings() {
  return {
      {"com.microsoft.Attention", {2, ProjectingAttention}},
      {"com.microsoft.GroupQueryAttention",
       {1, [](NodeContext& c) { return GroupQueryAttention(c).Lower(); }}},
      {"com.microsoft.MultiHeadAttention", {1, MultiHeadAttention}},
  };
}

}  // namespace graft::onnx

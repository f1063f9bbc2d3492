// ONNX Runtime's attention ops that have as many heads of keys as of queries.
#include <cmath>

#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/microsoft/projections.h"

namespace graft::onnx {
namespace {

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

// The optional inputs, which each op has in an order of its own.
struct Extras {
  Value padding;
  Value bias;
  Value past_key;
  Value past_value;
  Value past_length;  // Makes the past a buffer with room.
  Value beams;        // Which beam holds each past token of each beam.
};

class MultiHead {
 public:
  MultiHead(NodeContext& c, const Projections& x, const Extras& extras)
      : c_(c), extras_(extras), call_(c, x[0], x[1], x[2]) {}

  // Gives the output, and adds the present key, the present value and the
  // scores.
  Result Lower() {
    if (extras_.past_key.valid() != extras_.past_value.valid())
      return InvalidArgument("the past key and value must come together");
    const bool buffered =
        extras_.past_key.valid() && extras_.past_length.valid();
    past_ = Formula::OfSize(c_, 0);
    if (buffered) {
      past_ = past_.Like(extras_.past_length).Reshaped({}).As(DType::kI64);
    } else if (extras_.past_key.valid()) {
      past_ = past_.Like(c_.extent(extras_.past_key, 2));
    }
    if (c_.Flag("do_rotary")) Rotate();
    buffered ? WriteToBuffer() : Append();
    call_.SetScale(GivenScale(c_));
    if (extras_.padding.valid()) LowerPadding();
    call_.AddMask(extras_.bias);
    if (c_.wants(3)) {
      GRAFT_ASSIGN_OR_RETURN(const Dim keys, buffered
                                                 ? c_.Measure(past_ + tokens_)
                                                 : call_.ScoreShape()[3]);
      c_.further_outputs().push_back(c_.Part(call_.Scores(), 3, 0, keys));
    }
    return MergeHeads(c_, call_.Output());
  }

 private:
  // As in GPT-NeoX.
  void Rotate() {
    constexpr double kBase = 10000;
    const int64_t given = c_.Int("rotary_embedding_dim", 0);
    const Dim pairs =
        FloorDiv(given > 0 ? given : c_.extent(call_.query(), 3), 2);
    const Formula exponents = Formula::Count(c_, pairs).As(DType::kF64) / pairs;
    const Formula angles =
        Formula(c_, PositionsFrom(c_, past_, tokens_, 3, 1)).As(DType::kF64) /
        exponents.Like(kBase).Apply(Fn::kPow, exponents);
    const Rotation rotation{angles.Apply(Fn::kCos), angles.Apply(Fn::kSin)};
    call_.query() = rotation.Apply(c_, call_.query());
    call_.key() = rotation.Apply(c_, call_.key());
  }

  void Append() {
    call_.Prepend(extras_.past_key, extras_.past_value);
    c_.further_outputs() = {call_.key(), call_.value()};
    if (c_.Flag("unidirectional"))
      HideLaterKeys(c_, call_, c_.extent(call_.key(), 2) - tokens_);
  }

  void WriteToBuffer() {
    call_.key() = WriteTokens(c_, extras_.past_key, call_.key(), past_);
    call_.value() = WriteTokens(c_, extras_.past_value, call_.value(), past_);
    c_.further_outputs() = {call_.key(), call_.value()};
    if (extras_.beams.valid()) FollowBeams();
    call_.op().causal = c_.Flag("unidirectional");
    call_.AddInput(AttentionInput::kKeyLength, past_ + tokens_);
    // These need not cover the unused part.
    for (Value* x : {&extras_.padding, &extras_.bias}) {
      const int64_t last = c_.rank(*x) - 1;
      if (last > 0) *x = past_.Like(*x).Resized(last, call_.ScoreShape()[3]);
    }
  }

  void FollowBeams() {
    const Shape keys = c_.shape(call_.key());
    if (keys.size() != 4) return;
    const Shape tokens = {keys[0], keys[1], keys[2]};
    const Formula beams(c_, extras_.beams);
    const Formula own = Formula::Along(c_, tokens, 0);
    const Formula position = Formula::Along(c_, tokens, 2);
    const Formula holder = beams.Resized(2, keys[2])
                               .Reshaped({keys[0], 1, keys[2]})
                               .As(DType::kI64) +
                           (own - own % beams.extent(1));
    for (Value* x : {&call_.key(), &call_.value()}) {
      *x = c_.builder().Add(Gather{}, {*x, holder.If(position < past_, own),
                                       c_.Coordinate(tokens, 1), position});
    }
  }

  // Padding lowers a score by a finite amount, and does not hide its key.
  void LowerPadding() {
    const Shape scores = call_.ScoreShape();
    Formula mask(c_, extras_.padding);
    // Megatron's has a row and a column for every position.
    if (c_.rank(mask) == 4) {
      mask = mask.Entry(1, 0)
                 .Part(2, 0, scores[3])
                 .At(1, Formula::Count(c_, scores[2]) + past_);
    }
    const Formula zero(c_, c_.builder().Scalar(DType::kF32, 0));
    call_.AddMask(zero.If(KeptKeys(c_, mask, scores),
                          c_.Float("mask_filter_value", -10000)));
  }

  NodeContext& c_;
  Extras extras_;
  AttentionCall call_;
  const Dim tokens_ = c_.extent(call_.key(), 2);
  Formula past_{c_, {}};  // The number of earlier keys.
};

// [batch, tokens, channels] with the channels of all three.
Projections SplitProjections(NodeContext& c, Value all) {
  std::array<Dim, 3> widths;
  widths.fill(FloorDiv(c.extent(all, 2), 3));
  if (const Extents given = c.IntList("qkv_hidden_sizes"); given.size() == 3)
    std::copy(given.begin(), given.end(), widths.begin());
  Projections x = Unpack(c, all, 2, widths);
  for (Value& part : x) part = SplitHeads(c, part, c.Int("num_heads", 0));
  return x;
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
  if (!key.valid()) return SplitProjections(c, query);
  if (c.rank(key) == 5) return {own(query), packed(key, 0), packed(key, 1)};
  return {own(query), own(key), own(c.input(2))};
}

// For the ops whose first inputs are the query, the key and the value.
Result AttendToInputs(NodeContext& c, Value bias, const Extras& extras) {
  if (c.has(1) != c.has(2) && c.rank(c.input(1)) != 5)
    return InvalidArgument("needs a key and a value, or packed ones");
  Projections x = MultiHeadProjections(c);
  if (bias.valid()) {
    const auto width = [&](size_t i) {
      return c.extent(x[i], 1) * c.extent(x[i], 3);
    };
    const Projections biases =
        Unpack(c, bias, 0, {width(0), width(1), width(2)});
    // A key and value that come by heads already have theirs.
    for (size_t i = 0; i < (c.rank(c.input(1)) == 4 ? 1 : 3); ++i) {
      const Shape by_head = {c.extent(x[i], 1), 1, c.extent(x[i], 3)};
      x[i] =
          c.Apply(Fn::kAdd, {x[i], c.builder().ReshapeTo(biases[i], by_head)});
    }
  }
  return MultiHead(c, x, extras).Lower();
}

Result MultiHeadAttention(NodeContext& c) {
  GRAFT_RETURN_IF_ERROR(c.AllowOnly(
      {"mask_filter_value", "num_heads", "scale", "unidirectional"}, 10));
  return AttendToInputs(c, c.input(3),
                        {.padding = c.input(4),
                         .bias = c.input(5),
                         .past_key = c.input(6),
                         .past_value = c.input(7),
                         .past_length = c.input(8),
                         .beams = c.input(9)});
}

Result DecoderMultiHeadAttention(NodeContext& c) {
  GRAFT_RETURN_IF_ERROR(
      c.AllowOnly({"mask_filter_value", "num_heads", "output_qk",
                   "past_present_share_buffer", "scale"},
                  11));
  return AttendToInputs(c, c.input(10),
                        {.padding = c.input(3),
                         .bias = c.input(4),
                         .past_key = c.input(5),
                         .past_value = c.input(6),
                         .past_length = c.input(7),
                         .beams = c.input(9)});
}

// Attention and DecoderMaskedSelfAttention, which has two more inputs for
// beams.
template <size_t Inputs>
Result ProjectingAttention(NodeContext& c) {
  GRAFT_RETURN_IF_ERROR(
      c.AllowOnly({"do_rotary", "mask_filter_value", "num_heads",
                   "past_present_share_buffer", "qkv_hidden_sizes",
                   "rotary_embedding_dim", "scale", "unidirectional"},
                  Inputs));
  return AttendToProjections(c, c.MatMul(c.input(0), c.input(1)));
}

}  // namespace

Result AttendToProjections(NodeContext& c, Value all) {
  enum : uint8_t {
    kBias = 2,
    kPadding,
    kPast,
    kScoreBias,
    kPastLength,
    kBeams = 8
  };
  if (c.has(kBias)) all = c.Apply(Fn::kAdd, {all, c.input(kBias)});
  Extras extras{.padding = c.input(kPadding),
                .bias = c.input(kScoreBias),
                .beams = c.input(kBeams)};
  if (c.has(kPast)) {
    extras.past_key = c.Entry(c.input(kPast), 0, 0);
    extras.past_value = c.Entry(c.input(kPast), 0, 1);
  }
  if (c.Flag("past_present_share_buffer")) {
    if (!c.has(kPastLength))
      return InvalidArgument("a shared buffer needs past_sequence_length");
    extras.past_length = c.input(kPastLength);
  }
  GRAFT_ASSIGN_OR_RETURN(
      const Value y, MultiHead(c, SplitProjections(c, all), extras).Lower());
  std::vector<Value>& present = c.further_outputs();
  if (c.wants(1))
    present = {
        c.Join({c.WithAxis(present[0], 0), c.WithAxis(present[1], 0)}, 0)};
  return y;
}

Lowerings MultiHeadLowerings() {
  return {
      {"com.microsoft.Attention", {2, ProjectingAttention<7>}},
      {"com.microsoft.DecoderMaskedMultiHeadAttention",
       {1, DecoderMultiHeadAttention}},
      {"com.microsoft.DecoderMaskedSelfAttention", {2, ProjectingAttention<9>}},
      {"com.microsoft.MultiHeadAttention", {1, MultiHeadAttention}},
  };
}

}  // namespace graft::onnx

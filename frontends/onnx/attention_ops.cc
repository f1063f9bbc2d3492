// ONNX's Attention and RotaryEmbedding, and the parts that they are made of.
#include <cmath>
#include <limits>

#include "graft/frontends/onnx/attention_parts.h"
#include "graft/ir/decompose.h"

namespace graft::onnx {

Value SplitHeads(NodeContext& c, Value x, const Dim& heads) {
  Builder& b = c.builder();
  const Dim size = FloorDiv(c.extent(x, 2), heads);
  if (c.rank(x) != 3 || !ProveLessEqual(0, heads, c.solver().ranges()) ||
      !c.solver().AssumeEqual(size * heads, c.extent(x, 2))) {
    b.Fail(InvalidArgument("{} is not [batch, tokens, channels] of {} heads",
                           ToString(c.shape(x)), heads.ToString()));
  }
  return b.Permute(
      b.ReshapeTo(x, {c.extent(x, 0), c.extent(x, 1), heads, size}),
      {0, 2, 1, 3});
}

Value MergeHeads(NodeContext& c, Value x) {
  return c.builder().ReshapeTo(
      c.builder().Permute(x, {0, 2, 1, 3}),
      {c.extent(x, 0), c.extent(x, 2), c.extent(x, 1) * c.extent(x, 3)});
}

Rotation Rotation::At(NodeContext& c, Value positions) const {
  return {c.builder().Add(Gather{}, {cos, positions}),
          c.builder().Add(Gather{}, {sin, positions}), interleaved};
}

// Swapping the two halves of each pair is a view, so this takes three steps,
// and the tables' are shared by all layers.
Value Rotation::Apply(NodeContext& c, Value x) const {
  Builder& b = c.builder();
  const Dim pairs = c.extent(cos, 2);
  const Dim size = c.extent(x, 3);
  if (c.rank(x) != 4 || c.rank(cos) != 3 || c.rank(sin) != 3 ||
      ProveLessEqual(size + 1, pairs * 2, c.solver().ranges())) {
    b.Fail(InvalidArgument("cannot rotate heads {} by angles {}",
                           ToString(c.shape(x)), ToString(c.shape(cos))));
    return {};
  }
  const int64_t within = interleaved ? 4 : 3;
  Shape paired = c.shape(x);
  paired[3] = pairs;
  paired.insert(paired.begin() + within, 2);
  const Value halves =
      b.ReshapeTo(c.Widened(c.Part(x, 3, 0, pairs * 2)), paired);
  const auto spread = [&](Value table) {
    return c.WithAxis(c.WithAxis(b.CastTo(table, c.dtype(halves)), 1), within);
  };
  const Value sines =
      c.Join({b.Apply(Fn::kNeg, {spread(sin)}), spread(sin)}, within);
  const Value straight = c.Apply(Fn::kMul, {halves, spread(cos)});
  const Value crossed = c.Apply(Fn::kMul, {c.Reversed(halves, within), sines});
  const Value turned =
      b.ReshapeTo(b.CastTo(c.Apply(Fn::kAdd, {straight, crossed}), c.dtype(x)),
                  {paired[0], paired[1], paired[2], pairs * 2});
  return size == pairs * 2
             ? turned
             : c.Join({turned, c.Part(x, 3, pairs * 2, size - pairs * 2)}, 3);
}

AttentionCall::AttentionCall(NodeContext& c, Value query, Value key,
                             Value value)
    : c_(c) {
  const Dim batch = c.extent(query, 0);
  const Dim size = c.extent(query, 3);
  const Dim heads = c.extent(key, 1);
  const Dim keys = c.extent(key, 2);
  operands_ = {
      c.Expect(query, {batch, c.extent(query, 1), c.extent(query, 2), size},
               "the query"),
      c.Expect(key, {batch, heads, keys, size}, "the key"),
      c.Expect(value, {batch, heads, keys, c.extent(value, 3)}, "the value")};
}

Shape AttentionCall::ScoreShape() const {
  return {c_.extent(query(), 0), c_.extent(query(), 1), c_.extent(query(), 2),
          c_.extent(operands_[1], 2)};
}

void AttentionCall::Prepend(Value past_key, Value past_value) {
  if (past_key.valid() != past_value.valid()) {
    c_.builder().Fail(
        InvalidArgument("the past key and value must come together"));
  }
  if (!past_key.valid()) return;
  const auto after = [&](Value past, Value now, std::string_view role) {
    const Shape shape = {c_.extent(now, 0), c_.extent(now, 1),
                         c_.extent(past_key, 2), c_.extent(now, 3)};
    return c_.builder().Add(Concat{2}, {c_.Expect(past, shape, role), now});
  };
  key() = after(past_key, key(), "the past key");
  value() = after(past_value, value(), "the past value");
}

void AttentionCall::SetScale(std::optional<double> scale) {
  const Dim size = c_.extent(query(), 3);
  if (scale || size.is_constant()) {
    op_.scale = scale.value_or(1 / std::sqrt(size.offset()));
    return;
  }
  Builder& b = c_.builder();
  const Value wide = c_.Widened(query());
  const Value root =
      b.Apply(Fn::kSqrt, {b.CastTo(b.Add(Size{size}), c_.dtype(wide))});
  operands_[0] = b.CastTo(b.Apply(Fn::kDiv, {wide, root}), c_.dtype(query()));
}

void AttentionCall::AddMask(Value mask) {
  if (!mask.valid()) return;
  while (mask.valid() && c_.rank(mask) < 4) mask = c_.WithAxis(mask, 0);
  const Shape scores = ScoreShape();
  for (int64_t axis = 0; axis < 4; ++axis) {
    if (c_.extent(mask, axis) == scores[axis]) continue;
    mask = c_.FitIfOne(mask, axis);
    if (c_.extent(mask, axis) != 1) mask = c_.Fit(mask, axis, scores[axis]);
  }
  if (c_.dtype(mask) == DType::kBool)
    return AddInput(AttentionInput::kMask, mask);
  if (!IsFloat(c_.dtype(mask))) mask = c_.builder().CastTo(mask, DType::kF32);
  if (Value* bias =
          FindOptional(op_.inputs, AttentionInput::kBias, operands_)) {
    *bias = c_.Apply(Fn::kAdd, {c_.Widened(*bias), c_.Widened(mask)});
  } else {
    AddInput(AttentionInput::kBias, mask);
  }
}

void AttentionCall::AddInput(AttentionInput input, Value value) {
  op_.inputs.push_back(input);
  operands_.push_back(value);
}

Value AttentionCall::Output() { return c_.builder().Add(op_, operands_); }

// These three have the op check its operands before it is decomposed.
Value AttentionCall::Products(double softcap) {
  AttentionCall bare(c_, query(), key(), value());
  bare.op_ = {.scale = op_.scale, .softcap = softcap};
  return bare.Scores();
}

Value AttentionCall::Scores() {
  const DType dtype = c_.dtype(Output());
  return c_.builder().CastTo(AttentionScores(c_.builder(), op_, operands_),
                             dtype);
}

Value AttentionCall::Weights() {
  const DType dtype = c_.dtype(Output());
  return c_.builder().CastTo(AttentionWeights(c_.builder(), op_, operands_),
                             dtype);
}

namespace {

enum AttentionOperand : uint8_t {
  kQuery,
  kKey,
  kValue,
  kMask,
  kPastKey,
  kPastValue,
  kLiveKeys,
};

// From opset 24 on, a mask may be shorter than the keys, and hides the rest.
// One of a symbolic length is taken to be whole unless there are live lengths.
Value WholeMask(NodeContext& c, const Dim& keys) {
  const Value mask = c.input(kMask);
  const Dim given = c.extent(mask, -1);
  const DType dtype = c.dtype(mask);
  if (c.rank(mask) == 0 || c.opset() < 24 || IsInteger(dtype) ||
      ProveLessEqual(keys, given, c.solver().ranges()) ||
      (!given.is_constant() && !c.has(kLiveKeys)))
    return mask;
  const double hidden =
      IsFloat(dtype) ? -std::numeric_limits<double>::infinity() : 0;
  return c.Padded(mask, c.rank(mask) - 1, 0, keys - given,
                  c.builder().Scalar(dtype, hidden));
}

// `first` is how far ONNX's first query is after ours.
absl::Status SetBand(NodeContext& c, Attention& op, const Dim& first) {
  const int64_t left = c.Int("left_window_size", -1);
  const int64_t right =
      c.Flag("is_causal") ? 0 : c.Int("right_window_size", -1);
  if (left < -1 || right < -1) {
    return InvalidArgument("the window sizes {} and {} must be -1 or more",
                           left, right);
  }
  // A bound on the right is a causal mask for a later position.
  constexpr Range kBounded = {0, kMaxSymbolValue};
  op.causal = kBounded.Contains(right);
  const int64_t ahead = op.causal ? right : 0;
  if (kBounded.Contains(left)) op.window = left + 1 + ahead;
  if (op.causal || op.window > 0) op.offset = first + ahead;
  return absl::OkStatus();
}

Result ScoresOutput(NodeContext& c, AttentionCall& call) {
  switch (const int64_t mode = c.Int("qk_matmul_output_mode", 0)) {
    case 0:
      return call.Products(0);
    case 1:
      return call.Products(call.op().softcap);
    case 2:
      return call.Scores();
    case 3:
      return call.Weights();
    default:
      return InvalidArgument("qk_matmul_output_mode is {}, not 0 to 3", mode);
  }
}

Result AttentionOp(NodeContext& c) {
  Builder& b = c.builder();
  const bool merged = c.rank(c.input(kQuery)) == 3;
  const auto heads = [&](size_t input, const char* count) {
    return merged ? SplitHeads(c, c.input(input), c.Int(count, 0))
                  : c.input(input);
  };
  const Value query = heads(kQuery, "q_num_heads");
  const Value key = heads(kKey, "kv_num_heads");
  AttentionCall call(c, query, key, heads(kValue, "kv_num_heads"));
  if (c.has(kLiveKeys) && c.has(kPastKey))
    return InvalidArgument("nonpad_kv_seqlen does not go with a past key");
  // The first query is at the first new key, unless there are live lengths.
  GRAFT_RETURN_IF_ERROR(
      SetBand(c, call.op(),
              c.has(kLiveKeys) ? 0 : c.extent(query, 2) - c.extent(key, 2)));
  call.Prepend(c.input(kPastKey), c.input(kPastValue));
  c.further_outputs() = {call.key(), call.value()};
  call.value() = b.CastTo(call.value(), c.dtype(query));
  call.SetScale(c.Has("scale") ? std::optional(c.Float("scale", 1))
                               : std::nullopt);
  call.op().softcap = std::max(c.Float("softcap", 0), 0.0);
  call.AddMask(WholeMask(c, call.ScoreShape()[3]));
  if (c.has(kLiveKeys)) {
    call.AddInput(
        AttentionInput::kKeyLength,
        c.Expect(c.input(kLiveKeys), {c.extent(query, 0)}, "nonpad_kv_seqlen"));
  }
  const Value output = call.Output();
  if (c.wants(3)) {
    GRAFT_ASSIGN_OR_RETURN(c.further_outputs().emplace_back(),
                           ScoresOutput(c, call));
  }
  return merged ? MergeHeads(c, output) : output;
}

// `rotation` is for the rows of `x`, which may have its heads merged.
Value Rotate(NodeContext& c, Rotation rotation, const Dim& heads) {
  const bool merged = c.rank(c.input(0)) == 3;
  const Value x = merged ? SplitHeads(c, c.input(0), heads) : c.input(0);
  const int64_t given = c.Int("rotary_embedding_dim", 0);
  const Dim pairs = FloorDiv(given != 0 ? given : c.extent(x, 3), 2);
  for (Value* table : {&rotation.cos, &rotation.sin}) {
    // ONNX Runtime takes a table that is wider than the rotated channels.
    *table = c.extent(*table, 2).is_constant() && pairs.is_constant()
                 ? c.Part(*table, 2, 0, pairs)
                 : c.Fit(*table, 2, pairs);
  }
  const Value turned = rotation.Apply(c, x);
  return merged ? MergeHeads(c, turned) : turned;
}

Result RotaryEmbedding(NodeContext& c) {
  const Rotation tables{c.input(1), c.input(2), c.Flag("interleaved")};
  return Rotate(c, c.has(3) ? tables.At(c, c.input(3)) : tables,
                c.Int("num_heads", 0));
}

// `rows` are from the tables that are the node's last two inputs.
Result RotateAsMicrosoft(NodeContext& c, const Rotation& rows) {
  if (c.Float("scale", 1) != 1)
    return Unimplemented("a scale other than 1 is not supported");
  return Rotate(c, rows,
                c.Flag("num_heads") ? c.Int("num_heads", 0)
                                    : FloorDiv(c.extent(c.input(0), 2),
                                               c.extent(c.input(2), 1) * 2));
}

Result MicrosoftRotaryEmbedding(NodeContext& c) {
  GRAFT_RETURN_IF_ERROR(
      c.AllowOnly({"interleaved", "is_packed_batching", "num_heads",
                   "rotary_embedding_dim", "scale"},
                  4));
  const Value x = c.input(0);
  Value positions = c.input(1);
  if (c.rank(positions) < 2) {
    Builder& b = c.builder();
    positions = b.Apply(Fn::kAdd, {b.ReshapeTo(positions, {}),
                                   c.Coordinate({1, c.extent(x, -2)}, 1)});
  }
  const Rotation tables{c.input(2), c.input(3), c.Flag("interleaved")};
  return RotateAsMicrosoft(c, tables.At(c, positions));
}

// Each pair of channels takes one of three positions: time, height or width.
Result MultimodalRotaryEmbedding(NodeContext& c) {
  constexpr int64_t kStreams = 3;
  GRAFT_RETURN_IF_ERROR(c.AllowOnly(
      {"interleaved", "is_packed_batching", "mrope_layout", "mrope_section",
       "num_heads", "rotary_embedding_dim", "scale"},
      4));
  GRAFT_ASSIGN_OR_RETURN(const Extents sections, c.Ints(4, "mrope_section"));
  if (std::ssize(sections) != kStreams || c.rank(c.input(1)) != 3 ||
      !std::ranges::all_of(sections,
                           [](int64_t n) { return Range{}.Contains(n); }))
    return InvalidArgument("it needs three sections, and positions of rank 3");
  Builder& b = c.builder();
  const Rotation tables{c.input(2), c.input(3), c.Flag("interleaved")};
  const auto of_stream = [&](int64_t stream) {
    return tables.At(
        c, b.ReshapeTo(c.Part(c.input(1), 0, stream, 1),
                       {c.extent(c.input(1), 1), c.extent(c.input(1), 2)}));
  };
  const Value pair = b.Add(Iota{c.extent(tables.cos, 1)});
  const auto compare = [&](Fn fn, Value x, int64_t number) {
    return b.Apply(fn, x, static_cast<double>(number));
  };
  Rotation rows = of_stream(0);
  for (int64_t stream = 1, first = sections[0]; stream < kStreams;
       first += sections[stream++]) {
    const Value own =
        c.Flag("mrope_layout")
            ? b.Apply(
                  Fn::kAnd,
                  {compare(Fn::kEq, compare(Fn::kRem, pair, kStreams), stream),
                   compare(Fn::kLt, pair, kStreams * sections[stream])})
            : compare(Fn::kGe, pair, first);
    const Rotation other = of_stream(stream);
    rows.cos = b.Apply(Fn::kSelect, {own, other.cos, rows.cos});
    rows.sin = b.Apply(Fn::kSelect, {own, other.sin, rows.sin});
  }
  return RotateAsMicrosoft(c, rows);
}

}  // namespace

Lowerings AttentionLowerings() {
  return {
      {"Attention", {3, AttentionOp}},
      {"RotaryEmbedding", {3, RotaryEmbedding}},
      {"com.microsoft.MRotaryEmbedding", {4, MultimodalRotaryEmbedding}},
      {"com.microsoft.RotaryEmbedding", {4, MicrosoftRotaryEmbedding}},
  };
}

}  // namespace graft::onnx

// ONNX Runtime's packing mode, where a batch is its tokens without padding.
// `offsets` is [batch, length]: the place of each token in the padded batch,
// and then the places of the padding.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

Formula Flat(const Formula& x) { return x.Reshaped({ElementCount(x.shape())}); }

// The inverse of a permutation.
Formula Inverted(NodeContext& c, const Formula& order) {
  const Formula all = Formula::Count(c, order.extent(0));
  return all.Like(c.builder().Add(Scatter{0}, {all, order, all}));
}

// With zeros for the padding. An omitted input stays so.
Value Restored(NodeContext& c, Value tokens, Value offsets) {
  if (!tokens.valid()) return tokens;
  const Formula order = Flat({c, offsets});
  return Formula(c, tokens)
      .Resized(0, order.extent(0))
      .At(0, Inverted(c, order).Reshaped(c.shape(offsets)));
}

Value Packed(const Formula& padded, Value offsets, const Dim& count) {
  return padded
      .Reshaped({padded.extent(0) * padded.extent(1), padded.extent(2)})
      .At(0, Flat(padded.Like(offsets)).Part(0, 0, count));
}

Result RemovePadding(NodeContext& c) {
  Builder& b = c.builder();
  const Formula x = Formula::Input(c, 0);
  const Shape batch = {x.extent(0), x.extent(1)};
  const Formula lengths(c,
                        c.Expect(c.input(1), {batch[0]}, "the token counts"));
  const Formula sums = lengths.Like(
      c.Padded(b.Add(CumSum{0}, {lengths}), 0, 1, 0, lengths.Like(0)));
  const Formula total = sums.Entry(0, batch[0]).As(DType::kI64);
  const auto column = [&](int64_t first) {
    return sums.Part(0, first, batch[0])
        .Reshaped({batch[0], 1})
        .As(DType::kI64);
  };
  const Formula position = Formula::Along(c, batch, 1);
  const Formula place = Formula::Along(c, batch, 0) * batch[1] + position;
  const Formula token = column(0) + position;
  const Formula rank = token.If(token < column(1), total + place - column(1));
  const Value offsets = Inverted(c, Flat(rank)).Reshaped(batch).As(DType::kI32);
  c.further_outputs() = {offsets, sums,
                         c.Reduced(lengths, Reduction::kMax, {0})};
  GRAFT_ASSIGN_OR_RETURN(const Dim count, c.Measure(total));
  return Packed(x, offsets, count);
}

// After its `inputs`, a packed op has the offsets, the summed lengths and the
// bias. The padded op takes `inputs`, the lengths, `skipped` others, and the
// bias.
Result AttendPadded(NodeContext& c, const std::string& type,
                    std::vector<Value> inputs, size_t skipped) {
  const Value offsets = c.input(inputs.size());
  const Formula sums = Formula::Input(c, inputs.size() + 1);
  const Value bias = c.input(inputs.size() + 2);
  if (!offsets.valid() || !sums.valid())
    return InvalidArgument("needs token_offset and cumulative_sequence_length");
  const Dim batch = c.extent(offsets, 0);
  inputs.push_back(sums.Part(0, 1, batch) - sums.Part(0, 0, batch));
  inputs.resize(inputs.size() + skipped);
  inputs.push_back(bias);
  return Packed({c, LowerAs(c, type, inputs)}, offsets,
                c.extent(c.input(0), 0));
}

Result PackedAttention(NodeContext& c) {
  return AttendPadded(
      c, "com.microsoft.Attention",
      {Restored(c, c.input(0), c.input(3)), c.input(1), c.input(2)}, 1);
}

Result PackedMultiHeadAttention(NodeContext& c) {
  const auto restored = [&](size_t i) {
    return Restored(c, c.input(i), c.input(4));
  };
  return AttendPadded(c, "com.microsoft.MultiHeadAttention",
                      {restored(0), restored(1), restored(2), c.input(3)}, 0);
}

}  // namespace

Lowerings PackedLowerings() {
  return {
      {"com.microsoft.PackedAttention", {5, PackedAttention}},
      {"com.microsoft.PackedMultiHeadAttention", {1, PackedMultiHeadAttention}},
      {"com.microsoft.RemovePadding", {2, RemovePadding}},
      {"com.microsoft.RestorePadding",
       {2, [](NodeContext& c) { return Restored(c, c.input(0), c.input(1)); }}},
  };
}

}  // namespace graft::onnx

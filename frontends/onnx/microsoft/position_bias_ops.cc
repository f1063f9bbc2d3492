// ONNX Runtime's ops that make a bias for attention from relative positions.
#include <cmath>

#include "graft/frontends/onnx/attention_parts.h"
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

// T5's: half of the buckets hold one distance each, and the others ever more.
Formula Bucket(NodeContext& c, const Formula& distance, int64_t buckets) {
  const int64_t half = buckets / 2;
  const auto exact = static_cast<double>(half);
  const double range =
      std::log(static_cast<double>(c.Int("max_distance", 0)) / exact);
  // A distance on the edge of a bucket belongs to it, however the logs round.
  constexpr double kSlack = 1e-9;
  const Formula far = (distance.As(DType::kF64) / exact).Apply(Fn::kLog) /
                          range * Dim(buckets - half) +
                      (exact + kSlack);
  return distance.If(distance < exact,
                     far.As(DType::kI64).Apply(Fn::kMin, Dim(buckets - 1)));
}

Result RelativePositionBias(NodeContext& c) {
  const std::optional<Extents> table = ConstantExtents(c.shape(c.input(0)));
  const bool both_ways = c.Flag("is_bidirectional");
  const int64_t buckets =
      table && table->size() == 2 ? table->front() / (both_ways ? 2 : 1) : 0;
  if (buckets < 2 || c.Int("max_distance", 0) <= buckets / 2) {
    return InvalidArgument("the table {} does not fit a max_distance of {}",
                           ToString(c.shape(c.input(0))),
                           c.Int("max_distance", 0));
  }
  GRAFT_ASSIGN_OR_RETURN(const Dim queries, c.OneSize(1, Signs::kNotNegative));
  GRAFT_ASSIGN_OR_RETURN(const Dim keys, c.OneSize(2, Signs::kNotNegative));
  // Each offset of a key from a query, once.
  const Formula ahead = Formula::Count(c, queries + keys) - queries;
  const Formula bucket =
      both_ways ? Bucket(c, ahead.Apply(Fn::kAbs), buckets) +
                      (ahead > 0).As(DType::kI64) * Dim(buckets)
                : Bucket(c, (0 - ahead).Apply(Fn::kMax, 0), buckets);
  // The table's elements lie head by head, though its shape says otherwise.
  const Shape pairs = {queries, keys};
  return Formula::Input(c, 0)
      .Reshaped({1, table->back(), table->front()})
      .At(2, bucket)
      .At(2,
          Formula::Along(c, pairs, 1) - Formula::Along(c, pairs, 0) + queries);
}

// WavLM's, where each query scales its row of the bias.
Result GatedRelativePositionBias(NodeContext& c) {
  enum : uint8_t {
    kQuery,
    kQueryBias,
    kPositions,
    kWeights,
    kBias,
    kGain,
    kOffsets
  };
  const auto wide = [&](size_t i) { return Formula::WideInput(c, i); };
  Value query = wide(kQuery) + wide(kQueryBias);
  if (c.has(kOffsets))
    query =
        LowerAs(c, "com.microsoft.RestorePadding", {query, c.input(kOffsets)});
  const Formula logits = Formula(c, SplitHeads(c, query, c.Int("num_heads", 0)))
                             .Times(wide(kWeights)) +
                         wide(kBias);
  const Formula gates =
      logits
          .Reshaped({logits.extent(0), logits.extent(1), logits.extent(2), 2,
                     FloorDiv(logits.extent(3), 2)})
          .Summed(4)
          .Apply(Fn::kSigmoid);
  const Formula gain =
      gates.Part(3, 0, 1) * (gates.Part(3, 1, 1) * wide(kGain) - 1) + 2;
  return (gain * wide(kPositions)).As(c.dtype(c.input(kQuery)));
}

}  // namespace

Lowerings PositionBiasLowerings() {
  return {
      {"com.microsoft.GatedRelativePositionBias",
       {6, GatedRelativePositionBias}},
      {"com.microsoft.RelativePositionBias", {3, RelativePositionBias}},
  };
}

}  // namespace graft::onnx

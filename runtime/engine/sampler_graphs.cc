#include "graft/runtime/engine/sampler_graphs.h"

#include <limits>

#include "graft/ir/support/arithmetic.h"
#include "graft/runtime/engine.h"

namespace graft::engine {
namespace {

class RowsBuilder : public ParcelBuilder {
 public:
  explicit RowsBuilder(const Type& logits)
      : most_rows_(logits.shape[0].offset()),
        vocabulary_(logits.shape[1].offset()),
        chosen_(Field(kChosenRows, {DType::kI32, {rows_}})),
        picked_(PlacedInput("picked", {DType::kI64, {most_rows_}},
                            {kPickedBuffer})),
        logits_(CastTo(
            Add(Gather{0},
                {PlacedInput("logits", logits, {kLogitsBuffer}), chosen_}),
            DType::kF32)) {}

  absl::StatusOr<PlacedGraph> AdjustedPick() {
    const Value first = Add(Gather{0}, {picked_, chosen_});
    const Value tokens = Apply(Fn::kSelect, {Apply(Fn::kLt, first, 0), first,
                                             Pick({}, Masked(Edited()))});
    PlacedOutput("next_tokens", Add(Scatter{0}, {picked_, chosen_, tokens}),
                 {kPickedBuffer});
    return FinishPlaced({{kChosenRows, {1, most_rows_}},
                         {kEditsSymbol, {1, most_rows_ * vocabulary_}},
                         {kMasksSymbol, {1, most_rows_ + 1}}});
  }

  absl::StatusOr<PlacedGraph> Scoring(Parcel& scores) {
    const Value greatest = Add(Reduce{Reduction::kMax, 1}, {logits_});
    const Value total =
        Add(Reduce{Reduction::kSum, 1},
            {Apply(Fn::kExp, {Apply(Fn::kSub, {logits_, greatest})})});
    const auto give = [&](const char* name, Value value) {
      PlacedOutput(name, value, scores.Add(kScoresBuffer, name, type(value)));
    };
    const auto logprobs = [&](Value tokens) {
      const Value own =
          Add(Gather{0},
              {logits_, ReshapeTo(Add(Iota{rows_}), {rows_, 1}), tokens});
      return Apply(Fn::kSub, {Apply(Fn::kSub, {own, greatest}),
                              Apply(Fn::kLog, {total})});
    };
    const Value tokens = Apply(Fn::kMax, Add(Gather{0}, {picked_, chosen_}), 0);
    give(kLogprobsField, logprobs(ReshapeTo(tokens, {rows_, 1})));
    const Value top = Add(TopK{1, Dim::Symbol(kTopSymbol)}, {logits_});
    give(kTopField, top);
    give(kTopLogprobsField, logprobs(top));
    return FinishPlaced(
        {{kChosenRows, {1, most_rows_}},
         {kTopSymbol, {1, std::min(kMaxTopTokens, vocabulary_)}}});
  }

 private:
  Value Edited() {
    const Dim edits = Dim::Symbol(kEditsSymbol);
    const Value places = Field(kPlacesField, {DType::kI64, {edits}});
    const Value penalties = Field(kPenaltiesField, {DType::kF32, {edits}});
    const Value addends = Field(kAddendsField, {DType::kF32, {edits}});
    const Value all = ReshapeTo(logits_, {rows_ * vocabulary_});
    const Value own = Add(Gather{0}, {all, places});
    const Value penalised = Apply(
        Fn::kSelect, {Apply(Fn::kLt, own, 0), Apply(Fn::kMul, {own, penalties}),
                      Apply(Fn::kDiv, {own, penalties})});
    return ReshapeTo(
        Add(Scatter{0}, {all, places, Apply(Fn::kAdd, {penalised, addends})}),
        {rows_, vocabulary_});
  }

  Value Masked(Value logits) {
    const Value masks = Field(
        kMasksField,
        {DType::kI32, {Dim::Symbol(kMasksSymbol), CeilDiv(vocabulary_, 32)}});
    const Value mask_of = Field(kMaskOfField, {DType::kI32, {rows_}});
    const Value tokens = CastTo(Add(Iota{vocabulary_}), DType::kI32);
    const Value words = Add(Gather{0}, {masks, ReshapeTo(mask_of, {rows_, 1}),
                                        Apply(Fn::kShr, tokens, 5)});
    const Value bits =
        Apply(Fn::kBitAnd,
              Apply(Fn::kShr, {words, Apply(Fn::kBitAnd, tokens, 31)}), 1);
    return Apply(
        Fn::kSelect,
        {Apply(Fn::kEq, bits, 1), logits,
         Scalar(DType::kF32, -std::numeric_limits<double>::infinity())});
  }

  const Dim rows_ = Dim::Symbol(kChosenRows);
  const int64_t most_rows_;
  const int64_t vocabulary_;
  const Value chosen_;
  const Value picked_;
  const Value logits_;  // Of the chosen rows, in f32.
};

}  // namespace

absl::StatusOr<PlacedGraph> MakeAdjustedPick(const Type& logits) {
  return RowsBuilder(logits).AdjustedPick();
}

absl::StatusOr<PlacedGraph> MakeScoring(const Type& logits, Parcel& scores) {
  return RowsBuilder(logits).Scoring(scores);
}

}  // namespace graft::engine

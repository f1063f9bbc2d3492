#include "graft/runtime/decode/pick_graph.h"

#include <limits>

#include "graft/runtime/decode/placing_builder.h"

namespace graft {
namespace {

class PickBuilder : public PlacingBuilder {
 public:
  explicit PickBuilder(StepGraph& step) : PlacingBuilder(step), step_(step) {}

  Value Pick(Value logits, const Sample& op) {
    using sampling::Settings;
    return Add(
        op,
        {Barred(ReshapeTo(logits, step_.buffers[StepGraph::kLogits].shape)),
         Setting("temperature", DType::kF32, offsetof(Settings, temperature)),
         Setting("top_p", DType::kF32, offsetof(Settings, top_p)),
         Setting("top_k", DType::kI64, offsetof(Settings, top_k)),
         Setting("seed", DType::kI64, offsetof(Settings, seed)),
         Setting("draw", DType::kI64, offsetof(Settings, draw)),
         Setting("min_p", DType::kF32, offsetof(Settings, min_p))},
        "next_tokens");
  }

  void PickFirst(Value logits) {
    Give(Pick(logits, {column_, step_.may_overflow}));
  }

  // In f32, as transformers does.
  void PickAgain() {
    const Value logits =
        CastTo(WholeInput("last_logits", StepGraph::kLogits), DType::kF32);
    const Value seen = WholeInput("seen", StepGraph::kSeen);
    const Value penalty = WholeInput("penalty", StepGraph::kPenalty);
    const Value first =
        PlacedInput("first_pick", {DType::kI64, {step_.batch()}},
                    {StepGraph::kTokens, column_ * step_.batch()});
    const Value penalised =
        Apply(Fn::kSelect,
              {Apply(Fn::kLt, logits, 0), Apply(Fn::kMul, {logits, penalty}),
               Apply(Fn::kDiv, {logits, penalty})});
    const Value tokens =
        Pick(Apply(Fn::kSelect, {seen, penalised, logits}), {column_});
    Give(Apply(Fn::kSelect, {Apply(Fn::kLt, first, 0), first, tokens}));
    const Value picked = Apply(
        Fn::kEq,
        {Add(Iota{step_.vocabulary()}), ReshapeTo(tokens, {step_.batch(), 1})});
    PlacedOutput("now_seen", Apply(Fn::kOr, {seen, picked}),
                 {StepGraph::kSeen});
  }

 private:
  void Give(Value tokens) {
    PlacedOutput("next_tokens", tokens,
                 {StepGraph::kNextTokens, column_ * step_.batch()});
  }

  Value Barred(Value logits) {
    const Type& bars = step_.buffers[StepGraph::kBars];
    if (bars.rank() == 0) return logits;
    const Value allowed =
        Apply(Fn::kLe, {WholeInput("bars", StepGraph::kBars),
                        CastTo(Add(Size{column_}), bars.dtype)});
    return Apply(
        Fn::kSelect,
        {allowed, logits,
         Scalar(type(logits).dtype, -std::numeric_limits<double>::infinity())});
  }

  const StepGraph& step_;
  const Dim column_ = Dim::Symbol(kPastSymbol) + Dim::Symbol(kNewSymbol);
};

}  // namespace

absl::Status AddPick(StepGraph& step) {
  PickBuilder b(step);
  b.PickFirst(b.Resume()[0]);
  return b.FinishStep(step.graph.symbols);
}

absl::StatusOr<StepGraph> MakePickGraph(const StepGraph& step) {
  StepGraph pick{.buffers = step.buffers, .may_overflow = step.may_overflow};
  PickBuilder b(pick);
  b.PickFirst(b.WholeInput("last_logits", StepGraph::kLogits));
  GRAFT_RETURN_IF_ERROR(b.FinishStep(step.graph.symbols));
  return pick;
}

absl::StatusOr<StepGraph> MakePenalisedPickGraph(const StepGraph& step) {
  StepGraph pick{.buffers = step.buffers, .layout = {.live = {kPastSymbol}}};
  pick.buffers[StepGraph::kSeen] = {DType::kBool,
                                    step.buffers[StepGraph::kLogits].shape};
  pick.buffers[StepGraph::kPenalty] = {DType::kF32, {1}};
  PickBuilder b(pick);
  b.PickAgain();
  GRAFT_RETURN_IF_ERROR(b.FinishStep(step.graph.symbols));
  return pick;
}

}  // namespace graft

#include "graft/runtime/decode/placed_plan.h"

#include "graft/ir/builder.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

enum class Direction : uint8_t { kToSlots, kFromSlots };

// Makes room in the slots, and a plan that copies between them and `places`.
absl::StatusOr<std::unique_ptr<Plan>> PlanCopies(
    StageContext& context, std::span<const Type> types, const Slots& slots,
    const std::vector<Placement>& places, std::vector<Buffer> buffers,
    Direction direction) {
  Builder b;
  std::vector<Value> values;
  LoweringOptions layout{.inputs = places};
  for (size_t i = 0; i < types.size(); ++i) {
    GRAFT_RETURN_IF_ERROR(
        slots[i]->Reserve(context.device, types[i], context.symbols));
    values.push_back(b.Input(std::to_string(i), types[i]));
    layout.outputs.push_back({static_cast<int>(buffers.size())});
    buffers.push_back(slots[i]->buffer);
  }
  if (direction == Direction::kFromSlots)
    std::swap(layout.inputs, layout.outputs);
  GRAFT_ASSIGN_OR_RETURN(Region copies, b.FinishRegion(values));
  return Plan::Create({AsGraph(std::move(copies), context.symbols)}, layout,
                      std::move(buffers), context.device);
}

}  // namespace

absl::StatusOr<std::unique_ptr<PlacedPlan>> PlacedPlan::Create(
    const Pipeline& pipeline, const Graph& graph, const Phase& phase,
    const LoweringOptions& layout, const std::vector<Buffer>& buffers,
    Device& device) {
  for (const Node& node : graph.body.nodes) {
    if (SymbolsOf(node).contains(kDrawSymbol)) {
      return Unimplemented(
          "{} draws random numbers, which a decoder's graph may not; export "
          "the model in evaluation mode",
          node.ToString());
    }
  }
  std::unique_ptr<PlacedPlan> placed(new PlacedPlan(device));
  if (IsStraight(graph.body)) {
    GRAFT_ASSIGN_OR_RETURN(const Specialised planned,
                           pipeline.Specialise(graph, phase));
    GRAFT_ASSIGN_OR_RETURN(placed->plan_,
                           Plan::Create(planned, layout, buffers, device));
    return placed;
  }
  // Stages are planned as they come, when the observer may be gone.
  Pipeline later = pipeline;
  later.observer = nullptr;
  placed->context_.specialise = [later, name = phase.name](
                                    const Graph& stage,
                                    const SymbolRanges& ranges) {
    return later.Specialise(stage, {name, ranges});
  };
  placed->context_.symbols = RangesIn(graph, phase);
  GRAFT_RETURN_IF_ERROR(placed->OpenStages(graph, layout, buffers));
  return placed;
}

absl::Status PlacedPlan::OpenStages(const Graph& graph,
                                    const LoweringOptions& layout,
                                    const std::vector<Buffer>& buffers) {
  const Region& body = graph.body;
  for (const std::vector<Value>& edge : {body.parameters(), body.results}) {
    for (const Type& type : body.types(edge)) {
      for (const Dim& extent : type.shape)
        context_.bounded.merge(extent.Symbols());
    }
  }
  input_types_ = body.types(body.parameters());
  inputs_ = NewSlots(input_types_);
  const std::vector<Type> output_types = body.types(body.results);
  const Slots outputs = NewSlots(output_types);
  GRAFT_ASSIGN_OR_RETURN(
      gather_, PlanCopies(context_, input_types_, inputs_, layout.inputs,
                          buffers, Direction::kToSlots));
  GRAFT_ASSIGN_OR_RETURN(
      plan_, PlanCopies(context_, output_types, outputs, layout.outputs,
                        buffers, Direction::kFromSlots));
  GRAFT_ASSIGN_OR_RETURN(region_,
                         RegionPlan::Create(context_, graph, inputs_, outputs));
  return absl::OkStatus();
}

absl::Status PlacedPlan::RunStages(SymbolValues sizes) {
  GRAFT_RETURN_IF_ERROR(gather_->Launch(sizes));
  for (size_t i = 0; i < inputs_.size(); ++i) {
    inputs_[i]->shape.clear();
    for (const Dim& extent : input_types_[i].shape)
      inputs_[i]->shape.push_back(extent.Evaluate(sizes).value_or(0));
  }
  return region_->Run(sizes);
}

absl::Status PlacedPlan::Launch(const SymbolValues& sizes) {
  if (in_stages()) {
    const absl::Status ran = CatchInterrupt([&] { return RunStages(sizes); });
    // A fault comes before what it has led to.
    GRAFT_RETURN_IF_ERROR(context_.Wait());
    GRAFT_RETURN_IF_ERROR(ran);
  }
  return plan_->Launch(sizes);
}

absl::Status PlacedPlan::Wait() { return plan_->Wait(); }

int PlacedPlan::fused_sites() const {
  int count = plan_->fused_sites();
  for (const StagePlan* stage : context_.stages)
    count += stage->plan() != nullptr ? stage->plan()->fused_sites() : 0;
  return count;
}

}  // namespace graft

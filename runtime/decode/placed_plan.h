// One phase of a graph whose inputs and outputs lie in a decoder's buffers.
#pragma once

#include "graft/runtime/region_plan.h"

namespace graft {

// A straight graph has one plan. One with control ops runs in stages, as in a
// session, on dense copies of its inputs and outputs.
class PlacedPlan {
 public:
  // `graph` has been through `pipeline.Optimise`. The device must outlive it.
  static absl::StatusOr<std::unique_ptr<PlacedPlan>> Create(
      const Pipeline& pipeline, const Graph& graph, const Phase& phase,
      const LoweringOptions& layout, const std::vector<Buffer>& buffers,
      Device& device);

  absl::Status Launch(const SymbolValues& sizes);
  absl::Status Wait();

  // The one plan; in stages, the one that puts the outputs in their places.
  Plan& plan() const { return *plan_; }
  bool in_stages() const { return region_ != nullptr; }
  // Of the stages that have been planned.
  int fused_sites() const;

 private:
  explicit PlacedPlan(Device& device) : context_{device} {}

  absl::Status OpenStages(const Graph& graph, const LoweringOptions& layout,
                          const std::vector<Buffer>& buffers);
  absl::Status RunStages(SymbolValues sizes);

  std::unique_ptr<Plan> plan_;
  StageContext context_;
  std::vector<Type> input_types_;
  Slots inputs_;
  std::unique_ptr<Plan> gather_;  // Fills those.
  std::unique_ptr<RegionPlan> region_;
};

}  // namespace graft

// Compiles a step's graph.
#pragma once

#include "graft/runtime/decode/placed_plan.h"
#include "graft/runtime/decode/step_graph.h"
#include "graft/runtime/decoder.h"

namespace graft {

struct StepPlans {
  std::unique_ptr<PlacedPlan> prompt;  // Null if `decode` can run every part.
  std::unique_ptr<PlacedPlan> decode;  // It also picks the next tokens.
  std::vector<Remark> remarks;
  // For a model with a graph for a sequence's first call, of up to so many
  // columns. Like a model without a cache, it counts all but the last as past.
  std::unique_ptr<PlacedPlan> opening;
  int64_t opening_columns = 0;
  int64_t chunk = 1;  // The most columns that a launch adds.
};

// For parts of a prompt of up to `chunk` columns. `buffers` are the step's.
absl::StatusOr<StepPlans> MakeStepPlans(StepGraph step, int64_t chunk,
                                        const DecoderOptions& options,
                                        const std::vector<Buffer>& buffers,
                                        Device& device);

// For a step that UnrollStep has made.
absl::Status AddPromptPlan(StepGraph step, int64_t chunk,
                           const DecoderOptions& options,
                           const std::vector<Buffer>& buffers, Device& device,
                           StepPlans& plans);

absl::StatusOr<std::unique_ptr<PlacedPlan>> MakeOpeningPlan(
    StepGraph step, int64_t columns, const DecoderOptions& options,
    const std::vector<Buffer>& buffers, Device& device);

// For a graph that only picks.
absl::StatusOr<std::unique_ptr<Plan>> MakePickPlan(
    const StepGraph& pick, const std::vector<Buffer>& buffers, Device& device);

}  // namespace graft

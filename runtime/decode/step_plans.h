// Compiles a step's graph. Nothing else in the decoder runs passes or plans.
#pragma once

#include "graft/runtime/decode/step_graph.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/plan.h"

namespace graft {

struct StepPlans {
  std::unique_ptr<Plan> prompt;  // Null if `decode` can run every part.
  std::unique_ptr<Plan> decode;  // It also picks the next tokens.
  std::vector<Remark> remarks;
};

// For parts of a prompt of up to `chunk` columns. `buffers` are the step's.
absl::StatusOr<StepPlans> MakeStepPlans(StepGraph step, int64_t chunk,
                                        const DecoderOptions& options,
                                        const std::vector<Buffer>& buffers,
                                        Device& device);

// Picks the next tokens from the logits that a prompt leaves.
absl::StatusOr<std::unique_ptr<Plan>> MakePickPlan(
    const StepGraph& step, const std::vector<Buffer>& buffers, Device& device);

}  // namespace graft

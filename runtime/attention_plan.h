// A direct call that is planned once, and then launched for every layer on the
// caller's stream and buffers.
#pragma once

#include <memory>
#include <string>

#include "graft/runtime/dense_attention.h"

namespace graft {

// `Arguments` is FlashArguments, VarlenArguments, LinearArguments or
// BackwardArguments. Copies are cheap. Threads may share a plan if each has its
// own stream and workspace.
template <class Arguments>
class AttentionPlan {
 public:
  // Checks the arguments, then chooses the kernel and loads it. It neither
  // reads the tensors nor needs them to last. The device must outlive the plan.
  static absl::StatusOr<AttentionPlan> Create(Device& device,
                                              const Arguments& arguments);

  // The one that runs, which is the next cheapest if the first choice refuses.
  const std::string& kernel() const;
  int64_t workspace_bytes() const;

  // The call, without compiling anything or taking device memory. The arguments
  // must be those of the plan but for their addresses, and each address must be
  // aligned as well as it was then, up to 16 bytes.
  absl::Status Launch(const Arguments& arguments,
                      const CallContext& context) const;

 private:
  struct State;

  explicit AttentionPlan(std::shared_ptr<const State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

template <class Arguments>
absl::StatusOr<AttentionPlan<Arguments>> PlanAttention(
    Device& device, const Arguments& arguments) {
  return AttentionPlan<Arguments>::Create(device, arguments);
}

}  // namespace graft

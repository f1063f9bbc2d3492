// The gradients of attention over a whole prompt.
#pragma once

#include "graft/bench/harness.h"

namespace graft::bench {

class Backward {
 public:
  // Runs the forward calls.
  static absl::StatusOr<Backward> Create(Harness& harness,
                                         const PromptShape& shape);

  // The kernel that runs a call which names this one, or none.
  absl::StatusOr<std::string> KernelOf(std::string_view kernel) const {
    return harness_->KernelOf(Arguments(0, kernel));
  }
  // An error if the kernel does not admit the shape.
  absl::StatusOr<cuda::Launches> Tune(std::string_view kernel,
                                      const cuda::BackwardTuning& tuning) const;

  // Each checks its result first. The first is the public call.
  absl::StatusOr<CallTimes> TimeCall(std::string_view kernel);
  absl::StatusOr<CallTimes> Time(const cuda::Launches& launches);

 private:
  Backward(Harness& harness, const PromptShape& shape);

  // A kernel that is named may vary its bits.
  BackwardArguments Arguments(int64_t turn, std::string_view kernel = "") const;
  absl::StatusOr<CallTimes> CheckAndTime(
      std::string_view kernel,
      const std::function<absl::Status(const BackwardArguments&)>& run);
  absl::Status RunForward();
  absl::Status PrepareCheck();
  absl::StatusOr<Tensor> LastHead(const TensorRef& tensor) const;

  Harness* harness_;
  PromptShape shape_;
  Rotation tensors_;
  Buffer log_sum_exps_;
  // An output gradient that is zero but for some queries of the last head, and
  // that head's gradients under it, which are few enough to find in fp64.
  Buffer sparse_;
  std::vector<reference::Array> expected_;
};

}  // namespace graft::bench

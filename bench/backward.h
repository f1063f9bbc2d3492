// The gradients of attention over a whole prompt.
#pragma once

#include "graft/backends/cuda/backward/backward.h"
#include "graft/bench/harness.h"
#include "graft/bench/suites.h"
#include "graft/runtime/dense_attention.h"

namespace graft::bench {

class Backward {
 public:
  // Runs the forward calls.
  static absl::StatusOr<Backward> Create(Harness& harness,
                                         const PromptShape& shape);

  // The kernel that a direct call takes by default.
  absl::StatusOr<std::string> Routed() const;

  // An error if the kernel does not admit the shape.
  absl::StatusOr<cuda::BackwardPlan> Plan(
      std::string_view kernel, const cuda::BackwardTuning& tuning = {}) const;
  // It checks the result first.
  absl::StatusOr<double> Time(const cuda::BackwardPlan& plan);

 private:
  Backward(Harness& harness, const PromptShape& shape);

  BackwardArguments Arguments(int64_t turn) const;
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

// Attention over a whole prompt: flash, linear, and in three stages.
#pragma once

#include "graft/backends/cuda/dense.h"
#include "graft/backends/cuda/linear/linear.h"
#include "graft/bench/harness.h"
#include "graft/bench/suites.h"
#include "graft/passes/gate.h"

namespace graft::bench {

Attention OptionsOf(const PromptShape& shape);

class Prompt {
 public:
  static absl::StatusOr<Prompt> Create(Harness& harness,
                                       const PromptShape& shape);

  // The kernel that the pass chooses for these fixed sizes, and all that admit
  // them.
  std::string Routed() const;
  std::vector<std::string> Admitted() const;

  cuda::DensePlan Plan(std::string_view kernel,
                       const cuda::FlashTuning& tuning = {}) const;
  cuda::LinearPlan PlanLinear(std::string_view kernel,
                              const cuda::LinearTuning& tuning = {}) const;

  // Each checks its result first.
  absl::StatusOr<double> Time(const cuda::DensePlan& plan);
  absl::StatusOr<double> Time(const cuda::LinearPlan& plan);
  // Scores, softmax and values, as arm 0 runs them.
  absl::StatusOr<double> TimeThreeStages();
  // Of the queries, keys, values and output.
  absl::StatusOr<double> TimeRead();

 private:
  // Some queries of the last head, and their answers.
  struct Sample {
    int64_t first = 0;
    reference::Array expected;
  };

  Prompt(Harness& harness, const PromptShape& shape);

  // Query, key, value and output.
  std::array<TensorRef, 4> Tensors(int64_t turn) const;
  attention::Call FlashCall(int64_t turn) const;
  attention::LinearCall LinearCall(int64_t turn) const;
  AttentionProblem Problem() const;
  absl::Status AddSample(int64_t first, int64_t count);
  absl::StatusOr<double> CheckAndTime(
      int64_t turns, const std::function<absl::Status(int64_t)>& call);

  Harness* harness_;
  PromptShape shape_;
  Attention op_;
  Rotation tensors_;
  std::vector<Sample> samples_;
};

}  // namespace graft::bench

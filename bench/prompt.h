// Attention over a whole prompt: flash, linear, and in three stages.
#pragma once

#include "graft/bench/harness.h"

namespace graft::bench {

Attention OptionsOf(const PromptShape& shape);

class Prompt {
 public:
  static absl::StatusOr<Prompt> Create(Harness& harness,
                                       const PromptShape& shape);

  // The gate's list for these fixed sizes.
  absl::StatusOr<std::vector<std::string>> Admitted() const;
  // Whether that kernel does not refuse the call.
  bool Runs(std::string_view kernel) const;
  absl::StatusOr<cuda::Launches> Tune(std::string_view kernel,
                                      const cuda::PlanOptions& options) const;

  // Each checks its result first. The first is the public call.
  absl::StatusOr<CallTimes> TimeCall(std::string_view kernel);
  absl::StatusOr<CallTimes> Time(const cuda::Launches& launches);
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
  // `use` of that turn's FlashArguments or LinearArguments.
  template <class Use>
  auto WithArguments(int64_t turn, std::string_view kernel, Use use) const;
  absl::Status AddSample(int64_t first, int64_t count);
  absl::Status Check(const Turn& call);
  absl::StatusOr<CallTimes> CheckAndTime(const Turn& call);

  Harness* harness_;
  PromptShape shape_;
  Attention op_;
  Rotation tensors_;
  std::vector<Sample> samples_;
};

}  // namespace graft::bench

// Holds on the device what a runner's rows pick their tokens by, and picks
// where a step's own plan does not.
#pragma once

#include "graft/backends/calls/sample_rules.h"
#include "graft/runtime/decode/generation_rules.h"
#include "graft/runtime/decode/step_plans.h"

namespace graft {

class Picker {
 public:
  // `buffers` are the step's. Both and the device must outlive it.
  static absl::StatusOr<std::unique_ptr<Picker>> Create(
      const StepGraph& step, const std::vector<Buffer>& buffers,
      Device& device);

  // The columns before a row's first token.
  int64_t padding(size_t row) const { return -settings_[row].draw; }
  absl::Status SetPaddings(std::span<const int64_t> paddings);
  // For the tokens that follow these sequences. A row draws with
  // `sampling.seed` plus its entry of `seeds`.
  absl::Status Begin(std::span<const Tokens> sequences,
                     const Sampling& sampling, std::span<const size_t> seeds);
  // The tokens that each row may not pick.
  absl::Status SetBars(std::vector<std::vector<Bar>> rows);

  // Queues what a step's plan ends with, for the logits that a prompt leaves.
  absl::Status Pick(int64_t column);
  // Queues what has to follow either, for the columns in their order.
  absl::Status Revise(int64_t column);

 private:
  Picker(const StepGraph& step, const std::vector<Buffer>& buffers,
         Device& device)
      : step_(step), buffers_(buffers), device_(device) {}

  absl::Status PreparePenalty();
  absl::Status BeginPenalty(std::span<const Tokens> sequences, double penalty);
  template <class T>
  absl::Status Write(const Buffer& to, const std::vector<T>& values) const {
    return device_.Write(to.get(), values.data(),
                         std::span(values).size_bytes());
  }

  const StepGraph& step_;
  const std::vector<Buffer>& buffers_;
  Device& device_;
  // A row draws by its own positions, so `draw` takes its padding off a column.
  std::vector<sampling::Settings> settings_;
  std::vector<std::vector<Bar>> bars_;  // As on the device, in columns.
  std::unique_ptr<Plan> pick_;
  // Made on first need, so that other calls pay nothing for it.
  std::unique_ptr<Plan> penalised_pick_;
  std::vector<Buffer> penalty_buffers_;
  bool penalises_ = false;
};

}  // namespace graft

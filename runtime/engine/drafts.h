// Guesses at the tokens to come, for a step to check.
#pragma once

#include "graft/runtime/engine/packed_runner.h"
#include "graft/runtime/engine/sampler.h"

namespace graft::engine {

// Up to `most` tokens that followed the latest earlier occurrence of the
// longest end of `tokens`.
Tokens GuessFromNgrams(std::span<const int64_t> tokens, int64_t most);

// It has groups of its own in each request's page tables, so it shares the
// prefix cache and preemption with the model.
class DraftModel {
 public:
  DraftModel(std::unique_ptr<PackedRunner> runner, Device& device)
      : runner_(std::move(runner)),
        reader_(runner_->outputs(), device),
        runs_behind_(device.queue() != nullptr) {}

  absl::Status Prepare() { return reader_.Prepare(); }
  // Runs the pieces' known tokens, and then guesses one token after another,
  // with each request's own draws. None is from `vocabulary` on.
  absl::Status Guess(Batch& batch, int64_t vocabulary);

  PackedRunner& runner() const { return *runner_; }
  double waited_seconds() const { return reader_.waited_seconds(); }

 private:
  std::unique_ptr<PackedRunner> runner_;
  PickReader reader_;
  bool runs_behind_;
};

}  // namespace graft::engine

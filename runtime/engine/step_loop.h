// Runs the steps that a batcher makes up, and hands their tokens to requests.
#pragma once

#include "graft/runtime/engine/assembly.h"

namespace graft::engine {

// A GPU has the next step in its queue while the host reads a step's tokens.
// That step takes them from the device, before it is known who has ended.
class StepLoop {
 public:
  explicit StepLoop(std::unique_ptr<Assembly> parts);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop() { DropQueuedStep(); }

  // As Engine::Step.
  absl::StatusOr<std::vector<Event>> Step();
  bool has_queued_step() const { return !ahead_.empty(); }
  // Its requests must all have ended, or be preempted next.
  void DropQueuedStep();

  Batcher& batcher() { return batcher_; }
  const Assembly& parts() const { return *parts_; }
  int64_t vocabulary() const { return runner_.outputs().vocabulary(); }
  EngineStats stats() const;

 private:
  absl::Status Run(Batch& batch);
  absl::Status LaunchNext(Batch& batch);
  absl::Status Guess(Batch& batch);
  void Commit(const Piece& piece, std::vector<Event>& events);
  Finish Give(Sequence& sequence, int64_t row, std::vector<Event>& events);
  void Fail(Sequence& sequence, absl::Status error, std::vector<Event>& events);
  absl::Status Blame(const Batch& batch, const absl::Status& status,
                     std::vector<Event>& events);

  const std::unique_ptr<Assembly> parts_;
  Runner& runner_;
  Sampler& sampler_;
  Batcher batcher_;
  const bool runs_behind_;
  Batch ahead_;
  EngineStats counts_;
};

}  // namespace graft::engine

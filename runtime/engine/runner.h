// Runs a model on the pieces of a step.
#pragma once

#include "graft/runtime/engine/sequence.h"

namespace graft::engine {

// On the device.
struct StepOutputs {
  Type type;  // Of the logits: [the most rows, vocabulary].
  Buffer logits;
  Buffer picked;

  int64_t vocabulary() const { return type.shape[1].offset(); }
  static absl::StatusOr<StepOutputs> Allocate(Device& device, const Type& type);
};

class Runner {
 public:
  virtual ~Runner() = default;

  // Queues the work, and gives each piece its rows of the outputs.
  virtual absl::Status Launch(Batch& batch) = 0;
  // Waits for the queued steps, and reports the first bad index among them.
  virtual absl::Status Wait() = 0;

  virtual const StepOutputs& outputs() const = 0;
  // Whether it picks a token of each row, without adjustments. On a device
  // that runs behind, row 0 then has kAfterFault if there was a bad index.
  virtual bool picks() const = 0;
  virtual const std::vector<Remark>& remarks() const = 0;
  virtual const std::vector<Remark>& fusions() const = 0;
  // Adds its own figures.
  virtual void Report(EngineStats& stats) const = 0;
};

}  // namespace graft::engine

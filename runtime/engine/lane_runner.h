// Runs each piece of a step on its own, for a model that cannot be packed.
#pragma once

#include "graft/runtime/decode/scheduler.h"
#include "graft/runtime/engine/runner.h"

namespace graft::engine {

// A seat has a lane, made on first need, with plans and a whole cache.
class LaneRunner : public Runner {
 public:
  static absl::StatusOr<std::unique_ptr<LaneRunner>> Create(
      DecoderModel model, std::shared_ptr<Device> device,
      DecoderOptions options, int64_t seats);

  absl::Status Launch(Batch& batch) override;
  absl::Status Wait() override { return absl::OkStatus(); }
  const StepOutputs& outputs() const override { return outputs_; }
  bool picks() const override { return false; }
  const std::vector<Remark>& remarks() const override {
    return lanes_[0].scheduler->remarks();
  }
  const std::vector<Remark>& fusions() const override {
    return lanes_[0].scheduler->fusions();
  }
  void Report(EngineStats& stats) const override;

 private:
  struct Lane {
    std::unique_ptr<Scheduler> scheduler;
    History history{1};
    RequestId owner = -1;
  };

  LaneRunner(DecoderModel model, std::shared_ptr<Device> device,
             DecoderOptions options)
      : model_(std::move(model)),
        device_(std::move(device)),
        options_(std::move(options)) {}

  absl::Status Open(Lane& lane);
  absl::Status Run(const Piece& piece);

  DecoderModel model_;
  std::shared_ptr<Device> device_;
  DecoderOptions options_;
  std::vector<Lane> lanes_;
  StepOutputs outputs_;
};

}  // namespace graft::engine

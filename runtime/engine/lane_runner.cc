#include "graft/runtime/engine/lane_runner.h"

#include "graft/ir/support/status.h"

namespace graft::engine {

absl::StatusOr<std::unique_ptr<LaneRunner>> LaneRunner::Create(
    DecoderModel model, std::shared_ptr<Device> device, DecoderOptions options,
    int64_t seats) {
  std::unique_ptr<LaneRunner> runner(
      new LaneRunner(std::move(model), std::move(device), std::move(options)));
  runner->lanes_.resize(seats);
  GRAFT_RETURN_IF_ERROR(runner->Open(runner->lanes_[0]));
  runner->options_.observer = nullptr;
  GRAFT_ASSIGN_OR_RETURN(
      runner->outputs_,
      StepOutputs::Allocate(
          *runner->device_,
          {DType::kF32, {seats, runner->lanes_[0].scheduler->vocabulary()}}));
  return runner;
}

absl::Status LaneRunner::Open(Lane& lane) {
  if (lane.scheduler != nullptr) return absl::OkStatus();
  GRAFT_ASSIGN_OR_RETURN(lane.scheduler,
                         Scheduler::Create(model_, device_, options_));
  return absl::OkStatus();
}

absl::Status LaneRunner::Run(const Piece& piece) {
  const Sequence& sequence = *piece.sequence;
  Lane& lane = lanes_[sequence.seat];
  GRAFT_RETURN_IF_ERROR(Open(lane));
  if (std::exchange(lane.owner, sequence.id) != sequence.id)
    lane.scheduler->Cut(0, 0);
  lane.history.sequences[0] = sequence.tokens;
  lane.history.fed[0] = lane.history.opened[0] = sequence.prompt;
  GRAFT_RETURN_IF_ERROR(lane.scheduler->CatchUp(lane.history));
  GRAFT_ASSIGN_OR_RETURN(const Tensor logits, lane.scheduler->ReadLogits());
  return device_->Write(
      static_cast<float*>(outputs_.logits.get()) + piece.row * logits.size(),
      logits.data(), logits.byte_size());
}

absl::Status LaneRunner::Launch(Batch& batch) {
  int64_t rows = 0;
  for (Piece& piece : batch) {
    if (piece.picks == 0) continue;
    piece.row = rows++;
    piece.error = Run(piece);
    if (absl::IsCancelled(piece.error)) return piece.error;
  }
  return device_->Zero(outputs_.picked.get(), rows * int64_t{sizeof(int64_t)});
}

void LaneRunner::Report(EngineStats& stats) const {
  for (const Lane& lane : lanes_) {
    if (lane.scheduler == nullptr) continue;
    stats.recordings += lane.scheduler->stats().recordings;
    stats.cache_tokens += model_.capacity();
    for (const StateTensor& tensor : lane.scheduler->state())
      stats.cache_bytes += tensor.bytes;
  }
}

}  // namespace graft::engine

// Brings a step's tokens to the host, with penalties, masks and scores.
#pragma once

#include "graft/runtime/engine/adjustments.h"
#include "graft/runtime/engine/parcel.h"
#include "graft/runtime/engine/runner.h"

namespace graft::engine {

// Reads the tokens that a runner has picked.
class PickReader {
 public:
  PickReader(const StepOutputs& outputs, Device& device);

  absl::Status Prepare();
  absl::Status Queue(const Batch& batch);
  absl::Status Wait() { return courier_.Wait(); }
  // After Wait. There is always a row 0.
  int64_t At(int64_t row) const { return tokens_[row]; }
  double waited_seconds() const { return courier_.waited_seconds(); }

 private:
  const StepOutputs& outputs_;
  Parcel parcel_;
  Courier courier_;
  const int64_t* tokens_ = nullptr;
};

class Sampler {
 public:
  // All three must outlive it.
  static absl::StatusOr<std::unique_ptr<Sampler>> Create(
      const Runner& runner, const GenerationConfig& config, Device& device);

  // Follows the launch of a step, before the next. The steps before it must
  // have been read, so penalties and masks are as late as they can be.
  absl::Status Queue(const Batch& batch);
  absl::Status Wait();

  // These two come after Wait.
  int64_t TokenAt(int64_t row) const { return reader_.At(row); }
  void Score(int64_t row, int64_t top, Event& event) const;

  double waited_seconds() const;

 private:
  struct Stage {
    explicit Stage(Device& device) : courier(device) {}

    absl::Status Prepare(const absl::StatusOr<PlacedGraph>& placed,
                         const StepOutputs& outputs, Device& device);
    absl::Status Launch(const SymbolValues& sizes);

    Parcel parcel;
    Courier courier;
    std::unique_ptr<Plan> plan;
  };

  // The rows of a step that are picked again.
  struct Adjusted {
    std::vector<int32_t> rows;
    std::vector<sampling::Settings> settings;
    std::vector<LogitEdit> edits;  // With places for tokens.
    std::vector<uint32_t> masks;
    std::vector<int32_t> mask_of;
  };

  Sampler(const Runner& runner, const GenerationConfig& config, Device& device);

  void Adjust(const Piece& piece, int64_t pick);
  absl::Status PickAgain(const Batch& batch);
  absl::Status QueueScores(const Batch& batch);

  const Runner& runner_;
  const GenerationConfig& config_;
  const int64_t vocabulary_;
  const int64_t words_;  // Of a mask.
  PickReader reader_;
  Stage picking_;
  Stage scoring_;
  Adjusted adjusted_;
  Parcel scores_parcel_;
  Courier scores_courier_;
  Parcel::Fields scores_;
  std::vector<int32_t> scored_rows_;
  int64_t top_ = 0;
};

}  // namespace graft::engine

// The device's side of a Decoder: its plans and buffers, and how much of the
// sequences they hold. The sequences are laid out as the rows of a table, which
// padding on the left makes end in the same column.
#pragma once

#include "graft/backends/calls/sample_rules.h"
#include "graft/runtime/decode/step_graph.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/plan.h"

namespace graft {

int64_t Longest(std::span<const Tokens> sequences);

class StepRunner {
 public:
  static absl::StatusOr<std::unique_ptr<StepRunner>> Create(
      const Graph& model, std::shared_ptr<Device> device,
      const DecoderOptions& options);

  // Runs the model on what it has not seen of the sequences, and waits. They
  // are not empty, fit the cache, and have only grown since End or Cut.
  absl::Status CatchUp(std::span<const Tokens> sequences);
  // After CatchUp.
  absl::StatusOr<Tensor> ReadLogits() const;
  // Forgets what follows the first `length` tokens of a row.
  void Cut(int64_t row, int64_t length);

  // Gets ready to queue the columns after the sequences, one after another.
  absl::Status Begin(std::span<const Tokens> sequences,
                     const Sampling& sampling);
  // Queues the work that picks a column's tokens.
  absl::Status Queue(int64_t column);
  // Lets Await wait for that work and no later. At most `lookahead()` columns
  // may be marked after the last that was awaited.
  absl::Status Mark(int64_t column);
  absl::Status Await(int64_t column, std::span<int64_t> tokens);
  // Waits for all work. Column by column.
  absl::StatusOr<Tokens> ReadAll(int64_t first, int64_t end) const;
  // What made a token kAfterFault.
  absl::Status Fault();
  // Waits for all work, and forgets what is not part of the sequences, any bad
  // index in it included.
  absl::Status End(std::span<const Tokens> sequences);

  // What each launch adds to the time of the step that ends these sequences.
  absl::StatusOr<std::vector<double>> ProfileLastStep(
      std::span<const Tokens> sequences);
  const Program& decode_program() const { return plans_->decode->program(); }

  // Whether queued work is done later.
  bool runs_behind() const { return markers_[0] != nullptr; }
  // How many columns to queue after the last that is known to be wanted.
  int64_t lookahead() const;

  int64_t capacity() const { return step_.capacity; }
  int64_t vocabulary() const { return step_.vocabulary(); }
  DecoderStats stats() const;
  const std::vector<Remark>& remarks() const { return remarks_; }

 private:
  // Enough to ride out a callback that takes two steps' time.
  static constexpr int64_t kLookahead = 3;

  struct Plans {
    std::unique_ptr<Plan> prompt;  // Null if a step takes one token.
    std::unique_ptr<Plan> decode;
  };

  StepRunner() = default;

  absl::Status Prepare(const Graph& model, const DecoderOptions& options);
  absl::Status PreparePadded(const Graph& model, const DecoderOptions& options);
  absl::Status AllocateBuffers(const StepGraph& step);
  absl::StatusOr<Plans> MakePlans(StepGraph step, const DecoderOptions& options,
                                  std::vector<Remark>* remarks) const;

  absl::Status Align(std::span<const Tokens> sequences);
  absl::Status WriteMask() const;
  absl::Status WriteSettings() const;
  absl::Status WriteColumns(std::span<const Tokens> sequences, int64_t first,
                            int64_t end) const;
  absl::Status QueuePrompt(std::span<const Tokens> sequences);
  absl::Status Launch(Plan& plan, int64_t past, int64_t added, bool last);
  absl::Status Wait();
  void Forget(int64_t first_column);
  void* ColumnAt(int64_t column) const;
  int64_t padding(int64_t row) const { return -settings_[row].draw; }

  std::shared_ptr<Device> device_;
  StepGraph step_;
  int64_t chunk_ = 1;
  std::vector<Remark> remarks_;
  std::vector<Buffer> buffers_;
  Plans unpadded_;
  absl::StatusOr<Plans> padded_;
  std::unique_ptr<Plan> pick_;  // From the logits that a prompt leaves.
  std::array<std::unique_ptr<Marker>, kLookahead> markers_;
  DeviceCounts counts_at_start_;

  Plans* plans_ = &unpadded_;
  // A row draws by its own positions, so `draw` takes its padding off a column.
  std::vector<sampling::Settings> settings_;
  SymbolValues sizes_;
  int64_t cached_ = 0;       // Columns that the model has seen, or is to see.
  int64_t sound_ = 0;        // Those of them that are known to have no fault.
  bool has_logits_ = false;  // Of the last of them.
  bool needs_zeros_ = false;
  int64_t positions_ = 0;
};

}  // namespace graft

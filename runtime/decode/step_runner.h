// The device's side of sequences that run together: their plans and buffers,
// and how much of the sequences those hold. The sequences are laid out as the
// rows of a table, which padding on the left makes end in the same column.
#pragma once

#include "graft/runtime/decode/decoder_model.h"
#include "graft/runtime/decode/encoder.h"
#include "graft/runtime/decode/picker.h"
#include "graft/runtime/decode/state_keeper.h"

namespace graft {

int64_t Longest(std::span<const Tokens> sequences);

class StepRunner {
 public:
  // The model must outlive the runner, and take a batch of `options.batch`.
  static absl::StatusOr<std::unique_ptr<StepRunner>> Create(
      const DecoderModel& model, std::shared_ptr<Device> device,
      const DecoderOptions& options);

  // Why the sequences must have one length, if they must.
  const Doubt& no_padding() const { return no_padding_; }

  // Why no graph for a prompt is derived from a recurrent step, if none is.
  const Doubt& token_by_token() const { return token_by_token_; }

  // Runs the encoder, and forgets the sequences.
  absl::Status Encode(const Request& request);
  // Null for a model without one.
  const Encoder* encoder() const { return encoder_.get(); }

  // Runs the model on what it has not seen of the sequences, and waits. They
  // are not empty, fit the cache, and have only grown since End or Cut. The
  // result is that of one call for the first `prompt` columns, and then a step
  // for each of the others.
  absl::Status CatchUp(std::span<const Tokens> sequences, int64_t prompt);
  // After CatchUp.
  absl::StatusOr<Tensor> ReadLogits() const;
  // Forgets what follows the first `length` tokens of a row.
  void Cut(int64_t row, int64_t length);

  // Gets ready to queue the columns after the sequences, one after another. A
  // row draws with `sampling.seed` plus its entry of `seeds`.
  absl::Status Begin(std::span<const Tokens> sequences, int64_t prompt,
                     const Sampling& sampling, std::span<const size_t> seeds);
  // After Begin: the tokens that each row may not pick.
  absl::Status SetBars(std::vector<std::vector<Bar>> rows) {
    return picker_->SetBars(std::move(rows));
  }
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

  // Forgets the sequences, but leaves the device ready to repeat the step that
  // ends them, at the sizes that it gives. Windows are at their reach.
  absl::StatusOr<SymbolValues> PrepareLastStep(
      std::span<const Tokens> sequences);
  Plan& decode_plan() { return plans_->decode->plan(); }

  // Whether queued work is done later.
  bool runs_behind() const { return markers_[0] != nullptr; }
  // How many columns to queue after the last that is known to be wanted.
  int64_t lookahead() const;

  int64_t vocabulary() const { return step_.vocabulary(); }
  const StateTable& state() const { return step_.state; }
  // Without the counts of the device, which others share.
  DecoderStats stats() const;
  const std::vector<Remark>& remarks() const { return unpadded_.remarks; }
  const std::vector<Remark>& fusions() const {
    return plans_->decode->plan().fusions();
  }

 private:
  // Enough to ride out a callback that takes two steps' time.
  static constexpr int64_t kLookahead = 3;

  StepRunner(const DecoderModel& model, std::shared_ptr<Device> device,
             DecoderOptions options)
      : model_(model),
        device_(std::move(device)),
        options_(std::move(options)) {}

  absl::Status Prepare();
  absl::Status PreparePadded();
  absl::Status AllocateBuffers(const StepGraph& step);
  absl::Status PlanForParts(int64_t chunk);
  // Of a step that takes one token, if a graph for more can be derived from it.
  std::optional<StepGraph> Unrolled(const StepGraph& step);
  absl::StatusOr<StepGraph> UnrolledAndDivided(int64_t tokens) const;
  absl::Status PlanUnrolled(StepGraph step, StepPlans& plans);
  absl::Status PlanOpening(RowLayout rows, int64_t columns);

  absl::Status Align(std::span<const Tokens> sequences);
  absl::Status SetPrompt(int64_t prompt);
  absl::Status WriteMask() const;
  absl::Status WriteColumns(std::span<const Tokens> sequences, int64_t first,
                            int64_t end) const;
  absl::Status QueuePrompt(std::span<const Tokens> sequences);
  absl::Status Launch(PlacedPlan& plan, int64_t past, int64_t added, bool last);
  absl::Status Wait();
  void Forget(int64_t first_column);
  void* ColumnAt(int64_t column) const;
  int64_t capacity() const { return model_.capacity(); }
  int64_t padding(int64_t row) const { return picker_->padding(row); }

  const DecoderModel& model_;
  const std::shared_ptr<Device> device_;
  DecoderOptions options_;
  StepGraph step_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Encoder> encoder_;
  StepPlans unpadded_;
  StepPlans padded_;
  Doubt no_padding_;
  Doubt token_by_token_;
  bool steps_take_padding_ = true;
  std::unique_ptr<StateKeeper> keeper_;
  std::unique_ptr<Picker> picker_;
  std::array<std::unique_ptr<Marker>, kLookahead> markers_;

  StepPlans* plans_ = &unpadded_;
  SymbolValues sizes_;
  int64_t prompt_ = 0;       // As CatchUp has it.
  int64_t cached_ = 0;       // Columns that the model has seen, or is to see.
  int64_t sound_ = 0;        // Those of them that are known to have no fault.
  bool has_logits_ = false;  // Of the last of them.
  int64_t positions_ = 0;
};

}  // namespace graft

// Decides which sequences run together, so that each gets what it gets alone.
#pragma once

#include "graft/runtime/decode/batch_state.h"
#include "graft/runtime/decode/step_runner.h"

namespace graft {

// Sequences that run together.
struct Table {
  std::unique_ptr<StepRunner> runner;
  std::vector<Tokens> rows;
  // The sequence that each row holds. A row without one of its own repeats
  // another, so that it asks nothing more of the model.
  std::vector<size_t> sources;
  std::vector<bool> repeats;
  std::shared_ptr<const Request> request;  // What the runner has encoded.

  int64_t prompt = 0;  // In columns.
  // The shortest of the prompts, if they or the lengths differ.
  std::optional<int64_t> ragged_from;
};

class Scheduler : public BatchState {
 public:
  static absl::StatusOr<std::unique_ptr<Scheduler>> Create(
      DecoderModel model, std::shared_ptr<Device> device,
      const DecoderOptions& options);

  // Runs the encoder, for the tables that rows of one length are seated at.
  absl::Status Encode(const History& history) override;
  // Puts the `wanted` sequences into tables.
  absl::StatusOr<std::vector<Table*>> Seat(const History& history,
                                           std::span<const size_t> wanted);
  // How many tokens, from 1 to `count`, a table may add before its sequences
  // have to be seated again.
  int64_t Reach(const Table& table, int64_t count) const;

  absl::Status CatchUp(const History& history) override;
  absl::StatusOr<Tensor> ReadLogits() const override;
  absl::Status Generate(History& history, int64_t count,
                        const GenerateOptions& options) override;
  void Cut(size_t sequence, int64_t length) override;
  absl::StatusOr<LastStep> PrepareLastStep(const History& history) override;

  const DecoderModel& model() const override { return model_; }
  int64_t vocabulary() const override { return first().runner->vocabulary(); }
  const StateTable& state() const override { return first().runner->state(); }
  DecoderStats stats() const override;
  const std::vector<Remark>& remarks() const override {
    return first().runner->remarks();
  }
  const std::vector<Remark>& fusions() const override {
    return first().runner->fusions();
  }
  const Encoder* encoder() const override { return first().runner->encoder(); }
  const std::vector<Precaution>* precautions() const override {
    return &precautions_;
  }

 private:
  Scheduler(DecoderModel model, std::shared_ptr<Device> device,
            DecoderOptions options);

  absl::StatusOr<Table> NewTable(int64_t rows) const;
  absl::Status MakeOwnTables();
  absl::Status EncodeAt(Table& table, const History& history) const;
  void ListPrecautions();
  int64_t PromptOf(const History& history, size_t sequence) const;
  const Table& first() const { return shared_ ? *shared_ : own_[0]; }

  DecoderModel model_;
  const std::shared_ptr<Device> device_;
  DecoderOptions options_;
  std::optional<Table> shared_;  // A row for each sequence.
  std::vector<Table> own_;       // One for each, once they are needed.
  bool apart_ = false;           // Whether those were the last to be used.
  std::vector<Precaution> precautions_;
};

}  // namespace graft

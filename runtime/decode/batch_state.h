// What a decoder has computed of its sequences, however it lays them out.
#pragma once

#include "graft/runtime/decode/decoder_model.h"
#include "graft/runtime/decode/encoder.h"

namespace graft {

// What a decoder has been told. A sequence's logits are those of one call of
// the model for all that was fed, and then a step for each later token.
struct History {
  std::vector<Tokens> sequences;
  std::vector<int64_t> fed;  // The length of each at the end of its last Feed.
  std::vector<int64_t> opened;             // Likewise of its first.
  std::shared_ptr<const Request> request;  // The encoder's, if there is one.

  explicit History(size_t batch)
      : sequences(batch), fed(batch), opened(batch) {}
};

// A plan that is ready to repeat a step.
struct LastStep {
  Plan* plan = nullptr;
  SymbolValues sizes;
  int first_state_buffer = 0;
};

class BatchState {
 public:
  virtual ~BatchState() = default;

  // Runs the encoder, of a model that has one.
  virtual absl::Status Encode(const History&) { return absl::OkStatus(); }
  // Runs the model on what it has not seen of all sequences.
  virtual absl::Status CatchUp(const History& history) = 0;
  // After CatchUp.
  virtual absl::StatusOr<Tensor> ReadLogits() const = 0;
  // Adds up to `count` tokens to each sequence. The options have what the
  // generation config adds.
  virtual absl::Status Generate(History& history, int64_t count,
                                const GenerateOptions& options) = 0;
  // Forgets what follows the first `length` tokens of a sequence.
  virtual void Cut(size_t sequence, int64_t length) = 0;
  // For a profile: the step that ends these sequences, which have one length.
  virtual absl::StatusOr<LastStep> PrepareLastStep(const History& history) = 0;

  virtual const DecoderModel& model() const = 0;
  virtual int64_t vocabulary() const = 0;
  virtual const StateTable& state() const = 0;
  // Without the counts of the device, which others share.
  virtual DecoderStats stats() const = 0;
  virtual const std::vector<Remark>& remarks() const = 0;
  virtual const std::vector<Remark>& fusions() const = 0;
  virtual const Encoder* encoder() const { return nullptr; }
  // Null if it needs none.
  virtual const std::vector<Precaution>* precautions() const { return nullptr; }
};

}  // namespace graft

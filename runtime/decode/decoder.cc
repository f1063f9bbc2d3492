#include "graft/runtime/decoder.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/generation.h"

namespace graft {
namespace {

// Far above what fits a device, and low enough to be harmless on the host.
constexpr int64_t kMaxBatch = 65536;

absl::Status CheckOptions(const DecoderOptions& options) {
  if (const Range allowed{1, kMaxSymbolValue};
      !allowed.Contains(options.capacity) ||
      !allowed.Contains(options.prompt_chunk)) {
    return InvalidArgument("capacity {} and prompt chunk {} must be in {}",
                           options.capacity, options.prompt_chunk,
                           allowed.ToString());
  }
  if (const Range allowed{1, kMaxBatch}; !allowed.Contains(options.batch))
    return InvalidArgument("batch {} must be in {}", options.batch,
                           allowed.ToString());
  return absl::OkStatus();
}

}  // namespace

absl::Status Sampling::Check() const {
  if (!std::isfinite(temperature) || temperature < 0)
    return InvalidArgument("temperature {} must be finite and at least 0",
                           temperature);
  if (top_k < 0) return InvalidArgument("top-k {} must be at least 0", top_k);
  if (!(top_p >= 0 && top_p <= 1))
    return InvalidArgument("top-p {} must be from 0 to 1", top_p);
  return absl::OkStatus();
}

// The history is the truth. The scheduler holds what has been computed of it.
class Decoder::State {
 public:
  State(std::unique_ptr<Scheduler> scheduler, int64_t batch)
      : scheduler_(std::move(scheduler)),
        history_{std::vector<Tokens>(batch), std::vector<int64_t>(batch)} {}

  absl::Status Feed(std::span<const Tokens> tokens) {
    if (tokens.size() != sequences_.size()) {
      return InvalidArgument("got tokens for {} sequences; the batch has {}",
                             tokens.size(), sequences_.size());
    }
    if (std::ranges::all_of(tokens, &Tokens::empty))
      return InvalidArgument("there are no tokens to feed");
    for (size_t row = 0; row < tokens.size(); ++row) {
      if (tokens[row].empty() && sequences_[row].empty())
        return InvalidArgument("there are no tokens for sequence {}", row);
      GRAFT_RETURN_IF_ERROR(CheckTokens("token", tokens[row]));
      GRAFT_RETURN_IF_ERROR(
          CheckRoom(std::ssize(sequences_[row]), std::ssize(tokens[row]), 0));
    }
    return Extend([&] {
      for (size_t row = 0; row < tokens.size(); ++row) {
        if (tokens[row].empty()) continue;
        sequences_[row].insert(sequences_[row].end(), tokens[row].begin(),
                               tokens[row].end());
        history_.fed[row] = std::ssize(sequences_[row]);
      }
      return scheduler_->CatchUp(history_);
    });
  }

  absl::StatusOr<std::vector<Tokens>> Generate(int64_t count,
                                               const GenerateOptions& options) {
    if (count < 0) return InvalidArgument("cannot generate {} tokens", count);
    GRAFT_RETURN_IF_ERROR(options.sampling.Check());
    GRAFT_RETURN_IF_ERROR(CheckTokens("stop token", options.stop));
    GRAFT_RETURN_IF_ERROR(CheckFed());
    std::vector<Tokens> added(sequences_.size());
    if (count == 0) return added;
    GRAFT_RETURN_IF_ERROR(CheckRoom(Longest(sequences_), count, 1));
    const std::vector<size_t> lengths = Lengths();
    absl::Status status;
    GRAFT_RETURN_IF_ERROR(Extend([&] {
      status = GenerateTokens(*scheduler_, history_, count, options);
      const bool heard = absl::IsCancelled(status) && options.on_token;
      return heard ? absl::OkStatus() : status;
    }));
    GRAFT_RETURN_IF_ERROR(status);
    for (size_t row = 0; row < added.size(); ++row)
      added[row].assign(sequences_[row].begin() + lengths[row],
                        sequences_[row].end());
    return added;
  }

  absl::StatusOr<Tensor> Logits() {
    GRAFT_RETURN_IF_ERROR(CheckFed());
    GRAFT_RETURN_IF_ERROR(CheckRoom(Longest(sequences_) - 1, 1, 0));
    GRAFT_RETURN_IF_ERROR(
        Extend([&] { return scheduler_->CatchUp(history_); }));
    return scheduler_->ReadLogits();
  }

  absl::Status RollBack(int64_t row, int64_t length) {
    GRAFT_RETURN_IF_ERROR(CheckIdle());
    if (row < 0 || row >= std::ssize(sequences_))
      return OutOfRange("there is no sequence {} in a batch of {}", row,
                        sequences_.size());
    if (length < 0 || length > std::ssize(sequences_[row])) {
      return OutOfRange("cannot roll back to {} tokens; sequence {} has {}",
                        length, row, sequences_[row].size());
    }
    sequences_[row].resize(length);
    history_.fed[row] = std::min(history_.fed[row], length);
    scheduler_->Cut(row, length);
    return absl::OkStatus();
  }

  const std::vector<Tokens>& sequences() const { return sequences_; }
  const Scheduler& scheduler() const { return *scheduler_; }

 private:
  // Runs `work`, which may add to the sequences, and takes that back if it
  // fails or a callback throws.
  template <class Work>
  absl::Status Extend(Work work) {
    GRAFT_RETURN_IF_ERROR(CheckIdle());
    const std::vector<size_t> lengths = Lengths();
    const std::vector<int64_t> fed = history_.fed;
    bool done = false;
    busy_ = true;
    const absl::Cleanup finish = [&] {
      busy_ = false;
      if (done) return;
      for (size_t row = 0; row < lengths.size(); ++row)
        sequences_[row].resize(lengths[row]);
      history_.fed = fed;
    };
    absl::Status status = work();
    done = status.ok();
    return status;
  }

  std::vector<size_t> Lengths() const {
    std::vector<size_t> lengths(sequences_.size());
    std::ranges::transform(sequences_, lengths.begin(), &Tokens::size);
    return lengths;
  }

  absl::Status CheckIdle() const {
    return busy_ ? absl::FailedPreconditionError(
                       "a callback cannot change the decoder that calls it")
                 : absl::OkStatus();
  }

  absl::Status CheckFed() const {
    const auto empty = std::ranges::find_if(sequences_, &Tokens::empty);
    if (empty == sequences_.end()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        fmt::format("sequence {} is empty; feed a prompt first",
                    empty - sequences_.begin()));
  }

  absl::Status CheckTokens(std::string_view what, const Tokens& tokens) const {
    const int64_t vocabulary = scheduler_->vocabulary();
    for (const int64_t token : tokens) {
      if (token < 0 || token >= vocabulary)
        return InvalidArgument("{} {} is outside the vocabulary of {} tokens",
                               what, token, vocabulary);
    }
    return absl::OkStatus();
  }

  // The last `uncached` of the added tokens need no room.
  absl::Status CheckRoom(int64_t length, int64_t added, int uncached) const {
    const int64_t capacity = scheduler_->model().capacity();
    if (added - uncached <= capacity - length) return absl::OkStatus();
    return OutOfRange(
        "{} more tokens after {} exceed the KV capacity of {} tokens", added,
        length, capacity);
  }

  std::unique_ptr<Scheduler> scheduler_;
  History history_;
  std::vector<Tokens>& sequences_ = history_.sequences;
  bool busy_ = false;
};

Decoder::Decoder(std::unique_ptr<State> state) : state_(std::move(state)) {}
Decoder::Decoder(Decoder&&) noexcept = default;
Decoder& Decoder::operator=(Decoder&&) noexcept = default;
Decoder::~Decoder() = default;

absl::StatusOr<Decoder> Decoder::Create(const Graph& model,
                                        std::shared_ptr<Device> device,
                                        const DecoderOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckOptions(options));
  GRAFT_ASSIGN_OR_RETURN(std::unique_ptr<Scheduler> scheduler,
                         Scheduler::Create(model, std::move(device), options));
  return Decoder(std::make_unique<State>(std::move(scheduler), options.batch));
}

absl::Status Decoder::Feed(std::span<const int64_t> tokens) {
  return FeedEach(
      std::vector(sequences().size(), Tokens(tokens.begin(), tokens.end())));
}

absl::Status Decoder::FeedEach(std::span<const Tokens> tokens) {
  return state_->Feed(tokens);
}

absl::StatusOr<std::vector<Tokens>> Decoder::Generate(
    int64_t count, const GenerateOptions& options) {
  return state_->Generate(count, options);
}

absl::StatusOr<Tensor> Decoder::Logits() { return state_->Logits(); }

absl::Status Decoder::RollBack(int64_t sequence, int64_t length) {
  return state_->RollBack(sequence, length);
}

absl::Status Decoder::Reset() {
  for (int64_t row = 0; row < std::ssize(sequences()); ++row)
    GRAFT_RETURN_IF_ERROR(RollBack(row, 0));
  return absl::OkStatus();
}

const std::vector<Tokens>& Decoder::sequences() const {
  return state_->sequences();
}

DecoderStats Decoder::stats() const { return state_->scheduler().stats(); }

const std::vector<Remark>& Decoder::remarks() const {
  return state_->scheduler().remarks();
}

const std::vector<Remark>& Decoder::fusions() const {
  return state_->scheduler().fusions();
}

const std::vector<Precaution>& Decoder::precautions() const {
  return state_->scheduler().precautions();
}

}  // namespace graft

#include "graft/runtime/engine/step_loop.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <chrono>

#include "graft/ir/support/status.h"

namespace graft::engine {

StepLoop::StepLoop(std::unique_ptr<Assembly> parts)
    : parts_(std::move(parts)),
      runner_(*parts_->runner),
      sampler_(*parts_->sampler),
      batcher_(parts_->limits, parts_->layout),
      runs_behind_(parts_->device->queue() != nullptr && runner_.picks()) {}

void StepLoop::DropQueuedStep() {
  runner_.Wait().IgnoreError();
  ahead_.clear();
}

absl::StatusOr<std::vector<Event>> StepLoop::Step() {
  const auto start = std::chrono::steady_clock::now();
  const absl::Cleanup count = [&] {
    counts_.step_seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
            .count();
  };
  absl::Cleanup lose = [&] {
    DropQueuedStep();
    batcher_.PreemptAll();
  };
  Batch batch = std::exchange(ahead_, {});
  const absl::Status status = Run(batch);
  std::vector<Event> events;
  if (!status.ok()) {
    GRAFT_RETURN_IF_ERROR(Blame(batch, status, events));
    return events;
  }
  std::move(lose).Cancel();
  events.reserve(batch.size());
  for (const Piece& piece : batch) Commit(piece, events);
  return events;
}

EngineStats StepLoop::stats() const {
  EngineStats stats = counts_;
  batcher_.Report(stats);
  for (const CacheLayout::Group& group : parts_->layout.groups)
    stats.cache_tokens =
        std::max(stats.cache_tokens, group.pages * parts_->layout.page_tokens);
  runner_.Report(stats);
  stats.wait_seconds += sampler_.waited_seconds();
  if (parts_->draft != nullptr) {
    parts_->draft->runner().Report(stats);
    stats.wait_seconds += parts_->draft->waited_seconds();
  }
  return stats;
}

// Leaves the results of `batch`, or else of the next step, with the sampler.
absl::Status StepLoop::Run(Batch& batch) {
  if (batch.empty()) GRAFT_RETURN_IF_ERROR(LaunchNext(batch));
  if (batch.empty()) return absl::OkStatus();
  GRAFT_RETURN_IF_ERROR(sampler_.Queue(batch));
  // Guesses follow from tokens that the host has read.
  if (runs_behind_ && parts_->limits.guesses == 0)
    GRAFT_RETURN_IF_ERROR(LaunchNext(ahead_));
  GRAFT_RETURN_IF_ERROR(sampler_.Wait());
  return !runs_behind_ || sampler_.TokenAt(0) == sampling::kAfterFault
             ? runner_.Wait()
             : absl::OkStatus();
}

absl::Status StepLoop::LaunchNext(Batch& batch) {
  batch = batcher_.Next();
  if (batch.empty()) return absl::OkStatus();
  GRAFT_RETURN_IF_ERROR(Guess(batch));
  GRAFT_RETURN_IF_ERROR(runner_.Launch(batch));
  ++counts_.steps;
  for (const Piece& piece : batch) {
    counts_.computed_tokens += piece.count;
    if (piece.picks == 0) continue;
    ++piece.sequence->unread;
    piece.sequence->row = piece.row;
    if (void* const to = piece.sequence->logits) {
      const StepOutputs& outputs = runner_.outputs();
      const int64_t bytes = vocabulary() * SizeOf(outputs.type.dtype);
      GRAFT_RETURN_IF_ERROR(parts_->device->Copy(
          to, static_cast<std::byte*>(outputs.logits.get()) + piece.row * bytes,
          bytes));
    }
  }
  return absl::OkStatus();
}

absl::Status StepLoop::Guess(Batch& batch) {
  if (parts_->draft != nullptr)
    GRAFT_RETURN_IF_ERROR(parts_->draft->Guess(batch, vocabulary()));
  for (Piece& piece : batch) {
    if (piece.picks <= 1) continue;
    if (parts_->draft == nullptr)
      piece.guesses = GuessFromNgrams(piece.sequence->tokens, piece.picks - 1);
    piece.count = piece.picks = 1 + std::ssize(piece.guesses);
    counts_.drafted_tokens += std::ssize(piece.guesses);
  }
  return absl::OkStatus();
}

// Each pick is the token that the request would have had without guesses, as
// long as those before it were right.
void StepLoop::Commit(const Piece& piece, std::vector<Event>& events) {
  Sequence& sequence = *piece.sequence;
  if (sequence.ended) return;
  if (!piece.error.ok()) return Fail(sequence, piece.error, events);
  sequence.unread -= piece.picks > 0 ? 1 : 0;
  const bool only_logits = piece.picks > 0 && sequence.logits != nullptr;
  Finish finish = only_logits ? Finish::kLength : Finish::kNone;
  int64_t accepted = 0;
  for (; accepted < piece.picks && !only_logits; ++accepted) {
    const int64_t token = sampler_.TokenAt(piece.row + accepted);
    if (token < 0)
      return Fail(
          sequence,
          BadLogits(sequence.id, sequence.tokens.size(), parts_->may_overflow),
          events);
    finish = Give(sequence, piece.row + accepted, events);
    if (finish != Finish::kNone || accepted == std::ssize(piece.guesses) ||
        piece.guesses[accepted] != token)
      break;
  }
  counts_.accepted_tokens += accepted;
  if (piece.epoch == sequence.epoch) {
    sequence.computed += accepted;
    int64_t sound = piece.end() - std::ssize(piece.guesses) + accepted;
    if (parts_->draft != nullptr)
      sound = sequence.drafted = std::min(sequence.drafted, sound);
    batcher_.tables().Commit(sequence, sound);
  }
  if (finish != Finish::kNone) batcher_.End(sequence);
}

Finish StepLoop::Give(Sequence& sequence, int64_t row,
                      std::vector<Event>& events) {
  Event& event =
      events.emplace_back(Event{.request = sequence.id,
                                .token = sampler_.TokenAt(row),
                                .cached_tokens = sequence.cached.value_or(0)});
  if (const std::optional<int64_t>& top = sequence.options.logprobs)
    sampler_.Score(row, *top, event);
  Append(sequence, event.token);
  ++counts_.generated_tokens;
  if (std::ranges::binary_search(sequence.options.stop, event.token)) {
    event.finish = Finish::kStop;
  } else if (std::ssize(sequence.tokens) == sequence.end) {
    event.finish = Finish::kLength;
  }
  return event.finish;
}

void StepLoop::Fail(Sequence& sequence, absl::Status error,
                    std::vector<Event>& events) {
  events.push_back({.request = sequence.id,
                    .finish = Finish::kError,
                    .error = std::move(error)});
  batcher_.End(sequence);
}

// A bad index is that of one request, which shows once they run alone.
absl::Status StepLoop::Blame(const Batch& batch, const absl::Status& status,
                             std::vector<Event>& events) {
  if (!absl::IsInvalidArgument(status) && !absl::IsOutOfRange(status))
    return status;
  for (const Piece& piece : batch) {
    Sequence& sequence = *piece.sequence;
    if (batch.size() == 1 && piece.guesses.empty() && !sequence.ended)
      Fail(sequence, status, events);
    sequence.suspect_until = std::max(sequence.suspect_until, piece.end());
  }
  return absl::OkStatus();
}

}  // namespace graft::engine

#include "graft/runtime/engine.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <chrono>

#include "graft/ir/support/status.h"
#include "graft/runtime/engine/assembly.h"

namespace graft {

using engine::Batch;
using engine::Piece;
using engine::Sequence;

// A GPU has the next step in its queue while the host reads a step's tokens.
// That step takes them from the device, before it is known who has ended.
class Engine::State {
 public:
  explicit State(std::unique_ptr<engine::Assembly> parts)
      : parts_(std::move(parts)),
        runner_(*parts_->runner),
        sampler_(*parts_->sampler),
        batcher_(parts_->limits, parts_->layout),
        runs_behind_(parts_->device->queue() != nullptr && runner_.picks()) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { runner_.Wait().IgnoreError(); }

  absl::StatusOr<RequestId> Add(std::span<const int64_t> prompt,
                                const RequestOptions& options) {
    GRAFT_ASSIGN_OR_RETURN(Sequence sequence,
                           engine::NewSequence(prompt, options, parts_->config,
                                               vocabulary(), parts_->capacity));
    sequence.id = next_id_;
    batcher_.Add(std::make_shared<Sequence>(std::move(sequence)));
    return next_id_++;
  }

  absl::Status Allow(RequestId request, TokenMask allowed) {
    Sequence* sequence = batcher_.Find(request);
    if (sequence == nullptr)
      return absl::NotFoundError(
          fmt::format("there is no request {}", request));
    GRAFT_RETURN_IF_ERROR(engine::CheckMask(allowed, vocabulary()));
    sequence->options.allowed = std::move(allowed);
    return absl::OkStatus();
  }

  bool Cancel(RequestId request) {
    Sequence* sequence = batcher_.Find(request);
    if (sequence != nullptr) batcher_.End(*sequence);
    return sequence != nullptr;
  }

  absl::StatusOr<std::vector<Event>> Step() {
    const auto start = std::chrono::steady_clock::now();
    const absl::Cleanup count = [&] {
      counts_.step_seconds += std::chrono::duration<double>(
                                  std::chrono::steady_clock::now() - start)
                                  .count();
    };
    absl::Cleanup lose = [&] { LoseQueuedSteps(); };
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

  EngineStats stats() const {
    EngineStats stats = counts_;
    batcher_.Report(stats);
    for (const engine::CacheLayout::Group& group : parts_->layout.groups)
      stats.cache_tokens = std::max(stats.cache_tokens,
                                    group.pages * parts_->layout.page_tokens);
    runner_.Report(stats);
    stats.wait_seconds += sampler_.waited_seconds();
    if (parts_->draft != nullptr) {
      parts_->draft->runner().Report(stats);
      stats.wait_seconds += parts_->draft->waited_seconds();
    }
    return stats;
  }

  bool idle() const { return batcher_.empty(); }
  int64_t vocabulary() const { return runner_.outputs().vocabulary(); }
  const engine::Assembly& parts() const { return *parts_; }

 private:
  // Leaves the results of `batch`, or else of the next step, with the sampler.
  absl::Status Run(Batch& batch) {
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

  absl::Status LaunchNext(Batch& batch) {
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
    }
    return absl::OkStatus();
  }

  absl::Status Guess(Batch& batch) {
    if (parts_->draft != nullptr)
      GRAFT_RETURN_IF_ERROR(parts_->draft->Guess(batch, vocabulary()));
    for (Piece& piece : batch) {
      if (piece.picks <= 1) continue;
      if (parts_->draft == nullptr)
        piece.guesses =
            engine::GuessFromNgrams(piece.sequence->tokens, piece.picks - 1);
      piece.count = piece.picks = 1 + std::ssize(piece.guesses);
      counts_.drafted_tokens += std::ssize(piece.guesses);
    }
    return absl::OkStatus();
  }

  // Each pick is the token that the request would have had without guesses, as
  // long as those before it were right.
  void Commit(const Piece& piece, std::vector<Event>& events) {
    Sequence& sequence = *piece.sequence;
    if (sequence.ended) return;
    if (!piece.error.ok()) return Fail(sequence, piece.error, events);
    sequence.unread -= piece.picks > 0 ? 1 : 0;
    Finish finish = Finish::kNone;
    int64_t accepted = 0;
    for (; accepted < piece.picks; ++accepted) {
      const int64_t token = sampler_.TokenAt(piece.row + accepted);
      if (token < 0) return Fail(sequence, NoToken(sequence), events);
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

  Finish Give(Sequence& sequence, int64_t row, std::vector<Event>& events) {
    Event& event = events.emplace_back(
        Event{.request = sequence.id,
              .token = sampler_.TokenAt(row),
              .cached_tokens = sequence.cached.value_or(0)});
    if (const std::optional<int64_t>& top = sequence.options.logprobs)
      sampler_.Score(row, *top, event);
    engine::Append(sequence, event.token);
    ++counts_.generated_tokens;
    if (std::ranges::binary_search(sequence.options.stop, event.token)) {
      event.finish = Finish::kStop;
    } else if (std::ssize(sequence.tokens) == sequence.end) {
      event.finish = Finish::kLength;
    }
    return event.finish;
  }

  absl::Status NoToken(const Sequence& sequence) const {
    return InvalidArgument(
        "after {} tokens, every logit that may be picked is NaN or -inf{}",
        sequence.tokens.size(),
        parts_->may_overflow
            ? "; if the model overflows f16, run it in bf16 or f32"
            : "");
  }

  void Fail(Sequence& sequence, absl::Status error,
            std::vector<Event>& events) {
    events.push_back({.request = sequence.id,
                      .finish = Finish::kError,
                      .error = std::move(error)});
    batcher_.End(sequence);
  }

  // A bad index is that of one request, which shows once they run alone.
  absl::Status Blame(const Batch& batch, const absl::Status& status,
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

  void LoseQueuedSteps() {
    runner_.Wait().IgnoreError();
    ahead_.clear();
    batcher_.PreemptAll();
  }

  const std::unique_ptr<engine::Assembly> parts_;
  engine::Runner& runner_;
  engine::Sampler& sampler_;
  engine::Batcher batcher_;
  const bool runs_behind_;
  Batch ahead_;
  RequestId next_id_ = 0;
  EngineStats counts_;
};

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

absl::StatusOr<Engine> Engine::Create(const GenerativeModel& model,
                                      std::shared_ptr<Device> device,
                                      const EngineOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(auto parts,
                         engine::Assemble(model, std::move(device), options));
  return Engine(std::make_unique<State>(std::move(parts)));
}

absl::StatusOr<RequestId> Engine::Add(std::span<const int64_t> prompt,
                                      const RequestOptions& options) {
  return state_->Add(prompt, options);
}

absl::Status Engine::Allow(RequestId request, TokenMask allowed) {
  return state_->Allow(request, std::move(allowed));
}

bool Engine::Cancel(RequestId request) { return state_->Cancel(request); }
absl::StatusOr<std::vector<Event>> Engine::Step() { return state_->Step(); }
bool Engine::idle() const { return state_->idle(); }
int64_t Engine::capacity() const { return state_->parts().capacity; }
int64_t Engine::vocabulary() const { return state_->vocabulary(); }
EngineStats Engine::stats() const { return state_->stats(); }

const std::string& Engine::why_unpacked() const {
  return state_->parts().why_unpacked;
}

const std::vector<Remark>& Engine::remarks() const {
  return state_->parts().runner->remarks();
}

const std::vector<Remark>& Engine::fusions() const {
  return state_->parts().runner->fusions();
}

std::optional<std::string> WhyUnpacked(const GenerativeModel& model,
                                       const EngineOptions& options,
                                       const DeviceInfo& device) {
  const absl::StatusOr<DecoderModel> proved =
      DecoderModel::From(model, engine::DecoderOptionsFor(options));
  if (!proved.ok() || proved->encoder) return std::nullopt;
  return Message(
      engine::PackedModel::From(
          *proved, engine::Settled(options, *proved, device.backend), device, 0)
          .status());
}

}  // namespace graft

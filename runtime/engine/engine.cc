#include "graft/runtime/engine.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/engine/ranked_generation.h"
#include "graft/runtime/engine/step_loop.h"
#include "graft/runtime/ranks/fingerprint.h"
#include "graft/runtime/ranks/ranked.h"

namespace graft {

class Engine::State : public engine::StepLoop {
 public:
  using StepLoop::StepLoop;

  absl::StatusOr<RequestId> Add(std::span<const int64_t> prompt,
                                RequestOptions options) {
    const int64_t capacity = parts().capacity;
    GRAFT_RETURN_IF_ERROR(
        engine::CheckRequest(prompt, options, vocabulary(), capacity));
    const int64_t length = std::ssize(prompt);
    const auto sequence = std::make_shared<engine::Sequence>(
        engine::Sequence{.id = next_id_++,
                         .tokens = {prompt.begin(), prompt.end()},
                         .prompt = length});
    options.max_new = std::min(options.max_new, capacity - length);
    engine::Configure(*sequence, std::move(options), parts().config);
    batcher().Add(sequence);
    return sequence->id;
  }

  absl::Status Allow(RequestId request, const TokenMask& allowed) {
    GRAFT_ASSIGN_OR_RETURN(engine::Sequence* const sequence, Find(request));
    GRAFT_RETURN_IF_ERROR(engine::CheckMask(allowed, vocabulary()));
    sequence->options.allowed = allowed;
    return absl::OkStatus();
  }

  absl::Status Cancel(RequestId request) {
    GRAFT_ASSIGN_OR_RETURN(engine::Sequence* const sequence, Find(request));
    batcher().End(*sequence);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<engine::Sequence*> Find(RequestId request) {
    if (engine::Sequence* sequence = batcher().Find(request)) return sequence;
    return absl::NotFoundError(fmt::format("there is no request {}", request));
  }

  RequestId next_id_ = 0;
};

Engine::Engine(std::unique_ptr<Ranked<State>> state)
    : state_(std::move(state)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

absl::StatusOr<Engine> Engine::Create(const GenerativeModel& model,
                                      const std::shared_ptr<Device>& device,
                                      const EngineOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(const engine::Models models,
                         engine::PrepareModels(model, *device, options));
  const auto make = [&](size_t local, std::shared_ptr<Device> own)
      -> absl::StatusOr<std::unique_ptr<State>> {
    GRAFT_ASSIGN_OR_RETURN(auto parts,
                           engine::Assemble(models, local, std::move(own)));
    return std::make_unique<State>(std::move(parts));
  };
  const EngineOptions& o = options;
  GRAFT_ASSIGN_OR_RETURN(
      auto state,
      Ranked<State>::Create(
          device,
          {"making an engine",
           ranks::Arguments(o.capacity, o.max_requests, o.step_tokens,
                            o.page_tokens, o.cache_tokens, o.fp8_cache,
                            o.prefix_cache, o.batch_invariant, o.draft_tokens)},
          make));
  return Engine(std::move(state));
}

absl::StatusOr<RequestId> Engine::Add(std::span<const int64_t> prompt,
                                      const RequestOptions& options) {
  const RequestOptions& o = options;
  const auto sampling = engine::FieldsOf(o.sampling);
  return state_->Each(
      {"adding a request",
       ranks::Arguments(prompt, o.max_new, sampling, o.frequency_penalty,
                        o.presence_penalty, o.logit_bias, o.stop, o.ignore_eos,
                        o.min_new, o.logprobs, o.allowed)},
      [&](State& state) { return state.Add(prompt, options); });
}

absl::Status Engine::Allow(RequestId request, const TokenMask& allowed) {
  return state_->Each(
      {"allowing tokens", ranks::Arguments(request, allowed)},
      [&](State& state) { return state.Allow(request, allowed); });
}

bool Engine::Cancel(RequestId request) {
  return state_
      ->Each({"cancelling a request", ranks::Arguments(request)},
             [&](State& state) { return state.Cancel(request); })
      .ok();
}

absl::StatusOr<std::vector<Event>> Engine::Step() {
  return state_->Each({"a step"}, [&](State& state, std::string& outcome) {
    absl::StatusOr<std::vector<Event>> events = state.Step();
    if (!events.ok() || state_->group() == nullptr) return events;
    Tokens said;
    for (const Event& event : *events)
      said.insert(said.end(), {event.request, event.token});
    outcome = ranks::Fingerprint(said);
    return events;
  });
}

bool Engine::idle() const { return state_->first().batcher().empty(); }
int64_t Engine::capacity() const { return state_->first().parts().capacity; }
int64_t Engine::vocabulary() const { return state_->first().vocabulary(); }
EngineStats Engine::stats() const { return state_->first().stats(); }

const std::string& Engine::why_unpacked() const {
  return state_->first().parts().why_unpacked;
}

const std::vector<Remark>& Engine::remarks() const {
  return state_->first().parts().runner->remarks();
}

const std::vector<Remark>& Engine::fusions() const {
  return state_->first().parts().runner->fusions();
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

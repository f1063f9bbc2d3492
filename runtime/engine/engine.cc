#include "graft/runtime/engine.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/engine/step_loop.h"

namespace graft {

class Engine::State : public engine::StepLoop {
 public:
  using StepLoop::StepLoop;

  RequestId next_id =
      0;  // NOLINT(misc-non-private-member-variables-in-classes)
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
  GRAFT_RETURN_IF_ERROR(
      engine::CheckRequest(prompt, options, vocabulary(), capacity()));
  const int64_t length = std::ssize(prompt);
  const auto sequence = std::make_shared<engine::Sequence>(
      engine::Sequence{.id = state_->next_id++,
                       .tokens = {prompt.begin(), prompt.end()},
                       .prompt = length});
  RequestOptions bounded = options;
  bounded.max_new = std::min(options.max_new, capacity() - length);
  engine::Configure(*sequence, std::move(bounded), state_->parts().config);
  state_->batcher().Add(sequence);
  return sequence->id;
}

absl::Status Engine::Allow(RequestId request, TokenMask allowed) {
  engine::Sequence* sequence = state_->batcher().Find(request);
  if (sequence == nullptr)
    return absl::NotFoundError(fmt::format("there is no request {}", request));
  GRAFT_RETURN_IF_ERROR(engine::CheckMask(allowed, vocabulary()));
  sequence->options.allowed = std::move(allowed);
  return absl::OkStatus();
}

bool Engine::Cancel(RequestId request) {
  engine::Sequence* sequence = state_->batcher().Find(request);
  if (sequence != nullptr) state_->batcher().End(*sequence);
  return sequence != nullptr;
}

absl::StatusOr<std::vector<Event>> Engine::Step() { return state_->Step(); }
bool Engine::idle() const { return state_->batcher().empty(); }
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

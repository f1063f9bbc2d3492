#include "graft/runtime/decoder.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/runtime/plan.h"
#include "graft/runtime/step_graph.h"

namespace graft {
namespace {

constexpr int64_t kTokenBytes = sizeof(int64_t);

}  // namespace

struct Decoder::State {
  std::shared_ptr<Device> device;
  StepGraph step;
  std::vector<Remark> remarks;
  std::vector<Buffer> buffers;
  std::unique_ptr<Plan> prompt;  // Null if the model takes one token at a time.
  std::unique_ptr<Plan> decode;
  int64_t chunk = 1;

  int64_t cached = 0;      // Tokens that the model has seen.
  int64_t predicted = 0;   // The likeliest token after those.
  bool generated = false;  // Whether `predicted` is part of the sequence.
  Tensor logits;

  int64_t* TokenAt(int64_t position) const {
    return static_cast<int64_t*>(buffers[StepGraph::kTokens].get()) + position;
  }

  absl::StatusOr<std::unique_ptr<Plan>> MakePlan(
      const Phase& phase, std::optional<LiveSymbol> live) const {
    LoweringOptions layout = step.layout;
    layout.live = std::move(live);
    return In(phase.name,
              Plan::Create(step.graph, phase, layout, buffers, *device));
  }

  absl::Status CheckRoom(int64_t added) const {
    if (added <= step.capacity - cached) return absl::OkStatus();
    return OutOfRange(
        "{} more tokens after {} exceed the KV capacity of {} tokens", added,
        cached, step.capacity);
  }

  // Runs steps of `size` tokens from `start` on, until they reach `end`.
  absl::Status Run(Plan& plan, int64_t start, int64_t end, int64_t size) const {
    absl::Status status;
    for (int64_t past = start; past < end && status.ok(); past += size) {
      status = plan.Launch({{kPastSymbol, past}, {kNewSymbol, size}});
    }
    status.Update(plan.Wait());
    return status;
  }

  // Makes the first `end` tokens the sequence, once nothing can fail any more.
  absl::Status Accept(int64_t end) {
    Tensor latest(DType::kF32,
                  {step.buffers[StepGraph::kLogits].shape[0].offset()});
    GRAFT_RETURN_IF_ERROR(device->Read(latest.mutable_data(),
                                       buffers[StepGraph::kLogits].get(),
                                       latest.byte_size()));
    GRAFT_RETURN_IF_ERROR(device->Read(&predicted, TokenAt(end), kTokenBytes));
    logits = std::move(latest);
    cached = end;
    return absl::OkStatus();
  }
};

Decoder::Decoder(std::unique_ptr<State> state) : state_(std::move(state)) {}
Decoder::Decoder(Decoder&&) noexcept = default;
Decoder& Decoder::operator=(Decoder&&) noexcept = default;
Decoder::~Decoder() = default;

absl::StatusOr<Decoder> Decoder::Create(const Graph& model,
                                        std::shared_ptr<Device> device,
                                        const DecoderOptions& options) {
  if (const Range allowed{1, kMaxSymbolValue};
      !allowed.Contains(options.capacity) ||
      !allowed.Contains(options.prompt_chunk)) {
    return InvalidArgument("capacity {} and prompt chunk {} must be in {}",
                           options.capacity, options.prompt_chunk,
                           allowed.ToString());
  }
  auto state = std::make_unique<State>();
  state->device = std::move(device);
  GRAFT_ASSIGN_OR_RETURN(state->step, MakeStepGraph(model, options.capacity));
  StepGraph& step = state->step;
  state->chunk = std::min(step.has_cache ? options.prompt_chunk : step.capacity,
                          step.graph.symbols[kNewSymbol].max);
  std::vector<Phase> phases = {{kDecodePhase, {{kNewSymbol, {1, 1}}}}};
  if (state->chunk > 1)
    phases.insert(phases.begin(),
                  {kPromptPhase, {{kNewSymbol, {1, state->chunk}}}});
  GRAFT_ASSIGN_OR_RETURN(
      state->remarks, FuseFor(step.graph, *state->device, options.arm, phases));
  for (const Type& type : step.buffers) {
    GRAFT_ASSIGN_OR_RETURN(
        state->buffers.emplace_back(),
        In("KV cache", AllocateFor(*state->device, type, {})));
  }
  if (state->chunk > 1) {
    GRAFT_ASSIGN_OR_RETURN(state->prompt,
                           state->MakePlan(phases[0], std::nullopt));
  }
  GRAFT_ASSIGN_OR_RETURN(
      state->decode,
      state->MakePlan(phases.back(),
                      step.has_cache ? std::optional(LiveSymbol{kPastSymbol})
                                     : std::nullopt));
  return Decoder(std::move(state));
}

absl::Status Decoder::Feed(std::span<const int64_t> tokens) {
  State& s = *state_;
  if (tokens.empty()) return InvalidArgument("there are no tokens to feed");
  const int64_t vocabulary =
      s.step.buffers[StepGraph::kLogits].shape[0].offset();
  for (const int64_t token : tokens) {
    if (token < 0 || token >= vocabulary)
      return InvalidArgument("token {} is outside the vocabulary of {} tokens",
                             token, vocabulary);
  }
  std::vector<int64_t> pending(s.generated ? 1 : 0, s.predicted);
  pending.insert(pending.end(), tokens.begin(), tokens.end());
  GRAFT_RETURN_IF_ERROR(s.CheckRoom(std::ssize(pending)));
  for (int64_t done = 0; done < std::ssize(pending); done += s.chunk) {
    const int64_t size = std::min(s.chunk, std::ssize(pending) - done);
    const int64_t past = s.cached + done;
    GRAFT_RETURN_IF_ERROR(
        s.device->Write(s.TokenAt(past), &pending[done], size * kTokenBytes));
    GRAFT_RETURN_IF_ERROR(
        s.Run(size == 1 ? *s.decode : *s.prompt, past, past + size, size));
  }
  GRAFT_RETURN_IF_ERROR(s.Accept(s.cached + std::ssize(pending)));
  s.generated = false;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> Decoder::Generate(int64_t count) {
  State& s = *state_;
  if (count < 0) return InvalidArgument("cannot generate {} tokens", count);
  if (s.cached == 0)
    return absl::FailedPreconditionError("feed a prompt before generating");
  if (count == 0) return std::vector<int64_t>();
  // A prediction that is not yet part of the sequence is the first token.
  const int64_t steps = s.generated ? count : count - 1;
  GRAFT_RETURN_IF_ERROR(s.CheckRoom(steps));
  const int64_t end = s.cached + steps;
  GRAFT_RETURN_IF_ERROR(
      s.device->Write(s.TokenAt(s.cached), &s.predicted, kTokenBytes));
  GRAFT_RETURN_IF_ERROR(s.Run(*s.decode, s.cached, end, 1));
  std::vector<int64_t> tokens(count);
  GRAFT_RETURN_IF_ERROR(s.device->Read(
      tokens.data(), s.TokenAt(end + 1 - count), count * kTokenBytes));
  if (steps > 0) GRAFT_RETURN_IF_ERROR(s.Accept(end));
  s.generated = true;
  return tokens;
}

absl::Status Decoder::Reset() {
  State& s = *state_;
  // A graph over a fixed capacity reads all of its cache.
  for (size_t i = StepGraph::kLogits + 1; i < s.buffers.size(); ++i) {
    const Type& type = s.step.buffers[i];
    GRAFT_RETURN_IF_ERROR(
        s.device->Zero(s.buffers[i].get(),
                       ElementCount(type.shape).offset() * SizeOf(type.dtype)));
  }
  s.cached = 0;
  s.generated = false;
  s.logits = {};
  return absl::OkStatus();
}

const Tensor& Decoder::logits() const { return state_->logits; }

int64_t Decoder::length() const {
  return state_->cached + (state_->generated ? 1 : 0);
}

DecoderStats Decoder::stats() const {
  const Plan& decode = *state_->decode;
  return {state_->step.capacity,
          (state_->prompt != nullptr ? *state_->prompt : decode).fused_sites(),
          decode.fused_sites(), decode.recordings()};
}

const std::vector<Remark>& Decoder::remarks() const { return state_->remarks; }

}  // namespace graft

// The graft_engine functions.
#include "graft/runtime/engine.h"

#include "graft/backends/communicator.h"
#include "graft/backends/device.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/c/generation.h"

namespace graft::c {

// An event, and what it points to.
struct HeldEvent {
  graft_event event = {};
  std::string message;
  std::vector<graft_scored_token> top;
};

}  // namespace graft::c

struct graft_engine {  // NOLINT(readability-identifier-naming)
  graft::Engine engine;
  graft_ranks ranks;
  std::vector<graft::c::HeldEvent> events;
  graft_stats stats = {};
};

namespace graft::c {
namespace {

static_assert(static_cast<int>(Finish::kStop) == GRAFT_FINISH_STOP &&
              static_cast<int>(Finish::kLength) == GRAFT_FINISH_LENGTH &&
              static_cast<int>(Finish::kError) == GRAFT_FINISH_ERROR);

EngineOptions EngineOptionsOf(const Options& options,
                              const graft_engine_options& given) {
  EngineOptions wanted{.arm = options.arm,
                       .step_tokens = given.step_tokens,
                       .cache_tokens = given.cache_tokens,
                       .fp8_cache = given.fp8_cache != 0,
                       .prefix_cache = given.no_prefix_cache == 0,
                       .batch_invariant = given.batch_invariant != 0,
                       .draft_tokens = given.draft_tokens};
  if (options.capacity) wanted.capacity = *options.capacity;
  if (given.max_requests != 0) wanted.max_requests = given.max_requests;
  if (given.page_tokens != 0) wanted.page_tokens = given.page_tokens;
  return wanted;
}

absl::StatusOr<GenerativeModel> ReadDraft(const graft_engine_options& given,
                                          const DLDataType* dtype) {
  if (given.draft == nullptr)
    return OpenGenerativeModel(given.draft_path, dtype);
  if (given.draft_path == nullptr) return ReadGenerativeModel(given.draft);
  return InvalidArgument("engine_options has both draft and draft_path");
}

// The options are checked before `load` reads the model.
absl::Status NewEngine(
    absl::FunctionRef<absl::StatusOr<GenerativeModel>()> load,
    const DLDataType* dtype, const graft_options* general,
    const graft_engine_options* own, graft_engine** result) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("engine", result));
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadRunOptions(general));
  GRAFT_ASSIGN_OR_RETURN(const graft_engine_options given,
                         ReadSized("engine_options", own));
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device, options.Open());
  GRAFT_ASSIGN_OR_RETURN(const GenerativeModel model, load());
  EngineOptions wanted = EngineOptionsOf(options, given);
  absl::StatusOr<GenerativeModel> draft;
  if (given.draft != nullptr || given.draft_path != nullptr) {
    draft = ReadDraft(given, dtype);
    if (!draft.ok()) return In("the draft model", draft.status());
    wanted.draft = &*draft;
  }
  GRAFT_ASSIGN_OR_RETURN(Engine engine, Engine::Create(model, device, wanted));
  *result = new graft_engine{std::move(engine), {device}};
  return absl::OkStatus();
}

absl::StatusOr<std::map<int64_t, double>> ReadBiases(
    const graft_request_options& given) {
  GRAFT_ASSIGN_OR_RETURN(
      const Tokens tokens,
      ReadList("options.bias_tokens", given.bias_tokens, given.bias_count));
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<double> values,
      ReadList("options.biases", given.biases, given.bias_count));
  std::map<int64_t, double> biases;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (!biases.emplace(tokens[i], values[i]).second)
      return InvalidArgument("options.bias_tokens has {} twice", tokens[i]);
  }
  return biases;
}

absl::StatusOr<RequestOptions> ReadRequestOptions(
    const graft_request_options* given) {
  GRAFT_ASSIGN_OR_RETURN(const graft_request_options o,
                         ReadSized("options", given));
  RequestOptions options{.sampling = SamplingOf(o),
                         .frequency_penalty = o.frequency_penalty,
                         .presence_penalty = o.presence_penalty,
                         .ignore_eos = o.ignore_eos != 0,
                         .min_new = o.min_new};
  if (o.max_new != 0) options.max_new = o.max_new;
  if (o.logprobs != 0 || o.top_count != 0) options.logprobs = o.top_count;
  GRAFT_ASSIGN_OR_RETURN(options.logit_bias, ReadBiases(o));
  GRAFT_ASSIGN_OR_RETURN(options.stop,
                         ReadList("options.stop", o.stop, o.stop_count));
  GRAFT_ASSIGN_OR_RETURN(
      options.allowed, ReadList("options.allowed", o.allowed, o.allowed_words));
  return options;
}

absl::Status AddRequest(graft_engine* handle, const int64_t* prompt,
                        size_t count, const graft_request_options* given,
                        int64_t* request) {
  if (request != nullptr) *request = -1;
  GRAFT_RETURN_IF_ERROR(NotNull({{"engine", handle}, {"request", request}}));
  GRAFT_ASSIGN_OR_RETURN(const Tokens tokens,
                         ReadList("prompt", prompt, count));
  GRAFT_ASSIGN_OR_RETURN(const RequestOptions options,
                         ReadRequestOptions(given));
  GRAFT_ASSIGN_OR_RETURN(*request, handle->engine.Add(tokens, options));
  return absl::OkStatus();
}

void Hold(const Event& event, HeldEvent& held) {
  held.message = std::string(event.error.message());
  for (const ScoredToken& scored : event.top)
    held.top.push_back({scored.token, scored.logprob});
  held.event = {.request = event.request,
                .token = event.token,
                .finish = static_cast<graft_finish>(event.finish),
                .error = CodeOf(event.error.code()),
                .message = held.message.c_str(),
                .logprob = event.logprob,
                .top = held.top.data(),
                .top_count = held.top.size(),
                .cached_tokens = event.cached_tokens};
}

absl::Status StepEngine(graft_engine* handle) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"engine", handle}}));
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Event> events,
                         handle->engine.Step());
  std::vector<HeldEvent> held(events.size());
  for (size_t i = 0; i < events.size(); ++i) Hold(events[i], held[i]);
  handle->events.swap(held);
  return absl::OkStatus();
}

}  // namespace
}  // namespace graft::c

using graft::c::Guard;

graft_status graft_engine_create(const graft_model* model,
                                 const graft_options* options,
                                 const graft_engine_options* engine_options,
                                 graft_engine** engine) {
  return Guard([&] {
    return graft::c::NewEngine(
        [&] { return graft::c::ReadGenerativeModel(model); }, nullptr, options,
        engine_options, engine);
  });
}

graft_status graft_engine_open(const char* path, const DLDataType* dtype,
                               const graft_options* options,
                               const graft_engine_options* engine_options,
                               graft_engine** engine) {
  return Guard([&] {
    return graft::c::NewEngine(
        [&] { return graft::c::OpenGenerativeModel(path, dtype); }, dtype,
        options, engine_options, engine);
  });
}

void graft_engine_free(graft_engine* engine) { delete engine; }

int64_t graft_engine_capacity(const graft_engine* engine) {
  return engine != nullptr ? engine->engine.capacity() : 0;
}

int64_t graft_engine_vocabulary(const graft_engine* engine) {
  return engine != nullptr ? engine->engine.vocabulary() : 0;
}

const char* graft_engine_why_unpacked(const graft_engine* engine) {
  return engine != nullptr ? engine->engine.why_unpacked().c_str() : "";
}

graft_status graft_engine_add(graft_engine* engine, const int64_t* prompt,
                              size_t count,
                              const graft_request_options* options,
                              int64_t* request) {
  return Guard([&] {
    return graft::c::AddRequest(engine, prompt, count, options, request);
  });
}

graft_status graft_engine_allow(graft_engine* engine, int64_t request,
                                const uint32_t* allowed, size_t words) {
  return Guard([&]() -> absl::Status {
    GRAFT_RETURN_IF_ERROR(graft::c::NotNull({{"engine", engine}}));
    GRAFT_ASSIGN_OR_RETURN(const graft::TokenMask mask,
                           graft::c::ReadList("allowed", allowed, words));
    return engine->engine.Allow(request, mask);
  });
}

graft_status graft_engine_cancel(graft_engine* engine, int64_t request) {
  return Guard([&]() -> absl::Status {
    GRAFT_RETURN_IF_ERROR(graft::c::NotNull({{"engine", engine}}));
    if (engine->engine.Cancel(request)) return absl::OkStatus();
    if (const graft::Communicator* peers = engine->ranks.device->communicator())
      GRAFT_RETURN_IF_ERROR(peers->status());
    return absl::NotFoundError(
        fmt::format("request {} is not running or waiting", request));
  });
}

graft_status graft_engine_step(graft_engine* engine) {
  if (engine != nullptr) engine->events.clear();
  return Guard([&] { return graft::c::StepEngine(engine); });
}

const graft_event* graft_engine_event(const graft_engine* engine,
                                      size_t index) {
  return engine != nullptr && index < engine->events.size()
             ? &engine->events[index].event
             : nullptr;
}

int graft_engine_idle(const graft_engine* engine) {
  return engine == nullptr || engine->engine.idle() ? 1 : 0;
}

const graft_stats* graft_engine_stats(graft_engine* engine) {
  if (engine == nullptr) return nullptr;
  const graft::EngineStats now = engine->engine.stats();
  engine->stats = {.running = now.running,
                   .waiting = now.waiting,
                   .cache_tokens = now.cache_tokens,
                   .cache_bytes = now.cache_bytes,
                   .pages = now.pages,
                   .used_pages = now.used_pages,
                   .steps = now.steps,
                   .computed_tokens = now.computed_tokens,
                   .cached_tokens = now.cached_tokens,
                   .generated_tokens = now.generated_tokens,
                   .drafted_tokens = now.drafted_tokens,
                   .accepted_tokens = now.accepted_tokens,
                   .preemptions = now.preemptions,
                   .recordings = now.recordings,
                   .step_seconds = now.step_seconds,
                   .wait_seconds = now.wait_seconds};
  return &engine->stats;
}

const graft_ranks* graft_engine_ranks(const graft_engine* engine) {
  return engine != nullptr ? &engine->ranks : nullptr;
}

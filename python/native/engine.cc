// Engines. Python keeps two threads off one handle.
#include "native.h"
#include "options.h"
#include "ranks.h"

namespace graft::python {
namespace {

// max_requests, step_tokens, page_tokens, cache_tokens, fp8_cache,
// prefix_cache, batch_invariant and draft_tokens.
using EngineSettings =
    std::tuple<int64_t, int64_t, int64_t, int64_t, bool, bool, bool, int64_t>;
// temperature, top_k, top_p, min_p, repetition_penalty and seed.
using Sampling = std::tuple<double, int64_t, double, double, double, uint64_t>;
// frequency_penalty, presence_penalty, and tokens with their biases.
using Shifts = std::tuple<double, double, Tokens, std::vector<double>>;
using Mask = nb::ndarray<nb::ro>;

// Empty for None.
std::vector<uint32_t> WordsOf(nb::handle given) {
  if (given.is_none()) return {};
  Mask mask;
  if (!nb::try_cast(given, mask) || mask.device_type() != kDLCPU ||
      (mask.dtype() != nb::dtype<int32_t>() &&
       mask.dtype() != nb::dtype<uint32_t>()))
    Raise("a mask must be an array of int32 or uint32 in host memory");
  if (mask.size() == 0 || mask.ndim() == 0 ||
      mask.size() != mask.shape(mask.ndim() - 1))
    Raise("a mask must be one row of at least one word");
  const auto* first = static_cast<const uint32_t*>(mask.data());
  const int64_t stride = mask.stride(mask.ndim() - 1);
  std::vector<uint32_t> words(mask.size());
  for (int64_t i = 0; i < std::ssize(words); ++i) words[i] = first[i * stride];
  return words;
}

// `draft` is None, a model, or a path as bytes.
graft_engine_options EngineOptions(const EngineSettings& settings,
                                   nb::handle draft) {
  const auto [max_requests, step_tokens, page_tokens, cache_tokens, fp8_cache,
              prefix_cache, batch_invariant, draft_tokens] = settings;
  graft_engine_options options = {.size = sizeof(options),
                                  .max_requests = max_requests,
                                  .step_tokens = step_tokens,
                                  .page_tokens = page_tokens,
                                  .cache_tokens = cache_tokens,
                                  .fp8_cache = fp8_cache ? 1 : 0,
                                  .no_prefix_cache = prefix_cache ? 0 : 1,
                                  .batch_invariant = batch_invariant ? 1 : 0,
                                  .draft_tokens = draft_tokens};
  if (nb::isinstance<nb::bytes>(draft)) {
    options.draft_path = nb::borrow<nb::bytes>(draft).c_str();
  } else if (!draft.is_none()) {
    options.draft = ModelOf(draft);
  }
  return options;
}

// `model` is a model, or a path as bytes.
Handle<graft_engine> NewEngine(nb::handle model, const Half& dtype,
                               const Request& request,
                               const graft_engine_options& own) {
  const Options options(request);
  if (!nb::isinstance<nb::bytes>(model)) {
    return Make(graft_engine_create, graft_engine_free, ModelOf(model),
                options.get(), &own);
  }
  return Make(graft_engine_open, graft_engine_free,
              nb::borrow<nb::bytes>(model).c_str(), Conversion(dtype).get(),
              options.get(), &own);
}

class Engine {
 public:
  Engine(nb::handle model, const Half& dtype, const Request& request,
         const EngineSettings& settings, nb::handle draft)
      : handle_(
            NewEngine(model, dtype, request, EngineOptions(settings, draft))) {}

  int64_t Add(const Tokens& prompt, int64_t max_new, const Sampling& sampling,
              const Shifts& shifts, const Tokens& stop, bool ignore_eos,
              int64_t min_new, std::optional<int64_t> logprobs,
              nb::handle mask) const {
    const auto [temperature, top_k, top_p, min_p, penalty, seed] = sampling;
    const auto& [frequency, presence, biased, biases] = shifts;
    const std::vector<uint32_t> allowed = WordsOf(mask);
    const graft_request_options options = {
        .size = sizeof(options),
        .max_new = max_new,
        .temperature = temperature,
        .top_k = top_k,
        .top_p = top_p,
        .min_p = min_p,
        .repetition_penalty = penalty,
        .seed = seed,
        .stop = stop.data(),
        .stop_count = stop.size(),
        .ignore_eos = ignore_eos ? 1 : 0,
        .min_new = min_new,
        .frequency_penalty = frequency,
        .presence_penalty = presence,
        .bias_tokens = biased.data(),
        .biases = biases.data(),
        .bias_count = std::min(biased.size(), biases.size()),
        .logprobs = logprobs ? 1 : 0,
        .top_count = logprobs.value_or(0),
        .allowed = allowed.data(),
        .allowed_words = allowed.size()};
    int64_t request = -1;
    Check(TryBriefCall(graft_engine_add, prompt.data(), prompt.size(), &options,
                       &request));
    return request;
  }

  void Allow(int64_t request, nb::handle mask) const {
    const std::vector<uint32_t> allowed = WordsOf(mask);
    Check(TryBriefCall(graft_engine_allow, request, allowed.data(),
                       allowed.size()));
  }

  bool Cancel(int64_t request) {
    const size_t dropped = std::erase_if(
        unread_, [&](const graft_event* e) { return e->request == request; });
    const graft_status status = TryBriefCall(graft_engine_cancel, request);
    if (status == GRAFT_NOT_FOUND) return dropped > 0;
    Check(status);
    return true;
  }

  // Ctrl-C raises as this returns, so the events wait for TakeEvents.
  void Step() {
    if (!unread_.empty()) return;
    const graft_status status = TryCall(graft_engine_step, handle_.get());
    while (const graft_event* event =
               graft_engine_event(handle_.get(), unread_.size()))
      unread_.push_back(event);
    Check(status);
  }

  nb::list TakeEvents() {
    nb::list events;
    for (const graft_event* event : unread_) {
      nb::list top;
      for (const auto& scored : std::span(event->top, event->top_count))
        top.append(nb::make_tuple(scored.token, scored.logprob));
      events.append(nb::make_tuple(
          event->request, event->token, static_cast<int>(event->finish),
          static_cast<int>(event->error), nb::bytes(event->message),
          event->logprob, top, event->cached_tokens));
    }
    unread_.clear();
    return events;
  }

  bool Idle() const {
    return unread_.empty() && graft_engine_idle(handle_.get()) != 0;
  }

  nb::tuple Stats() const {
    const graft_stats& s = *graft_engine_stats(handle_.get());
    return nb::make_tuple(s.running, s.waiting, s.cache_tokens, s.cache_bytes,
                          s.pages, s.used_pages, s.steps, s.computed_tokens,
                          s.cached_tokens, s.generated_tokens, s.drafted_tokens,
                          s.accepted_tokens, s.preemptions, s.recordings,
                          s.step_seconds, s.wait_seconds);
  }

  int64_t Capacity() const { return graft_engine_capacity(handle_.get()); }
  int64_t Vocabulary() const { return graft_engine_vocabulary(handle_.get()); }
  nb::bytes WhyUnpacked() const {
    return nb::bytes(graft_engine_why_unpacked(handle_.get()));
  }
  const graft_ranks* Ranks() const { return graft_engine_ranks(handle_.get()); }

 private:
  // It takes less time than getting the GIL back from a busy thread does,
  // unless it waits for other ranks.
  template <class Function, class... Arguments>
  graft_status TryBriefCall(Function function, Arguments... arguments) const {
    return graft_ranks_count(Ranks()) > 1
               ? TryCall(function, handle_.get(), arguments...)
               : function(handle_.get(), arguments...);
  }

  Handle<graft_engine> handle_;
  std::vector<const graft_event*> unread_;
};

}  // namespace

void BindEngine(nb::module_& module) {
  ClassWithRanks<Engine>(module, "Engine")
      .def(nb::init<nb::handle, const Half&, const Request&,
                    const EngineSettings&, nb::handle>(),
           nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none())
      .def("add", &Engine::Add, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("allow", &Engine::Allow, nb::arg(), nb::arg().none())
      .def("cancel", &Engine::Cancel)
      .def("step", &Engine::Step)
      .def("take_events", &Engine::TakeEvents)
      .def("idle", &Engine::Idle)
      .def("stats", &Engine::Stats)
      .def("capacity", &Engine::Capacity)
      .def("vocabulary", &Engine::Vocabulary)
      .def("why_unpacked", &Engine::WhyUnpacked);
}

}  // namespace graft::python

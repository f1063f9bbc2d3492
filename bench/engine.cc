#include "graft/bench/engine.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "graft/bench/clock.h"
#include "graft/bench/harness.h"
#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/pack_tokens.h"
#include "graft/runtime/decode/check_tokens.h"
#include "graft/runtime/plan.h"

namespace graft::bench {
namespace {

// About the lengths of the ShareGPT conversations.
constexpr double kMeanPrompt = 220;
constexpr double kMeanAnswer = 200;
constexpr double kSigma = 0.8;
constexpr int64_t kLongest = 2000;

constexpr int64_t kCrowd = 256;
constexpr int64_t kTimedSteps = 48;
constexpr int kTrials = 3;

// What a packed graph does.
struct Work {
  struct Site {
    double flops = 0;  // For each pair of query and key.
    double bytes = 0;  // Of a key and its value.
    int64_t window = 0;
  };

  double token_flops = 0;
  double pick_flops = 0;
  double weight_bytes = 0;  // Of the matrices that all tokens take.
  std::vector<Site> sites;

  static Work Of(const Region& body);

  // For the first `length` tokens of a request.
  double AttentionFlops(int64_t length) const {
    double flops = 0;
    for (const Site& site : sites) {
      const auto seen = static_cast<double>(std::min(length, site.window));
      flops +=
          site.flops * seen * (static_cast<double>(length) - (seen - 1) / 2);
    }
    return flops;
  }
  double CacheBytes(int64_t length) const {
    double bytes = 0;
    for (const Site& site : sites)
      bytes += site.bytes * static_cast<double>(std::min(length, site.window));
    return bytes;
  }
};

Work Work::Of(const Region& body) {
  const auto number = [](const Dim& size) {
    return static_cast<double>(
        size.Evaluate({{kNewSymbol, 1}, {kPicksSymbol, 1}}).value_or(0));
  };
  Work work;
  for (const Node& node : body.nodes) {
    const std::vector<Type> types = body.types(node.operands);
    if (const auto* op = node.As<VarlenAttention>()) {
      const VarlenSizes sizes = op->Measure(types).value_or(VarlenSizes{});
      const int64_t channels = sizes.head_dim + sizes.value_dim;
      const int64_t window = op->options.sliding_window;
      work.sites.push_back(
          {number(2 * sizes.heads * channels),
           number(sizes.kv_heads * channels * SizeOf(sizes.cache_dtype)),
           window > 0 ? window : kMaxSymbolValue});
    }
    if (!node.Is<MatMul>()) continue;
    const Dim flops =
        ElementCount(node.types[0].shape) * types[0].shape.back() * 2;
    (flops.Uses(kPicksSymbol) ? work.pick_flops : work.token_flops) +=
        number(flops);
    if (body.BehindLayout(node.operands[1]).Is<Constant>())
      work.weight_bytes +=
          number(ElementCount(types[1].shape) * SizeOf(types[1].dtype));
  }
  return work;
}

// Of the library's square product in bf16, once the clock has settled.
absl::StatusOr<double> ProductRate(Harness& harness, Device& device) {
  constexpr int64_t kSide = 8192;
  constexpr int64_t kTurns = 20;
  const Type square{DType::kBF16, {kSide, kSide}};
  Builder b;
  const Value left = b.Input("left", square);
  const Value right = b.Permute(b.Input("right", square), {1, 0});
  GRAFT_ASSIGN_OR_RETURN(
      Graph graph, b.Finish({{"product", b.Add(MatMul{}, {left, right})}}));
  std::vector<Buffer> buffers(3);
  for (Buffer& buffer : buffers) {
    GRAFT_ASSIGN_OR_RETURN(buffer, harness.Random(square.dtype, kSide * kSide));
  }
  GRAFT_ASSIGN_OR_RETURN(
      const std::unique_ptr<Plan> plan,
      Plan::Create({std::move(graph)}, {{{0}, {1}}, {{2}}}, buffers, device));
  GRAFT_ASSIGN_OR_RETURN(const double time, harness.Time(kTurns, [&](int64_t) {
    return plan->Launch({});
  }));
  return 2 * std::pow(kSide, 3) / time;
}

class EngineTimer {
 public:
  EngineTimer(Engine engine, Work work, EngineResult& result)
      : engine_(std::move(engine)), work_(std::move(work)), result_(result) {}

  absl::Status Serve(int64_t count) {
    std::map<RequestId, int64_t> lengths;
    double attention_flops = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto [prompt, answer] = result_.requests.emplace_back(
          RequestLengths{LengthAround(kMeanPrompt), LengthAround(kMeanAnswer)});
      GRAFT_ASSIGN_OR_RETURN(const RequestId id, Add(Prompt(prompt), answer));
      lengths[id] = prompt;
      attention_flops += work_.AttentionFlops(prompt);
    }
    result_.roofline = attention_flops / result_.flops_per_us;
    // The tokens of a step are counted one call before its events come.
    std::vector<int64_t> tokens;
    std::vector<int64_t> picks;
    double cache_bytes = 0;
    const auto start = std::chrono::steady_clock::now();
    while (!engine_.idle()) {
      const int64_t before = engine_.stats().computed_tokens;
      GRAFT_ASSIGN_OR_RETURN(const std::vector<Event> events, Step());
      tokens.push_back(engine_.stats().computed_tokens - before);
      picks.push_back(std::ssize(events));
      for (const Event& event : events)
        cache_bytes += work_.CacheBytes(lengths[event.request]++);
    }
    result_.time = MicrosecondsSince(start);
    result_.stats = engine_.stats();
    result_.roofline += cache_bytes / result_.bytes_per_us;
    picks.push_back(0);
    for (size_t i = 0; i < tokens.size(); ++i) {
      const double flops = work_.token_flops * static_cast<double>(tokens[i]) +
                           work_.pick_flops * static_cast<double>(picks[i + 1]);
      if (tokens[i] > 0)
        result_.roofline += std::max(flops / result_.flops_per_us,
                                     work_.weight_bytes / result_.bytes_per_us);
    }
    return absl::OkStatus();
  }

  struct Steps {
    double time = std::numeric_limits<double>::infinity();
    double host_time = 0;
    std::vector<Tokens> sequences;
  };

  // The fastest of some runs of steps, which all requests take part in.
  absl::StatusOr<Steps> Decode(int64_t requests, int64_t prompt) {
    std::map<RequestId, Tokens> texts;
    for (int64_t i = 0; i < requests; ++i) {
      Tokens tokens = Prompt(prompt);
      GRAFT_ASSIGN_OR_RETURN(const RequestId id, Add(tokens, kMaxSymbolValue));
      texts[id] = std::move(tokens);
    }
    const auto run = [&](int64_t steps) -> absl::Status {
      const size_t end = texts.rbegin()->second.size() + steps;
      while (texts.rbegin()->second.size() < end && !engine_.idle()) {
        GRAFT_ASSIGN_OR_RETURN(const std::vector<Event> events, Step());
        for (const Event& event : events)
          texts[event.request].push_back(event.token);
      }
      return absl::OkStatus();
    };
    GRAFT_RETURN_IF_ERROR(run(4));
    Steps best;
    for (int round = 0; round < kTrials; ++round) {
      const double waited = engine_.stats().wait_seconds;
      const auto start = std::chrono::steady_clock::now();
      GRAFT_RETURN_IF_ERROR(run(kTimedSteps / kTrials));
      const double time = MicrosecondsSince(start) * kTrials / kTimedSteps;
      if (time < best.time)
        best = {time, time - (engine_.stats().wait_seconds - waited) * 1e6 *
                                 kTrials / kTimedSteps};
    }
    for (auto& [id, text] : texts) {
      engine_.Cancel(id);
      best.sequences.push_back(std::move(text));
    }
    GRAFT_RETURN_IF_ERROR(Step().status());
    return best;
  }

  absl::Status ReadLongPrompt(int64_t length) {
    result_.prompt_flops = work_.token_flops * static_cast<double>(length) +
                           work_.pick_flops + work_.AttentionFlops(length);
    result_.prompt_time = result_.cached_time =
        std::numeric_limits<double>::infinity();
    for (int round = 0; round < kTrials + 1; ++round) {
      Tokens prompt = Prompt(length);
      for (double* best : {&result_.prompt_time, &result_.cached_time}) {
        const auto start = std::chrono::steady_clock::now();
        GRAFT_RETURN_IF_ERROR(Add(prompt, 1).status());
        while (!engine_.idle()) GRAFT_RETURN_IF_ERROR(Step().status());
        *best = std::min(*best, MicrosecondsSince(start));
        std::ranges::copy(Prompt(length / 10), prompt.end() - length / 10);
      }
    }
    return absl::OkStatus();
  }

  Tokens Prompt(int64_t length) {
    Tokens tokens(length);
    for (int64_t& token : tokens)
      token = static_cast<int64_t>(random_() % engine_.vocabulary());
    return tokens;
  }

 private:
  int64_t LengthAround(double mean) {
    std::lognormal_distribution<double> lengths(
        std::log(mean) - kSigma * kSigma / 2, kSigma);
    return std::clamp<int64_t>(std::llround(lengths(length_random_)), 1,
                               kLongest);
  }

  absl::StatusOr<RequestId> Add(const Tokens& prompt, int64_t answer) {
    return engine_.Add(prompt, {.max_new = answer, .ignore_eos = true});
  }

  absl::StatusOr<std::vector<Event>> Step() {
    GRAFT_ASSIGN_OR_RETURN(std::vector<Event> events, engine_.Step());
    for (const Event& event : events) GRAFT_RETURN_IF_ERROR(event.error);
    return events;
  }

  Engine engine_;
  Work work_;
  EngineResult& result_;
  std::mt19937_64 random_{1};         // NOLINT(bugprone-random-generator-seed)
  std::mt19937_64 length_random_{2};  // NOLINT(bugprone-random-generator-seed)
};

absl::StatusOr<double> DecoderStepTime(const Graph& model,
                                       const std::shared_ptr<Device>& device,
                                       const EngineOptions& options,
                                       const Tokens& prompt) {
  GRAFT_ASSIGN_OR_RETURN(
      Decoder decoder,
      Decoder::Create(model, device,
                      {.arm = options.arm,
                       .capacity = std::ssize(prompt) + 2 * kTimedSteps,
                       .fusions = options.fusions}));
  GRAFT_RETURN_IF_ERROR(decoder.Feed(prompt));
  GRAFT_RETURN_IF_ERROR(decoder.Generate(4).status());
  const auto start = std::chrono::steady_clock::now();
  GRAFT_RETURN_IF_ERROR(decoder.Generate(kTimedSteps).status());
  return MicrosecondsSince(start) / kTimedSteps;
}

}  // namespace

absl::StatusOr<EngineResult> MeasureEngine(int gpu, const Graph& model,
                                           const EngineSettings& settings) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  const std::shared_ptr<Device> device = harness.NewDevice();
  EngineOptions options = settings.engine;
  options.capacity = std::max({2 * kLongest, settings.long_prompt + 1,
                               settings.context + 2 * kTimedSteps});
  Work work;
  options.observer = [&](std::string_view pass, auto, const Graph& graph) {
    if (pass == kPackTokensPass) work = Work::Of(graph.body);
  };
  GRAFT_ASSIGN_OR_RETURN(Engine engine,
                         Engine::Create({model}, device, options));
  if (!engine.why_unpacked().empty())
    return InvalidArgument("its tokens cannot be packed: {}",
                           engine.why_unpacked());
  EngineResult result{.crowd = std::min(kCrowd, options.max_requests)};
  GRAFT_ASSIGN_OR_RETURN(result.bytes_per_us,
                         harness.ReadRate(std::llround(work.weight_bytes)));
  GRAFT_ASSIGN_OR_RETURN(result.flops_per_us, ProductRate(harness, *device));
  auto timer = std::make_unique<EngineTimer>(std::move(engine), work, result);
  GRAFT_RETURN_IF_ERROR(timer->Serve(settings.requests));
  GRAFT_RETURN_IF_ERROR(timer->ReadLongPrompt(settings.long_prompt));
  const auto prompt = static_cast<int64_t>(kMeanPrompt);
  GRAFT_ASSIGN_OR_RETURN(const auto crowd, timer->Decode(result.crowd, prompt));
  result.crowd_time = crowd.time;
  result.host_time = crowd.host_time;
  const int64_t before =
      std::max<int64_t>(settings.context - kTimedSteps / 2, 1);
  GRAFT_ASSIGN_OR_RETURN(const auto alone, timer->Decode(1, before));
  result.step_time = alone.time;
  GRAFT_ASSIGN_OR_RETURN(
      result.decoder_step_time,
      DecoderStepTime(model, device, options, timer->Prompt(before)));
  // The check has the weights in another layout, and needs the room.
  timer.reset();
  GRAFT_ASSIGN_OR_RETURN(
      result.checked_tokens,
      CheckGreedyTokens(model, device, crowd.sequences, prompt));
  return result;
}

}  // namespace graft::bench

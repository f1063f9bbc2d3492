// Continuous batching: requests join and leave between the steps of one model.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graft/runtime/decoder.h"

namespace graft {

inline constexpr int64_t kMaxTopTokens = 20;
inline constexpr int64_t kMaxDraftTokens = 15;

struct EngineOptions {
  ArmRequest arm;
  // The most tokens of one request, with its prompt. The model, or the memory
  // for the cache, may allow fewer.
  int64_t capacity = 4096;
  // That run at a time. The others wait.
  int64_t max_requests = 256;
  // The budget of a step. 0 is 8,192 on a GPU, and 512 on the CPU.
  int64_t step_tokens = 0;
  int64_t page_tokens = 0;  // 0 is 64 on a GPU, and 16 on the CPU.
  // That the cache holds in all. 0 is as many as can be used, and fit.
  int64_t cache_tokens = 0;
  bool fp8_cache = false;
  bool prefix_cache = true;
  // A request's logits have the same bits whatever runs beside it.
  bool batch_invariant = false;
  // The tokens to guess ahead of each request, and check in one step. Without a
  // draft model they are those that followed its last tokens before.
  int64_t draft_tokens = 0;
  // It has the same tokens as the model, and need only last through Create.
  const GenerativeModel* draft = nullptr;
  Fusions fusions = AllFusions();
  PassObserver observer;
};

// Token t is bit t % 32 of word t / 32. Tokens past the last word are not in
// it.
using TokenMask = std::vector<uint32_t>;

struct RequestOptions {
  // It also ends when it has the engine's capacity of tokens.
  int64_t max_new = kMaxSymbolValue;
  Sampling sampling;
  // Taken from a token's logit for each time that it has been generated, and
  // once if it has been at all. They follow the repetition penalty.
  double frequency_penalty = 0;
  double presence_penalty = 0;
  std::map<int64_t, double> logit_bias;  // Added last, by token.
  Tokens stop;
  bool ignore_eos = false;  // The generation config's stop tokens end nothing.
  int64_t min_new = 0;      // No stop token is picked before it has so many.
  // With a value, each token comes with its log-probability, and with so many
  // of the likeliest. They are the model's, before penalties and masks.
  std::optional<int64_t> logprobs;
  // Unless it is empty, the only tokens that may be picked.
  TokenMask allowed;
};

using RequestId = int64_t;

enum class Finish : uint8_t { kNone, kStop, kLength, kError };

constexpr auto EnumNames(Finish) {
  return std::array{"none", "stop", "length", "error"};
}

struct ScoredToken {
  int64_t token = 0;
  float logprob = 0;

  bool operator==(const ScoredToken&) const = default;
};

// A request's next token, or the error that ends it.
struct Event {
  RequestId request = 0;
  int64_t token = -1;
  Finish finish = Finish::kNone;
  absl::Status error;
  float logprob = 0;
  std::vector<ScoredToken> top;  // From the likeliest on.
  int64_t cached_tokens = 0;     // Of its prompt, from the prefix cache.
};

struct EngineStats {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t cache_tokens = 0;  // That the pages hold.
  int64_t cache_bytes = 0;
  int64_t pages = 0;
  int64_t used_pages = 0;  // By requests. The others may hold prefixes.
  // The rest count up.
  int64_t steps = 0;
  int64_t computed_tokens = 0;  // That the model has run on.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
  int64_t preemptions = 0;
  int64_t recordings = 0;  // Of CUDA graphs.
  double step_seconds = 0;
  double wait_seconds = 0;  // Of those, for the device.
};

// It takes the models that a Decoder does, but for those with an encoder. Not
// thread-safe.
class Engine {
 public:
  static absl::StatusOr<Engine> Create(const GenerativeModel& model,
                                       const std::shared_ptr<Device>& device,
                                       const EngineOptions& options = {});

  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // Queues a request, or refuses it and changes nothing.
  absl::StatusOr<RequestId> Add(std::span<const int64_t> prompt,
                                const RequestOptions& options = {});
  // For the tokens that Step has yet to give. NOT_FOUND if it has ended.
  absl::Status Allow(RequestId request, const TokenMask& allowed);
  // It gets no more events. False if it had ended.
  bool Cancel(RequestId request);

  // Runs a step, and gives each request's new tokens in their order. A step
  // that only reads prompts has none. An error, such as an interrupt, is the
  // step's alone: its requests go on at the next call.
  absl::StatusOr<std::vector<Event>> Step();
  // Whether all requests have ended.
  bool idle() const;

  int64_t capacity() const;
  int64_t vocabulary() const;
  EngineStats stats() const;
  // Why the model's requests run one at a time, each on a cache of its own.
  // Empty if their tokens are packed into one step.
  const std::string& why_unpacked() const;
  // Of attention, and of the other fusions of a step.
  const std::vector<Remark>& remarks() const;
  const std::vector<Remark>& fusions() const;

 private:
  class State;
  explicit Engine(std::unique_ptr<Ranked<State>> state);

  std::unique_ptr<Ranked<State>> state_;
};

// What `why_unpacked` would be on such a device, which need not be there.
// Nothing for a model that no engine takes.
std::optional<std::string> WhyUnpacked(const GenerativeModel& model,
                                       const EngineOptions& options,
                                       const DeviceInfo& device);

}  // namespace graft

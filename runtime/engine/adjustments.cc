#include "graft/runtime/engine/adjustments.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/generation_rules.h"

namespace graft::engine {
namespace {

using Floats = std::numeric_limits<float>;

float Saturated(double number) {
  return static_cast<float>(
      std::clamp<double>(number, Floats::lowest(), Floats::max()));
}

bool Penalises(const RequestOptions& options) {
  return options.sampling.repetition_penalty != 1 ||
         options.frequency_penalty != 0 || options.presence_penalty != 0;
}

template <class Range>
absl::Status CheckTokens(std::string_view what, const Range& tokens,
                         int64_t vocabulary) {
  for (const int64_t token : tokens) {
    if (token < 0 || token >= vocabulary)
      return InvalidArgument("{} {} is outside the vocabulary of {} tokens",
                             what, token, vocabulary);
  }
  return absl::OkStatus();
}

absl::Status CheckOptions(const RequestOptions& options, int64_t vocabulary) {
  if (options.max_new < 1)
    return InvalidArgument("cannot generate {} tokens", options.max_new);
  if (const Range allowed; !allowed.Contains(options.min_new))
    return InvalidArgument("min_new {} must be in {}", options.min_new,
                           allowed.ToString());
  GRAFT_RETURN_IF_ERROR(options.sampling.Check());
  if (!std::isfinite(options.frequency_penalty) ||
      !std::isfinite(options.presence_penalty)) {
    return InvalidArgument(
        "frequency penalty {} and presence penalty {} must be finite",
        options.frequency_penalty, options.presence_penalty);
  }
  if (const Range allowed{0, std::min(kMaxTopTokens, vocabulary)};
      !allowed.Contains(options.logprobs.value_or(0)))
    return InvalidArgument("logprobs {} must be in {}",
                           options.logprobs.value_or(0), allowed.ToString());
  for (const auto& [token, bias] : options.logit_bias) {
    if (!(bias < Floats::infinity()))
      return InvalidArgument("the bias of token {} is {}", token, bias);
  }
  GRAFT_RETURN_IF_ERROR(CheckTokens(
      "biased token", std::views::keys(options.logit_bias), vocabulary));
  GRAFT_RETURN_IF_ERROR(CheckTokens("stop token", options.stop, vocabulary));
  return CheckMask(options.allowed, vocabulary);
}

}  // namespace

absl::Status CheckMask(const TokenMask& allowed, int64_t vocabulary) {
  const auto word = std::ranges::find_if(allowed, std::identity());
  if (allowed.empty() ||
      (word != allowed.end() &&
       (word - allowed.begin()) * 32 + std::countr_zero(*word) < vocabulary))
    return absl::OkStatus();
  return InvalidArgument("the mask allows none of the {} tokens", vocabulary);
}

absl::Status CheckRequest(std::span<const int64_t> prompt,
                          const RequestOptions& options, int64_t vocabulary,
                          int64_t capacity) {
  const int64_t length = std::ssize(prompt);
  if (length == 0) return InvalidArgument("the prompt is empty");
  if (length >= capacity)
    return OutOfRange(
        "a prompt of {} tokens leaves no room in a capacity of {}", length,
        capacity);
  GRAFT_RETURN_IF_ERROR(CheckTokens("token", prompt, vocabulary));
  return CheckOptions(options, vocabulary);
}

void Configure(Sequence& sequence, RequestOptions options,
               const GenerationConfig& config) {
  const GenerateOptions all =
      GenerateOptions{options.sampling, options.stop}.Under(config);
  options.sampling = all.sampling;
  if (!options.ignore_eos) options.stop = all.stop;
  std::ranges::sort(options.stop);
  sequence.ended = false;
  sequence.end = std::ssize(sequence.tokens) + options.max_new;
  sequence.forced_last = sequence.end - 1;
  sequence.adjustments.clear();
  if (options.sampling.repetition_penalty != 1) {
    for (const int64_t token : sequence.tokens)
      sequence.adjustments[token].seen = true;
  }
  for (const auto& [token, bias] : std::exchange(options.logit_bias, {}))
    sequence.adjustments[token].bias =
        std::isinf(bias) ? -Floats::infinity() : Saturated(bias);
  std::vector<Bar> bars = BarsAfter(config, sequence.prompt);
  for (const int64_t token : options.stop) {
    if (options.min_new > 0)
      bars.push_back({token, sequence.prompt + options.min_new});
  }
  for (const Bar& bar : bars) {
    int64_t& until = sequence.adjustments[bar.token].barred_until;
    until = std::max(until, bar.until);
  }
  sequence.options = std::move(options);
}

void Append(Sequence& sequence, int64_t token) {
  sequence.tokens.push_back(token);
  if (Penalises(sequence.options)) ++sequence.adjustments[token].generated;
}

sampling::Settings SettingsFor(const Sequence& sequence, int64_t position) {
  const Sampling& sampling = sequence.options.sampling;
  return {.temperature = Saturated(sampling.temperature),
          .top_p = static_cast<float>(sampling.top_p),
          .top_k = sampling.top_k,
          .seed = static_cast<int64_t>(sampling.seed),
          .draw = position,
          .min_p = static_cast<float>(sampling.min_p.value_or(0))};
}

std::optional<int64_t> ForcedAt(const Sequence& sequence, int64_t position,
                                const GenerationConfig& config) {
  if (config.forced_last && position == sequence.forced_last)
    return config.forced_last;
  return position == 1 ? config.forced_first : std::nullopt;
}

void ListEdits(const Sequence& sequence, std::span<const int64_t> guesses,
               std::vector<LogitEdit>& edits) {
  const RequestOptions& options = sequence.options;
  const int64_t length = std::ssize(sequence.tokens) + std::ssize(guesses);
  const float penalty =
      std::max(Saturated(options.sampling.repetition_penalty.value_or(1)),
               Floats::min());
  if (!Penalises(options)) guesses = {};
  const auto add = [&](int64_t token, const Adjustment& own) {
    const auto count =
        static_cast<double>(own.generated + std::ranges::count(guesses, token));
    const LogitEdit edit{
        token, own.seen || count > 0 ? penalty : 1,
        length < own.barred_until
            ? -Floats::infinity()
            : own.bias - Saturated(count * options.frequency_penalty +
                                   (count > 0 ? options.presence_penalty : 0))};
    if (edit.penalty != 1 || edit.addend != 0) edits.push_back(edit);
  };
  for (const auto& [token, own] : sequence.adjustments) add(token, own);
  for (auto guess = guesses.begin(); guess != guesses.end(); ++guess) {
    if (!sequence.adjustments.contains(*guess) &&
        std::find(guesses.begin(), guess, *guess) == guess)
      add(*guess, {});
  }
}

}  // namespace graft::engine

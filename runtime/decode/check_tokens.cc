#include "graft/runtime/decode/check_tokens.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/part_limit.h"
#include "graft/runtime/decode/step_runner.h"

namespace graft {
namespace {

constexpr size_t kMostChecked = 8;
// Arm 0 holds a score for each pair of query and key.
constexpr int64_t kCheckChunk = 128;
// Arm 0 copies the weights of a token's experts, which takes minutes on more.
constexpr int64_t kLongestWithCopies = 4096;
// Of the way from the greatest logit to their mean, where a token picked from
// wrong logits lies on average.
constexpr double kSlack = 0.125;

absl::Status CheckSequence(Decoder& plain, const Tokens& tokens, size_t number,
                           int64_t prompt) {
  GRAFT_RETURN_IF_ERROR(plain.Reset());
  GRAFT_RETURN_IF_ERROR(plain.Feed(std::span(tokens).first(prompt)));
  for (int64_t at = prompt; at < std::ssize(tokens); ++at) {
    if (at > prompt)
      GRAFT_RETURN_IF_ERROR(plain.Feed(std::span(tokens).subspan(at - 1, 1)));
    GRAFT_ASSIGN_OR_RETURN(const Tensor tensor, plain.Logits());
    std::vector<double> logits = tensor.ToDoubles();
    const double own = logits[tokens[at]];
    std::erase_if(logits, [](double x) { return !std::isfinite(x); });
    const double greatest = logits.empty() ? own : std::ranges::max(logits);
    const double mean = std::reduce(logits.begin(), logits.end()) /
                        static_cast<double>(logits.size());
    if (greatest - own <= kSlack * (greatest - mean)) continue;
    return absl::DataLossError(fmt::format(
        "after {} tokens of sequence {}, token {} is wrong: with nothing fused "
        "its logit is {:.4g}, and the greatest is {:.4g}",
        at, number, tokens[at], own, greatest));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> CheckGreedyTokens(const Graph& model,
                                          const std::shared_ptr<Device>& device,
                                          std::span<const Tokens> sequences,
                                          int64_t prompt) {
  DecoderOptions options{.arm = ArmPolicy::kDecomposed,
                         .capacity = Longest(sequences),
                         .prompt_chunk = kCheckChunk,
                         .fusions = {}};
  if (prompt > kLongestWithCopies) {
    options.arm.pins = {{kAllExpertProducts, ArmPolicy::kFused}};
    options.fusions = {Fusion::kExpertProducts};
  }
  GRAFT_ASSIGN_OR_RETURN(Decoder plain,
                         Decoder::Create(model, device, options));
  const size_t count = std::min(sequences.size(), kMostChecked);
  int64_t checked = 0;
  for (size_t i = 0; i < count; ++i) {
    const size_t row = i == 0 ? 0 : i * (sequences.size() - 1) / (count - 1);
    GRAFT_RETURN_IF_ERROR(CheckSequence(plain, sequences[row], row, prompt));
    checked += std::ssize(sequences[row]) - prompt;
  }
  return checked;
}

}  // namespace graft

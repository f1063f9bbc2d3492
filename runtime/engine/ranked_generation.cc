#include "graft/runtime/engine/ranked_generation.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft::engine {
namespace {

// The greatest wins.
enum Vote : char { kGoOn = '0', kEndSequence, kInterrupt, kAbandon };

// Takes the call back, as a callback that throws does.
struct Abandoned : std::exception {
  explicit Abandoned(absl::Status why) : status(std::move(why)) {}

  absl::Status status;  // NOLINT(misc-non-private-member-variables-in-classes)
};

}  // namespace

absl::StatusOr<std::vector<Tokens>> TokenVote::Run(Generate generate) {
  GenerateOptions options = options_;
  options.on_token = [this](int64_t sequence, int64_t token) {
    return Hear(sequence, token);
  };
  try {
    absl::StatusOr<std::vector<Tokens>> added = generate(options);
    if (interrupted_) return absl::CancelledError("interrupted");
    return added;
  } catch (const Abandoned& abandoned) {
    return abandoned.status;
  }
}

std::vector<std::string> TokenVote::Exchange(const std::string& offer) {
  absl::StatusOr<std::vector<std::string>> all =
      rank_.Exchange("a token", offer);
  if (!all.ok()) throw Abandoned(all.status());
  return *std::move(all);
}

// A GPU whose collectives were aborted goes on with wrong numbers, so a token
// is agreed on before anyone hears of it.
bool TokenVote::Hear(int64_t sequence, int64_t token) {
  const std::string own = fmt::format("{} {}", sequence, token);
  if (std::ranges::count(Exchange(own), own) != rank_.ranks())
    throw Abandoned(
        rank_.link().Break("the ranks have picked different tokens"));
  const char vote = std::ranges::max(Exchange({Ask(sequence, token)})).at(0);
  if (vote == kAbandon) throw Abandoned(absl::CancelledError("interrupted"));
  interrupted_ = interrupted_ || vote == kInterrupt;
  return vote == kGoOn && !interrupted_;
}

char TokenVote::Ask(int64_t sequence, int64_t token) {
  if (!leads_) return kGoOn;
  ranks::Link& link = rank_.link();
  link.Become(ranks::Activity::kExcused);
  const absl::Cleanup resume = [&] { link.Become(ranks::Activity::kWorking); };
  try {
    const bool wanted =
        !options_.on_token || options_.on_token(sequence, token);
    if (interrupt_ != nullptr && interrupt_->Poll())
      return options_.on_token ? kInterrupt : kAbandon;
    return wanted ? kGoOn : kEndSequence;
  } catch (...) {
    thrown_ = std::current_exception();
    return kAbandon;
  }
}

}  // namespace graft::engine

// Decoder::Generate on several ranks, which must all stop at the same token.
#pragma once

#include "graft/ir/support/interrupt.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/ranks/group.h"

namespace graft::engine {

inline auto FieldsOf(const Sampling& s) {
  return std::tie(s.temperature, s.top_k, s.top_p, s.seed, s.min_p,
                  s.repetition_penalty);
}

// For one rank. At each token it checks that all have picked the same, and
// hears whether any of them is to stop.
class TokenVote {
 public:
  // The first rank of a process `leads`: it has the callback and the interrupt.
  TokenVote(ranks::Rank& rank, const GenerateOptions& options, bool leads,
            Interrupt* interrupt)
      : rank_(rank),
        options_(options),
        leads_(leads),
        interrupt_(leads ? interrupt : nullptr) {}

  using Generate = absl::FunctionRef<absl::StatusOr<std::vector<Tokens>>(
      const GenerateOptions&)>;
  absl::StatusOr<std::vector<Tokens>> Run(Generate generate);
  // What the callback threw, if anything.
  std::exception_ptr thrown() const { return thrown_; }

 private:
  bool Hear(int64_t sequence, int64_t token);
  char Ask(int64_t sequence, int64_t token);
  std::vector<std::string> Exchange(const std::string& offer);

  ranks::Rank& rank_;
  const GenerateOptions& options_;
  const bool leads_;
  Interrupt* const interrupt_;
  bool interrupted_ = false;
  std::exception_ptr thrown_;
};

}  // namespace graft::engine

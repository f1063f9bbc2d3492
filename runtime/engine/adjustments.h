// What a request and the generation config ask of each pick.
#pragma once

#include "graft/backends/calls/sample_rules.h"
#include "graft/runtime/engine/sequence.h"

namespace graft::engine {

absl::Status CheckMask(const TokenMask& allowed, int64_t vocabulary);

absl::Status CheckRequest(std::span<const int64_t> prompt,
                          const RequestOptions& options, int64_t vocabulary,
                          int64_t capacity);

// Sets it to generate from its tokens on, with what the config adds.
void Configure(Sequence& sequence, RequestOptions options,
               const GenerationConfig& config);

// Adds a generated token.
void Append(Sequence& sequence, int64_t token);

// For the token at this position.
sampling::Settings SettingsFor(const Sequence& sequence, int64_t position);

// The only token that the config allows at this position, if there is one.
std::optional<int64_t> ForcedAt(const Sequence& sequence, int64_t position,
                                const GenerationConfig& config);

// A negative logit is multiplied by `penalty`, any other is divided by it, and
// then `addend` is added.
struct LogitEdit {
  int64_t token = 0;
  float penalty = 1;
  float addend = 0;
};

// Adds those for the token after the sequence and the guesses.
void ListEdits(const Sequence& sequence, std::span<const int64_t> guesses,
               std::vector<LogitEdit>& edits);

}  // namespace graft::engine

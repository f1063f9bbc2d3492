#include "graft/runtime/engine/drafts.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft::engine {

Tokens GuessFromNgrams(std::span<const int64_t> tokens, int64_t most) {
  // One token alone is followed by too many others.
  constexpr int64_t kShortest = 2;
  constexpr int64_t kLongest = 4;
  const int64_t length = std::ssize(tokens);
  int64_t longest = kShortest - 1;
  int64_t next = length;
  for (int64_t end = length - 1; end > 0 && longest < kLongest; --end) {
    int64_t same = 0;
    while (same < std::min(end, kLongest) &&
           tokens[end - 1 - same] == tokens[length - 1 - same])
      ++same;
    if (same > longest) std::tie(longest, next) = std::pair(same, end);
  }
  Tokens guesses;
  // An occurrence near the end is a period, which goes on.
  for (int64_t i = 0; next < length && i < most; ++i)
    guesses.push_back(tokens[next + i % (length - next)]);
  return guesses;
}

absl::Status DraftModel::Guess(Batch& batch, int64_t vocabulary) {
  std::vector<Piece*> guessing;
  guessing.reserve(batch.size());
  for (Piece& piece : batch) guessing.push_back(&piece);
  while (!guessing.empty()) {
    Batch step;
    for (const Piece* piece : guessing) {
      Sequence& sequence = *piece->sequence;
      const int64_t end = sequence.computed + std::ssize(piece->guesses);
      step.push_back({.sequence = piece->sequence,
                      .first = sequence.drafted,
                      .count = end - sequence.drafted,
                      .picks = piece->picks > 1 ? 1 : 0,
                      .guesses = piece->guesses});
      sequence.drafted = end;
    }
    GRAFT_RETURN_IF_ERROR(runner_->Launch(step));
    GRAFT_RETURN_IF_ERROR(reader_.Queue(step));
    GRAFT_RETURN_IF_ERROR(reader_.Wait());
    if (reader_.At(0) == sampling::kAfterFault || !runs_behind_)
      GRAFT_RETURN_IF_ERROR(In("draft model", runner_->Wait()));
    std::vector<Piece*> unfinished;
    for (size_t i = 0; i < step.size(); ++i) {
      const int64_t token = step[i].picks > 0 ? reader_.At(step[i].row) : -1;
      if (token < 0 || token >= vocabulary) continue;
      Piece& piece = *guessing[i];
      piece.guesses.push_back(token);
      if (std::ssize(piece.guesses) + 1 < piece.picks)
        unfinished.push_back(&piece);
    }
    guessing = std::move(unfinished);
  }
  return absl::OkStatus();
}

}  // namespace graft::engine

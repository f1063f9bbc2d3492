#include "graft/runtime/engine/batcher.h"

#include <algorithm>
#include <numeric>

namespace graft::engine {

Batcher::Batcher(const BatchLimits& limits, CacheLayout layout)
    : limits_(limits),
      tables_(std::move(layout)),
      free_seats_(limits.requests) {
  std::iota(free_seats_.rbegin(), free_seats_.rend(), 0);
}

Sequence* Batcher::Find(RequestId id) const {
  for (const auto* members : {&running_, &waiting_}) {
    if (const auto found = members->find(id); found != members->end())
      return found->second.get();
  }
  return nullptr;
}

void Batcher::Unseat(Sequence& sequence) {
  tables_.Release(sequence);
  free_seats_.push_back(sequence.seat);
  ++sequence.epoch;
  sequence.computed = 0;
}

void Batcher::End(Sequence& sequence) {
  const RequestId id = sequence.id;
  sequence.ended = true;
  sequence.unread = 0;
  if (sequence.stays) return;
  if (running_.contains(id)) Unseat(sequence);
  running_.erase(id);
  waiting_.erase(id);
}

void Batcher::Preempt(Sequence& sequence) {
  Unseat(sequence);
  waiting_.insert(running_.extract(sequence.id));
  ++preemptions_;
}

void Batcher::Rewind(Sequence& sequence, int64_t length) {
  sequence.computed = std::min(sequence.computed, length);
  if (running_.contains(sequence.id) && !tables_.Reaches(sequence))
    Preempt(sequence);
}

bool Batcher::HasWork() const {
  const auto has_work = [&](const auto& entry) {
    return Left(*entry.second) > 0;
  };
  return std::ranges::any_of(running_, has_work) ||
         std::ranges::any_of(waiting_, has_work);
}

void Batcher::PreemptAll() {
  while (!running_.empty()) Preempt(*running_.rbegin()->second);
  for (const auto& [id, sequence] : waiting_) sequence->unread = 0;
}

// The tokens that it has yet to run. Its last is never run.
int64_t Batcher::Left(const Sequence& sequence) const {
  return sequence.ended ? 0
                        : std::min(sequence.length(), sequence.end - 1) -
                              sequence.computed;
}

// A mask is known for the next token alone.
int64_t Batcher::GuessesFor(const Sequence& sequence) const {
  return Left(sequence) == 1 && sequence.options.allowed.empty() &&
                 !RunsAlone(sequence)
             ? std::min(limits_.guesses, sequence.end - sequence.length() - 1)
             : 0;
}

bool Batcher::RunsAlone(const Sequence& sequence) const {
  return sequence.computed < sequence.suspect_until ||
         (limits_.pieces_alone &&
          std::min(Left(sequence), limits_.piece_tokens) > 1);
}

// No sooner than a step has room for it, so that it finds more in the cache.
void Batcher::Admit() {
  int64_t backlog = 0;
  for (const auto& [id, sequence] : running_)
    backlog += std::min(Left(*sequence), limits_.piece_tokens);
  while (!waiting_.empty() && !free_seats_.empty() &&
         backlog < limits_.tokens) {
    Sequence& sequence = *waiting_.begin()->second;
    // Each that runs will soon want another page.
    if (!tables_.Admit(sequence, std::ssize(running_))) return;
    if (!sequence.cached)
      cached_tokens_ += *(sequence.cached = sequence.computed);
    sequence.seat = free_seats_.back();
    free_seats_.pop_back();
    backlog += std::min(Left(sequence), limits_.piece_tokens);
    running_.insert(waiting_.extract(waiting_.begin()));
  }
}

// False if the sequence itself had to make room.
bool Batcher::Take(const Member& sequence, int64_t count, Batch& batch) {
  const int64_t guesses = GuessesFor(*sequence);
  count = tables_.Cut(*sequence, std::min(count, limits_.piece_tokens));
  Piece piece{.sequence = sequence,
              .epoch = sequence->epoch,
              .first = sequence->computed,
              .count = count + guesses,
              .picks = sequence->computed + count == sequence->length()
                           ? 1 + guesses
                           : 0};
  while (!tables_.Reserve(piece)) {
    Sequence& youngest = *running_.rbegin()->second;
    Preempt(youngest);
    if (&youngest == piece.sequence.get()) return false;
  }
  sequence->computed += count;
  batch.push_back(std::move(piece));
  return true;
}

// Prompts get what the single tokens leave of the budget.
Batch Batcher::Together() {
  int64_t budget = limits_.tokens;
  for (const auto& [id, sequence] : running_) {
    if (Left(*sequence) == 1) budget -= 1 + GuessesFor(*sequence);
  }
  Batch batch;
  batch.reserve(running_.size());
  for (const auto& [id, sequence] : running_) {
    const int64_t left = Left(*sequence);
    const int64_t count = left == 1 ? 1 : std::min(left, budget);
    if (count <= 0 || RunsAlone(*sequence)) continue;
    if (!Take(sequence, count, batch)) break;
    if (left > 1) budget -= batch.back().count;
  }
  return batch;
}

Batch Batcher::Alone() {
  Batch batch;
  for (const auto& [id, sequence] : running_) {
    if (Left(*sequence) == 0 || !RunsAlone(*sequence)) continue;
    Take(sequence, std::min(Left(*sequence), limits_.tokens), batch);
    break;
  }
  return batch;
}

// The two kinds of step take turns.
Batch Batcher::Next() {
  Admit();
  for (int turn = 0; turn < 2; ++turn) {
    was_alone_ = !was_alone_;
    Batch batch = was_alone_ ? Alone() : Together();
    if (!batch.empty()) return batch;
  }
  return {};
}

void Batcher::Report(EngineStats& stats) const {
  stats.running = std::ssize(running_);
  stats.waiting = std::ssize(waiting_);
  stats.pages = tables_.pages();
  stats.used_pages = tables_.used_pages();
  stats.preemptions = preemptions_;
  stats.cached_tokens = cached_tokens_;
}

}  // namespace graft::engine

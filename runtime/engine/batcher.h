// Decides which requests run, and which of their tokens each step takes.
#pragma once

#include <map>

#include "graft/runtime/engine/page_tables.h"

namespace graft::engine {

struct BatchLimits {
  int64_t requests = 1;
  int64_t tokens = 1;  // At least `requests` times one more than `guesses`.
  int64_t guesses = 0;
  int64_t piece_tokens = kMaxSymbolValue;
  bool pieces_alone = false;  // Several tokens of a request take a whole step.
};

// Older requests come first, and the youngest is preempted.
class Batcher {
 public:
  using Member = std::shared_ptr<Sequence>;

  Batcher(const BatchLimits& limits, CacheLayout layout);

  void Add(Member sequence) { waiting_.emplace(sequence->id, sequence); }
  // Null if it has ended.
  Sequence* Find(RequestId id) const;
  void End(Sequence& sequence);
  // It gives up its pages, and waits to be computed again.
  void Preempt(Sequence& sequence);
  // For one that stays: forgets what follows its first `length` tokens.
  void Rewind(Sequence& sequence, int64_t length);
  // For when the queued steps are lost.
  void PreemptAll();

  // The next step, with room for guesses; empty if nothing can run yet. All
  // steps before the last must have been read.
  Batch Next();
  PageTables& tables() { return tables_; }

  bool empty() const { return running_.empty() && waiting_.empty(); }
  bool HasWork() const;
  // Fills in its own figures.
  void Report(EngineStats& stats) const;

 private:
  void Admit();
  int64_t Left(const Sequence& sequence) const;
  int64_t GuessesFor(const Sequence& sequence) const;
  bool RunsAlone(const Sequence& sequence) const;
  bool Take(const Member& sequence, int64_t count, Batch& batch);
  Batch Together();
  Batch Alone();
  void Unseat(Sequence& sequence);

  BatchLimits limits_;
  PageTables tables_;
  std::map<RequestId, Member> running_;
  std::map<RequestId, Member> waiting_;
  std::vector<int64_t> free_seats_;
  bool was_alone_ = false;
  int64_t preemptions_ = 0;
  int64_t cached_tokens_ = 0;
};

}  // namespace graft::engine

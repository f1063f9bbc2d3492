// A request inside the engine, and the pieces of it that steps run.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>

#include "graft/runtime/engine.h"
#include "graft/runtime/engine/prefix_tree.h"

namespace graft::engine {

// These two slots of recurrent states belong to no request.
inline constexpr Page kZeroSlot = 0;
inline constexpr Page kScratchSlot = 1;

// What a running request has of the cache.
struct Holdings {
  // Of a group of layers. A window has left the `dropped` first pages behind.
  struct Table {
    int64_t dropped = 0;
    std::vector<Page> pages;
  };

  std::vector<Table> tables;
  Page state = kNoPage;
  // States at the end of a page, by position, whose steps are still running.
  std::deque<std::pair<int64_t, Page>> snapshots;
  // Of its first `published` pages, in the prefix cache.
  PrefixTree::Node* node = nullptr;
  int64_t published = 0;
  // That of its latest snapshot after the prompt, which the next replaces.
  PrefixTree::Node* latest = nullptr;
  // Where it parts from a cached text that has no snapshot there.
  int64_t fork = 0;
};

// What is done to one token's logit.
struct Adjustment {
  bool seen = false;
  int generated = 0;
  float bias = 0;
  int64_t barred_until = 0;  // A length of the sequence.
};

struct Sequence {
  RequestId id = 0;
  RequestOptions options;
  Tokens tokens;
  int64_t prompt = 0;
  int64_t end = 0;          // The length at which it ends.
  int64_t forced_last = 0;  // The position of the config's last token.
  bool ended = false;
  // When it ends it keeps its seat and its pages, and may be started again.
  bool stays = false;
  void* logits = nullptr;  // If set, its next logits go there, and it ends.
  absl::flat_hash_map<int64_t, Adjustment> adjustments;
  std::optional<int64_t> cached;  // What it found when it first ran.

  // Tokens that queued steps pick, and the row of the latest.
  int unread = 0;
  int64_t row = 0;
  // A step with it has had a bad index, so up to here it runs alone.
  int64_t suspect_until = 0;

  // These hold while it runs. A preemption starts another epoch.
  int64_t epoch = 0;
  int64_t seat = 0;
  int64_t computed = 0;  // With queued steps.
  int64_t drafted = 0;   // The same, by a draft model.
  Holdings holdings;

  int64_t length() const { return std::ssize(tokens) + unread; }
};

// The tokens of one request in a step.
struct Piece {
  std::shared_ptr<Sequence> sequence;
  int64_t epoch = 0;
  int64_t first = 0;
  int64_t count = 0;
  int64_t picks = 0;  // Its last so many tokens get logits.
  Tokens guesses;     // They follow the sequence.
  Page state_from = kZeroSlot;
  Page state_to = kScratchSlot;
  int64_t row = 0;     // Of its first logits; a runner sets it.
  absl::Status error;  // Likewise, if it runs alone.

  int64_t end() const { return first + count; }
  // A token that the host has yet to read is given as ~row.
  int64_t TokenAt(int64_t position) const {
    const int64_t known = std::ssize(sequence->tokens);
    return position < known  ? sequence->tokens[position]
           : guesses.empty() ? ~sequence->row
                             : guesses[position - known];
  }
};

using Batch = std::vector<Piece>;

}  // namespace graft::engine

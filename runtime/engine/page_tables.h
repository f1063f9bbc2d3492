// Gives requests their pages and states, and shares those of equal prefixes.
#pragma once

#include "graft/runtime/engine/sequence.h"

namespace graft::engine {

// The first page that the token at this position reads.
inline int64_t FirstPageFor(int64_t window, int64_t position,
                            int64_t page_tokens) {
  return window == 0
             ? 0
             : std::max<int64_t>(position - window + 1, 0) / page_tokens;
}

struct CacheLayout {
  struct Group {
    int64_t window = 0;  // As PackedGraph has it.
    int64_t pages = 0;   // For requests.
  };

  int64_t page_tokens = 1;
  int64_t scratch_pages = 0;  // Of each group. They come first.
  std::vector<Group> groups;
  int64_t slots = 0;  // Of recurrent states, after kScratchSlot.
  bool shares_prefixes = false;
  int64_t margin = 0;  // The tokens that a window keeps beyond its reach.
};

// A page may be given away while queued steps still use it, since the device
// runs them in order. One that has been published is never written again.
class PageTables {
 public:
  explicit PageTables(CacheLayout layout);

  // Starts a request after its longest cached prefix, with pages for all its
  // tokens. False, and nothing held, unless `spare` more would then be left.
  bool Admit(Sequence& sequence, int64_t spare);
  // How many of the next `count` tokens a piece should take, so that it leaves
  // a recurrent state where others can go on from it.
  int64_t Cut(const Sequence& sequence, int64_t count) const;
  // False if pages run out.
  bool Reserve(Piece& piece);
  // The cache is now known to be right for so many tokens.
  void Commit(Sequence& sequence, int64_t length);
  void Release(Sequence& sequence);
  // Whether it still has all that its next token reads.
  bool Reaches(const Sequence& sequence) const;

  int64_t pages() const;
  int64_t used_pages() const;

 private:
  using Path = std::vector<PrefixTree::Node*>;

  Path Match(Sequence& sequence);
  int64_t FirstPage(size_t group, int64_t position) const {
    return FirstPageFor(layout_.groups[group].window, position,
                        layout_.page_tokens);
  }
  bool Grow(Holdings& holdings, size_t group, int64_t length);
  bool ReserveState(Piece& piece);
  void Publish(Sequence& sequence, int64_t length);
  void PublishState(Sequence& sequence);
  Page Take(size_t pool);
  void Drop(size_t pool, Page page);
  size_t state_pool() const { return layout_.groups.size(); }

  CacheLayout layout_;
  std::vector<PagePool> pools_;  // Of each group, then that of states.
  PrefixTree tree_;
};

}  // namespace graft::engine

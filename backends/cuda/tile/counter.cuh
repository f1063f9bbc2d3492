// A count that the blocks of one launch share, in memory that may hold
// anything. Clearing that memory first would cost a launch.
#pragma once

#include "graft/backends/cuda/tile/counter_word.h"

namespace graft::cuda {

// Exactly `limit` additions are made, and a block opens the counter before its
// first. An open counter holds kOpen plus its count, and the last addition
// closes it again, so no such word outlives a launch. Random bytes pass for one
// with a chance of `limit` in 2^64.
class Counter {
 public:
  Counter(CounterWord* word, unsigned limit) : word_(word), limit_(limit) {}

  // Open(Peek()), with other work between them to hide the read.
  CounterWord Peek() const {
    CounterWord seen;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];"
                 : "=l"(seen)
                 : "l"(word_)
                 : "memory");
    return seen;
  }
  // The exchange fails only if another block has opened it.
  void Open(CounterWord seen) const {
    if (seen - kOpen >= limit_) atomicCAS(word_, seen, kOpen);
  }
  void Open() const { Open(Peek()); }

  // In place of Open, for the launch before. Such a word may stay unused: it is
  // what Open would write.
  static void OpenAhead(CounterWord* word) { *word = kOpen; }

  // The count before this addition.
  unsigned Draw() const {
    return CloseIfLast(atomicAdd(word_, CounterWord{1}));
  }

  // True for the last to arrive, which then sees what the others wrote before
  // they arrived.
  bool ArriveLast() const {
    CounterWord before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                 : "=l"(before)
                 : "l"(word_)
                 : "memory");
    return CloseIfLast(before) == limit_ - 1;
  }

 private:
  // As f32, each half is a signalling NaN, which no arithmetic gives.
  static constexpr CounterWord kOpen = 0xff9d'3c71'7f85'e2b6;

  unsigned CloseIfLast(CounterWord before) const {
    const auto count = static_cast<unsigned>(before - kOpen);
    if (count == limit_ - 1) __stcg(word_, CounterWord{0});
    return count;
  }

  CounterWord* word_;
  unsigned limit_;
};

}  // namespace graft::cuda

// The unit of work of the CPU's attention kernel.
#pragma once

#include <algorithm>

#include "graft/backends/calls/call.h"
#include "graft/backends/cpu/vector/vector.h"

namespace graft::cpu {

// A tile of keys is read and transposed once for this many rows.
inline constexpr int kBlockRows = 128;

// Neighbouring rows of one request and KV head. The rows are the request's
// queries, each with the heads of the group.
struct Block {
  attention::Request request;
  int kv_head = 0;
  int64_t first_row = 0;
  int rows = 0;

  int Token(const attention::Params& p, int row) const {
    return static_cast<int>((first_row + row) / p.group);
  }
  int Head(const attention::Params& p, int row) const {
    return kv_head * p.head_step +
           static_cast<int>((first_row + row) % p.group) * p.group_step;
  }
};

// The keys that some row of a block may see, in tiles: first those of the kept
// prefix, then the others. No other key is ever read.
class KeyTiles {
 public:
  struct Tile {
    int first = 0;
    int count = 0;
    bool kept = false;  // The window does not apply.
  };

  KeyTiles(const attention::Params& p, const Block& block)
      : end_(VisibleKeys(p, block.request, block.Token(p, block.rows - 1)).end),
        kept_(p.window > 0 ? std::clamp(block.request.kept_prefix, 0, end_)
                           : 0),
        begin_(
            std::clamp(VisibleKeys(p, block.request, block.Token(p, 0)).begin,
                       kept_, end_)) {}

  int size() const { return TilesOf(kept_) + TilesOf(end_ - begin_); }

  Tile operator[](int index) const {
    const bool kept = index < TilesOf(kept_);
    const int first =
        kept ? index * kTile : begin_ + (index - TilesOf(kept_)) * kTile;
    return {first, std::min(kTile, (kept ? kept_ : end_) - first), kept};
  }

 private:
  static int TilesOf(int64_t keys) {
    return static_cast<int>((keys + kTile - 1) / kTile);
  }

  int end_;
  int kept_;
  int begin_;
};

// For each row of a block, the softmax over some of the keys and the values
// summed with its weights. Those of several splits lie one after the other.
struct Partial {
  SoftmaxState* states = nullptr;
  Matrix sums;

  Partial From(int64_t row) const { return {states + row, sums.From(row)}; }
};

// Attends to the block's tiles from `first` up to `end`.
void AttendTiles(const attention::Call& call, const Block& block, int first,
                 int end, Partial to);

// Merges the splits in their order, adds the sink, and writes the outputs.
void FinishBlock(const attention::Call& call, const Block& block,
                 Partial partial, int splits);

}  // namespace graft::cpu

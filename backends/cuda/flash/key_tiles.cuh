// Which tiles of keys the positions of some queries leave visible.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::cuda {

using attention::Params;
using attention::Request;

inline int CeilDiv(int a, unsigned b) {
  return (static_cast<unsigned>(a) + b - 1) / b;
}

// The key tiles that a run of queries can see, numbered without the gap between
// the kept prefix and the window.
struct KeyTiles {
  int tile_keys = 1;
  int prefix = 0;
  int gap = 0;
  int skipped = 0;  // The first tiles, which are proved to have no weight.
  int count = 0;
  int key_end = 0;

  explicit KeyTiles(int keys) : tile_keys(keys) {}

  void Cover(const Params& p, const Request& request, int first_query,
             int last_query) {
    key_end = VisibleKeys(p, request, last_query).end;
    prefix = CeilDiv(min(request.kept_prefix, key_end), tile_keys);
    gap = max(
        min(VisibleKeys(p, request, first_query).begin, key_end) / tile_keys -
            prefix,
        0);
    count = CeilDiv(key_end, tile_keys) - gap;
  }

  int FirstKey(int tile) const {
    tile += skipped;
    return (tile < prefix ? tile : tile + gap) * tile_keys;
  }

  // -1 if the key is in none of them.
  int TileOf(int key) const {
    const int tile = key / tile_keys;
    if (key >= key_end || (tile >= prefix && tile < prefix + gap)) return -1;
    return tile < prefix ? tile : tile - gap;
  }
};

}  // namespace graft::cuda

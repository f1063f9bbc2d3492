// The argument of the flash kernels; the host compiles this file too.
#pragma once

#include "graft/backends/attention/params.h"

namespace graft::cuda {

// How blocks find their work. The rows of a request are its (query, head of the
// group) pairs. A piece is one tile of those rows against one split of the
// keys, and each piece has a block for every KV head.
struct Schedule {
  // If positive, pieces are dealt out from the live lengths so that splits are
  // about equal and about this many. Else each request has room for `row_tiles`
  // times `splits` pieces, and blocks with nothing to do leave at once.
  int balanced_pieces = 0;
  int row_tiles = 1;
  int splits = 1;       // At most.
  int split_tiles = 1;  // The fewest key tiles worth a split.
  // The launch serves the requests with this many queries.
  int min_queries = 1;
  int max_queries = 0;
};

struct FlashLaunch {
  Schedule schedule;
  int step = 1;  // For a fault.
  int partial_rows = 0;
  // If set, the launch does nothing after a fault.
  bool checked = false;
  float* partials = nullptr;     // [blocks, partial_rows] softmax states.
  unsigned* counters = nullptr;  // [blocks]; zero before and after a launch.
  attention::Fault* fault = nullptr;
  attention::Params params;
};

}  // namespace graft::cuda

// How long a flash kernel takes on a GPU, by the number of blocks that share
// each run of keys. The gate ranks kernels with it, and the backend lays out
// their grids.
#pragma once

#include <cstdint>

#include "graft/ir/target.h"

namespace graft {

// The work of one launch.
struct SplitWork {
  int64_t units = 0;      // Row tiles of all requests and KV heads.
  double unit_bytes = 0;  // Of the keys and values that each reads.
  int64_t slices = 0;     // Of four channels, in a unit's outputs.
  int64_t threads = 256;  // Of a block.
  int64_t slots = 0;      // Blocks that run at once.
  // Rows that fill their cache lines only in part take as long as full ones.
  double filled = 1;
  // What a block's arithmetic keeps up with.
  double computed_bytes_per_us = 0;
  // Whether the launch may wait for the one before it, where overlapping that
  // would spread its blocks unevenly.
  bool may_wait = false;
};

enum class MergePlace : uint8_t { kCheapest, kSameLaunch, kOwnLaunch };

struct SplitChoice {
  int splits = 1;
  bool merges_apart = false;  // In a launch of its own.
  double microseconds = 0;
  bool waits = false;
};

// `gpu` must have a speed and multiprocessors.
SplitChoice CostOfSplits(const SplitWork& work, const DeviceInfo& gpu,
                         int splits, MergePlace merge);
SplitChoice CheapestSplits(const SplitWork& work, const DeviceInfo& gpu,
                           int64_t most_splits, MergePlace merge);

}  // namespace graft

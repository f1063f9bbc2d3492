// What the host and the kernels of products share.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::cuda {

// Rows that meet the same matrix, by their places in the order of the rows.
struct RowGroup {
  int matrix;
  int first;
  int count;
};

// At the start of a workspace. The groups follow it, and then the order.
struct SortedRows {
  int groups;
};

inline constexpr int kSortThreads = 1024;
// More counts than this are kept in the workspace, after the order.
inline constexpr int kMostSharedCounts = 4096;

inline constexpr int kTransposeSide = 32;

struct TransposeLaunch {
  const void* from;
  void* to;
  attention::Int64 rows;
  attention::Int64 columns;
};

}  // namespace graft::cuda

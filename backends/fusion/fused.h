// Several ops as one launch.
#pragma once

#include <algorithm>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// A launch takes this many pointers.
inline constexpr int kMaxFusedInputs = 32;
inline constexpr int kMaxFusedOutputs = 8;
inline constexpr int kMaxProjectionRows = 8;
// A projection reads memory in aligned pieces of this size.
inline constexpr int64_t kPieceBytes = 16;

// Whether a projection keeps these rows in shared memory, which a prologue
// needs.
inline bool IsStaged(const Type& rows) {
  return ElementCount(rows.shape).offset() * SizeOf(rows.dtype) <= 32 << 10;
}

// One or two products of a projection, whose columns meet in its epilogue.
struct Bundle {
  std::vector<int> products;  // Nodes of the region.
  std::vector<int> results;   // Positions among the region's results.
};

// A kernel works out each element of a result on its own, from the region's
// parameters. Every op rounds as it would alone.
struct Fused {
  enum class Kind : uint8_t {
    // One result. Its reductions run along rows as long as the result's.
    kChain,
    // Products of the same rows with weights that are stored by column. Results
    // outside the bundles are values of the prologue that others need.
    kProjection,
    // The results are the query, the last key and the last value of
    // `attention`.
    kAppend,
  };

  Kind kind = Kind::kChain;
  Region region;
  std::vector<Bundle> bundles;
  Attention attention;

  // Among the inputs of the step.
  size_t PositionOf(Value parameter) const {
    const std::vector<Value> all = region.parameters();
    return std::find(all.begin(), all.end(), parameter) - all.begin();
  }
};

// Neighbouring axes of a reshape's operand and result that hold the same
// elements. Axes of extent 1 are in no run.
struct AxisRun {
  std::vector<int> from;
  std::vector<int> to;
};

inline std::vector<AxisRun> RunsOfReshape(const Shape& from, const Shape& to) {
  std::vector<AxisRun> runs;
  int i = 0;
  int j = 0;
  Dim taken = 1;
  Dim given = 1;
  while (i < std::ssize(from) || j < std::ssize(to)) {
    const bool takes = j == std::ssize(to) ||
                       (i < std::ssize(from) && DivideExactly(given, taken));
    const int axis = takes ? i++ : j++;
    const Dim& extent = (takes ? from : to)[axis];
    if (extent == 1) continue;
    if (taken == given) runs.emplace_back();
    (takes ? runs.back().from : runs.back().to).push_back(axis);
    (takes ? taken : given) = (takes ? taken : given) * extent;
  }
  return runs;
}

}  // namespace graft

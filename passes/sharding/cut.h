// The elements of a tensor that each rank has, or needs.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "graft/ir/type.h"
#include "graft/passes/sharding/index_set.h"

namespace graft::sharding {

// An axis as [outer, extent, inner], such as the batch and the heads in one,
// with each rank's positions on the middle part.
struct AxisCut {
  int64_t extent = 1;
  std::vector<IndexSet> ranks;
  // Neither has a constant factor, so both are 1 on an axis of a fixed size.
  Dim outer = 1;
  Dim inner = 1;

  bool operator==(const AxisCut&) const = default;
  bool is_plain() const { return outer == 1 && inner == 1; }
  int64_t share() const { return ranks[0].size(); }
  // Whether all ranks have as many, and at least one.
  bool IsEven() const;

  // A plain one of that extent.
  AxisCut Each(int64_t new_extent,
               const std::function<IndexSet(const IndexSet&)>& map) const;
  // The middle part as two, of which the second has `low` positions. Nothing
  // unless each rank has all pairs of its positions on those.
  std::optional<std::pair<AxisCut, AxisCut>> Factors(int64_t low) const;
  // On an axis that has more around the middle part.
  AxisCut Between(const Dim& before, const Dim& after) const;
};

// By axis. Every rank has all of any other axis.
using Cut = std::map<int, AxisCut>;

// The least cut that has both.
Cut Hull(const Cut& a, const Cut& b);

// Without the axes that are uneven, or the same for all ranks.
Cut Dividing(Cut cut);

Shape ShareOf(Shape shape, const Cut& cut);
double FractionOf(const Cut& cut);

// The greatest number such that each run of so many ranks has the same.
int CopiesOf(const Cut& cut, int ranks);

// Of the operand, for a cut of a reshape's result. Axes that have no match are
// taken out of `cut`.
Cut ThroughReshape(const Shape& from, const Shape& to, Cut& cut);

// Of an operand that is stretched to a shape of that rank.
Cut ThroughBroadcast(const Shape& from, int rank, const Cut& cut);

}  // namespace graft::sharding

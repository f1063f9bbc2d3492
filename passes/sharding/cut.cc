#include "graft/passes/sharding/cut.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/view.h"

namespace graft::sharding {
namespace {

Dim CountAfter(const Shape& shape, int axis) {
  return ElementCount({shape.begin() + axis + 1, shape.end()});
}

bool IsFull(const AxisCut& cut) {
  return std::ranges::all_of(
      cut.ranks, [&](const IndexSet& set) { return set.size() == cut.extent; });
}

// Puts a plain cut, whose positions are `stride` elements apart, on the axes of
// a shape that it runs over.
bool PlaceOnAxes(AxisCut part, Dim stride, const Shape& shape, Cut& cut) {
  const auto place = [&](int axis, const AxisCut& own, const Dim& inner) {
    const std::optional<Dim> outer =
        DivideExactly(shape[axis], inner * own.extent);
    return outer && (IsFull(own) ||
                     cut.emplace(axis, own.Between(*outer, inner)).second);
  };
  for (int axis = static_cast<int>(shape.size()); axis-- > 0;) {
    const Dim below = CountAfter(shape, axis);
    if (DivideExactly(stride, below * shape[axis])) continue;
    const std::optional<Dim> inner = DivideExactly(stride, below);
    const std::optional<Dim> room =
        inner ? DivideExactly(shape[axis], *inner) : std::nullopt;
    if (!inner || !room) return false;
    if (DivideExactly(*room, part.extent)) return place(axis, part, *inner);
    const auto factors =
        room->is_constant() ? part.Factors(room->offset()) : std::nullopt;
    if (!factors || !place(axis, factors->second, *inner)) return false;
    part = factors->first;
    stride = stride * *room;
  }
  return false;
}

// The constant factors that a symbolic axis has taken in may lie on either side
// of its symbols.
bool PlaceAnyWay(const AxisCut& whole, const Dim& below, const Shape& shape,
                 Cut& cut) {
  const AxisCut part{whole.extent, whole.ranks};
  const auto attempt = [&](const AxisCut& own, int64_t low) {
    Cut placed = cut;
    if (!PlaceOnAxes(own, below * whole.inner * low, shape, placed))
      return false;
    cut = std::move(placed);
    return true;
  };
  if (attempt(part, 1)) return true;
  for (int64_t low = 2; !whole.is_plain() && low < part.extent; ++low) {
    const auto factors = part.Factors(low);
    if (factors && ((IsFull(factors->second) && attempt(factors->first, low)) ||
                    (IsFull(factors->first) && attempt(factors->second, 1))))
      return true;
  }
  return false;
}

}  // namespace

bool AxisCut::IsEven() const {
  return share() > 0 && std::ranges::all_of(ranks, [&](const IndexSet& set) {
           return set.size() == share();
         });
}

AxisCut AxisCut::Each(
    int64_t new_extent,
    const std::function<IndexSet(const IndexSet&)>& map) const {
  AxisCut mapped{new_extent, ranks};
  for (IndexSet& set : mapped.ranks) set = map(set);
  return mapped;
}

std::optional<std::pair<AxisCut, AxisCut>> AxisCut::Factors(int64_t low) const {
  if (low < 1 || extent % low != 0) return std::nullopt;
  std::pair parts(
      Each(extent / low, [&](const auto& set) { return set.Quotients(low); }),
      Each(low, [&](const auto& set) { return set.Remainders(low); }));
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (parts.first.ranks[rank].size() * parts.second.ranks[rank].size() !=
        ranks[rank].size())
      return std::nullopt;
  }
  if (!parts.first.IsEven() || !parts.second.IsEven()) return std::nullopt;
  return parts;
}

AxisCut AxisCut::Between(const Dim& before, const Dim& after) const {
  const int64_t copies = CommonFactor(before);
  const int64_t width = CommonFactor(after);
  AxisCut cut = Each(copies * extent * width, [&](const IndexSet& set) {
    return set.Widened(width).Repeated(copies, extent * width);
  });
  cut.outer = DivideExactly(before, copies).value_or(0);
  cut.inner = DivideExactly(after, width).value_or(0);
  return cut;
}

Cut Hull(const Cut& a, const Cut& b) {
  Cut both;
  for (const auto& [axis, own] : a) {
    const auto other = b.find(axis);
    if (other == b.end() || other->second.outer != own.outer ||
        other->second.inner != own.inner)
      continue;
    std::vector<IndexSet>& sets = (both[axis] = own).ranks;
    for (size_t rank = 0; rank < sets.size(); ++rank)
      sets[rank] = sets[rank].Union(other->second.ranks[rank]);
  }
  return both;
}

Cut Dividing(Cut cut) {
  std::erase_if(cut, [](const auto& entry) {
    const std::vector<IndexSet>& sets = entry.second.ranks;
    return !entry.second.IsEven() ||
           std::ranges::count(sets, sets[0]) == std::ssize(sets);
  });
  return cut;
}

Shape ShareOf(Shape shape, const Cut& cut) {
  for (const auto& [axis, own] : cut)
    shape[axis] = own.outer * own.share() * own.inner;
  return shape;
}

double FractionOf(const Cut& cut) {
  double fraction = 1;
  for (const auto& [axis, own] : cut)
    fraction *=
        static_cast<double>(own.share()) / static_cast<double>(own.extent);
  return fraction;
}

int CopiesOf(const Cut& cut, int ranks) {
  int copies = ranks;
  for (const auto& [axis, own] : cut) {
    for (int rank = 1; rank < ranks; ++rank) {
      if (own.ranks[rank] != own.ranks[rank - 1])
        copies = std::gcd(copies, rank);
    }
  }
  return copies;
}

Cut ThroughReshape(const Shape& from, const Shape& to, Cut& cut) {
  Cut wanted;
  // Counts that only meet at run time say nothing of the axes.
  const bool fits =
      ElementCount(from) == ElementCount(to) && ElementCount(to) != 0;
  std::erase_if(cut, [&](const auto& entry) {
    return !fits || !PlaceAnyWay(entry.second, CountAfter(to, entry.first),
                                 from, wanted);
  });
  return wanted;
}

Cut ThroughBroadcast(const Shape& from, int rank, const Cut& cut) {
  Cut wanted;
  for (const auto& [axis, own] : cut) {
    const int at = axis + static_cast<int>(from.size()) - rank;
    if (at >= 0 && from[at] != 1) wanted[at] = own;
  }
  return wanted;
}

}  // namespace graft::sharding

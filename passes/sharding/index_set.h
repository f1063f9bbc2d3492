// A set of positions on an axis.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace graft::sharding {

class IndexSet {
 public:
  struct Run {
    int64_t first = 0;
    int64_t end = 0;

    bool operator==(const Run&) const = default;
  };

  IndexSet() = default;
  IndexSet(int64_t first, int64_t end) { Append(first, end); }

  static IndexSet Listing(const std::vector<int64_t>& ascending);

  // In order, and apart.
  const std::vector<Run>& runs() const { return runs_; }
  int64_t size() const;
  std::vector<int64_t> List() const;
  // The distance between neighbours, if it is always the same.
  std::optional<int64_t> Step() const;
  bool operator==(const IndexSet&) const = default;

  IndexSet Union(const IndexSet& other) const;
  // Those from `first` to `end`, counted from `first`.
  IndexSet Within(int64_t first, int64_t end) const;
  // Each i as start + step * i, for a positive step.
  IndexSet Mapped(int64_t start, int64_t step) const;
  // Each i as the `count` positions from count * i on.
  IndexSet Widened(int64_t count) const;
  // `count` copies, `period` apart.
  IndexSet Repeated(int64_t count, int64_t period) const;
  IndexSet Quotients(int64_t divisor) const;
  IndexSet Remainders(int64_t divisor) const;
  // Where they are among those of a set that has them all.
  IndexSet PositionsIn(const IndexSet& all) const;

 private:
  static IndexSet Of(std::vector<Run> runs);
  // No run may start after `first`.
  void Append(int64_t first, int64_t end);

  std::vector<Run> runs_;
};

}  // namespace graft::sharding

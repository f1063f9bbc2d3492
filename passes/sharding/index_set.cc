#include "graft/passes/sharding/index_set.h"

#include <algorithm>

namespace graft::sharding {

IndexSet IndexSet::Of(std::vector<Run> runs) {
  std::ranges::sort(runs, {}, &Run::first);
  IndexSet set;
  for (const auto [first, end] : runs) set.Append(first, end);
  return set;
}

IndexSet IndexSet::Listing(const std::vector<int64_t>& ascending) {
  IndexSet set;
  for (const int64_t i : ascending) set.Append(i, i + 1);
  return set;
}

void IndexSet::Append(int64_t first, int64_t end) {
  if (first >= end) return;
  if (runs_.empty() || runs_.back().end < first) runs_.push_back({first, end});
  runs_.back().end = std::max(runs_.back().end, end);
}

int64_t IndexSet::size() const {
  int64_t count = 0;
  for (const auto [first, end] : runs_) count += end - first;
  return count;
}

std::vector<int64_t> IndexSet::List() const {
  std::vector<int64_t> all;
  for (const auto [first, end] : runs_) {
    for (int64_t i = first; i < end; ++i) all.push_back(i);
  }
  return all;
}

std::optional<int64_t> IndexSet::Step() const {
  if (runs_.size() < 2) return 1;
  const int64_t step = runs_[1].first - runs_[0].first;
  if (size() != std::ssize(runs_) ||
      *this != IndexSet(0, size()).Mapped(runs_[0].first, step))
    return std::nullopt;
  return step;
}

IndexSet IndexSet::Union(const IndexSet& other) const {
  std::vector<Run> both = runs_;
  both.insert(both.end(), other.runs_.begin(), other.runs_.end());
  return Of(std::move(both));
}

IndexSet IndexSet::Within(int64_t first, int64_t end) const {
  IndexSet set;
  for (const Run& run : runs_)
    set.Append(std::max(run.first, first) - first,
               std::min(run.end, end) - first);
  return set;
}

IndexSet IndexSet::Mapped(int64_t start, int64_t step) const {
  IndexSet set;
  for (const auto [first, end] : runs_) {
    if (step == 1) set.Append(start + first, start + end);
    for (int64_t i = first; step > 1 && i < end; ++i)
      set.Append(start + step * i, start + step * i + 1);
  }
  return set;
}

IndexSet IndexSet::Widened(int64_t count) const {
  IndexSet set;
  for (const auto [first, end] : runs_) set.Append(first * count, end * count);
  return set;
}

IndexSet IndexSet::Repeated(int64_t count, int64_t period) const {
  IndexSet set;
  for (int64_t at = 0; at < count * period; at += period) {
    for (const auto [first, end] : runs_) set.Append(at + first, at + end);
  }
  return set;
}

IndexSet IndexSet::Quotients(int64_t divisor) const {
  IndexSet set;
  for (const auto [first, end] : runs_)
    set.Append(first / divisor, (end - 1) / divisor + 1);
  return set;
}

IndexSet IndexSet::Remainders(int64_t divisor) const {
  std::vector<Run> pieces;
  for (const Run& run : runs_) {
    const int64_t first = run.first % divisor;
    const int64_t end = first + std::min(run.end - run.first, divisor);
    pieces.push_back({first, std::min(end, divisor)});
    if (end > divisor) pieces.push_back({0, end - divisor});
  }
  return Of(std::move(pieces));
}

IndexSet IndexSet::PositionsIn(const IndexSet& all) const {
  IndexSet set;
  auto around = all.runs_.begin();
  int64_t before = 0;
  for (const auto [first, end] : runs_) {
    for (; around->end < end; ++around) before += around->end - around->first;
    set.Append(before + first - around->first, before + end - around->first);
  }
  return set;
}

}  // namespace graft::sharding

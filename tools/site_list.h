// How reports speak of many sites at once. A model's layers are mostly alike.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graft/passes/decision.h"

namespace graft::tools {

// A table with more rows than this gives one to each group of like sites.
inline constexpr size_t kMostSingleRows = 12;

// Positions in a list of sites.
using Group = std::vector<int>;

// The positions of each distinct key, in the order that they first occur.
std::vector<Group> GroupByKey(std::span<const std::string> keys);

// Such as "3", "0-79", "0,2,..,78" or "1,4-6,9".
std::string ListNumbers(const Group& numbers);

// "name", or "name and 3 more".
std::string NameFirst(const std::string& name, size_t count);

// "1 site", "2 sites".
std::string Counted(size_t count, std::string_view noun);

struct Refusal {
  int site = 0;
  std::string node;
  Decision decision;
  std::string phase;  // Empty if it holds in every phase.
};

// A paragraph for each cause: its sites, where recognition stopped, and the
// remedy. Unless `all`, causes that differ in numbers alone count as one.
std::string ListRefusals(std::span<const Refusal> refusals, bool all);

std::vector<Refusal> RefusalsIn(std::span<const Remark> remarks);

}  // namespace graft::tools

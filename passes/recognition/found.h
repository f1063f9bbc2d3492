// A site that was matched, and what it has in common with the rest of the
// graph. Arm 1 never builds the scores. Where something else reads them, or
// what follows from them, those nodes stay in the graph, and arm 0 has a copy.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "graft/passes/recognition/probe.h"

namespace graft::recognition {

struct Found {
  Site site;
  std::vector<int> anchors;  // The softmaxes that it serves.
  std::set<int> passed;      // The nodes that the match looked behind,
  std::set<int> chain;       // those of them that arm 1 never builds,
  std::vector<int> shared;   // and those of these that others need.
  int outsiders = 0;         // How often they are read from outside.
};

class SiteMaker {
 public:
  SiteMaker(const Region& region, const std::vector<std::vector<int>>& users)
      : region_(region), users_(users) {}

  // The site whose arm 1 the probe holds.
  Miss Make(Probe& probe, std::vector<Value> results, int anchor,
            Found& found) const;

  // Makes `found` give the results of `other` too, unless one needs the other.
  bool Merge(Found& found, const Found& other);

  // Sets the overlap of each site whose shared nodes are read by something that
  // is no site.
  void FindOverlaps(std::span<Found* const> sites) const;

 private:
  void FindShared(const std::vector<Value>& roots, Found& found) const;
  absl::Status Build(std::vector<Value> roots, ArmBuilder& arm,
                     const std::vector<Value>& results, Found& found) const;

  const Region& region_;
  const std::vector<std::vector<int>>& users_;
  // From the first root to the last of each site with several.
  std::vector<Range> spans_;
};

}  // namespace graft::recognition

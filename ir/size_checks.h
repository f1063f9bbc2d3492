// Gathers a graph's symbols, and the conditions on them that cannot be
// proved.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// A condition on the symbols that could not be proved.
struct SizeCheck {
  Dim non_negative;
  std::string message;
};

class SizeChecks {
 public:
  explicit SizeChecks(const SymbolRanges& ranges) : ranges_(ranges) {}

  const SymbolRanges& symbols() const { return symbols_; }
  const std::vector<SizeCheck>& checks() const { return checks_; }

  void NoteSymbols(const Dim& dim);
  void Require(const SizeCheck& check);
  void Require(const Node& node, const Dim& non_negative,
               const std::string& otherwise);
  // The extents, reshapes and slices of a node, and of those in its regions.
  void CheckNode(const Region& region, const Node& node);

 private:
  const SymbolRanges& ranges_;
  SymbolRanges symbols_;
  std::vector<SizeCheck> checks_;
  std::set<std::string> required_;
};

}  // namespace graft

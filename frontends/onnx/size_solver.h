#pragma once

#include <map>
#include <set>
#include <string>

#include "graft/ir/dim.h"

namespace graft::onnx {

// Collects what a model needs of its input sizes but does not declare. The
// importer starts over with the facts learned, until there are no new ones.
class SizeSolver {
 public:
  // An input's symbol. Of two that turn out equal, the earlier one stays.
  Dim Declare(const std::string& name);

  // Learns what it can from a == b. False if they cannot be equal.
  bool AssumeEqual(const Dim& a, const Dim& b);
  // Whether `dim` is at least `least` once its symbols are taken to be
  // positive; if so, they are from now on.
  bool AssumeAtLeast(const Dim& dim, int64_t least);

  // Likewise whether it is 1, as the length of x[:1] or x[-1:] is.
  bool AssumeOne(const Dim& dim);

  // Rules out the small values of a lone symbol for which `dim` is below 1.
  void AssumePositive(const Dim& dim);

  // `dim` without the limits that its sums are taken to stay within.
  Dim Unclamped(const Dim& dim) const;

  const SymbolRanges& ranges() const { return ranges_; }
  // Grows with every fact learned.
  int64_t facts() const { return facts_; }

 private:
  Dim Resolve(const Dim& dim) const;
  bool Unclamp(const Dim& zero);
  bool Eliminate(const Dim& zero);
  bool Narrow(const Dim& zero);
  void Adopt(const SymbolRanges& narrowed);

  std::map<std::string, int> order_;
  std::map<std::string, Dim> solved_;
  // The text of each min(sum, constant) that is taken to be the sum.
  std::set<std::string> unclamped_;
  SymbolRanges ranges_;
  int64_t facts_ = 0;
};

}  // namespace graft::onnx

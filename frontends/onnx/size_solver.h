#pragma once

#include <map>
#include <set>
#include <string>

#include "graft/ir/dim.h"

namespace graft::onnx {

// Real exports settle in two or three rounds. After the last, what is still
// unsolved is checked at run time.
inline constexpr int kMaxRounds = 8;

// What a number from data may be. A run with any other fails.
enum class Signs : uint8_t { kAny, kNotNegative };

// Collects what a model needs of its input sizes but does not declare. The
// importer starts over with the facts learned, until there are no new ones.
class SizeSolver {
 public:
  // An input's symbol. Of two that turn out equal, the earlier one stays.
  Dim Declare(const std::string& name);
  // A symbol that a control op gives its value, with a name that starts so. It
  // has the same name, and so keeps its facts, in each round.
  Dim Fresh(const std::string& stem);
  // Likewise for how far a number from data is below 0. It is taken to be 0
  // once that makes two sizes equal.
  Dim FreshDeficit(const std::string& stem);
  // Likewise for an extent that starts as 1, so that it may have to stretch.
  Dim FreshFromOne(const std::string& stem);
  bool IsFresh(const Dim& dim) const { return IsAmong(dim, fresh_); }
  bool StartsAsOne(const Dim& dim) const { return IsAmong(dim, from_one_); }
  // Forgets which symbols are in use, but no fact.
  void StartRound();

  // What a region learns holds only within it, so it has a copy of the solver.
  // These two start a round of such a copy, and take note of its last.
  void StartRoundWithin(const SizeSolver& outer);
  void NoteInner(const SizeSolver& inner);
  // Those that may be used here.
  const std::set<std::string>& symbols() const { return visible_; }
  bool CanSee(const Dim& dim) const;

  // `dim` by all that is known.
  Dim Resolve(const Dim& dim) const;

  // Learns what it can from a == b. False if they cannot be equal.
  bool AssumeEqual(const Dim& a, const Dim& b);
  // Whether `dim` is at least `least` once its symbols are taken to be
  // positive; if so, they are from now on.
  bool AssumeAtLeast(const Dim& dim, int64_t least);

  // Likewise whether it is 1, as the length of x[:1] or x[-1:] is.
  bool AssumeOne(const Dim& dim);

  // Likewise whether it is 1 once a position from data is taken to be within
  // its axis, as the length of x[i : i + 1] is.
  bool AssumeOneEntry(const Dim& dim);

  // Narrows the lone symbol of a condition, which is 0 or 1, so that it has
  // this value. False unless ruling out 0, or both 0 and 1, or all but 1 does.
  bool AssumeHolds(const Dim& condition, bool value);

  // Rules out the small values of a lone symbol for which `dim` is below 1.
  void AssumePositive(const Dim& dim);

  // `dim` without the limits that its sums are taken to stay within.
  Dim Unclamped(const Dim& dim) const;

  const SymbolRanges& ranges() const { return ranges_; }
  // With those of the symbols of regions.
  SymbolRanges AllRanges() const;
  // The inputs whose values are sizes. Noting one is a fact.
  void NoteMeasured(const std::string& input, Signs signs);
  const std::map<std::string, Signs>& measured() const { return measured_; }
  // Grows with every fact learned.
  int64_t facts() const { return facts_; }

 private:
  static bool IsAmong(const Dim& dim, const std::set<std::string>& symbols) {
    return dim.AsSymbol() != nullptr && symbols.contains(*dim.AsSymbol());
  }
  bool Explain(const Dim& zero);
  // Whether `explain` can, with no number from data below 0.
  bool WithoutDeficits(const Dim& zero,
                       bool (SizeSolver::*explain)(const Dim&));
  void Solve(const std::string& name, const Dim& value);
  bool Unclamp(const Dim& zero);
  bool UnclampAxis(const Dim& zero);
  bool UnclampIfZero(const Dim& zero, const std::map<std::string, int>& sides);
  bool Eliminate(const Dim& zero);
  bool Narrow(const Dim& zero);
  void Adopt(const SymbolRanges& narrowed);

  std::map<std::string, int> order_;
  std::set<std::string> fresh_;
  std::set<std::string> deficits_;
  std::set<std::string> from_one_;
  std::map<std::string, Signs> measured_;
  // Of this round.
  std::set<std::string> visible_;
  std::map<std::string, int> taken_;  // Each name, with its last suffix.
  SymbolRanges inner_ranges_;
  std::map<std::string, Dim> solved_;
  // By the text of a minimum: the argument that it is taken to be.
  std::map<std::string, int> unclamped_;
  SymbolRanges ranges_;
  int64_t facts_ = 0;
};

}  // namespace graft::onnx

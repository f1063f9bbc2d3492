// Symbolic integer expressions, the extents of tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace graft {

// The most that a symbol stands for unless its graph says less. The sum of two
// still fits in 32 bits.
inline constexpr int64_t kMaxSymbolValue = (int64_t{1} << 30) - 1;

// The integers from `min` to `max`, both included.
struct Range {
  int64_t min = 0;
  int64_t max = kMaxSymbolValue;

  bool Contains(int64_t value) const { return min <= value && value <= max; }
  bool Contains(const Range& other) const {
    return min <= other.min && other.max <= max;
  }
  bool operator==(const Range&) const = default;
  std::string ToString() const;
};

using SymbolRanges = std::map<std::string, Range>;
using SymbolValues = std::map<std::string, int64_t>;

// A polynomial over symbols, floor divisions, minima and maxima, in a normal
// form: `past + new` equals `new + past`. An expression that overflows, divides
// by zero or grows unreasonably is not `valid()`, nor is any built from it.
class Dim {
 public:
  enum class AtomKind : uint8_t { kSymbol, kFloorDiv, kMin, kMax };

  struct Atom {
    AtomKind kind = AtomKind::kSymbol;
    std::string name;       // Of a symbol.
    std::vector<Dim> args;  // Of the other kinds: two.
    std::string text;       // Identifies and orders atoms.
  };

  struct Term {
    int64_t coefficient = 1;
    std::vector<Atom> atoms;
  };

  // NOLINTNEXTLINE(google-explicit-constructor): an integer is a size.
  Dim(int64_t value = 0) : offset_(value) {}
  static Dim Symbol(const std::string& name);

  bool valid() const { return valid_; }
  bool is_constant() const { return valid_ && terms_ == nullptr; }
  // The constant term; all there is if `is_constant()`.
  int64_t offset() const { return offset_; }
  const std::vector<Term>& terms() const;
  // The symbol's name if the expression is one symbol, else null.
  const std::string* AsSymbol() const;

  std::set<std::string> Symbols() const;
  bool Uses(const std::string& symbol) const;
  std::string ToString() const;

  Dim Substitute(const std::map<std::string, Dim>& replacements) const;
  // Empty if a symbol has no value or the arithmetic fails.
  std::optional<int64_t> Evaluate(const SymbolValues& values) const;
  // Holds every value the expression can take. Saturates at the int64 limits.
  Range Bounds(const SymbolRanges& ranges) const;
  // Drops minima and maxima whose outcome the ranges decide.
  Dim Simplify(const SymbolRanges& ranges) const;

  // Recomputes the expression in T, which has + and * and is made from an
  // integer. `atom` gives the T of each atom.
  template <class T, class AtomValue>
  T Interpret(const AtomValue& atom) const {
    T sum(offset_);
    for (const Term& term : terms()) {
      T product(term.coefficient);
      for (const Atom& factor : term.atoms) product = product * atom(factor);
      sum = sum + product;
    }
    return sum;
  }

  friend bool operator==(const Dim& a, const Dim& b);
  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
  friend Dim FloorDiv(const Dim& a, const Dim& b);
  friend Dim Min(const Dim& a, const Dim& b);
  friend Dim Max(const Dim& a, const Dim& b);
  // a / b if b divides a for every value of the symbols.
  friend std::optional<Dim> DivideExactly(const Dim& a, const Dim& b);
  // Whether a <= b for all values in `ranges`. False means "not proved".
  friend bool ProveLessEqual(const Dim& a, const Dim& b,
                             const SymbolRanges& ranges);

 private:
  static Dim Invalid();
  static Dim FromTerms(std::vector<Term> terms, int64_t offset);
  static Dim FromAtom(const Atom& atom);
  static Dim Call(AtomKind kind, const Dim& a, const Dim& b);
  static Dim Apply(AtomKind kind, const Dim& a, const Dim& b);
  Dim MapAtoms(const std::function<Dim(const Atom&)>& atom) const;
  bool ProveNonNegative(const SymbolRanges& ranges, int depth) const;

  int64_t offset_;
  std::shared_ptr<const std::vector<Term>> terms_;
  bool valid_ = true;
};

Dim FloorDiv(const Dim& a, const Dim& b);
Dim Min(const Dim& a, const Dim& b);
Dim Max(const Dim& a, const Dim& b);

}  // namespace graft

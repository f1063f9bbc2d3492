#include "graft/ir/dim.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "graft/ir/support/text.h"

namespace graft {
namespace {

using Atom = Dim::Atom;
using AtomKind = Dim::AtomKind;
using Term = Dim::Term;

// Far above what shapes need; they keep a hostile model's arithmetic small.
constexpr size_t kMaxTerms = 64;
constexpr size_t kMaxDegree = 16;
constexpr size_t kMaxAtomText = 2048;
constexpr int kMaxCaseSplits = 6;

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

bool AtomLess(const Atom& a, const Atom& b) { return a.text < b.text; }

bool TermLess(const Term& a, const Term& b) {
  return std::lexicographical_compare(a.atoms.begin(), a.atoms.end(),
                                      b.atoms.begin(), b.atoms.end(), AtomLess);
}

bool SameAtoms(const Term& a, const Term& b) {
  return !TermLess(a, b) && !TermLess(b, a);
}

// The terms, with the constant as a last term that has no atoms.
std::vector<Term> AllTerms(const Dim& dim) {
  std::vector<Term> terms = dim.terms();
  if (dim.offset() != 0) terms.push_back({dim.offset(), {}});
  return terms;
}

std::optional<Term> DivideTerm(Term a, const Term& b) {
  if (a.coefficient == kLowest || a.coefficient % b.coefficient != 0)
    return std::nullopt;
  a.coefficient /= b.coefficient;
  for (const Atom& atom : b.atoms) {
    const auto found =
        std::find_if(a.atoms.begin(), a.atoms.end(),
                     [&](const Atom& own) { return own.text == atom.text; });
    if (found == a.atoms.end()) return std::nullopt;
    a.atoms.erase(found);
  }
  return a;
}

// The greatest term in graded order, which multiplication preserves.
Term LeadingTerm(const Dim& dim) {
  const std::vector<Term> terms = AllTerms(dim);
  return *std::max_element(terms.begin(), terms.end(),
                           [](const Term& a, const Term& b) {
                             return a.atoms.size() != b.atoms.size()
                                        ? a.atoms.size() < b.atoms.size()
                                        : TermLess(a, b);
                           });
}

int64_t FloorDivide(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

// Interval arithmetic in which the int64 limits stand for the infinities.
struct Interval {
  explicit Interval(int64_t value) : min(value), max(value) {}
  Interval(int64_t low, int64_t high) : min(low), max(high) {}

  static int64_t Clamp(__int128 value) {
    return static_cast<int64_t>(std::clamp<__int128>(value, kLowest, kHighest));
  }
  Interval operator+(const Interval& b) const {
    return {min == kLowest || b.min == kLowest ? kLowest
                                               : Clamp(__int128{min} + b.min),
            max == kHighest || b.max == kHighest
                ? kHighest
                : Clamp(__int128{max} + b.max)};
  }
  Interval operator*(const Interval& b) const {
    const auto times = [](int64_t x, int64_t y) {
      const bool infinite = x == kHighest || y == kHighest;
      return Clamp(__int128{x} * y * (infinite ? 2 : 1));
    };
    const auto [low, high] =
        std::minmax({times(min, b.min), times(min, b.max), times(max, b.min),
                     times(max, b.max)});
    return {low, high};
  }

  int64_t min;
  int64_t max;
};

Interval AtomBounds(const Atom& atom, const SymbolRanges& ranges) {
  if (atom.kind == AtomKind::kSymbol) {
    const auto found = ranges.find(atom.name);
    const Range range = found == ranges.end() ? Range{} : found->second;
    return {range.min, range.max};
  }
  const Range a = atom.args[0].Bounds(ranges);
  const Range b = atom.args[1].Bounds(ranges);
  if (atom.kind == AtomKind::kMin)
    return {std::min(a.min, b.min), std::min(a.max, b.max)};
  if (atom.kind == AtomKind::kMax)
    return {std::max(a.min, b.min), std::max(a.max, b.max)};
  if (b.min < 0) return {kLowest, kHighest};
  const int64_t least = std::max<int64_t>(b.min, 1);
  const int64_t most = std::max<int64_t>(b.max, 1);
  return {
      a.min == kLowest ? kLowest : FloorDivide(a.min, a.min < 0 ? least : most),
      a.max == kHighest ? kHighest
                        : FloorDivide(a.max, a.max < 0 ? most : least)};
}

}  // namespace

std::string Range::ToString() const {
  return min == max ? std::to_string(min)
                    : std::to_string(min) + ".." + std::to_string(max);
}

Dim Dim::Invalid() {
  Dim dim;
  dim.valid_ = false;
  return dim;
}

Dim Dim::FromTerms(std::vector<Term> terms, int64_t offset) {
  std::sort(terms.begin(), terms.end(), TermLess);
  std::vector<Term> merged;
  for (Term& term : terms) {
    int64_t* sum = nullptr;
    if (term.atoms.empty()) {
      sum = &offset;
    } else if (!merged.empty() && SameAtoms(merged.back(), term)) {
      sum = &merged.back().coefficient;
    }
    if (sum == nullptr) {
      merged.push_back(std::move(term));
    } else if (__builtin_add_overflow(*sum, term.coefficient, sum)) {
      return Invalid();
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (merged.size() > kMaxTerms) return Invalid();
  Dim dim(offset);
  if (!merged.empty())
    dim.terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
  return dim;
}

Dim Dim::FromAtom(const Atom& atom) {
  if (atom.text.size() > kMaxAtomText) return Invalid();
  return FromTerms({Term{1, {atom}}}, 0);
}

Dim Dim::Symbol(const std::string& name) {
  return FromAtom({AtomKind::kSymbol, name, {}, QuoteIfNeeded(name)});
}

Dim Dim::Call(AtomKind kind, const Dim& a, const Dim& b) {
  if (!a.valid_ || !b.valid_) return Invalid();
  std::vector<Dim> args = {a, b};
  if (kind != AtomKind::kFloorDiv && a.ToString() < b.ToString())
    std::swap(args[0], args[1]);
  const std::string name = kind == AtomKind::kFloorDiv ? "floordiv"
                           : kind == AtomKind::kMin    ? "min"
                                                       : "max";
  return FromAtom({kind, "", args, name + "(" + Join(args, ", ") + ")"});
}

Dim Dim::Apply(AtomKind kind, const Dim& a, const Dim& b) {
  if (kind == AtomKind::kFloorDiv) return FloorDiv(a, b);
  return kind == AtomKind::kMin ? Min(a, b) : Max(a, b);
}

const std::vector<Term>& Dim::terms() const {
  static const std::vector<Term> kNone;
  return terms_ == nullptr ? kNone : *terms_;
}

const std::string* Dim::AsSymbol() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms()[0];
  const bool plain = term.coefficient == 1 && term.atoms.size() == 1 &&
                     term.atoms[0].kind == AtomKind::kSymbol;
  return plain ? &term.atoms[0].name : nullptr;
}

std::set<std::string> Dim::Symbols() const {
  std::set<std::string> names;
  for (const Term& term : terms()) {
    for (const Atom& atom : term.atoms) {
      if (atom.kind == AtomKind::kSymbol) names.insert(atom.name);
      for (const Dim& arg : atom.args) names.merge(arg.Symbols());
    }
  }
  return names;
}

bool Dim::Uses(const std::string& symbol) const {
  return Symbols().contains(symbol);
}

std::string Dim::ToString() const {
  if (!valid_) return "<overflow>";
  if (terms_ == nullptr) return std::to_string(offset_);
  std::string text;
  for (const Term& term : AllTerms(*this)) {
    std::string number = std::to_string(term.coefficient);
    if (term.coefficient < 0) {
      text += text.empty() ? "-" : " - ";
      number.erase(0, 1);
    } else if (!text.empty()) {
      text += " + ";
    }
    if (term.atoms.empty() || number != "1")
      text += number + (term.atoms.empty() ? "" : "*");
    text += Join(term.atoms, "*", [](const Atom& atom) { return atom.text; });
  }
  return text;
}

Dim Dim::MapAtoms(const std::function<Dim(const Atom&)>& atom) const {
  return terms_ == nullptr ? *this : Interpret<Dim>(atom);
}

Dim Dim::Substitute(const std::map<std::string, Dim>& replacements) const {
  return MapAtoms([&](const Atom& atom) {
    if (atom.kind != AtomKind::kSymbol) {
      return Apply(atom.kind, atom.args[0].Substitute(replacements),
                   atom.args[1].Substitute(replacements));
    }
    const auto found = replacements.find(atom.name);
    return found == replacements.end() ? FromAtom(atom) : found->second;
  });
}

std::optional<int64_t> Dim::Evaluate(const SymbolValues& values) const {
  const Dim result = MapAtoms([&](const Atom& atom) {
    if (atom.kind == AtomKind::kSymbol) {
      const auto found = values.find(atom.name);
      return found == values.end() ? Invalid() : Dim(found->second);
    }
    const std::optional<int64_t> a = atom.args[0].Evaluate(values);
    const std::optional<int64_t> b = atom.args[1].Evaluate(values);
    return a && b ? Apply(atom.kind, *a, *b) : Invalid();
  });
  return result.valid_ ? std::optional(result.offset_) : std::nullopt;
}

Range Dim::Bounds(const SymbolRanges& ranges) const {
  if (!valid_) return {kLowest, kHighest};
  const auto bounds = Interpret<Interval>(
      [&](const Atom& atom) { return AtomBounds(atom, ranges); });
  return {bounds.min, bounds.max};
}

Dim Dim::Simplify(const SymbolRanges& ranges) const {
  return MapAtoms([&](const Atom& atom) {
    if (atom.kind == AtomKind::kSymbol) return FromAtom(atom);
    const Dim a = atom.args[0].Simplify(ranges);
    const Dim b = atom.args[1].Simplify(ranges);
    if (atom.kind != AtomKind::kFloorDiv) {
      const bool smaller = atom.kind == AtomKind::kMin;
      if (ProveLessEqual(a, b, ranges)) return smaller ? a : b;
      if (ProveLessEqual(b, a, ranges)) return smaller ? b : a;
    }
    return Apply(atom.kind, a, b);
  });
}

// A minimum or maximum equals one of its arguments, so a claim that holds with
// each in its place holds. Where it only adds to the sum (a maximum with a
// positive sign, a minimum with a negative one), one argument is enough.
bool Dim::ProveNonNegative(const SymbolRanges& ranges, int depth) const {
  if (Bounds(ranges).min >= 0) return true;
  if (depth == kMaxCaseSplits) return false;
  for (const Term& term : terms()) {
    const Atom& atom = term.atoms[0];
    if (term.atoms.size() != 1 ||
        (atom.kind != AtomKind::kMin && atom.kind != AtomKind::kMax))
      continue;
    const auto holds_with = [&](const Dim& arg) {
      return (*this + (arg - FromAtom(atom)) * term.coefficient)
          .ProveNonNegative(ranges, depth + 1);
    };
    const bool one_is_enough =
        (atom.kind == AtomKind::kMax) == (term.coefficient > 0);
    return one_is_enough ? holds_with(atom.args[0]) || holds_with(atom.args[1])
                         : holds_with(atom.args[0]) && holds_with(atom.args[1]);
  }
  return false;
}

bool ProveLessEqual(const Dim& a, const Dim& b, const SymbolRanges& ranges) {
  return a.Bounds(ranges).max < b.Bounds(ranges).min ||
         (b - a).ProveNonNegative(ranges, 0);
}

bool operator==(const Dim& a, const Dim& b) {
  if (!a.valid_ || !b.valid_ || a.offset_ != b.offset_) return false;
  return a.terms_ == b.terms_ ||
         std::equal(a.terms().begin(), a.terms().end(), b.terms().begin(),
                    b.terms().end(), [](const Term& x, const Term& y) {
                      return x.coefficient == y.coefficient && SameAtoms(x, y);
                    });
}

Dim operator+(const Dim& a, const Dim& b) {
  int64_t offset = 0;
  if (!a.valid_ || !b.valid_ ||
      __builtin_add_overflow(a.offset_, b.offset_, &offset))
    return Dim::Invalid();
  if (a.terms_ == nullptr || b.terms_ == nullptr) {
    Dim sum = a.terms_ == nullptr ? b : a;
    sum.offset_ = offset;
    return sum;
  }
  std::vector<Term> terms = a.terms();
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Dim::FromTerms(std::move(terms), offset);
}

Dim operator*(const Dim& a, const Dim& b) {
  if (!a.valid_ || !b.valid_) return Dim::Invalid();
  if (a.is_constant() && b.is_constant()) {
    int64_t product = 0;
    return __builtin_mul_overflow(a.offset_, b.offset_, &product)
               ? Dim::Invalid()
               : Dim(product);
  }
  if (a == 1) return b;
  if (b == 1) return a;
  std::vector<Term> terms;
  const std::vector<Term> right = AllTerms(b);
  for (const Term& x : AllTerms(a)) {
    for (const Term& y : right) {
      Term& term = terms.emplace_back();
      if (x.atoms.size() + y.atoms.size() > kMaxDegree ||
          __builtin_mul_overflow(x.coefficient, y.coefficient,
                                 &term.coefficient)) {
        return Dim::Invalid();
      }
      std::merge(x.atoms.begin(), x.atoms.end(), y.atoms.begin(), y.atoms.end(),
                 std::back_inserter(term.atoms), AtomLess);
    }
  }
  return Dim::FromTerms(std::move(terms), 0);
}

std::optional<Dim> DivideExactly(const Dim& a, const Dim& b) {
  if (!a.valid_ || !b.valid_ || b == 0) return std::nullopt;
  const Term divisor = LeadingTerm(b);
  Dim quotient;
  Dim rest = a;
  for (size_t step = 0; step <= kMaxTerms && rest.valid_; ++step) {
    if (rest == 0) return quotient;
    const std::optional<Term> term = DivideTerm(LeadingTerm(rest), divisor);
    if (!term) return std::nullopt;
    const Dim part = Dim::FromTerms({*term}, 0);
    quotient = quotient + part;
    rest = rest - part * b;
  }
  return std::nullopt;
}

Dim FloorDiv(const Dim& a, const Dim& b) {
  if (b == 0) return Dim::Invalid();
  if (b == -1) return a * -1;
  if (a.is_constant() && b.is_constant())
    return FloorDivide(a.offset_, b.offset_);
  if (std::optional<Dim> exact = DivideExactly(a, b)) return *exact;
  if (b.is_constant()) {
    if (std::optional<Dim> whole = DivideExactly(a - a.offset_, b))
      return *whole + FloorDivide(a.offset_, b.offset_);
  }
  if (b.is_constant() && b.offset_ > 0 && a.valid_) {
    // One form for the length after strided windows, however it was derived.
    if (const int64_t whole = FloorDivide(a.offset_, b.offset_); whole != 0)
      return FloorDiv(a - b * whole, b) + whole;
    const Term& term = a.terms()[0];
    const Atom& inner = term.atoms[0];
    if (a.terms().size() == 1 && term.atoms.size() == 1 &&
        term.coefficient == 1 && inner.kind == AtomKind::kFloorDiv &&
        inner.args[1].is_constant() && inner.args[1].offset_ > 0) {
      return FloorDiv(inner.args[0] + inner.args[1] * a.offset_,
                      inner.args[1] * b);
    }
  }
  return Dim::Call(AtomKind::kFloorDiv, a, b);
}

Dim Min(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return std::min(a.offset_, b.offset_);
  if (const Dim gap = a - b; gap.is_constant()) return gap.offset_ < 0 ? a : b;
  return Dim::Call(AtomKind::kMin, a, b);
}

Dim Max(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return std::max(a.offset_, b.offset_);
  if (const Dim gap = a - b; gap.is_constant()) return gap.offset_ < 0 ? b : a;
  return Dim::Call(AtomKind::kMax, a, b);
}

}  // namespace graft

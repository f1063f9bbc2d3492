// What is known of an element of one of a decoder's tensors, in any call: its
// value, or else what besides its own sequence can change it.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "graft/ir/dim.h"
#include "graft/ir/dtype.h"
#include "graft/ir/elementwise.h"

namespace graft::dependence {

// Beside `batch` and `past`, exact values are written in these symbols. They
// belong to the element's row.
inline constexpr const char* kRow = "#row";
inline constexpr const char* kPad = "#pad";        // Columns of padding.
inline constexpr const char* kLength = "#length";  // Tokens, with the new ones.
// Starts the name of a size of an encoder's inputs, which every call shares.
inline constexpr const char* kRequestSize = "#size ";

// The position of the element's token on its first or second axis of tokens.
// Its column is that plus kPad.
const char* PositionSymbol(int slot);
Dim Position(int slot);

enum class Place : uint8_t {
  kPadding,
  kLive,
  kSpare,  // After the last token.
};

// A class of elements, by where their two tokens are.
struct Case {
  static constexpr int kCount = 11;

  std::array<Place, 2> places = {Place::kLive, Place::kLive};
  // Of two live tokens, the sign of the first position less the second.
  int order = 0;

  static Case Numbered(int number);
  int number() const;
  Case Swapped() const { return {{places[1], places[0]}, -order}; }
  // Whether `value` is at least 0 for all these elements. False means "not
  // proved".
  bool NonNegative(const Dim& value) const;
};

// An element without any of these is a function of its own sequence, up to the
// later of its tokens.
enum class Influence : uint8_t {
  kOtherRows,  // Or their number, or the row's place among them.
  kPadding,
  kSplit,      // Where the new tokens start.
  kLater,      // Later tokens, or their number.
  kUnwritten,  // Entries of the cache that this call has yet to write.
  kNan,  // It may be NaN, as after a softmax over no key. No mask hides that.
};

// A set, with the node at which each member came in.
class Influences {
 public:
  void Add(Influence influence, int node);
  void Add(const Influences& others);
  // Those that the symbols of an exact value stand for.
  void AddOf(const Dim& value, int node);
  void Remove(Influence influence) { At(influence).reset(); }
  std::optional<int> Origin(Influence influence) const {
    return origins_[static_cast<size_t>(influence)];
  }

 private:
  std::optional<int>& At(Influence influence) {
    return origins_[static_cast<size_t>(influence)];
  }

  std::array<std::optional<int>, 6> origins_;
};

// Which ranges a value may be in. A mask's fill is low: so far below any
// ordinary value that it has no weight beside one.
struct Magnitude {
  bool low = false;
  bool ordinary = true;
  bool high = false;
  bool minus_infinity = false;  // It is among the low values.

  static Magnitude Of(double number);
  static Magnitude Any() { return {true, true, true}; }
  bool only_low() const { return !ordinary && !high; }
  Magnitude operator-() const { return {high, ordinary, low}; }
  Magnitude operator|(const Magnitude& other) const {
    return {low || other.low, ordinary || other.ordinary, high || other.high,
            minus_infinity || other.minus_infinity};
  }
};

// Of the greater of two values.
Magnitude Greater(const Magnitude& a, const Magnitude& b);

// One that is not exact is taken to be finite or a mask's fill, unless it has
// the influence kNan.
struct Element {
  // A constant has `number`, a whole number has `integer`; it may be both.
  std::optional<double> number;
  std::optional<Dim> integer;
  Magnitude magnitude;
  Influences influences;  // Empty if it is exact.

  static Element Number(double number);
  static Element Integer(const Dim& integer);

  bool exact() const { return number || integer; }
  bool is_nan() const;
  bool may_be_nan() const;
  // Whether both are exact and the same.
  bool SameAs(const Element& other) const;
  // Without its value, which `node` uses in some way that is not followed.
  Element Inexact(int node) const;
  Element Substitute(const std::map<std::string, Dim>& replacements) const;
};

// One or the other. What decides between them is the caller's to add.
Element Either(const Element& a, const Element& b, int node);

// Where an element is computed.
struct Computation {
  int node = 0;
  DType result = DType::kF32;
  Case where;
};

Element Apply(Fn fn, std::span<const Element> operands, const Computation& at);
Element Convert(const Element& operand, const Computation& at);

}  // namespace graft::dependence

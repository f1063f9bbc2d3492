// What is known of one of a decoder's tensors: which of its axes run over rows
// and over tokens, and an Element for each Case. An axis is known by where it
// came from.
#pragma once

#include <functional>
#include <vector>

#include "graft/ir/type.h"
#include "graft/passes/decoder/element.h"

namespace graft::dependence {

// An axis is a mixed-radix number, and this is one of its digits.
struct Factor {
  enum class Kind : uint8_t {
    kRepeats,  // Nothing changes along it.
    kPlain,    // Such as heads or channels. An Element holds for all of it.
    kRows,
    kTokens,
  };
  // What follows the last token.
  enum class End : uint8_t {
    kNothing,
    kRoom,   // Columns, as in a cache of fixed size.
    kExtra,  // A constant number of entries, such as attention sinks.
  };

  Kind kind = Kind::kPlain;
  Dim extent;
  // For tokens:
  Dim start;  // The first column.
  End end = End::kNothing;
  int slot = 0;  // Which of a Case's two tokens it is.
  // Nothing is known of so many first columns, which lie before the call's.
  int64_t unknown = 0;

  bool is_plain() const { return kind <= Kind::kPlain; }
};

// Most significant first. An axis of extent 1 has no factors.
using Axis = std::vector<Factor>;
using Layout = std::vector<Axis>;

// At most one factor is of rows, and at most two are of tokens.
struct Description {
  Layout layout;
  // An entry is there if Frame::Cases lists its Case.
  std::array<std::optional<Element>, Case::kCount> elements;

  // The factor of tokens with that slot, or null.
  const Factor* Tokens(int slot) const;
  bool HasRows() const;
  void SwapSlots();
};

// The calls that are described, and the node that is being looked at.
struct Frame {
  SymbolRanges ranges;
  Dim rows;
  Dim past;
  Dim added;         // The columns of input_ids, which end at `total`.
  Dim total;         // With padding.
  int64_t room = 0;  // The columns of a cache of fixed size.
  std::map<std::string, Dim> request_sizes;  // Their names in an Element.
  bool padded = false;
  int node = 0;

  // A size of the graph, in an Element's symbols.
  Dim Exact(const Dim& size) const;
  Dim Column(int slot) const;
  // The number of an element along a factor of rows or tokens.
  Dim IndexOn(const Factor& factor) const;

  Factor TokenFactor(const Dim& start, const Dim& extent) const;
  // Rows and tokens, if that is what an axis of this extent would run over.
  // Any such guess is sound: it only chooses how elements are numbered.
  std::optional<Axis> GuessAxis(const Dim& extent) const;

  // The cases that a tensor has elements in.
  std::vector<Case> Cases(const Description& tensor) const;
  // Its element in a case that may have more tokens than it has.
  Element At(const Description& tensor, Case where) const;
  Description Describe(
      Layout layout, const std::function<Element(const Case&)>& element) const;

  // Adds what a use of tokens that is not understood may bring in.
  void AddTokenInfluences(Element& element) const;
  // Makes a factor plain, and charges the elements for what is lost.
  void Blur(Description& tensor, size_t axis, size_t factor) const;
  void Blur(Description& tensor, size_t axis) const;

  // The layout that the operands broadcast to. They are given its rank and its
  // slots, and are blurred where they disagree.
  Layout Align(std::span<Description> operands) const;
  Description Reshaped(Description tensor, const Shape& shape) const;
};

// No factors for an extent of 1.
Axis PlainAxis(const Dim& extent, Factor::Kind kind = Factor::Kind::kPlain);
Dim ExtentOf(const Axis& axis);

}  // namespace graft::dependence

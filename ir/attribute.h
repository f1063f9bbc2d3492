// An op lists its attributes once; printing, parsing and substitution of
// symbols all derive from that list.
#pragma once

#include <span>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "graft/ir/type.h"

namespace graft {

template <class Owner, class T>
struct Attribute {
  std::string_view name;
  T Owner::* member;
};

template <class Owner, class T>
Attribute(const char*, T Owner::*) -> Attribute<Owner, T>;

template <class T>
concept HasAttributes = requires { std::remove_cvref_t<T>::Attributes(); };

// An op that a kernel may run whole, and that Decompose() spells in primitives.
// The passes put both forms in a Branch.
template <class T>
concept FastOp = std::remove_cvref_t<T>::kHasDecomposition;

// Calls `visit(attribute)` for each attribute of T, if it has any.
template <class T, class Visit>
void ForEachAttribute(Visit visit) {
  if constexpr (HasAttributes<T>) {
    std::apply([&](auto... attribute) { (visit(attribute), ...); },
               T::Attributes());
  }
}

using OperandTypes = std::span<const Type>;

// For an op whose three fixed operands are followed by those named in `inputs`:
// the entry of `operands` that is `input`, or null if the op has none.
template <class Input, class Operands>
auto FindOptional(const std::vector<Input>& inputs, Input input,
                  Operands& operands) -> decltype(&operands[0]) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] == input) return &operands[3 + i];
  }
  return nullptr;
}

// The `kArity` of an op that checks its own operand count.
inline constexpr int kVariadic = -1;

}  // namespace graft

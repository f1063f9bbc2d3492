// Names of enumerators. An enum opts in with an `EnumNames(E)` overload that
// lists the names in the order of its values.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace graft {

template <class E>
concept NamedEnum = requires(E e) { EnumNames(e); };

template <NamedEnum E>
constexpr std::string_view Name(E value) {
  return EnumNames(value)[static_cast<size_t>(value)];
}

template <NamedEnum E>
constexpr std::optional<E> EnumFromName(std::string_view name) {
  const auto names = EnumNames(E{});
  for (size_t i = 0; i < names.size(); ++i) {
    if (name == names[i]) return static_cast<E>(i);
  }
  return std::nullopt;
}

}  // namespace graft

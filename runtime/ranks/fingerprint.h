// Digests of a call's arguments and results, which ranks compare.
#pragma once

#include <optional>
#include <ranges>
#include <span>

#include "graft/ir/support/digest.h"
#include "graft/ir/tensor.h"

namespace graft::ranks {

template <class T>
void AddTo(Digest& digest, const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    digest.Add({reinterpret_cast<const char*>(&value), sizeof(value)});
  } else if constexpr (std::is_same_v<T, Tensor>) {
    digest.Add(value.type().ToString()).Add(value.bytes());
  } else if constexpr (std::ranges::range<T>) {
    AddTo(digest, std::ranges::size(value));
    for (const auto& element : value) AddTo(digest, element);
  } else if constexpr (requires { value.has_value(); }) {
    AddTo(digest, value.has_value());
    if (value) AddTo(digest, *value);
  } else {
    std::apply([&](const auto&... parts) { (AddTo(digest, parts), ...); },
               value);
  }
}

// Of numbers and tensors, and of ranges, tuples and optionals of those.
template <class... Values>
std::string Fingerprint(const Values&... values) {
  Digest digest;
  (AddTo(digest, values), ...);
  return digest.Hex();
}

// As Call::arguments. The values must outlive it.
template <class... Values>
std::function<std::string()> Arguments(const Values&... values) {
  return [all = std::tie(values...)] { return Fingerprint(all); };
}

}  // namespace graft::ranks

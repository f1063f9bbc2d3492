// Small text helpers shared by messages and the text form.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graft {

// `text` in double quotes; quotes, backslashes and control bytes are escaped.
std::string Quote(std::string_view text);

bool IsIdentifierChar(char c);

// `name` as it is if it reads as one identifier, else quoted.
std::string QuoteIfNeeded(std::string_view name);

// As "1.5 GB", in powers of 1,000.
std::string BytesText(int64_t bytes);

// The items, each turned into text by `format`, with `separator` between.
template <class Items, class Format>
std::string Join(const Items& items, std::string_view separator,
                 Format format) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += format(item);
    first = false;
  }
  return text;
}

template <class Items>
std::string Join(const Items& items, std::string_view separator) {
  return Join(items, separator, [](const auto& item) {
    if constexpr (requires { std::to_string(item); }) {
      return std::to_string(item);
    } else if constexpr (requires { item.ToString(); }) {
      return item.ToString();
    } else {
      return std::string(item);
    }
  });
}

}  // namespace graft

// What every JSON report has in common.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace graft {

using Json = nlohmann::ordered_json;

// Bytes that are not UTF-8, as a model's names may hold, are replaced.
inline std::string Dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

template <class T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

inline Json OrNull(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

}  // namespace graft

// The two forms that results are printed in.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace graft::tools {

using Json = nlohmann::ordered_json;

// Bytes that are not UTF-8, as a model's names may hold, are replaced.
void PrintJson(const Json& json);

template <class T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

inline Json OrNull(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

// With those bytes replaced.
std::string AsUtf8(const std::string& text);

// Of at least one value.
double Median(std::vector<double> values);

using Row = std::vector<std::string>;

// In aligned columns.
void PrintTable(const std::vector<Row>& rows);

// A name from a model, quoted if it holds anything that a terminal would act
// on.
std::string Printable(const std::string& name);

}  // namespace graft::tools

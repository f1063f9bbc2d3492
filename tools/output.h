// The two forms that results are printed in.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace graft::tools {

using Json = nlohmann::ordered_json;

// Bytes that are not UTF-8, as a model's names may hold, are replaced.
void PrintJson(const Json& json);

using Row = std::vector<std::string>;

// In aligned columns.
void PrintTable(const std::vector<Row>& rows);

// A name from a model, quoted if it holds anything that a terminal would act
// on.
std::string Printable(const std::string& name);

}  // namespace graft::tools

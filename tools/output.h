// The two forms that results are printed in.
#pragma once

#include <string>
#include <vector>

#include "graft/runtime/json.h"

namespace graft::tools {

void PrintJson(const Json& json);

// With the bytes that are not UTF-8 replaced.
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

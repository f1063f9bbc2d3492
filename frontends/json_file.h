// The JSON files of Hugging Face models.
#pragma once

#include <absl/strings/str_replace.h>

#include <nlohmann/json.hpp>

#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"

namespace graft {

// Python also writes Infinity and NaN, which read as huge numbers.
inline absl::StatusOr<nlohmann::json> ReadJsonObject(
    const std::filesystem::path& path) {
  GRAFT_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  const auto parse = [](const std::string& json) {
    return nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
  };
  nlohmann::json object = parse(text);
  if (object.is_discarded())
    object = parse(
        absl::StrReplaceAll(text, {{"Infinity", "1e308"}, {"NaN", "1e307"}}));
  if (!object.is_object())
    return InvalidArgument("{}: not a JSON object", path.string());
  return object;
}

}  // namespace graft

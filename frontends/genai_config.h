// The config of a folder for onnxruntime-genai.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <nlohmann/json.hpp>

namespace graft {

inline constexpr const char* kGenaiConfigFile = "genai_config.json";

struct GenaiConfig {
  std::filesystem::path decoder;
  nlohmann::json generation;  // As transformers' generation config has it.
};

absl::StatusOr<GenaiConfig> ReadGenaiConfig(const std::filesystem::path& path);

}  // namespace graft

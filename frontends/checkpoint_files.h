// The files of a Hugging Face checkpoint.
#pragma once

#include <filesystem>
#include <string>

#include "graft/ir/support/file.h"
#include "graft/ir/tensor.h"

namespace graft {

inline constexpr std::string_view kConfigFile = "config.json";

struct CheckpointFiles {
  std::string model_type;
  // config.json in one spelling, without what says only who saved it.
  std::string settings;
  TensorMap tensors;  // Mapped.
};

// Whether it is a folder with a config.json and any safetensors.
bool HasSafetensors(const std::filesystem::path& folder);

absl::StatusOr<CheckpointFiles> OpenCheckpointFiles(
    const std::filesystem::path& folder, InputFiles& files);

}  // namespace graft

// The files of a checkpoint: a Hugging Face folder, or a GGUF file.
#pragma once

#include <filesystem>
#include <string>

#include "graft/ir/support/file.h"
#include "graft/ir/tensor.h"

namespace graft {

inline constexpr std::string_view kConfigFile = "config.json";

struct CheckpointFiles {
  std::string model_type;
  // config.json or the metadata in one spelling, without what says only who
  // saved it, or how it is quantised.
  std::string settings;
  TensorMap tensors;  // Deferred. Quantised weights look like float ones.
  std::string tokenizer_digest;  // Of a GGUF file.
};

// Whether it is a folder with a config.json and any safetensors.
bool HasSafetensors(const std::filesystem::path& folder);

// Whether it is a folder or a GGUF file.
bool IsCheckpoint(const std::filesystem::path& path);

absl::StatusOr<CheckpointFiles> OpenCheckpointFiles(
    const std::filesystem::path& folder, InputFiles& files);

}  // namespace graft

// Reads and writes safetensors files.
#pragma once

#include <filesystem>

#include "graft/ir/tensor.h"

namespace graft {

// The tensors are copies, so the file may change afterwards.
absl::StatusOr<TensorMap> ReadSafetensors(const std::filesystem::path& path);

// The file appears whole or not at all. It keeps its permissions; a new one
// takes those of the file `like`, if there is one.
absl::Status WriteSafetensors(const std::filesystem::path& path,
                              const TensorMap& tensors,
                              const std::filesystem::path& like = {});

}  // namespace graft

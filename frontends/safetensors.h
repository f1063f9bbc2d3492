// Reads and writes safetensors files.
#pragma once

#include <filesystem>

#include "graft/ir/tensor.h"

namespace graft {

// The tensors are views of the mapped file.
absl::StatusOr<TensorMap> ReadSafetensors(const std::filesystem::path& path);

// The file appears whole or not at all.
absl::Status WriteSafetensors(const std::filesystem::path& path,
                              const TensorMap& tensors);

}  // namespace graft

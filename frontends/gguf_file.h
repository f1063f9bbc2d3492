// GGUF files, as llama.cpp writes them.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "graft/ir/support/file.h"
#include "graft/ir/tensor.h"

namespace graft {

struct GgufFile {
  // Without the long lists of the tokenizer.
  nlohmann::json metadata;
  std::string tokenizer_digest;
  TensorMap tensors;  // Those in blocks are f32, with Tensor::quantised.
};

bool IsGguf(const std::filesystem::path& path);

// The first part of a split file brings the others.
absl::StatusOr<GgufFile> OpenGguf(const std::filesystem::path& path,
                                  InputFiles& files);

}  // namespace graft

// Reads transformers' generation_config.json.
#pragma once

#include "graft/frontends/generative_model.h"

namespace graft {

// That of the model in `file`, or the defaults if there is none. It warns on
// stderr of each setting that changes transformers' tokens and is not kept.
absl::StatusOr<GenerationConfig> FindGenerationConfig(
    const std::filesystem::path& file);

// That of a checkpoint's folder, or the stop tokens that a GGUF file names.
absl::StatusOr<GenerationConfig> GenerationConfigOf(
    const std::filesystem::path& checkpoint);

}  // namespace graft

// The ways in which Hugging Face checkpoints quantise their weights.
#pragma once

#include <nlohmann/json.hpp>

#include "graft/ir/tensor.h"

namespace graft::quantised {

// Puts the float tensor that they stand for, as transformers names it, in the
// place of each weight's codes, scales and zeros. `settings` is the
// quantization_config.
absl::Status PresentAsFloats(const nlohmann::json& settings,
                             TensorMap& tensors);

}  // namespace graft::quantised

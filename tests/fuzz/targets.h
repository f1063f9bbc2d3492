// What the fuzzers call. Each takes any bytes as a file, and aborts if Graft
// breaks a promise; a refusal is fine.
#pragma once

#include <string_view>

namespace graft::fuzz {

// A model that loads is also printed, optimised and, if it is small, run.
// These return whether the bytes loaded.
bool Gir(std::string_view bytes);
bool Gguf(std::string_view bytes);
bool Onnx(std::string_view bytes);
bool Safetensors(std::string_view bytes);

}  // namespace graft::fuzz

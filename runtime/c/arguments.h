// Checks what C callers pass, and turns it into the library's own types.
#pragma once

#include <absl/functional/function_ref.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "graft/c_api.h"
#include "graft/frontends/generative_model.h"
#include "graft/ir/graph.h"
#include "graft/ir/support/status.h"
#include "graft/passes/arm_request.h"
#include "graft/runtime/devices.h"

struct graft_model {  // NOLINT(readability-identifier-naming)
  graft::Graph graph;
  std::vector<std::string> input_names;
  // An error in it matters only to a decoder.
  absl::StatusOr<graft::GenerationConfig> config = graft::GenerationConfig();
  std::shared_ptr<const graft::InputFiles> files;  // Of weights yet to be read.
};

struct graft_ranks {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<graft::Device> device;
};

namespace graft::c {

// For the caller to free.
graft_model* NewModel(Graph graph);
// Those that graft_model_open has left in their files.
absl::Status ReadOpenWeights(const graft_model& model);
char* NewString(const std::string& text);

absl::Status NotNull(
    std::initializer_list<std::pair<const char*, const void*>> pointers);

// Also sets `*output` to null, which is how a failure leaves it.
template <class T>
absl::Status ClearOutput(const char* name, T** output) {
  if (output != nullptr) *output = nullptr;
  return NotNull({{name, output}});
}

inline std::string TextOr(const char* text, const char* otherwise = "") {
  return text != nullptr ? text : otherwise;
}

absl::Status CopySized(const char* name, const void* from, void* to,
                       size_t first_bytes, size_t known_bytes);

// The size that each struct was first released with, which older programs pass.
constexpr size_t FirstBytes(const graft_options*) { return 80; }
constexpr size_t FirstBytes(const graft_session_launch_args*) { return 64; }
constexpr size_t FirstBytes(const graft_generate_options*) { return 72; }
constexpr size_t FirstBytes(const graft_engine_options*) { return 88; }
constexpr size_t FirstBytes(const graft_request_options*) { return 168; }
constexpr size_t FirstBytes(const graft_attention_args*) { return 120; }
constexpr size_t FirstBytes(const graft_backward_args*) { return 56; }
constexpr size_t FirstBytes(const graft_linear_args*) { return 72; }
constexpr size_t FirstBytes(const graft_varlen_args*) { return 272; }
constexpr size_t FirstBytes(const graft_launch*) { return 32; }

// A copy of a struct that starts with its size; zeros for null. All of a
// struct's fields are of one width, so that it has no padding to check.
template <class Struct>
absl::StatusOr<Struct> ReadSized(const char* name, const Struct* given) {
  Struct known = {};
  if (given != nullptr)
    GRAFT_RETURN_IF_ERROR(
        CopySized(name, given, &known, FirstBytes(given), sizeof(known)));
  return known;
}

struct Options {
  std::string device;
  ArmRequest arm;
  std::optional<int64_t> capacity;
  int64_t batch = 1;
  SymbolRanges bounds;
  std::optional<int64_t> prompt_chunk;
  bool no_copies = false;
  std::optional<uint64_t> seed;
  std::optional<std::string> devices;
  std::optional<bool> split_keys;

  absl::StatusOr<std::shared_ptr<Device>> Open() const {
    return devices ? OpenDevices(*devices, {.split_keys = split_keys})
                   : OpenDevice(device);
  }
};

absl::StatusOr<Options> ReadOptions(const graft_options* given);
// The same, for a session or a decoder, which measure nothing.
absl::StatusOr<Options> ReadRunOptions(const graft_options* given);

// Calls `read` on each input, having checked the names.
absl::Status ForEachInput(
    const Graph& graph, const char* const* names, const DLTensor* tensors,
    size_t count,
    absl::FunctionRef<absl::Status(const Node& parameter, const DLTensor&)>
        read);

// They borrow the caller's memory.
absl::StatusOr<TensorMap> ReadInputs(const Graph& graph,
                                     const char* const* names,
                                     const DLTensor* tensors, size_t count);

}  // namespace graft::c

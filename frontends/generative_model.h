// What a decoder runs: a model's graphs, and its generation config.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

class InputFiles;

// The settings of transformers' generation_config.json that decide its tokens.
// Tokens outside the vocabulary are passed over, but for those that are fed.
struct GenerationConfig {
  // The decoder's prompt after an encoder. Each position lists its candidates,
  // of which the model's likeliest is taken.
  std::vector<std::vector<int64_t>> start;
  std::vector<int64_t> stop;
  std::vector<int64_t> suppressed;        // Never picked.
  std::vector<int64_t> suppressed_first;  // Not picked right after a prompt.
  std::optional<int64_t> forced_first;    // Follows a prompt of one token.
  std::optional<int64_t> forced_last;     // The last that a call may add.
  // No token of `stop` is picked before a sequence has this many tokens in all,
  // and this many after its prompt.
  int64_t min_length = 0;
  int64_t min_new = 0;
  int64_t pad = 0;  // Fills the encoder's shorter rows.
  // For a call whose Sampling does not set them.
  double repetition_penalty = 1;
  double min_p = 0;
};

struct GenerativeModel {
  // It may hold the other two.
  Graph decoder;
  // The decoder for a sequence's first call, which has no cache to read.
  std::optional<Graph> first;
  std::optional<Graph> encoder;
  GenerationConfig config;
  // Null if the weights have been read.
  std::shared_ptr<const InputFiles> files;
};

using GraphConversion = std::function<absl::StatusOr<Graph>(Graph)>;

// Reads a folder as Optimum lays it out, or else as LoadCheckpoint does with
// `graph`, or one `.onnx` or `.gir` file. A
// folder brings its generation config, and so does a file whose model has an
// encoder. `convert` sees each graph before its weights are read, so that they
// can be read straight into another type.
absl::StatusOr<GenerativeModel> LoadGenerativeModel(
    const std::filesystem::path& path, const GraphConversion& convert = nullptr,
    const std::filesystem::path& graph = {});
// Likewise, but the weights stay in their files, which must not change until a
// decoder or an engine has been made. That reads only what its ranks need.
absl::StatusOr<GenerativeModel> OpenGenerativeModel(
    const std::filesystem::path& path, const GraphConversion& convert = nullptr,
    const std::filesystem::path& graph = {});

// For what takes one graph: the file in an export's folder, which is refused if
// its model has several. Any other path is given back.
absl::StatusOr<std::filesystem::path> SoleGraphOf(
    const std::filesystem::path& path);

}  // namespace graft

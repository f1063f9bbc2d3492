// Hugging Face checkpoints, and the graphs that are kept for them.
#pragma once

#include <filesystem>

#include "graft/ir/graph.h"

namespace graft {

// The model of a folder with a config.json and safetensors, or of a GGUF file.
// `graph` is a `.gir` file that takes the checkpoint's tensors as inputs. By
// default it is the newest that the Python package has kept for such a
// checkpoint, in its own types; NotFound if there is none.
absl::StatusOr<Graph> LoadCheckpoint(const std::filesystem::path& folder,
                                     const std::filesystem::path& graph = {});

// As JSON: its `settings`, the `dtype`, `shape` and `quantised` of each of its
// `tensors` as a graph takes them, and a digest of a GGUF file's `tokenizer`.
absl::StatusOr<std::string> DescribeCheckpoint(
    const std::filesystem::path& folder);

// Where the graph of this name is kept for all checkpoints that have the
// folder's configuration, and its tensors' names, types and shapes. Empty if
// there is no cache folder.
absl::StatusOr<std::filesystem::path> KeptGraphPath(
    const std::filesystem::path& folder, std::string_view name);

// As SaveModel, with a checksum. It makes the folders.
absl::Status KeepGraph(const Graph& graph, const std::filesystem::path& path);

// Whether the file is as KeepGraph wrote it.
bool IsKept(const std::filesystem::path& path);

}  // namespace graft

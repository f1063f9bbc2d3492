#include "graft/frontends/checkpoint.h"

#include <absl/strings/ascii.h>

#include <nlohmann/json.hpp>

#include "graft/frontends/checkpoint_files.h"
#include "graft/frontends/fold_weights.h"
#include "graft/frontends/open_files.h"
#include "graft/frontends/quantised/pack_weights.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/digest.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/text.h"

namespace graft {
namespace {

// The first line of a kept graph is this, a checksum, a space, and the name of
// its weights file, if any.
constexpr std::string_view kSeal = "// kept ";
// How the names of the graphs in a checkpoint's own types start.
constexpr std::string_view kOwnTypes = "own.";

std::filesystem::path FolderOfGraphs(const CheckpointFiles& checkpoint) {
  constexpr size_t kLongestLabel = 48;
  const std::filesystem::path cache = CacheFolder();
  if (cache.empty()) return {};
  Digest key;
  key.Add(GRAFT_VERSION).Add(std::to_string(kTextVersion));
  key.Add(checkpoint.settings);
  for (const auto& [name, tensor] : checkpoint.tensors)
    key.Add(name).Add(tensor.type().ToString());
  std::string label = checkpoint.model_type.substr(0, kLongestLabel);
  std::ranges::replace_if(
      label, [](char c) { return !absl::ascii_isalnum(c); }, '_');
  return cache / "graphs" /
         fmt::format("{}-{}", label, key.Hex().substr(0, 16));
}

absl::StatusOr<std::string> SealOf(const std::filesystem::path& path,
                                   const SavedText& saved) {
  Digest digest;
  digest.Add(saved.text);
  if (!saved.weights_file.empty()) {
    GRAFT_ASSIGN_OR_RETURN(const std::string constants,
                           ReadFile(path.parent_path() / saved.weights_file));
    digest.Add(constants);
  }
  return fmt::format("{}{} {}\n", kSeal, digest.Hex(), saved.weights_file);
}

absl::StatusOr<std::filesystem::path> NewestGraph(
    const std::filesystem::path& folder, const CheckpointFiles& checkpoint) {
  std::error_code ignored;
  std::multimap<std::filesystem::file_time_type, std::filesystem::path,
                std::greater<>>
      graphs;
  for (const auto& file : std::filesystem::directory_iterator(
           FolderOfGraphs(checkpoint), ignored)) {
    if (file.path().filename().string().starts_with(kOwnTypes) &&
        file.path().extension() == ".gir")
      graphs.emplace(file.last_write_time(ignored), file.path());
  }
  for (const auto& [time, path] : graphs) {
    if (IsKept(path)) return path;
  }
  return absl::NotFoundError(fmt::format(
      "no graph is kept for {0}; the Python package makes one: install "
      "graft-attention with [chat], and run: python -m graft explain {0}",
      QuoteIfNeeded(folder.string())));
}

bool IsGivenByDecoder(std::string_view input) {
  return input == kInputIds || input == kAttentionMask ||
         input == kPositionIds || input == kCachePosition ||
         input.starts_with(kPastPrefix);
}

// Makes constants of the inputs that are tensors.
absl::Status BindTensors(Region& body, const TensorMap& tensors) {
  for (const Value input : body.parameters()) {
    Node& node = body.nodes[input.node];
    if (IsGivenByDecoder(node.name)) continue;
    const auto tensor = tensors.find(node.name);
    if (tensor == tensors.end())
      return InvalidArgument("has no tensor {}", Quote(node.name));
    if (tensor->second.type() != node.types[0]) {
      return InvalidArgument("tensor {} is {}, but the graph takes {}",
                             Quote(node.name), tensor->second.type().ToString(),
                             node.types[0].ToString());
    }
    node.op = Constant{tensor->second};
  }
  return absl::OkStatus();
}

std::vector<int> NodesOf(const Region& body, const TensorMap& tensors) {
  std::set<const void*> own;
  for (const auto& [name, tensor] : tensors) own.insert(tensor.identity());
  std::vector<int> nodes;
  for (int id = 0; id < std::ssize(body.nodes); ++id) {
    const auto* constant = body.nodes[id].As<Constant>();
    if (constant != nullptr && own.contains(constant->value.identity()))
      nodes.push_back(id);
  }
  return nodes;
}

}  // namespace

absl::StatusOr<Graph> OpenCheckpoint(const std::filesystem::path& folder,
                                     const std::filesystem::path& graph,
                                     InputFiles& files) {
  GRAFT_ASSIGN_OR_RETURN(const CheckpointFiles checkpoint,
                         OpenCheckpointFiles(folder, files));
  std::filesystem::path path = graph;
  if (path.empty()) {
    GRAFT_ASSIGN_OR_RETURN(path, NewestGraph(folder, checkpoint));
  }
  GRAFT_ASSIGN_OR_RETURN(Graph model, OpenModel(path, files));
  GRAFT_RETURN_IF_ERROR(
      In(folder.string(), BindTensors(model.body, checkpoint.tensors)));
  quantised::PackedTensors packed;
  GRAFT_ASSIGN_OR_RETURN(
      model.body, quantised::PackQuantised(std::move(model.body), packed));
  const std::vector<int> weights = NodesOf(model.body, checkpoint.tensors);
  model.body = FoldWeights(std::move(model.body), weights);
  model.origin = nullptr;
  return model;
}

absl::StatusOr<Graph> LoadCheckpoint(const std::filesystem::path& folder,
                                     const std::filesystem::path& graph) {
  InputFiles files;
  GRAFT_ASSIGN_OR_RETURN(Graph model, OpenCheckpoint(folder, graph, files));
  GRAFT_RETURN_IF_ERROR(ReadWeights(model, files));
  return model;
}

absl::StatusOr<std::string> DescribeCheckpoint(
    const std::filesystem::path& folder) {
  InputFiles files;
  GRAFT_ASSIGN_OR_RETURN(const CheckpointFiles checkpoint,
                         OpenCheckpointFiles(folder, files));
  nlohmann::json tensors = nlohmann::json::object();
  for (const auto& [name, tensor] : checkpoint.tensors) {
    tensors[name] = {{"dtype", Name(tensor.dtype())},
                     {"shape", tensor.shape()},
                     {"quantised", tensor.quantised() != nullptr}};
  }
  return nlohmann::json{
      {"settings", nlohmann::json::parse(checkpoint.settings)},
      {"tensors", tensors},
      {"tokenizer", checkpoint.tokenizer_digest}}
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

absl::StatusOr<std::filesystem::path> KeptGraphPath(
    const std::filesystem::path& folder, std::string_view name) {
  if (name.find('/') != std::string_view::npos)
    return InvalidArgument("the graph's name {} holds a slash", Quote(name));
  InputFiles files;
  GRAFT_ASSIGN_OR_RETURN(const CheckpointFiles checkpoint,
                         OpenCheckpointFiles(folder, files));
  const std::filesystem::path graphs = FolderOfGraphs(checkpoint);
  return graphs.empty() ? graphs : graphs / fmt::format("{}.gir", name);
}

absl::Status KeepGraph(const Graph& graph, const std::filesystem::path& path) {
  std::error_code error;
  if (path.has_parent_path())
    std::filesystem::create_directories(path.parent_path(), error);
  if (error) {
    return InvalidArgument("cannot make {}: {}", path.parent_path().string(),
                           error.message());
  }
  GRAFT_ASSIGN_OR_RETURN(const SavedText saved, SaveConstants(graph, path));
  GRAFT_ASSIGN_OR_RETURN(const std::string seal, SealOf(path, saved));
  return WriteFileAtomically(path,
                             std::array<std::string_view, 2>{seal, saved.text});
}

bool IsKept(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> file = ReadFile(path);
  if (!file.ok()) return false;
  const std::string& text = *file;
  const size_t end = text.find('\n');
  const size_t space = text.find(' ', kSeal.size());
  if (end == std::string::npos || space > end) return false;
  const absl::StatusOr<std::string> seal = SealOf(
      path, {text.substr(end + 1), text.substr(space + 1, end - space - 1)});
  return seal.ok() && text.starts_with(*seal);
}

}  // namespace graft

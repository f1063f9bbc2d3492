#include "graft/frontends/generative_model.h"

#include <absl/container/flat_hash_map.h>

#include "graft/frontends/checkpoint_files.h"
#include "graft/frontends/genai_config.h"
#include "graft/frontends/generation_config.h"
#include "graft/frontends/gguf_file.h"
#include "graft/frontends/open_files.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

// Optimum's names. The first decoder that a folder has is the one that runs.
constexpr const char* kEncoderFile = "encoder_model.onnx";
constexpr std::string_view kWithPastFile = "decoder_with_past_model.onnx";
constexpr std::string_view kWithoutPastFile = "decoder_model.onnx";
constexpr std::string_view kDecoderFiles[] = {
    "decoder_model_merged.onnx", kWithPastFile, kWithoutPastFile, "model.onnx"};

bool IsThere(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

absl::StatusOr<std::filesystem::path> FindDecoderFile(
    const std::filesystem::path& folder) {
  for (const std::filesystem::path& place : {folder, folder / "onnx"}) {
    for (const std::string_view name : kDecoderFiles) {
      if (IsThere(place / name)) return place / name;
    }
  }
  if (IsThere(folder / kGenaiConfigFile)) {
    GRAFT_ASSIGN_OR_RETURN(const GenaiConfig config,
                           ReadGenaiConfig(folder / kGenaiConfigFile));
    return config.decoder;
  }
  return InvalidArgument(
      "{}: neither the folder nor onnx/ in it has any of {}, and it is not a "
      "checkpoint with safetensors",
      folder.string(), Join(kDecoderFiles, ", "));
}

using WeightsByBytes = absl::flat_hash_map<std::string_view, Tensor>;

// Each decoder has its own copy of the weights, and one is enough.
void ShareEqualWeights(Region& region, WeightsByBytes& seen) {
  for (Node& node : region.nodes) {
    for (Region& inner : node.regions) ShareEqualWeights(inner, seen);
    auto* constant = std::get_if<Constant>(&node.op);
    if (constant == nullptr) continue;
    Tensor& own = constant->value;
    const Tensor& first = seen.try_emplace(own.bytes(), own).first->second;
    if (first.type() == own.type()) own = first;
  }
}

absl::StatusOr<Graph> OpenConverted(const std::filesystem::path& path,
                                    const GraphConversion& convert,
                                    InputFiles& files,
                                    const std::filesystem::path& kept = {}) {
  GRAFT_ASSIGN_OR_RETURN(Graph graph, kept.empty()
                                          ? OpenModel(path, files)
                                          : OpenCheckpoint(path, kept, files));
  return convert ? convert(std::move(graph)) : graph;
}

// The graph for a sequence's first call, if that is another file.
std::optional<std::filesystem::path> FirstCallFile(
    const std::filesystem::path& decoder) {
  std::filesystem::path first = decoder.parent_path() / kWithoutPastFile;
  if (decoder.filename() != kWithPastFile || !IsThere(first))
    return std::nullopt;
  return first;
}

absl::Status OpenCompanions(const std::filesystem::path& file,
                            const GraphConversion& convert, InputFiles& files,
                            GenerativeModel& model) {
  if (const auto first = FirstCallFile(file)) {
    GRAFT_ASSIGN_OR_RETURN(model.first, OpenConverted(*first, convert, files));
  }
  const std::filesystem::path encoder = file.parent_path() / kEncoderFile;
  const Graph& reader = model.first ? *model.first : model.decoder;
  if (reader.FindParameter(kEncoderStates).valid() && IsThere(encoder)) {
    GRAFT_ASSIGN_OR_RETURN(model.encoder,
                           OpenConverted(encoder, convert, files));
  }
  if (!model.first) return absl::OkStatus();
  WeightsByBytes seen;
  ShareEqualWeights(model.decoder.body, seen);
  ShareEqualWeights(model.first->body, seen);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<GenerativeModel> OpenGenerativeModel(
    const std::filesystem::path& path, const GraphConversion& convert,
    const std::filesystem::path& graph) {
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(path, ignored);
  const auto files = std::make_shared<InputFiles>();
  GenerativeModel model{.files = files};
  if (!graph.empty() || IsGguf(path) ||
      (HasSafetensors(path) && !FindDecoderFile(path).ok())) {
    GRAFT_ASSIGN_OR_RETURN(model.decoder,
                           OpenConverted(path, convert, *files, graph));
    GRAFT_ASSIGN_OR_RETURN(model.config, GenerationConfigOf(path));
    return model;
  }
  std::filesystem::path file = path;
  if (is_folder) {
    GRAFT_ASSIGN_OR_RETURN(file, FindDecoderFile(path));
  }
  GRAFT_ASSIGN_OR_RETURN(model.decoder, OpenConverted(file, convert, *files));
  if (is_folder)
    GRAFT_RETURN_IF_ERROR(OpenCompanions(file, convert, *files, model));
  if (is_folder || NeedsEncoder(model.decoder)) {
    GRAFT_ASSIGN_OR_RETURN(model.config, FindGenerationConfig(file));
  }
  return model;
}

absl::StatusOr<std::filesystem::path> SoleGraphOf(
    const std::filesystem::path& path) {
  absl::StatusOr<std::filesystem::path> file = FindDecoderFile(path);
  if (!file.ok() || HasSafetensors(path)) return path;
  const std::filesystem::path folder = file->parent_path();
  const std::optional<std::filesystem::path> other =
      IsThere(folder / kEncoderFile) ? folder / kEncoderFile
                                     : FirstCallFile(*file);
  if (other) {
    return InvalidArgument("{} has several graphs; name one, such as {} or {}",
                           folder.string(), file->filename().string(),
                           other->filename().string());
  }
  return file;
}

absl::StatusOr<GenerativeModel> LoadGenerativeModel(
    const std::filesystem::path& path, const GraphConversion& convert,
    const std::filesystem::path& graph) {
  GRAFT_ASSIGN_OR_RETURN(GenerativeModel model,
                         OpenGenerativeModel(path, convert, graph));
  const std::shared_ptr<const InputFiles> files = std::move(model.files);
  GRAFT_RETURN_IF_ERROR(ReadWeights(model.decoder, *files));
  for (const std::optional<Graph>* other : {&model.first, &model.encoder}) {
    if (*other) GRAFT_RETURN_IF_ERROR(ReadWeights(**other, *files));
  }
  return model;
}

}  // namespace graft

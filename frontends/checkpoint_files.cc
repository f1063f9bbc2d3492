#include "graft/frontends/checkpoint_files.h"

#include "graft/frontends/gguf_file.h"
#include "graft/frontends/json_file.h"
#include "graft/frontends/open_files.h"
#include "graft/frontends/quantised/checkpoint_formats.h"

namespace graft {
namespace {

constexpr const char* kWholeWeights = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";

// Its files may be links to anywhere, as in a snapshot, but their names stay in
// the folder.
absl::StatusOr<std::filesystem::path> FileIn(
    const std::filesystem::path& folder, const nlohmann::json& name) {
  const std::filesystem::path relative =
      name.is_string() ? name.get<std::string>() : "";
  if (relative.empty() || relative.is_absolute() ||
      std::ranges::count(relative, "..") > 0)
    return InvalidArgument("{} is not a file in the folder", name.dump());
  return folder / relative;
}

// In the order in which transformers looks.
absl::StatusOr<std::filesystem::path> FindWeights(
    const std::filesystem::path& folder, const nlohmann::json& config) {
  if (const auto named = config.find("transformers_weights");
      named != config.end() && !named->is_null())
    return In((folder / kConfigFile).string(), FileIn(folder, *named));
  for (const char* name : {kWholeWeights, kShardIndex}) {
    std::error_code ignored;
    if (exists(symlink_status(folder / name, ignored))) return folder / name;
  }
  return InvalidArgument("{} has neither {} nor {}", folder.string(),
                         kWholeWeights, kShardIndex);
}

absl::StatusOr<TensorMap> OpenShards(const std::filesystem::path& folder,
                                     const std::filesystem::path& index,
                                     InputFiles& files) {
  GRAFT_ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(index));
  const auto places = json.find("weight_map");
  if (places == json.end() || !places->is_object())
    return InvalidArgument("{}: has no weight_map", index.string());
  std::map<std::filesystem::path, TensorMap> shards;
  TensorMap tensors;
  for (const auto& item : places->items()) {
    GRAFT_ASSIGN_OR_RETURN(const std::filesystem::path path,
                           In(index.string(), FileIn(folder, item.value())));
    if (!shards.contains(path)) {
      GRAFT_ASSIGN_OR_RETURN(shards[path], OpenSafetensors(path, files));
    }
    tensors.insert(shards[path].extract(item.key()));
  }
  // transformers also loads what the index leaves out.
  for (auto& [path, rest] : shards) tensors.merge(rest);
  return tensors;
}

std::string Dumped(const nlohmann::json& settings) {
  return settings.dump(-1, ' ', false,
                       nlohmann::json::error_handler_t::replace);
}

absl::StatusOr<CheckpointFiles> OpenGgufCheckpoint(
    const std::filesystem::path& path, InputFiles& files) {
  constexpr int64_t kMostFrequencies = 4096;
  GRAFT_ASSIGN_OR_RETURN(GgufFile file, OpenGguf(path, files));
  const nlohmann::json& type = file.metadata["general.architecture"];
  if (!type.is_string())
    return InvalidArgument("{}: has no general.architecture", path.string());
  nlohmann::json settings = {{"architecture", type}};
  const std::string prefix = type.get<std::string>() + ".";
  for (const auto& item : file.metadata.items()) {
    if (item.key().starts_with(prefix))
      settings[item.key().substr(prefix.size())] = item.value();
  }
  // The factors of the rotary frequencies are settings in all but name.
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with("rope_") && tensor.size() <= kMostFrequencies)
      settings[name] = tensor.ToDoubles();
  }
  return CheckpointFiles{type, Dumped(settings), std::move(file.tensors),
                         file.tokenizer_digest};
}

// Takes it out of the config. Null if there is none.
nlohmann::json TakeQuantisation(nlohmann::json& config) {
  nlohmann::json found;
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (config.contains(key) && found.is_null()) found = config[key];
    config.erase(key);
  }
  if (const auto text = config.find("text_config");
      text != config.end() && text->is_object()) {
    nlohmann::json inner = TakeQuantisation(*text);
    if (found.is_null()) found = std::move(inner);
  }
  return found;
}

}  // namespace

bool IsCheckpoint(const std::filesystem::path& path) {
  std::error_code ignored;
  return IsGguf(path) || std::filesystem::is_directory(path, ignored);
}

bool HasSafetensors(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / kConfigFile, ignored) &&
         std::ranges::any_of(
             std::filesystem::directory_iterator(folder, ignored),
             [](const auto& file) {
               return file.path().extension() == ".safetensors";
             });
}

absl::StatusOr<CheckpointFiles> OpenCheckpointFiles(
    const std::filesystem::path& folder, InputFiles& files) {
  if (std::error_code ignored; IsGguf(folder) && !is_directory(folder, ignored))
    return OpenGgufCheckpoint(folder, files);
  GRAFT_ASSIGN_OR_RETURN(nlohmann::json config,
                         ReadJsonObject(folder / kConfigFile));
  config.erase("_name_or_path");
  config.erase("transformers_version");
  const nlohmann::json quantisation = TakeQuantisation(config);
  CheckpointFiles checkpoint{.settings = Dumped(config)};
  if (const auto type = config.find("model_type");
      type != config.end() && type->is_string())
    checkpoint.model_type = type->get<std::string>();
  GRAFT_ASSIGN_OR_RETURN(const std::filesystem::path weights,
                         FindWeights(folder, config));
  GRAFT_ASSIGN_OR_RETURN(checkpoint.tensors,
                         weights.extension() == ".json"
                             ? OpenShards(folder, weights, files)
                             : OpenSafetensors(weights, files));
  if (!quantisation.empty()) {
    GRAFT_RETURN_IF_ERROR(
        In(folder.string(),
           quantised::PresentAsFloats(quantisation, checkpoint.tensors)));
  }
  return checkpoint;
}

}  // namespace graft

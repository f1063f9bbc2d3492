#include "graft/frontends/genai_config.h"

#include "graft/frontends/json_file.h"

namespace graft {

absl::StatusOr<GenaiConfig> ReadGenaiConfig(const std::filesystem::path& path) {
  using Json = nlohmann::json;
  GRAFT_ASSIGN_OR_RETURN(Json all, ReadJsonObject(path));
  const Json::json_pointer place("/model/decoder/filename");
  const std::filesystem::path name =
      all.contains(place) && all[place].is_string()
          ? all[place].get<std::string>()
          : "";
  if (name.empty() || name != name.filename())
    return InvalidArgument(
        "{}: model.decoder.filename must name a file of that folder",
        path.string());
  GenaiConfig config{path.parent_path() / name, all["model"]};
  if (all["search"].is_object()) config.generation.update(all["search"]);
  return config;
}

}  // namespace graft

#include "graft/frontends/model_file.h"

#include <absl/strings/ascii.h>

#include "graft/frontends/onnx/importer.h"
#include "graft/frontends/safetensors.h"
#include "graft/ir/support/digest.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/text.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

std::string Extension(const std::filesystem::path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

absl::StatusOr<Graph> LoadText(const std::filesystem::path& path) {
  GRAFT_ASSIGN_OR_RETURN(const MappedFile file, MapFile(path));
  const auto open_weights =
      [&](const std::string& name) -> absl::StatusOr<TensorMap> {
    if (name.find('/') != std::string::npos) {
      return InvalidArgument("the weights file {} is not beside the graph",
                             Quote(name));
    }
    return ReadSafetensors(path.parent_path() / name);
  };
  return Parse(file.bytes,
               {.source_name = path.string(), .open_weights = open_weights});
}

}  // namespace

absl::StatusOr<Graph> LoadModel(const std::filesystem::path& path,
                                const StandIn& stand_in) {
  if (Extension(path) == ".onnx") return ImportOnnx(path, stand_in);
  if (Extension(path) == ".gir") return LoadText(path);
  return InvalidArgument("{}: a model's name ends in .onnx or .gir",
                         path.string());
}

absl::Status SaveModel(const Graph& graph, const std::filesystem::path& path) {
  if (Extension(path) != ".gir")
    return InvalidArgument("{}: a saved graph's name ends in .gir",
                           path.string());
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  // The weights file is named after its contents and written first, so the
  // graph's rename alone publishes the pair, and no other graph loses its own.
  absl::Status status;
  const std::string text = Print(graph, [&](const TensorMap& weights) {
    Digest digest;
    for (const auto& [name, tensor] : weights)
      digest.Add(name).Add(tensor.type().ToString()).Add(tensor.bytes());
    const std::string name = fmt::format(
        "{}.{}.safetensors", path.stem().string(), digest.Hex().substr(0, 16));
    status = WriteSafetensors(path.parent_path() / name, weights);
    return name;
  });
  GRAFT_RETURN_IF_ERROR(status);
  return WriteFileAtomically(path, std::array<std::string_view, 1>{text});
}

}  // namespace graft

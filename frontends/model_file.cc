#include "graft/frontends/model_file.h"

#include <absl/strings/ascii.h>

#include "graft/frontends/checkpoint_files.h"
#include "graft/frontends/onnx/importer.h"
#include "graft/frontends/open_files.h"
#include "graft/frontends/safetensors.h"
#include "graft/ir/file_range.h"
#include "graft/ir/origin.h"
#include "graft/ir/support/digest.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/text.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

std::string Extension(const std::filesystem::path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

absl::StatusOr<Graph> OpenText(const std::filesystem::path& path,
                               InputFiles& files, const TensorMap& weights) {
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, FileRange::Open(path, files));
  const auto open_weights =
      [&](const std::string& name) -> absl::StatusOr<TensorMap> {
    if (!weights.empty()) return weights;
    if (name.find('/') != std::string::npos) {
      return InvalidArgument("the weights file {} is not beside the graph",
                             Quote(name));
    }
    // Beside a link to the graph, as in a cache of downloads, or beside itself.
    std::error_code ignored;
    const std::filesystem::path near = path.parent_path() / name;
    return OpenSafetensors(std::filesystem::exists(near, ignored)
                               ? near
                               : FollowLinks(path).parent_path() / name,
                           files);
  };
  return Parse(file.Text(),
               {.source_name = path.string(), .open_weights = open_weights});
}

}  // namespace

absl::StatusOr<Graph> OpenModel(const std::filesystem::path& path,
                                InputFiles& files, const StandIn& stand_in,
                                const TensorMap& weights) {
  if (!files.is_in_memory() && IsCheckpoint(path))
    return OpenCheckpoint(path, {}, files);
  if (Extension(path) == ".onnx")
    return files.Checked(ImportOnnx(path, files, stand_in, weights));
  if (Extension(path) == ".gir")
    return files.Checked(OpenText(path, files, weights));
  return InvalidArgument(
      "{}: a model's name ends in .onnx or .gir, unless it is a checkpoint's "
      "folder or a .gguf file",
      path.string());
}

absl::Status ReadWeights(const Graph& graph, const InputFiles& files) {
  constexpr int64_t kSmallTensorBytes = 2 << 20;
  std::vector<const Tensor*> tensors;
  std::set<const void*> seen;
  int64_t bytes = 0;
  const auto add = [&](const Tensor& tensor) {
    if (tensor.residence() != nullptr || !seen.insert(tensor.identity()).second)
      return;
    tensors.push_back(&tensor);
    bytes += tensor.byte_size();
  };
  ForEachConstant(graph.body, add);
  if (graph.origin != nullptr)
    std::ranges::for_each(graph.origin->tensors, add);
  Progress progress("Reading weights", bytes);
  const auto read = [&](const Tensor* x) {
    progress.Advance(std::ssize(x->bytes()));
  };
  // The largest come first, as making one may take as much memory again. The
  // threads share a large tensor, and take a small one each.
  std::ranges::stable_sort(tensors, std::greater<>(), &Tensor::byte_size);
  const std::span small(
      std::ranges::find_if(
          tensors,
          [](const Tensor* x) { return x->byte_size() <= kSmallTensorBytes; }),
      tensors.end());
  std::for_each_n(tensors.begin(), tensors.size() - small.size(), read);
  ParallelFor(small.size(), [&](size_t i) { read(small[i]); });
  return files.CheckUnchanged();
}

absl::StatusOr<Graph> LoadModel(const std::filesystem::path& path,
                                const StandIn& stand_in) {
  InputFiles files;
  GRAFT_ASSIGN_OR_RETURN(Graph graph, OpenModel(path, files, stand_in));
  GRAFT_RETURN_IF_ERROR(ReadWeights(graph, files));
  return graph;
}

absl::StatusOr<Graph> LoadModelFromMemory(const std::filesystem::path& name,
                                          std::string_view bytes,
                                          const TensorMap& weights) {
  InputFiles files(name, bytes);
  GRAFT_ASSIGN_OR_RETURN(Graph graph, OpenModel(name, files, nullptr, weights));
  GRAFT_RETURN_IF_ERROR(ReadWeights(graph, files));
  return graph;
}

absl::StatusOr<SavedText> SaveConstants(const Graph& graph,
                                        const std::filesystem::path& path) {
  if (Extension(path) != ".gir")
    return InvalidArgument("{}: a saved graph's name ends in .gir",
                           path.string());
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  GRAFT_RETURN_IF_ERROR(CheckWritable(path));
  // The weights file is named after its contents and written first, so the
  // graph's rename alone publishes the pair, and no other graph loses its own.
  absl::Status status;
  std::string file;
  std::string text = Print(graph, [&](const TensorMap& weights) {
    Digest digest;
    for (const auto& [name, tensor] : weights)
      digest.Add(name).Add(tensor.type().ToString()).Add(tensor.bytes());
    file = fmt::format("{}.{}.safetensors", path.stem().string(),
                       digest.Hex().substr(0, 16));
    status =
        WriteSafetensors(FollowLinks(path).parent_path() / file, weights, path);
    return file;
  });
  GRAFT_RETURN_IF_ERROR(status);
  return SavedText{std::move(text), file};
}

absl::Status SaveModel(const Graph& graph, const std::filesystem::path& path) {
  GRAFT_ASSIGN_OR_RETURN(const SavedText saved, SaveConstants(graph, path));
  return WriteFileAtomically(path, std::array<std::string_view, 1>{saved.text});
}

}  // namespace graft

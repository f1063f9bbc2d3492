// The graft_model and graft_checkpoint functions.
#include "graft/frontends/checkpoint.h"
#include "graft/frontends/checkpoint_files.h"
#include "graft/frontends/generation_config.h"
#include "graft/frontends/model_file.h"
#include "graft/frontends/open_files.h"
#include "graft/frontends/quantise_weights.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/text.h"
#include "graft/passes/convert_precision.h"
#include "graft/runtime/c/arguments.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/c/tensors.h"
#include "graft/runtime/optimise.h"
#include "graft/runtime/verify.h"

namespace graft::c {
namespace {

absl::Status Open(const char* path, const char* graph, const char* weights,
                  graft_model** model) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("model", model));
  GRAFT_RETURN_IF_ERROR(NotNull({{"path", path}}));
  const auto files = std::make_shared<InputFiles>();
  GRAFT_ASSIGN_OR_RETURN(Graph opened, graph != nullptr
                                           ? OpenCheckpoint(path, graph, *files)
                                           : OpenModel(path, *files));
  if (weights != nullptr) {
    GRAFT_ASSIGN_OR_RETURN(opened, QuantiseWeights(opened, weights));
  }
  *model = NewModel(std::move(opened));
  (*model)->files = files;
  if (IsCheckpoint(path)) {
    (*model)->config = GenerationConfigOf(path);
  } else if (NeedsEncoder((*model)->graph)) {
    (*model)->config = FindGenerationConfig(path);
  }
  return absl::OkStatus();
}

absl::Status Load(const char* path, const char* graph, const char* weights,
                  graft_model** model) {
  GRAFT_RETURN_IF_ERROR(Open(path, graph, weights, model));
  std::unique_ptr<graft_model> opened(std::exchange(*model, nullptr));
  GRAFT_RETURN_IF_ERROR(ReadOpenWeights(*opened));
  opened->files = nullptr;
  *model = opened.release();
  return absl::OkStatus();
}

absl::Status LoadFolder(const char* folder, const char* graph,
                        graft_model** model) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("model", model));
  GRAFT_RETURN_IF_ERROR(NotNull({{"folder", folder}}));
  return Load(folder, TextOr(graph).c_str(), nullptr, model);
}

absl::Status DescribeFolder(const char* folder, char** json) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("json", json));
  GRAFT_RETURN_IF_ERROR(NotNull({{"folder", folder}}));
  GRAFT_ASSIGN_OR_RETURN(const std::string text, DescribeCheckpoint(folder));
  *json = NewString(text);
  return absl::OkStatus();
}

absl::Status FindKept(const char* folder, const char* name, int* is_kept,
                      char** path) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("path", path));
  GRAFT_RETURN_IF_ERROR(
      NotNull({{"folder", folder}, {"name", name}, {"is_kept", is_kept}}));
  GRAFT_ASSIGN_OR_RETURN(const std::filesystem::path place,
                         KeptGraphPath(folder, name));
  *is_kept = IsKept(place) ? 1 : 0;
  *path = NewString(place.string());
  return absl::OkStatus();
}

absl::Status Keep(const graft_model* graph, const char* path) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"graph", graph}, {"path", path}}));
  GRAFT_RETURN_IF_ERROR(ReadOpenWeights(*graph));
  return KeepGraph(graph->graph, path);
}

absl::Status NameCacheFolder(char** path) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("path", path));
  *path = NewString(CacheFolder().string());
  return absl::OkStatus();
}

absl::Status LoadMemory(const char* name, const void* bytes, size_t size,
                        const char* const* names, const DLTensor* tensors,
                        size_t count, graft_model** model) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("model", model));
  GRAFT_RETURN_IF_ERROR(NotNull({{"name", name}, {"bytes", bytes}}));
  TensorMap weights;
  for (size_t i = 0; i < count; ++i) {
    GRAFT_RETURN_IF_ERROR(
        NotNull({{"weight_names", names}, {"weights", tensors}}));
    GRAFT_RETURN_IF_ERROR(NotNull({{"a weight's name", names[i]}}));
    GRAFT_ASSIGN_OR_RETURN(weights[names[i]], In("weight " + Quote(names[i]),
                                                 WeightOf(tensors[i])));
  }
  GRAFT_ASSIGN_OR_RETURN(
      Graph graph, LoadModelFromMemory(
                       name, {static_cast<const char*>(bytes), size}, weights));
  *model = NewModel(std::move(graph));
  return absl::OkStatus();
}

absl::Status Save(const graft_model* model, const char* path) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}, {"path", path}}));
  GRAFT_RETURN_IF_ERROR(ReadOpenWeights(*model));
  return SaveModel(model->graph, path);
}

absl::Status ConvertModel(graft_model* model, DLDataType wanted) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}}));
  GRAFT_ASSIGN_OR_RETURN(const DType dtype, FromDlpack(wanted));
  if (!IsHalf(dtype))
    return InvalidArgument("dtype {} is not f16 or bf16", Name(dtype));
  GRAFT_ASSIGN_OR_RETURN(model->graph, ConvertPrecision(model->graph, dtype));
  return absl::OkStatus();
}

absl::Status QuantiseModel(graft_model* model, const char* weights) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}, {"weights", weights}}));
  GRAFT_ASSIGN_OR_RETURN(Graph graph, QuantiseWeights(model->graph, weights));
  if (model->files == nullptr) GRAFT_RETURN_IF_ERROR(ReadWeights(graph, {}));
  model->graph = std::move(graph);
  return absl::OkStatus();
}

absl::StatusOr<Explanation> Optimise(Graph& graph, const Options& options) {
  return OptimiseFor(graph,
                     {.target = options.device,
                      .arm = options.arm,
                      .capacity = options.capacity.value_or(kMaxSymbolValue),
                      .devices = options.devices,
                      .split_keys = options.split_keys});
}

absl::StatusOr<Options> ReadOptionsOfOneDevice(const graft_options* given) {
  GRAFT_ASSIGN_OR_RETURN(Options options, ReadOptions(given));
  if (!options.devices) return options;
  return InvalidArgument("options.devices is for running and explaining");
}

absl::Status OptimiseModel(graft_model* model, const graft_options* given) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}}));
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadOptionsOfOneDevice(given));
  return Optimise(model->graph, options).status();
}

absl::Status Explain(const graft_model* model, const graft_options* given,
                     char** json) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("json", json));
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}}));
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadOptions(given));
  Graph copy = model->graph;
  GRAFT_ASSIGN_OR_RETURN(const Explanation explanation,
                         Optimise(copy, options));
  *json = NewString(explanation.ToJson());
  return absl::OkStatus();
}

absl::Status VerifyModel(const graft_model* model, const graft_options* given,
                         const char* const* names, const DLTensor* inputs,
                         size_t count, char** json) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("json", json));
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}}));
  GRAFT_RETURN_IF_ERROR(ReadOpenWeights(*model));
  const Graph& graph = model->graph;
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadOptionsOfOneDevice(given));
  VerifyOptions wanted{
      options.arm,
      DefaultPhases(graph, options.capacity.value_or(kMaxSymbolValue))};
  if (count > 0) {
    GRAFT_ASSIGN_OR_RETURN(wanted.inputs,
                           ReadInputs(graph, names, inputs, count));
  }
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(options.device));
  GRAFT_ASSIGN_OR_RETURN(const std::vector<PhaseReport> phases,
                         VerifySites(graph, device, wanted));
  *json = NewString(ToJson(phases, Describe(*device)));
  return absl::OkStatus();
}

const char* NameAt(const std::vector<std::string>& names, size_t index) {
  return index < names.size() ? names[index].c_str() : nullptr;
}

}  // namespace
}  // namespace graft::c

using graft::c::Guard;

graft_status graft_model_load(const char* path, graft_model** model) {
  return Guard([&] { return graft::c::Load(path, nullptr, nullptr, model); });
}

graft_status graft_model_load_quantised(const char* path, const char* graph,
                                        const char* weights,
                                        graft_model** model) {
  return Guard([&] { return graft::c::Load(path, graph, weights, model); });
}

graft_status graft_model_open(const char* path, const char* graph,
                              const char* weights, graft_model** model) {
  return Guard([&] { return graft::c::Open(path, graph, weights, model); });
}

graft_status graft_model_quantise(graft_model* model, const char* weights) {
  return Guard([&] { return graft::c::QuantiseModel(model, weights); });
}

graft_status graft_model_load_memory(const char* name, const void* bytes,
                                     size_t size,
                                     const char* const* weight_names,
                                     const DLTensor* weights,
                                     size_t weight_count, graft_model** model) {
  return Guard([&] {
    return graft::c::LoadMemory(name, bytes, size, weight_names, weights,
                                weight_count, model);
  });
}

graft_status graft_model_save(const graft_model* model, const char* path) {
  return Guard([&] { return graft::c::Save(model, path); });
}

void graft_model_free(graft_model* model) { delete model; }

const char* graft_model_input_name(const graft_model* model, size_t index) {
  return model != nullptr ? graft::c::NameAt(model->input_names, index)
                          : nullptr;
}

const char* graft_model_output_name(const graft_model* model, size_t index) {
  return model != nullptr ? graft::c::NameAt(model->graph.result_names, index)
                          : nullptr;
}

graft_status graft_model_convert(graft_model* model, DLDataType dtype) {
  return Guard([&] { return graft::c::ConvertModel(model, dtype); });
}

graft_status graft_model_optimise(graft_model* model,
                                  const graft_options* options) {
  return Guard([&] { return graft::c::OptimiseModel(model, options); });
}

graft_status graft_model_explain(const graft_model* model,
                                 const graft_options* options, char** json) {
  return Guard([&] { return graft::c::Explain(model, options, json); });
}

graft_status graft_model_verify(const graft_model* model,
                                const graft_options* options,
                                const char* const* input_names,
                                const DLTensor* inputs, size_t input_count,
                                char** json) {
  return Guard([&] {
    return graft::c::VerifyModel(model, options, input_names, inputs,
                                 input_count, json);
  });
}

void graft_string_free(char* text) { delete[] text; }

graft_status graft_checkpoint_load(const char* folder, const char* graph,
                                   graft_model** model) {
  return Guard([&] { return graft::c::LoadFolder(folder, graph, model); });
}

graft_status graft_checkpoint_describe(const char* folder, char** json) {
  return Guard([&] { return graft::c::DescribeFolder(folder, json); });
}

graft_status graft_checkpoint_find(const char* folder, const char* name,
                                   int* is_kept, char** path) {
  return Guard([&] { return graft::c::FindKept(folder, name, is_kept, path); });
}

graft_status graft_checkpoint_keep(const graft_model* graph, const char* path) {
  return Guard([&] { return graft::c::Keep(graph, path); });
}

graft_status graft_cache_folder(char** path) {
  return Guard([&] { return graft::c::NameCacheFolder(path); });
}

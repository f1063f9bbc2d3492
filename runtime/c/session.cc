// The graft_session functions.
#include "graft/runtime/session.h"

#include <algorithm>
#include <set>

#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/c/arguments.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/c/session_cache.h"
#include "graft/runtime/c/tensors.h"

struct graft_session {  // NOLINT(readability-identifier-naming)
  graft::c::SessionCache plans;
  graft_ranks ranks;
};

namespace graft::c {
namespace {

std::set<std::string> InputSymbols(const Graph& graph) {
  std::set<std::string> names;
  for (const Value parameter : graph.body.parameters()) {
    for (const Dim& extent : graph.body.type(parameter).shape) {
      for (const std::string& name : extent.Symbols()) names.insert(name);
    }
  }
  return names;
}

absl::Status CreateSession(const graft_model* model, const graft_options* given,
                           graft_session** result) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("session", result));
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}}));
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadRunOptions(given));
  GRAFT_RETURN_IF_ERROR(CheckSupported({&model->graph}));
  if (!options.devices) GRAFT_RETURN_IF_ERROR(ReadOpenWeights(*model));
  const std::set<std::string> symbols = InputSymbols(model->graph);
  for (const auto& [name, range] : options.bounds) {
    if (!symbols.contains(name))
      return InvalidArgument("the inputs have no size {}; they have [{}]",
                             Quote(name), Join(symbols, ", "));
  }
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device, options.Open());
  SymbolRanges bounds = options.bounds;
  for (const auto& [name, range] : model->graph.symbols) {
    if (range.min == range.max) bounds.try_emplace(name, range);
  }
  auto session = std::make_unique<graft_session>(
      graft_session{{model->graph,
                     device,
                     {.arm = options.arm,
                      .bounds = bounds,
                      .seed = options.seed,
                      .no_copies = options.no_copies,
                      .files = options.devices ? model->files : nullptr}},
                    {device}});
  if (std::ranges::all_of(symbols, [&](const std::string& name) {
        return bounds.contains(name);
      }))
    GRAFT_RETURN_IF_ERROR(session->plans.PlanNow());
  *result = session.release();
  return absl::OkStatus();
}

absl::Status CheckOutputNames(const Graph& graph, const char* const* names,
                              size_t count) {
  for (size_t i = 0; i < count; ++i) {
    GRAFT_RETURN_IF_ERROR(NotNull({{"output_names", names}}));
    GRAFT_RETURN_IF_ERROR(NotNull({{"an output's name", names[i]}}));
    if (!graph.FindResult(names[i]).valid())
      return InvalidArgument("the model has no output {}", Quote(names[i]));
  }
  return absl::OkStatus();
}

absl::Status RunSession(graft_session* session, const char* const* input_names,
                        const DLTensor* inputs, size_t input_count,
                        const char* const* output_names,
                        DLManagedTensorVersioned** outputs,
                        size_t output_count) {
  if (output_count > 0) GRAFT_RETURN_IF_ERROR(NotNull({{"outputs", outputs}}));
  std::fill_n(outputs, output_count, nullptr);
  GRAFT_RETURN_IF_ERROR(NotNull({{"session", session}}));
  const Graph& graph = session->plans.model();
  GRAFT_RETURN_IF_ERROR(CheckOutputNames(graph, output_names, output_count));
  GRAFT_ASSIGN_OR_RETURN(const TensorMap given,
                         ReadInputs(graph, input_names, inputs, input_count));
  GRAFT_ASSIGN_OR_RETURN(const TensorMap results, session->plans.Run(given));
  std::vector<Exported> exported(output_count);
  for (size_t i = 0; i < output_count; ++i)
    exported[i] = Export(results.at(output_names[i]));
  for (size_t i = 0; i < output_count; ++i) outputs[i] = exported[i].release();
  return absl::OkStatus();
}

DLDevice PlaceOf(const DeviceInfo& device) {
  return {device.backend == Backend::kCpu ? kDLCPU : kDLCUDA, device.ordinal};
}

absl::Status AddInput(Device& device, const Node& parameter,
                      const DLTensor& tensor, LaunchArguments& launch) {
  GRAFT_ASSIGN_OR_RETURN(const Backend backend, BackendOf(tensor.device));
  GRAFT_ASSIGN_OR_RETURN(TensorRef view, ViewOf(tensor));
  const DeviceInfo& own = device.info();
  const bool on_gpu = backend == Backend::kCuda;
  if (on_gpu &&
      (own.backend != backend || own.ordinal != tensor.device.device_id))
    return InvalidArgument("it is on cuda:{}, but the session on {}",
                           tensor.device.device_id, own.ToString());
  const DType wanted = parameter.types[0].dtype;
  const bool converts =
      view.dtype != wanted && !IsFloat(view.dtype) && !IsFloat(wanted);
  if (backend == own.backend && !converts) {
    launch.inputs[parameter.name] = std::move(view);
    return absl::OkStatus();
  }
  GRAFT_ASSIGN_OR_RETURN(
      launch.host_inputs[parameter.name],
      on_gpu ? Downloaded(view, device, launch.stream) : HostTensorOf(tensor));
  return absl::OkStatus();
}

absl::Status LaunchSession(graft_session* session,
                           const graft_session_launch_args* given) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"session", session}, {"args", given}}));
  GRAFT_ASSIGN_OR_RETURN(const graft_session_launch_args args,
                         ReadSized("args", given));
  if (args.allocate == nullptr) return InvalidArgument("args.allocate is null");
  LaunchArguments launch{.stream = args.stream,
                         .asynchronous = args.asynchronous != 0};
  launch.allocate = [&](size_t output, DType dtype, const Extents& shape) {
    return args.allocate(args.context, output, ToDlpack(dtype), shape.data(),
                         static_cast<int32_t>(shape.size()));
  };
  SessionCache& plans = session->plans;
  GRAFT_RETURN_IF_ERROR(ForEachInput(
      plans.model(), args.input_names, args.inputs, args.input_count,
      [&](const Node& parameter, const DLTensor& tensor) {
        return AddInput(plans.device(), parameter, tensor, launch);
      }));
  return plans.Launch(launch);
}

}  // namespace
}  // namespace graft::c

using graft::c::Guard;

graft_status graft_session_create(const graft_model* model,
                                  const graft_options* options,
                                  graft_session** session) {
  return Guard(
      [&] { return graft::c::CreateSession(model, options, session); });
}

void graft_session_free(graft_session* session) { delete session; }

graft_status graft_session_run(graft_session* session,
                               const char* const* input_names,
                               const DLTensor* inputs, size_t input_count,
                               const char* const* output_names,
                               DLManagedTensorVersioned** outputs,
                               size_t output_count) {
  return Guard([&] {
    return graft::c::RunSession(session, input_names, inputs, input_count,
                                output_names, outputs, output_count);
  });
}

DLDevice graft_session_device(const graft_session* session) {
  return session == nullptr ? DLDevice{kDLCPU, 0}
                            : graft::c::PlaceOf(session->plans.device().info());
}

graft_status graft_session_launch(graft_session* session,
                                  const graft_session_launch_args* args) {
  return Guard([&] { return graft::c::LaunchSession(session, args); });
}

graft_status graft_session_wait(graft_session* session) {
  return Guard([&] {
    GRAFT_RETURN_IF_ERROR(graft::c::NotNull({{"session", session}}));
    return session->plans.Wait();
  });
}

const graft_ranks* graft_session_ranks(const graft_session* session) {
  return session != nullptr ? &session->ranks : nullptr;
}

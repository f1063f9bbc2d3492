#include "graft/runtime/provider/provider.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "graft/ir/support/text.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/provider/host_graph.h"

namespace graft::onnx {
namespace {

std::string OptionOf(const Ort::ConstSessionOptions& options, const char* name,
                     const char* otherwise) {
  const std::string key =
      fmt::format("ep.{}.{}", absl::AsciiStrToLower(kProviderName), name);
  return options.HasConfigEntry(key.c_str())
             ? options.GetConfigEntry(key.c_str())
             : otherwise;
}

std::vector<std::string> NamesOf(
    const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const Ort::ConstValueInfo& value : values)
    names.push_back(value.GetName());
  return names;
}

void Fuse(const HostGraph& host, const PlacedSite& site,
          OrtEpGraphSupportInfo* support) {
  std::vector<const OrtNode*> nodes;
  nodes.reserve(site.nodes.size());
  for (const int index : site.nodes) nodes.push_back(host.nodes[index]);
  const OrtNodeFusionOptions options{.ort_version_supported = ORT_API_VERSION,
                                     .drop_constant_initializers = true};
  Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(
      support, nodes.data(), nodes.size(), &options));
}

}  // namespace

OrtStatus* ToHost(absl::FunctionRef<absl::Status()> call) noexcept {
  const graft_status code = c::Guard(call);
  if (code == GRAFT_OK) return nullptr;
  return Ort::GetApi().CreateStatus(
      code == GRAFT_INVALID_ARGUMENT ? ORT_INVALID_ARGUMENT : ORT_FAIL,
      graft_last_error());
}

Provider::Computation::Computation(FusedNode fused, Runner& shared)
    : OrtNodeComputeInfo{ORT_API_VERSION},
      node(std::move(fused)),
      runner(shared) {
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*,
                   void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* info, void*, OrtKernelContext* context) {
    const Computation& own = *static_cast<Computation*>(info);
    return ToHost([&] {
      return In(own.node.site,
                own.runner.Run(own.node, Ort::KernelContext(context)));
    });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
}

absl::StatusOr<std::unique_ptr<Provider>> Provider::Create(
    const Ort::ConstSessionOptions& options, const OrtLogger* logger) {
  const std::string name = OptionOf(options, "arm", "auto");
  const std::optional<ArmPolicy> arm = EnumFromName<ArmPolicy>(name);
  if (!arm || arm == ArmPolicy::kMeasured)
    return InvalidArgument("the arm {} is not one of auto, decomposed, fused",
                           Quote(name));
  GRAFT_ASSIGN_OR_RETURN(
      std::unique_ptr<Runner> runner,
      Runner::Create(OptionOf(options, "device", "cpu"), *arm));
  return std::unique_ptr<Provider>(new Provider(std::move(runner), logger));
}

Provider::Provider(std::unique_ptr<Runner> runner, const OrtLogger* logger)
    : OrtEp{ORT_API_VERSION}, runner_(std::move(runner)), logger_(logger) {
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* ep, const OrtGraph* graph,
                     OrtEpGraphSupportInfo* support) noexcept {
    return ToHost([&] {
      return static_cast<Provider*>(ep)->ClaimSites(Ort::ConstGraph(graph),
                                                    support);
    });
  };
  Compile = [](OrtEp* ep, const OrtGraph**, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** infos, OrtNode**) noexcept {
    return ToHost([&] {
      for (size_t i = 0; i < count; ++i) {
        GRAFT_ASSIGN_OR_RETURN(infos[i], static_cast<Provider*>(ep)->Connect(
                                             Ort::ConstNode(fused[i])));
      }
      return absl::OkStatus();
    });
  };
  // They go with the provider.
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) noexcept {
  };
}

void Provider::Log(OrtLoggingLevel level, const std::string& text) const {
  Ort::ThrowOnError(Ort::GetApi().Logger_LogMessage(
      logger_, level, text.c_str(), "graft", 0, kProviderName));
}

// A graph that cannot be read is no error: ONNX Runtime runs all of it.
absl::Status Provider::ClaimSites(const Ort::ConstGraph& graph,
                                  OrtEpGraphSupportInfo* support) {
  claimed_.clear();
  std::optional<HostGraph> host;
  ModelMap maps;
  const auto read = [&] {
    host.emplace(graph);
    TensorReader tensors(host->model, host->weights);
    GRAFT_ASSIGN_OR_RETURN(maps, MapModel(*host->model, tensors));
    return absl::OkStatus();
  };
  if (const graft_status code = c::Guard(read); code != GRAFT_OK) {
    Log(graph.GetParentNode() == nullptr ? ORT_LOGGING_LEVEL_WARNING
                                         : ORT_LOGGING_LEVEL_INFO,
        fmt::format("graph {}: left alone: {}", Quote(graph.GetName()),
                    graft_last_error()));
    return absl::OkStatus();
  }
  TensorMap constants;
  for (const pb::TensorProto& data : host->model->graph().initializer()) {
    if (const auto found = host->weights.find(&data);
        found != host->weights.end())
      constants[data.name()] = found->second;
  }
  for (const PlacedSite& site : PlaceSites(maps.back())) {
    const std::string label = "site " + Quote(site.names[0]);
    absl::StatusOr<Claim> claim =
        site.decision.admitted()
            ? Claim::Of(*host->model, maps, constants, site)
            : Unimplemented("{}", site.decision.text);
    if (!claim.ok()) {
      Log(site.description.empty() ? ORT_LOGGING_LEVEL_INFO
                                   : ORT_LOGGING_LEVEL_WARNING,
          fmt::format("{}: left alone: {}", label, Message(claim.status())));
      continue;
    }
    Log(ORT_LOGGING_LEVEL_INFO,
        fmt::format("{}: claimed: {}", label, site.description));
    Fuse(*host, site, support);
    claimed_.push_back({*std::move(claim), label});
  }
  return absl::OkStatus();
}

absl::StatusOr<Provider::Computation*> Provider::Connect(
    const Ort::ConstNode& fused) {
  std::vector<std::string> outputs = NamesOf(fused.GetOutputs());
  const auto found = std::ranges::find_if(claimed_, [&](const FusedNode& node) {
    return std::ranges::all_of(outputs, [&](const std::string& name) {
      return node.claim.Gives(name);
    });
  });
  if (found == claimed_.end())
    return Internal("node {} was not claimed", Quote(fused.GetName()));
  found->inputs = NamesOf(fused.GetInputs());
  found->outputs = std::move(outputs);
  computations_.emplace_back(std::move(*found), *runner_);
  claimed_.erase(found);
  return &computations_.back();
}

}  // namespace graft::onnx

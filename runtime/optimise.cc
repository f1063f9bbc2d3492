#include "graft/runtime/optimise.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/backends/fusion.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/decoder/pack_tokens.h"
#include "graft/passes/stages.h"
#include "graft/runtime/engine.h"
#include "graft/runtime/json.h"
#include "graft/runtime/ranks/group.h"
#include "graft/runtime/session.h"
#include "graft/runtime/state_json.h"
#include "graft/runtime/stretch.h"
#include "graft/runtime/verify.h"

namespace graft {
namespace {

constexpr std::string_view kAssumedGpu = "cuda:sm_";

absl::StatusOr<std::vector<Measurement>> MeasureOnTarget(
    const Graph& graph, const OptimiseOptions& options,
    const std::vector<Phase>& phases) {
  if (options.target.starts_with(kAssumedGpu)) {
    return InvalidArgument(
        "the measured arm needs a real device, but {} is assumed; use the "
        "target cuda",
        options.target);
  }
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(options.target));
  return MeasureSites(graph, device,
                      {options.arm, phases, options.inputs, options.sizes});
}

// The phase that speaks for a site: one that declined it, else the last.
const PhaseOutcome& Verdict(const Remark& remark) {
  return *std::find_if(
      remark.phases.begin(), remark.phases.end() - 1,
      [](const PhaseOutcome& outcome) { return !outcome.decision.admitted(); });
}

Json PhaseJson(const PhaseOutcome& outcome) {
  const Decision& decision = outcome.decision;
  return {{"kernel", OrNull(outcome.kernel)},
          {"reason", decision.text},
          {"code", Name(decision.reason)},
          {"stopped_at", OrNull(decision.node)},
          {"remedy", OrNull(decision.remedy)}};
}

Json OutcomeJson(const PhaseOutcome& outcome) {
  Json json = {{"arm", outcome.arm},
               {"measured", outcome.measured},
               {"fused_us", OrNull(outcome.fused_us)},
               {"decomposed_us", OrNull(outcome.decomposed_us)}};
  json.update(PhaseJson(outcome));
  return json;
}

Json FusionsJson(const std::vector<Remark>& fusions) {
  Json list = Json::array();
  std::map<std::string, int> counts;
  for (const Remark& remark : fusions) {
    const PhaseOutcome& outcome = remark.phases[0];
    list.push_back({{"site", counts[outcome.phase]++},
                    {"node", remark.node},
                    {"kind", remark.kind},
                    {"phase", outcome.phase},
                    {"fused", remark.fused()},
                    {"description", remark.description}});
    list.back().update(OutcomeJson(outcome));
  }
  return list;
}

absl::StatusOr<std::vector<Remark>> OtherFusions(
    const Graph& graph, const Pipeline& pipeline,
    const OptimiseOptions& options) {
  SymbolValues sizes = options.sizes;
  if (options.inputs) {
    GRAFT_ASSIGN_OR_RETURN(sizes, BindSizes(graph, *options.inputs));
  }
  GRAFT_RETURN_IF_ERROR(CheckSizes(graph, pipeline.fuse.phases, options.sizes));
  std::vector<Remark> remarks;
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Graph> parts, StraightParts(graph));
  for (const Phase& phase : pipeline.fuse.phases) {
    for (const Graph& part : parts) {
      GRAFT_ASSIGN_OR_RETURN(
          const Specialised planned,
          pipeline.Specialise(part, AsPlanned(graph, phase, sizes)));
      remarks.insert(remarks.end(), planned.fusions.begin(),
                     planned.fusions.end());
    }
  }
  return remarks;
}

DecoderOptions DecoderFor(const Graph& graph, const OptimiseOptions& options) {
  DecoderOptions decoder{.arm = options.arm};
  if (options.capacity < kMaxSymbolValue) decoder.capacity = options.capacity;
  const Value ids = FindDecoderInput(graph, kInputIds);
  if (ids.valid() && graph.body.type(ids).rank() > 0)
    decoder.batch =
        graph.body.type(ids).shape[0].Evaluate(options.sizes).value_or(1);
  return decoder;
}

StateTable StateOf(const Graph& graph, const OptimiseOptions& options) {
  if (FindCachePairs(graph).empty()) return {};
  return DescribeState({graph}, DecoderFor(graph, options))
      .value_or(StateTable());
}

Json RanksJson(const RankReport& report) {
  Json splits = Json::array();
  for (const Split& split : report.splits) {
    splits.push_back({{"node", split.node},
                      {"kind", Name(split.kind)},
                      {"extent", split.extent},
                      {"share", split.share}});
  }
  return {{"count", report.ranks},
          {"splits", splits},
          {"key_parts", report.key_parts},
          {"whole_weight_bytes", report.whole_weight_bytes},
          {"weight_bytes", report.weight_bytes},
          {"state_bytes", BytesOf(report.state)},
          {"memory_bytes", OrNull(report.memory_bytes)},
          {"all_reduces", report.all_reduces},
          {"all_gathers", report.all_gathers},
          {"sent_bytes", report.sent_bytes}};
}

// Of an entry of a list of devices.
absl::StatusOr<DeviceInfo> DeviceNamed(std::string name,
                                       const std::string& target) {
  if (name.starts_with("sm_")) name = "cuda:" + name;
  if (name != "cpu" && !name.starts_with(kAssumedGpu)) {
    if (target.starts_with(kAssumedGpu) && name.starts_with("cuda"))
      return DeviceNamed(target, target);
    const absl::StatusOr<std::shared_ptr<Device>> device = OpenDevice(name);
    if (device.ok()) return Describe(**device);
    return InvalidArgument("{}; to assume GPUs, list them as in 8xsm_90",
                           Message(device.status()));
  }
  GRAFT_ASSIGN_OR_RETURN(const FuseOptions fuse, FuseOptionsFor(name));
  return fuse.capability.topology[0];
}

absl::StatusOr<Explanation> ExplainRanks(Graph& graph,
                                         OptimiseOptions options) {
  GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                         DeviceNames(options.devices.value_or("")));
  options.devices.reset();
  Topology devices;
  for (const std::string& name : names) {
    GRAFT_ASSIGN_OR_RETURN(devices.emplace_back(),
                           DeviceNamed(name, options.target));
    GRAFT_RETURN_IF_ERROR(ranks::CheckAlike(
        std::array{ranks::KindOf(devices[0]), ranks::KindOf(devices.back())}));
  }
  const DeviceInfo& least =
      *std::ranges::min_element(devices, {}, &DeviceInfo::memory_bytes);
  options.target = least.backend == Backend::kCpu
                       ? "cpu"
                       : fmt::format("{}{}", kAssumedGpu, least.sm);
  if (devices.size() == 1) return OptimiseFor(graph, options);
  GRAFT_ASSIGN_OR_RETURN(
      RankReport report,
      ReportRanks(graph, least, static_cast<int>(devices.size()),
                  DecoderFor(graph, options), options.split_keys));
  if (options.observer) options.observer(kShardPass, "", report.graph);
  // They have the whole model's state.
  options.inputs.reset();
  Graph own = report.graph;
  GRAFT_ASSIGN_OR_RETURN(Explanation result, OptimiseFor(own, options));
  result.state = report.state;
  if (report.key_parts > 1 && result.why_unpacked)
    result.why_unpacked = "the ranks split its keys";
  result.ranks = std::move(report);
  graph = std::move(own);
  return result;
}

std::optional<std::string> PackingOf(const Graph& graph,
                                     const OptimiseOptions& options,
                                     const FuseOptions& fuse) {
  const Topology& devices = fuse.capability.topology;
  const auto device =
      std::ranges::find(devices, fuse.backend, &DeviceInfo::backend);
  if (FindCachePairs(graph).empty() || device == devices.end())
    return std::nullopt;
  EngineOptions engine{.arm = options.arm, .fusions = options.fusions};
  if (options.capacity < kMaxSymbolValue) engine.capacity = options.capacity;
  engine.observer = [&](std::string_view pass, std::string_view phase,
                        const Graph& packed) {
    if (options.observer && pass == kPackTokensPass)
      options.observer(pass, phase, packed);
  };
  return WhyUnpacked({graph}, engine, *device);
}

}  // namespace

absl::StatusOr<FuseOptions> FuseOptionsFor(const std::string& target) {
  if (target == "cpu")
    return FuseOptions{Backend::kCpu, {BuiltinKernels(), {CpuInfo()}}};
  if (target == "auto" || target == "cuda") {
    FuseOptions options{.capability = ProductionCapability()};
    if (target == "auto")
      options.backend = options.capability.topology[0].backend;
    return options;
  }
  int sm = 0;
  if (!target.starts_with(kAssumedGpu) ||
      !absl::SimpleAtoi(target.substr(kAssumedGpu.size()), &sm) || sm < 10) {
    return InvalidArgument(
        "target {} is not auto, cpu, cuda or of the form cuda:sm_90",
        Quote(target));
  }
  return FuseOptions{Backend::kCuda, {BuiltinKernels(), {TypicalGpu(sm)}}};
}

std::string Explanation::ToJson() const {
  Json sites = Json::array();
  for (const Remark& remark : remarks) {
    Json site = {{"site", sites.size()},
                 {"node", remark.node},
                 {"kind", remark.kind},
                 {"fused", remark.fused()}};
    site.update(PhaseJson(Verdict(remark)));
    site["description"] = OrNull(remark.description);
    for (const PhaseOutcome& outcome : remark.phases)
      site["phases"][outcome.phase] = OutcomeJson(outcome);
    sites.push_back(std::move(site));
  }
  Json ops = Json::array();
  for (const UnsupportedOp& entry : unsupported) {
    ops.push_back({{"op", entry.op},
                   {"count", entry.count},
                   {"node", entry.node},
                   {"reason", entry.reason}});
  }
  Json report = {{"target", target},
                 {"sites", sites},
                 {"fusions", FusionsJson(fusions)},
                 {"unsupported", ops}};
  if (!state.empty()) report["state"] = StateAsJson(state);
  if (why_unpacked)
    report["engine"] = {{"packed", why_unpacked->empty()},
                        {"reason", OrNull(*why_unpacked)}};
  if (ranks) report["ranks"] = RanksJson(*ranks);
  return Dump(report);
}

absl::StatusOr<Explanation> OptimiseFor(Graph& graph,
                                        const OptimiseOptions& options) {
  if (options.devices) return ExplainRanks(graph, options);
  GRAFT_ASSIGN_OR_RETURN(FuseOptions fuse, FuseOptionsFor(options.target));
  fuse.arm = options.arm;
  fuse.fusions = options.fusions;
  fuse.offer_cpu_arm = true;
  Graph optimised = graph;
  if (options.inputs) {
    GRAFT_ASSIGN_OR_RETURN(optimised, Stretched(graph, *options.inputs));
  }
  const Origin* origin = Origin::Of(optimised);
  fuse.phases = DefaultPhases(optimised, options.capacity);
  if (AsksToMeasure(options.arm) && options.arm.measurements.empty()) {
    GRAFT_ASSIGN_OR_RETURN(fuse.arm.measurements,
                           MeasureOnTarget(optimised, options, fuse.phases));
  }
  Explanation result{options.target == "auto" ? std::string(Name(fuse.backend))
                                              : options.target};
  const Pipeline pipeline{.fuse = std::move(fuse),
                          .fused_kernels = BuiltinFusedKernels(),
                          .observer = options.observer};
  GRAFT_ASSIGN_OR_RETURN(result.remarks, pipeline.Optimise(optimised));
  GRAFT_ASSIGN_OR_RETURN(result.fusions,
                         OtherFusions(optimised, pipeline, options));
  result.unsupported = UnsupportedOps({&optimised});
  result.state = StateOf(graph, options);
  result.why_unpacked = PackingOf(graph, options, pipeline.fuse);
  if (origin != nullptr) origin->AttachTo(optimised);
  graph = std::move(optimised);
  return result;
}

bool AsksToMeasure(const ArmRequest& request) {
  return request.policy == ArmPolicy::kMeasured ||
         std::ranges::any_of(request.pins, [](const SitePin& pin) {
           return pin.policy == ArmPolicy::kMeasured;
         });
}

}  // namespace graft

// `graft run`.
#include "graft/frontends/safetensors.h"
#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/session.h"
#include "graft/runtime/stretch.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {

absl::Status CheckNamedKernels(const ArmRequest& request,
                               const std::vector<Remark>& remarks) {
  std::vector<std::string> names;
  names.reserve(remarks.size());
  for (const Remark& remark : remarks) names.push_back(remark.node);
  GRAFT_ASSIGN_OR_RETURN(const std::vector<ArmRequest> requests,
                         RequestsBySite(request, names));
  const auto unnamed = [&](size_t site) {
    return requests[site].kernel.empty() ||
           requests[site].policy == ArmPolicy::kDecomposed;
  };
  std::vector<Refusal> refusals = RefusalsIn(remarks);
  std::erase_if(refusals,
                [&](const Refusal& one) { return unnamed(one.site); });
  if (refusals.empty()) return absl::OkStatus();
  for (size_t site = 0; site < remarks.size(); ++site) {
    for (const PhaseOutcome& outcome : remarks[site].phases) {
      if (unnamed(site) || !outcome.decision.admitted()) continue;
      fmt::print(stderr, "Arm 0 runs where --kernel does not apply:{}",
                 ListRefusals(refusals, false));
      return absl::OkStatus();
    }
  }
  return InvalidArgument("--kernel applies nowhere: at site {} ({}), {}",
                         refusals[0].site, Printable(refusals[0].node),
                         Printable(refusals[0].decision.text));
}

absl::Status Run(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(VerifyOptions options, ParseRequest(arguments));
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         ChosenDevice(arguments));
  const RankPlace place = PlaceOf(*device);
  GRAFT_ASSIGN_OR_RETURN(const ChosenModel model,
                         place.ranks > 1 ? OpenChosenModel(arguments)
                                         : ReadChosenModel(arguments));
  GRAFT_RETURN_IF_ERROR(CheckSupported({&model.graph}));
  if (place.rank == 0)
    GRAFT_RETURN_IF_ERROR(CheckOutput(arguments, model.files));
  options.inputs = model.inputs;
  const TensorMap& inputs = *options.inputs;
  GRAFT_ASSIGN_OR_RETURN(const Graph graph, Stretched(model.graph, inputs));
  if (AsksToMeasure(options.arm)) {
    GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(graph, inputs));
    Phase& exact = options.phases.emplace_back();
    for (const auto& [name, value] : sizes) exact.ranges[name] = {value, value};
    GRAFT_ASSIGN_OR_RETURN(options.arm.measurements,
                           MeasureSites(graph, device, options));
  }
  SessionOptions wanted{.arm = options.arm,
                        .fusions = ChosenFusions(arguments),
                        .observer = Dumper(arguments)};
  if (place.ranks > 1) wanted.files = std::make_shared<InputFiles>(model.files);
  GRAFT_ASSIGN_OR_RETURN(wanted.seed, ParseSeed(arguments));
  GRAFT_ASSIGN_OR_RETURN(Session session,
                         Session::CreateFor(graph, inputs, device, wanted));
  GRAFT_RETURN_IF_ERROR(CheckNamedKernels(options.arm, session.remarks()));
  GRAFT_ASSIGN_OR_RETURN(TensorMap outputs, session.Run(inputs));
  if (place.rank > 0) return absl::OkStatus();
  Json types = Json::object();
  std::vector<Row> rows;
  for (size_t i = 0; i < graph.result_names.size(); ++i) {
    const std::string& name = graph.result_names[i];
    Tensor& tensor = outputs[name];
    tensor = tensor.Cast(model.declared_results[i].dtype);
    types[name] = tensor.type().ToString();
    rows.push_back({Printable(name), tensor.type().ToString()});
  }
  GRAFT_RETURN_IF_ERROR(WriteSafetensors(arguments.output, outputs));
  const std::string where = NameOf(*device);
  if (arguments.json) {
    PrintJson({{"device", where},
               {"sites", session.remarks().size()},
               {"fused_sites", session.fused_sites()},
               {"outputs", types}});
  } else if (!WritesToStdout(arguments)) {
    PrintTable(rows);
    fmt::print("\nRan on {}, {} of {} sites fused. Wrote {}.\n", where,
               session.fused_sites(), session.remarks().size(),
               arguments.output);
  }
  return absl::OkStatus();
}

}  // namespace graft::tools

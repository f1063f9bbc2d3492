#include "graft/runtime/onnx/splice.h"

#include <algorithm>

#include "graft/frontends/onnx/editing/calls.h"
#include "graft/frontends/onnx/editing/lift_opset.h"
#include "graft/frontends/onnx/editing/stored_model.h"
#include "graft/frontends/onnx/op_index.h"
#include "graft/runtime/json.h"
#include "graft/runtime/onnx/graph_splicer.h"

namespace graft {
namespace onnx {
namespace {

bool IsCapped(const Node& node) {
  return node.Is<Attention>() && node.As<Attention>()->softcap > 0;
}

// The sites of a model as it is at one time.
struct Survey {
  struct Entry {
    const GraphMap* map;
    PlacedSite site;
  };

  ModelMap maps;
  std::vector<Entry> entries;  // The main graph's first, as remarks have them.

  static absl::StatusOr<Survey> Of(const StoredModel& model) {
    Survey survey;
    GRAFT_ASSIGN_OR_RETURN(survey.maps, model.Map());
    std::ranges::rotate(survey.maps, survey.maps.end() - 1);
    for (const GraphMap& map : survey.maps) {
      for (PlacedSite& site : PlaceSites(map))
        survey.entries.push_back({&map, std::move(site)});
    }
    return survey;
  }

  std::set<const pb::NodeProto*> CallsWithSites() const {
    std::set<const pb::NodeProto*> calls;
    for (const auto& [map, site] : entries) {
      if (map->call == nullptr) {
        calls.insert(site.calls.begin(), site.calls.end());
      } else if (!site.description.empty()) {
        calls.insert(map->call);
      }
    }
    return calls;
  }

  std::vector<SpliceRemark> Remarks() const {
    std::vector<SpliceRemark> remarks;
    for (const auto& [map, site] : entries) {
      for (const std::string& name : site.names)
        remarks.push_back({name, site.description, site.decision,
                           site.op != nullptr,
                           std::ranges::any_of(site.arm.body.nodes, IsCapped)});
    }
    return remarks;
  }

  void DeclineAll(const Decision& decision) {
    for (auto& [map, site] : entries) {
      if (site.decision.admitted()) site.decision = decision;
    }
  }

  // Leaves admitted only the sites that are to be tried.
  absl::Status Choose(const ArmRequest& request) {
    std::vector<std::string> names;
    for (SpliceRemark& remark : Remarks())
      names.push_back(std::move(remark.node));
    GRAFT_ASSIGN_OR_RETURN(const std::vector<ArmRequest> requests,
                           RequestsBySite(request, names));
    auto own = requests.begin();
    for (auto& [map, site] : entries) {
      for (const auto end = own + std::ssize(site.names); own != end; ++own) {
        if (own->policy == ArmPolicy::kMeasured || !own->kernel.empty())
          return InvalidArgument(
              "an ONNX file has no kernels to name or to measure");
        if (own->policy == ArmPolicy::kDecomposed && site.decision.admitted())
          site.decision = {Reason::kNotRequested,
                           "the decomposed arm was requested"};
      }
      if (site.op != nullptr)
        site.decision = {
            Reason::kNotRequested,
            fmt::format("it is one {} op already", QualifiedType(*site.op))};
    }
    return absl::OkStatus();
  }
};

// Lifts the model, and inlines the calls that hold a part of a site.
absl::StatusOr<Survey> Prepare(StoredModel& model, const ModelMap& maps) {
  GRAFT_RETURN_IF_ERROR(
      In(fmt::format("the model cannot be lifted to opset {}", kWrittenOpset),
         LiftOpset(model.proto(), maps)));
  for (;;) {
    GRAFT_ASSIGN_OR_RETURN(Survey survey, Survey::Of(model));
    const std::set<const pb::NodeProto*> calls = survey.CallsWithSites();
    if (calls.empty()) return survey;
    GRAFT_RETURN_IF_ERROR(InlineCalls(model.proto(), calls));
  }
}

void Splice(pb::ModelProto& model, Survey& survey, Pruner& pruner) {
  pruner.NoteUses(model);
  Names names(model);
  std::map<const pb::GraphProto*, GraphSplicer> splicers;
  std::multimap<int, Survey::Entry*> by_place;
  for (Survey::Entry& entry : survey.entries) {
    if (entry.site.decision.admitted())
      by_place.emplace(entry.site.place, &entry);
  }
  for (const auto& [place, entry] : by_place) {
    GraphSplicer& splicer =
        splicers.try_emplace(entry->map->proto, *entry->map, names)
            .first->second;
    if (const absl::Status status = splicer.Add(entry->site); !status.ok())
      entry->site.decision = {Reason::kFeature, Message(status)};
  }
  ForEachBody(*model.mutable_graph(), [&](pb::GraphProto& graph) {
    if (const auto found = splicers.find(&graph); found != splicers.end())
      found->second.Apply(graph, pruner);
  });
  pruner.Prune(model);
}

absl::StatusOr<std::vector<SpliceRemark>> Rewrite(StoredModel& model,
                                                  const ArmRequest& arm) {
  GRAFT_ASSIGN_OR_RETURN(Survey survey, Survey::Of(model));
  Pruner pruner;
  pruner.NoteUses(model.proto());
  absl::StatusOr<Survey> prepared = Prepare(model, survey.maps);
  if (absl::IsUnimplemented(prepared.status())) {
    survey.DeclineAll({Reason::kFeature, Message(prepared.status())});
    return survey.Remarks();
  }
  GRAFT_RETURN_IF_ERROR(prepared.status());
  GRAFT_RETURN_IF_ERROR(prepared->Choose(arm));
  Splice(model.proto(), *prepared, pruner);
  return prepared->Remarks();
}

}  // namespace
}  // namespace onnx

std::string SpliceReport::ToJson() const {
  Json list = Json::array();
  for (const SpliceRemark& site : sites) {
    const Decision& decision = site.decision;
    list.push_back({{"node", site.node},
                    {"description", OrNull(site.description)},
                    {"fused", site.fused()},
                    {"spliced", decision.admitted()},
                    {"code", Name(decision.reason)},
                    {"reason", OrNull(decision.text)},
                    {"stopped_at", OrNull(decision.node)},
                    {"remedy", OrNull(decision.remedy)}});
  }
  return Dump(
      {{"opset_before", opset_before}, {"opset", opset}, {"sites", list}});
}

absl::StatusOr<SpliceReport> SpliceAttention(
    const std::filesystem::path& model, const std::filesystem::path& output,
    const ArmRequest& arm) {
  using onnx::StoredModel;
  InputFiles files;
  GRAFT_ASSIGN_OR_RETURN(StoredModel stored, StoredModel::Open(model, files));
  GRAFT_RETURN_IF_ERROR(files.CheckSpared(output));
  GRAFT_RETURN_IF_ERROR(CheckWritable(output));
  const auto opset = [&] {
    return onnx::DefaultOpset(stored.proto().opset_import(), 0);
  };
  SpliceReport report{.opset_before = opset()};
  GRAFT_ASSIGN_OR_RETURN(report.sites,
                         files.Checked(onnx::Rewrite(stored, arm)));
  // With nothing spliced, the model keeps its opset and its functions.
  if (std::ranges::none_of(report.sites, &Decision::admitted,
                           &SpliceRemark::decision)) {
    GRAFT_ASSIGN_OR_RETURN(stored, StoredModel::Open(model, files));
  }
  report.opset = opset();
  GRAFT_RETURN_IF_ERROR(std::move(stored).Save(output));
  return report;
}

}  // namespace graft

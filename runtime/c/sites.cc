// The graft_sites functions.
#include <algorithm>

#include "graft/ir/attribute_printer.h"
#include "graft/passes/cut_site.h"
#include "graft/passes/gate/selection.h"
#include "graft/passes/recognition/recognise.h"
#include "graft/runtime/c/arguments.h"
#include "graft/runtime/c/builder.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/json.h"
#include "graft/runtime/optimise.h"

struct graft_sites {  // NOLINT(readability-identifier-naming)
  std::string json;
  std::vector<std::optional<graft::Graph>> arms;
};

namespace graft::c {
namespace {

// Gradients are asked about at lengths that fit in memory.
constexpr int64_t kLongestTrained = 1 << 24;

Json Numbers(std::span<const Value> values) {
  Json numbers = Json::array();
  for (const Value value : values) numbers.push_back(NumberOf(value));
  return numbers;
}

Json ArmJson(const Region& arm) {
  Json nodes = Json::array();
  for (const Node& node : arm.nodes) {
    Json types = Json::array();
    for (const Type& type : node.types) types.push_back(type.ToString());
    nodes.push_back(
        {{"value", NumberOf({static_cast<int>(nodes.size())})},
         {"op", OpName(node.op)},
         {"attributes",
          PrintAttributes(node.op, [](const Tensor&) { return ""; })},
         {"operands", Numbers(node.operands)},
         {"types", types}});
  }
  return {{"nodes", nodes}, {"results", Numbers(arm.results)}};
}

Json DecisionJson(const Decision& decision, const std::string& kernel) {
  return {{"admitted", decision.admitted()},
          {"kernel", OrNull(kernel)},
          {"reason", decision.text},
          {"code", Name(decision.reason)},
          {"stopped_at", OrNull(decision.node)},
          {"remedy", OrNull(decision.remedy)}};
}

class SiteLister {
 public:
  SiteLister(const Built& built, std::set<Value> held,
             const FuseOptions& options)
      : built_(built),
        graph_(built.graph),
        users_(FindUsers(graph_.body)),
        held_(std::move(held)),
        options_(options),
        selector_(graph_, graph_.body, options) {}

  graft_sites Run() {
    Json list = Json::array();
    for (const Candidate& candidate : FindCandidates(graph_)) {
      sites_.arms.emplace_back();
      Json& entry = list.emplace_back(Json{{"node", candidate.node}});
      entry.update(candidate.site ? Describe(*candidate.site)
                                  : DecisionJson(candidate.miss, ""));
    }
    sites_.json = Dump(list);
    return std::move(sites_);
  }

 private:
  Json AsBuilt(std::vector<Value> values) const {
    for (Value& value : values) value.node = built_.origins[value.node];
    return Numbers(values);
  }

  Json Backward(const Site& site) const {
    PhaseSizes sizes(graph_, {});
    for (const auto& [name, typical] : sizes.typical) {
      Range& range = sizes.ranges[name];
      range.max = std::clamp(kLongestTrained, range.min, range.max);
    }
    AttentionProblem problem = ProblemOf(site.fused, sizes);
    if (problem.kind != AttentionKind::kSoftmax || !problem.others.empty()) {
      return DecisionJson(
          {Reason::kNoKernel, "no kernel has this attention's gradients"}, "");
    }
    problem.kind = AttentionKind::kBackward;
    const Admission admission =
        ChooseKernel(problem, options_.capability, options_.backend);
    return DecisionJson(admission.decision, admission.kernel);
  }

  Json Describe(const Site& site) {
    absl::StatusOr<CutSite> cut = Cut(graph_, users_, site, held_);
    if (!cut.ok())
      return DecisionJson({Reason::kLayout, Message(cut.status())}, "");
    const Remark remark = selector_.Consider("", site, options_.arm);
    Json entry =
        DecisionJson(remark.phases[0].decision, remark.phases[0].kernel);
    std::vector<Value> interior;
    interior.reserve(site.interior.size());
    for (const int id : site.interior) interior.push_back({id});
    entry.update({{"description", remark.description},
                  {"cheaper", remark.phases[0].arm == 1},
                  {"overlap", OrNull(site.overlap ? site.overlap->text : "")},
                  {"backward", Backward(site)},
                  {"operands", AsBuilt(cut->operands)},
                  {"results", AsBuilt(cut->results)},
                  {"interior", AsBuilt(interior)},
                  {"arm", ArmJson(cut->arm.body)}});
    sites_.arms.back() = std::move(cut->arm);
    return entry;
  }

  const Built& built_;
  const Graph& graph_;
  std::vector<std::vector<int>> users_;
  std::set<Value> held_;
  const FuseOptions& options_;
  Selector selector_;
  graft_sites sites_;
};

absl::StatusOr<std::set<Value>> ReadHeld(const graft_builder& builder,
                                         const Built& built,
                                         const graft_value* held,
                                         size_t count) {
  if (count > 0) GRAFT_RETURN_IF_ERROR(NotNull({{"held", held}}));
  std::set<Value> given;
  for (size_t i = 0; i < count; ++i) {
    GRAFT_ASSIGN_OR_RETURN(const Value value, ValueOf(builder, held[i]));
    given.insert(value);
  }
  std::set<Value> live;
  for (int id = 0; id < std::ssize(built.origins); ++id) {
    for (const Value value : built.graph.body.ResultsOf(id)) {
      if (held == nullptr || given.contains({built.origins[id], value.index}))
        live.insert(value);
    }
  }
  return live;
}

absl::Status ListSites(const graft_builder* builder, const graft_options* given,
                       const graft_value* held, size_t count,
                       graft_sites** sites) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("sites", sites));
  GRAFT_RETURN_IF_ERROR(NotNull({{"builder", builder}}));
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadOptions(given));
  GRAFT_ASSIGN_OR_RETURN(FuseOptions fuse, FuseOptionsFor(options.device));
  fuse.arm = ArmRequest(ArmPolicy::kAuto, options.arm.kernel);
  fuse.offer_cpu_arm = true;
  fuse.phases = {Phase{}};
  GRAFT_ASSIGN_OR_RETURN(Built built, Snapshot(*builder));
  built.graph = WithDistinctNames(std::move(built.graph));
  GRAFT_ASSIGN_OR_RETURN(std::set<Value> live,
                         ReadHeld(*builder, built, held, count));
  *sites = new graft_sites(SiteLister(built, std::move(live), fuse).Run());
  return absl::OkStatus();
}

absl::Status ArmModel(const graft_sites* sites, size_t index,
                      graft_model** model) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("model", model));
  GRAFT_RETURN_IF_ERROR(NotNull({{"sites", sites}}));
  if (index >= sites->arms.size())
    return OutOfRange("there is no site {} among {}", index,
                      sites->arms.size());
  const std::optional<Graph>& arm = sites->arms[index];
  if (!arm) return InvalidArgument("site {} has no arm 1", index);
  *model = NewModel(*arm);
  return absl::OkStatus();
}

}  // namespace
}  // namespace graft::c

using graft::c::Guard;

graft_status graft_builder_sites(const graft_builder* builder,
                                 const graft_options* options,
                                 const graft_value* held, size_t held_count,
                                 graft_sites** sites) {
  return Guard([&] {
    return graft::c::ListSites(builder, options, held, held_count, sites);
  });
}

void graft_sites_free(graft_sites* sites) { delete sites; }

const char* graft_sites_json(const graft_sites* sites) {
  return sites != nullptr ? sites->json.c_str() : nullptr;
}

graft_status graft_sites_model(const graft_sites* sites, size_t index,
                               graft_model** model) {
  return Guard([&] { return graft::c::ArmModel(sites, index, model); });
}

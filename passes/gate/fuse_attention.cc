#include "graft/passes/fuse_attention.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/verifier.h"
#include "graft/passes/gate/selection.h"
#include "graft/passes/recognition/named_sites.h"

namespace graft {
namespace {

absl::Status CheckKernelName(const std::string& name,
                             const FuseOptions& options) {
  std::vector<std::string> names;
  for (const KernelEnvelope& kernel : options.capability.kernels) {
    if (kernel.backend == options.backend &&
        kernel.kind != AttentionKind::kBackward)
      names.push_back(kernel.name);
  }
  if (name.empty() || std::ranges::count(names, name) > 0)
    return absl::OkStatus();
  return InvalidArgument("no {} kernel is named {}; there are: {}",
                         Name(options.backend), Quote(name),
                         names.empty() ? "none" : Join(names, ", "));
}

// The body of the graph, or a region of a control op.
struct Scope {
  Region* region;
  std::vector<Candidate> candidates;
  std::vector<Emission> emissions;
};

// A remark for each candidate. Those that one Branch serves get one decision,
// and a pin on any of them holds for all.
std::vector<Remark> Decide(std::vector<Candidate> candidates,
                           std::span<const ArmRequest> requests,
                           const ArmRequest& unpinned, Selector& selector) {
  std::map<int, const ArmRequest*> pinned;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].site && (requests[i].policy != unpinned.policy ||
                               requests[i].kernel != unpinned.kernel))
      pinned.try_emplace(candidates[i].site->position, &requests[i]);
  }
  std::map<int, size_t> decided;
  std::vector<Remark> remarks;
  for (auto& [name, site, miss, kind] : candidates) {
    const size_t i = remarks.size();
    if (!site) {
      remarks.emplace_back(selector.Decline(name, miss)).kind = Name(kind);
    } else if (const size_t first =
                   decided.try_emplace(site->position, i).first->second;
               first != i) {
      remarks.emplace_back(Remark(remarks[first])).node = name;
    } else {
      const ArmRequest& request =
          *pinned.try_emplace(site->position, &requests[i]).first->second;
      remarks.push_back(selector.Consider(name, *std::move(site), request));
    }
  }
  return remarks;
}

}  // namespace

absl::StatusOr<std::vector<Remark>> FuseAttention(Graph& graph,
                                                  const FuseOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckCapability(options.capability));
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  GRAFT_RETURN_IF_ERROR(CheckKernelName(options.arm.kernel, options));
  for (const SitePin& pin : options.arm.pins)
    GRAFT_RETURN_IF_ERROR(CheckKernelName(pin.kernel.value_or(""), options));
  Graph named = WithDistinctNames(graph);
  std::vector<Scope> scopes;
  std::vector<std::string> names;
  for (Region* region : ScopesOf(named.body)) {
    Scope& scope = scopes.emplace_back(Scope{region});
    scope.candidates = FindNamedCandidates(AsGraph(*region, named.symbols));
    for (const Candidate& candidate : scope.candidates)
      names.push_back(candidate.node);
  }
  GRAFT_ASSIGN_OR_RETURN(const std::vector<ArmRequest> requests,
                         RequestsBySite(options.arm, names));
  std::vector<Remark> remarks;
  for (Scope& scope : scopes) {
    Selector selector(named, *scope.region, options);
    std::ranges::move(Decide(std::move(scope.candidates),
                             std::span(requests).subspan(remarks.size()),
                             options.arm, selector),
                      std::back_inserter(remarks));
    scope.emissions = selector.emissions();
  }
  if (std::ranges::all_of(
          scopes, [](const Scope& scope) { return scope.emissions.empty(); }))
    return remarks;
  // From the inside out, since emitting moves the regions within.
  for (const Scope& scope : std::views::reverse(scopes)) {
    GRAFT_ASSIGN_OR_RETURN(
        Graph emitted,
        EmitBranches(AsGraph(std::move(*scope.region), named.symbols),
                     scope.emissions));
    *scope.region = std::move(emitted.body);
  }
  graph = std::move(named);
  return remarks;
}

}  // namespace graft

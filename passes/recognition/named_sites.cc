#include "graft/passes/recognition/named_sites.h"

#include <algorithm>
#include <set>

namespace graft {
namespace {

// A Branch has the name of its result, but its site keeps the one that it had
// before, so that pins hold for a saved graph too. The attention op bears that
// name, with a suffix if the text form had to tell it from others in its arm.
std::string SiteName(const Region& region, const Candidate& candidate) {
  if (!candidate.site || !candidate.site->names.empty() ||
      !region.nodes[candidate.site->position].Is<Branch>())
    return candidate.node;
  const Region& arm = candidate.site->fused;
  const std::string& name = FindAttention(arm)->name;
  const std::string stem = name.substr(0, name.rfind('.'));
  if (name.empty()) return candidate.node;
  const bool shared = std::ranges::any_of(arm.nodes, [&](const Node& node) {
    return node.name == stem && !node.Is<Parameter>();
  });
  return shared ? stem : name;
}

}  // namespace

std::vector<Candidate> FindNamedCandidates(const Graph& graph) {
  std::vector<Candidate> candidates = FindCandidates(graph);
  std::set<std::string> sites;
  for (Candidate& candidate : candidates) {
    candidate.node = SiteName(graph.body, candidate);
    if (candidate.site) sites.insert(candidate.node);
  }
  // A softmax that has other readers stays beside its Branch.
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return !candidate.site && sites.contains(candidate.node);
  });
  return candidates;
}

}  // namespace graft

// Gates a site and selects its arms; shared by both entries of the pass.
#pragma once

#include <string>
#include <vector>

#include "graft/passes/fuse_attention.h"
#include "graft/passes/site.h"

namespace graft {

// A phase with what follows from it for one graph.
struct PhaseSizes {
  PhaseSizes(const Graph& graph, const Phase& phase)
      : name(phase.name),
        ranges(RangesIn(graph, phase)),
        typical(TypicalSizes(graph, ranges)) {}

  std::string name;
  SymbolRanges ranges;
  SymbolValues typical;
};

// The problem of a fused arm, which must hold an attention op.
AttentionProblem ProblemOf(const Region& fused, const PhaseSizes& phase);

// The choice that applies in a phase; arm 0 if the Branch has none.
ArmChoice ChoiceFor(const Branch& branch, const std::string& phase);

// Selects the arm of an admitted site from its estimates, unless the policy
// names one, and says why.
void SelectByCost(ArmPolicy policy, const DeviceInfo& device,
                  PhaseOutcome& outcome);

class Selector {
 public:
  // For the sites in one scope of the graph.
  Selector(const Graph& graph, const Region& scope, const FuseOptions& options);

  // Records an emission if any phase admits the site. `request` is the
  // site's own, from RequestsBySite.
  Remark Consider(std::string label, Site site, const ArmRequest& request = {});
  // The remark for a candidate that is not a site.
  Remark Decline(std::string label, const Decision& miss) const;

  const std::vector<Emission>& emissions() const { return emissions_; }

 private:
  PhaseOutcome Decide(const Site& site, const PhaseSizes& phase,
                      const ArmRequest& request) const;
  // With the kernel of that name if it admits the problem, else the cheapest.
  Admission Prefer(const AttentionProblem& problem,
                   const std::string& kernel) const;
  // With that kernel alone, or with any if the name is empty.
  Admission Require(const AttentionProblem& problem,
                    const std::string& kernel) const;
  void SelectFastest(const AttentionProblem& problem, const ArmRequest& request,
                     PhaseOutcome& outcome) const;

  const Region& scope_;
  const FuseOptions& options_;
  std::vector<PhaseSizes> phases_;
  std::vector<Emission> emissions_;
};

}  // namespace graft

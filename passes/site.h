// A place where a Branch can go, and the rewrite that puts it there.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/ir/builder.h"
#include "graft/passes/decision.h"
#include "graft/passes/gate.h"

namespace graft {

// Both arms, ready to stand in for some values of a graph.
struct Site {
  // The node whose place and name the Branch takes.
  int position = 0;
  // The values that its results stand for.
  std::vector<Value> roots;
  // Nodes of the graph that move into arm 0.
  std::vector<int> interior;
  std::vector<Value> operands;
  Region original;
  Region fused;
  // As Branch::sites.
  std::vector<std::string> names;

  // The graph needs some of arm 0's work whichever arm runs.
  struct Overlap {
    std::string text;  // Says what, and why.
    Region rest;       // What arm 1 does spare.
  };
  std::optional<Overlap> overlap;
};

// Builds arm 1 from values of the graph around it.
class ArmBuilder : public Builder {
 public:
  explicit ArmBuilder(const Region& outer) : outer_(outer) {}

  // The parameter that stands for a value of the graph.
  Value Capture(Value outer);
  const std::vector<Value>& captured() const { return captured_; }

 private:
  const Region& outer_;
  std::vector<Value> captured_;
  std::vector<Value> parameters_;
};

// Arm 0 takes the roots' nodes and those of `candidates` that nothing else
// reads, so no value is lost to the rest of the graph. The site stands at the
// last root. `users` is FindUsers(region). Arm 0 also gets a copy of the
// `shared` nodes, which stay in the graph for their other readers.
absl::StatusOr<Site> MakeSite(const Region& region,
                              const std::vector<std::vector<int>>& users,
                              std::vector<Value> roots,
                              std::vector<int> candidates, ArmBuilder& fused,
                              const std::vector<Value>& fused_results,
                              std::span<const int> shared = {});

// Adds a parameter to `arm` for each of those values, with its name and type.
std::vector<Value> Declare(Builder& arm, const Region& region,
                           const std::vector<Value>& operands);

// The nodes as a region, with a parameter for each of `operands`. Those must
// include all that the nodes read of the rest.
absl::StatusOr<Region> CopyNodes(const Region& region,
                                 std::span<const int> nodes,
                                 const std::vector<Value>& operands,
                                 std::vector<Value> results);

// The site of a Branch that is already there.
Site SiteOfBranch(const Region& region, int id);

// The first attention node of a fused arm; null if it has none.
const Node* FindAttention(const Region& arm);

struct Emission {
  Site site;
  Branch branch;
};

// A copy of `graph` with a Branch for each emission. Sites must not overlap,
// and none may need another that needs it.
absl::StatusOr<Graph> EmitBranches(const Graph& graph,
                                   const std::vector<Emission>& emissions);

}  // namespace graft

// The passes, by name and in order.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "graft/ir/size_checks.h"
#include "graft/passes/fuse_attention.h"
#include "graft/passes/watch_overflow.h"

namespace graft {

// Sees the graph after each pass. `phase` is empty before it is specialised.
using PassObserver = std::function<void(
    std::string_view pass, std::string_view phase, const Graph& graph)>;

// A graph for one phase on one device.
struct Specialised {
  Graph graph;
  int fused_sites = 0;          // Of attention.
  std::vector<Remark> fusions;  // The other fusions, each with this one phase.
  // Whether some phase may stream the weights. All then store them by column,
  // so that they share one copy.
  bool weights_by_column = false;
  OverflowWatch overflow;
  // What arm 0 would refuse, so that arm 1 does too.
  std::vector<SizeCheck> checks;
};

// Each pass is followed by the verifier, and an error names the pass. Phases
// are specialised for the topology's first device of the backend.
struct Pipeline {
  FuseOptions fuse;
  std::vector<FusedKernel> fused_kernels;
  std::optional<DType> precision;    // For convert-precision.
  std::optional<int> sliced_result;  // For hoist-slice.
  bool expose_overflow = false;      // For expose-overflow.
  bool watch_overflow = false;       // For watch-overflow, which adds a result.
  PassObserver observer;

  static std::vector<std::string_view> PassNames();

  // The passes that change a model's inputs and outputs.
  absl::StatusOr<Graph> Convert(Graph graph) const;
  // Those that serve every phase; `graft opt` saves the result. The remarks are
  // attention's. An error leaves the graph unchanged.
  absl::StatusOr<std::vector<Remark>> Optimise(Graph& graph) const;
  // The rest, or those up to `last`, for a graph without control ops, such as
  // each of StraightParts. After all of them no Branch is left, and the graph
  // can be lowered.
  absl::StatusOr<Specialised> Specialise(const Graph& graph, const Phase& phase,
                                         std::string_view last = "") const;
};

inline constexpr std::string_view kFuseKernelsPass = "fuse-kernels";
// Those that leave a Branch for each of their `fusions`, until the next pass.
inline constexpr std::array<std::string_view, 3> kBranchingPasses = {
    "absorb-latent", "list-keys", kFuseKernelsPass};

}  // namespace graft

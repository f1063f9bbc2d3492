// The attention pass with the built-in kernels, for a target given by name, as
// `graft explain` and `graft opt` run it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/passes/fuse_attention.h"

namespace graft {

struct OptimiseOptions {
  // "auto", "cpu", "cuda", or an assumed GPU such as "cuda:sm_90".
  std::string target = "auto";
  ArmRequest arm;
  // The most tokens that a decoder will hold.
  int64_t capacity = kMaxSymbolValue;
  // What ArmPolicy::kMeasured times: these inputs, or else made-up ones with
  // these sizes.
  std::optional<TensorMap> inputs;
  SymbolValues sizes;
};

struct Explanation {
  std::string target;  // With "auto" resolved.
  std::vector<Remark> remarks;

  // As docs/command-line.md describes it. Bytes that are not UTF-8 are
  // replaced.
  std::string ToJson() const;
};

// An error leaves the graph unchanged.
absl::StatusOr<Explanation> OptimiseFor(Graph& graph,
                                        const OptimiseOptions& options = {});

// Whether some site's policy is kMeasured.
bool AsksToMeasure(const ArmRequest& request);

}  // namespace graft

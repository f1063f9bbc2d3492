// The passes with the built-in kernels, for a target given by name, as
// `graft explain` and `graft opt` run them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/ir/opaque_ops.h"
#include "graft/passes/pipeline.h"
#include "graft/passes/state_table.h"
#include "graft/runtime/rank_report.h"

namespace graft {

struct OptimiseOptions {
  // "auto", "cpu", "cuda", or an assumed GPU such as "cuda:sm_90".
  std::string target = "auto";
  ArmRequest arm;
  // The most tokens that a decoder will hold.
  int64_t capacity = kMaxSymbolValue;
  // What ArmPolicy::kMeasured times: these inputs, or else made-up ones with
  // these sizes. The other fusions are explained at those sizes too.
  std::optional<TensorMap> inputs;
  SymbolValues sizes;
  Fusions fusions = AllFusions();
  PassObserver observer;
  // To explain rank 0 of these, as OpenDevices takes them. They may be assumed,
  // as in "8xsm_90", or be numbers beside an assumed target.
  std::optional<std::string> devices;
  std::optional<bool> split_keys;
};

struct Explanation {
  std::string target;           // With "auto" resolved.
  std::vector<Remark> remarks;  // Of attention.
  // The others, phase by phase. They depend on sizes, so the graph does not
  // keep them: each plan makes its own.
  std::vector<Remark> fusions;
  std::vector<UnsupportedOp> unsupported;  // With any, the graph cannot run.
  StateTable state;  // Empty unless the decoder takes the graph as it is.
  // Of a decoder: why an engine cannot pack its tokens, or "" if it can.
  std::optional<std::string> why_unpacked;
  std::optional<RankReport> ranks;

  // As docs/command-line.md describes it. Bytes that are not UTF-8 are
  // replaced.
  std::string ToJson() const;
};

// The built-in kernels, and the devices of a target as OptimiseOptions names
// it.
absl::StatusOr<FuseOptions> FuseOptionsFor(const std::string& target);

// An error leaves the graph unchanged.
absl::StatusOr<Explanation> OptimiseFor(Graph& graph,
                                        const OptimiseOptions& options = {});

// Whether some site's policy is kMeasured.
bool AsksToMeasure(const ArmRequest& request);

}  // namespace graft

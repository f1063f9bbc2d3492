#include "graft/passes/fuse_attention.h"

#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"
#include "graft/passes/recognition/recognise.h"
#include "graft/passes/selection.h"

namespace graft {

absl::StatusOr<std::vector<Remark>> FuseAttention(Graph& graph,
                                                  const FuseOptions& options) {
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  Selector selector(graph, options);
  std::vector<Remark> remarks;
  for (Candidate& candidate : FindCandidates(graph.body)) {
    remarks.push_back(
        candidate.site
            ? selector.Consider(candidate.node, *std::move(candidate.site))
            : selector.Decline(candidate.node, candidate.miss));
  }
  GRAFT_ASSIGN_OR_RETURN(
      graph, In("fuse-attention", EmitBranches(graph, selector.emissions())));
  return remarks;
}

}  // namespace graft

#include "graft/passes/resolve.h"

#include "graft/ir/decompose.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/gate/selection.h"

namespace graft {
namespace {

class Resolver {
 public:
  Resolver(const PhaseSizes& phase, const FlashArmCapability& capability)
      : phase_(phase), capability_(capability) {}

  absl::StatusOr<Graph> Run(const Graph& graph) {
    return Rewrite(graph, builder_, RewriterFor(""));
  }
  int fused_sites() const { return fused_sites_; }

 private:
  // "" if arm 0 is to run.
  std::string KernelFor(const Node& node) const {
    const Branch& branch = *node.As<Branch>();
    const ArmChoice choice = ChoiceFor(branch, phase_.name);
    const DeviceInfo& device = capability_.topology[0];
    if (choice.arm == 0 || branch.backend != device.backend ||
        FindAttention(node.regions[1]) == nullptr)
      return "";
    const AttentionProblem problem = ProblemOf(node.regions[1], phase_);
    for (const KernelEnvelope& kernel : capability_.kernels) {
      const bool hinted =
          choice.phase == phase_.name && kernel.name == choice.kernel;
      if (hinted && Admit(problem, kernel, device).admitted())
        return kernel.name;
    }
    return ChooseKernel(problem, capability_, device.backend).kernel;
  }

  Builder::Rewriter RewriterFor(const std::string& kernel) {
    return [this, kernel](
               int, const Node& node) -> std::optional<std::vector<Value>> {
      if (node.Is<Branch>()) {
        const std::string chosen = KernelFor(node);
        if (!chosen.empty())
          fused_sites_ +=
              std::max(static_cast<int>(node.As<Branch>()->sites.size()), 1);
        return builder_.Inline(node.regions[chosen.empty() ? 0 : 1],
                               node.operands, RewriterFor(chosen));
      }
      if (!node.HasDecomposition() || node.IsWeights()) return std::nullopt;
      Node pinned = node;
      std::visit(
          [&](auto& op) {
            if constexpr (requires { op.kernel; }) op.kernel = kernel;
          },
          pinned.op);
      builder_.set_default_name(node.name);
      std::vector<Value> results =
          kernel.empty() || !node.IsAttention()
              ? Decompose(builder_, node, RewriterFor(""))
              : builder_.AddNode(std::move(pinned));
      builder_.set_default_name("");
      return results;
    };
  }

  const PhaseSizes& phase_;
  const FlashArmCapability& capability_;
  Builder builder_;
  int fused_sites_ = 0;
};

}  // namespace

std::map<std::string, Dim> FixedSymbols(const SymbolRanges& ranges) {
  std::map<std::string, Dim> fixed;
  for (const auto& [name, range] : ranges) {
    if (range.min == range.max) fixed[name] = range.min;
  }
  return fixed;
}

absl::StatusOr<Resolved> ResolveBranches(
    const Graph& graph, const Phase& phase, const DeviceInfo& device,
    const std::vector<KernelEnvelope>& kernels) {
  const PhaseSizes sizes(graph, phase);
  const FlashArmCapability capability{kernels, {device}};
  GRAFT_RETURN_IF_ERROR(CheckCapability(capability));
  Resolver resolver(sizes, capability);
  GRAFT_ASSIGN_OR_RETURN(Graph result, resolver.Run(graph));
  result.symbols = sizes.ranges;
  GRAFT_ASSIGN_OR_RETURN(result,
                         SubstituteSymbols(result, FixedSymbols(sizes.ranges)));
  for (Node& node : result.body.nodes) {
    if (auto* attention = std::get_if<Attention>(&node.op))
      attention->offset = attention->offset.Simplify(result.symbols);
  }
  GRAFT_ASSIGN_OR_RETURN(result, Simplify(result));
  return Resolved{std::move(result), resolver.fused_sites()};
}

}  // namespace graft

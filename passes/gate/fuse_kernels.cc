#include "graft/passes/fuse_kernels.h"

#include <algorithm>

#include "graft/ir/decompose.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/gate/launches.h"
#include "graft/passes/gate/selection.h"
#include "graft/passes/grouping/groups.h"

namespace graft {
namespace {

// Of the bandwidth, for a library's product of as few rows as a projection has.
constexpr double kLibraryShare = 0.8;

bool HoldsNode(const Region& region, const SitePin& pin) {
  return std::ranges::any_of(region.nodes, [&](const Node& node) {
    return (!node.Is<Parameter>() && pin.Names(node.name)) ||
           std::ranges::any_of(node.regions, [&](const Region& inner) {
             return HoldsNode(inner, pin);
           });
  });
}

bool HasDequantize(const Region& region) {
  return std::ranges::any_of(region.nodes, &Node::Is<Dequantize>);
}

Builder::Rewriter Dequantizer(Builder& builder) {
  return [&](int, const Node& node) -> std::optional<std::vector<Value>> {
    if (!node.Is<Dequantize>()) return std::nullopt;
    builder.set_default_name(node.name);
    std::vector<Value> results = Decompose(builder, node);
    builder.set_default_name("");
    return results;
  };
}

// One fused op, on the parameters of arm 0.
absl::StatusOr<Region> FusedArm(const Group& group, const std::string& name) {
  const Region& original = group.site.original;
  Builder arm;
  const std::vector<Value> operands =
      Declare(arm, original, original.parameters());
  return arm.FinishRegion(
      arm.AddNode({Fused{group.kind}, operands, name, {original}}));
}

std::string DescribeOp(const Region& region, const Node& node) {
  const auto* op = node.As<Dequantize>();
  if (op == nullptr) return std::string(OpName(node.op));
  const int64_t bits = region.type(node.operands[0]).shape.end()[-3].offset();
  return fmt::format(
      "dequantize ({} in groups of {}{})",
      op->codebook == Codebook::kInteger ? fmt::format("int{}", bits)
                                         : std::string(Name(op->codebook)),
      std::min(op->group, op->depth), op->narrows ? ", 8-bit rows" : "");
}

// Such as "bf16[1,1,64], of 2 matmul, mul".
std::string Summarise(const Region& region) {
  std::vector<std::pair<std::string, int>> counts;
  for (const Node& node : region.nodes) {
    if (node.operands.empty() || node.IsLayout()) continue;
    const std::string name = DescribeOp(region, node);
    const auto found =
        std::ranges::find(counts, name, &decltype(counts)::value_type::first);
    if (found == counts.end()) {
      counts.emplace_back(name, 1);
    } else {
      ++found->second;
    }
  }
  return fmt::format("{}, of {}", region.type(region.results[0]).ToString(),
                     Join(counts, ", ", [](const auto& count) {
                       return count.second == 1
                                  ? count.first
                                  : fmt::format("{} {}", count.second,
                                                count.first);
                     }));
}

class KernelFuser {
 public:
  KernelFuser(const Graph& graph, const Phase& phase,
              const KernelFusionOptions& options)
      : options_(options),
        phase_(graph, phase),
        graph_(WithDistinctNames(graph)) {}

  absl::StatusOr<std::vector<Remark>> Run(Graph& result) {
    const GroupRules rules = Rules();
    GRAFT_ASSIGN_OR_RETURN(std::vector<Group> matched,
                           GroupWeightProducts(graph_.body, rules));
    GRAFT_RETURN_IF_ERROR(Emit(std::move(matched)));
    DeclineWeightProducts();
    GRAFT_RETURN_IF_ERROR(ExposeToChains(rules));
    GRAFT_ASSIGN_OR_RETURN(matched, MatchGroups(graph_.body, rules));
    GRAFT_RETURN_IF_ERROR(Emit(std::move(matched)));
    GRAFT_RETURN_IF_ERROR(Emit(FindGroups(graph_.body, rules)));
    if (rules.fusions.contains(Fusion::kProjections)) {
      for (const Node& node : graph_.body.nodes) {
        if (MultipliesWeights(graph_.body, node))
          DeclineProduct(node, rules.max_rows);
      }
    }
    result = std::move(graph_);
    return std::move(remarks_);
  }

 private:
  GroupRules Rules() const {
    GroupRules rules{.fusions = options_.fusions, .symbols = graph_.symbols};
    const auto require = [&](Fusion fusion, Fused::Kind kind) {
      const FusedKernel* kernel = options_.Offered(kind);
      if (kernel == nullptr) rules.fusions.erase(fusion);
      return kernel == nullptr ? FusedKernel{} : *kernel;
    };
    rules.rows_only = require(Fusion::kChains, Fused::Kind::kChain).rows_only;
    rules.max_rows =
        require(Fusion::kProjections, Fused::Kind::kProjection).max_rows;
    rules.attention_kernels =
        require(Fusion::kAppend, Fused::Kind::kAppend).attention_kernels;
    rules.token_kernels = require(Fusion::kRecurrence, Fused::Kind::kRecurrence)
                              .attention_kernels;
    require(Fusion::kAddmm, Fused::Kind::kAddmm);
    rules.integer_products =
        require(Fusion::kPackedProducts, Fused::Kind::kPackedProduct).integers;
    require(Fusion::kExpertProducts, Fused::Kind::kExpertProduct);
#define GRAFT_FUSION(enumerator, folder) \
  require(Fusion::enumerator, Fused::Kind::enumerator);
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
    return rules;
  }

  ArmPolicy PolicyFor(const Group& group) const {
    ArmPolicy policy = options_.arm.policy;
    for (const SitePin& pin : options_.arm.pins) {
      if (pin.FusedKind() == group.kind && HoldsNode(group.site.original, pin))
        policy = pin.policy.value_or(policy);
    }
    return policy;
  }

  PhaseOutcome Decide(const Group& group,
                      const std::vector<LaunchWork>& launches) const {
    const FusedKernel& kernel = *options_.Offered(group.kind);
    PhaseOutcome outcome{.phase = phase_.name, .kernel = kernel.name};
    if (kernel.bandwidth_share) {
      // Otherwise arm 0 runs kernels of the same make.
      outcome.decomposed_us = CostOf(launches, options_.device,
                                     group.kind == Fused::Kind::kProjection
                                         ? kLibraryShare
                                         : *kernel.bandwidth_share);
      outcome.fused_us = CostOf(LaunchesOf(group.site.fused, phase_.typical),
                                options_.device, *kernel.bandwidth_share);
    }
    SelectByCost(PolicyFor(group), options_.device, outcome);
    return outcome;
  }

  absl::Status Emit(std::vector<Group> groups) {
    std::vector<Emission> emissions;
    for (Group& group : groups) {
      Site& site = group.site;
      const std::vector<LaunchWork> launches =
          LaunchesOf(site.original, phase_.typical);
      // One op alone is already a generated kernel.
      if (site.roots.empty() ||
          (group.kind == Fused::Kind::kChain && launches.size() < 2))
        continue;
      const std::string& name = graph_.body.nodes[site.position].name;
      GRAFT_ASSIGN_OR_RETURN(site.fused, FusedArm(group, name));
      const PhaseOutcome outcome = Decide(group, launches);
      remarks_.push_back({name,
                          std::string(Name(group.kind)),
                          Summarise(site.original),
                          {outcome}});
      emissions.push_back({std::move(site),
                           {options_.device.backend,
                            {{phase_.name, outcome.arm, outcome.kernel}}}});
    }
    if (emissions.empty()) return absl::OkStatus();
    GRAFT_ASSIGN_OR_RETURN(graph_, EmitBranches(graph_, emissions));
    return absl::OkStatus();
  }

  void DeclineWeightProducts() {
    for (int id = 0; id < std::ssize(graph_.body.nodes); ++id) {
      const std::optional<WeightProduct> product =
          FindWeightProduct(graph_.body, id);
      if (!product) continue;
      const Node& node = graph_.body.nodes[id];
      const FusedKernel* kernel = options_.Offered(KindOf(*product));
      if (kernel != nullptr &&
          (kernel->integers || IsFloat(node.types[0].dtype)))
        continue;
      const Decision decision{
          Reason::kNoKernel,
          fmt::format("{} has no kernel for it, so the weights are {} at each "
                      "use",
                      options_.device.ToString(),
                      product->packed ? "dequantised" : "copied"),
          "none is needed for the right answer; the CPU has such a kernel"};
      remarks_.push_back({node.name,
                          std::string(Name(KindOf(*product))),
                          node.types[0].ToString() + ", of matmul",
                          {{phase_.name, decision}}});
    }
  }

  // What no product takes is dequantised by generated kernels.
  absl::Status ExposeToChains(const GroupRules& rules) {
    const Region& body = graph_.body;
    if (!HasDequantize(body)) return absl::OkStatus();
    std::set<int> projected;
    for (int id = 0; id < std::ssize(body.nodes); ++id) {
      if (IsProjection(body, id, rules))
        projected.insert(PackedWeightsOf(body, body.nodes[id]).node);
    }
    Builder builder;
    const Builder::Rewriter dequantizer = Dequantizer(builder);
    GRAFT_ASSIGN_OR_RETURN(
        graph_, Rewrite(graph_, builder, [&](int id, const Node& node) {
          return projected.contains(id) ? std::nullopt : dequantizer(id, node);
        }));
    graph_ = WithDistinctNames(std::move(graph_));
    return absl::OkStatus();
  }

  void DeclineProduct(const Node& product, int64_t max_rows) {
    const Type& weights = graph_.body.type(product.operands[1]);
    if (!IsHalf(weights.dtype)) max_rows = std::min(max_rows, kFewRows);
    const Decision decision =
        IsStreamable(weights)
            ? Decision{Reason::kRows,
                       fmt::format("a projection takes 1 to {} rows, not {}",
                                   max_rows, RowsOfProduct(product).ToString()),
                       "none is needed for many rows; fix the sizes of few"}
            : Decision{Reason::kWeights,
                       fmt::format("a projection streams f16, bf16 or f32 "
                                   "columns of a multiple of {} bytes, not {}",
                                   kPieceBytes, weights.ToString()),
                       "convert or pad the weights"};
    remarks_.push_back({product.name,
                        std::string(Name(Fused::Kind::kProjection)),
                        product.types[0].ToString() + ", of matmul",
                        {{phase_.name, decision}}});
  }

  const KernelFusionOptions& options_;
  PhaseSizes phase_;
  Graph graph_;
  std::vector<Remark> remarks_;
};

}  // namespace

const FusedKernel* KernelFusionOptions::Offered(Fused::Kind kind) const {
  const bool requested =
      arm.policy == ArmPolicy::kFused ||
      std::ranges::any_of(arm.pins, [&](const SitePin& pin) {
        return pin.FusedKind() == kind && pin.policy == ArmPolicy::kFused;
      });
  const auto found = std::ranges::find_if(kernels, [&](const FusedKernel& k) {
    return k.kind == kind && k.backend == device.backend &&
           k.min_sm <= device.sm && (k.bandwidth_share || requested);
  });
  return found == kernels.end() ? nullptr : &*found;
}

absl::StatusOr<std::vector<Remark>> FuseKernels(
    Graph& graph, const Phase& phase, const KernelFusionOptions& options) {
  if (std::ranges::none_of(options.kernels, [&](const FusedKernel& kernel) {
        return options.Offered(kernel.kind) != nullptr;
      }))
    return std::vector<Remark>{};
  return KernelFuser(graph, phase, options).Run(graph);
}

absl::Status CheckFusionPins(const Graph& model, const ArmRequest& request) {
  for (const SitePin& pin : request.pins) {
    if (!pin.FusedKind()) continue;
    if (pin.kernel) {
      return InvalidArgument("{}: only attention has a choice of kernels",
                             Quote(pin.sites));
    }
    if (!HoldsNode(WithDistinctNames(model).body, pin))
      return InvalidArgument("no site is {}: no node has such a name",
                             Quote(pin.sites));
  }
  return absl::OkStatus();
}

absl::StatusOr<Graph> InlineArms(const Graph& graph, const std::string& phase) {
  if (!HasDequantize(graph.body) &&
      std::ranges::none_of(graph.body.nodes, &Node::Is<Branch>))
    return graph;
  Builder builder;
  const Builder::Rewriter dequantizer = Dequantizer(builder);
  return Rewrite(
      graph, builder,
      [&](int id, const Node& node) -> std::optional<std::vector<Value>> {
        const auto* branch = node.As<Branch>();
        if (branch == nullptr) return dequantizer(id, node);
        return builder.Inline(node.regions[ChoiceFor(*branch, phase).arm],
                              node.operands, dequantizer);
      });
}

}  // namespace graft

#include "graft/passes/pipeline.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"
#include "graft/passes/cache_reads.h"
#include "graft/passes/convert_precision.h"
#include "graft/passes/expose_overflow.h"
#include "graft/passes/fuse_kernels.h"
#include "graft/passes/hoist_slice.h"
#include "graft/passes/resolve.h"

namespace graft {
namespace {

enum class Period : uint8_t { kConvert, kOptimise, kSpecialise };

// A mask that was proved is never cut from its constant triangle, but the model
// still ends where the triangle does.
void CheckSlicesOfTables(const Region& region, SizeChecks& checks) {
  for (const Node& node : region.nodes) {
    if (!node.regions.empty()) CheckSlicesOfTables(node.regions[0], checks);
    const auto* slice = node.As<Slice>();
    if (slice != nullptr &&
        region.type(node.operands[0]).shape[slice->axis].is_constant())
      checks.CheckNode(region, node);
  }
}

// A graph on its way through the passes of one period.
class Passage {
 public:
  Passage(const Pipeline& pipeline, Graph graph, Phase phase = {""})
      : pipeline_(pipeline), phase_(std::move(phase)), out_{std::move(graph)} {}

  Specialised& out() { return out_; }
  std::vector<Remark>& remarks() { return remarks_; }

  absl::Status Through(Period period, std::string_view last = "");

  absl::Status Convert() {
    if (!pipeline_.precision) return absl::OkStatus();
    return Take(ConvertPrecision(out_.graph, *pipeline_.precision));
  }

  absl::Status Attend() {
    GRAFT_RETURN_IF_ERROR(CheckFusionPins(out_.graph, pipeline_.fuse.arm));
    FuseOptions options = pipeline_.fuse;
    // Arm 0 is priced with chains only where they take the layout ops too.
    const KernelFusionOptions kernels = KernelOptions();
    const FusedKernel* chain = kernels.Offered(Fused::Kind::kChain);
    if (chain == nullptr || chain->rows_only) options.fusions.clear();
    GRAFT_ASSIGN_OR_RETURN(remarks_, FuseAttention(out_.graph, options));
    return absl::OkStatus();
  }

  absl::Status Hoist() {
    if (!pipeline_.sliced_result) return absl::OkStatus();
    return Take(HoistSlice(out_.graph, *pipeline_.sliced_result));
  }

  absl::Status Expose() {
    if (!pipeline_.expose_overflow) return absl::OkStatus();
    return Take(ExposeOverflow(out_.graph));
  }

  absl::Status Watch() {
    if (!pipeline_.watch_overflow) return absl::OkStatus();
    GRAFT_ASSIGN_OR_RETURN(out_.overflow, OverflowWatch::AddTo(out_.graph));
    return absl::OkStatus();
  }

  absl::Status Resolve() {
    GRAFT_ASSIGN_OR_RETURN(
        Resolved resolved,
        ResolveBranches(out_.graph, phase_, KernelOptions().device,
                        pipeline_.fuse.capability.kernels));
    SizeChecks checks(resolved.graph.symbols);
    CheckSlicesOfTables(out_.graph.body, checks);
    const std::map<std::string, Dim> fixed =
        FixedSymbols(resolved.graph.symbols);
    out_.graph = std::move(resolved.graph);
    out_.fused_sites = resolved.fused_sites;
    for (const auto& [condition, message] : checks.checks())
      out_.checks.push_back({condition.Substitute(fixed), message});
    return absl::OkStatus();
  }

  absl::Status Absorb() { return Shorten(Fusion::kLatent); }
  absl::Status List() { return Shorten(Fusion::kKeyLists); }

  absl::Status Group() {
    const KernelFusionOptions options = KernelOptions();
    GRAFT_RETURN_IF_ERROR(TakeChosenArms(out_.graph, phase_.name));
    GRAFT_RETURN_IF_ERROR(Note(FuseKernels(out_.graph, phase_, options)));
    const FusedKernel* streams = options.Offered(Fused::Kind::kProjection);
    const bool allowed =
        options.arm.policy != ArmPolicy::kDecomposed ||
        std::ranges::any_of(options.arm.pins, [](const SitePin& pin) {
          return pin.FusedKind() == Fused::Kind::kProjection;
        });
    out_.weights_by_column = streams != nullptr && streams->by_column &&
                             allowed &&
                             options.fusions.contains(Fusion::kProjections);
    return absl::OkStatus();
  }

  absl::Status Inline() { return Take(InlineArms(out_.graph, phase_.name)); }

 private:
  absl::Status Take(absl::StatusOr<Graph> graph) {
    GRAFT_ASSIGN_OR_RETURN(out_.graph, std::move(graph));
    return absl::OkStatus();
  }

  absl::Status Note(const absl::StatusOr<std::vector<Remark>>& remarks) {
    if (remarks.ok())
      out_.fusions.insert(out_.fusions.end(), remarks->begin(), remarks->end());
    return remarks.status();
  }

  absl::Status Shorten(Fusion fusion) {
    GRAFT_RETURN_IF_ERROR(TakeChosenArms(out_.graph, phase_.name));
    return Note(ShortenCacheReads(out_.graph, fusion, phase_,
                                  KernelOptions().device, pipeline_.fuse));
  }

  // Without a device of the backend, only primitives are left.
  KernelFusionOptions KernelOptions() const {
    const FuseOptions& fuse = pipeline_.fuse;
    const Topology& devices = fuse.capability.topology;
    const auto found =
        std::ranges::find(devices, fuse.backend, &DeviceInfo::backend);
    if (found == devices.end()) return {};
    return {*found, pipeline_.fused_kernels, fuse.fusions, fuse.arm};
  }

  const Pipeline& pipeline_;
  Phase phase_;
  Specialised out_;
  std::vector<Remark> remarks_;
};

struct Pass {
  std::string_view name;
  Period period;
  absl::Status (Passage::*run)();
};

constexpr std::array kPasses = {
    Pass{"convert-precision", Period::kConvert, &Passage::Convert},
    Pass{"fuse-attention", Period::kOptimise, &Passage::Attend},
    // After attention is fused, or the slice would move into its sites.
    Pass{"hoist-slice", Period::kOptimise, &Passage::Hoist},
    Pass{"expose-overflow", Period::kOptimise, &Passage::Expose},
    Pass{"watch-overflow", Period::kSpecialise, &Passage::Watch},
    Pass{"resolve-branches", Period::kSpecialise, &Passage::Resolve},
    Pass{kBranchingPasses[0], Period::kSpecialise, &Passage::Absorb},
    Pass{kBranchingPasses[1], Period::kSpecialise, &Passage::List},
    Pass{kFuseKernelsPass, Period::kSpecialise, &Passage::Group},
    Pass{"inline-arms", Period::kSpecialise, &Passage::Inline},
};

absl::Status Passage::Through(Period period, std::string_view last) {
  for (const Pass& pass : kPasses) {
    if (pass.period != period) continue;
    GRAFT_RETURN_IF_ERROR(In(std::string(pass.name), (this->*pass.run)()));
    GRAFT_RETURN_IF_ERROR(
        In(fmt::format("after {}", pass.name), Verify(out_.graph)));
    if (pipeline_.observer)
      pipeline_.observer(pass.name, phase_.name, out_.graph);
    if (pass.name == last) break;
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string_view> Pipeline::PassNames() {
  std::vector<std::string_view> names(kPasses.size());
  std::ranges::transform(kPasses, names.begin(), &Pass::name);
  return names;
}

absl::StatusOr<Graph> Pipeline::Convert(Graph graph) const {
  Passage passage(*this, std::move(graph));
  GRAFT_RETURN_IF_ERROR(passage.Through(Period::kConvert));
  return std::move(passage.out().graph);
}

absl::StatusOr<std::vector<Remark>> Pipeline::Optimise(Graph& graph) const {
  Passage passage(*this, graph);
  GRAFT_RETURN_IF_ERROR(passage.Through(Period::kOptimise));
  graph = std::move(passage.out().graph);
  return std::move(passage.remarks());
}

absl::StatusOr<Specialised> Pipeline::Specialise(const Graph& graph,
                                                 const Phase& phase,
                                                 std::string_view last) const {
  Passage passage(*this, graph, phase);
  GRAFT_RETURN_IF_ERROR(passage.Through(Period::kSpecialise, last));
  return std::move(passage.out());
}

}  // namespace graft

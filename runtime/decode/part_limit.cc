#include "graft/runtime/decode/part_limit.h"

#include "graft/backends/fusion.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/fuse_kernels.h"
#include "graft/passes/grouping/groups.h"

namespace graft {
namespace {

// Of the copy that one product makes.
constexpr int64_t kMostCopiedBytes = 1 << 28;

bool ReadsExpertsInPlace(const DecoderOptions& options,
                         const DeviceInfo& device) {
  const KernelFusionOptions kernels{device, BuiltinFusedKernels()};
  return kernels.Offered(Fused::Kind::kExpertProduct) != nullptr &&
         options.fusions.contains(Fusion::kExpertProducts) &&
         (options.arm.policy != ArmPolicy::kDecomposed ||
          std::ranges::count(options.arm.pins, kAllExpertProducts,
                             &SitePin::sites) > 0) &&
         std::ranges::none_of(options.arm.pins, [](const SitePin& pin) {
           return pin.FusedKind() == Fused::Kind::kExpertProduct &&
                  pin.policy == ArmPolicy::kDecomposed;
         });
}

}  // namespace

int64_t MostTokensOfPart(const Graph& step, const DecoderOptions& options,
                         const DeviceInfo& device) {
  const Region& body = step.body;
  std::vector<bool> in_place(body.nodes.size());
  const bool fuses = ReadsExpertsInPlace(options, device);
  for (int id = 0; fuses && id < std::ssize(body.nodes); ++id) {
    const std::optional<WeightProduct> product = FindWeightProduct(body, id);
    for (const int node : product ? product->nodes : std::vector<int>())
      in_place[node] = true;
  }
  int64_t each = 1;
  for (size_t id = 0; id < body.nodes.size(); ++id) {
    const Node& node = body.nodes[id];
    const bool copies =
        node.Is<Dequantize>() ||
        (node.Is<Gather>() && body.BehindLayout(node.operands[0]).IsWeights());
    if (!copies || in_place[id]) continue;
    const Dim bytes =
        ElementCount(node.types[0].shape) * SizeOf(node.types[0].dtype);
    if (bytes.Uses(kNewSymbol))
      each = std::max(each, bytes.Evaluate({{kNewSymbol, 1}}).value_or(1));
  }
  return std::max<int64_t>(kMostCopiedBytes / each, 2);
}

}  // namespace graft

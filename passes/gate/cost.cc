#include "graft/passes/gate/cost.h"

#include <algorithm>
#include <cmath>

namespace graft {
namespace {

// NaN if a size is unknown.
double Count(const Shape& shape, const SymbolValues& sizes) {
  double count = 1;
  for (const Dim& extent : shape) {
    const std::optional<int64_t> value = extent.Evaluate(sizes);
    count *= value ? static_cast<double>(*value) : std::nan("");
  }
  return count;
}

double Bytes(const Type& type, const SymbolValues& sizes) {
  return Count(type.shape, sizes) * static_cast<double>(SizeOf(type.dtype));
}

std::optional<double> IfKnown(double time) {
  return std::isnan(time) ? std::nullopt : std::optional(time);
}

double Flops(const AttentionProblem& problem, const KernelCost& cost) {
  const auto count = [&](const Shape& shape) {
    return Count(shape, problem.typical);
  };
  const double kv_heads = std::max(count({problem.kv_heads}), 1.0);
  const auto tile = static_cast<double>(cost.row_tile);
  const double rows =
      kv_heads * tile *
      std::ceil(count({problem.heads, problem.queries}) / kv_heads / tile);
  if (problem.kind == AttentionKind::kLinear) {
    return 2 * (rows + count({problem.kv_heads, problem.keys})) *
           count({problem.batch, problem.head_dim, problem.value_dim});
  }
  // Gradients are five products, where attention itself is two. Their kernels
  // differ in what a short row costs, so the hidden half of a prompt matters.
  const bool halved = problem.features.contains(Feature::kCausal) &&
                      problem.queries == problem.keys;
  const double factor = problem.kind != AttentionKind::kBackward ? 2
                        : halved                                 ? 2.5
                                                                 : 5;
  return factor * rows *
         count({problem.batch, problem.keys,
                problem.head_dim + problem.value_dim});
}

}  // namespace

std::optional<double> FusedCost(const AttentionProblem& problem,
                                const KernelEnvelope& kernel,
                                const DeviceInfo& device) {
  if (!kernel.cost || !device.speed) return std::nullopt;
  const KernelCost& cost = *kernel.cost;
  const DeviceSpeed& speed = *device.speed;
  const Dim widths = problem.head_dim + problem.value_dim;
  const Dim rows = problem.heads * problem.queries;
  // Each tensor has a gradient.
  const double bytes =
      (problem.kind == AttentionKind::kBackward ? 2 : 1) *
      Bytes({problem.dtype,
             {problem.batch, rows + problem.kv_heads * problem.keys, widths}},
            problem.typical);
  const double flops = Flops(problem, cost);
  const double rate =
      cost.tensor_cores ? speed.tensor_flops_per_us : speed.core_flops_per_us;
  return IfKnown(cost.launches * speed.launch_us +
                 std::max(bytes / (speed.bytes_per_us * cost.bandwidth_share),
                          flops / (rate * cost.flops_share)));
}

}  // namespace graft

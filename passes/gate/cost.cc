#include "graft/passes/gate/cost.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/split_model.h"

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
  if (problem.kind == AttentionKind::kRecurrent) {
    // The state meets the query, the new value and, in a delta rule, the key.
    return (problem.features.contains(Feature::kDelta) ? 6 : 4) * tile *
           std::ceil(count({problem.queries}) / tile) *
           count({problem.batch, problem.heads, problem.head_dim,
                  problem.value_dim});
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

// Where two warps share a row's channels, a block has half as many rows.
KernelCost ForWidth(KernelCost cost, const AttentionProblem& problem) {
  constexpr double kWidestOnOneWarp = 256;
  if (problem.kind == AttentionKind::kSoftmax &&
      Count({problem.value_dim}, problem.typical) > kWidestOnOneWarp) {
    cost.block_rows /= 2;
    cost.row_tile =
        std::min(cost.row_tile, std::max<int64_t>(cost.block_rows, 1));
  }
  return cost;
}

// How the blocks of a kernel read the keys and values.
struct KeyReads {
  double heads = 0;  // The KV heads of all requests.
  double rows = 0;   // Of each.
  double tiles = 1;  // Of those rows.
  double bytes = 0;  // That reach past the L2 cache.
};

KeyReads ReadsOf(const AttentionProblem& problem, const KernelCost& cost,
                 const DeviceInfo& device) {
  const SymbolValues& sizes = problem.typical;
  const Dim row = problem.features.contains(Feature::kLatent)
                      ? problem.head_dim
                      : problem.head_dim + problem.value_dim;
  const double head_bytes = Bytes({problem.dtype, {problem.keys, row}}, sizes);
  KeyReads reads{.heads = Count({problem.batch, problem.kv_heads}, sizes),
                 .rows = Count({problem.heads, problem.queries}, sizes) /
                         std::max(Count({problem.kv_heads}, sizes), 1.0)};
  reads.bytes = reads.heads * head_bytes;
  if (cost.block_rows == 0 || !(reads.rows * reads.bytes > 0)) return reads;
  reads.tiles = std::ceil(reads.rows / static_cast<double>(cost.block_rows));
  // A later tile finds what the L2 cache keeps of the heads that run together.
  const double together =
      std::clamp(device.multiprocessors / reads.tiles, 1.0, reads.heads);
  const double kept =
      device.l2_bytes == 0
          ? 1
          : static_cast<double>(device.l2_bytes) / (together * head_bytes);
  reads.bytes *= 1 + (reads.tiles - 1) * std::max(1 - kept, 0.0);
  return reads;
}

// The time of a kernel whose blocks are too few to even out, or else 0.
// `arithmetic` is what that would take if all multiprocessors shared it.
double SplitCost(const AttentionProblem& problem, const KernelCost& cost,
                 const DeviceInfo& device, const KeyReads& reads,
                 double arithmetic) {
  constexpr double kLeastSplitKeys = 128;
  const double units = reads.heads * reads.tiles;
  if (cost.block_rows == 0 || !(arithmetic * reads.bytes > 0) ||
      units > 2 * device.multiprocessors)
    return 0;
  const auto count = [&](const Dim& dim) {
    return Count({dim}, problem.typical);
  };
  const SplitWork work{
      .units = static_cast<int64_t>(units),
      .unit_bytes = reads.bytes / units,
      .slices = static_cast<int64_t>(reads.rows / reads.tiles *
                                     count(problem.value_dim) / 4),
      .slots = device.multiprocessors,
      .computed_bytes_per_us =
          reads.bytes / arithmetic / device.multiprocessors};
  return CheapestSplits(
             work, device,
             static_cast<int64_t>(count(problem.keys) / kLeastSplitKeys),
             MergePlace::kCheapest)
      .microseconds;
}

}  // namespace

std::optional<double> FusedCost(const AttentionProblem& problem,
                                const KernelEnvelope& kernel,
                                const DeviceInfo& device) {
  if (!kernel.cost || !device.speed) return std::nullopt;
  const KernelCost cost = ForWidth(*kernel.cost, problem);
  const DeviceSpeed& speed = *device.speed;
  const KeyReads reads = ReadsOf(problem, cost, device);
  const bool carried = problem.kind == AttentionKind::kRecurrent &&
                       problem.features.contains(Feature::kState);
  const double state = Bytes(
      {DType::kF32,
       {problem.batch, problem.heads, problem.head_dim, problem.value_dim}},
      problem.typical);
  // Each tensor has a gradient.
  const double bytes =
      (carried ? 2 * state : 0) +
      (problem.kind == AttentionKind::kBackward ? 2 : 1) *
          (reads.bytes + Bytes({problem.dtype,
                                {problem.batch, problem.heads, problem.queries,
                                 problem.head_dim + problem.value_dim}},
                               problem.typical));
  const double arithmetic =
      Flops(problem, cost) / cost.flops_share /
      (cost.tensor_cores ? speed.tensor_flops_per_us : speed.core_flops_per_us);
  const double even =
      cost.launches * speed.launch_us +
      std::max(bytes / (speed.bytes_per_us * cost.bandwidth_share), arithmetic);
  if (std::isnan(even)) return std::nullopt;
  // The model of splits counts a start and an end of its own.
  double sum =
      std::max(even, (cost.launches - 2) * speed.launch_us +
                         SplitCost(problem, cost, device, reads, arithmetic));
  for (const AttentionProblem& other : problem.others)
    sum += FusedCost(other, kernel, device).value_or(std::nan(""));
  return std::isnan(sum) ? std::nullopt : std::optional(sum);
}

}  // namespace graft

#include "graft/frontends/quantise_weights.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "graft/frontends/quantised/pack_weights.h"
#include "graft/frontends/quantised/rounding.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

constexpr int64_t kUsualGroup = 128;
constexpr Range kGroups = {16, 1 << 16};

// 0 for a format of bytes.
absl::StatusOr<int64_t> GroupOf(std::string_view format) {
  constexpr std::string_view kGrouped = "int4:";
  if (format == "int8" || format == "fp8") return 0;
  if (format == "int4") return kUsualGroup;
  if (int64_t group = 0;
      format.starts_with(kGrouped) &&
      absl::SimpleAtoi(std::string(format.substr(kGrouped.size())), &group) &&
      kGroups.Contains(group) &&
      (group == kGroups.min || group % kChunkCodes == 0))
    return group;
  return InvalidArgument(
      "weights {} are not int4, int8, fp8, or int4:N with N being 16 or a "
      "multiple of 32 up to {}",
      Quote(format), kGroups.max);
}

// What a model does with its constants, by their identity.
struct WeightUses {
  std::set<const void*> multiplied;
  std::set<const void*> looked_up;
  std::set<const void*>
      routing;  // Their product's greatest results are picked.
  bool quantised = false;

  void Note(const Region& region) {
    const auto note = [&](Value value, std::set<const void*>& set) {
      const Node* source = &region.BehindLayout(value);
      while (source->Is<Cast>())
        source = &region.BehindLayout(source->operands[0]);
      if (const auto* constant = source->As<Constant>())
        set.insert(constant->value.identity());
    };
    std::vector<bool> ranked(region.nodes.size());
    for (size_t id = region.nodes.size(); id-- > 0;) {
      const Node& node = region.nodes[id];
      quantised |= node.Is<Dequantize>();
      for (const Region& inner : node.regions) Note(inner);
      if (node.Is<Gather>() && region.type(node.operands[0]).rank() == 2)
        note(node.operands[0], looked_up);
      for (const Value operand : node.operands) {
        if (node.Is<MatMul>()) {
          note(operand, ranked[id] ? routing : multiplied);
        } else if (ranked[id] || node.Is<TopK>()) {
          ranked[operand.node] = true;
        }
      }
    }
  }
};

}  // namespace

absl::StatusOr<Graph> QuantiseWeights(const Graph& graph,
                                      std::string_view format) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t group, GroupOf(format));
  WeightUses uses;
  uses.Note(graph.body);
  if (uses.quantised || quantised::HasQuantised(graph.body)) {
    return InvalidArgument(
        "the model's weights are quantised already, and are never quantised "
        "again; start from the float model");
  }
  const auto for_products = [&](const Tensor& weights,
                                int64_t axis) -> std::optional<RowSource> {
    const DType dtype = weights.dtype();
    const int64_t depth = weights.shape()[axis];
    if (!(IsHalf(dtype) || dtype == DType::kF32) || depth < kChunkCodes ||
        weights.size() / depth < kPanelRows ||
        uses.routing.contains(weights.identity()))
      return std::nullopt;
    if (group > 0 && !uses.looked_up.contains(weights.identity()))
      return quantised::RoundedToInt4(weights, axis, group);
    return quantised::RoundedToBytes(
        weights, axis, format == "fp8" ? Codebook::kE4M3 : Codebook::kInteger);
  };
  // Other tables may hold positions or angles.
  const auto for_lookups = [&](const Tensor& table, int64_t axis) {
    return uses.multiplied.contains(table.identity())
               ? for_products(table, axis)
               : std::nullopt;
  };
  quantised::PackedTensors tensors;
  GRAFT_ASSIGN_OR_RETURN(
      Region body,
      quantised::PackWeights(graph.body, {for_products, for_lookups}, tensors));
  return Graph{std::move(body), graph.result_names, graph.symbols};
}

}  // namespace graft

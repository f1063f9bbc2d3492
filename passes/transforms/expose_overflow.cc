#include "graft/passes/expose_overflow.h"

#include <limits>

#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/site.h"

namespace graft {
namespace {

std::vector<Value> AddUnguarded(Builder& b, Node node);

absl::StatusOr<Region> Unguarded(const Region& region) {
  Builder b;
  const std::vector<Value> inputs = Declare(b, region, region.parameters());
  return b.FinishRegion(b.Inline(region, inputs, [&](int, const Node& node) {
    return std::optional(AddUnguarded(b, node));
  }));
}

std::vector<Value> AddUnguarded(Builder& b, Node node) {
  for (Region& region : node.regions) {
    absl::StatusOr<Region> rewritten = Unguarded(region);
    b.Fail(rewritten.status());
    if (rewritten.ok()) region = *std::move(rewritten);
  }
  if (auto* op = std::get_if<Attention>(&node.op); op && op->guards_nan())
    op->empty_row =
        op->averages_empty_rows() ? EmptyRow::kMean : EmptyRow::kZero;
  if (!node.Is(Fn::kIsNan)) return b.AddNode(std::move(node));
  Value weights = node.operands[0];
  while (b.region().node(weights).Is<Cast>())
    weights = b.region().node(weights).operands[0];
  const Node softmax = b.region().node(weights);
  const Value is_nan = b.AddNode(std::move(node))[0];
  if (!softmax.Is<Softmax>()) return {is_nan};
  const Value greatest = b.Add(
      Reduce{Reduction::kMax, softmax.As<Softmax>()->axis}, softmax.operands);
  const Value empty =
      b.Apply(Fn::kEq, greatest, -std::numeric_limits<double>::infinity());
  return {b.Apply(Fn::kAnd, {is_nan, empty})};
}

}  // namespace

absl::StatusOr<Graph> ExposeOverflow(const Graph& graph) {
  GRAFT_ASSIGN_OR_RETURN(Region body,
                         In("expose-overflow", Unguarded(graph.body)));
  return Graph{std::move(body), graph.result_names, graph.symbols};
}

}  // namespace graft

#include "graft/passes/fix_input.h"

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

using Replacements = std::map<std::string, Dim>;

// An `if` of the body whose condition is a constant, left with two copies of
// the region that it takes.
Node* DecideAnIf(Region& body) {
  for (Node& node : body.nodes) {
    if (!node.Is<If>()) continue;
    const auto* condition = body.node(node.operands[0]).As<Constant>();
    if (condition == nullptr) continue;
    const size_t taken = condition->value.GetInt(0) != 0 ? 0 : 1;
    node.regions[1 - taken] = node.regions[taken];
    return &node;
  }
  return nullptr;
}

// What the region checks of the outer symbols, and gives for the node's own.
Replacements FactsOf(const Node& choice, Graph& graph) {
  const Region& region = choice.regions[0];
  Replacements facts;
  for (const Node& node : region.nodes) {
    const auto* measure = node.As<Measure>();
    const auto* size =
        measure ? region.node(node.operands[0]).As<Size>() : nullptr;
    const std::string* name = size ? size->value.AsSymbol() : nullptr;
    if (name == nullptr) continue;
    if (measure->size.Uses(*name)) {
      const Range range = measure->size.Bounds(graph.symbols);
      if (size->value.Bounds(graph.symbols).Contains(range))
        graph.symbols[*name] = range;
    } else {
      facts.emplace(*name, measure->size);
    }
  }
  std::set<std::string> earlier;
  for (const Node* node = graph.body.nodes.data(); node != &choice; ++node)
    earlier.merge(SymbolsOf(*node));
  for (size_t i = 0; i < choice.types.size(); ++i) {
    for (int axis = 0; axis < choice.types[i].rank(); ++axis) {
      const std::string* name = choice.types[i].shape[axis].AsSymbol();
      if (name != nullptr && !earlier.contains(*name))
        facts.emplace(*name, region.type(region.results[i]).shape[axis]);
    }
  }
  return facts;
}

absl::StatusOr<Graph> Inlined(const Graph& graph, int choice) {
  FoldingBuilder b(graph.symbols);
  const auto holds =
      [&](int, const Node& node) -> std::optional<std::vector<Value>> {
    const auto* measure = node.As<Measure>();
    const auto* size = measure ? b.Known(node.operands[0]) : nullptr;
    if (size == nullptr ||
        size->elements[0].integer != measure->size.Simplify(graph.symbols))
      return std::nullopt;
    return std::vector{b.Add(Size{measure->size})};
  };
  return Rewrite(graph, b, [&](int id, const Node& node) {
    if (id != choice) return holds(id, node);
    const Region& region = node.regions[0];
    std::vector<Value> values;
    for (const Value parameter : region.parameters()) {
      values.push_back(b.ReshapeTo(node.operands[values.size() + 1],
                                   region.type(parameter).shape));
    }
    values = b.Inline(region, values, holds);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = b.ReshapeTo(values[i], node.types[i].shape);
    return std::optional(values);
  });
}

}  // namespace

absl::StatusOr<Graph> FixInput(const Graph& graph, std::string_view name,
                               const Tensor& value) {
  const Value input = graph.FindParameter(name);
  if (!input.valid())
    return InvalidArgument("there is no input {}", Quote(name));
  if (graph.body.type(input) != value.type()) {
    return InvalidArgument("input {} is {}, not {}", Quote(name),
                           graph.body.type(input).ToString(),
                           value.type().ToString());
  }
  Graph fixed = graph;
  fixed.body.nodes[input.node].op = Constant{value};
  GRAFT_ASSIGN_OR_RETURN(fixed, Simplify(fixed));
  while (const Node* choice = DecideAnIf(fixed.body)) {
    const auto id = static_cast<int>(choice - fixed.body.nodes.data());
    const Replacements facts = FactsOf(*choice, fixed);
    GRAFT_ASSIGN_OR_RETURN(fixed, SubstituteSymbols(fixed, facts));
    for (const auto& [symbol, size] : facts) fixed.symbols.erase(symbol);
    GRAFT_ASSIGN_OR_RETURN(fixed, Inlined(fixed, id));
  }
  return fixed;
}

}  // namespace graft

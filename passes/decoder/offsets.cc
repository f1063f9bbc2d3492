#include "graft/passes/decoder/offsets.h"

#include "graft/ir/support/status.h"
#include "graft/passes/decoder/affine.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/resolve.h"

namespace graft {
namespace {

// Makes `zero` so by giving one more symbol a value.
bool Solve(const Dim& zero, const std::set<std::string>& kept,
           std::map<std::string, Dim>& solved) {
  for (const std::string& name : zero.Symbols()) {
    for (const int sign : {1, -1}) {
      const Dim value = Dim::Symbol(name) + zero * sign;
      if (kept.contains(name) || value.Uses(name)) continue;
      for (auto& [other, known] : solved)
        known = known.Substitute({{name, value}});
      solved[name] = value;
      return true;
    }
  }
  return false;
}

Dim Unclamped(const Dim& dim, const Dim& spare, const SymbolRanges& ranges) {
  const auto at_most = [&](const Dim& a, const Dim& b) {
    return ProveLessEqual(a, b, ranges) || ProveLessEqual(a + spare, b, ranges);
  };
  return dim.Interpret<Dim>([&](const Dim::Atom& atom) {
    if (atom.kind == Dim::AtomKind::kSymbol) return Dim::Symbol(atom.name);
    Dim a = Unclamped(atom.args[0], spare, ranges);
    Dim b = Unclamped(atom.args[1], spare, ranges);
    if (atom.kind == Dim::AtomKind::kFloorDiv) return FloorDiv(a, b);
    const bool least = atom.kind == Dim::AtomKind::kMin;
    if (at_most(a, b)) return least ? a : b;
    if (at_most(b, a)) return least ? b : a;
    return least ? Min(a, b) : Max(a, b);
  });
}

}  // namespace

absl::StatusOr<Graph> WithColumnsFor(const Graph& graph,
                                     const std::string& input,
                                     const Dim& added) {
  return ReplaceInputs(
      graph, [&](Builder& b, const Node& node) -> std::optional<Value> {
        if (node.name != input) return std::nullopt;
        const Type& type = node.types[0];
        Value columns = b.Add(Size{Dim::Symbol(kPastSymbol)}, {}, input);
        if (type.rank() > 0 && type.shape.back() == added)
          columns = b.Apply(Fn::kAdd, {columns, b.Add(Iota{added})});
        return b.Add(Broadcast{type.shape}, {b.CastTo(columns, type.dtype)});
      });
}

absl::StatusOr<Graph> SettleMeasures(const Graph& graph,
                                     const std::set<std::string>& kept) {
  AffineValues affine(graph.body, graph.symbols);
  std::map<std::string, Dim> solved;
  Graph settled = graph;
  for (Node& node : settled.body.nodes) {
    const auto* measure = node.As<Measure>();
    const std::optional<View> number =
        measure != nullptr ? affine.Shaped(node.operands[0]) : std::nullopt;
    if (!number) continue;
    const Dim value = number->offset.Substitute(solved).Simplify(graph.symbols);
    if (!std::ranges::includes(kept, value.Symbols()) ||
        !ProveLessEqual(0, value, graph.symbols))
      continue;
    const Dim zero =
        (measure->size.Substitute(solved) - value).Simplify(graph.symbols);
    if (zero == 0 || Solve(zero, kept, solved))
      node = {Size{value}, {}, node.name, {}, node.types};
  }
  for (const auto& [name, value] : solved) settled.symbols.erase(name);
  settled.body = RemoveDeadNodes(std::move(settled.body));
  return SubstituteSymbols(settled, solved);
}

absl::StatusOr<Graph> WithoutClamps(const Graph& graph, int64_t room) {
  const std::map<std::string, Dim> fixed = FixedSymbols(graph.symbols);
  GRAFT_ASSIGN_OR_RETURN(Graph result, SubstituteSymbols(graph, fixed));
  const Dim spare = (room - Dim::Symbol(kPastSymbol) - Dim::Symbol(kNewSymbol))
                        .Substitute(fixed);
  GRAFT_RETURN_IF_ERROR(ReplaceSizes(result.body, [&](const Dim& size) {
    return Unclamped(size, spare, result.symbols);
  }));
  return result;
}

}  // namespace graft

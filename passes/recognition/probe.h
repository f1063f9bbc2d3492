// One attempt to match a site: its tools, and what every kind of match finds.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graft/passes/recognition/lifter.h"
#include "graft/passes/site.h"

namespace graft::recognition {

// Why there is no match, if there is none.
using Miss = std::optional<Decision>;

// What remarks call a node.
std::string Label(const Region& region, int id);

struct Probe {
  Probe(const Region& graph, const std::vector<bool>& closed,
        IndexSpace& indices, ConstantInspector& constants, int end)
      : region(graph),
        root(end),
        space(indices),
        explorer(graph, closed, indices),
        f(graph, indices, constants),
        lifter(graph, indices, constants, explorer, f),
        arm(graph) {}

  // The root's element at new variables, which go into `axes`.
  Element AtRoot(Axes& axes);
  // The variables of the axis that a node sums over.
  Vars InnerAxis(int id);
  // Whether that axis is as long as `extent`.
  bool RunsOver(const Node& node, const Dim& extent) const {
    return space.Known(InnerExtent(region, node)) == extent;
  }
  // The node whose result `x` reads at an affine index, or null.
  const Node* ReadNode(Expr x) const {
    return f.AsElement(x) ? &region.node(f[x].tensor) : nullptr;
  }
  // What that node, a reduction or a softmax, reads at `place`.
  Expr LiftInside(Expr read, const Affine& place) {
    return lifter.Lift(explorer.Open(*f.AsElement(read), place)[0]);
  }
  // A term for the element of a tensor that arm 1 has computed.
  Expr Give(Value value, const Axes& axes);
  // The node that made `x`.
  int Origin(Expr x) const { return f.Origin(x).value_or(root); }
  Decision Stop(Reason reason, int id, std::string text,
                std::string remedy) const;
  Decision MixedAxes(int id) const;

  const Region& region;
  int root;  // The node that the site would replace.
  IndexSpace& space;
  Explorer explorer;
  Formula f;
  Lifter lifter;

  // What a match leaves behind.
  ArmBuilder arm;
  Value result;  // In `arm`.
  // Other values of the graph that the site gives, and theirs in `arm`.
  std::map<Value, Value> further_results;
  std::map<Expr, Axes> given;
  // Products that arm 1 never builds, so nothing else may need them.
  std::vector<int> skipped;
};

// The tensors of a site, with every axis identified.
struct Operands {
  Axes result;    // Of the root.
  Vars keys;      // Normalised, and summed against the values.
  Vars features;  // Summed between query and key.
  Vars rows;      // Where the graph keeps its queries.
  Source query;
  Source key;
  Source value;
  DType product_type = DType::kF32;  // Of query times key.

  // Which of two factors is the query, given the keys and the values.
  size_t QuerySide(VarSet first, VarSet second) const;
};

}  // namespace graft::recognition

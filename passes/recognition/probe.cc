#include "graft/passes/recognition/probe.h"

#include <bit>

#include "graft/ir/support/status.h"

namespace graft::recognition {

std::string Label(const Region& region, int id) {
  const Node& node = region.nodes[id];
  return node.name.empty() ? fmt::format("{}.{}", OpName(node.op), id)
                           : node.name;
}

Element Probe::AtRoot(Axes& axes) {
  Element element{{root}, {}};
  for (const Dim& extent : region.nodes[root].types[0].shape) {
    space.KnowPositive(extent);
    axes.push_back(space.Axis(root, static_cast<int>(axes.size()), extent));
    element.index.push_back(space.Position(axes.back()));
  }
  return element;
}

Vars Probe::InnerAxis(int id) {
  return space.Axis(id, kMaxRank, InnerExtent(region, region.nodes[id]));
}

Expr Probe::Give(Value value, const Axes& axes) {
  const Expr x = f.Given(value, arm.type(value).dtype, SetOf(Flatten(axes)));
  given[x] = axes;
  return x;
}

// A lone key looks like a query, but for the heads that it shares with a value.
size_t Operands::QuerySide(VarSet first, VarSet second) const {
  if (!keys.empty()) return (first & SetOf(keys)) == 0 ? 0 : 1;
  return std::popcount(first & ~value.vars()) >=
                 std::popcount(second & ~value.vars())
             ? 0
             : 1;
}

Decision Probe::Stop(Reason reason, int id, std::string text,
                     std::string remedy) const {
  return {reason, std::move(text), std::move(remedy), Label(region, id)};
}

Decision Probe::MixedAxes(int id) const {
  return Stop(Reason::kLayout, id,
              fmt::format("this {} mixes axes or uses only part of one",
                          OpName(region.nodes[id].op)),
              "split and merge whole axes only, and slice before the product");
}

}  // namespace graft::recognition

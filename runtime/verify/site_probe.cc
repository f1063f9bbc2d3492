#include "graft/runtime/verify/site_probe.h"

#include <set>

#include "graft/ir/support/status.h"
#include "graft/passes/watch_overflow.h"
#include "graft/runtime/session.h"

namespace graft {
namespace {

// Whether a node moves no data.
bool IsFree(const Node& node) {
  return node.Is<Constant>() || node.Is<Size>() || node.Is<Iota>() ||
         node.Is<Reshape>() || node.Is<Transpose>() || node.Is<Broadcast>() ||
         node.Is<Slice>();
}

// The operands and, through free nodes, what those read.
std::set<Value> Feeding(const Region& region, const Site& site) {
  std::set<Value> values(site.operands.begin(), site.operands.end());
  std::vector<Value> pending = site.operands;
  while (!pending.empty()) {
    const Node& node = region.node(pending.back());
    pending.pop_back();
    if (!IsFree(node)) continue;
    for (const Value operand : node.operands) {
      if (values.insert(operand).second) pending.push_back(operand);
    }
  }
  return values;
}

std::string NameOf(Value value) {
  return fmt::format("{}.{}", value.node, value.index);
}

}  // namespace

int64_t SiteProbe::InputBytes() const {
  int64_t bytes = 0;
  for (const Value input : graph.body.parameters()) {
    const Type& type = graph.body.type(input);
    bytes += ElementCount(type.shape).offset() * SizeOf(type.dtype);
  }
  return bytes;
}

absl::StatusOr<SiteProbe> CutOut(const Graph& model, const Site& site,
                                 Backend backend, const SymbolValues& sizes) {
  SiteProbe probe;
  Builder b;
  std::map<Value, Value> mapped;
  const auto copy = [&](Node node) {
    for (Value& operand : node.operands) operand = mapped[operand];
    return b.AddNode(std::move(node));
  };
  const std::set<Value> feeding = Feeding(model.body, site);
  for (const Value value : feeding) {
    if (IsFree(model.body.node(value))) continue;
    mapped[value] = b.Input(NameOf(value), model.body.type(value));
    probe.sources[NameOf(value)] = value;
  }
  for (const Value value : feeding) {
    if (!IsFree(model.body.node(value))) continue;
    const std::vector<Value> results = copy(model.body.node(value));
    GRAFT_RETURN_IF_ERROR(b.status());
    mapped[value] = results[0];
  }
  std::vector<std::pair<std::string, Value>> outputs;
  for (const Value result : copy({Branch{backend, {}},
                                  site.operands,
                                  model.body.nodes[site.position].name,
                                  {site.original, site.fused}}))
    outputs.emplace_back(fmt::format("out{}", outputs.size()), result);
  GRAFT_ASSIGN_OR_RETURN(const Graph symbolic,
                         b.Finish(outputs, model.symbols));
  // Every arm, and the reference, draws the same numbers.
  std::map<std::string, Dim> fixed = {{kDrawSymbol, 0}, {kSeedSymbol, 0}};
  fixed.insert(sizes.begin(), sizes.end());
  GRAFT_ASSIGN_OR_RETURN(probe.graph, SubstituteSymbols(symbolic, fixed));
  probe.graph.symbols.clear();
  Uncheck(probe.graph.body);
  return probe;
}

absl::Status Capture(const Graph& model, const TensorMap& inputs,
                     const std::shared_ptr<Device>& device,
                     std::span<SiteProbe> probes) {
  std::set<Value> wanted;
  for (const SiteProbe& probe : probes) {
    for (const auto& [name, value] : probe.sources) wanted.insert(value);
  }
  Graph tapped = model;
  tapped.body.results.assign(wanted.begin(), wanted.end());
  tapped.result_names.clear();
  for (const Value value : wanted) tapped.result_names.push_back(NameOf(value));
  tapped.body = RemoveDeadNodes(std::move(tapped.body));
  if (wanted.empty()) return absl::OkStatus();
  GRAFT_ASSIGN_OR_RETURN(Session session,
                         Session::CreateFor(std::move(tapped), inputs, device,
                                            ArmPolicy::kDecomposed));
  GRAFT_ASSIGN_OR_RETURN(const TensorMap values, session.Run(inputs));
  for (SiteProbe& probe : probes) {
    for (const auto& [name, value] : probe.sources)
      probe.inputs[name] = values.at(name);
  }
  return absl::OkStatus();
}

}  // namespace graft

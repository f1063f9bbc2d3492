#include "graft/runtime/onnx/graph_splicer.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/onnx/score_parts.h"

namespace graft::onnx {
namespace {

GraphFacts GraphFactsOf(const Graph& graph) {
  GraphFacts facts{graph.symbols};
  for (const Node& node : graph.body.nodes) {
    if (const auto* measure = node.As<Measure>())
      facts.from_data.merge(measure->size.Symbols());
  }
  for (const Value input : graph.body.parameters()) {
    for (const std::string& name : SymbolsOf(graph.body.node(input)))
      facts.from_data.erase(name);
  }
  return facts;
}

}  // namespace

GraphSplicer::GraphSplicer(const GraphMap& map, Names& names)
    : map_(map),
      facts_(GraphFactsOf(map.graph)),
      builder_(map.graph.symbols),
      out_(names),
      writer_(builder_.region(), out_) {}

absl::Status GraphSplicer::Write(const PlacedSite& site,
                                 const SizeSources& sources) {
  const Region& arm = site.arm.body;
  const std::vector<Type> taken = arm.types(arm.parameters());
  std::vector<Value> arguments;
  for (const std::string& name : site.operands) {
    const auto [entry, added] = parameters_.try_emplace(name);
    const NamedValue& named = map_.values.at(name);
    if (added) entry->second = builder_.Input(name, named.type);
    if (IsModerate(map_.graph.body, named.value))
      facts_.moderate.insert(entry->second);
    arguments.push_back(
        builder_.ReshapeTo(entry->second, taken[arguments.size()].shape));
  }
  const auto respell =
      [&](int, const Node& node) -> std::optional<std::vector<Value>> {
    if (!node.IsAttention()) return std::nullopt;
    const absl::StatusOr<Value> output =
        AsStandardAttention(builder_, node, facts_);
    builder_.Fail(output.status());
    return std::vector(node.types.size(), output.value_or(Value{}));
  };
  std::vector<Value> results = builder_.Inline(arm, arguments, respell);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = builder_.ReshapeTo(results[i],
                                    map_.values.at(site.results[i]).type.shape);
  GRAFT_RETURN_IF_ERROR(builder_.status());
  writer_.sources = sources;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string name = writer_.Write(results[i]);
    if (!results_.try_emplace(name, site.results[i]).second)
      results_[out_.Add("Identity", {name})] = site.results[i];
  }
  places_.resize(out_.nodes.size(), site.place);
  return writer_.status();
}

// A trial comes first, since an error spoils the builder and the writer.
absl::Status GraphSplicer::Add(const PlacedSite& site) {
  const SizeSources sources = SizesBefore(map_, site);
  Names scratch;
  GRAFT_RETURN_IF_ERROR(GraphSplicer(map_, scratch).Write(site, sources));
  return Write(site, sources);
}

void GraphSplicer::Apply(pb::GraphProto& graph, Pruner& pruner) {
  std::set<std::string> replaced;
  for (const auto& [written, name] : results_) replaced.insert(name);
  const auto rename = [&](auto& names) {
    for (std::string& name : names) {
      if (const auto found = results_.find(name); found != results_.end())
        name = found->second;
    }
  };
  google::protobuf::RepeatedPtrField<pb::NodeProto> nodes;
  size_t next = 0;
  for (int i = 0; i < graph.node_size(); ++i) {
    for (; next < places_.size() && places_[next] == i; ++next) {
      pb::NodeProto& added = *nodes.Add() = std::move(out_.nodes[next]);
      rename(*added.mutable_input());
      rename(*added.mutable_output());
    }
    pb::NodeProto& old = *nodes.Add() = std::move(*graph.mutable_node(i));
    for (std::string& name : *old.mutable_output()) {
      if (replaced.contains(name))
        pruner.Retire(name = out_.names().Fresh("replaced"));
    }
  }
  graph.mutable_node()->Swap(&nodes);
}

}  // namespace graft::onnx

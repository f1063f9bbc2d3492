#include "graft/runtime/onnx/placed_sites.h"

#include <algorithm>

#include "graft/frontends/onnx/protos.h"
#include "graft/ir/support/status.h"
#include "graft/passes/cut_site.h"
#include "graft/passes/gate/selection.h"
#include "graft/passes/recognition/named_sites.h"

namespace graft::onnx {
namespace {

class SitePlacer {
 public:
  explicit SitePlacer(const GraphMap& map)
      : map_(map), body_(map.graph.body), users_(FindUsers(body_)) {
    for (const auto& [name, named] : map.values) {
      if (!named.value.valid()) continue;
      held_.insert(named.value);
      names_.try_emplace(named.value, name);
    }
    // What a node reshapes into its output is there too.
    for (const auto& [value, name] : std::map(names_)) {
      const Node& node = body_.node(value);
      if (node.Is<Reshape>() &&
          map.makers[node.operands[0].node] == map.makers[value.node] &&
          held_.insert(node.operands[0]).second)
        names_[node.operands[0]] = name;
    }
    for (int i = 0; i < map.proto->node_size(); ++i) {
      for (const std::string_view name : NamesRead(map.proto->node(i)))
        readers_[name].push_back(i);
    }
    for (const auto& output : map.proto->output())
      readers_[output.name()].push_back(kReturned);
  }

  std::vector<PlacedSite> Run() {
    std::vector<PlacedSite> sites;
    std::map<int, size_t> by_position;
    for (const Candidate& candidate : FindNamedCandidates(map_.graph)) {
      if (!IsOwn(candidate)) continue;
      if (!candidate.site) {
        sites.push_back(
            {.names = {candidate.node}, .decision = candidate.miss});
        continue;
      }
      const auto [entry, added] =
          by_position.try_emplace(candidate.site->position, sites.size());
      if (added) sites.push_back(Place(*candidate.site));
      sites[entry->second].names.push_back(candidate.node);
    }
    return sites;
  }

 private:
  // A branch of an If may be written beside its node, but has its own map.
  bool IsOwn(const Candidate& candidate) const {
    const int64_t id =
        candidate.site
            ? candidate.site->position
            : std::ranges::find(body_.nodes, candidate.node, &Node::name) -
                  body_.nodes.begin();
    if (id == std::ssize(body_.nodes)) return true;
    return map_.makers[id] >= 0 &&
           map_.proto->node(map_.makers[id]).op_type() != "If";
  }

  int ProducerOf(const std::string& name) const {
    return map_.values.at(name).producer;
  }

  PlacedSite Place(const Site& site) {
    PlacedSite placed{.description =
                          ProblemOf(site.fused, {map_.graph, {}}).ToString()};
    for (const int id : site.interior) {
      if (map_.makers[id] < 0) continue;
      const pb::NodeProto& maker = map_.proto->node(map_.makers[id]);
      if (map_.calls[map_.makers[id]]) {
        placed.calls.push_back(&maker);
      } else if (body_.nodes[id].IsAttention()) {
        placed.op = &maker;
      }
    }
    if (site.overlap) {
      placed.decision = {Reason::kIntermediateEscapes, site.overlap->text};
    } else if (const absl::Status status = Enclose(site, placed);
               !status.ok()) {
      placed.decision = {Reason::kLayout, Message(status)};
    } else {
      covered_.insert(placed.nodes.begin(), placed.nodes.end());
    }
    return placed;
  }

  // ONNX nodes also read shapes, of which the IR knows nothing. So where the
  // rest of the graph needs one, the site ends earlier.
  absl::Status Enclose(const Site& site, PlacedSite& placed) const {
    std::set<Value> held = held_;
    GRAFT_RETURN_IF_ERROR(Connect(site, held, placed));
    const auto is_left_out = [&](int id) {
      const Node& node = body_.nodes[id];
      return (node.Is<MatMul>() || node.Is<Softmax>() || id == site.position) &&
             !std::ranges::binary_search(placed.nodes, map_.makers[id]);
    };
    for (;;) {
      const auto left_out = std::ranges::find_if(site.interior, is_left_out);
      if (left_out == site.interior.end()) return absl::OkStatus();
      std::erase_if(held, [&](Value value) {
        return std::ranges::count(placed.results, names_.at(value)) > 0;
      });
      if (!Connect(site, held, placed).ok())
        return Unimplemented("other nodes need the shape of {}",
                             body_.nodes[*left_out].name);
    }
  }

  absl::Status Connect(const Site& site, const std::set<Value>& held,
                       PlacedSite& placed) const {
    GRAFT_ASSIGN_OR_RETURN(CutSite cut, Cut(map_.graph, users_, site, held));
    std::vector<std::string> operands;
    std::vector<std::string> results;
    int place = map_.proto->node_size();
    for (const Value result : cut.results)
      place =
          std::min(place, ProducerOf(results.emplace_back(names_.at(result))));
    for (const Value operand : cut.operands) {
      if (ProducerOf(operands.emplace_back(names_.at(operand))) >= place)
        return Unimplemented("its operand {} is made after its first result",
                             operands.back());
    }
    placed.arm = std::move(cut.arm);
    placed.operands = std::move(operands);
    placed.results = std::move(results);
    placed.place = place;
    placed.nodes = Cover(placed);
    return absl::OkStatus();
  }

  bool CanJoin(int index, const std::set<int>& nodes) const {
    const pb::NodeProto& node = map_.proto->node(index);
    const auto is_tensor = [&](const std::string& name) {
      return name.empty() || map_.values.contains(name);
    };
    const auto stays_within = [&](const std::string& name) {
      const auto found = readers_.find(name);
      return name.empty() || found == readers_.end() ||
             std::ranges::all_of(found->second, [&](int reader) {
               return nodes.contains(reader);
             });
    };
    return map_.plain[index] && !covered_.contains(index) &&
           GraphsOf(node).empty() &&
           std::ranges::all_of(node.input(), is_tensor) &&
           std::ranges::all_of(node.output(), stays_within);
  }

  std::vector<int> Cover(const PlacedSite& site) const {
    std::set<int> nodes;
    std::set<int> borders = {-1};
    for (const std::string& name : site.operands)
      borders.insert(ProducerOf(name));
    for (const std::string& name : site.results) nodes.insert(ProducerOf(name));
    for (std::set<int> pending = nodes; !pending.empty();) {
      const int index = pending.extract(std::prev(pending.end())).value();
      if (!nodes.contains(index) &&
          (borders.contains(index) || !CanJoin(index, nodes)))
        continue;
      nodes.insert(index);
      for (const std::string& name : map_.proto->node(index).input()) {
        if (map_.values.contains(name)) pending.insert(ProducerOf(name));
      }
    }
    return {nodes.begin(), nodes.end()};
  }

  const GraphMap& map_;
  const Region& body_;
  std::vector<std::vector<int>> users_;
  std::set<Value> held_;
  std::map<Value, std::string> names_;
  std::map<std::string_view, std::vector<int>> readers_;  // ONNX nodes.
  std::set<int> covered_;
};

}  // namespace

std::vector<PlacedSite> PlaceSites(const GraphMap& map) {
  return SitePlacer(map).Run();
}

// Of the other values only the earliest with each symbol count, lest a size
// keep a tensor alive that is to go.
SizeSources SizesBefore(const GraphMap& map, const PlacedSite& site) {
  SizeSources sources;
  for (const std::string& name : site.operands)
    sources.AddExtents(name, map.values.at(name).type.shape);
  std::multimap<int, SizeSource> earlier;
  for (const auto& [name, named] : map.values) {
    if (named.producer >= site.place) continue;
    const auto offer = [&](const SizeSource& source) {
      if (!source.size.is_constant() &&
          (named.producer < 0 || source.size.AsSymbol() != nullptr))
        earlier.emplace(named.producer, source);
    };
    for (int axis = 0; axis < named.type.rank(); ++axis)
      offer({name, axis, named.type.shape[axis]});
    if (named.known && named.known->elements.size() == 1)
      offer({name, SizeSource::kElement, named.known->elements[0].integer});
  }
  for (auto& [producer, source] : earlier) sources.Add(std::move(source));
  return sources;
}

}  // namespace graft::onnx

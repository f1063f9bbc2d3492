#include "graft/passes/decoder/hoisting.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/decoder/edits.h"

namespace graft {
namespace {

std::string KeptName(Value value) {
  return fmt::format("encoded.{}.{}", value.node, value.index);
}

bool UsesOnly(const Node& node, const SymbolRanges& sizes) {
  return std::ranges::all_of(SymbolsOf(node), [&](const std::string& name) {
    return sizes.contains(name);
  });
}

// Whether a node does the same to each element of its first operand.
bool IsUniformMap(const Region& region, const Node& node) {
  return node.Is<Cast>() ||
         (node.Is<Elementwise>() && node.operands.size() == 2 &&
          region.node(node.operands[1]).Is<Constant>() &&
          ElementCount(region.type(node.operands[1]).shape) == 1 &&
          region.type(node.operands[0]).shape == node.types[0].shape);
}

}  // namespace

// Light work on masks stays in the step, where attention can be proved of it.
bool OnceGraph::IsCostly(Value value) {
  const Region& region = b_.region();
  while (std::ssize(costly_) <= value.node) {
    const Node& node = region.nodes[costly_.size()];
    const auto any = [&](const std::vector<bool>& flags) {
      return std::ranges::any_of(node.operands,
                                 [&](Value from) { return flags[from.node]; });
    };
    const bool light = node.IsLayout() || node.Is<Cast>() ||
                       node.Is<Elementwise>() || node.Is<Concat>();
    const bool reads = node.Is<Parameter>() || any(reads_input_);
    costly_.push_back(any(costly_) ||
                      (reads && (node.Is<Gather>() ||
                                 (!light && IsFloat(node.types[0].dtype)))));
    reads_input_.push_back(reads);
  }
  return costly_[value.node];
}

// One walk over a decoder. A node goes to the graph that runs once if it can,
// and to the rest unless it is costly there. Both drop what is not read.
class OnceGraph::Cutter {
 public:
  Cutter(OnceGraph& once, const Graph& decoder)
      : once_(once), decoder_(decoder) {}

  absl::StatusOr<Rest> Run(const std::map<std::string, Value>& given,
                           const std::set<std::string>& moved) {
    for (const Node& node : decoder_.body.nodes) {
      const int id = static_cast<int>(places_.size());
      places_.emplace_back(node.types.size());
      if (!node.Is<Parameter>()) {
        Add(node);
      } else if (given.contains(node.name)) {
        places_[id][0].once = given.at(node.name);
      } else {
        places_[id][0].rest = b_.Input(node.name, node.types[0]);
      }
      GRAFT_RETURN_IF_ERROR(once_.b_.status());
      GRAFT_RETURN_IF_ERROR(b_.status());
    }
    Rest rest;
    std::vector<std::pair<std::string, Value>> outputs;
    for (size_t i = 0; i < decoder_.result_names.size(); ++i) {
      const std::string& name = decoder_.result_names[i];
      const Value result = decoder_.body.results[i];
      if (!moved.contains(name)) {
        outputs.emplace_back(name, InRest(result));
      } else if (const Value once = PlaceOf(result).once; once.valid()) {
        rest.moved[name] = once;
      } else {
        return Unimplemented("output {} depends on the decoder's tokens",
                             Quote(name));
      }
    }
    SymbolRanges symbols = once_.sizes_;
    symbols.insert(decoder_.symbols.begin(), decoder_.symbols.end());
    GRAFT_ASSIGN_OR_RETURN(rest.graph, b_.Finish(outputs, symbols));
    GRAFT_ASSIGN_OR_RETURN(rest.graph, WithoutUnread(rest.graph));
    return rest;
  }

 private:
  // Where a value of the decoder is. Either may be invalid.
  struct Place {
    Value once;
    Value rest;
  };

  Place& PlaceOf(Value value) { return places_[value.node][value.index]; }

  void Add(const Node& node) {
    std::vector<Place>& results = places_.back();
    Node copy = node;
    for (Value& operand : copy.operands) operand = PlaceOf(operand).once;
    if (std::ranges::all_of(copy.operands, &Value::valid) &&
        UsesOnly(node, once_.sizes_)) {
      const std::vector<Value> made = once_.b_.AddNode(copy);
      if (!once_.b_.status().ok()) return;
      for (size_t i = 0; i < made.size(); ++i) results[i].once = made[i];
      if (once_.IsCostly(made[0])) return;
    }
    for (size_t i = 0; i < copy.operands.size(); ++i)
      copy.operands[i] = InRest(node.operands[i]);
    const std::vector<Value> made = b_.AddNode(std::move(copy));
    for (size_t i = 0; i < made.size(); ++i) results[i].rest = made[i];
  }

  Value InRest(Value value) {
    Place& place = PlaceOf(value);
    if (!place.rest.valid()) place.rest = Fetch(place.once);
    return place.rest;
  }

  // Attention reads keys by row. So the layout ops from the first that turns or
  // repeats them are left to the rest, as views, and scaling comes before
  // those.
  Value Fetch(Value value) {
    Builder& once = once_.b_;
    std::vector<Node> chain;
    while (true) {
      const Node& node = once.region().node(value);
      if ((!node.IsLayout() || node.Is<Slice>()) &&
          !IsUniformMap(once.region(), node))
        break;
      value = chain.emplace_back(node).operands[0];
    }
    std::vector<Node> views;
    for (auto node = chain.rbegin(); node != chain.rend(); ++node) {
      if (node->IsLayout() && (!views.empty() || node->Is<Broadcast>())) {
        views.push_back(*node);
      } else if (const auto* op = node->As<Transpose>()) {
        value = TurnRowsWhole(value, op->order, views);
      } else {
        node->operands[0] = value;
        if (node->operands.size() == 2)
          node->operands[1] = once.ReshapeTo(node->operands[1], {});
        value = once.AddNode(*node)[0];
      }
    }
    value = Keep(value);
    for (const Node& view : views) value = b_.Add(view.op, {value}, view.name);
    return value;
  }

  // The part of a transposition that leaves the last axis last. What remains of
  // it is added to `views`.
  Value TurnRowsWhole(Value value, std::vector<int64_t> order,
                      std::vector<Node>& views) {
    const auto last = std::ranges::max_element(order);
    if (last != order.end() && last + 1 != order.end()) {
      std::vector<int64_t> back(order.size());
      std::iota(back.begin(), back.end(), 0);
      std::rotate(back.begin() + (last - order.begin()), back.end() - 1,
                  back.end());
      std::rotate(last, last + 1, order.end());
      views.push_back({.op = Transpose{back}});
    }
    return once_.b_.Permute(value, order);
  }

  Value Keep(Value value) {
    const auto [entry, added] = inputs_.try_emplace(value);
    if (added) entry->second = b_.Input(KeptName(value), once_.b_.type(value));
    return entry->second;
  }

  // Only what the finished graph reads is kept.
  absl::StatusOr<Graph> WithoutUnread(const Graph& graph) {
    std::set<std::string> offered;
    for (const auto& [value, input] : inputs_) offered.insert(KeptName(value));
    GRAFT_ASSIGN_OR_RETURN(Graph result, WithoutUnreadInputs(graph, offered));
    for (const auto& [value, input] : inputs_) {
      if (result.FindParameter(KeptName(value)).valid())
        once_.kept_[KeptName(value)] = value;
    }
    return result;
  }

  OnceGraph& once_;
  const Graph& decoder_;
  Builder b_;
  std::vector<std::vector<Place>> places_;
  std::map<Value, Value> inputs_;  // The rest's, for values that are kept.
};

absl::StatusOr<OnceGraph::Rest> OnceGraph::Hoist(
    const Graph& decoder, const std::map<std::string, Value>& given,
    const std::set<std::string>& moved) {
  return Cutter(*this, decoder).Run(given, moved);
}

absl::StatusOr<Graph> OnceGraph::Finish() {
  return b_.Finish({kept_.begin(), kept_.end()}, sizes_);
}

}  // namespace graft

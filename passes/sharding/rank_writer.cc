#include "graft/passes/sharding/rank_writer.h"

#include <algorithm>
#include <ranges>

#include "graft/ir/builder.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"

namespace graft::sharding {
namespace {

constexpr size_t kMostSlices = 8;

class RankWriter {
 public:
  RankWriter(const Graph& graph, const Weights& weights, const ShardPlan& plan,
             const ShardOptions& options, int rank, TensorParts& parts)
      : graph_(graph),
        body_(graph.body),
        weights_(weights),
        plan_(plan),
        options_(options),
        rank_(rank),
        parts_(parts),
        written_(body_.nodes.size()) {}

  absl::StatusOr<Graph> Run() {
    for (int id = 0; id < std::ssize(body_.nodes) && b_.status().ok(); ++id) {
      if (const std::optional<Share>& share = plan_.shares[id];
          share && !weights_.Has({id}))
        Write(id, *share);
    }
    GRAFT_RETURN_IF_ERROR(b_.status());
    std::vector<std::pair<std::string, Value>> outputs;
    for (size_t i = 0; i < body_.results.size(); ++i) {
      const std::string& name = graph_.result_names[i];
      const Cut cut =
          name.starts_with(kPresentPrefix) ? StateCut(PastName(name)) : Cut();
      b_.set_default_name(name + ".ranks");
      const Value own = Take(body_.results[i], cut);
      outputs.emplace_back(name,
                           options_.keeps_state ? own : Assemble(own, cut));
    }
    return b_.Finish(outputs, graph_.symbols);
  }

 private:
  // A node, as far as the rank computes it.
  struct Written {
    std::vector<Value> values;
    std::vector<Cut> held;
  };

  Cut StateCut(const std::string& name) const {
    const auto found = plan_.state.of.find(name);
    return found != plan_.state.of.end() ? found->second : Cut();
  }

  void Write(int id, const Share& share) {
    Node node = body_.nodes[id];
    b_.set_default_name(node.name + ".ranks");
    if (node.Is<Parameter>()) {
      const Cut cut = options_.keeps_state ? StateCut(node.name) : Cut();
      const Type type{node.types[0].dtype, ShareOf(node.types[0].shape, cut)};
      written_[id].push_back({{b_.Input(node.name, type)}, {cut}});
      return;
    }
    TakeOperands(node, share);
    const auto choice = plan_.choices.find(id);
    const bool chosen = choice != plan_.choices.end();
    if (chosen && choice->second.sums()) {
      Value& rows = node.operands[choice->second.operand];
      rows = Owned(rows, choice->second);
    }
    Written own = Compute(std::move(node), share);
    if (!b_.status().ok()) return;
    if (chosen && !choice->second.sums())
      own = {{Assemble(own.values[0], own.held[0])}, {Cut()}};
    if (plan_.sums.contains(id))
      own.values[0] = b_.Add(AllReduce{options_.ranks}, own.values);
    written_[id].push_back(std::move(own));
  }

  void TakeOperands(Node& node, const Share& share) {
    for (size_t i = 0; i < node.operands.size(); ++i)
      node.operands[i] = Take(node.operands[i], share.operands[i]);
  }

  Written Compute(Node node, const Share& share) {
    if (!share.op) return {{node.operands[0]}, share.results};
    node.op = *share.op;
    if (!share.indices.empty()) {
      const Extents& own = share.indices[rank_];
      if (std::ranges::equal(own,
                             std::views::iota(0, static_cast<int>(own.size()))))
        return {{node.operands[0]}, share.results};
      node.operands[1] = List(own);
    }
    if (auto* op = std::get_if<Constant>(&node.op))
      op->value = parts_.Of(op->value, share.results[0], rank_);
    return {b_.AddNode(std::move(node)), share.results};
  }

  const Written& WeightsFor(Value value, const Cut& wanted) {
    Node node = body_.node(value);
    const Share share = ShareOfNode(body_, node, options_.ranks,
                                    std::array{std::optional(wanted)});
    std::vector<Written>& all = written_[value.node];
    const auto known = std::ranges::find(all, share.results, &Written::held);
    if (known != all.end()) return *known;
    TakeOperands(node, share);
    return all.emplace_back(Compute(std::move(node), share));
  }

  Value Take(Value value, const Cut& wanted) {
    if (!b_.status().ok()) return {};
    const Written& own = weights_.Has(value) ? WeightsFor(value, wanted)
                                             : written_[value.node][0];
    if (!b_.status().ok()) return {};
    Value part = own.values[value.index];
    const Cut& held = own.held[value.index];
    for (const auto& [axis, cut] : wanted) {
      const auto found = held.find(axis);
      const IndexSet all = found != held.end() ? found->second.ranks[rank_]
                                               : IndexSet(0, cut.extent);
      if (cut.ranks[rank_] != all) part = Narrow(part, axis, cut, all);
    }
    return part;
  }

  Value Narrow(Value x, int axis, const AxisCut& cut, const IndexSet& held) {
    const IndexSet positions = cut.ranks[rank_].PositionsIn(held);
    if (cut.is_plain() || !b_.status().ok()) return Pick(x, axis, positions);
    Shape shape = b_.type(x).shape;
    const Shape around = {
        ElementCount({shape.begin(), shape.begin() + axis}) * cut.outer,
        held.size(),
        cut.inner * ElementCount({shape.begin() + axis + 1, shape.end()})};
    shape[axis] = cut.outer * positions.size() * cut.inner;
    return b_.ReshapeTo(Pick(b_.ReshapeTo(x, around), 1, positions), shape);
  }

  Value Pick(Value x, int axis, const IndexSet& positions) {
    const std::vector<IndexSet::Run>& runs = positions.runs();
    if (const std::optional<int64_t> step = positions.Step())
      return b_.Add(Slice{axis, runs[0].first, positions.size(), *step}, {x});
    if (runs.size() > kMostSlices) return Choose(x, axis, positions.List());
    std::vector<Value> slices;
    slices.reserve(runs.size());
    for (const auto [first, end] : runs)
      slices.push_back(b_.Add(Slice{axis, first, end - first}, {x}));
    return b_.Add(Concat{axis}, slices);
  }

  Value List(const Extents& positions) {
    return b_.Add(Constant{
        Tensor::FromInts(DType::kI64, {std::ssize(positions)}, positions)});
  }

  Value Choose(Value x, int axis, const Extents& positions) {
    return b_.Add(Gather{axis}, {x, List(positions)});
  }

  // Where shares overlap, a term of the sum counts on one rank.
  Value Owned(Value rows, const Choice& choice) {
    const Division& division = choice.division;
    if (!division.overlaps() || !b_.status().ok()) return rows;
    const Type type = b_.type(rows);
    Extents shape(type.rank() - choice.axis, 1);
    shape[0] = division.held.share();
    Tensor owned(DType::kBool, shape);
    for (const int64_t i :
         division.owned[rank_].PositionsIn(division.held.ranks[rank_]).List())
      owned.SetInt(i, 1);
    return b_.Apply(Fn::kSelect,
                    {b_.Add(Constant{owned}), rows, b_.Scalar(type.dtype, 0)});
  }

  // All of a value from the ranks' parts, which cover one plain axis.
  Value Assemble(Value part, const Cut& cut) {
    if (cut.empty()) return part;
    const auto& [axis, own] = *cut.begin();
    const Value joined = b_.Add(AllGather{axis, options_.ranks}, {part});
    Extents sources(own.extent);
    for (int64_t rank = options_.ranks; rank-- > 0;) {
      int64_t at = rank * own.share();
      for (const int64_t i : own.ranks[rank].List()) sources[i] = at++;
    }
    if (!std::ranges::is_sorted(sources)) return Choose(joined, axis, sources);
    if (own.extent == own.share() * options_.ranks) return joined;
    return Pick(joined, axis, IndexSet::Listing(sources));
  }

  const Graph& graph_;
  const Region& body_;
  const Weights& weights_;
  const ShardPlan& plan_;
  const ShardOptions& options_;
  const int rank_;
  TensorParts& parts_;
  // One for each node, but for weights.
  std::vector<std::vector<Written>> written_;
  Builder b_;
};

}  // namespace

absl::StatusOr<Graph> WriteRank(const Graph& graph, const Weights& weights,
                                const ShardPlan& plan,
                                const ShardOptions& options, int rank,
                                TensorParts& parts) {
  return RankWriter(graph, weights, plan, options, rank, parts).Run();
}

}  // namespace graft::sharding

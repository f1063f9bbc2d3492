#include "graft/passes/sharding/planner.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/arithmetic.h"

namespace graft::sharding {
namespace {

// Reading so much takes about as long as a collective does.
constexpr double kBytesWorthGathering = 16 << 20;
// Larger units suit the kernels better, so they may cost this much more.
constexpr double kSlack = 0.02;

// What the readers of each result need; nothing while it has none.
using Wants = std::vector<std::optional<Cut>>;

void Want(std::optional<Cut>& all, const Cut& cut) {
  all = all ? Hull(*all, cut) : cut;
}

// Without the multiples of `ranks`, which all give the same shares.
std::vector<int64_t> UnitCounts(int64_t extent, int ranks) {
  std::set<int64_t> counts;
  for (int64_t i = 1; i * i <= extent; ++i) {
    if (extent % i == 0) counts.insert({i, extent / i});
  }
  std::erase_if(counts, [&](int64_t count) {
    return count == 1 || (count > ranks && count % ranks == 0);
  });
  return {counts.begin(), counts.end()};
}

// What a choice would do to the nodes before it.
struct Gain {
  double bytes = 0;
  bool cuts_products = false;
  bool cuts_heads = false;
};

class Planner {
 public:
  Planner(const Graph& graph, const Weights& weights,
          const ShardOptions& options)
      : graph_(graph),
        body_(graph.body),
        weights_(weights),
        options_(options),
        caches_(FindCachePairs(graph)) {}

  ShardPlan Run() {
    FindKeys();
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      if (const std::optional<size_t> side = SideOfWeights(id))
        largest_ = std::max(
            largest_, weights_.MatrixBytes(body_.nodes[id].operands[*side]));
    }
    if (options_.state != nullptr) plan_.state = *options_.state;
    // What is written to the state follows what is read of it.
    Pass(true);
    SettleState();
    for (bool grew = !caches_.empty(); grew; grew = SettleState()) Pass(false);
    plan_.copies = options_.ranks;
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      if (const std::optional<Share>& share = plan_.shares[id];
          share && ReadsKeys(id))
        plan_.copies =
            std::gcd(plan_.copies, CopiesOf(share->results[0], options_.ranks));
    }
    return std::move(plan_);
  }

 private:
  // The values that have an entry for each token of a cache.
  void FindKeys() {
    has_keys_.resize(body_.nodes.size());
    std::set<std::string> lengths;
    for (const CachePair& cache : caches_)
      lengths.merge(ElementCount(body_.type(cache.past).shape).Symbols());
    if (const Value ids = FindDecoderInput(graph_, kInputIds); ids.valid()) {
      for (const std::string& name :
           ElementCount(body_.type(ids).shape).Symbols())
        lengths.erase(name);
    }
    for (const CachePair& cache : caches_) is_state_.insert(cache.past.node);
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      if (!is_state_.contains(id) && !ReadsKeys(id)) continue;
      for (const Type& type : body_.nodes[id].types) {
        for (const std::string& name : ElementCount(type.shape).Symbols())
          has_keys_[id] = has_keys_[id] || lengths.contains(name);
      }
    }
  }

  bool ReadsKeys(int id) const {
    return std::ranges::any_of(body_.nodes[id].operands, [&](Value operand) {
      return static_cast<bool>(has_keys_[operand.node]);
    });
  }

  // Of a product or a lookup.
  std::optional<size_t> SideOfWeights(int id) const {
    const Node& node = body_.nodes[id];
    if (weights_.Has({id})) return std::nullopt;
    if (node.Is<MatMul>() && weights_.Has(node.operands[1])) return 1;
    const bool looks_up = node.Is<Gather>() && node.As<Gather>()->axis == 0 &&
                          node.operands.size() == 2 &&
                          body_.type(node.operands[0]).rank() == 2;
    if ((node.Is<MatMul>() || looks_up) && weights_.Has(node.operands[0]))
      return 0;
    return std::nullopt;
  }

  // Readers come first, so all of a node's are known when it is reached.
  void Pass(bool chooses) {
    wants_.clear();
    for (const Node& node : body_.nodes) wants_.emplace_back(node.types.size());
    plan_.shares.assign(body_.nodes.size(), std::nullopt);
    for (size_t i = 0; i < body_.results.size(); ++i) {
      const Value result = body_.results[i];
      if (const std::optional<Cut> cut = CutOfResult(i))
        Want(wants_[result.node][result.index], *cut);
    }
    if (chooses) FindReaders();
    for (int id = static_cast<int>(body_.nodes.size()); id-- > 0;) {
      const Node& node = body_.nodes[id];
      if (!IsKept(id) && !IsWanted(id)) continue;
      if (chooses) Choose(id);
      const auto choice = plan_.choices.find(id);
      const Share& share = plan_.shares[id].emplace(
          choice != plan_.choices.end() ? ShareFor(id, choice->second)
                                        : ShareFor(id, wants_[id]));
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const Value operand = node.operands[i];
        Want(wants_[operand.node][operand.index], share.operands[i]);
      }
    }
  }

  bool IsKept(int id) const {
    const Node& node = body_.nodes[id];
    return node.Is<Parameter>() || node.IsControl() || node.Is<Opaque>();
  }

  bool IsWanted(int id) const {
    return std::ranges::any_of(wants_[id], &std::optional<Cut>::has_value);
  }

  std::optional<Cut> CutOfResult(size_t i) const {
    const std::string& name = graph_.result_names[i];
    if (!name.starts_with(kPresentPrefix)) return Cut();
    const auto found = plan_.state.of.find(PastName(name));
    if (found != plan_.state.of.end()) return found->second;
    return graph_.FindParameter(PastName(name)).valid() ? std::nullopt
                                                        : std::optional(Cut());
  }

  void FindReaders() {
    readers_.resize(body_.nodes.size());
    for (int id = static_cast<int>(body_.nodes.size()); id-- > 0;) {
      if (!IsKept(id) && !IsWanted(id) && readers_[id].empty()) continue;
      for (const Value operand : body_.nodes[id].operands)
        readers_[operand.node].push_back(id);
    }
  }

  // Whether some state has to grow. It is cut on one axis, which the ranks
  // cover between them.
  bool SettleState() {
    bool grew = false;
    for (const CachePair& cache : caches_) {
      std::optional<Cut> wanted = wants_[cache.past.node][0];
      const auto [entry, added] = plan_.state.of.try_emplace(cache.past_name);
      if (!added) Want(wanted, entry->second);
      Cut cut = Dividing(wanted.value_or(Cut()));
      if (cut.size() != 1 || !CanHold(cache, *cut.begin())) cut.clear();
      grew = grew || cut != entry->second;
      entry->second = std::move(cut);
    }
    return grew;
  }

  bool CanHold(const CachePair& cache, const Cut::value_type& cut) const {
    const auto& [axis, own] = cut;
    const Type& present = body_.type(cache.present);
    IndexSet all;
    for (const IndexSet& set : own.ranks) all = all.Union(set);
    return own.is_plain() && all.size() == own.extent &&
           present.rank() == body_.type(cache.past).rank() &&
           present.rank() < kMaxRank && present.shape[axis] == own.extent;
  }

  Share ShareFor(int id, Wants wanted) const {
    const Node& node = body_.nodes[id];
    if (weights_.Has({id})) return WholeOfNode(node);
    const std::optional<size_t> side = SideOfWeights(id);
    if (node.Is<MatMul>() && side != size_t{1} && wanted[0]) {
      // Kernels want the channels of a head together.
      wanted[0]->erase(node.types[0].rank() - 1);
    }
    Share share = ShareOfNode(body_, node, options_.ranks, wanted);
    // Slicing what has been dequantized or gathered would part it from its
    // product.
    if (node.Is<MatMul>() && side &&
        !weights_.Saved(node.operands[*side], share.operands[*side]))
      return WholeOfNode(node);
    return share;
  }

  Share ShareFor(int id, const Choice& choice) const {
    if (!choice.sums())
      return ShareFor(id, Wants{Cut{{choice.axis, choice.division.held}}});
    const Node& node = body_.nodes[id];
    Share share = WholeOfNode(node);
    for (const int i : {0, 1})
      share.operands[i][body_.type(node.operands[i]).rank() - 1 - i] =
          choice.division.held;
    return share;
  }

  void Choose(int id) {
    const std::optional<size_t> side = SideOfWeights(id);
    if (!side || has_keys_[id] ||
        !Dividing(wants_[id][0].value_or(Cut())).empty())
      return;
    const Node& node = body_.nodes[id];
    const Type& result = node.types[0];
    if (node.Is<MatMul>() && AllReduce{}.Infer(std::span(&result, 1)).ok()) {
      const size_t summed = 1 - *side;
      const Type& rows = body_.type(node.operands[summed]);
      const int axis = rows.rank() - 1 - static_cast<int>(summed);
      if (ChooseUnits(id, {.axis = axis, .operand = summed}, rows.shape[axis]))
        return;
    }
    if (result.rank() == kMaxRank ||
        weights_.MatrixBytes(node.operands[*side]) <
            std::min(kBytesWorthGathering, largest_ / 2))
      return;
    const int axis = result.rank() - (node.Is<MatMul>() && *side == 0 ? 2 : 1);
    ChooseUnits(
        id,
        {node.Is<MatMul>() ? Split::Kind::kOutputs : Split::Kind::kTable,
         {},
         axis,
         1 - *side},
        result.shape[axis]);
  }

  bool ChooseUnits(int id, Choice choice, const Dim& extent) {
    if (!extent.is_constant()) return false;
    const Value own = body_.nodes[id].operands[1 - choice.operand];
    std::vector<std::pair<double, Choice>> good;
    for (const int64_t units : UnitCounts(extent.offset(), options_.ranks)) {
      choice.division = Division::Of(extent.offset(), units, options_.ranks);
      const Share share = ShareFor(id, choice);
      const double saved =
          weights_.Saved(own, share.operands[1 - choice.operand]).value_or(0);
      if (saved == 0) continue;
      const std::optional<Gain> gain = choice.sums() ? Try(id, share) : Gain();
      if (!gain || (choice.sums() && !gain->cuts_products)) continue;
      if (choice.sums())
        choice.kind = gain->cuts_heads          ? Split::Kind::kHeads
                      : weights_.AreChosen(own) ? Split::Kind::kExperts
                                                : Split::Kind::kProjections;
      good.emplace_back(saved + gain->bytes, choice);
    }
    double most = 0;
    for (const auto& [bytes, each] : good) most = std::max(most, bytes);
    for (const auto& [bytes, each] : good) {
      if (most - bytes <= kSlack * most / (options_.ranks - 1))
        return plan_.choices.emplace(id, each).second;
    }
    return false;
  }

  // Follows a choice back, through the nodes that it cuts. Nothing if it would
  // cut the state badly.
  std::optional<Gain> Try(int root, const Share& first) const {
    std::map<int, Wants, std::greater<>> reached;
    std::set<int> passed;
    Gain gain;
    const auto pass_on = [&](int id, const Share& share) {
      const Node& node = body_.nodes[id];
      passed.insert(id);
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const auto [from, index] = node.operands[i];
        if (!weights_.Has({from})) {
          Want(reached.try_emplace(from, wants_[from]).first->second[index],
               share.operands[i]);
        } else if (id != root) {
          const double saved =
              weights_.Saved({from}, share.operands[i]).value_or(0);
          gain.bytes += saved;
          gain.cuts_products |= saved > 0 && node.Is<MatMul>();
        }
      }
    };
    for (pass_on(root, first); !reached.empty();) {
      auto entry = reached.extract(reached.begin());
      const int id = entry.key();
      const Node& node = body_.nodes[id];
      Wants& wants = entry.mapped();
      if (!AddOtherReaders(id, root, passed, wants)) continue;
      if (is_state_.contains(id)) {
        const size_t axes = Dividing(wants[0].value_or(Cut())).size();
        if (axes > 1) return std::nullopt;
        gain.cuts_heads |= axes == 1;
      }
      const Share share = ShareFor(id, wants);
      if (share.results[0].empty()) continue;
      if (options_.for_split_keys && PartsQueriesOfKeys(node, share))
        return std::nullopt;
      gain.cuts_heads |= node.IsAttention() || node.Is<Softmax>();
      pass_on(id, share);
    }
    return gain;
  }

  // Those before the root that a choice does not cut. False if one of them
  // needs all of the node.
  bool AddOtherReaders(int id, int root, const std::set<int>& passed,
                       Wants& wants) const {
    for (const int reader : readers_[id]) {
      if (reader > root || passed.contains(reader)) continue;
      const Node& node = body_.nodes[reader];
      if (!node.Is<Slice>()) return false;
      Want(wants[node.operands[0].index],
           ShareFor(reader, Wants{Cut()}).operands[0]);
    }
    return true;
  }

  bool PartsQueriesOfKeys(const Node& node, const Share& share) const {
    const int copies = CopiesOf(share.results[0], options_.ranks);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (has_keys_[node.operands[i].node] &&
          CopiesOf(share.operands[i], options_.ranks) > copies)
        return true;
    }
    return false;
  }

  const Graph& graph_;
  const Region& body_;
  const Weights& weights_;
  const ShardOptions& options_;
  const std::vector<CachePair> caches_;
  std::set<int> is_state_;
  std::vector<bool> has_keys_;
  double largest_ = 0;  // The bytes of a matrix.
  std::vector<Wants> wants_;
  std::vector<std::vector<int>> readers_;  // But for what only feeds state.
  ShardPlan plan_;
};

}  // namespace

Division Division::Of(int64_t extent, int64_t units, int ranks) {
  const int64_t unit = extent / units;
  const int64_t share = CeilDiv(units, ranks);
  Division division{{extent}};
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const int64_t first = rank * units / ranks;
    const int64_t start = std::min(first, units - share);
    division.held.ranks.emplace_back(start * unit, (start + share) * unit);
    division.owned.emplace_back(first * unit,
                                (rank + 1) * units / ranks * unit);
  }
  return division;
}

ShardPlan PlanShards(const Graph& graph, const Weights& weights,
                     const ShardOptions& options) {
  return Planner(graph, weights, options).Run();
}

}  // namespace graft::sharding

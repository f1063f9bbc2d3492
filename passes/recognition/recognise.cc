#include "graft/passes/recognition/recognise.h"

#include <algorithm>
#include <set>

#include "graft/ir/decompose.h"
#include "graft/ir/support/status.h"
#include "graft/passes/recognition/match.h"

namespace graft {
namespace {

// The longest chain of nodes followed on either side of a softmax.
constexpr int kMaxChain = 64;
// A softmax with no contraction this near on both sides is not worth a remark.
constexpr int kNearby = 12;

using Miss = std::optional<Decision>;

bool IsChainOp(const Node& node) {
  return node.Is<Elementwise>() || node.Is<Cast>() || node.Is<Reshape>() ||
         node.Is<Transpose>() || node.Is<Broadcast>();
}

std::string Label(const Region& region, int id) {
  const Node& node = region.nodes[id];
  return node.name.empty() ? fmt::format("{}.{}", OpName(node.op), id)
                           : node.name;
}

// The map of a contraction's operand. `batch` covers the result's leading axes.
IndexMap OperandMap(const IndexMap& batch, const Shape& shape,
                    const Factors& rows, const Factors& columns) {
  IndexMap map = Unbroadcast(batch, {shape.begin(), shape.end() - 2});
  map.push_back(rows);
  map.push_back(columns);
  return map;
}

class Recogniser {
 public:
  explicit Recogniser(const Region& region)
      : region_(region),
        users_(FindUsers(region)),
        claimed_(region.nodes.size()) {
    MeasureDistances();
  }

  std::vector<Candidate> Run() {
    std::vector<Candidate> candidates;
    for (int id = 0; id < std::ssize(region_.nodes); ++id) {
      const Node& node = region_.nodes[id];
      if (node.Is<Softmax>() && since_product_[id] <= kMaxChain &&
          until_product_[id] <= kNearby) {
        candidates.push_back(FromSoftmax(id));
      } else if (node.IsAttention()) {
        candidates.push_back(FromAttention(id));
      } else if (node.Is<Branch>() &&
                 FindAttention(node.regions[1]) != nullptr) {
        candidates.push_back(
            {Label(region_, id),
             Site{id, {id}, node.operands, node.regions[0], node.regions[1]}});
      }
    }
    return candidates;
  }

 private:
  // How many nodes lie between each node and the nearest contraction.
  void MeasureDistances() {
    const size_t count = region_.nodes.size();
    since_product_.assign(count, kMaxNodes);
    until_product_.assign(count, kMaxNodes);
    for (size_t id = 0; id < count; ++id) {
      const Node& node = region_.nodes[id];
      if (node.Is<MatMul>()) since_product_[id] = until_product_[id] = 0;
      for (const Value operand : node.operands) {
        since_product_[id] =
            std::min(since_product_[id], since_product_[operand.node] + 1);
      }
    }
    for (size_t id = count; id-- > 0;) {
      for (const Value operand : region_.nodes[id].operands) {
        until_product_[operand.node] =
            std::min(until_product_[operand.node], until_product_[id] + 1);
      }
    }
  }

  Decision Stop(Reason reason, int id, std::string text,
                std::string remedy) const {
    return {reason, std::move(text), std::move(remedy), Label(region_, id)};
  }

  Decision MixedAxes(int id) const {
    return Stop(Reason::kLayout, id,
                "the axes of the scores cannot be followed through this " +
                    std::string(OpName(region_.nodes[id].op)),
                "split and merge whole axes only");
  }

  // The operand that carries the scores: the full-sized one nearest to a
  // product.
  int ScoresOperand(const Node& node) const {
    const Dim count = ElementCount(node.types[0].shape);
    const auto rank = [&](int i) {
      const Value operand = node.operands[i];
      const int distance = since_product_[operand.node];
      return std::tuple(distance > kMaxChain,
                        ElementCount(region_.type(operand).shape) != count,
                        distance);
    };
    int best = node.Is(Fn::kSelect) ? 1 : 0;
    for (int i = best + 1; i < std::ssize(node.operands); ++i) {
      if (rank(i) < rank(best)) best = i;
    }
    return best;
  }

  // From the softmax back to the first contraction.
  Miss MatchScores(int softmax, Match& match) const {
    Mapped at{region_.nodes[softmax].operands[0], match.scores};
    std::vector<ScoreStep> steps;
    while (!region_.node(at.value).Is<MatMul>()) {
      const int id = at.value.node;
      const Node& node = region_.nodes[id];
      if (!IsChainOp(node) || std::ssize(steps) == kMaxChain) {
        return Stop(Reason::kNoContraction, id,
                    fmt::format("the scores come from {}, not from a product",
                                OpName(node.op)),
                    "keep only elementwise and layout ops between the product "
                    "and the softmax");
      }
      const int operand = ScoresOperand(node);
      std::optional<IndexMap> map = match.factors.ToOperand(
          node, at.map, region_.type(node.operands[operand]).shape);
      if (!map) return MixedAxes(id);
      steps.push_back({id, operand, at.map});
      match.chain.push_back(id);
      at = {node.operands[operand], *std::move(map)};
    }
    match.chain.push_back(at.value.node);
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      if (match.function.Absorb(region_, *step)) continue;
      return Stop(Reason::kScoreFunction, step->node,
                  fmt::format("no kernel applies this {} to the scores",
                              OpName(region_.nodes[step->node].op)),
                  "use a constant scale, then softcap, then biases and masks");
    }
    return MatchQueryAndKey(softmax, at, match);
  }

  Miss MatchQueryAndKey(int softmax, const Mapped& product,
                        Match& match) const {
    const Node& node = region_.node(product.value);
    FactorTable& factors = match.factors;
    const IndexMap batch(product.map.begin(), product.map.end() - 2);
    const std::array<Factors, 2> free = {product.map.end()[-2],
                                         product.map.back()};
    const Shape& left = region_.type(node.operands[0]).shape;
    match.score_dtype = node.types[0].dtype;
    match.features = factors.NewAxis(left.back());
    const std::array<Mapped, 2> operands = {
        Mapped{node.operands[0],
               OperandMap(batch, left, free[0], match.features)},
        Mapped{node.operands[1],
               OperandMap(batch, region_.type(node.operands[1]).shape,
                          match.features, free[1])}};
    const Factors keys = factors.Leaves(match.keys);
    for (const int side : {1, 0}) {
      const Factors own = factors.Leaves(free[side]);
      if (!std::all_of(keys.begin(), keys.end(),
                       [&](Factor factor) { return Contains(own, factor); }))
        continue;
      match.rows = free[1 - side];
      match.query =
          TraceSource(region_, factors, operands[1 - side], Scales::kCollect);
      match.key =
          TraceSource(region_, factors, operands[side], Scales::kCollect);
      return std::nullopt;
    }
    return Stop(
        Reason::kSoftmaxAxis, softmax,
        "the softmax is over neither the rows nor the columns of the product",
        "normalise over the keys");
  }

  // The select of `select(isnan(p), 0, p)`, if `test` is its isnan.
  std::optional<int> NanGuard(int test, Value p) const {
    if (!region_.nodes[test].Is(Fn::kIsNan) || users_[test].empty() ||
        users_[test][0] == kReturned)
      return std::nullopt;
    const Node& select = region_.nodes[users_[test][0]];
    const bool guards = select.Is(Fn::kSelect) &&
                        select.operands[0].node == test &&
                        select.operands[2] == p &&
                        UniformConstant(region_, select.operands[1]) == 0.0;
    return guards ? std::optional(users_[test][0]) : std::nullopt;
  }

  // The user that takes `value` nearest to a contraction; kReturned if none.
  int NextUser(Value value) const {
    int best = kReturned;
    for (const int user : users_[value.node]) {
      if (user == kReturned) continue;
      if (NanGuard(user, value)) return user;
      if (best == kReturned || until_product_[user] < until_product_[best])
        best = user;
    }
    return best;
  }

  // From the softmax on to the second contraction.
  Miss MatchWeights(int softmax, Match& match) const {
    Mapped at{{softmax}, match.scores};
    for (int step = 0; step < kMaxChain; ++step) {
      match.chain.push_back(at.value.node);
      int id = NextUser(at.value);
      if (id == kReturned) break;
      if (region_.nodes[id].Is<MatMul>())
        return MatchValue(softmax, id, at, match);
      const Node& node = region_.nodes[id];
      if (const std::optional<int> select = NanGuard(id, at.value)) {
        match.chain.push_back(std::exchange(id, *select));
        match.empty_row = EmptyRow::kGuarded;
      } else if (!node.Is<Reshape>() && !node.Is<Transpose>() &&
                 !IsPrecisionCast(region_, node)) {
        return Stop(
            Reason::kNoContraction, id,
            fmt::format("the probabilities pass through {}", OpName(node.op)),
            "multiply them by the values directly");
      }
      std::optional<IndexMap> map =
          match.factors.ToResult(region_.nodes[id], at.map);
      if (!map) return MixedAxes(id);
      at = {{id}, *std::move(map)};
    }
    return Stop(Reason::kNoContraction, at.value.node,
                "the probabilities reach no product",
                "multiply them by the values directly");
  }

  Miss MatchValue(int softmax, int product, const Mapped& weights,
                  Match& match) const {
    const Node& node = region_.nodes[product];
    FactorTable& factors = match.factors;
    const bool on_left = node.operands[0] == weights.value;
    const Factors& contracted = weights.map.end()[on_left ? -1 : -2];
    const Factors& free = weights.map.end()[on_left ? -2 : -1];
    const Factors summed = factors.Leaves(contracted);
    const Factors keys = factors.Leaves(match.keys);
    if (!std::is_permutation(summed.begin(), summed.end(), keys.begin(),
                             keys.end())) {
      return Stop(
          Reason::kSoftmaxAxis, softmax,
          "the softmax is not over the axis that the values are summed over",
          "normalise over the keys");
    }
    const Shape& result = node.types[0].shape;
    IndexMap batch(result.size() - weights.map.size());
    batch.insert(batch.end(), weights.map.begin(), weights.map.end() - 2);
    for (size_t axis = 0; axis < batch.size(); ++axis) {
      if (factors.Extent(batch[axis]) != result[axis])
        return MixedAxes(product);
    }
    const Value values = node.operands[on_left ? 1 : 0];
    const Shape& shape = region_.type(values).shape;
    match.channels = factors.NewAxis(shape.end()[on_left ? -1 : -2]);
    match.value = TraceSource(
        region_, factors,
        {values, on_left
                     ? OperandMap(batch, shape, contracted, match.channels)
                     : OperandMap(batch, shape, match.channels, contracted)},
        Scales::kStop);
    match.result = {{product},
                    on_left ? OperandMap(batch, result, free, match.channels)
                            : OperandMap(batch, result, match.channels, free)};
    return std::nullopt;
  }

  // Arm 1 never builds the scores, so nothing but the next step may read them.
  Miss CheckPrivate(const Match& match) const {
    const std::set<int> inside(match.chain.begin(), match.chain.end());
    std::set<int> reread = {match.value.origin.value.node};
    reread.insert(match.value.path.begin(), match.value.path.end());
    for (const auto* sides : {&match.function.biases, &match.function.masks}) {
      for (const SideTensor& side : *sides)
        reread.insert(side.operand.value.node);
    }
    for (const int id : match.chain) {
      const auto outsider =
          std::find_if(users_[id].begin(), users_[id].end(), [&](int user) {
            return !inside.contains(user) && user != match.result.value.node;
          });
      if (outsider == users_[id].end() && !reread.contains(id) && !claimed_[id])
        continue;
      std::string text = "this is also used in another role";
      if (outsider != users_[id].end()) {
        text = *outsider == kReturned
                   ? "this is also an output of the graph"
                   : "this is also read by " + Label(region_, *outsider);
      }
      return Stop(Reason::kIntermediateEscapes, id, text,
                  "do not output or reuse the scores or the probabilities");
    }
    if (claimed_[match.result.value.node]) {
      return Stop(Reason::kIntermediateEscapes, match.result.value.node,
                  "this product already ends another site",
                  "give each softmax a product of its own");
    }
    return std::nullopt;
  }

  Candidate Finish(int anchor, absl::StatusOr<Site> site) {
    if (!site.ok()) {
      return {Label(region_, anchor), std::nullopt,
              Stop(Reason::kLayout, anchor,
                   "arm 1 cannot be built: " + Message(site.status()),
                   "use fewer axes and a finite scale")};
    }
    for (const int id : site->interior) claimed_[id] = true;
    return {Label(region_, anchor), *std::move(site)};
  }

  Candidate FromSoftmax(int softmax) {
    const Node& node = region_.nodes[softmax];
    Match match;
    match.scores = match.factors.NewMap(node.types[0].shape);
    match.keys = match.scores[node.As<Softmax>()->axis];
    Miss miss = MatchScores(softmax, match);
    if (!miss) miss = MatchWeights(softmax, match);
    if (!miss) miss = CheckPrivate(match);
    if (miss) return {Label(region_, softmax), std::nullopt, *std::move(miss)};
    ArmBuilder arm(region_);
    arm.set_default_name(node.name);
    const Value result = BuildFusedArm(region_, match, arm);
    std::vector<int> nodes = match.chain;
    for (const Source* source : {&match.query, &match.key, &match.value}) {
      nodes.insert(nodes.end(), source->path.begin(), source->path.end());
    }
    return Finish(softmax, MakeSite(region_, users_, match.result.value.node,
                                    nodes, arm, {result}));
  }

  // Arm 1 is the op itself, and arm 0 its decomposition.
  Candidate FromAttention(int id) {
    const Node& node = region_.nodes[id];
    ArmBuilder fused(region_);
    ArmBuilder original(region_);
    original.set_default_name(node.name);
    std::vector<Value> operands;
    for (const Value operand : node.operands) {
      operands.push_back(fused.Capture(operand));
      original.Capture(operand);
    }
    absl::StatusOr<Site> site =
        MakeSite(region_, users_, id, {}, fused,
                 fused.AddNode({node.op, operands, node.name}));
    absl::StatusOr<Region> decomposed =
        original.FinishRegion(Decompose(original, node.op, operands));
    if (!decomposed.ok()) return Finish(id, decomposed.status());
    if (site.ok()) site->original = *std::move(decomposed);
    return Finish(id, std::move(site));
  }

  const Region& region_;
  std::vector<std::vector<int>> users_;
  std::vector<bool> claimed_;
  std::vector<int> since_product_;
  std::vector<int> until_product_;
};

}  // namespace

std::vector<Candidate> FindCandidates(const Region& region) {
  return Recogniser(region).Run();
}

}  // namespace graft

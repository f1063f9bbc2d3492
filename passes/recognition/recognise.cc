#include "graft/passes/recognition/recognise.h"

#include <algorithm>
#include <set>

#include "graft/ir/decompose.h"
#include "graft/ir/support/status.h"
#include "graft/passes/recognition/feature_map.h"
#include "graft/passes/recognition/linear.h"
#include "graft/passes/recognition/softmax_match.h"

namespace graft::recognition {
namespace {

// The most nodes that are followed forward from one anchor, and the most
// products and roots that are tried for it.
constexpr size_t kMaxReach = 96;
constexpr size_t kMaxTries = 4;
// A miss is worth a remark if a product of two computed tensors is this near
// before it, and any product this near after it.
constexpr int kNearBefore = 96;
constexpr int kNearAfter = 12;
// A product with weights this near after the scores may mix their heads. Any
// other starts a new layer.
constexpr int kMixesHeads = 6;

using Matcher = std::function<Miss(Probe&)>;

bool Moves(const Node& node) {
  return node.IsLayout() || node.Is<Cast>() || node.Is<Concat>();
}

bool Scales(const Node& node) { return node.Is(Fn::kMul) || node.Is(Fn::kDiv); }

// Of two misses for one anchor, whether the later one got further.
bool Supersedes(const Decision& later, const Decision& earlier) {
  const auto progress = [](Reason reason) {
    if (reason == Reason::kNoContraction) return 0;
    return reason == Reason::kNormalisation ? 1 : 2;
  };
  return progress(later.reason) > progress(earlier.reason);
}

// `region` with its attention op replaced by primitives.
absl::StatusOr<Region> Decomposed(const Region& region) {
  Builder builder;
  const std::vector<Value> inputs =
      Declare(builder, region, region.parameters());
  return builder.FinishRegion(builder.Inline(
      region, inputs,
      [&](int, const Node& node) -> std::optional<std::vector<Value>> {
        if (!node.IsAttention()) return std::nullopt;
        builder.set_default_name(node.name);
        return Decompose(builder, node);
      }));
}

class Recogniser {
 public:
  explicit Recogniser(const Graph& graph)
      : graph_(graph),
        region_(graph.body),
        users_(FindUsers(region_)),
        claimed_(region_.nodes.size()),
        features_{FindFeatureMaps(region_, users_),
                  std::vector<int>(region_.nodes.size())} {
    MeasureDistances();
  }

  std::vector<Candidate> Run() {
    std::vector<Candidate> candidates;
    for (int id = 0; id < std::ssize(region_.nodes); ++id) {
      const Node& node = region_.nodes[id];
      if (claimed_[id]) continue;
      MeasureDegreesTo(id);
      std::optional<Candidate> candidate;
      if (node.Is<Softmax>() || node.Is(Fn::kExp)) {
        candidate = FromExponential(id);
      } else if (node.Is(Fn::kDiv) &&
                 features_.degree[node.operands[1].node] == 2) {
        candidate = FromFeatureSum(id);
      } else if (node.IsAttention()) {
        candidate = FromAttention(id);
      } else if (node.Is<Branch>() &&
                 FindAttention(node.regions[1]) != nullptr) {
        candidate = {Label(region_, id), SiteOfBranch(region_, id)};
      }
      if (candidate) candidates.push_back(*std::move(candidate));
    }
    return candidates;
  }

 private:
  void MeasureDistances() {
    const size_t count = region_.nodes.size();
    since_product_.assign(count, kMaxNodes);
    until_product_.assign(count, kMaxNodes);
    std::vector<bool> constant(count);
    for (size_t id = 0; id < count; ++id) {
      const Node& node = region_.nodes[id];
      size_t computed = 0;
      for (const Value operand : node.operands) {
        since_product_[id] =
            std::min(since_product_[id], since_product_[operand.node] + 1);
        computed += constant[operand.node] ? 0 : 1;
      }
      constant[id] = computed == 0 && !node.Is<Parameter>();
      if (node.Is<MatMul>()) {
        int& since = since_product_[id];
        since = computed == 2          ? 0
                : since <= kMixesHeads ? kMixesHeads
                                       : kMaxNodes;
        until_product_[id] = 0;
      }
    }
    for (size_t id = count; id-- > 0;) {
      for (const Value operand : region_.nodes[id].operands) {
        until_product_[operand.node] =
            std::min(until_product_[operand.node], until_product_[id] + 1);
      }
    }
  }

  int DegreeOf(int id) const {
    if (claimed_[id]) return 0;
    if (features_.maps.contains(id)) return 1;
    const Node& node = region_.nodes[id];
    int most = 0;
    int sum = 0;
    for (const Value operand : node.operands) {
      most = std::max(most, features_.degree[operand.node]);
      sum += features_.degree[operand.node];
    }
    if (most == 0) return 0;
    if (node.Is<MatMul>() || node.Is(Fn::kMul)) return std::min(sum, 2);
    const bool with_number =
        std::ranges::any_of(node.operands, [&](Value operand) {
          return UniformConstant(region_, operand).has_value();
        });
    const bool carries = Moves(node) || node.Is<Gather>() ||
                         node.Is<CumSum>() || IsProduct(node) ||
                         node.Is(Fn::kSelect) || node.Is(Fn::kDiv) ||
                         (node.Is<Elementwise>() && with_number);
    return carries ? most : 0;
  }

  // Degrees are measured late, as the result of a site has none.
  void MeasureDegreesTo(int last) {
    for (; measured_ <= last; ++measured_)
      features_.degree[measured_] = DegreeOf(measured_);
  }

  // The nodes after `start`, in order, up to and with those that `passes`
  // fails.
  std::set<int> Reach(int start,
                      const std::function<bool(const Node&)>& passes) const {
    std::set<int> reached = {start};
    for (const int id : reached) {
      if (id != start && !passes(region_.nodes[id])) continue;
      for (const int user : users_[id]) {
        if (reached.size() == kMaxReach) return reached;
        if (user != kReturned) reached.insert(user);
      }
    }
    return reached;
  }

  std::vector<int> Choose(
      const std::set<int>& ids,
      const std::function<bool(const Node&)>& wanted) const {
    std::vector<int> chosen;
    for (const int id : ids) {
      if (wanted(region_.nodes[id]) && chosen.size() < kMaxTries)
        chosen.push_back(id);
    }
    return chosen;
  }

  // Arm 1 never builds the skipped products, so nothing outside the site may
  // need them or what follows from them.
  Miss CheckPrivate(const Probe& probe) const {
    std::set<int> chain(probe.skipped.begin(), probe.skipped.end());
    for (const int id : probe.explorer.passed()) {
      if (std::ranges::any_of(region_.nodes[id].operands, [&](Value operand) {
            return chain.contains(operand.node);
          }))
        chain.insert(id);
    }
    for (const int id : chain) {
      if (id == probe.root) continue;
      const auto outsider = std::ranges::find_if(users_[id], [&](int user) {
        return !chain.contains(user) && user != probe.root;
      });
      std::string text = "this node's result is also used in another role";
      if (outsider != users_[id].end()) {
        text = *outsider == kReturned
                   ? "this node's result is also an output of the graph"
                   : "this node's result is also read by " +
                         Label(region_, *outsider);
      } else if (std::ranges::count(probe.arm.captured(), id, &Value::node) ==
                 0) {
        continue;
      }
      return probe.Stop(
          Reason::kIntermediateEscapes, id, text,
          "do not output or reuse the scores or the probabilities");
    }
    return std::nullopt;
  }

  Candidate Conclude(int anchor, Probe& probe,
                     const std::vector<Value>& results) {
    const std::set<int>& passed = probe.explorer.passed();
    absl::StatusOr<Site> site =
        MakeSite(region_, users_, region_.ResultsOf(probe.root),
                 {passed.begin(), passed.end()}, probe.arm, results);
    if (site.ok() && region_.nodes[probe.root].IsAttention()) {
      absl::StatusOr<Region> original = Decomposed(site->original);
      if (original.ok())
        site->original = *std::move(original);
      else
        site = original.status();
    }
    if (!site.ok()) {
      return {Label(region_, anchor), std::nullopt,
              probe.Stop(Reason::kLayout, anchor,
                         "arm 1 cannot be built: " + Message(site.status()),
                         "use fewer axes and a finite scale")};
    }
    for (const int id : site->interior) claimed_[id] = true;
    measured_ = std::min(measured_, probe.root);
    return {Label(region_, anchor), *std::move(site)};
  }

  // A reshape may split a variable or settle a size. That outdates what was
  // found before it, so the match is repeated until none does.
  Candidate Attempt(int anchor, int root, const Matcher& matcher) {
    IndexSpace space(graph_.symbols);
    while (true) {
      const int revision = space.revision();
      Probe probe(region_, claimed_, space, constants_, root);
      probe.arm.set_default_name(region_.nodes[anchor].name);
      Miss miss;
      if (claimed_[root]) {
        miss = probe.Stop(Reason::kIntermediateEscapes, root,
                          "this product already ends another site",
                          "give each softmax a product of its own");
      } else if (ElementCount(region_.nodes[root].types[0].shape) == 0) {
        miss = probe.Stop(Reason::kLayout, root, "this has no elements",
                          "remove it from the model");
      } else {
        miss = matcher(probe);
      }
      if (space.revision() != revision) continue;
      if (!miss) miss = CheckPrivate(probe);
      if (miss) return {Label(region_, anchor), std::nullopt, *std::move(miss)};
      return Conclude(anchor, probe,
                      {probe.arm.ReshapeTo(
                          probe.result, region_.nodes[root].types[0].shape)});
    }
  }

  // Keeps the better outcome, and tells whether it is a site.
  static bool Improve(std::optional<Candidate>& best, Candidate next) {
    if (!best || next.site || Supersedes(next.miss, best->miss))
      best = std::move(next);
    return best->site.has_value();
  }

  std::optional<Candidate> FromExponential(int anchor) {
    WeightsPath path{.anchor = anchor,
                     .reached = Reach(anchor, [](const Node& node) {
                       return Moves(node) || node.Is<Elementwise>();
                     })};
    const Matcher matcher = [&](Probe& probe) {
      SoftmaxMatch match(probe.f);
      const int revision = probe.space.revision();
      const Miss miss = MatchSoftmax(probe, path, match);
      return miss || probe.space.revision() != revision
                 ? miss
                 : WriteSoftmaxArm(probe, match);
    };
    const std::vector<int> products =
        Choose(path.reached, [&](const Node& node) {
          return IsProduct(node) && InnerExtent(region_, node) != 0;
        });
    std::optional<Candidate> best;
    for (const int product : products) {
      path.product = product;
      // The division may come after the product.
      std::set<int> later = Reach(product, [](const Node& node) {
        return Moves(node) || Scales(node);
      });
      std::vector<int> roots = Choose(later, Scales);
      roots.insert(roots.begin(), product);
      for (const int root : roots) {
        if (Improve(best, Attempt(anchor, root, matcher))) return best;
      }
    }
    if (since_product_[anchor] > kNearBefore ||
        until_product_[anchor] > kNearAfter)
      return std::nullopt;
    if (region_.nodes[anchor].Is<Softmax>())
      return best ? best : Unreached(anchor, path.reached);
    const auto is_sum = [&](int id) { return !region_.nodes[id].Is<MatMul>(); };
    const bool normalises = std::ranges::any_of(products, is_sum) &&
                            !std::ranges::all_of(products, is_sum);
    const bool maps_features = std::ranges::any_of(
        path.reached, [&](int id) { return features_.maps.contains(id); });
    return normalises && !maps_features ? best : std::nullopt;
  }

  Candidate Unreached(int anchor, const std::set<int>& reached) const {
    const int nearest = *std::ranges::min_element(
        reached, {}, [&](int id) { return until_product_[id]; });
    return {Label(region_, anchor),
            std::nullopt,
            {Reason::kNoContraction,
             fmt::format("the probabilities pass through {} before the values",
                         OpName(region_.nodes[nearest].op)),
             "multiply them by the values directly", Label(region_, nearest)}};
  }

  // `anchor` divides by a sum of products of feature maps. The quotient may be
  // the result, or a factor on the way to it.
  std::optional<Candidate> FromFeatureSum(int anchor) {
    const auto multiplies = [](const Node& node) {
      return Scales(node) || IsProduct(node);
    };
    const std::set<int> later = Reach(anchor, [&](const Node& node) {
      return Moves(node) || multiplies(node);
    });
    std::optional<Candidate> best;
    constexpr std::array kOrders = {OuterSum::kKeys, OuterSum::kFeatures};
    for (const int root : Choose(later, multiplies)) {
      MeasureDegreesTo(root);
      for (size_t order = 0; order < 4; ++order) {
        const Matcher matcher = [&](Probe& probe) {
          return MatchLinear(probe, features_, kOrders[order / 2],
                             kOrders[order % 2]);
        };
        if (Improve(best, Attempt(anchor, root, matcher))) return best;
      }
    }
    best->kind = AttentionKind::kLinear;
    return best;
  }

  // Arm 1 is the op itself, with its masks proved if it has any. Arm 0 is its
  // decomposition.
  Candidate FromAttention(int id) {
    const Node& node = region_.nodes[id];
    if (node.Is<Attention>()) {
      Candidate refined = Attempt(id, id, [](Probe& probe) {
        SoftmaxMatch match(probe.f);
        const int revision = probe.space.revision();
        return MatchAttentionOp(probe, match) &&
                       probe.space.revision() == revision
                   ? WriteSoftmaxArm(probe, match)
                   : Miss(Decision{});
      });
      if (refined.site) return refined;
    }
    IndexSpace space({});
    Probe probe(region_, claimed_, space, constants_, id);
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const Value operand : node.operands)
      operands.push_back(probe.arm.Capture(operand));
    return Conclude(id, probe,
                    probe.arm.AddNode({node.op, operands, node.name}));
  }

  const Graph& graph_;
  const Region& region_;
  std::vector<std::vector<int>> users_;
  std::vector<bool> claimed_;
  Features features_;
  int measured_ = 0;
  ConstantInspector constants_;
  std::vector<int> since_product_;
  std::vector<int> until_product_;
};

}  // namespace
}  // namespace graft::recognition

namespace graft {

std::vector<Candidate> FindCandidates(const Graph& graph) {
  return recognition::Recogniser(graph).Run();
}

}  // namespace graft

#include "graft/passes/recognition/recognise.h"

#include <algorithm>
#include <set>

#include "graft/ir/decompose.h"
#include "graft/ir/support/status.h"
#include "graft/passes/recognition/distances.h"
#include "graft/passes/recognition/feature_map.h"
#include "graft/passes/recognition/found.h"
#include "graft/passes/recognition/linear.h"
#include "graft/passes/recognition/recurrence.h"
#include "graft/passes/recognition/softmax_match.h"

namespace graft::recognition {
namespace {

// The most nodes that are followed forward from one anchor, and the most
// products and roots that are tried for it.
constexpr size_t kMaxReach = 96;
constexpr size_t kMaxTries = 4;
constexpr size_t kMaxRoots = 12;
// A miss is worth a remark if a product of two computed tensors is this near
// before it, and any product this near after it.
constexpr int kNearBefore = 96;
constexpr int kNearAfter = 12;

// It may list the softmaxes of the site.
using Matcher = std::function<Miss(Probe&, std::vector<int>& anchors)>;

// What came of an anchor.
struct Outcome {
  int anchor = 0;
  std::optional<Found> found;
  Decision miss;
  AttentionKind kind = AttentionKind::kSoftmax;
};

bool Moves(const Node& node) {
  return node.IsLayout() || node.Is<Cast>() || node.Is<Concat>();
}

bool Scales(const Node& node) { return node.Is(Fn::kMul) || node.Is(Fn::kDiv); }

bool Sums(const Node& node) { return node.Is(Fn::kAdd) || node.Is(Fn::kSub); }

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
                  std::vector<int>(region_.nodes.size())} {}

  std::vector<Candidate> Run() {
    // First, since the gates of a recurrence are exponentials and sigmoids too.
    for (int id = 0; id < std::ssize(region_.nodes); ++id) {
      if (!claimed_[id] && Sums(region_.nodes[id])) FromStateUpdate(id);
    }
    for (int id = 0; id < std::ssize(region_.nodes); ++id) {
      const Node& node = region_.nodes[id];
      if (claimed_[id]) continue;
      MeasureDegreesTo(id);
      if (node.Is<Softmax>() || node.Is(Fn::kExp)) {
        FromExponential(id);
      } else if (node.Is(Fn::kDiv) &&
                 features_.degree[node.operands[1].node] == 2) {
        FromFeatureSum(id);
      } else if (node.IsAttention()) {
        FromAttention(id);
      } else if (node.Is<Branch>() &&
                 FindAttention(node.regions[1]) != nullptr) {
        outcomes_.push_back({id, Found{SiteOfBranch(region_, id), {id}}});
      }
    }
    // Last, since a sigmoid may just as well gate the values of a softmax.
    for (int id = 0; id < std::ssize(region_.nodes); ++id) {
      const Node& node = region_.nodes[id];
      if (!claimed_[id] && (node.Is(Fn::kSigmoid) || node.Is(Fn::kTanh)))
        FromSigmoid(id);
    }
    std::vector<Found*> sites;
    for (Outcome& outcome : outcomes_) {
      if (outcome.found) sites.push_back(&*outcome.found);
    }
    maker_.FindOverlaps(sites);
    return Candidates();
  }

 private:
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

  std::vector<int> Choose(const std::set<int>& ids,
                          const std::function<bool(const Node&)>& wanted,
                          size_t most = kMaxTries) const {
    std::vector<int> chosen;
    for (const int id : ids) {
      if (wanted(region_.nodes[id]) && chosen.size() < most)
        chosen.push_back(id);
    }
    return chosen;
  }

  void Claim(const Found& found) {
    for (const int id : found.site.interior) claimed_[id] = true;
    served_.insert(found.anchors.begin(), found.anchors.end());
    served_.insert(found.shared.begin(), found.shared.end());
    measured_ = std::min(measured_, std::ranges::min(found.site.roots).node);
  }

  void Record(Outcome outcome) {
    if (outcome.found) Claim(*outcome.found);
    outcomes_.push_back(std::move(outcome));
  }

  // A reshape may split a variable or settle a size. That outdates what was
  // found before it, so the match is repeated until none does.
  Outcome Attempt(int anchor, int root, const Matcher& matcher) {
    IndexSpace space(graph_.symbols);
    while (true) {
      const int revision = space.revision();
      Probe probe(region_, claimed_, space, constants_, root);
      probe.arm.set_default_name(region_.nodes[anchor].name);
      const Shape& shape = region_.nodes[root].types[0].shape;
      Found found;
      Miss miss;
      if (claimed_[root] || served_.contains(root)) {
        miss = probe.Stop(Reason::kIntermediateEscapes, root,
                          "this product is already part of another site",
                          "give each softmax a product of its own");
      } else if (ElementCount(shape) == 0) {
        miss = probe.Stop(Reason::kLayout, root, "this has no elements",
                          "remove it from the model");
      } else {
        miss = matcher(probe, found.anchors);
      }
      if (space.revision() != revision) continue;
      if (found.anchors.empty()) found.anchors = {anchor};
      if (!miss) {
        miss = maker_.Make(probe, {probe.arm.ReshapeTo(probe.result, shape)},
                           anchor, found);
      }
      return miss ? Outcome{anchor, std::nullopt, *std::move(miss)}
                  : Outcome{anchor, std::move(found)};
    }
  }

  // Keeps the better outcome, and tells whether none could be better.
  static bool Improve(std::optional<Outcome>& best, Outcome next) {
    if (!best ||
        (next.found
             ? !best->found || next.found->outsiders < best->found->outsiders
             : !best->found && Supersedes(next.miss, best->miss)))
      best = std::move(next);
    return best->found && best->found->outsiders == 0;
  }

  // The root may come after the product, where the sum is divided or where
  // other parts are added. `name` is the node that arm 1 is named after.
  void TryRoots(const WeightsPath& path, int name,
                std::optional<Outcome>& best) {
    const Matcher matcher = [&](Probe& probe, std::vector<int>& anchors) {
      Mixture mixture;
      const int revision = probe.space.revision();
      Miss miss = MatchSoftmax(probe, path, mixture);
      if (miss || probe.space.revision() != revision) return miss;
      std::set<int> distinct;
      for (const SoftmaxParts& parts : mixture) distinct.insert(parts.anchor);
      anchors.assign(distinct.begin(), distinct.end());
      if (name == path.anchor)
        probe.arm.set_default_name(region_.nodes[anchors[0]].name);
      return WriteMixtureArm(probe, mixture);
    };
    if (Improve(best, Attempt(name, path.product, matcher))) return;
    const auto combines = [](const Node& node) {
      return Scales(node) || Sums(node);
    };
    const std::set<int> later = Reach(path.product, [&](const Node& node) {
      return Moves(node) || combines(node);
    });
    for (const int root : Choose(later, combines, kMaxRoots)) {
      const bool sums = Sums(region_.nodes[root]);
      if (sums && !best->found &&
          best->miss.reason != Reason::kIntermediateEscapes)
        continue;
      Outcome next = Attempt(name, root, matcher);
      if ((next.found || !sums) && Improve(best, std::move(next))) return;
    }
  }

  // Records a site for each product that has one. Products share a site unless
  // one needs the other's result. If there is none, gives the closest miss.
  std::optional<Outcome> FindSites(WeightsPath path,
                                   std::vector<int> products) {
    // An earlier sum may only normalise the weights of a later product.
    const auto sums = std::ranges::stable_partition(
        products, [&](int id) { return region_.nodes[id].Is<MatMul>(); });
    std::ranges::reverse(sums);
    std::optional<Outcome> closest;
    std::optional<size_t> first;
    for (const int product : products) {
      const bool served = served_.contains(path.anchor);
      if (served && claimed_[product]) continue;
      path.product = product;
      std::optional<Outcome> best;
      TryRoots(path, served ? product : path.anchor, best);
      if (!best->found) {
        Improve(closest, *std::move(best));
        continue;
      }
      std::vector<int>& anchors = best->found->anchors;
      std::erase_if(anchors, [&](int id) { return served_.contains(id); });
      if (Found* earlier = first ? &*outcomes_[*first].found : nullptr;
          earlier != nullptr && maker_.Merge(*earlier, *best->found)) {
        std::ranges::copy(anchors, std::back_inserter(earlier->anchors));
        Claim(*earlier);
        continue;
      }
      if (anchors.empty()) anchors = {product};
      first = outcomes_.size();
      Record(*std::move(best));
    }
    return first || served_.contains(path.anchor) ? std::nullopt : closest;
  }

  static bool Carries(const Node& node) {
    return Moves(node) || node.Is<Elementwise>() || node.Is<Gather>();
  }
  bool IsNonEmptyProduct(const Node& node) const {
    return IsProduct(node) && InnerExtent(region_, node) != 0;
  }

  void FromExponential(int anchor) {
    const WeightsPath path{.anchor = anchor, .reached = Reach(anchor, Carries)};
    const std::vector<int> products = Choose(
        path.reached, [&](const Node& node) { return IsNonEmptyProduct(node); },
        kMaxRoots);
    const std::optional<Outcome> miss = FindSites(path, products);
    if (distances_.since_product[anchor] > kNearBefore ||
        distances_.until_product[anchor] > kNearAfter)
      return;
    if (region_.nodes[anchor].Is<Softmax>() && products.empty())
      Record(Unreached(anchor, path.reached));
    const auto is_sum = [&](int id) { return !region_.nodes[id].Is<MatMul>(); };
    const bool normalises = std::ranges::any_of(products, is_sum) &&
                            !std::ranges::all_of(products, is_sum);
    const bool maps_features = std::ranges::any_of(
        path.reached, [&](int id) { return features_.maps.contains(id); });
    if (miss &&
        (region_.nodes[anchor].Is<Softmax>() || (normalises && !maps_features)))
      Record(*miss);
  }

  // Most sigmoids are in layers of weights, and those get no remark.
  void FromSigmoid(int anchor) {
    const WeightsPath path{.anchor = anchor,
                           .reached = Reach(anchor, [](const Node& node) {
                             return Carries(node) && !node.Is(Fn::kExp) &&
                                    !node.Is(Fn::kSigmoid);
                           })};
    std::vector<int> products = Choose(path.reached, [&](const Node& node) {
      return IsNonEmptyProduct(node) &&
             std::ranges::none_of(node.operands, [&](Value x) {
               return distances_.constant[x.node];
             });
    });
    std::erase_if(products, [&](int id) { return claimed_[id]; });
    const std::optional<Outcome> miss = FindSites(path, products);
    if (miss && distances_.since_product[anchor] <= kNearAfter &&
        (miss->miss.reason == Reason::kIntermediateEscapes ||
         miss->miss.reason == Reason::kScoreFunction))
      Record(*miss);
  }

  Outcome Unreached(int anchor, const std::set<int>& reached) const {
    const int nearest = *std::ranges::min_element(
        reached, {}, [&](int id) { return distances_.until_product[id]; });
    return {anchor,
            std::nullopt,
            {Reason::kNoContraction,
             fmt::format("the probabilities pass through {} before the values",
                         OpName(region_.nodes[nearest].op)),
             "multiply them by the values directly", Label(region_, nearest)}};
  }

  // `anchor` divides by a sum of products of feature maps. The quotient may be
  // the result, or a factor on the way to it.
  void FromFeatureSum(int anchor) {
    const auto multiplies = [](const Node& node) {
      return Scales(node) || IsProduct(node);
    };
    const std::vector<int> roots = Choose(
        Reach(
            anchor,
            [&](const Node& node) { return Moves(node) || multiplies(node); }),
        multiplies);
    std::optional<Outcome> best;
    constexpr std::array kOrders = {OuterSum::kKeys, OuterSum::kFeatures};
    for (size_t i = 0; i < 4 * roots.size(); ++i) {
      MeasureDegreesTo(roots[i / 4]);
      const Matcher matcher = [&](Probe& probe, std::vector<int>&) {
        return MatchLinear(probe, features_, kOrders[i / 2 % 2],
                           kOrders[i % 2]);
      };
      if (Improve(best, Attempt(anchor, roots[i / 4], matcher))) break;
    }
    best->kind = AttentionKind::kLinear;
    Record(*std::move(best));
  }

  // An input, or the state that an earlier site gives, which reaches `sum`
  // linearly within so many ops.
  Value StateBehind(Value sum, const Dim& count, int steps) const {
    const Node& node = region_.node(sum);
    if (ElementCount(region_.type(sum).shape) != count) return {};
    if (node.Is<Parameter>() || states_.contains(sum.node)) return sum;
    if (steps == 0 || claimed_[sum.node] ||
        !(Moves(node) || Scales(node) || Sums(node) || node.Is<MatMul>()))
      return {};
    for (const Value operand : node.operands) {
      const Value state = StateBehind(operand, count, steps - 1);
      if (state.valid()) return state;
    }
    return {};
  }

  void FromStateUpdate(int id) {
    constexpr int kMostSteps = 6;
    const Type& type = region_.nodes[id].types[0];
    if (type.rank() < 2 || !IsArithmeticFloat(type.dtype)) return;
    StateUpdate update{StateBehind({id}, ElementCount(type.shape), kMostSteps),
                       id};
    if (!update.state.valid()) return;
    std::optional<Outcome> best;
    for (const int root :
         Choose(Reach(id, [](const Node& x) { return Moves(x) || Scales(x); }),
                [&](const Node& x) { return IsNonEmptyProduct(x); })) {
      update.dependent = {update.state.node};
      for (const int earlier : update.dependent) {
        for (const int user : users_[earlier]) {
          if (user > earlier && user < root) update.dependent.insert(user);
        }
      }
      Improve(best, Attempt(id, root, [&](Probe& probe, std::vector<int>&) {
                return MatchRecurrence(probe, update);
              }));
      if (best->found) break;
    }
    if (!best || (!best->found && best->miss.reason == Reason::kNoContraction))
      return;
    if (best->found) states_.insert(id);
    best->kind = AttentionKind::kRecurrent;
    Record(*std::move(best));
  }

  // Arm 1 is the op itself, with its masks proved if it has any. Arm 0 is its
  // decomposition.
  void FromAttention(int id) {
    const Node& node = region_.nodes[id];
    Outcome outcome{id};
    if (node.Is<Attention>()) {
      outcome = Attempt(id, id, [](Probe& probe, std::vector<int>&) {
        SoftmaxMatch match(probe.f);
        const int revision = probe.space.revision();
        return MatchAttentionOp(probe, match) &&
                       probe.space.revision() == revision
                   ? WriteSoftmaxArm(probe, match)
                   : Miss(Decision{});
      });
    }
    if (!outcome.found) outcome = AsItIs(id);
    if (outcome.found) {
      Region& original = outcome.found->site.original;
      if (absl::StatusOr<Region> parts = Decomposed(original); parts.ok()) {
        original = *std::move(parts);
      } else {
        outcome = {id,
                   std::nullopt,
                   {Reason::kLayout,
                    "arm 0 cannot be built: " + Message(parts.status()),
                    "use fewer axes", Label(region_, id)}};
      }
    }
    Record(std::move(outcome));
  }

  Outcome AsItIs(int id) {
    const Node& node = region_.nodes[id];
    IndexSpace space(graph_.symbols);
    Probe probe(region_, claimed_, space, constants_, id);
    std::vector<Value> operands = node.operands;
    for (Value& operand : operands) operand = probe.arm.Capture(operand);
    Found found{.anchors = {id}};
    const Miss miss = maker_.Make(
        probe, probe.arm.AddNode({node.op, operands, node.name}), id, found);
    return miss ? Outcome{id, std::nullopt, *miss} : Outcome{id, found};
  }

  // One for each softmax, in graph order.
  std::vector<Candidate> Candidates() {
    std::multimap<int, Candidate> by_anchor;
    for (Outcome& outcome : outcomes_) {
      const std::vector<int> anchors =
          outcome.found ? outcome.found->anchors : std::vector{outcome.anchor};
      std::optional<Site> site;
      if (outcome.found) site = std::move(outcome.found->site);
      std::vector<std::string> names;
      names.reserve(anchors.size());
      for (const int id : anchors) names.push_back(Label(region_, id));
      if (site && names.size() > 1) site->names = names;
      if (site && !site->names.empty()) names = site->names;
      for (size_t i = 0; i < names.size(); ++i) {
        by_anchor.emplace(
            anchors[std::min(i, anchors.size() - 1)],
            Candidate{names[i], site, outcome.miss, outcome.kind});
      }
    }
    std::vector<Candidate> candidates;
    for (auto& [id, candidate] : by_anchor)
      candidates.push_back(std::move(candidate));
    return candidates;
  }

  const Graph& graph_;
  const Region& region_;
  std::vector<std::vector<int>> users_;
  std::vector<bool> claimed_;
  Features features_;
  int measured_ = 0;
  ConstantInspector constants_;
  Distances distances_{region_};
  SiteMaker maker_{region_, users_};
  std::vector<Outcome> outcomes_;
  std::set<int> states_;  // That recurrences give.
  std::set<int> served_;  // The anchors of sites, and their shared nodes.
};

}  // namespace
}  // namespace graft::recognition

namespace graft {

std::vector<Candidate> FindCandidates(const Graph& graph) {
  return recognition::Recogniser(graph).Run();
}

}  // namespace graft

// Runs the nodes around an exponential three times: for a negative x, for zero
// and for a positive x. Each time, a value is a + b * x + c * exp(x).
#include "graft/passes/recognition/feature_map.h"

#include <array>
#include <cmath>
#include <optional>
#include <set>

#include "graft/passes/recognition/explorer.h"

namespace graft::recognition {
namespace {

// The most nodes that a spelling of the feature map may take.
constexpr int kMaxNodesInMap = 24;

struct Piece {
  double constant = 0;
  double linear = 0;
  double exponential = 0;

  bool is_constant() const { return linear == 0 && exponential == 0; }
  bool operator==(const Piece&) const = default;
  Piece Plus(const Piece& other, double weight) const {
    return {constant + weight * other.constant, linear + weight * other.linear,
            exponential + weight * other.exponential};
  }
};

using Known = std::optional<Piece>;

Piece Truth(bool holds) { return {holds ? 1.0 : 0.0}; }

class Evaluator {
 public:
  Evaluator(const Region& region, Value x, double sign)
      : region_(region), x_(x), sign_(sign) {}

  Known Of(Value value) {
    if (value == x_) return Piece{0, std::abs(sign_)};
    if (const std::optional<double> number = UniformConstant(region_, value))
      return std::isfinite(*number) ? Known(Piece{*number}) : std::nullopt;
    const Node& node = region_.node(value);
    const bool casts = IsPrecisionCast(region_, node) ||
                       (node.Is<Cast>() &&
                        region_.type(node.operands[0]).dtype == DType::kBool);
    if (value.node < x_.node || ++steps_ > 4 * kMaxNodesInMap)
      return std::nullopt;
    if (casts) return Of(node.operands[0]);
    if (!node.Is<Elementwise>()) return std::nullopt;
    const Known a = Of(node.operands[0]);
    if (!a) return std::nullopt;
    if (node.Is(Fn::kSelect))
      return Of(node.operands[a->constant != 0 ? 1 : 2]);
    const Known b = node.operands.size() > 1 ? Of(node.operands[1]) : a;
    return b ? Apply(node.As<Elementwise>()->fn, *a, *b) : std::nullopt;
  }

 private:
  std::optional<double> Sign(const Piece& a) const {
    if (a.is_constant()) return a.constant;
    if (a.constant == 0 && a.exponential == 0) return a.linear * sign_;
    if (a.linear == 0 && a.constant == -a.exponential)
      return a.exponential * sign_;
    return std::nullopt;
  }

  static Known Exponential(const Piece& a) {
    if (a == Piece{}) return Piece{1};
    return a == Piece{0, 1} ? Known(Piece{0, 0, 1}) : std::nullopt;
  }

  Known Apply(Fn fn, const Piece& a, const Piece& b) const {
    if (fn == Fn::kExp) return Exponential(a);
    if (fn == Fn::kExpm1)
      return Exponential(a) ? Known(Exponential(a)->Plus({1}, -1))
                            : std::nullopt;
    if (fn == Fn::kNeg) return Piece{}.Plus(a, -1);
    if (fn == Fn::kNot) return Truth(a.constant == 0);
    if (fn == Fn::kAdd || fn == Fn::kSub)
      return a.Plus(b, fn == Fn::kAdd ? 1 : -1);
    if (fn == Fn::kMul && b.is_constant()) return Piece{}.Plus(a, b.constant);
    if (fn == Fn::kMul && a.is_constant()) return Piece{}.Plus(b, a.constant);
    const std::optional<double> order = Sign(a.Plus(b, -1));
    if (!order) return std::nullopt;
    if (fn == Fn::kMin || fn == Fn::kMax)
      return (*order < 0) == (fn == Fn::kMin) ? a : b;
    if (fn == Fn::kLt || fn == Fn::kGe)
      return Truth((*order < 0) == (fn == Fn::kLt));
    if (fn == Fn::kGt || fn == Fn::kLe)
      return Truth((*order > 0) == (fn == Fn::kGt));
    return std::nullopt;
  }

  const Region& region_;
  Value x_;
  double sign_;
  int steps_ = 0;
};

bool IsFeatureMap(const Region& region, Value x, Value y) {
  return region.type(x).shape == region.type(y).shape &&
         Evaluator(region, x, -1).Of(y) == Piece{0, 0, 1} &&
         Evaluator(region, x, 0).Of(y) == Piece{1} &&
         Evaluator(region, x, 1).Of(y) == Piece{1, 1};
}

// What the exponential is of, behind a min(x, 0).
Value Argument(const Region& region, const Node& exponential) {
  const Value x = exponential.operands[0];
  const Node& clamp = region.node(x);
  for (size_t side = 0; side < 2 && clamp.Is(Fn::kMin); ++side) {
    if (UniformConstant(region, clamp.operands[side]) == 0.0)
      return clamp.operands[1 - side];
  }
  return x;
}

}  // namespace

std::map<int, Value> FindFeatureMaps(
    const Region& region, const std::vector<std::vector<int>>& users) {
  std::map<int, Value> maps;
  for (int id = 0; id < std::ssize(region.nodes); ++id) {
    if (!region.nodes[id].Is(Fn::kExp) && !region.nodes[id].Is(Fn::kExpm1))
      continue;
    const Value x = Argument(region, region.nodes[id]);
    std::set<int> pending = {id};
    for (int step = 0; step < kMaxNodesInMap && !pending.empty(); ++step) {
      const int at = pending.extract(pending.begin()).value();
      if (IsFeatureMap(region, x, {at})) {
        maps[at] = x;
        continue;
      }
      for (const int user : users[at]) {
        if (user != kReturned && std::ssize(pending) < kMaxNodesInMap &&
            (region.nodes[user].Is<Elementwise>() ||
             region.nodes[user].Is<Cast>()))
          pending.insert(user);
      }
    }
  }
  return maps;
}

}  // namespace graft::recognition

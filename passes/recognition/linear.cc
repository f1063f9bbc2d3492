// Opens every product, sum and running sum between the feature maps and the
// root. What is left is one summand for each key and feature, so the state
// form, the masked quadratic form and the cumulative form all look alike.
#include "graft/passes/recognition/linear.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/passes/recognition/arm_writer.h"
#include "graft/passes/recognition/factors.h"

namespace graft::recognition {
namespace {

constexpr int kMaxLinearSteps = 64;

// The factors of one summand.
struct Monomial {
  double gain = 1;
  std::vector<Element> mapped;  // What the feature maps are of.
  std::vector<Element> plain;
  std::vector<Element> divisors;
  std::vector<Expr> masks;
  std::vector<Vars> sums;  // Their variables, the outer sum's first.
};

class LinearMatcher {
 public:
  LinearMatcher(Probe& probe, const Features& features)
      : p_(probe), f_(probe.f), features_(features) {}

  Miss Run(OuterSum numerator, OuterSum denominator) {
    Monomial above;
    if (Miss miss = Expand(p_.AtRoot(operands_.result), {}, above)) return miss;
    if (above.sums.size() != 2 || above.mapped.size() != 2 ||
        above.plain.empty() || above.divisors.size() != 1)
      return NotLinear(p_.root);
    if (above.plain.size() > 1) {
      return p_.Stop(
          Reason::kScoreFunction, p_.root,
          "a tensor other than the values multiplies the feature maps",
          "mask with booleans, or apply the factor to the values");
    }
    operands_.keys = above.sums[numerator == OuterSum::kKeys ? 0 : 1];
    operands_.features = above.sums[numerator == OuterSum::kKeys ? 1 : 0];
    if (Miss miss = ReadOperands(above)) return miss;
    if (Miss miss = ReadDenominator(above, denominator)) return miss;
    return Write(f_.All(above.masks));
  }

 private:
  Decision NotLinear(int id) const {
    return p_.Stop(
        Reason::kNoContraction, id,
        fmt::format("this {} is no part of f(q) f(k)^T v / f(q) f(k)^T",
                    OpName(p_.region.nodes[id].op)),
        "keep only products, sums, masks and layout ops between the "
        "feature maps and the division");
  }

  void AddMask(Expr mask, Monomial& out) {
    for (const Expr condition : f_.Conjuncts(mask))
      out.masks.push_back(condition);
  }

  void AddPlain(const Element& element, Monomial& out) {
    const Factors factors = Factorise(f_, p_.lifter.Lift(element));
    if (!factors.above.empty() || !factors.below.empty()) {
      out.plain.push_back(element);
      return;
    }
    out.gain *= factors.gain;
    for (const Expr mask : factors.masks) AddMask(mask, out);
  }

  // `given` holds the variables for the sums, if they are not to be new ones.
  Miss ExpandSum(const Element& element, const std::vector<Vars>& given,
                 Monomial& out) {
    const int id = element.value.node;
    const Node& node = p_.region.nodes[id];
    const Dim& extent = InnerExtent(p_.region, node);
    if (out.sums.size() == 2 || extent == 0) return NotLinear(id);
    const Vars vars = given.empty() ? p_.InnerAxis(id) : given[out.sums.size()];
    if (!p_.RunsOver(node, p_.space.Extent(vars))) return NotLinear(id);
    out.sums.push_back(vars);
    p_.skipped.push_back(id);
    const Affine inner = p_.space.Position(vars);
    if (const auto* running = node.As<CumSum>())
      AddMask(f_.Test(element.index[running->axis] - inner), out);
    for (const Element& factor : p_.explorer.Open(element, inner)) {
      if (Miss miss = Expand(factor, given, out)) return miss;
    }
    return std::nullopt;
  }

  Miss Expand(const Element& element, const std::vector<Vars>& given,
              Monomial& out) {
    const int id = element.value.node;
    const Node& node = p_.region.nodes[id];
    const auto operand = [&](size_t i) {
      return p_.explorer.Operand(element, i);
    };
    if (const auto map = features_.maps.find(id); map != features_.maps.end()) {
      p_.explorer.PassBetween(map->second, element.value);
      out.mapped.push_back({map->second, element.index});
      return std::nullopt;
    }
    if (id != p_.root && features_.degree[id] == 0) {
      AddPlain(element, out);
      return std::nullopt;
    }
    if (++steps_ > kMaxLinearSteps || !p_.explorer.IsOpen(element))
      return NotLinear(id);
    if (const std::optional<Element> behind = p_.explorer.Behind(element))
      return Expand(*behind, given, out);
    if (IsPrecisionCast(p_.region, node)) return Expand(operand(0), given, out);
    if (IsProduct(node) || node.Is<CumSum>())
      return ExpandSum(element, given, out);
    if (node.Is(Fn::kMul)) {
      const Miss miss = Expand(operand(0), given, out);
      return miss ? miss : Expand(operand(1), given, out);
    }
    if (node.Is(Fn::kDiv)) {
      const std::optional<double> number =
          UniformConstant(p_.region, node.operands[1]);
      if (number) out.gain /= *number;
      if (!number) out.divisors.push_back(operand(1));
      return Expand(operand(0), given, out);
    }
    for (size_t kept = 1; kept < 3 && node.Is(Fn::kSelect); ++kept) {
      if (f_.AsNumber(p_.lifter.Lift(operand(3 - kept))) != 0.0) continue;
      const Expr condition = p_.lifter.Lift(operand(0));
      AddMask(kept == 1 ? condition : f_.Not(condition), out);
      return Expand(operand(kept), given, out);
    }
    return node.IsLayout() ? p_.MixedAxes(id) : NotLinear(id);
  }

  Miss ReadOperands(const Monomial& above) {
    const VarSet keys = SetOf(operands_.keys);
    std::vector<Source> sources;
    for (const Element& element :
         {above.mapped[0], above.mapped[1], above.plain[0]}) {
      const std::optional<Source> source =
          p_.explorer.Trace(element, Scales::kStop);
      if (!source) return p_.MixedAxes(element.value.node);
      sources.push_back(*source);
    }
    operands_.value = sources[2];
    const size_t query =
        operands_.QuerySide(sources[0].vars(), sources[1].vars());
    operands_.query = sources[query];
    operands_.key = sources[1 - query];
    const VarSet features = SetOf(operands_.features);
    if ((operands_.query.vars() & keys) != 0 ||
        ((operands_.value.vars() | f_[f_.All(above.masks)].vars) & features) !=
            0 ||
        (above.divisors[0].vars() & (keys | features)) != 0)
      return NotLinear(p_.root);
    const Vars own = Among(Flatten(operands_.result),
                           operands_.query.vars() & ~operands_.key.vars() &
                               ~operands_.value.vars());
    // Without a causal mask, queries and the heads of a group are alike.
    const auto longest = std::ranges::max_element(own, {}, [&](Var var) {
      return p_.space.Bounds(p_.space.Position({var})).max;
    });
    if (!own.empty()) operands_.rows = {*longest};
    operands_.product_type = p_.region.nodes[p_.skipped[0]].types[0].dtype;
    return std::nullopt;
  }

  // Behind layout ops, casts and the addition of epsilon.
  Element BehindEpsilon(Element at) {
    for (int step = 0; step < kMaxLinearSteps; ++step) {
      const Node& node = p_.explorer.node(at);
      std::optional<Element> next = p_.explorer.Behind(at);
      if (!next && IsPrecisionCast(p_.region, node))
        next = p_.explorer.Operand(at, 0);
      for (size_t side = 0; side < 2 && !next && node.Is(Fn::kAdd); ++side) {
        if (const auto number =
                UniformConstant(p_.region, node.operands[side])) {
          op_.epsilon += *number;
          next = p_.explorer.Operand(at, 1 - side);
        }
      }
      if (!next) break;
      at = *std::move(next);
    }
    return at;
  }

  Miss ReadDenominator(const Monomial& above, OuterSum outer) {
    const Element total = BehindEpsilon(above.divisors[0]);
    std::vector<Vars> sums = {operands_.keys, operands_.features};
    if (outer == OuterSum::kFeatures) std::swap(sums[0], sums[1]);
    Monomial below;
    const bool expanded = !Expand(total, sums, below);
    op_.epsilon /= below.gain;
    gain_ = above.gain / below.gain;
    if (expanded && below.sums.size() == 2 && below.plain.empty() &&
        below.divisors.empty() &&
        std::ranges::is_permutation(above.mapped, below.mapped) &&
        std::set(above.masks.begin(), above.masks.end()) ==
            std::set(below.masks.begin(), below.masks.end()) &&
        std::isfinite(gain_) && std::isfinite(op_.epsilon) && op_.epsilon >= 0)
      return std::nullopt;
    return p_.Stop(Reason::kNormalisation, total.value.node,
                   "the denominator is not the sum of the numerator's weights",
                   "sum f(q) f(k)^T under the same mask, and add a constant "
                   "rather than clamp");
  }

  // The feature map of -inf is zero, so that hides a query or a key.
  Value Hide(ArmWriter& writer, Value x, const std::vector<Expr>& conditions,
             const Axes& axes) {
    if (conditions.empty()) return x;
    return p_.arm.Apply(Fn::kSelect,
                        {writer.Thin(f_.All(conditions), axes), x,
                         p_.arm.Scalar(writer.dtype(), -kInfinity)});
  }

  Miss Write(Expr mask) {
    const VarSet keys = SetOf(operands_.keys);
    const Roles roles = AssignRoles(p_, operands_, {mask});
    const VarSet with_keys =
        SetOf(Flatten({roles.batch, roles.kv_heads, roles.keys}));
    std::vector<Expr> on_queries;
    std::vector<Expr> on_keys;
    std::vector<Expr> on_pairs;
    for (const Expr condition : f_.Conjuncts(mask)) {
      const VarSet vars = f_[condition].vars;
      ((vars & keys) == 0         ? on_queries
       : (vars & ~with_keys) == 0 ? on_keys
                                  : on_pairs)
          .push_back(condition);
    }
    const KeyBand band = FindKeyBand(f_, p_.space, roles.positions(), on_pairs);
    const Dim all = p_.space.Extent(roles.keys);
    const Dim live =
        band.upper ? *band.upper + p_.space.Extent(roles.queries) : all;
    if (band.lower || !band.rest.empty() || !p_.space.Within({live}, all + 1)) {
      return p_.Stop(Reason::kScoreFunction, p_.skipped[0],
                     "linear attention has a mask that is not causal",
                     "use a causal mask, and masks on whole queries or keys");
    }
    ArmWriter writer(p_, operands_, roles);
    ArmBuilder& b = p_.arm;
    std::vector<Value> operands = {
        Hide(writer, writer.Query(), on_queries,
             {roles.batch, roles.heads, roles.queries, {}}),
        Hide(writer, writer.Key(), on_keys,
             {roles.batch, roles.kv_heads, roles.keys, {}}),
        writer.Values()};
    for (size_t i = 1; i < 3 && live != all; ++i)
      operands[i] = b.Add(Slice{2, 0, live}, {operands[i]});
    op_.causal = band.upper.has_value();
    op_.head_order = roles.head_order;
    Value output = b.Add(op_, operands);
    if (gain_ != 1)
      output = b.Apply(Fn::kMul, b.CastTo(output, AtLeastF32(writer.dtype())),
                       gain_);
    p_.result = b.CastTo(writer.Result(output),
                         p_.region.nodes[p_.root].types[0].dtype);
    return std::nullopt;
  }

  Probe& p_;
  Formula& f_;
  const Features& features_;
  Operands operands_;
  LinearAttention op_;
  double gain_ = 1;
  int steps_ = 0;
};

}  // namespace

Miss MatchLinear(Probe& probe, const Features& features, OuterSum numerator,
                 OuterSum denominator) {
  return LinearMatcher(probe, features).Run(numerator, denominator);
}

}  // namespace graft::recognition

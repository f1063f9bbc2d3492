#include "graft/passes/recognition/denominator.h"

namespace graft::recognition {

bool IsSoftmaxRead(const Probe& p, Expr x) {
  const Node* node = p.ReadNode(x);
  return node != nullptr && node->Is<Softmax>();
}

Factors OpenSum(Probe& p, Expr sum, const Affine& place) {
  Factors summed;
  for (const Element& factor : p.explorer.Open(*p.f.AsElement(sum), place))
    summed.Include(p.f, p.lifter.Lift(factor));
  for (const Guard& guard : summed.guards) summed.masks.push_back(guard.keep);
  return summed;
}

std::optional<Expr> ExponentOf(const Formula& f, const Factors& summed) {
  if (summed.above.size() != 1 || !f[summed.above[0]].Is(Fn::kExp) ||
      !summed.below.empty() || summed.gain != 1)
    return std::nullopt;
  return f[summed.above[0]].of[0];
}

Expr Unshifted(Formula& f, Expr logit, std::optional<Expr> shift) {
  if (!shift) return logit;
  const Term& term = f[f.Bare(logit)];
  return term.Is(Fn::kSub) && f.Bare(term.of[1]) == *shift
             ? term.of[0]
             : f.Apply(Fn::kAdd, {logit, f.CastTo(*shift, f[logit].type)});
}

std::optional<Expr> LogitAt(Probe& probe, const Denominator& denominator,
                            const Segment& segment, const Affine& place) {
  Formula& f = probe.f;
  if (IsSoftmaxRead(probe, segment.read))
    return Unshifted(f, probe.LiftInside(segment.read, place),
                     denominator.shift);
  const Factors summed = OpenSum(probe, segment.read, place);
  const std::optional<Expr> exponent = ExponentOf(f, summed);
  if (!exponent) return std::nullopt;
  return f.Where(f.All(summed.masks),
                 Unshifted(f, *exponent, denominator.shift), -kInfinity);
}

}  // namespace graft::recognition

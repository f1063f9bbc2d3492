#include "graft/backends/calls/program_bounds.h"

#include <algorithm>
#include <cmath>

namespace graft::attention {
namespace {

// A fill may be subtracted, so either sign counts.
bool IsFill(double value) { return std::abs(value) > -kUnderflow; }

template <class Test>
bool AnyFloatConstant(const Call& call, Test test) {
  return std::ranges::any_of(call.program, [&](const ScoreTerm& term) {
    return term.kind == TermKind::kConstant && IsFloat(term.type) &&
           test(ValueOf(term));
  });
}

}  // namespace

bounds::Type BoundsType(DType dtype) {
  if (IsFloat(dtype)) return bounds::kF32;
  if (dtype == DType::kBool) return bounds::kBool;
  return dtype == DType::kI32 ? bounds::kI32 : bounds::kI64;
}

bounds::Operation BoundsOperation(const ScoreTerm& term) {
  constexpr auto kKnown = std::to_array<std::pair<Fn, bounds::Operation>>(
      {{Fn::kNeg, bounds::kNeg}, {Fn::kAbs, bounds::kAbs},
       {Fn::kNot, bounds::kNot}, {Fn::kAdd, bounds::kAdd},
       {Fn::kSub, bounds::kSub}, {Fn::kMul, bounds::kMul},
       {Fn::kDiv, bounds::kDiv}, {Fn::kRem, bounds::kRem},
       {Fn::kMin, bounds::kMin}, {Fn::kMax, bounds::kMax},
       {Fn::kEq, bounds::kEq},   {Fn::kNe, bounds::kNe},
       {Fn::kLt, bounds::kLt},   {Fn::kLe, bounds::kLe},
       {Fn::kGt, bounds::kGt},   {Fn::kGe, bounds::kGe},
       {Fn::kAnd, bounds::kAnd}, {Fn::kOr, bounds::kOr},
       {Fn::kXor, bounds::kNe},  {Fn::kSelect, bounds::kSelect}});
  if (term.kind == TermKind::kCast) return bounds::kCast;
  for (const auto& [fn, operation] : kKnown) {
    if (fn == term.fn) return operation;
  }
  return bounds::kUnknown;
}

double ValueOf(const ScoreTerm& constant) {
  return IsFloat(constant.type) ? static_cast<float>(constant.value)
                                : std::trunc(constant.value);
}

std::optional<DType> ScoreTensorType(const Call& call, int tensor) {
  if (tensor < std::ssize(call.side_dtypes)) return call.side_dtypes[tensor];
  if (tensor < kSides || ScoreTensor(call.params, tensor).data == nullptr)
    return std::nullopt;
  return tensor == kBiasTensor ? call.bias_dtype : DType::kBool;
}

bool MayHideTiles(const Call& call) {
  // A survey measures whole keys.
  if (call.params.latent) return false;
  return MayHideFinitely(call) || AnyFloatConstant(call, IsFill) ||
         (IsWorthASurvey(call.params.mask) && IsFill(call.params.mask_fill));
}

bool MayHideFinitely(const Call& call) {
  const Params& p = call.params;
  const auto is_finite_fill = [](double x) {
    return IsFill(x) && std::isfinite(x);
  };
  // A table that is looked up holds a bias by distance, not a mask.
  const auto may_hold_fills = [&](const ScoreTerm& term) {
    return term.kind == TermKind::kSide && IsFloat(term.type) &&
           term.of.empty() && IsWorthASurvey(p.sides[term.side].at);
  };
  return IsWorthASurvey(p.bias) || AnyFloatConstant(call, is_finite_fill) ||
         (IsWorthASurvey(p.mask) && is_finite_fill(p.mask_fill)) ||
         std::ranges::any_of(call.program, may_hold_fills);
}

}  // namespace graft::attention

#include <cmath>

#include "graft/passes/recognition/match.h"

namespace graft {
namespace {

// The factors of each axis of the `attention` op.
struct Roles {
  Factors batch;
  Factors kv_heads;
  Factors heads;  // The KV heads, then the group.
  Factors queries;
};

// A factor of the scores that keys or values depend on tells attention problems
// apart. The others share a KV head: as queries, or as the heads of a group.
Roles AssignRoles(const Match& match) {
  const FactorTable& table = match.factors;
  const Factors keys = table.Leaves(match.keys);
  const Factors rows = table.Leaves(match.rows);
  const Factors in_key = table.Leaves(match.key.origin.map);
  const Factors in_value = table.Leaves(match.value.origin.map);
  const Factors all = table.Leaves(match.scores);
  Roles roles;
  Factors group;
  for (const Factor factor : all) {
    if (Contains(keys, factor)) continue;
    if (Contains(in_key, factor) || Contains(in_value, factor)) {
      roles.batch.push_back(factor);
    } else {
      (Contains(rows, factor) ? roles.queries : group).push_back(factor);
    }
  }
  // Kernels treat batch and KV head alike, so this choice only names them.
  if (!roles.batch.empty() &&
      (match.scores[0].empty() || roles.batch.back() != all[0])) {
    roles.kv_heads = {roles.batch.back()};
    roles.batch.pop_back();
  }
  roles.heads = roles.kv_heads;
  roles.heads.insert(roles.heads.end(), group.begin(), group.end());
  return roles;
}

DType KernelType(const Region& region, const Match& match) {
  const DType result = region.type(match.result.value).dtype;
  const auto is_result_type = [&](const Source& source) {
    return region.type(source.origin.value).dtype == result;
  };
  if (match.score_dtype == result ||
      (is_result_type(match.query) && is_result_type(match.key)))
    return result;
  return DType::kF32;
}

// Combines side tensors with `fn`, as one operand that broadcasts to `scores`.
Value Combine(const Region& region, Match& match, ArmBuilder& arm,
              const std::vector<SideTensor>& sides, const IndexMap& scores,
              Fn fn) {
  Value combined;
  for (const SideTensor& side : sides) {
    const Mapped source =
        TraceSource(region, match.factors, side.operand, Scales::kStop).origin;
    const Factors present = match.factors.Leaves(source.map);
    IndexMap target = scores;
    for (Factors& axis : target) {
      const Factors leaves = match.factors.Leaves(axis);
      if (std::none_of(leaves.begin(), leaves.end(), [&](Factor factor) {
            return Contains(present, factor);
          }))
        axis.clear();
    }
    Value value = match.factors.Arrange(arm, arm.Capture(source.value),
                                        source.map, target);
    if (side.negated)
      value = arm.Apply(fn == Fn::kAnd ? Fn::kNot : Fn::kNeg, {value});
    if (sides.size() > 1 && IsHalf(arm.type(value).dtype))
      value = arm.CastTo(value, DType::kF32);
    combined = combined.valid() ? arm.Apply(fn, {combined, value}) : value;
  }
  return combined;
}

}  // namespace

Value BuildFusedArm(const Region& region, Match& match, ArmBuilder& arm) {
  const Roles roles = AssignRoles(match);
  const DType dtype = KernelType(region, match);
  const auto operand = [&](const Source& source, const IndexMap& target) {
    const Value value = arm.CastTo(arm.Capture(source.origin.value), dtype);
    return match.factors.Arrange(arm, value, source.origin.map, target);
  };
  std::vector<Value> operands = {
      operand(match.query,
              {roles.batch, roles.heads, roles.queries, match.features}),
      operand(match.key,
              {roles.batch, roles.kv_heads, match.keys, match.features}),
      operand(match.value,
              {roles.batch, roles.kv_heads, match.keys, match.channels})};
  const ScoreFunction& function = match.function;
  // g * tanh(x) is a softcap of |g| on g * x.
  Attention op{.scale = function.scale * function.gain * match.query.scale *
                        match.key.scale,
               .softcap = function.has_tanh ? std::abs(function.gain) : 0,
               .mask_fill = function.mask_fill,
               .empty_row = match.empty_row};
  const IndexMap scores = {roles.batch, roles.heads, roles.queries, match.keys};
  if (!function.biases.empty()) {
    op.inputs.push_back(AttentionInput::kBias);
    operands.push_back(
        Combine(region, match, arm, function.biases, scores, Fn::kAdd));
  }
  if (!function.masks.empty()) {
    op.inputs.push_back(AttentionInput::kMask);
    operands.push_back(
        Combine(region, match, arm, function.masks, scores, Fn::kAnd));
  }
  const Value output =
      arm.CastTo(arm.Add(op, operands), region.type(match.result.value).dtype);
  return match.factors.Arrange(
      arm, output, {roles.batch, roles.heads, roles.queries, match.channels},
      match.result.map);
}

}  // namespace graft

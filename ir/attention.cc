#include "graft/ir/attention.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"

namespace graft {
namespace {

absl::Status CheckInput(AttentionInput input, const Type& type,
                        const Shape& scores, const Dim& kv_heads) {
  const auto require = [&](bool holds, const std::string& wanted) {
    return holds ? absl::OkStatus()
                 : InvalidArgument("{} is {}, not {}", Name(input),
                                   type.ToString(), wanted);
  };
  const absl::StatusOr<Shape> joint = BroadcastShapes(type.shape, scores);
  const bool fits = type.rank() == 4 && joint.ok() && *joint == scores;
  const std::string fitting =
      " of rank 4 that broadcasts to " + ToString(scores);
  const Type per_head{DType::kF32, {scores[1]}};
  switch (input) {
    case AttentionInput::kBias:
      return require(fits && IsFloat(type.dtype), "a float" + fitting);
    case AttentionInput::kMask:
      return require(fits && type.dtype == DType::kBool, "a bool" + fitting);
    case AttentionInput::kKeyLength:
      return require((type.dtype == DType::kI32 || type.dtype == DType::kI64) &&
                         (type.rank() == 0 || type.shape == Shape{scores[0]}),
                     "i32 or i64 of shape [] or " + ToString({scores[0]}));
    case AttentionInput::kSide:
      return require(type.rank() == 4, "of rank 4");
    case AttentionInput::kKeyList:
      return require((type.dtype == DType::kI32 || type.dtype == DType::kI64) &&
                         type.rank() == 4 && type.shape[0] == scores[0] &&
                         (type.shape[1] == 1 || type.shape[1] == kv_heads) &&
                         type.shape[2] == scores[2],
                     fmt::format("i32 or i64 of shape [{},1 or {},{},n]",
                                 scores[0].ToString(), kv_heads.ToString(),
                                 scores[2].ToString()));
    case AttentionInput::kSinks:
    case AttentionInput::kAlibi:
      break;
  }
  return require(type == per_head, per_head.ToString());
}

absl::Status CheckAttributes(const Attention& op) {
  if (!std::isfinite(op.scale))
    return InvalidArgument("scale {} is not finite", op.scale);
  if (!std::isfinite(op.softcap) || op.softcap < 0) {
    return InvalidArgument("softcap {} is not a finite, non-negative number",
                           op.softcap);
  }
  if (op.window < 0) return InvalidArgument("window {} is negative", op.window);
  if (op.kept_prefix < 0)
    return InvalidArgument("kept_prefix {} is negative", op.kept_prefix);
  if (!op.offset.valid()) return InvalidArgument("the offset overflows");
  return absl::OkStatus();
}

// A list says all that there is to say about which keys a query sees.
absl::Status CheckBesideList(const Attention& op) {
  const auto has = [&](AttentionInput input) {
    return std::ranges::find(op.inputs, input) != op.inputs.end();
  };
  if (!has(AttentionInput::kKeyList)) return absl::OkStatus();
  for (const auto& [what, present] :
       {std::pair("a bias", has(AttentionInput::kBias)),
        {"a mask", has(AttentionInput::kMask)},
        {"alibi", has(AttentionInput::kAlibi)},
        {"a score program", !op.program.empty()},
        {"causal", op.causal},
        {"a window", op.window > 0},
        {"empty rows that average", op.averages_empty_rows()}}) {
    if (present) return InvalidArgument("key_list does not go with {}", what);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Type> Attention::Infer(OperandTypes operands) const {
  if (operands.size() != 3 + inputs.size()) {
    return InvalidArgument("takes {} operands, not {}", 3 + inputs.size(),
                           operands.size());
  }
  GRAFT_RETURN_IF_ERROR(CheckAttributes(*this));
  GRAFT_RETURN_IF_ERROR(CheckBesideList(*this));
  const Type& q = operands[0];
  const Type& k = operands[1];
  const Type& v = operands[2];
  if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4 || !IsFloat(q.dtype) ||
      k != Type{q.dtype,
                {q.shape[0], k.shape[1], k.shape[2],
                 q.shape[3] - (latent ? v.shape[3] : 0)}} ||
      v != Type{q.dtype, {q.shape[0], k.shape[1], k.shape[2], v.shape[3]}}) {
    return InvalidArgument(
        "query {}, key {} and value {} are not one float type with shapes "
        "[batch,heads,queries,d], [batch,kv_heads,keys,d{}] and "
        "[batch,kv_heads,keys,dv]",
        q.ToString(), k.ToString(), v.ToString(), latent ? "-dv" : "");
  }
  if (!DivideExactly(q.shape[1], k.shape[1])) {
    return InvalidArgument("{} KV heads do not divide {} query heads",
                           k.shape[1].ToString(), q.shape[1].ToString());
  }
  const Shape scores = {q.shape[0], q.shape[1], q.shape[2], k.shape[2]};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] != AttentionInput::kSide &&
        Find(inputs[i], operands) != &operands[3 + i])
      return InvalidArgument("{} is given twice", Name(inputs[i]));
    GRAFT_RETURN_IF_ERROR(
        CheckInput(inputs[i], operands[3 + i], scores, k.shape[1]));
  }
  GRAFT_RETURN_IF_ERROR(CheckScoreProgram(program, Sides(operands), scores));
  return Type{q.dtype, {q.shape[0], q.shape[1], q.shape[2], v.shape[3]}};
}

absl::StatusOr<std::vector<Type>> Attention::InferResults(
    OperandTypes operands) const {
  GRAFT_ASSIGN_OR_RETURN(const Type output, Infer(operands));
  if (!log_sum_exp) return std::vector{output};
  Type pairs{AtLeastF32(output.dtype), output.shape};
  pairs.shape.back() = 2;
  return std::vector{output, pairs};
}

}  // namespace graft

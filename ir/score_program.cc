#include "graft/ir/score_program.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"

namespace graft {
namespace {

bool Holds(DType dtype, double value) {
  if (dtype == DType::kF32) return true;
  if (dtype == DType::kBool) return value == 0 || value == 1;
  const double limit = dtype == DType::kI32 ? 0x1p31 : 0x1p63;
  return value == std::trunc(value) && value >= -limit && value < limit;
}

absl::Status CheckSide(const ScoreTerm& term, OperandTypes indices,
                       OperandTypes sides, const Shape& scores) {
  if (term.side < 0 || term.side >= std::ssize(sides))
    return InvalidArgument("there is no side {}", term.side);
  const Type& side = sides[term.side];
  if (indices.empty()) {
    const absl::StatusOr<Shape> joint = BroadcastShapes(side.shape, scores);
    if (joint.ok() && *joint == scores) return absl::OkStatus();
    return InvalidArgument("{} does not broadcast to {}", side.ToString(),
                           ToString(scores));
  }
  if (indices.size() != 4 ||
      !std::all_of(indices.begin(), indices.end(),
                   [](const Type& index) { return IsIndex(index.dtype); }))
    return InvalidArgument("takes four integers, or none");
  if (ElementCount(side.shape) == 0)
    return InvalidArgument("{} has no element to look up", side.ToString());
  return absl::OkStatus();
}

absl::Status CheckTerm(const ScoreTerm& term, OperandTypes operands,
                       OperandTypes sides, const Shape& scores) {
  if (term.type != DType::kBool && term.type != DType::kF32 &&
      !IsIndex(term.type))
    return InvalidArgument("{} is not bool, i32, i64 or f32", Name(term.type));
  if (term.kind == TermKind::kSide)
    return CheckSide(term, operands, sides, scores);
  if (term.kind == TermKind::kApply) {
    GRAFT_ASSIGN_OR_RETURN(const Type type,
                           Elementwise{term.fn}.Infer(operands));
    if (type.dtype == term.type) return absl::OkStatus();
    return InvalidArgument("{} gives {}, not {}", Name(term.fn),
                           Name(type.dtype), Name(term.type));
  }
  const size_t arity = term.kind == TermKind::kCast ? 1 : 0;
  if (operands.size() != arity)
    return InvalidArgument("takes {} terms, not {}", arity, operands.size());
  if (term.kind == TermKind::kConstant && !Holds(term.type, term.value))
    return InvalidArgument("{} is no {}", term.value, Name(term.type));
  if (term.kind == TermKind::kScore
          ? term.type != DType::kF32
          : term.kind <= TermKind::kPosition && !IsIndex(term.type))
    return InvalidArgument("cannot be {}", Name(term.type));
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckScoreProgram(const ScoreProgram& program, OperandTypes sides,
                               const Shape& scores) {
  if (program.size() > kMaxScoreTerms || sides.size() > kMaxScoreSides) {
    return InvalidArgument(
        "a score program of {} terms and {} sides is above the limits of {} "
        "and {}",
        program.size(), sides.size(), kMaxScoreTerms, kMaxScoreSides);
  }
  for (int64_t i = 0; i < std::ssize(program); ++i) {
    const ScoreTerm& term = program[i];
    std::vector<Type> operands;
    for (const int64_t earlier : term.of) {
      if (earlier < 0 || earlier >= i)
        return InvalidArgument("term {} reads term {}", i, earlier);
      operands.push_back({program[earlier].type, {}});
    }
    GRAFT_RETURN_IF_ERROR(In(fmt::format("term {} ({})", i, Name(term.kind)),
                             CheckTerm(term, operands, sides, scores)));
  }
  if (!program.empty() && program.back().type != DType::kF32) {
    return InvalidArgument("the last term is {}, not f32",
                           Name(program.back().type));
  }
  return absl::OkStatus();
}

}  // namespace graft

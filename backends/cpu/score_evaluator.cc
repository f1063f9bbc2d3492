#include "graft/backends/cpu/score_evaluator.h"

#include <numeric>

#include "graft/backends/cpu/cursor.h"
#include "graft/ir/scalar_math.h"

namespace graft::cpu {
namespace {

template <class Visit>
void VisitRegisterType(DType dtype, Visit visit) {
  return dtype == DType::kF32 ? visit(float{}) : visit(int64_t{});
}

// `value` as a term of that type holds it.
template <class T, class From>
T ToTerm(DType type, From value) {
  if constexpr (std::is_same_v<T, float>) {
    return static_cast<float>(value);
  } else {
    if (type == DType::kBool) return value != 0;
    return type == DType::kI32 ? Convert<int32_t>(value) : Convert<T>(value);
  }
}

}  // namespace

ScoreEvaluator::ScoreEvaluator(const attention::Call& call)
    : call_(call), registers_(call.program.size()) {}

template <class T>
void ScoreEvaluator::ReadSide(const ScoreTerm& term, const ScoreRow& row,
                              int first_key, std::span<T> to) {
  const attention::Side& side = call_.params.sides[term.side];
  const DType stored = call_.side_dtypes[term.side];
  for (int i = 0; i < std::ssize(to); ++i) {
    std::array<int64_t, 4> at = {row.batch, row.head, row.query, first_key + i};
    for (size_t axis = 0; axis < term.of.size(); ++axis) {
      at[axis] = std::clamp<int64_t>(registers_[term.of[axis]].whole[i], 0,
                                     side.last[axis]);
    }
    const int64_t offset = at[0] * side.at.batch + at[1] * side.at.head +
                           at[2] * side.at.token + at[3] * side.at.channel;
    to[i] =
        IsFloat(stored)
            ? ToTerm<T>(term.type, LoadAs<double>(stored, side.at.data, offset))
            : ToTerm<T>(term.type,
                        LoadAs<int64_t>(stored, side.at.data, offset));
  }
}

template <class T>
void ScoreEvaluator::Apply(const ScoreTerm& term, std::span<T> to) {
  if (term.kind == TermKind::kApply && term.fn == Fn::kSelect) {
    const int64_t* condition = registers_[term.of[0]].whole.data();
    const T* yes = registers_[term.of[1]].As<T>();
    const T* no = registers_[term.of[2]].As<T>();
    for (size_t i = 0; i < to.size(); ++i)
      to[i] = condition[i] != 0 ? yes[i] : no[i];
    return;
  }
  VisitRegisterType(call_.program[term.of[0]].type, [&]<class S>(S) {
    const S* a = registers_[term.of.front()].As<S>();
    const S* b = registers_[term.of.back()].As<S>();
    const auto fill = [&](auto function) {
      for (size_t i = 0; i < to.size(); ++i)
        to[i] = ToTerm<T>(term.type, function(a[i], b[i], S{}));
    };
    if (term.kind == TermKind::kCast) return fill([](S x, S, S) { return x; });
    VisitScalarFunction<S>(term.fn, fill);
  });
}

template <class T>
void ScoreEvaluator::Compute(const ScoreTerm& term, const ScoreRow& row,
                             int first_key, std::span<const float> scores,
                             T* to) {
  const std::span run(to, scores.size());
  const auto fill = [&](auto value) {
    std::fill(run.begin(), run.end(), ToTerm<T>(term.type, value));
  };
  switch (term.kind) {
    case TermKind::kScore:
      std::copy(scores.begin(), scores.end(), to);
      return;
    case TermKind::kBatch:
      return fill(row.batch);
    case TermKind::kHead:
      return fill(row.head);
    case TermKind::kQuery:
      return fill(row.query);
    case TermKind::kKey:
      return std::iota(run.begin(), run.end(), first_key);
    case TermKind::kPosition:
      return fill(row.position);
    case TermKind::kConstant:
      return fill(term.value);
    case TermKind::kSide:
      return ReadSide(term, row, first_key, run);
    case TermKind::kCast:
    case TermKind::kApply:
      return Apply(term, run);
  }
}

void ScoreEvaluator::Run(const ScoreRow& row, int first_key,
                         std::span<float> scores) {
  for (size_t i = 0; i < registers_.size(); ++i) {
    const ScoreTerm& term = call_.program[i];
    VisitRegisterType(term.type, [&]<class T>(T) {
      Compute(term, row, first_key, scores, registers_[i].As<T>());
    });
  }
  if (!registers_.empty())
    std::copy_n(registers_.back().real.begin(), scores.size(), scores.begin());
}

}  // namespace graft::cpu

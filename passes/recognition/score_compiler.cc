#include "graft/passes/recognition/score_compiler.h"

#include <algorithm>
#include <cmath>

namespace graft::recognition {
namespace {

// How much of what does not depend on the score goes into the program.
enum class Inlining : uint8_t {
  kWide,  // All that would be a query-by-key tensor.
  kNone,
};

// A side tensor that is yet to be built.
struct PlannedSide {
  Expr term = 0;
  Axes axes;
  Value table;  // Instead: a tensor of the graph, for look-ups.
};

bool IsSlow(const Term& term) {
  return term.form == Form::kApply &&
         (term.fn <= Fn::kSigmoid || term.fn == Fn::kPow || IsInverse(term.fn));
}

class Compiler {
 public:
  Compiler(Probe& probe, ArmWriter& writer, const std::optional<Dim>& lead,
           Inlining inlining)
      : p_(probe),
        f_(probe.f),
        writer_(writer),
        roles_(writer.roles()),
        lead_(lead),
        inlining_(inlining) {}

  std::optional<CompiledScores> Run(Expr scores, Expr& culprit) {
    const int64_t last = As(Emit(scores), DType::kF32);
    if (last + 1 != std::ssize(program_))
      program_.push_back({.kind = TermKind::kCast, .of = {last}});
    culprit = culprit_.value_or(scores);
    if (culprit_ || std::ssize(program_) > kMaxScoreTerms ||
        std::ssize(sides_) > kMaxScoreSides)
      return std::nullopt;
    CompiledScores compiled{program_, {}};
    for (const PlannedSide& side : sides_)
      compiled.sides.push_back(Build(side));
    return compiled;
  }

 private:
  Value Build(const PlannedSide& side) {
    if (!side.table.valid()) return writer_.Thin(side.term, side.axes);
    Shape shape = p_.region.type(side.table).shape;
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    return p_.arm.ReshapeTo(p_.arm.Capture(side.table), shape);
  }

  int64_t Add(const ScoreTerm& term) {
    const auto found = std::ranges::find(program_, term);
    if (found != program_.end()) return found - program_.begin();
    program_.push_back(term);
    return std::ssize(program_) - 1;
  }

  int64_t As(int64_t term, DType type) {
    if (program_[term].type == type) return term;
    return Add({.kind = TermKind::kCast, .type = type, .of = {term}});
  }

  int64_t Number(DType type, double value) {
    return Add({.kind = TermKind::kConstant, .type = type, .value = value});
  }

  int64_t Apply(Fn fn, std::vector<int64_t> of) {
    const DType type = IsComparison(fn) || fn == Fn::kIsNan
                           ? DType::kBool
                           : program_[of.back()].type;
    return Add({.kind = TermKind::kApply,
                .type = type,
                .fn = fn,
                .of = std::move(of)});
  }

  int64_t ReadSide(const PlannedSide& side, DType type,
                   std::vector<int64_t> index = {}) {
    const auto found =
        std::ranges::find_if(sides_, [&](const PlannedSide& own) {
          return own.term == side.term && own.table == side.table;
        });
    const int64_t number = found - sides_.begin();
    if (found == sides_.end()) sides_.push_back(side);
    return Add({.kind = TermKind::kSide,
                .type = type,
                .of = std::move(index),
                .side = number});
  }

  // 64-bit arithmetic is slow on a GPU.
  static DType IntegerFor(Interval range) {
    return range.min >= INT32_MIN && range.max <= INT32_MAX ? DType::kI32
                                                            : DType::kI64;
  }

  DType TypeOf(Expr x) {
    const DType type = f_[x].type;
    if (IsInteger(type)) return IntegerFor(f_.Bounds(x));
    return type == DType::kBool ? type : DType::kF32;
  }

  int64_t EmitSize(const Dim& size, DType type) {
    const int64_t limit = int64_t{1} << (type == DType::kI32 ? 31 : 53);
    if (size.is_constant() && Range{-limit, limit - 1}.Contains(size.offset()))
      return Number(type, static_cast<double>(size.offset()));
    return ReadSide({f_.Index({size}), Axes(4)}, type);
  }

  // Takes the part of `index` that runs along one axis of the scores out of it.
  void EmitAxis(TermKind kind, const Vars& vars, DType type, Affine& index,
                std::vector<std::pair<int64_t, Dim>>& parts) {
    if ((index.vars() & SetOf(vars)) == 0) return;
    const Dim slope = index.StepOf(vars.back());
    const Affine rest = index - p_.space.Position(vars) * slope;
    if ((rest.vars() & SetOf(vars)) == 0) {
      index = rest;
      // The position spares a side tensor that holds the size of the cache.
      if (kind == TermKind::kQuery && lead_ && !index.offset.is_constant() &&
          (index.offset - *lead_ * slope).is_constant()) {
        kind = TermKind::kPosition;
        index.offset = index.offset - *lead_ * slope;
      }
      parts.emplace_back(Add({.kind = kind, .type = type}), slope);
      return;
    }
    for (const auto& [var, stride] : p_.space.Position(vars).steps) {
      if (index.StepOf(var) == 0) continue;
      int64_t digit = Add({.kind = kind, .type = type});
      if (stride != 1) digit = Apply(Fn::kDiv, {digit, EmitSize(stride, type)});
      if (var != vars[0])
        digit =
            Apply(Fn::kRem, {digit, EmitSize(p_.space.Extent({var}), type)});
      parts.emplace_back(digit, index.steps.extract(var).mapped());
    }
  }

  int64_t EmitIndex(Affine index) {
    const DType type = IntegerFor(f_.Bounds(f_.Index(index)));
    std::vector<std::pair<int64_t, Dim>> parts;
    const Axes axes = roles_.scores();
    const std::array kinds = {TermKind::kBatch, TermKind::kHead,
                              TermKind::kQuery, TermKind::kKey};
    for (size_t axis = 0; axis < kinds.size(); ++axis)
      EmitAxis(kinds[axis], axes[axis], type, index, parts);
    if (index.offset != 0 || parts.empty())
      parts.emplace_back(EmitSize(index.offset, type), 1);
    std::ranges::stable_partition(
        parts, [](const auto& part) { return part.second != -1; });
    std::optional<int64_t> sum;
    for (auto [part, step] : parts) {
      const bool subtracts = sum && step == -1;
      if (step != 1 && !subtracts)
        part = Apply(Fn::kMul, {part, EmitSize(step, type)});
      sum = sum ? Apply(subtracts ? Fn::kSub : Fn::kAdd, {*sum, part}) : part;
    }
    return *sum;
  }

  bool CanLookUp(const Term& read) {
    const Shape& shape = p_.region.type(read.tensor).shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const Term& along = f_[read.of[axis]];
      const Interval range = f_.Bounds(read.of[axis]);
      if (along.form == Form::kIndex
              ? !p_.space.Within(along.index, shape[axis])
              : range.min < 0 || range.max > INT32_MAX ||
                    !p_.space.Within({static_cast<int64_t>(range.max)},
                                     shape[axis]))
        return false;
    }
    return shape.size() <= 4;
  }

  // Whether a program's arithmetic gives what the graph's does.
  bool CanCompute(const Term& term) {
    if (term.form == Form::kRead) return CanLookUp(term);
    if (term.form == Form::kNumber)
      return std::isinf(term.number) ==
             std::isinf(static_cast<float>(term.number));
    if (term.form != Form::kApply && term.form != Form::kCast) return true;
    const DType operand = f_[term.of.back()].type;
    if ((IsInteger(term.type) && !IsIndex(term.type)) ||
        term.type == DType::kF8E4M3 || operand == DType::kU64)
      return false;
    const bool rounds = term.form == Form::kCast && IsHalf(term.type);
    return term.scored ||
           (!rounds && term.type != DType::kF64 && operand != DType::kF64);
  }

  // Only the graph's own ops are sure to put a distance in the graph's bucket.
  // A table also spares slow functions, but is not worth it with a cache: one
  // that grows at every step keeps a decode step from being replayed.
  bool NeedsTable(const std::vector<Expr>& terms) {
    const bool cached =
        !(p_.space.Extent(roles_.keys) - p_.space.Extent(roles_.queries))
             .is_constant();
    const auto any = [&](const auto& holds) {
      return std::ranges::any_of(terms, holds);
    };
    const auto is_step = [&](Expr x) {
      const Term& term = f_[x];
      return term.Is(Fn::kFloor) || term.Is(Fn::kCeil) ||
             (!term.of.empty() && IsFloat(f_[term.of.back()].type) &&
              !IsFloat(term.type));
    };
    return any([&](Expr x) {
             return !CanCompute(f_[x]) ||
                    (!cached && f_[x].form == Form::kRead && writer_.IsWide(x));
           }) ||
           (any([&](Expr x) { return IsSlow(f_[x]); }) &&
            (!cached || any(is_step)));
  }

  // What depends on key - query alone has one value for each diagonal.
  std::optional<int64_t> EmitDiagonals(Expr x) {
    const std::vector<Expr> terms = f_.TermsOf(x);
    if (!NeedsTable(terms) || !p_.space.has_room()) return std::nullopt;
    const Dim last_query = p_.space.Extent(roles_.queries) - 1;
    const Vars diagonal = p_.space.Axis(
        p_.root, -2, Max(last_query + p_.space.Extent(roles_.keys), 1));
    const Affine distance = p_.space.Position(diagonal) + last_query * -1;
    std::map<Expr, Expr> moved;
    for (const Expr at : terms) {
      const Term& term = f_[at];
      if (term.form != Form::kIndex && term.form != Form::kTest) continue;
      const std::optional<Diagonal> line =
          AsDiagonal(p_.space, roles_.positions(), term.index);
      if (!line) return std::nullopt;
      const Affine index = distance * line->slope + line->rest;
      moved[at] = term.form == Form::kTest ? f_.Test(index)
                                           : f_.Index(index, term.type);
    }
    const Expr table = f_.Replace(x, moved);
    const auto along = [&](TermKind kind, const Vars& vars) {
      return (f_[table].vars & SetOf(vars)) == 0
                 ? Number(DType::kI32, 0)
                 : Add({.kind = kind, .type = DType::kI32});
    };
    return ReadSide(
        {table, {roles_.batch, roles_.heads, {}, diagonal}}, TypeOf(x),
        {along(TermKind::kBatch, roles_.batch),
         along(TermKind::kHead, roles_.heads), Number(DType::kI32, 0),
         EmitIndex(p_.space.Position(roles_.keys) -
                   p_.space.Position(roles_.queries) + last_query)});
  }

  int64_t EmitApply(Expr x) {
    const Term& term = f_[x];
    std::vector<int64_t> of;
    DType integer = TypeOf(x) == DType::kI64 ? DType::kI64 : DType::kI32;
    for (const Expr operand : term.of) {
      of.push_back(Emit(operand));
      if (program_[of.back()].type == DType::kI64) integer = DType::kI64;
    }
    for (int64_t& operand : of) {
      if (IsInteger(program_[operand].type)) operand = As(operand, integer);
    }
    return Apply(term.fn, std::move(of));
  }

  int64_t EmitOwn(Expr x) {
    const Term& term = f_[x];
    switch (term.form) {
      case Form::kNumber:
        return Number(TypeOf(x), term.number);
      case Form::kIndex:
        return EmitIndex(term.index);
      case Form::kTest: {
        const int64_t index = EmitIndex(term.index);
        return Apply(Fn::kGe, {index, Number(program_[index].type, 0)});
      }
      case Form::kRead: {
        std::vector<int64_t> index(4 - term.of.size(), Number(DType::kI32, 0));
        for (const Expr along : term.of) index.push_back(Emit(along));
        return ReadSide({.table = term.tensor}, TypeOf(x), std::move(index));
      }
      case Form::kScore:
        return Add({});
      case Form::kGiven:
        return ReadSide({x, roles_.scores()}, TypeOf(x));
      case Form::kCast:
        return As(Emit(term.of[0]), TypeOf(x));
      case Form::kApply:
        break;
    }
    return EmitApply(x);
  }

  int64_t Choose(Expr x) {
    const Term& term = f_[x];
    if (term.scored || term.cases == 1) {
      if (!CanCompute(term) && !culprit_) culprit_ = x;
      return EmitOwn(x);
    }
    if (inlining_ == Inlining::kWide && !writer_.IsStored(x)) {
      const bool wide = writer_.IsWide(x);
      if (const auto table = wide ? EmitDiagonals(x) : std::nullopt)
        return *table;
      const auto is_cheap = [&](Expr at) {
        return !f_[at].reads && !IsSlow(f_[at]) && CanCompute(f_[at]);
      };
      if (wide ? CanCompute(term)
               : std::ranges::all_of(f_.TermsOf(x), is_cheap))
        return EmitOwn(x);
    }
    return ReadSide({x, roles_.scores()}, TypeOf(x));
  }

  int64_t Emit(Expr x) {
    if (const auto found = emitted_.find(x); found != emitted_.end())
      return found->second;
    return emitted_[x] = Choose(x);
  }

  Probe& p_;
  Formula& f_;
  ArmWriter& writer_;
  const Roles& roles_;
  const std::optional<Dim>& lead_;
  Inlining inlining_;
  ScoreProgram program_;
  std::vector<PlannedSide> sides_;
  std::map<Expr, int64_t> emitted_;
  std::optional<Expr> culprit_;
};

}  // namespace

std::optional<CompiledScores> CompileScores(Probe& probe, ArmWriter& writer,
                                            Expr scores,
                                            const std::optional<Dim>& lead,
                                            Expr& culprit) {
  for (const Inlining inlining : {Inlining::kWide, Inlining::kNone}) {
    if (auto compiled =
            Compiler(probe, writer, lead, inlining).Run(scores, culprit))
      return compiled;
  }
  return std::nullopt;
}

}  // namespace graft::recognition

// Score programs in the CPU kernel, against fp64.
#include "graft/tests/backends/cpu/instruction_sets.h"

namespace graft::test {
namespace {

// Writes random programs whose terms stay small. Only values that f32 holds
// exactly are compared or rounded, so that fp64 takes the same branches.
class ProgramWriter {
 public:
  ProgramWriter(Random& random, AttentionCase& c) : random_(random), c_(c) {}

  void Write() {
    const int64_t score = Apply(Fn::kAdd, {Smooth(3), Add({})});
    if (random_.OneIn(2))
      Apply(Fn::kSelect, {Truth(2), score, Constant(kF32, -kInfinity)});
  }

 private:
  static constexpr DType kF32 = DType::kF32;

  int64_t Add(ScoreTerm term) {
    c_.op.program.push_back(std::move(term));
    return std::ssize(c_.op.program) - 1;
  }
  int64_t Constant(DType type, double value) {
    return Add({.kind = TermKind::kConstant, .type = type, .value = value});
  }
  int64_t Cast(DType type, int64_t term) {
    return Add({.kind = TermKind::kCast, .type = type, .of = {term}});
  }
  int64_t Apply(Fn fn, const std::vector<int64_t>& of) {
    const bool truth = IsComparison(fn) || fn == Fn::kIsNan;
    return Add({TermKind::kApply,
                truth ? DType::kBool : c_.op.program[of.back()].type, fn, of});
  }

  int64_t Side(DType type, DType stored) {
    const auto side = std::ssize(c_.op.Sides(c_.operands));
    if (side == kMaxScoreSides) return Constant(type, 1);
    Extents shape = c_.operands[0].shape();
    shape[3] = c_.operands[1].shape()[2];
    const bool looks_up = random_.OneIn(3);
    for (int64_t& extent : shape)
      extent = random_.OneIn(3) ? 1 : looks_up ? random_.Int(1, 5) : extent;
    c_.Add(AttentionInput::kSide, random_.Values(stored, shape));
    ScoreTerm term{.kind = TermKind::kSide, .type = type, .side = side};
    while (looks_up && term.of.size() < 4) term.of.push_back(Whole(1));
    return Add(term);
  }

  int64_t Whole(int depth) {
    switch (depth == 0 ? 0 : random_.Int(0, 6)) {
      case 0:
        return Add({random_.Pick({TermKind::kBatch, TermKind::kHead,
                                  TermKind::kQuery, TermKind::kKey,
                                  TermKind::kKey, TermKind::kPosition}),
                    index_});
      case 1:
        return Constant(index_, static_cast<double>(random_.Int(-2, 9)));
      case 2:
        return Side(index_, random_.Pick({DType::kI8, DType::kI32, DType::kI64,
                                          DType::kF16}));
      case 3:
        return Apply(random_.Pick({Fn::kNeg, Fn::kAbs}), {Whole(depth - 1)});
      case 4:
        return Cast(index_, Exact(depth - 1));
      default:
        return Apply(random_.Pick({Fn::kAdd, Fn::kSub, Fn::kMul, Fn::kDiv,
                                   Fn::kRem, Fn::kMin, Fn::kMax}),
                     {Whole(depth - 1), Whole(0)});
    }
  }

  int64_t Exact(int depth) {
    const int64_t quarters =
        Apply(Fn::kDiv, {Cast(kF32, Whole(depth)), Constant(kF32, 4)});
    return Apply(random_.Pick({Fn::kFloor, Fn::kCeil, Fn::kNeg}), {quarters});
  }

  int64_t Truth(int depth) {
    const Fn comparison =
        random_.Pick({Fn::kEq, Fn::kNe, Fn::kLt, Fn::kLe, Fn::kGt, Fn::kGe});
    switch (random_.Int(0, depth == 0 ? 2 : 5)) {
      case 0:
        return Side(DType::kBool, DType::kBool);
      case 1:
        return Apply(comparison, {Whole(depth), Whole(0)});
      case 2:
        return Apply(comparison, {Exact(0), Exact(0)});
      case 3:
        return Apply(Fn::kNot, {Cast(DType::kBool, Whole(depth))});
      default:
        return Apply(random_.Pick({Fn::kAnd, Fn::kOr, Fn::kXor}),
                     {Truth(depth - 1), Truth(depth - 1)});
    }
  }

  int64_t Smooth(int depth) {
    const auto positive = [&] {
      return Apply(Fn::kAdd,
                   {Apply(Fn::kAbs, {Smooth(depth - 1)}), Constant(kF32, 1)});
    };
    switch (random_.Int(0, depth == 0 ? 2 : 9)) {
      case 0:
        return Add({});
      case 1:
        return Side(kF32, random_.Pick({kF32, DType::kF16, DType::kBF16,
                                        DType::kF64, DType::kBool}));
      case 2:
        return Apply(random_.Pick({Fn::kSin, Fn::kCos}), {Exact(1)});
      case 3:
        return Apply(Fn::kSelect,
                     {Truth(1), Smooth(depth - 1), Smooth(depth - 1)});
      case 4:
        return Apply(random_.Pick({Fn::kLog, Fn::kSqrt}), {positive()});
      case 5:
        return Apply(random_.Pick({Fn::kExp, Fn::kExpm1}),
                     {Apply(Fn::kNeg, {positive()})});
      case 6:
        return Apply(random_.Pick({Fn::kPow, Fn::kDiv}),
                     {positive(), Constant(kF32, random_.Pick({-1.0, 0.5}))});
      case 7:
        return Apply(random_.Pick({Fn::kTanh, Fn::kErf, Fn::kSigmoid}),
                     {Smooth(depth - 1)});
      default:
        return Apply(
            random_.Pick({Fn::kAdd, Fn::kSub, Fn::kMul, Fn::kMin, Fn::kMax}),
            {Smooth(depth - 1), Smooth(0)});
    }
  }

  Random& random_;
  AttentionCase& c_;
  DType index_ = random_.Pick({DType::kI32, DType::kI64});
};

using CpuScoreProgramTest = InstructionSetTest;

TEST_P(CpuScoreProgramTest, RandomProgramsMatchTheReference) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const Extents keys = {2, 1, random.Int(1, 140), 8};
    AttentionCase c{
        {.scale = 0.3,
         .causal = random.OneIn(3),
         .window = random.OneIn(4) ? 20 : 0,
         .offset = random.Int(-2, 0)},
        {random.Values(DType::kF32, {2, 2, random.Pick({1, 3, 9}), 8}),
         random.Values(DType::kF32, keys), random.Values(DType::kF32, keys)}};
    ProgramWriter(random, c).Write();
    EXPECT_TRUE(Matches(c)) << "seed " << seed;
  }
}

TEST_P(CpuScoreProgramTest, FunctionsTakeEveryValue) {
  for (const Fn fn : {Fn::kExp, Fn::kLog, Fn::kTanh, Fn::kSigmoid, Fn::kSqrt,
                      Fn::kFloor, Fn::kAbs}) {
    // Each query has a value of its own, which tanh keeps from overflowing.
    const std::vector<double> values = {
        kNan, kInfinity, -kInfinity, 0, -0.5, 1e-40, 88.5, -100, 1e30, 0.7};
    AttentionCase c = FlatCase(DType::kF32, std::ssize(values), {1, 3});
    Tensor side(DType::kF32, {1, 1, std::ssize(values), 2});
    for (int64_t i = 0; i < side.size(); ++i)
      side.SetDouble(i, i % 2 == 0 ? values[i / 2] : 0.3);
    c.Add(AttentionInput::kSide, side);
    c.op.program = {{TermKind::kSide},
                    {TermKind::kApply, DType::kF32, fn, {0}},
                    {TermKind::kApply, DType::kF32, Fn::kTanh, {1}}};
    EXPECT_TRUE(Matches(c));
  }
}

TEST_P(CpuScoreProgramTest, NarrowIntegersWrap) {
  AttentionCase c = FlatCase(DType::kF32, 1, {1, 3});
  c.op.program = {
      {TermKind::kKey, DType::kI32},
      {.kind = TermKind::kConstant, .type = DType::kI32, .value = INT32_MAX},
      {TermKind::kApply, DType::kI32, Fn::kAdd, {0, 1}},
      {.kind = TermKind::kCast, .of = {2}}};
  EXPECT_THAT(RunFused(c.ToGraph(), c.Inputs()).at("out").ToDoubles(),
              testing::Each(1));
}

GRAFT_ON_EVERY_INSTRUCTION_SET(CpuScoreProgramTest);

}  // namespace
}  // namespace graft::test

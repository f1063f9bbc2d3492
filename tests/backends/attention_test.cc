// The `attention` op, fused and decomposed, against fp64 and against answers
// worked out by hand.
#include "graft/ir/support/parallel.h"
#include "graft/tests/support/attention_case.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

constexpr std::array kFloats = {DType::kF16, DType::kBF16, DType::kF32};
constexpr double kLowest = std::numeric_limits<float>::lowest();

class AttentionTest : public DeviceTest {
 protected:
  std::vector<ArmRequest> Ways(const AttentionCase& c) const {
    return WaysToRun(c.ToGraph());
  }
  std::vector<ArmRequest> Kernels(const AttentionCase& c) const {
    std::vector<ArmRequest> ways = Ways(c);
    if (ways.back().kernel.empty()) ways.pop_back();
    return ways;
  }

  // The kernels that admit a case take turns over the seeds.
  void CheckSeeds(size_t count, size_t decomposed,
                  AttentionCase (*make)(Random&)) {
    // Each case compiles a kernel of its own, so they run side by side.
    ParallelFor(count, [&](size_t seed) {
      Random random(seed);
      const AttentionCase c = make(random);
      std::vector<ArmRequest> ways = Kernels(c);
      // Those for the fewest cases come first, and get more turns.
      const int64_t last = std::ssize(ways) - 1;
      ways = {ways[std::min(random.Int(0, last), random.Int(0, last + 2))]};
      if (seed < decomposed && as_sm() == 0)
        ways.emplace_back(ArmPolicy::kDecomposed);
      const reference::Array expected = c.Expected();
      for (const ArmRequest& way : ways) {
        try {
          EXPECT_TRUE(Near(RunPoisoned(c, OpenAnother(), way), expected,
                           reference::Tolerance(c.operands[0].dtype())))
              << "seed " << seed << ", kernel " << way.kernel << "\n"
              << c.ToString();
        } catch (const std::runtime_error& error) {
          ADD_FAILURE() << "seed " << seed << ": " << error.what();
        }
      }
    });
  }

  // A first run on NaN leaves the output and all scratch poisoned.
  static Tensor RunPoisoned(const AttentionCase& c,
                            const std::shared_ptr<Device>& on,
                            const ArmRequest& way) {
    const TensorMap inputs = c.Inputs();
    Session session = Must(Session::CreateFor(c.ToGraph(), inputs, on, way));
    EXPECT_EQ(session.fused_sites(), way.kernel.empty() ? 0 : 1);
    TensorMap poisoned = inputs;
    poisoned["x2"] = Tensor::FromDoubles(c.operands[2].dtype(),
                                         inputs.at("x2").shape(), {kNan});
    Must(session.Run(poisoned));
    const Tensor output = Must(session.Run(inputs)).at("out");
    EXPECT_EQ(Must(session.Run(inputs)).at("out").bytes(), output.bytes())
        << "the bits differ between runs";
    return output;
  }

  // `rows` has the answer for each row of the output.
  void Expect(const AttentionCase& c, const std::vector<double>& rows) {
    reference::Array expected = c.Expected();
    const double tolerance = reference::Tolerance(c.operands[0].dtype());
    const Tensor by_reference =
        Tensor::FromDoubles(DType::kF64, expected.shape, expected.values);
    ASSERT_EQ(std::ssize(rows) * expected.shape[3], by_reference.size());
    for (int64_t i = 0; i < by_reference.size(); ++i)
      expected.values[i] = rows[i / expected.shape[3]];
    EXPECT_TRUE(Near(by_reference, expected, tolerance)) << "the reference";
    for (const ArmRequest& way : Ways(c)) {
      EXPECT_TRUE(Near(RunPoisoned(c, device(), way), expected, tolerance))
          << "kernel " << way.kernel << "\n"
          << c.ToString();
    }
  }
};

Tensor KeyMask(const std::vector<int64_t>& keep) {
  return Tensor::FromInts(DType::kBool, {1, 1, 1, std::ssize(keep)}, keep);
}

TEST_P(AttentionTest, RandomOptionsMatchTheReference) {
  CheckSeeds(as_sm() > 0 ? 40 : 120, on_gpu() ? 10 : 40, RandomCase);
}

TEST_P(AttentionTest, RandomPromptsMatchTheReference) {
  CheckSeeds(GetParam() == std::string("cuda") ? 48 : 10, 0, RandomPrompt);
}

TEST_P(AttentionTest, WideLatentAndListedHeadsMatchTheReference) {
  // Wide rows of f32 do not fit the shared memory of sm_75.
  const auto in_half = [](Random& random) {
    AttentionCase c = RandomWideCase(random);
    while (c.operands[0].dtype() == DType::kF32) c = RandomWideCase(random);
    return c;
  };
  CheckSeeds(GetParam() == std::string("cuda") ? 64 : 16, on_gpu() ? 4 : 16,
             as_sm() == 75 ? in_half : RandomWideCase);
}

TEST_P(AttentionTest, AListCountsRepeatsAndSkipsWhatNamesNoKey) {
  AttentionCase c = FlatCase(DType::kBF16, 3, {1, 4, 100});
  c.Add(AttentionInput::kKeyList,
        Tensor::FromInts(
            DType::kI64, {1, 1, 3, 4},
            {0, 1, 1, -1, 3, 2, -3, int64_t{1} << 32, -1, -1, -1, -1}));
  Expect(c, {3, 100, 0});
}

// There are more tiles of rows than a GPU has multiprocessors, and the scores
// grow along the keys, so that the running maxima keep moving.
// Hopper has blocks of their own for them.
TEST_P(AttentionTest, ShortPromptsMatchTheReference) {
  Random random(6);
  for (const auto& [width, tokens, causal] :
       {std::tuple(64, 197, false), {128, 197, true}, {128, 300, false}}) {
    const auto rows = [&](int64_t heads) {
      return random.Values(DType::kBF16, {1, heads, tokens, width});
    };
    const AttentionCase c{{.scale = 0.1, .causal = causal},
                          {rows(2), rows(1), rows(1)}};
    for (const ArmRequest& way : Kernels(c)) {
      if (on_gpu() && way.kernel != kFlashHopper) continue;
      EXPECT_TRUE(Near(RunPoisoned(c, device(), way), c.Expected(),
                       reference::Tolerance(DType::kBF16)));
    }
  }
}

TEST_P(AttentionTest, ManyRowsWithGrowingScores) {
  Random random(5);
  AttentionCase c{{.scale = 0.2, .causal = true},
                  {random.Values(DType::kF16, {35, 4, 131, 8}),
                   random.Values(DType::kF16, {35, 2, 300, 8}),
                   random.Values(DType::kF16, {35, 2, 300, 8})}};
  for (int64_t i = 0; i < c.operands[1].size(); i += 8)
    c.operands[1].SetDouble(i, static_cast<double>(i / 8 % 300));
  const reference::Array expected = c.Expected();
  for (const ArmRequest& way : Kernels(c))
    EXPECT_TRUE(Near(RunPoisoned(c, device(), way), expected, 4e-3))
        << way.kernel;
}

TEST_P(AttentionTest, LongContextMatchesTheReference) {
  Random random(3);
  for (const DType dtype : kFloats) {
    AttentionCase c{{.scale = 0.125, .causal = true},
                    {random.Values(dtype, {1, 4, 2, 64}),
                     random.Values(dtype, {1, 1, 20011, 64}),
                     random.Values(dtype, {1, 1, 20011, 64})}};
    const reference::Array expected = c.Expected();
    for (const ArmRequest& way : Kernels(c)) {
      EXPECT_TRUE(Near(RunPoisoned(c, device(), way), expected,
                       reference::Tolerance(dtype)))
          << way.kernel;
    }
  }
}

// The splits are so many, and so large, that a second launch merges them. The
// live lengths leave all of them, some, one and none.
TEST_P(AttentionTest, ManyHeadsOnOneLongCache) {
  Random random(6);
  AttentionCase c{{.scale = 0.3, .causal = true},
                  {random.Values(DType::kF16, {1, 23, 2, 16}),
                   random.Values(DType::kF16, {1, 1, 9001, 16}),
                   random.Values(DType::kF16, {1, 1, 9001, 70})}};
  c.Add(AttentionInput::kSinks, random.Values(DType::kF32, {23}));
  c.Add(AttentionInput::kKeyLength, Tensor(DType::kI32, {}));
  for (const int64_t length : {9001, 1100, 300, 5, 0}) {
    c.operands.back().SetInt(0, length);
    const reference::Array expected = c.Expected();
    for (const ArmRequest& way : Kernels(c))
      EXPECT_TRUE(Near(RunPoisoned(c, device(), way), expected, 4e-3))
          << way.kernel << ", " << length << " keys";
  }
}

TEST_P(AttentionTest, ScoreProgramsOnOneLongCache) {
  CheckSeeds(GetParam() == std::string("cuda") ? 16 : 3, 0,
             RandomProgramOnOneCache);
}

// A long run on NaN comes first, and leaves it in all scratch.
TEST_P(AttentionTest, OneSessionServesAnyLengths) {
  const auto graph_of = [](std::string_view queries, std::string_view past) {
    return ParseGraph(
        fmt::format("graph(%q: f16[2,4,{0},32], %sizes_past: f16[{1}], %k: "
                    "f16[2,2,{0}+{1},32], "
                    "%v: f16[2,2,{0}+{1},32]) {{ %out = attention(%q, %k, %v) "
                    "{{scale=0.25, "
                    "causal=true, window=400}} return %out }}",
                    queries, past));
  };
  const Graph graph = graph_of("n", "past");
  Random random(7);
  for (const ArmRequest& way : WaysToRun(graph_of("200", "900"))) {
    if (way.kernel == kCudnn) continue;
    Session session = Must(Session::Create(
        graph, device(), {way, {{"n", {1, 200}}, {"past", {0, 900}}}}));
    EXPECT_EQ(session.fused_sites(), way.kernel.empty() ? 0 : 1);
    TensorMap poisoned = random.InputsFor(graph, {{"n", 200}, {"past", 900}});
    poisoned["v"] =
        Tensor::FromDoubles(DType::kF16, poisoned["v"].shape(), {kNan});
    Must(session.Run(poisoned));
    for (const auto& [n, past] : {std::pair(1, 0), {131, 0}, {7, 506}}) {
      const SymbolValues sizes = {{"n", n}, {"past", past}};
      const TensorMap inputs = random.InputsFor(graph, sizes);
      EXPECT_TRUE(Near(Must(session.Run(inputs)).at("out"),
                       Expected(graph, inputs, sizes)[0], 4e-3))
          << way.kernel << ", " << n << " after " << past;
    }
  }
}

TEST_P(AttentionTest, RowWithNoVisibleKeyFollowsItsRule) {
  for (const auto& [rule, answer] : {std::pair(EmptyRow::kZero, 0.0),
                                     {EmptyRow::kNan, kNan},
                                     {EmptyRow::kMean, 2},
                                     {EmptyRow::kGuarded, 0},
                                     {EmptyRow::kGuardedMean, 2}}) {
    AttentionCase c = FlatCase(DType::kBF16, 1, {1, 3});
    c.op.empty_row = rule;
    c.Add(AttentionInput::kMask, KeyMask({0, 0}));
    Expect(c, {answer});
  }
}

TEST_P(AttentionTest, FiniteMaskIsNotInfinite) {
  for (const DType dtype : kFloats) {
    AttentionCase c = FlatCase(dtype, 1, {1, 3});
    c.Add(AttentionInput::kBias,
          Tensor::FromDoubles(DType::kF32, {1, 1, 1, 2}, {kLowest}));
    Expect(c, {2});
  }
}

TEST_P(AttentionTest, CausalAlignment) {
  AttentionCase c = FlatCase(DType::kF16, 2, {1, 2, 3, 4, 5});
  c.op.causal = true;
  Expect(c, {2.5, 3});
  c.op.offset = -3;
  Expect(c, {1, 1.5});
  c = FlatCase(DType::kF16, 3, {1, 2});
  c.op.causal = true;
  Expect(c, {0, 1, 1.5});
}

TEST_P(AttentionTest, WindowCountsTheQuery) {
  AttentionCase c = FlatCase(DType::kF16, 1, {1, 2, 3, 4});
  c.op.window = 2;
  Expect(c, {3.5});
}

TEST_P(AttentionTest, KeysBeyondTheLiveLengthAreNotRead) {
  std::vector<double> values(128, kNan);
  std::iota(values.begin(), values.begin() + 3, 1);
  AttentionCase c = FlatCase(DType::kF16, 1, values);
  c.operands[1] = c.operands[2];
  c.Add(AttentionInput::kKeyLength, Tensor::FromInts(DType::kI32, {}, {3}));
  Expect(c, {2});
}

TEST_P(AttentionTest, NanQueryStaysInItsRow) {
  for (const DType dtype : kFloats) {
    AttentionCase c = FlatCase(dtype, 3, {1, 3});
    c.operands[0].SetDouble(16, kNan);
    Expect(c, {2, kNan, 2});
    c.op.empty_row = EmptyRow::kGuarded;
    Expect(c, {2, 0, 2});
  }
}

TEST_P(AttentionTest, BadKeyLengthIsAnError) {
  AttentionCase c = FlatCase(DType::kF16, 1, {1, 3});
  c.Add(AttentionInput::kKeyLength, Tensor(DType::kI64, {1}));
  for (const ArmRequest& way : Ways(c)) {
    Session session =
        Must(Session::CreateFor(c.ToGraph(), c.Inputs(), device(), way));
    for (const int64_t length : {int64_t{-5}, int64_t{3}, int64_t{1} << 32}) {
      c.operands[3].SetInt(0, length);
      EXPECT_ERROR(session.Run(c.Inputs()),
                   fmt::format(" {} is outside", length));
    }
    c.operands[3].SetInt(0, 2);
    EXPECT_THAT(Must(session.Run(c.Inputs())).at("out").ToDoubles(),
                testing::Each(2));
  }
}

TEST_P(AttentionTest, HiddenTilesDoNotPoisonTheSoftmax) {
  for (const size_t visible : {1024, 0}) {
    std::vector<double> values(1025, 1);
    std::vector<int64_t> keep(1025);
    values[visible] = 7;
    keep[visible] = 1;
    AttentionCase c = FlatCase(DType::kF16, 1, values);
    c.Add(AttentionInput::kMask, KeyMask(keep));
    Expect(c, {7});
  }
}

TEST_P(AttentionTest, VeryNegativeScoreIsStillVisible) {
  AttentionCase c = FlatCase(DType::kBF16, 1, {7});
  c.operands[0].SetDouble(0, 1000);
  c.operands[1].SetDouble(0, -100);
  Expect(c, {7});
}

TEST_P(AttentionTest, HalfPrecisionDoesNotOverflow) {
  AttentionCase c = FlatCase(DType::kF16, 1, {1, 3}, 64);
  for (const int i : {0, 1})
    c.operands[i] =
        Tensor::FromDoubles(DType::kF16, c.operands[i].shape(), {40});
  Expect(c, {2});
  Expect(FlatCase(DType::kF16, 1, std::vector<double>(4096, 32)), {32});
}

TEST_P(AttentionTest, HugeScoreMinusItselfIsZero) {
  for (const int64_t width : {16, 64}) {
    const Tensor x =
        Tensor::FromDoubles(DType::kBF16, {1, 1, 1, width}, {133120});
    const AttentionCase c{{.scale = 0.3}, {x, x, x}};
    for (const ArmRequest& way : Kernels(c))
      EXPECT_EQ(RunPoisoned(c, device(), way), x) << way.kernel;
  }
}

TEST_P(AttentionTest, ScaleComesBeforeTheMask) {
  for (const double scale : {0, -1}) {
    AttentionCase c = FlatCase(DType::kF16, 2, {1, 3});
    c.op.scale = scale;
    c.op.causal = true;
    Expect(c, {1, 2});
  }
}

TEST_P(AttentionTest, SoftcapComesBeforeTheMask) {
  AttentionCase c = FlatCase(DType::kF32, 1, {1, 100});
  c.op.softcap = 1;
  c.Add(AttentionInput::kMask, KeyMask({1, 0}));
  Expect(c, {1});
}

TEST_P(AttentionTest, SinkCountsOnceOverAllSplits) {
  std::vector<int64_t> keep(2000);
  keep.back() = 1;
  AttentionCase c = FlatCase(DType::kF16, 1, std::vector<double>(2000, 6), 128);
  c.Add(AttentionInput::kMask, KeyMask(keep));
  c.Add(AttentionInput::kSinks, Tensor(DType::kF32, {1}));
  Expect(c, {3});
}

TEST_P(AttentionTest, HeadOrder) {
  AttentionCase c{
      {},
      {Tensor(DType::kF16, {1, 4, 1, 1}), Tensor(DType::kF16, {1, 2, 1, 1}),
       Tensor::FromDoubles(DType::kF16, {1, 2, 1, 1}, {10, 20})}};
  Expect(c, {10, 10, 20, 20});
  c.op.head_order = HeadOrder::kTiled;
  Expect(c, {10, 20, 10, 20});
}

TEST_P(AttentionTest, BatchBeyondTheGridLimit) {
  const Tensor x = Random(4).Values(DType::kF16, {65536, 1, 1, 8});
  const AttentionCase c{{}, {x, x, x}};
  for (const ArmRequest& way : Kernels(c))
    EXPECT_TRUE(RunPoisoned(c, device(), way).ToDoubles() == x.ToDoubles())
        << way.kernel;
}

GRAFT_ON_EVERY_ARCHITECTURE(AttentionTest);

}  // namespace
}  // namespace graft::test

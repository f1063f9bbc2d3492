// Whatever is recognised must compute what the graph does, so each test runs
// arm 1 against arm 0 in the fp64 reference.
#include <cmath>

#include "graft/tests/passes/recognised.h"

namespace graft::test {
namespace {

// Two queries. `chain` makes %s of %dots; `weights` makes %w of %p.
std::string Simple(int keys, const std::string& chain,
                   const std::string& weights = "%w = cast(%p) {to=f32}") {
  return fmt::format(R"(
    graph(%q: f32[2,64], %k: f32[{0},64], %v: f32[{0},1], %bias: f32[2,{0}],
          %keep: bool[{0}], %more: bool[2,1], %factor: f32[]) {{
      %zero = constant() {{value=f32[] [0]}}
      %two = constant() {{value=f32[] [2]}}
      %hide = constant() {{value=f32[] [-inf]}}
      %kt = transpose(%k) {{order=[1,0]}}
      %dots = matmul(%q, %kt)
      {1}
      %p = softmax(%s) {{axis=1}}
      {2}
      %o = matmul(%w, %v)
      return %o
    }})",
                     keys, chain, weights);
}

constexpr const char* kPlain = "%s = cast(%dots) {to=f32}";
constexpr const char* kMasked = "%s = select(%keep, %dots, %hide)";

TEST(RecognitionTest, SoftmaxOverQueriesIsNotAttention) {
  const std::string text = Replaced(Simple(3, kPlain), "axis=1", "axis=0");
  const Outcome outcome = Recognise(text, {{"q", {0}}, {"v", {1, 2, 3}}});
  EXPECT_EQ(outcome.decision.reason, Reason::kSoftmaxAxis);
  EXPECT_EQ(outcome.decision.node, "p");
  EXPECT_THAT(outcome, Gives({3, 3}));
  EXPECT_EQ(Recognise(Replaced(Simple(2, kPlain), "axis=1", "axis=0"))
                .decision.reason,
            Reason::kSoftmaxAxis);
}

TEST(RecognitionTest, ScaleIsTheGraphsOwn) {
  Numbers keys(128);
  keys[64] = std::log(3);
  const Given given = {{"q", {1}}, {"k", keys}, {"v", {0, 4}}, {"factor", {1}}};
  EXPECT_THAT(Fused(Simple(2, kPlain), given), Gives({3, 3}));
  EXPECT_THAT(Fused(Simple(2, "%s = mul(%dots, %factor)"), given),
              Gives({3, 3}));
}

TEST(RecognitionTest, AxesComeFromPermutationsNotFromSizes) {
  std::array order = {0, 1, 2, 3};
  do {
    Fused(fmt::format(R"(
      graph(%q: f32[3,3,3,3], %k: f32[3,3,3,3], %v: f32[3,3,3,3]) {{
        %kt = transpose(%k) {{order=[{0},{1},{2},{3}]}}
        %dots = matmul(%q, %kt)
        %p = softmax(%dots) {{axis=3}}
        %vt = transpose(%v) {{order=[{1},{3},{0},{2}]}}
        %o = matmul(%p, %vt)
        return %o
      }})",
                      order[0], order[1], order[2], order[3]));
  } while (std::ranges::next_permutation(order).found);
}

TEST(RecognitionTest, ScoresThatOthersReadAreNotCountedAsSpared) {
  const auto estimate = [](const std::string& results) {
    Graph graph =
        ParseGraph(Replaced(Simple(3, kMasked), "return %o", results));
    return *Must(FuseAttention(graph, WithAnyKernels()))[0]
                .phases[0]
                .decomposed_us;
  };
  double before = estimate("return %o");
  for (const std::string name : {"dots", "s", "p"}) {
    const std::string results = "return %o, %" + name;
    EXPECT_THAT(
        Fused(Replaced(Simple(3, kMasked), "return %o", results)).description,
        testing::EndsWith("; " + name + " is computed anyway, as an output"));
    const double spared = estimate(results);
    EXPECT_LT(spared, std::exchange(before, spared));
  }
}

TEST(RecognitionTest, ArmOneCannotReadItsOwnScores) {
  Fused(Simple(3, "%s = add(%dots, %dots)"));
  EXPECT_EQ(
      Recognise(
          Simple(2, "%t = transpose(%dots) {order=[1,0]} %s = add(%dots, %t)"))
          .decision.reason,
      Reason::kIntermediateEscapes);
  EXPECT_EQ(Recognise(Replaced(Simple(2, kPlain), "(%w, %v)", "(%w, %w)"))
                .decision.reason,
            Reason::kIntermediateEscapes);
  // The transposed keys are no secret of the site.
  Fused(Replaced(Simple(3, kMasked), "return %o", "return %o, %kt"));
}

TEST(RecognitionTest, MaskIsNeitherALengthNorCausal) {
  Given given = {{"q", {0}}, {"v", {1, 2, 3}}, {"keep", {0, 1, 1}}};
  EXPECT_THAT(Fused(Simple(3, kMasked), given), Gives({2.5, 2.5}));
  given["keep"] = {1, 0, 1};
  EXPECT_THAT(Fused(Simple(3, kMasked), given), Gives({2, 2}));
  EXPECT_THAT(Fused(Simple(2, "%s = add(%dots, %bias)"),
                    {{"q", {0}}, {"v", {1, 3}}, {"bias", {0}}}),
              Gives({2, 2}));
}

TEST(RecognitionTest, RowWithoutAVisibleKeyIsWhatTheGraphMakesIt) {
  const Given given = {{"v", {1, 3}}, {"keep", {0}}};
  EXPECT_THAT(Fused(Simple(2, kMasked), given), Gives({kNan, kNan}));
  EXPECT_THAT(Fused(Replaced(Simple(2, kMasked), "-inf", "-3.4e38"), given),
              Gives({2, 2}));
  EXPECT_THAT(
      Fused(Simple(2, kMasked, "%bad = isnan(%p) %w = select(%bad, %zero, %p)"),
            given),
      Gives({0, 0}));
}

TEST(RecognitionTest, MaskBroadcastsAlongItsOwnAxes) {
  const std::string text = R"(
    graph(%q: f32[2,2,2,4], %kt: f32[2,2,4,2], %v: f32[2,2,2,1],
          %keep: bool[2,1,1,2]) {
      %hide = constant() {value=f32[] [-inf]}
      %dots = matmul(%q, %kt)
      %s = select(%keep, %dots, %hide)
      %p = softmax(%s) {axis=3}
      %o = matmul(%p, %v)
      return %o
    })";
  const Given given = {{"v", {1, 3, 1, 3, 1, 3, 1, 3}}, {"keep", {1, 0, 0, 1}}};
  EXPECT_THAT(Fused(text, given), Gives({1, 1, 1, 1, 3, 3, 3, 3}));
  EXPECT_THAT(Fused(Replaced(text, "bool[2,1,1,2]", "bool[2,1,2]"), given),
              Gives({1, 1, 3, 3, 1, 1, 3, 3}));
}

// Four query heads. The shapes say where the two KV heads go before repeating.
std::string Grouped(const std::string& key_heads,
                    const std::string& value_heads) {
  return fmt::format(R"(
    graph(%q: f32[1,4,1,5], %k: f32[1,2,3,5], %v: f32[1,2,3,1]) {{
      %k1 = reshape(%k) {{shape=[1,{},3,5]}}
      %k2 = broadcast(%k1) {{shape=[1,2,2,3,5]}}
      %k3 = reshape(%k2) {{shape=[1,4,3,5]}}
      %v1 = reshape(%v) {{shape=[1,{},3,1]}}
      %v2 = broadcast(%v1) {{shape=[1,2,2,3,1]}}
      %v3 = reshape(%v2) {{shape=[1,4,3,1]}}
      %kt = transpose(%k3) {{order=[0,1,3,2]}}
      %dots = matmul(%q, %kt)
      %p = softmax(%dots) {{axis=3}}
      %o = matmul(%p, %v3)
      return %o
    }})",
                     key_heads, value_heads);
}

TEST(RecognitionTest, HeadsAreRepeatedAsTheGraphRepeatsThem) {
  const Given given = {{"v", {10, 10, 10, 20, 20, 20}}};
  EXPECT_THAT(Fused(Grouped("2,1", "2,1"), given), Gives({10, 10, 20, 20}));
  EXPECT_THAT(Fused(Grouped("1,2", "1,2"), given), Gives({10, 20, 10, 20}));
  for (const char* heads : {"2,1", "1,2"}) {
    EXPECT_THAT(Recognise(Grouped(heads, heads)).description,
                testing::HasSubstr("heads 4/2"));
  }
  Fused(Grouped("1,2", "2,1"));
}

TEST(RecognitionTest, SoftcapAndMaskKeepTheirOrder) {
  const Given given = {{"q", {0}}, {"v", {1, 100}}, {"keep", {1, 0}}};
  EXPECT_THAT(
      Fused(Simple(2, "%c = tanh(%dots) %s = select(%keep, %c, %hide)"), given),
      Gives({1, 1}));
  const Outcome late = Recognise(
      Simple(2, "%m = select(%keep, %dots, %hide) %s = tanh(%m)"), given);
  EXPECT_TRUE(late.decision.admitted());
  EXPECT_NEAR(late.output[0], 27.6, 0.05);
}

TEST(RecognitionTest, NearMissesNameTheirNodeAndARemedy) {
  ExpectMiss(Simple(3, "%i = cast(%dots) {to=i8} %s = cast(%i) {to=f32}"),
             Reason::kScoreFunction, "i");
  ExpectMiss(Simple(3, "%s = cumsum(%dots) {axis=1}"), Reason::kNoContraction,
             "s");
  ExpectMiss(Simple(3, kPlain, "%w = mul(%p, %dots)"), Reason::kNoContraction,
             "w");
  ExpectMiss(Simple(3, kPlain, "%w = cumsum(%p) {axis=1}"),
             Reason::kNoContraction, "w");
  ExpectMiss(Simple(3, kPlain, "%bad = isnan(%p) %w = select(%bad, %two, %p)"),
             Reason::kNoContraction, "w");
  ExpectMiss(
      Simple(
          3,
          "%r = reshape(%dots) {shape=[3,2]} %s = transpose(%r) {order=[1,0]}"),
      Reason::kLayout, "r");
  const std::string written_out =
      Replaced(Simple(2, kPlain), "%p = softmax(%s) {axis=1}", R"(
      %top = reduce(%s) {kind=max, axis=1} %shifted = sub(%s, %top)
      %e = exp(%shifted) %sum = reduce(%e) {axis=1} %p = div(%e, %sum))");
  Fused(written_out);
  ExpectMiss(Replaced(written_out, "(%e) {axis=1}", "(%e) {axis=0}"),
             Reason::kNormalisation, "e");
  ExpectMiss(Replaced(written_out, "%p = div(%e, %sum)",
                      "%d = add(%sum, %two) %p = div(%e, %d)"),
             Reason::kNormalisation, "d");
  EXPECT_THAT(
      Fused(Replaced(written_out, "max, axis=1", "max, axis=0")).description,
      testing::HasSubstr("s is computed anyway, for top"));
}

TEST(RecognitionTest, WorkBeyondAProgramsLimitsIsDeclined) {
  std::string chain = "%s0 = cast(%dots) {to=f32}";
  for (int i = 0; i <= kMaxScoreSides; ++i) {
    chain += fmt::format(R"(
        %b{0} = cumsum(%{2}) {{axis=1}} %t{0} = tanh(%s{0}) %s{1} = mul(%t{0}, %b{0}))",
                         i, i + 1, i == 0 ? "bias" : fmt::format("b{}", i - 1));
  }
  ExpectMiss(Simple(3, chain + " %s = neg(%s7)"), Reason::kScoreFunction, "s");
}

TEST(RecognitionTest, RouterOfExpertsIsNoCandidate) {
  Graph graph = ParseGraph(R"(
    graph(%x: f32[n,2], %experts: f32[n,2,4]) {
      %gate = constant() {value=f32[2,2] [1, 2, 3, 5]}
      %logits = matmul(%x, %gate)
      %p = softmax(%logits) {axis=1}
      %row = reshape(%p) {shape=[n,1,2]}
      %o = matmul(%row, %experts)
      return %o
    })");
  EXPECT_THAT(Must(FuseAttention(graph, WithAnyKernels())), testing::IsEmpty());
}

TEST(RecognitionTest, NearMissesOfLinearAttentionSayWhy) {
  const std::string text = R"(
    graph(%x: f32[n,4], %v: f32[n,2], %keep: bool[n,n]) {
      %zero = constant() {value=f32[] [0]}
      %epsilon = constant() {value=f32[] [0.5]}
      %above = max(%x, %zero) %below = min(%x, %zero) %e = exp(%below)
      %f = add(%above, %e)
      %ft = transpose(%f) {order=[1,0]}
      %dots = matmul(%f, %ft)
      %w = cast(%dots) {to=f32}
      %weighted = matmul(%w, %v)
      %sum = reduce(%w) {axis=1}
      %total = add(%sum, %epsilon)
      %o = div(%weighted, %total)
      return %o
    })";
  EXPECT_EQ(Fused(text).kind, "linear");
  const std::string clamped = Replaced(text, "add(%sum", "max(%sum");
  EXPECT_EQ(Recognise(clamped).kind, "linear");
  ExpectMiss(clamped, Reason::kNormalisation, "total");
  ExpectMiss(
      Replaced(text, "cast(%dots) {to=f32}", "select(%keep, %dots, %zero)"),
      Reason::kScoreFunction, "weighted");
  EXPECT_THAT(Fused(Replaced(text, "return %o", "return %o, %w")).description,
              testing::HasSubstr("w is computed anyway"));
}

TEST(RecognitionTest, ClassifierIsNoCandidate) {
  Graph graph =
      ParseGraph(Replaced(Simple(3, kPlain), "matmul(%w, %v)", "log(%w)"));
  EXPECT_THAT(Must(FuseAttention(graph, With({AnyKernel()}))),
              testing::IsEmpty());
}

TEST(RecognitionTest, SitesNeverShareAProduct) {
  for (const std::string rest :
       {"%p2 = softmax(%o) {axis=1} %y = matmul(%p2, %x)",
        "%d2 = matmul(%x, %x) %p2 = softmax(%d2) {axis=0} %y = matmul(%p, "
        "%p2)"}) {
    Graph graph = ParseGraph(
        R"(
      graph(%x: f32[3,3]) {
        %dots = matmul(%x, %x)
        %p = softmax(%dots) {axis=1})" +
        std::string(rest.starts_with("%p2") ? "%o = matmul(%p, %x)" : "") +
        rest + " return %y }");
    const Graph original = graph;
    const std::vector<Remark> remarks =
        Must(FuseAttention(graph, With({AnyKernel()})));
    ASSERT_EQ(remarks.size(), 2);
    EXPECT_EQ(CountBranches(graph), 1);
    EXPECT_NE(remarks[0].fused(), remarks[1].fused());
    EXPECT_TRUE(ArmsAgree(original, graph, Random(1).InputsFor(graph)));
  }
}

TEST(RecognitionTest, EveryElementwiseChainIsFused) {
  Random random(2);
  for (int trial = 0; trial < 200; ++trial) {
    std::string chain = "%s0 = cast(%dots) {to=f32} ";
    const int64_t steps = random.Int(1, 4);
    for (int64_t i = 0; i < steps; ++i) {
      const std::string step = random.Pick(
          {"mul(X, %two)", "mul(%zero, X)", "div(X, %two)", "neg(X)", "tanh(X)",
           "add(X, %bias)", "add(%two, X)", "sub(X, %bias)", "sub(%two, X)",
           "select(%keep, X, %hide)", "select(%more, %hide, X)",
           "select(%keep, %two, X)", "select(%more, X, %two)"});
      chain += fmt::format("%s{} = {} ", i + 1,
                           Replaced(step, "X", fmt::format("%s{}", i)));
    }
    chain += fmt::format("%s = cast(%s{}) {{to=f32}}", steps);
    Fused(Simple(3, chain), {{"keep", {1, 0, 1}}, {"more", {0, 1}}});
    ASSERT_FALSE(HasFailure()) << chain;
  }
}

}  // namespace
}  // namespace graft::test

// Sites that are more than one softmax times one tensor of values. The right
// numbers are worked out by hand, at a query of zeros.
#include "graft/passes/resolve.h"
#include "graft/tests/passes/recognised.h"

namespace graft::test {
namespace {

using testing::HasSubstr;

std::vector<const Node*> OpsOf(const Region& arm) {
  std::vector<const Node*> ops;
  for (const Node& node : arm.nodes) {
    if (node.IsAttention()) ops.push_back(&node);
  }
  return ops;
}

// One query, a cache of t keys and two new keys.
std::string SplitCache(const std::string& fill) {
  return fmt::format(R"(
    graph(%q: f32[1,4], %old: f32[4,t], %new: f32[4,2], %vold: f32[t,1],
          %vnew: f32[2,1], %keep: bool[t + 2]) {{
      %fill = constant() {{value=f32[] [{}]}}
      %s1 = matmul(%q, %old)
      %s2 = matmul(%q, %new)
      %dots = concat(%s1, %s2) {{axis=1}}
      %s = select(%keep, %dots, %fill)
      %p = softmax(%s) {{axis=1}}
      %p1 = slice(%p) {{axis=1, length=t}}
      %p2 = slice(%p) {{axis=1, start=t, length=2}}
      %o1 = matmul(%p1, %vold)
      %o2 = matmul(%p2, %vnew)
      %o = add(%o1, %o2)
      return %o
    }})",
                     fill);
}

TEST(MixtureTest, PartsCountByTheirKeysEvenBesideALowFill) {
  Given given = {
      {"q", {0}}, {"vold", {1, 2, 3}}, {"vnew", {4, 10}}, {"keep", {0}}};
  for (const char* fill : {"-1e4", "-1e9", "-3.4e38"})
    EXPECT_THAT(Fused(SplitCache(fill), given), Gives({4})) << fill;
  EXPECT_THAT(Fused(SplitCache("-inf"), given), Gives({kNan}));
  given["keep"] = {0, 0, 0, 1, 1};
  EXPECT_THAT(Fused(SplitCache("-inf"), given), Gives({7}));
  given["keep"] = {1, 0, 0, 0, 1};
  EXPECT_THAT(Fused(SplitCache("-1e9"), given), Gives({5.5}));
}

// A router's softmax leads to the products of its experts, as attention's does
// to the values.
TEST(MixtureTest, TheWeightsOfExpertsAreNotRead) {
  Graph graph = ParseGraph(
      R"(graph(%x: f32[n,16], %router: f32[16,4], %stack: f32[4,16,16]) {
      %logits = matmul(%x, %router)
      %p = softmax(%logits) {axis=1}
      %top = topk(%p) {axis=1, count=2}
      %chosen = reshape(%top) {shape=[2*n]}
      %token = reshape(%x) {shape=[n,1,16]}
      %copies = broadcast(%token) {shape=[n,2,16]}
      %rows = reshape(%copies) {shape=[2*n,16,1]}
      %experts = gather(%stack, %chosen) {axis=0, wrap=true}
      %each = matmul(%experts, %rows)
      %outputs = reshape(%each) {shape=[n,2,16]}
      %tokens = iota() {length=n}
      %column = reshape(%tokens) {shape=[n,1]}
      %kept = gather(%p, %column, %top) {axis=0, wrap=true}
      %total = reduce(%kept) {kind=sum, axis=1}
      %normalised = div(%kept, %total)
      %shares = reshape(%normalised) {shape=[n,2,1]}
      %terms = mul(%outputs, %shares)
      %y = reduce(%terms) {kind=sum, axis=1}
      return %y })");
  bool read = false;
  graph.body.nodes[graph.body.parameters()[2].node].op =
      Constant{Tensor::Lazy(DType::kF32, {4, 16, 16}, [&] {
        read = true;
        return Tensor(DType::kF32, {4, 16, 16});
      })};
  ASSERT_OK(FuseAttention(graph, WithAnyKernels()));
  EXPECT_FALSE(read);
}

TEST(MixtureTest, CacheIsReadWhereItLies) {
  const std::string text = SplitCache("-inf");
  const std::string joined =
      Replaced(text, "%o = add(%o1, %o2)",
               "%v = concat(%vold, %vnew) {axis=0} %o = matmul(%p, %v)");
  for (const std::string& spelling : {text, joined}) {
    Graph graph = ParseGraph(spelling);
    graph.body = RemoveDeadNodes(std::move(graph.body));
    ASSERT_EQ(Must(FuseAttention(graph, WithAnyKernels())).size(), 1);
    const Region& arm = FusedArm(graph);
    ASSERT_EQ(OpsOf(arm).size(), 2);
    for (const Node* op : OpsOf(arm)) {
      for (Value x : {op->operands[1], op->operands[2]}) {
        while (arm.node(x).IsLayout()) x = arm.node(x).operands[0];
        EXPECT_THAT(arm.node(x).name,
                    testing::AnyOf("old", "new", "vold", "vnew"));
      }
    }
  }
}

TEST(MixtureTest, PartWhoseOutputIsAlsoReadAloneStaysRight) {
  const Graph original = ParseGraph(R"(
    graph(%q: f32[2,4], %k1: f32[4,3], %k2: f32[4,2], %v1: f32[3,2],
          %v2t: f32[2,2]) {
      %s1 = matmul(%q, %k1) %e1 = exp(%s1) %t1 = reduce(%e1) {axis=1}
      %s2 = matmul(%q, %k2) %e2 = exp(%s2) %t2 = reduce(%e2) {axis=1}
      %total = add(%t1, %t2) %p1 = div(%e1, %total) %p2 = div(%e2, %total)
      %v2 = transpose(%v2t) {order=[1,0]}
      %o1 = matmul(%p1, %v1) %o2 = matmul(%p2, %v2) %o = add(%o1, %o2)
      return %o, %o2
    })");
  Graph graph = original;
  Must(FuseAttention(graph, WithAnyKernels()));
  EXPECT_EQ(CountBranches(graph), 1);
  EXPECT_TRUE(ArmsAgree(original, graph, Random(1).InputsFor(graph)));
}

TEST(MixtureTest, KeysWithoutValuesStillCount) {
  const std::string text =
      Replaced(SplitCache("-inf"), "%o = add(%o1, %o2)", "%o = neg(%o2)");
  EXPECT_THAT(Fused(text, {{"q", {0}}, {"vnew", {4, 6}}, {"keep", {1}}}),
              Gives({-2}));
}

// Two queries and three keys. `weights` makes %w of the scores.
std::string Reweighed(const std::string& weights) {
  return fmt::format(R"(
    graph(%q: f32[2,4], %kt: f32[4,3], %v: f32[3,1], %keep: bool[2,3],
          %late: bool[2,3], %factor: f32[2,3]) {{
      %zero = constant() {{value=f32[] [0]}}
      %fill = constant() {{value=f32[] [-1e9]}}
      %dots = matmul(%q, %kt)
      %s = select(%keep, %dots, %fill)
      {}
      %o = matmul(%w, %v)
      return %o
    }})",
                     weights);
}

TEST(MixtureTest, WeightsAfterTheSoftmaxAreNotNormalisedAgain) {
  const Given given = {{"q", {0}},
                       {"v", {3, 6, 12}},
                       {"keep", {1, 1, 0, 0, 0, 0}},
                       {"late", {1, 0, 1, 0, 1, 1}},
                       {"factor", {2, -1, 5, 1, 0.5, -2}}};
  const auto after = [&](const std::string& weights) {
    return Fused(Reweighed("%p = softmax(%s) {axis=1} " + weights), given);
  };
  EXPECT_THAT(after("%w = select(%keep, %p, %zero)"), Gives({4.5, 0}));
  EXPECT_THAT(after("%w = select(%late, %p, %zero)"), Gives({1.5, 6}));
  EXPECT_THAT(after("%w = mul(%factor, %p)"), Gives({0, -6}));
  EXPECT_THAT(after(R"(
      %one = constant() {value=f32[] [1]} %m = select(%late, %p, %zero)
      %sum = reduce(%m) {axis=1} %d = add(%sum, %one) %w = div(%m, %d))"),
              Gives({1, 3.6}));
}

TEST(MixtureTest, SigmoidIsNotNormalised) {
  EXPECT_THAT(
      Fused(Reweighed("%w = sigmoid(%s)"),
            {{"q", {0}}, {"v", {3, 6, 12}}, {"keep", {1, 1, 0, 0, 0, 0}}}),
      Gives({4.5, 0}));
}

TEST(MixtureTest, GatedLayersAreNoCandidates) {
  for (const char* weights :
       {"%g = sigmoid(%dots) %w = mul(%g, %dots)", "%w = tanh(%dots)",
        "%g = sigmoid(%dots) %up = matmul(%q, %kt) %w = mul(%g, %up)"}) {
    Graph graph = ParseGraph(Reweighed(weights));
    EXPECT_THAT(Must(FuseAttention(graph, WithAnyKernels())),
                testing::IsEmpty())
        << weights;
  }
}

constexpr const char* kDifferential = R"(
    graph(%q: f32[n,4], %k1: f32[4,n], %k2: f32[4,n], %v: f32[n,2]) {
      %s1 = matmul(%q, %k1) %first = softmax(%s1) {axis=1}
      %s2 = matmul(%q, %k2) %second = softmax(%s2) {axis=1}
      %w = sub(%first, %second)
      %o = matmul(%w, %v)
      return %o
    })";

TEST(MixtureTest, SitesOfOneBranchKeepTheirNamesAndShareAPin) {
  Graph graph = ParseGraph(kDifferential);
  for (const ArmPolicy policy : {ArmPolicy::kDecomposed, ArmPolicy::kFused}) {
    FuseOptions options = WithAnyKernels();
    options.arm.pins = {{"second", policy}};
    const std::vector<Remark> remarks = Must(FuseAttention(graph, options));
    ASSERT_EQ(remarks.size(), 2);
    EXPECT_EQ(remarks[0].node, "first");
    EXPECT_EQ(remarks[1].node, "second");
    const int arm = policy == ArmPolicy::kFused ? 1 : 0;
    for (const Remark& remark : remarks) EXPECT_EQ(remark.phases[0].arm, arm);
    graph = ParseGraph(Print(graph));
    EXPECT_EQ(CountBranches(graph), 1);
    EXPECT_EQ(
        Must(ResolveBranches(graph, {}, Gpu(90), {AnyKernel()})).fused_sites,
        2 * arm);
  }
}

TEST(MixtureTest, OneKernelMustAdmitEveryPart) {
  KernelEnvelope kernel = AnyKernel();
  kernel.keys.min = 2;
  Graph graph = ParseGraph(SplitCache("-inf"));
  graph.symbols["t"] = {2, 9};
  EXPECT_TRUE(Must(FuseAttention(graph, With({kernel})))[0].fused());
  kernel.keys.min = 3;
  graph = ParseGraph(SplitCache("-inf"));
  graph.symbols["t"] = {3, 9};
  EXPECT_EQ(
      Must(FuseAttention(graph, With({kernel})))[0].phases[0].decision.reason,
      Reason::kKeyLength);
}

TEST(MixtureTest, LengthThatIsAProductIsBoundedByWhatCanBeAllocated) {
  const auto decide = [](const SymbolRanges& ranges, const char* keys) {
    Graph graph = ParseGraph(fmt::format(R"(
      graph(%x: f32[h,w,8], %kt: f32[8,{0}], %v: f32[{0},8]) {{
        %q = reshape(%x) {{shape=[h*w,8]}}
        %s = matmul(%q, %kt) %p = softmax(%s) {{axis=1}} %o = matmul(%p, %v)
        return %o
      }})",
                                         keys));
    graph.symbols = ranges;
    return Must(FuseAttention(graph, WithAnyKernels()))[0].phases[0].decision;
  };
  EXPECT_TRUE(decide({}, "h*w").admitted());
  EXPECT_TRUE(decide({}, "2").admitted());
  // Arm 0 can be planned for these, and they hold lengths beyond 32 bits.
  const Range large = {1, 1 << 16};
  EXPECT_EQ(decide({{"h", large}, {"w", large}}, "2").reason,
            Reason::kQueryLength);
  const Range fixed = {1 << 16, 1 << 16};
  EXPECT_THAT(decide({{"h", fixed}, {"w", fixed}}, "h*w").text,
              HasSubstr("not 4294967296"));
}

}  // namespace
}  // namespace graft::test

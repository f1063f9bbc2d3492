// Sizes from data, conditionals and loops, through a session.
#include "graft/ir/builder.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/text.h"
#include "graft/passes/convert_precision.h"
#include "graft/passes/stages.h"
#include "graft/runtime/verify.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/random_control.h"

namespace graft::test {
namespace {

constexpr const char* kPrefix = R"(
  graph(%x: f32[rows,2], %count: i32[]) {
    %n = measure(%count) {size=n}
    %front = slice(%x) {length=n}
    %y = exp(%front)
    return %y, %n
  })";

// Each iteration attends over the keys so far, and adds its result to them.
constexpr const char* kGrowingCache = R"(
  graph(%first: f32[1,2,1,16], %w: f32[16,16], %count: i64[]) {
    %yes = constant() {value=bool[] [1]}
    %all = loop(%count, %yes, %first, %first, %w)
        {index=i, carried=2, types=[f32[1,2,1,16], f32[1,2,total,16]]}
    region (%last: f32[1,2,1,16], %keys: f32[1,2,past,16], %w: f32[16,16]) {
      %q = matmul(%last, %w)
      %turned = transpose(%keys) {order=[0,1,3,2]}
      %scores = matmul(%q, %turned)
      %p = softmax(%scores) {axis=3}
      %o = matmul(%p, %keys)
      %next = tanh(%q)
      %sum = add(%o, %next)
      %more = concat(%keys, %sum) {axis=2}
      %yes = constant() {value=bool[] [1]}
      return %yes, %sum, %more
    }
    return %all#1 as keys
  })";

// Looks up entries for as long as it is told to.
constexpr const char* kChase = R"(
  graph(%next: i64[4], %count: i64[]) {
    %yes = constant() {value=bool[] [1]}
    %start = constant() {value=i64[] [0]}
    %end = loop(%count, %yes, %start, %next) {index=i, carried=1, types=[i64[]]}
    region (%at: i64[], %next: i64[4]) {
      %to = gather(%next, %at)
      %yes = constant() {value=bool[] [1]}
      return %yes, %to
    }
    return %end
  })";

Tensor Int(int64_t value) { return Tensor::FromInts(DType::kI64, {}, {value}); }

class ControlTest : public DeviceTest {
 protected:
  void ExpectMatches(Session& session, const Graph& graph,
                     const TensorMap& inputs, double tolerance = 1e-4) {
    const TensorMap outputs = Must(session.Run(inputs));
    const auto expected =
        Expected(graph, inputs, Must(BindSizes(graph, inputs)));
    for (size_t i = 0; i < expected.size(); ++i)
      ASSERT_TRUE(
          Near(outputs.at(graph.result_names[i]), expected[i], tolerance));
  }

  TensorMap CacheInputs(int64_t count) {
    return {{"first", random_.Values(DType::kF32, {1, 2, 1, 16})},
            {"w", random_.Values(DType::kF32, {16, 16}, 0.1)},
            {"count", Int(count)}};
  }

  Random random_{1};
};

TEST_P(ControlTest, APlanGrowsWithASizeFromDataAndIsThenKept) {
  const Graph graph = ParseGraph(kPrefix);
  Session session =
      Must(Session::Create(graph, device(), {.bounds = {{"rows", {0, 300}}}}));
  const Tensor x = random_.Values(DType::kF32, {300, 2});
  for (const int64_t count : {3, 0, 40, 300})
    ExpectMatches(session, graph, {{"x", x}, {"count", Int(count)}});
  const DeviceCounts before = device()->counts();
  for (const int64_t count : {1, 299, 0, 41})
    ExpectMatches(session, graph, {{"x", x}, {"count", Int(count)}});
  EXPECT_EQ(device()->counts(), before);
}

TEST_P(ControlTest, ASizePastItsBoundIsNamedAndTheSessionGoesOn) {
  const Graph graph = ParseGraph(kPrefix);
  Session session = Must(Session::Create(
      graph, device(), {.bounds = {{"rows", {0, 9}}, {"n", {0, 6}}}}));
  const Tensor x = random_.Values(DType::kF32, {4, 2});
  for (const auto& [count, message] :
       {std::pair(7, "%n = measure: the size n is 7, but must be in 0..6"),
        {-1, "the size n is -1"},
        {5, "n entries from 0 on are outside an axis of rows"}}) {
    EXPECT_ERROR(session.Run({{"x", x}, {"count", Int(count)}}), message);
    ExpectMatches(session, graph, {{"x", x}, {"count", Int(4)}});
  }
}

TEST_P(ControlTest, ASizeTooLargeForTheDeviceIsAnError) {
  const Graph graph = ParseGraph(R"(
    graph(%count: i64[]) {
      %n = measure(%count) {size=n}
      %one = constant() {value=f32[] [1]}
      %y = broadcast(%one) {shape=[n,n]}
      return %y
    })");
  Session session = Must(Session::Create(graph, device()));
  EXPECT_TRUE(absl::IsResourceExhausted(
      session.Run({{"count", Int(1 << 19)}}).status()));
  ExpectMatches(session, graph, {{"count", Int(3)}});
}

TEST_P(ControlTest, AttentionFusesInALoopWhoseCacheGrows) {
  const Graph graph = ParseGraph(kGrowingCache);
  Session session =
      Must(Session::Create(graph, device(), {.arm = ArmPolicy::kFused}));
  for (const int64_t count : {0, 40, 3})
    ExpectMatches(session, graph, CacheInputs(count));
  ASSERT_EQ(session.remarks().size(), 1);
  EXPECT_EQ(session.fused_sites(), 1);
}

TEST_P(ControlTest, ALoopIsNarrowedWithTheRest) {
  const Graph graph = ParseGraph(kGrowingCache);
  const Graph narrow = Must(ConvertPrecision(graph, DType::kF16));
  EXPECT_TRUE(PrintsInOrder(narrow, {"region", "matmul", ": f16[1,2,1,16]"}));
  Session session = Must(Session::Create(narrow, device()));
  TensorMap inputs = CacheInputs(4);
  ExpectMatches(session, graph, inputs, reference::Tolerance(DType::kF16));
  inputs["w"] = random_.Values(DType::kF32, {16, 16}, 1e4);
  EXPECT_ERROR(session.Run(inputs), "overflows f16");
}

TEST_P(ControlTest, VerifyChecksTheSitesThatTheInputsReach) {
  const auto site = [&](int64_t count) {
    return Must(VerifySites(ParseGraph(kGrowingCache), device(),
                            {.inputs = CacheInputs(count)}))
        .at(0)
        .sites.at(0);
  };
  EXPECT_GE(site(2).arms.size(), 2);
  EXPECT_TRUE(site(2).passed());
  EXPECT_EQ(site(0).decision.text, "these inputs do not reach it");
}

TEST_P(ControlTest, ALoopWithoutEndStopsAtAFaultOrAnInterrupt) {
  Session session = Must(Session::Create(ParseGraph(kChase), device()));
  const auto run = [&](int64_t last, int64_t count) {
    return session.Run(
        {{"next", Tensor::FromInts(DType::kI64, {4}, {1, 2, 3, last})},
         {"count", Int(count)}});
  };
  EXPECT_ERROR(run(4, INT64_MAX), "index 4");
  {
    Interrupt interrupt([] { return true; });
    const InterruptScope scope(&interrupt);
    EXPECT_TRUE(absl::IsCancelled(run(0, INT64_MAX).status()));
  }
  EXPECT_EQ(Must(run(0, 6)).at("end"), Int(2));
}

TEST_P(ControlTest, OnlyTheRegionThatIsTakenRuns) {
  const Graph graph = ParseGraph(R"(
    graph(%c: bool[], %x: f32[3], %at: i64[]) {
      %y = if(%c, %x, %at) {types=[f32[n]]}
      then (%x: f32[3], %at: i64[]) {
        %one = gather(%x, %at)
        %y = reshape(%one) {shape=[1]}
        return %y
      }
      else (%x: f32[3], %at: i64[]) {
        return %x
      }
      return %y
    })");
  Session session = Must(Session::Create(graph, device()));
  TensorMap inputs = {{"x", random_.Values(DType::kF32, {3})}, {"at", Int(7)}};
  inputs["c"] = Tensor::FromInts(DType::kBool, {}, {1});
  EXPECT_ERROR(session.Run(inputs), "index 7");
  inputs["c"] = Tensor::FromInts(DType::kBool, {}, {0});
  EXPECT_EQ(Must(session.Run(inputs)).at("y"), inputs["x"]);
}

TEST_P(ControlTest, RandomGraphsMatchTheReference) {
  for (uint64_t seed = 0; seed < (on_gpu() ? 6 : 40); ++seed) {
    Random random(seed);
    const Graph graph = RandomControlGraph(random);
    const std::string text = Print(graph);
    SCOPED_TRACE(text);
    ASSERT_EQ(Print(ParseGraph(text)), text);
    Session session =
        Must(Session::Create(graph, device(), {.bounds = {{"rows", {0, 12}}}}));
    for (int run = 0; run < 3; ++run)
      ExpectMatches(session, graph,
                    random.InputsFor(graph, {{"rows", random.Int(0, 12)}}));
  }
}

GRAFT_ON_BOTH_BACKENDS(ControlTest);

TEST(StagesTest, IndependentSizesShareAStageAndWorkComesLate) {
  const std::vector<Stage> stages = Must(SplitIntoStages(ParseGraph(R"(
    graph(%x: f32[9,9], %i: i64[], %j: i64[]) {
      %large = exp(%x)
      %a = abs(%i)
      %n = measure(%a) {size=n}
      %rows = slice(%large) {length=n}
      %b = abs(%j)
      %m = measure(%b) {size=m}
      %y = slice(%rows) {axis=1, length=m}
      return %y
    })")));
  ASSERT_EQ(stages.size(), 2);
  EXPECT_EQ(stages[0].controls.size(), 2);
  EXPECT_EQ(stages[0].outputs.size(), 2);
  EXPECT_TRUE(PrintsInOrder(stages[1].graph, {"exp", "slice", "slice"}));
}

TEST(ControlTypesTest, RegionsMustFitTheirOps) {
  for (const auto& [from, to, message] :
       std::vector<std::array<const char*, 3>>{
           {"carried=1", "carried=2", "cannot carry 2 values"},
           {"types=[i64[]]", "types=[i32[]]",
            "the carried operands are (i64[])"},
           {"return %yes, %to", "return %to, %to", "the region's results are"},
           {"loop(%count, %yes,", "loop(%yes, %count,",
            "an i64[] and a bool[]"},
           {"%start, %next)", "%start)", "the operands after the condition"}})
    EXPECT_ERROR(Parse(Replaced(kChase, from, to)), message);
  EXPECT_ERROR(Parse(Replaced(kPrefix, "measure(%count)", "measure(%x)")),
               "f32[rows,2] is not an integer scalar");
}

}  // namespace
}  // namespace graft::test

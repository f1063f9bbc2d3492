#include "graft/runtime/verify.h"

#include "graft/frontends/model_file.h"
#include "graft/ir/text.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

// The table takes indices below 20, which no type says.
constexpr const char* kLookUp = R"(
  graph(%ids: i64[1,2,n], %table: f32[20,16], %gain: f32[]) {
    %x = gather(%table, %ids) {axis=0}
    %q = mul(%x, %gain)
    %site = attention(%q, %x, %x) {causal=true}
    return %site
  })";

class VerifyTest : public DeviceTest {
 protected:
  Graph Fused(const char* text) const {
    Graph graph = ParseGraph(text);
    Must(FuseAttention(graph,
                       {device()->info().backend,
                        {ProductionCapability().kernels, {device()->info()}},
                        ArmPolicy::kFused}));
    return graph;
  }

  SiteReport Check(const Graph& graph, double gain) const {
    Random random(1);
    std::vector<int64_t> ids(24);
    for (int64_t& id : ids) id = random.Int(0, 19);
    const TensorMap inputs = {
        {"ids", Tensor::FromInts(DType::kI64, {1, 2, 12}, ids)},
        {"table", random.Values(DType::kF32, {20, 16})},
        {"gain", Tensor::FromDoubles(DType::kF32, {}, {gain})}};
    return Must(VerifySites(graph, device(), {.inputs = inputs}))
        .at(0)
        .sites.at(0);
  }
};

TEST_P(VerifyTest, ChecksEveryKernelInBothPhases) {
  const std::vector<PhaseReport> phases = Must(
      VerifySites(Must(LoadModel(Example("tiny-llama/model.onnx"))), device()));
  ASSERT_EQ(phases.size(), 2);
  for (const PhaseReport& phase : phases) {
    ASSERT_EQ(phase.sites.size(), 2);
    for (const SiteReport& site : phase.sites) {
      ASSERT_GE(site.arms.size(), 2);
      for (const ArmReport& arm : site.arms) {
        EXPECT_TRUE(arm.passed) << arm.kernel;
        EXPECT_GT(arm.relative_error, 0);
        EXPECT_LT(arm.relative_error, site.tolerance);
        EXPECT_GT(arm.microseconds, 0);
      }
    }
  }
}

TEST_P(VerifyTest, JudgesOnTheValuesThatReachTheSite) {
  // The softcap is wrong, but leaves small scores as they are.
  const Graph wrong = ParseGraph([&] {
    std::string text = Print(Fused(kLookUp));
    return text.insert(text.rfind("causal=true"), "softcap=30, ");
  }());
  EXPECT_TRUE(Check(wrong, 1e-3).arms.at(1).passed);
  const SiteReport site = Check(wrong, 0.3);
  EXPECT_TRUE(site.arms.at(0).passed);
  EXPECT_FALSE(site.arms.at(1).passed);
}

TEST_P(VerifyTest, TellsHowMuchWasNan) {
  const SiteReport site = Check(ParseGraph(kLookUp), kNan);
  EXPECT_EQ(site.nan_share, 1);
  EXPECT_FALSE(site.arms.at(1).passed);
}

TEST_P(VerifyTest, MadeUpInputsShrinkUntilTheModelRuns) {
  const PhaseReport phase =
      Must(VerifySites(ParseGraph(kLookUp), device())).at(0);
  EXPECT_EQ(phase.sizes.at("n"), 18);
  EXPECT_TRUE(phase.sites.at(0).arms.at(1).passed);
  EXPECT_ERROR(
      VerifySites(ParseGraph(Replaced(kLookUp, "%x = gather(%table, %ids)",
                                      "%far = constant() {value=i64[] [99]}\n"
                                      "%at = add(%ids, %far)\n"
                                      "%x = gather(%table, %at)")),
                  device()),
      "refuses made-up inputs");
}

TEST_P(VerifyTest, MeasurementsDecideTheSession) {
  const Graph graph = ParseGraph(kLookUp);
  VerifyOptions options;
  EXPECT_THAT(Must(MeasureSites(graph, device(), options)), testing::IsEmpty());
  ArmRequest& request = options.arm = ArmPolicy::kMeasured;
  request.measurements = Must(MeasureSites(graph, device(), options));
  ASSERT_EQ(request.measurements.at(0).kernel, "");
  for (const double decomposed : {0.0, 1e9}) {
    request.measurements[0].microseconds = decomposed;
    Session session =
        Must(Session::Create(graph, device(), {request, {{"n", {1, 8}}}}));
    EXPECT_EQ(session.fused_sites(), decomposed > 0 ? 1 : 0);
    EXPECT_ERROR(session.TimeLastRun(), "no successful run");
  }
}

GRAFT_ON_BOTH_BACKENDS(VerifyTest);

}  // namespace
}  // namespace graft::test

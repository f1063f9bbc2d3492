// Pins, named kernels and selection by measurement.
#include "graft/tests/passes/fixtures.h"

namespace graft::test {
namespace {

using testing::ElementsAre;

constexpr const char* kThreeSites = R"(
  graph(%x: f16[1,2,1,8], %kv: f16[1,2,6,8], %long: f16[1,2,4,8]) {
    %layer.0.self = attention(%x, %kv, %kv)
    %layer.0.cross = attention(%layer.0.self, %kv, %kv)
    %layer.1.self = attention(%long, %kv, %kv)
    return %layer.0.cross, %layer.1.self
  })";

class ArmRequestTest : public testing::Test {
 protected:
  absl::StatusOr<std::vector<Remark>> Fuse(const ArmRequest& request) {
    FuseOptions options = With({DecodeKernel(), AnyKernel()});
    options.arm = request;
    return FuseAttention(graph_, options);
  }

  // The kernel that each site runs; "" for arm 0.
  std::vector<std::string> Kernels(const ArmRequest& request) {
    std::vector<std::string> kernels;
    for (const Remark& remark : Must(Fuse(request))) {
      const PhaseOutcome& outcome = remark.phases.at(0);
      kernels.push_back(outcome.arm == 1 ? outcome.kernel : "");
    }
    return kernels;
  }

  static ArmRequest Pinned(std::vector<SitePin> pins) {
    ArmRequest request = ArmPolicy::kFused;
    request.pins = std::move(pins);
    return request;
  }

  Graph graph_ = ParseGraph(kThreeSites);
};

TEST_F(ArmRequestTest, NamedKernelIsUsedAndSaved) {
  EXPECT_THAT(Kernels({ArmPolicy::kAuto, "any"}), testing::Each("any"));
  EXPECT_THAT(Kernels({}), testing::Each("any"));
}

TEST_F(ArmRequestTest, NamedKernelIsNeverReplaced) {
  ASSERT_OK(Fuse(ArmPolicy::kFused));
  const Decision decision =
      Must(Fuse({ArmPolicy::kFused, "decode"})).at(2).phases.at(0).decision;
  EXPECT_EQ(decision.reason, Reason::kQueryLength);
  EXPECT_EQ(decision.remedy, "name any instead, or no kernel");
  EXPECT_THAT(Kernels({}), ElementsAre("decode", "decode", ""));
}

TEST_F(ArmRequestTest, PinsGoByNamePatternOrNumber) {
  const auto without = [&](const std::string& sites) {
    return Kernels(Pinned({{sites, ArmPolicy::kDecomposed}}));
  };
  EXPECT_THAT(without("layer.0.cross"), ElementsAre("decode", "", "any"));
  EXPECT_THAT(without("*.self"), ElementsAre("", "decode", ""));
  EXPECT_THAT(without("l*0*s*"), ElementsAre("", "", "any"));
  EXPECT_THAT(without("2"), ElementsAre("decode", "decode", ""));
  EXPECT_THAT(without("1-2"), ElementsAre("decode", "", ""));
}

TEST_F(ArmRequestTest, LaterPinWinsAndKeepsWhatItLeavesOut) {
  EXPECT_THAT(Kernels(Pinned({{"*", ArmPolicy::kDecomposed, "any"},
                              {"1", ArmPolicy::kFused}})),
              ElementsAre("", "any", ""));
}

TEST_F(ArmRequestTest, UnknownNameIsAnErrorThatChangesNothing) {
  const std::string before = Print(graph_);
  EXPECT_ERROR(Fuse({ArmPolicy::kFused, "fast"}),
               "no cuda kernel is named \"fast\"; there are: decode, any");
  EXPECT_ERROR(Fuse(Pinned({{"0", std::nullopt, "fast"}})), "\"fast\"");
  for (const char* sites : {"3", "2-1", "-1", "", "layer.0", "*self*self"})
    EXPECT_ERROR(Fuse(Pinned({{sites}})), "numbered 0 to 2");
  ArmRequest request;
  request.measurements = {{.site = 3}};
  EXPECT_ERROR(Fuse(request), "a measurement is of site 3");
  EXPECT_EQ(Print(graph_), before);
}

TEST_F(ArmRequestTest, MeasurementChoosesTheFastestThatIsAdmitted) {
  ArmRequest request = ArmPolicy::kMeasured;
  EXPECT_THAT(Kernels(request), testing::Each(""));
  request.measurements = {
      {0, "run", "", 9},    {0, "run", "decode", 5}, {0, "run", "any", 4},
      {1, "run", "", 5},    {1, "run", "decode", 5}, {1, "other", "any", 1},
      {2, "run", "any", 8}, {2, "run", "decode", 1}, {2, "run", "", 9}};
  EXPECT_THAT(Kernels(request), ElementsAre("any", "", "any"));
  EXPECT_THAT(Kernels({}), ElementsAre("any", "", "any")) << "as saved";
  request.kernel = "decode";
  EXPECT_THAT(Kernels(request), ElementsAre("decode", "", ""));
}

}  // namespace
}  // namespace graft::test

// Envelopes and devices as an embedder writes them, and the list of candidates.
#include "graft/passes/decode_flash.h"
#include "graft/passes/resolve.h"
#include "graft/tests/passes/fixtures.h"

namespace graft::test {
namespace {

TEST(CapabilityTest, EveryEntryNamesAMalformedField) {
  using K = KernelEnvelope;
  using D = DeviceInfo;
  const Graph graph = ParseGraph(
      "graph(%q: f16[1,2,1,8]) { %o = attention(%q, %q, %q) return %o }");
  for (const auto& [change, message] :
       std::vector<std::pair<std::function<void(K&, D&)>, std::string>>{
           {[](K& k, D&) { k.head_dim_step = 0; },
            "\"any\": head_dim_step is 0"},
           {[](K& k, D&) { k.head_dim_step = -1; }, "head_dim_step is -1"},
           {[](K& k, D&) { k.cost->row_tile = 0; }, "cost.row_tile is 0"},
           {[](K& k, D&) { k.cost->block_rows = -1; }, "cost.block_rows is -1"},
           {[](K& k, D&) { k.cost->launches = kNan; }, "cost.launches is nan"},
           {[](K& k, D&) { k.cost->flops_share = 0; }, "flops_share is 0"},
           {[](K& k, D&) { k.cost->bandwidth_share = kNan; }, "share is nan"},
           {[](K& k, D&) { k.sm = {90, 80}; }, "sm is the empty range"},
           {[](K& k, D&) { k.keys = {1, 0}; }, "keys is the empty range"},
           {[](K& k, D&) { k.dtypes.clear(); }, "dtypes is empty"},
           {[](K& k, D&) { k.name = ""; }, "has no name"},
           {[](K&, D& d) { d.speed->bytes_per_us = 0; },
            "(sm_90): speed.bytes_per_us is 0"},
           {[](K&, D& d) { d.speed->launch_us = -1; }, "launch_us is -1"},
           {[](K&, D& d) { d.multiprocessors = -4; },
            "multiprocessors is -4"}}) {
    FuseOptions options = With({AnyKernel()});
    FlashArmCapability& capability = options.capability;
    change(capability.kernels[0], capability.topology[0]);
    Graph copy = graph;
    EXPECT_ERROR(FuseAttention(copy, options), message);
    EXPECT_ERROR(OfferDecodeFlashArm(copy, DecodeFlashSpec{}, capability),
                 message);
    EXPECT_ERROR(FlashDecodeAdmissible(copy, {}, capability), message);
    EXPECT_ERROR(
        ResolveBranches(copy, {}, capability.topology[0], capability.kernels),
        message);
    const Decision decision =
        ChooseKernel({}, capability, Backend::kCuda).decision;
    EXPECT_FALSE(decision.admitted());
    EXPECT_THAT(decision.text, testing::HasSubstr(message));
  }
}

TEST(CapabilityTest, CandidatesAreTheAdmittedKernelsCheapestFirst) {
  const auto kernel = [](const char* name, std::optional<KernelCost> cost) {
    KernelEnvelope made = AnyKernel();
    made.name = name;
    made.cost = cost;
    return made;
  };
  const std::array kernels = {
      kernel("unknown", {}), kernel("slow", KernelCost{9}), DecodeKernel(),
      kernel("fast", KernelCost{2}), kernel("tied", KernelCost{2})};
  std::vector<std::string> names;
  for (const Admission& each : RankKernels({.queries = 2}, kernels, Gpu(90)))
    names.push_back(each.kernel);
  EXPECT_THAT(names, testing::ElementsAre("fast", "tied", "slow", "unknown"));
}

}  // namespace
}  // namespace graft::test

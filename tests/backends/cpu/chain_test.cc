// The chains that the CPU fuses by default.
#include "graft/tests/backends/cpu/instruction_sets.h"
#include "graft/tests/support/fusion_case.h"

namespace graft::test {
namespace {

class CpuChainTest : public InstructionSetTest {
 protected:
  // Returns the number of chains.
  static int64_t ExpectBitsOfUnfused(const Graph& graph, Random& random,
                                     const std::vector<int64_t>& rows = {1}) {
    const std::shared_ptr<Device> device = Must(OpenDevice("cpu"));
    SessionOptions options{.bounds = {{"n", {0, std::ranges::max(rows)}}}};
    Session fused = Must(Session::Create(graph, device, options));
    options.fusions = {};
    Session plain = Must(Session::Create(graph, device, options));
    for (const int64_t n : rows) {
      const TensorMap inputs = random.InputsFor(graph, {{"n", n}});
      EXPECT_EQ(Must(fused.Run(inputs)), Must(plain.Run(inputs))) << n;
    }
    return std::ranges::count_if(fused.fusions(), [](const Remark& remark) {
      return remark.phases[0].arm == 1;
    });
  }
};

TEST_P(CpuChainTest, ANormAndAnActivationAreOneEach) {
  constexpr const char* kText =
      R"(graph(%x: T[2,n,W], %r: T[n,2,W], %g: T[W], %s: T[n,1], %m: bool[W]) {
    %tiny = constant() {value=T[] [0.01]}
    %turned = transpose(%r) {order=[1,0,2]}
    %sum = add(%x, %turned)
    %mean = reduce(%sum) {kind=mean, axis=2}
    %centred = sub(%sum, %mean)
    %squares = mul(%centred, %centred)
    %total = reduce(%squares) {kind=sum, axis=2}
    %safe = add(%total, %tiny)
    %size = sqrt(%safe)
    %normed = div(%centred, %size)
    %y = mul(%normed, %g)
    %share = sigmoid(%s)
    %scaled = mul(%y, %share)
    %active = erf(%scaled)
    %picked = select(%m, %active, %tiny)
    %z = cast(%picked) {to=f16}
    return %y, %z })";
  Random random(1);
  for (const char* dtype : {"f32", "bf16"}) {
    for (const char* width : {"3", "96", "1000"}) {
      SCOPED_TRACE(fmt::format("{} {}", dtype, width));
      const Graph graph =
          ParseGraph(absl::StrReplaceAll(kText, {{"T", dtype}, {"W", width}}));
      EXPECT_GE(ExpectBitsOfUnfused(graph, random, {67, 1, 0, 8}), 1);
    }
  }
  EXPECT_EQ(ExpectBitsOfUnfused(ParseGraph(absl::StrReplaceAll(
                                    kText, {{"T", "f32"}, {"W", "64"}})),
                                random),
            2);
}

TEST_P(CpuChainTest, ComparisonsAndCastsOfBytesAreInIt) {
  Random random(3);
  const Graph graph = ParseGraph(R"(graph(%x: f32[n,40], %i: i32[n,40]) {
    %large = constant() {value=f32[] [200]}
    %w = cast(%i) {to=f32}  %root = sqrt(%w)  %wide = mul(%x, %large)
    %less = lt(%x, %w)  %p = select(%less, %wide, %root)
    %u = cast(%p) {to=u8}  %back = cast(%u) {to=f32}
    %d = sub(%wide, %back)  %y = cast(%d) {to=i8}
    return %y })");
  EXPECT_EQ(ExpectBitsOfUnfused(graph, random, {67, 1}), 1);
}

TEST_P(CpuChainTest, AChainMayEndInAReductionOrHaveRowsOfAnyLength) {
  Random random(2);
  const Graph graph =
      ParseGraph(R"(graph(%a: f32[n,40], %b: f32[3,n], %c: f32[n]) {
    %e = exp(%a)  %t = reduce(%e) {kind=sum, axis=1}  %y = log(%t)
    %p = mul(%b, %c)  %z = tanh(%p)
    return %y, %z })");
  EXPECT_EQ(ExpectBitsOfUnfused(graph, random, {4099, 16, 1}), 2);
}

TEST_P(CpuChainTest, RandomGraphsKeepTheirBits) {
  int64_t chains = 0;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    chains += ExpectBitsOfUnfused(
        RandomFusable(seed % 2 == 0 ? DType::kF32 : DType::kF16, random),
        random);
  }
  EXPECT_GT(chains, 20);
}

GRAFT_ON_EVERY_INSTRUCTION_SET(CpuChainTest);

}  // namespace
}  // namespace graft::test

#include "graft/passes/fuse_attention.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

constexpr const char* kPagedStep = R"(
  graph(%q: bf16[t,8,96], %starts: i32[5], %k: bf16[t,2,96], %pool: f8e4m3[64,16,2,96], %table: i32[4,8], %rope: f32[128,48], %scale: f32[]) {
    %r = varlen_attention(%q, %starts, %starts, %k, %k, %pool, %pool, %table, %rope, %rope, %scale, %scale)
        {inputs=[key,value,past_key,past_value,kvcache_start,rope_cos,rope_sin,k_scale,v_scale], options={max_seqlen_q=4}}
    return %r as out, %r#1 as keys, %r#2 as values
  })";

const std::set<Feature> kNeeded = {Feature::kCausal,      Feature::kCapacityKv,
                                   Feature::kPacked,      Feature::kPagedKv,
                                   Feature::kQuantisedKv, Feature::kRotary};

Decision Fuse(Graph& graph, const std::set<Feature>& features) {
  const KernelEnvelope kernel{.name = "mine",
                              .dtypes = {DType::kBF16},
                              .head_dim = {1, 128},
                              .queries = {0, 4},
                              .features = features};
  return Must(FuseAttention(
                  graph,
                  {.capability = {{kernel},
                                  {{.backend = Backend::kCuda, .sm = 90}}}}))
      .at(0)
      .phases.at(0)
      .decision;
}

TEST(VarlenGateTest, AnAdmittedOpGetsBothArms) {
  Graph graph = ParseGraph(kPagedStep);
  EXPECT_EQ(Fuse(graph, kNeeded).reason, Reason::kAdmitted);
  EXPECT_TRUE(PrintsInOrder(graph, {"%r = branch", "arm 0", "softmax(", "arm 1",
                                    "varlen_attention(", "%r#2 as values"}));
}

TEST(VarlenGateTest, EachMissingFeatureIsNamed) {
  for (const Feature missing : kNeeded) {
    std::set<Feature> features = kNeeded;
    features.erase(missing);
    Graph graph = ParseGraph(kPagedStep);
    EXPECT_EQ(Fuse(graph, features).text,
              fmt::format("mine does not take {}", Name(missing)));
  }
}

TEST(VarlenGateTest, WithoutABoundOneRequestMayHaveEveryToken) {
  Graph graph = ParseGraph(Replaced(kPagedStep, "max_seqlen_q=4", ""));
  EXPECT_EQ(Fuse(graph, kNeeded).reason, Reason::kQueryLength);
}

}  // namespace
}  // namespace graft::test

// Attention over a latent cache, or over listed keys, from ordinary graphs.
#include <absl/strings/str_replace.h>

#include "graft/runtime/verify.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;

// The body makes %k [2,4,t,48] and %v [2,4,t,32], and any mask.
Graph OnLatentRows(const std::string& body, const std::string& operands = "",
                   const std::string& attributes = "causal=true") {
  Graph graph = ParseGraph(absl::StrReplaceAll(
      R"(graph(%q: T[2,4,n,48], %c: T[2,t,32], %r: T[2,1,t,16], %w: T[32,256],
               %picks: i64[2,n,6]) {
      %gain = constant() {value=T[] [0.125]} %up = mul(%w, %gain)
      %rows = reshape(%c) {shape=[2*t,32]} %all = matmul(%rows, %up)
      %one = reshape(%c) {shape=[2,1,t,32]}
      %shared = broadcast(%r) {shape=[2,4,t,16]})" +
          body + "%o = attention(%q, %k, %v" + operands + ") {scale=0.2, " +
          attributes + "} return %o }",
      {{"T[", "f16["}}));
  graph.body = RemoveDeadNodes(std::move(graph.body));
  return graph;
}

constexpr const char* kByHead = R"(
    %split = reshape(%all) {shape=[2,t,4,64]}
    %heads = transpose(%split) {order=[0,2,1,3]}
    %own = slice(%heads) {axis=3, length=32}
    %v = slice(%heads) {axis=3, start=32, length=32}
    %k = concat(%own, %shared) {axis=3})";

// Entries repeat, count from the end, and name a spare column.
constexpr const char* kMarks = R"(
    %no = constant() {value=bool[] [0]} %yes = constant() {value=bool[] [1]}
    %none = broadcast(%no) {shape=[2,n,t + 1]}
    %ones = broadcast(%yes) {shape=[2,n,6]}
    %marked = scatter(%none, %picks, %ones) {axis=2}
    %cut = slice(%marked) {axis=2, length=t}
    %mask = reshape(%cut) {shape=[2,1,n,t]})";

class CacheReadsTest : public DeviceTest {
 protected:
  // The kinds that took arm 1, after a check of the result.
  std::vector<std::string> Taken(const Graph& graph, int64_t queries,
                                 ArmPolicy arm = ArmPolicy::kFused,
                                 int64_t keys = 9) {
    const SymbolValues sizes = {{"n", queries}, {"t", keys}};
    const TensorMap inputs = Random(queries).InputsFor(graph, sizes);
    Session session = Must(Session::CreateFor(graph, inputs, device(), arm));
    EXPECT_TRUE(Near(Must(session.Run(inputs)).at("o"),
                     Expected(graph, inputs, sizes)[0],
                     reference::Tolerance(DType::kF16)));
    std::vector<std::string> kinds;
    for (const Remark& remark : session.fusions()) {
      if (remark.phases[0].arm == 1 &&
          (remark.kind == "latent" || remark.kind == "key_lists"))
        kinds.push_back(remark.kind);
    }
    return kinds;
  }
};

TEST_P(CacheReadsTest, ProductsMoveToTheQuerySide) {
  for (const std::string& body : std::vector<std::string>{
           kByHead, Replaced(kByHead, "(%own, %shared)", "(%shared, %own)"),
           // All keys come before all values.
           R"(%split = reshape(%all) {shape=[2,t,8,32]}
              %heads = transpose(%split) {order=[0,2,1,3]}
              %own = slice(%heads) {axis=1, length=4}
              %v = slice(%heads) {axis=1, start=4, length=4}
              %k = concat(%own, %shared) {axis=3})",
           // No part of a key is shared.
           Replaced(kByHead, "concat(%own, %shared) {axis=3}",
                    "slice(%heads) {axis=3, start=8, length=48}"),
           // The model has moved them itself.
           "%k = concat(%one, %r) {axis=3} %v = cast(%one) {to=f16}",
           R"(%raw = concat(%one, %r) {axis=3} %k = tanh(%raw)
              %v = slice(%k) {axis=3, length=32})"}) {
    SCOPED_TRACE(body);
    for (const int64_t queries : {1, 5})
      EXPECT_THAT(Taken(OnLatentRows(body), queries), ElementsAre("latent"));
  }
}

TEST_P(CacheReadsTest, OtherKeysStayAsTheyAre) {
  for (const auto& [from, to] :
       {std::pair("slice(%heads) {axis=3, start=32, length=32}", "tanh(%own)"),
        {"(%own, %shared) {axis=3}",
         "(%own, %own) {axis=3} %k = slice(%wide) {axis=3, length=48}"},
        // The rows of the product are not the tokens.
        {"{shape=[2,t,4,64]}\n    %heads = transpose(%split) {order=[0,2,1,3]}",
         "{shape=[t,2,4,64]} %heads = transpose(%split) {order=[1,2,0,3]}"}}) {
    std::string body = Replaced(kByHead, from, to);
    if (body.find("%wide") != std::string::npos)
      body = Replaced(body, "%k = concat", "%wide = concat");
    EXPECT_THAT(Taken(OnLatentRows(body), 2), ElementsAre()) << body;
  }
}

TEST_P(CacheReadsTest, AScatteredMaskBecomesAKeyList) {
  const std::string body = std::string(kByHead) + kMarks;
  for (const int64_t queries : {1, 7}) {
    for (const char* rest : {"inputs=[mask]", "inputs=[mask], causal=true"}) {
      EXPECT_THAT(Taken(OnLatentRows(body, ", %mask", rest), queries),
                  ElementsAre("latent", "key_lists"));
    }
  }
  // A row without keys would give the mean of all values.
  EXPECT_THAT(
      Taken(OnLatentRows(body, ", %mask", "inputs=[mask], mask_fill=-9"), 3),
      ElementsAre("latent"));
  EXPECT_THAT(
      Taken(OnLatentRows(Replaced(body, "broadcast(%no)", "broadcast(%yes)"),
                         ", %mask", "inputs=[mask]"),
            3),
      ElementsAre("latent"));
}

TEST_P(CacheReadsTest, CostTakesTheLatentFormForOneQueryOnALongCache) {
  EXPECT_THAT(Taken(OnLatentRows(kByHead), 1, ArmPolicy::kAuto, 20000),
              ElementsAre("latent"));
}

TEST_P(CacheReadsTest, VerifyChecksBoth) {
  const Graph graph =
      OnLatentRows(std::string(kByHead) + kMarks, ", %mask", "inputs=[mask]");
  const std::vector<SiteReport> fusions =
      Must(VerifySites(
               graph, device(),
               {.inputs = Random(1).InputsFor(graph, {{"n", 2}, {"t", 9}})}))
          .at(0)
          .fusions;
  EXPECT_EQ(fusions.at(0).kind, "latent");
  EXPECT_EQ(fusions.at(1).kind, "key_lists");
  for (const SiteReport& fusion : fusions) EXPECT_TRUE(fusion.passed());
}

GRAFT_ON_BOTH_BACKENDS(CacheReadsTest);

}  // namespace
}  // namespace graft::test

#include "graft/passes/hoist_slice.h"

#include "graft/ir/verifier.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

// A running sum, a norm, and a product over rows that hold the batch.
constexpr const char* kHead = R"(
  graph(%x: f32[b,n,4], %other: f32[4,3]) {
    %w = constant() {value=f32[3,4] [1,2,3,4,5,6,7,8,9,1,2,3]}
    %wt = transpose(%w) {order=[1,0]}
    %h = cumsum(%x) {axis=1}
    %square = mul(%h, %h)
    %mean = reduce(%square) {kind=mean, axis=2}
    %normed = div(%h, %mean)
    %flat = reshape(%normed) {shape=[b*n,4]}
    %product = matmul(%flat, %wt)
    %logits = reshape(%product) {shape=[b,n,3]}
    %turned = transpose(%logits) {order=[1,2,0]}
    %last = slice(%turned) {axis=0, start=n - 2, length=2}
    return %last
  })";

// The types of the named nodes after the pass, which must keep the results.
std::vector<std::string> Hoisted(const std::string& text,
                                 const std::vector<std::string>& names) {
  const Graph graph = ParseGraph(text);
  const Graph hoisted = Must(HoistSlice(graph, 0));
  EXPECT_OK(Verify(hoisted));
  const SymbolValues sizes = {{"b", 3}, {"n", 5}};
  const TensorMap inputs = Random(1).InputsFor(graph, sizes);
  const auto before = Expected(graph, inputs, sizes);
  const auto after = Expected(hoisted, inputs, sizes);
  for (size_t i = 0; i < before.size(); ++i) {
    EXPECT_EQ(after[i].shape, before[i].shape);
    EXPECT_EQ(after[i].values, before[i].values);
  }
  std::vector<std::string> types;
  for (const Node& node : hoisted.body.nodes) {
    if (std::ranges::count(names, node.name) > 0)
      types.push_back(node.types[0].ToString());
  }
  return types;
}

using testing::ElementsAre;

TEST(HoistSliceTest, MovesThroughNormAndProjection) {
  EXPECT_THAT(Hoisted(kHead, {"h", "square", "product"}),
              ElementsAre("f32[b,n,4]", "f32[b,2,4]", "f32[2*b,3]"));
}

TEST(HoistSliceTest, StopsAtWhatIsReadWhole) {
  EXPECT_THAT(Hoisted(Replaced(kHead, "return %last", "return %last, %mean"),
                      {"square", "mean", "normed"}),
              ElementsAre("f32[b,n,4]", "f32[b,n,1]", "f32[b,2,4]"));
}

TEST(HoistSliceTest, StopsAtWorkAlongItsAxis) {
  EXPECT_THAT(Hoisted(Replaced(kHead, "mean, axis=2", "mean, axis=1"),
                      {"square", "normed"}),
              ElementsAre("f32[b,n,4]", "f32[b,2,4]"));
}

TEST(HoistSliceTest, StopsAtAProductOfTwoInputs) {
  EXPECT_THAT(Hoisted(Replaced(kHead, "%flat, %wt", "%flat, %other"),
                      {"product", "logits"}),
              ElementsAre("f32[b*n,3]", "f32[b,2,3]"));
}

TEST(HoistSliceTest, TellsAReshapeFromATranspose) {
  EXPECT_THAT(Hoisted(Replaced(kHead, "transpose(%logits) {order=[1,2,0]}",
                               "reshape(%logits) {shape=[n,3,b]}"),
                      {"product"}),
              ElementsAre("f32[b*n,3]"));
}

}  // namespace
}  // namespace graft::test

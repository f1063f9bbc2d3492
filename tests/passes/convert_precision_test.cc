#include "graft/passes/convert_precision.h"

#include "graft/tests/passes/fixtures.h"

namespace graft::test {
namespace {

constexpr const char* kLayer = R"(
  graph(%x: f32[1,2], %position: f32[1,1], %keep: bool[4],
        %past_key_values.0.key: f32[3,2]) {
    %squares = mul(%x, %x)
    %norm = reduce(%squares) {kind=mean, axis=1}
    %unit = div(%x, %norm)
    %w = constant() {value=f32[2,2] [0.1, 2, 3, 4]}
    %q = matmul(%unit, %w)
    %rates = constant() {value=f32[1,2] [1, 0.001]}
    %angles = matmul(%position, %rates)
    %cosines = cos(%angles)
    %turned = mul(%q, %cosines)
    %k = concat(%past_key_values.0.key, %turned)
    %kt = transpose(%k) {order=[1,0]}
    %dots = matmul(%turned, %kt)
    %fill = constant() {value=f32[] [-3.4028234e38]}
    %s = select(%keep, %dots, %fill)
    %p = softmax(%s) {axis=1}
    %o = matmul(%p, %k)
    return %o, %k as present.0.key
  })";

// The type of the first node of that name that is not a cast.
DType TypeOf(const Graph& graph, const std::string& name) {
  for (const Node& node : graph.body.nodes) {
    if (node.name == name && !node.Is<Cast>()) return node.types[0].dtype;
  }
  throw std::runtime_error("no node " + name);
}

TEST(ConvertPrecisionTest, NarrowsProductsWeightsAndTheCacheAlone) {
  for (const DType half : {DType::kF16, DType::kBF16}) {
    const Graph graph = Must(ConvertPrecision(ParseGraph(kLayer), half));
    for (const char* name :
         {"w", "q", "dots", "o", "k", "past_key_values.0.key"})
      EXPECT_EQ(TypeOf(graph, name), half) << name;
    for (const char* name : {"x", "norm", "rates", "angles", "fill", "s", "p"})
      EXPECT_EQ(TypeOf(graph, name), DType::kF32) << name;
    EXPECT_EQ(graph.body.type(graph.FindResult("o")).dtype, DType::kF32);
    EXPECT_EQ(graph.body.type(graph.FindResult("present.0.key")).dtype, half);
  }
}

TEST(ConvertPrecisionTest, ProductWithAWeightTooLargeStaysWide) {
  const Graph model = ParseGraph(Replaced(kLayer, "[0.1, 2", "[100000, 2"));
  EXPECT_EQ(TypeOf(Must(ConvertPrecision(model, DType::kF16)), "q"),
            DType::kF32);
  EXPECT_EQ(TypeOf(Must(ConvertPrecision(model, DType::kBF16)), "q"),
            DType::kBF16);
}

TEST(ConvertPrecisionTest, AttentionIsFusedInTheNewType) {
  Graph model = ParseGraph(kLayer);
  ASSERT_OK(FuseAttention(model, With({AnyKernel()})));
  const Graph half = Must(ConvertPrecision(model, DType::kBF16));
  EXPECT_EQ(CountBranches(half), 0);
  Graph fused = half;
  EXPECT_THAT(Must(FuseAttention(fused, With({AnyKernel()}))).at(0).description,
              testing::StartsWith("bf16"));
  EXPECT_TRUE(ArmsAgree(half, fused, Random(1).InputsFor(half)));
}

TEST(ConvertPrecisionTest, RepeatedHeadsStayShared) {
  const Graph half = Must(ConvertPrecision(ParseGraph(R"(
    graph(%q: f32[1,4,3,8], %kv: f32[1,2,1,5,8]) {
      %twice = broadcast(%kv) {shape=[1,2,2,5,8]}
      %k = reshape(%twice) {shape=[1,4,5,8]}
      %kt = transpose(%k) {order=[0,1,3,2]}
      %s = matmul(%q, %kt) %p = softmax(%s) {axis=3} %o = matmul(%p, %k)
      return %o
    })"),
                                           DType::kBF16));
  Graph fused = half;
  EXPECT_THAT(Must(FuseAttention(fused, With({AnyKernel()}))).at(0).description,
              testing::StartsWith("bf16, heads 4/2"));
  EXPECT_TRUE(ArmsAgree(half, fused, Random(1).InputsFor(half)));
}

TEST(ConvertPrecisionTest, AFirstCallReadsItsKeysAsTheyAreKept) {
  const Graph half = Must(ConvertPrecision(ParseGraph(R"(
    graph(%cached: bool[], %x: f32[n,2], %past_key_values.0: f32[p,2]) {
      %y = if(%cached, %x, %past_key_values.0) {types=[f32[t,2],f32[t,2]]}
      then (%x: f32[n,2], %past: f32[p,2]) {
        %new = exp(%x) %k = concat(%past, %new) %y = neg(%k) return %y, %k
      }
      else (%x: f32[n,2], %past: f32[p,2]) {
        %k = exp(%x) %y = neg(%k) return %y, %k
      }
      return %y, %y#1 as present.0
    })"),
                                           DType::kBF16));
  for (const Region& branch : half.body.nodes.back().regions) {
    const Node& read = branch.node(branch.node(branch.results[0]).operands[0]);
    EXPECT_EQ(read.operands[0], branch.results[1]);
  }
}

TEST(ConvertPrecisionTest, MasksAreStillProved) {
  const Graph model = ParseGraph(R"(
    graph(%q: f32[n,2], %kt: f32[2,n], %v: f32[n,2], %padding: bool[n]) {
      %scale = constant() {value=f32[] [0.5]}
      %zero = constant() {value=f32[] [0]}
      %fill = constant() {value=f32[] [-3.4028234e38]}
      %key = iota() {length=n}
      %query = reshape(%key) {shape=[n,1]}
      %causal = le(%key, %query)
      %keep = and(%causal, %padding)
      %mask = select(%keep, %zero, %fill)
      %scaled = mul(%q, %scale)
      %dots = matmul(%scaled, %kt)
      %s = add(%dots, %mask)
      %p = softmax(%s) {axis=1}
      %o = matmul(%p, %v)
      return %o
    })");
  for (const DType half : {DType::kF16, DType::kBF16}) {
    Graph graph = Must(ConvertPrecision(model, half));
    EXPECT_EQ(
        Must(FuseAttention(graph, With({AnyKernel()}))).at(0).description,
        fmt::format("{}, heads 1/1, d 2, n x (n), causal, mask", Name(half)));
  }
}

TEST(ConvertPrecisionTest, TakesOnlyHalfTypes) {
  EXPECT_ERROR(ConvertPrecision(ParseGraph(kLayer), DType::kI8),
               "f16 or bf16, not i8");
}

}  // namespace
}  // namespace graft::test

#include "graft/ir/builder.h"
#include "graft/lowering/lowering.h"
#include "graft/runtime/plan.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/fusion_case.h"
#include "graft/tests/support/product_case.h"

namespace graft::test {
namespace {

Fusions Without(Fusion fusion) {
  Fusions fusions = AllFusions();
  fusions.erase(fusion);
  return fusions;
}

Specialised ForGpu(Graph graph, const Fusions& fusions) {
  const Pipeline pipeline = PipelineFor(
      TypicalGpu(90), {.arm = ArmPolicy::kFused, .fusions = fusions});
  Must(pipeline.Optimise(graph));
  return Must(pipeline.Specialise(graph, {}));
}

// A letter for each launch on a GPU: chain, projection, append, addmm (m),
// experts, recurrence, or a single op.
std::string Launches(const Graph& model,
                     const Fusions& fusions = AllFusions()) {
  const Graph graph = ForGpu(model, fusions).graph;
  LoweringOptions layout;
  // Each cache grows in its own buffer.
  std::map<std::string, Placement> places;
  const auto place = [&](const std::string& name, const Type& type) {
    Shape room = type.shape;
    if (room.size() == 4) room[2] = 64;
    return places
        .try_emplace(
            name.starts_with("past_") ? name.substr(5) : name,
            Placement{static_cast<int>(places.size()), 0, DenseStrides(room)})
        .first->second;
  };
  for (const Value input : graph.body.parameters())
    layout.inputs.push_back(
        place(graph.body.node(input).name, graph.body.type(input)));
  for (size_t i = 0; i < graph.result_names.size(); ++i)
    layout.outputs.push_back(
        place(graph.result_names[i], graph.body.type(graph.body.results[i])));
  std::string letters;
  for (const Instruction& instruction :
       Must(Lower(graph, layout)).instructions) {
    const auto* fused = std::get_if<FusedRegion>(&instruction.op);
    letters +=
        fused == nullptr ? '.' : "cpam?er"[static_cast<int>(fused->kind)];
  }
  return letters;
}

TEST(GroupsTest, ALayerIsFiveLaunches) {
  Random random(1);
  // Cosines and sines are worked out once, for both layers.
  EXPECT_EQ(Launches(DecoderLayers({.layers = 2}, random)), "..pappppapppp");
  EXPECT_EQ(Launches(DecoderLayers(
                {.batch = 8, .layers = 2, .extra_norms = true}, random)),
            "..pappppapppp");
  EXPECT_EQ(Launches(DecoderLayers(
                {.dtype = DType::kF32, .layers = 2, .classic = true}, random)),
            "pappppapppp");
}

TEST(GroupsTest, AProductOfFewExpertsTakesItsActivation) {
  Random random(1);
  Graph graph =
      ExpertsCase{DType::kBF16, 5, 2, 64, 32, true, true}.Build(random);
  graph.symbols["n"] = {1, 8};
  EXPECT_EQ(Launches(graph), "ee");
  EXPECT_EQ(Launches(graph, Without(Fusion::kPrologues)), "ece");
  graph.symbols["n"] = {1, 9};
  EXPECT_EQ(Launches(graph), "ece");
}

TEST(GroupsTest, ATokenOfARecurrenceIsOneLaunchThatUpdatesItsStateInPlace) {
  EXPECT_EQ(Launches(RecurrentToken({})), "r");
  EXPECT_EQ(Launches(RecurrentToken({.turned = true})), "r");
  EXPECT_THAT(Launches(RecurrentToken({}), Without(Fusion::kRecurrence)),
              testing::EndsWith("c.c"));
}

TEST(GroupsTest, EachFusionCanBeSwitchedOff) {
  Random random(1);
  const Graph graph = DecoderLayers({}, random);
  EXPECT_EQ(Launches(graph), "papppp");
  EXPECT_EQ(Launches(graph, Without(Fusion::kSiblings)), "pppappppp");
  EXPECT_EQ(Launches(graph, Without(Fusion::kPrologues)), "cpapcppcp");
  EXPECT_EQ(Launches(graph, Without(Fusion::kAppend)), "..pcc...pppp");
  EXPECT_EQ(Launches(graph, Without(Fusion::kProjections)), "c...amc..cmc.");
  const Graph bias = ParseGraph(R"(graph(%x: f32[1,4], %b: f32[2]) {
    %w = constant() {value=f32[4,2] [1, 2, 3, 4, 5, 6, 7, 8]}
    %p = matmul(%x, %w)  %s = add(%p, %b)  %y = tanh(%s)  return %y })");
  EXPECT_EQ(Launches(bias), "p");
  EXPECT_EQ(Launches(bias, Without(Fusion::kEpilogues)), "pc");
  EXPECT_EQ(Launches(bias, {Fusion::kProjections}), "p..");
  EXPECT_EQ(Launches(bias, {}), "...");
}

constexpr std::pair<const char*, const char*> kAddends[] = {
    {"%y = add(%p, %b)", "m"},
    {"%y = add(%r, %p)", "m"},
    {"%s = add(%p, %r)  %y = add(%b, %s)", "m"},
    {"%s = add(%p, %b)  %t = add(%s, %r)  %y = add(%t, %r)", "m."},
    {"%f = reshape(%p) {shape=[129,24]}  %g = reshape(%r) {shape=[129,24]}"
     "%s = add(%f, %b)  %y = add(%s, %g)",
     "m"},
    {"%c = slice(%wide) {axis=2, start=1, length=24}"
     "%f = reshape(%p) {shape=[129,24]}  %g = reshape(%c) {shape=[129,24]}"
     "%y = add(%f, %g)",
     ".m"},
    {"%y = add(%p, %p)", ".."},
    {"%s = add(%p, %b)  %y = mul(%s, %p)", ".c"}};

TEST(GroupsTest, AProductOfManyRowsAddsOneBiasAndOneResidual) {
  Random random(1);
  for (const auto& [tail, launches] : kAddends)
    EXPECT_EQ(Launches(ProductThen(DType::kF16, 43, tail, random)), launches)
        << tail;
  const char* biased = kAddends[0].first;
  EXPECT_EQ(Launches(ProductThen(DType::kF16, 2, biased, random)), "p");
  EXPECT_EQ(Launches(ProductThen(DType::kF16, 43, biased, random),
                     Without(Fusion::kAddmm)),
            "..");
}

TEST(GroupsTest, HeadsAreMergedWithoutACopy) {
  EXPECT_EQ(Launches(ParseGraph(R"(graph(%q: f16[2,3,9,16], %w: f16[48,8]) {
    %o = attention(%q, %q, %q) {scale=0.25}
    %t = transpose(%o) {order=[0,2,1,3]}  %m = reshape(%t) {shape=[18,48]}
    %y = matmul(%m, %w)  return %y })")),
            "..");
}

TEST(GroupsTest, AReductionThatEachElementWouldRepeatIsStored) {
  EXPECT_EQ(Launches(ParseGraph(R"(graph(%x: f32[64,64]) {
    %m = reduce(%x) {kind=max, axis=1}  %y = sub(%x, %m)  return %y })")),
            "c");
  EXPECT_EQ(Launches(ParseGraph(R"(graph(%x: f32[64,64]) {
    %m = reduce(%x) {kind=max, axis=0}  %y = sub(%x, %m)  return %y })")),
            "..");
}

// The outputs of the chosen experts, mixed by their shares and then projected.
constexpr const char* kMixture = R"(graph(%x: f32[N,6,64], %p: f32[N,6,1]) {
  %w = exp(%p)  %total = reduce(%w) {kind=sum, axis=1}  %share = div(%w, %total)
  %terms = mul(%x, %share)  %sum = reduce(%terms) {kind=sum, axis=1}
  %most = reduce(%sum) {kind=max, axis=2}  %y = sub(%sum, %most)  return %y })";

TEST(GroupsTest, ShortSumsJoinAChainWhileTheirTermsAreFew) {
  EXPECT_EQ(Launches(ParseGraph(Replaced(kMixture, "N", "3"))), "c");
  EXPECT_EQ(Launches(ParseGraph(R"(graph(%x: f32[8,8,8,8]) {
    %a = reduce(%x) {kind=sum, axis=0}  %b = reduce(%a) {kind=sum, axis=1}
    %c = reduce(%b) {kind=sum, axis=2}  %d = reduce(%c) {kind=sum, axis=3}
    return %d })")),
            "cc");
}

Fusions RandomFusions(Random& random) {
  Fusions fusions = AllFusions();
  if (random.OneIn(2))
    std::erase_if(fusions, [&](Fusion) { return random.OneIn(4); });
  return fusions;
}

TEST(GroupsTest, RandomGraphsKeepTheirMeaning) {
  for (int seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const Graph graph = RandomFusable(DType::kBF16, random);
    const TensorMap inputs = random.InputsFor(graph);
    const std::vector<reference::Array> expected = Expected(graph, inputs);
    const std::vector<reference::Array> regrouped =
        Expected(ForGpu(graph, RandomFusions(random)).graph, inputs);
    for (size_t i = 0; i < expected.size(); ++i)
      ASSERT_EQ(regrouped[i].values, expected[i].values) << "seed " << seed;
  }
}

TEST(GroupsTest, ALongChainIsCutIntoSeveral) {
  Builder b;
  Value x = b.Input("x", {DType::kF32, {4, 6}});
  for (int i = 0; i < 3000; ++i) {
    x = i < 1000 ? b.Apply(Fn::kTanh, {x})
                 : b.ReshapeTo(b.Permute(x, {1, 0}), {4, 6});
    if (i >= 2000) x = b.Apply(Fn::kNeg, {x});
  }
  const Graph graph = Must(b.Finish({{"y", x}}));
  int chains = 0;
  for (const Node& node : ForGpu(graph, AllFusions()).graph.body.nodes) {
    if (!node.Is<Fused>()) continue;
    ++chains;
    ASSERT_LT(node.regions[0].nodes.size(), 100);
    ASSERT_LE(node.operands.size(), kMaxFusedInputs);
  }
  EXPECT_GT(chains, 10);
}

class FusionTest : public DeviceTest {
 protected:
  TensorMap RunWith(const Graph& graph, const TensorMap& inputs,
                    const Fusions& fusions) {
    return Must(
        Must(Session::Create(graph, device(),
                             {.arm = ArmPolicy::kFused, .fusions = fusions}))
            .Run(inputs));
  }

  // The reference never rounds, so half precision may be as far from it as the
  // graph is without fusions.
  void Check(const Graph& graph, Random& random,
             const std::vector<Fusions>& ways = {AllFusions()}) {
    const TensorMap inputs = random.InputsFor(graph);
    const std::vector<reference::Array> expected = Expected(graph, inputs);
    const TensorMap plain = RunWith(graph, inputs, {});
    for (const Fusions& fusions : ways) {
      const TensorMap fused = RunWith(graph, inputs, fusions);
      for (size_t i = 0; i < expected.size(); ++i) {
        const std::string& name = graph.result_names[i];
        const double tolerance = reference::Tolerance(plain.at(name).dtype());
        const reference::Error error =
            reference::Compare(plain.at(name), expected[i]);
        EXPECT_TRUE(Near(fused.at(name), expected[i],
                         std::max(error.max, error.relative) + tolerance))
            << name;
        EXPECT_TRUE(Near(fused.at(name), reference::Array::From(plain.at(name)),
                         tolerance))
            << name;
      }
    }
  }
};

TEST_P(FusionTest, EachFusionMatchesTheUnfusedGraph) {
  Random random(2);
  std::vector<Fusions> ways = {AllFusions()};
  for (const Fusion fusion : AllFusions()) ways.push_back(Without(fusion));
  Check(DecoderLayers({.dtype = DType::kF16}, random), random, ways);
}

TEST_P(FusionTest, TokensOfRecurrences) {
  Random random(9);
  for (const TokenShape& shape : std::vector<TokenShape>{
           {},
           {.batch = 1, .head_dim = 128, .value_dim = 128},
           {.dtype = DType::kF32,
            .key_heads = 4,
            .head_dim = 200,
            .value_dim = 35,
            .decays_by_channel = true},
           {.dtype = DType::kF16,
            .key_heads = 1,
            .value_dim = 8,
            .rule = UpdateRule::kGated,
            .turned = true},
           {.head_dim = 7, .value_dim = 256, .rule = UpdateRule::kDelta}}) {
    SCOPED_TRACE(shape.value_dim);
    Check(RecurrentToken(shape), random);
  }
}

TEST_P(FusionTest, LayersOfManyShapes) {
  Random random(3);
  for (const LayerShape& shape : std::vector<LayerShape>{
           {.batch = 3, .head_dim = 40, .past = 700, .extra_norms = true},
           {.dtype = DType::kF32, .batch = 2, .past = 0, .classic = true},
           {.dtype = DType::kF16,
            .batch = 8,
            .heads = 20,
            .kv_heads = 1,
            .past = 300,
            .window = 64}}) {
    SCOPED_TRACE(shape.batch);
    Check(DecoderLayers(shape, random), random);
  }
}

// Several tiles to a block, several parts to a tile, ragged ends of both, and
// rows that are too long to stage.
TEST_P(FusionTest, ProjectionsOfManyShapes) {
  Random random(4);
  for (const auto& [dtype, rows, depth, columns] :
       {std::tuple(DType::kBF16, 1, 1160, 5003),
        {DType::kF16, 5, 2056, 75},
        {DType::kBF16, 7, 3000, 4300},
        {DType::kF32, 8, 1028, 33},
        {DType::kF32, 3, 36, 2500}}) {
    SCOPED_TRACE(depth);
    Builder b;
    const Value x = b.Input("x", {dtype, {rows, depth + 1}});
    const Value weights =
        b.Add(Constant{random.Values(dtype, {depth, columns})});
    const Graph graph = Must(b.Finish(
        {{"y", b.Add(MatMul{}, {b.Add(Slice{1, 1, depth}, {x}), weights})}}));
    const TensorMap inputs = random.InputsFor(graph);
    EXPECT_TRUE(Near(RunWith(graph, inputs, AllFusions()).at("y"),
                     Expected(graph, inputs)[0],
                     dtype == DType::kF32   ? 2e-6
                     : dtype == DType::kF16 ? 0x1p-10
                                            : 0x1p-7));
  }
}

TEST_P(FusionTest, TiedWeightsServeBothWaysRound) {
  Random random(9);
  for (const int64_t rows : {2, 20}) {
    Builder b;
    const Value x = b.Input("x", {DType::kF16, {rows, 40}});
    const Value weights =
        b.Add(Constant{random.Values(DType::kF16, {40, 24}, 0.2)});
    const Value code = b.Add(MatMul{}, {x, weights});
    Check(Must(b.Finish(
              {{"y", b.Add(MatMul{}, {code, b.Permute(weights, {1, 0})})}})),
          random);
  }
}

TEST_P(FusionTest, AddmmsOfEachType) {
  Random random(6);
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const auto& [tail, launches] : kAddends) {
      SCOPED_TRACE(tail);
      Check(ProductThen(dtype, 43, tail, random), random);
    }
  }
}

TEST_P(FusionTest, ShortSums) {
  Random random(8);
  for (const char* rows : {"1", "700"})
    Check(ParseGraph(Replaced(kMixture, "N", rows)), random);
}

TEST_P(FusionTest, LargeChainsAndCopies) {
  Random random(7);
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const Graph graph = LargeChains(dtype);
    const TensorMap inputs = random.InputsFor(graph, {{"n", 37}});
    const TensorMap got = RunWith(graph, inputs, AllFusions());
    const auto expected = Expected(graph, inputs, {{"n", 37}});
    for (size_t i = 0; i < expected.size(); ++i) {
      const Tensor& result = got.at(graph.result_names[i]);
      EXPECT_TRUE(
          Near(result, expected[i], reference::Tolerance(result.dtype())))
          << graph.result_names[i];
    }
  }
}

TEST_P(FusionTest, RandomGraphs) {
  for (int seed = 0; seed < (as_sm() == 0 ? 16 : 3); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed + 100 * as_sm());
    Check(RandomFusable(seed % 3 == 2 ? DType::kF16 : DType::kF32, random),
          random, {RandomFusions(random)});
  }
}

TEST_P(FusionTest, AChainRoundsAsItsOpsDo) {
  Random random(5);
  for (const char* dtype : {"f32", "bf16"}) {
    const Graph graph = ParseGraph(Replaced(R"(graph(%a: T[5,300], %b: T[300]) {
      %p = mul(%a, %b)  %s = add(%p, %a)  %t = tanh(%s)  %q = mul(%t, %t)
      %y = sub(%q, %b)  return %y })",
                                            "T", dtype));
    const TensorMap inputs = random.InputsFor(graph);
    EXPECT_EQ(RunWith(graph, inputs, AllFusions()), RunWith(graph, inputs, {}));
  }
}

TEST_P(FusionTest, ABadIndexNamesItsGather) {
  Session session =
      Must(Session::Create(ParseGraph(R"(graph(%table: f32[3,4], %ids: i64[1]) {
    %w = constant() {value=f32[4,2] [1, 2, 3, 4, 5, 6, 7, 8]}
    %embedding = gather(%table, %ids)  %y = matmul(%embedding, %w)  return %y })"),
                           device(), {.arm = ArmPolicy::kFused}));
  TensorMap inputs = {{"table", Tensor::FromDoubles(DType::kF32, {3, 4}, {1})},
                      {"ids", Tensor::FromInts(DType::kI64, {1}, {3})}};
  EXPECT_ERROR(session.Run(inputs),
               "%embedding = gather: index 3 is outside an axis of 3");
  inputs["ids"] = Tensor::FromInts(DType::kI64, {1}, {2});
  EXPECT_THAT(Must(session.Run(inputs)).at("y").ToDoubles(),
              testing::ElementsAre(16, 20));
}

// The CPU runs the same fused instructions, through their regions.
GRAFT_ON_EVERY_ARCHITECTURE(FusionTest);

}  // namespace
}  // namespace graft::test

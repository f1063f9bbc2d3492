// Building, verifying, folding and decomposing graphs.
#include "graft/ir/builder.h"
#include "graft/ir/decompose.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/text.h"
#include "graft/ir/verifier.h"
#include "graft/tests/support/every_op.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

const Dim kRows = Dim::Symbol("n");

TEST(BuilderTest, InfersTypesAndDropsDeadNodes) {
  Builder b;
  const Value x = b.Input("x", {DType::kF16, {kRows, 1, 4, 8}});
  const Value w = b.Input("w", {DType::kF16, {3, 8, 5}});
  b.Input("unused", {DType::kBool, {}});
  b.Apply(Fn::kExp, {x});
  const Value product = b.Add(MatMul{}, {x, w});
  const Graph graph =
      Must(b.Finish({{"y", b.Add(Concat{0}, {product, product})}}));
  EXPECT_EQ(graph.body.type(graph.FindResult("y")).ToString(),
            "f16[2*n,3,4,5]");
  EXPECT_EQ(graph.body.nodes.size(), 5);
  EXPECT_TRUE(graph.FindParameter("unused").valid());
}

TEST(BuilderTest, FirstErrorSticks) {
  Builder b;
  const Value x = b.Input("x", {DType::kF32, {2, 3}});
  const Value bad = b.Add(Softmax{2}, {x}, "p");
  EXPECT_FALSE(bad.valid());
  EXPECT_FALSE(b.Add(MatMul{}, {x, x}).valid());
  EXPECT_ERROR(b.Finish({{"y", b.Apply(Fn::kMul, b.Permute(bad, {1, 0}), 2)}}),
               "%p = softmax: axis 2 is outside rank 2");
}

TEST(BuilderTest, RefusesAForeignValue) {
  Builder b;
  EXPECT_ERROR(b.Finish({{"y", Value{7}}}), "does not come from this builder");
}

TEST(TypeRuleTest, ErrorsNameTheOperands) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"add(%x, %i)", "operand 0 is f32, not i64"},
      {"add(%x, %q)", "shapes [2,3] and [1,4,2,8] do not broadcast"},
      {"add(%x)", "takes 2 operands, not 1"},
      {"exp(%i)", "does not take i64"},
      {"select(%x, %x, %x)", "operand 0 is f32, not bool"},
      {"reshape(%x) {shape=[7]}", "cannot reshape f32[2,3] to [7]"},
      {"reshape(%x) {shape=[-2,-3]}", "negative extent"},
      {"reshape(%x) {shape=[1,1,1,1,1,1,1,2,3]}", "rank 9 is above the limit"},
      {"transpose(%x) {order=[0,0]}", "[0,0] is not an order of 2 axes"},
      {"broadcast(%x) {shape=[3]}", "cannot broadcast f32[2,3] to [3]"},
      {"broadcast(%x) {shape=[4000000000,4000000000,2,3]}", "is too large"},
      {"slice(%x) {axis=1, start=2, length=2}", "index 3 is outside axis 1"},
      {"slice(%x) {length=1, step=0}", "step is 0"},
      {"concat(%x, %q)", "cannot join f32[2,3] and f32[1,4,2,8]"},
      {"gather(%x, %x)", "an index is f32"},
      {"gather(%x, %i, %i) {axis=1}", "axis 2 is outside rank 2"},
      {"reduce(%x) {axis=-1}", "axis -1 is outside rank 2"},
      {"softmax(%i)", "does not take i64"},
      {"matmul(%x, %x)", "cannot multiply f32[2,3] by f32[2,3]"},
      {"attention(%q, %k, %k)", "3 KV heads do not divide 4 query heads"},
      {"attention(%q, %q, %k)", "are not one float type"},
      {"attention(%q, %q, %q) {scale=inf}", "scale inf is not finite"},
      {"attention(%q, %q, %q, %x) {inputs=[mask]}", "mask is f32[2,3]"},
      {"attention(%q, %q, %q, %i) {inputs=[key_length]}", "is i64[3]"},
      {"branch(%x)", "has 0 arms, not 2"},
      {"opaque(%x)", "has no results"},
  };
  for (const auto& [node, message] : cases) {
    EXPECT_ERROR(Parse("graph(%x: f32[2,3], %i: i64[3], %q: f32[1,4,2,8], "
                       "%k: f32[1,3,2,8]) { %y = " +
                       node + " return %y }"),
                 message);
  }
}

TEST(VerifierTest, FindsEachKindOfDamage) {
  const Graph sound = ParseGraph(R"(
    graph(%x: f32[n], %z: f32[n]) {
      %y = branch(%x)
        arm 0 (%a: f32[n]) { %b = neg(%a) return %b }
        arm 1 (%a: f32[n]) { return %a }
      return %y
    })");
  const auto damaged = [&](auto damage) {
    Graph graph = sound;
    damage(graph, graph.body.nodes[2]);
    return Verify(graph);
  };
  EXPECT_ERROR(damaged([](Graph&, Node& y) { y.operands[0] = {2}; }),
               "%y = branch: reads result 0 of node 2, which is not defined");
  EXPECT_ERROR(damaged([](Graph& g, Node&) { g.body.results[0].index = 1; }),
               "return: reads result 1");
  EXPECT_ERROR(damaged([](Graph&, Node& y) { y.types[0].dtype = DType::kF16; }),
               "is typed f16[n], but yields f32[n]");
  EXPECT_ERROR(
      damaged([](Graph&, Node& y) { y.regions[0].nodes[1].operands = {{9}}; }),
      "arm 0: %b = neg");
  EXPECT_ERROR(
      damaged([](Graph&, Node& y) { y.regions[1].results.push_back({0}); }),
      "arms yield f32[n] and f32[n], f32[n]");
  EXPECT_ERROR(damaged([](Graph&, Node& y) { y.operands.push_back({1}); }),
               "arm 0 takes (f32[n])");
  EXPECT_ERROR(
      damaged([](Graph&, Node& y) { y.op = Branch{.choices = {{"run", 2}}}; }),
      "there is no arm 2");
  EXPECT_ERROR(damaged([](Graph& g, Node&) { g.body.nodes[1].name = "x"; }),
               "two inputs are named \"x\"");
  EXPECT_ERROR(damaged([](Graph& g, Node&) { g.result_names.clear(); }),
               "1 outputs have 0 names");
  EXPECT_ERROR(damaged([](Graph& g, Node&) { g.symbols["n"] = {3, 2}; }),
               "symbol n has the range 3..2");
}

TEST(FoldingTest, ShapeArithmeticBecomesASize) {
  FoldingBuilder b({{"n", {1, 100}}});
  const Value n = b.Add(Size{kRows});
  const Value half = b.Apply(Fn::kDiv, b.Apply(Fn::kMul, n, 6), 2);
  EXPECT_EQ(b.Known(half)->elements[0].integer, kRows * 3);
  EXPECT_EQ(b.Known(b.Apply(Fn::kGt, n, 0))->elements[0].integer, 1);
  // It might wrap.
  EXPECT_EQ(b.Known(b.CastTo(half, DType::kI8)), nullptr);
}

TEST(FoldingTest, ComparisonsAndDivisionsOfSizesAreExactForEitherSign) {
  FoldingBuilder b({});
  const Value less = b.Apply(Fn::kSub, b.Add(Size{kRows}), 5);
  const Value odd = b.CastTo(b.Apply(Fn::kRem, less, 2), DType::kBool);
  const Value below = b.Apply(Fn::kLt, less, 0);
  const auto at = [&](Value value, int64_t n) {
    return b.Known(value)->elements[0].integer.Evaluate({{"n", n}});
  };
  for (int64_t n = 0; n < 12; ++n) {
    const int64_t x = n - 5;
    EXPECT_EQ(at(b.Apply(Fn::kDiv, less, 2), n), x / 2);
    EXPECT_EQ(at(b.Apply(Fn::kRem, less, 3), n), x % 3);
    EXPECT_EQ(at(b.Apply(Fn::kGe, less, 2), n), x >= 2);
    EXPECT_EQ(at(b.Apply(Fn::kEq, less, 2), n), x == 2);
    EXPECT_EQ(at(b.Apply(Fn::kXor, {odd, below}), n), (x % 2 != 0) != (x < 0));
    EXPECT_EQ(
        at(b.Apply(Fn::kSelect, {below, b.Scalar(DType::kI64, 7), less}), n),
        x < 0 ? 7 : x);
  }
}

TEST(FoldingTest, DropsIdleLayoutOpsAndMergesEqualNodes) {
  const Graph graph = Must(Simplify(ParseGraph(R"(
    graph(%x: f32[n,3], %y: f32[2,3]) {
      %t = transpose(%x) {order=[1,0]}
      %back = transpose(%t) {order=[1,0]}
      %joined = concat(%y, %back)
      %tail = slice(%joined) {start=2, length=n}
      %a = exp(%tail)
      %b = exp(%x)
      return %a, %b
    })")));
  EXPECT_EQ(graph.body.nodes.size(), 3);
  EXPECT_EQ(graph.body.results[0], graph.body.results[1]);
}

TEST(FoldingTest, ASliceOfCopiesIsFewerCopies) {
  const auto slices = [](const char* slice) {
    const Graph graph = Must(Simplify(ParseGraph(Replaced(R"(
      graph(%x: f32[n,1]) {
        %all = broadcast(%x) {shape=[3,n,4]}
        %part = slice(%all) {SLICE}
        return %part
      })",
                                                          "SLICE", slice))));
    return graph.body.node(graph.body.results[0]).Is<Slice>();
  };
  EXPECT_FALSE(slices("axis=0, start=1, length=2"));
  EXPECT_FALSE(slices("axis=2, length=3"));
  EXPECT_TRUE(slices("axis=1, length=1"));
  EXPECT_TRUE(slices("axis=2, length=n"));
}

TEST(FoldingTest, AWriteAfterAnUnpaddedPastIsAnAppend) {
  const std::string text = R"(
    graph(%past: f32[1,1,p,8], %x: f32[1,1,n,8]) {
      %bit = constant() {value=i64[] [1]}
      %mask = broadcast(%bit) {shape=[p + n]}
      %length = reduce(%mask) {kind=sum, axis=0}
      %count = size() {value=n}
      %first = sub(%length, %count)
      %steps = iota() {length=n}
      %along = reshape(%steps) {shape=[1,1,n,1]}
      %places = add(%first, %along)
      %at = broadcast(%places) {shape=[1,1,n,8]}
      %room = concat(%past, %x) {axis=2}
      %k = scatter(%room, %at, %x) {axis=2}
      %o = attention(%x, %k, %k, %length) {inputs=[key_length]}
      return %o
    })";
  // The two inputs, the concat and the attention.
  const Graph folded = Must(Simplify(ParseGraph(text)));
  ASSERT_EQ(folded.body.nodes.size(), 4);
  EXPECT_EQ(folded.body.nodes[3].operands.size(), 3);
  for (const auto& [from, to] : {std::pair("[1]}", "[0]}"),
                                 {"[1]}", "[2]}"},
                                 {"value=n}", "value=n + 1}"},
                                 {"%places = add", "%places = sub"},
                                 {"%at, %x) {", "%at, %x) {kind=add, "}}) {
    EXPECT_TRUE(PrintsInOrder(
        Must(Simplify(ParseGraph(Replaced(text, from, to)))), {"scatter("}))
        << to;
  }
}

TEST(FoldingTest, KeepsApartWhatMayDiffer) {
  const Graph graph = ParseGraph(R"(
    graph(%x: f32[3]) {
      %zero = constant() {value=f32[] [0]}
      %minus = constant() {value=f32[] [-0]}
      %a = div(%x, %zero)
      %b = div(%x, %minus)
      %ratio = div(%x, %x)
      %reversed = slice(%x) {start=2, length=3, step=-1}
      %draw = opaque() {target="random", types=[f32[]]}
      %again = opaque() {target="random", types=[f32[]]}
      return %a, %b, %ratio, %reversed, %draw, %again
    })");
  EXPECT_EQ(Print(Must(Simplify(graph))), Print(graph));
}

TEST(FoldingTest, FoldedConstantsAreWhatTheReferenceComputes) {
  for (const DType dtype : {DType::kF64, DType::kI32, DType::kBool}) {
    const Graph graph =
        Must(SubstituteSymbols(EveryFunction(dtype), {{"rows", 1}}));
    const TensorMap inputs = Random(2).InputsFor(graph);
    FoldingBuilder b({});
    std::vector<Value> constants;
    for (const Value input : graph.body.parameters())
      constants.push_back(
          b.Add(Constant{inputs.at(graph.body.node(input).name)}));
    const std::vector<Value> results = b.Inline(graph.body, constants);
    const std::vector<reference::Array> expected = Expected(graph, inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      const auto* folded = b.region().node(results[i]).As<Constant>();
      ASSERT_NE(folded, nullptr) << graph.result_names[i];
      EXPECT_TRUE(Near(folded->value, expected[i], 1e-14))
          << graph.result_names[i];
    }
  }
}

TEST(DecomposeTest, ComputesWhatTheOpDoes) {
  Random random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t queries = random.Int(1, 4);
    const int64_t keys = random.Int(1, 5);
    Attention op{.scale = random.Pick({0.3, -1.0, 0.0}),
                 .softcap = random.Pick({0.0, 1.5}),
                 .mask_fill = random.Pick({-kInfinity, -2.0}),
                 .causal = random.OneIn(2),
                 .window = random.Pick({0, 0, 2}),
                 .offset = random.Int(-1, 1),
                 .head_order = static_cast<HeadOrder>(random.Int(0, 1)),
                 .empty_row = static_cast<EmptyRow>(random.Int(0, 3))};
    std::vector<Tensor> tensors = {
        random.Values(DType::kF64, {2, 6, queries, 3}),
        random.Values(DType::kF64, {2, 2, keys, 3}),
        random.Values(DType::kF64, {2, 2, keys, 2})};
    const auto maybe = [&](AttentionInput input, const Tensor& tensor) {
      if (random.OneIn(2)) return;
      op.inputs.push_back(input);
      tensors.push_back(tensor);
    };
    maybe(AttentionInput::kBias, random.Values(DType::kF32, {1, 6, 1, keys}));
    maybe(AttentionInput::kMask,
          random.Values(DType::kBool, {2, 1, queries, keys}));
    maybe(AttentionInput::kKeyLength,
          Tensor::FromInts(DType::kI32, {2}, {keys, random.Int(0, keys)}));
    maybe(AttentionInput::kSinks, random.Values(DType::kF32, {6}));
    maybe(AttentionInput::kAlibi, random.Values(DType::kF32, {6}));

    Builder b;
    std::vector<Value> operands(tensors.size());
    std::ranges::transform(
        tensors, operands.begin(),
        [&](const Tensor& tensor) { return b.Add(Constant{tensor}); });
    const Value whole = b.Add(op, operands);
    const Value parts = DecomposeAttention(b, op, operands);
    const auto results =
        Expected(Must(b.Finish({{"whole", whole}, {"parts", parts}})), {});
    ASSERT_TRUE(Near(
        Tensor::FromDoubles(DType::kF64, results[1].shape, results[1].values),
        results[0], 1e-12))
        << trial;
  }
}

}  // namespace
}  // namespace graft::test

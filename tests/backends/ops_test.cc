#include "graft/ir/folding_builder.h"
#include "graft/ir/storage.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/every_op.h"
#include "graft/tests/support/packed_case.h"

namespace graft::test {
namespace {

class OpsTest : public DeviceTest {
 protected:
  // One session serves several sizes.
  void Check(const Graph& graph, double tolerance,
             const std::function<void(TensorMap&)>& adjust = nullptr) {
    Session session =
        Must(Session::Create(graph, device(), {.bounds = {{"rows", {2, 9}}}}));
    for (const int64_t rows : {9, 2, 5}) {
      TensorMap inputs = random_.InputsFor(graph, {{"rows", rows}});
      if (adjust) adjust(inputs);
      const TensorMap outputs = Must(session.Run(inputs));
      std::vector<reference::Array> expected =
          Expected(graph, inputs, {{"rows", rows}});
      for (size_t i = 0; i < expected.size(); ++i) {
        const Tensor& output = outputs.at(graph.result_names[i]);
        // What the type cannot hold overflows, or saturates, as a cast does.
        if (IsFloat(output.dtype())) {
          for (double& x : expected[i].values) x = RoundTo(output.dtype(), x);
        }
        EXPECT_TRUE(
            Near(output, expected[i], IsFloat(output.dtype()) ? tolerance : 0))
            << graph.result_names[i] << " as " << output.type().ToString();
      }
    }
  }

 private:
  Random random_{1};
};

// One rounding to the type, and a few to f32 on the way.
double OpTolerance(DType dtype) {
  if (IsHalf(dtype)) return dtype == DType::kF16 ? 0x1p-10 : 0x1p-7;
  return dtype == DType::kF64 ? 1e-13 : 2e-6;
}

void PlantSpecialValues(TensorMap& inputs) {
  Tensor& x = inputs.at("x");
  if (!IsFloat(x.dtype())) return;
  int64_t i = 0;
  for (const double value : {kNan, kInfinity, -kInfinity, 0.0, 1e-3})
    x.SetDouble(i++, value);
}

TEST_P(OpsTest, FunctionsMatchTheReference) {
  for (const DType dtype : {DType::kBool, DType::kI32, DType::kI64, DType::kF16,
                            DType::kBF16, DType::kF32, DType::kF64}) {
    Check(EveryFunction(dtype), OpTolerance(dtype), PlantSpecialValues);
  }
}

// The random values of an unsigned type lie at both ends of its range.
TEST_P(OpsTest, NarrowIntegersWrap) {
  for (const DType dtype :
       {DType::kI8, DType::kU8, DType::kI16, DType::kU16, DType::kU32})
    Check(EveryFunction(dtype), 0);
  for (const DType dtype : {DType::kU8, DType::kI16, DType::kU32})
    Check(EveryStructuralOp(dtype), 0);
}

TEST_P(OpsTest, WeightsAreDequantisedWithoutAKernel) {
  Random random(1);
  for (int number = 0; number < 2 * kCodeFormats; ++number) {
    const PackedCase c = PackedCase::Make(number);
    SessionOptions options;
    options.fusions.erase(Fusion::kPackedProducts);
    options.fusions.erase(Fusion::kExpertProducts);
    const TensorMap inputs = c.Inputs(3, random);
    Session session =
        Must(Session::CreateFor(c.graph, inputs, device(), options));
    EXPECT_TRUE(Near(Must(session.Run(inputs)).at("y"),
                     Expected(c.graph, inputs, {{"n", 3}})[0], c.Tolerance()))
        << "case " << number;
  }
}

TEST_P(OpsTest, CastsRoundExactly) {
  for (const DType dtype :
       {DType::kBool, DType::kU8, DType::kI16, DType::kU32, DType::kI8,
        DType::kI64, DType::kF8E4M3, DType::kF16, DType::kBF16, DType::kF32}) {
    Check(EveryCast(dtype), 0, [](TensorMap& inputs) {
      PlantSpecialValues(inputs);
      Tensor& x = inputs.at("x");
      if (IsFloat(x.dtype())) x.SetDouble(9, -300.5);
    });
  }
}

TEST_P(OpsTest, StructuralOpsMatchTheReference) {
  for (const DType dtype :
       {DType::kI64, DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
    Check(EveryStructuralOp(dtype), OpTolerance(dtype));
  }
}

TEST_P(OpsTest, NanWinsReductions) {
  const Graph graph = ParseGraph(R"(graph(%x: f32[2,3]) {
    %max = reduce(%x) {kind=max, axis=1}
    %at = reduce(%x) {kind=argmax, axis=1}
    return %max, %at })");
  const TensorMap outputs =
      Run(graph, {{"x", Tensor::FromDoubles(DType::kF32, {2, 3},
                                            {9, kNan, kNan, 1, 4, 4})}});
  EXPECT_TRUE(Near(outputs.at("max"), {{2, 1}, {kNan, 4}}, 0));
  EXPECT_THAT(outputs.at("at").ToDoubles(), testing::ElementsAre(1, 1));
}

TEST_P(OpsTest, TopKPutsNanFirstAndKeepsTiesInOrder) {
  const Graph graph = ParseGraph(
      "graph(%x: f32[7]) { %at = topk(%x) {axis=0, count=7} return %at }");
  const Tensor x = Tensor::FromDoubles(
      DType::kF32, {7}, {-kInfinity, 4, kNan, -kInfinity, kInfinity, 4, kNan});
  EXPECT_THAT(Run(graph, {{"x", x}}).at("at").ToDoubles(),
              testing::ElementsAre(2, 6, 4, 1, 5, 0, 3));
}

TEST_P(OpsTest, ScatterChecksItsIndices) {
  const Graph graph = ParseGraph(R"(graph(%x: f32[3], %i: i64[2], %u: f32[2]) {
    %put = scatter(%x, %i, %u) {axis=0, kind=mul}
    return %put })");
  Session session = Must(Session::Create(graph, device()));
  const auto run = [&](int64_t index) {
    return session.Run({{"x", Tensor::FromDoubles(DType::kF32, {3}, {1, 2, 3})},
                        {"i", Tensor::FromInts(DType::kI64, {2}, {2, index})},
                        {"u", Tensor::FromDoubles(DType::kF32, {2}, {5, 7})}});
  };
  EXPECT_ERROR(run(3), "%put = scatter: index 3 is outside an axis of 3");
  EXPECT_ERROR(run(-4), "index -4");
  EXPECT_THAT(Must(run(-1)).at("put").ToDoubles(),
              testing::ElementsAre(1, 2, 105));
}

TEST_P(OpsTest, EmptyAxesGiveIdentities) {
  const Graph graph = ParseGraph(R"(graph(%x: f32[2,n], %y: f32[n,3]) {
    %product = matmul(%x, %y)
    %max = reduce(%x) {kind=max, axis=1}
    %soft = softmax(%x) {axis=1}
    return %product, %max, %soft })");
  Session session =
      Must(Session::Create(graph, device(), {.bounds = {{"n", {0, 4}}}}));
  Random random(2);
  ASSERT_OK(session.Run(random.InputsFor(graph, {{"n", 4}})));
  const TensorMap outputs =
      Must(session.Run(random.InputsFor(graph, {{"n", 0}})));
  EXPECT_THAT(outputs.at("product").ToDoubles(), testing::Each(0));
  EXPECT_THAT(outputs.at("max").ToDoubles(),
              testing::ElementsAre(-kInfinity, -kInfinity));
  EXPECT_EQ(outputs.at("soft").shape(), (Extents{2, 0}));
}

TEST_P(OpsTest, BadIndexIsAnErrorAndTheSessionGoesOn) {
  const Graph graph = ParseGraph(
      "graph(%x: f32[4], %i: i64[2]) { %pick = gather(%x, %i) {wrap=true} "
      "return %pick }");
  Session session = Must(Session::Create(graph, device()));
  const auto run = [&](int64_t index) {
    return session.Run(
        {{"x", Tensor::FromDoubles(DType::kF32, {4}, {1, 2, 3, 4})},
         {"i", Tensor::FromInts(DType::kI64, {2}, {0, index})}});
  };
  EXPECT_ERROR(run(4),
               "%pick = gather: index 4 is outside an axis of 4 entries");
  EXPECT_ERROR(run(-5), "index -5");
  EXPECT_THAT(Must(run(-4)).at("pick").ToDoubles(), testing::ElementsAre(1, 1));
}

GRAFT_ON_BOTH_BACKENDS(OpsTest);

// `body` makes %y of %a and %b. They are inputs, and then constants that fold.
class WideIntegersTest : public DeviceTest {
 protected:
  void Check(const std::string& body, const std::string& a,
             const std::string& b, const std::string& y) {
    const auto tensor = [](const std::string& text) {
      return ParseGraph("graph() { %c = constant() {value=" + text +
                        "} return %c }")
          .body.nodes[0]
          .As<Constant>()
          ->value;
    };
    const Graph given = ParseGraph(fmt::format(
        "graph(%a: {}, %b: {}) {{ {} return %y }}", tensor(a).type().ToString(),
        tensor(b).type().ToString(), body));
    EXPECT_EQ(Run(given, {{"a", tensor(a)}, {"b", tensor(b)}}).at("y"),
              tensor(y))
        << body;
    const Graph fixed =
        ParseGraph(fmt::format("graph() {{ %a = constant() {{value={}}} %b = "
                               "constant() {{value={}}} {} return %y }}",
                               a, b, body));
    EXPECT_EQ(Run(Must(Simplify(fixed)), {}).at("y"), tensor(y)) << body;
  }
};

TEST_P(WideIntegersTest, UnsignedOnesAreExact) {
  const std::string a =
      "u64[4] [18446744073709551615, 9223372036854775809, 7, 5]";
  const std::string b = "u64[4] [2, 1, 18446744073709551615, 0]";
  for (const auto& [body, y] : std::map<std::string, std::string>{
           {"%y = add(%a, %b)", "u64[4] [1, 9223372036854775810, 6, 5]"},
           {"%y = mul(%a, %b)",
            "u64[4] [18446744073709551614, 9223372036854775809, "
            "18446744073709551609, 0]"},
           {"%y = div(%a, %b)",
            "u64[4] [9223372036854775807, 9223372036854775809, 0, 0]"},
           {"%y = rem(%a, %b)", "u64[4] [1, 0, 7, 0]"},
           {"%y = min(%a, %b)", "u64[4] [2, 1, 7, 0]"},
           {"%y = lt(%a, %b)", "bool[4] [0, 0, 1, 0]"},
           {"%y = shr(%a, %b)",
            "u64[4] [4611686018427387903, 4611686018427387904, 0, 5]"},
           {"%y = shl(%a, %b)", "u64[4] [18446744073709551612, 2, 0, 5]"},
           {"%y = cast(%a) {to=i16}", "i16[4] [-1, 1, 7, 5]"},
           {"%y = cast(%a) {to=f32}",
            "f32[4] [18446744073709551616, 9223372036854775808, 7, 5]"},
           {"%y = reduce(%a) {kind=min, axis=0}", "u64[1] [5]"},
           {"%y = reduce(%b) {kind=argmax, axis=0}", "i64[1] [2]"},
           {"%y = topk(%a) {axis=0, count=3}", "i64[3] [0, 1, 2]"},
           {"%c = constant() {value=u64[] [9223372036854775808]} %x = "
            "bit_xor(%a, %c) %y = gt(%x, %c)",
            "bool[4] [0, 0, 1, 1]"}})
    Check(body, a, b, y);
  Check("%d = sub(%a, %b) %y = gt(%d, %a)", "u64[2] [1, 5]", "u64[2] [2, 3]",
        "bool[2] [1, 0]");
  Check("%y = cast(%a) {to=u64}",
        "f32[4] [-1, nan, 13835058055282163712, 1e30]", "i8[] [0]",
        "u64[4] [0, 0, 13835058055282163712, 18446744073709551615]");
}

TEST_P(WideIntegersTest, ShiftsKeepTheSignAndTakeAnyCount) {
  const std::string a = "i64[5] [-9, -9, 9, 3, -9223372036854775807]";
  const std::string b = "i64[5] [1, 64, -1, 63, 62]";
  Check("%y = shr(%a, %b)", a, b, "i64[5] [-5, -1, 0, 0, -2]");
  Check("%y = shl(%a, %b)", a, b,
        "i64[5] [-18, 0, 0, -9223372036854775808, 4611686018427387904]");
}

GRAFT_ON_BOTH_BACKENDS(WideIntegersTest);

using ProductsTest = OpsTest;

// cuBLASLt has none before sm_80, so there they are generated.
TEST_P(ProductsTest, OfBf16MatchTheReference) {
  Check(ParseGraph(R"(
    symbol rows in [2, 1000]
    graph(%x: bf16[rows,70,136], %w: bf16[136,200]) {
      %plain = matmul(%x, %w)
      %xt = transpose(%x) {order=[0,2,1]}
      %batched = matmul(%x, %xt)
      return %plain, %batched
    })"),
        OpTolerance(DType::kBF16));
}

GRAFT_ON_EVERY_ARCHITECTURE(ProductsTest);

}  // namespace
}  // namespace graft::test

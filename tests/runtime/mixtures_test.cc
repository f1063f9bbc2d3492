// Sites of several attention ops, or with a log-sum-exp, on each device.
#include "graft/runtime/decoder.h"
#include "graft/runtime/verify.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/toy_decoder.h"

namespace graft::test {
namespace {

// Each makes %o of the masked scores %s, whose first p columns are a cache's.
constexpr std::array kTails = {
    R"(%p = softmax(%s) {axis=3} %w = cast(%p) {to=TYPE}
       %w1 = slice(%w) {axis=3, length=p}
       %w2 = slice(%w) {axis=3, start=p, length=n}
       %o1 = matmul(%w1, %old_v) %o2 = matmul(%w2, %v) %o = add(%o1, %o2))",
    R"(%p = sigmoid(%s) %w = cast(%p) {to=TYPE} %o = matmul(%w, %all_v))",
    R"(%p = softmax(%s) {axis=3} %m = mul(%p, %factor) %w = cast(%m) {to=TYPE}
       %o = matmul(%w, %all_v))"};

Graph InParts(const std::string& tail, DType dtype, const char* fill) {
  const std::string text = R"(
    graph(%q: TYPE[2,2,n,16], %old_k: TYPE[2,2,p,16], %k: TYPE[2,2,n,16],
          %old_v: TYPE[2,2,p,16], %v: TYPE[2,2,n,16], %first: i64[2,1,1,1],
          %factor: f32[2,1,n,n + p]) {
      %old_kt = transpose(%old_k) {order=[0,1,3,2]}
      %kt = transpose(%k) {order=[0,1,3,2]}
      %s1 = matmul(%q, %old_kt) %s2 = matmul(%q, %kt)
      %dots = concat(%s1, %s2) {axis=3} %wide = cast(%dots) {to=f32}
      %scale = constant() {value=f32[] [0.25]} %scaled = mul(%wide, %scale)
      %key = iota() {length=n + p} %nth = iota() {length=n}
      %past = size() {value=p} %place = add(%nth, %past)
      %query = reshape(%place) {shape=[n,1]}
      %causal = le(%key, %query) %real = ge(%key, %first)
      %keep = and(%causal, %real) %fill = constant() {value=f32[] [FILL]}
      %s = select(%keep, %scaled, %fill)
      %all_v = concat(%old_v, %v) {axis=2})" +
                           tail + " return %o }";
  Graph graph =
      ParseGraph(Replaced(Replaced(text, "TYPE", Name(dtype)), "FILL", fill));
  graph.body = RemoveDeadNodes(std::move(graph.body));
  return graph;
}

class MixtureTest : public DeviceTest {
 protected:
  // The second row is padded so far that two queries see no key.
  static TensorMap InputsFor(const Graph& graph, int64_t past) {
    TensorMap inputs = Random(1).InputsFor(graph, {{"n", 9}, {"p", past}});
    inputs["first"] =
        Tensor::FromInts(DType::kI64, {2, 1, 1, 1}, {0, past + 2});
    return inputs;
  }

  void ExpectRight(Graph graph, DType dtype, int64_t past) {
    graph.symbols = {{"n", {9, 9}}, {"p", {past, past}}};
    const TensorMap inputs = InputsFor(graph, past);
    const reference::Array expected =
        Expected(graph, inputs, {{"n", 9}, {"p", past}})[0];
    for (const ArmRequest& way : WaysToRun(graph)) {
      if (way.policy != ArmPolicy::kFused) continue;
      Session session = Must(Session::CreateFor(graph, inputs, device(), way));
      EXPECT_EQ(session.fused_sites(), 1);
      EXPECT_TRUE(Near(Must(session.Run(inputs)).at("o"), expected,
                       reference::Tolerance(dtype)))
          << way.kernel << " with " << past << " keys in the cache";
    }
  }
};

TEST_P(MixtureTest, PartsMergeWithEveryFill) {
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    for (const char* fill : {"-inf", "-1e9", "-3.4e38"}) {
      SCOPED_TRACE(fill);
      for (const int64_t past : {0, 150})
        ExpectRight(InParts(kTails[0], dtype, fill), dtype, past);
    }
  }
}

TEST_P(MixtureTest, SigmoidsAndFactorsWeighTheValues) {
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    for (const char* tail : {kTails[1], kTails[2]})
      ExpectRight(InParts(tail, dtype, "-1e9"), dtype, 70);
  }
}

TEST_P(MixtureTest, VerifyChecksTheWholeSite) {
  const Graph graph = InParts(kTails[0], DType::kF32, "-1e9");
  const SiteReport site =
      Must(VerifySites(graph, device(), {.inputs = InputsFor(graph, 20)}))
          .at(0)
          .sites.at(0);
  EXPECT_GT(site.arms.size(), 1);
  for (const ArmReport& arm : site.arms) EXPECT_TRUE(arm.passed) << arm.kernel;
}

TEST_P(MixtureTest, DecoderWithASplitCacheGivesTheSameLogits) {
  const std::string whole = toy::Recipe().Text();
  std::string split = whole;
  for (const char* layer : {"0", "1"}) {
    const auto exchange = [&](const char* from, const char* to) {
      split =
          Replaced(split, Replaced(from, "$", layer), Replaced(to, "$", layer));
    };
    exchange("%scores$ = matmul(%query$, %turned$)", R"(
        %old$ = transpose(%past_key_values.$) {order=[0,2,1]}
        %new$ = transpose(%x$) {order=[0,2,1]}
        %a$ = matmul(%query$, %old$) %b$ = matmul(%query$, %new$)
        %scores$ = concat(%a$, %b$) {axis=2})");
    exchange("%heard$ = matmul(%weights$, %keys$)", R"(
        %c$ = slice(%weights$) {axis=2, length=p}
        %d$ = slice(%weights$) {axis=2, start=p, length=n}
        %e$ = matmul(%c$, %past_key_values.$) %f$ = matmul(%d$, %x$)
        %heard$ = add(%e$, %f$))");
  }
  const auto decode = [&](const std::string& text, ArmPolicy arm) {
    Decoder decoder = Must(
        Decoder::Create(ParseGraph(text), device(), {arm, toy::kRoom, 2, 2}));
    EXPECT_EQ(decoder.remarks().size(), 2);
    EXPECT_TRUE(std::ranges::all_of(decoder.remarks(), &Remark::fused));
    Must(decoder.FeedEach(std::vector<Tokens>{{1, 2, 3, 4, 5}, {6, 7}}));
    Must(decoder.Generate(5, {}));
    return Must(decoder.Logits());
  };
  EXPECT_TRUE(Near(
      decode(split, ArmPolicy::kFused),
      reference::Array::From(decode(whole, ArmPolicy::kDecomposed)), 1e-4));
}

GRAFT_ON_BOTH_BACKENDS(MixtureTest);

}  // namespace
}  // namespace graft::test

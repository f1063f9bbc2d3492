#include "graft/ir/text.h"

#include "graft/ir/builder.h"
#include "graft/tests/support/every_op.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

// As the printer writes it. It has the ops that EveryStructuralOp lacks.
constexpr const char* kCanonical = R"(gir 1
symbol "past len" in [0, 4096]
graph(%q: f16[1,4,1,8],
      %"k/v": f16[1,2,"past len" + 1,8],
      %len: i32[],
      %x: f16[3,16],
      %starts: i32[2]) {
  %packed = varlen_attention(%x, %starts, %starts, %x, %x) {inputs=[key,value], options={is_causal=true, q_scale=0, num_heads=2, kv_num_heads=2}} : f16[3,16]
  %c = constant() {value=f32[2] [0.100000001, -inf]}
  %o = branch(%q, %"k/v", %len) {backend=cuda, choices=[{phase="decode", arm=1, kernel="flash"}]} : f16[1,4,1,8]
  arm 0 (%a: f16[1,4,1,8],
        %b: f16[1,2,"past len" + 1,8],
        %n: i32[]) {
    return %a
  }
  arm 1 (%a: f16[1,4,1,8],
        %b: f16[1,2,"past len" + 1,8],
        %n: i32[]) {
    %r = attention(%a, %b, %b, %n) {scale=0.125, inputs=[key_length], softcap=30, mask_fill=-10000, causal=true, window=7, offset=-"past len", head_order=tiled, empty_row=mean, kernel="flash"} : f16[1,4,1,8]
    return %r
  }
  %two = opaque(%o) {target="mine", payload="a\x0a\"b\\", types=[bool[],i8[3]]} : bool[], i8[3]
  return %two#1 as "out put", %c as c
}
)";

TEST(TextTest, CanonicalTextIsAFixedPoint) {
  EXPECT_EQ(Print(ParseGraph(kCanonical)), kCanonical);
}

TEST(TextTest, EveryOpRoundTrips) {
  std::set<size_t> seen;
  for (const Graph& graph :
       {EveryFunction(DType::kF32), EveryFunction(DType::kBool),
        EveryCast(DType::kI8), EveryStructuralOp(DType::kBF16),
        ParseGraph(
            "graph(%x: f32[1,2,n,8]) { %o = linear_attention(%x, %x, %x) "
            "{causal=true, epsilon=0.5} return %o }"),
        ParseGraph("graph(%x: f32[1,2,8,8]) { %o = recurrence(%x, %x, %x, %x, "
                   "%x, %x) return %o#1 }"),
        ParseGraph("graph(%x: f16[n,8], %f: f32[n], %i: i64[n]) { %o = "
                   "sample(%x, %f, %f, %i, %i, %i) {offset=n + 1} return %o }"),
        ParseGraph(
            "graph(%x: f32[n]) { %o = fused(%x) {kind=projection} "
            "region (%a: f32[n]) { %b = exp(%a) return %b, %a } return %o#1 }"),
        ParseGraph(
            "graph(%c: u8[1,2,4,16,4], %s: f16[1,2,16]) { %o = dequantize(%c, "
            "%s) {rows=9, depth=50, zero=8, inputs=[scales]} return %o }"),
        ParseGraph(R"(
          graph(%x: f32[n], %i: i64[], %c: bool[]) {
            %m = measure(%i) {size=m}
            %y = if(%c, %x) {types=[f32[n]]}
            then (%a: f32[n]) { return %a }
            else (%a: f32[n]) { %b = exp(%a) return %b }
            %z = loop(%m, %c, %c, %y) {index=i, types=[f32[all]]}
            region (%go: bool[], %a: f32[n]) { return %go, %a }
            return %z
          })"),
        ParseGraph("graph(%x: f16[n,8]) { %s = all_reduce(%x) {ranks=2} %o = "
                   "all_gather(%s) {axis=1, ranks=2} return %o }"),
        ParseGraph(kCanonical)}) {
    EXPECT_EQ(Print(ParseGraph(Print(graph))), Print(graph));
    for (const Node& node : graph.body.nodes) {
      seen.insert(node.op.index());
      for (const Region& arm : node.regions)
        seen.insert(arm.nodes.back().op.index());
    }
  }
  EXPECT_EQ(seen.size(), std::variant_size_v<Op>);
}

TEST(TextTest, ConstantsKeepTheirBits) {
  Random random(1);
  std::vector<Tensor> tensors = {
      Tensor(DType::kF32, {2, 0}),
      Tensor::FromInts(DType::kI64, {2}, {INT64_MIN, INT64_MAX}),
      Tensor::FromDoubles(DType::kF32, {5},
                          {-0.0, kNan, kInfinity, 1e-45, 3.4028234e38}),
      Tensor::FromDoubles(DType::kF64, {2}, {5e-324, 1.7976931348623157e308})};
  for (size_t i = 0; i < EnumNames(DType{}).size(); ++i)
    tensors.push_back(random.Values(static_cast<DType>(i), {3, 50}, 40));
  for (const Tensor& tensor : tensors) {
    Builder b;
    const Graph graph =
        ParseGraph(Print(Must(b.Finish({{"y", b.Add(Constant{tensor})}}))));
    EXPECT_EQ(graph.body.nodes[0].As<Constant>()->value, tensor);
  }
}

TEST(TextTest, AwkwardAndRepeatedNamesSurvive) {
  for (const std::string name :
       {"0", "é", "a\"b\n", "min", "return", "x.1", "//"}) {
    Builder b;
    const Value x = b.Input(name, {DType::kF32, {Dim::Symbol(name)}});
    const Value y = b.Add(Softmax{}, {b.Add(CumSum{}, {x}, name)}, name);
    const Graph graph = ParseGraph(Print(Must(b.Finish({{name, y}}))));
    ASSERT_TRUE(graph.FindParameter(name).valid()) << name;
    EXPECT_EQ(graph.body.type(graph.FindResult(name)).shape[0],
              Dim::Symbol(name));
    EXPECT_TRUE(PrintsInOrder(graph, {"cumsum(", "softmax("}));
  }
}

TEST(TextTest, ReadsWindowsFilesAndComments) {
  const std::string text =
      "\xEF\xBB\xBF// A comment.\r\n" + Replaced(kCanonical, "\n", "\r\n");
  EXPECT_EQ(Print(ParseGraph(text)), kCanonical);
}

TEST(TextTest, ErrorsGiveLineAndColumn) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"%y = frob(%x)", "m.gir:2:6: unknown op \"frob\""},
      {"%y = exp(%w)", "m.gir:2:10: %w is not defined"},
      {"%y = exp(%x#1)", "m.gir:2:10: %x has no result 1"},
      {"%x = exp(%x)", "m.gir:2:1: %x = exp: the name is already defined"},
      {"%y = exp(%x) : f16[2]",
       "m.gir:2:1: %y = exp: yields f32[2], not f16[2]"},
      {"%y = softmax(%x) {axes=0}", "m.gir:2:19: unknown attribute \"axes\""},
      {"%y = softmax(%x) {axis=2}",
       "m.gir:2:1: %y = softmax: axis 2 is outside"},
      {"%y = cast(%x) {to=f4}", "m.gir:2:19: expected one of bool, i8"},
      {"%y = iota() {length=floordiv(1, 0)}",
       "m.gir:2:21: this size overflows"},
      {"%y = constant() {value=f32[3] [1, 2]}",
       "m.gir:2:24: 2 values do not fill f32[3]"},
      {"%y = constant() {value=i8[] [300]}", "m.gir:2:24: 300 does not fit i8"},
      {"%y = constant() {value=f32[3] @w}",
       "m.gir:2:24: there is no weight @w"},
      {"%\"y = exp(%x)", "m.gir:2:2: this string does not end"},
      {"%y = exp(%x", "m.gir:3:1: expected \")\", found \"return\""},
  };
  for (const auto& [line, message] : cases) {
    EXPECT_ERROR(
        Parse("graph(%x: f32[2]) {\r\n" + line + "\r\nreturn %y }", {"m.gir"}),
        message);
  }
  EXPECT_ERROR(Parse("gir 2 graph() { return }"),
               "format version 2 is unknown");
  EXPECT_ERROR(Parse("graph() { return } more"), "expected the end");
}

TEST(TextTest, EveryTruncationIsAnError) {
  const std::string_view text = kCanonical;
  for (size_t size = 0; size <= text.rfind('}'); ++size)
    ASSERT_FALSE(Parse(text.substr(0, size)).ok()) << size;
}

TEST(TextTest, NestingIsLimited) {
  std::string arms = "graph(%x: f32[]) {";
  for (int i = 0; i < 5000; ++i) arms += "%y = branch(%x) arm 0 (%x: f32[]) {";
  EXPECT_ERROR(Parse(arms), "arms nest deeper than the limit of 64");
  EXPECT_ERROR(Parse("graph(%x: f32[" + std::string(100000, '(')),
               "nests too deeply");
}

}  // namespace
}  // namespace graft::test

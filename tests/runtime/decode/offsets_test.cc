// Decoders that are told an offset, and those that have control ops.
#include "graft/passes/convert_precision.h"
#include "graft/passes/decoder/binding.h"
#include "graft/tests/runtime/decode/toy_parts.h"

namespace graft::test::parts {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;

// Each makes %written from %past_key_values.0 [b,24,16] and %x, at `o`.
constexpr const char* kWrites[] = {
    R"(%slots = broadcast(%x.at) {shape=[b,n,16]}
       %written = scatter(%past_key_values.0, %slots, %x) {axis=1})",
    // ScatterND.
    R"(%rows = iota() {length=b} %room = size() {value=24}
       %starts = mul(%rows, %room) %start = reshape(%starts) {shape=[b,1,1]}
       %all = iota() {length=24} %checked = gather(%all, %x.at) {wrap=true}
       %numbers = add(%start, %checked) %list = reshape(%numbers) {shape=[b*n,1]}
       %slots = broadcast(%list) {shape=[b*n,16]}
       %flat = reshape(%past_key_values.0) {shape=[24*b,16]}
       %fresh = reshape(%x) {shape=[b*n,16]} %put = scatter(%flat, %slots, %fresh)
       %written = reshape(%put) {shape=[b,24,16]})",
    // index_copy.
    R"(%front = transpose(%past_key_values.0) {order=[1,0,2]}
       %fresh = transpose(%x) {order=[1,0,2]}
       %list = reshape(%x.at) {shape=[n,1,1]} %slots = broadcast(%list) {shape=[n,b,16]}
       %put = scatter(%front, %slots, %fresh) %written = transpose(%put) {order=[1,0,2]})",
    R"(%old = slice(%past_key_values.0) {axis=1, length=min(o, 24)}
       %spare = slice(%past_key_values.0) {axis=1, start=min(n + o, 24), length=24 - min(n + o, 24)}
       %written = concat(%old, %x, %spare) {axis=1})"};

Graph WithOffset(const std::string& write, const std::string& keys = "n + o",
                 const std::string& offset = "offset") {
  return ParseGraph(fmt::format(
      R"(graph(%input_ids: i64[b,n], %{0}: i32[], %past_key_values.0: f32[b,24,16]) {{
         %o = measure(%{0}) {{size=o}} {1} {2} {3}
         %keys = slice(%written) {{axis=1, length={4}}} {5} {6}
         %logits = matmul(%own, %mix) return %logits, %written as present.0 }})",
      offset, Constants(), Embed("x", "input_ids", "n", "o"), write, keys,
      Causal(keys), Attend("own", "x", "keys", "causal")));
}

// `tail` makes %logits from %own.
Graph WithTail(const std::string& tail, bool cached) {
  return ParseGraph(fmt::format(
      "graph(%input_ids: i64[b,n]{}) {{ {} {} %keys = concat({}%x) {{axis=1}} "
      "{} "
      "{} {} return %logits{} }}",
      cached ? ", %past_key_values.0: f32[b,p,16]" : "", Constants(),
      Embed("x", "input_ids", "n", cached ? "p" : "0"),
      cached ? "%past_key_values.0, " : "", Causal(cached ? "n + p" : "n"),
      Attend("own", "x", "keys", "causal"), tail,
      cached ? ", %keys as present.0" : ""));
}

Tokens PlainTokens(const Tokens& prompt, int64_t count,
                   const std::string& tail = "%logits = matmul(%own, %mix)") {
  const Graph model = WithTail(tail, false);
  return Continue(prompt, count, [&](const Tokens& tokens) {
    return LastLogits(model, {{"input_ids", Row(tokens)}});
  });
}

class OffsetTest : public DeviceTest {};

TEST_P(OffsetTest, EverySpellingOfAWriteAppendsInPlaceAndFuses) {
  const std::vector<Tokens> prompts = {{5, 1, 12, 7, 7}, {9, 3, 3, 0, 14}};
  for (const char* write : kWrites) {
    // The last reads all of the cache, under its mask.
    for (const std::string keys : {"n + o", "24"}) {
      SCOPED_TRACE(keys + write);
      const Graph model = WithOffset(write, keys, "n_past");
      for (const Graph& each :
           {model, Must(ConvertPrecision(model, DType::kBF16))}) {
        const BoundDecoder bound = Must(BindDecoder(each, 256));
        EXPECT_TRUE(
            bound.Has(keys == "24" ? StateKind::kFixed : StateKind::kGrowing));
        EXPECT_EQ(bound.capacity, 24);
        EXPECT_TRUE(IsStraight(bound.graph.body));
        EXPECT_EQ(bound.graph.body.node(bound.graph.FindResult("present.0"))
                      .operands[0],
                  bound.graph.FindParameter("past_key_values.0"));
      }
      Decoder decoder = Must(
          Decoder::Create(model, device(), {ArmPolicy::kFused, 256, 2, 2}));
      ASSERT_OK(decoder.FeedEach(prompts));
      EXPECT_THAT(Must(decoder.Generate(20)),
                  ElementsAre(PlainTokens(prompts[0], 20),
                              PlainTokens(prompts[1], 20)));
      EXPECT_ERROR(decoder.Generate(1), "capacity of 24");
      EXPECT_THAT(KindsOf(decoder), ElementsAre(Precaution::Kind::kNoPadding));
      EXPECT_EQ(decoder.stats().decode_fused_sites, 1);
      EXPECT_EQ(decoder.stats().recordings, on_gpu() ? 1 : 0);
      EXPECT_EQ(decoder.stats().allocations, 0);
    }
  }
}

TEST(OffsetBindingTest, AWriteToOtherColumnsIsNotTakenForAnAppend) {
  const std::string write =
      Replaced(kWrites[0], "%slots = broadcast(%x.at)",
               "%twice = add(%x.at, %x.at) %slots = broadcast(%twice)");
  EXPECT_TRUE(Must(BindDecoder(WithOffset(write), 256)).Has(StateKind::kFixed));
  EXPECT_ERROR(BindDecoder(WithOffset(write, "n + o", "language"), 256),
               "needs an input position_ids");
}

// The last token says how many rows of a table are summed.
constexpr const char* kMeasuredTail = R"(
    %flat = reshape(%input_ids) {shape=[b*n]}
    %last = slice(%flat) {start=b*n - 1, length=1} %one = reshape(%last) {shape=[]}
    %m = measure(%one) {size=m} %some = slice(%mix) {length=m}
    %bias = reduce(%some) {kind=sum} %product = matmul(%own, %mix)
    %logits = sub(%product, %bias))";

TEST_P(OffsetTest, AControlOpRunsInStages) {
  Decoder decoder = Must(Decoder::Create(
      WithTail(kMeasuredTail, true), device(), {ArmPolicy::kFused, 32, 2, 2}));
  const std::vector<Tokens> prompts = {{5, 1, 12, 7, 7}, {9}};
  ASSERT_OK(decoder.FeedEach(prompts));
  EXPECT_THAT(Must(decoder.Generate(8)),
              ElementsAre(PlainTokens(prompts[0], 8, kMeasuredTail),
                          PlainTokens(prompts[1], 8, kMeasuredTail)));
  EXPECT_THAT(KindsOf(decoder), Contains(Precaution::Kind::kStages));
  EXPECT_EQ(decoder.stats().decode_fused_sites, 1);
  ASSERT_OK(decoder.RollBack(0, 2));
  EXPECT_EQ(Must(decoder.Generate(3))[0],
            PlainTokens({5, 1}, 3, kMeasuredTail));
}

GRAFT_ON_BOTH_BACKENDS(OffsetTest);

}  // namespace
}  // namespace graft::test::parts

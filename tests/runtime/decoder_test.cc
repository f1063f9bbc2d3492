#include "graft/runtime/decoder.h"

#include "graft/frontends/model_file.h"
#include "graft/passes/convert_precision.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

const Tokens kPrompt = {5, 17, 42};
// What transformers generates for the bundled model.
const Tokens kGreedy = {77, 16, 61,  29,  10,  69,  45, 11,  50, 106, 29,
                        28, 5,  108, 7,   107, 114, 34, 33,  62, 93,  21,
                        45, 80, 0,   109, 54,  68,  61, 101, 93, 77};

// One layer in three spellings: CACHE gives %keys and %live from %fresh.
std::string ToyDecoder(const std::string& inputs, const std::string& cache,
                       const std::string& outputs) {
  std::string table;
  Random random(7);
  for (int i = 0; i < 44; ++i)
    table += fmt::format("{}{}", i == 0 ? "" : ",",
                         static_cast<double>(random.Int(-99, 99)) / 50);
  return fmt::format(R"(graph(%input_ids: i32[1,n]{}) {{
      %table = constant() {{value=f32[11,4] [{}]}}
      %rows = gather(%table, %input_ids)
      %fresh = reshape(%rows) {{shape=[1,1,n,4]}}
      {}
      %out = attention(%fresh, %keys, %keys, %live) {{scale=-1, inputs=[key_length], causal=true}}
      %flat = reshape(%out) {{shape=[1,n,4]}}
      %head = transpose(%table) {{order=[1,0]}}
      %logits = matmul(%flat, %head)
      return %logits{} }})",
                     inputs, table, cache, outputs);
}

Graph Uncached() {
  return ParseGraph(ToyDecoder(
      "", "%keys = concat(%fresh) {axis=2} %live = size() {value=n}", ""));
}

Graph Growing() {
  return ParseGraph(ToyDecoder(", %past_key_values.0.key: f32[1,1,p,4]",
                               "%keys = concat(%past_key_values.0.key, %fresh) "
                               "{axis=2} %live = size() {value=n + p}",
                               ", %keys as present.0.key"));
}

// It adds to its cache, so that must start as zeros.
Graph FixedCapacity() {
  return ParseGraph(
      ToyDecoder(", %position_ids: i64[1,n], %attention_mask: i64[1,24], "
                 "%past_key_values.0.key: f32[1,1,24,4]",
                 R"(
      %slot = iota() {length=24}
      %slots = reshape(%slot) {shape=[24,1]}
      %hit = eq(%slots, %position_ids)
      %one_hot = cast(%hit) {to=f32}
      %spread = matmul(%one_hot, %fresh)
      %keys = add(%past_key_values.0.key, %spread)
      %count = reduce(%attention_mask) {kind=sum, axis=1}
      %live = reshape(%count) {shape=[1]})",
                 ", %keys as present.0.key"));
}

Tokens Next(Decoder& decoder, int64_t count,
            const GenerateOptions& options = {}) {
  return Must(decoder.Generate(count, options)).at(0);
}

class DecoderTest : public DeviceTest {
 protected:
  Decoder Start(const Graph& model, const DecoderOptions& options,
                const Tokens& prompt = kPrompt) {
    Decoder decoder = Must(Decoder::Create(model, device(), options));
    Must(decoder.Feed(prompt));
    return decoder;
  }

  const Graph model_ = Must(LoadModel(Example("tiny-llama/model.onnx")));
};

TEST_P(DecoderTest, GeneratesWhatTransformersDoes) {
  for (const ArmPolicy arm :
       {ArmPolicy::kAuto, ArmPolicy::kDecomposed, ArmPolicy::kFused}) {
    Decoder decoder = Start(model_, {arm, 64});
    EXPECT_EQ(Next(decoder, std::ssize(kGreedy)), kGreedy) << Name(arm);
    EXPECT_EQ(decoder.stats().decode_fused_sites,
              arm == ArmPolicy::kFused || (arm == ArmPolicy::kAuto && on_gpu())
                  ? 2
                  : 0);
    EXPECT_EQ(decoder.stats().recordings, on_gpu() ? 1 : 0);
  }
}

TEST_P(DecoderTest, CallsInPiecesGiveTheSameSequence) {
  Decoder decoder = Start(model_, {ArmPolicy::kFused, 64, 2});
  EXPECT_EQ(Next(decoder, 1), Tokens(kGreedy.begin(), kGreedy.begin() + 1));
  EXPECT_EQ(Next(decoder, 4), Tokens(kGreedy.begin() + 1, kGreedy.begin() + 5));
  ASSERT_OK(decoder.Feed(std::span(kGreedy).subspan(5, 6)));
  EXPECT_EQ(Next(decoder, 5),
            Tokens(kGreedy.begin() + 11, kGreedy.begin() + 16));
  EXPECT_EQ(decoder.sequences()[0].size(), 19);
  EXPECT_LE(decoder.stats().recordings, 1);
}

TEST_P(DecoderTest, FullCacheIsAnErrorThatLosesNothing) {
  Decoder decoder = Start(model_, {ArmPolicy::kFused, 8});
  EXPECT_ERROR(decoder.Generate(7), "exceed the KV capacity of 8 tokens");
  EXPECT_ERROR(decoder.Feed(Tokens(6, 1)),
               "exceed the KV capacity of 8 tokens");
  EXPECT_ERROR(decoder.Feed(Tokens{1, 128}),
               "token 128 is outside the vocabulary of 128 tokens");
  EXPECT_EQ(Next(decoder, 6), Tokens(kGreedy.begin(), kGreedy.begin() + 6));
  EXPECT_EQ(decoder.Generate(1).status().code(), absl::StatusCode::kOutOfRange);
  ASSERT_OK(decoder.Reset());
  EXPECT_ERROR(decoder.Generate(1), "feed a prompt");
  ASSERT_OK(decoder.Feed(kPrompt));
  EXPECT_EQ(Next(decoder, 3), Tokens(kGreedy.begin(), kGreedy.begin() + 3));
}

TEST_P(DecoderTest, HalfPrecisionFusedArmStaysNearArmZero) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    const Graph half = Must(ConvertPrecision(Growing(), dtype));
    Decoder fused = Start(half, {ArmPolicy::kFused, 1024}, {1, 2, 3});
    Decoder oracle = Start(half, {ArmPolicy::kDecomposed, 1024}, {1, 2, 3});
    ASSERT_EQ(fused.stats().decode_fused_sites, 1);
    Random random(3);
    for (int step = 0; step < 600; ++step) {
      const Tokens token = {random.Int(0, 10)};
      ASSERT_OK(fused.Feed(token));
      ASSERT_OK(oracle.Feed(token));
      ASSERT_TRUE(Near(Must(fused.Logits()),
                       reference::Array::From(Must(oracle.Logits())),
                       reference::Tolerance(dtype)))
          << step;
    }
  }
}

TEST_P(DecoderTest, EveryKindOfCacheGivesTheSameLogits) {
  Decoder plain = Start(Uncached(), {ArmPolicy::kDecomposed, 24}, {3, 1, 4});
  const Tokens expected = Next(plain, 12);
  for (const Graph& model : {Uncached(), Growing(), FixedCapacity()}) {
    for (const ArmPolicy arm : {ArmPolicy::kDecomposed, ArmPolicy::kFused}) {
      Decoder decoder = Start(model, {arm, 32}, {9, 9, 9, 9, 9});
      ASSERT_OK(decoder.Reset());
      ASSERT_OK(decoder.Feed(Tokens{3, 1, 4}));
      EXPECT_EQ(Next(decoder, 12), expected);
      EXPECT_TRUE(Near(Must(decoder.Logits()),
                       reference::Array::From(Must(plain.Logits())), 2e-5));
    }
  }
  EXPECT_EQ(Start(FixedCapacity(), {}, {1}).stats().capacity, 24);
}

TEST_P(DecoderTest, FaultInAStepLeavesTheSequenceAsItWas) {
  const Graph model = ParseGraph(ToyDecoder(
      ", %position_ids: i64[1,n], %past_key_values.0.key: f32[1,1,p,4]", R"(
      %places = gather(%table, %position_ids)
      %placed = add(%fresh, %places)
      %keys = concat(%past_key_values.0.key, %placed) {axis=2}
      %live = size() {value=n + p})",
      ", %keys as present.0.key"));
  Decoder decoder = Start(model, {ArmPolicy::kFused, 32}, {3, 1, 4});
  EXPECT_ERROR(decoder.Generate(20),
               "%places = gather: index 11 is outside an axis of 11 entries");
  EXPECT_EQ(decoder.sequences()[0].size(), 3);
  EXPECT_EQ(
      Next(decoder, 6),
      Must(Start(model, {ArmPolicy::kFused, 32}, {3, 1, 4}).Generate(6))[0]);
}

TEST_P(DecoderTest, RefusesWhatItCannotRun) {
  EXPECT_ERROR(
      Decoder::Create(ParseGraph("graph(%x: f32[1]) { return %x }"), device()),
      "not a decoder");
  EXPECT_ERROR(
      Decoder::Create(ParseGraph(ToyDecoder(
                          ", %extra: f32[3]",
                          "%keys = exp(%fresh) %live = size() {value=n}", "")),
                      device()),
      "input \"extra\": the decode loop has no value");
  EXPECT_ERROR(Decoder::Create(model_, device(), {.capacity = 0}),
               "capacity 0");
  EXPECT_EQ(Decoder::Create(model_, device(), {.capacity = kMaxSymbolValue})
                .status()
                .code(),
            absl::StatusCode::kResourceExhausted);
}

GRAFT_ON_BOTH_BACKENDS(DecoderTest);

}  // namespace
}  // namespace graft::test

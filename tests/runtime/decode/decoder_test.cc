#include "graft/runtime/decoder.h"

#include "graft/backends/reference/sample.h"
#include "graft/frontends/model_file.h"
#include "graft/ir/builder.h"
#include "graft/passes/convert_precision.h"
#include "graft/passes/hoist_slice.h"
#include "graft/runtime/decode/step_graph.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

const Tokens kPrompt = {5, 17, 42};
// What transformers generates for the bundled model.
const Tokens kGreedy = {77, 16, 61,  29,  10,  69,  45, 11,  50, 106, 29,
                        28, 5,  108, 7,   107, 114, 34, 33,  62, 93,  21,
                        45, 80, 0,   109, 54,  68,  61, 101, 93, 77};

Tokens Greedy(int first, int end) {
  return {kGreedy.begin() + first, kGreedy.begin() + end};
}

// The elements of an f32[11,4].
std::string Table() {
  std::string table;
  Random random(7);
  for (int i = 0; i < 44; ++i)
    table += fmt::format("{}{}", i == 0 ? "" : ",",
                         static_cast<double>(random.Int(-99, 99)) / 50);
  return table;
}

// One layer in three spellings: CACHE gives %keys and %live from %fresh.
std::string ToyDecoder(const std::string& inputs, const std::string& cache,
                       const std::string& outputs) {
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
                     inputs, Table(), cache, outputs);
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

// The analysis cannot tell where its table ends.
Graph ElevenPositions() {
  return ParseGraph(ToyDecoder(
      ", %position_ids: i64[1,n], %past_key_values.0.key: f32[1,1,p,4]", R"(
      %index = abs(%position_ids)
      %places = gather(%table, %index)
      %placed = add(%fresh, %places)
      %keys = concat(%past_key_values.0.key, %placed) {axis=2}
      %live = size() {value=n + p})",
      ", %keys as present.0.key"));
}

// For a batch: CACHE gives %keys, as many as KEYS, from %fresh. Its mask is not
// causal, which one layer's last position does not notice.
std::string MaskedDecoder(const std::string& inputs, const std::string& cache,
                          const std::string& keys, const std::string& outputs) {
  return fmt::format(R"(graph(%input_ids: i64[b,n], %position_ids: i64[b,n],
                              %attention_mask: i32[b,{0}]{1}) {{
      %table = constant() {{value=f32[11,4] [{2}]}}
      %rows = gather(%table, %input_ids)
      %places = gather(%table, %position_ids)
      %placed = add(%rows, %places)
      %fresh = reshape(%placed) {{shape=[b,1,n,4]}}
      {3}
      %seen = cast(%attention_mask) {{to=bool}}
      %mask = reshape(%seen) {{shape=[b,1,1,{0}]}}
      %out = attention(%fresh, %keys, %keys, %mask) {{scale=-0.2, inputs=[mask]}}
      %flat = reshape(%out) {{shape=[b,n,4]}}
      %head = transpose(%table) {{order=[1,0]}}
      %logits = matmul(%flat, %head)
      return %logits{4} }})",
                     keys, inputs, Table(), cache, outputs);
}

std::string ScatteringDecoder() {
  return MaskedDecoder(
      ", %cache_position: i64[n], %past_key_values.k: f32[b,1,16,4]", R"(
      %at = reshape(%cache_position) {shape=[1,1,n,1]}
      %where = broadcast(%at) {shape=[b,1,n,4]}
      %keys = scatter(%past_key_values.k, %where, %fresh) {axis=2})",
      "16", ", %keys as present.k");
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
              arm == ArmPolicy::kDecomposed ? 0 : 2);
    EXPECT_EQ(decoder.stats().recordings, on_gpu() ? 1 : 0);
  }
}

TEST_P(DecoderTest, CallsInPiecesGiveTheSameSequence) {
  Decoder decoder = Start(model_, {ArmPolicy::kFused, 64, 2});
  EXPECT_EQ(Next(decoder, 1), Greedy(0, 1));
  EXPECT_EQ(Next(decoder, 4), Greedy(1, 5));
  ASSERT_OK(decoder.Feed(std::span(kGreedy).subspan(5, 6)));
  EXPECT_EQ(Next(decoder, 5), Greedy(11, 16));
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
  EXPECT_EQ(Next(decoder, 6), Greedy(0, 6));
  EXPECT_EQ(decoder.Generate(1).status().code(), absl::StatusCode::kOutOfRange);
  ASSERT_OK(decoder.Reset());
  EXPECT_ERROR(decoder.Generate(1), "feed a prompt");
  ASSERT_OK(decoder.Feed(kPrompt));
  EXPECT_EQ(Next(decoder, 3), Greedy(0, 3));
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
  const Graph model = ElevenPositions();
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

TEST_P(DecoderTest, SeedAndPositionSettleEachDraw) {
  const Sampling sampling{
      .temperature = 1.5, .top_k = 40, .top_p = 0.9, .seed = 7};
  Decoder decoder = Start(model_, {.capacity = 64});
  const Tokens drawn = Next(decoder, 12, {sampling});
  ASSERT_OK(decoder.RollBack(0, 3));
  for (int64_t i = 0; i < 12; ++i) {
    const std::vector<double> chances =
        reference::Chances(Must(decoder.Logits()).ToDoubles(), 1.5, 0.9, 40);
    EXPECT_EQ(reference::TokenAt(chances, reference::Uniform(7, 3 + i)),
              drawn[i]);
    EXPECT_EQ(Next(decoder, 1, {sampling}), Tokens{drawn[i]});
  }
  ASSERT_OK(decoder.RollBack(0, 3));
  EXPECT_NE(Next(decoder, 12, {{1.5, 40, 0.9, 8}}), drawn);
  ASSERT_OK(decoder.RollBack(0, 3));
  EXPECT_EQ(Next(decoder, 12), Greedy(0, 12));
  EXPECT_EQ(decoder.stats().recordings, on_gpu() ? 1 : 0);
  EXPECT_EQ(decoder.stats().kernel_loads, 0);
}

TEST_P(DecoderTest, StepsPastAStopLeaveNoTrace) {
  for (const Graph& model : {Uncached(), Growing(), FixedCapacity()}) {
    const Sampling sampling{.temperature = 9, .seed = 1};
    Decoder counted = Start(model, {.capacity = 24}, {3, 1, 4});
    const Tokens expected = Next(counted, 3, {sampling});
    ASSERT_EQ(std::ranges::count(expected, expected.back()), 1);
    Decoder stopped = Start(model, {.capacity = 24}, {3, 1, 4});
    EXPECT_EQ(Next(stopped, 20, {sampling, {expected.back()}}), expected);
    EXPECT_EQ(stopped.sequences(), counted.sequences());
    for (Decoder* decoder : {&counted, &stopped})
      ASSERT_OK(decoder->Feed(Tokens{2, 7}));
    EXPECT_EQ(Must(stopped.Logits()), Must(counted.Logits()));
  }
}

TEST_P(DecoderTest, FaultPastAStopIsNoError) {
  const Sampling sampling{.temperature = 9, .seed = 1};
  Decoder decoder = Start(ElevenPositions(), {.capacity = 32}, Tokens(10, 3));
  const Tokens expected = Next(decoder, 2, {sampling});
  ASSERT_NE(expected[0], expected[1]);
  ASSERT_OK(decoder.RollBack(0, 10));
  EXPECT_EQ(Next(decoder, 9, {sampling, {expected[1]}}), expected);
  // Nothing of a faulty step reaches the callback.
  ASSERT_OK(decoder.RollBack(0, 10));
  Tokens heard;
  const auto listen = [&](int64_t, int64_t token) {
    heard.push_back(token);
    return true;
  };
  EXPECT_ERROR(decoder.Generate(9, {sampling, {}, listen}), "index 11");
  EXPECT_EQ(heard, expected);
  EXPECT_EQ(Next(decoder, 2, {sampling}), expected);
}

TEST_P(DecoderTest, StreamsWhileTheDeviceWorksAhead) {
  Decoder decoder = Start(model_, {.capacity = 64});
  Tokens heard;
  const auto listen = [&](int64_t sequence, int64_t token) {
    EXPECT_EQ(decoder.sequences().at(sequence).back(), token);
    EXPECT_EQ(decoder.stats().positions,
              3 + std::ssize(heard) + (on_gpu() ? 3 : 0));
    EXPECT_ERROR(decoder.Reset(), "a callback cannot change");
    EXPECT_ERROR(decoder.Generate(1), "a callback cannot change");
    heard.push_back(token);
    return heard.size() < 5;
  };
  EXPECT_EQ(Next(decoder, 30, {.on_token = listen}), Greedy(0, 5));
  EXPECT_EQ(heard, Greedy(0, 5));
  const auto fail = [](int64_t, int64_t) -> bool { throw std::bad_alloc(); };
  EXPECT_THROW(Next(decoder, 30, {.on_token = fail}), std::bad_alloc);
  EXPECT_EQ(Next(decoder, 4), Greedy(5, 9));
}

TEST_P(DecoderTest, EachRowOfABatchGivesWhatItGivesAlone) {
  const std::vector<Tokens> prompts = {kPrompt, {9}, {1, 2, 3, 4, 5, 6, 7, 8}};
  const std::vector<Tokens> replies = {{4}, {}, {6, 7}};
  Decoder alone = Must(Decoder::Create(model_, device(), {.capacity = 64}));
  for (const ArmRequest& arm :
       {ArmRequest(ArmPolicy::kDecomposed), InDenseRows(ArmPolicy::kFused),
        ArmRequest(ArmPolicy::kFused)}) {
    Decoder batch = Must(Decoder::Create(model_, device(), {arm, 64, 3, 3}));
    const GenerateOptions first{.stop = {kGreedy[2]}};
    ASSERT_OK(batch.FeedEach(prompts));
    EXPECT_EQ(Must(batch.Generate(6, first))[0], Greedy(0, 3));
    ASSERT_OK(batch.FeedEach(replies));
    ASSERT_OK(batch.Generate(6, {{.temperature = 1, .seed = 20}}));
    EXPECT_EQ(batch.stats().decode_fused_sites,
              arm.policy == ArmPolicy::kFused ? 2 : 0);
    EXPECT_EQ(batch.stats().recordings > 0, on_gpu());
    EXPECT_EQ(batch.stats().kernel_loads + batch.stats().allocations, 0);
    for (size_t row = 0; row < prompts.size(); ++row) {
      ASSERT_OK(alone.Reset());
      ASSERT_OK(alone.Feed(prompts[row]));
      ASSERT_OK(alone.Generate(6, first));
      if (!replies[row].empty()) Must(alone.Feed(replies[row]));
      ASSERT_OK(alone.Generate(6, {{.temperature = 1, .seed = 20 + row}}));
      EXPECT_EQ(batch.sequences()[row], alone.sequences()[0]) << row;
    }
    // Now without padding, and with one row that the callback ends.
    ASSERT_OK(batch.Reset());
    ASSERT_OK(batch.Feed(kPrompt));
    const auto not_second = [](int64_t row, int64_t) { return row != 1; };
    EXPECT_EQ(Must(batch.Generate(4, {.on_token = not_second})),
              (std::vector{Greedy(0, 4), Greedy(0, 1), Greedy(0, 4)}));
    EXPECT_EQ(Must(batch.Generate(2)),
              (std::vector{Greedy(4, 6), Greedy(1, 3), Greedy(4, 6)}));
  }
}

TEST_P(DecoderTest, PadsEveryKindOfCache) {
  const std::vector<Tokens> prompts = {{3}, {1, 5, 9, 2}};
  for (const std::string& text :
       {MaskedDecoder("", "%keys = concat(%fresh) {axis=2}", "n", ""),
        MaskedDecoder(", %past_key_values.k: f32[b,1,p,4]",
                      "%keys = concat(%past_key_values.k, %fresh) {axis=2}",
                      "n + p", ", %keys as present.k"),
        ScatteringDecoder()}) {
    const Graph model = ParseGraph(text);
    Decoder batch =
        Must(Decoder::Create(model, device(), {.capacity = 16, .batch = 2}));
    ASSERT_OK(batch.FeedEach(prompts));
    ASSERT_OK(batch.Generate(5, {{.temperature = 2}}));
    const std::vector<double> logits = Must(batch.Logits()).ToDoubles();
    for (size_t row = 0; row < 2; ++row) {
      Decoder alone = Start(model, {.capacity = 16}, prompts[row]);
      ASSERT_OK(alone.Generate(5, {{.temperature = 2, .seed = row}}));
      EXPECT_EQ(batch.sequences()[row], alone.sequences()[0]);
      const auto first = logits.begin() + 11 * row;
      EXPECT_TRUE(
          Near(Must(alone.Logits()), {{1, 11}, {first, first + 11}}, 2e-5));
    }
  }
}

TEST_P(DecoderTest, AModelOfOneRowRunsABatchApart) {
  const std::vector<Tokens> prompts = {{3}, {1, 5, 9}};
  Decoder batch = Must(Decoder::Create(Growing(), device(), {.batch = 2}));
  ASSERT_OK(batch.FeedEach(prompts));
  const std::vector<Tokens> added = Must(batch.Generate(5));
  EXPECT_TRUE(batch.stats().ran_apart);
  for (size_t row = 0; row < 2; ++row)
    EXPECT_EQ(added[row],
              Must(Start(Growing(), {}, prompts[row]).Generate(5))[0]);
}

TEST_P(DecoderTest, RollsBackEveryKindOfCache) {
  for (const Graph& model : {Uncached(), Growing(), FixedCapacity()}) {
    Decoder decoder = Start(model, {.capacity = 24}, {3, 1, 9, 9});
    ASSERT_OK(decoder.Generate(5));
    EXPECT_ERROR(decoder.RollBack(0, 10), "sequence 0 has 9");
    EXPECT_ERROR(decoder.RollBack(1, 0), "no sequence 1");
    ASSERT_OK(decoder.RollBack(0, 2));
    Decoder fresh = Start(model, {.capacity = 24}, {3, 1});
    for (int round = 0; round < 2; ++round) {
      EXPECT_TRUE(Near(Must(decoder.Logits()),
                       reference::Array::From(Must(fresh.Logits())), 2e-5));
      EXPECT_EQ(Next(decoder, 4, {{3}}), Next(fresh, 4, {{3}}));
    }
  }
  Decoder decoder = Start(Growing(), {}, Tokens(20, 1));
  ASSERT_OK(decoder.RollBack(0, 15));
  ASSERT_OK(decoder.Feed(Tokens{2, 3}));
  EXPECT_EQ(decoder.stats().positions, 22);
}

TEST_P(DecoderTest, LongGenerationSetsNothingUpAfterItsFirstStep) {
  const int64_t count = on_gpu() ? 10'000 : 100;
  Decoder decoder = Start(model_, {.capacity = count + 3});
  ASSERT_OK(decoder.Generate(2));
  const DeviceCounts before = device()->counts();
  EXPECT_GT(before.allocations, 0);
  EXPECT_EQ(before.kernel_loads > 0 && before.recordings > 0, on_gpu());
  ASSERT_OK(decoder.Generate(count / 2 - 1));
  ASSERT_OK(decoder.Generate(
      count / 2 - 1, {{0.8, 50, 0.9}, {}, [](auto, auto) { return true; }}));
  EXPECT_EQ(std::ssize(decoder.sequences()[0]), count + 3);
  EXPECT_EQ(device()->counts(), before);
  EXPECT_EQ(decoder.stats().recordings, on_gpu() ? 1 : 0);
  EXPECT_EQ(decoder.stats().kernel_loads + decoder.stats().allocations, 0);
}

TEST_P(DecoderTest, RefusesBadCalls) {
  Decoder decoder = Start(Growing(), {}, {1});
  EXPECT_ERROR(decoder.Generate(1, {{.temperature = -1}}), "temperature -1");
  EXPECT_ERROR(decoder.Generate(1, {{.top_k = -2}}), "top-k -2");
  EXPECT_ERROR(decoder.Generate(1, {{.top_p = kNan}}), "top-p nan");
  EXPECT_ERROR(decoder.Generate(1, {{.min_p = 2}}), "min-p 2");
  EXPECT_ERROR(decoder.Generate(1, {{.repetition_penalty = 0}}), "penalty 0");
  EXPECT_ERROR(decoder.Generate(1, {.stop = {11}}), "stop token 11");
  EXPECT_ERROR(decoder.Generate(INT64_MAX), "exceed the KV capacity");
  EXPECT_ERROR(decoder.FeedEach(std::vector<Tokens>{{1}, {2}}),
               "2 sequences; the batch has 1");
  EXPECT_EQ(decoder.sequences(), std::vector<Tokens>{{1}});
  EXPECT_ERROR(
      Decoder::Create(
          Must(SubstituteSymbols(ParseGraph(ScatteringDecoder()), {{"b", 3}})),
          device(), {.batch = 2}),
      "does not take a batch of 2");
  EXPECT_ERROR(Decoder::Create(model_, device(), {.batch = 0}), "batch 0");
  const Graph hopeless = ParseGraph(
      ToyDecoder("", "%keys = sqrt(%fresh) %live = size() {value=n}", ""));
  EXPECT_ERROR(Start(hopeless, {}, {1, 2, 3}).Generate(4),
               "after 3 tokens of sequence 0, every logit is NaN or -inf");
}

TEST(StepGraphTest, ProjectsOnlyTheLastPositionInItsOwnType) {
  const Graph model = Must(ConvertPrecision(
      Must(LoadModel(Example("tiny-llama/model.onnx"))), DType::kBF16));
  StepGraph step =
      Must(MakeStepGraph(Must(BindDecoder(model, 64)), {.batch = 2}));
  step.graph = Must(HoistSlice(step.graph, 0));
  DropLogitsReshapes(step);
  const Node& logits = step.graph.body.node(step.graph.body.results[0]);
  EXPECT_TRUE(logits.Is<MatMul>());
  EXPECT_EQ(logits.types[0].ToString(), "bf16[2,last,128]");
  EXPECT_FALSE(step.graph.FindParameter("attention_mask").valid());
}

GRAFT_ON_BOTH_BACKENDS(DecoderTest);

}  // namespace
}  // namespace graft::test

// A model with an encoder gives the same tokens however its graphs divide it.
#include "graft/passes/decoder/linking.h"
#include "graft/tests/runtime/decode/toy_parts.h"

namespace graft::test::parts {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ne;

const std::vector<Tokens> kTexts = {{3, 9, 4, 14, 7}, {12, 1}};
constexpr int64_t kStart = 2;

std::string Unpadded(const std::string& mask) {
  return fmt::format(R"(%real = cast(%{}) {{to=bool}}
      %unpadded = reshape(%real) {{shape=[b,1,s]}} )",
                     mask);
}

std::string EncoderLayer() {
  return Embed("e", "input_ids", "s", "0") + Unpadded("attention_mask") +
         Attend("states", "e", "e", "unpadded");
}

// From %own, after self-attention.
std::string Head(const std::string& cross) {
  return Attend("y", "own", cross, "unpadded") + "%logits = matmul(%y, %mix)\n";
}

constexpr const char* kText = "%input_ids: i64[b,s], %attention_mask: i64[b,s]";

Graph Joint(bool cached) {
  return ParseGraph(fmt::format(
      "graph({}, %decoder_input_ids: i64[b,n]{}) {{ {} {} "
      "%cross = matmul(%states, %mix) {} %keys = concat({}%x) {{axis=1}} {} {} "
      "{} return %logits{} }}",
      kText, cached ? ", %past_key_values.0: f32[b,p,16]" : "", Constants(),
      EncoderLayer(), Embed("x", "decoder_input_ids", "n", cached ? "p" : "0"),
      cached ? "%past_key_values.0, " : "", Causal(cached ? "n + p" : "n"),
      Attend("own", "x", "keys", "causal"), Head("cross"),
      cached ? ", %keys as present.0" : ""));
}

// As Optimum writes them. The graph for later calls was traced for one token.
GenerativeModel Separate() {
  const std::string given =
      "graph(%input_ids: i64[b,n], %encoder_attention_mask: i64[b,s], ";
  const std::string start = Constants() + Unpadded("encoder_attention_mask");
  const std::string later =
      given +
      "%past_key_values.0.decoder.key: f32[b,p,16], "
      "%past_key_values.0.encoder.key: f32[b,s,16]) {" +
      start + Embed("x", "input_ids", "n", "p") +
      "%keys = concat(%past_key_values.0.decoder.key, %x) {axis=1}" +
      Attend("own", "x", "keys", "") + Head("past_key_values.0.encoder.key") +
      "return %logits, %keys as present.0.decoder.key }";
  const std::string first =
      given + "%encoder_hidden_states: f32[b,s,16]) {" + start +
      "%cross = matmul(%encoder_hidden_states, %mix)" +
      Embed("x", "input_ids", "n", "0") + Causal("n") +
      Attend("own", "x", "x", "causal") + Head("cross") +
      "return %logits, %x as present.0.decoder.key, "
      "%cross as present.0.encoder.key, %y.weights as cross_attentions.0 }";
  // Its length has the name that the decoders give to theirs.
  const std::string encoder = absl::StrReplaceAll(
      fmt::format("graph({}) {{ {} {} return %states as last_hidden_state }}",
                  kText, Constants(), EncoderLayer()),
      {{",s]", ",n]"}, {"=s}", "=n}"}, {",s,", ",n,"}});
  return {ParseGraph(later), ParseGraph(first), ParseGraph(encoder)};
}

std::vector<double> PlainLogits(const Tokens& text, const Tokens& tokens) {
  static const Graph kModel = Joint(false);
  return LastLogits(kModel, {{"input_ids", Row(text)},
                             {"attention_mask", Row(Tokens(text.size(), 1))},
                             {"decoder_input_ids", Row(tokens)}});
}

Tokens Plain(const Tokens& text, const Tokens& prompt, int64_t count) {
  return Continue(prompt, count, [&](const Tokens& tokens) {
    return PlainLogits(text, tokens);
  });
}

class EncoderTest : public DeviceTest {
 protected:
  Decoder Make(GenerativeModel model, GenerationConfig config = {{{kStart}}},
               int64_t chunk = 512) {
    model.config = std::move(config);
    return Must(
        Decoder::Create(model, device(), {ArmPolicy::kFused, 32, chunk, 2}));
  }
  Decoder Encoded(GenerationConfig config) {
    Decoder decoder = Make({Joint(true)}, std::move(config));
    Must(decoder.EncodeEach(kTexts));
    return decoder;
  }
};

TEST_P(EncoderTest, EveryLayoutGivesThePlainTokensWithAllSitesFused) {
  for (const GenerativeModel& model :
       {GenerativeModel{Joint(false)}, {Joint(true)}, Separate()}) {
    Decoder decoder = Make(model);
    EXPECT_THAT(decoder.encoder_inputs(),
                ElementsAre("input_ids", "attention_mask"));
    ASSERT_OK(decoder.EncodeEach(kTexts));
    EXPECT_THAT(Must(decoder.Generate(9)),
                ElementsAre(Plain(kTexts[0], {kStart}, 9),
                            Plain(kTexts[1], {kStart}, 9)));
    const DecoderStats stats = decoder.stats();
    EXPECT_EQ(stats.encoder_fused_sites, 1);
    EXPECT_EQ(stats.prompt_fused_sites, 2);
    EXPECT_EQ(stats.decode_fused_sites, 2);
    EXPECT_FALSE(stats.ran_apart);

    // A prompt of several tokens needs the causal mask.
    ASSERT_OK(decoder.EncodeEach(std::vector{kTexts[1], kTexts[0]}));
    ASSERT_OK(decoder.Feed(Tokens{5, 6, 0, 11}));
    ASSERT_OK(decoder.Feed(Tokens{8, 8}));
    const Tensor logits = Must(decoder.Logits());
    std::vector<double> wanted = PlainLogits(kTexts[1], {5, 6, 0, 11, 8, 8});
    for (const double x : PlainLogits(kTexts[0], {5, 6, 0, 11, 8, 8}))
      wanted.push_back(x);
    EXPECT_TRUE(Near(logits, {logits.shape(), wanted}, on_gpu() ? 5e-3 : 1e-5));
    EXPECT_EQ(decoder.stats().allocations + decoder.stats().kernel_loads, 0);
  }
}

TEST(LinkTest, TheStepDoesNoneOfTheEncodersWork) {
  const GenerativeModel files = Separate();
  const auto products = [](const Graph& graph) {
    return std::ranges::count_if(
        graph.body.nodes, [](const Node& node) { return node.Is<MatMul>(); });
  };
  for (const LinkedModel& given :
       {LinkedModel{Joint(true)},
        {files.decoder, files.first, files.encoder}}) {
    const LinkedModel linked = Must(LinkModel(given));
    // Two for each attention, and one for the logits or the cross keys.
    EXPECT_EQ(products(linked.decoder), 5);
    EXPECT_EQ(products(linked.first.value_or(linked.decoder)), 5);
    ASSERT_TRUE(linked.encoder);
    EXPECT_EQ(products(*linked.encoder), 3);
    for (const Type& kept :
         linked.encoder->body.types(linked.encoder->body.results))
      EXPECT_TRUE(!IsFloat(kept.dtype) || kept.shape.back() == 16)
          << kept.ToString();
  }
}

TEST_P(EncoderTest, SequencesOfDifferentLengthsKeepTheirOwnTexts) {
  Decoder decoder = Make(Separate(), {}, 2);
  ASSERT_OK(decoder.EncodeEach(kTexts));
  ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{{4}, {7, 7, 1, 13, 2}}));
  EXPECT_THAT(Must(decoder.Generate(4)),
              ElementsAre(Plain(kTexts[0], {4}, 4),
                          Plain(kTexts[1], {7, 7, 1, 13, 2}, 4)));
  ASSERT_OK(decoder.RollBack(0, 1));
  ASSERT_OK(decoder.RollBack(1, 1));
  EXPECT_THAT(Must(decoder.Generate(3)),
              ElementsAre(Plain(kTexts[0], {4}, 3), Plain(kTexts[1], {7}, 3)));
}

TEST_P(EncoderTest, ALongerTextIsPlannedForAndABadOneChangesNothing) {
  Decoder decoder = Make({Joint(true)});
  EXPECT_ERROR(decoder.Generate(1), "encode its inputs first");
  ASSERT_OK(decoder.EncodeEach(kTexts));
  ASSERT_OK(decoder.Generate(2));
  Tokens text(200, 5);
  text[150] = kVocabulary;
  EXPECT_ERROR(decoder.EncodeEach(std::vector{text, text}), "encoder");
  EXPECT_ERROR(decoder.EncodeEach(std::vector<Tokens>(1, text)),
               "the batch has 2");
  EXPECT_ERROR(decoder.Encode({{"input_ids", Row({1})}}), "have 1 rows");
  EXPECT_ERROR(decoder.Encode({}), "missing inputs");
  const Tokens all = Plain(kTexts[0], {kStart}, 5);
  EXPECT_EQ(Must(decoder.Generate(3))[0], Tokens(all.begin() + 2, all.end()));
  text[150] = 0;
  ASSERT_OK(decoder.EncodeEach(std::vector{kTexts[0], text}));
  EXPECT_THAT(Must(decoder.Generate(5)),
              ElementsAre(all, Plain(text, {kStart}, 5)));
}

TEST_P(EncoderTest, StartsWithTheLikeliestCandidateOfEachRow) {
  const Tokens candidates = {1, 4, 6, 10, 13};
  Decoder decoder = Encoded({{{kStart}, candidates, {9}}});
  const std::vector<Tokens> added = Must(decoder.Generate(3));
  for (const size_t row : {0, 1}) {
    const std::vector<double> logits = PlainLogits(kTexts[row], {kStart});
    const Tokens prompt = {
        kStart,
        std::ranges::max(candidates, {}, [&](int64_t x) { return logits[x]; }),
        9};
    EXPECT_EQ(decoder.sequences()[row][1], prompt[1]);
    EXPECT_EQ(added[row], Plain(kTexts[row], prompt, 3));
  }
  EXPECT_ERROR(Encoded({}).Generate(1), "decoder_start_token_id");
}

TEST_P(EncoderTest, SuppressesForcesAndStopsAsTheConfigSays) {
  const Tokens free = Plain(kTexts[0], {kStart}, 2);
  const auto barred = [](const Tokens& prompt, int64_t count, int64_t token,
                         size_t until) {
    return Continue(prompt, count, [&](const Tokens& tokens) {
      std::vector<double> logits = PlainLogits(kTexts[0], tokens);
      if (tokens.size() < until) logits[token] = -kInfinity;
      return logits;
    });
  };
  const auto first_row = [&](GenerationConfig config) {
    config.start = {{kStart}};
    return Must(Encoded(config).Generate(8))[0];
  };
  EXPECT_EQ(first_row({.suppressed = {free[1], 99}}),
            barred({kStart}, 8, free[1], 99));
  EXPECT_EQ(first_row({.suppressed_first = {free[0]}}),
            barred({kStart}, 8, free[0], 2));
  EXPECT_EQ(first_row({.stop = {free[0]}}), Tokens{free[0]});
  Tokens late = barred({kStart}, 8, free[0], 4);
  late.erase(std::min(std::ranges::find(late, free[0]), late.end() - 1) + 1,
             late.end());
  EXPECT_EQ(first_row({.stop = {free[0]}, .min_new = 3}), late);
  Tokens forced = Plain(kTexts[0], {kStart, 15}, 6);
  forced.insert(forced.begin(), 15);
  forced.push_back(0);
  EXPECT_EQ(first_row({.forced_first = 15, .forced_last = 0}), forced);
  const GenerationConfig config{.start = {{kStart}}, .suppressed = {3}};
  EXPECT_THAT(Must(Encoded(config).Generate(30, {{.temperature = 50}})),
              Each(Each(Ne(3))));
}

GRAFT_ON_BOTH_BACKENDS(EncoderTest);

}  // namespace
}  // namespace graft::test::parts

// However a decoder is called, a sequence gets what the plain loop gives it.
#include "graft/frontends/model_file.h"
#include "graft/ir/builder.h"
#include "graft/passes/convert_precision.h"
#include "graft/runtime/decode/check_tokens.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/optimise.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/toy_decoder.h"

namespace graft::test {
namespace {

using Kind = Precaution::Kind;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The fp64 reference, on a sequence alone: one call for its prompt, and one for
// each later token. It gives the last logits.
std::vector<double> PlainLoop(const toy::Recipe& recipe, const Tokens& tokens,
                              int64_t prompt) {
  const Graph model = recipe.Build();
  const bool fixed = recipe.cache == toy::Cache::kFixed;
  const int64_t length = std::ssize(tokens);
  // LongRoPE's cache is computed again once the limit is passed.
  if (std::string_view(recipe.place.name) == "long rope" && length >= 7)
    prompt = std::max<int64_t>(prompt, 7);
  if (recipe.cache == toy::Cache::kAbsent) prompt = length;
  TensorMap inputs;
  std::vector<reference::Array> outputs(3);
  for (int64_t first = 0, end = prompt; first < length; first = end++) {
    Tokens positions(end - first);
    std::iota(positions.begin(), positions.end(), first);
    Tokens mask(end, 1);
    if (fixed) mask.resize(toy::kRoom);
    const auto row = [](const Tokens& values) {
      return Tensor::FromInts(DType::kI64, {1, std::ssize(values)}, values);
    };
    inputs["input_ids"] = row({tokens.begin() + first, tokens.begin() + end});
    inputs["position_ids"] = row(positions);
    inputs["attention_mask"] = row(mask);
    if (fixed) {
      inputs["cache_position"] =
          Tensor::FromInts(DType::kI64, {end - first}, positions);
    }
    for (const int layer : {0, 1}) {
      if (recipe.cache == toy::Cache::kAbsent) break;
      const reference::Array& present = outputs[1 + layer];
      inputs[fmt::format("past_key_values.{}", layer)] =
          first == 0
              ? Tensor(DType::kF32, {1, fixed ? toy::kRoom : 0, 4})
              : Tensor::FromDoubles(DType::kF32, present.shape, present.values);
    }
    outputs =
        Expected(model, inputs, {{"b", 1}, {"n", end - first}, {"p", first}});
  }
  const std::vector<double>& logits = outputs[0].values;
  return {logits.end() - toy::kVocabulary, logits.end()};
}

class SchedulerTest : public DeviceTest {
 protected:
  Decoder Make(const Graph& model, int64_t batch, int64_t chunk = 512,
               const ArmRequest& arm = {}) {
    return Must(
        Decoder::Create(model, device(), {arm, toy::kRoom, chunk, batch}));
  }

  static std::vector<Kind> Kinds(const Decoder& decoder) {
    std::vector<Kind> kinds;
    for (const Precaution& each : decoder.precautions())
      kinds.push_back(each.kind);
    return kinds;
  }

  static void ExpectPlainLogits(const toy::Recipe& recipe, Decoder& decoder,
                                const std::vector<int64_t>& prompts) {
    std::vector<double> wanted;
    for (size_t row = 0; row < prompts.size(); ++row) {
      const std::vector<double> own =
          PlainLoop(recipe, decoder.sequences()[row], prompts[row]);
      wanted.insert(wanted.end(), own.begin(), own.end());
    }
    EXPECT_TRUE(Near(Must(decoder.Logits()),
                     {{std::ssize(prompts), toy::kVocabulary}, wanted}, 1e-4));
  }

  // Feeds, generates with a stop, rolls back and feeds again.
  void Converse(const toy::Recipe& recipe, Random& random) {
    SCOPED_TRACE(recipe.name());
    Decoder decoder = Make(recipe.Build(), 2, random.Int(1, 3),
                           random.OneIn(2) ? InDenseRows({}) : ArmRequest());
    std::vector<int64_t> prompts(2);
    const auto feed = [&] {
      const int64_t common = random.OneIn(2) ? random.Int(1, 5) : 0;
      std::vector<Tokens> tokens(2);
      for (size_t row = 0; row < 2; ++row) {
        tokens[row].resize(common > 0 ? common : random.Int(1, 5));
        for (int64_t& token : tokens[row]) token = random.Int(0, 10);
        prompts[row] =
            std::ssize(decoder.sequences()[row]) + std::ssize(tokens[row]);
      }
      ASSERT_OK(decoder.FeedEach(tokens));
    };
    feed();
    ExpectPlainLogits(recipe, decoder, prompts);
    ASSERT_OK(decoder.Generate(4, {{.temperature = 2}, {random.Int(0, 10)}}));
    ExpectPlainLogits(recipe, decoder, prompts);
    const int64_t kept = random.Int(1, std::ssize(decoder.sequences()[1]));
    ASSERT_OK(decoder.RollBack(1, kept));
    prompts[1] = std::min(prompts[1], kept);
    ExpectPlainLogits(recipe, decoder, prompts);
    feed();
    ExpectPlainLogits(recipe, decoder, prompts);
  }
};

TEST_P(SchedulerTest, BatchesAndPartsChangeNothingWithAnyPart) {
  Random random(1);
  const auto each = [&](std::span<const toy::Part> parts,
                        toy::Part toy::Recipe::* which) {
    for (const toy::Part& part : parts) {
      toy::Recipe recipe;
      recipe.*which = part;
      Converse(recipe, random);
    }
  };
  each(toy::kMasks, &toy::Recipe::mask);
  each(toy::kPlaces, &toy::Recipe::place);
  each(toy::kMixers, &toy::Recipe::mixer);
  each(toy::kSoftmaxes, &toy::Recipe::softmax);
}

TEST_P(SchedulerTest, BatchesAndPartsChangeNothingWithRandomParts) {
  Random random(2);
  // The harmless parts come first, and are drawn most.
  const auto draw = [&](std::span<const toy::Part> parts) {
    const int64_t last = std::ssize(parts) - 1;
    return parts[std::min(random.Int(0, last), random.Int(0, last))];
  };
  for (int i = 0; i < 24; ++i) {
    toy::Recipe recipe{static_cast<toy::Cache>(i % 3), draw(toy::kMasks),
                       draw(toy::kPlaces), draw(toy::kMixers),
                       draw(toy::kSoftmaxes)};
    // A fixed cache has no size that says where the new tokens start.
    if (recipe.cache == toy::Cache::kFixed &&
        std::string_view(recipe.place.name) == "counted")
      recipe.place = toy::kPlaces[0];
    Converse(recipe, random);
  }
}

TEST_P(SchedulerTest, PaddingThatSeesNoKeyInSomeRowsIsNotUsed) {
  const toy::Recipe recipe{.cache = toy::Cache::kAbsent,
                           .mask = toy::kMasks[4],
                           .softmax = toy::kSoftmaxes[3]};
  Decoder decoder = Make(recipe.Build(), 2);
  ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{Tokens(9, 1), {2}}));
  ExpectPlainLogits(recipe, decoder, {9, 1});
}

TEST_P(SchedulerTest, RollBackAcrossALimitRestoresThePrompt) {
  const toy::Recipe recipe{.place = toy::kPlaces[2], .mixer = toy::kMixers[3]};
  Decoder decoder = Make(recipe.Build(), 1);
  ASSERT_OK(decoder.Feed(Tokens{1, 2, 3}));
  ASSERT_OK(decoder.Generate(6));
  ASSERT_OK(decoder.RollBack(0, 5));
  ExpectPlainLogits(recipe, decoder, {3});
}

TEST_P(SchedulerTest, DynamicRopeKeepsItsCacheWhileItGenerates) {
  const toy::Recipe recipe{.place = toy::kPlaces[3]};
  Decoder decoder = Make(recipe.Build(), 1);
  ASSERT_OK(decoder.Feed(Tokens{1, 2, 3}));
  for (int i = 0; i < 8; ++i) ASSERT_OK(decoder.Generate(1));
  ExpectPlainLogits(recipe, decoder, {3});
  EXPECT_EQ(decoder.stats().positions, 11);
}

TEST_P(SchedulerTest, ExportedModelTakesNoPrecaution) {
  const Graph model = Must(LoadModel(Example("tiny-llama/model.onnx")));
  Graph fused = model;
  ASSERT_OK(OptimiseFor(fused, {.target = "cuda:sm_90"}));
  for (const Graph& graph :
       {model, fused, Must(ConvertPrecision(model, DType::kBF16))}) {
    Decoder decoder = Make(graph, 2, 2, InDenseRows({}));
    EXPECT_THAT(Kinds(decoder), ElementsAre());
    ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{{1, 2, 3, 4, 5}, {6}}));
    EXPECT_FALSE(decoder.stats().ran_apart);
    EXPECT_EQ(decoder.stats().positions, 5);
  }
}

TEST_P(SchedulerTest, SaysWhichWayItTakesAndWhy) {
  Decoder chunks = Make(toy::Recipe{.mask = toy::kMasks[3]}.Build(), 2);
  ASSERT_THAT(Kinds(chunks), ElementsAre(Kind::kNoPadding));
  EXPECT_THAT(chunks.precautions()[0].text, HasSubstr("%same = eq"));
  ASSERT_OK(chunks.Feed(Tokens{1, 2}));
  EXPECT_FALSE(chunks.stats().ran_apart);
  ASSERT_OK(chunks.FeedEach(std::vector<Tokens>{{3}, {}}));
  EXPECT_TRUE(chunks.stats().ran_apart);

  const Graph mixed = toy::Recipe{.mixer = toy::kMixers[6]}.Build();
  EXPECT_THAT(Kinds(Make(mixed, 2)), ElementsAre(Kind::kRowsApart));
  EXPECT_THAT(Kinds(Make(mixed, 1)), ElementsAre());
  EXPECT_THAT(Kinds(Make(toy::Recipe{.mixer = toy::kMixers[3]}.Build(), 1)),
              ElementsAre(Kind::kWholePrompt));
}

TEST_P(SchedulerTest, ModelOfOneBatchSizeRunsASequenceInEveryRow) {
  const toy::Recipe recipe{.mixer = toy::kMixers[6]};
  Decoder decoder =
      Make(Must(SubstituteSymbols(recipe.Build(), {{"b", 2}})), 2);
  ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{{1, 2, 3}, {4}}));
  ASSERT_OK(decoder.Generate(3, {{.temperature = 5}}));
  ExpectPlainLogits(recipe, decoder, {3, 1});
}

TEST_P(SchedulerTest, LongRopeComputesItsCacheAgainOnlyAtItsLimit) {
  Decoder decoder = Make(toy::Recipe{.place = toy::kPlaces[2]}.Build(), 1, 2);
  EXPECT_THAT(Kinds(decoder), ElementsAre(Kind::kRecompute));
  ASSERT_OK(decoder.Feed(Tokens{1, 2, 3}));
  ASSERT_OK(decoder.Generate(4));
  EXPECT_EQ(decoder.stats().positions, 6);
  ASSERT_OK(decoder.Generate(4));
  ASSERT_OK(decoder.Feed(Tokens{4, 5}));
  EXPECT_EQ(decoder.stats().positions, 6 + 13);
  EXPECT_EQ(decoder.stats().recordings, on_gpu() ? 1 : 0);
  EXPECT_EQ(decoder.stats().kernel_loads + decoder.stats().allocations, 0);
}

TEST_P(SchedulerTest, LongRopeBatchRunsApartOnlyAcrossItsLimit) {
  const toy::Recipe recipe{.place = toy::kPlaces[2]};
  Decoder decoder = Make(recipe.Build(), 2);
  ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{{1, 2, 3, 4, 5}, {6, 7}}));
  for (const bool apart : {false, true, true, false}) {
    EXPECT_EQ(decoder.stats().ran_apart, apart);
    ASSERT_OK(decoder.Generate(2));
    ExpectPlainLogits(recipe, decoder, {5, 2});
  }
}

// With a table of 11 positions, which the analysis finds or not.
Graph WithPositionTable(const char* index) {
  const std::string text = fmt::format(
      "%at = {} %found = gather(%table, %at) "
      "%one = slice(%found) {{axis=2, length=1}} "
      "%place = reshape(%one) {{shape=[b,n]}}",
      index);
  return toy::Recipe{.place = {"table", text.c_str()}}.Build();
}

TEST_P(SchedulerTest, RowThatHasEndedDoesNotEndTheBatch) {
  for (const char* index :
       {"add(%position_ids, %zero)", "abs(%position_ids)"}) {
    const Graph model = WithPositionTable(index);
    const Sampling sampling{.temperature = 3};
    Decoder alone = Make(model, 1);
    ASSERT_OK(alone.Feed(Tokens{7}));
    const Tokens wanted = Must(alone.Generate(10, {sampling}))[0];
    Decoder batch = Make(model, 2);
    ASSERT_OK(batch.FeedEach(std::vector<Tokens>{{7}, Tokens(9, 2)}));
    const std::vector<Tokens> added = Must(batch.Generate(
        10, {sampling, {}, [](int64_t row, int64_t) { return row == 0; }}));
    EXPECT_EQ(added[0], wanted) << index;
    EXPECT_EQ(added[1].size(), 1);
    ASSERT_OK(batch.Logits().status());
  }
}

TEST_P(SchedulerTest, NamesTheTableOfPositionsBeforeAnyWork) {
  Decoder decoder = Make(WithPositionTable("add(%position_ids, %zero)"), 1);
  const std::string message = "the model has 11 positions, and cannot read 12";
  EXPECT_ERROR(decoder.Feed(Tokens(12, 1)), message);
  EXPECT_EQ(decoder.stats().positions, 0);
  ASSERT_OK(decoder.Feed(Tokens(9, 1)));
  EXPECT_ERROR(decoder.Generate(4), message);
  EXPECT_EQ(decoder.stats().positions, 9);
  // A callback might have ended it in time.
  int heard = 0;
  EXPECT_ERROR(decoder.Generate(
                   4, {.on_token = [&](auto, auto) { return ++heard > 0; }}),
               message);
  EXPECT_EQ(heard, 3);
  ASSERT_OK(decoder.Generate(3));
  EXPECT_ERROR(decoder.Logits(), message);
}

TEST_P(SchedulerTest, ABatchOnPagesEndsWithTheTableOfPositions) {
  const Graph model = WithPositionTable("add(%position_ids, %zero)");
  Decoder alone = Make(model, 1);
  Decoder batch = Make(model, 2);
  const std::vector<Tokens> prompts = {{1, 2, 3}, {4}};
  ASSERT_OK(alone.Feed(prompts[0]));
  ASSERT_OK(batch.FeedEach(prompts));
  const GenerateOptions listen{.on_token = [](auto, auto) { return true; }};
  const absl::Status wanted = alone.Generate(20, listen).status();
  EXPECT_ERROR(wanted, "positions");
  EXPECT_EQ(batch.Generate(20, listen).status(), wanted);
  EXPECT_EQ(batch.sequences(), prompts);
  EXPECT_EQ(Must(batch.Generate(2))[0], Must(alone.Generate(2))[0]);
}

TEST_P(SchedulerTest, CallbackHearsSequencesInTurnWhenTheyRunApart) {
  Decoder decoder = Make(toy::Recipe{.mixer = toy::kMixers[6]}.Build(), 2);
  ASSERT_OK(decoder.Feed(Tokens{1, 2}));
  Tokens order;
  ASSERT_OK(decoder.Generate(3, {.on_token = [&](int64_t row, int64_t) {
                               order.push_back(row);
                               return order.size() != 3;
                             }}));
  EXPECT_EQ(order, (Tokens{0, 1, 0, 1, 1}));
}

// Token 1 gets logits of 90,000 and 120,000; the greater is not the first.
TEST_P(SchedulerTest, OverflowOfF16IsAnErrorThatNamesTheRemedy) {
  const Graph model = ParseGraph(R"(graph(%input_ids: i64[b,n]) {
      %table = constant() {value=f32[3,1] [1, 300, 1]}
      %head = constant() {value=f32[1,3] [300, 400, 1]}
      %x = gather(%table, %input_ids)
      %logits = matmul(%x, %head)
      return %logits })");
  Decoder wide = Make(Must(ConvertPrecision(model, DType::kBF16)), 1);
  ASSERT_OK(wide.Feed(Tokens{0}));
  EXPECT_EQ(Must(wide.Generate(2))[0], (Tokens{1, 1}));
  Decoder narrow = Make(Must(ConvertPrecision(model, DType::kF16)), 1);
  ASSERT_OK(narrow.Feed(Tokens{0}));
  EXPECT_ERROR(narrow.Generate(2), "run it in bf16");
  EXPECT_EQ(Must(narrow.Generate(1))[0], Tokens{1});
  EXPECT_ERROR(narrow.Logits(), "overflows f16");
  EXPECT_ERROR(narrow.Generate(1, {{.temperature = 1}}), "overflows f16");
}

TEST_P(SchedulerTest, GuardOfASoftmaxHidesNoOverflow) {
  const std::string text = toy::Recipe{.softmax = toy::kSoftmaxes[1]}.Text();
  const std::string overflowing = Replaced(
      text, "%query1 = cos(%x1)",
      "%big = constant() {value=f32[] [1e6]} %query1 = mul(%x1, %big)");
  const std::vector<Tokens> prompts = {{1, 2, 3}, {4}};
  for (const ArmPolicy arm : {ArmPolicy::kDecomposed, ArmPolicy::kFused}) {
    const auto fed = [&](const std::string& model) {
      Decoder decoder = Must(Decoder::Create(
          Must(ConvertPrecision(ParseGraph(model), DType::kF16)), device(),
          {.arm = arm, .capacity = 8, .batch = 2}));
      Must(decoder.FeedEach(prompts));
      EXPECT_FALSE(decoder.stats().ran_apart);
      EXPECT_EQ(decoder.stats().decode_fused_sites > 0,
                arm == ArmPolicy::kFused);
      return decoder;
    };
    // The rows of padding, which see no key, are still guarded.
    ASSERT_OK(fed(text).Generate(2));
    EXPECT_ERROR(fed(overflowing).Generate(2), "overflows f16");
  }
}

TEST_P(SchedulerTest, CheckOfTokensNoticesAWrongOne) {
  const Graph model = Must(LoadModel(Example("tiny-llama/model.onnx")));
  Decoder decoder = Make(model, 2);
  ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{{5, 17, 42}, {1, 2, 3}}));
  ASSERT_OK(decoder.Generate(5));
  const std::vector<double> logits = Must(decoder.Logits()).ToDoubles();
  std::vector<Tokens> sequences = decoder.sequences();
  EXPECT_EQ(Must(CheckGreedyTokens(model, device(), sequences, 3)), 10);
  const auto second = std::span(logits).subspan(logits.size() / 2);
  sequences[1].push_back(std::ranges::min_element(second) - second.begin());
  const absl::Status status =
      CheckGreedyTokens(model, device(), sequences, 3).status();
  EXPECT_TRUE(absl::IsDataLoss(status));
  EXPECT_ERROR(status, "after 8 tokens of sequence 1");
}

TEST_P(SchedulerTest, AGraphForTheFirstCallOpensAPaddedBatch) {
  const toy::Recipe recipe;
  const Graph first = ParseGraph(
      Replaced(toy::Recipe{toy::Cache::kAbsent}.Text(), "return %logits",
               "return %logits, %keys0 as present.0, %keys1 as present.1"));
  for (const int64_t chunk : {1, 2, 512}) {
    Decoder decoder =
        Must(Decoder::Create(GenerativeModel{recipe.Build(), first}, device(),
                             {ArmPolicy::kAuto, toy::kRoom, chunk, 2}));
    ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{{1, 7, 3, 3, 9}, {4, 10}}));
    ASSERT_OK(decoder.Generate(3));
    ExpectPlainLogits(recipe, decoder, {5, 2});
    EXPECT_THAT(Kinds(decoder), ElementsAre());
    EXPECT_FALSE(decoder.stats().ran_apart);
  }
}

GRAFT_ON_BOTH_BACKENDS(SchedulerTest);

}  // namespace
}  // namespace graft::test

#include "graft/passes/decoder/invariance.h"

#include "graft/passes/convert_precision.h"
#include "graft/tests/support/toy_decoder.h"

namespace graft::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Optional;

Invariance Proved(const Graph& model) {
  BoundDecoder decoder = Must(BindDecoder(model, 64));
  return Must(ProveInvariance(decoder));
}

Invariance Proved(const std::string& text) { return Proved(ParseGraph(text)); }

void ExpectAllProved(const Invariance& proved) {
  EXPECT_EQ(proved.rows, std::nullopt);
  EXPECT_EQ(proved.parts, std::nullopt);
  EXPECT_EQ(proved.padding, std::nullopt);
}

TEST(InvarianceTest, ProvesAnOrdinaryDecoderWithEveryKindOfCache) {
  for (const toy::Cache cache :
       {toy::Cache::kAbsent, toy::Cache::kGrowing, toy::Cache::kFixed}) {
    const Graph model = toy::Recipe{cache}.Build();
    ExpectAllProved(Proved(model));
    for (const DType dtype : {DType::kF16, DType::kBF16})
      ExpectAllProved(Proved(Must(ConvertPrecision(model, dtype))));
    EXPECT_TRUE(Proved(model).length_uses.empty());
    EXPECT_EQ(Proved(model).positions, std::nullopt);
  }
}

TEST(InvarianceTest, DoubtsJustWhatEachPartBreaks) {
  const auto check = [](std::span<const toy::Part> parts,
                        toy::Part toy::Recipe::* which) {
    for (const toy::Part& part : parts) {
      SCOPED_TRACE(part.name);
      toy::Recipe recipe;
      recipe.*which = part;
      const Invariance proved = Proved(recipe.Build());
      EXPECT_EQ(proved.rows.has_value(), part.rows) << proved.rows.value_or("");
      EXPECT_EQ(proved.parts.has_value(), part.parts)
          << proved.parts.value_or("");
      EXPECT_EQ(proved.padding.has_value(),
                part.rows || part.parts || part.padding)
          << proved.padding.value_or("");
    }
  };
  check(toy::kMasks, &toy::Recipe::mask);
  check(toy::kPlaces, &toy::Recipe::place);
  check(toy::kMixers, &toy::Recipe::mixer);
  check(toy::kSoftmaxes, &toy::Recipe::softmax);
}

TEST(InvarianceTest, NamesTheNodeAtFault) {
  EXPECT_THAT(Proved(toy::Recipe{.mask = toy::kMasks[3]}.Build()).padding,
              Optional(HasSubstr("%same = eq may depend on the padding")));
  EXPECT_THAT(
      Proved(toy::Recipe{.mixer = toy::kMixers[6]}.Build()).rows,
      Optional(HasSubstr("%sum = reduce may depend on the other rows")));
}

TEST(InvarianceTest, DoubtsNearMisses) {
  const std::string text = toy::Recipe().Text();
  // With a finite fill, a query that sees no key averages them all.
  EXPECT_TRUE(
      Proved(Replaced(text, "le(%key, %query)", "lt(%key, %query)")).parts);
  // A fill that a score can outweigh.
  EXPECT_TRUE(Proved(Replaced(text, "[-3e38]", "[-20]")).parts);
  // The call attends to other values than it puts in the cache.
  EXPECT_TRUE(Proved(Replaced(text, "%turned1 = transpose(%keys1)",
                              "%raw = concat(%past_key_values.1, %mixed) "
                              "{axis=1} %turned1 = transpose(%raw)"))
                  .parts);
  // The mask is not read, or is taken for a length.
  EXPECT_TRUE(
      Proved(Replaced(text, "and(%shown, %unpadded)", "and(%shown, %shown)"))
          .padding);
  const Invariance summed =
      Proved(Replaced(text, "%real_keys = cast(%attention_mask) {to=bool}",
                      "%count = reduce(%attention_mask) {kind=sum, axis=1} "
                      "%real_keys = lt(%all, %count)"));
  EXPECT_TRUE(summed.padding);
  EXPECT_FALSE(summed.parts);
  // An op of which nothing is known.
  EXPECT_TRUE(Proved(Replaced(text, "tanh(%mixed)",
                              "opaque(%mixed) {target=\"mine\", "
                              "types=[f32[b,n,4]]}"))
                  .rows);
}

TEST(InvarianceTest, ReadsAMaskFromAConstant) {
  const auto proved = [](int last_seen) {
    std::vector<int> bits(100);
    for (int i = 0; i < 100; ++i) bits[i] = i % 10 - i / 10 <= last_seen;
    const std::string text = fmt::format(
        "%every = constant() {{value=bool[1,10,10] [{}]}} "
        "%ours = slice(%every) {{axis=1, start=p, length=n}} "
        "%shown = slice(%ours) {{axis=2, length=n + p}}",
        Join(bits, ","));
    return Proved(toy::Recipe{.mask = {"", text.c_str()}}.Build());
  };
  ExpectAllProved(proved(0));
  EXPECT_EQ(proved(0).positions, 10);
  EXPECT_TRUE(proved(1).parts);
}

TEST(InvarianceTest, FollowsTheAttentionOp) {
  const auto decoder = [](std::string_view attributes) {
    return fmt::format(R"(graph(%input_ids: i64[b,n],
        %attention_mask: i64[b,n + p], %past_key_values.0: f32[b,1,p,4],
        %past_key_values.1: f32[b,1,p,4]) {{
      %table = constant() {{value=f32[2,4] [1,2,3,4,5,6,7,8]}}
      %words = gather(%table, %input_ids)
      %x = reshape(%words) {{shape=[b,1,n,4]}}
      %seen = cast(%attention_mask) {{to=bool}}
      %mask = reshape(%seen) {{shape=[b,1,1,n + p]}}
      %k0 = concat(%past_key_values.0, %x) {{axis=2}}
      %y = attention(%x, %k0, %k0, %mask) {{inputs=[mask], {0}}}
      %k1 = concat(%past_key_values.1, %y) {{axis=2}}
      %z = attention(%y, %k1, %k1, %mask) {{inputs=[mask], {0}}}
      %logits = reshape(%z) {{shape=[b,n,4]}}
      return %logits, %k0 as present.0, %k1 as present.1 }})",
                       attributes);
  };
  ExpectAllProved(Proved(decoder("causal=true, window=3, softcap=2")));
  EXPECT_TRUE(Proved(decoder("causal=false")).parts);
  EXPECT_TRUE(Proved(decoder("causal=true, offset=1")).parts);
  EXPECT_TRUE(Proved(decoder("causal=true, window=3, kept_prefix=1")).padding);
  EXPECT_TRUE(Proved(decoder("causal=true, empty_row=nan")).padding);
}

TEST(InvarianceTest, TellsWhereAUseOfTheLengthIsSteady) {
  const Invariance switched =
      Proved(toy::Recipe{.place = toy::kPlaces[2]}.Build());
  ASSERT_EQ(switched.length_uses.size(), 1);
  const LengthUse& limit = switched.length_uses[0];
  EXPECT_EQ(limit.node(), "%long = ge");
  EXPECT_TRUE(limit.IsSwitch());
  EXPECT_TRUE(limit.IsSteady({1, 6}));
  EXPECT_FALSE(limit.IsSteady({6, 7}));
  EXPECT_TRUE(limit.IsSteady({7, 1000}));

  const Invariance scaled =
      Proved(toy::Recipe{.place = toy::kPlaces[3]}.Build());
  ASSERT_EQ(scaled.length_uses.size(), 1);
  EXPECT_FALSE(scaled.length_uses[0].IsSwitch());
  EXPECT_TRUE(scaled.length_uses[0].IsSteady({1, 7}));
  EXPECT_FALSE(scaled.length_uses[0].IsSteady({8, 9}));
}

TEST(InvarianceTest, SeesThroughATableThatIsCutToTheLength) {
  const auto proved = [](const char* cut, const char* indices) {
    const std::string text = fmt::format(
        R"(%of = constant() {{value=f32[5] [3,1,4,1,5]}}
        %cut = slice(%of) {{{}}} %back = neg(%position_ids)
        %place = gather(%cut, {}) {{wrap=true}})",
        cut, indices);
    return Proved(toy::Recipe{.place = {"", text.c_str()}}.Build());
  };
  const char* whole = "length=min(p + n, 5)";
  EXPECT_EQ(proved(whole, "%position_ids").parts, std::nullopt);
  EXPECT_EQ(proved(whole, "%position_ids").positions, 5);
  // These count from the end of the cut.
  EXPECT_TRUE(proved(whole, "%back").parts);
  EXPECT_TRUE(proved("length=min(n, 5)", "%position_ids").parts);
}

TEST(InvarianceTest, FindsTheTableOfPositions) {
  const auto positions = [](const char* text) {
    return Proved(toy::Recipe{.place = {"", text}}.Build()).positions;
  };
  EXPECT_EQ(positions(R"(%of = constant() {value=f32[5] [3,1,4,1,5]}
      %place = gather(%of, %position_ids))"),
            5);
  EXPECT_EQ(positions(R"(%of = constant() {value=f32[5] [3,1,4,1,5]}
      %at = add(%position_ids, %four) %place = gather(%of, %at))"),
            1);
  EXPECT_EQ(positions(R"(%of = constant() {value=f32[5] [3,1,4,1,5]}
      %place = slice(%of) {start=p, length=n})"),
            5);
  EXPECT_EQ(positions(R"(%of = constant() {value=f32[5] [3,1,4,1,5]}
      %at = min(%position_ids, %four) %place = gather(%of, %at))"),
            std::nullopt);
}

}  // namespace
}  // namespace graft::test

// Random attention must fuse however it is spelled, and whatever is one step
// away from it must keep its answer.
#include <cmath>
#include <cstdlib>

#include "graft/tests/passes/recognised.h"
#include "graft/tests/passes/speller.h"

namespace graft::test {
namespace {

using Spell = Spelling (*)(Random&);

// GRAFT_TRIALS=10 searches ten times as long.
int Trials(int usual) {
  const char* factor = std::getenv("GRAFT_TRIALS");
  return usual * (factor == nullptr ? 1 : std::stoi(factor));
}

// With no scores left in the graph.
bool IsWhollyFused(const std::vector<Remark>& remarks) {
  return !remarks.empty() && std::ranges::all_of(remarks, [](const Remark& x) {
    return x.fused() && x.description.find("anyway") == std::string::npos;
  });
}

void ExpectProvedForm(const Spelling& spelling, const Region& arm) {
  const Graph& graph = spelling.graph;
  const Shape& given = graph.body.type(graph.FindParameter("k")).shape;
  bool causal = false;
  bool windowed = false;
  for (const Node& node : arm.nodes) {
    if (!node.IsAttention()) continue;
    const auto* op = node.As<Attention>();
    causal |= op != nullptr ? op->causal : node.As<LinearAttention>()->causal;
    windowed |= op == nullptr || op->window == spelling.window;
    if (spelling.reads_keys_whole) {
      EXPECT_EQ(ElementCount(arm.type(node.operands[1]).shape),
                ElementCount(given));
    }
  }
  EXPECT_TRUE(causal || !spelling.causal);
  EXPECT_TRUE(windowed || spelling.window == 0);
  if (spelling.linear_memory) {
    EXPECT_TRUE(GrowsLinearly(arm, "n"));
  }
}

void ExpectEveryRespellingFused(Spell spell, int trials) {
  for (int seed = 0; seed < Trials(trials); ++seed) {
    Random random(seed);
    const Spelling spelling = spell(random);
    Graph fused = spelling.graph;
    const std::vector<Remark> remarks =
        Must(FuseAttention(fused, WithAnyKernels()));
    ASSERT_EQ(CountBranches(fused), spelling.branches)
        << "seed " << seed << ": "
        << (remarks.empty() ? ""
                            : remarks.back().phases[0].decision.node + ": " +
                                  remarks.back().phases[0].decision.text)
        << "\n"
        << Print(spelling.graph);
    EXPECT_EQ(remarks.size(), spelling.sites);
    EXPECT_TRUE(IsWhollyFused(remarks));
    ExpectProvedForm(spelling, FusedArm(fused));
    EXPECT_TRUE(ArmsAgree(spelling.graph, fused,
                          random.InputsFor(fused, spelling.sizes),
                          spelling.sizes));
    ASSERT_FALSE(testing::Test::HasFailure()) << "seed " << seed << "\n"
                                              << Print(fused);
  }
}

// Inputs for a mutant. None if the reference refuses them, or if a value would
// overflow in f32, which the reference does not model.
std::optional<TensorMap> InputsIfItRuns(Graph graph, const SymbolValues& sizes,
                                        Random& random) {
  TensorMap inputs = random.InputsFor(graph, sizes);
  for (int id = 0; id < std::ssize(graph.body.nodes); ++id)
    graph.body.results.push_back({id});
  try {
    for (const reference::Array& array : Expected(graph, inputs, sizes)) {
      if (std::ranges::any_of(array.values, [](double x) { return x > 1e38; }))
        return std::nullopt;
    }
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return inputs;
}

void ExpectMutantsKeepTheirAnswer(Spell spell, int trials) {
  std::array<int, 2> by_outcome = {};
  for (int seed = 0; seed < Trials(trials); ++seed) {
    Random random(seed);
    const Spelling spelling = spell(random);
    std::optional<Graph> mutant;
    while (!mutant || Print(*mutant) == Print(spelling.graph))
      mutant = Mutate(spelling.graph, random);
    const std::optional<TensorMap> inputs =
        InputsIfItRuns(*mutant, spelling.sizes, random);
    // A zero denominator gives zero in linear attention, not NaN.
    if (!inputs || (spell == SpellLinearAttention &&
                    std::ranges::any_of(
                        Expected(*mutant, *inputs, spelling.sizes)[0].values,
                        [](double x) { return std::isnan(x); })))
      continue;
    Graph fused = *mutant;
    const auto remarks = FuseAttention(fused, WithAnyKernels());
    ASSERT_OK(remarks) << "seed " << seed << "\n" << Print(*mutant);
    ++by_outcome.at(IsWhollyFused(*remarks) ? 1 : 0);
    EXPECT_TRUE(ArmsAgree(*mutant, fused, *inputs, spelling.sizes))
        << "seed " << seed;
  }
  EXPECT_THAT(by_outcome, testing::Each(testing::Gt(trials / 10)));
}

TEST(RespellingTest, SoftmaxAttentionIsFusedInEverySpelling) {
  ExpectEveryRespellingFused(SpellSoftmaxAttention, 400);
}

TEST(RespellingTest, LinearAttentionIsFusedInEverySpelling) {
  ExpectEveryRespellingFused(SpellLinearAttention, 150);
}

TEST(RespellingTest, NearMissesOfSoftmaxAttentionKeepTheirAnswer) {
  ExpectMutantsKeepTheirAnswer(SpellSoftmaxAttention, 400);
}

TEST(RespellingTest, NearMissesOfLinearAttentionKeepTheirAnswer) {
  ExpectMutantsKeepTheirAnswer(SpellLinearAttention, 150);
}

TEST(RespellingTest, ScoresInPartsAreFusedInEverySpelling) {
  ExpectEveryRespellingFused(SpellAttentionInParts, 40);
}

TEST(RespellingTest, SharedWeightsAreFusedInEverySpelling) {
  ExpectEveryRespellingFused(SpellSharedAttention, 40);
}

TEST(RespellingTest, SigmoidsAndLateMasksAreFusedInEverySpelling) {
  ExpectEveryRespellingFused(SpellReweighedAttention, 40);
}

TEST(RespellingTest, NearMissesOfScoresInPartsKeepTheirAnswer) {
  ExpectMutantsKeepTheirAnswer(SpellAttentionInParts, 60);
}

TEST(RespellingTest, NearMissesOfSharedWeightsKeepTheirAnswer) {
  ExpectMutantsKeepTheirAnswer(SpellSharedAttention, 60);
}

TEST(RespellingTest, NearMissesOfSigmoidsAndLateMasksKeepTheirAnswer) {
  ExpectMutantsKeepTheirAnswer(SpellReweighedAttention, 60);
}

}  // namespace
}  // namespace graft::test

#include <numeric>

#include "graft/backends/reference/sample.h"
#include "graft/ir/builder.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

using Ints = std::vector<int64_t>;

// On sums of weights, which the kernels take in f32 or in 31 bits.
constexpr double kSlack = 2e-5;
constexpr int64_t kOffset = 5;

struct Setting {
  float temperature = 1;
  float top_p = 1;
  int64_t top_k = 0;
  int64_t seed = 0;
  int64_t draw = 0;
  float min_p = 0;
};

std::vector<double> ChancesFor(std::span<const double> logits,
                               const Setting& setting, double slack = 0) {
  return reference::Chances(logits, setting.temperature,
                            setting.top_p + (setting.top_p < 1 ? slack : 0),
                            setting.top_k, setting.min_p * (1 - slack));
}

// The reference picks it, if u, top_p and min_p may be off by the slack.
bool IsRight(int64_t token, std::span<const double> logits,
             const Setting& setting) {
  const double u = reference::Uniform(setting.seed, setting.draw + kOffset);
  return std::ranges::any_of(std::array{0.0, -kSlack, kSlack}, [&](double off) {
    const std::vector<double> chances = ChancesFor(logits, setting, off);
    return token >= reference::TokenAt(chances, std::max(u - kSlack, 0.0)) &&
           token <= reference::TokenAt(chances, u + kSlack) &&
           (token < 0 || chances[token] > 0);
  });
}

// The same settings for each of `count` draws.
std::vector<Setting> Draws(Setting setting, int64_t count) {
  std::vector<Setting> settings;
  for (; setting.draw < count; ++setting.draw) settings.push_back(setting);
  return settings;
}

class SampleTest : public DeviceTest {
 protected:
  // `logits` has one row for all settings, or one for each. With `turned`, they
  // are given transposed.
  Ints Pick(const Tensor& logits, const std::vector<Setting>& settings,
            bool turned = false) {
    const int64_t rows = std::ssize(settings);
    Builder b;
    TensorMap inputs = {{"logits", logits}};
    Value x = b.Input("logits", logits.type());
    if (turned) x = b.Permute(x, {1, 0});
    std::vector<Value> operands = {
        b.Add(Broadcast{{rows, b.type(x).shape[1]}}, {x})};
    const auto add = [&]<class T>(const char* name, T Setting::* member) {
      Tensor column(std::is_same_v<T, float> ? DType::kF32 : DType::kI64,
                    {rows});
      std::ranges::transform(settings, static_cast<T*>(column.mutable_data()),
                             member);
      operands.push_back(b.Input(name, column.type()));
      inputs[name] = column;
    };
    add("temperature", &Setting::temperature);
    add("top_p", &Setting::top_p);
    add("top_k", &Setting::top_k);
    add("seed", &Setting::seed);
    add("draw", &Setting::draw);
    if (std::ranges::any_of(settings, &Setting::min_p))
      add("min_p", &Setting::min_p);
    const Tensor tokens =
        Run(Must(b.Finish(
                {{"tokens", b.Add(Sample{kOffset, strict_}, operands)}})),
            inputs)
            .at("tokens");
    const auto* first = static_cast<const int64_t*>(tokens.data());
    return {first, first + rows};
  }

  std::set<int64_t> Seen(const std::vector<double>& logits,
                         const Setting& setting) {
    const Ints tokens =
        Pick(Tensor::FromDoubles(DType::kBF16, {1, std::ssize(logits)}, logits),
             Draws(setting, 40));
    return {tokens.begin(), tokens.end()};
  }

  void Check(const Tensor& logits, const std::vector<Setting>& settings) {
    const Ints tokens = Pick(logits, settings);
    EXPECT_EQ(Pick(logits, settings), tokens);
    const std::vector<double> all = logits.ToDoubles();
    const int64_t width = logits.shape()[1];
    for (size_t row = 0; row < settings.size(); ++row) {
      const Setting& s = settings[row];
      EXPECT_TRUE(
          IsRight(tokens[row], std::span(all).subspan(row * width, width), s))
          << fmt::format("{} row {}: token {} for T {}, p {}, k {}, min-p {}",
                         logits.type().ToString(), row, tokens[row],
                         s.temperature, s.top_p, s.top_k, s.min_p);
    }
  }

  bool strict_ = false;
};

Setting RandomSetting(Random& random, int64_t vocabulary) {
  return {random.Pick({0.0F, 0.05F, 0.6F, 0.8F, 1.0F, 1.0F, 3.0F, 1e4F}),
          random.Pick({1.0F, 1.0F, 0.01F, 0.5F, 0.9F, 0.999F}),
          random.Pick<int64_t>(
              {0, 0, 0, 2, 5, 50, random.Int(1, vocabulary + 2), INT64_MAX}),
          static_cast<int64_t>(random.engine()()),
          random.Int(-kOffset, int64_t{1} << 40),
          random.Pick({0.0F, 0.0F, 0.0F, 1e-4F, 0.05F, 0.5F})};
}

// The known answers that the generator's authors publish.
TEST(PhiloxTest, ReferenceIsPhilox4x32With10Rounds) {
  EXPECT_THAT(
      reference::Philox({}, {}),
      testing::ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(
      reference::Philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
                        {0xa4093822, 0x299f31d0}),
      testing::ElementsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

TEST_P(SampleTest, PicksWhatTheReferenceDoes) {
  Random random(1);
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (const int64_t vocabulary : {1, 7, 257, 3000, 9001}) {
      constexpr int64_t kRows = 12;
      Tensor logits =
          random.Values(dtype, {kRows, vocabulary}, random.Pick({0.2, 1., 5.}));
      for (int64_t i = 0; i < logits.size(); i += random.Int(1, 40))
        logits.SetDouble(i, random.Pick({-kInfinity, kNan, 0.0, -0.0, -6e4}));
      std::vector<Setting> settings(kRows);
      for (Setting& setting : settings)
        setting = RandomSetting(random, vocabulary);
      Check(logits, settings);
    }
  }
}

// The last has more tiles than a block has threads.
TEST_P(SampleTest, LargeVocabularies) {
  Random random(2);
  const std::vector<Setting> settings = {{0},
                                         {0.8, 1, 0, 1},
                                         {0.7, 0.9, 50, 2},
                                         {1, 0.95, 0, 3},
                                         {1, 0.9, 5000, 4},
                                         {1, 1, 0, 5, 0, 0.1}};
  for (const auto& [dtype, vocabulary, spread] :
       {std::tuple(DType::kBF16, 128256, 1.0), {DType::kF32, 270001, 4.0}}) {
    Check(random.Values(dtype, {std::ssize(settings), vocabulary}, spread),
          settings);
    if (!on_gpu()) break;
  }
}

TEST_P(SampleTest, FrequenciesAreTheChances) {
  constexpr int64_t kDraws = 4000;
  const Tensor logits = Random(3).Values(DType::kF32, {1, 12});
  for (const Setting& setting : {Setting{1, 1, 0, 7},
                                 {0.6, 1, 5, 8},
                                 {1.5, 0.8, 0, 9},
                                 {2, 0.7, 8, 10},
                                 {1.5, 0.9, 0, 11, 0, 0.3}}) {
    const Ints tokens = Pick(logits, Draws(setting, kDraws));
    const std::vector<double> chances = ChancesFor(logits.ToDoubles(), setting);
    for (int64_t token = 0; token < 12; ++token) {
      const double expected = kDraws * chances[token];
      // Four standard deviations, and so none of a token without a chance.
      EXPECT_NEAR(std::ranges::count(tokens, token), expected,
                  4 * std::sqrt(expected));
    }
  }
}

TEST_P(SampleTest, TiesAndSpecialValues) {
  using Set = std::set<int64_t>;
  const std::vector<double> tied = {1, 3, kNan, 3, 2, 2, -kInfinity};
  EXPECT_EQ(Seen(tied, {0}), Set{1});
  EXPECT_EQ(Seen(tied, {.top_k = 1}), Set{1});
  EXPECT_EQ(Seen(tied, {.top_p = 0}), (Set{1, 3}));
  EXPECT_EQ(Seen(tied, {1e-44}), (Set{1, 3}));
  EXPECT_EQ(Seen(tied, {100, 1, 3}), (Set{1, 3, 4, 5}));
  EXPECT_EQ(Seen(tied, {100, 0.45}), (Set{1, 3, 4, 5}));
  EXPECT_EQ(Seen(tied, {3e38, 1, 6}), (Set{0, 1, 3, 4, 5}));
  EXPECT_EQ(Seen(tied, {.min_p = 1}), (Set{1, 3}));
  EXPECT_EQ(Seen(tied, {100, 1, 0, 0, 0, 7}), (Set{1, 3}));
  EXPECT_EQ(Seen(tied, {100, 1, 0, 0, 0, 0.985}), (Set{1, 3, 4, 5}));
  // Had min-p come first, the two greatest would hold this share.
  EXPECT_EQ(Seen(tied, {100, 0.45, 0, 0, 0, 0.985}), (Set{1, 3, 4, 5}));
  EXPECT_EQ(Seen({kInfinity, 9}, {.min_p = 0.5}), Set{0});
  EXPECT_EQ(Seen({-1, -0.0, 0.0}, {0}), Set{1});
  EXPECT_EQ(Seen({kInfinity, 9, kInfinity}, {1, 0.9}), (Set{0, 2}));
  EXPECT_EQ(Seen({kNan, -kInfinity}, {0}), Set{-1});
  EXPECT_EQ(Seen({kNan, -kInfinity}, {1, 0.5, 2}), Set{-1});
}

TEST_P(SampleTest, StrictPickRefusesWhatAnOverflowLeaves) {
  strict_ = true;
  for (const Setting& setting : {Setting{.temperature = 0}, Setting{}}) {
    for (const double odd : {kNan, kInfinity, -kInfinity}) {
      std::vector<double> logits(700, -kInfinity);
      logits[3] = 1;
      logits[650] = odd;
      EXPECT_EQ(
          Pick(Tensor::FromDoubles(DType::kF16, {1, 700}, logits), {setting}),
          Ints{odd == -kInfinity ? 3 : -1});
    }
  }
}

TEST_P(SampleTest, ReadsStridedLogits) {
  const Tensor logits = Random(4).Values(DType::kF16, {3, 600}, 2);
  Tensor turned(DType::kF16, {600, 3});
  for (int64_t i = 0; i < logits.size(); ++i)
    turned.SetDouble(i % 600 * 3 + i / 600, logits.GetDouble(i));
  const std::vector<Setting> settings = {{0}, {1, 0.9}, {1, 1, 20}};
  EXPECT_EQ(Pick(turned, settings, true), Pick(logits, settings));
}

GRAFT_ON_EVERY_ARCHITECTURE(SampleTest);

}  // namespace
}  // namespace graft::test

// Symbolic sizes, and the small float formats.
#include "graft/ir/dim.h"

#include <cmath>
#include <functional>

#include "graft/ir/storage.h"
#include "graft/ir/text/scanner.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

const Dim kN = Dim::Symbol("n");
const Dim kM = Dim::Symbol("m");

TEST(DimTest, EqualPolynomialsHaveOneForm) {
  EXPECT_EQ(kN + kM, kM + kN);
  EXPECT_EQ((kN + kM) * (kN - kM), kN * kN - kM * kM);
  EXPECT_EQ(Min(kN, kM), Min(kM, kN));
  EXPECT_EQ(Max(kN + 1, kN), kN + 1);
  EXPECT_EQ(kN + 3 - kN, 3);
  EXPECT_NE(FloorDiv(kN, kM), FloorDiv(kM, kN));
  EXPECT_EQ((kN * 2 - kM + 1).ToString(), "-m + 2*n + 1");
}

TEST(DimTest, DividesOnlyWhatDividesForEveryValue) {
  EXPECT_EQ(DivideExactly(kN * kM * 6 + kN * 4, kN * 2), kM * 3 + 2);
  EXPECT_EQ(DivideExactly(kN * kN - 1, kN + 1), kN - 1);
  EXPECT_EQ(DivideExactly(kN + 1, 2), std::nullopt);
  EXPECT_EQ(DivideExactly(kN, 0), std::nullopt);
  EXPECT_EQ(FloorDiv(kN * 4 + 7, 4), kN + 1);
  EXPECT_EQ(FloorDiv(Dim(-7), 2), -4);
}

TEST(DimTest, OverflowAndDivisionByZeroSpread) {
  for (const Dim& bad : {Dim(INT64_MAX) + 1, kN * INT64_MAX * 2,
                         FloorDiv(kN, 0), FloorDiv(Dim(INT64_MIN), -1)}) {
    EXPECT_FALSE(bad.valid());
    EXPECT_FALSE((Min(bad, kN) * 0 + 1).valid());
    EXPECT_EQ(bad.Evaluate({{"n", 1}}), std::nullopt);
  }
  EXPECT_EQ(FloorDiv(kN, kM).Evaluate({{"n", 1}, {"m", 0}}), std::nullopt);
  EXPECT_EQ((kN + kM).Evaluate({{"n", 1}}), std::nullopt);
}

TEST(DimTest, SubstitutesAllSymbolsAtOnce) {
  EXPECT_EQ((kN * 2 + kM).Substitute({{"n", kM}, {"m", kN}}), kM * 2 + kN);
}

TEST(DimTest, RangesDecideMinimaAndMaxima) {
  EXPECT_EQ(Min(kN, kN + kM).Simplify({}), kN);
  EXPECT_EQ(Min(kN, 8).Simplify({{"n", {0, 8}}}), kN);
  EXPECT_EQ(Min(kN, 8).Simplify({{"n", {0, 9}}}), Min(kN, 8));
  EXPECT_TRUE(ProveLessEqual(Min(kN, kM), Max(kN, 3), {}));
  EXPECT_FALSE(ProveLessEqual(1, kN, {}));
}

// A Dim, and the same expression in plain integers.
struct Expression {
  Dim dim;
  std::function<int64_t(int64_t n, int64_t m)> value;
};

Expression RandomExpression(Random& random, int depth) {
  if (depth == 0 || random.OneIn(5)) {
    const int64_t c = random.Int(-6, 6);
    if (random.OneIn(3)) return {c, [c](int64_t, int64_t) { return c; }};
    if (random.OneIn(2)) return {kN, [](int64_t n, int64_t) { return n; }};
    return {kM, [](int64_t, int64_t m) { return m; }};
  }
  const Expression a = RandomExpression(random, depth - 1);
  const Expression b = RandomExpression(random, depth - 1);
  const auto combine = [&](const Dim& dim, auto fn) {
    return Expression{dim, [=](int64_t n, int64_t m) {
                        return fn(a.value(n, m), b.value(n, m));
                      }};
  };
  const auto quotient = [](int64_t x, int64_t y) {
    return static_cast<int64_t>(
        std::floor(static_cast<double>(x) / static_cast<double>(y)));
  };
  const int64_t divisor = random.Pick({-3, -1, 2, 4});
  switch (random.Int(0, 6)) {
    case 0:
      return combine(a.dim + b.dim, std::plus());
    case 1:
      return combine(a.dim - b.dim, std::minus());
    case 2:
      return combine(a.dim * b.dim, std::multiplies());
    case 3:
      return combine(Min(a.dim, b.dim),
                     [](int64_t x, int64_t y) { return std::min(x, y); });
    case 4:
      return combine(Max(a.dim, b.dim),
                     [](int64_t x, int64_t y) { return std::max(x, y); });
    case 5:
      return combine(FloorDiv(a.dim, divisor),
                     [=](int64_t x, int64_t) { return quotient(x, divisor); });
    default:
      return combine(FloorDiv(a.dim, Max(b.dim, 1)), [=](int64_t x, int64_t y) {
        return quotient(x, std::max<int64_t>(y, 1));
      });
  }
}

TEST(DimTest, RandomExpressionsAgreeWithIntegerArithmetic) {
  Random random(1);
  int proofs = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    const Expression a = RandomExpression(random, 3);
    const Expression b = RandomExpression(random, 2);
    const Range ns{random.Int(0, 2), random.Int(2, 6)};
    const Range ms{random.Int(0, 2), random.Int(2, 6)};
    const SymbolRanges ranges = {{"n", ns}, {"m", ms}};
    const std::string text = a.dim.ToString();
    SCOPED_TRACE(text + " and " + b.dim.ToString());
    ASSERT_EQ(Scanner(text, "").ReadDim(), a.dim);

    const Dim simple = a.dim.Simplify(ranges);
    const Range bounds = a.dim.Bounds(ranges);
    const bool proved = ProveLessEqual(a.dim, b.dim, ranges);
    proofs += proved ? 1 : 0;
    for (int64_t n = ns.min; n <= ns.max; ++n) {
      for (int64_t m = ms.min; m <= ms.max; ++m) {
        const int64_t value = a.value(n, m);
        ASSERT_EQ(a.dim.Evaluate({{"n", n}, {"m", m}}), value);
        ASSERT_EQ(simple.Substitute({{"n", n}, {"m", m}}), value);
        ASSERT_TRUE(bounds.Contains(value));
        ASSERT_TRUE(!proved || value <= b.value(n, m));
      }
    }
  }
  EXPECT_GT(proofs, 300);
}

// Every finite value survives a round trip, and each midpoint between two
// neighbours goes to the even one.
template <class Small, class Bits>
void CheckRounding(Bits largest) {
  const auto value = [](int bits) {
    return static_cast<float>(std::bit_cast<Small>(static_cast<Bits>(bits)));
  };
  const auto round = [](float x) { return int{std::bit_cast<Bits>(Small(x))}; };
  for (int bits = 0; bits < largest; ++bits) {
    const float low = value(bits);
    const float high = value(bits + 1);
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(round(low), bits);
    ASSERT_EQ(value(round(-high)), -high);
    ASSERT_EQ(round(middle), bits + bits % 2);
    ASSERT_EQ(round(std::nextafter(middle, low)), bits);
    ASSERT_EQ(round(std::nextafter(middle, high)), bits + 1);
  }
}

TEST(SmallFloatTest, RoundsToNearestEven) {
  CheckRounding<Float8>(uint8_t{0x7e});
  CheckRounding<Float16>(uint16_t{0x7bff});
  CheckRounding<BFloat16>(uint16_t{0x7f7f});
}

TEST(SmallFloatTest, HasTheLimitsOfItsFormat) {
  EXPECT_EQ(RoundTo(DType::kF16, 65519.0), 65504);
  EXPECT_EQ(RoundTo(DType::kF16, 65520.0), kInfinity);
  EXPECT_EQ(RoundTo(DType::kF16, 5e-8), std::ldexp(1, -24));
  EXPECT_EQ(RoundTo(DType::kBF16, 257.0), 256);
  EXPECT_EQ(RoundTo(DType::kBF16, -3.4028235e38), -kInfinity);
  EXPECT_EQ(RoundTo(DType::kF8E4M3, -kInfinity), -448);
  EXPECT_EQ(RoundTo(DType::kF8E4M3, 0.002), std::ldexp(1, -9));
  for (const DType dtype : {DType::kF8E4M3, DType::kF16, DType::kBF16})
    EXPECT_TRUE(std::isnan(RoundTo(dtype, kNan)));
}

TEST(ConvertTest, FloatsSaturateAndIntegersWrap) {
  EXPECT_EQ(Convert<int32_t>(-2.9), -2);
  EXPECT_EQ(Convert<int32_t>(1e10F), INT32_MAX);
  EXPECT_EQ(Convert<int64_t>(-kInfinity), INT64_MIN);
  EXPECT_EQ(Convert<int64_t>(kNan), 0);
  EXPECT_EQ(Convert<int8_t>(int64_t{300}), 44);
  EXPECT_EQ(Convert<float>(Bool8{200}), 1);
}

}  // namespace
}  // namespace graft::test

// Work on each element of a row, and along it.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "graft/backends/cpu/vector/targets.h"
#include "graft/backends/cpu/vector/vector.h"
#include "graft/ir/scalar_math.h"
#include "graft/ir/storage.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graft/backends/cpu/vector/row_math.cc"
#include <hwy/foreach_target.h>
// Only after that.
#include <hwy/contrib/math/math-inl.h>

#include "graft/backends/cpu/vector/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// Below this, exp is subnormal, which some processors multiply very slowly.
constexpr float kLeastExponent = -87;

// Highway's functions give a number for NaN.
HWY_INLINE V KeepNan(V x, V result) {
  return hn::IfThenElse(hn::Eq(x, x), result, x);
}

HWY_INLINE V Tanh(V x) { return KeepNan(x, hn::Tanh(kD, x)); }

// e^x as 2^n e^r, with r within ln(2) / 2 and the Taylor series for e^r, which
// is good to 1e-8 there. For x within kLeastExponent of 0; it keeps NaN.
HWY_INLINE V Exp(V x) {
  // Adding this rounds to a whole number, and leaves that in the low bits, with
  // the bias of an exponent.
  const V magic = All(0x1.8p23F + 127);
  const V shifted = hn::MulAdd(x, All(std::numbers::log2e_v<float>), magic);
  const V n = hn::Sub(shifted, magic);
  // ln(2) in two parts, the first so short that its product is exact.
  constexpr double kHigh = 0x1.62ep-1;
  const V r =
      hn::NegMulAdd(n, All(static_cast<float>(std::numbers::ln2 - kHigh)),
                    hn::NegMulAdd(n, All(kHigh), x));
  V series = All(1.0F / 5040);
  GRAFT_UNROLL
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F})
    series = hn::MulAdd(series, r, All(1 / factorial));
  const auto power = hn::ShiftLeft<23>(hn::BitCast(Like<uint32_t>(), shifted));
  return hn::Mul(series, hn::BitCast(kD, power));
}

// For x up to 0.
HWY_INLINE V Weight(V x) {
  return hn::IfThenZeroElse(hn::Lt(x, All(kLeastExponent)), Exp(x));
}

// The compiler turns this loop into vectors for all but library functions.
template <class From, class To, class Function>
void Map(const void* a, const void* b, const void* c, void* result,
         int64_t count) {
  for (int64_t done = 0; done < count; done += kLanes) {
    const auto* x = static_cast<const From*>(a) + done;
    const auto* y = static_cast<const From*>(b) + done;
    const auto* z = static_cast<const From*>(c) + done;
    auto* to = static_cast<To*>(result) + done;
#if HWY_COMPILER_CLANG == 0
#pragma GCC ivdep
#endif
    for (int i = 0; i < kLanes; ++i) to[i] = Function()(x[i], y[i], z[i]);
  }
}

// Squares, which norms take, need no library function.
void MapPower(const void* a, const void* b, const void*, void* result,
              int64_t count) {
  const auto* x = static_cast<const float*>(a);
  const auto* y = static_cast<const float*>(b);
  auto* to = static_cast<float*>(result);
  for (int64_t i = 0; i < count; i += kN) {
    Store(hn::Mul(Load(x + i), Load(x + i)), to + i);
    if (hn::AllTrue(kD, hn::Eq(Load(y + i), All(2)))) continue;
    for (int64_t j = i; j < i + kN; ++j) {
      if (y[j] != 2) to[j] = y[j] == 3 ? to[j] * x[j] : std::pow(x[j], y[j]);
    }
  }
}

template <class From, class Through, class To>
struct Converted {
  To operator()(From x, From, From) const {
    return Convert<To>(Convert<Through>(x));
  }
};

// The vector functions hold between kLeast and kGreatest; libm takes the rest.
struct Exponential {
  static constexpr float kLeast = kLeastExponent;
  static constexpr float kGreatest = -kLeastExponent;
  static HWY_INLINE V Of(V x) { return Exp(x); }
  static float Of(float x) { return std::exp(x); }
};

struct Logarithm {
  static constexpr float kLeast = std::numeric_limits<float>::min();
  static constexpr float kGreatest = std::numeric_limits<float>::max();
  static HWY_INLINE V Of(V x) { return hn::Log(kD, x); }
  static float Of(float x) { return std::log(x); }
};

struct Tangent {
  static constexpr float kLeast = std::numeric_limits<float>::lowest();
  static constexpr float kGreatest = std::numeric_limits<float>::max();
  static HWY_INLINE V Of(V x) { return hn::Tanh(kD, x); }
  static float Of(float x) { return std::tanh(x); }
};

struct Sigmoid : Exponential {
  static HWY_INLINE V Of(V x) {
    return hn::Div(All(1), hn::Add(All(1), Exp(hn::Neg(x))));
  }
  static float Of(float x) { return 1 / (1 + std::exp(-x)); }
};

// The Taylor series below 1, and formula 7.1.26 of Abramowitz and Stegun, which
// is good to 1.5e-7, from there on.
struct ErrorFunction : Tangent {
  static HWY_INLINE V Of(V x) {
    const V size = hn::Min(hn::Abs(x), All(4));
    const V square = hn::Mul(size, size);
    V series = All(0);
    double factorial = 39916800;
    GRAFT_UNROLL
    for (int n = 10; n >= 0; --n) {
      factorial /= n + 1;
      series =
          hn::NegMulAdd(series, square,
                        All(static_cast<float>(2 * std::numbers::inv_sqrtpi /
                                               (factorial * (2 * n + 1)))));
    }
    const V t = hn::Div(All(1), hn::MulAdd(All(0.3275911F), size, All(1)));
    V tail = All(0);
    GRAFT_UNROLL
    for (const float a : {1.061405429F, -1.453152027F, 1.421413741F,
                          -0.284496736F, 0.254829592F})
      tail = hn::MulAdd(tail, t, All(a));
    const V large =
        hn::NegMulAdd(hn::Mul(tail, t), Exp(hn::Neg(square)), All(1));
    return hn::CopySign(
        hn::IfThenElse(hn::Lt(size, All(1)), hn::Mul(series, size), large), x);
  }
  static float Of(float x) { return std::erf(x); }
};

template <class Function>
void MapInRange(const void* a, const void*, const void*, void* result,
                int64_t count) {
  const auto* from = static_cast<const float*>(a);
  auto* to = static_cast<float*>(result);
  for (int64_t i = 0; i < count; i += kN) {
    const V x = Load(from + i);
    const auto in_range = hn::And(hn::Ge(x, All(Function::kLeast)),
                                  hn::Le(x, All(Function::kGreatest)));
    Store(Function::Of(hn::IfThenElse(in_range, x, All(1))), to + i);
    if (hn::AllTrue(kD, in_range)) continue;
    for (int64_t j = i; j < i + kN; ++j) {
      if (!(from[j] >= Function::kLeast && from[j] <= Function::kGreatest))
        to[j] = Function::Of(from[j]);
    }
  }
}

template <class T>
TermKernel MapOf(Fn fn) {
  TermKernel kernel = nullptr;
  VisitScalarFunction<T>(
      fn, [&]<class Function>(Function) { kernel = Map<T, T, Function>; });
  return kernel;
}

template <class From>
TermKernel CastFrom(DType to) {
  if (to == DType::kF32) return Map<From, float, Converted<From, float, float>>;
  if (to == DType::kBool)
    return Map<From, int64_t, Converted<From, Bool8, int64_t>>;
  if (to == DType::kI32)
    return Map<From, int64_t, Converted<From, int32_t, int64_t>>;
  return Map<From, int64_t, Converted<From, int64_t, int64_t>>;
}

}  // namespace

void ChangeScores(const ScoreChange& change, int count, float* scores) {
  const ScoreChange c = change;  // The stores cannot alias a copy.
  const hn::Rebind<int32_t, Floats> di;
  for (int i = 0; i < count; i += kN) {
    V x = hn::Mul(Load(scores + i), All(c.scale));
    if (c.softcap > 0)
      x = hn::Mul(All(c.softcap), Tanh(hn::Div(x, All(c.softcap))));
    if (c.slope != 0) {
      const V distance = hn::Add(hn::Iota(kD, 0),
                                 All(static_cast<float>(c.first_distance + i)));
      x = hn::MulAdd(All(c.slope), distance, x);
    }
    if (c.bias != nullptr) x = hn::Add(x, Load(c.bias + i));
    if (c.mask != nullptr) {
      const V keep = hn::ConvertTo(
          kD, hn::PromoteTo(
                  di, hn::LoadU(hn::Rebind<uint8_t, Floats>(), c.mask + i)));
      x = hn::IfThenElse(hn::Eq(keep, All(0)), All(c.mask_fill), x);
    }
    Store(x, scores + i);
  }
}

float Weigh(float scale, int begin, int end, int count, float* scores,
            SoftmaxState& state) {
  const auto used = static_cast<int>(Padded(end));
  V peak = All(state.greatest);
  for (int i = 0; i < used; i += kN) {
    V x = hn::Mul(Load(scores + i), All(scale));
    if (i < begin || i + kN > end) {
      const V key = hn::Add(hn::Iota(kD, 0), All(static_cast<float>(i)));
      x = hn::IfThenElse(hn::And(hn::Ge(key, All(static_cast<float>(begin))),
                                 hn::Lt(key, All(static_cast<float>(end)))),
                         x, All(kHidden));
    }
    peak = hn::Max(peak, x);
    Store(x, scores + i);
  }
  // If NaN spoils this, it spoils the total as well.
  const float greatest = hn::GetLane(hn::MaxOfLanes(kD, peak));
  const V shift = All(greatest == kHidden ? 0 : greatest);
  V sum = All(0);
  for (int i = 0; i < used; i += kN) {
    const V weight = Weight(hn::Sub(Load(scores + i), shift));
    sum = hn::Add(sum, weight);
    Store(weight, scores + i);
  }
  for (int i = used; i < count; i += kN) Store(All(0), scores + i);
  const float keep = greatest == state.greatest
                         ? 1
                         : hn::GetLane(Weight(All(state.greatest - greatest)));
  state = {greatest, state.total * keep + SumOf(sum)};
  return keep;
}

void Mix(const float* shares, int rows, Matrix x, int64_t count, float* sum) {
  for (int64_t i = 0; i < count; i += kN) {
    V total = All(0);
    for (int row = 0; row < rows; ++row)
      total = hn::MulAdd(All(shares[row]), Load(x[row] + i), total);
    Store(total, sum + i);
  }
}

void Divide(int64_t count, float divisor, float* x) {
  for (int64_t i = 0; i < count; i += kN)
    Store(hn::Div(Load(x + i), All(divisor)), x + i);
}

void MapFeatures(int64_t count, float* x) {
  for (int64_t i = 0; i < count; i += kN) {
    const V value = Load(x + i);
    const V below = KeepNan(value, hn::Exp(kD, hn::Min(value, All(0))));
    Store(hn::IfThenElse(hn::Gt(value, All(0)), hn::Add(value, All(1)), below),
          x + i);
  }
}

void Accumulate(int64_t count, const float* addend, float* sum) {
  for (int64_t i = 0; i < count; i += kN)
    Store(hn::Add(Load(sum + i), Load(addend + i)), sum + i);
}

void AddCompensated(int64_t count, const float* addend, float* sum,
                    float* lost) {
  for (int64_t i = 0; i < count; i += kN) {
    const V before = Load(sum + i);
    const V owed = hn::Add(Load(addend + i), Load(lost + i));
    const V after = hn::Add(before, owed);
    const V rest = hn::Sub(owed, hn::Sub(after, before));
    Store(after, sum + i);
    // An infinite sum owes nothing.
    Store(hn::IfThenElseZero(hn::Lt(hn::Abs(rest), All(-kHidden)), rest),
          lost + i);
  }
}

double Total(const float* x, int64_t count) {
  const hn::ScalableTag<double> dd;
  const hn::Rebind<float, decltype(dd)> narrow;
  constexpr int kStep = HWY_LANES(double);
  const auto at = [&](int64_t i) HWY_ATTR {
    return hn::PromoteTo(dd, hn::LoadU(narrow, x + i));
  };
  auto even = hn::Zero(dd);
  auto odd = hn::Zero(dd);
  int64_t i = 0;
  for (; i + 2 * kStep <= count; i += 2 * kStep) {
    even = hn::Add(even, at(i));
    odd = hn::Add(odd, at(i + kStep));
  }
  double total = hn::GetLane(hn::SumOfLanes(dd, hn::Add(even, odd)));
  for (; i < count; ++i) total += x[i];
  return total;
}

int64_t FindGreatest(const float* x, int64_t count, float sign) {
  V peak = All(kHidden);
  int64_t end = 0;
  for (; end + kN <= count; end += kN) {
    const V value = hn::Mul(Load(x + end), All(sign));
    if (!hn::AllTrue(kD, hn::Eq(value, value))) break;
    peak = hn::Max(peak, value);
  }
  float greatest = hn::GetLane(hn::MaxOfLanes(kD, peak));
  for (int64_t i = end; i < count; ++i) {
    if (std::isnan(x[i])) return i;
    greatest = std::max(greatest, x[i] * sign);
  }
  const float found = greatest * sign;
  int64_t at = 0;
  while (at < end && hn::AllFalse(kD, hn::Eq(Load(x + at), All(found))))
    at += kN;
  while (x[at] != found) ++at;
  return at;
}

void Normalise(int64_t count, float* x) {
  const int64_t padded = Padded(count);
  std::fill(x + count, x + padded, kHidden);
  V peak = All(kHidden);
  for (int64_t i = 0; i < padded; i += kN) peak = hn::Max(peak, Load(x + i));
  // If NaN spoils this, it spoils the total as well.
  peak = hn::MaxOfLanes(kD, peak);
  for (int64_t i = 0; i < padded; i += kN)
    Store(Weight(hn::Sub(Load(x + i), peak)), x + i);
  const V share = All(static_cast<float>(1 / Total(x, padded)));
  for (int64_t i = 0; i < padded; i += kN)
    Store(hn::Mul(Load(x + i), share), x + i);
}

TermKernel KernelFor(Fn fn, DType type) {
  if (type != DType::kF32) return MapOf<int64_t>(fn);
  if (fn == Fn::kExp) return MapInRange<Exponential>;
  if (fn == Fn::kLog) return MapInRange<Logarithm>;
  if (fn == Fn::kTanh) return MapInRange<Tangent>;
  if (fn == Fn::kErf) return MapInRange<ErrorFunction>;
  if (fn == Fn::kPow) return MapPower;
  return fn == Fn::kSigmoid ? MapInRange<Sigmoid> : MapOf<float>(fn);
}

TermKernel KernelForCast(DType from, DType to) {
  return from == DType::kF32 ? CastFrom<float>(to) : CastFrom<int64_t>(to);
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

HWY_EXPORT(ChangeScores);
HWY_EXPORT(Weigh);
HWY_EXPORT(Mix);
HWY_EXPORT(Divide);
HWY_EXPORT(MapFeatures);
HWY_EXPORT(Accumulate);
HWY_EXPORT(AddCompensated);
HWY_EXPORT(Total);
HWY_EXPORT(FindGreatest);
HWY_EXPORT(Normalise);
HWY_EXPORT(KernelFor);
HWY_EXPORT(KernelForCast);

void ChangeScores(const ScoreChange& change, int count, float* scores) {
  HWY_DYNAMIC_DISPATCH(ChangeScores)(change, count, scores);
}

float Weigh(float scale, int begin, int end, int count, float* scores,
            SoftmaxState& state) {
  return HWY_DYNAMIC_DISPATCH(Weigh)(scale, begin, end, count, scores, state);
}

void Mix(const float* shares, int rows, Matrix x, int64_t count, float* sum) {
  HWY_DYNAMIC_DISPATCH(Mix)(shares, rows, x, count, sum);
}

void Divide(int64_t count, float divisor, float* x) {
  HWY_DYNAMIC_DISPATCH(Divide)(count, divisor, x);
}

void MapFeatures(int64_t count, float* x) {
  HWY_DYNAMIC_DISPATCH(MapFeatures)(count, x);
}

void AddCompensated(int64_t count, const float* addend, float* sum,
                    float* lost) {
  HWY_DYNAMIC_DISPATCH(AddCompensated)(count, addend, sum, lost);
}

void Accumulate(int64_t count, const float* addend, float* sum) {
  HWY_DYNAMIC_DISPATCH(Accumulate)(count, addend, sum);
}

double Total(const float* x, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(Total)(x, count);
}

int64_t FindGreatest(const float* x, int64_t count, float sign) {
  return HWY_DYNAMIC_DISPATCH(FindGreatest)(x, count, sign);
}

void Normalise(int64_t count, float* x) {
  HWY_DYNAMIC_DISPATCH(Normalise)(count, x);
}

TermKernel KernelFor(Fn fn, DType type) {
  return HWY_DYNAMIC_DISPATCH(KernelFor)(fn, type);
}

TermKernel KernelForCast(DType from, DType to) {
  return HWY_DYNAMIC_DISPATCH(KernelForCast)(from, to);
}

}  // namespace graft::cpu
#endif

// Elementwise work on scores and features.
#include <algorithm>
#include <cmath>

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
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using V = hn::Vec<Floats>;

constexpr Floats kD;
constexpr int kN = HWY_LANES(float);
// Below this, exp is subnormal, which some processors multiply very slowly.
constexpr float kLeastExponent = -87;

HWY_INLINE V All(float x) { return hn::Set(kD, x); }
HWY_INLINE V Load(const float* from) { return hn::LoadU(kD, from); }
HWY_INLINE void Store(V x, float* to) { hn::StoreU(x, kD, to); }

// Highway's functions give a number for NaN.
HWY_INLINE V KeepNan(V x, V result) {
  return hn::IfThenElse(hn::Eq(x, x), result, x);
}

HWY_INLINE V Tanh(V x) { return KeepNan(x, hn::Tanh(kD, x)); }

// For x up to 0.
HWY_INLINE V Weight(V x) {
  return hn::IfThenZeroElse(hn::Lt(x, All(kLeastExponent)),
                            KeepNan(x, hn::Exp(kD, x)));
}

// The compiler turns this loop into vectors for all but library functions.
template <class From, class To, class Function>
void Map(const void* a, const void* b, const void* c, void* result,
         bool uniform) {
  const auto* x = static_cast<const From*>(a);
  const auto* y = static_cast<const From*>(b);
  const auto* z = static_cast<const From*>(c);
  auto* to = static_cast<To*>(result);
  if (uniform) {
    const To value = Function()(x[0], y[0], z[0]);
    for (int i = 0; i < kTile; ++i) to[i] = value;
    return;
  }
#if HWY_COMPILER_CLANG == 0
#pragma GCC ivdep
#endif
  for (int i = 0; i < kTile; ++i) to[i] = Function()(x[i], y[i], z[i]);
}

template <class From, class Through, class To>
struct Converted {
  To operator()(From x, From, From) const {
    return Convert<To>(Convert<Through>(x));
  }
};

// Highway's functions hold between kLeast and kGreatest; libm takes the rest.
struct Exponential {
  static constexpr float kLeast = kLeastExponent;
  static constexpr float kGreatest = -kLeastExponent;
  static HWY_INLINE V Of(V x) { return hn::Exp(kD, x); }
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
    return hn::Div(All(1), hn::Add(All(1), hn::Exp(kD, hn::Neg(x))));
  }
  static float Of(float x) { return 1 / (1 + std::exp(-x)); }
};

template <class Function>
void MapInRange(const void* a, const void*, const void*, void* result, bool) {
  const auto* from = static_cast<const float*>(a);
  auto* to = static_cast<float*>(result);
  for (int i = 0; i < kTile; i += kN) {
    const V x = Load(from + i);
    if (hn::AllTrue(kD, hn::And(hn::Ge(x, All(Function::kLeast)),
                                hn::Le(x, All(Function::kGreatest))))) {
      Store(Function::Of(x), to + i);
    } else {
      for (int j = i; j < i + kN; ++j) to[j] = Function::Of(from[j]);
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
  state = {greatest, state.total * keep + hn::GetLane(hn::SumOfLanes(kD, sum))};
  return keep;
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

TermKernel KernelFor(Fn fn, DType type) {
  if (type != DType::kF32) return MapOf<int64_t>(fn);
  if (fn == Fn::kExp) return MapInRange<Exponential>;
  if (fn == Fn::kLog) return MapInRange<Logarithm>;
  if (fn == Fn::kTanh) return MapInRange<Tangent>;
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
HWY_EXPORT(Divide);
HWY_EXPORT(MapFeatures);
HWY_EXPORT(AddCompensated);
HWY_EXPORT(KernelFor);
HWY_EXPORT(KernelForCast);

void ChangeScores(const ScoreChange& change, int count, float* scores) {
  HWY_DYNAMIC_DISPATCH(ChangeScores)(change, count, scores);
}

float Weigh(float scale, int begin, int end, int count, float* scores,
            SoftmaxState& state) {
  return HWY_DYNAMIC_DISPATCH(Weigh)(scale, begin, end, count, scores, state);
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

TermKernel KernelFor(Fn fn, DType type) {
  return HWY_DYNAMIC_DISPATCH(KernelFor)(fn, type);
}

TermKernel KernelForCast(DType from, DType to) {
  return HWY_DYNAMIC_DISPATCH(KernelForCast)(from, to);
}

}  // namespace graft::cpu
#endif

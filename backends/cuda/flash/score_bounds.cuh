// Interval arithmetic on a score program's integers and booleans, which proves
// that it hides a whole tile.
#pragma once

#include "graft/backends/cuda/tile/scalar.cuh"

namespace graft::cuda {

struct Bounds {
  double low;
  double high;
};

// Where a tile's scores lie, for Config::HidesAll.
struct TilePlace {
  int batch;
  Bounds head;
  Bounds query;
  Bounds key;
  Bounds position;
};

// The functions have their names in the IR.
namespace bounds {

// Anything, if the values may have wrapped or are too large to be exact.
inline Bounds Within(Bounds x, double limit) {
  return x.low > -limit && x.high < limit ? x : Bounds{-0x1p64, 0x1p64};
}
inline Bounds Exactly(double x) { return {x, x}; }
inline Bounds Truth(bool always, bool never) {
  return {always ? 1.0 : 0.0, never ? 0.0 : 1.0};
}
inline Bounds Hull(Bounds a, Bounds b) {
  return {fmin(a.low, b.low), fmax(a.high, b.high)};
}
inline Bounds Between(double a, double b) {
  return Hull(Exactly(a), Exactly(b));
}

inline Bounds neg_of(Bounds a) { return {-a.high, -a.low}; }
inline Bounds add_of(Bounds a, Bounds b) {
  return {a.low + b.low, a.high + b.high};
}
inline Bounds sub_of(Bounds a, Bounds b) { return add_of(a, neg_of(b)); }
inline Bounds mul_of(Bounds a, Bounds b) {
  return Hull(Between(a.low * b.low, a.low * b.high),
              Between(a.high * b.low, a.high * b.high));
}
inline Bounds min_of(Bounds a, Bounds b) {
  return {fmin(a.low, b.low), fmin(a.high, b.high)};
}
inline Bounds max_of(Bounds a, Bounds b) {
  return {fmax(a.low, b.low), fmax(a.high, b.high)};
}
inline Bounds abs_of(Bounds a) {
  return max_of(max_of(a, neg_of(a)), Exactly(0));
}

// Whether `b` is one positive number, and both are small enough for 32 bits.
inline bool Divides(Bounds a, Bounds b) {
  return b.low == b.high && b.low > 0 && fmax(abs_of(a).high, b.low) < 0x1p31;
}
inline Bounds div_of(Bounds a, Bounds b) {
  if (!Divides(a, b)) return {-0x1p64, 0x1p64};
  const auto quotient = [&](int x) -> double {
    return x / static_cast<int>(b.low);
  };
  return {quotient(a.low), quotient(a.high)};
}
inline Bounds rem_of(Bounds a, Bounds b) {
  if (!Divides(a, b)) return {-0x1p64, 0x1p64};
  const Bounds whole = div_of(a, b);
  if (whole.low == whole.high) return sub_of(a, mul_of(whole, b));
  return {a.low < 0 ? 1 - b.low : 0, b.low - 1};
}

inline Bounds not_of(Bounds a) { return sub_of(Exactly(1), a); }
inline Bounds and_of(Bounds a, Bounds b) { return min_of(a, b); }
inline Bounds or_of(Bounds a, Bounds b) { return max_of(a, b); }
inline Bounds lt_of(Bounds a, Bounds b) {
  return Truth(a.high < b.low, a.low >= b.high);
}
inline Bounds gt_of(Bounds a, Bounds b) { return lt_of(b, a); }
inline Bounds le_of(Bounds a, Bounds b) { return not_of(gt_of(a, b)); }
inline Bounds ge_of(Bounds a, Bounds b) { return not_of(lt_of(a, b)); }
inline Bounds eq_of(Bounds a, Bounds b) {
  return and_of(le_of(a, b), ge_of(a, b));
}
inline Bounds ne_of(Bounds a, Bounds b) { return not_of(eq_of(a, b)); }
inline Bounds xor_of(Bounds a, Bounds b) { return ne_of(a, b); }
inline Bounds select_of(Bounds condition, Bounds a, Bounds b) {
  return condition.low == 1 ? a : condition.high == 0 ? b : Hull(a, b);
}

}  // namespace bounds
}  // namespace graft::cuda

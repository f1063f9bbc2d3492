#include "graft/backends/cpu/vector/wide_products.h"

#include "graft/backends/cpu/vector/targets.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graft/backends/cpu/vector/wide_products.cc"
#include <hwy/foreach_target.h>
// Only after that.
#include "graft/backends/cpu/vector/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<double> kDoubles;
constexpr int64_t kDoubleLanes = HWY_LANES(double);

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the vectors'
// attributes.

// kRows rows and kWide vectors of c.
template <int kRows>
HWY_INLINE void MultiplyWideBlock(const double* a, int64_t depth,
                                  const double* panel, double* c) {
  const auto place = [c](int64_t i) {
    return c + i / kWide * kWideColumns + i % kWide * kDoubleLanes;
  };
  decltype(hn::Zero(kDoubles)) sums[kRows * kWide];
  GRAFT_UNROLL
  for (int i = 0; i < kRows * kWide; ++i)
    sums[i] = hn::LoadU(kDoubles, place(i));
  for (int64_t k = 0; k < depth; ++k, panel += kWideColumns) {
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kWide; ++i) {
      sums[i] = hn::MulAdd(
          hn::Set(kDoubles, a[i / kWide * depth + k]),
          hn::LoadU(kDoubles, panel + i % kWide * kDoubleLanes), sums[i]);
    }
  }
  GRAFT_UNROLL
  for (int i = 0; i < kRows * kWide; ++i)
    hn::StoreU(sums[i], kDoubles, place(i));
}

// NOLINTEND(modernize-avoid-c-arrays)

template <int kRows>
HWY_INLINE void MultiplyWideRows(const double* a, int64_t depth,
                                 const double* panel, double* c) {
  for (int64_t j = 0; j < kWideColumns; j += kWide * kDoubleLanes)
    MultiplyWideBlock<kRows>(a, depth, panel + j, c + j);
}

}  // namespace

void MultiplyAddWide(const double* a, int rows, int depth, const double* panel,
                     double* c) {
  int64_t i = 0;
  for (; i + kHighestBlock <= rows; i += kHighestBlock) {
    MultiplyWideRows<kHighestBlock>(a + i * depth, depth, panel,
                                    c + i * kWideColumns);
  }
  for (; i < rows; ++i)
    MultiplyWideRows<1>(a + i * depth, depth, panel, c + i * kWideColumns);
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

HWY_EXPORT(MultiplyAddWide);

void MultiplyAddWide(const double* a, int rows, int depth, const double* panel,
                     double* c) {
  HWY_DYNAMIC_DISPATCH(MultiplyAddWide)(a, rows, depth, panel, c);
}

}  // namespace graft::cpu
#endif

// The inner loop of f64 matrix products.
#pragma once

#include <cstdint>

namespace graft::cpu {

// The columns of a panel, which the widest block of registers holds.
inline constexpr int kWideColumns = 32;

// c[i] += the sum of a[i][j] * panel[j], for `rows` rows. The rows of a have
// `depth` entries, those of the panel and of c kWideColumns, and all are dense.
void MultiplyAddWide(const double* a, int rows, int depth, const double* panel,
                     double* c);

}  // namespace graft::cpu

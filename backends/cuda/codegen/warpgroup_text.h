// Writes the wgmma instructions of sm_90a.
#pragma once

#include <string>

#include "graft/ir/tensor.h"

namespace graft::cuda {

// Config::MultiplyKeys and Config::MultiplyValues: one warpgroup instruction
// each, for 64 rows of that many columns.
std::string KeyProductSource(DType dtype, int keys);
std::string ValueProductSource(DType dtype, int channels);
// Config::MultiplyRows: as MultiplyKeys, with the left side in registers.
std::string RowProductSource(DType dtype, int rows);

}  // namespace graft::cuda

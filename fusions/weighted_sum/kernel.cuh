#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"

namespace graft::cuda {

// For a block of 32 warps. A lane has one sum, and each warp takes every 32nd
// of its terms. The first warp gets the result.
template <class Term>
float SumDownColumn(Int64 length, Term term) {
  __shared__ float parts[32][32];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  float sum = 0;
  for (Int64 i = warp; i < length; i += 32) sum = fn::add_of(sum, term(i));
  __syncthreads();
  parts[warp][lane] = sum;
  __syncthreads();
  if (warp != 0) return 0;
  for (int other = 1; other < 32; ++other)
    sum = fn::add_of(sum, parts[other][lane]);
  return sum;
}

}  // namespace graft::cuda

// Stores matrices of `rows` by `columns` column after column.
#pragma once

#include "graft/backends/cuda/product/launch.h"
#include "graft/backends/cuda/tile/scalar.cuh"

namespace graft::cuda {

template <class Config>
void Transpose(const TransposeLaunch& launch) {
  using Element = typename Config::Element;
  __shared__ Element square[kTransposeSide][kTransposeSide + 1];
  const Int64 across = (launch.columns + kTransposeSide - 1) / kTransposeSide;
  const Int64 down = (launch.rows + kTransposeSide - 1) / kTransposeSide;
  const Int64 first = blockIdx.x / across / down * launch.rows * launch.columns;
  const Int64 top = blockIdx.x / across % down * kTransposeSide;
  const Int64 left = blockIdx.x % across * kTransposeSide;
  const int x = threadIdx.x % kTransposeSide;
  const int y = threadIdx.x / kTransposeSide;
  if (top + y < launch.rows && left + x < launch.columns)
    square[y][x] = static_cast<const Element*>(
        launch.from)[first + (top + y) * launch.columns + left + x];
  __syncthreads();
  if (top + x < launch.rows && left + y < launch.columns)
    static_cast<Element*>(
        launch.to)[first + (left + y) * launch.rows + top + x] = square[x][y];
}

}  // namespace graft::cuda

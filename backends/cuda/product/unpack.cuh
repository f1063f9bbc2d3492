// Writes packed weights out as halves, column after column, for a library to
// multiply. A warp takes a slab.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/product/slab.cuh"

namespace graft::cuda {

template <class Config>
void Unpack(const InstructionParams& p) {
  using Half = typename Config::Half;
  using Packed = Slab<Config>;
  constexpr int kSlabs =
      (Config::kDepth + Config::kSlabDepth - 1) / Config::kSlabDepth;
  __shared__ __align__(128) char slabs[Config::kWarps][Packed::kBytes];
  char* slab = slabs[threadIdx.x / 32];
  const Int64 job = Int64(blockIdx.x) * Config::kWarps + threadIdx.x / 32;
  const int panel = min(int(job / kSlabs), Config::kTiles - 1);
  const int first = job % kSlabs * Config::kSlabDepth;
  Packed::Request(
      slab, [&](int operand) { return Config::Column(p, panel, 0, operand); },
      first);
  CommitCopies();
  AwaitPreviousKernel();
  AwaitCopies<0>();
  __syncwarp();
  if (job / kSlabs >= Config::kTiles) return;
#pragma unroll
  for (int depth = 0; depth < Config::kSlabDepth; depth += 4 * Packed::kRun) {
    const auto factors = Packed::FactorsAt(slab, depth);
    typename Chunk<unsigned, Packed::kRun / 2>::Elements runs[2];
#pragma unroll
    for (int four = 0; four < Packed::kRun / 4; ++four) {
      const Chunk<Half, 8> codes = __builtin_bit_cast(
          Chunk<Half, 8>, Packed::Operand(slab, depth + 16 * four));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto weight = [&](Half code) {
          const float scaled = Widen(code) * factors.scale[i % 2];
          return Codes<Config>::kHasOffsets ? scaled + factors.offset[i % 2]
                                            : scaled;
        };
        runs[i % 2].at[2 * four + i / 2] =
            PackPair<Half>(weight(codes[2 * i]), weight(codes[2 * i + 1]));
      }
    }
    const int start = first + Packed::RunStart(depth);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Int64 column = Int64(panel) * kPanelColumns + Packed::Column(i);
      if (start < Config::kDepth)
        Chunk<unsigned, Packed::kRun / 2>(runs[i]).StoreGlobal(
            static_cast<Half*>(p.workspace) + column * Config::kDepth + start);
    }
  }
}

}  // namespace graft::cuda

// Plain weights for projection.cuh. A tile is a few of their columns, each of
// which lies together in memory.
#pragma once

#include "graft/backends/cuda/product/projection.cuh"

namespace graft::cuda {

// What four lanes hold of a column, 16 bytes each, for one product.
inline constexpr int kStepBytes = 64;

// A warp's share of the columns, or in bulk the block's.
template <class Config>
class ColumnStage {
  static constexpr int kSize = sizeof(typename Config::Element);
  static constexpr int kColumnBytes = Config::kDepth * kSize;
  static constexpr int kPartBytes = Config::kStageDepth * kSize;
  static constexpr int kWarpBytes = Config::kWarpDepth * kSize;

 public:
  static constexpr int kSteps = kWarpBytes / kStepBytes;
  static constexpr int kBytes =
      Config::kTileColumns * (Config::kInBulk ? kPartBytes : kWarpBytes);

  // Where a 16-byte piece of this warp's share of a part lies in the column.
  static int Byte(int part, int piece) {
    return WarpDepth<Config>(part) * kSize + piece * 16;
  }
  static bool Has(int byte) {
    return kColumnBytes % kPartBytes == 0 || byte < kColumnBytes;
  }

  static void Request(const InstructionParams& p, int tile, int part,
                      char* stage) {
    constexpr int kPieces = kWarpBytes / 16;
#pragma unroll
    for (int first = 0; first < kBytes / 16; first += 32) {
      const int column = (first + threadIdx.x % 32) / kPieces;
      const int piece = (first + threadIdx.x % 32) % kPieces;
      const int byte = Byte(part, piece);
      StreamChunk(stage, Offset(column, piece),
                  Config::Column(p, tile, column) + (Has(byte) ? byte : 0),
                  Has(byte));
    }
  }

  template <class Copy>
  static void EachRun(const InstructionParams& p, int tile, int part,
                      Copy copy) {
    const int first = part * kPartBytes;
#pragma unroll
    for (int column = 0; column < Config::kTileColumns; ++column)
      copy(column * kPartBytes, Config::Column(p, tile, column) + first,
           min(kPartBytes, kColumnBytes - first));
  }

  static uint4 Piece(const char* stage, int part, int column, int piece) {
    return !Config::kInBulk || Has(Byte(part, piece))
               ? *reinterpret_cast<const uint4*>(stage + Offset(column, piece))
               : uint4{};
  }

 private:
  static int Offset(int column, int piece) {
    // Two columns then share banks. That costs less than padding, with which
    // TMA would not write whole lines.
    if (Config::kInBulk) return column * kPartBytes + Byte(0, piece);
    // Neither two steps of a column nor two columns of a step share banks.
    const int step = piece / 4;
    return (step * Config::kTileColumns + (column ^ step % 2)) * kStepBytes +
           piece % 4 * 16;
  }
};

// One warp's sums for a tile. A lane reads column `Group()` of every eight; the
// order of the depth is free as long as the rows follow it.
template <class Config>
class ColumnSums {
  using Element = typename Config::Element;
  using Stage = ColumnStage<Config>;
  static constexpr int kEights = Config::kTileColumns / 8;
  static constexpr bool kTensorCores =
      __CUDA_ARCH__ >= 800 && sizeof(Element) == 2;

 public:
  static constexpr int kUnrolled = 2;

  // A lane's pieces of the rows for one part. Tensor cores take a row from
  // each group of lanes; without them, pieces are read when they are needed.
  struct Pieces {
    uint4 at[kTensorCores ? Stage::kSteps : 1];
  };

  template <class Rows>
  static void Prepare(Rows) {}

  template <class Rows>
  static Pieces Fetch(Rows rows, int part) {
    Pieces pieces{};
#pragma unroll
    for (int step = 0; kTensorCores && step < Stage::kSteps; ++step)
      pieces.at[step] = Read(rows(min(Group(), Config::kRows - 1)), part, step);
    return pieces;
  }

  template <class Rows>
  void Add(const char* stage, Rows rows, int part, const Pieces& pieces) {
#pragma unroll
    for (int step = 0; step < Stage::kSteps; ++step) {
      const uint4 low = Stage::Piece(stage, part, Group(), Piece(step));
      const uint4 high =
          kEights == 1 ? uint4{}
                       : Stage::Piece(stage, part, Group() + 8, Piece(step));
      if constexpr (kTensorCores) {
#if __CUDA_ARCH__ >= 800
        const uint4& x = pieces.at[step];
        MultiplyAdd<Element>(sums_[0], {low.x, high.x, low.y, high.y}, x.x,
                             x.y);
        MultiplyAdd<Element>(sums_[1], {low.z, high.z, low.w, high.w}, x.z,
                             x.w);
#endif
      } else {
#pragma unroll
        for (int row = 0; row < Config::kRows; ++row) {
          const uint4 x = Read(rows(row), part, step);
          sums_[row][0] += Dot(low, x);
          if (kEights > 1) sums_[row][1] += Dot(high, x);
        }
      }
    }
  }

  void Store(float (&to)[Config::kRows][Config::kTileColumns]) const {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
#pragma unroll
      for (int i = 0; i < (kTensorCores ? 2 : Config::kRows); ++i) {
        if constexpr (kTensorCores) {
          const int row = threadIdx.x % 4 * 2 + i;
          if (row < Config::kRows)
            to[row][Group() + 8 * eight] =
                sums_[0][2 * eight + i] + sums_[1][2 * eight + i];
        } else {
          const float sum = SumAcrossLanes<4>(sums_[i][eight]);
          if (threadIdx.x % 4 == 0) to[i][Group() + 8 * eight] = sum;
        }
      }
    }
  }

 private:
  static int Group() { return threadIdx.x % 32 / 4; }
  static int Piece(int step) { return 4 * step + threadIdx.x % 4; }

  static uint4 Read(const char* row, int part, int step) {
    const int byte = Stage::Byte(part, Piece(step));
    return Stage::Has(byte) ? *reinterpret_cast<const uint4*>(row + byte)
                            : uint4{};
  }

  static float Dot(const uint4& a, const uint4& b) {
    using Elements = Chunk<Element, 16 / sizeof(Element)>::Elements;
    const auto left = __builtin_bit_cast(Elements, a);
    const auto right = __builtin_bit_cast(Elements, b);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 16 / sizeof(Element); ++i)
      sum += Widen(left.at[i]) * Widen(right.at[i]);
    return sum;
  }

  float sums_[kTensorCores ? 2 : Config::kRows][kTensorCores ? 4 : 2] = {};
};

template <class Config>
void ProjectColumns(const InstructionParams& p) {
  Project<Config, ColumnStage<Config>, ColumnSums<Config>>(p);
}

}  // namespace graft::cuda

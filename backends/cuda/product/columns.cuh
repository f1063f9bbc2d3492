// Plain weights for projection.cuh. A tile is a few of their columns, each of
// which lies together in memory.
#pragma once

#include "graft/backends/cuda/product/projection.cuh"

namespace graft::cuda {

// What four lanes hold of a column, 16 bytes each, for one product.
inline constexpr int kStepBytes = 64;

template <class Config>
struct ColumnLayout {
  static constexpr int kBytes =
      Config::kDepth * sizeof(typename Config::Element);
  static constexpr int kWarpBytes =
      Config::kSlabDepth * sizeof(typename Config::Element);
  static constexpr int kSteps = kWarpBytes / kStepBytes;
  static constexpr int kStageBytes = Config::kTileColumns * kWarpBytes;
  static constexpr int kPartBytes = Config::kWarps * kWarpBytes;
  static constexpr int kParts = (kBytes + kPartBytes - 1) / kPartBytes;

  // Where a 16-byte piece of this warp's share of a part lies in the column.
  static int Byte(int part, int piece) {
    return part * kPartBytes + threadIdx.x / 32 * kWarpBytes + piece * 16;
  }
  static bool Has(int byte) {
    return kBytes % kPartBytes == 0 || byte < kBytes;
  }
};

template <class Config, class Layout = ColumnLayout<Config>>
class ColumnRing
    : public WarpRing<Config, Layout::kStageBytes, Layout::kParts> {
 public:
  using ColumnRing::WarpRing::WarpRing;

  void Request() {
    constexpr int kPieces = Layout::kWarpBytes / 16;
    this->Refill([&](int tile, int part) {
#pragma unroll
      for (int first = 0; first < Layout::kStageBytes / 16; first += 32) {
        const int column = (first + threadIdx.x % 32) / kPieces;
        const int piece = (first + threadIdx.x % 32) % kPieces;
        const int byte = Layout::Byte(part, piece);
        StreamChunk<true>(this->ring_, Offset(column, piece),
                          Config::Column(this->p_, tile, column) +
                              (Layout::Has(byte) ? byte : 0),
                          Layout::Has(byte));
      }
    });
  }

  uint4 Oldest(int column, int piece) const {
    return *reinterpret_cast<const uint4*>(this->ring_ + Offset(column, piece));
  }

 private:
  // Neither two steps of a column nor two columns of a step share banks.
  int Offset(int column, int piece) const {
    const int step = piece / 4;
    return this->oldest_offset() +
           (step * Config::kTileColumns + (column ^ step % 2)) * kStepBytes +
           piece % 4 * 16;
  }
};

// One warp's sums for a tile. A lane reads column `Group()` of every eight; the
// order of the depth is free as long as the rows follow it.
template <class Config>
class ColumnSums {
  using Element = typename Config::Element;
  using Layout = ColumnLayout<Config>;
  static constexpr int kEights = Config::kTileColumns / 8;
  static constexpr bool kTensorCores =
      __CUDA_ARCH__ >= 800 && sizeof(Element) == 2;

 public:
  // A lane's pieces of the rows for one part. Tensor cores take a row from
  // each group of lanes; without them, pieces are read when they are needed.
  struct Pieces {
    uint4 at[kTensorCores ? Layout::kSteps : 1];
  };

  template <class Rows>
  static Pieces Fetch(Rows rows, int part) {
    Pieces pieces{};
#pragma unroll
    for (int step = 0; kTensorCores && step < Layout::kSteps; ++step)
      pieces.at[step] = Read(rows(min(Group(), Config::kRows - 1)), part, step);
    return pieces;
  }

  template <class Rows>
  void Add(const ColumnRing<Config>& ring, Rows rows, int part,
           const Pieces& pieces) {
#pragma unroll
    for (int step = 0; step < Layout::kSteps; ++step) {
      const uint4 low = ring.Oldest(Group(), Piece(step));
      const uint4 high =
          kEights == 1 ? uint4{} : ring.Oldest(Group() + 8, Piece(step));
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
    const int byte = Layout::Byte(part, Piece(step));
    return Layout::Has(byte) ? *reinterpret_cast<const uint4*>(row + byte)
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
  Project<Config, ColumnRing<Config>, ColumnSums<Config>>(p);
}

}  // namespace graft::cuda

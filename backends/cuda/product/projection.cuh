// Up to eight rows times weights, at the speed at which the weights can be
// read. Config is written by projection.cc.
//
// A tile is a few columns of the weights, each of which lies together in
// memory. The blocks take the tiles in turn, so that memory is read nearly in
// order, and the warps of a block share out each column.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"

namespace graft::cuda {

// What four lanes hold of a column, 16 bytes each, for one product.
inline constexpr int kStepBytes = 64;

template <class Config>
struct ColumnLayout {
  static constexpr int kBytes =
      Config::kDepth * sizeof(typename Config::Element);
  static constexpr int kWarpBytes = Config::kSteps * kStepBytes;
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

// The weights on their way to one warp. A stage is a part of a tile.
template <class Config>
class WeightRing {
  using Layout = ColumnLayout<Config>;
  static constexpr int kStageBytes = Config::kTileColumns * Layout::kWarpBytes;

 public:
  static constexpr int kBytes = Config::kWarps * Config::kStages * kStageBytes;

  WeightRing(const InstructionParams& p, char* shared)
      : p_(p),
        ring_(shared + threadIdx.x / 32 * Config::kStages * kStageBytes) {}

  // Fills the oldest stage, and moves on to the next.
  void Request() {
    constexpr int kPieces = Layout::kWarpBytes / 16;
    if (tile_ < Config::kTiles) {
#pragma unroll
      for (int first = 0; first < kStageBytes / 16; first += 32) {
        const int column = (first + threadIdx.x % 32) / kPieces;
        const int piece = (first + threadIdx.x % 32) % kPieces;
        const int byte = Layout::Byte(part_, piece);
        StreamChunk(
            ring_, Offset(column, piece),
            Config::Column(p_, tile_, column) + (Layout::Has(byte) ? byte : 0),
            Layout::Has(byte));
      }
      if (++part_ == Layout::kParts) {
        part_ = 0;
        tile_ += gridDim.x;
      }
    }
    CommitCopies();
    stage_ = stage_ + 1 == Config::kStages ? 0 : stage_ + 1;
  }

  void AwaitOldest() const {
    AwaitCopies<Config::kStages - 1>();
    __syncwarp();
  }
  uint4 Oldest(int column, int piece) const {
    return *reinterpret_cast<const uint4*>(ring_ + Offset(column, piece));
  }

 private:
  // Neither two steps of a column nor two columns of a step share banks.
  int Offset(int column, int piece) const {
    const int step = piece / 4;
    return stage_ * kStageBytes +
           (step * Config::kTileColumns + (column ^ step % 2)) * kStepBytes +
           piece % 4 * 16;
  }

  const InstructionParams& p_;
  char* ring_;
  int tile_ = blockIdx.x;
  int part_ = 0;
  int stage_ = 0;
};

// One warp's sums for a tile. A lane reads column `Group()` of every eight; the
// order of the depth is free as long as the rows follow it.
template <class Config>
class TileSums {
  using Element = typename Config::Element;
  using Layout = ColumnLayout<Config>;
  static constexpr int kEights = Config::kTileColumns / 8;
  static constexpr bool kTensorCores =
      __CUDA_ARCH__ >= 800 && sizeof(Element) == 2;

 public:
  // A lane's pieces of the rows for one part. Tensor cores take a row from
  // each group of lanes; without them, pieces are read when they are needed.
  struct Pieces {
    uint4 at[kTensorCores ? Config::kSteps : 1];
  };

  template <class Rows>
  static Pieces Fetch(Rows rows, int part) {
    Pieces pieces{};
#pragma unroll
    for (int step = 0; kTensorCores && step < Config::kSteps; ++step)
      pieces.at[step] = Read(rows(min(Group(), Config::kRows - 1)), part, step);
    return pieces;
  }

  template <class Rows>
  void Add(const WeightRing<Config>& ring, Rows rows, int part,
           const Pieces& pieces) {
#pragma unroll
    for (int step = 0; step < Config::kSteps; ++step) {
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

// Keeps memory busy while a previous kernel that reads little is running. Only
// the first blocks have room beside it. Each waits for one round of lines
// before it asks for the next, so that kernel's own reads meet no long queue.
template <class Config>
void ReadAhead(const InstructionParams& p) {
  constexpr int kLine = 128;
  constexpr int kLines = 64;  // Of each run, for a block and a round.
  if (p.ahead_bytes == 0 || blockIdx.x >= Config::kFirstBlocks) return;
  AwaitCopies<0>();
  if (threadIdx.x >= 2 * kLines) return;
  const auto* run = static_cast<const char*>(p.ahead[threadIdx.x / kLines]);
#pragma unroll 1
  for (int byte = (blockIdx.x * kLines + threadIdx.x % kLines) * kLine;
       byte < p.ahead_bytes; byte += Config::kFirstBlocks * kLines * kLine)
    PrefetchAndWait(run + byte);
}

template <class Config>
void Project(const InstructionParams& p) {
  extern __shared__ __align__(128) char shared[];
  __shared__ float of_warp[2][Config::kWarps][Config::kRows]
                          [Config::kTileColumns];
  constexpr int kParts = ColumnLayout<Config>::kParts;
  char* staged = shared + WeightRing<Config>::kBytes;

  // Weights never change, so they can be read while earlier kernels run. A
  // stage at a time keeps memory busy without delaying those kernels' own
  // reads.
  LetNextKernelStart();
  WeightRing<Config> ring(p, shared);
#pragma unroll 1
  for (int stage = 0; stage < Config::kEarlyStages; ++stage) {
    AwaitCopies<0>();
    ring.Request();
  }
  ReadAhead<Config>(p);
  const auto rows = Config::Rows(p, staged, [&] {
    AwaitPreviousKernel();
#pragma unroll 1
    for (int stage = Config::kEarlyStages; stage < Config::kStages; ++stage)
      ring.Request();
  });

  auto next = TileSums<Config>::Fetch(rows, 0);
  const int row = threadIdx.x / Config::kTileColumns;
  const int column = threadIdx.x % Config::kTileColumns;
#pragma unroll 1
  for (int tile = blockIdx.x, turn = 0; tile < Config::kTiles;
       tile += gridDim.x, turn ^= 1) {
    // Gives the sums of this thread's column, and of that half a tile on.
    const auto multiply = [&] {
      TileSums<Config> sums;
#pragma unroll 2
      for (int part = 0; part < kParts; ++part) {
        const auto pieces = next;
        next = TileSums<Config>::Fetch(rows, part + 1 < kParts ? part + 1 : 0);
        ring.AwaitOldest();
        sums.Add(ring, rows, part, pieces);
        __syncwarp();
        ring.Request();
      }
      sums.Store(of_warp[turn][threadIdx.x / 32]);
      __syncthreads();
      float2 totals = {};
#pragma unroll
      for (int warp = 0; row < Config::kRows && warp < Config::kWarps; ++warp) {
        totals.x += of_warp[turn][warp][row][column];
        totals.y += of_warp[turn][warp][row][column ^ Config::kTileColumns / 2];
      }
      return totals;
    };
    Config::Finish(p, tile, min(row, Config::kRows - 1), column,
                   row < Config::kRows, multiply);
  }
}

// Stores a matrix of `rows` by `columns` column after column.
template <class Config>
void Transpose(const TransposeLaunch& launch) {
  using Element = typename Config::Element;
  __shared__ Element square[kTransposeSide][kTransposeSide + 1];
  const Int64 across = (launch.columns + kTransposeSide - 1) / kTransposeSide;
  const Int64 top = blockIdx.x / across * kTransposeSide;
  const Int64 left = blockIdx.x % across * kTransposeSide;
  const int x = threadIdx.x % kTransposeSide;
  const int y = threadIdx.x / kTransposeSide;
  if (top + y < launch.rows && left + x < launch.columns)
    square[y][x] = static_cast<const Element*>(
        launch.from)[(top + y) * launch.columns + left + x];
  __syncthreads();
  if (top + x < launch.rows && left + y < launch.columns)
    static_cast<Element*>(launch.to)[(left + y) * launch.rows + top + x] =
        square[x][y];
}

}  // namespace graft::cuda

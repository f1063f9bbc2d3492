// The two sides of tiled.cuh, on their way through shared memory.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/product/slab.cuh"
#include "graft/backends/cuda/tile/hopper_ptx.cuh"

namespace graft::cuda {

// The warps of a block share out a stage's depth and the tile's panels.
template <class Config>
struct WarpPlace {
  static constexpr int kAcross = Config::kWarps / Config::kWarpsAlong;
  static constexpr int kPanels = Config::kTileColumns / kPanelColumns / kAcross;
  using Sums = typename Config::Sum[kPanels][Config::kRows / 8][4];

  static int Along() {
    return Config::kWarpsAlong == 1 ? 0 : threadIdx.x / 32 / kAcross;
  }
  static int Depth() { return Along() * Config::kSlabDepth; }
  static int FirstColumn(int panel) {
    return (panel * kAcross + threadIdx.x / 32 % kAcross) * kPanelColumns;
  }
};

// A stage's depth of `kLines` rows or columns, in swizzled slices of 128 bytes.
// `kAligned` lines are contiguous, and start and end at multiples of 16 bytes.
template <class Config, int kLines, bool kAligned, bool kReadOnce>
class Lines {
  using Element = typename Config::Element;
  static constexpr int kPieces = Config::kStageDepth * sizeof(Element) / 16;
  static constexpr int kAtOnce = 32 * Config::kWarps / kPieces;
  static constexpr int kRounds = (kLines + kAtOnce - 1) / kAtOnce;
  static constexpr int kPieceDepth = 16 / sizeof(Element);

 public:
  static constexpr int kBytes = kLines * kPieces * 16;

  // `find(line)` is the start of each of the first `count`, and `step` the
  // stride of their elements. The others stay as they are: their products are
  // dropped.
  template <class Find>
  Lines(Find find, int count, Int64 step) : count_(count), step_(step) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      starts_[round] =
          reinterpret_cast<const Element*>(find(min(Line(round), count - 1)));
  }

  // Slab::Multiply takes 64 bytes of two lines at once, or of i8 32 of four.
  // All else takes 16 of eight.
  static unsigned Offset(unsigned line, unsigned byte) {
    constexpr unsigned kTaken = !Config::kPacked || Config::kWarpgroups ? 16
                                : sizeof(Element) == 1                  ? 32
                                                                        : 64;
    return (byte / 128 * kLines + line) * 128 +
           (byte % 128 ^ line % (128 / kTaken) * kTaken);
  }

  // Fills the first `parts` stages of an empty ring from the depth `first` on,
  // and commits copies for all its stages but one.
  void Start(char* ring, int first, int parts) const {
#pragma unroll 1
    for (int part = 0; part < Config::kStages - 1; ++part) {
      if (part < parts)
        Request(ring + part * Config::kStageBytes,
                first + part * Config::kStageDepth);
      CommitCopies();
    }
  }

  void Request(char* tile, int first) const {
    const int depth = first + threadIdx.x % kPieces * kPieceDepth;
    const bool has =
        Config::kDepth % Config::kStageDepth == 0 || depth < Config::kDepth;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (Line(round) >= count_) continue;
      const unsigned to = Offset(Line(round), threadIdx.x % kPieces * 16);
      const auto* from =
          reinterpret_cast<const char*>(starts_[round] + (has ? depth : 0));
      if constexpr (!kAligned) {
#pragma unroll 1
        for (int i = 0; i < kPieceDepth; ++i)
          reinterpret_cast<Element*>(tile + to)[i] =
              depth + i < Config::kDepth ? starts_[round][(depth + i) * step_]
                                         : Element{};
      } else if constexpr (kReadOnce) {
        StreamChunk(tile, to, from, has);
      } else {
        CopyChunk<16>(tile, to, from, has);
      }
    }
  }

 private:
  static int Line(int round) { return round * kAtOnce + threadIdx.x / kPieces; }

  const Element* starts_[kRounds];
  int count_;
  Int64 step_;
};

template <class Config>
using RowLines = Lines<Config, Config::kRows, Config::kAlignedRows, false>;

// In their place, rows whose elements each block works out for itself.
// `element(line, depth)` gives one.
template <class Config, class Compute>
class ComputedLines {
  using Element = typename Config::Element;
  static constexpr int kThreads = 32 * Config::kWarps;
  static constexpr int kRounds =
      (Config::kStageDepth + kThreads - 1) / kThreads;

 public:
  ComputedLines(Compute element, int count)
      : element_(element), count_(count) {}

  void Start(char* ring, int first, int) const {
    Fill<Config::kStages - 1>(ring, first);
#pragma unroll
    for (int part = 0; part < Config::kStages - 1; ++part) CommitCopies();
  }
  void Request(char* tile, int first) const { Fill<1>(tile, first); }

 private:
  static int Within(int i) { return i % kRounds * kThreads + threadIdx.x; }

  // All the loads of a line come before its first store.
  template <int kParts>
  void Fill(char* tiles, int first) const {
#pragma unroll 1
    for (int line = 0; line < count_; ++line) {
      Element held[kParts * kRounds];
#pragma unroll
      for (int i = 0; i < kParts * kRounds; ++i) {
        const int depth = first + i / kRounds * Config::kStageDepth + Within(i);
        const Element own = element_(line, min(depth, Config::kDepth - 1));
        held[i] = depth < Config::kDepth ? own : Element{};
      }
#pragma unroll
      for (int i = 0; i < kParts * kRounds; ++i) {
        if (Within(i) < Config::kStageDepth)
          *reinterpret_cast<Element*>(
              tiles + i / kRounds * Config::kStageBytes +
              RowLines<Config>::Offset(line, Within(i) * sizeof(Element))) =
              held[i];
      }
    }
  }

  Compute element_;
  int count_;
};

template <class Config>
class PlainTile {
  using Element = typename Config::Element;
  using Place = WarpPlace<Config>;
  using Rows = RowLines<Config>;
  using Columns = Lines<Config, Config::kTileColumns, Config::kAlignedColumns,
                        Config::kReadsOnce>;
  static constexpr int kSlabBytes = Config::kSlabDepth * sizeof(Element);

 public:
  static constexpr int kBytes = Columns::kBytes;

  PlainTile(const InstructionParams& p, int tile, int matrix)
      : columns_(
            [&](int column) {
              return Config::Column(p, tile, column, 0, matrix);
            },
            Config::kTileColumns, Config::kColumnStep) {}

  void Request(char* tile, int first) const { columns_.Request(tile, first); }

  // Of a lane's two in a panel.
  static int Column(int which) { return threadIdx.x % 32 / 4 + 8 * which; }

  static void Multiply(const char* tile, const char* rows,
                       typename Place::Sums& sums) {
    if constexpr (Config::kWarpgroups) {
      MultiplyInGroups(SharedAddress(tile), SharedAddress(rows), sums);
    } else {
#pragma unroll(sizeof(Element) == 2 ? kSlabBytes / 64 : 1)
      for (int byte = 0; byte < kSlabBytes; byte += 64)
        MultiplyInWarps(SharedAddress(tile), SharedAddress(rows),
                        Place::Along() * kSlabBytes + byte, sums);
    }
  }

 private:
  static void MultiplyInGroups(unsigned tile, unsigned rows,
                               typename Place::Sums& sums) {
    static_assert(Place::kPanels == 1);
    const int first = Uniform(Place::Along()) * kSlabBytes;
    tile += Columns::Offset(Uniform(Place::FirstColumn(0) / 64) * 64, first);
    rows += Rows::Offset(0, first);
    Pin(sums[0]);
    BeginProducts();
#pragma unroll
    for (int byte = 0; byte < kSlabBytes; byte += 32)
      Config::MultiplyKeys(sums[0],
                           DescribeOperand(tile + Columns::Offset(0, byte)),
                           DescribeOperand(rows + Rows::Offset(0, byte)), true);
    CommitProducts();
    AwaitProducts<0>();
    Pin(sums[0]);
  }

  // 64 bytes deep.
  static void MultiplyInWarps(unsigned tile, unsigned rows, int byte,
                              typename Place::Sums& sums) {
    const int lane = threadIdx.x % 32;
    uint4 weights[Place::kPanels][2];
#pragma unroll
    for (int i = 0; i < 2 * Place::kPanels; ++i)
      weights[i / 2][i % 2] = LoadMatrices(
          tile + Columns::Offset(Place::FirstColumn(i / 2) + lane % 16,
                                 byte + i % 2 * 32 + lane / 16 * 16));
#pragma unroll
    for (int eight = 0; eight < Config::kRows / 8; ++eight) {
      const uint4 x = LoadMatrices(
          rows + Rows::Offset(8 * eight + lane % 8, byte + lane / 8 * 16));
#pragma unroll
      for (int panel = 0; panel < Place::kPanels; ++panel) {
        Add(sums[panel][eight], weights[panel][0], x.x, x.y);
        Add(sums[panel][eight], weights[panel][1], x.z, x.w);
      }
    }
  }

  // A float is a TF32 and the rest. The tensor cores cut their sums short, so
  // theirs are kept apart from the running ones.
  static void Add(float (&sums)[4], const uint4& a, unsigned b0, unsigned b1) {
    if constexpr (sizeof(Element) == 2) {
      MultiplyAdd<Element>(sums, a, b0, b1);
    } else {
      const auto rest = [](unsigned x) {
        return __float_as_uint(__uint_as_float(x) -
                               __uint_as_float(x & 0xffffe000));
      };
      float own[4] = {};
      MultiplyAdd<float>(own, {rest(a.x), rest(a.y), rest(a.z), rest(a.w)}, b0,
                         b1);
      MultiplyAdd<float>(own, a, rest(b0), rest(b1));
      MultiplyAdd<float>(own, a, b0, b1);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += own[i];
    }
  }

  Columns columns_;
};

template <class Config>
class PackedTile {
  using Element = typename Config::Element;
  using Place = WarpPlace<Config>;
  using Packed = Slab<Config>;
  static constexpr int kWarpBytes = Place::kPanels * Packed::kBytes;

 public:
  static constexpr int kBytes = Config::kWarps * kWarpBytes;

  PackedTile(const InstructionParams& p, int tile, int matrix)
      : p_(p), tile_(tile), matrix_(matrix) {}

  void Request(char* tile, int first) const {
#pragma unroll
    for (int panel = 0; panel < Place::kPanels; ++panel) {
      Packed::Request(
          tile + threadIdx.x / 32 * kWarpBytes + panel * Packed::kBytes,
          [&](int operand) {
            return Config::Column(p_, tile_, Place::FirstColumn(panel), operand,
                                  matrix_);
          },
          first + Place::Depth());
    }
  }

  static int Column(int which) { return Packed::Column(which); }

  static void Multiply(const char* tile, const char* rows,
                       typename Place::Sums& sums) {
    const char* slabs = tile + threadIdx.x / 32 * kWarpBytes;
    if constexpr (Config::kWarpgroups) {
      MultiplyInGroups(slabs, SharedAddress(rows), sums);
    } else {
      MultiplyInWarps(slabs, rows, sums);
    }
  }

 private:
  static void MultiplyInGroups(const char* slab, unsigned rows,
                               typename Place::Sums& sums) {
    static_assert(Place::kPanels == 1);
    rows += RowLines<Config>::Offset(0, 2 * Uniform(Place::Depth()));
    uint4 weights[Config::kSlabDepth / 16];
#pragma unroll
    for (int i = 0; i < Config::kSlabDepth / 16; ++i)
      weights[i] = Packed::Weights(slab, 16 * i);
#pragma unroll
    for (uint4& operand : weights) Pin(operand);
    Pin(sums[0]);
    BeginProducts();
#pragma unroll
    for (int i = 0; i < Config::kSlabDepth / 16; ++i)
      Config::MultiplyRows(
          sums[0], weights[i],
          DescribeOperand(rows + RowLines<Config>::Offset(0, 32 * i)), true);
    CommitProducts();
    AwaitProducts<0>();
    Pin(sums[0]);
  }

  static void MultiplyInWarps(const char* slabs, const char* rows,
                              typename Place::Sums& sums) {
    Packed::Multiply(
        slabs,
        [&](int eight, int depth) {
          return Chunk<Element, Packed::kRun>(reinterpret_cast<const Element*>(
              rows + eight * 8 * 128 +
              RowLines<Config>::Offset(
                  threadIdx.x % 32 / 4,
                  (Place::Depth() + depth) * sizeof(Element))));
        },
        sums);
  }

  const InstructionParams& p_;
  int tile_;
  int matrix_;
};

}  // namespace graft::cuda

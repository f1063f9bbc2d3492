// A slab is `Config::kSlabDepth` codes of each column of a panel, with their
// scales, in shared memory. One warp copies it, or TMA does if `kInBulk`.
#pragma once

#include "graft/backends/cuda/product/codes.cuh"
#include "graft/backends/cuda/tile/row_team.cuh"

namespace graft::cuda {

constexpr int CommonDivisor(int a, int b) {
  return b == 0 ? a : CommonDivisor(b, a % b);
}

// Four elements of a row as the right operand of a product. Floats are rounded
// to bf16, or else cut into three terms whose sum they are.
template <class Config>
struct RowTerms {
  template <class Elements>
  RowTerms(const Elements& row, int first) {
    if constexpr (sizeof(typename Config::Element) == 2) {
      struct Fours {
        uint2 at[sizeof(Elements) / sizeof(uint2)];
      };
      at[0] = __builtin_bit_cast(Fours, row).at[first / 4];
    } else if constexpr (Config::kTerms == 1) {
      at[0] = {PackPair<BFloat16>(row[first], row[first + 1]),
               PackPair<BFloat16>(row[first + 2], row[first + 3])};
    } else {
      unsigned bits[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(row[first + i]);
#pragma unroll
      for (int term = 0; term < Config::kTerms; ++term) {
        at[term] = {__byte_perm(bits[0], bits[1], 0x7632),
                    __byte_perm(bits[2], bits[3], 0x7632)};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          bits[i] = __float_as_uint(__uint_as_float(bits[i]) -
                                    __uint_as_float(bits[i] & 0xffff0000));
      }
    }
  }

  uint2 at[Config::kTerms];
};

template <class Config>
class Slab {
  using Format = Codes<Config>;
  using Half = typename Config::Half;
  using Scales = typename Config::Scales;
  using Zeros = typename Config::Zeros;
  using Minima = typename Config::Minima;
  using OuterScales = typename Config::OuterScales;
  using OuterMinima = typename Config::OuterMinima;
  static constexpr int kDepth = Config::kSlabDepth;
  static constexpr int kCodeBytes = kDepth / kChunkDepth * Format::kChunkBytes;

  // A slab holds an input's number again for each this many codes.
  static constexpr int Serves(int span) {
    return span >= Config::kDepth ? kDepth : CommonDivisor(span, kDepth);
  }
  template <class Input>
  static constexpr unsigned kLine =
      kPanelColumns * sizeof(typename Input::Number);
  template <class Input>
  static constexpr int kInputBytes =
      Input::kGiven ? kDepth / Serves(Input::kSpan) * kLine<Input> : 0;
  template <class Input, class... Others>
  static constexpr int kBytesBefore =
      ((Others::kOperand < Input::kOperand ? kInputBytes<Others> : 0) + ...);
  template <class Input>
  static constexpr int kStart =
      kCodeBytes +
      kBytesBefore<Input, Scales, Zeros, Minima, OuterScales, OuterMinima>;

 public:
  static constexpr int kBytes = Config::kSlabBytes;
  static_assert(kStart<GroupNumbers<Int8, 0, 6>> <= kBytes);
  // Codes that share their scale, and are held in registers together.
  static constexpr int kBlock =
      CommonDivisor(Serves(Config::kGroup), Config::kMostHeld);
  // A lane takes this many neighbours of each four times as many. With eight,
  // all four lanes would find bytes that are not swizzled in the same banks.
  static constexpr int kRun =
      kBlock == 16 || (Config::kInBulk && Config::kBits == 8) ? 4 : 8;

  // A weight is its operand times the scale, plus the offset.
  struct Factors {
    float scale[2];
    float offset[2];
  };

  // `panel(operand)` is the address of the panel in an operand of the
  // dequantize. What lies past the depth becomes zero.
  template <class Panel>
  static void Request(char* slab, Panel panel, int first) {
    constexpr int kChunks = (Config::kDepth + kChunkDepth - 1) / kChunkDepth;
    const char* codes = panel(0);
    const unsigned start = first / kChunkDepth * Format::kChunkBytes;
    EachPiece<kCodeBytes>([&](unsigned byte) {
      const unsigned within = byte % Format::kChunkBytes;
      const bool has = Config::kDepth % Config::kStageDepth == 0 ||
                       start + byte < kChunks * Format::kChunkBytes;
      StreamChunk(slab, byte - within + Format::Swizzled(within),
                  has ? codes + start + byte : codes, has);
    });
    RequestInput<Scales>(slab, panel, first);
    RequestInput<Zeros>(slab, panel, first);
    RequestInput<Minima>(slab, panel, first);
    RequestInput<OuterScales>(slab, panel, first);
    RequestInput<OuterMinima>(slab, panel, first);
  }

  // The same as runs of bytes, for `copy(to, from, bytes)`. What lies past the
  // last chunk stays as it was.
  template <class Panel, class Copy>
  static void EachRun(unsigned slab, Panel panel, unsigned first, Copy copy) {
    const unsigned depth = Config::kDepth % kDepth == 0
                               ? kDepth
                               : min(kDepth, Config::kDepth - first);
    const auto input = [&]<class Input>(Input) {
      if constexpr (Input::kGiven) {
        constexpr unsigned kServed = Serves(Input::kSpan);
        const unsigned lines = (depth + kServed - 1) / kServed;
        const unsigned together = kServed == Input::kSpan ? lines : 1;
#pragma unroll 1
        for (unsigned line = 0; line < lines; line += together)
          copy(slab + kStart<Input> + line * kLine<Input>,
               panel(Input::kOperand) +
                   (first + line * kServed) / Input::kSpan * kLine<Input>,
               together * kLine<Input>);
      }
    };
    input(Scales{});
    input(Zeros{});
    input(Minima{});
    input(OuterScales{});
    input(OuterMinima{});
    copy(slab, panel(0) + first / kChunkDepth * Format::kChunkBytes,
         (depth + kChunkDepth - 1) / kChunkDepth * Format::kChunkBytes);
  }

  // A lane has two neighbouring columns.
  static int Column(int which) { return 2 * Pair() + which; }
  // Where the lane's run starts among the 4 * kRun codes from `first` on.
  static int RunStart(int first) { return first + threadIdx.x % 4 * kRun; }

  // The lane's codes for the product at `depth`, a multiple of 16.
  static uint4 Operand(const char* slab, unsigned depth) {
    const unsigned half = depth / 16 % 2;
    return Format::Operand(
        slab + depth / kChunkDepth * Format::kChunkBytes, Pair(),
        kRun == 4 ? 4 * half + threadIdx.x % 4 : threadIdx.x % 4 * 2 | half);
  }

  // Those of the chunk at `depth`, for a product of bytes.
  static uint4 Bytes(const char* slab, unsigned depth) {
    return Format::Bytes(slab + depth / kChunkDepth * Format::kChunkBytes,
                         Pair(), threadIdx.x % 4);
  }

  static Factors FactorsAt(const char* slab, unsigned depth) {
    Factors factors;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = Number<Scales>(slab, depth, i, 1) *
                          Number<OuterScales>(slab, depth, i, 1);
      const float shift =
          Format::kShift - Config::kZero - Number<Zeros>(slab, depth, i, 0);
      factors.scale[i] = Format::kUnit * scale;
      factors.offset[i] =
          shift * scale - Number<Minima>(slab, depth, i, 0) *
                              Number<OuterMinima>(slab, depth, i, 1);
    }
    return factors;
  }

  // The weights themselves, rounded, as a warpgroup's product takes them.
  static uint4 Weights(const char* slab, int depth) {
    const Factors factors = FactorsAt(slab, depth);
    const auto scaled = [&](unsigned pair, int i) {
      return MultiplyAddPairs<Half>(
          pair, PackPair<Half>(factors.scale[i], factors.scale[i]),
          Format::kHasOffsets
              ? PackPair<Half>(factors.offset[i], factors.offset[i])
              : 0);
    };
    const uint4 codes =
        Format::OperandInOrder(slab + depth / kChunkDepth * Format::kChunkBytes,
                               Pair(), depth / 4 % 8, threadIdx.x % 4);
    return {scaled(codes.x, 0), scaled(codes.y, 1), scaled(codes.z, 0),
            scaled(codes.w, 1)};
  }

  // Adds the products of slabs that follow each other with eights of rows.
  // `read(eight, depth)` gives a run of the lane's row as a Chunk.
  template <int kPanels, int kEights, class Read>
  static void Multiply(const char* slabs, Read read,
                       float (&sums)[kPanels][kEights][4]) {
#pragma unroll
    for (int first = 0; first < kDepth; first += kBlock)
      AddBlock(
          slabs, first,
          [&](int eight, int depth) { return read(eight, first + depth); },
          sums);
  }

  // Only the block at `first`, from which `read` counts its depth.
  template <int kPanels, int kEights, class Read>
  static void AddBlock(const char* slabs, unsigned first, Read read,
                       float (&sums)[kPanels][kEights][4]) {
    uint4 operands[kPanels][kBlock / 16];
    Factors factors[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      factors[panel] = FactorsAt(slabs + panel * kBytes, first);
#pragma unroll
      for (int i = 0; i < kBlock / 16; ++i)
        operands[panel][i] = Operand(slabs + panel * kBytes, first + 16 * i);
    }
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      float products[kPanels][4] = {};
      float totals[4] = {};
      MultiplyBlock(
          operands, [&](int depth) { return read(eight, depth); }, products,
          totals);
#pragma unroll
      for (int i = 0; i < 4 * kPanels; ++i) {
        float& sum = sums[i / 4][eight][i % 4];
        sum += factors[i / 4].scale[i % 4 / 2] * products[i / 4][i % 4];
        if (Format::kHasOffsets)
          sum += factors[i / 4].offset[i % 4 / 2] * totals[i % 2];
      }
    }
  }

  // Multiplies rows of i8, exactly. A column has one zero and no scale.
  template <int kPanels, int kEights, class Read>
  static void Multiply(const char* slabs, Read read,
                       unsigned (&sums)[kPanels][kEights][4]) {
    constexpr unsigned kOnes = 0x01010101;
    unsigned totals[kEights][4] = {};
#pragma unroll
    for (int first = 0; first < kDepth; first += kChunkDepth) {
      uint4 codes[kPanels];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        codes[panel] = Bytes(slabs + panel * kBytes, first);
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const auto x = __builtin_bit_cast(uint2, read(eight, RunStart(first)));
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel)
          MultiplyAddBytes(sums[panel][eight], codes[panel], x);
        MultiplyAddBytes(totals[eight], {kOnes, kOnes, kOnes, kOnes}, x);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      const int zero =
          Config::kZero + static_cast<int>(Number<Zeros>(slabs + i / 4 * kBytes,
                                                         0, i % 4 / 2, 0));
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight)
        sums[i / 4][eight][i % 4] -= zero * totals[eight][i % 2];
    }
  }

 private:
  static unsigned Pair() { return threadIdx.x % 32 / 4; }

  template <int kCount, class Visit>
  static void EachPiece(Visit visit) {
#pragma unroll
    for (unsigned first = 0; first < kCount; first += 32 * 16) {
      const unsigned byte = first + threadIdx.x % 32 * 16;
      if (first + 32 * 16 <= kCount || byte < kCount) visit(byte);
    }
  }

  template <class Input, class Panel>
  static void RequestInput(char* slab, Panel panel, int first) {
    if constexpr (Input::kGiven) {
      constexpr unsigned kLine = Slab::kLine<Input>;
      constexpr unsigned kServed = Serves(Input::kSpan);
      const char* numbers = panel(Input::kOperand);
      EachPiece<kInputBytes<Input>>([&](unsigned byte) {
        const unsigned depth = first + byte / kLine * kServed;
        const bool has =
            Config::kDepth % Config::kStageDepth == 0 || depth < Config::kDepth;
        CopyChunk<16>(
            slab, kStart<Input> + byte,
            numbers + ((has ? depth / Input::kSpan : 0) * kLine + byte % kLine),
            has);
      });
    }
  }

  template <class Input>
  static float Number(const char* slab, unsigned depth, int which,
                      float absent) {
    if constexpr (Input::kGiven) {
      using T = typename Input::Number;
      constexpr int kServed = Serves(Input::kSpan);
      const T* line = reinterpret_cast<const T*>(slab + kStart<Input>) +
                      depth / kServed * kPanelColumns;
      return ToFloat(Chunk<T, 2>(line + Column(0))[which]);
    } else {
      return absent;
    }
  }

  // `totals` gets the sums of the rows themselves, as products with ones.
  template <int kPanels, class Read>
  static void MultiplyBlock(const uint4 (&operands)[kPanels][kBlock / 16],
                            Read read, float (&products)[kPanels][4],
                            float (&totals)[4]) {
    constexpr unsigned kOnes = Format::kOnes;
#pragma unroll
    for (int depth = 0; depth < kBlock; depth += 4 * kRun) {
      const auto run = read(RunStart(depth));
#pragma unroll
      for (int four = 0; four < kRun / 4; ++four) {
        const RowTerms<Config> terms(run, 4 * four);
#pragma unroll
        for (int term = 0; term < Config::kTerms; ++term) {
          const uint2 x = terms.at[term];
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel)
            MultiplyAdd<Half>(products[panel],
                              operands[panel][depth / 16 + four], x.x, x.y);
          if (Format::kHasOffsets)
            MultiplyAdd<Half>(totals, {kOnes, kOnes, kOnes, kOnes}, x.x, x.y);
        }
      }
    }
  }
};

}  // namespace graft::cuda

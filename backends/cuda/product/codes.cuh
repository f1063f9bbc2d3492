// Turns the codes of ir/dequantize.h into operands of the tensor cores, without
// rounding any. Config is written by packed_format.cc.
#pragma once

#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

inline constexpr int kPanelColumns = 16;
inline constexpr int kChunkDepth = 32;

// Numbers that each serve `span` codes, in that operand of the dequantize.
template <class T, int span, int operand>
struct GroupNumbers {
  using Number = T;
  static constexpr int kSpan = span;
  static constexpr int kOperand = operand;
  static constexpr bool kGiven = span > 0;
};
using NoInput = GroupNumbers<Int8, 0, 0>;

// a * b + c, for pairs.
template <class Half>
unsigned MultiplyAddPairs(unsigned a, unsigned b, unsigned c) {
  if constexpr (kSame<Half, Float16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Unlike __byte_perm, it fills a byte with the sign of the one that is named if
// the selector's high bit is set.
inline unsigned Permute(unsigned low, unsigned high, unsigned selectors) {
  unsigned word;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(word)
      : "r"(low), "r"(high), "r"(selectors));
  return word;
}

template <class Config>
class Codes {
  using Half = typename Config::Half;
  static constexpr bool kF16 = kSame<Half, Float16>;
  static constexpr int kLowBits = Config::kBits == 8   ? 8
                                  : Config::kBits >= 4 ? 4
                                                       : 2;
  // A table gives bytes.
  static constexpr int kBits = Config::kHasTable ? 8 : Config::kBits;
  static constexpr int kMiddle = 1 << (kBits - 1);
  // The power of two whose last bit of mantissa counts 1, and its high byte.
  static constexpr int kBase = kF16 ? 1024 : 128;
  static constexpr unsigned kBaseBytes = kF16 ? 0x64646464 : 0x43434343;
  // Whether an operand is a 64th of the code, less its middle.
  static constexpr bool kIsFraction =
      kBits == 8 && !kF16 && !Config::kIsE4M3 && !Config::kForDigits;
  static constexpr bool kIsInteger = !Config::kHasTable && !Config::kIsE4M3;

 public:
  static constexpr unsigned kOnes = kF16 ? 0x3c003c00 : 0x3f803f80;
  static constexpr int kChunkBytes = Config::kBits * 64;
  // Whether a weight is more than its scale times its operand.
  static constexpr bool kHasOffsets =
      Config::Zeros::kGiven || Config::Minima::kGiven ||
      Config::kZero != (kIsInteger ? kMiddle : 0);

 private:
  // An offset can take the base off for nothing, at the cost of a few bits of
  // an f32 sum.
  static constexpr bool kKeepsBase = kHasOffsets && kIsInteger && kBits < 8 &&
                                     Config::kTerms == 1 &&
                                     !Config::kForWarpgroups;

 public:
  // A code's value is its operand times kUnit, plus kShift.
  static constexpr float kUnit =
      (Config::kHalvesTable ? 0.5F : 1.0F) * (kIsFraction ? 64 : 1);
  static constexpr float kShift = Config::kForDigits
                                      ? (kIsInteger ? 0 : -kMiddle * kUnit)
                                  : kKeepsBase ? -kBase
                                  : kIsInteger ? kMiddle
                                               : 0;

  // Where a byte of a chunk lies in shared memory: the lines that half a warp
  // reads should not share banks. TMA keeps their order.
  static unsigned Swizzled(unsigned byte) {
    if (Config::kInBulk) return byte;
    return byte ^ (byte >> 2 & (Config::kBits == 8 ? 96 : 32));
  }

  // The four codes of a step, for columns `2 * pair` and the next, as the left
  // operand of a product 16 deep.
  static uint4 Operand(const char* chunk, unsigned pair, unsigned step) {
    const uint2 codes = Step(chunk, pair, step);
    return {Pair(codes.x, 0), Pair(codes.y, 0), Pair(codes.x, 1),
            Pair(codes.y, 1)};
  }

  // The same for a product that takes the codes in their order, from the four
  // steps that start with `first`. `lane` is that among four.
  static uint4 OperandInOrder(const char* chunk, unsigned pair, unsigned first,
                              unsigned lane) {
    const uint2 low = Step(chunk, pair, first | lane / 2);
    const uint2 high = Step(chunk, pair, first | 2 | lane / 2);
    return {Pair(low.x, lane % 2), Pair(low.y, lane % 2),
            Pair(high.x, lane % 2), Pair(high.y, lane % 2)};
  }

  // The codes as they are, for a product of bytes that takes the whole chunk.
  // Each of four lanes has eight neighbours.
  static uint4 Bytes(const char* chunk, unsigned pair, unsigned lane) {
    const uint2 low = Step(chunk, pair, 2 * lane);
    const uint2 high = Step(chunk, pair, 2 * lane + 1);
    return {low.x, low.y, high.x, high.y};
  }

 private:
  template <int kWidth>
  static uint2 Plane(const char* chunk, unsigned first_line, unsigned pair,
                     unsigned step) {
    constexpr unsigned kMask = 0x01010101U * ((1 << kWidth) - 1);
    const unsigned shift = step % (8 / kWidth) * kWidth;
    const uint2 words = *reinterpret_cast<const uint2*>(
        chunk + Swizzled((first_line + step / (8 / kWidth)) * 64 + pair * 8));
    return {words.x >> shift & kMask, words.y >> shift & kMask};
  }

  // A byte for each code, and a word for each column.
  static uint2 Step(const char* chunk, unsigned pair, unsigned step) {
    uint2 codes = Plane<kLowBits>(chunk, 0, pair, step);
    if constexpr (Config::kBits > kLowBits) {
      const uint2 high =
          Plane<Config::kBits - kLowBits>(chunk, kLowBits, pair, step);
      codes = {codes.x | high.x << kLowBits, codes.y | high.y << kLowBits};
    }
    if constexpr (Config::kHasTable) codes = {LookUp(codes.x), LookUp(codes.y)};
    return codes;
  }

  static unsigned LookUp(unsigned codes) {
    const unsigned low = codes & 0x07070707;
    const unsigned selectors = Permute(low | low >> 4, 0, 0x0020);
    const unsigned upper = Permute(codes << 4, 0, 0xba98);
    return (Permute(Config::kTable0, Config::kTable1, selectors) & ~upper) |
           (Permute(Config::kTable2, Config::kTable3, selectors) & upper);
  }

  // Of the first two codes of a word, or of the second.
  static unsigned Pair(unsigned codes, unsigned which) {
    const auto spread = [&](unsigned bytes) {
      return Permute(bytes, kBaseBytes, 0x4140 + 0x0202 * which);
    };
    if constexpr (Config::kIsE4M3) {
#if __CUDA_ARCH__ >= 890
      const unsigned pair = WidenFloat8Pair(codes >> 16 * which);
#else
      const unsigned pair = WidenAlternateBytes<Float8, 0>(spread(codes));
#endif
      const auto wide = [](unsigned short bits) {
        return __float_as_uint(Widen(Float16{bits}));
      };
      return kF16 ? pair : __byte_perm(wide(pair), wide(pair >> 16), 0x7632);
    } else if constexpr (kKeepsBase) {
      return spread(codes);
    } else if constexpr (kIsFraction) {
      // There is no room for a byte under a base. With none, it counts the
      // least subnormal, 2^-133.
      return MultiplyAddPairs<Half>(Permute(codes, 0, 0x4140 + 0x0202 * which),
                                    0x7f007f00, 0xc000c000);
    } else {
      constexpr unsigned kLessCentre =
          ((kBaseBytes & 0xff00ff00) | 0x80008000) + kMiddle * 0x00010001U;
      return MultiplyAddPairs<Half>(spread(codes), kOnes, kLessCentre);
    }
  }
};

}  // namespace graft::cuda

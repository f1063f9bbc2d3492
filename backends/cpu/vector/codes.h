// Vectors of codes, and their dot products with bytes. Like lanes.h, this one
// is read once for each instruction set.
#if defined(GRAFT_CODES_READ) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_CODES_READ
#undef GRAFT_CODES_READ
#else
#define GRAFT_CODES_READ
#endif

#include <cstring>

#include "graft/backends/cpu/vector/lanes.h"
#include "graft/backends/cpu/vector/packed.h"

// The name of an intrinsic for whole vectors.
#undef GRAFT_X86
#if HWY_TARGET == HWY_AVX3
#define GRAFT_X86(name) _mm512_##name
#elif HWY_TARGET == HWY_AVX2
#define GRAFT_X86(name) _mm256_##name
#endif

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

inline constexpr Like<int32_t> kI;
inline constexpr Like<uint32_t> kU;
using Ints = hn::Vec<Like<int32_t>>;
using Words = hn::Vec<Like<uint32_t>>;  // Of kStepCodes bytes each.

inline constexpr int64_t kLineBytes = int64_t{kPanelRows} * kStepCodes;

// A codebook's values are byte * unit - bias.
struct ByteScale {
  float unit = 1;
  float bias = 0;
};

constexpr ByteScale ByteScaleOf(Codebook codebook) {
  if (codebook == Codebook::kE2M1) return {0.5, 6};
  return {1, codebook == Codebook::kIq4 ? 127.0F : 0.0F};
}

inline const uint8_t* TableOf(Codebook codebook) {
  using Table = std::array<uint8_t, 16>;
  const auto make = [](Codebook of) {
    const auto [unit, bias] = ByteScaleOf(of);
    Table table{};
    for (size_t code = 0; code < table.size(); ++code)
      table[code] = static_cast<uint8_t>((ValueOfCode(of, code) + bias) / unit);
    return table;
  };
  alignas(16) static const Table kE2M1 = make(Codebook::kE2M1);
  alignas(16) static const Table kIq4 = make(Codebook::kIq4);
  return (codebook == Codebook::kIq4 ? kIq4 : kE2M1).data();
}

HWY_INLINE Words LoadWords(const uint8_t* from) {
  return hn::LoadU(kU, reinterpret_cast<const uint32_t*>(from));
}

HWY_INLINE Words ShiftedDown(Words x, int bits) {
  return bits == 0 ? x : hn::ShiftRightSame(x, bits);
}

HWY_INLINE Words ByteOf(Words x, int byte) {
  x = ShiftedDown(x, 8 * byte);
  return byte == 3 ? x : hn::And(x, hn::Set(kU, 0xff));
}

enum class Reading : uint8_t { kAsItIs, kInTable, kAsFloat };

// The arguments `step` and `byte` are constants once loops are unrolled.
template <int kWidth, Reading kReading = Reading::kAsItIs>
class Codes {
 public:
  static constexpr int64_t kChunkBytes = kWidth * kLineBytes;
  static constexpr int kByteBits = kReading == Reading::kAsItIs ? kWidth : 8;
  static constexpr bool kAreIntegers = kReading != Reading::kAsFloat;

  HWY_INLINE explicit Codes(Codebook codebook)
      : table_(kReading == Reading::kInTable ? TableOf(codebook) : nullptr) {}

  // `chunk` points to the lanes of its first line.
  HWY_INLINE Words Bytes(const uint8_t* chunk, int step) const {
    constexpr int kLow = LowBits(kWidth);
    Words x = Plane<kLow, 0>(chunk, step);
    if constexpr (kWidth > kLow) {
      x = hn::Or(x,
                 Plane<kWidth - kLow, kLow>(chunk + kLow * kLineBytes, step));
    }
    return kReading == Reading::kInTable ? LookUp(x) : x;
  }

  HWY_INLINE V Value(const uint8_t* chunk, int step, int byte) const {
    if constexpr (kReading == Reading::kAsFloat)
      return FromE4M3(Bytes(chunk, step), byte);
    Words x = ByteOf(Bytes(chunk, step), byte);
    if constexpr (kReading == Reading::kAsItIs && kWidth == LowBits(kWidth)) {
      const int bit = step * kWidth;
      x = ShiftedDown(LoadWords(chunk + bit / 8 * kLineBytes),
                      8 * byte + bit % 8);
#if HWY_TARGET == HWY_AVX3
      // A permutation heeds four bits of each index, and converts them too.
      if constexpr (kWidth == 4)
        return V{_mm512_permutexvar_ps(x.raw, hn::Iota(kD, 0).raw)};
#endif
      if (8 * byte + bit % 8 + kWidth < 32)
        x = hn::And(x, hn::Set(kU, (1U << kWidth) - 1));
    }
    return hn::ConvertTo(kD, hn::BitCast(kI, x));
  }

 private:
  template <int kBits, int kFrom>
  static HWY_INLINE Words Plane(const uint8_t* lines, int step) {
    const int bit = step * kBits % 8;
    const Words x = LoadWords(lines + step * kBits / 8 * kLineBytes);
    if constexpr (kBits == 8) return x;
    return hn::And(bit >= kFrom ? ShiftedDown(x, bit - kFrom)
                                : hn::ShiftLeftSame(x, kFrom - bit),
                   hn::Set(kU, 0x01010101U * (((1U << kBits) - 1) << kFrom)));
  }

  HWY_INLINE Words LookUp(Words x) const {
#if HWY_TARGET == HWY_SCALAR
    uint32_t found = 0;
    for (int bit = 0; bit < 32; bit += 8)
      found |= uint32_t{table_[hn::GetLane(x) >> bit & 15]} << bit;
    return hn::Set(kU, found);
#else
    const hn::Repartition<uint8_t, Floats> bytes;
    return hn::BitCast(kU, hn::TableLookupBytes(hn::LoadDup128(bytes, table_),
                                                hn::BitCast(bytes, x)));
#endif
  }

  // It makes no subnormal float, which would be slow, or flushed.
  static HWY_INLINE V FromE4M3(Words x, int byte) {
    x = hn::ShiftLeftSame(x, 24 - 8 * byte);
    const Words fields = hn::And(hn::ShiftRight<4>(x), hn::Set(kU, 0x07f00000));
    const V normal = hn::BitCast(kD, hn::Add(fields, hn::Set(kU, 120U << 23)));
    const V size = hn::Min(normal, hn::MulAdd(normal, All(2), All(-0x1p-6F)));
    const V nan = hn::VecFromMask(kD, hn::Eq(normal, All(480)));
    return hn::Or(hn::Or(size, nan), hn::And(hn::BitCast(kD, x), All(-0.0F)));
  }

  const uint8_t* table_;
};

// Calls `visit` with the Codes of a layout.
template <class Visit>
HWY_INLINE void VisitCodes(const PackedLayout& layout, const Visit& visit) {
  const Codebook book = layout.codebook;
  if (book == Codebook::kE4M3) return visit(Codes<8, Reading::kAsFloat>(book));
  if (book != Codebook::kInteger)
    return visit(Codes<4, Reading::kInTable>(book));
  if (layout.bits == 4) return visit(Codes<4>(book));
  if (layout.bits == 8) return visit(Codes<8>(book));
  if (layout.bits == 6) return visit(Codes<6>(book));
  if (layout.bits == 5) return visit(Codes<5>(book));
  return layout.bits == 3 ? visit(Codes<3>(book)) : visit(Codes<2>(book));
}

HWY_INLINE Ints StepOf(const int8_t* x) {
  int32_t bytes = 0;
  std::memcpy(&bytes, x, sizeof(bytes));
  return hn::Set(kI, bytes);
}

// Add gives each lane the dot product of its unsigned bytes, which have at most
// kByteBits bits, with signed ones. Sums of up to a chunk pass through Total.
template <int kByteBits>
struct Dot {
#ifdef GRAFT_X86
  // Pairs of products fit 16 bits unless the bytes are full, and a chunk's sum
  // of them does for nibbles.
  static constexpr bool kSumsInHalves = kByteBits <= 4;

  static HWY_INLINE Ints Add(Ints sum, Words w, Ints x) {
    if constexpr (kByteBits == 8) {
      const auto even = GRAFT_X86(madd_epi16)(
          hn::And(w, hn::Set(kU, 0x00ff00ff)).raw,
          GRAFT_X86(srai_epi16)(GRAFT_X86(slli_epi16)(x.raw, 8), 8));
      const auto odd = GRAFT_X86(madd_epi16)(GRAFT_X86(srli_epi16)(w.raw, 8),
                                             GRAFT_X86(srai_epi16)(x.raw, 8));
      return InOrder(hn::Add(sum, hn::Add(Ints{even}, Ints{odd})));
    }
    const Ints pairs{GRAFT_X86(maddubs_epi16)(w.raw, x.raw)};
    return InOrder(kSumsInHalves
                       ? Ints{GRAFT_X86(add_epi16)(sum.raw, pairs.raw)}
                       : hn::Add(sum, Widened(pairs)));
  }
  static HWY_INLINE Ints Total(Ints sum) {
    return kSumsInHalves ? Widened(sum) : sum;
  }

 private:
  static HWY_INLINE Ints Widened(Ints halves) {
    return Ints{GRAFT_X86(madd_epi16)(halves.raw, GRAFT_X86(set1_epi16)(1))};
  }
  // GCC would put off all additions to the end, and run out of registers.
  static HWY_INLINE Ints InOrder(Ints sum) {
    asm("" : "+v"(sum.raw));
    return sum;
  }
#else
  static constexpr bool kSumsInHalves = false;

  static HWY_INLINE Ints Add(Ints sum, Words w, Ints x) {
    GRAFT_UNROLL
    for (int byte = 0; byte < kStepCodes; ++byte) {
      const Ints factor = hn::ShiftRight<24>(hn::BitCast(
          kI, hn::ShiftLeftSame(hn::BitCast(kU, x), 24 - 8 * byte)));
      sum = hn::Add(sum, hn::Mul(hn::BitCast(kI, ByteOf(w, byte)), factor));
    }
    return sum;
  }
  static HWY_INLINE Ints Total(Ints sum) { return sum; }
#endif
};

#if HWY_TARGET == HWY_AVX3
// Highway's target for VNNI would compile every kernel once more.
struct VnniDot {
  static constexpr bool kSumsInHalves = false;

  static HWY_INLINE Ints Add(Ints sum, Words w, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(w.raw), "v"(x.raw));
    return sum;
  }
  static HWY_INLINE Ints Total(Ints sum) { return sum; }
};
#endif

// Calls `visit` with the fastest kind of Dot.
template <int kByteBits, class Visit>
HWY_INLINE void VisitDot(const Visit& visit) {
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) return visit(VnniDot());
#endif
  visit(Dot<kByteBits <= 4 ? 4 : kByteBits <= 7 ? 7 : 8>());
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

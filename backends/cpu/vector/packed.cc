#include "graft/backends/cpu/vector/packed.h"

#include <cmath>

#include "graft/backends/cpu/vector/targets.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graft/backends/cpu/vector/packed.cc"
#include <hwy/foreach_target.h>
// Only after that.
#include "graft/backends/cpu/vector/codes.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the vectors'
// attributes.

constexpr int kHalfChunk = kChunkCodes / 2;
// How far a stream is fetched before it is read.
constexpr int64_t kAheadBytes = 2048;
// Rows of a block of MultiplyBytes, which has two vectors of sums for each.
constexpr int kByteRows = kN == kLanes ? kHighestBlock : 4;

// Two vectors of a pair of panels, which a pass over the depth works on.
struct Columns {
  PackedPanel of[2];
  float* to[2];
};

template <class Visit>
HWY_INLINE void ForEachPass(const PanelPair& panels, float* to, int64_t apart,
                            const Visit& visit) {
  for (int first = 0; first < 2 * kPanelRows; first += 2 * kN) {
    Columns columns;
    for (const int j : {0, 1}) {
      const int panel = (first + j * kN) / kPanelRows;
      const int64_t lane = (first + j * kN) % kPanelRows;
      columns.of[j] = {panels[panel].codes + lane * kStepCodes,
                       panels[panel].scales + lane,
                       panels[panel].offsets + lane};
      columns.to[j] = to + panel * apart + lane;
    }
    visit(columns);
  }
}

template <int64_t kBytes>
HWY_INLINE void FetchAhead(const uint8_t* chunk) {
  GRAFT_UNROLL
  for (int64_t byte = 0; byte < kBytes; byte += kLineBytes)
    __builtin_prefetch(chunk + kAheadBytes + byte, 0, 2);
}

template <int64_t kBytes>
HWY_INLINE void FetchAhead(const Columns& columns, int64_t chunk) {
  FetchAhead<kBytes>(columns.of[0].codes + chunk * kBytes);
  if (kN == kPanelRows)
    FetchAhead<kBytes>(columns.of[1].codes + chunk * kBytes);
}

// Calls `add(chunk, step)` for all steps, `fold()` at least after each chunk,
// and `close(group)` at the end of each group.
template <class Add, class Fold, class Close>
HWY_INLINE void Walk(const PackedLayout& layout, const Add& add,
                     const Fold& fold, const Close& close) {
  const bool halves = layout.group == kHalfChunk;
  const int64_t each = std::max<int64_t>(layout.group / kChunkCodes, 1);
  const int64_t chunks = layout.chunks;
  for (int64_t chunk = 0, group = 0; chunk < chunks; close(group++)) {
    const int64_t end = std::min(chunk + each, chunks);
    do {
      GRAFT_UNROLL
      for (int step = 0; step < kChunkSteps / 2; ++step) add(chunk, step);
      if (halves) {
        fold();
        close(group++);
      }
      GRAFT_UNROLL
      for (int step = kChunkSteps / 2; step < kChunkSteps; ++step)
        add(chunk, step);
      fold();
    } while (++chunk < end);
  }
}

template <class Codes>
HWY_NOINLINE void DotFloats(const PackedLayout& layout, const Codes codes,
                            const Columns columns, const PreparedRows& rows) {
  const float* x = rows.values.data;
  const float* group_sums = rows.sums.data;
  V totals[2] = {All(0), All(0)};
  V sums[2][kStepCodes];
  GRAFT_UNROLL
  for (int i = 0; i < 2 * kStepCodes; ++i) sums[i % 2][i / 2] = All(0);
  const auto add = [&](int64_t chunk, int step) GRAFT_LAMBDA {
    if (step == 0) FetchAhead<Codes::kChunkBytes>(columns, chunk);
    GRAFT_UNROLL
    for (int i = 0; i < 2 * kStepCodes; ++i) {
      const int byte = i / 2;
      sums[i % 2][byte] = hn::MulAdd(
          codes.Value(columns.of[i % 2].codes + chunk * Codes::kChunkBytes,
                      step, byte),
          All(x[(chunk * kChunkSteps + step) * kStepCodes + byte]),
          sums[i % 2][byte]);
    }
  };
  const auto close = [&](int64_t group) GRAFT_LAMBDA {
    GRAFT_UNROLL
    for (int j = 0; j < 2; ++j) {
      const V sum = hn::Add(hn::Add(sums[j][0], sums[j][1]),
                            hn::Add(sums[j][2], sums[j][3]));
      const PackedPanel& panel = columns.of[j];
      totals[j] =
          hn::Add(totals[j],
                  hn::MulAdd(sum, Load(panel.scales + group * kPanelRows),
                             hn::Mul(Load(panel.offsets + group * kPanelRows),
                                     All(group_sums[2 * group]))));
      GRAFT_UNROLL
      for (V& part : sums[j]) part = All(0);
    }
  };
  Walk(layout, add, [] {}, close);
  for (const int j : {0, 1}) Store(totals[j], columns.to[j]);
}

// Unless it `fetches` ahead, the codes are in the cache.
template <int kRows, class Dot, class Codes>
HWY_NOINLINE void DotBytes(const PackedLayout& layout, const Codes codes,
                           const Columns columns, const PreparedRows rows,
                           int64_t pitch, bool fetches) {
  constexpr int kSums = 2 * kRows;
  // Unless they are sums of halves, `parts` need no second set of registers.
  constexpr bool kFolds = Dot::kSumsInHalves;
  V totals[kSums];
  Ints parts[kSums];
  Ints sums[kSums];
  GRAFT_UNROLL
  for (int i = 0; i < kSums; ++i) {
    totals[i] = All(0);
    parts[i] = sums[i] = hn::Zero(kI);
  }
  const auto add = [&](int64_t chunk, int step) GRAFT_LAMBDA {
    if (step == 0 && (kRows == 1 || fetches))
      FetchAhead<Codes::kChunkBytes>(columns, chunk);
    const int64_t first = chunk * Codes::kChunkBytes;
    const Words w[2] = {codes.Bytes(columns.of[0].codes + first, step),
                        codes.Bytes(columns.of[1].codes + first, step)};
    GRAFT_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const float* x = rows.values[i / 2] + chunk * kChunkSteps + step;
      parts[i] = Dot::Add(parts[i], w[i % 2],
                          StepOf(reinterpret_cast<const int8_t*>(x)));
    }
  };
  const auto fold = [&]() GRAFT_LAMBDA {
    GRAFT_UNROLL
    for (int i = 0; i < (kFolds ? kSums : 0); ++i) {
      sums[i] = hn::Add(sums[i], Dot::Total(parts[i]));
      parts[i] = hn::Zero(kI);
    }
  };
  const auto close = [&](int64_t group) GRAFT_LAMBDA {
    GRAFT_UNROLL
    for (int i = 0; i < kSums; ++i) {
      Ints& sum = kFolds ? sums[i] : parts[i];
      const PackedPanel& panel = columns.of[i % 2];
      const float* own = rows.sums[i / 2] + 2 * group;
      const V offsets = Load(panel.offsets + group * kPanelRows);
      const V scales =
          hn::Mul(Load(panel.scales + group * kPanelRows), All(own[1]));
      totals[i] = hn::MulAdd(hn::ConvertTo(kD, sum), scales,
                             hn::MulAdd(offsets, All(own[0]), totals[i]));
      sum = hn::Zero(kI);
    }
  };
  if (!rows.exact) {
    Walk(layout, add, fold, close);
  } else {
    for (int64_t chunk = 0; chunk < layout.chunks; ++chunk, fold()) {
      GRAFT_UNROLL
      for (int step = 0; step < kChunkSteps; ++step) add(chunk, step);
    }
    GRAFT_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const Ints offsets =
          hn::Mul(hn::ConvertTo(kI, Load(columns.of[i % 2].offsets)),
                  hn::Set(kI, static_cast<int32_t>(rows.sums[i / 2][0])));
      totals[i] =
          hn::BitCast(kD, hn::Add(kFolds ? sums[i] : parts[i], offsets));
    }
  }
  GRAFT_UNROLL
  for (int i = 0; i < kSums; ++i)
    Store(totals[i], columns.to[i % 2] + i / 2 * pitch);
}

// NOLINTEND(modernize-avoid-c-arrays)

// The codes of a panel that AsBytes gave.
template <int kByteBits>
void MultiplyUnpacked(const PackedLayout& layout, const PanelPair& panels,
                      const PreparedRows& x, Matrix to) {
  const Codes<8> codes(Codebook::kInteger);
  VisitDot<kByteBits>([&]<class Dot>(Dot) HWY_ATTR {
    for (int row = 0; row < x.count;) {
      const bool whole = x.count - row >= kByteRows - 1;
      const PreparedRows rows{x.values.From(row), x.sums.From(row), 0, x.exact};
      ForEachPass(panels, to[row], kPanelRows, [&](const Columns& at) HWY_ATTR {
        (whole ? DotBytes<kByteRows, Dot, Codes<8>>
               : DotBytes<2, Dot, Codes<8>>)(layout, codes, at, rows, to.pitch,
                                             row == 0 && layout.bits == 8);
      });
      row += whole ? kByteRows : 2;
    }
  });
}

// Calls `visit(i, numbers)` for each vector of an input, spread over the
// groups.
template <class Visit>
HWY_INLINE void ForEachVector(const GroupNumbers::Input& input, int64_t groups,
                              const Visit& visit) {
  if (input.data == nullptr) return;
  const auto read = [&]<class S>(S) GRAFT_LAMBDA {
    const auto* data = static_cast<const S*>(input.data);
    for (int64_t group = 0, at = 0; group < groups; ++at) {
      const int64_t end = at + 1 == input.count ? groups : group + input.groups;
      const S* numbers = data + at * kPanelRows;
      __builtin_prefetch(numbers + input.count * kPanelRows, 0, 2);
      for (; group < end; ++group) {
        for (int lane = 0; lane < kPanelRows; lane += kN)
          visit(group * kPanelRows + lane, Load(numbers + lane));
      }
    }
  };
  input.dtype == DType::kU8 ? read(uint8_t{}) : VisitRowType(input.dtype, read);
}

}  // namespace

void FindFactors(const PackedLayout& layout, const GroupNumbers& numbers,
                 float* scales, float* offsets, float* spare) {
  using enum GroupInput;
  const int64_t size = layout.groups * kPanelRows;
  const auto input = [&](GroupInput which) -> const GroupNumbers::Input& {
    return numbers.inputs[static_cast<size_t>(which)];
  };
  const auto multiply = [&](GroupInput inner, GroupInput outer,
                            float* to) GRAFT_LAMBDA {
    if (input(inner).data == nullptr) std::fill_n(to, size, 1);
    ForEachVector(input(inner), layout.groups,
                  [&](int64_t i, V x) GRAFT_LAMBDA { Store(x, to + i); });
    ForEachVector(input(outer), layout.groups,
                  [&](int64_t i, V x) GRAFT_LAMBDA {
                    Store(hn::Mul(Load(to + i), x), to + i);
                  });
  };
  multiply(kScales, kOuterScales, scales);
  const ByteScale bytes = ByteScaleOf(layout.codebook);
  const V first = All(-bytes.bias - numbers.zero);
  const auto shift = [&](int64_t i, V zeros) GRAFT_LAMBDA {
    const V scale = Load(scales + i);
    Store(hn::Mul(hn::Sub(first, zeros), scale), offsets + i);
    if (bytes.unit != 1) Store(hn::Mul(scale, All(bytes.unit)), scales + i);
  };
  ForEachVector(input(kZeros), layout.groups, shift);
  for (int64_t i = 0; i < size && input(kZeros).data == nullptr; i += kN)
    shift(i, All(0));
  if (input(kMinima).data == nullptr) return;
  multiply(kMinima, kOuterMinima, spare);
  for (int64_t i = 0; i < size; i += kN)
    Store(hn::Sub(Load(offsets + i), Load(spare + i)), offsets + i);
}

void SumGroups(const PackedLayout& layout, const float* x, float* sums) {
  for (int64_t group = 0; group < layout.groups; ++group) {
    const int64_t end = std::min((group + 1) * layout.group, layout.depth());
    V sum = All(0);
    for (int64_t k = group * layout.group; k < end; k += kN)
      sum = hn::Add(sum, Load(x + k));
    sums[2 * group] = SumOf(sum);
  }
}

void NarrowRow(const PackedLayout& layout, bool exact, const float* x,
               int8_t* bytes, float* sums) {
  constexpr float kLargest = 127;
  // Its reciprocal times kLargest is finite. Smaller groups become zeros.
  constexpr float kLeastSize = 0x1p-120F;
  for (int64_t group = 0; group < layout.groups; ++group) {
    const int64_t first = group * layout.group;
    const int64_t end = std::min(first + layout.group, layout.depth());
    // As integers, magnitudes keep their order, and NaN is the greatest.
    Ints most = hn::Zero(kI);
    for (int64_t k = first; k < end; k += kN)
      most = hn::Max(most, hn::BitCast(kI, hn::Abs(Load(x + k))));
    const float size =
        exact ? kLargest
              : std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI, most)));
    const V factor = All(size >= kLeastSize ? kLargest / size : 0);
    V sum = All(0);
    for (int64_t k = first; k < end; k += kN) {
      V rounded = hn::Round(hn::Mul(Load(x + k), factor));
      rounded = hn::IfThenElseZero(hn::Eq(rounded, rounded), rounded);
      sum = hn::Add(sum, rounded);
      hn::StoreU(hn::DemoteTo(Like<int8_t>(), hn::ConvertTo(kI, rounded)),
                 Like<int8_t>(), bytes + k);
    }
    sums[2 * group + 1] = size / kLargest;
    sums[2 * group] = SumOf(sum) * sums[2 * group + 1];
  }
}

void StreamFloats(const PackedLayout& layout, const PanelPair& panels,
                  const PreparedRows& x, float* to, int64_t apart) {
  VisitCodes(layout, [&](auto codes) HWY_ATTR {
    ForEachPass(panels, to, apart, [&](const Columns& at) HWY_ATTR {
      DotFloats(layout, codes, at, x);
    });
  });
}

void StreamBytes(const PackedLayout& layout, const PanelPair& panels,
                 const PreparedRows& x, float* to, int64_t apart) {
  VisitCodes(layout, [&]<class Codes>(Codes codes) HWY_ATTR {
    if constexpr (Codes::kAreIntegers) {
      VisitDot<Codes::kByteBits>([&]<class Dot>(Dot) HWY_ATTR {
        ForEachPass(panels, to, apart, [&](const Columns& at) HWY_ATTR {
          DotBytes<1, Dot>(layout, codes, at, x, 0, true);
        });
      });
    }
  });
}

const uint8_t* AsBytes(const PackedLayout& layout, const uint8_t* codes,
                       uint8_t* room) {
  if (layout.bits == 8) return codes;
  VisitCodes(layout, [&]<class Codes>(Codes reader) HWY_ATTR {
    auto* to = reinterpret_cast<uint32_t*>(room);
    const uint8_t* end = codes + layout.panel_bytes();
    for (const uint8_t* chunk = codes; chunk < end;
         chunk += Codes::kChunkBytes, to += int64_t{kChunkSteps} * kPanelRows) {
      FetchAhead<Codes::kChunkBytes>(chunk);
      for (int64_t lane = 0; lane < kPanelRows; lane += kN) {
        GRAFT_UNROLL
        for (int step = 0; step < kChunkSteps; ++step) {
          hn::StoreU(reader.Bytes(chunk + lane * kStepCodes, step), kU,
                     to + int64_t{step} * kPanelRows + lane);
        }
      }
    }
  });
  return room;
}

void MultiplyBytes(const PackedLayout& layout, const PanelPair& panels,
                   const PreparedRows& x, Matrix to) {
  const int bits = layout.codebook == Codebook::kInteger ? layout.bits
                   : layout.codebook == Codebook::kE2M1  ? 5
                                                         : 8;
  (bits <= 4   ? MultiplyUnpacked<4>
   : bits <= 7 ? MultiplyUnpacked<7>
               : MultiplyUnpacked<8>)(layout, panels, x, to);
}

void AsFloats(const PackedLayout& layout, const PackedPanel& panel,
              int64_t first_chunk, int64_t chunks, float* to) {
  VisitCodes(layout, [&]<class Codes>(Codes codes) HWY_ATTR {
    for (int64_t i = 0; i < chunks; ++i) {
      const uint8_t* chunk =
          panel.codes + (first_chunk + i) * Codes::kChunkBytes;
      FetchAhead<Codes::kChunkBytes>(chunk);
      const int64_t group = (first_chunk + i) * kChunkCodes / layout.group;
      const int64_t second = group + (layout.group == kHalfChunk ? 1 : 0);
      for (int64_t lane = 0; lane < kPanelRows; lane += kN) {
        float* target = to + i * kChunkCodes * kPanelPitch + lane;
        GRAFT_UNROLL
        for (int k = 0; k < kChunkCodes; ++k) {
          const int64_t at =
              (k < kHalfChunk ? group : second) * kPanelRows + lane;
          Store(hn::MulAdd(codes.Value(chunk + lane * kStepCodes,
                                       k / kStepCodes, k % kStepCodes),
                           Load(panel.scales + at), Load(panel.offsets + at)),
                target + int64_t{k} * kPanelPitch);
        }
      }
    }
  });
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

HWY_EXPORT(FindFactors);
HWY_EXPORT(SumGroups);
HWY_EXPORT(NarrowRow);
HWY_EXPORT(StreamFloats);
HWY_EXPORT(StreamBytes);
HWY_EXPORT(AsBytes);
HWY_EXPORT(MultiplyBytes);
HWY_EXPORT(AsFloats);

void FindFactors(const PackedLayout& layout, const GroupNumbers& numbers,
                 float* scales, float* offsets, float* spare) {
  HWY_DYNAMIC_DISPATCH(FindFactors)(layout, numbers, scales, offsets, spare);
}

void SumGroups(const PackedLayout& layout, const float* x, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumGroups)(layout, x, sums);
}

void NarrowRow(const PackedLayout& layout, bool exact, const float* x,
               int8_t* bytes, float* sums) {
  HWY_DYNAMIC_DISPATCH(NarrowRow)(layout, exact, x, bytes, sums);
}

void StreamFloats(const PackedLayout& layout, const PanelPair& panels,
                  const PreparedRows& x, float* to, int64_t apart) {
  HWY_DYNAMIC_DISPATCH(StreamFloats)(layout, panels, x, to, apart);
}

void StreamBytes(const PackedLayout& layout, const PanelPair& panels,
                 const PreparedRows& x, float* to, int64_t apart) {
  HWY_DYNAMIC_DISPATCH(StreamBytes)(layout, panels, x, to, apart);
}

const uint8_t* AsBytes(const PackedLayout& layout, const uint8_t* codes,
                       uint8_t* room) {
  return HWY_DYNAMIC_DISPATCH(AsBytes)(layout, codes, room);
}

void MultiplyBytes(const PackedLayout& layout, const PanelPair& panels,
                   const PreparedRows& x, Matrix to) {
  HWY_DYNAMIC_DISPATCH(MultiplyBytes)(layout, panels, x, to);
}

void AsFloats(const PackedLayout& layout, const PackedPanel& panel,
              int64_t first_chunk, int64_t chunks, float* to) {
  HWY_DYNAMIC_DISPATCH(AsFloats)(layout, panel, first_chunk, chunks, to);
}

}  // namespace graft::cpu
#endif

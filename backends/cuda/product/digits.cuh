// Packed weights times one row or two, as integers. Codes become bytes in fewer
// steps than halves, and a product of bytes goes twice as deep.
//
// Each block of a row is put in fixed point, with 21 bits for its largest
// element, and cut into three signed digits of base 256. Those take the columns
// of the product that further rows would.
#pragma once

#include "graft/backends/cuda/product/panels.cuh"

namespace graft::cuda {

// A block of a staged row has a record, in which its digits replace it: for
// each chunk the low, the middle and the high ones, and then two Weights.
template <class Config>
class DigitRecord {
  using Element = typename Config::Element;
  static constexpr int kBlock = Slab<Config>::kBlock;
  static_assert(3 * kBlock + 16 <= Config::kRecordBytes);

 public:
  static constexpr int kRun = 8;
  using Run = Chunk<Element, kRun>;

  // What the sum of two neighbouring digits' products counts, and the sum of
  // the block. The second, for the high digit, has no sum.
  struct alignas(8) Weight {
    float unit;
    float total;
  };

  // That of the element at `depth`.
  DigitRecord(const char* row, unsigned depth)
      : at_(const_cast<char*>(row) + depth / kBlock * Config::kRecordBytes),
        within_(depth % kBlock) {}

  Run elements() const {
    return Run(reinterpret_cast<const Element*>(at_) + within_);
  }
  uint2& digits(unsigned digit, unsigned chunk = 0) const {
    return *reinterpret_cast<uint2*>(
        at_ + ((within_ / kChunkDepth + chunk) * 3 + digit) * kChunkDepth +
        within_ % kChunkDepth);
  }
  Weight& weight(unsigned which) const {
    return reinterpret_cast<Weight*>(at_ + 3 * kBlock)[which];
  }

  // The whole warp calls it, with neighbouring runs in neighbouring lanes.
  void Write(const Run& run, bool own) const {
    // Added to a float, this leaves an integer in the low three bytes, offset
    // by 128, 128 and 64.
    constexpr unsigned kRounder = 0x4b408080;
    constexpr int kLanes = kBlock / kRun;
    float most = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) most = MaxOrNan(most, fabsf(Widen(run[i])));
    most = AcrossLanes<kLanes>(most, MaxOrNan);
    const unsigned power = max(__float_as_uint(most) & 0x7f800000, 22U << 23);
    const float gain = __uint_as_float((274U << 23) - power);
    unsigned fixed[kRun];
    unsigned total = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      fixed[i] =
          __float_as_uint(fmaf(Widen(run[i]), gain, __uint_as_float(kRounder)));
      total += fixed[i] - kRounder;
    }
    total = SumAcrossLanes<kLanes>(total);
    if (!own) return;
    const uint3 first = Transposed(fixed);
    const uint3 second = Transposed(fixed + 4);
    digits(0) = {first.x, second.x};
    digits(1) = {first.y, second.y};
    digits(2) = {first.z, second.z};
    if (within_ > 0) return;
    // NaN, unless the whole block is finite.
    const float unit = __uint_as_float(power - (20U << 23)) + (most - most);
    weight(0) = {unit, unit * static_cast<int>(total)};
    weight(1) = {unit * 65536, 0};
  }

 private:
  static float MaxOrNan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  // Each digit of four numbers, without its offset.
  static uint3 Transposed(const unsigned* fixed) {
    constexpr unsigned kSigns = 0x80808080;
    const unsigned first = Permute(fixed[0], fixed[1], 0x5140);
    const unsigned second = Permute(fixed[2], fixed[3], 0x5140);
    const unsigned high = Permute(Permute(fixed[0], fixed[1], 0x62),
                                  Permute(fixed[2], fixed[3], 0x62), 0x5410);
    return {Permute(first, second, 0x5410) ^ kSigns,
            Permute(first, second, 0x7632) ^ kSigns,
            (high + 0x40404040) ^ kSigns};
  }

  char* at_;
  unsigned within_;
};

// One warp's sums for a tile. A row has four columns of a product, of which the
// last is idle, and so two lanes of each four.
template <class Config>
class DigitSums : public StagedSums {
  using Stage = PanelStage<Config>;
  using Packed = Slab<Config>;
  using Record = DigitRecord<Config>;
  static_assert(Config::kRows <= 2 && Packed::kBlock >= kChunkDepth);

 public:
  // A warp converts the blocks that it alone will read.
  template <class Rows>
  static void Prepare(Rows rows) {
    constexpr int kRound = 32 * Record::kRun;
    constexpr int kRounds =
        (kTileParts<Config> * Config::kWarpDepth + kRound - 1) / kRound;
    const auto depth_of = [](int round) {
      const unsigned own = round * kRound + threadIdx.x % 32 * Record::kRun;
      return WarpDepth<Config>(own / Config::kWarpDepth) +
             own % Config::kWarpDepth;
    };
    typename Record::Run runs[Config::kRows * kRounds] = {};
#pragma unroll
    for (int i = 0; i < Config::kRows * kRounds; ++i) {
      const unsigned depth = depth_of(i % kRounds);
      if (depth < Config::kDepth)
        runs[i] = Record(rows(i / kRounds), depth).elements();
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Config::kRows * kRounds; ++i) {
      const unsigned depth = depth_of(i % kRounds);
      Record(rows(i / kRounds), depth)
          .Write(runs[i], depth - depth % Packed::kBlock < Config::kDepth);
    }
    __syncwarp();
  }

  template <class Rows>
  void Add(const char* stage, Rows rows, int part, Pieces) {
    const unsigned lane = threadIdx.x % 32;
    const auto row = [&](int wanted) {
      return rows(min(wanted, Config::kRows - 1));
    };
    Stage::EachBlock(part, [&](unsigned in_slab, unsigned first) {
      const Record given(row(lane / 16), first + lane % 4 * Record::kRun);
      unsigned products[Stage::kPanels][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < Packed::kBlock / kChunkDepth; ++chunk) {
        const uint2 digits = given.digits(min(lane / 4 % 4, 2U), chunk);
#pragma unroll
        for (int panel = 0; panel < Stage::kPanels; ++panel)
          MultiplyAddBytes(products[panel],
                           Packed::Bytes(stage + panel * Packed::kBytes,
                                         in_slab + chunk * kChunkDepth),
                           digits);
      }
      const auto weight = Record(row(lane % 4 / 2), first).weight(lane % 2);
      const unsigned base = lane % 2 == 0 ? 256 : 0;
#pragma unroll
      for (int panel = 0; panel < Stage::kPanels; ++panel) {
        const auto factors =
            Packed::FactorsAt(stage + panel * Packed::kBytes, in_slab);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int product =
              products[panel][2 * i] + base * products[panel][2 * i + 1];
          sums_[panel][i] += factors.scale[i] * (weight.unit * product);
          sums_[panel][i] += factors.offset[i] * weight.total;
        }
      }
    });
  }

  void Store(float (&to)[Config::kRows][Config::kTileColumns]) const {
    const int row = threadIdx.x % 4 / 2;
#pragma unroll
    for (int i = 0; i < 2 * Stage::kPanels; ++i) {
      const float sum = SumAcrossLanes<2>(sums_[i / 2][i % 2]);
      if (threadIdx.x % 2 == 0 && row < Config::kRows)
        to[row][i / 2 * kPanelColumns + Packed::Column(i % 2)] = sum;
    }
  }

 private:
  float sums_[Stage::kPanels][2] = {};
};

template <class Config>
void ProjectDigits(const InstructionParams& p) {
  Project<Config, PanelStage<Config>, DigitSums<Config>>(p);
}

}  // namespace graft::cuda

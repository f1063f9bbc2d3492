// Products of numbers that are each a sum of `kTerms` bf16 terms. Features and
// their sums need the range of f32, which f16 lacks; two terms give more than
// the precision of f16, and three that of f32.
#pragma once

#include "graft/backends/cuda/linear/job.cuh"
#include "graft/backends/cuda/tile/fragment.cuh"
#include "graft/backends/cuda/tile/row_tile.cuh"

namespace graft::cuda {

// Rounds two numbers to a term, and leaves what remains of them.
inline unsigned TakeTerm(float& low, float& high) {
  const unsigned pair = PackPair<BFloat16>(low, high);
  low -= __uint_as_float(pair << 16);
  high -= __uint_as_float(pair & 0xffff0000);
  return pair;
}

// Four pairs of numbers.
template <int kTerms>
struct Terms {
  static Terms Of(float (&x)[8]) {
    Terms terms;
#pragma unroll
    for (uint4& term : terms.at)
      term = {TakeTerm(x[0], x[1]), TakeTerm(x[2], x[3]), TakeTerm(x[4], x[5]),
              TakeTerm(x[6], x[7])};
    return terms;
  }

  uint4 at[kTerms];
};

// Adds a[16x16] * b[16x16] to two groups of columns, smallest terms first.
template <int kTerms, int kUsed>
void MultiplyTerms(float* first, float* second, const Terms<kUsed>& a,
                   const Terms<kTerms>& b) {
#pragma unroll
  for (int order = kTerms - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i <= order && i < kUsed; ++i) {
      const uint4& right = b.at[order - i];
      MultiplyAdd<BFloat16>(first, a.at[i], right.x, right.y);
      MultiplyAdd<BFloat16>(second, a.at[i], right.z, right.w);
    }
  }
}

// A chunk's rows of `kWidth` numbers in shared memory: a tile for each term.
template <int kTerms, int kWidth>
struct TermTiles {
  using Rows = RowTile<BFloat16, kWidth, kWidth, 16>;
  static constexpr int kTermBytes = kLinearChunk * Rows::kPitch;
  static constexpr int kBytes = kTerms * kTermBytes;

  // The rows run along a right factor's columns, or a left factor's rows.
  Terms<kTerms> AsColumns(int row, int column) const {
    return Read(Rows::Across(data, row, 2 * column), LoadMatrices);
  }
  Terms<kTerms> AsRows(int row, int column) const {
    return Read(Rows::Down(data, row, 2 * column), LoadMatrices);
  }
  // The rows are what a right factor, or a left one, sums over.
  Terms<kTerms> AsRightDepth(int row, int column) const {
    return Read(Rows::Down(data, row, 2 * column), LoadMatricesTransposed);
  }
  Terms<kTerms> AsLeftDepth(int row, int column) const {
    return Read(Rows::Across(data, row, 2 * column), LoadMatricesTransposed);
  }

  template <class Load>
  static Terms<kTerms> Read(unsigned first, Load load) {
    Terms<kTerms> terms;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) terms.at[i] = load(first + i * kTermBytes);
    return terms;
  }

  // The whole block rewrites `raw`, as features or as it is. Rows from `end` on
  // and columns from `kUsedWidth` on become zero.
  template <class T, int kThreads, int kUsedWidth, bool kFeatures>
  void Fill(const char* raw, int end) const {
#pragma unroll
    for (unsigned start = 0; start < kLinearChunk * kWidth / 8;
         start += kThreads) {
      const int row = (start + threadIdx.x % kThreads) / (kWidth / 8);
      const int column = (start + threadIdx.x % kThreads) % (kWidth / 8) * 8;
      const Terms<kTerms> terms =
          Convert<T, kUsedWidth, kFeatures>(raw, row, column);
#pragma unroll
      for (int i = 0; i < kTerms; ++i) {
        auto* to = reinterpret_cast<uint4*>(data + i * kTermBytes +
                                            Rows::Offset(row, 2 * column));
        *to = row < end ? terms.at[i] : uint4{};
      }
    }
  }

  template <class T, int kUsedWidth, bool kFeatures>
  static Terms<kTerms> Convert(const char* raw, int row, int column) {
    struct Sixteen {
      T at[16 / sizeof(T)];
    };
    const auto read = [&](int first) {
      return *reinterpret_cast<const uint4*>(
          raw + RowTile<T, kWidth, kWidth, 16>::Offset(row, first * sizeof(T)));
    };

    float x[8];
#pragma unroll
    for (int i = 0; i < 8; i += 16 / sizeof(T)) {
      const auto part = __builtin_bit_cast(Sixteen, read(column + i));
#pragma unroll
      for (int j = 0; j < 16 / sizeof(T); ++j) {
        const float value = ToFloat(part.at[j]);
        x[i + j] = !kFeatures                    ? value
                   : column + i + j < kUsedWidth ? FeatureMap(value)
                                                 : 0;
      }
    }
    return kSame<T, BFloat16> && !kFeatures ? Terms<kTerms>{{read(column)}}
                                            : Terms<kTerms>::Of(x);
  }

  char* data;
};

// A warp's part of the sums over earlier keys, as [channel, feature]. So
// transposed, they are a product's left factor just as they lie in registers.
template <int kTerms, int kChannels, int kFeatures>
struct RunningSums {
  using Answers = Fragment<kChannels, kLinearChunk>;
  static constexpr int kSlabs = kChannels / 16;
  static constexpr int kTokenSlices = kLinearChunk / 16;

  // Adds the sums times the queries' features from `first` on.
  template <class Tiles>
  void Answer(const Tiles& queries, int first, Answers& answers) const {
#pragma unroll
    for (int slice = 0; slice < kFeatures / 16; ++slice) {
      Terms<kTerms> left[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float x[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          x[i] = sums.at[2 * slice + i / 4][4 * slab + i % 4];
        left[slab] = Terms<kTerms>::Of(x);
      }
#pragma unroll
      for (int tokens = 0; tokens < kTokenSlices; ++tokens) {
        const Terms<kTerms> right =
            queries.AsColumns(16 * tokens, first + 16 * slice);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          MultiplyTerms(answers.Tile(slab, 2 * tokens),
                        answers.Tile(slab, 2 * tokens + 1), left[slab], right);
      }
    }
  }

  // Tensor cores round their sums towards zero, which over many chunks would
  // show in more than one term. A chunk's part then starts from zero.
  template <class Values, class Tiles>
  void Add(const Values (&values)[kSlabs][kTokenSlices], const Tiles& keys,
           int first) {
#pragma unroll
    for (int slice = 0; slice < kFeatures / 16; ++slice) {
      Fragment<kChannels, 16> part;
      const auto to = [&](int slab, int group) {
        return kTerms == 1 ? sums.Tile(slab, 2 * slice + group)
                           : part.Tile(slab, group);
      };
#pragma unroll
      for (int tokens = 0; tokens < kTokenSlices; ++tokens) {
        const Terms<kTerms> right =
            keys.AsRightDepth(16 * tokens, first + 16 * slice);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          MultiplyTerms(to(slab, 0), to(slab, 1), values[slab][tokens], right);
      }
      if constexpr (kTerms > 1)
        part.ForEach([&](float x, int group, int place) {
          sums.at[2 * slice + group][place] += x;
        });
    }
  }

  // Calls `visit(sum, channel, feature)` on this lane's elements.
  template <class Visit>
  void ForEach(Visit visit) {
    sums.ForEach([&](float& sum, int group, int place) {
      visit(sum, RowInWarp(place / 2), KeyInTile(group, place % 2));
    });
  }

  Fragment<kChannels, kFeatures> sums;
};

}  // namespace graft::cuda

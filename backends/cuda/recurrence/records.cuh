// Works out each chunk's ChunkRecord, on one warp. With
//   P(X)[i, j] = the sum over c of X[i, c] K[j, c] exp(G[i, c] - G[j, c]),
// its triangles are scale * P(Q) and (I + diag(beta) P(K) below the
// diagonal)^-1 diag(beta).
#pragma once

#include "graft/backends/cuda/recurrence/launch.h"
#include "graft/backends/cuda/tile/fragment.cuh"

namespace graft::cuda {

template <class Config>
inline constexpr ChunkRecord kRecord{Config::kFeatures, Config::kErases,
                                     Config::kByChannel};

// A chunk's tokens are four blocks of eight.
inline constexpr int kTokenBlocks = kRecurrenceChunk / 8;
constexpr int BlockPair(int row, int column) {
  return row * (row + 1) / 2 + column;
}
inline constexpr int kBlockPairs = BlockPair(kTokenBlocks, 0);

// A lane has eight channels of one row of each block. Products pair the
// channels of their two sides alike, so any order of them will do.
template <class Config>
class ChunkRecorder {
 public:
  ChunkRecorder(const ChunkLaunch& launch, Int64 record)
      : p_(launch.params),
        batch_(record / p_.heads / launch.chunks),
        head_(record % p_.heads),
        first_(record / p_.heads % launch.chunks * kRecurrenceChunk),
        record_(launch.records + record * kLayout.bytes()) {}

  // `square` is this warp's own shared memory.
  template <class Square>
  void Run(Square& square) {
    const int lane = threadIdx.x % 32;
    const bool live = lane < p_.tokens - first_;
    const float beta =
        Config::kErases && live
            ? p_.beta.As(Config::kBetaFormat, batch_, head_, first_ + lane)
            : 0;
    const float decay = Config::kByChannel ? 0 : LogDecay(lane, 0);
#pragma unroll(Config::kByChannel ? 1 : 4)
    for (int d = 8 * QuadLane(); d < Config::kFeatures; d += 32) AddChannels(d);
    if constexpr (!Config::kByChannel) ApplyHeadDecay(decay);
    unsigned words[4 * kLayout.quads()] = {};
    ForPairs([&](int i, int j, float (&pair)[4], int number) {
      words[number] =
          Pack(j <= i ? pair[2] * p_.scale : 0, j < i ? pair[3] * p_.scale : 0);
    });
    if constexpr (Config::kErases) {
      Invert(square, beta);
      ForPairs([&](int i, int j, auto&, int number) {
        words[kBlockPairs + number] = Pack(square[i][j], square[i][j + 1]);
      });
    }
#pragma unroll
    for (int i = 0; i < kLayout.quads(); ++i) {
      reinterpret_cast<uint4*>(record_)[32 * i + lane] = {
          words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
  }

 private:
  using Element = typename Config::Element;
  using Rows = uint4[kTokenBlocks];
  using Eights = float[kTokenBlocks][8];
  static constexpr ChunkRecord kLayout = kRecord<Config>;
  // A state that decays by this much is gone, and sums of it stay exact enough
  // to subtract.
  static constexpr float kLeastDecay = -40;

  static unsigned Pack(float low, float high) {
    return PackPair<Element>(low, high);
  }
  float* factors() const {
    return reinterpret_cast<float*>(record_ + kLayout.factors());
  }

  // In base 2. NaN stays.
  float LogDecay(int token, int channel) const {
    if (!Config::kDecays) return 0;
    const int last = p_.tokens - first_ - 1;
    const float decay = p_.decay.As(Config::kDecayFormat, batch_, head_,
                                    first_ + min(token, last),
                                    min(channel, Config::kHeadDim - 1));
    if (token > last || channel >= Config::kHeadDim) return 0;
    return (decay < kLeastDecay ? kLeastDecay : decay) * kLog2E;
  }

  // Calls `visit(row, first of two columns, products, number of the pair)`.
  template <class Visit>
  void ForPairs(Visit visit) {
#pragma unroll
    for (int row = 0; row < kTokenBlocks; ++row) {
#pragma unroll
      for (int column = 0; column <= row; ++column) {
        visit(RowInWarp(row), KeyInTile(column, 0),
              products_[BlockPair(row, column)], BlockPair(row, column));
      }
    }
  }

  void LoadRows(const attention::Strided& x, int heads, int d, Rows& rows) {
    const Element* from =
        static_cast<const Element*>(x.data) + d +
        TokenOffset(x, batch_, p_.Serving(head_, heads), first_);
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const int token = RowInWarp(block);
      rows[block] =
          token < p_.tokens - first_ && d < Config::kHeadDim
              ? __ldca(reinterpret_cast<const uint4*>(from + token * x.token))
              : uint4{};
    }
  }

  // A block of keys above one of queries, times a block of keys.
  static void Multiply(float* sums, const uint4& k, const uint4& q,
                       const uint4& other) {
    MultiplyAdd<Element>(sums, {k.x, q.x, k.y, q.y}, other.x, other.y);
    MultiplyAdd<Element>(sums, {k.z, q.z, k.w, q.w}, other.z, other.w);
  }

  void AddChannels(int d) {
    Rows k;
    Rows q;
    LoadRows(p_.key, p_.key_heads, d, k);
    LoadRows(p_.query, p_.query_heads, d, q);
    if constexpr (Config::kByChannel) {
      AddDecayedChannels(d, k, q);
    } else {
#pragma unroll
      for (int row = 0; row < kTokenBlocks; ++row) {
#pragma unroll
        for (int column = 0; column <= row; ++column)
          Multiply(products_[BlockPair(row, column)], k[row], q[row],
                   k[column]);
      }
    }
  }

  void ApplyHeadDecay(float sum) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float before = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += before;
    }
    const auto of = [&](int token) {
      return __shfl_sync(kAllLanes, sum, token);
    };
    factors()[lane] = FastExp2(sum);
    factors()[kRecurrenceChunk + lane] = FastExp2(of(31) - sum);
    if (!Config::kDecays) return;
    ForPairs([&](int i, int j, float (&pair)[4], int) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float factor = FastExp2(of(i) - of(j + e));
        pair[e] *= factor;
        pair[2 + e] *= factor;
      }
    });
  }

  // `exponent(block, channel)` is in base 2.
  template <class Exponent>
  static void Decayed(Exponent exponent, const Rows& k, const Rows& q,
                      Rows& to_k, Rows& to_q) {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      float factors[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) factors[c] = FastExp2(exponent(block, c));
      const auto times = [&](const uint4& row) {
        const auto pair = [&](unsigned word, int c) {
          return Pack(__uint_as_float(word << 16) * factors[c],
                      __uint_as_float(word & 0xffff0000) * factors[c + 1]);
        };
        return uint4{pair(row.x, 0), pair(row.y, 2), pair(row.z, 4),
                     pair(row.w, 6)};
      };
      to_k[block] = times(k[block]);
      to_q[block] = times(q[block]);
    }
  }

  static float OfRow(float x, int row) {
    return __shfl_sync(kAllLanes, x, 4 * row + QuadLane());
  }

  void SumDecays(int d, Eights& sums) const {
#pragma unroll
    for (int i = 0; i < 8 * kTokenBlocks; ++i)
      sums[i / 8][i % 8] = LogDecay(RowInWarp(i / 8), d + i % 8);
#pragma unroll
    for (int i = 0; i < 8 * kTokenBlocks; ++i) {
      float& sum = sums[i / 8][i % 8];
#pragma unroll
      for (int rows = 1; rows < 8; rows *= 2) {
        const float before = __shfl_up_sync(kAllLanes, sum, 4 * rows);
        if (RowInWarp(0) >= rows) sum += before;
      }
      if (i >= 8) sum += OfRow(sums[i / 8 - 1][i % 8], 7);
    }
  }

  // Adds the products within each block for which `takes(row, column)` holds.
  template <class Takes>
  void AddWithinBlocks(const Rows& k, const Rows& q, Takes takes) {
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      float all[4] = {};
      Multiply(all, k[block], q[block], k[block]);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (takes(RowInWarp(0), KeyInTile(0, e % 2)))
          products_[BlockPair(block, block)][e] += all[e];
      }
    }
  }

  // exp(-G) alone would overflow. So the tokens are halved again and again, and
  // the pairs that a cut parts decay to the cut from both sides.
  void AddDecayedChannels(int d, const Rows& k, const Rows& q) {
    Eights sums;
    SumDecays(d, sums);
    Rows near_k;
    Rows near_q;
    AddWithinBlocks(k, q, [](int i, int j) { return i == j; });
#pragma unroll
    for (int half = 1; half < kRecurrenceChunk; half *= 2) {
      Decayed(
          [&](int block, int c) {
            const int cut = (8 * block & -2 * half) + half - 1;
            const float at_cut =
                half < 8 ? OfRow(sums[block][c],
                                 (RowInWarp(0) & -2 * half) + half - 1)
                         : OfRow(sums[cut / 8][c], 7);
            const float rise = sums[block][c] - at_cut;
            return (RowInWarp(block) & half) != 0 ? rise : -rise;
          },
          k, q, near_k, near_q);
      const auto parted = [&](int i, int j) {
        return i > j && (i ^ j) / half == 1;
      };
      if (half < 8) AddWithinBlocks(near_k, near_q, parted);
#pragma unroll
      for (int i = 0; i < kTokenBlocks * kTokenBlocks; ++i) {
        const int row = i / kTokenBlocks;
        const int column = i % kTokenBlocks;
        if (parted(8 * row, 8 * column))
          Multiply(products_[BlockPair(row, column)], near_k[row], near_q[row],
                   near_k[column]);
      }
    }
    StoreDecayedRows(d, sums, k, q);
  }

  void StoreDecayedRows(int d, const Eights& sums, const Rows& k,
                        const Rows& q) {
    const auto store = [&](int which, const Rows& rows) {
      auto* to = reinterpret_cast<Element*>(record_ + kLayout.rows(which)) + d;
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block)
        *reinterpret_cast<uint4*>(to + RowInWarp(block) * Config::kFeatures) =
            rows[block];
    };
    Rows keys;
    Rows queries;
    Decayed([&](int block, int c) { return sums[block][c]; }, k, q, keys,
            queries);
    store(0, queries);
    if (Config::kErases) store(2, keys);
    const float (&last)[8] = sums[kTokenBlocks - 1];
    Decayed(
        [&](int block, int c) { return OfRow(last[c], 7) - sums[block][c]; }, k,
        q, keys, queries);
    store(1, keys);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      if (RowInWarp(0) == 7) factors()[d + c] = FastExp2(last[c]);
    }
  }

  // By forward substitution in f32, a column on each lane.
  template <class Square>
  void Invert(Square& square, float beta) {
    const int lane = threadIdx.x % 32;
    ForPairs([&](int i, int j, float (&pair)[4], int) {
      const float own = __shfl_sync(kAllLanes, beta, i);
      *reinterpret_cast<float2*>(&square[i][j]) = {own * pair[0],
                                                   own * pair[1]};
    });
    __syncwarp();
    float column[kRecurrenceChunk];
#pragma unroll
    for (int i = 0; i < kRecurrenceChunk; ++i) {
      float sum = i == lane ? beta : 0;
#pragma unroll
      for (int j = 0; j < i; j += 4) {
        const float4 four = *reinterpret_cast<const float4*>(&square[i][j]);
        const float row[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if (j + e < i) sum -= row[e] * column[j + e];
        }
      }
      column[i] = sum;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRecurrenceChunk; ++i) square[i][lane] = column[i];
    __syncwarp();
  }

  const attention::RecurrentParams& p_;
  int batch_;
  int head_;
  int first_;  // Token.
  char* record_;
  // Of each pair of blocks: two elements of P(K), then two of P(Q).
  float products_[kBlockPairs][4] = {};
};

template <class Config>
void RecordChunks(const ChunkLaunch& launch) {
  // With this pitch, the rows of a block use different banks.
  __shared__ __align__(16) float squares[kRecordWarps][kRecurrenceChunk][40];
  AwaitPreviousKernel();
  const attention::RecurrentParams& p = launch.params;
  const Int64 record = Int64{blockIdx.x} * kRecordWarps + threadIdx.x / 32;
  if (record < Int64{p.batch} * launch.chunks * p.heads)
    ChunkRecorder<Config>(launch, record).Run(squares[threadIdx.x / 32]);
}

}  // namespace graft::cuda

// Takes a state through the chunks. A warp keeps 16 channels of it, transposed,
// in its accumulators, and needs nothing from the other warps. For each chunk,
//   U = solve (V - (K exp G) S),  O = scale (Q exp G) S + weights U,
//   S = exp(last G) S + (K exp(last G - G))^T U.
#pragma once

#include "graft/backends/cuda/recurrence/records.cuh"
#include "graft/backends/cuda/recurrence/tokens.cuh"
#include "graft/backends/cuda/tile/row_tile.cuh"

namespace graft::cuda {

// One chunk in shared memory.
template <class Config>
struct ScanStage {
  using Element = typename Config::Element;
  static constexpr ChunkRecord kLayout = kRecord<Config>;
  using Keys =
      RowTile<Element,
              Config::kByChannel ? Config::kFeatures : Config::kHeadDim,
              Config::kFeatures, 16>;
  // A width below the padded one, so that each block can give its own.
  using Values = RowTile<Element, 0, Config::kChannels, 16>;
  static constexpr int kTileBytes = kRecurrenceChunk * Keys::kPitch;

  char* queries() const { return at; }
  char* writing_keys() const { return at + kTileBytes; }
  char* erasing_keys() const { return at + (kLayout.tiles() - 1) * kTileBytes; }
  char* values() const { return at + kLayout.tiles() * kTileBytes; }
  char* summary() const { return values() + kRecurrenceChunk * Values::kPitch; }

  template <int kThreads>
  void Load(const ChunkLaunch& launch, const StateShare<Config>& share,
            int chunk, unsigned thread) const {
    const attention::RecurrentParams& p = launch.params;
    const int first = chunk * kRecurrenceChunk;
    const char* record =
        launch.records +
        ((Int64{share.batch} * launch.chunks + chunk) * p.heads + share.head) *
            kLayout.bytes();
    const auto load = [&]<class Tile>(Tile, char* to, const Element* from,
                                      Int64 stride, int width) {
      Tile::template Load<kRecurrenceChunk, kThreads>(
          to, thread, p.tokens - first, 1,
          [&](int a, int b) { return from + (a + b) * stride; },
          RowRuns<kRecurrenceChunk, false>{stride}, width);
    };
    const auto rows = [&](const attention::Strided& x, int heads) {
      return static_cast<const Element*>(x.data) +
             TokenOffset(x, share.batch, p.Serving(share.head, heads), first);
    };
    if constexpr (Config::kByChannel) {
#pragma unroll
      for (int i = 0; i < kLayout.tiles(); ++i) {
        load(Keys{}, at + i * kTileBytes,
             reinterpret_cast<const Element*>(record + kLayout.rows(i)),
             Config::kFeatures, Config::kFeatures);
      }
    } else {
      load(Keys{}, queries(), rows(p.query, p.query_heads), p.query.token,
           Config::kHeadDim);
      load(Keys{}, writing_keys(), rows(p.key, p.key_heads), p.key.token,
           Config::kHeadDim);
    }
    load(Values{}, values(), rows(p.value, p.heads) + share.first,
         p.value.token, Config::kValueDim - share.first);
#pragma unroll
    for (int done = 0; done < kLayout.summary_bytes(); done += 16 * kThreads) {
      const int byte = done + 16 * thread;
      if (byte < kLayout.summary_bytes())
        CopyChunk<16>(summary(), byte, record + byte, true);
    }
  }

  char* at;
};

template <class Config>
class ScanWarp {
  using Element = typename Config::Element;
  using Stage = ScanStage<Config>;
  using ByToken = Fragment<16, kRecurrenceChunk>;
  static constexpr ChunkRecord kLayout = kRecord<Config>;

 public:
  ScanWarp(const attention::RecurrentParams& p, const StateShare<Config>& share)
      : p_(p), share_(share), channel_(share.first + threadIdx.x / 32 * 16) {}

  // Calls `move(in memory, in a register)` on the state's elements.
  template <class Move>
  void MoveState(Move move) {
    if (!Config::kCarried) return;
    state_.ForEach([&](float& x, int group, int place) {
      const int d = KeyInTile(group, place % 2);
      const int channel = channel_ + RowInWarp(place / 2);
      if (d < Config::kHeadDim && channel < Config::kValueDim) {
        move(static_cast<float*>(
                 p_.state.data)[TokenOffset(p_.state, share_.batch, share_.head,
                                            d) +
                                channel * p_.state.channel],
             x);
      }
    });
  }

  void Advance(const Stage& stage, int first) {
    unsigned words[4 * kLayout.quads()];
    ByToken updates;
    ByToken outputs;
    MultiplyState(stage, updates, outputs);
    LoadTriangles(stage, words);
    const auto* factors =
        reinterpret_cast<const float*>(stage.summary() + kLayout.factors());
    if constexpr (Config::kDecays && !Config::kByChannel) {
      ScaleColumns(outputs, factors);
      if (Config::kErases) ScaleColumns(updates, factors);
    }
    SubtractFromValues(stage, updates);
    if constexpr (Config::kErases) {
      const ByToken errors = updates;
      updates = {};
      MultiplyTriangle(errors, words + kBlockPairs, updates);
    }
    outputs.ForEach([&](float& x, int, int) { x *= p_.scale; });
    MultiplyTriangle(updates, words, outputs);
    if constexpr (Config::kByChannel) {
      ScaleColumns(state_, factors);
    } else if constexpr (Config::kDecays) {
      const float total = factors[kRecurrenceChunk - 1];
      state_.ForEach([&](float& x, int, int) { x *= total; });
      ScaleColumns(updates, factors + kRecurrenceChunk);
    }
    AddToState(stage, updates);
    Write(outputs, first);
  }

 private:
  template <class Matrix>
  static void ScaleColumns(Matrix& matrix, const float* factors) {
    matrix.ForEach([&](float& x, int group, int place) {
      const float2 pair =
          *reinterpret_cast<const float2*>(factors + KeyInTile(group, 0));
      x *= place % 2 == 0 ? pair.x : pair.y;
    });
  }

  static void LoadTriangles(const Stage& stage, unsigned* words) {
#pragma unroll
    for (int i = 0; i < kLayout.quads(); ++i) {
      const uint4 quad = reinterpret_cast<const uint4*>(
          stage.summary())[32 * i + threadIdx.x % 32];
      words[4 * i] = quad.x, words[4 * i + 1] = quad.y;
      words[4 * i + 2] = quad.z, words[4 * i + 3] = quad.w;
    }
  }

  void MultiplyState(const Stage& stage, ByToken& held, ByToken& outputs) {
#pragma unroll
    for (int slice = 0; slice < Config::kFeatures / 16; ++slice) {
      const uint4 left = state_.template Operand<Element>(0, slice);
      const auto add = [&](const char* rows, ByToken& sums) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 right =
              LoadMatrices(Stage::Keys::Across(rows, 16 * half, 32 * slice));
          MultiplyAdd<Element>(sums.at[2 * half], left, right.x, right.y);
          MultiplyAdd<Element>(sums.at[2 * half + 1], left, right.z, right.w);
        }
      };
      if (Config::kErases) add(stage.erasing_keys(), held);
      add(stage.queries(), outputs);
    }
  }

  static void SubtractFromValues(const Stage& stage, ByToken& held) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 quad = LoadMatricesTransposed(Stage::Values::Across(
          stage.values(), 16 * half, threadIdx.x / 32 * 32));
      const unsigned words[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* pair = held.at[2 * half + i / 2] + i % 2 * 2;
        pair[0] = __uint_as_float(words[i] << 16) - pair[0];
        pair[1] = __uint_as_float(words[i] & 0xffff0000) - pair[1];
      }
    }
  }

  // sums += x times the transpose of a triangle.
  static void MultiplyTriangle(const ByToken& x, const unsigned* triangle,
                               ByToken& sums) {
#pragma unroll
    for (int column = 0; column < kTokenBlocks; column += 2) {
      const uint4 left = x.template Operand<Element>(0, column / 2);
#pragma unroll
      for (int row = column; row < kTokenBlocks; ++row) {
        const unsigned* pair = triangle + BlockPair(row, column);
        MultiplyAdd<Element>(sums.at[row], left, pair[0],
                             row > column ? pair[1] : 0);
      }
    }
  }

  void AddToState(const Stage& stage, const ByToken& updates) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 left = updates.template Operand<Element>(0, half);
#pragma unroll
      for (int slice = 0; slice < Config::kFeatures / 16; ++slice) {
        const uint4 right = LoadMatricesTransposed(
            Stage::Keys::Down(stage.writing_keys(), 16 * half, 32 * slice));
        MultiplyAdd<Element>(state_.at[2 * slice], left, right.x, right.y);
        MultiplyAdd<Element>(state_.at[2 * slice + 1], left, right.z, right.w);
      }
    }
  }

  void Write(const ByToken& outputs, int first) const {
    const int channel = channel_ + QuadLane() % 2 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 x = outputs.template Operand<Element>(0, half);
      const uint4 eight =
          TransposeQuad({TransposeMatrix(x.x), TransposeMatrix(x.y),
                         TransposeMatrix(x.z), TransposeMatrix(x.w)});
      const int token = RowInWarp(2 * half + QuadLane() / 2);
      if (token >= p_.tokens - first || channel >= Config::kValueDim) continue;
      *reinterpret_cast<uint4*>(
          static_cast<Element*>(p_.output.data) + channel +
          TokenOffset(p_.output, share_.batch, share_.head, first + token)) =
          eight;
    }
  }

  const attention::RecurrentParams& p_;
  StateShare<Config> share_;
  int channel_;  // The first of this warp.
  Fragment<16, Config::kFeatures> state_;
};

// Warps of their own do the copying.
template <class Config>
void ScanChunks(const ChunkLaunch& launch) {
  extern __shared__ __align__(128) char shared[];
  constexpr int kComputing = 2 * Config::kChannels;
  const StateShare<Config> share(launch.params);
  const auto stage = [&](int chunk) {
    return ScanStage<Config>{shared +
                             chunk % Config::kStages * Config::kStageBytes};
  };
  const auto load = [&](int chunk) {
    if (chunk < launch.chunks) {
      stage(chunk).template Load<Config::kThreads - kComputing>(
          launch, share, chunk, threadIdx.x - kComputing);
    }
    CommitCopies();
  };
  const auto run = [&](bool loads, auto advance) {
#pragma unroll 1
    for (int chunk = 0; loads && chunk < Config::kStages - 1; ++chunk)
      load(chunk);
#pragma unroll 1
    for (int chunk = 0; chunk < launch.chunks; ++chunk) {
      if (loads) AwaitCopies<Config::kStages - 2>();
      SyncThreadsOf<Config::kThreads>(1);
      if (loads) load(chunk + Config::kStages - 1);
      advance(chunk);
    }
  };
  AwaitPreviousKernel();
  if (threadIdx.x >= kComputing) return run(true, [](int) {});
  ScanWarp<Config> warp(launch.params, share);
  warp.MoveState([](const float& stored, float& x) { x = stored; });
  run(false,
      [&](int chunk) { warp.Advance(stage(chunk), chunk * kRecurrenceChunk); });
  warp.MoveState([](float& stored, float x) { stored = x; });
}

}  // namespace graft::cuda

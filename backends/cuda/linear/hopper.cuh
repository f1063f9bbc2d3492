// Linear attention in bf16 on Hopper's warpgroup products, 64 tokens at a time.
// One warpgroup keeps the sums over earlier keys. The other answers the queries
// from a copy of them in shared memory, and weighs the chunk's own keys.
#pragma once

#include "graft/backends/cuda/linear/rounds.cuh"
#include "graft/backends/cuda/tile/hopper_products.cuh"
#include "graft/backends/cuda/tile/row_tile.cuh"

namespace graft::cuda {

inline uint4 FeaturesOf(const uint4& raw) {
  const auto pair = [](unsigned word) {
    return PackPair<BFloat16>(FeatureMap(__uint_as_float(word << 16)),
                              FeatureMap(__uint_as_float(word & 0xffff0000)));
  };
  return {pair(raw.x), pair(raw.y), pair(raw.z), pair(raw.w)};
}

// The shared memory of a block, and the loop that both warpgroups run.
template <class Config>
class GroupWalk {
 protected:
  static constexpr int kChunk = Config::kChunk;
  static constexpr int kTokenSlices = kChunk / 16;
  static constexpr int kChannels = Config::kPaddedValueDim;
  static_assert(kChunk == 64 && Config::kThreads == 2 * kGroupThreads);

  using RawFeatures = RowTile<BFloat16, Config::kHeadDim, Config::kFeatures,
                              Config::kCopyBytes>;
  using Values = RowTile<BFloat16, Config::kValueDim, kChannels,
                         Config::kCopyBytes, kChunk>;
  // 64 columns, with a row for each feature.
  using Panel = RowTile<BFloat16, 64, 64, 16>;
  static constexpr int kPanelBytes = Config::kFeatures * Panel::kPitch;

  // A stage has the queries, keys and values as they come.
  static constexpr int kRawKeys = kChunk * RawFeatures::kPitch;
  static constexpr int kValues = 2 * kRawKeys;
  static constexpr int kStageBytes = kValues + kChunk * Values::kPitch;
  // After the stages: the features of the chunk's keys, and the sums and the
  // normaliser before it.
  static constexpr int kKeys = Config::kStages * kStageBytes;
  static constexpr int kSums = kKeys + kPanelBytes;
  static constexpr int kNormaliser = kSums + kChannels / 64 * kPanelBytes;
  static_assert(kNormaliser + 2 * Config::kFeatures <= Config::kSharedBytes);

  GroupWalk(const LinearParams& p, const Job& job, char* shared)
      : p_(p), job_(job), shared_(shared), rounds_(p, job) {}

  // This warp's, of a warpgroup's 64.
  static int first_row() { return threadIdx.x / 32 % 4 * 16; }

  void Start() const {
#pragma unroll 1
    for (int number = 0; number + 1 < Config::kStages; ++number)
      Request(number);
  }

  // Only `prepare(round, stage)` writes to shared memory, and `multiply` sees
  // what both warpgroups wrote.
  template <class Prepare, class Multiply>
  void Walk(Prepare prepare, Multiply multiply) const {
    const int count = rounds_.count();
#pragma unroll 1
    for (int number = 0; number < count; ++number) {
      const Round round = rounds_.At(number);
      AwaitCopies<Config::kStages - 2>();
      SyncThreadsOf<Config::kThreads>(1);
      prepare(round, Stage(number));
      ShowToAsyncUnits();
      SyncThreadsOf<Config::kThreads>(1);
      // After the fence, which would wait for these copies.
      Request(number + Config::kStages - 1);
      multiply(round, Stage(number));
    }
  }

  const LinearParams& p_;
  const Job& job_;
  char* shared_;

 private:
  char* Stage(unsigned number) const {
    return shared_ + number % Config::kStages * kStageBytes;
  }

  void Request(int number) const {
    if (number < rounds_.count()) {
      const Round round = rounds_.At(number);
      char* stage = Stage(number);
      rounds_.template LoadFeatures<RawFeatures>(round, stage);
      if (round.keys > 0)
        rounds_.template Load<Values>(p_.value, job_.unit.kv_head,
                                      round.first_key, round.keys, 0,
                                      Config::kValueDim, stage + kValues);
    }
    CommitCopies();
  }

  Rounds<Config> rounds_;
};

// Holds the sums as [feature, channel], in slabs of 64 features.
template <class Config>
class SummingGroup : GroupWalk<Config> {
 public:
  SummingGroup(const LinearParams& p, const Job& job, char* shared)
      : Base(p, job, shared) {}

  void Run() {
    const Job& job = this->job_;
    this->Start();
    if (job.from.present())
      ForEachSum(job.from, true,
                 [](float& own, const float& stored) { own = stored; });
    bool shown = false;
    Keys keys;
    this->Walk(
        [&](const Round& round, const char* stage) {
          if (round.member != 0) return;
          if (round.queries > 0 && !shown) ShowSums();
          shown = round.queries > 0 && round.keys == 0;
          if (round.keys > 0) MapKeys(round, stage + Base::kRawKeys, keys);
        },
        [&](const Round& round, const char* stage) {
          if (round.member == 0 && round.keys > 0)
            Add(keys, SharedAddress(stage + Base::kValues));
        });
    if (job.to.present())
      ForEachSum(job.to, QuadLane() == 0,
                 [](float own, float& stored) { stored = own; });
  }

 private:
  using Base = GroupWalk<Config>;
  using Panel = typename Base::Panel;
  static constexpr int kSlabs = Config::kFeatures / 64;
  using Keys = uint4[kSlabs][Base::kTokenSlices];

  static int FirstFeature(int slab) { return 64 * slab + Base::first_row(); }

  void ShowSums() const {
    auto* normaliser =
        reinterpret_cast<BFloat16*>(this->shared_ + Base::kNormaliser);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int slice = 0; slice < Base::kChannels / 16; ++slice) {
        const char* panel =
            this->shared_ + Base::kSums + slice / 4 * Base::kPanelBytes;
        StoreMatrices(Panel::Down(panel, FirstFeature(slab), slice % 4 * 32),
                      sums_[slab].template Operand<BFloat16>(0, slice));
      }
      if (QuadLane() < 2)
        normaliser[FirstFeature(slab) + RowInWarp(QuadLane())] =
            Narrow<BFloat16>(QuadLane() == 0 ? normaliser_[slab][0]
                                             : normaliser_[slab][2]);
    }
  }

  // Padding becomes zero, so that of the queries does not matter.
  void MapKeys(const Round& round, const char* raw, Keys& keys) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Base::kTokenSlices; ++i)
        keys[slab][i] = FeaturesOf(LoadMatricesTransposed(
            Base::RawFeatures::Across(raw, 16 * i, 2 * FirstFeature(slab))));
    }
    if (round.keys < Base::kChunk || Config::kHeadDim < Config::kFeatures)
      ZeroPadding(round.keys, keys);
    if (round.queries == 0) return;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Base::kTokenSlices; ++i)
        StoreMatrices(Panel::Down(this->shared_ + Base::kKeys,
                                  FirstFeature(slab), 32 * i),
                      keys[slab][i]);
    }
  }

  static void ZeroPadding(int count, Keys& keys) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto kept = [&](int half, int group) {
        const int left = FirstFeature(slab) + RowInWarp(half) < Config::kHeadDim
                             ? count - KeyInTile(group, 0)
                             : 0;
        return left >= 2 ? ~0U : left == 1 ? 0xffffU : 0U;
      };
#pragma unroll
      for (int i = 0; i < Base::kTokenSlices; ++i) {
        keys[slab][i].x &= kept(0, 2 * i);
        keys[slab][i].y &= kept(1, 2 * i);
        keys[slab][i].z &= kept(0, 2 * i + 1);
        keys[slab][i].w &= kept(1, 2 * i + 1);
      }
    }
  }

  void Add(Keys& keys, unsigned values) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Pin(sums_[slab].at);
#pragma unroll
      for (uint4& factor : keys[slab]) {
        MultiplyAdd<BFloat16>(normaliser_[slab], factor, kOnes, kOnes);
        Pin(factor);
      }
    }
    BeginProducts();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      AddRows<Config>(keys[slab], values, sums_[slab]);
    CommitProducts();
    AwaitProducts<0>();
#pragma unroll
    for (auto& slab : sums_) Pin(slab.at);
  }

  // Calls `move(own element, stored element)`.
  template <class Move>
  void ForEachSum(const StoredSums& stored, bool with_normaliser, Move move) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int feature = FirstFeature(i / 2) + RowInWarp(i % 2);
      if (feature >= Config::kHeadDim) continue;
      sums_[i / 2].ForRow(i % 2, [&](float& sum, int group, int column) {
        const int channel = KeyInTile(group, column);
        if (Config::kValueDim == Base::kChannels || channel < Config::kValueDim)
          move(sum, stored.State(feature, channel));
      });
      if (with_normaliser)
        move(normaliser_[i / 2][i % 2 * 2], stored.Normaliser(feature));
    }
  }

  Outputs<Config> sums_[kSlabs];
  // A product with ones, of which the even columns are used.
  float normaliser_[kSlabs][4] = {};
};

template <class Config>
class AnsweringGroup : GroupWalk<Config> {
 public:
  AnsweringGroup(const LinearParams& p, const Job& job, char* shared)
      : Base(p, job, shared) {}

  void Run() const {
    this->Start();
    Queries queries;
    this->Walk(
        [&](const Round& round, const char* stage) {
          if (round.queries == 0) return;
#pragma unroll
          for (int i = 0; i < Config::kFeatures / 16; ++i)
            queries[i] = FeaturesOf(LoadMatrices(
                Base::RawFeatures::Down(stage, Base::first_row(), 32 * i)));
        },
        [&](const Round& round, const char* stage) {
          if (round.queries == 0) return;
          float totals[4] = {};
          AddNormaliser(queries, totals);
          if (round.keys > 0)
            Write(round,
                  FromSumsAndOwnKeys(
                      queries, SharedAddress(stage + Base::kValues), totals),
                  totals);
          else
            Write(round, FromSums(queries), totals);
        });
  }

 private:
  using Base = GroupWalk<Config>;
  using Queries = uint4[Config::kFeatures / 16];

  unsigned Address(int offset) const {
    return SharedAddress(this->shared_ + offset);
  }

  // Every column of the right factor is the normaliser.
  void AddNormaliser(Queries& queries, float* totals) const {
    const unsigned* pairs =
        reinterpret_cast<const unsigned*>(this->shared_ + Base::kNormaliser) +
        QuadLane();
#pragma unroll
    for (int i = 0; i < Config::kFeatures / 16; ++i) {
      MultiplyAdd<BFloat16>(totals, queries[i], pairs[8 * i], pairs[8 * i + 4]);
      Pin(queries[i]);
    }
  }

  Outputs<Config> FromSums(const Queries& queries) const {
    Outputs<Config> answers;
    Pin(answers.at);
    BeginProducts();
    AddRows<Config>(queries, Address(Base::kSums), answers, false);
    CommitProducts();
    AwaitProducts<0>();
    Pin(answers.at);
    return answers;
  }

  Outputs<Config> FromSumsAndOwnKeys(const Queries& queries, unsigned values,
                                     float* totals) const {
    Outputs<Config> answers;
    Fragment<16, Base::kChunk> dots;
    Pin(dots.at);
    Pin(answers.at);
    BeginProducts();
    AddRows<Config>(queries, Address(Base::kKeys), dots, false);
    CommitProducts();
    AddRows<Config>(queries, Address(Base::kSums), answers, false);
    CommitProducts();
    AwaitProducts<1>();
    Pin(dots.at);
    dots.ForEach([](float& dot, int group, int place) {
      if (KeyInTile(group, place % 2) >
          Base::first_row() + RowInWarp(place / 2))
        dot = 0;
    });
    uint4 weights[Base::kTokenSlices];
    PackFactors<BFloat16>(dots, weights);
    BeginProducts();
    AddRows<Config>(weights, values, answers);
    CommitProducts();
    // The total is that of the weights as they were rounded.
#pragma unroll
    for (const uint4& factor : weights)
      MultiplyAdd<BFloat16>(totals, factor, kOnes, kOnes);
    AwaitProducts<0>();
    Pin(answers.at);
    return answers;
  }

  void Write(const Round& round, const Outputs<Config>& answers,
             const float* totals) const {
    const LinearParams& p = this->p_;
    const Unit& unit = this->job_.unit;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Base::first_row() + RowInWarp(half);
      BFloat16* to = unit.Row<BFloat16>(p.output, unit.Head(p, round.member),
                                        round.first_query + row);
      WriteRow<Config>(p.output.channel, answers, half,
                       InverseOf(totals[2 * half] + p.epsilon), false,
                       row < round.queries ? to : nullptr);
    }
  }
};

template <class Config>
void LinearByWarpgroups(const LinearLaunch& launch) {
  extern __shared__ __align__(1024) char shared[];
  const Job job(launch);
  AwaitPreviousKernel();
  if (Uniform(threadIdx.x / kGroupThreads) == 0)
    SummingGroup<Config>(launch.params, job, shared).Run();
  else
    AnsweringGroup<Config>(launch.params, job, shared).Run();
}

}  // namespace graft::cuda

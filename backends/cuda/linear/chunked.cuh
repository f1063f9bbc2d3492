// Linear attention on tensor cores (sm_80 and later), a chunk of tokens at a
// time. A chunk's queries read the sums over earlier chunks, which stay in
// registers, and weigh the chunk's own keys one by one.
#pragma once

#include "graft/backends/cuda/linear/rounds.cuh"
#include "graft/backends/cuda/linear/terms.cuh"

namespace graft::cuda {

// Four warps share the channels of the values. The normaliser is the sum for a
// value of ones, and they share its features.
template <class Config>
class ChunkWalk {
 public:
  ChunkWalk(const LinearParams& p, const Job& job, int first_channel,
            char* shared)
      : p_(p),
        job_(job),
        rounds_(p, job),
        first_channel_(first_channel),
        shared_(shared) {}

  void Run(bool last_share) {
    const int rounds = rounds_.count();
    int requested = 0;
#pragma unroll 1
    for (; requested < Config::kStages; ++requested) Request(requested, rounds);
    if (job_.from.present())
      ForEachSum(job_.from, true,
                 [](float& own, const float& stored) { own = stored; });
#pragma unroll 1
    for (int number = 0; number < rounds; ++number) {
      const Round round = rounds_.At(number);
      AwaitCopies<Config::kStages - 1>();
      __syncthreads();
      Convert(round, Stage(number));
      __syncthreads();
      Request(requested++, rounds);
      Compute(round);
    }
    if (job_.to.present())
      ForEachSum(job_.to, last_share,
                 [](float own, float& stored) { stored = own; });
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kTerms = Config::kTerms;
  static constexpr int kWarps = 4;
  static constexpr int kOwnChannels = Config::kChannels / kWarps;
  static constexpr int kOwnFeatures = (Config::kFeatures + 63) / 64 * 16;
  static_assert(Config::kThreads == 32 * kWarps &&
                Config::kChunk == kLinearChunk && kLinearChunk == 32 &&
                Config::kFeatures % kOwnFeatures == 0);

  using State = RunningSums<kTerms, kOwnChannels, Config::kFeatures>;
  using Normaliser = RunningSums<kTerms, 16, kOwnFeatures>;
  using Answers = typename State::Answers;
  using Values = Terms<kTerms>[State::kSlabs][2];

  using RawFeatures =
      RowTile<Element, Config::kHeadDim, Config::kFeatures, Config::kCopyBytes>;
  using RawValues =
      RowTile<Element,
              Config::kValueDim % Config::kChannels == 0 ? Config::kChannels
                                                         : 0,
              Config::kChannels, Config::kCopyBytes>;
  using FeatureTiles = TermTiles<kTerms, Config::kFeatures>;
  using ValueTiles = TermTiles<kTerms, Config::kChannels>;
  using WeightTiles = TermTiles<kTerms, kLinearChunk>;

  // Shared memory: stages of queries, keys and values as they come; the same as
  // terms; the weights within a chunk; and parts of each query's total.
  static constexpr int kRawKeys = kLinearChunk * RawFeatures::kPitch;
  static constexpr int kStageBytes =
      2 * kRawKeys + kLinearChunk * RawValues::kPitch;
  static constexpr int kQueries = Config::kStages * kStageBytes;
  static constexpr int kValues = kQueries + 2 * FeatureTiles::kBytes;
  static constexpr int kTotals =
      kValues + ValueTiles::kBytes + WeightTiles::kBytes;
  static constexpr int kTotalParts = kWarps + 2;
  static_assert(kTotals + kTotalParts * kLinearChunk * sizeof(float) <=
                Config::kSharedBytes);

  static int warp() { return threadIdx.x / 32; }
  static bool HasNormaliser() {
    return Config::kFeatures == kWarps * kOwnFeatures ||
           warp() * kOwnFeatures < Config::kFeatures;
  }

  char* Stage(unsigned number) const {
    return shared_ + number % Config::kStages * kStageBytes;
  }
  FeatureTiles queries() const { return {shared_ + kQueries}; }
  FeatureTiles keys() const {
    return {shared_ + kQueries + FeatureTiles::kBytes};
  }
  ValueTiles values() const { return {shared_ + kValues}; }
  WeightTiles weights() const {
    return {shared_ + kValues + ValueTiles::kBytes};
  }
  float* totals(int part) const {
    return reinterpret_cast<float*>(shared_ + kTotals) + part * kLinearChunk;
  }

  void Request(int number, int rounds) const {
    if (number < rounds) {
      const Round round = rounds_.At(number);
      char* stage = Stage(number);
      rounds_.template LoadFeatures<RawFeatures>(round, stage);
      if (round.keys > 0 && round.member == 0) {
        rounds_.template Load<RawValues>(
            p_.value, job_.unit.kv_head, round.first_key, round.keys,
            first_channel_, Config::kValueDim, stage + 2 * kRawKeys);
      }
    }
    CommitCopies();
  }

  void Convert(const Round& round, const char* stage) const {
    constexpr int kThreads = Config::kThreads;
    if (round.queries > 0)
      queries().template Fill<Element, kThreads, Config::kHeadDim, true>(
          stage, kLinearChunk);
    if (round.keys == 0 || round.member != 0) return;
    keys().template Fill<Element, kThreads, Config::kHeadDim, true>(
        stage + kRawKeys, round.keys);
    values().template Fill<Element, kThreads, Config::kChannels, false>(
        stage + 2 * kRawKeys, kLinearChunk);
  }

  // Keys come with the first head of a group, and are added after the last.
  void Compute(const Round& round) {
    if (round.queries > 0) Answer(round);
    if (round.keys == 0 ||
        (round.queries > 0 && round.member + 1 < rounds_.group()))
      return;
    Values own;
    LoadValues(own);
    state_.Add(own, keys(), 0);
    const Terms<1> ones = {{{kOnes, kOnes, kOnes, kOnes}}};
    const Terms<1> all_ones[1][2] = {{ones, ones}};
    if (HasNormaliser())
      normaliser_.Add(all_ones, keys(), warp() * kOwnFeatures);
  }

  void LoadValues(Values& own) const {
#pragma unroll
    for (int i = 0; i < 2 * State::kSlabs; ++i)
      own[i / 2][i % 2] =
          values().AsLeftDepth(i % 2 * 16, warp() * kOwnChannels + i / 2 * 16);
  }

  void Answer(const Round& round) const {
    if (round.keys > 0) WeighOwnKeys();
    typename Normaliser::Answers total;
    if (HasNormaliser())
      normaliser_.Answer(queries(), warp() * kOwnFeatures, total);
    total.ForRow(0, [&](float x, int group, int column) {
      if (RowInWarp(0) == 0) totals(warp())[KeyInTile(group, column)] = x;
    });
    Answers answers;
    state_.Answer(queries(), 0, answers);
    __syncthreads();
    float sum = p_.epsilon;
#pragma unroll
    for (int part = 0; part < kTotalParts; ++part)
      sum +=
          part < kWarps || round.keys > 0 ? totals(part)[threadIdx.x % 32] : 0;
    if (round.keys > 0) AddOwnKeys(answers);
    Write(round, InverseOf(sum), answers);
  }

  // Each warp takes a quarter: sixteen queries against sixteen keys.
  void WeighOwnKeys() const {
    const int first_query = warp() / 2 * 16;
    const int first_key = warp() % 2 * 16;
    // Two sums, since each product waits for the one before.
    Fragment<16, 16> dots[2];
#pragma unroll
    for (int slice = 0; slice < Config::kFeatures / 16; ++slice) {
      MultiplyTerms(dots[slice % 2].at[0], dots[slice % 2].at[1],
                    queries().AsRows(first_query, 16 * slice),
                    keys().AsColumns(first_key, 16 * slice));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + RowInWarp(half);
      float total = 0;
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const int key = first_key + KeyInTile(group, 0);
        const auto weight = [&](int column) {
          const int place = 2 * half + column;
          return key + column <= query
                     ? dots[0].at[group][place] + dots[1].at[group][place]
                     : 0;
        };
        float low = weight(0);
        float high = weight(1);
        total += low + high;
#pragma unroll
        for (int term = 0; term < kTerms; ++term) {
          *reinterpret_cast<unsigned*>(
              weights().data + term * WeightTiles::kTermBytes +
              WeightTiles::Rows::Offset(query, 2 * key)) = TakeTerm(low, high);
        }
        // The total is that of the weights as they were rounded.
        total -= low + high;
      }
      total = SumAcrossLanes<4>(total);
      if (QuadLane() == 0) totals(kWarps + warp() % 2)[query] = total;
    }
  }

  void AddOwnKeys(Answers& answers) const {
    Values own;
    LoadValues(own);
#pragma unroll
    for (int quarter = 0; quarter < 3; ++quarter) {
      const int query_step = (quarter + 1) / 2;
      const int key_step = quarter / 2;
      const Terms<kTerms> right =
          weights().AsColumns(16 * query_step, 16 * key_step);
#pragma unroll
      for (int slab = 0; slab < State::kSlabs; ++slab)
        MultiplyTerms(answers.Tile(slab, 2 * query_step),
                      answers.Tile(slab, 2 * query_step + 1),
                      own[slab][key_step], right);
    }
  }

  // `inverse` is that of the query with this lane's number.
  void Write(const Round& round, float inverse, Answers& answers) const {
    answers.ForEach([&](float& x, int group, int place) {
      x *= __shfl_sync(kAllLanes, inverse, KeyInTile(group, place % 2));
    });
    const int first = first_channel_ + warp() * kOwnChannels;
    Element* rows = job_.unit.Row<Element>(
        p_.output, job_.unit.Head(p_, round.member), round.first_query);
    if constexpr (sizeof(Element) == 2 && Config::kVectorOutput) {
      // Squares of eight channels and eight queries, four at a time.
      constexpr int kHalves = Answers::kHalves;
#pragma unroll
      for (int square = 0; square < 4 * kHalves; square += 4) {
        const auto pair = [&](int i) {
          const float* x =
              &answers.at[(square + i) / kHalves][(square + i) % kHalves * 2];
          return TransposeMatrix(PackPair<Element>(x[0], x[1]));
        };
        const uint4 eight = TransposeQuad({pair(0), pair(1), pair(2), pair(3)});
        const int query = RowInWarp((square + QuadLane()) / kHalves);
        const int channel = first + QuadLane() % kHalves * 8;
        if (query < round.queries && channel < Config::kValueDim)
          __stwb(reinterpret_cast<uint4*>(rows + query * p_.output.token +
                                          channel),
                 eight);
      }
    } else {
      answers.ForEach([&](float x, int group, int place) {
        const int query = KeyInTile(group, place % 2);
        const int channel = first + RowInWarp(place / 2);
        if (query < round.queries && channel < Config::kValueDim)
          rows[query * p_.output.token + channel * p_.output.channel] =
              Narrow<Element>(x);
      });
    }
  }

  // Calls `move(own element, stored element)`. Only the first row of the
  // normaliser's fragment counts.
  template <class Move>
  void ForEachSum(const StoredSums& stored, bool with_normaliser, Move move) {
    const int first = first_channel_ + warp() * kOwnChannels;
    state_.ForEach([&](float& sum, int channel, int feature) {
      if ((Config::kValueDim % Config::kChannels == 0 ||
           first + channel < Config::kValueDim) &&
          feature < Config::kHeadDim)
        move(sum, stored.State(feature, first + channel));
    });
    normaliser_.ForEach([&](float& sum, int row, int own) {
      const int feature = warp() * kOwnFeatures + own;
      if (with_normaliser && row == 0 && feature < Config::kHeadDim)
        move(sum, stored.Normaliser(feature));
    });
  }

  const LinearParams& p_;
  const Job& job_;
  Rounds<Config> rounds_;
  int first_channel_;
  char* shared_;
  State state_;
  Normaliser normaliser_;
};

template <class Config>
void LinearByChunks(const LinearLaunch& launch) {
  extern __shared__ __align__(128) char shared[];
  const Job job(launch);
  AwaitPreviousKernel();
  job.ForEachShare<Config>(launch, [&](int first_channel, bool last) {
    ChunkWalk<Config>(launch.params, job, first_channel, shared).Run(last);
  });
}

}  // namespace graft::cuda

// The sample op. The blocks of a row summarise its tiles, and the last to
// arrive picks the token. The summaries are all that a greedy pick reads, and
// they tell the other picks which few tiles to read again.
#pragma once

#include "graft/backends/cuda/sample/select.cuh"
#include "graft/backends/cuda/tile/counter.cuh"
#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

inline constexpr float kLowestFloat = -0x1.fffffep127F;

// A lane's part of a tile: logits, or their weights.
struct TilePart {
  float at[kLogitsPerLane];

  float Sum() const {
    float sum = 0;
#pragma unroll
    for (const float x : at) sum += x;
    return sum;
  }
};

template <class Logit, bool kStrict>
class RowSampler {
 public:
  RowSampler(const SampleLaunch& launch, int row)
      : logits_(static_cast<const Logit*>(launch.logits) +
                row * launch.row_stride),
        stride_(launch.token_stride),
        vocabulary_(launch.vocabulary),
        tiles_((vocabulary_ + kLogitsPerTile - 1) / kLogitsPerTile),
        summaries_(launch.summaries + Int64{row} * tiles_),
        settings_{launch.temperature[row], launch.top_p[row], launch.top_k[row],
                  launch.seed[row], launch.draw[row]} {}

  void Summarise(int block, int blocks) {
    int tile = block * kSampleWarps + Warp();
    TilePart part = Load(tile);
    // After that load, so that it does not wait for those of the settings.
    decay_ = settings_.decay();
    while (tile < tiles_) {
      float own = part.at[0];
      int place = 0;
#pragma unroll
      for (int i = 1; i < kLogitsPerLane; ++i) {
        if (part.at[i] > own) place = i;
        own = fmaxf(own, part.at[i]);
      }
      const float greatest = MaxAcrossLanes(own);
      const float weight =
          settings_.greedy()
              ? 0
              : SumAcrossLanes(Weigh(part, kLowestFloat, greatest).Sum());
      if (Lane() == __ffs(__ballot_sync(kAllLanes, own == greatest)) - 1)
        summaries_[tile] = {greatest, FirstToken(tile) + place, weight};
      tile += blocks * kSampleWarps;
      if (tile < tiles_) part = Load(tile);
    }
  }

  // One thread calls `write(token)`.
  template <class Write>
  void Pick(Int64 offset, const float* min_p, Write write) {
    const int first = FindGreatest();
    const bool none =
        greatest_ < kLowestFloat || (kStrict && greatest_ == Infinity());
    if (none || settings_.greedy()) {
      if (threadIdx.x == 0) write(none ? sampling::kNoToken : first);
      return;
    }
    Cut cut{kLowestFloat, static_cast<unsigned>(vocabulary_), false};
    if (settings_.top_k > 0 && settings_.top_k < vocabulary_) cut = TopK();
    if (settings_.top_p < 1) cut.least = TopP(cut);
    if (min_p != nullptr && *min_p > 0) {
      cut.least = fmaxf(cut.least,
                        fminf(greatest_ + log2f(*min_p) / decay_, greatest_));
    }
    if (cut.least > kLowestFloat) Reweigh(cut.least);
    Draw(cut.least, settings_.Uniform(offset), write);
  }

 private:
  static int FirstToken(int tile) {
    return tile * kLogitsPerTile + Lane() * kLogitsPerLane;
  }

  // What lies past the end is -inf. So is NaN, or +inf if that is refused.
  TilePart Load(int tile) const {
    const int first = FirstToken(tile);
    const Logit* from = logits_ + first * stride_;
    TilePart part;
    if (stride_ == 1 && reinterpret_cast<UInt64>(logits_) % 16 == 0 &&
        first + kLogitsPerLane <= vocabulary_) {
      constexpr int kChunks = sizeof(Logit) * kLogitsPerLane / 16;
      union {
        uint4 chunks[kChunks];
        Logit logits[kLogitsPerLane];
      } stored;
#pragma unroll
      for (int i = 0; i < kChunks; ++i)
        stored.chunks[i] = reinterpret_cast<const uint4*>(from)[i];
#pragma unroll
      for (int i = 0; i < kLogitsPerLane; ++i)
        part.at[i] = Widen(stored.logits[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kLogitsPerLane; ++i) {
        part.at[i] =
            first + i < vocabulary_ ? Widen(from[i * stride_]) : -Infinity();
      }
    }
#pragma unroll
    for (float& x : part.at)
      x = kStrict ? fminf(x, Infinity()) : fmaxf(x, -Infinity());
    return part;
  }

  // If a token with the logit `unit` weighs 1.
  float Weight(float logit, float unit) const {
    return FastExp2(logit == unit ? 0 : (logit - unit) * decay_);
  }

  TilePart Weigh(TilePart part, float least, float unit) const {
#pragma unroll
    for (float& x : part.at) x = Weight(x, unit) * (x >= least);
    return part;
  }

  float Weight(const TileSummary& tile, float least) const {
    return tile.greatest >= least
               ? tile.weight * Weight(tile.greatest, greatest_)
               : 0;
  }

  template <class Visit>
  void EachSummary(Visit visit) const {
    for (int tile = threadIdx.x; tile < tiles_; tile += kSampleThreads)
      visit(TileSummary(summaries_[tile]));
  }

  // A warp calls `visit(tile, its greatest logit)` for each tile with a logit
  // from `least` up. Likely tokens are often neighbours, so warps take turns.
  template <class Visit>
  void EachTile(float least, Visit visit) const {
    for (int base = Warp(); base < tiles_; base += kSampleThreads) {
      const int own = base + Lane() * kSampleWarps;
      const float greatest =
          own < tiles_ ? summaries_[own].greatest : -Infinity();
      for (unsigned lanes = __ballot_sync(kAllLanes, greatest >= least);
           lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        visit(base + lane * kSampleWarps,
              __shfl_sync(kAllLanes, greatest, lane));
      }
    }
  }

  template <class Amount, class Goal>
  Cut SelectLogit(float least, Amount amount, Goal goal) const {
    const auto each = [&](float from, auto visit) {
      EachTile(from, [&](int tile, float) {
        const TilePart part = Load(tile);
#pragma unroll
        for (const float x : part.at) visit(x);
      });
    };
    return Select<Logit>(least, greatest_, each, amount, goal);
  }

  // Returns the first token that has it.
  int FindGreatest() {
    constexpr Int64 kLast = 0x7fffffff;
    const auto order = [](float logit, int token) {
      return Ranks<float>::Of(logit) * (kLast + 1) + (kLast - token);
    };
    Int64 best = order(-Infinity(), 0);
    EachSummary([&](const TileSummary& tile) {
      best = max(best, order(tile.greatest, tile.first));
    });
    best = MaxAcrossThreads(best);
    greatest_ = Ranks<float>::Value(static_cast<int>(best >> 31));
    return static_cast<int>(kLast - (best & kLast));
  }

  Cut TopK() const {
    const auto one = [](float) { return 1U; };
    const auto k = [&](unsigned) { return unsigned(settings_.top_k); };
    float least = kLowestFloat;
    // The k-th of the tiles' greatest logits is at most the k-th of all.
    if (settings_.top_k <= tiles_) {
      const auto each = [&](float, auto visit) {
        EachSummary([&](const TileSummary& tile) { visit(tile.greatest); });
      };
      float depth = -Infinity();
      each(least, [&](float x) { depth = fmaxf(depth, -x); });
      least = fmaxf(least, -MaxAcrossThreads(depth));
      least = Select<Logit>(least, greatest_, each, one, k).least;
    }
    return SelectLogit(least, one, k);
  }

  // Weights become integers whose sum is at most about kWhole.
  float TopP(const Cut& top_k) const {
    constexpr float kWhole = 0x1p31F;
    // Mostly no token is kept that is this many times lighter than what goes.
    constexpr float kUsualSpread = 512;
    const float p = settings_.top_p;
    if (p <= 0) return greatest_;
    float total = 0;
    EachSummary(
        [&](const TileSummary& tile) { total += Weight(tile, top_k.least); });
    total = AcrossThreads(total, [](float a, float b) { return a + b; });
    const float scale = kWhole / fminf(total, top_k.amount);
    const auto amount = [&](float x) {
      return __float2uint_rn(scale * Weight(x, greatest_));
    };
    // Without a top-k the total is known, so light tokens need not be read.
    // Those that are `vocabulary_` times lighter than what goes surely go.
    const auto goal = [&](unsigned sum) {
      return top_k.reached ? min(__float2uint_ru(p * sum), sum)
                           : __float2uint_ru(p * kWhole);
    };
    for (float spread = kUsualSpread;; spread = vocabulary_) {
      const float lightest = fminf((1 - p) * total / spread, 1);
      const Cut cut = SelectLogit(
          top_k.reached
              ? top_k.least
              : fmaxf(greatest_ + __log2f(lightest) / decay_, kLowestFloat),
          amount, goal);
      if (cut.reached || spread >= float(vocabulary_)) return cut.least;
    }
  }

  // Leaves the logits below `least` out of the summaries' weights.
  void Reweigh(float least) const {
    EachTile(least, [&](int tile, float greatest) {
      const float weight =
          SumAcrossLanes(Weigh(Load(tile), least, greatest).Sum());
      if (Lane() == 0) summaries_[tile].weight = weight;
    });
    __syncthreads();
  }

  // Finds a thread, one of its tiles, a lane, and one of its tokens. Each is
  // the last with some weight and at most the target before it, and so is found
  // however the sums are rounded.
  template <class Write>
  void Draw(float least, double u, Write write) const {
    const int share = (tiles_ + kSampleThreads - 1) / kSampleThreads;
    const int begin = threadIdx.x * share;
    const int end = min(begin + share, tiles_);
    double own = 0;
    for (int tile = begin; tile < end; ++tile)
      own += Weight(summaries_[tile], least);
    const auto [before, total] = ScanThreads(own);
    double left = u * total - before;
    int found = -1;
    float fraction = 0;
    for (int tile = begin; tile < end && left >= 0; ++tile) {
      const float weight = Weight(summaries_[tile], least);
      if (weight > 0) {
        found = tile;
        fraction = static_cast<float>(left) / weight;
      }
      left -= weight;
    }
    const int tile = MaxAcrossThreads(found);
    const unsigned finder = __ballot_sync(kAllLanes, found == tile);
    if (finder == 0) return;
    DrawInTile(tile, least, __shfl_sync(kAllLanes, fraction, __ffs(finder) - 1),
               write);
  }

  template <class Write>
  void DrawInTile(int tile, float least, float fraction, Write write) const {
    const TilePart weights =
        Weigh(Load(tile), least, summaries_[tile].greatest);
    const float own = weights.Sum();
    const float through = PrefixSum(own);
    float left =
        fraction * __shfl_sync(kAllLanes, through, 31) - (through - own);
    int found = -1;
#pragma unroll
    for (int i = 0; i < kLogitsPerLane; ++i) {
      if (weights.at[i] > 0 && left >= 0) found = FirstToken(tile) + i;
      left -= weights.at[i];
    }
    found = AcrossLanes(found, [](int a, int b) { return max(a, b); });
    if (Lane() == 0) write(found);
  }

  const Logit* logits_;
  Int64 stride_;
  int vocabulary_;
  int tiles_;
  TileSummary* summaries_;
  sampling::Settings settings_;
  float decay_ = 0;
  float greatest_ = 0;
};

template <class Config>
void SampleRows(const SampleLaunch& launch) {
  __shared__ bool last;
  const int row = blockIdx.x / launch.blocks_per_row;
  const int block = blockIdx.x % launch.blocks_per_row;
  AwaitPreviousKernel(row, block);
  const Int64 live = launch.live != nullptr ? *launch.live : 0;
  const bool faulted = launch.fault->instruction != 0;
  const Counter arrivals(launch.counters + row, launch.blocks_per_row);
  const bool counts = threadIdx.x == 0 && launch.blocks_per_row > 1;
  const CounterWord found = counts ? arrivals.Peek() : 0;
  RowSampler<typename Config::Logit, Config::kStrict> sampler(launch, row);
  sampler.Summarise(block, launch.blocks_per_row);
  if (counts) arrivals.Open(found);
  __syncthreads();
  if (launch.blocks_per_row > 1) {
    if (counts) last = arrivals.ArriveLast();
    __syncthreads();
    if (!last) return;
  }
  const float* min_p =
      launch.min_p.data != nullptr ? &launch.min_p[row] : nullptr;
  sampler.Pick(launch.offset + live * launch.offset_slope, min_p,
               [&](Int64 token) {
                 (&launch.tokens[row])[live * launch.tokens_slope] =
                     faulted ? sampling::kAfterFault : token;
               });
}

}  // namespace graft::cuda

// A warp's gradients in the making, and the arithmetic between its products.
// The first two products of a round give scores and `slopes`, the gradients of
// the weights. Those become weights and the gradients of the scaled scores,
// which the other products add up.
#pragma once

#include "graft/backends/cuda/backward/job.cuh"
#include "graft/backends/cuda/backward/store.cuh"
#include "graft/backends/cuda/flash/score_policy.cuh"
#include "graft/backends/cuda/flash/softmax.cuh"

namespace graft::cuda {

// The gradients of the queries. The softmax runs online, as in the forward
// kernels, so no log-sum-exp is read.
template <class Config>
class QuerySums {
 public:
  using First = PairOf<Config, 0>;

  // `products` has dO times the outputs; those of the warp's own rows start at
  // column 8 * `first_group`. Since the slopes come from the same instructions,
  // the two cancel exactly where an output is one of the values.
  template <class Products>
  void TakeMeans(const Products& products, int first_group) {
    const int row = RowInWarp(0);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float own = 0;
#pragma unroll
      for (int group = half; group < Products::kGroups; group += kHalves) {
        const float* pair = products.at[group] + 2 * half;
        if (group == first_group + half) own = row % 2 == 0 ? pair[0] : pair[1];
      }
      means_[half] = __shfl_sync(kAllLanes, own, row / 2, 4) * kShrink;
    }
  }

  void Centre(const Summaries*, Scores<Config>& slopes) const {
    slopes.ForEach([&](float& slope, int, int place) {
      slope = fmaf(slope, kShrink, -means_[place / 2]);
    });
  }

  void Weigh(const Summaries*, float scale, Scores<Config>& scores) {
    // A bias can be too large to be multiplied before it is subtracted.
    if constexpr (Config::kHalfProducts && !Config::kBias) {
      moved_ = softmax_.Weigh(scores, scale, kHeadroom);
    } else {
      softmax_.Absorb(scores);
    }
  }

  // Comes between Weigh and the addition of its tile.
  void Rescale() {
    if (moved_) softmax_.Rescale();
  }

  Outputs<First>& first() { return softmax_.sums(); }

  // `first_row` is the warp's. All threads that compute call it.
  void Finish(const BackwardLaunch& p, const Job<Config>& job, int first_row) {
    float gains[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float total = softmax_.Total(half);
      gains[half] = total == 0 ? 0 : p.scale * __fdividef(1 / kShrink, total);
      const int row = first_row + RowInWarp(half);
      if (row < job.rows && QuadLane() == 0) {
        Summarise(p, job, row, ShiftFor(softmax_.greatest(half)),
                  total == 0 ? -Infinity() : -log2f(total),
                  means_[half] / kShrink);
      }
    }
    StoreGradient<0>(p, job, first_row, first(),
                     [&](int half) { return gains[half]; });
    // The queries that fill the last tile weigh nothing.
    const int end = job.first_row + job.rows < p.rows
                        ? 0
                        : p.summary_pitch * Summaries::kQueries - job.first_row;
#pragma unroll 1
    for (int first = job.rows; first < end; first += Config::kThreads) {
      if (const int row = first + threadIdx.x; row < end)
        Summarise(p, job, row, 0, -Infinity(), 0);
    }
  }

 private:
  static constexpr int kHalves = Scores<Config>::kHalves;
  // Weights stay below 2^kHeadroom, and slopes shrink by as much, so that their
  // product fits f16 whenever the slope does.
  static constexpr int kHeadroom = 4;
  static constexpr float kShrink =
      kSame<typename Config::Element, Float16> ? 1.0F / (1 << kHeadroom) : 1;

  static void Summarise(const BackwardLaunch& p, const Job<Config>& job,
                        unsigned row, float greatest, float offset,
                        float mean) {
    Summaries& to = *job.SummariesOf(p, job.head, job.first_row + row);
    const unsigned place = row % Summaries::kQueries;
    to.pairs[place / 2].greatest[place % 2] = greatest;
    to.pairs[place / 2].offset[place % 2] = offset;
    to.means[place] = mean;
  }

  OnlineSoftmax<First> softmax_;
  float means_[kHalves] = {};
  bool moved_ = false;
};

// The gradients of the keys and the values. Columns are queries here.
template <class Config>
class KeySums {
 public:
  static void Centre(const Summaries* summaries, Scores<Config>& slopes) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 means =
          reinterpret_cast<const float2*>(summaries[group].means)[QuadLane()];
#pragma unroll
      for (int place = 0; place < kPlaces; ++place)
        slopes.at[group][place] -= place % 2 == 0 ? means.x : means.y;
    }
  }

  static void Weigh(const Summaries* summaries, float scale,
                    Scores<Config>& scores) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Summaries::Pair pair = summaries[group].pairs[QuadLane()];
#pragma unroll
      for (int place = 0; place < kPlaces; ++place) {
        float& score = scores.at[group][place];
        score = FastExp2(fmaf(score - pair.greatest[place % 2], scale * kLog2E,
                              pair.offset[place % 2]));
      }
    }
  }

  static void Rescale() {}

  Outputs<PairOf<Config, 0>>& first() { return keys_; }
  Outputs<PairOf<Config, 1>>& second() { return values_; }

  void Finish(const BackwardLaunch& p, const Job<Config>& job, int first_row) {
    StoreGradient<0>(p, job, first_row, keys_, [&](int) { return p.scale; });
    StoreGradient<1>(p, job, first_row, values_, [](int) { return 1.0F; });
  }

 private:
  static constexpr int kGroups = Scores<Config>::kGroups;
  static constexpr int kPlaces = 2 * Scores<Config>::kHalves;

  Outputs<PairOf<Config, 0>> keys_;
  Outputs<PairOf<Config, 1>> values_;
};

// Where a warp's tile lies among all scores.
struct TileCorner {
  int row;
  int column;
  // Only for a bias or a mask.
  int batch = 0;
  int query_head = 0;
};

template <class Config>
void AddBiasAndMask(const BackwardLaunch& p, TileCorner corner,
                    Scores<Config>& scores) {
#pragma unroll
  for (int half = 0; half < Scores<Config>::kHalves; ++half) {
    const int row = min(corner.row + RowInWarp(half), p.rows - 1);
    scores.ForRow(half, [&](float& score, int group, int place) {
      const int column =
          min(corner.column + KeyInTile(group, place), p.columns - 1);
      const auto offset = [&](const attention::Strided& side) {
        return corner.batch * side.batch + corner.query_head * side.head +
               (Config::kOwnsKeys ? column : row) * side.token +
               (Config::kOwnsKeys ? row : column) * side.channel;
      };
      if constexpr (Config::kBias) {
        score += ToFloat(static_cast<const typename Config::Bias*>(
            p.bias.data)[offset(p.bias)]);
      }
      if constexpr (Config::kMask) {
        if (static_cast<const Bool8*>(p.mask.data)[offset(p.mask)].bits == 0)
          score = -Infinity();
      }
    });
  }
}

// Without a window, queries see keys up to a bound and keys are seen from one
// on. The Summaries hide the queries beyond the last.
template <class Config>
void HideOutsideBand(const BackwardLaunch& p, TileCorner corner,
                     Scores<Config>& scores) {
  constexpr bool kBegins = Config::kOwnsKeys || Config::kWindow;
  constexpr bool kEnds = !Config::kOwnsKeys || Config::kWindow;
  const auto end_of = [&](int row) { return min(row + p.most + 1, p.columns); };
  if ((!kBegins ||
       corner.column >= corner.row + Config::kWarpRows - 1 + p.least) &&
      (!kEnds || corner.column + Config::kTileKeys <= end_of(corner.row)))
    return;
  const int first = corner.column + KeyInTile(0, 0);
#pragma unroll
  for (int half = 0; half < Scores<Config>::kHalves; ++half) {
    const int row = corner.row + RowInWarp(half);
    const int begin = row + p.least - first;
    const int end = end_of(row) - first;
    scores.ForRow(half, [&](float& score, int group, int column) {
      const int place = 8 * group + column;
      if ((kBegins && place < begin) || (kEnds && place >= end))
        score = -Infinity();
    });
  }
}

// Turns a round's two products into the factors of its sums. The slopes are not
// touched before `await_slopes` has been called.
template <class Config, class Sums, class Await>
void Differentiate(const BackwardLaunch& p, TileCorner corner,
                   const Summaries* summaries, Sums& sums,
                   Scores<Config>& scores, Scores<Config>& slopes,
                   Await await_slopes) {
  const auto centre = [&] {
    await_slopes();
    sums.Centre(summaries, slopes);
  };
  // Neither product may contract with the subtraction of the greatest score.
  if constexpr (Config::kSoftcap) {
    centre();
    const float scale = __fdividef(p.scale, p.softcap);
    scores.ForEach([&](float& score, int group, int place) {
      const float bent =
          Config::kFastTanh ? FastTanh(score * scale) : tanhf(score * scale);
      slopes.at[group][place] *= fmaf(-bent, bent, 1);
      score = __fmul_rn(bent, p.softcap);
    });
  } else if constexpr (!Config::kFoldsScale) {
    scores.ForEach(
        [&](float& score, int, int) { score = __fmul_rn(score, p.scale); });
  }
  if constexpr (Config::kBias || Config::kMask)
    AddBiasAndMask<Config>(p, corner, scores);
  HideOutsideBand<Config>(p, corner, scores);
  sums.Weigh(summaries, Config::kFoldsScale ? p.scale : 1, scores);
  if constexpr (!Config::kSoftcap) centre();
  slopes.ForEach([&](float& slope, int group, int place) {
    slope *= scores.at[group][place];
  });
}

template <class Config>
auto NewSums() {
  if constexpr (Config::kOwnsKeys) {
    return KeySums<Config>();
  } else {
    return QuerySums<Config>();
  }
}

template <class Config>
using SumsOf = decltype(NewSums<Config>());

}  // namespace graft::cuda

// Turns a tile of dot products into scores: scale, softcap, ALiBi, bias, mask,
// the score program, then the keys that position hides.
#pragma once

#include "graft/backends/cuda/flash/schedule.cuh"
#include "graft/backends/cuda/tile/fragment.cuh"

namespace graft::cuda {

// Where a score lies, for Config::RunProgram.
struct ScorePlace {
  int batch;
  int head;
  int query;
  int key;  // It may be beyond the last, whose side elements it then reads.
  Int64 position;
  int last_key;
};

template <class T>
auto ReadSide(const attention::Side& side, Int64 offset) {
  return Widen(static_cast<const T*>(side.at.data)[offset]);
}

template <class Index>
int ClampTo(Index index, int last) {
  return static_cast<int>(max(min(index, Index{last}), Index{0}));
}

// To about 3e-7 of 1, which is coarser near zero than tanhf.
inline float FastTanh(float x) {
  return 1 - __fdividef(2, 1 + FastExp2(x * (2 * kLog2E)));
}

template <class Config>
class ScorePolicy {
  static constexpr int kHalves = Scores<Config>::kHalves;
  static constexpr int kMaskWords = (Config::kTileKeys + 31) / 32;
  static constexpr bool kRowMask = Config::kMask && !Config::kKeyMask;
  static_assert(!kRowMask || Config::kTileKeys <= 128, "one bit a score");

 public:
  // A tile's bias and mask, read ahead of the wait for its keys.
  struct Sides {
    Scores<Config> bias;
    unsigned hidden[kHalves] = {};
    // A list, or a mask that all rows share: a key for each lane.
    unsigned char kept[kMaskWords] = {};
  };

  // `first_row` is the warp's. `row_scales` undoes what PrepareQueries did.
  ScorePolicy(const Params& p, const Work<Config>& work, int first_row,
              const float* row_scales, const PlainKeys& plain)
      : p_(p),
        work_(work),
        batch_(work.request.index),
        kept_prefix_(work.request.kept_prefix),
        last_key_(work.tiles.key_end - 1),
        plain_(plain) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      // Rows of padding behave as the last real one.
      const int row = min(first_row + RowInWarp(half), work.rows - 1);
      Row& own = rows_[half];
      own.query = work.Query(p, row);
      own.head = work.Head(p, row);
      own.position = Position(p, work.request, own.query);
      own.visible = VisibleKeys(p, work.request, own.query);
      own.scale = Config::kScaledCache ? p.scale * row_scales[row] : p.scale;
      if constexpr (Config::kSoftcap) own.scale /= p.softcap;
      if constexpr (Config::kAlibi) own.slope = p.alibi.At(own.head);
      if constexpr (Config::kBias)
        own.bias = static_cast<const typename Config::Bias*>(p.bias.data) +
                   work.Offset(p, p.bias, row);
      if constexpr (Config::kMask)
        own.mask = static_cast<const Bool8*>(p.mask.data) +
                   work.Offset(p, p.mask, row);
    }
  }

  // Whether Apply returns the same factor for every tile.
  static constexpr bool kOneScale = !Config::kSurveyed || Config::kFoldsScale;
  // That factor, or else 1.
  float pending_scale() const { return Config::kFoldsScale ? p_.scale : 1; }

  Sides ReadSides(int first_key) const {
    Sides sides;
    if (IsPlain(first_key)) return sides;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sides.bias.ForRow(half, [&](float& bias, int group, int column) {
        const int key = min(first_key + KeyInTile(group, column), last_key_);
        if constexpr (Config::kBias)
          bias = ToFloat(rows_[half].bias[key * p_.bias.channel]);
        if constexpr (kRowMask) {
          sides.hidden[half] |=
              unsigned{rows_[half].mask[key * p_.mask.channel].bits == 0}
              << (2 * group + column);
        }
      });
    }
#pragma unroll
    for (int word = 0; Config::kKeyMask && word < kMaskWords; ++word) {
      const int key =
          min(first_key + 32 * word + static_cast<int>(threadIdx.x % 32),
              last_key_);
      sides.kept[word] =
          Config::kListed
              ? ListedKey(p_, work_.request, work_.kv_head, key) >= 0
              : rows_[0].mask[key * p_.mask.channel].bits;
    }
    return sides;
  }

  // Returns what the scores are still to be multiplied by. Whole warps call it.
  float Apply(int first_key, const Sides& sides, Scores<Config>& scores) const {
    if (!IsPlain(first_key)) {
      ModifyAll(first_key, sides, scores);
      HideByPosition(first_key, scores);
      return pending_scale();
    }
    if (Config::kFinishesRows) return kOneScale ? p_.scale : plain_.scale;
    scores.ForEach([&](float& score, int, int) {
      score = __fmul_rn(score, plain_.scale);
    });
    return 1;
  }

 private:
  struct Row {
    int query;
    int head;
    Int64 position;
    attention::KeySpan visible;
    float scale;
    float slope;
    const typename Config::Bias* bias;
    const Bool8* mask;
  };

  bool IsPlain(int first_key) const {
    return Config::kSurveyed && plain_.Has(first_key);
  }

  void ModifyAll(int first_key, const Sides& sides,
                 Scores<Config>& scores) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      Modify(first_key, sides, half, scores);
    if constexpr (Config::kKeyMask) MaskKeys(sides, scores);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Row& row = rows_[half];
      if constexpr (Config::kProgram) {
        scores.ForRow(half, [&](float& score, int group, int column) {
          score = Config::RunProgram(
              p_, score,
              {batch_, row.head, row.query,
               first_key + KeyInTile(group, column), row.position, last_key_});
        });
      }
    }
  }

  void Modify(int first_key, const Sides& sides, int half,
              Scores<Config>& scores) const {
    const Row& row = rows_[half];
    const float ahead = first_key + KeyInTile(0, 0) - row.position;
    scores.ForRow(half, [&](float& score, int group, int column) {
      // Not contracted with the later subtraction of the maximum, which must
      // give exactly zero for the greatest score.
      if constexpr (!Config::kFoldsScale) score = __fmul_rn(score, row.scale);
      if constexpr (Config::kSoftcap)
        score = __fmul_rn(p_.softcap,
                          Config::kFastTanh ? FastTanh(score) : tanhf(score));
      if constexpr (Config::kAlibi)
        score += row.slope * (ahead + (8 * group + column));
      if constexpr (Config::kBias)
        score += sides.bias.at[group][2 * half + column];
      if (kRowMask && (sides.hidden[half] >> (2 * group + column) & 1) != 0)
        score = p_.mask_fill;
    });
  }

  // Most tiles have no padding, and cost only the votes.
  void MaskKeys(const Sides& sides, Scores<Config>& scores) const {
    unsigned hidden[kMaskWords];
    unsigned any = 0;
#pragma unroll
    for (int word = 0; word < kMaskWords; ++word)
      any |= hidden[word] = __ballot_sync(kAllLanes, sides.kept[word] == 0);
    if (any == 0) return;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      scores.ForRow(half, [&](float& score, int group, int column) {
        if ((hidden[group / 4] >> 2 * QuadLane() >> (group % 4 * 8 + column) &
             1) != 0)
          score = p_.mask_fill;
      });
    }
  }

  void HideByPosition(int first_key, Scores<Config>& scores) const {
    // A lane's rows are in the order of their positions.
    if (rows_[0].visible.end - first_key >= Config::kTileKeys &&
        (!Config::kWindow || first_key >= rows_[kHalves - 1].visible.begin))
      return;
    const int first = first_key + KeyInTile(0, 0);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const attention::KeySpan& visible = rows_[half].visible;
      const attention::KeySpan own = {
          Config::kWindow ? visible.begin - first : 0, visible.end - first};
      scores.ForRow(half, [&](float& score, int group, int column) {
        if (!own.Shows(8 * group + column, kept_prefix_ - first))
          score = -Infinity();
      });
    }
  }

  const Params& p_;
  const Work<Config>& work_;
  int batch_;
  int kept_prefix_;
  int last_key_;
  const PlainKeys& plain_;
  Row rows_[kHalves];
};

}  // namespace graft::cuda

// Turns a tile of dot products into scores: scale, softcap, ALiBi, bias, mask,
// then the keys that position hides.
#pragma once

#include "graft/backends/cuda/kernels/flash/fragment.cuh"
#include "graft/backends/cuda/kernels/flash/schedule.cuh"

namespace graft::cuda {

template <class Config>
class ScorePolicy {
 public:
  // A tile's bias and mask, read ahead of the wait for its keys.
  struct Sides {
    Scores<Config> bias;
    unsigned hidden[Scores<Config>::kHalves] = {};
  };

  // `first_row` is the warp's. `row_scales` undoes what PrepareQueries did.
  ScorePolicy(const Params& p, const Work<Config>& work, int first_row,
              const float* row_scales)
      : p_(p),
        kept_prefix_(work.request.kept_prefix),
        last_key_(work.tiles.key_end - 1) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      // Rows of padding behave as the last real one.
      const int row = min(first_row + RowInWarp(half), work.rows - 1);
      Row& own = rows_[half];
      own.visible = VisibleKeys(p, work.request, work.Query(p, row));
      own.scale = Config::kScaledCache ? p.scale * row_scales[row] : p.scale;
      if constexpr (Config::kAlibi) {
        own.slope = p.alibi.At(work.Head(p, row));
        own.position = Position(p, work.request, work.Query(p, row));
      }
      if constexpr (Config::kBias)
        own.bias = static_cast<const typename Config::Bias*>(p.bias.data) +
                   work.Offset(p, p.bias, row);
      if constexpr (Config::kMask)
        own.mask = static_cast<const Bool8*>(p.mask.data) +
                   work.Offset(p, p.mask, row);
    }
  }

  Sides ReadSides(int first_key) const {
    Sides sides;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sides.bias.ForRow(half, [&](float& bias, int group, int column) {
        const int key = min(first_key + KeyInTile(group, column), last_key_);
        if constexpr (Config::kBias)
          bias = ToFloat(rows_[half].bias[key * p_.bias.channel]);
        if constexpr (Config::kMask) {
          sides.hidden[half] |=
              (rows_[half].mask[key * p_.mask.channel].bits == 0)
              << (2 * group + column);
        }
      });
    }
    return sides;
  }

  void Apply(int first_key, const Sides& sides, Scores<Config>& scores) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Row& row = rows_[half];
      scores.ForRow(half, [&](float& score, int group, int column) {
        // Not contracted with the later subtraction of the maximum, which must
        // give exactly zero for the greatest score.
        score = __fmul_rn(score, row.scale);
        if constexpr (Config::kSoftcap)
          score = __fmul_rn(p_.softcap, tanhf(score / p_.softcap));
        if constexpr (Config::kAlibi)
          score +=
              row.slope * (first_key + KeyInTile(group, column) - row.position);
        if constexpr (Config::kBias)
          score += sides.bias.at[group][2 * half + column];
        if (Config::kMask &&
            (sides.hidden[half] >> (2 * group + column) & 1) != 0)
          score = p_.mask_fill;
      });
      if (first_key >= row.visible.begin &&
          row.visible.end - first_key >= Config::kTileKeys)
        continue;
      scores.ForRow(half, [&](float& score, int group, int column) {
        if (!row.visible.Shows(first_key + KeyInTile(group, column),
                               kept_prefix_))
          score = -Infinity();
      });
    }
  }

 private:
  static constexpr int kHalves = Scores<Config>::kHalves;

  struct Row {
    attention::KeySpan visible;
    float scale;
    float slope;
    Int64 position;
    const typename Config::Bias* bias;
    const Bool8* mask;
  };

  const Params& p_;
  int kept_prefix_;
  int last_key_;
  Row rows_[kHalves];
};

}  // namespace graft::cuda

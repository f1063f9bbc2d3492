// Brings queries, keys and values into shared memory.
#pragma once

#include "graft/backends/cuda/flash/schedule.cuh"
#include "graft/backends/cuda/tile/row_tile.cuh"

namespace graft::cuda {

template <class Config>
using QueryRows =
    RowTile<typename Config::Element, Config::kHeadDim, Config::kPaddedHeadDim,
            Config::kQueryCopyBytes, Config::kHopper * Config::kBlockRows>;
template <class Config>
using KeyRows =
    RowTile<typename Config::Cache, Config::kKeyDim, Config::kPaddedKeyDim,
            Config::kCacheCopyBytes, Config::kHopper * Config::kTileKeys>;
template <class Config>
using ValueRows =
    RowTile<typename Config::Cache, Config::kValueDim, Config::kPaddedValueDim,
            Config::kCacheCopyBytes, Config::kHopper * Config::kTileKeys>;
// The channels of a key that are its value's.
template <class Config>
inline constexpr int kLatentChannels = Config::kHeadDim - Config::kKeyDim;

template <class Config>
void LoadQueries(const Params& p, const Work<Config>& work, char* tile) {
  const auto* queries =
      static_cast<const typename Config::Element*>(p.query.data);
  QueryRows<Config>::template Load<Config::kBlockRows, Config::kThreads>(
      tile, threadIdx.x, work.rows, p.query.channel, [&](int row, int down) {
        return queries + work.Offset(p, p.query, row + down);
      });
  CommitCopies();
}

// The cache rows, pages or listed keys of one team's tiles. Loads return in
// order, so a look-up that followed the copies of a tile would let no further
// tile start until those were done. The lanes of a warp look many tiles ahead
// instead.
template <class Config>
class TileRows {
 public:
  static constexpr bool kLooksUp = Config::kPageSize > 0 || Config::kListed;
  static constexpr unsigned kPageSize =
      Config::kPageSize == 0 ? ~0U : Config::kPageSize;
  // A tile has an entry for each run of this many keys.
  static constexpr int kRunKeys =
      Config::kListed                              ? 1
      : Config::kPageSize % Config::kTileKeys == 0 ? Config::kTileKeys
      : Config::kTileKeys % kPageSize == 0         ? kPageSize
                                                   : 1;
  static constexpr int kEntries = Config::kTileKeys / kRunKeys;
  static_assert(32 % kEntries == 0);

  TileRows(const FlashLaunch& launch, const Work<Config>& work, int first_tile)
      : p_(launch.params),
        work_(work),
        last_row_(launch.limits.cache_rows - 1) {
    if constexpr (kLooksUp) {
      ahead_ = LookUp(first_tile);
    } else if (Config::kPacked && p_.slots.data != nullptr) {
      rows_ = Safe(
          ReadIndex(p_.slots, Int64{work.request.index} * p_.slots.stride));
    } else {
      rows_ = work.request.index;
    }
  }

  // To the team's next tile. Whole warps call this and the next.
  void Advance(int tile) {
    if constexpr (kLooksUp) {
      lane_ = (lane_ + kEntries) % 32;
      if (lane_ != 0) return;
      rows_ = Safe(ahead_);
      ahead_ = LookUp(tile + 32 / kEntries * work_.tile_step());
    }
  }
  int operator[](unsigned entry) const {
    return !kLooksUp ? rows_ : __shfl_sync(kAllLanes, rows_, lane_ + entry);
  }

 private:
  int LookUp(int first_tile) const {
    const unsigned lane = threadIdx.x % 32;
    const int tile = first_tile + lane / kEntries * work_.tile_step();
    if (tile >= work_.tiles.count) return 0;
    const unsigned key =
        work_.tiles.FirstKey(tile) + lane % kEntries * kRunKeys;
    if (key >= work_.tiles.key_end) return 0;
    if (Config::kListed)
      return ListedKey(p_, work_.request, work_.kv_head, key);
    return ReadIndex(p_.pages, work_.request.index * p_.pages_row +
                                   Int64{key / kPageSize} * p_.pages.stride);
  }

  // Blocks that deal for themselves do not wait for the prologue's checks.
  int Safe(unsigned row) const {
    return Config::kDealtPerLane > 0 ? min(row, last_row_) : row;
  }

  const Params& p_;
  const Work<Config>& work_;
  unsigned last_row_;
  int rows_ = 0;
  int ahead_ = 0;
  unsigned lane_ = 32 - kEntries;  // That has the tile's first entry.
};

// A ring of key and value tiles for one team: the warps that share those tiles.
template <class Config>
class TileRing {
 public:
  static constexpr int kTeamThreads = 32 * Config::kTeamWarps;
  static constexpr int kKeyBytes = Config::kTileKeys * KeyRows<Config>::kPitch;
  static constexpr int kStageBytes =
      kKeyBytes + Config::kTileKeys * ValueRows<Config>::kPitch;
  static constexpr int kBytes = Config::kStages * kStageBytes;

  TileRing(const FlashLaunch& launch, const Work<Config>& work, int team,
           char* rings)
      : p_(launch.params),
        work_(work),
        team_(team),
        ring_(rings + team * kBytes),
        next_tile_(work.first_tile() + team),
        rows_(launch, work, next_tile_) {}

  // Requests a tile for every stage.
  void Fill() {
#pragma unroll 1
    for (int stage = 0; stage < Config::kStages; ++stage) Request(stage);
  }

  // Waits for the oldest tile.
  void Acquire() const {
    AwaitCopies<Config::kStages - 1>();
    SyncTeam();
  }
  const char* keys() const { return ring_ + stage_ * kStageBytes; }
  const char* values() const { return keys() + kKeyBytes; }

  // Hands the oldest tile's stage to the next tile.
  void Release() {
    SyncTeam();
    Request(stage_);
    stage_ = stage_ + 1 == Config::kStages ? 0 : stage_ + 1;
  }

 private:
  using Cache = typename Config::Cache;
  using Rows = TileRows<Config>;

  void SyncTeam() const {
    if constexpr (Config::kTeamWarps == 1) {
      __syncwarp();
    } else if constexpr (Config::kTeams == 1) {
      __syncthreads();
    } else {
      SyncThreadsOf<kTeamThreads>(1 + team_);
    }
  }

  template <class Tile>
  void Load(const attention::Strided& cache, char* tile,
            unsigned first_key) const {
    const Cache* head =
        static_cast<const Cache*>(cache.data) + work_.kv_head * cache.head;
    Tile::template Load<Config::kTileKeys, kTeamThreads>(
        tile, threadIdx.x % kTeamThreads, work_.tiles.key_end - first_key,
        cache.channel,
        [&](unsigned row, unsigned down) -> const Cache* {
          if constexpr (Config::kListed) {
            const int key = rows_[row + down];
            return key < 0 ? nullptr
                           : head + work_.request.index * cache.batch +
                                 key * cache.token;
          }
          const unsigned key = first_key + row + down;
          return head + rows_[(row + down) / Rows::kRunKeys] * cache.batch +
                 (Config::kPageSize > 0 ? key % Rows::kPageSize : key) *
                     cache.token;
        },
        RowRuns<Rows::kRunKeys, Config::kReadsOnce, Config::kListed>{
            cache.token});
  }

  void Request(int stage) {
    if (next_tile_ < work_.tiles.count) {
      const int first_key = work_.tiles.FirstKey(next_tile_);
      rows_.Advance(next_tile_);
      if constexpr (Config::kKeyDim > 0)
        Load<KeyRows<Config>>(p_.key, ring_ + stage * kStageBytes, first_key);
      Load<ValueRows<Config>>(p_.value, ring_ + stage * kStageBytes + kKeyBytes,
                              first_key);
      next_tile_ += work_.tile_step();
    }
    CommitCopies();
  }

  const Params& p_;
  const Work<Config>& work_;
  int team_;
  char* ring_;
  int next_tile_;
  int stage_ = 0;
  Rows rows_;
};

}  // namespace graft::cuda

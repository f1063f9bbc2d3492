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
    RowTile<typename Config::Cache, Config::kHeadDim, Config::kPaddedHeadDim,
            Config::kCacheCopyBytes, Config::kHopper * Config::kTileKeys>;
template <class Config>
using ValueRows =
    RowTile<typename Config::Cache, Config::kValueDim, Config::kPaddedValueDim,
            Config::kCacheCopyBytes, Config::kHopper * Config::kTileKeys>;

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

// A ring of key and value tiles for one team: the warps that share those tiles.
template <class Config>
class TileRing {
 public:
  static constexpr int kTeamThreads = 32 * Config::kRowWarps;
  static constexpr int kKeyBytes = Config::kTileKeys * KeyRows<Config>::kPitch;
  static constexpr int kStageBytes =
      kKeyBytes + Config::kTileKeys * ValueRows<Config>::kPitch;
  static constexpr int kBytes = Config::kStages * kStageBytes;

  TileRing(const Params& p, const Work<Config>& work, int team, char* rings)
      : p_(p),
        work_(work),
        team_(team),
        ring_(rings + team * kBytes),
        next_tile_(work.first_tile() + team) {
    if constexpr (Config::kPageSize == 0)
      row_ = Config::kPacked ? CacheRow(p, work.request) : work.request.index;
    LookUpPage();
  }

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
  static constexpr bool kTileSpansPages =
      Config::kPageSize % Config::kTileKeys != 0;
  static constexpr unsigned kPageSize =
      Config::kPageSize == 0 ? ~0U : Config::kPageSize;
  static_assert(!kTileSpansPages || Config::kTileKeys <= 32,
                "a lane holds the page of each key");

  void SyncTeam() const {
    if constexpr (Config::kRowWarps == 1) {
      __syncwarp();
    } else if constexpr (Config::kTeams == 1) {
      __syncthreads();
    } else {
      SyncThreadsOf<kTeamThreads>(1 + team_);
    }
  }

  // Runs a tile ahead of the copies, so that they never wait for the table.
  void LookUpPage() {
    if constexpr (Config::kPageSize > 0) {
      if (next_tile_ >= work_.tiles.count) return;
      const unsigned key = work_.tiles.FirstKey(next_tile_) +
                           (kTileSpansPages ? threadIdx.x % 32 : 0);
      if (key < work_.tiles.key_end)
        row_ = PageOf(p_, work_.request, key / kPageSize);
    }
  }

  template <class Rows>
  void Load(const attention::Strided& cache, char* tile,
            unsigned first_key) const {
    const Cache* head =
        static_cast<const Cache*>(cache.data) + work_.kv_head * cache.head;
    const Cache* first =
        head + row_ * cache.batch +
        (Config::kPageSize > 0 ? first_key % kPageSize : first_key) *
            cache.token;
    Rows::template Load<Config::kTileKeys, kTeamThreads>(
        tile, threadIdx.x % kTeamThreads, work_.tiles.key_end - first_key,
        cache.channel, [&](int row, int down) {
          if constexpr (kTileSpansPages) {
            return head +
                   __shfl_sync(kAllLanes, row_, row + down) * cache.batch +
                   (first_key + row + down) % kPageSize * cache.token;
          } else {
            return first + row * cache.token + down * cache.token;
          }
        });
  }

  void Request(int stage) {
    if (next_tile_ < work_.tiles.count) {
      const int first_key = work_.tiles.FirstKey(next_tile_);
      Load<KeyRows<Config>>(p_.key, ring_ + stage * kStageBytes, first_key);
      Load<ValueRows<Config>>(p_.value, ring_ + stage * kStageBytes + kKeyBytes,
                              first_key);
      next_tile_ += work_.tile_step();
      LookUpPage();
    }
    CommitCopies();
  }

  const Params& p_;
  const Work<Config>& work_;
  int team_;
  char* ring_;
  int next_tile_;
  int stage_ = 0;
  int row_ = 0;  // The cache row, or the page of the next tile.
};

}  // namespace graft::cuda

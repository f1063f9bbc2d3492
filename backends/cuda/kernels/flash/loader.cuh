// Brings queries, keys and values into shared memory.
#pragma once

#include "graft/backends/cuda/kernels/flash/schedule.cuh"
#include "graft/backends/cuda/kernels/ptx.cuh"

namespace graft::cuda {

// Rows of `kWidth` elements in shared memory, padded with zeros to `kPadded`.
// Rows start on the 128-byte lines that asynchronous copies move whole, and
// their 16-byte chunks are permuted so that eight rows use different banks.
template <class T, int kWidth, int kPadded, int kCopyBytes>
struct RowTile {
  static constexpr int kPitch = RowPitch(kPadded * sizeof(T));
  static constexpr int kLine = kPitch < 128 ? kPitch : 128;

  // Where a byte of a row lies.
  static unsigned Offset(unsigned row, unsigned byte) {
    return (row * kPitch + byte) ^ (row * kLine / 128 % (kLine / 16) * 16);
  }

  // The same from the Offset of another place: `rows` is a multiple of 8, and
  // `bytes` shares no bit with that place's byte. Constants fold into
  // addresses.
  static unsigned Move(unsigned offset, unsigned rows, unsigned bytes) {
    return (offset ^ bytes % kLine) + rows * kPitch + bytes / kLine * kLine;
  }

  // `kThreads` threads copy `valid_rows` rows and zero the rest. All call
  // `source(a, b)` alike for the first element of row a + b.
  template <int kRows, int kThreads, class Source>
  static void Load(char* tile, unsigned thread, int valid_rows,
                   Int64 channel_stride, Source source) {
    constexpr int kPerChunk = kCopyBytes / sizeof(T);
    // The threads of a row cover one line, or two if that divides the row.
    constexpr unsigned kSpan = kPitch % 256 == 0 ? 256 : kLine;
    constexpr unsigned kAcross =
        kSpan / kCopyBytes < kThreads ? kSpan / kCopyBytes : kThreads;
    constexpr int kDown = kThreads / kAcross;
    // Copies that pass through registers must not all be in flight at once.
    constexpr bool kAsynchronous = __CUDA_ARCH__ >= 800 && kCopyBytes >= 8;
    const int first_row = thread / kAcross;
#pragma unroll(kAsynchronous ? kRows : 1)
    for (int down = 0; down < kRows; down += kDown) {
      const T* from = source(first_row, down);
      const int row = first_row + down;
      if ((kRows % kDown != 0 && row >= kRows) ||
          (kThreads % kAcross != 0 && first_row == kDown))
        continue;
#pragma unroll
      for (int across = 0; across < kPadded; across += kAcross * kPerChunk) {
        const int channel = thread % kAcross * kPerChunk + across;
        if (kPadded % (kAcross * kPerChunk) != 0 && channel >= kPadded)
          continue;
        CopyChunk<kCopyBytes>(
            tile + Offset(row, channel * sizeof(T)),
            reinterpret_cast<const char*>(
                from + channel * (kPerChunk == 1 ? channel_stride : 1)),
            row < valid_rows && (kWidth == kPadded || channel < kWidth));
      }
    }
  }
};

template <class Config>
using QueryRows = RowTile<typename Config::Element, Config::kHeadDim,
                          Config::kPaddedHeadDim, Config::kQueryCopyBytes>;
template <class Config>
using KeyRows = RowTile<typename Config::Cache, Config::kHeadDim,
                        Config::kPaddedHeadDim, Config::kCacheCopyBytes>;
template <class Config>
using ValueRows = RowTile<typename Config::Cache, Config::kValueDim,
                          Config::kPaddedValueDim, Config::kCacheCopyBytes>;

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

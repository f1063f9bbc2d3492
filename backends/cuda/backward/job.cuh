// Maps a block of a backward pass to its work. Config is written by
// backward_config.cc.
#pragma once

#include "graft/backends/cuda/backward/launch.h"
#include "graft/backends/cuda/flash/loader.cuh"

namespace graft::cuda {

// One of the pass's two pairs of tensors, as a Config for the parts of the
// flash kernels. Pair 0 has the queries and keys. Owned rows stand where those
// parts have queries, and streamed ones where they have keys or values.
template <class Config, int kPair>
struct PairOf : Config {
  using Cache = typename Config::Element;
  using Operand = typename Config::Element;
  static constexpr int kHeadDim = Config::kWidths[kPair];
  static constexpr int kValueDim = kHeadDim;
  static constexpr int kPaddedHeadDim = Config::kPaddedWidths[kPair];
  static constexpr int kPaddedValueDim = kPaddedHeadDim;
  static constexpr int kKeyDim = kHeadDim;
  static constexpr int kPaddedKeyDim = kPaddedHeadDim;
  static constexpr int kQueryCopyBytes = Config::kOwnCopyBytes[kPair];
  static constexpr int kCacheCopyBytes = Config::kStreamedCopyBytes[kPair];
};

template <class Config, int kPair>
using OwnRows = QueryRows<PairOf<Config, kPair>>;
template <class Config, int kPair>
using StreamedRows = KeyRows<PairOf<Config, kPair>>;

// A block's own rows lie in shared memory pair by pair, and so does a tile.
template <class Config>
struct BackwardLayout {
  static constexpr int kSecondOwn =
      Config::kBlockRows * OwnRows<Config, 0>::kPitch;
  static constexpr int kOwnBytes =
      kSecondOwn + Config::kBlockRows * OwnRows<Config, 1>::kPitch;
  static constexpr int kSecondTile =
      Config::kTileKeys * StreamedRows<Config, 0>::kPitch;
  static constexpr int kTileBytes =
      kSecondTile + Config::kTileKeys * StreamedRows<Config, 1>::kPitch;
  static constexpr int kSummaryBytes = Config::kOwnsKeys * Config::kTileKeys /
                                       Summaries::kQueries * sizeof(Summaries);
};

// A round is one tile of columns of one head. Keys meet every head of their
// group, and take all those heads for one tile before the next.
struct Rounds {
  int begin = 0;
  int end = 0;
};

template <class Config>
struct Job {
  int batch = 0;
  int head = 0;  // Of the own rows.
  int kv_head = 0;
  int first_row = 0;
  int rows = 0;  // 0: there is no more work.
  int split = 0;
  Rounds rounds;

  static unsigned Group(const BackwardLaunch& p) {
    return Config::kOwnsKeys ? p.group : 1;
  }

  static Job Find(const BackwardLaunch& p, unsigned turn) {
    const unsigned group = Config::kOwnsKeys ? 1 : p.group;
    const unsigned splits = Config::kOwnsKeys ? p.splits : 1;
    const auto [head, piece] = PieceInTurn(turn, p.batch * p.kv_heads * group,
                                           p.row_tiles * splits, p.last_heads);
    Job job;
    job.batch = head / group / p.kv_heads;
    job.kv_head = head / group % p.kv_heads;
    job.head = Config::kOwnsKeys ? job.kv_head : job.QueryHead(p, head % group);
    // Under a causal mask the last queries and the first keys take longest.
    const int tile =
        Config::kOwnsKeys ? piece / splits : p.row_tiles - 1 - piece;
    job.first_row = tile * Config::kBlockRows;
    job.rows = min(p.rows - job.first_row, Config::kBlockRows);
    job.split = piece % splits;
    const Rounds all = job.RoundsOf(p, 0, job.rows);
    const int share = CeilDiv(all.end - all.begin, splits);
    job.rounds.begin = min(all.begin + job.split * share, all.end);
    job.rounds.end = min(job.rounds.begin + share, all.end);
    return job;
  }

  // Those of the job's rounds that `count` of its rows, from `row` on, need.
  Rounds SeenBy(const BackwardLaunch& p, int row, int count) const {
    const Rounds own = RoundsOf(p, row, count);
    const int begin = min(max(own.begin, rounds.begin), rounds.end);
    return {begin, min(max(own.end, begin), rounds.end)};
  }

  int QueryHead(const BackwardLaunch& p, int member) const {
    return kv_head * p.head_step + member * p.group_step;
  }

  template <class T>
  T* Row(const attention::Strided& tensor, int of_head, int token) const {
    return static_cast<T*>(tensor.data) + batch * tensor.batch +
           of_head * tensor.head + token * tensor.token;
  }

  Summaries* SummariesOf(const BackwardLaunch& p, int of_head,
                         unsigned query) const {
    return p.summaries +
           (Int64{batch} * p.kv_heads * p.group + of_head) * p.summary_pitch +
           query / Summaries::kQueries;
  }

 private:
  Rounds RoundsOf(const BackwardLaunch& p, int row, int count) const {
    const int first = max(first_row + row + p.least, 0);
    const int end = min(first_row + min(row + count, rows) + p.most, p.columns);
    if (row >= rows || first >= end) return {};
    const int group = Group(p);
    return {first / Config::kTileKeys * group,
            CeilDiv(end, Config::kTileKeys) * group};
  }
};

// Counts through rounds without dividing.
template <class Config>
class RoundCursor {
 public:
  RoundCursor(const BackwardLaunch& p, unsigned round)
      : column_(round / Job<Config>::Group(p) * Config::kTileKeys),
        member_(round % Job<Config>::Group(p)) {}

  int column() const { return column_; }
  int Head(const BackwardLaunch& p, const Job<Config>& job) const {
    return Config::kOwnsKeys ? job.QueryHead(p, member_) : job.kv_head;
  }

  void Advance(const BackwardLaunch& p) {
    if (Config::kOwnsKeys && ++member_ < p.group) return;
    member_ = 0;
    column_ += Config::kTileKeys;
  }

 private:
  int column_;
  int member_;
};

}  // namespace graft::cuda

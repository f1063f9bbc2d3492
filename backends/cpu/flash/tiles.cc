// The online softmax of one block over a range of key tiles.
#include "graft/backends/cpu/flash/block.h"
#include "graft/backends/cpu/flash/prepare.h"
#include "graft/backends/cpu/flash/score_evaluator.h"
#include "graft/backends/cpu/row_tile.h"

namespace graft::cpu {
namespace {

using attention::Call;
using attention::Params;
using attention::Strided;
using Tile = KeyTiles::Tile;

// Up to here, keys and values are multiplied where they lie. For more rows it
// pays to transpose the keys and to widen the values first.
constexpr int kFewRows = 16;

// What a thread keeps from task to task, so that it rarely allocates.
struct Workspace {
  Scratch queries;
  Scratch scores;
  RowTile keys;
  RowTile values;
  ScoreEvaluator program;
};

struct TileAddresses {
  RowAddresses keys;
  RowAddresses values;
};

class TileLoop {
 public:
  TileLoop(const Call& call, const Block& block, Partial to, Workspace& space)
      : call_(call),
        p_(call.params),
        block_(block),
        to_(to),
        space_(space),
        queries_(space.queries.Take(block.rows, call.head_dim)),
        scores_(space.scores.Take(block.rows, kTile)),
        plain_(p_.softcap <= 0 && p_.alibi.data == nullptr &&
               p_.bias.data == nullptr && p_.mask.data == nullptr &&
               call.program.empty()) {
    space.keys.Describe(call.cache_dtype, call.head_dim, p_.key.channel);
    space.values.Describe(call.cache_dtype, call.value_dim, p_.value.channel);
    space.program.Start(call, block.request.index);
    for (int i = 0; i < block.rows; ++i) {
      const int token = block.Token(p_, i);
      rows_[i] = {block.Head(p_, i), token, Position(p_, block.request, token)};
      spans_[i] = VisibleKeys(p_, block.request, token);
      LoadQuery(call, block.request, block.kv_head, rows_[i].head, token,
                queries_[i]);
      to.states[i] = {};
    }
    std::fill(to.sums[0], to.sums[block.rows], 0);
  }

  void Run(int first, int end) {
    const KeyTiles tiles(p_, block_);
    std::array<TileAddresses, 2> addresses;
    for (int i = first; i < end; ++i) {
      TileAddresses& now = addresses[i % 2];
      TileAddresses& next = addresses[1 - i % 2];
      if (i == first) Locate(tiles[i], now);
      Locate(tiles[std::min(i + 1, end - 1)], next);
      Attend(tiles[i], now, next);
    }
  }

 private:
  void Locate(const Tile& tile, TileAddresses& to) const {
    Locate(tile, p_.key, to.keys);
    Locate(tile, p_.value, to.values);
  }

  void Locate(const Tile& tile, const Strided& cache, RowAddresses& to) const {
    const int64_t step = cache.token * SizeOf(call_.cache_dtype);
    for (int i = 0; i < tile.count;) {
      const int key = tile.first + i;
      const auto* row = static_cast<const std::byte*>(
          Address(cache, call_.cache_dtype,
                  CacheOffset(p_, cache, block_.request, block_.kv_head, key)));
      const int run = std::min(
          tile.count - i,
          p_.page_size == 0 ? kTile : p_.page_size - key % p_.page_size);
      for (int j = 0; j < run; ++j) to[i++] = row + j * step;
    }
    std::fill(to.begin() + tile.count, to.end(), to[tile.count - 1]);
  }

  // The keys of the tile that causal and window leave to a row.
  attention::KeySpan Visible(const Tile& tile, int row) const {
    const auto within = [&](int key) {
      return std::clamp(key - tile.first, 0, tile.count);
    };
    return {tile.kept ? 0 : within(spans_[row].begin), within(spans_[row].end)};
  }

  // A row's first entry for the tile in a bias or a mask.
  const void* SideAt(const Strided& side, DType dtype, const Tile& tile,
                     int row) const {
    return Address(
        side, dtype,
        RowOffset(side, block_.request, rows_[row].head, rows_[row].query) +
            tile.first * side.channel);
  }

  bool SeesNothing(const Tile& tile, int row) const {
    const auto [begin, end] = Visible(tile, row);
    if (begin >= end) return true;
    if (p_.mask.data == nullptr || p_.mask_fill != kHidden ||
        !call_.program.empty())
      return false;
    const auto* mask =
        static_cast<const uint8_t*>(SideAt(p_.mask, DType::kBool, tile, row));
    for (int i = begin; i < end; ++i) {
      if (mask[i * p_.mask.channel] != 0) return false;
    }
    return true;
  }

  void Change(const Tile& tile, int row) {
    ScoreChange change{.scale = p_.scale,
                       .softcap = p_.softcap,
                       .first_distance = tile.first - rows_[row].position,
                       .mask_fill = p_.mask_fill};
    if (p_.alibi.data != nullptr) change.slope = p_.alibi.At(rows_[row].head);
    if (p_.bias.data != nullptr) {
      LoadRow(call_.bias_dtype, SideAt(p_.bias, call_.bias_dtype, tile, row),
              p_.bias.channel, tile.count, bias_.data());
      change.bias = bias_.data();
    }
    if (p_.mask.data != nullptr) {
      change.mask =
          static_cast<const uint8_t*>(SideAt(p_.mask, DType::kBool, tile, row));
      if (p_.mask.channel != 1 || tile.count % kLanes != 0) {
        for (int i = 0; i < tile.count; ++i)
          mask_[i] = change.mask[i * p_.mask.channel];
        change.mask = mask_.data();
      }
    }
    ChangeScores(change, tile.count, scores_[row]);
    if (!call_.program.empty())
      space_.program.Run(rows_[row], tile.first, tile.count, scores_[row]);
  }

  // Turns a row's scores into weights; false if they are all zero.
  bool WeighRow(const Tile& tile, int row) {
    if (!plain_) Change(tile, row);
    const auto [begin, end] = Visible(tile, row);
    float* weights = scores_[row];
    keep_[row] =
        Weigh(plain_ ? p_.scale : 1, begin, end, weights, to_.states[row]);
    return std::any_of(weights + begin, weights + std::max(begin, end),
                       [](float weight) { return weight != 0; });
  }

  void Attend(const Tile& tile, const TileAddresses& now,
              const TileAddresses& next) {
    int first = 0;
    int end = block_.rows;
    while (first < end && SeesNothing(tile, first)) ++first;
    while (first < end && SeesNothing(tile, end - 1)) --end;
    const int rows = end - first;
    if (rows == 0) return;
    const bool few = rows <= kFewRows;
    const Matrix queries = queries_.From(first);
    const Matrix scores = scores_.From(first);
    if (few) {
      MultiplyTransposed(queries, rows,
                         space_.keys.InPlace(now.keys, tile.count, next.keys),
                         scores);
    } else {
      MultiplyAdd(queries, rows, space_.keys.Transposed(now.keys, tile.count),
                  nullptr, scores);
    }
    bool weighty = false;
    for (int row = first; row < end; ++row) weighty |= WeighRow(tile, row);
    if (!weighty) return;
    MultiplyAdd(scores, rows,
                few ? space_.values.InPlace(now.values, tile.count, next.values)
                    : space_.values.Copied(now.values, tile.count),
                &keep_[first], to_.sums.From(first));
  }

  const Call& call_;
  const Params& p_;
  const Block& block_;
  Partial to_;
  Workspace& space_;
  Matrix queries_;
  Matrix scores_;
  bool plain_;  // Scores are only scaled.
  std::array<ScoreRow, kBlockRows> rows_;
  std::array<attention::KeySpan, kBlockRows> spans_;
  std::array<float, kBlockRows> keep_;
  std::array<float, kTile> bias_;
  std::array<uint8_t, kTile> mask_ = {};
};

}  // namespace

void AttendTiles(const Call& call, const Block& block, int first, int end,
                 Partial to) {
  thread_local Workspace space;
  TileLoop(call, block, to, space).Run(first, end);
}

}  // namespace graft::cpu

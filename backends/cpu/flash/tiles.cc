// The online softmax of one block over a range of key tiles.
#include <utility>

#include "graft/backends/cpu/flash/block.h"
#include "graft/backends/cpu/flash/prepare.h"
#include "graft/backends/cpu/flash/score_evaluator.h"
#include "graft/backends/cpu/flash/survey.h"
#include "graft/backends/cpu/vector/row_tile.h"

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
  Scratch sums;
  Scratch tails;  // The scores of a latent key's own part.
  std::vector<int> listed;
  RowTile keys;
  RowTile values;
  ScoreEvaluator program;
  TileSurvey survey;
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
        plain_(p_.softcap <= 0 && p_.alibi.data == nullptr &&
               p_.bias.data == nullptr && p_.mask.data == nullptr &&
               call.program.empty()),
        surveyed_(MayHideTiles(call)) {
    space.keys.Describe(call.cache_dtype, call.key_dim(), p_.key.channel);
    space.values.Describe(call.cache_dtype, call.value_dim, p_.value.channel);
    if (few() && space.keys.loadable() && space.values.loadable())
      longest_ = kLongestRun;
    // Rows that are a multiple of 4 KiB apart would evict each other.
    scores_ = space.scores.Take(block.rows, longest_ + kLanes);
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
    if (surveyed_) space.survey.Start(call, block, queries_, to.states);
  }

  void Run(int first, int end) {
    const KeyTiles tiles(p_, block_);
    Tile run;
    for (int i = first; i < end; ++i) {
      const Tile tile = tiles[i];
      if (SeeingRows(tile).empty()) continue;
      const TileSurvey::Finding found =
          surveyed_ ? space_.survey.Examine(tile) : TileSurvey::Finding{};
      if (found.negligible) continue;
      if (tile.first == run.first + run.count && tile.kept == run.kept &&
          found.plain_scale == run_scale_ &&
          run.count + tile.count <= longest_) {
        run.count += tile.count;
      } else {
        Attend(std::exchange(run, tile));
        run_scale_ = found.plain_scale;
      }
    }
    Attend(run);
  }

 private:
  struct RowRange {
    int first;
    int end;

    int size() const { return end - first; }
    bool empty() const { return first == end; }
  };

  bool few() const { return block_.rows <= kFewRows; }

  RowTile& Locate(const Tile& tile, const Strided& cache, RowTile& rows) const {
    const void** to = rows.Replace(tile.count);
    const int64_t step = cache.token * SizeOf(call_.cache_dtype);
    for (int i = 0; i < tile.count;) {
      const int key = p_.list.present() ? space_.listed[i] : tile.first + i;
      const auto* row = static_cast<const std::byte*>(
          Address(cache, call_.cache_dtype,
                  CacheOffset(p_, cache, block_.request, block_.kv_head, key)));
      const int run =
          p_.list.present()
              ? 1
              : std::min(tile.count - i,
                         p_.page_size == 0 ? tile.count
                                           : p_.page_size - key % p_.page_size);
      for (int j = 0; j < run; ++j) to[i++] = row + j * step;
    }
    return rows;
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

  RowRange SeeingRows(const Tile& tile) const {
    RowRange rows{0, block_.rows};
    while (!rows.empty() && SeesNothing(tile, rows.first)) ++rows.first;
    while (!rows.empty() && SeesNothing(tile, rows.end - 1)) --rows.end;
    return rows;
  }

  // Of at most kTile keys.
  void Change(const Tile& tile, int row, float* scores) {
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
    ChangeScores(change, tile.count, scores);
    if (!call_.program.empty())
      space_.program.Run(rows_[row], tile.first, tile.count, scores);
  }

  // Turns a row's scores into weights; false if they are all zero.
  bool WeighRow(const Tile& tile, int row) {
    const auto [begin, end] = Visible(tile, row);
    float* weights = scores_[row];
    keep_[row] = Weigh(plain_           ? p_.scale
                       : run_scale_ > 0 ? run_scale_
                                        : 1,
                       begin, end, tile.count, weights, to_.states[row]);
    return std::any_of(weights + begin, weights + std::max(begin, end),
                       [](float weight) { return weight != 0; });
  }

  void Multiply(Matrix queries, int rows, RowTile& keys, Matrix scores) const {
    few() ? DotRows(queries, rows, keys.InPlace(), scores)
          : MultiplyAdd(queries, rows, keys.Transposed(), nullptr, scores);
  }

  void Score(const Tile& run, RowRange rows) {
    const Matrix queries = queries_.From(rows.first);
    const Matrix scores = scores_.From(rows.first);
    Multiply(queries, rows.size(),
             p_.latent ? Locate(run, p_.value, space_.values)
                       : Locate(run, p_.key, space_.keys),
             scores);
    if (p_.latent && call_.key_dim() > 0) {
      const Matrix tails = space_.tails.Take(rows.size(), scores.pitch);
      Multiply({queries.data + call_.value_dim, queries.pitch}, rows.size(),
               Locate(run, p_.key, space_.keys), tails);
      for (int i = 0; i < rows.size(); ++i)
        Accumulate(Padded(run.count), tails[i], scores[i]);
    }
    for (int done = 0; !plain_ && run_scale_ == 0 && done < run.count;
         done += kTile) {
      const Tile tile{run.first + done, std::min(kTile, run.count - done)};
      for (int row = rows.first; row < rows.end; ++row)
        Change(tile, row, scores_[row] + done);
    }
  }

  void AddValues(const Tile& run, RowRange rows) {
    RowTile& values = Locate(run, p_.value, space_.values);
    const Matrix weights = scores_.From(rows.first);
    const Matrix sums = to_.sums.From(rows.first);
    const float* keep = &keep_[rows.first];
    if (!few())
      return MultiplyAdd(weights, rows.size(), values.Copied(), keep, sums);
    // Apart from the earlier sums, which would round small terms away.
    const Matrix added = space_.sums.Take(rows.size(), call_.value_dim);
    std::fill(added[0], added[rows.size()], 0);
    AddRows(weights, rows.size(), values.InPlace(), added);
    for (int i = 0; i < rows.size(); ++i) {
      for (int j = 0; j < call_.value_dim; ++j)
        sums[i][j] = keep[i] * sums[i][j] + added[i][j];
    }
  }

  // Leaves the live keys among a run of the list's entries, and counts them.
  int LookUp(const Tile& run) const {
    space_.listed.clear();
    for (int entry = run.first; entry < run.first + run.count; ++entry) {
      const int key = ListedKey(p_, block_.request, block_.kv_head, entry);
      if (key >= 0) space_.listed.push_back(key);
    }
    return static_cast<int>(space_.listed.size());
  }

  void Attend(Tile run) {
    if (p_.list.present()) run.count = LookUp(run);
    if (run.count == 0) return;
    const RowRange rows = SeeingRows(run);
    Score(run, rows);
    bool weighty = false;
    for (int row = rows.first; row < rows.end; ++row)
      weighty |= WeighRow(run, row);
    if (weighty) AddValues(run, rows);
  }

  const Call& call_;
  const Params& p_;
  const Block& block_;
  Partial to_;
  Workspace& space_;
  Matrix queries_;
  Matrix scores_;
  int longest_ = kTile;
  bool plain_;  // Scores are only scaled.
  bool surveyed_;
  float run_scale_ = 0;  // The survey's plain scale for the run at hand.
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

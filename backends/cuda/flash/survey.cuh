// Two launches before a long prompt's attention. The first sums up queries,
// keys and the tensors that act on scores, cell by cell. From those cells the
// second proves which tiles each block can drop, and which it only has to
// scale.
#pragma once

#include "graft/backends/cuda/flash/score_policy.cuh"

namespace graft::cuda {

// The least and the greatest of some values.
class Extremes {
 public:
  void Add(float x) {
    least_ = fminf(least_, x);
    greatest_ = fmaxf(greatest_, x);
    nan_ |= x != x;
  }
  void Add(Cell cell) {
    Add(cell.least);
    Add(cell.greatest);
  }

  Bounds OfLane() const {
    return nan_ ? bounds::Anything() : Bounds{least_, greatest_};
  }
  Cell OfWarp() const {
    return {
        __any_sync(kAllLanes, nan_) ? NotANumber() : -MaxAcrossLanes(-least_),
        MaxAcrossLanes(greatest_)};
  }

 private:
  float least_ = Infinity();
  float greatest_ = -Infinity();
  bool nan_ = false;
};

// Of the norms of `count` rows. Eight lanes share a row.
template <class Config, int kBytes>
Cell SumUpNorms(const attention::Strided& tensor, Int64 offset, int count) {
  using Element = typename Config::Element;
  struct alignas(kBytes) Chunk {
    Element at[kBytes / sizeof(Element)];
  };
  constexpr int kPerChunk = kBytes / sizeof(Element);
  // All loads are in flight before the first sum across lanes.
  float squares[kCellSize / 4] = {};
#pragma unroll
  for (int i = 0; i < kCellSize / 4; ++i) {
    const Element* row =
        static_cast<const Element*>(tensor.data) + offset +
        min(4 * i + threadIdx.x % 32 / 8, count - 1) * tensor.token;
#pragma unroll(kBytes == 16 ? Config::kHeadDim : 1)
    for (int across = 0; across < Config::kHeadDim; across += 8 * kPerChunk) {
      const int channel = across + threadIdx.x % 8 * kPerChunk;
      const bool inside =
          Config::kHeadDim % (8 * kPerChunk) == 0 || channel < Config::kHeadDim;
      const Chunk chunk = __builtin_bit_cast(
          Chunk, *reinterpret_cast<const decltype(ZeroChunk<kBytes>())*>(
                     row + (inside ? channel : 0) *
                               (kPerChunk == 1 ? tensor.channel : 1)));
      float sum = 0;
#pragma unroll
      for (const Element x : chunk.at) sum += ToFloat(x) * ToFloat(x);
      squares[i] += inside ? sum : 0;
    }
  }
  Extremes extremes;
#pragma unroll
  for (const float part : squares) extremes.Add(SumAcrossLanes<8>(part));
  const Cell found = extremes.OfWarp();
  // The excess stands for squares that underflow.
  return {sqrtf(found.least), sqrtf(found.greatest + 1e-30F)};
}

template <class T>
Cell SumUpElements(const T* first, const attention::Strided& tensor,
                   int queries, int keys) {
  const T* column = first + min(threadIdx.x % 32, keys - 1) * tensor.channel;
  Extremes elements;
#pragma unroll 16
  for (int query = 0; query < queries; ++query) {
    const auto x = Widen(column[query * tensor.token]);
    // Floats hold only so large integers exactly.
    const bool exact =
        kSame<decltype(x), const float> ||
        (kSame<decltype(x), const Int64> && x > -(1 << 24) && x < 1 << 24);
    elements.Add(exact ? static_cast<float>(x) : NotANumber());
  }
  return elements.OfWarp();
}

// A warp for each cell.
template <class Config>
void SumUpCells(const SurveyLaunch& launch) {
  const Params& p = launch.flash.params;
  const unsigned cell = blockIdx.x * (kSurveyThreads / 32) + threadIdx.x / 32;
  AwaitPreviousKernel();
  if (cell >= launch.cell_count) return;
  int tensor = 0;
  while (tensor + 1 < kSurveyedTensors &&
         launch.tables[tensor + 1].first <= cell)
    ++tensor;
  const CellTable& table = launch.tables[tensor];
  const Box corner = table.CornerOf(cell - table.first);
  const int queries = min(table.extents[2] - corner.along[2].first, kCellSize);
  const int key = corner.along[3].first;
  Cell found = {NotANumber(), 0};
  if (tensor == kQueryNorms) {
    found = SumUpNorms<Config, Config::kQueryCopyBytes>(
        p.query, corner.FirstOffset(p.query), queries);
  } else if (tensor == kKeyNorms) {
    const Request request =
        DenseRequest<Config>(launch.flash, corner.along[0].first);
    if (key < request.keys)
      found = SumUpNorms<Config, Config::kCacheCopyBytes>(
          p.key, CacheOffset(p, p.key, request, corner.along[1].first, key),
          min(static_cast<int>(request.keys) - key, kCellSize));
  } else {
    const attention::Strided& at = ScoreTensor(p, tensor);
    found = Config::WithElements(tensor, at.data, [&](const auto* elements) {
      return SumUpElements(elements + corner.FirstOffset(at), at, queries,
                           min(table.extents[3] - key, kCellSize));
    });
  }
  if (threadIdx.x % 32 == 0) launch.cells[cell] = found;
}

template <class Config>
class CellSurvey : public ElementSurvey<Config, CellSurvey<Config>> {
 public:
  // For the rows of `work`. Whole warps call it.
  CellSurvey(const SurveyLaunch& launch, const Work<Config>& work)
      : ElementSurvey<Config, CellSurvey>(launch.flash.params),
        launch_(launch) {
    const Params& p = launch.flash.params;
    const CellTable& queries = launch.tables[kQueryNorms];
    if (queries.extents[0] == 0) return;
    Extremes norms;
    for (int row = threadIdx.x % 32; row < work.rows; row += 32)
      norms.Add(launch.cells[queries.CellOf(
          work.request.index, work.Head(p, row), work.Query(p, row), 0)]);
    query_norm_ = MaxAcrossLanes(norms.OfLane().high);
    key_norms_ = launch.cells + launch.tables[kKeyNorms].CellOf(
                                    work.request.index, work.kv_head, 0, 0);
  }

  // Of the cells that a box touches.
  Bounds Range(int tensor, const Box& box) const {
    // Only a look-up at unknown indices reaches more.
    constexpr int kMostCells = 1024;
    const CellTable& table = launch_.tables[tensor];
    const auto& [batches, heads, queries, keys] = box.along;
    if (table.extents[0] == 0 || batches.first != batches.last ||
        Int64{heads.last - heads.first + 1} * CellsOf(queries) * CellsOf(keys) >
            kMostCells)
      return bounds::Anything();
    Extremes all;
#pragma unroll 1
    for (int head = heads.first; head <= heads.last; ++head) {
#pragma unroll 1
      for (int row = 0; row < CellsOf(queries); ++row)
        AddRow(launch_.cells + table.CellOf(batches.first, head,
                                            queries.first + row * kCellSize, 0),
               keys, all);
    }
    return all.OfLane();
  }

  double Products(const Box& box) const {
    if (key_norms_ == nullptr) return bounds::Infinite();
    Extremes norms;
    AddRow(key_norms_, box.along[3], norms);
    return query_norm_ * norms.OfLane().high;
  }

 private:
  static int CellsOf(attention::Span span) {
    return span.last / unsigned{kCellSize} - span.first / unsigned{kCellSize} +
           1;
  }

  // A tile's cells are read at once, and the last of fewer several times.
  static void AddRow(const Cell* row, attention::Span keys, Extremes& to) {
    constexpr int kAtOnce = (Config::kTileKeys + kCellSize - 1) / kCellSize;
    const int count = CellsOf(keys);
    row += keys.first / unsigned{kCellSize};
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) to.Add(row[min(first + i, count - 1)]);
    }
  }

  const SurveyLaunch& launch_;
  float query_norm_ = 0;
  const Cell* key_norms_ = nullptr;
};

template <class T>
T LeastOfWarp(T x) {
  return AcrossLanes(x, [](T a, T b) { return a < b ? a : b; });
}

// The tiles that count, and the first run of those with one plain scale. Whole
// warps call it.
template <class Config>
TilePlan PlanRows(const SurveyLaunch& launch, const Work<Config>& work) {
  const Params& p = launch.flash.params;
  const int lane = threadIdx.x % 32;
  const int count = work.tiles.count;
  CellSurvey<Config> survey(launch, work);
  double floor = bounds::Infinite();
#pragma unroll 1
  for (int row = lane; row < work.rows; row += 32)
    floor = fmin(floor, BoundGreatest(p, work.request, work.Head(p, row),
                                      work.Query(p, row), survey));
  floor = LeastOfWarp(floor);
  const attention::KeySpan shared = {
      VisibleKeys(p, work.request, work.Query(p, work.rows - 1)).begin,
      VisibleKeys(p, work.request, work.Query(p, 0)).end};
  int first = count;
  int end = 0;
  int plain_first = count;
  int plain_end = count;
  float plain_scale = 0;
#pragma unroll 1
  for (int tile = lane; tile - lane < count; tile += 32) {
    const TilePlace at = work.PlaceOfTile(p, min(tile, count - 1));
    const Bounds scores = BoundScores(p, at, survey.Products(at.box), survey);
    if (tile < count && !attention::IsNegligible(scores.high, floor)) {
      first = min(first, tile);
      end = tile + 1;
    }
    const int key = at.box.along[3].first;
    const bool whole =
        key >= shared.begin && shared.end - key >= Config::kTileKeys;
    const float scale = whole ? PlainScale(p, scores) : 0;
    if (plain_first == count) {
      plain_first = LeastOfWarp(scale > 0 ? min(tile, count) : count);
      plain_scale = __shfl_sync(kAllLanes, scale, plain_first);
    }
    if (tile > plain_first && scale != plain_scale)
      plain_end = min(plain_end, tile);
  }
  TilePlan plan{work.tiles.skipped + LeastOfWarp(first),
                work.tiles.skipped - LeastOfWarp(-end)};
  plain_end = LeastOfWarp(plain_end);
  if (plain_first < count) {
    plan.plain = {work.tiles.FirstKey(plain_first),
                  work.tiles.FirstKey(plain_end - 1) + 1, plain_scale};
  }
  return plan;
}

// A warp for each plan.
template <class Config>
void PlanTiles(const SurveyLaunch& launch) {
  constexpr int kRows = Config::kBlockRows / Config::kPlans;
  const unsigned number = blockIdx.x * (kSurveyThreads / 32) + threadIdx.x / 32;
  if (number >= launch.plan_count) return;
  const int part = number % Config::kPlans;
  Work<Config> work = FindWork<Config>(launch.flash, number / Config::kPlans);
  work.first_row += part * kRows;
  work.rows = min(work.rows - part * kRows, kRows);
  const TilePlan plan =
      work.rows > 0 ? PlanRows(launch, work)
                    : TilePlan{work.tiles.skipped + work.tiles.count, 0};
  if (threadIdx.x % 32 == 0)
    launch.plans[work.block * Config::kPlans + part] = plan;
}

template <class Config>
void Survey(const SurveyLaunch& launch) {
  launch.plans == nullptr ? SumUpCells<Config>(launch)
                          : PlanTiles<Config>(launch);
}

}  // namespace graft::cuda

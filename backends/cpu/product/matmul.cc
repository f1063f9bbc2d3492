// Matrix products that accumulate in f32. The right side, where weights are, is
// read where it lies and in its own type, by rows or by columns.
//
// The order of each sum depends on the shapes alone, so the bits do not depend
// on the number of threads.
#include <atomic>
#include <bit>
#include <numeric>

#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/product/matmul.h"
#include "graft/backends/cpu/vector/row_tile.h"
#include "graft/backends/cpu/vector/tasks.h"

namespace graft::cpu {
namespace {

// Up to here, the right side streams past the rows of the left. For more rows
// it pays to copy it into panels first.
constexpr int64_t kFewRows = 8;
// The sums of a streaming task, which stay in the L1 cache.
constexpr int64_t kStreamedSums = 6144;
// Threads that share the rows of the right side each read long runs, but their
// sums must be merged. So a part has at least this many rows and elements, and
// there are few parts.
constexpr int64_t kLeastPartRows = 32;
constexpr int64_t kLeastPartSize = 8192;
constexpr int64_t kMostParts = 16;
// Rows are best read in multiples of this.
constexpr int64_t kStreams = 4;
// Of the dot products in one pass.
constexpr int64_t kLongestDot = 4096;
// A panel stays in the L1 cache, and a task's sums in the L2 cache.
constexpr int64_t kPanelDepth = 128;
// So few rows wait for memory, which narrow strips read faster in fewer runs.
constexpr int64_t kShallowPanelRows = 24;
constexpr int64_t kShallowPanelDepth = 32;
constexpr int64_t kTileRows = 264;
constexpr int64_t kTileColumns = 512;
// Down to this many rows, tiles shrink to give each thread several.
constexpr int64_t kLeastTileRows = 96;

struct Span {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  int size() const { return static_cast<int>(count); }
};

// Cuts a count into nearly equal spans that start at multiples of a unit.
class Cut {
 public:
  Cut() = default;
  Cut(int64_t count, int64_t parts, int64_t unit)
      : count_(count),
        unit_(unit),
        units_(CeilDiv(count, unit)),
        parts_(std::max<int64_t>(std::min(parts, units_), 1)) {}

  int64_t size() const { return parts_; }
  int64_t longest() const { return CeilDiv(units_, parts_) * unit_; }
  Span operator[](int64_t i) const {
    const int64_t first = units_ * i / parts_ * unit_;
    return {first, std::min(count_, units_ * (i + 1) / parts_ * unit_) - first};
  }

 private:
  int64_t count_ = 0;
  int64_t unit_ = 1;
  int64_t units_ = 0;
  int64_t parts_ = 1;
};

// A matrix of any type, with strides in elements.
struct Operand {
  std::byte* data;
  DType dtype;
  int64_t row;
  int64_t column;

  void* At(int64_t i, int64_t j) const {
    return data + (i * row + j * column) * SizeOf(dtype);
  }
  Operand Transposed() const { return {data, dtype, column, row}; }
  // Whether a column is closer together than a row.
  bool by_columns() const {
    return column != 1 && std::abs(row) <= std::abs(column);
  }
  // Where a part lies; nothing if its elements are apart.
  Runs RunsOf(Span rows, Span columns) const {
    if (row == 1 && column != 1) return Transposed().RunsOf(columns, rows);
    if (column != 1) return {};
    return {static_cast<const std::byte*>(At(rows.first, columns.first)),
            row * SizeOf(dtype), columns.count * SizeOf(dtype)};
  }
  // The part from (i, j) on, if products can work on it where it lies.
  Matrix InPlace(int64_t i, int64_t j) const {
    if (dtype != DType::kF32 || column != 1) return {};
    return {static_cast<float*>(At(i, j)), row};
  }
};

// c = a b.
struct Operands {
  Operand a;
  Operand b;
  Operand c;
};

// The products of one step, with as few and as tall matrices as can be had.
class Batch {
 public:
  Batch(const TensorRef& left, const TensorRef& right, const TensorRef& output)
      : m(output.shape.end()[-2]),
        n(output.shape.back()),
        k(left.shape.back()),
        tensors_{&left, &right, &output},
        first_{MatrixOf(left), MatrixOf(right), MatrixOf(output)},
        axes_(output.rank() - 2) {
    while (axes_ > 0 && JoinRows(axes_ - 1)) --axes_;
    count = Product(std::span(output.shape).first(axes_));
    if (n < m && n <= kFewRows) {
      std::swap(m, n);
      std::swap(tensors_[0], tensors_[1]);
      first_ = {first_.b.Transposed(), first_.a.Transposed(),
                first_.c.Transposed()};
    }
  }

  Operands operator[](int64_t index) const {
    Operands result = first_;
    const std::array all = {&result.a, &result.b, &result.c};
    for (int axis = axes_ - 1; index > 0; --axis) {
      const int64_t extent = tensors_[2]->shape[axis];
      for (size_t i = 0; i < all.size(); ++i) {
        all[i]->data +=
            index % extent * tensors_[i]->strides[axis] * SizeOf(all[i]->dtype);
      }
      index /= extent;
    }
    return result;
  }

  // In multiply-adds; reading an element costs about as much as eight.
  double work() const {
    return static_cast<double>(count * n) * static_cast<double>(k) *
           static_cast<double>(m + 8);
  }
  int64_t threads() const {
    return static_cast<int64_t>(
        std::clamp<double>(work() / kLeastSharedWork, 1, ThreadCount()));
  }

  int64_t m;
  int64_t n;
  int64_t k;
  int64_t count = 1;

 private:
  static Operand MatrixOf(const TensorRef& tensor) {
    return {static_cast<std::byte*>(tensor.data), tensor.dtype,
            tensor.strides.end()[-2], tensor.strides.back()};
  }

  // Products that share their right side become one.
  bool JoinRows(int axis) {
    const int64_t extent = tensors_[2]->shape[axis];
    const int64_t a = tensors_[0]->strides[axis];
    const int64_t c = tensors_[2]->strides[axis];
    if (extent == 1) return true;
    if (tensors_[1]->strides[axis] != 0) return false;
    if (m == 1) {
      first_.a.row = a;
      first_.c.row = c;
    }
    if (a != m * first_.a.row || c != m * first_.c.row) return false;
    m *= extent;
    return true;
  }

  std::array<const TensorRef*, 3> tensors_;
  Operands first_;
  int axes_;
};

// What a thread keeps from task to task.
struct Workspace {
  Scratch left;
  Scratch sums;
  Scratch panel;
  RowTile right;

  static Workspace& Get() {
    thread_local Workspace space;
    return space;
  }

  // As f32, padded with zeros to whole vectors.
  Matrix Left(const Operand& a, Span rows, Span depth) {
    const Matrix in_place = a.InPlace(rows.first, depth.first);
    if (in_place.data != nullptr && depth.count % kLanes == 0) return in_place;
    const Matrix copy = left.Take(rows.count, depth.count);
    for (int64_t i = 0; i < rows.count; ++i)
      LoadRow(a.dtype, a.At(rows.first + i, depth.first), a.column, depth.count,
              copy[i]);
    return copy;
  }

  RowTile& Right(const Operand& b, Span rows, Span columns) {
    right.Describe(b.dtype, columns.count, b.column);
    right.Replace(rows.size(), b.At(rows.first, columns.first), b.row);
    return right;
  }

  // For a product with this many `rows`.
  Panel PanelOf(const Operand& b, Span depth, Span columns, int64_t rows) {
    const Matrix values = panel.Take(Padded(depth.count), kPanelPitch);
    Panel result{values.data, depth.size(), Padded(columns.count)};
    if (b.by_columns()) {
      Transpose(Right(b.Transposed(), columns, depth).InPlace(), values);
    } else if (b.column == 1 && columns.count == result.width &&
               rows >= kHighestBlock) {
      result.source = b.RunsOf(depth, columns);
      result.dtype = b.dtype;
    } else {
      for (int64_t k = 0; k < depth.count; ++k)
        LoadRow(b.dtype, b.At(depth.first + k, columns.first), b.column,
                columns.count, values[k]);
    }
    return result;
  }
};

// Calls `visit` on pieces of whole vectors, then on what is left.
template <class Visit>
void ForEachPiece(Span span, int64_t longest, const Visit& visit) {
  const int64_t end = span.first + span.count / kLanes * kLanes;
  for (int64_t first = span.first; first < end; first += longest)
    visit(Span{first, std::min(longest, end - first)});
  if (end < span.end()) visit(Span{end, span.end() - end});
}

void Clear(Matrix sums, int64_t rows) { std::fill(sums[0], sums[rows], 0); }

void Store(Matrix sums, const Operand& c, Span rows, Span columns) {
  for (int64_t i = 0; i < rows.count; ++i)
    Narrow(c.dtype, c.At(rows.first + i, columns.first), c.column,
           columns.count, sums[i]);
}

// Few rows: every element of the right side is read once, by one thread.
class StreamedProduct {
 public:
  explicit StreamedProduct(const Batch& batch)
      : batch_(batch), rows_{0, batch.m}, dots_(batch[0].b.by_columns()) {
    const int64_t parts =
        std::min({batch.k / kLeastPartRows, batch.k * batch.n / kLeastPartSize,
                  kMostParts});
    depths_ =
        Cut(batch.k, dots_ ? 1 : std::bit_floor(static_cast<uint32_t>(parts)),
            kStreams);
    const int64_t threads = batch.threads();
    int64_t tiles =
        CeilDiv(batch.n, dots_ ? kLongestRun : kStreamedSums / batch.m);
    apart_ = depths_.size() > 1 && batch.count * tiles < threads &&
             batch.count * tiles * depths_.size() <= kMostTasksApart;
    const int64_t others = batch.count * (apart_ ? depths_.size() : 1);
    // Equal shares for the threads, unless there are many tasks anyway.
    const int64_t step = threads / std::gcd(threads, others);
    if (others * tiles < 8 * threads) tiles = RoundUp(tiles, step);
    if (apart_) tiles = std::min(tiles, kMostTasksApart / others);
    columns_ = Cut(batch.n, tiles, dots_ ? kStreams : kLanes);
  }

  void Run() {
    const int64_t tiles = batch_.count * columns_.size();
    if (!apart_) {
      return RunTasks(tiles, batch_.work(), [&](size_t tile) {
        RunTile(static_cast<int64_t>(tile));
      });
    }
    thread_local Scratch shared;
    const int64_t parts = depths_.size();
    const Matrix sums =
        shared.Take(tiles * parts * rows_.count, columns_.longest());
    std::fill_n(arrived_.begin(), tiles * parts, 0);
    ParallelFor(tiles * parts, [&](size_t i) {
      const auto task = static_cast<int64_t>(i);
      RunPart(task % tiles, task / tiles,
              sums.From(task % tiles * parts * rows_.count));
    });
  }

 private:
  static constexpr int64_t kMostTasksApart = 256;

  void RunTile(int64_t tile) const {
    const Operands x = batch_[tile / columns_.size()];
    const Span columns = columns_[tile % columns_.size()];
    const int levels =
        std::countr_zero(static_cast<uint64_t>(depths_.size())) + 2;
    const Matrix sums = Workspace::Get().sums.Take(
        levels * rows_.count,
        dots_ ? WholeTiles(columns.size()) : columns.count);
    dots_ ? Dot(x, columns, sums)
          : SumParts(x, {0, depths_.size()}, columns, sums);
    Store(sums, x.c, rows_, columns);
  }

  void Add(Matrix addend, Matrix sums) const {
    Accumulate(rows_.count * sums.pitch, addend.data, sums.data);
  }

  // This and the next work in the rows after those of the result.
  void Dot(const Operands& x, Span columns, Matrix sums) const {
    Workspace& space = Workspace::Get();
    const Matrix added = sums.From(rows_.count);
    ForEachPiece({0, batch_.k}, kLongestDot, [&](Span depth) {
      DotRows(space.Left(x.a, rows_, depth), rows_.size(),
              space.Right(x.b.Transposed(), columns, depth).InPlace(),
              depth.first == 0 ? sums : added);
      if (depth.first > 0) Add(added, sums);
    });
  }

  // Parts add up in pairs, then the pairs do, and so on.
  void SumParts(const Operands& x, Span parts, Span columns,
                Matrix sums) const {
    if (parts.count == 1)
      return SumRows(x, depths_[parts.first], columns, sums);
    const int64_t half = parts.count / 2;
    SumParts(x, {parts.first, half}, columns, sums);
    SumParts(x, {parts.first + half, half}, columns, sums.From(rows_.count));
    Add(sums.From(rows_.count), sums);
  }

  // The same sums, each made by the later of its two halves to be ready.
  void RunPart(int64_t tile, int64_t part, Matrix sums) {
    const Operands x = batch_[tile / columns_.size()];
    const Span columns = columns_[tile % columns_.size()];
    SumRows(x, depths_[part], columns, sums.From(part * rows_.count));
    for (int64_t half = 1; half < depths_.size(); half *= 2) {
      const int64_t first = part - part % (2 * half);
      const int64_t second = first + half;
      if (++std::atomic_ref(arrived_[tile * depths_.size() + second]) < 2)
        return;
      Add(sums.From(second * rows_.count), sums.From(first * rows_.count));
    }
    Store(sums, x.c, rows_, columns);
  }

  void SumRows(const Operands& x, Span part, Span columns, Matrix sums) const {
    Workspace& space = Workspace::Get();
    Clear(sums, rows_.count);
    for (int64_t first = part.first; first < part.end(); first += kLongestRun) {
      const Span depth{first,
                       std::min<int64_t>(kLongestRun, part.end() - first)};
      const Matrix left = space.Left(x.a, rows_, depth);
      ForEachPiece(columns, columns.count, [&](Span piece) {
        AddRows(left, rows_.size(), space.Right(x.b, depth, piece).InPlace(),
                {sums.data + piece.first - columns.first, sums.pitch});
      });
    }
  }

  const Batch& batch_;
  Span rows_;
  bool dots_;           // With the columns of the right side.
  bool apart_ = false;  // Each part of the depth is a task of its own.
  Cut depths_;
  Cut columns_;
  std::array<int, kMostTasksApart> arrived_;
};

// Many rows: a panel of the right side is widened once for all rows of a tile,
// while the next is on its way from main memory.
void MultiplyTile(const Operands& x, Span rows, Span columns,
                  const Cut& depths) {
  static const std::vector<float> kOnes(kTileRows + kLanes, 1);
  Workspace& space = Workspace::Get();
  Matrix sums = x.c.InPlace(rows.first, columns.first);
  const bool in_place = sums.data != nullptr && columns.count % kLanes == 0;
  if (!in_place) sums = space.sums.Take(rows.count, columns.count + kLanes);
  const auto panel_at = [&](int64_t done) {
    return Span{columns.first + done,
                std::min<int64_t>(kTile, columns.count - done)};
  };
  for (int64_t part = 0; part < depths.size(); ++part) {
    const Span depth = depths[part];
    const Matrix left = space.Left(x.a, rows, depth);
    for (int64_t done = 0; done < columns.count; done += kTile) {
      const Runs next = done + kTile < columns.count
                            ? x.b.RunsOf(depth, panel_at(done + kTile))
                        : part + 1 < depths.size()
                            ? x.b.RunsOf(depths[part + 1], panel_at(0))
                            : Runs{};
      MultiplyPanel(left, rows.size(),
                    space.PanelOf(x.b, depth, panel_at(done), rows.count), next,
                    part == 0 ? nullptr : kOnes.data(),
                    {sums.data + done, sums.pitch});
    }
  }
  if (!in_place) Store(sums, x.c, rows, columns);
}

// The cut into tiles that keeps the threads busy for the shortest time.
std::pair<Cut, Cut> ChooseTiles(const Batch& batch) {
  // Fetching a panel takes as long as multiplying it by this many rows.
  constexpr int64_t kCopyRows = 16;
  const int64_t threads = batch.threads();
  const int64_t least_columns = CeilDiv(batch.n, kTileColumns);
  const int64_t least_rows =
      std::max(CeilDiv(batch.m, kTileRows),
               std::min(batch.m / kLeastTileRows,
                        kTasksEach * threads / (batch.count * least_columns)));
  std::pair<Cut, Cut> best;
  int64_t shortest = INT64_MAX;
  for (int64_t i = least_rows; i < least_rows + threads; ++i) {
    const Cut rows(batch.m, i, kHighestBlock);
    for (int64_t j = least_columns; j < least_columns + threads; ++j) {
      const Cut columns(batch.n, j, kTile);
      const int64_t time =
          CeilDiv(batch.count * rows.size() * columns.size(), threads) *
          (rows.longest() + kCopyRows) * (columns.longest() + 4);
      if (time < shortest) best = {rows, columns};
      shortest = std::min(shortest, time);
      if (columns.size() < j) break;
    }
    if (rows.size() < i) break;
  }
  return best;
}

}  // namespace

void Multiply(const TensorRef& left, const TensorRef& right,
              const TensorRef& output) {
  if (left.shape.back() == 0) {
    double zero = 0;
    return Copy({&zero, output.dtype, {output.size()}, {0}}, output);
  }
  if (!IsFloat(output.dtype) || output.dtype == DType::kF64)
    return MultiplyWide(left, right, output);
  const Batch batch(left, right, output);
  if (batch.m <= kFewRows) return StreamedProduct(batch).Run();
  const std::pair<Cut, Cut> tiles = ChooseTiles(batch);
  const bool shallow = batch.m <= kShallowPanelRows &&
                       !batch[0].b.by_columns() && StripWidth() < kTile;
  const Cut depths(batch.k,
                   CeilDiv(batch.k, shallow ? kShallowPanelDepth : kPanelDepth),
                   kLanes);
  const int64_t across = tiles.second.size();
  const int64_t each = tiles.first.size() * across;
  RunTasks(batch.count * each, batch.work(), [&](size_t i) {
    const auto task = static_cast<int64_t>(i);
    MultiplyTile(batch[task / each], tiles.first[task % each / across],
                 tiles.second[task % across], depths);
  });
}

void MultiplyInvariantly(const TensorRef& left, const TensorRef& right,
                         const TensorRef& output) {
  const int64_t rows = output.shape.end()[-2];
  for (int64_t first = 0; first < rows; first += kFewRows) {
    const auto few = [&](TensorRef matrix) {
      matrix.data = matrix.At(first * matrix.strides.end()[-2]);
      matrix.shape.end()[-2] = std::min<int64_t>(kFewRows, rows - first);
      return matrix;
    };
    Multiply(few(left), right, few(output));
  }
}

}  // namespace graft::cpu

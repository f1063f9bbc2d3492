// Rows times packed matrices. One row meets the codes as they come from memory.
// For more, the codes are first unpacked into the cache.
#include "graft/backends/cpu/product/packed_product.h"

#include <cstring>
#include <numeric>

#include "graft/backends/cpu/vector/packed.h"
#include "graft/backends/cpu/vector/tasks.h"

namespace graft::cpu {
namespace {

// A task's rows stay in the L2 cache, and so take at most this many bytes.
constexpr int64_t kTaskRowBytes = 256 << 10;
constexpr int64_t kLeastTaskRows = 48;
constexpr int64_t kMostTaskRows = 264;
constexpr int64_t kTilePanels = kTile / kPanelRows;
// Dequantised, these fill the L1 cache.
constexpr int64_t kTileChunks = 4;

// Longer groups are cut. Their two sums, which cancel, would lose digits, and
// so would a narrowed row with one scale.
constexpr int64_t kLongestGroup = 128;

PackedLayout LayoutOf(const Dequantize& op, const TensorRef& codes) {
  int64_t group = op.group;
  if (group > kLongestGroup && op.to != DType::kI32)
    group = group >= op.depth ? kLongestGroup : std::gcd(group, kLongestGroup);
  return {op.codebook, static_cast<int>(codes.shape.end()[-3]),
          CeilDiv(op.depth, kChunkCodes), group,
          CeilDiv(RoundUp(op.depth, kChunkCodes), group)};
}

class PackedProduct {
 public:
  PackedProduct(const ChosenRows& chosen, const Dequantize& op,
                std::span<const TensorRef> weights)
      : chosen_(chosen),
        op_(op),
        weights_(weights),
        panels_(CeilDiv(op.rows, kPanelRows)),
        layout_(LayoutOf(op, weights[0])),
        exact_(op.to == DType::kI32),
        narrows_(exact_ || (op.narrows && op.codebook != Codebook::kE4M3)) {}

  void Run() {
    thread_local Scratch values;
    thread_local Scratch sums;
    thread_local std::vector<ChosenRows> own;
    const int64_t count = std::ssize(chosen_.rows);
    // A block may read some rows past the last.
    values_ = values.Take(count + kHighestBlock,
                          layout_.depth() / (narrows_ ? 4 : 1) + kLanes);
    sums_ = sums.Take(count + kHighestBlock, 2 * layout_.groups);
    RunRanges(count, 16 * static_cast<double>(op_.depth), 1,
              [&](int64_t begin, int64_t end) {
                for (int64_t row = begin; row < end; ++row) Prepare(row);
              });
    for (const Matrix rows : {values_, sums_})
      std::fill(
          rows[count],
          rows[count + (count > 1 || chosen_.invariant ? kHighestBlock : 0)],
          0);

    std::vector<ChosenRows>& parts = own;
    chosen_.Split(
        std::clamp(kTaskRowBytes / (narrows_ ? layout_.depth() : 1024),
                   kLeastTaskRows, kMostTaskRows),
        parts);
    const int64_t unit = narrows_ || count == 1 ? 2 : kTilePanels;
    const int64_t units = CeilDiv(panels_, unit);
    const int64_t wanted = ThreadCount() * (count == 1 ? 1 : kTasksEach);
    const int64_t across = std::min(units, CeilDiv(wanted, std::ssize(parts)));
    const double work = static_cast<double>(op_.rows * op_.depth) *
                        static_cast<double>(count + 4 * std::ssize(parts));
    RunTasks(parts.size() * across, work, [&](size_t task) {
      const auto column = static_cast<int64_t>(task % across);
      RunTask(parts[task / across], units * column / across * unit,
              std::min(panels_, units * (column + 1) / across * unit));
    });
  }

 private:
  // What a thread keeps from task to task.
  struct Space {
    Scratch row;
    Scratch factors;
    Scratch unpacked;
    Scratch sums;

    static Space& Get() {
      thread_local Space space;
      return space;
    }
  };

  void Prepare(int64_t row) const {
    float* wide = narrows_ ? Space::Get().row.Take(1, layout_.depth()).data
                           : values_[row];
    chosen_.Load(row, op_.depth, wide);
    std::fill(wide + op_.depth, wide + layout_.depth(), 0);
    if (narrows_) {
      NarrowRow(layout_, exact_, wide, reinterpret_cast<int8_t*>(values_[row]),
                sums_[row]);
    } else {
      SumGroups(layout_, wide, sums_[row]);
    }
  }

  // Its scales and offsets go to `room`, which has a row for each of those and
  // one to work in.
  PackedPanel Open(int64_t matrix, int64_t panel, Matrix room) const {
    panel += matrix * panels_;
    GroupNumbers numbers{.zero = static_cast<float>(op_.zero)};
    for (size_t i = 0; i < op_.inputs.size(); ++i) {
      const TensorRef& input = weights_[i + 1];
      const int64_t count = input.shape.end()[-2];
      numbers.inputs[static_cast<size_t>(op_.inputs[i])] = {
          input.At(panel * count * kPanelRows), input.dtype, count,
          op_.SpanOf(op_.inputs[i]) / layout_.group};
    }
    FindFactors(layout_, numbers, room[0], room[1], room[2]);
    return {static_cast<const uint8_t*>(weights_[0].data) +
                panel * layout_.panel_bytes(),
            room[0], room[1]};
  }

  Matrix RoomFor(int64_t panels) const {
    return Space::Get().factors.Take(2 * panels + 1,
                                     layout_.groups * kPanelRows);
  }

  void Store(const ChosenRows& part, int64_t panel, int64_t panels,
             Matrix sums) const {
    const int64_t first = panel * kPanelRows;
    const int64_t count = std::min(panels * kPanelRows, op_.rows - first);
    for (int64_t row = 0; row < std::ssize(part.rows); ++row) {
      if (!exact_) {
        part.Store(row, first, count, sums[row]);
      } else if (part.output->strides.back() == 1) {
        std::memcpy(part.Target(row, first), sums[row], count * sizeof(float));
      } else {
        for (int64_t j = 0; j < count; ++j)
          std::memcpy(part.Target(row, first + j), sums[row] + j,
                      sizeof(float));
      }
    }
  }

  void RunTask(const ChosenRows& part, int64_t first, int64_t end) const {
    const int64_t row = part.rows.data() - chosen_.rows.data();
    const PreparedRows x{values_.From(row), sums_.From(row),
                         static_cast<int>(part.rows.size()), exact_};
    if (x.count == 1 && !chosen_.invariant) return Stream(part, x, first, end);
    narrows_ ? MultiplyInBytes(part, x, first, end)
             : MultiplyInFloats(part, x, first, end);
  }

  // The two halves of the panels are read side by side, each in order.
  void Stream(const ChosenRows& part, const PreparedRows& x, int64_t first,
              int64_t end) const {
    const int64_t half = CeilDiv(end - first, 2);
    const Matrix sums = Space::Get().sums.Take(1, 2 * half * kPanelRows);
    const Matrix room = RoomFor(2);
    for (int64_t i = 0; i < half; ++i) {
      const int64_t matrix = part.rows[0].matrix;
      const PanelPair pair = {
          Open(matrix, first + i, room),
          Open(matrix, std::min(first + half + i, end - 1), room.From(2))};
      (narrows_ ? StreamBytes : StreamFloats)(
          layout_, pair, x, sums.data + i * kPanelRows, half * kPanelRows);
    }
    Store(part, first, end - first, sums);
  }

  void MultiplyInBytes(const ChosenRows& part, const PreparedRows& x,
                       int64_t first, int64_t end) const {
    Space& space = Space::Get();
    const Matrix sums = space.sums.Take(x.count + kHighestBlock, kTile);
    const Matrix room = RoomFor(2);
    const Matrix bytes =
        space.unpacked.Take(2, layout_.depth() * kPanelRows / 4);
    for (int64_t tile = first; tile < end; tile += kTilePanels) {
      const int64_t panels = std::min(kTilePanels, end - tile);
      for (int64_t i = 0; i < panels; i += 2) {
        PanelPair pair;
        for (const int j : {0, 1}) {
          pair[j] = Open(part.rows[0].matrix, std::min(tile + i + j, end - 1),
                         room.From(int64_t{2} * j));
          pair[j].codes = AsBytes(layout_, pair[j].codes,
                                  reinterpret_cast<uint8_t*>(bytes[j]));
        }
        MultiplyBytes(layout_, pair, x,
                      {sums.data + i * kPanelRows, sums.pitch});
      }
      Store(part, tile, panels, sums);
    }
  }

  void MultiplyInFloats(const ChosenRows& part, const PreparedRows& x,
                        int64_t first, int64_t end) const {
    static const std::vector<float> kOnes(kMostTaskRows + kLanes, 1);
    Space& space = Space::Get();
    const Matrix sums = space.sums.Take(x.count, kTile);
    const Matrix room = RoomFor(kTilePanels);
    float* values =
        space.unpacked.Take(kTileChunks * kChunkCodes, kPanelPitch).data;
    for (int64_t tile = first; tile < end; tile += kTilePanels) {
      const int64_t panels = std::min(kTilePanels, end - tile);
      std::array<PackedPanel, kTilePanels> opened;
      for (int64_t i = 0; i < panels; ++i)
        opened[i] = Open(part.rows[0].matrix, tile + i, room.From(2 * i));
      for (int64_t chunk = 0; chunk < layout_.chunks; chunk += kTileChunks) {
        const int64_t chunks = std::min(kTileChunks, layout_.chunks - chunk);
        for (int64_t i = 0; i < panels; ++i) {
          AsFloats(layout_, opened[i], chunk, chunks, values + i * kPanelRows);
        }
        const int64_t done = chunk * kChunkCodes;
        const int64_t depth = std::min(chunks * kChunkCodes, op_.depth - done);
        MultiplyPanel({x.values.data + done, x.values.pitch}, x.count,
                      {values, static_cast<int>(depth), panels * kPanelRows},
                      {}, chunk == 0 ? nullptr : kOnes.data(), sums);
      }
      Store(part, tile, panels, sums);
    }
  }

  const ChosenRows& chosen_;
  const Dequantize& op_;
  std::span<const TensorRef> weights_;
  int64_t panels_;  // Of a matrix.
  PackedLayout layout_;
  bool exact_;
  bool narrows_;
  Matrix values_;
  Matrix sums_;
};

}  // namespace

void MultiplyPacked(const ChosenRows& chosen, const Dequantize& op,
                    std::span<const TensorRef> weights) {
  PackedProduct(chosen, op, weights).Run();
}

}  // namespace graft::cpu

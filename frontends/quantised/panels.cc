#include "graft/frontends/quantised/panels.h"

#include <cstring>
#include <mutex>

#include "graft/ir/storage.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/parallel.h"

namespace graft::quantised {
namespace {

// A task reads about this many codes.
constexpr int64_t kTaskCodes = 1 << 18;

// The rows of one panel. What no reader fills in stays zero.
class PanelBuffer {
 public:
  PanelBuffer(const CodeFormat& format, int64_t depth)
      : pitch_(RoundUp(depth, kChunkCodes)), codes_(kPanelRows * pitch_) {
    for (const auto& [input, dtype] : format.inputs) {
      const int64_t count = CeilDiv(depth, format.SpanOf(input));
      std::vector<float>& numbers = numbers_[static_cast<size_t>(input)];
      numbers.resize(kPanelRows * count);
      for (int i = 0; i < kPanelRows; ++i)
        rows_[i].inputs[static_cast<size_t>(input)] = &numbers[i * count];
    }
    for (int i = 0; i < kPanelRows; ++i) rows_[i].codes = &codes_[i * pitch_];
  }

  // Rows `first` to `end`.
  std::span<const CodedRow> Read(const Matrices& matrices,
                                 std::span<const RowReader> readers,
                                 int64_t first, int64_t end) {
    std::array<int64_t, kPanelRows> rows = {};
    std::array<size_t, kPanelRows> sources = {};
    const auto count = static_cast<size_t>(end - first);
    for (size_t i = 0; i < count; ++i) {
      const RowPlace place = matrices.place(first++);
      rows[i] = place.row;
      sources[i] = place.source;
    }
    for (size_t i = 0, next = 0; i < count; i = next) {
      while (next < count && sources[next] == sources[i]) ++next;
      readers[sources[i]](std::span(rows).subspan(i, next - i), &rows_[i]);
    }
    return std::span(rows_).first(count);
  }

 private:
  int64_t pitch_;
  std::vector<uint8_t> codes_;
  std::array<std::vector<float>, kGroupInputs> numbers_;
  std::array<CodedRow, kPanelRows> rows_;
};

// Calls `visit(panel, rows)` on all threads.
template <class Visit>
void ForEachPanel(const Matrices& matrices, const Visit& visit) {
  std::vector<RowReader> readers(matrices.sources.size());
  ParallelFor(readers.size(),
              [&](size_t i) { readers[i] = matrices.sources[i].open(); });
  const int64_t across = CeilDiv(matrices.rows, kPanelRows);
  const int64_t panels = Product(matrices.leading) * across;
  const int64_t each = CeilDiv(kTaskCodes, kPanelRows * matrices.depth);
  ParallelFor(CeilDiv(panels, each), [&](size_t task) {
    PanelBuffer buffer(matrices.sources[0].format, matrices.depth);
    const int64_t first = static_cast<int64_t>(task) * each;
    for (int64_t panel = first; panel < std::min(first + each, panels);
         ++panel) {
      const int64_t top = panel / across * matrices.rows;
      const int64_t row = top + panel % across * kPanelRows;
      visit(panel,
            buffer.Read(matrices, readers, row,
                        std::min(row + kPanelRows, top + matrices.rows)));
    }
  });
}

// `to` is the row's word in the plane's first line.
template <int kBits, int kFrom>
void WritePlane(const std::array<uint32_t, kChunkSteps>& steps, uint32_t* to) {
  constexpr uint32_t kMask = 0x01010101U * ((1U << kBits) - 1);
#pragma GCC unroll 8
  for (int64_t line = 0; line < kBits; ++line) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8 / kBits; ++i)
      word |= (steps[line * (8 / kBits) + i] >> kFrom & kMask) << (i * kBits);
    to[line * kPanelRows] = word;
  }
}

template <int kBits>
void WriteCodes(const uint8_t* codes, int64_t chunks, uint32_t* to) {
  constexpr int kLow = LowBits(kBits);
  for (; chunks-- > 0;
       codes += kChunkCodes, to += int64_t{kBits} * kPanelRows) {
    std::array<uint32_t, kChunkSteps> steps;
    std::memcpy(steps.data(), codes, kChunkCodes);
    WritePlane<kLow, 0>(steps, to);
    if constexpr (kBits > kLow)
      WritePlane<kBits - kLow, kLow>(steps, to + int64_t{kLow} * kPanelRows);
  }
}

class Packing {
 public:
  explicit Packing(Matrices matrices) : matrices_(std::move(matrices)) {
    const CodeFormat& format = matrices_.sources[0].format;
    const int64_t panels = CeilDiv(matrices_.rows, kPanelRows);
    parts_.push_back({DType::kU8,
                      {panels, CeilDiv(matrices_.depth, kChunkCodes),
                       format.bits, kPanelRows, kStepCodes}});
    for (const auto& [input, dtype] : format.inputs) {
      parts_.push_back(
          {dtype,
           {panels, CeilDiv(matrices_.depth, format.SpanOf(input)), kPanelRows},
           input});
    }
    for (Part& part : parts_) {
      part.shape.insert(part.shape.begin(), matrices_.leading.begin(),
                        matrices_.leading.end());
    }
  }

  static std::vector<Tensor> Tensors(const std::shared_ptr<Packing>& packing) {
    std::vector<Tensor> tensors;
    tensors.reserve(packing->parts_.size());
    for (Part& part : packing->parts_) {
      tensors.push_back(Tensor::Lazy(part.dtype, part.shape, [packing, &part] {
        const std::scoped_lock lock(packing->mutex_);
        if (part.tensor.size() == 0) packing->Make();
        return std::exchange(part.tensor, {});
      }));
    }
    return tensors;
  }

 private:
  struct Part {
    DType dtype;
    Extents shape;
    GroupInput input = {};
    Tensor tensor;  // Empty before it is made, and once it is taken.
  };

  void Make() {
    static constexpr std::array kWriters = {
        WriteCodes<2>, WriteCodes<3>, WriteCodes<4>, WriteCodes<5>,
        WriteCodes<6>, WriteCodes<8>, WriteCodes<8>};
    std::vector<Part> made = parts_;
    for (Part& part : made) part.tensor = Tensor(part.dtype, part.shape);
    const int64_t chunks = parts_[0].shape.end()[-4];
    const int64_t bits = parts_[0].shape.end()[-3];
    auto* words = static_cast<uint32_t*>(made[0].tensor.mutable_data());
    ForEachPanel(matrices_, [&](int64_t panel, std::span<const CodedRow> rows) {
      for (size_t i = 0; i < rows.size(); ++i) {
        kWriters[bits - 2](rows[i].codes, chunks,
                           words + panel * chunks * bits * kPanelRows + i);
      }
      for (Part& part : std::span(made).subspan(1))
        WriteNumbers(panel, rows, part);
    });
    std::ranges::move(made, parts_.begin());
  }

  static void WriteNumbers(int64_t panel, std::span<const CodedRow> rows,
                           Part& part) {
    const int64_t count = part.shape.end()[-2];
    VisitStorage(part.dtype, [&]<class S>(S) {
      S* to = static_cast<S*>(part.tensor.mutable_data()) +
              panel * count * kPanelRows;
      for (const CodedRow& row : rows) {
        const float* numbers = row[part.input];
        for (int64_t i = 0; i < count; ++i)
          to[i * kPanelRows] = Convert<S>(numbers[i]);
        ++to;
      }
    });
  }

  Matrices matrices_;
  std::vector<Part> parts_;
  std::mutex mutex_;
};

float WeightOf(const CodeFormat& format, const CodedRow& row, int64_t k) {
  const auto number = [&](GroupInput input, float otherwise) {
    return row[input] != nullptr ? row[input][k / format.SpanOf(input)]
                                 : otherwise;
  };
  using enum GroupInput;
  return (ValueOfCode(format.codebook, row.codes[k]) -
          static_cast<float>(format.zero) - number(kZeros, 0)) *
             (number(kScales, 1) * number(kOuterScales, 1)) -
         number(kMinima, 0) * number(kOuterMinima, 1);
}

Tensor Expand(const RowSource& source, int64_t axis, DType dtype,
              const Extents& shape) {
  Tensor result(dtype, shape);
  const int64_t depth = shape[axis];
  const int64_t inner = Product(std::span(shape).subspan(axis + 1));
  const Matrices all{{source},
                     [](int64_t row) { return RowPlace{0, row}; },
                     {},
                     result.size() / depth,
                     depth};
  ForEachPanel(all, [&](int64_t panel, std::span<const CodedRow> rows) {
    int64_t number = panel * kPanelRows;
    for (const CodedRow& row : rows) {
      const int64_t first = number / inner * depth * inner + number % inner;
      for (int64_t k = 0; k < depth; ++k) {
        const int64_t at = source.order == nullptr ? k : (*source.order)[k];
        StoreAs(dtype, result.mutable_data(), first + at * inner,
                WeightOf(source.format, row, k));
      }
      ++number;
    }
  });
  return result;
}

}  // namespace

std::vector<Tensor> PackInPanels(Matrices matrices) {
  return Packing::Tensors(std::make_shared<Packing>(std::move(matrices)));
}

Tensor AsTensor(Quantised quantised, int64_t axis, DType dtype, Extents shape) {
  const auto shared = std::make_shared<const Quantised>(std::move(quantised));
  const auto expand = [=] {
    return Expand(*shared->along(axis), axis, dtype, shape);
  };
  return Tensor::Lazy(dtype, std::move(shape), expand, shared);
}

}  // namespace graft::quantised

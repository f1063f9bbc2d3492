// The rows of a product, each with the matrix that multiplies it.
#pragma once

#include <span>
#include <vector>

#include "graft/backends/cpu/vector/row_tile.h"
#include "graft/backends/tensor_ref.h"
#include "graft/ir/support/arithmetic.h"

namespace graft::cpu {

struct ChosenRow {
  int64_t matrix = 0;
  const void* from = nullptr;
  void* to = nullptr;
};

// Those of one matrix follow each other.
struct ChosenRows {
  std::span<const ChosenRow> rows;
  // For the types, and the strides along a row.
  const TensorRef* input = nullptr;
  const TensorRef* output = nullptr;
  bool invariant = false;  // As RunTraits::batch_invariant.

  ChosenRows Part(size_t first, size_t count) const {
    return {rows.subspan(first, count), input, output, invariant};
  }

  // Into nearly equal parts of up to `most` rows, each of one matrix.
  void Split(int64_t most, std::vector<ChosenRows>& parts) const {
    parts.clear();
    for (int64_t first = 0, end = 0; first < std::ssize(rows); first = end) {
      while (end < std::ssize(rows) && rows[end].matrix == rows[first].matrix)
        ++end;
      const int64_t count = end - first;
      const int64_t each = std::min(
          most, RoundUp(CeilDiv(count, CeilDiv(count, most)), kHighestBlock));
      for (int64_t at = first; at < end; at += each)
        parts.push_back(Part(at, std::min(each, end - at)));
    }
  }

  void Load(int64_t row, int64_t depth, float* to) const {
    LoadRow(input->dtype, rows[row].from, input->strides.back(), depth, to);
  }

  void* Target(int64_t row, int64_t column) const {
    return static_cast<std::byte*>(rows[row].to) +
           column * output->strides.back() * SizeOf(output->dtype);
  }
  void Store(int64_t row, int64_t column, int64_t count,
             const float* from) const {
    Narrow(output->dtype, Target(row, column), output->strides.back(), count,
           from);
  }
};

}  // namespace graft::cpu

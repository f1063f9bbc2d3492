// Weights as a file has quantised them, before they are packed.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graft/ir/dequantize.h"
#include "graft/ir/tensor.h"

namespace graft {

// The attributes of a dequantize op that the codes decide.
struct CodeFormat {
  Codebook codebook = Codebook::kInteger;
  int bits = 0;
  int64_t group = 0;
  int64_t outer_group = 0;
  int64_t zero = 0;
  // The types that hold the inputs exactly.
  std::map<GroupInput, DType> inputs;

  int64_t SpanOf(GroupInput input) const {
    return input >= GroupInput::kOuterScales ? outer_group : group;
  }
  bool operator==(const CodeFormat&) const = default;
};

// Room for one row: a byte for each code, and the numbers of its groups.
struct CodedRow {
  uint8_t* codes = nullptr;
  std::array<float*, kGroupInputs> inputs = {};

  float* operator[](GroupInput input) const {
    return inputs[static_cast<size_t>(input)];
  }
};

// Fills in some rows. Any thread may call.
using RowReader =
    std::function<void(std::span<const int64_t> rows, const CodedRow* to)>;

// A tensor as rows along one axis, numbered in the row-major order of the rest.
struct RowSource {
  CodeFormat format;
  bool narrows = false;  // As Dequantize::narrows.
  // Equal for sources of the same rows, for as long as both exist.
  std::string key;
  // The position along the axis of each code, if they are in another order.
  std::shared_ptr<const Extents> order;
  // The reader holds a copy of the file's bytes, so keep it briefly.
  std::function<RowReader()> open;
};

class Quantised {
 public:
  std::string key;  // As that of a RowSource.
  // Nothing if its groups do not run along that axis.
  std::function<std::optional<RowSource>(int64_t axis)> along;
};

}  // namespace graft

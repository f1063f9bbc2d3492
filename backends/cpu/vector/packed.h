// The inner loops of products with packed weights. A lane holds a row of a
// panel, which is a column of the product, so no sum runs across lanes.
//
// Each code becomes a byte b (an fp8 code becomes its value), whose weight is
// b * scale + offset. A group then adds scale * sum(b * x) + offset * sum(x).
#pragma once

#include "graft/backends/cpu/vector/vector.h"
#include "graft/ir/dequantize.h"

namespace graft::cpu {

struct PackedLayout {
  Codebook codebook = Codebook::kInteger;
  int bits = 0;
  int64_t chunks = 0;
  int64_t group = 0;
  int64_t groups = 0;  // With any that hold only the padding of a chunk.

  int64_t depth() const { return chunks * kChunkCodes; }
  int64_t panel_bytes() const {
    return chunks * bits * kPanelRows * kStepCodes;
  }
};

// The inputs of a dequantize op for one panel.
struct GroupNumbers {
  struct Input {
    const void* data = nullptr;
    DType dtype = DType::kF32;
    int64_t count = 0;   // For a row.
    int64_t groups = 1;  // That each serves.
  };

  std::array<Input, kGroupInputs> inputs;
  float zero = 0;
};

// Each of the three has kPanelRows floats for each group.
void FindFactors(const PackedLayout& layout, const GroupNumbers& numbers,
                 float* scales, float* offsets, float* spare);

struct PackedPanel {
  const uint8_t* codes = nullptr;
  const float* scales = nullptr;
  const float* offsets = nullptr;
};

using PanelPair = std::array<PackedPanel, 2>;

struct PreparedRows {
  Matrix values;  // Floats, or the bytes of narrowed rows.
  Matrix sums;    // For each group its sum, then the scale of its bytes.
  int count = 0;
  bool exact = false;  // There is one group, and results are the bits of i32.
};

// These fill in a row of PreparedRows, from depth() floats.
void SumGroups(const PackedLayout& layout, const float* x, float* sums);
void NarrowRow(const PackedLayout& layout, bool exact, const float* x,
               int8_t* bytes, float* sums);

// One row times two panels that come from main memory. The results of the
// second lie `apart` floats after those of the first.
void StreamFloats(const PackedLayout& layout, const PanelPair& panels,
                  const PreparedRows& x, float* to, int64_t apart);
void StreamBytes(const PackedLayout& layout, const PanelPair& panels,
                 const PreparedRows& x, float* to, int64_t apart);

// A panel with a byte for each code: in `room`, unless it is so already.
const uint8_t* AsBytes(const PackedLayout& layout, const uint8_t* codes,
                       uint8_t* room);
// Narrowed rows times two such panels. It may take up to kHighestBlock more
// rows of both.
void MultiplyBytes(const PackedLayout& layout, const PanelPair& panels,
                   const PreparedRows& x, Matrix to);

// The weights of some chunks, as columns of a Panel's values.
void AsFloats(const PackedLayout& layout, const PackedPanel& panel,
              int64_t first_chunk, int64_t chunks, float* to);

}  // namespace graft::cpu

// What a backend runs: a list of instructions over views of buffers.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graft/ir/size_checks.h"
#include "graft/ir/view.h"
#include "graft/lowering/fused_region.h"

namespace graft {

// What is left once layout ops have become views. Backends visit it without a
// catch-all, so an op that one of them lacks fails to compile.
using InstructionOp =
    std::variant<Reshape, Size, Iota, Cast, Elementwise, Gather, Scatter, TopK,
                 Reduce, CumSum, Softmax, MatMul, Attention, VarlenAttention,
                 LinearAttention, Recurrence, Sample, FusedRegion, AllReduce,
                 AllGather>;

// One launch.
//   Reshape                        copies in row-major order.
//   Size, Iota, Cast, Elementwise  inputs have the output's shape.
//   Gather                         inputs are the data at index 0 of its
//                                  indexed axes, those axes alone, then the
//                                  indices; all but the second have the
//                                  output's shape.
//   Scatter                        inputs are the indices and the updates; the
//                                  output already holds the data.
//   TopK, Reduce, CumSum, Softmax  work along the last axis.
//   MatMul                         leading axes are those of the output, merged
//                                  into one where the strides allow it.
//   Sample                         as in the graph.
//   AllReduce                      works in place, on dense elements.
//   AllGather                      both are dense, and the output has a first
//                                  axis for the ranks.
//   Attention                      as in the graph; its log-sum-exp, if it
//   gives one,
//                                  is also its last input.
//   VarlenAttention                likewise, but it appends in place.
//   LinearAttention, Recurrence    likewise, but they update their state in
//                                  place.
//   FusedRegion                    inputs are the region's parameters, and the
//                                  outputs its results. With attention, that
//                                  op's operands follow, of which those that
//                                  the region gives are only shapes, and its
//                                  result is the first output.
//                                  With a product, they are ProductViews.
struct Instruction {
  InstructionOp op;
  std::string label;
  std::vector<View> inputs;
  View output;
  // Overwrites an input of the program, so it must not run after a fault.
  bool commits = false;
  std::vector<View> more_outputs;

  bool IsCollective() const {
    return std::holds_alternative<AllReduce>(op) ||
           std::holds_alternative<AllGather>(op);
  }
  std::vector<View> Outputs() const;
  // The inputs, then the outputs.
  std::vector<View> Views() const;
};

// The attention of a fused append, as an instruction of its own.
Instruction AttentionOfAppend(const Instruction& append);
// That or the instruction itself, if it is of the packed op.
std::optional<Instruction> PackedCallOf(const Instruction& instruction);

struct BufferPlan {
  enum class Kind : uint8_t { kExternal, kConstant, kScratch };

  Kind kind = Kind::kScratch;
  Tensor constant;
  int64_t bytes = 0;         // Of scratch, at the largest sizes.
  int64_t arena_offset = 0;  // Of scratch.
  bool transposed = false;   // The constant's matrices are stored by column.
};

// Symbols that mostly go up by 1 from each launch to the next. No stride
// depends on them, so a device can keep them in its own memory and replay one
// recording of the program.
using LiveSymbols = std::set<std::string>;

// Whether a Dim or a View uses any of them.
template <class Sized>
bool UsesAny(const Sized& sized, const LiveSymbols& live) {
  return std::ranges::any_of(
      live, [&](const std::string& name) { return sized.Uses(name); });
}

struct RunTraits {
  // Launches come back to the same few sizes, so each is worth recording.
  bool in_buckets = false;
  // The bits of a product's row must not depend on the other rows, or on their
  // number.
  bool batch_invariant = false;
};

struct Program {
  // The external buffers come first, under the caller's numbers.
  std::vector<BufferPlan> buffers;
  std::vector<Instruction> instructions;
  int64_t arena_bytes = 0;
  SymbolRanges symbols;  // Every symbol that the program uses.
  LiveSymbols live;
  RunTraits traits;
  std::vector<SizeCheck> checks;

  // Whether the program can run at these sizes.
  absl::Status Admits(const SymbolValues& sizes) const;
};

}  // namespace graft

// The pieces of CUDA source that every generated kernel is made of. Symbols
// become s0, s1, ..., which kernels read from device memory; no name from a
// model reaches the source.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "graft/backends/cuda/context/gpu.h"
#include "graft/lowering/program.h"

namespace graft::cuda {

// The type that stores `dtype` in tile/scalar.cuh.
std::string_view DeviceType(DType dtype);

// An elementwise function of widened operands.
std::string ApplySource(Fn fn, const std::vector<std::string>& operands);

// Expressions, one for each axis.
using Coordinates = std::vector<std::string>;

inline constexpr std::string_view kInChunk = "(first + x)";

// For a kernel whose InstructionParams `p` has the constant part of each view's
// offset added to its pointer, and that has a type `Index`.
class InstructionWriter {
 public:
  InstructionWriter(const Instruction& instruction, const SymbolRanges& symbols)
      : instruction_(instruction), symbols_(symbols) {}

  const Instruction& instruction() const { return instruction_; }
  const SymbolRanges& symbols() const { return symbols_; }

  std::string Number(const Dim& dim);
  // The coordinates of a row-major position, and the reverse.
  Coordinates Split(const Shape& shape, const std::string& position);
  std::string Offset(const Shape& strides, const Coordinates& at,
                     const Dim& first = 0);

  // Elements. Output 0 is the instruction's own, and `more_outputs` follow.
  std::string Input(size_t i, const Coordinates& at);
  std::string Output(size_t i, const Coordinates& at);

  // From now on a thread works on `width` neighbours, at kInChunk for each `x`
  // from 0. `first` is a multiple of `width`.
  void BeginChunks(int64_t width) { chunk_width_ = width; }
  // An input's element as a value. It comes with its chunk's if they lie so.
  // `further` is a sum of the input's strides that is the same for a chunk.
  std::string Read(size_t i, const Coordinates& at,
                   const std::string& further = "");
  static bool VariesInChunk(const std::string& coordinate) {
    return coordinate.find(kInChunk) != std::string::npos;
  }
  // The declarations of the chunks that were read.
  const std::string& chunks() const { return chunks_; }

  // The definition of `Index`, for positions below `count`.
  std::string IndexType(const Dim& count) const;
  // The declarations of the symbols that were used since the last call.
  std::string TakeSizes();

 private:
  const Instruction& instruction_;
  const SymbolRanges& symbols_;
  std::set<int64_t> used_;
  int64_t chunk_width_ = 1;
  int chunk_count_ = 0;
  std::string chunks_;
};

// A kernel with this body, which runs once the previous kernel has finished.
KernelSource InstructionKernel(const std::string& body, int threads);

}  // namespace graft::cuda

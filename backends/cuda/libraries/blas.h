// Matrix products through cuBLASLt.
#pragma once

#include <memory>
#include <optional>

#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/matrix_layout.h"
#include "graft/lowering/program.h"

struct cublasLtContext;  // NOLINT(readability-identifier-naming)

namespace graft::cuda {

// The version of the library, or why it is missing.
absl::StatusOr<std::string> BlasVersion();

// A handle and its workspace, for use on one stream.
struct Blas {
  static absl::StatusOr<Blas> Open(const Gpu& gpu);

  std::shared_ptr<cublasLtContext> handle;
  Buffer workspace;
};

// One MatMul or addmm. It keeps the algorithm for the sizes that it last ran
// at.
class BlasProduct {
 public:
  // Empty unless cuBLASLt takes the instruction at every size of the program.
  static std::optional<BlasProduct> For(const Instruction& instruction,
                                        const Program& program);

  absl::Status Launch(const Blas& blas, std::span<void* const> buffers,
                      const SymbolValues& sizes, StreamHandle stream);

 private:
  struct Algorithm;

  // False for other instructions.
  bool TakeOperands(const Instruction& instruction);

  // Left, right, output and residual, each a batch of matrices. Where there is
  // no residual, the output stands in.
  std::array<View, 4> views_;
  std::array<MatrixLayout, 4> layouts_;
  bool has_residual_ = false;
  std::optional<View> bias_;
  std::shared_ptr<Algorithm> algorithm_;
};

}  // namespace graft::cuda

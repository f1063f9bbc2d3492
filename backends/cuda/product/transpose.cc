#include "graft/backends/cuda/product/transpose.h"

#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/product/launch.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {

absl::Status LaunchTranspose(Gpu& gpu, const TensorRef& matrices, void* to,
                             StreamHandle stream) {
  ConfigText text;
  text.AddTypes({{"Element", matrices.dtype}});
  GRAFT_ASSIGN_OR_RETURN(
      const Kernel kernel,
      gpu.Load(EntrySource({"product/transpose", "Transpose<Config>",
                            "TransposeLaunch", kTransposeSide * kTransposeSide},
                           text)));
  const int64_t rows = matrices.shape.end()[-2];
  const int64_t columns = matrices.shape.back();
  return gpu.Launch(kernel,
                    matrices.size() / (rows * columns) *
                        CeilDiv(rows, kTransposeSide) *
                        CeilDiv(columns, kTransposeSide),
                    TransposeLaunch{matrices.data, to, rows, columns}, stream);
}

}  // namespace graft::cuda

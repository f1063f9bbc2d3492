#include "graft/backends/cuda/flash/copy.h"

#include <algorithm>

#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {

KernelSource CopySource(std::string_view type) {
  return EntrySource(
      {"flash/utilities", fmt::format("Copy<{}>", type), "CopyLaunch", 256});
}

CopyLaunch CopyOf(const attention::Strided& from, const attention::Strided& to,
                  const Extents& shape) {
  return {.from = from,
          .to = to,
          .count = Product(shape),
          .b = static_cast<int>(shape[1]),
          .c = static_cast<int>(shape[2]),
          .d = static_cast<int>(shape[3]),
          .length = static_cast<int>(shape[2])};
}

absl::Status LaunchCopy(const Gpu& gpu, const Kernel& kernel,
                        const CopyLaunch& launch, StreamHandle stream) {
  const int64_t blocks = std::min(CeilDiv(launch.count, kernel.threads),
                                  int64_t{32} * gpu.info().multiprocessors);
  return gpu.Launch(kernel, blocks, launch, stream,
                    Ordering::kOverlapsPrevious);
}

}  // namespace graft::cuda

#pragma once

#include "graft/backends/cuda/context/gpu.h"

namespace graft::cuda {

// A marker in `queue`. It reads through a stream of its own, so the work behind
// it is neither waited for nor held up.
absl::StatusOr<std::unique_ptr<Marker>> NewMarker(const Gpu& gpu,
                                                  StreamHandle queue);

}  // namespace graft::cuda

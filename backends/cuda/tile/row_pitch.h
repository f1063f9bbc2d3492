// Shared by the kernels and by the host code that sizes their shared memory.
#pragma once

namespace graft::cuda {

// The distance between rows of `bytes` in shared memory.
constexpr int RowPitch(int bytes) {
  return bytes <= 32 ? 32 : bytes <= 64 ? 64 : (bytes + 127) / 128 * 128;
}

}  // namespace graft::cuda

// What a thread does while NVRTC works for it.
#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <filesystem>

namespace graft::cuda {

// Runs `compile` on a thread of its own, and waits. An interrupt sets its flag,
// and is thrown once it has returned. When the process has waited for a second
// in all, stderr is told why, once.
void AwaitCompilation(
    const std::filesystem::path& cache_folder,
    absl::FunctionRef<void(const std::atomic<bool>& cancelled)> compile);

}  // namespace graft::cuda

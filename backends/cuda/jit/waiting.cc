#include "graft/backends/cuda/jit/waiting.h"

#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <mutex>
#include <string>
#include <utility>

#include "graft/ir/support/interrupt.h"

namespace graft::cuda {
namespace {

// Counts the time during which any thread has waited.
class Patience {
 public:
  using Clock = std::chrono::steady_clock;

  // The caller has waited since `start`. True the one time that this uses it
  // up.
  bool Spend(Clock::time_point start) {
    const std::scoped_lock lock(mutex_);
    if (left_ <= Clock::duration::zero()) return false;
    const Clock::time_point now = Clock::now();
    left_ -= now - std::max(start, std::exchange(counted_until_, now));
    return left_ <= Clock::duration::zero();
  }

 private:
  std::mutex mutex_;
  Clock::duration left_ = std::chrono::seconds(1);
  Clock::time_point counted_until_;
};

void ExplainWait(const std::filesystem::path& cache_folder) {
  // On a terminal it overwrites the command's line of progress.
  const std::string line =
      fmt::format("{}graft: compiling CUDA kernels; {}\n",
                  isatty(STDERR_FILENO) == 1 ? "\r" : "",
                  cache_folder.empty()
                      ? "set GRAFT_CACHE_DIR to keep them for later runs"
                      : "later runs take them from " + cache_folder.string());
  std::fputs(line.c_str(), stderr);
}

}  // namespace

void AwaitCompilation(
    const std::filesystem::path& cache_folder,
    absl::FunctionRef<void(const std::atomic<bool>&)> compile) {
  static auto* const kPatience = new Patience;
  const Patience::Clock::time_point start = Patience::Clock::now();
  // An interrupt's handler is the user's code, which must not run inside NVRTC.
  Interrupt* interrupt = InterruptScope::Current();
  std::atomic<bool> cancelled = false;
  std::future<void> job =
      std::async(std::launch::async, [&] { compile(cancelled); });
  while (job.wait_for(Interrupt::kInterval) != std::future_status::ready) {
    if (interrupt != nullptr && interrupt->Poll()) cancelled = true;
    if (kPatience->Spend(start)) ExplainWait(cache_folder);
  }
  job.get();
  CheckInterrupt();
}

}  // namespace graft::cuda

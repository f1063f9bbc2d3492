#include "graft/ir/support/parallel.h"

#include <absl/strings/numbers.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "graft/ir/support/host_pool.h"
#include "graft/ir/support/interrupt.h"

namespace graft {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kCacheLine = 64;
// Waking a thread takes tens of microseconds, as long as a short loop does. So
// a thread polls before it sleeps: at first alone on its core, then letting
// other threads have it.
constexpr std::chrono::microseconds kSpin(50);
constexpr std::chrono::microseconds kPatience(500);

// The cores that a container's quota of time is worth.
int CoresInQuota() {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  if (quota <= 0 || period <= 0) return kMaxThreads;
  return static_cast<int>(std::clamp<int64_t>(quota / period, 1, kMaxThreads));
}

int CountThreads() {
  int threads = 0;
  if (const char* given = std::getenv("GRAFT_THREADS");
      given != nullptr && absl::SimpleAtoi(given, &threads) && threads > 0)
    return std::min(threads, kMaxThreads);
#ifdef __linux__
  if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0)
    return std::min(CPU_COUNT(&cores), CoresInQuota());
#endif
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1,
                    kMaxThreads);
}

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether the condition came to hold before the thread's patience ran out.
template <class Condition>
bool Poll(const Condition& holds) {
  using Clock = std::chrono::steady_clock;
  constexpr int kPollsPerReading = 32;
  if (holds()) return true;
  const Clock::time_point start = Clock::now();
  while (true) {
    for (int i = 0; i < kPollsPerReading; ++i, Pause()) {
      if (holds()) return true;
    }
    const Clock::duration waited = Clock::now() - start;
    if (waited > kPatience) return false;
    if (waited > kSpin) std::this_thread::yield();
  }
}

// Where threads sleep until a condition on atomic variables holds. While none
// does, Ring costs one load.
class Bell {
 public:
  template <class Condition>
  void Await(const Condition& holds) {
    if (Poll(holds)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    // The waiting thread may be the only one that can notice an interrupt.
    Interrupt* interrupt = InterruptScope::Current();
    while (interrupt != nullptr &&
           !rung_.wait_for(lock, Interrupt::kInterval, holds)) {
      lock.unlock();
      interrupt->Poll();
      lock.lock();
    }
    rung_.wait(lock, holds);
    --sleepers_;
  }

  // After the variables have changed.
  void Ring() {
    if (sleepers_ == 0) return;
    const std::scoped_lock lock(mutex_);
    rung_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable rung_;
};

// One cache line, which is all that a worker must fetch to take part.
struct alignas(kCacheLine) Loop {
  size_t count;
  absl::FunctionRef<void(size_t)> task;
  std::atomic<size_t> next = 0;
  std::atomic<int> helpers = 0;  // Those that may yet touch the loop.
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  Interrupt* interrupt = InterruptScope::Current();

  void Work() {
    const InterruptScope scope(interrupt);
    try {
      for (size_t i = next++; i < count; i = next++) {
        if (interrupt != nullptr) CheckInterrupt();
        task(i);
      }
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

// Each worker polls a cache line of its own, so starting a loop takes no lock.
class alignas(kCacheLine) Worker {
 public:
  // False if the worker has another loop.
  bool Offer(Loop& loop, Bell& done) {
    if (!Replace(nullptr, &loop)) return false;
    if (!started_ && !started_.exchange(true)) {
      try {
        std::thread([this, &done] { Serve(done); }).detach();
      } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
        // The threads that there are will do: these offers are withdrawn.
      }
    }
    offered_.Ring();
    return true;
  }

  // False if the worker has taken the offer.
  bool Withdraw(Loop& loop) {
    return offer_ == &loop && Replace(&loop, nullptr);
  }

 private:
  bool Replace(void* expected, void* desired) {
    return offer_.compare_exchange_strong(expected, desired);
  }

  [[noreturn]] void Serve(Bell& done) {
    while (true) {
      offered_.Await([&] { return offer_ != nullptr; });
      auto* loop = static_cast<Loop*>(offer_.load());
      if (loop == nullptr || !Replace(loop, this)) continue;
      loop->Work();
      offer_.store(nullptr, std::memory_order_release);
      if (--loop->helpers == 0) done.Ring();
    }
  }

  // Null while idle, then a Loop, then the worker itself while it works.
  std::atomic<void*> offer_ = nullptr;
  std::atomic<bool> started_ = false;
  Bell offered_;
};

class Pool {
 public:
  // Never destroyed: its threads may outlive every static object. A forked
  // child has none of them, so it starts over.
  static Pool& Get() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void Run(Loop& loop) {
    const auto wanted =
        static_cast<int>(std::min(loop.count - 1, workers_.size()));
    loop.helpers = wanted;
    int offers = 0;
    size_t asked = 0;
    for (; asked < workers_.size() && offers < wanted; ++asked)
      offers += workers_[asked].Offer(loop, done_) ? 1 : 0;
    loop.Work();
    int absent = wanted - offers;
    for (size_t i = 0; i < asked; ++i)
      absent += workers_[i].Withdraw(loop) ? 1 : 0;
    if (absent > 0) loop.helpers -= absent;
    done_.Await([&] { return loop.helpers == 0; });
  }

 private:
  std::vector<Worker> workers_ = std::vector<Worker>(ThreadCount() - 1);
  Bell done_;
};

}  // namespace

int ThreadCount() {
  static const int kThreads = CountThreads();
  return kThreads;
}

void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> task) {
  Loop loop{count, task};
  const size_t workers = std::min<size_t>(count, ThreadCount());
  if (workers < 2) {
    loop.Work();
  } else if (const HostPool* host = HostPool::Current()) {
    host->Share(workers, [&] { loop.Work(); });
  } else {
    Pool::Get().Run(loop);
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace graft

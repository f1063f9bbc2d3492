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
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace graft {
namespace {

constexpr int kMaxThreads = 1024;
// Waking a thread takes tens of microseconds, as long as a short loop does. So
// a thread polls for this long before it sleeps.
constexpr std::chrono::microseconds kPatience(100);

int CountThreads() {
  int threads = 0;
  if (const char* given = std::getenv("GRAFT_THREADS");
      given != nullptr && absl::SimpleAtoi(given, &threads) && threads > 0)
    return std::min(threads, kMaxThreads);
#ifdef __linux__
  if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0)
    return CPU_COUNT(&cores);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

template <class Condition>
void Poll(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!holds() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::yield();
}

struct Loop {
  size_t count;
  absl::FunctionRef<void(size_t)> task;
  std::atomic<size_t> next = 0;
  std::atomic<int> helpers = 0;  // Changed under the pool's mutex.
  std::atomic<bool> failed = false;
  std::exception_ptr error;

  void Work() {
    try {
      for (size_t i = next++; i < count; i = next++) task(i);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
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
    Open(loop);
    loop.Work();
    std::unique_lock lock(mutex_);
    Close(loop);
    lock.unlock();
    const auto left_alone = [&] { return loop.helpers == 0; };
    Poll(left_alone);
    lock.lock();
    helper_left_.wait(lock, left_alone);
  }

 private:
  void Open(Loop& loop) {
    const size_t wanted = std::min<size_t>(loop.count, ThreadCount()) - 1;
    {
      const std::scoped_lock lock(mutex_);
      try {
        for (; threads_ < wanted; ++threads_)
          std::thread([this] { Serve(); }).detach();
      } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
        // The threads that there are will do.
      }
      open_.push_back(&loop);
      any_open_ = true;
    }
    for (size_t i = 0; i < wanted; ++i) opened_.notify_one();
  }

  // Under the mutex, once every task has been taken.
  void Close(Loop& loop) {
    std::erase(open_, &loop);
    any_open_ = !open_.empty();
  }

  [[noreturn]] void Serve() {
    const auto needed = [&] { return any_open_.load(); };
    while (true) {
      Poll(needed);
      std::unique_lock lock(mutex_);
      opened_.wait(lock, needed);
      Loop& loop = *open_.front();
      ++loop.helpers;
      lock.unlock();
      loop.Work();
      lock.lock();
      Close(loop);
      if (--loop.helpers == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable helper_left_;
  std::vector<Loop*> open_;
  std::atomic<bool> any_open_ = false;
  size_t threads_ = 0;
};

}  // namespace

int ThreadCount() {
  static const int kThreads = CountThreads();
  return kThreads;
}

void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> task) {
  Loop loop{count, task};
  count > 1 && ThreadCount() > 1 ? Pool::Get().Run(loop) : loop.Work();
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace graft

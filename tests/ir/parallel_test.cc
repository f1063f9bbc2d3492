#include "graft/ir/support/parallel.h"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "graft/ir/support/interrupt.h"

namespace graft {
namespace {

bool RunsEachTaskOnce(size_t count) {
  std::vector<int> runs(count);
  ParallelFor(count, [&](size_t i) { ++runs[i]; });
  return runs == std::vector(count, 1);
}

// Ends only if every thread of the pool takes a task.
void MeetOnEveryThread() {
  std::atomic<int> arrived = 0;
  ParallelFor(ThreadCount(), [&](size_t) {
    for (++arrived; arrived < ThreadCount();) std::this_thread::yield();
  });
}

TEST(ParallelTest, LoopsNestAndComeFromSeveralThreads) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      ParallelFor(300,
                  [](size_t count) { EXPECT_TRUE(RunsEachTaskOnce(count)); });
    });
  }
}

TEST(ParallelTest, SleepingThreadsWakeAndAreWaitedFor) {
  constexpr std::chrono::milliseconds kLong(5);
  for (int round = 0; round < 5; ++round) {
    MeetOnEveryThread();
    std::atomic<int> finished = 0;
    ParallelFor(2, [&](size_t i) {
      std::this_thread::sleep_for(kLong * (1 + i));
      ++finished;
    });
    EXPECT_EQ(finished, 2);
    std::this_thread::sleep_for(kLong);
  }
}

TEST(ParallelTest, ExceptionReachesTheCaller) {
  EXPECT_THROW(ParallelFor(100, [](size_t) { throw std::bad_alloc(); }),
               std::bad_alloc);
  EXPECT_TRUE(RunsEachTaskOnce(100));
}

// The caller's own task ends at once, so it has to notice while it waits.
TEST(ParallelTest, InterruptReachesEveryThread) {
  const std::thread::id caller = std::this_thread::get_id();
  Interrupt interrupt([&] { return std::this_thread::get_id() == caller; });
  const InterruptScope scope(&interrupt);
  std::atomic<int> arrived = 0;
  const absl::Status status = CatchInterrupt([&] {
    ParallelFor(ThreadCount(), [&](size_t) {
      for (++arrived; arrived < ThreadCount();) CheckInterrupt();
      while (ThreadCount() == 1 || std::this_thread::get_id() != caller)
        CheckInterrupt();
    });
    return absl::OkStatus();
  });
  EXPECT_TRUE(absl::IsCancelled(status));
  EXPECT_THROW(RunsEachTaskOnce(100), Interrupted);
  const InterruptScope none(nullptr);
  EXPECT_TRUE(RunsEachTaskOnce(100));
}

TEST(ParallelTest, ForkedChildGetsThreadsOfItsOwn) {
  MeetOnEveryThread();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    MeetOnEveryThread();
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace graft

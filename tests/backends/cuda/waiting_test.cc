// What happens during a long compilation. It needs NVRTC, but no GPU.
#include "graft/backends/cuda/jit/waiting.h"

#include <thread>

#include "graft/backends/cuda/jit/compiler.h"
#include "graft/ir/support/interrupt.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

// Waits as for two rounds of compilations, each on two threads.
void WaitInRounds(std::chrono::milliseconds round) {
  const auto wait = [&] {
    cuda::AwaitCompilation("/kernels", [&](const std::atomic<bool>&) {
      std::this_thread::sleep_for(round);
    });
  };
  for (int i = 0; i < 2; ++i) {
    const std::jthread other(wait);
    wait();
  }
}

TEST(WaitingDeathTest, AProcessThatWaitsLongSaysWhyOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        WaitInRounds(std::chrono::milliseconds(800));
        _exit(0);
      },
      testing::ExitedWithCode(0),
      testing::Eq("graft: compiling CUDA kernels; later runs take them from "
                  "/kernels\n"));
}

TEST(WaitingTest, AnInterruptCancelsTheCompilationAndStoresNothing) {
  const std::string version = Must(cuda::DescribeCompiler()).version;
  if (std::stod(version) < 12.8)
    GTEST_SKIP() << "NVRTC " << version << " cannot be cancelled";
  // Left alone, this takes minutes.
  const std::string source = R"(extern "C" __global__ void kernel(float* x) {
    _Pragma("unroll") for (int i = 0; i < 1000; ++i) x[i] = sinf(x[i + 1] * x[0]);
  })";
  const TemporaryFolder folder;
  Interrupt interrupt([] { return true; });
  const InterruptScope scope(&interrupt);
  EXPECT_TRUE(absl::IsCancelled(CatchInterrupt([&] {
    return cuda::CompileCached(source, {90}, folder.path()).status();
  })));
  EXPECT_THAT(folder.Files(), testing::IsEmpty());
}

}  // namespace
}  // namespace graft::test

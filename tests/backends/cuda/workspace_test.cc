// Kernels count in their workspace without clearing it, and calls that bring
// none borrow one.
#include <random>

#include "graft/backends/cuda/caller.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/runtime/attention_plan.h"
#include "graft/runtime/calls/managed_call.h"
#include "graft/tests/support/dense_case.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

class WorkspaceTest : public DeviceTest {
 protected:
  static cuda::Gpu& gpu() { return *Must(cuda::Gpu::Open(0)); }

  // Zeros, ones, small counts, then random words.
  static Tensor Garbage(int kind, int64_t bytes) {
    Tensor words(DType::kI32, {bytes / 4});
    std::mt19937 random(kind);
    for (int64_t i = 0; i < words.size(); ++i) {
      const auto any = static_cast<int32_t>(random());
      words.SetInt(i, std::array{0, -1, any & 3, any}[std::min(kind, 3)]);
    }
    return words;
  }

  // Each of several streams makes its own calls, whose keys are split.
  struct Lane {
    std::shared_ptr<CUstream_st> stream;
    std::array<DenseCase, 2> calls;

    absl::Status Queue(Device& device) const {
      for (int turn = 0; turn < 20; ++turn) {
        GRAFT_RETURN_IF_ERROR(
            ManagedCall(device, calls[turn % 2].arguments, stream.get()));
      }
      return absl::OkStatus();
    }
  };

  std::vector<Lane> Lanes(DeviceTensors& memory) {
    std::vector<Lane> lanes;
    lanes.reserve(4);
    for (int i = 0; i < 4; ++i) {
      lanes.push_back(
          {Must(gpu().NewStream()),
           {DenseCase(memory, random_, {1, 4, 1, 64}, {1, 1, 2000, 64}),
            DenseCase(memory, random_, {1, 8, 1, 64}, {1, 2, 3000, 64})}});
    }
    // A read waits for the writes.
    memory.Get(lanes[0].calls[0].arguments.output);
    return lanes;
  }

  static void ExpectRight(const std::vector<Lane>& lanes,
                          DeviceTensors& memory) {
    for (const Lane& lane : lanes) {
      ASSERT_OK(gpu().Wait(lane.stream.get()));
      for (const DenseCase& call : lane.calls)
        EXPECT_TRUE(call.IsRight(memory));
    }
  }

  Random random_{1};
};

// With few heads the keys are split; with many, Hopper's blocks draw their
// work.
TEST_P(WorkspaceTest, AnyContentsGiveTheSameBits) {
  DeviceTensors memory(*device());
  for (DenseCase c :
       {DenseCase(memory, random_, {1, 2, 9, 32}, {1, 2, 3000, 32}),
        DenseCase(memory, random_, {150, 3, 9, 32}, {150, 3, 20, 32})}) {
    for (const auto kernel :
         {kFlashDecode, kFlashPrompt, kFlashHopper, kFlashGeneral}) {
      c.arguments.options.kernel = kernel;
      const auto plan = PlanAttention(*device(), c.arguments);
      if (absl::IsInvalidArgument(plan.status())) continue;
      const int64_t bytes = Must(plan).workspace_bytes();
      std::set<std::string> results;
      for (int kind = 0; kind < 5; ++kind) {
        const CallContext context{
            {}, memory.Put(Garbage(kind, bytes)).data, bytes};
        // The second finds what the first left.
        for (int turn = 0; turn < 2; ++turn) {
          c.arguments.output = memory.Poisoned(DType::kBF16, c.expected.shape);
          ASSERT_OK(plan->Launch(c.arguments, context));
          results.emplace(memory.Get(c.arguments.output).bytes());
        }
      }
      EXPECT_TRUE(c.IsRight(memory)) << kernel;
      EXPECT_EQ(results.size(), 1) << kernel;
    }
  }
}

TEST_P(WorkspaceTest, ManagedCallsRunOnSeveralStreamsAtOnce) {
  DeviceTensors memory(*device());
  const std::vector<Lane> lanes = Lanes(memory);
  for (int round = 0; round < 3; ++round) {
    for (const Lane& lane : lanes) ASSERT_OK(lane.Queue(*device()));
  }
  ExpectRight(lanes, memory);
}

// All are captured on one stream, as PyTorch does it.
TEST_P(WorkspaceTest, GraphsOfManagedCallsReplayAtOnce) {
  DeviceTensors memory(*device());
  const std::vector<Lane> lanes = Lanes(memory);
  const auto capturing = Must(gpu().NewStream());
  std::vector<cuda::Recording> graphs;
  for (Lane lane : lanes) {
    lane.stream = capturing;
    graphs.push_back(Must(
        gpu().Record(capturing.get(), [&] { return lane.Queue(*device()); })));
  }
  for (int round = 0; round < 100; ++round) {
    for (size_t i = 0; i < lanes.size(); ++i)
      ASSERT_OK(gpu().Replay(graphs[i], lanes[i].stream.get()));
  }
  ExpectRight(lanes, memory);
}

TEST_P(WorkspaceTest, AGraphKeepsItsMemoryToItselfUntilItIsGone) {
  const auto stream = Must(gpu().NewStream());
  const auto capture = [&](std::set<void*>& addresses) {
    return Must(gpu().Record(stream.get(), [&] {
      for (int call = 0; call < 3; ++call) {
        const Buffer outer = Must(cuda::AllocateOnStream(0, 999, stream.get()));
        const Buffer inner = Must(cuda::AllocateOnStream(0, 999, stream.get()));
        addresses.insert({outer.get(), inner.get()});
        GRAFT_RETURN_IF_ERROR(gpu().Fill(inner.get(), 0, 999, stream.get()));
      }
      return absl::OkStatus();
    }));
  };
  std::set<void*> live;
  const std::array graphs = {capture(live), capture(live)};
  EXPECT_EQ(live.size(), 4);
  // The driver tells of a graph's end a little later.
  std::set<void*> passing;
  for (int i = 0; i < 200; ++i) {
    const cuda::Recording graph = capture(passing);
    ASSERT_OK(gpu().Replay(graph, stream.get()));
    ASSERT_OK(gpu().Wait(stream.get()));
  }
  EXPECT_LT(passing.size(), 200);
  for (void* address : live) EXPECT_FALSE(passing.contains(address));
}

INSTANTIATE_TEST_SUITE_P(, WorkspaceTest, testing::Values("cuda"), DeviceName);

}  // namespace
}  // namespace graft::test

// Packed attention on the caller's stream, and in a CUDA graph.
#include "graft/backends/cuda/context/gpu.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

using enum VarlenInput;

class VarlenStreamTest : public DeviceTest {
 protected:
  // Three requests that each append one token.
  static VarlenCase Decoding() {
    Random random(1);
    VarlenCase c{random.Values(DType::kBF16, {3, 8, 64})};
    c.SetLengths({{1, 1}, {1, 1}, {1, 1}});
    for (const VarlenInput input : {kKey, kValue})
      c.inputs[input] = random.Values(DType::kBF16, {3, 2, 64});
    for (const VarlenInput input : {kPastKey, kPastValue})
      c.inputs[input] = random.Values(DType::kBF16, {3, 2, 4200, 64});
    c.options.max_seqlen_q = 1;
    return c;
  }
};

TEST_P(VarlenStreamTest, ReplayFollowsTheLengthsAndIgnoresTheWorkspace) {
  cuda::Gpu& gpu = *Must(cuda::Gpu::Open(0));
  const auto stream = Must(gpu.NewStream());
  DeviceTensors memory(*device());
  VarlenCase c = Decoding();
  const VarlenArguments a = memory.ArgumentsFor(c);
  CallContext context = memory.ContextFor(a);
  context.stream = stream.get();
  const cuda::Recording recording = Must(gpu.Record(stream.get(), [&] {
    return GroupQueryAttentionVarlen(*device(), a, context);
  }));
  const auto replay =
      [&](const std::vector<std::pair<int64_t, int64_t>>& lengths) {
        c.SetLengths(lengths);
        memory.Overwrite(a.cu_seqlens_q, c.cu_seqlens_q);
        memory.Overwrite(a.cu_seqlens_k, c.cu_seqlens_k);
        // The read waits for those writes, which are on the device's own queue.
        memory.Get(a.cu_seqlens_k);
        Must(gpu.Fill(context.workspace, 0x5a, context.workspace_bytes,
                      stream.get()));
        Must(gpu.Fill(a.output.data, 0xff, a.output.size() * 2, stream.get()));
        Must(gpu.Replay(recording, stream.get()));
        return ReadVarlenStatus(*device(), context);
      };

  EXPECT_ERROR(replay({{1, 4201}, {1, 5}, {1, 5}}),
               "above the cache's capacity of 4200");
  EXPECT_EQ(memory.Get(a.past_key), c.inputs[kPastKey]);

  ASSERT_OK(replay({{1, 4097}, {0, 0}, {1, 300}}));
  const Tensor replayed = memory.Get(a.output);
  const std::vector<Tensor> direct = memory.Run(memory.ArgumentsFor(c));
  EXPECT_EQ(replayed.bytes(), direct[0].bytes());
  EXPECT_EQ(memory.Get(a.past_value), direct[2]);
  reference::Array expected = c.Expected()[0];
  // The third token belongs to no request, and keeps its poison.
  expected.values.resize(replayed.size(), kNan);
  EXPECT_TRUE(Near(replayed, expected, reference::Tolerance(DType::kBF16)));
}

TEST_P(VarlenStreamTest, ReplayedPromptsFollowTheLengths) {
  Random random(2);
  VarlenCase c{random.Values(DType::kBF16, {200, 2, 64})};
  for (const VarlenInput input : {kPastKey, kPastValue})
    c.inputs[input] = random.Values(DType::kBF16, {2, 1, 900, 64});
  for (const std::string_view kernel : {kFlashHopper, kFlashPrompt}) {
    DeviceTensors memory(*device());
    c.SetLengths({{1, 1}, {1, 1}});
    VarlenArguments a = memory.ArgumentsFor(c);
    a.kernel = kernel;
    if (kernel == kFlashHopper ? device()->info().sm != 90
                               : device()->info().sm < 80)
      continue;
    const CallContext context = memory.ContextFor(a);
    const Queued replay = Must(device()->Record(
        [&] { return GroupQueryAttentionVarlen(*device(), a, context); }));
    for (const int64_t first : {199, 70}) {
      c.SetLengths({{first, 4 * first}, {200 - first, 333}});
      memory.Overwrite(a.cu_seqlens_q, c.cu_seqlens_q);
      memory.Overwrite(a.cu_seqlens_k, c.cu_seqlens_k);
      ASSERT_OK(replay());
      EXPECT_TRUE(c.Accepts({memory.Get(a.output)})) << kernel;
    }
  }
}

TEST_P(VarlenStreamTest, SeesWhatItsStreamWroteLate) {
  cuda::Gpu& gpu = *Must(cuda::Gpu::Open(0));
  const auto stream = Must(gpu.NewStream());
  DeviceTensors memory(*device());
  VarlenCase c = Decoding();
  c.SetLengths({{1, 900}, {1, 40}, {1, 4000}});
  const VarlenArguments a = memory.ArgumentsFor(c);
  CallContext context = memory.ContextFor(a);
  const Tensor early = memory.Run(a)[0];
  context.stream = stream.get();
  context.index_errors = IndexErrors::kDeferred;

  // Long fills hold the stream up; on any other the call would run first.
  constexpr int64_t kBytes = int64_t{1} << 30;
  const Buffer ballast = Must(gpu.Allocate(kBytes));
  for (int i = 0; i < 30; ++i)
    ASSERT_OK(gpu.Fill(ballast.get(), 1, kBytes, stream.get()));
  ASSERT_OK(gpu.Fill(a.query.data, 0, c.query.byte_size(), stream.get()));
  ASSERT_OK(GroupQueryAttentionVarlen(*device(), a, context));
  ASSERT_OK(ReadVarlenStatus(*device(), context));
  c.query = Tensor(DType::kBF16, c.query.shape());
  EXPECT_NE(memory.Get(a.output), early);
  EXPECT_TRUE(c.Accepts({memory.Get(a.output), memory.Get(a.past_key),
                         memory.Get(a.past_value)}));
}

INSTANTIATE_TEST_SUITE_P(, VarlenStreamTest, testing::Values("cuda"),
                         DeviceName);

}  // namespace
}  // namespace graft::test

// Direct calls of flash and linear attention.
#include "graft/runtime/dense_attention.h"

#include <cmath>

#include "graft/runtime/attention_plan.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

using reference::Array;

class DenseCallTest : public DeviceTest {
 protected:
  // With a poisoned workspace.
  template <class Arguments>
  CallContext ContextFor(DeviceTensors& memory, const Arguments& arguments) {
    const int64_t bytes = Must(WorkspaceBytes(*device(), arguments));
    return {.workspace = memory.Poisoned(DType::kI8, {bytes}).data,
            .workspace_bytes = bytes};
  }

  // Each of the device's kernels that takes the arguments.
  template <class Arguments>
  std::vector<Arguments> ByEachKernel(Arguments arguments) {
    std::vector<Arguments> all;
    for (const KernelEnvelope& kernel : BuiltinKernels()) {
      arguments.options.kernel = kernel.name;
      const auto plan = PlanAttention(*device(), arguments);
      // Any other error is a failure, not a kernel that does not apply.
      if (absl::IsInvalidArgument(plan.status())) continue;
      if (Must(plan).kernel() == kernel.name) all.push_back(arguments);
    }
    EXPECT_FALSE(all.empty());
    return all;
  }
};

// Flat scores over n visible keys have a log-sum-exp of ln n. The keys are
// many, so that they are split.
TEST_P(DenseCallTest, ReturnsLogSumExp) {
  for (const auto& [dtype, keys] : {std::pair(DType::kBF16, 3000),
                                    {DType::kBF16, 3},
                                    {DType::kF32, 3000}}) {
    DeviceTensors memory(*device());
    const TensorRef cache =
        memory.Put(Random(1).Values(dtype, {1, 1, keys, 64}));
    const FlashArguments base{
        .query = memory.Put(Tensor(dtype, {1, 1, 4, 64})),
        .key = cache,
        .value = cache,
        .output = memory.Poisoned(dtype, {1, 1, 4, 64}),
        .log_sum_exp = memory.Poisoned(DType::kF32, {1, 1, 4}),
        .options = {.causal = true}};
    for (FlashArguments& arguments : ByEachKernel(base)) {
      arguments.log_sum_exp = memory.Poisoned(DType::kF32, {1, 1, 4});
      ASSERT_OK(Attend(*device(), arguments, ContextFor(memory, arguments)));
      const Array expected{{1, 1, 4},
                           {std::log(keys - 3), std::log(keys - 2),
                            std::log(keys - 1), std::log(keys)}};
      EXPECT_TRUE(Near(memory.Get(arguments.log_sum_exp), expected, 2e-5))
          << arguments.options.kernel;
    }
  }
}

// The layouts follow each other on one device, so a cached plan would show.
TEST_P(DenseCallTest, FollowsStridesAndCanBeRecorded) {
  Random random(2);
  const std::array operands = {random.Values(DType::kF16, {2, 4, 130, 64}),
                               random.Values(DType::kF16, {2, 2, 200, 64}),
                               random.Values(DType::kF16, {2, 2, 200, 64})};
  const Attention op{.scale = 0.125, .causal = true, .window = 150};
  const Array expected = Must(reference::Attend(
      op, std::array{Array::From(operands[0]), Array::From(operands[1]),
                     Array::From(operands[2])}));
  for (const auto& [order, gap] :
       {std::pair(Extents{}, 0), {{0, 2, 1, 3}, 8}, {{2, 0, 1, 3}, 1}}) {
    DeviceTensors memory(*device());
    const FlashArguments base{
        .query = memory.Put(operands[0], order, gap),
        .key = memory.Put(operands[1], order, gap),
        .value = memory.Put(operands[2], order, gap),
        .output = memory.Poisoned(DType::kF16, expected.shape),
        .options = op};
    for (FlashArguments& arguments : ByEachKernel(base)) {
      arguments.output =
          memory.Poisoned(DType::kF16, expected.shape, order, gap);
      const CallContext context = ContextFor(memory, arguments);
      const Queued replay = Must(device()->Record(
          [&] { return Attend(*device(), arguments, context); }));
      ASSERT_OK(replay());
      EXPECT_TRUE(Near(memory.Get(arguments.output), expected, 4e-3))
          << arguments.options.kernel << ", gap " << gap;
    }
  }
}

// The workspace tells that one padded plan serves them, and no kernel of
// Graft's own.
TEST_P(DenseCallTest, CudnnServesManyLengthsWithOnePlan) {
  const DeviceInfo& info = device()->info();
  if (info.sm < 90 || info.sm >= 120) GTEST_SKIP() << "needs sm_90 to sm_119";
  if (!info.libraries.contains(std::string(kCudnn)) && !GpuIsRequired())
    GTEST_SKIP() << "needs cuDNN";
  Random random(4);
  std::set<int64_t> workspaces;
  for (const auto& [queries, keys] :
       {std::pair(129, 1025), {256, 2048}, {200, 1500}}) {
    const std::array operands = {
        random.Values(DType::kBF16, {3, 2, queries, 24}),
        random.Values(DType::kBF16, {3, 1, keys, 24}),
        random.Values(DType::kBF16, {3, 1, keys, 24})};
    DeviceTensors memory(*device());
    const FlashArguments arguments{
        .query = memory.Put(operands[0]),
        .key = memory.Put(operands[1]),
        .value = memory.Put(operands[2]),
        .output = memory.Poisoned(DType::kBF16, operands[0].shape()),
        .options = {
            .scale = 0.5, .causal = true, .kernel = std::string(kCudnnPadded)}};
    ASSERT_EQ(Must(PlanAttention(*device(), arguments)).kernel(), kCudnnPadded);
    const CallContext context = ContextFor(memory, arguments);
    workspaces.insert(context.workspace_bytes);
    ASSERT_OK(Attend(*device(), arguments, context));
    EXPECT_TRUE(
        Near(memory.Get(arguments.output),
             Must(reference::Attend(
                 arguments.options,
                 std::array{Array::From(operands[0]), Array::From(operands[1]),
                            Array::From(operands[2])})),
             reference::Tolerance(DType::kBF16)));
  }
  EXPECT_THAT(
      workspaces,
      testing::ElementsAre(testing::Ge(3 * 2 * (2 * 2 * 256 + 2 * 2048) * 24)));
}

TEST_P(DenseCallTest, LinearStepsContinueAPromptInPlace) {
  Random random(3);
  const std::array operands = {random.Values(DType::kF16, {1, 4, 303, 96}),
                               random.Values(DType::kF16, {1, 2, 303, 96}),
                               random.Values(DType::kF16, {1, 2, 303, 160})};
  const Array expected = reference::AttendLinearly(
      {.causal = true},
      std::array{Array::From(operands[0]), Array::From(operands[1]),
                 Array::From(operands[2])})[0];
  DeviceTensors memory(*device());
  const LinearArguments base{
      .query = memory.Put(operands[0]),
      .key = memory.Put(operands[1]),
      .value = memory.Put(operands[2]),
      .output = memory.Poisoned(DType::kF16, expected.shape),
      .options = {.causal = true}};
  for (LinearArguments& whole : ByEachKernel(base)) {
    whole.state =
        memory.Put(Tensor(DType::kF32, {1, 2, 96, 160}), {0, 1, 3, 2});
    whole.normaliser = memory.Put(Tensor(DType::kF32, {1, 2, 96}));
    whole.output = memory.Poisoned(DType::kF16, expected.shape);
    for (const auto& [first, count] : {std::pair(0, 300), {300, 1}, {301, 2}}) {
      LinearArguments part = whole;
      for (TensorRef* tensor :
           {&part.query, &part.key, &part.value, &part.output}) {
        tensor->data = tensor->At(first * tensor->strides[2]);
        tensor->shape[2] = count;
      }
      ASSERT_OK(Attend(*device(), part, ContextFor(memory, part)));
    }
    EXPECT_TRUE(Near(memory.Get(whole.output), expected, 4e-3))
        << whole.options.kernel;
  }
}

TEST_P(DenseCallTest, AKeyThatScoresMinusInfinityIsHidden) {
  Random random(5);
  std::array operands = {
      Tensor::FromDoubles(DType::kF32, {1, 1, 70, 32}, {0.3}),
      random.Values(DType::kF32, {1, 1, 70, 32}),
      random.Values(DType::kF32, {1, 1, 70, 32})};
  operands[1].SetDouble(0, -INFINITY);
  const Array expected = Must(reference::Attend(
      {}, std::array{Array::From(operands[0]), Array::From(operands[1]),
                     Array::From(operands[2])}));
  ASSERT_TRUE(std::isfinite(expected.values[0]));
  DeviceTensors memory(*device());
  const FlashArguments base{
      .query = memory.Put(operands[0]),
      .key = memory.Put(operands[1]),
      .value = memory.Put(operands[2]),
      .output = memory.Poisoned(DType::kF32, expected.shape)};
  for (FlashArguments& arguments : ByEachKernel(base)) {
    arguments.output = memory.Poisoned(DType::kF32, expected.shape);
    ASSERT_OK(Attend(*device(), arguments, ContextFor(memory, arguments)));
    EXPECT_TRUE(Near(memory.Get(arguments.output), expected, 2e-5))
        << arguments.options.kernel;
  }
}

TEST_P(DenseCallTest, ErrorsNameTheirCause) {
  DeviceTensors memory(*device());
  const TensorRef x = memory.Put(Tensor(DType::kF16, {1, 1, 5000, 8}));
  const TensorRef output = memory.Poisoned(DType::kF16, x.shape);
  EXPECT_ERROR(
      Attend(*device(), FlashArguments{.query = x, .key = x, .output = output},
             {}),
      "value is missing");
  EXPECT_ERROR(
      Attend(*device(),
             FlashArguments{.query = x,
                            .key = x,
                            .value = x,
                            .output = memory.Poisoned(DType::kF32, {1})},
             {}),
      "output is f32[1], not f16[1,1,5000,8]");
  EXPECT_ERROR(Attend(*device(),
                      FlashArguments{.query = x,
                                     .key = x,
                                     .value = x,
                                     .output = output,
                                     .options = {.kernel = "fast"}},
                      {}),
               "no softmax attention kernel named \"fast\"");
  EXPECT_ERROR(
      Attend(
          *device(),
          LinearArguments{
              .query = x, .key = x, .value = x, .state = x, .output = output},
          {}),
      "normaliser is missing");
  if (!on_gpu()) return;
  EXPECT_ERROR(Attend(*device(),
                      FlashArguments{.query = x,
                                     .key = x,
                                     .value = x,
                                     .output = output,
                                     .options = {.kernel = "flash_decode"}},
                      {}),
               "flash_decode takes query length");
  EXPECT_ERROR(Attend(*device(),
                      LinearArguments{
                          .query = x, .key = x, .value = x, .output = output},
                      {}),
               "the workspace is 0 bytes");
}

GRAFT_ON_BOTH_BACKENDS(DenseCallTest);

}  // namespace
}  // namespace graft::test

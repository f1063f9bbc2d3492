// Direct calls that are planned once and launched often.
#include "graft/runtime/attention_plan.h"

#include "graft/tests/support/dense_case.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

class AttentionPlanTest : public DeviceTest {
 protected:
  template <class Plan>
  CallContext ContextFor(const Plan& plan) {
    const int64_t bytes = plan.workspace_bytes();
    return {.workspace = memory().Poisoned(DType::kI8, {bytes}).data,
            .workspace_bytes = bytes};
  }
  DeviceTensors& memory() {
    return memory_ ? *memory_ : memory_.emplace(*device());
  }
  DenseCase Layer(const Attention& options = {.scale = 0.2}) {
    return {memory(), random_, {1, 4, 1, 32}, {1, 2, 1500, 32}, options};
  }

  Random random_{1};

 private:
  std::optional<DeviceTensors> memory_;
};

TEST_P(AttentionPlanTest, OnePlanServesEveryLayerAndALaunchOnlyQueues) {
  const std::array layers = {Layer(), Layer(), Layer()};
  const auto plan = Must(PlanAttention(*device(), layers[0].arguments));
  EXPECT_EQ(plan.workspace_bytes(),
            Must(WorkspaceBytes(*device(), layers[0].arguments)));
  const CallContext context = ContextFor(plan);
  const DeviceCounts before = device()->counts();
  for (const DenseCase& layer : layers)
    ASSERT_OK(plan.Launch(layer.arguments, context));
  EXPECT_EQ(device()->counts(), before);
  for (const DenseCase& layer : layers) EXPECT_TRUE(layer.IsRight(memory()));
}

TEST_P(AttentionPlanTest, ALaunchThatDiffersFromThePlanIsRefused) {
  const DenseCase layer = Layer();
  const auto plan = Must(PlanAttention(*device(), layer.arguments));
  const CallContext context = ContextFor(plan);
  const std::string poison(memory().Get(layer.arguments.output).bytes());
  using A = FlashArguments;
  for (const auto& [change, message] :
       std::vector<std::pair<std::function<void(A&)>, std::string>>{
           {[](A& a) { a.key.shape[2] = 7; },
            "key is bf16[1,2,7,32], but in the plan it is bf16[1,2,1500,32]"},
           {[](A& a) { a.query.dtype = DType::kF16; }, "query is f16"},
           {[](A& a) { a.value = {}; }, "value is absent"},
           {[](A& a) { a.bias = a.query; }, "in the plan it is absent"},
           {[](A& a) { a.sides = {a.query}; }, "there are 1 sides"},
           {[](A& a) { a.key.strides[2] = 0; },
            "key has strides [96000,48000,0,1]"},
           {[](A& a) { a.key.strides.clear(); }, "key has strides []"},
           {[](A& a) { a.key.data = a.key.At(1); }, "the plan's 16 bytes"},
           {[](A& a) { a.key.data = nullptr; }, "key is at 0x0"},
           {[](A& a) { a.options.window = 9; }, "the option window"}}) {
    A bad = layer.arguments;
    change(bad);
    EXPECT_ERROR(plan.Launch(bad, context), message);
  }
  if (on_gpu()) {
    EXPECT_ERROR(plan.Launch(layer.arguments, {}), "the workspace");
  }
  EXPECT_EQ(memory().Get(layer.arguments.output).bytes(), poison);
  ASSERT_OK(plan.Launch(layer.arguments, context));
  EXPECT_TRUE(layer.IsRight(memory()));
}

TEST_P(AttentionPlanTest, APackedPlanFollowsTheLengthsAndReportsBadOnes) {
  const auto make = [&](int64_t first, int64_t second) {
    VarlenCase c{random_.Values(DType::kF16, {2, 4, 32})};
    c.SetLengths({{1, first}, {1, second}});
    for (const VarlenInput input : {VarlenInput::kKey, VarlenInput::kValue})
      c.inputs[input] = random_.Values(DType::kF16, {2, 2, 32});
    for (const auto input : {VarlenInput::kPastKey, VarlenInput::kPastValue})
      c.inputs[input] = random_.Values(DType::kF16, {2, 2, 900, 32});
    return c;
  };
  const auto plan =
      Must(PlanAttention(*device(), memory().ArgumentsFor(make(1, 1))));
  const CallContext context = ContextFor(plan);
  EXPECT_ERROR(plan.Launch(memory().ArgumentsFor(make(901, 5)), context),
               "capacity of 900");
  const VarlenCase c = make(900, 77);
  VarlenArguments a = memory().ArgumentsFor(c);
  ASSERT_OK(plan.Launch(a, context));
  EXPECT_TRUE(c.Accepts({memory().Get(a.output), memory().Get(a.past_key),
                         memory().Get(a.past_value)}));
  a.out_present_key = memory().Poisoned(a.past_key.dtype, a.past_key.shape);
  EXPECT_ERROR(plan.Launch(a, context), "the plan appends in place");
}

TEST_P(AttentionPlanTest, LinearAndBackwardPlansGiveTheBitsOfThePlainCalls) {
  const auto layer = [&] {
    return DenseCase(memory(), random_, {1, 2, 40, 32}, {1, 2, 40, 32})
        .arguments;
  };
  const auto blank = [&] {
    return memory().Poisoned(DType::kBF16, {1, 2, 40, 32});
  };
  const auto expect_same = [&](const auto& make, auto result, auto call) {
    const auto plan = Must(PlanAttention(*device(), make(layer())));
    auto arguments = make(layer());
    ASSERT_OK(plan.Launch(arguments, ContextFor(plan)));
    const Tensor planned = memory().Get(arguments.*result);
    arguments.*result = blank();
    ASSERT_OK(call(*device(), arguments, ContextFor(plan)));
    EXPECT_TRUE(std::isfinite(planned.GetDouble(0)));
    EXPECT_EQ(memory().Get(arguments.*result), planned);
  };
  expect_same(
      [](const FlashArguments& a) {
        return LinearArguments{a.query, a.key, a.value, {}, {}, a.output};
      },
      &LinearArguments::output, [](auto&&... all) { return Attend(all...); });
  expect_same(
      [&](const FlashArguments& a) {
        return BackwardArguments{a.query, a.key,   a.value, a.key,  {},
                                 a.value, blank(), blank(), blank()};
      },
      &BackwardArguments::key_gradient, AttendBackward);
}

TEST_P(AttentionPlanTest, APlanNamesTheKernelThatRunsAfterARefusal) {
  if (!device()->info().libraries.contains(std::string(kCudnn)))
    GTEST_SKIP() << "needs cuDNN";
  for (const double scale : {0.2, -0.2}) {
    const DenseCase layer =
        Layer({.scale = scale, .kernel = std::string(kCudnn)});
    const auto plan = Must(PlanAttention(*device(), layer.arguments));
    EXPECT_EQ(plan.kernel(), scale > 0 ? kCudnn : kFlashDecode);
    ASSERT_OK(plan.Launch(layer.arguments, ContextFor(plan)));
    EXPECT_TRUE(layer.IsRight(memory()));
  }
}

GRAFT_ON_BOTH_BACKENDS(AttentionPlanTest);

}  // namespace
}  // namespace graft::test

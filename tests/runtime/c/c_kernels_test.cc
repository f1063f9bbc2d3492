// The direct kernels of the C interface, through libgraft.
#include "graft/runtime/calls/managed_call.h"
#include "graft/tests/support/c_tensors.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

class CKernelTest : public DeviceTest {
 protected:
  static double Bound() { return reference::Tolerance(DType::kF32); }

  static std::vector<reference::Array> Arrays(
      const std::vector<Tensor>& tensors) {
    std::vector<reference::Array> arrays(tensors.size());
    std::ranges::transform(tensors, arrays.begin(), reference::Array::From);
    return arrays;
  }

  graft_attention_args PlainCall(CTensors& t) const {
    return {.size = sizeof(graft_attention_args),
            .query = t.Put(query_, {0, 2, 1, 3}),
            .key = t.Put(key_),
            .value = t.Put(value_, {2, 0, 1, 3}),
            .output = t.PoisonedLike(query_)};
  }

  Random random_{3};
  Tensor query_ = random_.Values(DType::kF32, {1, 4, 9, 16});
  Tensor key_ = random_.Values(DType::kF32, {1, 2, 21, 16});
  Tensor value_ = random_.Values(DType::kF32, {1, 2, 21, 16});
};

TEST_P(CKernelTest, APlanLaunchesOnOtherTensorsOfItsKind) {
  CTensors t(*device());
  graft_attention_args a = PlainCall(t);
  graft_plan* plan = nullptr;
  ASSERT_EQ(graft_attention_plan(&a, &plan), GRAFT_OK) << graft_last_error();
  const std::unique_ptr<graft_plan, decltype(&graft_plan_free)> owner(
      plan, graft_plan_free);
  EXPECT_THAT(graft_plan_kernel(plan), testing::HasSubstr("flash"));
  const size_t bytes = graft_plan_workspace_bytes(plan);
  const graft_launch launch = {
      sizeof(launch), t.stream(),
      t.memory().Poisoned(DType::kI8, {static_cast<int64_t>(bytes)}).data,
      bytes};
  value_ = random_.Values(DType::kF32, value_.shape());
  a = PlainCall(t);
  ASSERT_EQ(graft_attention_launch(plan, &a, &launch), GRAFT_OK)
      << graft_last_error();
  EXPECT_TRUE(Near(
      t.Get(a.output),
      Must(reference::Attend({.scale = 0.25}, Arrays({query_, key_, value_}))),
      Bound()));

  const graft_linear_args linear = {sizeof(linear), a.query, a.key, a.value,
                                    a.output};
  EXPECT_C_ERROR(graft_linear_attention_launch(plan, &linear, &launch),
                 GRAFT_INVALID_ARGUMENT, "another kind of call");
  EXPECT_C_ERROR(graft_varlen_attention_status(plan, &launch),
                 GRAFT_INVALID_ARGUMENT, "another kind of call");
  EXPECT_C_ERROR(graft_attention_launch(nullptr, &a, &launch),
                 GRAFT_INVALID_ARGUMENT, "plan");
  a.causal = 1;
  EXPECT_C_ERROR(graft_attention_launch(plan, &a, &launch),
                 GRAFT_INVALID_ARGUMENT, "the option causal");
  a.key = nullptr;
  EXPECT_C_ERROR(graft_attention_plan(&a, &plan), GRAFT_INVALID_ARGUMENT,
                 "key is missing");
  EXPECT_EQ(plan, nullptr);
}

TEST_P(CKernelTest, AttentionTakesEveryOperandAndOption) {
  CTensors t(*device());
  const Tensor bias = random_.Values(DType::kF32, {1, 4, 9, 21});
  const Tensor mask = random_.Values(DType::kBool, {1, 1, 1, 21});
  const Tensor sinks = random_.Values(DType::kF32, {4});
  const Tensor alibi = random_.Values(DType::kF32, {4}, 0.1);
  graft_attention_args a = PlainCall(t);
  a.bias = t.Put(bias);
  a.mask = t.Put(mask);
  a.sinks = t.Put(sinks);
  a.alibi = t.Put(alibi);
  a.scale = 0.3;
  a.softcap = 2;
  a.causal = 1;
  a.window = 7;
  ASSERT_EQ(graft_attention(&a, t.stream()), GRAFT_OK) << graft_last_error();
  const Attention op{.inputs = {AttentionInput::kBias, AttentionInput::kMask,
                                AttentionInput::kSinks, AttentionInput::kAlibi},
                     .scale = 0.3,
                     .softcap = 2,
                     .causal = true,
                     .window = 7};
  EXPECT_TRUE(
      Near(t.Get(a.output),
           Must(reference::Attend(
               op, Arrays({query_, key_, value_, bias, mask, sinks, alibi}))),
           Bound()));
}

TEST_P(CKernelTest, TheDefaultScaleAndTheGradientsAreThoseOfTheCppCalls) {
  CTensors t(*device());
  DeviceTensors& memory = t.memory();
  const Tensor upstream = random_.Values(DType::kF32, query_.shape());
  graft_attention_args forward = PlainCall(t);
  forward.log_sum_exp = t.PoisonedLike(Tensor(DType::kF32, {1, 4, 9}));
  forward.causal = 1;
  const graft_backward_args backward = {
      sizeof(backward), t.Put(upstream), t.PoisonedLike(query_),
      t.PoisonedLike(key_), t.PoisonedLike(value_)};
  ASSERT_EQ(graft_attention(&forward, t.stream()), GRAFT_OK);
  ASSERT_EQ(graft_attention_backward(&forward, &backward, t.stream()), GRAFT_OK)
      << graft_last_error();

  const Attention op{.scale = 0.25, .causal = true};
  EXPECT_TRUE(Near(t.Get(forward.output),
                   Must(reference::Attend(op, Arrays({query_, key_, value_}))),
                   Bound()));
  EXPECT_THAT(t.Get(forward.log_sum_exp).ToDoubles(),
              testing::Each(testing::Gt(0)));
  const BackwardArguments twin{
      .query = memory.Put(query_),
      .key = memory.Put(key_),
      .value = memory.Put(value_),
      .output = memory.Put(t.Get(forward.output)),
      .output_gradient = memory.Put(upstream),
      .query_gradient = memory.Poisoned(DType::kF32, query_.shape()),
      .key_gradient = memory.Poisoned(DType::kF32, key_.shape()),
      .value_gradient = memory.Poisoned(DType::kF32, value_.shape()),
      .options = op};
  ASSERT_OK(ManagedCall(*device(), twin, t.stream()));
  EXPECT_EQ(t.Get(backward.query_gradient), memory.Get(twin.query_gradient));
  EXPECT_EQ(t.Get(backward.key_gradient), memory.Get(twin.key_gradient));
  EXPECT_EQ(t.Get(backward.value_gradient), memory.Get(twin.value_gradient));

  forward.sinks = t.Put(Tensor(DType::kF32, {4}));
  EXPECT_C_ERROR(graft_attention_backward(&forward, &backward, t.stream()),
                 GRAFT_UNSUPPORTED, "no sinks or alibi");
}

TEST_P(CKernelTest, LinearAttentionUpdatesItsState) {
  CTensors t(*device());
  const Tensor state = random_.Values(DType::kF32, {1, 2, 16, 16});
  const Tensor normaliser = Tensor::FromDoubles(DType::kF32, {1, 2, 16}, {2});
  const graft_linear_args a = {sizeof(a),
                               t.Put(query_),
                               t.Put(key_),
                               t.Put(value_),
                               t.PoisonedLike(query_),
                               t.Put(state),
                               t.Put(normaliser),
                               1};
  ASSERT_EQ(graft_linear_attention(&a, t.stream()), GRAFT_OK)
      << graft_last_error();
  const std::vector<reference::Array> expected = reference::AttendLinearly(
      {.causal = true}, Arrays({query_, key_, value_, state, normaliser}));
  EXPECT_TRUE(Near(t.Get(a.output), expected[0], Bound()));
  EXPECT_TRUE(Near(t.Get(a.state), expected[1], Bound()));
  EXPECT_TRUE(Near(t.Get(a.normaliser), expected[2], Bound()));
}

TEST_P(CKernelTest, ArgumentsOfTheFirstReleaseEndWithTheKernel) {
  CTensors t(*device());
  const std::vector<reference::Array> operands = Arrays({query_, key_, value_});
  graft_attention_args a = PlainCall(t);
  a.size = offsetof(graft_attention_args, key_list);
  a.latent = 1;
  ASSERT_EQ(graft_attention(&a, t.stream()), GRAFT_OK) << graft_last_error();
  EXPECT_TRUE(Near(t.Get(a.output),
                   Must(reference::Attend({.scale = 0.25}, operands)),
                   Bound()));

  const graft_linear_args linear = {
      .size = offsetof(graft_linear_args, update_rule),
      .query = a.query,
      .key = a.key,
      .value = a.value,
      .output = t.PoisonedLike(query_),
      .update_rule = "gated"};
  ASSERT_EQ(graft_linear_attention(&linear, t.stream()), GRAFT_OK)
      << graft_last_error();
  EXPECT_TRUE(Near(t.Get(linear.output),
                   reference::AttendLinearly({}, operands)[0], Bound()));
}

graft_varlen_args PackedCall(const VarlenCase& c, CTensors& t) {
  const VarlenArguments a = t.memory().ArgumentsFor(c);
  const VarlenOptions& o = c.options;
  return {.size = sizeof(graft_varlen_args),
          .query = t.Wrap(a.query),
          .key = t.Wrap(a.key),
          .value = t.Wrap(a.value),
          .output = t.Wrap(a.output),
          .log_sum_exp = t.Wrap(a.log_sum_exp),
          .cu_seqlens_q = t.Wrap(a.cu_seqlens_q),
          .cu_seqlens_k = t.Wrap(a.cu_seqlens_k),
          .past_key = t.Wrap(a.past_key),
          .past_value = t.Wrap(a.past_value),
          .kvcache_start = t.Wrap(a.kvcache_start),
          .slot_ids = t.Wrap(a.slot_ids),
          .rope_cos = t.Wrap(a.rope_cos),
          .rope_sin = t.Wrap(a.rope_sin),
          .position_ids = t.Wrap(a.position_ids),
          .q_norm_gain = t.Wrap(a.q_norm_gain),
          .k_norm_gain = t.Wrap(a.k_norm_gain),
          .attn_mask = t.Wrap(a.attn_mask),
          .head_sink = t.Wrap(a.head_sink),
          .kept_prefix = t.Wrap(a.kept_prefix),
          .k_scale = t.Wrap(a.k_scale),
          .v_scale = t.Wrap(a.v_scale),
          .kv_position_offset = t.Wrap(a.kv_position_offset),
          .scale = o.q_scale.value_or(0),
          .softcap = o.softcap,
          .qk_norm_eps = o.qk_norm_eps.value_or(0),
          .causal = o.is_causal,
          .window = o.sliding_window,
          .rotary_interleaved = o.rotary_mode == RotaryMode::kInterleaved,
          .max_seqlen_q = o.max_seqlen_q.value_or(0),
          .max_seqlen_k = o.max_seqlen_k.value_or(0),
          .batch_invariant = o.batch_invariant};
}

TEST_P(CKernelTest, PackedAttentionMatchesTheReferenceOnRandomCalls) {
  // Each call on a GPU compiles kernels of its own.
  for (int left = on_gpu() ? 2 : 60; left > 0;) {
    const VarlenCase c = RandomVarlenCase(random_);
    // The C interface leaves these forms out.
    if (c.options.num_heads || c.options.kv_num_heads ||
        c.options.smooth_softmax || c.options.q_scale == 0)
      continue;
    --left;
    CTensors t(*device());
    const graft_varlen_args a = PackedCall(c, t);
    ASSERT_EQ(graft_varlen_attention(&a, t.stream()), GRAFT_OK)
        << graft_last_error();
    std::vector<Tensor> results = {t.Get(a.output)};
    if (a.key != nullptr && a.past_key != nullptr)
      results.insert(results.end(), {t.Get(a.past_key), t.Get(a.past_value)});
    EXPECT_TRUE(c.Accepts(results));
  }
}

TEST_P(CKernelTest, ABadIndexChangesNothingAndIsReportedUnlessAsynchronous) {
  CTensors t(*device());
  graft_varlen_args a = PackedCall(FlatVarlenCase({{1, 9}}), t);
  const Tensor before = t.Get(a.output);
  EXPECT_C_ERROR(graft_varlen_attention(&a, t.stream()), GRAFT_INVALID_ARGUMENT,
                 "capacity of 8");
  a.asynchronous = 1;
  EXPECT_EQ(graft_varlen_attention(&a, t.stream()), GRAFT_OK);
  EXPECT_EQ(t.Get(a.output), before);
}

TEST_P(CKernelTest, BadArgumentsAreNamed) {
  CTensors t(*device());
  const auto with =
      [&](const std::function<void(graft_attention_args&)>& change) {
        graft_attention_args a = PlainCall(t);
        change(a);
        return graft_attention(&a, t.stream());
      };
  EXPECT_C_ERROR(graft_attention(nullptr, nullptr), GRAFT_INVALID_ARGUMENT,
                 "args is null");
  EXPECT_C_ERROR(with([](auto& a) { a = {sizeof(a)}; }), GRAFT_INVALID_ARGUMENT,
                 "query is missing");
  EXPECT_C_ERROR(with([](auto& a) { a.value = nullptr; }),
                 GRAFT_INVALID_ARGUMENT, "value is missing");
  EXPECT_C_ERROR(with([](auto& a) { a.output = a.key; }),
                 GRAFT_INVALID_ARGUMENT, "output");
  EXPECT_C_ERROR(with([](auto& a) { a.kernel = "quick"; }),
                 GRAFT_INVALID_ARGUMENT, "named \"quick\"");
  DLTensor* const elsewhere = t.Put(key_);
  elsewhere->device = {kDLCUDA, 77};
  EXPECT_C_ERROR(with([&](auto& a) { a.key = elsewhere; }),
                 GRAFT_INVALID_ARGUMENT, "key: it is on cuda:77, but");
  elsewhere->device = {kDLMetal, 0};
  EXPECT_C_ERROR(with([&](auto& a) { a.key = elsewhere; }), GRAFT_UNSUPPORTED,
                 "key: DLPack device type 8");
}

GRAFT_ON_BOTH_BACKENDS(CKernelTest);

}  // namespace
}  // namespace graft::test

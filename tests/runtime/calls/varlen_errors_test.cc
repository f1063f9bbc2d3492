// What packed attention refuses, and that a refusal changes nothing.
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

using enum VarlenInput;

Tensor Ints(const std::vector<int64_t>& values, Extents shape = {}) {
  return Tensor::FromInts(
      DType::kI64,
      shape.empty() ? Extents{std::ssize(values)} : std::move(shape), values);
}

// Two requests append 1 and 2 tokens, to have 3 and 5 keys. The cache is two
// slots of 8 keys.
VarlenCase Continuous() {
  VarlenCase c = FlatVarlenCase({{1, 3}, {2, 5}});
  c.inputs[kKey] = c.inputs[kValue] =
      Tensor::FromDoubles(DType::kF16, {3, 1, 4}, {-9});
  c.inputs[kRopeCos] = c.inputs[kRopeSin] =
      Tensor::FromDoubles(DType::kF32, {8, 2}, {0.5});
  return c;
}

// The same in a pool of 6 blocks of 2 keys.
VarlenCase Paged() {
  VarlenCase c = Continuous();
  c.inputs[kPastKey] = c.inputs[kPastValue] =
      Random(1).Values(DType::kF16, {6, 2, 1, 4});
  c.inputs[kKvcacheStart] = Ints({5, 0, -1, -1, 1, 2, 3, -1}, {2, 4});
  return c;
}

struct Mistake {
  VarlenCase (*start)();
  std::function<void(VarlenCase&)> make;
  std::string message;
};

Mistake With(VarlenCase (*start)(), VarlenInput input, const Tensor& tensor,
             std::string message) {
  return {start, [=](VarlenCase& c) { c.inputs[input] = tensor; },
          std::move(message)};
}

Mistake WithStarts(Tensor VarlenCase::* starts, const Extents& values,
                   std::string message) {
  return {Continuous, [=](VarlenCase& c) { c.*starts = Ints(values); },
          std::move(message)};
}

std::vector<Mistake> IndexMistakes() {
  const auto q = &VarlenCase::cu_seqlens_q;
  const auto k = &VarlenCase::cu_seqlens_k;
  return {
      WithStarts(q, {1, 1, 3}, "cu_seqlens_q[0] is 1"),
      WithStarts(q, {0, 2, 1}, "cu_seqlens_q[2] is 1"),
      WithStarts(q, {0, 1, 4}, "cu_seqlens_q[2] is 4, but query has 3 tokens"),
      WithStarts(q, {0, INT64_MIN, INT64_MAX}, "cu_seqlens_q[1] is"),
      WithStarts(k, {2, 5, 10}, "cu_seqlens_k[0] is 2"),
      WithStarts(k, {0, 3, -2}, "cu_seqlens_k[2] is -2"),
      WithStarts(k, {0, 3, 12},
                 "request 1 9 keys, above the cache's capacity of 8"),
      WithStarts(k, {0, 3, 8 + (int64_t{1} << 32)},
                 "above the cache's capacity"),
      WithStarts(k, {0, 3, 4}, "request 1 1 keys, fewer than its 2 new ones"),
      {Continuous, [](VarlenCase& c) { c.options.max_seqlen_q = 1; },
       "request 1 has 2 queries, above max_seqlen_q 1"},
      {Continuous, [](VarlenCase& c) { c.options.max_seqlen_k = 4; },
       "request 1 has 5 keys, above max_seqlen_k 4"},
      With(Continuous, kAttnMask, Tensor(DType::kF32, {1, 3, 4}),
           "request 1 has 5 keys, but attn_mask covers 4"),
      With(Continuous, kSlotIds, Ints({0, -1}), "slot_ids[1] is -1"),
      With(Continuous, kSlotIds, Ints({2, 0}),
           "slot_ids[0] is 2, outside the cache's 2 slots"),
      With(Continuous, kSlotIds, Ints({1, 1}), "slot_ids names slot 1 twice"),
      With(Continuous, kPositionIds, Ints({0, 1, 8}),
           "token 2 is at position 8, outside the 8 rows of rope_cos"),
      With(Continuous, kPositionIds, Ints({-1, 1, 2}),
           "token 0 is at position -1"),
      With(Continuous, kKeptPrefix, Ints({0, -3}),
           "kept_prefix is -3 for request 1"),
      With(Paged, kKvPositionOffset, Ints({-1, 0}),
           "kv_position_offset is -1 for request 0"),
      With(Paged, kKvPositionOffset, Ints({0, 4}), "token 2 is at position 8"),
      With(Paged, kKvcacheStart, Ints({5, 0, -1, 6, 1, 2, 3, -1}, {2, 4}),
           "names block 6 for request 0, but there are 6 blocks"),
      With(Paged, kKvcacheStart, Ints({5, 0, -2, -1, 1, 2, 3, -1}, {2, 4}),
           "names block -2"),
      With(Paged, kKvcacheStart, Ints({5, 0, -1, -1, 1, 2, -1, -1}, {2, 4}),
           "kvcache_start[1][2] is -1, but the request has 5 keys"),
      With(Paged, kKvcacheStart, Ints({5, 0, -1, -1, 1, 2, 3, 1}, {2, 4}),
           "names block 1 twice for request 1"),
      With(Paged, kKvcacheStart, Ints({5, 3, -1, -1, 1, 2, 3, -1}, {2, 4}),
           "two requests append to block 3"),
  };
}

class VarlenErrorsTest : public DeviceTest {
 protected:
  std::vector<std::string> Snapshot(const VarlenArguments& a) {
    std::vector<std::string> bytes;
    for (const TensorRef& tensor :
         {a.past_key, a.past_value, a.out_present_key, a.output})
      bytes.emplace_back(memory().Get(tensor).bytes());
    return bytes;
  }

  DeviceTensors& memory() {
    return memory_ ? *memory_ : memory_.emplace(*device());
  }

 private:
  std::optional<DeviceTensors> memory_;
};

TEST_P(VarlenErrorsTest, TheCasesAreRightUntilChanged) {
  for (const VarlenCase& c : {Continuous(), Paged()})
    EXPECT_TRUE(c.Accepts(memory().Run(memory().ArgumentsFor(c))));
}

TEST_P(VarlenErrorsTest, BadIndicesAreRefusedAndNothingIsWritten) {
  for (const bool copies : {false, true}) {
    for (const Mistake& mistake : IndexMistakes()) {
      VarlenCase c = mistake.start();
      mistake.make(c);
      VarlenArguments a = memory().ArgumentsFor(c);
      if (copies)
        a.out_present_key =
            memory().Poisoned(a.past_key.dtype, a.past_key.shape);
      const std::vector<std::string> before = Snapshot(a);
      CallContext context = memory().ContextFor(a);
      const absl::Status returned =
          GroupQueryAttentionVarlen(*device(), a, context);
      EXPECT_EQ(returned.code(), absl::StatusCode::kInvalidArgument);
      EXPECT_ERROR(returned, mistake.message);
      context.index_errors = IndexErrors::kDeferred;
      EXPECT_OK(GroupQueryAttentionVarlen(*device(), a, context));
      EXPECT_ERROR(ReadVarlenStatus(*device(), context), mistake.message);
      EXPECT_EQ(Snapshot(a), before) << mistake.message;
    }
  }
}

// Requests of 1 to 9 new tokens on two shared blocks of 4, then blocks of their
// own.
TEST_P(VarlenErrorsTest, RequestsShareOnlyTheBlocksThatTheyDoNotAppendTo) {
  constexpr int64_t kRequests = 9;
  constexpr int64_t kEntries = 5;
  Random random(3);
  VarlenCase c{random.Values(DType::kF16, {45, 1, 4})};
  std::vector<std::pair<int64_t, int64_t>> lengths;
  Extents table;
  for (int64_t b = 0; b < kRequests; ++b) {
    lengths.emplace_back(b + 1, 8 + b % 4 + b + 1);
    table.insert(table.end(), {0, 1, 2 + 3 * b, 3 + 3 * b, 4 + 3 * b});
  }
  c.SetLengths(lengths);
  c.inputs[kKey] = c.inputs[kValue] = random.Values(DType::kF16, {45, 1, 4});
  c.inputs[kPastKey] = c.inputs[kPastValue] =
      random.Values(DType::kF16, {29, 4, 1, 4});
  c.inputs[kKvcacheStart] = Ints(table, {kRequests, kEntries});
  EXPECT_TRUE(c.Accepts(memory().Run(memory().ArgumentsFor(c))));
  for (int64_t b = 1; b < kRequests; ++b) {
    for (int64_t entry = 2; 4 * entry < lengths[b].second; ++entry) {
      Extents shared = table;
      shared[b * kEntries + entry] = 2;
      c.inputs[kKvcacheStart] = Ints(shared, {kRequests, kEntries});
      const VarlenArguments a = memory().ArgumentsFor(c);
      const std::vector<std::string> before = Snapshot(a);
      EXPECT_ERROR(
          GroupQueryAttentionVarlen(*device(), a, memory().ContextFor(a)),
          "two requests append to block 2");
      EXPECT_EQ(Snapshot(a), before);
    }
  }
}

TEST_P(VarlenErrorsTest, TheOpRefusesThemInBothArms) {
  for (const Mistake& mistake : IndexMistakes()) {
    VarlenCase c = mistake.start();
    mistake.make(c);
    // Arm 0 is the same graph on both backends, and slow to compile for a GPU.
    for (const ArmPolicy arm :
         on_gpu() ? std::vector{ArmPolicy::kFused}
                  : std::vector{ArmPolicy::kFused, ArmPolicy::kDecomposed}) {
      EXPECT_EQ(Must(Session::Create(c.ToGraph(), device(), {arm}))
                    .Run(c.Inputs())
                    .status()
                    .code(),
                absl::StatusCode::kInvalidArgument)
          << Name(arm) << ": " << mistake.message;
    }
  }
}

TEST_P(VarlenErrorsTest, ArgumentsThatDoNotFitAreNamed) {
  const VarlenArguments good = memory().ArgumentsFor(Continuous());
  const CallContext context = memory().ContextFor(good);
  const TensorRef vector = memory().Put(Tensor(DType::kF32, {4}));
  using A = VarlenArguments;
  for (const auto& [change, message] :
       std::vector<std::pair<std::function<void(A&)>, std::string>>{
           {[](A& a) { a.value = {}; }, "key and value go together"},
           {[](A& a) { a.key = a.value = {}; },
            "without them the call only reads"},
           {[](A& a) { a.out_present_key = {}; }, "out_present_key is missing"},
           {[](A& a) { a.output.shape[0] = 2; },
            "output is f16[2,1,4], not f16[3,1,4]"},
           {[](A& a) { a.query.strides.pop_back(); },
            "query has 2 strides for rank 3"},
           {[](A& a) { a.past_key.data = nullptr; }, "past_key is at 0x0"},
           {[](A& a) {
              a.query = TensorRef::Dense(a.query.data, DType::kF16, {3, 4});
            },
            "with num_heads"},
           {[](A& a) { a.past_key.dtype = a.past_value.dtype = DType::kI8; },
            "k_scale and v_scale go with"},
           {[](A& a) { a.options.q_scale = kNan; },
            "q_scale nan is not finite"},
           {[](A& a) { a.kv_position_offset = a.cu_seqlens_q; },
            "kv_position_offset is for a paged cache"},
           {[&](A& a) { a.q_norm_gain = vector; }, "need qk_norm_eps"},
           {[&](A& a) { a.head_sink = vector; },
            "head_sink is f32[4], not f32, f16 or bf16 of shape [1]"}}) {
    A bad = good;
    change(bad);
    EXPECT_ERROR(GroupQueryAttentionVarlen(*device(), bad, context), message);
  }
  EXPECT_ERROR(GroupQueryAttentionVarlen(
                   *device(), good,
                   {.workspace = context.workspace, .workspace_bytes = 8}),
               "the workspace is 8 bytes");
  EXPECT_ERROR(AttentionOverCache(*device(), good, context),
               "takes no key and value");
}

GRAFT_ON_BOTH_BACKENDS(VarlenErrorsTest);

}  // namespace
}  // namespace graft::test

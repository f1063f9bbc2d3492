// Packed attention's answers, as a direct call and as an op.
#include "graft/ir/support/parallel.h"
#include "graft/ir/text.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

using enum VarlenInput;
using testing::Each;
using testing::ElementsAre;

class VarlenTest : public DeviceTest {
 protected:
  // Each case compiles kernels of its own, so they run side by side.
  void ForSeeds(
      size_t count,
      const std::function<void(const VarlenCase&, Random&,
                               const std::shared_ptr<Device>&)>& check) {
    ParallelFor(count, [&](size_t seed) {
      Random random(seed);
      const VarlenCase c = RandomVarlenCase(random);
      SCOPED_TRACE(fmt::format("seed {}\n{}", seed, Print(c.ToGraph())));
      try {
        check(c, random, OpenAnother());
      } catch (const std::runtime_error& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }

  // Channel 0 of each row of the output.
  std::vector<double> Rows(const VarlenCase& c) {
    DeviceTensors memory(*device());
    const std::vector<Tensor> results = memory.Run(memory.ArgumentsFor(c));
    EXPECT_TRUE(c.Accepts(results));
    std::vector<double> rows;
    for (int64_t i = 0; i < results[0].size(); i += 4)
      rows.push_back(results[0].GetDouble(i));
    return rows;
  }
};

TEST_P(VarlenTest, RandomDirectCallsMatchTheReference) {
  ForSeeds(as_sm() > 0 ? 30 : 120, [](const VarlenCase& c, Random& random,
                                      const std::shared_ptr<Device>& on) {
    DeviceTensors memory(*on);
    const VarlenArguments arguments = memory.ArgumentsFor(c, &random);
    const std::vector<Tensor> results = memory.Run(arguments);
    EXPECT_TRUE(c.Accepts(results));
    EXPECT_EQ(memory.Run(arguments)[0].bytes(), results[0].bytes())
        << "the bits differ between runs";
  });
}

TEST_P(VarlenTest, RandomPromptsMatchTheReferenceByEachKernel) {
  ParallelFor(GetParam() == std::string("cuda") ? 32 : 4, [&](size_t seed) {
    Random random(1000 + seed);
    const VarlenCase c = RandomVarlenCase(random, 300);
    SCOPED_TRACE(fmt::format("seed {}\n{}", seed, Print(c.ToGraph())));
    const std::shared_ptr<Device> own = OpenAnother();
    DeviceTensors memory(*own);
    VarlenArguments arguments = memory.ArgumentsFor(c, &random);
    arguments.kernel =
        std::array{kFlashHopper, kFlashHopper, kFlashPrompt}[seed % 3];
    if (!VarlenWorkspaceBytes(*own, arguments).ok()) arguments.kernel = "";
    EXPECT_TRUE(c.Accepts(memory.Run(arguments))) << arguments.kernel;
  });
}

TEST_P(VarlenTest, RandomOpsMatchTheReferenceInBothArms) {
  if (as_sm() > 0)
    GTEST_SKIP() << "the direct calls cover the older architectures' kernels";
  ForSeeds(on_gpu() ? 8 : 40, [](const VarlenCase& c, Random&,
                                 const std::shared_ptr<Device>& on) {
    const Graph graph = ParseGraph(Print(c.ToGraph()));
    for (const ArmPolicy arm : {ArmPolicy::kFused, ArmPolicy::kDecomposed}) {
      Session session = Must(Session::Create(graph, on, {arm}));
      EXPECT_EQ(session.fused_sites(), arm == ArmPolicy::kFused ? 1 : 0);
      std::vector<Tensor> results;
      for (const auto& [name, tensor] : Must(session.Run(c.Inputs())))
        results.push_back(tensor);
      EXPECT_TRUE(c.Accepts(results)) << Name(arm);
    }
  });
}

TEST_P(VarlenTest, OneSessionServesAnySizes) {
  const Graph graph = ParseGraph(R"(
    graph(%query: f16[t,4,32], %cu_seqlens_q: i32[n], %cu_seqlens_k: i32[n], %key: f16[t,2,32], %value: f16[t,2,32],
          %past_key: f16[4,2,c,32], %past_value: f16[4,2,c,32]) {
      %r = varlen_attention(%query, %cu_seqlens_q, %cu_seqlens_k, %key, %value, %past_key, %past_value)
          {inputs=[key,value,past_key,past_value]}
      return %r as "0", %r#1 as "1", %r#2 as "2"
    })");
  Session session = Must(Session::Create(
      graph, device(),
      {ArmPolicy::kFused, {{"t", {1, 64}}, {"n", {2, 5}}, {"c", {1, 900}}}}));
  Random random(1);
  for (const auto& lengths :
       {std::vector<std::pair<int64_t, int64_t>>{{50, 60}, {1, 700}, {3, 3}},
        {{1, 9}}}) {
    VarlenCase c;
    c.SetLengths(lengths);
    const TensorMap inputs = random.InputsFor(
        graph, {{"t", c.cu_seqlens_q.GetInt(std::ssize(lengths))}, {"c", 701}});
    c.query = inputs.at("query");
    for (const VarlenInput input : {kKey, kValue, kPastKey, kPastValue})
      c.inputs[input] = inputs.at(std::string(Name(input)));
    const TensorMap outputs = Must(session.Run(c.Inputs()));
    EXPECT_TRUE(c.Accepts({outputs.at("0"), outputs.at("1"), outputs.at("2")}));
  }
}

// A second launch merges the splits, which the short request does not have.
TEST_P(VarlenTest, ManyHeadsOnOneLongCache) {
  Random random(2);
  VarlenCase c;
  c.SetLengths({{1, 8000}, {1, 3}});
  c.query = random.Values(DType::kF16, {2, 48, 64});
  for (const VarlenInput input : {kKey, kValue})
    c.inputs[input] = random.Values(DType::kF16, {2, 1, 64});
  for (const VarlenInput input : {kPastKey, kPastValue})
    c.inputs[input] = random.Values(DType::kF16, {2, 1, 8000, 64});
  DeviceTensors memory(*device());
  EXPECT_TRUE(c.Accepts(memory.Run(memory.ArgumentsFor(c))));
}

TEST_P(VarlenTest, RotaryModeAndWidthAreKept) {
  for (const auto& [mode, pairs, turned] :
       {std::tuple(RotaryMode::kInterleaved, 2,
                   std::vector<double>{0, 1, 0, 0}),
        {RotaryMode::kHalfSplit, 2, {0, 0, 1, 0}},
        {RotaryMode::kHalfSplit, 1, {0, 1, 0, 0}}}) {
    VarlenCase c = FlatVarlenCase({{1, 1}});
    c.options.rotary_mode = mode;
    c.inputs[kKey] = c.inputs[kValue] =
        Tensor::FromDoubles(DType::kF16, {1, 1, 4}, {1, 0, 0, 0});
    c.inputs[kRopeCos] = Tensor(DType::kF32, {1, pairs});
    c.inputs[kRopeSin] = Tensor::FromDoubles(DType::kF32, {1, pairs}, {1});
    DeviceTensors memory(*device());
    std::vector<double> stored =
        memory.Run(memory.ArgumentsFor(c))[1].ToDoubles();
    stored.resize(4);
    EXPECT_EQ(stored, turned);
  }
}

TEST_P(VarlenTest, CausalRowsAlignAtTheEnd) {
  EXPECT_THAT(Rows(FlatVarlenCase({{2, 5}, {3, 2}})),
              ElementsAre(2.5, 3, 0, 1, 1.5));
}

TEST_P(VarlenTest, WindowAndKeptPrefix) {
  VarlenCase c = FlatVarlenCase({{1, 4}, {1, 6}});
  c.options.sliding_window = 2;
  EXPECT_THAT(Rows(c), ElementsAre(3.5, 5.5));
  c.inputs[kKeptPrefix] = Tensor::FromInts(DType::kI64, {2}, {0, 1});
  EXPECT_THAT(Rows(c), ElementsAre(3.5, 4));
}

TEST_P(VarlenTest, HiddenRowIsZeroButAFiniteMaskIsNotHidden) {
  VarlenCase c = FlatVarlenCase({{1, 3}}, DType::kF32);
  c.inputs[kAttnMask] = Tensor(DType::kBool, {1, 1, 3});
  EXPECT_THAT(Rows(c), ElementsAre(0));
  c.inputs[kAttnMask] = Tensor::FromDoubles(
      DType::kF32, {1, 1, 3}, {std::numeric_limits<float>::lowest()});
  EXPECT_THAT(Rows(c), ElementsAre(testing::DoubleNear(2, 1e-6)));
}

TEST_P(VarlenTest, EmptyRequestsGiveZerosAndMinusInfinity) {
  DeviceTensors memory(*device());
  VarlenArguments arguments =
      memory.ArgumentsFor(FlatVarlenCase({{1, 0}, {1, 2}, {1, 0}}));
  arguments.log_sum_exp = memory.Poisoned(DType::kF32, {3, 1});
  ASSERT_OK(
      AttentionOverCache(*device(), arguments, memory.ContextFor(arguments)));
  EXPECT_THAT(memory.Get(arguments.output).ToDoubles(),
              ElementsAre(0, 0, 0, 0, 1.5, 1.5, 1.5, 1.5, 0, 0, 0, 0));
  EXPECT_TRUE(Near(memory.Get(arguments.log_sum_exp),
                   {{3, 1}, {-kInfinity, std::log(2.0), -kInfinity}}, 1e-6));
}

TEST_P(VarlenTest, LongestQueryIsNotUnderestimated) {
  Random random(2);
  VarlenCase c{random.Values(DType::kF16, {65, 2, 16})};
  c.SetLengths({{65, 65}, {0, 0}, {0, 0}});
  const Tensor cache = Tensor::FromDoubles(DType::kF16, {3, 1, 65, 16}, {kNan});
  c.inputs = {{kKey, random.Values(DType::kF16, {65, 1, 16})},
              {kValue, random.Values(DType::kF16, {65, 1, 16})},
              {kPastKey, cache},
              {kPastValue, cache},
              {kRopeCos, random.Values(DType::kF32, {65, 8}, 0.7)},
              {kRopeSin, random.Values(DType::kF32, {65, 8}, 0.7)}};
  DeviceTensors memory(*device());
  EXPECT_TRUE(c.Accepts(memory.Run(memory.ArgumentsFor(c))));
}

TEST_P(VarlenTest, SplitsMergeInNaturalLogarithms) {
  // A quarter of the keys hold 0 and the rest 4.
  constexpr int64_t kKeys = 4096;
  VarlenCase c = FlatVarlenCase({{1, kKeys}});
  Tensor values(DType::kF16, {1, 1, kKeys, 4});
  for (int64_t i = kKeys; i < values.size(); ++i) values.SetInt(i, 4);
  c.inputs = {{kPastKey, values}, {kPastValue, values}};
  DeviceTensors memory(*device());
  VarlenArguments arguments = memory.ArgumentsFor(c);
  arguments.log_sum_exp = memory.Poisoned(DType::kF32, {1, 1});
  EXPECT_THAT(memory.Run(arguments)[0].ToDoubles(), Each(3));
  EXPECT_NEAR(memory.Get(arguments.log_sum_exp).GetDouble(0), std::log(4096.0),
              1e-5);
}

TEST_P(VarlenTest, BlockBeyondTwoToThe31Elements) {
  constexpr int64_t kBlocks = (int64_t{1} << 17) + 2;
  Random random(3);
  const Tensor block = random.Values(DType::kF16, {1, 128, 1, 128});
  const Buffer pool = Must(device()->Allocate(kBlocks * block.byte_size()));
  const TensorRef far =
      TensorRef::Dense(pool.get(), DType::kF16, {kBlocks, 128, 1, 128});
  ASSERT_OK(device()->Write(far.At((kBlocks - 1) * block.size()), block.data(),
                            block.byte_size()));
  // A decode step; a prompt of whole tiles; and one whose tile is not full.
  for (const auto& [queries, keys] :
       {std::pair(1, 128), {40, 128}, {40, 100}}) {
    for (const std::string_view kernel :
         {kFlashHopper, kFlashPrompt, kFlashGeneral, kCpuFlash}) {
      VarlenCase c{random.Values(DType::kF16, {queries, 4, 128})};
      c.SetLengths({{queries, keys}});
      c.inputs = {{kPastKey, block},
                  {kPastValue, block},
                  {kKvcacheStart, Tensor(DType::kI32, {1, 1})}};
      DeviceTensors memory(*device());
      VarlenArguments arguments = memory.ArgumentsFor(c);
      arguments.kernel = kernel;
      if (!VarlenWorkspaceBytes(*device(), arguments).ok()) continue;
      const Tensor near = memory.Run(arguments)[0];
      arguments.past_key = arguments.past_value = far;
      memory.Overwrite(arguments.kvcache_start,
                       Tensor::FromInts(DType::kI32, {1, 1}, {kBlocks - 1}));
      EXPECT_EQ(memory.Run(arguments)[0].bytes(), near.bytes()) << kernel;
    }
  }
}

TEST_P(VarlenTest, BatchBeyondTheGridLimit) {
  VarlenCase c{Random(4).Values(DType::kF16, {65536, 1, 8})};
  c.SetLengths(std::vector<std::pair<int64_t, int64_t>>(65536, {1, 1}));
  c.inputs = {{kKey, c.query}, {kValue, c.query}};
  DeviceTensors memory(*device());
  EXPECT_EQ(memory.Run(memory.ArgumentsFor(c))[0].ToDoubles(),
            c.query.ToDoubles());
}

TEST_P(VarlenTest, StridesAndTypesAreNotConfusedBetweenCalls) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    Random random(5);
    VarlenCase c{random.Values(dtype, {2, 2, 32})};
    c.SetLengths({{1, 32}, {1, 9}});
    c.inputs = {{kPastKey, random.Values(dtype, {2, 2, 32, 32})},
                {kPastValue, random.Values(dtype, {2, 2, 32, 32})}};
    DeviceTensors memory(*device());
    VarlenArguments arguments = memory.ArgumentsFor(c);
    for (const Extents& order :
         {Extents{0, 1, 2, 3}, {2, 1, 0, 3}, {0, 1, 3, 2}}) {
      arguments.past_key = memory.Put(c.inputs[kPastKey], order);
      EXPECT_TRUE(c.Accepts(memory.Run(arguments)));
    }
  }
}

TEST_P(VarlenTest, BatchInvariantBitsDoNotDependOnTheOtherRequests) {
  Random random(6);
  const Tensor queries = random.Values(DType::kBF16, {400, 8, 64});
  const Tensor cache = random.Values(DType::kBF16, {1, 2, 3000, 64});
  DeviceTensors memory(*device());
  for (const int64_t own : {1, 3, 9, 40}) {
    std::set<std::string> answers;
    for (const auto& [others, length] : {std::pair(0, std::pair(0, 0)),
                                         {1, {1, 3000}},
                                         {2, {30, 70}},
                                         {300, {1, 5}}}) {
      std::vector<std::pair<int64_t, int64_t>> lengths(1 + others, length);
      lengths[0] = {own, 2500};
      VarlenCase c{queries};
      c.SetLengths(lengths);
      // Every request reads the same keys, through a stride of 0.
      VarlenArguments a{
          .query = memory.Put(queries),
          .cu_seqlens_q = memory.Put(c.cu_seqlens_q),
          .cu_seqlens_k = memory.Put(c.cu_seqlens_k),
          .past_key = memory.Put(cache),
          .output = memory.Poisoned(DType::kBF16, queries.shape()),
          .options = {.max_seqlen_q = std::max<int64_t>(own, length.first),
                      .batch_invariant = true}};
      a.past_key.shape[0] = 1 + others;
      a.past_key.strides[0] = 0;
      a.past_value = a.past_key;
      answers.emplace(memory.Run(a)[0].bytes().substr(0, own * 8 * 64 * 2));
    }
    EXPECT_EQ(answers.size(), 1) << own << " queries";
  }
}

TEST_P(VarlenTest, QkRmsNormMatchesTheReference) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    const Graph norm =
        ParseGraph(Replaced(R"(graph(%x: T[5,3,72], %gain: T[72]) {
      %square = mul(%x, %x)
      %mean = reduce(%square) {kind=mean, axis=2}
      %epsilon = constant() {value=T[] [0.25]}
      %sum = add(%mean, %epsilon)
      %root = sqrt(%sum)
      %unit = div(%x, %root)
      %y = mul(%unit, %gain)
      return %y })",
                            "T[", std::string(Name(dtype)) + "["));
    const TensorMap inputs = Random(7).InputsFor(norm);
    DeviceTensors memory(*device());
    const TensorRef gain = memory.Put(inputs.at("gain"));
    const TensorRef key = memory.Put(inputs.at("x"));
    const TensorRef flat_key = TensorRef::Dense(key.data, dtype, {5, 216});
    QkNormArguments a{
        memory.Put(inputs.at("x"), {1, 0, 2}, 3), flat_key, gain, gain,
        memory.Poisoned(dtype, key.shape),        flat_key, 0.25};
    ASSERT_OK(QkRmsNorm(*device(), a));
    for (const TensorRef& result : {a.out_query, key})
      EXPECT_TRUE(Near(memory.Get(result), Expected(norm, inputs)[0],
                       reference::Tolerance(dtype)));
    a.k_norm_gain.shape = {70};
    EXPECT_ERROR(QkRmsNorm(*device(), a), "qk_rms_norm: key");
  }
}

GRAFT_ON_EVERY_ARCHITECTURE(VarlenTest);

}  // namespace
}  // namespace graft::test

// The `linear_attention` op, by each kernel and decomposed, against fp64 and
// against answers worked out by hand.
#include "graft/backends/catalog.h"
#include "graft/ir/builder.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/text.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

constexpr std::array kLinearTypes = {DType::kF16, DType::kBF16, DType::kF32};

struct LinearCase {
  LinearAttention op;
  std::vector<Tensor> operands;
  // Queries, keys and values are stored as [batch, tokens, heads, d].
  bool tokens_first = false;

  TensorMap Inputs() const {
    TensorMap inputs;
    for (size_t i = 0; i < operands.size(); ++i)
      inputs[fmt::format("x{}", i)] = operands[i];
    return inputs;
  }

  // The outputs are "0", "1" and "2".
  Graph ToGraph() const {
    Builder b;
    Node node{op};
    for (const auto& [name, tensor] : Inputs()) {
      const Value stored = b.Input(name, tensor.type());
      node.operands.push_back(tokens_first && node.operands.size() < 3
                                  ? b.Permute(stored, {0, 2, 1, 3})
                                  : stored);
    }
    std::vector<std::pair<std::string, Value>> outputs;
    for (const Value result : b.AddNode(node))
      outputs.emplace_back(std::to_string(outputs.size()), result);
    return ParseGraph(Print(Must(b.Finish(outputs))));
  }
};

Tensor Positive(Tensor tensor) {
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.SetDouble(i, 1 + std::abs(tensor.GetDouble(i)));
  return tensor;
}

LinearCase RandomLinearCase(Random& random) {
  const DType dtype =
      random.Pick({DType::kF16, DType::kBF16, DType::kBF16, DType::kF32});
  const int64_t batch = random.Int(1, 2);
  const int64_t kv_heads = random.Int(1, 2);
  const int64_t heads = kv_heads * random.Pick({1, 1, 3});
  const int64_t queries = random.Pick({1, 7, 32, 100, 300, 600});
  const int64_t keys = random.OneIn(2) ? queries : random.Int(1, 700);
  const int64_t width = random.OneIn(5)
                            ? random.Int(1, 256)
                            : random.Pick({32, 64, 64, 96, 128, 128, 256});
  const int64_t channels = random.OneIn(4) ? random.Int(1, 256) : width;
  LinearCase c{{.causal = !random.OneIn(3),
                .epsilon = random.OneIn(4) ? 30.0 : 0,
                .head_order =
                    random.OneIn(4) ? HeadOrder::kTiled : HeadOrder::kGrouped}};
  c.tokens_first = random.OneIn(3);
  for (Extents shape : {Extents{batch, heads, queries, width},
                        {batch, kv_heads, keys, width},
                        {batch, kv_heads, keys, channels}}) {
    if (c.tokens_first) std::swap(shape[1], shape[2]);
    c.operands.push_back(random.Values(dtype, shape));
  }
  if (random.OneIn(3)) {
    c.operands.push_back(
        random.Values(DType::kF32, {batch, kv_heads, width, channels}));
    c.operands.push_back(
        Positive(random.Values(DType::kF32, {batch, kv_heads, width})));
  }
  return c;
}

// Every query and key is `level` throughout; `values` has one entry for each
// key.
LinearCase FlatLinearCase(DType dtype, double level,
                          const std::vector<double>& values) {
  const Extents shape = {1, 1, std::ssize(values), 32};
  Tensor value(dtype, shape);
  for (int64_t i = 0; i < value.size(); ++i) value.SetDouble(i, values[i / 32]);
  const Tensor flat = Tensor::FromDoubles(dtype, shape, {level});
  return {{.causal = true}, {flat, flat, value}};
}

class LinearAttentionTest : public DeviceTest {
 protected:
  // A first run on NaN leaves the outputs and all scratch poisoned.
  static TensorMap RunPoisoned(const LinearCase& c,
                               const std::shared_ptr<Device>& on,
                               const ArmRequest& way) {
    const TensorMap inputs = c.Inputs();
    Session session = Must(Session::CreateFor(c.ToGraph(), inputs, on, way));
    EXPECT_EQ(session.fused_sites(), way.kernel.empty() ? 0 : 1);
    TensorMap poisoned = inputs;
    poisoned["x1"] = Tensor::FromDoubles(c.operands[1].dtype(),
                                         c.operands[1].shape(), {kNan});
    Must(session.Run(poisoned));
    return Must(session.Run(inputs));
  }

  static void ExpectReference(const LinearCase& c,
                              const std::shared_ptr<Device>& on,
                              const ArmRequest& way) {
    const std::vector<reference::Array> expected =
        Expected(c.ToGraph(), c.Inputs());
    const TensorMap outputs = RunPoisoned(c, on, way);
    ASSERT_EQ(outputs.size(), expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(Near(outputs.at(std::to_string(i)), expected[i],
                       reference::Tolerance(c.operands[0].dtype())))
          << "result " << i << " of " << way.kernel << "\n"
          << Print(c.ToGraph());
    }
  }

  static void ExpectRows(const Tensor& output,
                         const std::vector<double>& rows) {
    reference::Array expected{output.shape()};
    for (const double row : rows)
      expected.values.insert(expected.values.end(), 32, row);
    EXPECT_TRUE(Near(output, expected, reference::Tolerance(output.dtype())));
  }
};

TEST_P(LinearAttentionTest, RandomOptionsMatchTheReference) {
  // Each case compiles kernels of its own, so they run side by side.
  ParallelFor(GetParam() == std::string("cuda") ? 48 : 12, [&](size_t seed) {
    Random random(seed);
    const LinearCase c = RandomLinearCase(random);
    for (const ArmRequest& way : WaysToRun(c.ToGraph())) {
      if (way.kernel.empty() && seed >= (on_gpu() ? 3 : 12)) continue;
      try {
        ExpectReference(c, OpenAnother(), way);
      } catch (const std::runtime_error& error) {
        ADD_FAILURE() << "seed " << seed << ": " << error.what();
      }
    }
  });
}

// About a third of the random cases fall within its envelope.
TEST_P(LinearAttentionTest, TheHopperKernelMatchesTheReference) {
  if (device()->info().sm != 90) GTEST_SKIP() << "needs sm_90";
  ParallelFor(100, [&](size_t seed) {
    Random random(100 + seed);
    const LinearCase c = RandomLinearCase(random);
    for (const ArmRequest& way : WaysToRun(c.ToGraph())) {
      if (way.kernel == kLinearHopper) ExpectReference(c, OpenAnother(), way);
    }
  });
}

TEST_P(LinearAttentionTest, LongSequenceMatchesTheReference) {
  for (const DType dtype : kLinearTypes) {
    Random random(1);
    LinearCase c{{.causal = true}};
    for (int i = 0; i < 3; ++i)
      c.operands.push_back(random.Values(dtype, {1, 1, 20011, 32}));
    c.operands[2] = Positive(c.operands[2]);
    for (const ArmRequest& way : WaysToRun(c.ToGraph())) {
      if (!way.kernel.empty()) ExpectReference(c, device(), way);
    }
  }
}

TEST_P(LinearAttentionTest, NormaliserSurvivesBetweenCalls) {
  LinearCase first = FlatLinearCase(DType::kBF16, 0, {1, 2});
  first.operands.insert(
      first.operands.end(),
      {Tensor(DType::kF32, {1, 1, 32, 32}), Tensor(DType::kF32, {1, 1, 32})});
  for (const ArmRequest& way : WaysToRun(first.ToGraph())) {
    SCOPED_TRACE(way.kernel);
    const TensorMap before = RunPoisoned(first, device(), way);
    ExpectRows(before.at("0"), {1, 1.5});
    LinearCase next = FlatLinearCase(DType::kBF16, 0, {3});
    next.operands.insert(next.operands.end(), {before.at("1"), before.at("2")});
    ExpectRows(RunPoisoned(next, device(), way).at("0"), {2});
  }
}

// elu(-8) + 1 is zero in bf16, and exp(-20) is zero in f16.
TEST_P(LinearAttentionTest, SmallFeaturesDoNotVanish) {
  for (const auto& [dtype, level] :
       {std::pair(DType::kBF16, -8), {DType::kF16, -20}}) {
    const LinearCase c = FlatLinearCase(dtype, level, {1, 3});
    for (const ArmRequest& way : WaysToRun(c.ToGraph()))
      ExpectRows(RunPoisoned(c, device(), way).at("0"), {1, 2});
  }
}

TEST_P(LinearAttentionTest, HalfPrecisionSumsDoNotOverflow) {
  const LinearCase c =
      FlatLinearCase(DType::kF16, 40, std::vector<double>(100, 1000));
  for (const ArmRequest& way : WaysToRun(c.ToGraph()))
    ExpectRows(RunPoisoned(c, device(), way).at("0"),
               std::vector<double>(100, 1000));
}

TEST_P(LinearAttentionTest, ZeroDenominatorGivesZero) {
  const LinearCase c = FlatLinearCase(DType::kBF16, -kInfinity, {1, 3});
  for (const ArmRequest& way : WaysToRun(c.ToGraph()))
    ExpectRows(RunPoisoned(c, device(), way).at("0"), {0, 0});
}

TEST_P(LinearAttentionTest, NanKeyIsHiddenFromEarlierQueries) {
  LinearCase c = FlatLinearCase(DType::kBF16, 0, {1, 3, 5});
  c.operands[1] = Tensor(DType::kBF16, c.operands[1].shape());
  c.operands[1].SetDouble(64, kNan);
  for (const ArmRequest& way : WaysToRun(c.ToGraph())) {
    if (!way.kernel.empty())
      ExpectRows(RunPoisoned(c, device(), way).at("0"), {1, 2, kNan});
  }
}

TEST_P(LinearAttentionTest, NanQueryStaysInItsRow) {
  LinearCase c = FlatLinearCase(DType::kBF16, 0, {1, 3, 5});
  c.operands[0] = Tensor(DType::kBF16, c.operands[0].shape());
  c.operands[0].SetDouble(32, kNan);
  for (const ArmRequest& way : WaysToRun(c.ToGraph()))
    ExpectRows(RunPoisoned(c, device(), way).at("0"), {1, kNan, 3});
}

GRAFT_ON_EVERY_ARCHITECTURE(LinearAttentionTest);

}  // namespace
}  // namespace graft::test

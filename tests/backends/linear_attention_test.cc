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
  bool state_turned = false;  // It is stored as [batch, heads, dv, d].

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
    if (state_turned)
      node.operands.back() = b.Permute(node.operands.back(), {0, 1, 3, 2});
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

// Keys have a length of about 1, as a delta rule needs.
LinearCase RecurrenceCase(Random& random, UpdateRule rule, DType dtype,
                          const Extents& values, int64_t width) {
  LinearCase c{{.update_rule = rule, .scale = 0.7}};
  const auto [batch, heads, tokens] = std::tie(values[0], values[1], values[2]);
  const double spread = 1 / std::sqrt(static_cast<double>(width));
  for (const double size : {1.0, spread}) {
    c.operands.push_back(random.Values(
        dtype,
        {batch, random.OneIn(2) ? heads : std::gcd(heads, 2), tokens, width},
        size));
  }
  c.operands.push_back(random.Values(dtype, values));
  const auto gate = [&](const Extents& shape, auto value) {
    Tensor x = random.Values(random.Pick({DType::kF32, dtype}), shape);
    for (int64_t i = 0; i < x.size(); ++i)
      x.SetDouble(i, value(x.GetDouble(i)));
    c.operands.push_back(x);
  };
  if (c.op.has_decay()) {
    // From a state that hardly fades to one that a token may wipe out.
    const double rate = random.Pick({0.003, 0.1, 8.0});
    gate(random.Pick<Extents>({{batch, heads, tokens},
                               {batch, heads, tokens, width},
                               {1, heads, 1}}),
         [&](double x) { return -rate * x * x; });
  }
  if (c.op.has_beta())
    gate({batch, heads, tokens},
         [](double x) { return 1 / (1 + std::exp(x)); });
  return c;
}

LinearCase RandomRecurrence(Random& random) {
  const int64_t width = random.OneIn(4)
                            ? random.Int(1, 256)
                            : random.Pick({8, 40, 64, 128, 128, 256});
  const Extents values = {
      random.Int(1, 2), random.Pick({1, 2, 6}),
      random.Pick({1, 1, 5, 32, 33, 150}),
      random.OneIn(4) ? random.Int(1, 256) : random.Pick({24, 64, 128})};
  LinearCase c =
      RecurrenceCase(random, RuleWith(!random.OneIn(4), !random.OneIn(3)),
                     random.Pick({DType::kF16, DType::kBF16, DType::kBF16,
                                  DType::kBF16, DType::kF32}),
                     values, width);
  if (random.OneIn(3)) c.op.head_order = HeadOrder::kTiled;
  if (random.OneIn(4)) return c;
  c.state_turned = random.OneIn(3);
  Extents state = {values[0], values[1], width, values[3]};
  if (c.state_turned) std::swap(state[2], state[3]);
  c.operands.push_back(random.Values(DType::kF32, state));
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

TEST_P(LinearAttentionTest, RandomRecurrencesMatchTheReference) {
  ParallelFor(GetParam() == std::string("cuda") ? 96 : 24, [&](size_t seed) {
    Random random(seed);
    const LinearCase c = RandomRecurrence(random);
    for (const ArmRequest& way : WaysToRun(c.ToGraph())) {
      if (way.kernel.empty() && on_gpu() && seed >= 4) continue;
      try {
        ExpectReference(c, OpenAnother(), way);
      } catch (const std::runtime_error& error) {
        ADD_FAILURE() << "seed " << seed << ": " << error.what();
      }
    }
  });
}

// The scan has more blocks than a GPU has multiprocessors, or many chunks.
TEST_P(LinearAttentionTest, LargeRecurrencesMatchTheReference) {
  Random random(2);
  for (const Extents& values : {Extents{25, 6, 70, 48}, {1, 1, 9001, 32}}) {
    const LinearCase c = RecurrenceCase(random, UpdateRule::kGatedDelta,
                                        DType::kBF16, values, 32);
    for (const ArmRequest& way : WaysToRun(c.ToGraph())) {
      if (!way.kernel.empty()) ExpectReference(c, device(), way);
    }
  }
}

// With one key of length 1, the delta rule moves the state towards the value.
TEST_P(LinearAttentionTest, RulesByHand) {
  const double half = std::log(0.5);
  for (const auto& [rule, rows] :
       {std::pair(UpdateRule::kLinear, std::vector{4.0, 12.0, 28.0}),
        {UpdateRule::kGated, {4, 10, 16}},
        {UpdateRule::kDelta, {2, 5, 10.5}},
        {UpdateRule::kGatedDelta, {2, 4.5, 8}}}) {
    LinearCase c = FlatLinearCase(DType::kBF16, 0, {4, 8, 16});
    c.op = {.update_rule = rule};
    for (int token = 0; token < 3; ++token)
      c.operands[0].SetDouble(int64_t{32} * token, 1);
    c.operands[1] = c.operands[0];
    if (c.op.has_decay())
      c.operands.push_back(
          Tensor::FromDoubles(DType::kF32, {1, 1, 3}, {0, half, -kInfinity}));
    if (c.op.has_beta())
      c.operands.push_back(Tensor::FromDoubles(DType::kF32, {1, 1, 1}, {0.5}));
    for (const ArmRequest& way : WaysToRun(c.ToGraph()))
      ExpectRows(RunPoisoned(c, device(), way).at("0"), rows);
  }
}

GRAFT_ON_EVERY_ARCHITECTURE(LinearAttentionTest);

}  // namespace
}  // namespace graft::test

// What is particular to the CPU's attention kernels: vectors, blocks and
// splits.
#include <cstring>
#include <numeric>
#include <thread>

#include "graft/ir/builder.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/parallel.h"
#include "graft/tests/backends/cpu/instruction_sets.h"

namespace graft::test {
namespace {

using CpuKernelTest = InstructionSetTest;

bool Same(float a, float b) {
  return std::isnan(a) ? std::isnan(b)
                       : a == b && std::signbit(a) == std::signbit(b);
}

AttentionCase Plain(Random& random, const Extents& query,
                    const Extents& cache) {
  return {{.scale = 0.25},
          {random.Values(DType::kF32, query), random.Values(DType::kF32, cache),
           random.Values(DType::kF32, cache)}};
}

TEST_P(CpuKernelTest, WidensEveryBitPattern) {
  std::vector<uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  std::vector<float> wide(bits.size());
  for (const DType dtype :
       {DType::kF16, DType::kBF16, DType::kF8E4M3, DType::kI8}) {
    cpu::Widen(dtype, bits.data(), 1, std::ssize(wide), wide.data());
    for (int64_t i = 0; i < std::ssize(wide); ++i) {
      ASSERT_TRUE(Same(wide[i], LoadAs<float>(dtype, bits.data(), i)))
          << Name(dtype) << " " << i;
    }
  }
}

TEST_P(CpuKernelTest, NarrowsAsACastDoes) {
  std::vector<float> wide;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {0x0, 0x1000, 0x3000, 0x8000, 0x8001, 0xffff})
      wide.push_back(std::bit_cast<float>(high << 16 | low));
  }
  std::vector<uint16_t> bits(wide.size());
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    cpu::Narrow(dtype, bits.data(), 1, std::ssize(wide), wide.data());
    for (int64_t i = 0; i < std::ssize(wide); ++i) {
      ASSERT_TRUE(
          Same(LoadAs<float>(dtype, bits.data(), i), RoundTo(dtype, wide[i])))
          << Name(dtype) << " " << wide[i];
    }
  }
}

TEST_P(CpuKernelTest, RandomOptionsMatchTheReference) {
  ParallelFor(30, [](size_t seed) {
    Random random(1000 + seed);
    EXPECT_TRUE(Matches(RandomCase(random))) << "seed " << seed;
  });
}

TEST_P(CpuKernelTest, BlocksAndSplitsKeepWindowsAndPrefixes) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    AttentionCase c = Plain(random, {1, 3, random.Pick({1, 6, 50, 90}), 16},
                            {1, 1, random.Int(1100, 2200), 16});
    c.op.causal = !random.OneIn(4);
    c.op.window = random.Pick({0, 70, 1050});
    c.op.kept_prefix = random.Pick({0, 3, 700});
    if (random.OneIn(2))
      c.Add(AttentionInput::kSinks, random.Values(DType::kF32, {3}));
    EXPECT_TRUE(Matches(c)) << "seed " << seed;
  }
}

TEST_P(CpuKernelTest, NanScoreSpoilsItsRowsWhereverItLies) {
  Random random(1);
  for (const int64_t key : {0, 15, 64, 1099}) {
    for (const double value : {kNan, kInfinity}) {
      AttentionCase c = Plain(random, {1, 2, 1, 16}, {1, 2, 1100, 16});
      c.operands[1].SetDouble(key * 16, value);
      EXPECT_TRUE(Matches(c));
      c.op.softcap = 2;
      EXPECT_TRUE(Matches(c));
    }
  }
}

TEST_P(CpuKernelTest, BitsDependNeitherOnTheBatchNorOnOtherThreads) {
  Random random(2);
  const AttentionCase one = Plain(random, {1, 8, 1, 32}, {1, 2, 3000, 32});
  AttentionCase three = one;
  for (Tensor& operand : three.operands) {
    Extents shape = operand.shape();
    shape[0] = 3;
    Tensor batch = random.Values(DType::kF32, shape);
    std::memcpy(batch.mutable_data(), operand.data(), operand.byte_size());
    operand = batch;
  }
  const Tensor alone = RunFused(one.ToGraph(), one.Inputs()).at("out");
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      const Tensor all = RunFused(three.ToGraph(), three.Inputs()).at("out");
      EXPECT_TRUE(all.bytes().starts_with(alone.bytes()));
    });
  }
}

void ExpectLinear(const LinearAttention& op,
                  const std::vector<Tensor>& operands, auto run) {
  Builder b;
  TensorMap inputs;
  Node node{op};
  for (const Tensor& operand : operands) {
    const std::string name = fmt::format("x{}", inputs.size());
    inputs[name] = operand;
    node.operands.push_back(b.Input(name, operand.type()));
  }
  std::vector<std::pair<std::string, Value>> results;
  for (const Value result : b.AddNode(node))
    results.emplace_back(fmt::format("y{}", results.size()), result);
  const Graph graph = Must(b.Finish(results));
  const std::vector<reference::Array> expected = Expected(graph, inputs);
  const TensorMap outputs = run(graph, inputs);
  for (size_t i = 0; i < expected.size(); ++i) {
    const Tensor& output = outputs.at(results[i].first);
    EXPECT_TRUE(
        Near(output, expected[i], reference::Tolerance(output.dtype())));
  }
}

TEST_P(CpuKernelTest, LinearAttentionMatchesTheReference) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.Pick({DType::kF16, DType::kBF16, DType::kF32});
    const int64_t keys = random.Pick({1, 17, 64, 150});
    const int64_t queries = random.OneIn(2) ? keys : random.Int(1, 150);
    const int64_t d = random.Pick({3, 16, 20});
    const int64_t dv = random.Pick({1, 15, 64});
    std::vector operands = {
        random.Values(dtype, {1, random.Pick({2, 4}), queries, d}),
        random.Values(dtype, {1, 2, keys, d}),
        random.Values(dtype, {1, 2, keys, dv})};
    if (random.OneIn(2)) {
      operands.push_back(random.Values(DType::kF32, {1, 2, d, dv}));
      operands.push_back(Tensor::FromDoubles(DType::kF32, {1, 2, d}, {1}));
    }
    ExpectLinear(
        {.causal = !random.OneIn(3),
         .epsilon = random.Pick({0.0, 1e-3}),
         .head_order = random.Pick({HeadOrder::kGrouped, HeadOrder::kTiled})},
        operands, RunFused);
  }
}

TEST_P(CpuKernelTest, LinearSumsKeepGrowing) {
  // Each tile adds 64 to sums of 2^31, which f32 alone would round away.
  const Tensor ones = Tensor::FromDoubles(DType::kF32, {1, 1, 1 << 17, 1}, {1});
  ExpectLinear(
      {},
      {Tensor(DType::kF32, {1, 1, 1, 1}), Tensor(DType::kF32, ones.shape()),
       ones, Tensor::FromDoubles(DType::kF32, {1, 1, 1, 1}, {0x1p31}),
       Tensor::FromDoubles(DType::kF32, {1, 1, 1}, {0x1p31})},
      RunFused);
}

GRAFT_ON_EVERY_INSTRUCTION_SET(CpuKernelTest);

}  // namespace
}  // namespace graft::test

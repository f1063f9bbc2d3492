// Products of packed weights, of experts and of wide batches, against fp64.
#include "graft/tests/support/devices.h"
#include "graft/tests/support/product_case.h"

namespace graft::test {
namespace {

using enum DType;

class ProductTest : public DeviceTest {
 protected:
  Session Planned(const Graph& graph, const SymbolRanges& bounds = {}) {
    return Must(Session::Create(graph, device(),
                                {.arm = ArmPolicy::kFused, .bounds = bounds}));
  }

  // The kinds of the fusions that took their arm 1, on a GPU that has all.
  void ExpectKinds(const Session& session, const std::string& kind,
                   int count) const {
    if (!on_gpu() || as_sm() == 75) return;
    EXPECT_EQ(std::ranges::count_if(session.fusions(),
                                    [&](const Remark& remark) {
                                      return remark.kind == kind &&
                                             remark.phases[0].arm == 1;
                                    }),
              count);
  }

  // A run on NaN leaves that wherever the next one does not write.
  static void Check(Session& session, const Graph& graph,
                    const TensorMap& inputs, double tolerance) {
    const Tensor& x = inputs.at("x");
    TensorMap poisoned = inputs;
    poisoned.at("x") = Tensor::FromDoubles(x.dtype(), x.shape(), {kNan});
    EXPECT_THAT(Must(session.Run(poisoned)).at("y").ToDoubles(),
                testing::Each(testing::IsNan()));
    const TensorMap outputs = Must(session.Run(inputs));
    const auto expected = Expected(graph, inputs, {{"n", x.shape()[0]}});
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(
          Near(outputs.at(graph.result_names[i]), expected[i], tolerance))
          << graph.result_names[i] << " with " << x.shape()[0] << " rows";
  }

  void Check(const GatedCase& c) {
    SCOPED_TRACE(fmt::format("{} {} x {} x {} in format {}", Name(c.dtype),
                             c.rows.ToString(), c.depth, c.columns,
                             c.format.value_or(-1)));
    Random random(c.depth);
    const Graph graph = c.Build(random);
    Session session = Planned(graph);
    ExpectKinds(session, "projection", 1);
    for (const int64_t rows :
         c.rows.is_constant() ? Extents{1} : Extents{40, 3, 0})
      Check(session, graph, random.InputsFor(graph, {{"n", rows}}),
            reference::Tolerance(c.dtype));
  }

  // An older architecture differs in little, so it takes every third case.
  int Stride() const { return on_gpu() && as_sm() == 0 ? 1 : 3; }
};

TEST_P(ProductTest, PackedWeightsAtAnyNumberOfRows) {
  for (int number = 0; number < 3 * kCodeFormats;
       number += Stride() + (Stride() > 1)) {
    SCOPED_TRACE(number);
    const DType dtype = std::array{kF32, kBF16, kF16}[number / kCodeFormats];
    const PackedCase c =
        number < kCodeFormats
            ? PackedCase::Make(number)
            : PackedCase::Make(number, dtype, 20 + number, 8 * number);
    Session session = Planned(c.graph, {{"n", {0, 300}}});
    ExpectKinds(session, c.experts > 0 ? "expert_product" : "packed_product",
                1);
    Random random(number);
    for (const int64_t rows : {0, 1, 13, 70, c.experts > 0 ? 100 : 300}) {
      TensorMap inputs = c.Inputs(rows, random);
      if (!c.narrows)
        inputs.at("x") = random.Values(c.dtype, inputs.at("x").shape());
      Check(session, c.graph, inputs, c.Tolerance());
    }
  }
}

TEST_P(ProductTest, PackedProjectionsOfFewRows) {
  for (int format = 0; format < 2 * kCodeFormats;
       format += Stride() + (Stride() > 1))
    Check({std::array{kBF16, kF16, kF32, kBF16}[format % 4], 1 + format % 8,
           format % 2 == 0 ? 1000 + 8 * format : 72, 37, format});
  // Whole stages, and groups as long as a warp holds.
  for (const int rows : {1, 24, 128})
    Check({kBF16, rows, 2048, 1100, kLongGroups});
  // A block takes several tiles, each of several parts.
  Check({kBF16, 1, 2056, 1500, 1});
}

// A tile has more parts than a ring has stages, and the last is not whole.
TEST_P(ProductTest, DeepProjectionsOfOneRowOrTwo) {
  for (int format = 0; format < kCodeFormats; format += Stride()) {
    Check({kBF16, 1, 6152 + 8 * format, 20, format});
    Check({format % 3 == 0 ? kF16 : kBF16, 1 + format % 2,
           6208 + 64 * (format % 2) - 8 * (format % 4), 20,
           kLongGroups + format});
  }
  Check({kBF16, 1, 9344, 20, kLongGroups});
  Check({kF16, 1, 9352, 20});
  Check({kBF16, 1, 6152, 20});
}

// Two rows times four bits in groups of 128. The odd elements of the first
// eight meet weights of zero.
Graph WithSomeZeroWeights(DType dtype, int64_t depth, Random& random) {
  Tensor codes(kU8, {1, depth / kChunkCodes, 4, kPanelRows, kStepCodes});
  for (int64_t i = 0; i < codes.size(); ++i)
    codes.SetInt(i, i < 64 && i % 2 == 1 ? 0x88 : random.Int(0, 255));
  Builder b;
  const Value x = b.Input("x", {dtype, {2, depth}});
  const Value weights = b.Add(Dequantize{.rows = kPanelRows,
                                         .depth = depth,
                                         .group = 128,
                                         .zero = 8,
                                         .to = dtype,
                                         .narrows = dtype == kF32},
                              {b.Add(Constant{codes})});
  return Must(
      b.Finish({{"y", b.Add(MatMul{}, {x, b.Permute(weights, {1, 0})})}}));
}

TEST_P(ProductTest, ARowKeepsItsSmallElementsBesideALargeOne) {
  constexpr int64_t kDepth = 1024;
  const auto first_row = [](std::vector<double> both) {
    both.resize(kPanelRows);
    return both;
  };
  Random random(1);
  // The CPU narrows f32 to eight bits.
  for (const DType dtype : {kBF16, on_gpu() ? kF32 : kBF16}) {
    const Graph graph = WithSomeZeroWeights(dtype, kDepth, random);
    Session session = Planned(graph);
    ExpectKinds(session, "projection", 1);
    for (const auto& [power, other_row] :
         {std::pair(0, 0.0), {-90, kNan}, {90, kInfinity}}) {
      Tensor x = Tensor::FromDoubles(dtype, {2, kDepth}, {other_row});
      // Sums of so few terms fit bf16.
      for (int64_t i = 0; i < kDepth; ++i)
        x.SetDouble(i, i < 32 ? std::ldexp(random.Int(-1, 1), power) : 0);
      x.SetDouble(5, std::ldexp(1, power + 19));
      const TensorMap inputs = {{"x", x}};
      const std::vector<double> y =
          Must(session.Run(inputs)).at("y").ToDoubles();
      EXPECT_EQ(first_row(y), first_row(Expected(graph, inputs)[0].values));
      EXPECT_EQ(std::isfinite(y.back()), std::isfinite(other_row));
    }
  }
}

TEST_P(ProductTest, PackedProjectionsOfManyRows) {
  for (int format = 0; format < kCodeFormats; format += Stride())
    Check({std::array{kBF16, kF16, kF32}[format % 3], 9 + 14 * format,
           520 + 64 * format, 70, format});
  // Wide enough for warpgroups.
  for (int format = 0; format < kCodeFormats; format += Stride())
    Check(
        {format % 4 == 3 ? kF16 : kBF16, 16 + 14 * format, 136, 3000, format});
  Check({kF32, 2, 4200, 30, 0});
  Check({kBF16, Dim::Symbol("n"), 264, 50, 4});
}

TEST_P(ProductTest, EachCodeOfAByteHasItsValue) {
  for (const Codebook codebook : {Codebook::kE4M3, Codebook::kInteger}) {
    for (const DType dtype : {kBF16, kF16}) {
      // All the codes of a column are its number.
      Tensor codes(kU8, {16, 1, 8, kPanelRows, kStepCodes});
      for (int64_t i = 0; i < codes.size(); ++i)
        codes.SetInt(i, i / 512 * kPanelRows + i / kStepCodes % kPanelRows);
      Builder b;
      const Value x = b.Input("x", {dtype, {1, kChunkCodes}});
      const Value weights = b.Add(Dequantize{.codebook = codebook,
                                             .rows = 256,
                                             .depth = kChunkCodes,
                                             .to = dtype},
                                  {b.Add(Constant{codes})});
      const Graph graph = Must(
          b.Finish({{"y", b.Add(MatMul{}, {x, b.Permute(weights, {1, 0})})}}));
      const TensorMap inputs = {
          {"x",
           Tensor::FromDoubles(dtype, {1, kChunkCodes}, {1.0 / kChunkCodes})}};
      EXPECT_TRUE(Near(Must(Planned(graph).Run(inputs)).at("y"),
                       Expected(graph, inputs)[0], 0));
    }
  }
}

TEST_P(ProductTest, PlainProjectionsOfManyRows) {
  Check({kBF16, 9, 2056, 75});
  Check({kF16, 33, 1024, 130});
  Check({kF16, 128, 520, 70});
  Check({kF16, 16, 72, 3000});
  Check({kF16, 40, 136, 9001});
  Check({kBF16, 100, 8, 1});
  Check({kF16, Dim::Symbol("n"), 600, 50});
}

TEST_P(ProductTest, ARowOfAProjectionDoesNotDependOnTheOthers) {
  if (!on_gpu() || as_sm() == 75) GTEST_SKIP() << "there is no such projection";
  for (const std::optional<int> format : {std::optional<int>(), {0}}) {
    Random random(1);
    const Graph graph =
        GatedCase{kBF16, Dim::Symbol("n"), 1096, 300, format}.Build(random);
    Session session = Planned(graph);
    TensorMap inputs = random.InputsFor(graph, {{"n", 40}});
    const Tensor all = Must(session.Run(inputs)).at("y");
    for (const int64_t rows : {17, 1}) {
      const auto last = [&](const Tensor& x) {
        const std::vector<double> values = x.ToDoubles();
        return std::vector(values.end() - rows * x.shape()[1], values.end());
      };
      for (auto& [name, x] : inputs)
        x = Tensor::FromDoubles(kBF16, {rows, x.shape()[1]}, last(x));
      EXPECT_EQ(Must(session.Run(inputs)).at("y").ToDoubles(), last(all));
    }
  }
}

TEST_P(ProductTest, ProductsOfIntegersAreExact) {
  for (const IntegerCase& c : std::vector<IntegerCase>{{8, 3000, 19, kU8},
                                                       {8, 256, 1100, kI8},
                                                       {8, 32768, 3},
                                                       {4, 37, 130, kU8},
                                                       {5, 264, 40},
                                                       {8, 144, 70, kU8, 5}}) {
    SCOPED_TRACE(c.depth);
    Random random(c.depth);
    const Graph graph = c.Build(random);
    Session session = Planned(graph, {{"n", {0, 70}}});
    ExpectKinds(session, c.experts > 0 ? "expert_product" : "packed_product",
                1);
    for (const int64_t rows : {70, 1, 13, 0}) {
      const TensorMap inputs = c.Inputs(rows, random);
      EXPECT_EQ(Must(session.Run(inputs)).at("y").ToDoubles(),
                Expected(graph, inputs, {{"n", rows}})[0].values)
          << rows << " rows";
    }
  }
}

TEST_P(ProductTest, PlainExpertsInEitherLayout) {
  for (const ExpertsCase& c :
       std::vector<ExpertsCase>{{kBF16, 5, 2, 264, 70, true},
                                {kF16, 40, 3, 72, 130, false},
                                {kF32, 3, 2, 520, 17, true},
                                {kF32, 4, 1, 37, 21, false},
                                {kF16, 4500, 2, 9, 3, true}}) {
    SCOPED_TRACE(c.depth);
    Random random(c.depth);
    const Graph graph = c.Build(random);
    Session session = Planned(graph, {{"n", {0, 150}}});
    ExpectKinds(session, "expert_product", 1);
    for (const int64_t tokens : {1, 12, 150, 0})
      Check(session, graph, c.Inputs(tokens, random),
            reference::Tolerance(c.dtype));
  }
}

// With few tokens the second product works out its own rows, and starts before
// the first has ended.
TEST_P(ProductTest, LayersOfExperts) {
  for (const ExpertsCase& c :
       std::vector<ExpertsCase>{{kBF16, 9, 4, 72, 1536, true, true},
                                {kF16, 5, 2, 72, 42, false, true},
                                {kF32, 3, 3, 12, 4100, true, true}}) {
    for (const int64_t most : {4, 9}) {
      SCOPED_TRACE(fmt::format("depth {}, {} tokens", c.depth, most));
      Random random(c.depth);
      const Graph graph = c.Build(random);
      Session session = Planned(graph, {{"n", {0, most}}});
      ExpectKinds(session, "expert_product", 2);
      ExpectKinds(session, "chain", most == 4 ? 0 : 1);
      for (const int64_t tokens : Extents{most, 0, 1})
        Check(session, graph, c.Inputs(tokens, random),
              reference::Tolerance(c.dtype));
    }
  }
}

TEST_P(ProductTest, ABadExpertIsAnErrorThatLeavesTheSessionSound) {
  const ExpertsCase c{kBF16, 5, 2, 64, 16, true, true};
  Random random(1);
  const Graph graph = c.Build(random);
  Session session = Planned(graph, {{"n", {1, 30}}});
  for (const int64_t tokens : {2, 30}) {
    TensorMap inputs = c.Inputs(tokens, random);
    inputs.at("i").SetInt(3, 5);
    EXPECT_ERROR(session.Run(inputs), "index 5 is outside an axis of 5");
    Check(session, graph, c.Inputs(tokens, random),
          reference::Tolerance(c.dtype));
  }
}

GRAFT_ON_EVERY_ARCHITECTURE(ProductTest);

}  // namespace
}  // namespace graft::test

#include "graft/tests/support/devices.h"
#include "graft/tests/support/gpu_program.h"

namespace graft::test {
namespace {

// Of `x` and `weights`, down the axis of n.
Graph Pooling(DType dtype, std::string_view x, std::string_view weights) {
  return ParseGraph(fmt::format(R"(
    symbol n in [0, 100]
    graph(%x: {0}[{1}], %weights: {0}[{2}]) {{
      %terms = mul(%weights, %x)
      %y = reduce(%terms) {{kind=sum, axis=1}}
      return %y
    }})",
                                Name(dtype), x, weights));
}

class WeightedSumTest : public DeviceTest {
 protected:
  Session Open(const Graph& graph) {
    return Must(Session::Create(graph, device(), {.arm = ArmPolicy::kFused}));
  }
};

TEST_P(WeightedSumTest, MatchesTheReference) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const char* weights : {"3,n,1", "n,45"}) {
      const Graph graph = Pooling(dtype, "3,n,45", weights);
      Session session = Open(graph);
      ASSERT_EQ(session.fusions().size(), 1);
      EXPECT_EQ(session.fusions()[0].kind, "weighted_sum");
      for (const int64_t n : {100, 0, 1, 33}) {
        const TensorMap inputs = Random(n).InputsFor(graph, {{"n", n}});
        EXPECT_TRUE(Near(Must(session.Run(inputs)).at("y"),
                         Expected(graph, inputs, {{"n", n}})[0],
                         reference::Tolerance(dtype)));
      }
    }
  }
}

TEST_P(WeightedSumTest, LeavesNarrowColumnsAndRowsAlone) {
  EXPECT_TRUE(Open(Pooling(DType::kF32, "3,n,8", "n,8")).fusions().empty());
  EXPECT_TRUE(Open(Pooling(DType::kF32, "3,n", "n")).fusions().empty());
}

GRAFT_ON_BOTH_BACKENDS(WeightedSumTest);

#ifdef GRAFT_HAVE_CUDA
TEST(WeightedSumKernelTest, CompilesWithoutAGpu) {
  const std::vector<cuda::KernelSource> sources = SourcesFor(
      Pooling(DType::kBF16, "3,n,45", "3,n,1"), 90, "", AllFusions());
  ASSERT_EQ(sources.size(), 1);
  EXPECT_THAT(sources[0].text, testing::HasSubstr("SumDownColumn"));
  ASSERT_OK(cuda::Compile(sources[0].text, {90}));
}
#endif

}  // namespace
}  // namespace graft::test

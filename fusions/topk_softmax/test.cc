#include "graft/tests/support/devices.h"
#include "graft/tests/support/gpu_program.h"

namespace graft::test {
namespace {

Graph Router(DType dtype, int experts) {
  return ParseGraph(fmt::format(R"(
    symbol n in [0, 100]
    graph(%x: {}[n,{}]) {{
      %p = softmax(%x) {{axis=1}}
      %wide = cast(%p) {{to=f32}}
      %chosen = topk(%wide) {{axis=1, count=4}}
      return %wide, %chosen
    }})",
                                Name(dtype), experts));
}

using TopKSoftmaxTest = DeviceTest;

TEST_P(TopKSoftmaxTest, ChoosesTheGreatestOfItsOwnProbabilities) {
  for (const auto& [dtype, experts] :
       {std::pair(DType::kBF16, 128), {DType::kF16, 4}, {DType::kF32, 257}}) {
    const Graph graph = Router(dtype, experts);
    Session session =
        Must(Session::Create(graph, device(), {.arm = ArmPolicy::kFused}));
    ASSERT_EQ(session.fusions().size(), 1);
    EXPECT_EQ(session.fusions()[0].kind, "topk_softmax");
    const Graph choice =
        ParseGraph(fmt::format("graph(%p: f32[n,{}]) {{ %i = topk(%p) "
                               "{{axis=1, count=4}} return %i }}",
                               experts));
    for (const int64_t n : {100, 0, 3}) {
      TensorMap inputs = Random(n).InputsFor(graph, {{"n", n}});
      // The first row is all ties, and the second all NaN.
      for (int i = 0; n > 0 && i <= experts; ++i)
        inputs.at("x").SetDouble(i, i < experts ? 1 : kNan);
      const TensorMap got = Must(session.Run(inputs));
      EXPECT_TRUE(Near(got.at("wide"), Expected(graph, inputs, {{"n", n}})[0],
                       reference::Tolerance(dtype)));
      EXPECT_EQ(
          got.at("chosen").ToDoubles(),
          Expected(choice, {{"p", got.at("wide")}}, {{"n", n}})[0].values);
    }
  }
}

GRAFT_ON_BOTH_BACKENDS(TopKSoftmaxTest);

#ifdef GRAFT_HAVE_CUDA
TEST(TopKSoftmaxKernelTest, CompilesWithoutAGpu) {
  const std::vector<cuda::KernelSource> sources =
      SourcesFor(Router(DType::kBF16, 60), 90, "", AllFusions());
  ASSERT_EQ(sources.size(), 1);
  ASSERT_OK(cuda::Compile(sources[0].text, {90}));
}
#endif

}  // namespace
}  // namespace graft::test

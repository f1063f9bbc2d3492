// The pipeline with the built-in kernels: every fusion is a Branch.
#include "graft/backends/catalog.h"
#include "graft/frontends/model_file.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/text.h"
#include "graft/passes/convert_precision.h"
#include "graft/passes/gate/launches.h"
#include "graft/runtime/optimise.h"
#include "graft/runtime/plan.h"
#include "graft/runtime/verify.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/fusion_case.h"

namespace graft::test {
namespace {

Graph OneLayer(const LayerShape& shape = {}) {
  Random random(1);
  return DecoderLayers(shape, random);
}

absl::StatusOr<Specialised> Planned(Graph graph, const DeviceInfo& device,
                                    const FuseOptions& options = {},
                                    std::string_view last = "") {
  const Pipeline pipeline = PipelineFor(device, options);
  GRAFT_RETURN_IF_ERROR(pipeline.Optimise(graph).status());
  return pipeline.Specialise(graph, {}, last);
}

// The first letters of the kinds of its fused ops.
std::string FusedKinds(const Graph& graph) {
  std::string letters;
  for (const Node& node : graph.body.nodes) {
    if (const auto* fused = node.As<Fused>()) letters += Name(fused->kind)[0];
  }
  return letters;
}

TEST(PipelineTest, RunsThePassesInTheOrderOfTheirNames) {
  std::vector<std::string_view> seen;
  Pipeline pipeline = PipelineFor(TypicalGpu(90), {},
                                  [&](std::string_view pass, std::string_view,
                                      const Graph&) { seen.push_back(pass); });
  Graph graph = Must(pipeline.Convert(OneLayer()));
  Must(pipeline.Optimise(graph));
  Must(pipeline.Specialise(graph, {}));
  EXPECT_EQ(seen, Pipeline::PassNames());
  pipeline.precision = DType::kI8;
  EXPECT_ERROR(pipeline.Convert(graph), "convert-precision: a model converts");
}

TEST(PipelineTest, EachFusionIsABranchWithTheOriginalAsArmZero) {
  const Specialised staged =
      Must(Planned(OneLayer(), TypicalGpu(90), {}, kFuseKernelsPass));
  std::vector<std::string> names;
  for (const Node& node : staged.graph.body.nodes) {
    if (!node.Is<Branch>()) continue;
    names.push_back(node.name);
    const Node& fused = node.regions[1].nodes.back();
    ASSERT_TRUE(fused.HasDecomposition());
    EXPECT_EQ(Print({fused.regions[0]}), Print({node.regions[0]}));
    if (fused.As<Fused>()->kind == Fused::Kind::kAppend) {
      EXPECT_EQ(node.types.size(), 3);
    }
  }
  ASSERT_EQ(names.size(), 6);
  ASSERT_EQ(staged.fusions.size(), names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const PhaseOutcome& outcome = staged.fusions[i].phases.at(0);
    EXPECT_EQ(staged.fusions[i].node, names[i]);
    EXPECT_EQ(outcome.arm, 1);
    EXPECT_LT(outcome.fused_us, outcome.decomposed_us);
  }
}

TEST(PipelineTest, AGraphWithFusedOpsIsPrintedParsedAndRun) {
  const Graph model = OneLayer({.dtype = DType::kF32});
  const TensorMap inputs = Random(2).InputsFor(model);
  for (const std::string_view last : {kFuseKernelsPass, std::string_view()}) {
    const std::string text =
        Print(Must(Planned(model, TypicalGpu(90), {}, last)).graph);
    const Graph graph = ParseGraph(text);
    EXPECT_EQ(Print(graph), text);
    EXPECT_EQ(FusedKinds(Must(ConvertPrecision(graph, DType::kBF16))), "");
    Session session =
        Must(Session::CreateFor(graph, inputs, Must(OpenDevice("cpu"))));
    EXPECT_TRUE(Near(Must(session.Run(inputs)).at("y"),
                     Expected(model, inputs).back(), 2e-5));
  }
}

TEST(PipelineTest, AStoredFusedOpIsNotTrusted) {
  // No chain kernel has a softmax.
  const Graph graph = ParseGraph(R"(graph(%x: f32[2,3]) {
    %y = fused(%x) {kind=chain}
    region (%a: f32[2,3]) { %b = softmax(%a) {axis=1} return %b }
    return %y })");
  const Graph planned = Must(Planned(graph, TypicalGpu(90))).graph;
  EXPECT_TRUE(planned.body.node(planned.body.results[0]).Is<Softmax>());
  EXPECT_ERROR(Parse("graph(%x: f32[2]) { %y = fused(%x) return %y }"),
               "has 0 regions, not 1");
  EXPECT_ERROR(Parse(R"(graph(%x: f32[2]) {
    %y = fused(%x) region (%a: f32[3]) { return %a } return %y })"),
               "its region takes (f32[3]), but the operands are (f32[2])");
}

TEST(PipelineTest, TheRequestSwitchesFusionsOff) {
  const auto kinds = [](ArmPolicy policy, std::vector<SitePin> pins = {},
                        const DeviceInfo& device = TypicalGpu(90)) {
    ArmRequest request = policy;
    request.pins = std::move(pins);
    return FusedKinds(
        Must(Planned(OneLayer(), device, {.arm = request})).graph);
  };
  using enum ArmPolicy;
  EXPECT_EQ(kinds(kAuto), "papppp");
  EXPECT_EQ(kinds(kDecomposed), "");
  EXPECT_EQ(kinds(kAuto, {{"projection:*", kDecomposed}}), "a");
  EXPECT_EQ(kinds(kAuto, {{"projection:sigmoid", kDecomposed}}), "pappp");
  EXPECT_EQ(kinds(kDecomposed, {{"projection:sigmoid", kFused}}), "p");
  // Of these, the CPU has a kernel for chains alone.
  EXPECT_EQ(kinds(kAuto, {}, CpuInfo()), "cccccc");
  EXPECT_EQ(kinds(kFused, {}, CpuInfo()), "papppp");
  ArmRequest wrong;
  wrong.pins = {{"chain:nothing", kDecomposed}};
  EXPECT_ERROR(Planned(OneLayer(), TypicalGpu(90), {.arm = wrong}),
               "no site is \"chain:nothing\"");
}

TEST(PipelineTest, AProductThatIsNoProjectionSaysWhy) {
  const auto last = [](const LayerShape& shape) {
    return Must(Planned(OneLayer(shape), TypicalGpu(90)))
        .fusions.back()
        .phases.at(0)
        .decision;
  };
  EXPECT_EQ(last({.batch = 129}).text,
            "a projection takes 1 to 128 rows, not 129");
  EXPECT_EQ(last({.dtype = DType::kF32, .batch = 9}).text,
            "a projection takes 1 to 8 rows, not 9");
  EXPECT_EQ(last({.hidden = 60}).reason, Reason::kWeights);
}

// A share of the bandwidth that is charged to one arm alone outweighs a launch
// once the operands are large.
TEST(PipelineTest, LargeLayersFuseByCostAsSmallOnesDo) {
  for (const LayerShape& shape : std::vector<LayerShape>{
           {.past = 200'000},
           {.batch = 64, .past = 30'000},
           {.hidden = 1024, .inner = 4096, .extra_norms = true}}) {
    for (const Remark& remark :
         Must(Planned(OneLayer(shape), TypicalGpu(90))).fusions)
      EXPECT_EQ(remark.phases.at(0).arm, 1)
          << remark.kind << " " << remark.phases[0].decision.text;
  }
}

TEST(PipelineTest, ArmZeroIsChargedForTheLaunchesThatItMakes) {
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const Graph model =
        seed == 0 ? OneLayer() : RandomFusable(DType::kBF16, random);
    const Graph once =
        Must(Planned(model, TypicalGpu(90), {.arm = ArmPolicy::kDecomposed}))
            .graph;
    const Graph plain = Must(Simplify(once));
    for (const Fusions& fusions : {Fusions{}, Fusions{Fusion::kChains}}) {
      const Graph graph = Must(PipelineFor(TypicalGpu(90), {.fusions = fusions})
                                   .Specialise(plain, {}))
                              .graph;
      LoweringOptions layout;
      int buffer = 0;
      while (layout.inputs.size() < graph.body.parameters().size())
        layout.inputs.push_back({buffer++});
      while (layout.outputs.size() < graph.body.results.size())
        layout.outputs.push_back({buffer++});
      int64_t delivered = 0;
      for (const Value result : graph.body.results) {
        const Node& node = graph.body.node(result);
        delivered += node.IsLayout() || node.Is<Concat>() ? 1 : 0;
      }
      // Only copies of results to the caller's buffers may be uncounted.
      const int64_t made = std::ssize(Must(Lower(graph, layout)).instructions);
      const int64_t charged = std::ssize(LaunchesOf(plain.body, {}, fusions));
      EXPECT_LE(charged, made) << "seed " << seed;
      EXPECT_GE(charged, made - delivered) << "seed " << seed;
    }
  }
}

TEST(PipelineTest, ExplainsADecodersFusionsInEachPhase) {
  Graph graph = Must(LoadModel(Example("tiny-llama/model.onnx")));
  const auto admitted = [&](const SymbolValues& sizes) {
    std::map<std::string, int> counts;
    for (const Remark& remark :
         Must(OptimiseFor(graph, {.target = "cuda:sm_90", .sizes = sizes}))
             .fusions) {
      if (remark.fused() && remark.kind != "chain")
        ++counts[remark.phases[0].phase + " " + remark.kind];
    }
    return counts;
  };
  using Counts = std::map<std::string, int>;
  EXPECT_EQ(admitted({}), (Counts{{"decode append", 2},
                                  {"decode projection", 9},
                                  {"prompt addmm", 4}}));
  EXPECT_EQ(
      admitted({{"batch", 9}}),
      (Counts{{"decode addmm", 4}, {"decode append", 2}, {"prompt addmm", 4}}));
}

using VerifyFusionsTest = DeviceTest;

TEST_P(VerifyFusionsTest, EachIsComparedWithFp64) {
  const Graph model = OneLayer();
  const std::vector<PhaseReport> phases = Must(VerifySites(model, device()));
  std::string kinds;
  for (const SiteReport& site : phases.at(0).fusions) {
    kinds += site.kind[0];
    ASSERT_EQ(site.arms.size(), 2);
    EXPECT_TRUE(site.passed()) << site.node;
    EXPECT_GT(site.arms[1].relative_error, 0) << site.node;
    EXPECT_LT(site.arms[1].relative_error, site.tolerance) << site.node;
  }
  EXPECT_EQ(kinds, "papppp");
  EXPECT_TRUE(Must(VerifySites(model, device(), {.fusions = {}}))
                  .at(0)
                  .fusions.empty());
}

GRAFT_ON_BOTH_BACKENDS(VerifyFusionsTest);

}  // namespace
}  // namespace graft::test

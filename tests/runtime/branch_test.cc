// The Branch contract, as seen in results.
#include "graft/backends/catalog.h"
#include "graft/frontends/model_file.h"
#include "graft/ir/text.h"
#include "graft/passes/decode_flash.h"
#include "graft/passes/resolve.h"
#include "graft/runtime/plan.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

constexpr const char* kThreeStages = R"(
  graph(%q: f32[2,2], %k: f32[2,2], %v: f32[2,2]) {
    %kt = transpose(%k) {order=[1,0]}
    %dots = matmul(%q, %kt)
    %root = constant() {value=f32[] [1.41421356]}
    %scores = div(%dots, %root)
    %weights = softmax(%scores) {axis=1}
    %out = matmul(%weights, %v)
    return %out
  })";

class BranchTest : public DeviceTest {
 protected:
  const Graph model_ = Must(LoadModel(Example("tiny-llama/model.onnx")));
  TensorMap inputs_ = MakeInputs();

  Graph FusedFor(const DeviceInfo& target) const {
    Graph graph = model_;
    Must(FuseAttention(
        graph,
        {target.backend, {BuiltinKernels(), {target}}, ArmPolicy::kFused}));
    return graph;
  }

  // The attention pass does not run at all.
  Tensor LogitsWithoutThePass(const Fusions& fusions = AllFusions()) {
    Phase phase;
    for (const auto& [name, value] : Must(BindSizes(model_, inputs_)))
      phase.ranges[name] = {value, value};
    LoweringOptions layout;
    std::vector<Buffer> buffers;
    for (const Value input : model_.body.parameters()) {
      layout.inputs.push_back({static_cast<int>(buffers.size())});
      buffers.push_back(
          Must(device()->Share(inputs_.at(model_.body.node(input).name))));
    }
    for (const Value output : model_.body.results) {
      layout.outputs.push_back({static_cast<int>(buffers.size())});
      buffers.push_back(
          Must(AllocateFor(*device(), model_.body.type(output), phase.ranges)));
    }
    const Specialised planned =
        Must(PipelineFor(device()->info(), {.fusions = fusions})
                 .Specialise(model_, phase));
    const std::unique_ptr<Plan> plan =
        Must(Plan::Create(planned, layout, buffers, *device()));
    Must(plan->Launch(Must(BindSizes(model_, inputs_))));
    Tensor logits(DType::kF32, {2, 3, 128});
    Must(device()->Read(logits.mutable_data(),
                        buffers[layout.outputs[0].buffer].get(),
                        logits.byte_size()));
    return logits;
  }

 private:
  // The first sequence is padded on the left so far that a row sees no key.
  TensorMap MakeInputs() const {
    TensorMap inputs =
        Random(1).InputsFor(model_, {{"batch", 2}, {"new", 3}, {"past", 2}});
    inputs["attention_mask"] =
        Tensor::FromInts(DType::kI64, {2, 5}, {0, 0, 0, 1, 1, 1, 1, 1, 1, 1});
    return inputs;
  }
};

TEST_P(BranchTest, UnresolvedBranchGivesTheBytesOfTheOriginal) {
  Graph graph = FusedFor(device()->info());
  int branches = 0;
  for (Node& node : graph.body.nodes) {
    if (auto* branch = std::get_if<Branch>(&node.op)) {
      branch->choices.clear();
      ++branches;
    }
  }
  ASSERT_EQ(branches, 2);
  EXPECT_EQ(Run(graph, inputs_).at("logits"), LogitsWithoutThePass());
  EXPECT_EQ(fused_sites(), 0);
}

TEST_P(BranchTest, GraphForTheOtherBackendGivesTheBytesOfTheOriginal) {
  const Graph graph = FusedFor(on_gpu() ? CpuInfo() : TypicalGpu(90));
  for (const ArmPolicy arm : {ArmPolicy::kAuto, ArmPolicy::kFused}) {
    EXPECT_EQ(Run(graph, inputs_, arm).at("logits"), LogitsWithoutThePass());
    EXPECT_EQ(fused_sites(), 0);
  }
}

TEST_P(BranchTest, DecomposedArmGivesTheBytesOfTheOriginal) {
  EXPECT_EQ(Run(FusedFor(device()->info()), inputs_, ArmPolicy::kDecomposed)
                .at("logits"),
            LogitsWithoutThePass({}));
}

TEST_P(BranchTest, SavedChoiceRunsAndAStaleKernelNameIsReplaced) {
  const std::string text = Print(FusedFor(device()->info()));
  const Graph stale =
      ParseGraph(Replaced(text, "kernel=\"", "kernel=\"retired_"));
  const Tensor logits = Run(stale, inputs_).at("logits");
  EXPECT_EQ(fused_sites(), 2);
  EXPECT_TRUE(Near(
      logits, Expected(model_, inputs_, Must(BindSizes(model_, inputs_)))[0],
      2e-5));
}

TEST_P(BranchTest, FusedPromptTakesMemoryInProportionToItsLength) {
  const Graph graph = FusedFor(device()->info());
  const auto arena = [&](const Graph& model, int64_t tokens) {
    const Phase phase{
        kPromptPhase,
        {{"batch", {2, 2}}, {"new", {1, tokens}}, {"past", {0, 0}}}};
    const Graph resolved =
        Must(ResolveBranches(model, phase, device()->info(), BuiltinKernels()))
            .graph;
    LoweringOptions layout;
    int buffer = 0;
    for (size_t i = 0; i < resolved.body.parameters().size(); ++i)
      layout.inputs.push_back({buffer++});
    for (size_t i = 0; i < resolved.body.results.size(); ++i)
      layout.outputs.push_back({buffer++});
    return Must(Lower(resolved, layout)).arena_bytes;
  };
  EXPECT_LE(arena(graph, 1 << 16), 16 * arena(graph, 1 << 12));
  EXPECT_GT(arena(model_, 1 << 16), 200 * arena(model_, 1 << 12));
}

TEST_P(BranchTest, WorkedExamplesOfThreeStageAttention) {
  const auto matrix = [](const std::vector<double>& values) {
    return Tensor::FromDoubles(DType::kF32, {2, 2}, values);
  };
  const Graph graph = ParseGraph(kThreeStages);
  for (const ArmPolicy arm : {ArmPolicy::kDecomposed, ArmPolicy::kFused}) {
    const Tensor blend = Run(graph,
                             {{"q", matrix({1, 0, 0, 1})},
                              {"k", matrix({1, 0, 0, 1})},
                              {"v", matrix({2, 0, 0, 3})}},
                             arm)
                             .at("out");
    // The published answer has four decimals.
    EXPECT_THAT(blend.ToDoubles(),
                testing::Pointwise(testing::DoubleNear(5e-5),
                                   {1.3395, 0.9907, 0.6605, 2.0093}));
    const Tensor mean = Run(graph,
                            {{"q", matrix({0})},
                             {"k", matrix({1, 2, 3, 4})},
                             {"v", matrix({1, 1, 2, 2})}},
                            arm)
                            .at("out");
    EXPECT_THAT(mean.ToDoubles(), testing::Each(1.5));
    EXPECT_EQ(fused_sites(), arm == ArmPolicy::kFused ? 1 : 0);
  }
}

TEST_P(BranchTest, BothArmsEndWhereTheMasksTriangleDoes) {
  const Graph graph = ParseGraph(R"(graph(%q: f32[1,1,n,4]) {
    %all = constant() {value=f32[3,3] [0, -inf, -inf, 0, 0, -inf, 0, 0, 0]}
    %rows = slice(%all) {axis=0, length=n}
    %mask = slice(%rows) {axis=1, length=n}
    %kt = transpose(%q) {order=[0,1,3,2]}
    %dots = matmul(%q, %kt)  %scores = add(%dots, %mask)
    %weights = softmax(%scores) {axis=3}  %out = matmul(%weights, %q)
    return %out })");
  for (const ArmPolicy arm : {ArmPolicy::kDecomposed, ArmPolicy::kFused}) {
    Session session = Must(Session::Create(
        graph, device(), {.arm = arm, .bounds = {{"n", {1, 9}}}}));
    EXPECT_EQ(session.fused_sites(), arm == ArmPolicy::kFused ? 1 : 0);
    ASSERT_OK(session.Run(Random(1).InputsFor(graph, {{"n", 3}})));
    EXPECT_ERROR(session.Run(Random(1).InputsFor(graph, {{"n", 4}})),
                 "are outside an axis of 3, with n = 4");
  }
}

TEST_P(BranchTest, AttentionIsFusedByDefault) {
  Run(model_, inputs_);
  EXPECT_EQ(fused_sites(), 2);
}

TEST_P(BranchTest, OfferedArmFollowsTheLiveLength) {
  Graph graph = ParseGraph(R"(
    graph(%q: f16[1,2,1,64], %k: f16[1,2,300,64], %v: f16[1,2,300,64], %k_len: i64[]) {
      %kt = transpose(%k) {order=[0,1,3,2]}
      %dots = matmul(%q, %kt)
      %wide = cast(%dots) {to=f32}
      %scale = constant() {value=f32[] [0.0625]}
      %scores = mul(%wide, %scale)
      %key = iota() {length=300}
      %live = lt(%key, %k_len)
      %zero = constant() {value=f32[] [0]}
      %all = exp(%scores)
      %kept = select(%live, %all, %zero)
      %total = reduce(%kept) {kind=sum, axis=3}
      %weights = div(%kept, %total)
      %half = cast(%weights) {to=f16}
      %out = matmul(%half, %v)
      return %out
    })");
  const DecodeFlashSpec spec{.query = {0},
                             .key = {1},
                             .value = {2},
                             .output = graph.body.results[0],
                             .k_len = {3},
                             .scale = 0.0625};
  const bool pinned =
      Must(OfferDecodeFlashArm(graph, spec, ProductionCapability())).fused();
  Session session = Must(Session::Create(graph, device()));
  EXPECT_EQ(session.fused_sites(), on_gpu() || !pinned ? 1 : 0);
  TensorMap inputs = Random(2).InputsFor(graph);
  for (const int64_t length : {1, 300, 77}) {
    inputs["k_len"].SetInt(0, length);
    EXPECT_TRUE(Near(Must(session.Run(inputs)).at("out"),
                     Expected(graph, inputs)[0],
                     reference::Tolerance(DType::kF16)));
  }
}

GRAFT_ON_BOTH_BACKENDS(BranchTest);

}  // namespace
}  // namespace graft::test

// The gate, emission, the offer, selection and resolution, with no GPU.
#include "graft/ir/builder.h"
#include "graft/passes/decode_flash.h"
#include "graft/passes/resolve.h"
#include "graft/tests/passes/fixtures.h"

namespace graft::test {
namespace {

// Attention over the live prefix of a cache with room for 6 keys.
Graph CapacityRegion(DType dtype = DType::kF16,
                     const std::string& queries = "1",
                     const std::string& head_dim = "64") {
  return ParseGraph(fmt::format(R"(
    graph(%q: {0}[1,2,{1},{2}], %k: {0}[1,2,6,{2}], %v: {0}[1,2,6,{2}],
          %k_len: i64[], %slopes: f32[2]) {{
      %kt = transpose(%k) {{order=[0,1,3,2]}}
      %dots = matmul(%q, %kt)
      %scale = constant() {{value={0}[] [0.125]}}
      %scaled = mul(%dots, %scale)
      %key = iota() {{length=6}}
      %live = lt(%key, %k_len)
      %hidden = constant() {{value={0}[] [-inf]}}
      %masked = select(%live, %scaled, %hidden)
      %p = softmax(%masked) {{axis=3}}
      %o = matmul(%p, %v)
      return %o
    }})",
                                Name(dtype), queries, head_dim));
}

DecodeFlashSpec SpecOf(const Graph& graph) {
  return {.query = {0},
          .key = {1},
          .value = {2},
          .output = graph.body.results[0],
          .k_len = {3},
          .scale = 0.125};
}

FlashArmCapability Available() { return {{DecodeKernel()}, {Gpu(90)}}; }

// The gate's answer. The offer must give the same one, and emit a Branch for
// kAdmitted and change nothing otherwise.
Reason Offer(Graph graph, const DecodeFlashSpec& spec,
             const FlashArmCapability& capability = Available()) {
  const std::string before = Print(graph);
  const Decision decision =
      Must(FlashDecodeAdmissible(graph, spec, capability));
  const Remark remark = Must(OfferDecodeFlashArm(graph, spec, capability));
  EXPECT_EQ(remark.phases.at(0).decision.reason, decision.reason);
  EXPECT_EQ(remark.fused(), decision.admitted());
  EXPECT_EQ(CountBranches(graph), decision.admitted() ? 1 : 0);
  if (!decision.admitted()) {
    EXPECT_EQ(Print(graph), before);
    EXPECT_NE(decision.text, "");
    EXPECT_NE(decision.remedy, "");
  }
  return decision.reason;
}

Reason Offer(const Graph& graph,
             const FlashArmCapability& capability = Available()) {
  return Offer(graph, SpecOf(graph), capability);
}

TEST(GateTest, TakesOneQueryInHalfPrecisionUpToHeadDim128) {
  for (const DType dtype :
       {DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
    for (const int queries : {1, 2}) {
      for (const int width : {0, 1, 80, 128, 129, 256}) {
        Reason expected = Reason::kAdmitted;
        if (width < 1 || width > 128) expected = Reason::kHeadDim;
        if (queries != 1) expected = Reason::kQueryLength;
        if (!IsHalf(dtype)) expected = Reason::kDType;
        EXPECT_EQ(Offer(CapacityRegion(dtype, std::to_string(queries),
                                       std::to_string(width))),
                  expected)
            << Name(dtype) << " " << queries << " " << width;
      }
    }
  }
}

TEST(GateTest, RefusesWindowAlibiAndSoftcap) {
  const Graph graph = CapacityRegion();
  for (int bits = 0; bits < 16; ++bits) {
    DecodeFlashSpec spec = SpecOf(graph);
    spec.causal = (bits & 1) != 0;
    if ((bits & 2) != 0) spec.window = 4;
    if ((bits & 4) != 0) spec.alibi_slopes = {4};
    if ((bits & 8) != 0) spec.softcap = 30;
    EXPECT_EQ(Offer(graph, spec),
              bits < 2 ? Reason::kAdmitted : Reason::kFeature);
    EXPECT_EQ(Offer(graph, spec, {{AnyKernel()}, {Gpu(90)}}),
              Reason::kAdmitted);
  }
}

TEST(GateTest, NeedsBothABoundKernelAndADevice) {
  const Graph graph = CapacityRegion();
  KernelEnvelope on_cpu = AnyKernel();
  on_cpu.backend = Backend::kCpu;
  const DeviceInfo cpu;
  EXPECT_EQ(Offer(graph, {{on_cpu, DecodeKernel()}, {cpu, Gpu(90)}}),
            Reason::kAdmitted);
  EXPECT_EQ(Offer(graph, {{on_cpu, DecodeKernel()}, {cpu}}), Reason::kNoDevice);
  EXPECT_EQ(Offer(graph, {{on_cpu}, {cpu, Gpu(90)}}), Reason::kNoKernel);
  EXPECT_EQ(Offer(graph, FlashArmCapability{}), Reason::kNoDevice);
}

TEST(GateTest, LiveLengthNeedsAKernelThatTakesOne) {
  const Graph graph = CapacityRegion();
  FlashArmCapability capability = Available();
  capability.kernels[0].features.erase(Feature::kCapacityKv);
  DecodeFlashSpec spec = SpecOf(graph);
  EXPECT_EQ(Offer(graph, spec, capability), Reason::kFeature);
  spec.k_len = {};
  EXPECT_EQ(Offer(graph, spec, capability), Reason::kAdmitted);
  capability.kernels[0].keys.max = 5;
  EXPECT_EQ(Offer(graph, spec, capability), Reason::kKeyLength);
}

TEST(GateTest, SymbolicSizesAreAdmittedWholeOrNotAtAll) {
  Graph graph = CapacityRegion(DType::kF16, "n", "d");
  const auto offer = [&](Range n, Range d) {
    graph.symbols = {{"n", n}, {"d", d}};
    return Offer(graph);
  };
  EXPECT_EQ(offer({1, 1}, {64, 64}), Reason::kAdmitted);
  EXPECT_EQ(offer({1, 2}, {64, 64}), Reason::kQueryLength);
  EXPECT_EQ(offer({0, 1}, {64, 64}), Reason::kQueryLength);
  EXPECT_EQ(offer({1, 1}, {32, 64}), Reason::kHeadDim);
}

TEST(GateTest, EachGpuCountsWithItsOwnArchitecture) {
  const AttentionProblem problem{
      .dtype = DType::kBF16, .head_dim = 64, .value_dim = 64};
  const Admission mixed = ChooseKernel(
      problem, {{DecodeKernel()}, {Gpu(75, 0), Gpu(90, 1), Gpu(130, 2)}},
      Backend::kCuda);
  EXPECT_EQ(mixed.kernel, "decode");
  EXPECT_EQ(mixed.device.ordinal, 1);
  // The kernel's architectures lie between those of the two GPUs.
  EXPECT_EQ(
      Offer(CapacityRegion(), {{DecodeKernel()}, {Gpu(75, 0), Gpu(130, 1)}}),
      Reason::kArchitecture);
  // The refusal that is told is the one that came closest.
  EXPECT_EQ(Offer(CapacityRegion(DType::kF16, "2"),
                  {{DecodeKernel()}, {Gpu(90, 0), Gpu(75, 1)}}),
            Reason::kQueryLength);
}

TEST(GateTest, CheapestKernelWinsAndTheFirstOnATie) {
  const auto choose = [](const std::vector<KernelEnvelope>& kernels) {
    return ChooseKernel({.dtype = DType::kF16}, {kernels, {Gpu(90)}},
                        Backend::kCuda)
        .kernel;
  };
  KernelEnvelope twin = DecodeKernel();
  twin.name = "twin";
  EXPECT_EQ(choose({AnyKernel(), DecodeKernel(), twin}), "decode");
  twin.cost.reset();
  EXPECT_EQ(choose({twin, AnyKernel()}), "any");
}

TEST(OfferTest, ArmOneFollowsTheLiveLength) {
  const Graph original = CapacityRegion();
  Graph graph = original;
  const Remark remark =
      Must(OfferDecodeFlashArm(graph, SpecOf(graph), Available()));
  EXPECT_EQ(remark.node, "o");
  EXPECT_TRUE(PrintsInOrder(
      graph, {"%o = branch", "backend=cuda", "arm=1, kernel=\"decode\"",
              "arm 0", "transpose(", "softmax(", "arm 1", "attention(",
              "key_length", "return %o as o"}));
  TensorMap inputs = Random(1).InputsFor(graph);
  for (const int64_t length : {0, 1, 4, 6}) {
    inputs["k_len"].SetInt(0, length);
    EXPECT_TRUE(ArmsAgree(original, graph, inputs)) << length;
  }
  EXPECT_ERROR(OfferDecodeFlashArm(graph, SpecOf(graph), Available()),
               "has its arms already");
}

TEST(OfferTest, ValueThatOthersReadStaysOutsideTheArms) {
  const Graph original =
      ParseGraph(Replaced(Print(CapacityRegion()), "as o", "as o, %p"));
  Graph graph = original;
  ASSERT_TRUE(
      Must(OfferDecodeFlashArm(graph, SpecOf(graph), Available())).fused());
  TensorMap inputs = Random(2).InputsFor(graph);
  inputs["k_len"].SetInt(0, 3);
  EXPECT_TRUE(ArmsAgree(original, graph, inputs));
}

TEST(OfferTest, ErrorInALaterSpecUndoesTheEarlierOnes) {
  Graph graph = CapacityRegion();
  const std::string before = Print(graph);
  const DecodeFlashSpec good = SpecOf(graph);
  const auto offer_with = [&](Value DecodeFlashSpec::* member, Value value) {
    DecodeFlashSpec bad = good;
    bad.*member = value;
    const auto remarks = OfferDecodeFlashArm(graph, {good, bad}, Available());
    EXPECT_EQ(Print(graph), before);
    return remarks.status();
  };
  EXPECT_ERROR(offer_with(&DecodeFlashSpec::key, {}),
               "spec 1: key is not a value of the graph");
  EXPECT_ERROR(offer_with(&DecodeFlashSpec::output, {99}),
               "output is not a value");
  EXPECT_ERROR(offer_with(&DecodeFlashSpec::output, {6}),
               "the output is f16[1,2,1,6]");
  EXPECT_ERROR(offer_with(&DecodeFlashSpec::output, good.query),
               "does not depend on");
  EXPECT_ERROR(offer_with(&DecodeFlashSpec::k_len, {4}),
               "key_length is f32[2]");
  EXPECT_ERROR(offer_with(&DecodeFlashSpec::query, good.query),
               "is in two regions");
}

// The first phase's outcome, once the graph is seen to hold the same choice.
PhaseOutcome Select(const FuseOptions& options) {
  Graph graph = CapacityRegion();
  PhaseOutcome outcome = Must(FuseAttention(graph, options)).at(0).phases.at(0);
  const auto* branch = graph.body.node(graph.body.results[0]).As<Branch>();
  EXPECT_EQ(branch != nullptr, outcome.decision.admitted());
  if (branch != nullptr) {
    EXPECT_EQ(branch->backend, options.backend);
    EXPECT_THAT(branch->choices, testing::ElementsAre(ArmChoice{
                                     kRunPhase, outcome.arm, outcome.kernel}));
  }
  return outcome;
}

TEST(SelectionTest, TakesArmOneOnlyIfItIsKnownToCostLess) {
  FuseOptions options = With({AnyKernel()});
  options.fusions.clear();
  // Only launches take time, and arm 0 has six.
  options.capability.topology[0].speed = {1, kInfinity, kInfinity, kInfinity};
  for (const double launches : {5, 6, 7}) {
    options.capability.kernels[0].cost = KernelCost{launches};
    const PhaseOutcome outcome = Select(options);
    EXPECT_EQ(outcome.decomposed_us, 6);
    EXPECT_EQ(outcome.fused_us, launches);
    EXPECT_EQ(outcome.arm, launches < 6 ? 1 : 0);
  }
}

TEST(SelectionTest, UnknownCostKeepsArmZeroUnlessAsked) {
  FuseOptions no_cost = With({AnyKernel()});
  no_cost.capability.kernels[0].cost.reset();
  FuseOptions no_speed = With({AnyKernel()});
  no_speed.capability.topology[0].speed.reset();
  for (FuseOptions options : {no_cost, no_speed}) {
    EXPECT_EQ(Select(options).arm, 0);
    const Decision decision = Select(options).decision;
    EXPECT_THAT(decision.text, testing::StartsWith("a cost is unknown"));
    EXPECT_THAT(decision.remedy,
                testing::HasSubstr(options.capability.topology[0].speed
                                       ? "set KernelEnvelope::cost"
                                       : "set DeviceInfo::speed"));
    options.arm = ArmPolicy::kFused;
    EXPECT_EQ(Select(options).arm, 1);
  }
}

TEST(SelectionTest, CpuGetsAnArmOnlyOnRequestOrIfItIsOffered) {
  FuseOptions options = With({AnyKernel()}, {DeviceInfo{}});
  options.backend = options.capability.kernels[0].backend = Backend::kCpu;
  for (const ArmPolicy arm : {ArmPolicy::kAuto, ArmPolicy::kDecomposed}) {
    options.arm = arm;
    EXPECT_EQ(Select(options).decision.reason, Reason::kNotRequested);
  }
  options.arm = ArmPolicy::kFused;
  EXPECT_EQ(Select(options).arm, 1);
  options.arm = ArmPolicy::kAuto;
  options.offer_cpu_arm = true;
  options.capability.topology[0].speed = {1, 1, 1, 1};
  EXPECT_EQ(Select(options).arm, 1);
}

TEST(PassTest, RemarksNameNodesAsThePrintedGraphDoes) {
  // Nothing has a name, and the second softmax is a near miss.
  Builder b;
  Value x = b.Input("x", {DType::kF16, {1, 2, 8, 8}});
  for (const int64_t axis : {3, 2, 3}) {
    const Value scores = b.Add(MatMul{}, {x, b.Permute(x, {0, 1, 3, 2})});
    x = b.Add(MatMul{},
              {b.Add(Softmax{axis}, {scores}), b.Apply(Fn::kNeg, {x})});
  }
  Graph graph = Must(b.Finish({{"y", x}}));
  const std::string before = Print(graph);
  const std::vector<Remark> remarks =
      Must(FuseAttention(graph, With({AnyKernel()})));
  ASSERT_EQ(remarks.size(), 3);
  EXPECT_EQ(remarks[2].node, "softmax.2");
  for (const std::string& text : {before, Print(graph)}) {
    for (const Remark& remark : remarks)
      EXPECT_THAT(text, testing::HasSubstr("%" + remark.node + " = softmax("));
  }
  EXPECT_THAT(remarks[0].ToString(),
              testing::StartsWith("%softmax: softmax, f16, heads"));
  EXPECT_THAT(testing::PrintToString(remarks[1]),
              testing::ContainsRegex("run: no arm 1: .*; stopped at "
                                     "%softmax.1; remedy: normalise"));
}

TEST(PassTest, DeclineAndErrorLeaveTheGraphUnchanged) {
  Graph graph = CapacityRegion(DType::kF32);
  const std::string before = Print(graph);
  const Remark remark =
      Must(FuseAttention(graph, With({DecodeKernel()}))).at(0);
  EXPECT_EQ(remark.node, "p");
  EXPECT_EQ(remark.description, "f32, heads 2/2, d 64, 1 x (6), capacity_kv");
  EXPECT_EQ(remark.phases.at(0).decision.text,
            "decode takes f16, bf16, not f32");
  EXPECT_EQ(Print(graph), before);

  graph.symbols["n"] = {2, 1};
  const std::string broken = Print(graph);
  EXPECT_ERROR(FuseAttention(graph, With({AnyKernel()})), "symbol n");
  EXPECT_EQ(Print(graph), broken);
}

TEST(PassTest, SecondRunKeepsTheSavedChoiceUnlessOverridden) {
  Graph graph = CapacityRegion();
  FuseOptions options = With({AnyKernel()});
  options.arm = ArmPolicy::kDecomposed;
  ASSERT_OK(FuseAttention(graph, options));
  const std::string saved = Print(graph);
  options.arm = ArmPolicy::kAuto;
  EXPECT_EQ(Must(FuseAttention(graph, options)).at(0).phases.at(0).arm, 0);
  EXPECT_EQ(Print(graph), saved);
  options.arm = ArmPolicy::kFused;
  ASSERT_OK(FuseAttention(graph, options));
  EXPECT_EQ(Print(graph), Replaced(saved, "\"run\", ", "\"run\", arm=1, "));
}

constexpr const char* kDecoder = R"(
  graph(%input_ids: i64[1,new], %q: f16[1,2,new,8],
        %past_key_values.0.key: f16[1,2,past,8]) {
    %k = concat(%past_key_values.0.key, %q) {axis=2}
    %o = attention(%q, %k, %k) {causal=true}
    return %o as logits, %k as present.0.key
  })";

TEST(PassTest, DecoderIsGatedInEachPhase) {
  const Graph original = ParseGraph(kDecoder);
  Graph graph = original;
  const Remark remark =
      Must(FuseAttention(graph, With({DecodeKernel()}))).at(0);
  ASSERT_EQ(remark.phases.size(), 2);
  EXPECT_EQ(remark.phases[0].phase, kPromptPhase);
  EXPECT_EQ(remark.phases[0].decision.reason, Reason::kQueryLength);
  EXPECT_EQ(remark.phases[1].arm, 1);
  EXPECT_FALSE(remark.fused());
  const SymbolValues sizes = {{"new", 2}, {"past", 3}};
  EXPECT_TRUE(
      ArmsAgree(original, graph, Random(3).InputsFor(graph, sizes), sizes));
}

TEST(ResolveTest, ChecksTheSavedChoiceAgain) {
  Graph graph = ParseGraph(kDecoder);
  ASSERT_OK(FuseAttention(graph, With({DecodeKernel()})));
  const Phase decode = DefaultPhases(graph).back();
  // The kernel that runs, or "" for arm 0.
  const auto resolve = [&](const Phase& phase, const DeviceInfo& device,
                           const std::vector<KernelEnvelope>& kernels) {
    const Resolved resolved =
        Must(ResolveBranches(graph, phase, device, kernels));
    EXPECT_EQ(CountBranches(resolved.graph), 0);
    const auto* op = resolved.graph.body.node(resolved.graph.body.results[0])
                         .As<Attention>();
    EXPECT_EQ(resolved.fused_sites, op == nullptr ? 0 : 1);
    return op == nullptr ? "" : op->kernel;
  };
  EXPECT_EQ(resolve(decode, Gpu(90), {AnyKernel(), DecodeKernel()}), "decode");
  EXPECT_EQ(resolve(decode, Gpu(75), {AnyKernel(), DecodeKernel()}), "any");
  EXPECT_EQ(resolve(decode, Gpu(75), {DecodeKernel()}), "");
  EXPECT_EQ(resolve(decode, DeviceInfo{}, {AnyKernel()}), "");
  EXPECT_EQ(resolve(DefaultPhases(graph)[0], Gpu(90), {AnyKernel()}), "");
  EXPECT_EQ(
      resolve({kDecodePhase, {{"new", {1, 2}}}}, Gpu(90), {DecodeKernel()}),
      "");
}

}  // namespace
}  // namespace graft::test

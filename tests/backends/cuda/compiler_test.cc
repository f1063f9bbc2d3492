// Compiles kernels for every architecture. It needs NVRTC, but no GPU.
#include "graft/backends/cuda/jit/compiler.h"

#include <absl/strings/match.h>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/flash/varlen.h"
#include "graft/backends/cuda/launchers.h"
#include "graft/backends/cuda/libraries/cudnn_padded.h"
#include "graft/backends/cuda/planner.h"
#include "graft/ir/support/parallel.h"
#include "graft/lowering/lowering.h"
#include "graft/passes/convert_precision.h"
#include "graft/passes/fuse_attention.h"
#include "graft/runtime/calls/direct_call.h"
#include "graft/runtime/decode/decoder_model.h"
#include "graft/runtime/decode/pick_graph.h"
#include "graft/runtime/plan.h"
#include "graft/tests/support/attention_case.h"
#include "graft/tests/support/every_op.h"
#include "graft/tests/support/fusion_case.h"
#include "graft/tests/support/gpu_program.h"
#include "graft/tests/support/layered_decoder.h"
#include "graft/tests/support/product_case.h"

namespace graft::test {
namespace {

// Causal attention of 16 heads over a prompt.
Graph PromptGraph(std::string_view op, DType dtype, int64_t length,
                  int64_t width) {
  return ParseGraph(
      fmt::format("graph(%q: {0}, %k: {0}, %v: {0}) {{ %o = {1}(%q, %k, %v) "
                  "{{causal=true}} return %o }}",
                  Type{dtype, {1, 16, length, width}}.ToString(), op));
}

AttentionCase PlainCase(DType dtype, int64_t group, int64_t queries,
                        int64_t width) {
  const Tensor cache(dtype, {1, 1, 64, width});
  return {{.causal = true},
          {Tensor(dtype, {1, group, queries, width}), cache, cache}};
}

// For `tokens` causal tokens of 16 heads, by the kernel that the gate picks
// unless the options name one.
cuda::Launches BackwardPlanFor(int sm, DType dtype, int64_t tokens,
                               int64_t width, Attention options = {},
                               bool masked = false) {
  alignas(16) std::array<char, 16> memory = {};
  const TensorRef x = TensorRef::Dense(&memory, dtype, {1, 16, tokens, width});
  options.causal = true;
  BackwardArguments arguments{x, x, x, x, {}, x, x, x, x, options};
  if (masked) {
    arguments.bias = TensorRef::Dense(&memory, dtype, {1, 16, tokens, tokens});
    arguments.mask = TensorRef::Dense(&memory, DType::kBool, {1, 1, 1, tokens});
  }
  CheckedCall checked = Must(CheckCall(arguments));
  return Must(
      PlanFirstCandidate(checked, TypicalGpu(sm), [&](const KernelCall& call) {
        return cuda::PlanLaunches(call, TypicalGpu(sm));
      }));
}

// Compiling every type for every architecture would take too long, so they take
// turns. Each side of a change in the instructions has its own: tensor cores
// for both half types come with sm_80, and fp8 conversions with sm_89.
struct Turn {
  DType generated;
  DType integer;
  DType sampled;
  DType linear;
  DType packed_cache;
  DType layer;
  int64_t layer_rows;
  DType backward;  // Of the kernels that take more than f32.
  int64_t backward_width;
};

const Turn& TurnOf(int sm) {
  using enum DType;
  static const std::map<int, Turn> kTurns = {
      {70, {kF16, kU16, kF16, kBF16, kF8E4M3, kF16, 8, kBF16, 64}},
      {75, {kBF16, kI16, kF32, kF16, kI8, kBF16, 1, kF16, 32}},
      {80, {kF8E4M3, kU8, kBF16, kF32, kI8, kF16, 8, kBF16, 64}},
      {86, {kF32, kI8, kF32, kF32, kF8E4M3, kF32, 8, kF16, 128}},
      {89, {kF64, kI32, kF16, kF32, kF8E4M3, kBF16, 1, kBF16, 32}},
      {90, {kF8E4M3, kU32, kBF16, kF16, kF8E4M3, kBF16, 8, kBF16, 128}},
      {100, {kBF16, kI64, kF32, kF32, kI8, kF32, 1, kF16, 64}},
      {120, {kU64, kU8, kF16, kF16, kI8, kF16, 1, kBF16, 128}}};
  return kTurns.at(sm);
}

// Those with 255 registers keep up to 32 bytes on the stack.
void ExpectFewSpills(const std::vector<cuda::KernelSource>& sources) {
  ParallelFor(sources.size(), [&](size_t i) {
    const absl::StatusOr<cuda::Compiled> compiled =
        cuda::Compile(sources[i].text, {90});
    ASSERT_OK(compiled) << sources[i].text;
    EXPECT_THAT(compiled->log,
                testing::AllOf(
                    testing::ContainsRegex(" (0|8|16|24|32) bytes stack frame"),
                    testing::Not(testing::HasSubstr("warning")),
                    testing::Not(testing::HasSubstr("Performance"))))
        << sources[i].text;
  });
}

class CompileTest : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    const cuda::CompilerInfo compiler = Must(cuda::DescribeCompiler());
    if (std::ranges::count(compiler.architectures, GetParam()) == 0)
      GTEST_SKIP() << "NVRTC " << compiler.version << " lacks it";
  }

  static const Turn& turn() { return TurnOf(GetParam()); }

  // Returns the compiler's logs.
  static std::vector<std::string> CompileAll(
      const std::vector<cuda::KernelSource>& sources) {
    std::vector<std::string> logs(sources.size());
    ParallelFor(sources.size(), [&](size_t i) {
      EXPECT_LE(sources[i].shared_bytes,
                TypicalGpu(GetParam()).shared_per_block)
          << sources[i].text;
      const absl::StatusOr<cuda::Compiled> compiled =
          cuda::Compile(sources[i].text, {GetParam()});
      ASSERT_OK(compiled) << sources[i].text;
      logs[i] = compiled->log + sources[i].text;
      // The second is how ptxas says that warpgroup products will not overlap.
      for (const char* fault : {"warning", "Performance Loss"})
        EXPECT_THAT(logs[i], testing::Not(testing::HasSubstr(fault)));
    });
    return logs;
  }
};

TEST_P(CompileTest, GeneratedKernels) {
  std::vector<cuda::KernelSource> sources = {cuda::AdvanceSource({0}),
                                             cuda::PaddingSource()};
  const DType dtype = turn().generated;
  for (const Graph& graph : {EveryFunction(dtype), EveryFunction(DType::kBool),
                             EveryFunction(turn().integer), EveryCast(dtype),
                             EveryStructuralOp(dtype)}) {
    for (cuda::KernelSource& source : SourcesFor(graph, GetParam()))
      sources.push_back(std::move(source));
  }
  EXPECT_GT(CompileAll(sources).size(), 50);
}

TEST_P(CompileTest, CommonAttentionKernelsDoNotSpill) {
  std::vector<cuda::KernelSource> sources;
  for (const AttentionCase& c :
       {PlainCase(DType::kBF16, 4, 1, 128), PlainCase(DType::kF16, 4, 4, 64),
        PlainCase(DType::kBF16, 2, 1, 256), PlainCase(DType::kF32, 4, 1, 128),
        PlainCase(DType::kF32, 1, 100, 256)}) {
    sources.push_back(SourcesFor(c.ToGraph(), GetParam()).at(0));
  }
  for (const Graph& graph :
       {PromptGraph("attention", DType::kBF16, 4096, 128),
        PromptGraph("attention", DType::kF32, 4096, 64),
        PromptGraph("linear_attention", DType::kBF16, 4096, 64)})
    sources.push_back(SourcesFor(graph, GetParam()).at(0));
  for (const std::string& log : CompileAll(sources))
    EXPECT_THAT(log, testing::HasSubstr(" 0 bytes spill stores"));
}

TEST_P(CompileTest, OnlyALargeMergeHasALaunchOfItsOwn) {
  const auto sources = [](int heads, int kv_heads) {
    return SourcesFor(
        ParseGraph(fmt::format(
            "graph(%q: f16[1,{},1,128], %k: f16[1,{},32768,128]) {{ %o = "
            "attention(%q, %k, %k) return %o }}",
            heads, kv_heads)),
        GetParam());
  };
  EXPECT_EQ(sources(32, 16).size(), 1);
  EXPECT_THAT(CompileAll({sources(32, 1).at(1)}).at(0),
              testing::HasSubstr(" 0 bytes spill stores"));
}

TEST_P(CompileTest, AMergeTakesTheScoreProgramOfItsLaunch) {
  Random random(GetParam());
  CompileAll({SourcesFor(RandomProgramOnOneCache(random).ToGraph(), GetParam())
                  .at(1)});
}

TEST_P(CompileTest, AttentionKernelsWithRandomOptions) {
  Random random(GetParam());
  std::vector<cuda::KernelSource> sources;
  while (sources.size() < 4) {
    const AttentionCase c =
        sources.empty() ? RandomPrompt(random) : RandomCase(random);
    sources.push_back(SourcesFor(c.ToGraph(), GetParam()).at(0));
  }
  CompileAll(sources);
}

TEST_P(CompileTest, FusedKernelsDoNotSpill) {
  const int sm = GetParam();
  Random random(sm);
  const LayerShape shape = {.dtype = turn().layer, .batch = turn().layer_rows};
  const std::string kernel(
      shape.dtype == DType::kF32 || sm < 80 ? kFlashGeneral : kFlashDecode);
  std::vector<cuda::KernelSource> sources =
      SourcesFor(DecoderLayers(shape, random), sm, kernel, AllFusions());
  std::erase_if(sources, [](const cuda::KernelSource& source) {
    return !absl::StrContains(source.text, "ProjectColumns<") &&
           !absl::StrContains(source.text, "FlashAndAppend<");
  });
  EXPECT_EQ(sources.size(), 6);
  // The others differ from these three only in sizes and arithmetic.
  sources.resize(3);
  for (const std::string& log : CompileAll(sources))
    EXPECT_THAT(log, testing::HasSubstr(" 0 bytes spill stores"));
}

// The other architectures have the code of these two.
using ProductCompileTest = CompileTest;
INSTANTIATE_TEST_SUITE_P(, ProductCompileTest, testing::Values(86, 90),
                         testing::PrintToStringParamName());

TEST_P(ProductCompileTest, KernelsDoNotSpill) {
  using enum DType;
  const int sm = GetParam();
  Random random(sm);
  std::vector<Graph> graphs = {
      GatedCase{kBF16, 1, 4096, 32, 0}.Build(random),
      GatedCase{kBF16, 2, 4096, 32, kLongGroups}.Build(random),
      GatedCase{kF32, 2, 576, 32, sm == 90 ? 4 : 3}.Build(random),
      GatedCase{kBF16, 128, 2048, 32}.Build(random),
      GatedCase{kF16, 32, 1024, 32, 2}.Build(random),
      ExpertsCase{sm == 90 ? kBF16 : kF32, 4, 2, 520, 64, true}.Build(random),
      IntegerCase{8, 768, 64, kU8}.Build(random),
      PackedCase::Make(sm == 90 ? 2 : 5, kBF16, 64, 512).graph};
  for (Graph& graph : graphs) graph.symbols["n"] = {1, 300};
  graphs.push_back(ExpertsCase{kBF16, 4, 2, 520, 64, true, true}.Build(random));
  graphs.back().symbols["n"] = {1, 4};
  std::vector<cuda::KernelSource> sources;
  for (const Graph& graph : graphs) {
    for (cuda::KernelSource& source : SourcesFor(graph, sm, "", AllFusions())) {
      if (absl::StrContains(source.text, "cuda/product/"))
        sources.push_back(std::move(source));
    }
  }
  EXPECT_GE(sources.size(), 15);
  for (const std::string& log : CompileAll(sources))
    EXPECT_THAT(log, testing::HasSubstr(" 0 bytes spill stores"));
}

TEST(CompilerTest, ABatchInvariantProductHasOneTilingWhateverItsRows) {
  Random random(1);
  for (Graph graph :
       {PackedCase::Make(2, DType::kBF16, 64, 4096).graph,
        ExpertsCase{DType::kBF16, 4, 2, 4096, 64, true}.Build(random)}) {
    std::set<std::string> tilings;
    for (const int64_t most : {130, 5000}) {
      graph.symbols["n"] = {1, most};
      Program program = ProgramFor(graph, 90, "", AllFusions());
      program.traits.batch_invariant = true;
      ASSERT_EQ(program.instructions.size(), 1);
      const cuda::Launcher launcher = Must(
          cuda::MakeLauncher(program.instructions[0], program, TypicalGpu(90)));
      EXPECT_FALSE(launcher.uses_blas);
      for (const cuda::KernelSource& source : launcher.sources) {
        if (absl::StrContains(source.text, "SortRows")) continue;
        const size_t start = source.text.find("int kRows =");
        tilings.insert(source.text.substr(
            start, source.text.find("int kStages =") - start));
      }
    }
    EXPECT_EQ(tilings.size(), 1);
  }
}

TEST(CompilerTest, LargeChainsAndAnAddmmWithoutTheLibrary) {
  Random random(1);
  std::vector<cuda::KernelSource> sources =
      SourcesFor(LargeChains(DType::kBF16), 75, "", AllFusions());
  EXPECT_THAT(sources[0].text, testing::HasSubstr("Chunk<BFloat16, 8>"));
  sources.push_back(
      SourcesFor(ProductThen(DType::kBF16, 33,
                             "%s = add(%p, %r)  %y = add(%b, %s)", random),
                 75, "", AllFusions())
          .at(0));
  EXPECT_THAT(sources.back().text, testing::HasSubstr("MultiplyTile"));
  for (const cuda::KernelSource& source : sources)
    ASSERT_OK(cuda::Compile(source.text, {75}));
}

TEST_P(CompileTest, SamplingKernelDoesNotSpill) {
  const Graph graph = ParseGraph(fmt::format(
      "graph(%x: {}[2,999], %f: f32[2], %i: i64[2]) {{ %o = sample(%x, %f, %f, "
      "%i, %i, %i) {{strict={}}} return %o }}",
      Name(turn().sampled), turn().sampled == DType::kF16));
  EXPECT_THAT(CompileAll(SourcesFor(graph, GetParam())).at(0),
              testing::HasSubstr(" 0 bytes spill stores"));
}

TEST_P(CompileTest, LinearAttentionKernels) {
  const DType dtype = turn().linear;
  std::vector<cuda::KernelSource> sources =
      SourcesFor(PromptGraph("linear_attention", dtype, 999, 72), GetParam());
  sources.push_back(SourcesFor(PromptGraph("linear_attention", dtype, 1, 256),
                               GetParam(), "linear_recurrent")
                        .at(0));
  EXPECT_EQ(CompileAll(sources).size(), 3);
}

// The fastest blocks fill the registers: mma.sync spills one on
// sm_100, and 3xTF32 up to 64, which smaller tiles avoid at a greater cost.
TEST_P(CompileTest, BackwardKernelsHardlySpill) {
  const int sm = GetParam();
  std::vector<cuda::KernelSource> sources;
  std::vector<int> most_bytes;
  int pass = 0;
  for (const KernelEnvelope& kernel : BuiltinKernels()) {
    if (kernel.kind != AttentionKind::kBackward || !kernel.library.empty() ||
        !kernel.sm.Contains(sm))
      continue;
    const DType dtype =
        kernel.dtypes.contains(turn().backward) ? turn().backward : DType::kF32;
    const std::vector<cuda::KernelSource> own =
        BackwardPlanFor(sm, dtype, 4096, turn().backward_width,
                        {.kernel = kernel.name})
            .sources;
    // The kernels take turns at the two passes.
    pass = 1 - pass;
    for (int i = 0; i < std::ssize(own); ++i) {
      if (i != pass && sm >= 80 && kernel.name != kBackwardHopper) continue;
      sources.push_back(own[i]);
      most_bytes.push_back(kernel.name == kBackwardTf32  ? 320
                           : kernel.name == kBackwardMma ? 16
                                                         : 0);
    }
  }
  const std::vector<std::string> logs = CompileAll(sources);
  EXPECT_EQ(logs.size(), sm == 90 ? 6 : 3);
  for (size_t i = 0; i < logs.size(); ++i) {
    constexpr std::string_view kBefore = "stack frame, ";
    EXPECT_LE(std::stoi(logs[i].substr(logs[i].find(kBefore) + kBefore.size())),
              most_bytes[i])
        << logs[i];
  }
}

// The architectures take turns at the three kernels.
TEST_P(CompileTest, BackwardKernelsTakeABiasAndAMask) {
  const cuda::Launches plan =
      BackwardPlanFor(GetParam(), DType::kF16, 512, 64, {}, true);
  ASSERT_EQ(plan.sources.size(), 3);
  EXPECT_EQ(CompileAll({plan.sources[GetParam() % 3]}).size(), 1);
}

TEST_P(CompileTest, BackwardBlocksFitAndTheirWorkspaceIsLinear) {
  for (const DType dtype : {DType::kF16, DType::kF32}) {
    for (const int64_t tokens : {1024, 131072}) {
      for (const int64_t width : {1, 32, 64, 96, 128}) {
        const cuda::Launches plan =
            BackwardPlanFor(GetParam(), dtype, tokens, width);
        EXPECT_LT(plan.workspace_bytes, (40 << 20) + 12 * 16 * tokens);
        for (const cuda::KernelSource& source : plan.sources) {
          EXPECT_LE(source.shared_bytes,
                    TypicalGpu(GetParam()).shared_per_block);
        }
      }
    }
  }
}

TEST(CompilerTest, WideLatentAndListedHeadsHardlySpill) {
  std::vector<cuda::KernelSource> sources;
  for (const char* operands :
       {"%q: bf16[8,16,1,576], %k: bf16[8,1,9000,64], %v: bf16[8,1,9000,512]) "
        "{ %o = attention(%q, %k, %v) {latent=true}",
        "%q: bf16[64,128,1,576], %k: bf16[64,1,900,64], %v: "
        "bf16[64,1,900,512]) "
        "{ %o = attention(%q, %k, %v) {latent=true}",
        "%q: bf16[1,128,99,576], %k: bf16[1,1,900,64], %v: bf16[1,1,900,512], "
        "%l: i32[1,1,99,512]) { %o = attention(%q, %k, %v, %l) {latent=true, "
        "inputs=[key_list]}",
        "%q: bf16[1,16,1,512], %k: bf16[1,2,9000,512]) "
        "{ %o = attention(%q, %k, %k)",
        "%q: bf16[1,16,900,512], %k: bf16[1,2,900,512]) "
        "{ %o = attention(%q, %k, %k) {causal=true}"}) {
    const Graph graph =
        ParseGraph(fmt::format("graph({} return %o }}", operands));
    std::ranges::move(SourcesFor(graph, 90), std::back_inserter(sources));
  }
  ExpectFewSpills(sources);
}

TEST(CompilerTest, RecurrencesHardlySpill) {
  std::vector<cuda::KernelSource> sources;
  for (const auto& [tokens, channels] :
       {std::pair(1, 1), {4096, 1}, {4096, 128}}) {
    const Graph graph = ParseGraph(
        fmt::format("graph(%q: bf16[2,16,{0},128], %v: bf16[2,32,{0},128], %g: "
                    "f32[2,32,{0},{1}], %b: f32[2,32,{0}], %s: "
                    "f32[2,32,128,128]) {{ %o "
                    "= linear_attention(%q, %q, %v, %g, %b, %s) "
                    "{{update_rule=gated_delta}} "
                    "return %o, %o#1 as state }}",
                    tokens, channels));
    std::ranges::move(SourcesFor(graph, 90), std::back_inserter(sources));
  }
  std::ranges::move(
      SourcesFor(RecurrentToken({.head_dim = 128, .value_dim = 128}), 90),
      std::back_inserter(sources));
  ExpectFewSpills(sources);
}

TEST(CompilerTest, WeightsThatAreDequantised) {
  for (const int number : {0, 2, 4, 5}) {
    Graph graph = PackedCase::Make(number).graph;
    graph.symbols["n"] = {1, 8};
    const std::vector<cuda::KernelSource> sources = SourcesFor(graph, 90);
    EXPECT_GT(sources.size(), 1);
    ParallelFor(sources.size(), [&](size_t i) {
      EXPECT_OK(cuda::Compile(sources[i].text, {90})) << sources[i].text;
    });
  }
}

TEST(CompilerTest, HopperKernels) {
  for (const Graph& graph :
       {PromptGraph("attention", DType::kF16, 4096, 64),
        PromptGraph("attention", DType::kF16, 4096, 256),
        PromptGraph("linear_attention", DType::kBF16, 4096, 128)}) {
    const cuda::KernelSource source = SourcesFor(graph, 90).at(0);
    EXPECT_THAT(source.text, testing::HasSubstr("wgmma"));
    EXPECT_THAT(Must(cuda::Compile(source.text, {90})).log,
                testing::Not(testing::HasSubstr("Performance Loss")));
  }
}

TEST(CompilerTest, ALongPromptNeedsNoMemoryForEachScore) {
  for (const auto& [op, kernel] : {std::pair("attention", kFlashHopper),
                                   {"attention", kFlashPrompt},
                                   {"attention", kFlashGeneral},
                                   {"linear_attention", kLinearHopper},
                                   {"linear_attention", kLinearChunked},
                                   {"linear_attention", kLinearRecurrent}}) {
    const Program program = ProgramFor(
        PromptGraph(op, DType::kBF16, 131072, 128), 90, std::string(kernel));
    ASSERT_EQ(program.instructions.size(), 1) << kernel;
    EXPECT_EQ(program.arena_bytes, 0) << kernel;
    EXPECT_LT(Must(cuda::MakeLauncher(program.instructions[0], program,
                                      TypicalGpu(90)))
                  .workspace_bytes,
              64 << 20)
        << kernel;
  }
}

TEST_P(CompileTest, PackedAttentionKernels) {
  std::vector<cuda::KernelSource> sources = {cuda::RmsNormSource(DType::kBF16)};
  const DType cache = turn().packed_cache;
  // A prompt and a decode token are appended to a copy of a paged cache.
  std::array<float, 2> memory = {};
  const auto tensor = [&](DType dtype, Extents shape) {
    return TensorRef::Dense(memory.data(), dtype, std::move(shape));
  };
  const TensorRef rows = tensor(DType::kBF16, {41, 2, 64});
  const TensorRef starts = tensor(DType::kI32, {3});
  const TensorRef pool =
      tensor(cache, {9, cache == DType::kI8 ? 64 : 3, 2, 64});
  const TensorRef table = tensor(DType::kF32, {99, 32});
  const TensorRef scale = tensor(DType::kF32, {});
  const TensorRef present = TensorRef::Dense(&memory[1], cache, pool.shape);
  using enum VarlenInput;
  const attention::VarlenCall packed = Must(attention::MakeVarlenCall(
      {.inputs = {kKey, kValue, kPastKey, kPastValue, kKvcacheStart, kRopeCos,
                  kRopeSin, kKScale, kVScale}},
      std::array{rows, starts, starts, rows, rows, pool, pool,
                 tensor(DType::kI32, {2, 20}), table, table, scale, scale},
      {rows, {}, present, present}));
  const std::vector<cuda::KernelSource> own =
      cuda::PlanPacked(packed, GetParam() >= 80 ? kFlashPrompt : kFlashGeneral,
                       TypicalGpu(GetParam()))
          .sources;
  // Either attention launch may have a merge after it.
  EXPECT_THAT(own.size(), testing::AllOf(testing::Ge(5), testing::Le(7)));
  sources.insert(sources.end(), own.begin(), own.end());
  CompileAll(sources);
}

TEST(CompilerTest, ProductWhoseDepthIsAMultipleOfTheTile) {
  // Two leading axes that cannot merge keep it from cuBLASLt.
  const Graph graph = ParseGraph(
      "graph(%a: f32[2,7,5,80], %b: f32[2,1,80,138]) { %c = matmul(%a, %b) "
      "return %c }");
  EXPECT_OK(cuda::Compile(SourcesFor(graph, 90).at(0).text, {90}));
}

TEST(CompilerTest, Bf16ProductsBeforeSm80AreGenerated) {
  const Graph graph = ParseGraph(
      "graph(%a: bf16[64,80], %b: bf16[80,128]) { %c = matmul(%a, %b) "
      "return %c }");
  // cuBLASLt has none there.
  EXPECT_OK(cuda::Compile(SourcesFor(graph, 75).at(0).text, {75}));
}

INSTANTIATE_TEST_SUITE_P(, CompileTest,
                         testing::Values(70, 75, 80, 86, 89, 90, 100, 120),
                         [](const auto& instance) {
                           return fmt::format("sm_{}", instance.param);
                         });

StepGraph StepOf(const layered::Model& model, RowLayout rows) {
  const DecoderOptions options{.capacity = 256, .prompt_chunk = 8, .batch = 2};
  const DecoderModel proved = Must(DecoderModel::From(
      {Must(ConvertPrecision(model.Build(), DType::kBF16))}, options));
  StepGraph step =
      Must(MakeStepGraph(proved.bound, proved.StepFor(options, rows)));
  step.layout.live = step.Live();
  return step;
}

// Its instructions, each of which a recording must be able to follow.
std::vector<cuda::Launcher> LaunchersOf(StepGraph step) {
  const DeviceInfo gpu = TypicalGpu(90);
  const Phase phase{kDecodePhase,
                    {{kNewSymbol, {1, 1}}, {kLastSymbol, {1, 1}}}};
  const Pipeline pipeline =
      PipelineFor(gpu, {.arm = ArmPolicy::kFused, .phases = {phase}});
  Must(pipeline.Optimise(step.graph));
  const Program program = Must(
      Lower(Must(pipeline.Specialise(step.graph, phase)).graph, step.layout));
  std::vector<cuda::Launcher> launchers;
  for (const Instruction& instruction : program.instructions) {
    launchers.push_back(Must(cuda::MakeLauncher(instruction, program, gpu)));
    EXPECT_TRUE(launchers.back().replayable) << instruction.label;
  }
  return launchers;
}

TEST(GpuStepTest, AWindowAddsNoLaunchAndIsReplayed) {
  using layered::kFull, layered::kTrimmed, layered::kWindow;
  for (const bool one_token : {false, true}) {
    const layered::Model windowed{{kWindow, kFull, kTrimmed}, one_token};
    const StepGraph step = StepOf(windowed, RowLayout::kEqual);
    EXPECT_EQ(step.layout.live.size(), 3);
    EXPECT_LE(LaunchersOf(step).size(),
              LaunchersOf(
                  StepOf({{kFull, kFull, kFull}, one_token}, RowLayout::kEqual))
                  .size());
    EXPECT_EQ(StepOf(windowed, RowLayout::kPadded).windows, step.windows);
    LaunchersOf(StepOf(windowed, RowLayout::kPadded));
  }
}

TEST(GpuStepTest, ThePenalisedPickCompilesAndIsReplayed) {
  const StepGraph step = StepOf({{layered::kRunningSum}}, RowLayout::kEqual);
  for (const cuda::Launcher& launcher :
       LaunchersOf(Must(MakePenalisedPickGraph(step)))) {
    for (const cuda::KernelSource& source : launcher.sources)
      EXPECT_OK(cuda::Compile(source.text, {90}));
  }
}

TEST(CodegenTest, NamesFromAModelStayOutOfTheSource) {
  const Graph graph = ParseGraph(R"(symbol "evil symbol" in [1, 5]
    graph(%"evil input": f32["evil symbol"]) { %"evil node" = exp(%"evil input") return %"evil node" })");
  EXPECT_THAT(SourcesFor(graph, 90).at(0).text,
              testing::Not(testing::HasSubstr("evil")));
}

TEST(CompilerTest, AFailureIncludesTheLog) {
  EXPECT_ERROR(cuda::Compile("int x = undeclared_name;", {90}),
               "undeclared_name");
}

}  // namespace
}  // namespace graft::test

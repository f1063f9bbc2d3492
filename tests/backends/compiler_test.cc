// Compiles kernels for every architecture. It needs NVRTC, but no GPU.
#include "graft/backends/cuda/compiler.h"

#include <fstream>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen.h"
#include "graft/backends/cuda/launchers.h"
#include "graft/backends/cuda/varlen.h"
#include "graft/backends/lowering.h"
#include "graft/ir/support/parallel.h"
#include "graft/passes/fuse_attention.h"
#include "graft/passes/resolve.h"
#include "graft/tests/support/attention_case.h"
#include "graft/tests/support/every_op.h"

namespace graft::test {
namespace {

using cuda::GpuLimits;

// The sources that a GPU of this architecture would compile for a graph.
std::vector<cuda::KernelSource> SourcesFor(Graph graph, int sm) {
  const Phase phase{kRunPhase, {{"rows", {2, 9}}}};
  Must(FuseAttention(graph, {Backend::kCuda,
                             {BuiltinKernels(), {TypicalGpu(sm)}},
                             ArmPolicy::kFused,
                             {phase}}));
  graph = Must(ResolveBranches(graph, phase, TypicalGpu(sm), BuiltinKernels()))
              .graph;
  LoweringOptions layout;
  layout.inputs.resize(graph.body.parameters().size(), {0});
  layout.outputs.resize(graph.body.results.size(), {1});
  const Program program = Must(Lower(graph, layout));
  std::vector<cuda::KernelSource> sources;
  for (const Step& step : program.steps) {
    const cuda::Launcher launcher =
        Must(MakeLauncher(step, program, GpuLimits::Typical(sm)));
    sources.insert(sources.end(), launcher.sources.begin(),
                   launcher.sources.end());
  }
  return sources;
}

AttentionCase PlainCase(DType dtype, int64_t group, int64_t queries,
                        int64_t width) {
  const Tensor cache(dtype, {1, 1, 64, width});
  return {{.causal = true},
          {Tensor(dtype, {1, group, queries, width}), cache, cache}};
}

class CompileTest : public testing::TestWithParam<int> {
 protected:
  // Returns the compiler's logs.
  static std::vector<std::string> CompileAll(
      const std::vector<cuda::KernelSource>& sources) {
    std::vector<std::string> logs(sources.size());
    ParallelFor(sources.size(), [&](size_t i) {
      EXPECT_LE(sources[i].shared_bytes,
                GpuLimits::Typical(GetParam()).shared_per_block)
          << sources[i].text;
      const absl::StatusOr<cuda::Compiled> compiled =
          cuda::Compile(sources[i].text, {GetParam()});
      ASSERT_OK(compiled) << sources[i].text;
      logs[i] = compiled->log + sources[i].text;
      EXPECT_THAT(logs[i], testing::Not(testing::HasSubstr("warning")));
    });
    return logs;
  }
};

TEST_P(CompileTest, GeneratedKernels) {
  std::vector<cuda::KernelSource> sources = {cuda::AdvanceSource(0, 1)};
  // The types take turns, so each is compiled for some architecture.
  const DType dtype =
      std::array{DType::kBF16, DType::kF16, DType::kF32, DType::kF64,
                 DType::kF8E4M3}[GetParam() % 7 % 5];
  for (const Graph& graph : {EveryFunction(dtype), EveryFunction(DType::kBool),
                             EveryCast(dtype), EveryStructuralOp(dtype)}) {
    for (cuda::KernelSource& source : SourcesFor(graph, GetParam()))
      sources.push_back(std::move(source));
  }
  EXPECT_GT(CompileAll(sources).size(), 50);
}

TEST_P(CompileTest, CommonAttentionKernelsDoNotSpill) {
  std::vector<cuda::KernelSource> sources;
  for (const AttentionCase& c :
       {PlainCase(DType::kBF16, 4, 1, 128), PlainCase(DType::kF16, 4, 4, 64),
        PlainCase(DType::kBF16, 2, 1, 256), PlainCase(DType::kF16, 4, 100, 128),
        PlainCase(DType::kF32, 4, 1, 128),
        PlainCase(DType::kF32, 1, 100, 256)}) {
    sources.push_back(SourcesFor(c.ToGraph(), GetParam()).at(0));
  }
  for (const std::string& log : CompileAll(sources))
    EXPECT_THAT(log, testing::HasSubstr(" 0 bytes spill stores"));
}

TEST_P(CompileTest, AttentionKernelsWithRandomOptions) {
  Random random(GetParam());
  std::vector<cuda::KernelSource> sources;
  while (sources.size() < 6)
    sources.push_back(
        SourcesFor(RandomCase(random).ToGraph(), GetParam()).at(0));
  CompileAll(sources);
}

TEST_P(CompileTest, PackedAttentionKernels) {
  std::vector<cuda::KernelSource> sources = {cuda::RmsNormSource(DType::kBF16)};
  for (const DType cache : {DType::kI8, DType::kF8E4M3}) {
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
        {{kKey, kValue, kPastKey, kPastValue, kKvcacheStart, kRopeCos, kRopeSin,
          kKScale, kVScale}},
        std::array{rows, starts, starts, rows, rows, pool, pool,
                   tensor(DType::kI32, {2, 20}), table, table, scale, scale},
        {rows, {}, present, present}));
    const std::vector<cuda::KernelSource> own =
        cuda::VarlenPlan(packed, GetParam() >= 80,
                         GpuLimits::Typical(GetParam()))
            .Sources();
    EXPECT_EQ(own.size(), 5);
    sources.insert(sources.end(), own.begin(), own.end());
  }
  CompileAll(sources);
}

TEST(CompilerTest, ProductWhoseDepthIsAMultipleOfTheTile) {
  // Two leading axes that cannot merge keep it from cuBLASLt.
  const Graph graph = ParseGraph(
      "graph(%a: f32[2,7,5,80], %b: f32[2,1,80,138]) { %c = matmul(%a, %b) "
      "return %c }");
  EXPECT_OK(cuda::Compile(SourcesFor(graph, 90).at(0).text, {90}));
}

INSTANTIATE_TEST_SUITE_P(, CompileTest,
                         testing::Values(75, 80, 86, 89, 90, 100, 120),
                         [](const auto& instance) {
                           return fmt::format("sm_{}", instance.param);
                         });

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

TEST(KernelCacheTest, EntriesAreKeyedReusedAndRepaired) {
  const TemporaryFolder folder;
  const std::string source = cuda::AdvanceSource(0, 1).text;
  const std::string image =
      Must(cuda::CompileCached(source, {90}, folder.path()));
  const std::filesystem::path entry = folder.Files().at(0);
  const uintmax_t size = std::filesystem::file_size(entry);

  const auto old =
      std::filesystem::last_write_time(entry) - std::chrono::hours(1);
  std::filesystem::last_write_time(entry, old);
  EXPECT_EQ(Must(cuda::CompileCached(source, {90}, folder.path())), image);
  EXPECT_EQ(std::filesystem::last_write_time(entry), old);

  std::fstream(entry).seekp(200).write("damage", 6);
  EXPECT_EQ(Must(cuda::CompileCached(source, {90}, folder.path())), image);
  std::filesystem::resize_file(entry, 10);
  EXPECT_EQ(Must(cuda::CompileCached(source, {90}, folder.path())), image);
  EXPECT_EQ(std::filesystem::file_size(entry), size);

  ASSERT_OK(cuda::CompileCached(source, {80}, folder.path()));
  ASSERT_OK(
      cuda::CompileCached(cuda::AdvanceSource(0, 2).text, {90}, folder.path()));
  EXPECT_EQ(folder.Files().size(), 3);
}

TEST(KernelCacheTest, AFolderThatCannotBeMadeOnlyCostsTime) {
  const TemporaryFolder folder;
  EXPECT_OK(cuda::CompileCached(cuda::AdvanceSource(0, 1).text, {90},
                                folder.Write("file", "") / "cache"));
}

}  // namespace
}  // namespace graft::test

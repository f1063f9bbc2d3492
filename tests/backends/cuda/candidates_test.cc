// The gate's list beside what the backend plans. It needs no GPU.
#include "graft/backends/catalog.h"
#include "graft/backends/cuda/launchers.h"
#include "graft/backends/cuda/planner.h"
#include "graft/lowering/lowering.h"
#include "graft/runtime/calls/direct_call.h"
#include "graft/runtime/kernel_choice.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

TensorRef Unplaced(DType dtype, Extents shape, uintptr_t address = 256) {
  return TensorRef::Dense(reinterpret_cast<void*>(address), dtype,
                          std::move(shape));
}

template <class Arguments>
std::string PlannedKernel(const Arguments& arguments, const DeviceInfo& gpu) {
  CheckedCall checked = Must(CheckCall(arguments));
  return Must(PlanFirstCandidate(checked, gpu,
                                 [&](const KernelCall& call) {
                                   return cuda::PlanLaunches(call, gpu);
                                 }))
      .kernel;
}

std::vector<std::string> RankedNames(const AttentionProblem& problem,
                                     const DeviceInfo& gpu) {
  std::vector<std::string> names;
  for (const Admission& each : RankKernels(problem, BuiltinKernels(), gpu))
    names.push_back(each.kernel);
  return names;
}

TEST(CandidatesTest, TheCatalogIsSound) {
  EXPECT_OK(CheckCapability(
      {BuiltinKernels(), {CpuInfo(), TypicalGpu(70), TypicalGpu(121)}}));
}

TEST(CandidatesTest, TheGateAdmitsALinearKernelExactlyWhereItFits) {
  for (const int sm : {80, 86, 90}) {
    const DeviceInfo gpu = TypicalGpu(sm);
    for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
      for (const int64_t width : {1, 96, 97, 128, 129, 192, 193, 256}) {
        const TensorRef x = Unplaced(dtype, {1, 2, 999, width});
        CheckedCall checked =
            Must(CheckCall(LinearArguments{x, x, x, {}, {}, x}));
        checked.call.kernel = kLinearChunked;
        EXPECT_EQ(std::ranges::count(RankedNames(checked.problem, gpu),
                                     kLinearChunked) == 1,
                  cuda::PlanLaunches(checked.call, gpu).ok())
            << sm << " " << x.type().ToString();
      }
    }
  }
}

TEST(CandidatesTest, TheGateKnowsWhatCudnnRefuses) {
  DeviceInfo gpu = TypicalGpu(100);
  gpu.libraries.emplace(kCudnn);
  const auto names = [&](const Attention& op, const Dim& batch = 1,
                         const Dim& keys = 4096) {
    const Type cache{DType::kF16, {batch, 4, keys, 128}};
    AttentionProblem problem = DescribeProblem(
        op,
        std::array{Type{DType::kF16, {batch, 16, 4096, 128}}, cache, cache});
    problem.typical = {{"n", 4096}};
    return RankedNames(problem, gpu);
  };
  EXPECT_EQ(names({.causal = true})[0], kCudnn);
  const Dim n = Dim::Symbol("n");
  EXPECT_EQ(names({.causal = true}, 1, n + 4096)[0], kCudnnPadded);
  for (const std::vector<std::string>& own :
       {names({.scale = -1}), names({.window = 9}),
        names({.head_order = HeadOrder::kTiled}),
        names({.empty_row = EmptyRow::kGuarded}),
        names({.causal = true}, 1, 99), names({}, 1, n), names({}, n),
        names({}, 70000)})
    EXPECT_THAT(own, testing::ElementsAre(kFlashPrompt, kFlashGeneral));
}

TEST(CandidatesTest, ARefusalTakesTheNextKernelAndThePlanSaysSo) {
  for (const auto& [address, kernel] :
       {std::pair(256, kBackwardHopper), {258, kBackwardMma}}) {
    const TensorRef x = Unplaced(DType::kF16, {1, 8, 2048, 64}, address);
    EXPECT_EQ(PlannedKernel(BackwardArguments{x, x, x, x, {}, x, x, x, x},
                            TypicalGpu(90)),
              kernel);
  }
}

// Its cuDNN plans nothing, and it can do nothing else.
class RefusingGpu : public Device {
 public:
  RefusingGpu() { info_.libraries.emplace(kCudnn); }

  const DeviceInfo& info() const override { return info_; }
  absl::Status Accepts(const Instruction& instruction,
                       const Program& program) const override {
    return cuda::MakeLauncher(instruction, program, info_).status();
  }

  DeviceCounts counts() const override { return {}; }
  absl::StatusOr<Buffer> Allocate(int64_t) override { return No(); }
  absl::StatusOr<Buffer> Share(const Tensor&) override { return No(); }
  absl::Status Write(void*, const void*, int64_t) override { return No(); }
  absl::Status Read(void*, const void*, int64_t) override { return No(); }
  absl::Status Copy(void*, const void*, int64_t) override { return No(); }
  absl::Status Zero(void*, int64_t) override { return No(); }
  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      const Program&, std::vector<void*>) override {
    return No();
  }
  absl::StatusOr<KernelPlan> Plan(const KernelCall&) const override {
    return No();
  }
  absl::Status ReadStatus(const void*, Stream) override { return No(); }
  absl::Status RmsNorm(const TensorRef&, const TensorRef&, double,
                       const TensorRef&, Stream) override {
    return No();
  }

 private:
  static absl::Status No() { return absl::UnimplementedError("a stand-in"); }

  DeviceInfo info_ = TypicalGpu(100);
};

TEST(CandidatesTest, ARefusedStepAndItsRemarkGetTheNextKernel) {
  Program program = Must(Lower(ParseGraph(R"(graph(%q: f16[1,8,4096,64]) {
        %site = attention(%q, %q, %q) {kernel="cudnn"}
        return %site })"),
                               {.inputs = {{0}}, .outputs = {{1}}}));
  std::vector<Remark> remarks = {{.node = "site"}, {.node = "sit"}};
  for (Remark& remark : remarks) remark.phases = {{"run", {}, "cudnn"}};
  AmendRemarks(Must(SettleKernels(program, RefusingGpu())), "run", remarks);
  EXPECT_EQ(std::get<Attention>(program.instructions.at(0).op).kernel,
            kFlashPrompt);
  EXPECT_EQ(remarks[0].phases[0].kernel, kFlashPrompt);
  EXPECT_THAT(remarks[0].phases[0].decision.text,
              testing::HasSubstr("in place of cudnn"));
  EXPECT_EQ(remarks[1].phases[0].kernel, kCudnn);
}

TEST(CandidatesTest, ARefusalAmendsTheRemarkOfOneSite) {
  for (const auto& [op, site] : {std::pair("%softmax", "softmax"),
                                 {"%softmax.1", "softmax.1"},
                                 {"%softmax.1.1", "softmax.1"},
                                 {"%softmax.2", "softmax"},
                                 {R"(%"/a b = c")", "/a b = c"}}) {
    std::vector<Remark> remarks;
    for (const char* name : {"softmax", "softmax.1", "/a", "/a b = c"})
      remarks.push_back({.node = name, .phases = {{"run", {}, "cudnn"}}});
    const Replacement replacement{fmt::format("{} = attention", op), "cudnn",
                                  "other"};
    AmendRemarks({&replacement, 1}, "run", remarks);
    for (const Remark& remark : remarks)
      EXPECT_EQ(remark.phases[0].kernel == "other", remark.node == site) << op;
  }
}

TEST(CandidatesTest, RowTilesThatRereadALongCacheCostMore) {
  const AttentionProblem problem{.dtype = DType::kBF16,
                                 .batch = 8,
                                 .heads = 64,
                                 .kv_heads = 8,
                                 .queries = 16,
                                 .keys = 8192,
                                 .head_dim = 128,
                                 .value_dim = 128};
  EXPECT_NE(RankedNames(problem, TypicalGpu(90))[0], kFlashPrompt);
}

TEST(CandidatesTest, APackedCallOfFewQueriesRunsTheKernelThatItNames) {
  const TensorRef rows = Unplaced(DType::kF16, {4, 8, 64});
  const TensorRef starts = Unplaced(DType::kI32, {2});
  for (const auto kernel : {kFlashDecode, kFlashPrompt, kFlashHopper}) {
    EXPECT_EQ(PlannedKernel(VarlenArguments{.query = rows,
                                            .key = rows,
                                            .value = rows,
                                            .cu_seqlens_q = starts,
                                            .cu_seqlens_k = starts,
                                            .output = rows,
                                            .kernel = std::string(kernel)},
                            TypicalGpu(90)),
              kernel);
  }
}

}  // namespace
}  // namespace graft::test

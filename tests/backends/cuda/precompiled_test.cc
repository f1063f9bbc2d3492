// The kernels that CMAKE_CUDA_ARCHITECTURES embeds. This program has only the
// smallest of them, for sm_80 and sm_90. It needs NVRTC, but no GPU.
#include "graft/backends/catalog.h"
#include "graft/backends/cuda/caller.h"
#include "graft/backends/cuda/planner.h"
#include "graft/runtime/calls/direct_call.h"
#include "graft/runtime/precompile/common_kernels.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

TEST(PrecompiledTest, TheCacheGivesAnEmbeddedKernelWithoutCompiling) {
  const TemporaryFolder folder;
  EXPECT_EQ(cuda::PrecompiledKernels().size(), 4);
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const std::string source = cuda::RoundToHalfSource(dtype);
    for (const int sm : {80, 90}) {
      EXPECT_EQ(Must(cuda::CompileCached(source, {sm}, folder.path())),
                Must(cuda::Compile(source, {sm})).image);
    }
  }
  EXPECT_THAT(folder.Files(), testing::IsEmpty());

  const std::string source = cuda::RoundToHalfSource(DType::kF16);
  ASSERT_OK(cuda::CompileCached(source, {86}, folder.path()));
  ASSERT_OK(cuda::CompileCached(source, {90, true}, folder.path()));
  ASSERT_OK(cuda::CompileCached(source + "\n", {90}, folder.path()));
  EXPECT_EQ(folder.Files().size(), 3);
}

// tests/tools/test_machines.py runs this with other drivers and another NVRTC.
TEST(PrecompiledTest, AnEmbeddedKernelIsNotCompiledAgain) {
  const TemporaryFolder folder;
  ASSERT_OK(cuda::CompileCached(cuda::RoundToHalfSource(DType::kF16), {80},
                                folder.path()));
  EXPECT_THAT(folder.Files(), testing::IsEmpty());
}

class CommonKernelsTest : public testing::TestWithParam<int> {
 protected:
  template <class Arguments>
  void ExpectCovered(const Arguments& arguments) {
    CheckedCall checked = Must(CheckCall(arguments));
    const cuda::Launches launches =
        Must(PlanFirstCandidate(checked, gpu_, [&](const KernelCall& call) {
          return cuda::PlanLaunches(call, gpu_);
        }));
    for (const cuda::KernelSource& source : launches.sources) {
      EXPECT_TRUE(common_.contains(source.text))
          << arguments.query.type().ToString() << " on "
          << arguments.key.type().ToString();
    }
  }

  // Of any order of magnitude.
  int64_t Size(int bits) { return random_.Int(1, 1 << random_.Int(0, bits)); }

  static TensorRef Unread(DType dtype, Extents shape) {
    return TensorRef::Dense(reinterpret_cast<void*>(16), dtype,
                            std::move(shape));
  }

  Random random_{7};
  DeviceInfo gpu_ = TypicalGpu(GetParam());
  std::set<std::string> common_ = Must(CommonKernelSources(GetParam()));
};

TEST_P(CommonKernelsTest, ServeEveryCuflashShapeAndGroupedDecodeStep) {
  for (int i = 0; i < 300; ++i) {
    gpu_.multiprocessors = static_cast<int>(random_.Int(40, 148));
    const Extents rows = {Size(6), Size(5), Size(14)};
    const TensorRef x =
        Unread(random_.Pick({DType::kF32, DType::kF16, DType::kBF16}),
               {rows[0], rows[1], rows[2], random_.Pick({32, 64, 128})});
    const Attention options = {.scale = 0.1, .causal = random_.OneIn(2)};
    ExpectCovered(FlashArguments{.query = x,
                                 .key = x,
                                 .value = x,
                                 .output = x,
                                 .log_sum_exp = Unread(DType::kF32, rows),
                                 .options = options});
    ExpectCovered(BackwardArguments{x, x, x, x, {}, x, x, x, x, options});
    if (!IsHalf(x.dtype) || x.shape[3] < 64) continue;
    const TensorRef step =
        Unread(x.dtype, {rows[0], rows[1] * random_.Int(1, 8), 1, x.shape[3]});
    ExpectCovered(FlashArguments{.query = step,
                                 .key = x,
                                 .value = x,
                                 .output = step,
                                 .options = options});
  }
}

INSTANTIATE_TEST_SUITE_P(, CommonKernelsTest, testing::Values(75, 80, 89, 90));

}  // namespace
}  // namespace graft::test

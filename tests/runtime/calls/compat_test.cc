// The calls of ml::gpu_cuda_attention.
#include <cmath>

#include "graft/runtime/compat/gpu_cuda_attention.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

using ml::CudaAttnShape;
using ml::CudaBuffer;
using ml::CudaDType;
using reference::Array;
using testing::HasSubstr;

// Random inputs, on the host and on the GPU.
struct Problem {
  Problem(const CudaAttnShape& s, DType dtype, CudaDType as)
      : tolerance(reference::Tolerance(dtype)) {
    Random random(s.headDim);
    for (size_t i = 0; i < 3; ++i) {
      arrays.push_back(Array::From(
          random.Values(dtype, {s.batch, i == 0 ? s.heads : s.kvHeads,
                                i == 0 ? s.seqLen : s.kvLen, s.headDim})));
      host.emplace_back(arrays[i].values.begin(), arrays[i].values.end());
      EXPECT_EQ(buffers.emplace_back(std::ssize(host[i]), as).upload(host[i]),
                1);
    }
    out = CudaBuffer(buffers[0].size(), as);
    Poison();
  }

  void Poison() {
    result.assign(host[0].size(), NAN);
    EXPECT_EQ(out.upload(result), 1);
  }

  // Checks `result`, and poisons the outputs for the next call.
  testing::AssertionResult HostHas(const Array& expected) {
    const Tensor got =
        Tensor::FromDoubles(DType::kF32, expected.shape,
                            std::vector<double>(result.begin(), result.end()));
    Poison();
    return Near(got, expected, tolerance);
  }
  testing::AssertionResult DeviceHas(const Array& expected) {
    EXPECT_EQ(out.download(result), 1);
    return HostHas(expected);
  }

  double tolerance;
  std::vector<Array> arrays;
  std::vector<std::vector<float>> host;
  std::vector<CudaBuffer> buffers;
  CudaBuffer out;
  std::vector<float> result;
};

class CompatTest : public DeviceTest {};

TEST_P(CompatTest, PlainFormsMatchTheReference) {
  Problem p({1, 2, 2, 40, 70, 32}, DType::kF32, CudaDType::F32);
  const auto& [q, k, v] = std::tie(p.buffers[0], p.buffers[1], p.buffers[2]);
  const Array flash = Must(reference::Attend(
      {.scale = 1 / std::sqrt(32), .causal = true}, p.arrays));
  ASSERT_EQ(ml::cuda_flash_attention(q, k, v, p.out, 2, 40, 70, 32, 0, true), 1)
      << ml::cuda_last_error();
  EXPECT_TRUE(p.DeviceHas(flash));
  ASSERT_EQ(ml::cuda_flash_attention_f32(p.host[0].data(), p.host[1].data(),
                                         p.host[2].data(), p.result.data(), 2,
                                         40, 70, 32, -1, true),
            1);
  EXPECT_TRUE(p.HostHas(flash));

  const Array linear = reference::AttendLinearly({}, p.arrays)[0];
  ASSERT_EQ(ml::cuda_linear_attention(q, k, v, p.out, 2, 40, 70, 32, false), 1);
  EXPECT_TRUE(p.DeviceHas(linear));
  ASSERT_EQ(ml::cuda_linear_attention_f32(p.host[0].data(), p.host[1].data(),
                                          p.host[2].data(), p.result.data(), 2,
                                          40, 70, 32, false),
            1);
  EXPECT_TRUE(p.HostHas(linear));
}

TEST_P(CompatTest, FormsWithAShapeReplayInAGraph) {
  for (const auto& [dtype, as, width] :
       {std::tuple(DType::kF32, CudaDType::F32, 256),
        {DType::kF16, CudaDType::F16, 96},
        {DType::kBF16, CudaDType::BF16, 128}}) {
    const CudaAttnShape shape{2, 4, 2, 33, 300, width};
    CudaAttnShape windowed = shape;
    windowed.window = 50;
    Problem p(shape, dtype, as);
    const auto flash = IsHalf(dtype) ? ml::cuda_half_flash_attention
                                     : ml::cuda_flash_attention_ex;
    const auto linear = IsHalf(dtype) ? ml::cuda_half_linear_attention
                                      : ml::cuda_linear_attention_ex;
    const std::array<std::pair<std::function<int()>, Array>, 2> calls = {
        {{[&] {
            return flash(p.buffers[0], p.buffers[1], p.buffers[2], p.out,
                         windowed, 0.125F, true);
          },
          Must(reference::Attend({.scale = 0.125, .causal = true, .window = 50},
                                 p.arrays))},
         {[&] {
            return linear(p.buffers[0], p.buffers[1], p.buffers[2], p.out,
                          shape, true);
          },
          reference::AttendLinearly({.causal = true}, p.arrays)[0]}}};
    for (const auto& [call, expected] : calls) {
      ASSERT_EQ(call(), 1) << ml::cuda_last_error();
      EXPECT_TRUE(p.DeviceHas(expected));
      ml::CudaGraph graph;
      ASSERT_EQ(graph.capture(call), 1) << ml::cuda_last_error();
      ASSERT_EQ(graph.launch(), 1);
      EXPECT_TRUE(p.DeviceHas(expected));
    }
  }
}

TEST_P(CompatTest, BadBuffersAreRefused) {
  const CudaAttnShape shape{1, 1, 1, 2, 2, 32};
  const CudaBuffer x(64);
  const CudaBuffer half(64, CudaDType::F16);
  EXPECT_EQ(
      ml::cuda_flash_attention_ex(x, x, x, CudaBuffer(63), shape, 1, false), 0);
  EXPECT_THAT(ml::cuda_last_error(), HasSubstr("out has 63 elements"));
  EXPECT_EQ(ml::cuda_linear_attention_ex(x, x, x, x, shape, false), 0);
  EXPECT_THAT(ml::cuda_last_error(), HasSubstr("out is the same buffer as q"));
  EXPECT_EQ(
      ml::cuda_half_linear_attention(
          half, half, half, CudaBuffer(64, CudaDType::BF16), shape, false),
      0);
  EXPECT_THAT(ml::cuda_last_error(), HasSubstr("out is bf16"));
}

INSTANTIATE_TEST_SUITE_P(, CompatTest, testing::Values("cuda"), DeviceName);

TEST(CompatShapeTest, BadShapesAreRefused) {
  const CudaBuffer none;
  for (const auto& [shape, cause] :
       {std::pair(CudaAttnShape{1, 3, 2, 4, 4, 32}, "kvHeads dividing heads"),
        {{0, 1, 1, 4, 4, 32}, "batch 0"},
        {{1, 1, 1, 4, 4, 80}, "headDim 80"},
        {{1, 1, 1, 4, 4, 32, 2}, "takes no window"},
        {{1, 1, 1, 4, 3, 32}, "kvLen 3 to be at least seqLen 4"}}) {
    EXPECT_EQ(ml::cuda_linear_attention_ex(none, none, none, none, shape, true),
              0);
    EXPECT_THAT(ml::cuda_last_error(), HasSubstr(cause));
  }
  EXPECT_EQ(ml::cuda_flash_attention_f32(nullptr, nullptr, nullptr, nullptr, 1,
                                         1, 1, 32, 1, false),
            0);
  EXPECT_EQ(ml::cuda_last_error(), "q is null");
}

TEST(CompatShapeTest, ACallSucceedsOnlyWithAGpu) {
  const std::vector<float> x(32, 1);
  std::vector<float> out(32);
  const int done = ml::cuda_flash_attention_f32(
      x.data(), x.data(), x.data(), out.data(), 1, 1, 1, 32, 1, false);
  EXPECT_EQ(done, cuda::UsableGpus().empty() ? 0 : 1);
  EXPECT_THAT(out, testing::Each(done));
}

}  // namespace
}  // namespace graft::test

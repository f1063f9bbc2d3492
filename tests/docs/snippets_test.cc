// The manual's C++, with what it leaves to the reader.
// tests/tools/test_manual.py checks that each excerpt is here as it is there.
#include <iostream>

#include "graft/frontends/model_file.h"
#include "graft/passes/fuse_attention.h"
#include "graft/runtime/attention_plan.h"
#include "graft/runtime/compat/gpu_cuda_attention.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/dense_attention.h"
#include "graft/runtime/engine.h"
#include "graft/runtime/paged_kv_cache.h"
#include "graft/runtime/verify.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

class ManualTest : public testing::Test {
 protected:
  TensorRef Filled(const Extents& shape, double with) {
    return TensorRef::Dense(
        tensors_.emplace_back(Tensor::FromDoubles(DType::kF32, shape, {with}))
            .mutable_data(),
        DType::kF32, shape);
  }
  static float First(const TensorRef& tensor) {
    return *static_cast<const float*>(tensor.data);
  }

  // NOLINTBEGIN(readability-identifier-naming): the manual's names.
  const Graph model = Must(LoadModel(Example("tiny-llama/model.onnx")));
  const std::shared_ptr<Device> device = Must(OpenDevice("cpu"));
  // NOLINTEND(readability-identifier-naming)

 private:
  std::vector<Tensor> tensors_;
};

TEST_F(ManualTest, Gate) {
  Graph graph = ParseGraph(
      "graph(%q: f16[1,2,1,8], %k: f16[1,2,9,8]) { %o = attention(%q, %k, %k) "
      "return %o }");
  graft::KernelEnvelope mine{.name = "my_decode",
                             .sm = {80, 120},
                             .dtypes = {graft::DType::kF16},
                             .head_dim = {1, 128},
                             .queries = {1, 1}};
  graft::DeviceInfo gpu{.backend = graft::Backend::kCuda, .sm = 90};
  absl::StatusOr<std::vector<graft::Remark>> remarks = graft::FuseAttention(
      graph, {.capability = {{mine}, {gpu}}, .arm = graft::ArmPolicy::kFused});
  EXPECT_EQ(Must(remarks).at(0).phases.at(0).kernel, "my_decode");
}

TEST_F(ManualTest, Measurements) {
  graft::ArmRequest request = graft::ArmPolicy::kMeasured;
  request.pins = {{.sites = "0", .policy = graft::ArmPolicy::kDecomposed}};
  request.measurements =
      graft::MeasureSites(model, device, {.arm = request}).value();
  auto decoder = graft::Decoder::Create(model, device, {.arm = request});
  EXPECT_EQ(Must(std::move(decoder)).remarks().at(0).phases.at(0).arm, 0);
}

bool Show(int64_t, int64_t token) { return token != 16; }

TEST_F(ManualTest, Decoding) {
  graft::Decoder decoder =
      graft::Decoder::Create(model, device, {.capacity = 4096, .batch = 2})
          .value();
  absl::Status fed =
      decoder.FeedEach(std::vector<graft::Tokens>{{5, 17, 42}, {9}});
  absl::StatusOr<std::vector<graft::Tokens>> added = decoder.Generate(
      100,
      {.sampling = {.temperature = 0.8, .top_k = 50, .top_p = 0.9, .seed = 1},
       .stop = {2},
       .on_token = [](int64_t sequence, int64_t token) {
         return Show(sequence, token);
       }});
  EXPECT_OK(fed);
  EXPECT_EQ(Must(added).size(), 2);
}

TEST_F(ManualTest, Serving) {
  graft::Engine engine =
      graft::Engine::Create({model}, device, {.capacity = 256}).value();
  graft::RequestId greedy =
      engine.Add(graft::Tokens{5, 17, 42}, {.max_new = 4}).value();
  graft::RequestId sampled =
      engine.Add(graft::Tokens{9}, {.sampling = {.temperature = 0.8}}).value();
  std::map<graft::RequestId, graft::Tokens> answers;
  while (!engine.idle()) {
    const std::vector<graft::Event> events = engine.Step().value();
    for (const graft::Event& event : events) {
      if (event.error.ok()) answers[event.request].push_back(event.token);
    }
    if (answers[sampled].size() == 8) engine.Cancel(sampled);
  }
  EXPECT_THAT(answers[greedy], testing::ElementsAre(77, 16, 61, 29));
  EXPECT_EQ(answers[sampled].size(), 8);
}

TEST_F(ManualTest, Plans) {
  const Extents shape = {1, 2, 3, 64};
  const auto layer_of = [&](double value) {
    return FlashArguments{.query = Filled(shape, 1),
                          .key = Filled(shape, 1),
                          .value = Filled(shape, value),
                          .output = Filled(shape, kNan)};
  };
  const std::array layers = {layer_of(3), layer_of(5)};
  const FlashArguments& a = layers[0];
  const Stream stream;
  auto plan = graft::PlanAttention(*device, a).value();
  graft::Buffer scratch =
      graft::Allocate(*device, plan.workspace_bytes()).value();
  for (const graft::FlashArguments& layer : layers) {
    absl::Status launched =
        plan.Launch(layer, {stream, scratch.get(), plan.workspace_bytes()});
  }
  EXPECT_FLOAT_EQ(First(layers[1].output), 5);
}

TEST_F(ManualTest, DenseCalls) {
  const Extents shape = {1, 2, 3, 64};
  const auto [q, k, v, d_out] = std::array{Filled(shape, 1), Filled(shape, 1),
                                           Filled(shape, 3), Filled(shape, 6)};
  const auto [out, dq, dk, dv] =
      std::array{Filled(shape, kNan), Filled(shape, kNan), Filled(shape, kNan),
                 Filled(shape, kNan)};
  const Buffer memory = Must(Allocate(*device, 1 << 20));
  void* workspace = memory.get();
  const Stream stream;
  {
    graft::FlashArguments a{.query = q,
                            .key = k,
                            .value = v,
                            .output = out,
                            .options = {.scale = 0.125, .causal = true}};
    absl::StatusOr<int64_t> bytes = graft::WorkspaceBytes(*device, a);
    absl::Status queued = graft::Attend(
        *device, a,
        {.stream = stream, .workspace = workspace, .workspace_bytes = *bytes});
    EXPECT_OK(queued);
    EXPECT_FLOAT_EQ(First(out), 3);
  }
  graft::BackwardArguments b{.query = q,
                             .key = k,
                             .value = v,
                             .output = out,
                             .output_gradient = d_out,
                             .query_gradient = dq,
                             .key_gradient = dk,
                             .value_gradient = dv,
                             .options = {.scale = 0.125, .causal = true}};
  absl::StatusOr<int64_t> bytes = graft::WorkspaceBytes(*device, b);
  absl::Status queued = graft::AttendBackward(
      *device, b,
      {.stream = stream, .workspace = workspace, .workspace_bytes = *bytes});
  EXPECT_OK(queued);
  EXPECT_FLOAT_EQ(First(dv), 6 + 3 + 2);
}

TEST_F(ManualTest, PackedCall) {
  const auto [q, k, v, out] =
      std::array{Filled({3, 2, 8}, 1), Filled({3, 1, 8}, 1),
                 Filled({3, 1, 8}, 3), Filled({3, 2, 8}, kNan)};
  const auto [cos, sin] = std::array{Filled({9, 4}, 1), Filled({9, 4}, 0)};
  PagedKvCache cache =
      Must(PagedKvCache::Create(device, {.kv_heads = 1,
                                         .head_dim = 8,
                                         .dtype = DType::kF32,
                                         .blocks = 2,
                                         .max_requests = 1,
                                         .max_blocks_per_request = 2}));
  const std::vector<PagedKvCache::Growth> growth = {{cache.Allocate(), 3}};
  const int64_t layer = 0;
  const Buffer memory = Must(Allocate(*device, 1 << 20));
  void* workspace = memory.get();
  const Stream stream;
  graft::VarlenArguments a{.query = q,
                           .key = k,
                           .value = v,
                           .rope_cos = cos,
                           .rope_sin = sin,
                           .output = out};
  absl::StatusOr<graft::PagedKvCache::StepIndices> step = cache.Grow(growth);
  absl::Status attached = cache.Attach(*step, layer, a);
  absl::StatusOr<int64_t> bytes = graft::VarlenWorkspaceBytes(*device, a);
  absl::Status done = graft::GroupQueryAttentionVarlen(
      *device, a,
      {.stream = stream, .workspace = workspace, .workspace_bytes = *bytes});
  EXPECT_OK(attached);
  EXPECT_OK(done);
  EXPECT_FLOAT_EQ(First(out), 3);
}

class ManualOnGpuTest : public DeviceTest {};

TEST_P(ManualOnGpuTest, CompatCall) {
  ml::CudaBuffer q(4096, ml::CudaDType::BF16), k(4096, ml::CudaDType::BF16),
      v(4096, ml::CudaDType::BF16), out(4096, ml::CudaDType::BF16);
  ml::CudaAttnShape shape{
      .heads = 2, .kvHeads = 2, .seqLen = 32, .kvLen = 32, .headDim = 64};
  if (!ml::cuda_half_flash_attention(q, k, v, out, shape, /*scale=*/0,
                                     /*causal=*/true))
    std::cerr << ml::cuda_last_error();
  EXPECT_THAT(ml::cuda_last_error(), testing::IsEmpty());
  std::vector<float> result(4096, NAN);
  EXPECT_EQ(out.download(result), 1);
  EXPECT_THAT(result, testing::Each(0));
}

INSTANTIATE_TEST_SUITE_P(, ManualOnGpuTest, testing::Values("cuda"),
                         DeviceName);

}  // namespace
}  // namespace graft::test

// Runs a test on each backend.
#pragma once

#include <cstdlib>
#include <memory>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/cuda_device.h"
#include "graft/runtime/session.h"
#include "graft/tests/support/testing.h"

namespace graft::test {

// Whether a test must fail, not skip, for want of a GPU or of NVIDIA's
// libraries.
inline bool GpuIsRequired() {
  const char* setting = std::getenv("GRAFT_REQUIRE_GPU");
  return setting != nullptr && std::string_view(setting) == "1";
}

// The parameter is "cpu", "cuda", or "sm_NN": the GPU, made to take the code
// paths and shared memory limits of that older architecture.
class DeviceTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const std::string name = GetParam();
    if (name.starts_with("sm_")) as_sm_ = std::stoi(name.substr(3));
    if (name != "cpu" && !GpuIsRequired() && cuda::UsableGpus().empty())
      GTEST_SKIP() << "needs a GPU: " << OpenDevice("cuda").status().message();
    if (const Topology gpus = as_sm_ > 0 ? cuda::UsableGpus() : Topology();
        !gpus.empty() && gpus[0].sm < as_sm_)
      GTEST_SKIP() << gpus[0].ToString() << " cannot stand in for " << name;
    absl::StatusOr<std::shared_ptr<Device>> opened =
        as_sm_ > 0 ? absl::StatusOr<std::shared_ptr<Device>>(
                         cuda::OpenDevice(0, as_sm_))
                   : OpenDevice(name);
    ASSERT_OK(opened);
    device_ = *std::move(opened);
  }

  const std::shared_ptr<Device>& device() const { return device_; }
  // With a queue of its own, for another thread.
  std::shared_ptr<Device> OpenAnother() const {
    return on_gpu() ? Must(cuda::OpenDevice(0, as_sm_))
                    : Must(OpenDevice("cpu"));
  }
  bool on_gpu() const { return device_->info().backend == Backend::kCuda; }
  int as_sm() const { return as_sm_; }

  TensorMap Run(const Graph& graph, const TensorMap& inputs,
                ArmPolicy arm = ArmPolicy::kAuto) {
    Session session = Must(Session::CreateFor(graph, inputs, device_, arm));
    fused_sites_ = session.fused_sites();
    return Must(session.Run(inputs));
  }
  // Each kernel that admits the graph's one site. Then, except as an older
  // architecture, which differs only in its kernels, arm 0.
  std::vector<ArmRequest> WaysToRun(const Graph& graph) const {
    std::vector<ArmRequest> ways;
    for (const KernelEnvelope& kernel : BuiltinKernels()) {
      Graph copy = graph;
      const DeviceInfo& info = device_->info();
      if (kernel.backend == info.backend &&
          Must(FuseAttention(
                   copy, {info.backend, {{kernel}, {info}}, ArmPolicy::kFused}))
              .at(0)
              .fused())
        ways.emplace_back(ArmPolicy::kFused, kernel.name);
    }
    EXPECT_FALSE(ways.empty());
    if (as_sm_ == 0) ways.emplace_back(ArmPolicy::kDecomposed);
    return ways;
  }

  // Of the last Run.
  int fused_sites() const { return fused_sites_; }

 private:
  std::shared_ptr<Device> device_;
  int as_sm_ = 0;
  int fused_sites_ = 0;
};

// With any pin, a decoder keeps a batch in a dense cache.
inline ArmRequest InDenseRows(ArmRequest request) {
  request.pins.push_back({"chain:*"});
  return request;
}

inline std::string DeviceName(const testing::TestParamInfo<const char*>& info) {
  return info.param;
}

}  // namespace graft::test

#define GRAFT_ON_BOTH_BACKENDS(suite)                               \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("cpu", "cuda"), \
                           ::graft::test::DeviceName)
#define GRAFT_ON_EVERY_ARCHITECTURE(suite)                                   \
  INSTANTIATE_TEST_SUITE_P(, suite,                                          \
                           testing::Values("cpu", "cuda", "sm_86", "sm_75"), \
                           ::graft::test::DeviceName)

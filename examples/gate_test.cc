// Tests on which GPUs a kernel would be used, on a machine that has none: the
// gate sees only the capability that it is given.
#include <iostream>

#include "graft/ir/text.h"
#include "graft/passes/fuse_attention.h"

namespace {

using graft::Reason;

constexpr std::string_view kDecodeStep = R"(
  graph(%q: f16[1,8,1,128], %kt: f16[1,8,128,512], %v: f16[1,8,512,128]) {
    %scores = matmul(%q, %kt)
    %weights = softmax(%scores) {axis=3}
    %output = matmul(%weights, %v)
    return %output
  })";

graft::FlashArmCapability Machine(int sm, int64_t widest_head) {
  return {.kernels = {{.name = "my_decode",
                       .sm = {80, 120},
                       .dtypes = {graft::DType::kF16},
                       .head_dim = {1, widest_head},
                       .queries = {1, 1}}},
          .topology = {{.backend = graft::Backend::kCuda, .sm = sm}}};
}

bool Expect(Reason expected, const graft::FlashArmCapability& capability) {
  graft::Graph graph = graft::Parse(kDecodeStep).value();
  const std::vector<graft::Remark> sites =
      graft::FuseAttention(graph, {.capability = capability}).value();
  const graft::Decision& decision = sites.at(0).phases.at(0).decision;
  std::cout << (decision.reason == expected ? "ok      " : "FAILED  ")
            << Name(decision.reason) << ": " << decision.text << "\n";
  return decision.reason == expected;
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): that fails the test.
  graft::FlashArmCapability no_gpu = Machine(90, 128);
  no_gpu.topology.clear();
  bool passed = Expect(Reason::kAdmitted, Machine(90, 128));
  passed &= Expect(Reason::kArchitecture, Machine(75, 128));
  passed &= Expect(Reason::kHeadDim, Machine(90, 64));
  passed &= Expect(Reason::kNoDevice, no_gpu);
  return passed ? 0 : 1;
}

// Injected devices and kernels, and checks of the Branches that a pass emits.
#pragma once

#include "graft/ir/text.h"
#include "graft/passes/fuse_attention.h"
#include "graft/tests/support/testing.h"

namespace graft {

inline void PrintTo(Reason reason, std::ostream* out) { *out << Name(reason); }

namespace test {

inline DeviceInfo Gpu(int sm, int ordinal = 0) {
  return {Backend::kCuda, ordinal, "injected", sm,
          DeviceSpeed{2, 1e6, 1e7, 1e8}};
}

// One query, head dim 1..128, f16 or bf16, a live length, and nothing else.
inline KernelEnvelope DecodeKernel() {
  return {.name = "decode",
          .sm = {80, 120},
          .dtypes = {DType::kF16, DType::kBF16},
          .head_dim = {1, 128},
          .queries = {1, 1},
          .features = {Feature::kCausal, Feature::kCapacityKv},
          .cost = KernelCost{}};
}

inline KernelEnvelope AnyKernel() {
  KernelEnvelope kernel{.name = "any",
                        .sm = {0, 120},
                        .dtypes = {DType::kF16, DType::kBF16, DType::kF32},
                        .head_dim = {1, 256},
                        .cost = KernelCost{.launches = 2}};
  for (size_t i = 0; i < EnumNames(Feature{}).size(); ++i)
    kernel.features.insert(static_cast<Feature>(i));
  return kernel;
}

inline FuseOptions With(std::vector<KernelEnvelope> kernels,
                        Topology topology = {Gpu(90)}) {
  return {.capability = {std::move(kernels), std::move(topology)}};
}

inline int CountBranches(const Graph& graph) {
  return static_cast<int>(std::ranges::count_if(
      graph.body.nodes, [](const Node& node) { return node.Is<Branch>(); }));
}

// The reference runs arm 0, so this is how to make it run arm 1.
inline Graph WithArmsSwapped(Graph graph) {
  for (Node& node : graph.body.nodes) std::ranges::reverse(node.regions);
  return graph;
}

// Arm 0 of `fused` gives exactly what `original` does. The reference never
// rounds to a narrower type, so arm 1 differs only by the constants that the
// pass has folded in f32.
inline testing::AssertionResult ArmsAgree(const Graph& original,
                                          const Graph& fused,
                                          const TensorMap& inputs,
                                          const SymbolValues& sizes = {}) {
  const std::vector<reference::Array> expected =
      Expected(original, inputs, sizes);
  for (const int arm : {0, 1}) {
    const std::vector<reference::Array> outputs =
        Expected(arm == 0 ? fused : WithArmsSwapped(fused), inputs, sizes);
    for (size_t i = 0; i < expected.size(); ++i) {
      testing::AssertionResult near = Near(
          Tensor::FromDoubles(DType::kF64, outputs[i].shape, outputs[i].values),
          expected[i], arm == 0 ? 0 : 1e-6);
      if (!near) return near << "\nin arm " << arm << " of\n" << Print(fused);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace test
}  // namespace graft

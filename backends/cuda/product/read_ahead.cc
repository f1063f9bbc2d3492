#include "graft/backends/cuda/product/read_ahead.h"

namespace graft::cuda {
namespace {

// Of the L2 cache and of the weights, whichever is less. More outlasts the
// attention that it should hide behind.
constexpr double kAheadShare = 0.25;

bool Is(const Instruction& instruction, Fused::Kind kind) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  return fused != nullptr && fused->kind == kind;
}

}  // namespace

ReadAhead ReadAheadOf(const Instruction& instruction, const Program& program,
                      const DeviceInfo& gpu) {
  using enum Fused::Kind;
  if (gpu.sm < 90 || &instruction == &program.instructions.front() ||
      &instruction == &program.instructions.back() ||
      !Is(*(&instruction - 1), kAppend) || !Is(instruction, kProjection) ||
      !Is(*(&instruction + 1), kProjection))
    return {};
  const Instruction& next = *(&instruction + 1);
  const auto& fused = std::get<FusedRegion>(next.op);
  const std::vector<int>& products = fused.bundles[0].products;
  const auto weights = [&](int product) {
    return next.inputs[fused.WeightsOf(product)[0]];
  };
  ReadAhead ahead{{weights(products.front()), weights(products.back())}};
  View& second = ahead.starts[1];
  const int64_t size = SizeOf(second.dtype);
  const int64_t all =
      ElementCount(second.shape).offset() * size * std::ssize(products);
  constexpr int64_t kLine = 128;
  ahead.bytes = static_cast<int>(
      static_cast<int64_t>(kAheadShare * std::min(all, gpu.l2_bytes)) / 2 /
      kLine * kLine);
  if (products.size() == 1) second.offset = second.offset + ahead.bytes / size;
  return ahead;
}

}  // namespace graft::cuda

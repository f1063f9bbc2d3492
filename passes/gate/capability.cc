#include "graft/passes/gate/capability.h"

#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/gate.h"

namespace graft {
namespace {

// Keeps the first field that breaks its rule.
class FieldChecks {
 public:
  template <class Number>
  void Positive(std::string_view field, Number value) {
    if (!(value > 0)) Fail(field, value, "above 0");
  }
  template <class Number>
  void NotNegative(std::string_view field, Number value) {
    if (!(value >= 0 && std::isfinite(value)))
      Fail(field, value, "finite, and 0 or more");
  }
  void NotEmpty(std::string_view field, const Range& range) {
    if (range.min > range.max)
      status.Update(InvalidArgument("{} is the empty range from {} to {}",
                                    field, range.min, range.max));
  }

  absl::Status status;

 private:
  template <class Number>
  void Fail(std::string_view field, Number value, std::string_view rule) {
    status.Update(
        InvalidArgument("{} is {}; it must be {}", field, value, rule));
  }
};

}  // namespace

absl::Status CheckEnvelope(const KernelEnvelope& kernel) {
  // A choice without a kernel's name is one of arm 0.
  if (kernel.name.empty())
    return InvalidArgument("a kernel's envelope has no name");
  FieldChecks check;
  check.NotEmpty("sm", kernel.sm);
  check.NotEmpty("head_dim", kernel.head_dim);
  check.NotEmpty("queries", kernel.queries);
  check.NotEmpty("keys", kernel.keys);
  check.Positive("head_dim_step", kernel.head_dim_step);
  if (kernel.dtypes.empty())
    check.status.Update(InvalidArgument("dtypes is empty"));
  if (const std::optional<KernelCost>& cost = kernel.cost) {
    check.NotNegative("cost.launches", cost->launches);
    check.Positive("cost.bandwidth_share", cost->bandwidth_share);
    check.Positive("cost.flops_share", cost->flops_share);
    check.Positive("cost.row_tile", cost->row_tile);
    check.NotNegative("cost.block_rows", cost->block_rows);
  }
  if (check.status.ok()) return check.status;
  return In(fmt::format("the envelope of {}", Quote(kernel.name)),
            check.status);
}

absl::Status CheckDevice(const DeviceInfo& device) {
  FieldChecks check;
  check.NotNegative("sm", device.sm);
  check.NotNegative("multiprocessors", device.multiprocessors);
  check.NotNegative("shared_per_block", device.shared_per_block);
  check.NotNegative("shared_per_multiprocessor",
                    device.shared_per_multiprocessor);
  check.NotNegative("l2_bytes", device.l2_bytes);
  if (const std::optional<DeviceSpeed>& speed = device.speed) {
    check.NotNegative("speed.launch_us", speed->launch_us);
    check.Positive("speed.bytes_per_us", speed->bytes_per_us);
    check.Positive("speed.core_flops_per_us", speed->core_flops_per_us);
    check.Positive("speed.tensor_flops_per_us", speed->tensor_flops_per_us);
  }
  if (check.status.ok()) return check.status;
  return In(fmt::format("the description of {}", device.ToString()),
            check.status);
}

absl::Status CheckCapability(const FlashArmCapability& capability) {
  for (const KernelEnvelope& kernel : capability.kernels)
    GRAFT_RETURN_IF_ERROR(CheckEnvelope(kernel));
  for (const DeviceInfo& device : capability.topology)
    GRAFT_RETURN_IF_ERROR(CheckDevice(device));
  return absl::OkStatus();
}

}  // namespace graft

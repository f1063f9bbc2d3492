// What a user may ask of selection: arms and kernels, for all sites or some.
#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graft/ir/enum_names.h"

namespace graft {

enum class ArmPolicy : uint8_t {
  kAuto,        // Arm 1 where it is known to cost less.
  kDecomposed,  // Arm 0 everywhere.
  kFused,       // Arm 1 wherever it is admitted, on the CPU too.
  kMeasured,    // The fastest of the request's measurements, on the CPU too.
};

constexpr auto EnumNames(ArmPolicy) {
  return std::array{"auto", "decomposed", "fused", "measured"};
}

// Overrides the request at some sites. Sites are numbered from 0, in the order
// of their remarks.
struct SitePin {
  // A site's name, in which `*` stands for any text. If no site has that name,
  // a number ("3") or a range of them ("0-15").
  std::string sites;
  std::optional<ArmPolicy> policy;
  std::optional<std::string> kernel;
};

// The time of one way to run a site in one phase.
struct Measurement {
  int site = 0;
  std::string phase;
  std::string kernel;  // Empty for arm 0.
  double microseconds = 0;
};

struct ArmRequest {
  // NOLINTNEXTLINE(google-explicit-constructor): a policy is a whole request.
  ArmRequest(ArmPolicy policy = ArmPolicy::kAuto, std::string kernel = "")
      : policy(policy), kernel(std::move(kernel)) {}

  ArmPolicy policy;
  // The only kernel that arm 1 may use; with one, kAuto means kFused. Where it
  // does not admit a site, arm 0 runs and the remark says why.
  std::string kernel;
  std::vector<SitePin> pins;  // A later one wins.
  std::vector<Measurement> measurements;
};

// A request without pins for each of the sites that have these names. A pin
// that names none of them is an error.
absl::StatusOr<std::vector<ArmRequest>> RequestsBySite(
    const ArmRequest& request, std::span<const std::string> names);

}  // namespace graft

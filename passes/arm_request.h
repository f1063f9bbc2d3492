// What a user may ask of selection: arms and kernels, for all sites or some.
#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graft/ir/fused.h"

namespace graft {

enum class ArmPolicy : uint8_t {
  kAuto,        // Arm 1 where it is known to cost less.
  kDecomposed,  // Arm 0 everywhere: no fusion of any kind.
  kFused,       // Arm 1 wherever it is admitted.
  kMeasured,    // The fastest of the request's measurements.
};

constexpr auto EnumNames(ArmPolicy) {
  return std::array{"auto", "decomposed", "fused", "measured"};
}

// Overrides the request at some sites. Sites are numbered from 0, in the order
// of their remarks.
struct SitePin {
  // A site's name, in which `*` stands for any text. If no site has that name,
  // a number ("3") or a range of them ("0-15"). With a Fused::Kind and a colon
  // in front ("chain:*"), the fusions of that kind that hold a node so named.
  std::string sites;
  std::optional<ArmPolicy> policy;
  std::optional<std::string> kernel;

  // Empty for a pin of attention sites.
  std::optional<Fused::Kind> FusedKind() const;
  // Whether the pattern, without any kind, fits the name.
  bool Names(std::string_view name) const;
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

// A request without pins for each of the attention sites that have these names.
// A pin of such sites that names none of them is an error.
absl::StatusOr<std::vector<ArmRequest>> RequestsBySite(
    const ArmRequest& request, std::span<const std::string> names);

}  // namespace graft

// Runs the arms of sites on the values that reach them, and judges the results.
#pragma once

#include <functional>
#include <span>

#include "graft/runtime/session.h"
#include "graft/runtime/verify.h"
#include "graft/runtime/verify/site_probe.h"

namespace graft {

enum class Purpose : uint8_t { kCheck, kTime };

struct Trial {
  Site site;
  SiteReport* report = nullptr;  // It has the arms to try, and the tolerance.
};

struct TrialSetting {
  const TensorMap& inputs;  // Of the model.
  const SymbolValues& sizes;
  const std::shared_ptr<Device>& device;
  Purpose purpose;
  bool& model_ran;  // If so, an error is not the inputs' fault.
};

// A session that runs the probe's arm 1 with that kernel, or arm 0 for "".
using ArmOpener = std::function<absl::StatusOr<Session>(
    const SiteProbe& probe, const std::string& kernel)>;

// Fills in the trials' reports. Their sites are of `graph`.
absl::Status RunTrials(const Graph& graph, std::span<const Trial> trials,
                       const TrialSetting& setting, const ArmOpener& open);

}  // namespace graft

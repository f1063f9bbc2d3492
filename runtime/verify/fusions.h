#pragma once

#include "graft/runtime/verify/trials.h"

namespace graft {

// Checks each fusion other than attention that the device admits in the phase,
// unless the request keeps it decomposed.
absl::StatusOr<std::vector<SiteReport>> CheckFusions(
    const Graph& model, const Phase& phase, const VerifyOptions& options,
    const TrialSetting& setting);

}  // namespace graft

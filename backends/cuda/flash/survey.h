// Plans and launches the survey of a dense prompt's tiles (survey.cuh).
#pragma once

#include "graft/backends/cuda/flash/flash_config.h"
#include "graft/backends/cuda/flash/launch.h"
#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

// Whether a survey may win back its two launches, and its pass over queries and
// keys. False for any call that is smaller than one for which it is false.
bool RepaysSurvey(const attention::Call& call, Products products,
                  const DeviceInfo& gpu);

// The definitions of Config::WithElements and Config::BoundProgram.
std::string BoundsSource(const attention::Call& call);

// Enough for the call and any smaller one that is surveyed at all.
int64_t SurveyBytes(const attention::Call& call, const FlashConfig& config);

// Returns the plans, which lie in `memory`, by the last of the site's kernels.
// If they do not fit there, it queues nothing and returns null.
absl::StatusOr<const TilePlan*> QueueSurvey(const attention::Call& call,
                                            const FlashConfig& config,
                                            FlashLaunch flash,
                                            const LaunchSite& site,
                                            std::span<std::byte> memory);

}  // namespace graft::cuda

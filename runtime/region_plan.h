// Runs a region: its stages on the device, and its control ops between them.
#pragma once

#include <memory>
#include <vector>

#include "graft/runtime/stage_plan.h"

namespace graft {

class RegionPlan {
 public:
  // It reads its parameters from `inputs`, and leaves its results in `outputs`.
  // The context must outlive it.
  static absl::StatusOr<std::unique_ptr<RegionPlan>> Create(
      StageContext& context, const Graph& region, const Slots& inputs,
      const Slots& outputs);
  virtual ~RegionPlan() = default;

  // Plans now, if the region is straight. Any other plans each stage as it
  // comes to it.
  virtual absl::Status Prepare() = 0;
  // Adds the symbols that it binds to `sizes`. Work may still be queued.
  virtual absl::Status Run(SymbolValues& sizes) = 0;
};

}  // namespace graft

// Cuts attention sites out of a graph, with the values that reach them.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "graft/passes/site.h"
#include "graft/runtime/devices.h"

namespace graft {

// A graph of one Branch at fixed sizes. It keeps the views and constants that
// feed the site, so its arms see the layouts that they see in the model.
struct SiteProbe {
  Graph graph;
  // The value of the model that each input stands for.
  std::map<std::string, Value> sources;
  TensorMap inputs;  // Empty until they are captured.

  int64_t InputBytes() const;
};

absl::StatusOr<SiteProbe> CutOut(const Graph& model, const Site& site,
                                 Backend backend, const SymbolValues& sizes);

// Fills in the probes' inputs from one run of the model, with arm 0 everywhere.
absl::Status Capture(const Graph& model, const TensorMap& inputs,
                     const std::shared_ptr<Device>& device,
                     std::span<SiteProbe> probes);

}  // namespace graft

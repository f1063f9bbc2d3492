// What the programs that sweep kernel configurations have in common.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graft/bench/harness.h"
#include "graft/ir/support/status.h"

namespace graft::bench {

struct Variant {
  std::string label;
  std::vector<cuda::KernelSource> sources;
  std::function<absl::StatusOr<double>()> time;
};

struct SweepRow {
  std::string name;
  std::vector<Variant> variants;
};

// Compiles all kernels side by side, then prints a line of times for each row.
inline absl::Status PrintSweep(Harness& harness,
                               const std::vector<SweepRow>& rows) {
  std::vector<cuda::KernelSource> sources;
  for (const SweepRow& row : rows) {
    for (const Variant& variant : row.variants)
      std::ranges::copy(variant.sources, std::back_inserter(sources));
  }
  GRAFT_RETURN_IF_ERROR(harness.gpu().Load(sources).status());
  for (const auto& [name, variants] : rows) {
    if (variants.empty()) continue;
    fmt::print("{}:", name);
    for (const Variant& variant : variants) {
      const absl::StatusOr<double> time = variant.time();
      fmt::print(
          " {}={}", variant.label,
          time.ok() ? fmt::format("{:.2f}", *time) : Message(time.status()));
    }
    fmt::print("\n");
    std::fflush(stdout);
  }
  return absl::OkStatus();
}

// Runs `sweep` on the first GPU, and returns the program's exit status.
inline int RunSweep(const std::function<absl::Status(Harness&)>& sweep) {
  absl::StatusOr<Harness> harness = Harness::Open(0);
  const absl::Status status = harness.ok() ? sweep(*harness) : harness.status();
  if (!status.ok()) fmt::print(stderr, "{}\n", Message(status));
  return status.ok() ? 0 : 1;
}

}  // namespace graft::bench

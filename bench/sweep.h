// What the programs that sweep kernel configurations have in common.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "graft/bench/harness.h"
#include "graft/ir/support/status.h"

namespace graft::bench {

struct Variant {
  std::string label;
  std::vector<cuda::KernelSource> sources;
  std::function<absl::StatusOr<CallTimes>()> time;
};

struct SweepRow {
  std::string name;
  std::vector<Variant> variants;

  // Unless planning failed, or the row has that layout. `bench` times it.
  template <class Bench>
  void Add(Bench& bench, const absl::StatusOr<cuda::Launches>& launches,
           std::string_view prefix = "") {
    if (!launches.ok()) return;
    const std::string label = std::string(prefix) + launches->layout;
    if (std::ranges::count(variants, label, &Variant::label) > 0) return;
    variants.push_back({label, launches->sources,
                        [&bench, launches] { return bench.Time(*launches); }});
  }
};

// Compiles all kernels side by side, then prints a line of times for each row:
// back to back, and in brackets with an ordinary kernel between the calls.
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
      const absl::StatusOr<CallTimes> time = variant.time();
      fmt::print(" {}={}", variant.label,
                 time.ok() ? fmt::format("{:.2f}({:.2f})", time->back_to_back,
                                         time->apart)
                           : Message(time.status()));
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

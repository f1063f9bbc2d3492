// Runs each fusion of a model on its own, on the values that reach it:
// to check its arms against fp64, and to time them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graft/passes/fuse_attention.h"
#include "graft/runtime/devices.h"

namespace graft {

struct VerifyOptions {
  // Only its kernel is tried, if it names one.
  ArmRequest arm;
  // Empty means DefaultPhases(model).
  std::vector<Phase> phases;
  // These serve the last phase whose sizes they fit. Other phases get made-up
  // inputs, with any `sizes` that they allow.
  std::optional<TensorMap> inputs;
  SymbolValues sizes;
  // The other fusions to check.
  Fusions fusions = AllFusions();
};

struct ArmReport {
  std::string kernel;  // Empty for arm 0.
  double microseconds = 0;
  // Against arm 0 in fp64, at the worst of the site's results. Both are
  // infinite where only one side is NaN or infinite.
  double max_error = 0;       // max|out - ref| / max(1, max|ref|)
  double relative_error = 0;  // |out - ref| / |ref|
  // Both errors are within the tolerance, or within twice those of arm 0, or
  // the result is within the tolerance of arm 0's. Arm 0 always passes. A
  // kernel does not if every fp64 result is NaN, as nothing was compared.
  bool passed = true;
};

struct SiteReport {
  int site = 0;
  std::string node;
  std::string description;
  Decision decision;            // Why there are no arms, if there are none.
  std::vector<ArmReport> arms;  // Arm 0, then each kernel that admits the site.
  double tolerance = 0;
  double nan_share = 0;  // Of the fp64 results: that much was not compared.
  std::string kind;      // As in its Remark.

  bool passed() const;  // Every arm did.
};

struct PhaseReport {
  std::string phase;
  SymbolValues sizes;
  bool made_up = false;
  std::vector<SiteReport> sites;  // Of attention.
  // The other fusions of the phase, numbered in their own order.
  std::vector<SiteReport> fusions;
};

// Leaves out the sites whose policy is kDecomposed and, if there are inputs,
// the phases that they do not serve. A site that fails its check is no error.
absl::StatusOr<std::vector<PhaseReport>> VerifySites(
    const Graph& model, const std::shared_ptr<Device>& device,
    const VerifyOptions& options = {});

// As docs/command-line.md describes it. Bytes that are not UTF-8 are replaced.
std::string ToJson(const std::vector<PhaseReport>& phases,
                   const DeviceInfo& device);

// For ArmRequest::measurements: times the sites whose policy is kMeasured, in
// every phase. Made-up inputs have a batch of 1 and lengths of 512.
absl::StatusOr<std::vector<Measurement>> MeasureSites(
    const Graph& model, const std::shared_ptr<Device>& device,
    const VerifyOptions& options);

}  // namespace graft

// Puts ONNX's standard Attention op into an ONNX file.
#pragma once

#include <filesystem>

#include "graft/passes/arm_request.h"
#include "graft/passes/decision.h"

namespace graft {

struct SpliceRemark {
  std::string node;
  std::string description;  // Empty for a near miss.
  Decision decision;        // It admits a site that was spliced.
  bool was_fused = false;   // The file had one op for it already.
  bool capped = false;      // It has a softcap.

  bool fused() const { return was_fused || decision.admitted(); }
};

struct SpliceReport {
  std::vector<SpliceRemark> sites;
  int64_t opset_before = 0;
  int64_t opset = 0;

  // As docs/onnxruntime.md describes it.
  std::string ToJson() const;
};

// Writes `model` to `output` with an Attention op for each site where that can
// say the same, but for those whose arm is to be the decomposed one.
absl::StatusOr<SpliceReport> SpliceAttention(
    const std::filesystem::path& model, const std::filesystem::path& output,
    const ArmRequest& arm = {});

}  // namespace graft

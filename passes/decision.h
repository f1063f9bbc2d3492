// What the passes decided, and why.
#pragma once

#include <array>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "graft/ir/enum_names.h"

namespace graft {

enum class Reason : uint8_t {
  kAdmitted,
  // The graph is not attention that arm 1 can express.
  kNoContraction,
  kScoreFunction,
  kSoftmaxAxis,
  kNormalisation,
  kLayout,
  kIntermediateEscapes,
  // Nothing to run it on.
  kNotRequested,
  kNoDevice,
  kNoKernel,
  // Outside a kernel's envelope, in the order the gate checks.
  kArchitecture,
  kDType,
  kQueryLength,
  kKeyLength,
  kHeadDim,
  kFeature,
  // Outside the envelope of a projection.
  kRows,
  kWeights,
};

constexpr auto EnumNames(Reason) {
  return std::array{"admitted",
                    "no_contraction",
                    "score_function",
                    "softmax_axis",
                    "normalisation",
                    "layout",
                    "intermediate_escapes",
                    "not_requested",
                    "no_device",
                    "no_kernel",
                    "architecture",
                    "dtype",
                    "query_length",
                    "key_length",
                    "head_dim",
                    "feature",
                    "rows",
                    "weights"};
}

// Declining is an ordinary result. Code reads `reason`; people read the rest.
struct Decision {
  Reason reason = Reason::kAdmitted;
  std::string text;
  std::string remedy;
  std::string node;  // Where recognition stopped, if it did.

  bool admitted() const { return reason == Reason::kAdmitted; }
  std::string ToString() const;
};

struct PhaseOutcome {
  std::string phase;
  Decision decision;
  std::string kernel;  // The one that admits the site.
  int arm = 0;         // The one selected.
  // Estimates at typical sizes of the phase.
  std::optional<double> decomposed_us;
  std::optional<double> fused_us;
  bool measured = false;  // Those are measurements instead.
};

// One candidate site.
struct Remark {
  std::string node;  // As the printed graph names it.
  // "softmax" or "linear"; for other fusions, a Fused::Kind or a Fusion.
  std::string kind = "softmax";
  std::string description;  // Types, sizes and features, if it was recognised.
  std::vector<PhaseOutcome> phases;

  // Arm 1 was emitted and is admitted in every phase.
  bool fused() const {
    for (const PhaseOutcome& outcome : phases) {
      if (!outcome.decision.admitted()) return false;
    }
    return !phases.empty();
  }

  // A line for the site, then one for each phase.
  std::string ToString() const;
};

std::ostream& operator<<(std::ostream& out, const Decision& decision);
std::ostream& operator<<(std::ostream& out, const Remark& remark);

}  // namespace graft

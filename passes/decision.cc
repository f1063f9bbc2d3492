#include "graft/passes/decision.h"

#include <ostream>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {

std::string Decision::ToString() const {
  std::string line = text.empty() ? std::string(Name(reason)) : text;
  if (!node.empty()) line += "; stopped at %" + QuoteIfNeeded(node);
  return remedy.empty() ? line : line + "; remedy: " + remedy;
}

std::string Remark::ToString() const {
  std::string lines = fmt::format("%{}: {}", QuoteIfNeeded(node), kind);
  if (!description.empty()) lines += ", " + description;
  for (const PhaseOutcome& outcome : phases) {
    const std::string choice = !outcome.decision.admitted() ? "no arm 1"
                               : outcome.arm == 0           ? "arm 0"
                                                            : outcome.kernel;
    lines += fmt::format("\n  {}: {}: {}", outcome.phase, choice,
                         outcome.decision.ToString());
  }
  return lines;
}

std::ostream& operator<<(std::ostream& out, const Decision& decision) {
  return out << decision.ToString();
}

std::ostream& operator<<(std::ostream& out, const Remark& remark) {
  return out << remark.ToString();
}

}  // namespace graft

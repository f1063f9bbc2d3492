// Turns a formula into a score program and its side tensors.
#pragma once

#include <optional>
#include <vector>

#include "graft/passes/recognition/arm_writer.h"

namespace graft::recognition {

struct CompiledScores {
  ScoreProgram program;
  std::vector<Value> sides;
};

// `lead` is the op's position of query 0, if it is a size. Nothing if the work
// on the score does not fit a program; `culprit` is then the term at fault.
std::optional<CompiledScores> CompileScores(Probe& probe, ArmWriter& writer,
                                            Expr scores,
                                            const std::optional<Dim>& lead,
                                            Expr& culprit);

}  // namespace graft::recognition

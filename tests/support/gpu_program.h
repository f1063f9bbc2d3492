// A graph's program and kernels for a GPU that need not be there.
#pragma once

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/launchers.h"
#include "graft/runtime/plan.h"
#include "graft/tests/support/testing.h"

namespace graft::test {

// The program for a GPU of this architecture.
inline Program ProgramFor(Graph graph, int sm, const std::string& kernel = "",
                          const Fusions& fusions = {}) {
  const Phase phase{kRunPhase, {{"rows", {2, 9}}}};
  const Pipeline pipeline =
      PipelineFor(TypicalGpu(sm), {.arm = {ArmPolicy::kFused, kernel},
                                   .phases = {phase},
                                   .fusions = fusions});
  Must(pipeline.Optimise(graph));
  const Specialised planned = Must(pipeline.Specialise(graph, phase));
  graph = planned.graph;
  LoweringOptions layout{.weights_by_column = planned.weights_by_column};
  layout.inputs.resize(graph.body.parameters().size(), {0});
  layout.outputs.resize(graph.body.results.size(), {1});
  return Must(Lower(graph, layout));
}

inline std::vector<cuda::KernelSource> SourcesFor(
    const Graph& graph, int sm, const std::string& kernel = "",
    const Fusions& fusions = {}) {
  const Program program = ProgramFor(graph, sm, kernel, fusions);
  std::vector<cuda::KernelSource> sources;
  for (const Instruction& instruction : program.instructions) {
    const cuda::Launcher launcher =
        Must(cuda::MakeLauncher(instruction, program, TypicalGpu(sm)));
    sources.insert(sources.end(), launcher.sources.begin(),
                   launcher.sources.end());
  }
  return sources;
}

}  // namespace graft::test

// Builds a step's graph along with the places of its inputs and outputs.
#pragma once

#include "graft/backends/calls/sample_rules.h"
#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/decode/step_graph.h"

namespace graft {

class PlacingBuilder : public Builder {
 public:
  explicit PlacingBuilder(StepGraph& step) : step_(step) {}

  Value PlacedInput(const std::string& name, const Type& type,
                    const Placement& placement) {
    step_.layout.inputs.push_back(placement);
    return Input(name, type);
  }

  // All of a buffer.
  Value WholeInput(const std::string& name, int buffer) {
    return PlacedInput(name, step_.buffers[buffer], {buffer});
  }

  void PlacedOutput(const std::string& name, Value value,
                    const Placement& placement) {
    step_.layout.outputs.push_back(placement);
    outputs_.emplace_back(name, value);
  }

  // A member of each row's Settings.
  Value Setting(const std::string& name, DType dtype, size_t byte_offset) {
    const auto elements = [&](size_t bytes) {
      return static_cast<int64_t>(bytes) / SizeOf(dtype);
    };
    return PlacedInput(name, {dtype, {step_.batch()}},
                       {StepGraph::kSettings,
                        elements(byte_offset),
                        {elements(sizeof(sampling::Settings))}});
  }

  // Copies the step's graph, and returns its results.
  std::vector<Value> Resume() {
    const Graph& graph = step_.graph;
    std::vector<Value> inputs;
    for (const Value parameter : graph.body.parameters()) {
      inputs.push_back(
          Input(graph.body.node(parameter).name, graph.body.type(parameter)));
    }
    std::vector<Value> results = Inline(graph.body, inputs);
    for (size_t i = 0; i < results.size(); ++i)
      outputs_.emplace_back(graph.result_names[i], results[i]);
    return results;
  }

  absl::Status FinishStep(SymbolRanges symbols) {
    GRAFT_ASSIGN_OR_RETURN(step_.graph, Finish(outputs_, std::move(symbols)));
    return absl::OkStatus();
  }

 private:
  StepGraph& step_;
  std::vector<std::pair<std::string, Value>> outputs_;
};

}  // namespace graft

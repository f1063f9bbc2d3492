// Runs the pass on a graph with one candidate, and arm 1 against arm 0.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graft/passes/site.h"
#include "graft/tests/passes/fixtures.h"

namespace graft::test {

using Numbers = std::vector<double>;
using Given = std::map<std::string, Numbers>;

inline FuseOptions WithAnyKernels() {
  KernelEnvelope linear = AnyKernel();
  linear.name = "any_linear";
  linear.kind = AttentionKind::kLinear;
  KernelEnvelope recurrent = AnyKernel();
  recurrent.name = "any_recurrent";
  recurrent.kind = AttentionKind::kRecurrent;
  return With({AnyKernel(), linear, recurrent});
}

// Of the graph's first Branch.
inline const Region& FusedArm(const Graph& graph) {
  return std::ranges::find_if(graph.body.nodes, &Node::Is<Branch>)->regions[1];
}

// Whether doubling the symbol at most doubles each tensor that `arm` uses.
inline testing::AssertionResult GrowsLinearly(const Region& arm,
                                              const std::string& symbol) {
  const std::vector<std::vector<int>> users = FindUsers(arm);
  for (size_t id = 0; id < users.size(); ++id) {
    const Dim count = ElementCount(arm.nodes[id].types[0].shape);
    const auto at = [&](int64_t size) {
      SymbolValues sizes;
      for (const std::string& name : count.Symbols())
        sizes[name] = name == symbol ? size : 1;
      return *count.Evaluate(sizes);
    };
    if (!users[id].empty() && at(2000) > 3 * at(1000))
      return testing::AssertionFailure() << arm.nodes[id].ToString() << " is "
                                         << arm.nodes[id].types[0].ToString();
  }
  return testing::AssertionSuccess();
}

struct Outcome {
  Decision decision;
  std::string kind;
  std::string description;
  Numbers output;              // The first one, through arm 1 if there is one.
  Attention op;                // That of arm 1, if it has one.
  bool linear_memory = false;  // In the symbol n.

  // What the description lists after the sizes.
  std::string features() const {
    const size_t end = description.rfind("), ");
    return end == std::string::npos ? "" : description.substr(end + 3);
  }
};

// Inputs that are not given are random, and every symbol is 3.
inline Outcome Recognise(const std::string& text, const Given& given = {}) {
  const Graph original = ParseGraph(text);
  Graph graph = original;
  const std::vector<Remark> remarks =
      Must(FuseAttention(graph, WithAnyKernels()));
  EXPECT_EQ(remarks.size(), 1) << text;
  const Remark& remark = remarks.at(0);
  Outcome outcome{remark.phases.at(0).decision, remark.kind,
                  remark.description};
  EXPECT_EQ(CountBranches(graph), remark.fused() ? 1 : 0);
  if (remark.fused()) {
    if (const auto* op = FindAttention(FusedArm(graph))->As<Attention>())
      outcome.op = *op;
    outcome.linear_memory = GrowsLinearly(FusedArm(graph), "n");
  } else {
    EXPECT_EQ(Print(graph), Print(original));
  }
  const SymbolValues sizes = {{"b", 3}, {"n", 3}, {"t", 3}};
  TensorMap inputs = Random(1).InputsFor(graph, sizes);
  for (const auto& [name, values] : given) {
    Tensor& tensor = inputs.at(name);
    tensor = Tensor::FromDoubles(tensor.dtype(), tensor.shape(), values);
  }
  EXPECT_TRUE(ArmsAgree(original, graph, inputs, sizes));
  outcome.output = Expected(WithArmsSwapped(graph), inputs, sizes)[0].values;
  return outcome;
}

// The same, for a site that must be fused.
inline Outcome Fused(const std::string& text, const Given& given = {}) {
  Outcome outcome = Recognise(text, given);
  EXPECT_TRUE(outcome.decision.admitted())
      << outcome.decision.node << ": " << outcome.decision.text << "\n"
      << text;
  return outcome;
}

// Inputs are rounded to f32.
inline auto Gives(const Numbers& values) {
  return testing::Field(
      &Outcome::output,
      testing::Pointwise(testing::NanSensitiveDoubleNear(1e-6), values));
}

inline void ExpectMiss(const std::string& text, Reason reason,
                       const std::string& node) {
  const Decision decision = Recognise(text).decision;
  EXPECT_EQ(decision.reason, reason) << decision.text << "\n" << text;
  EXPECT_EQ(decision.node, node) << decision.text << "\n" << text;
  EXPECT_NE(decision.remedy, "");
}

inline void PrintTo(const Outcome& outcome, std::ostream* out) {
  *out << outcome.description << " " << testing::PrintToString(outcome.output);
}

}  // namespace graft::test

// Runs a test with each instruction set that the CPU kernels are built for.
#pragma once

#include <absl/strings/str_replace.h>
#include <hwy/targets.h>

#include "graft/backends/cpu/vector/vector.h"
#include "graft/runtime/session.h"
#include "graft/tests/support/attention_case.h"

namespace graft::test {

// The parameter is a set of Highway's targets.
class InstructionSetTest : public testing::TestWithParam<int64_t> {
 public:
  // Takes away the best target that is left, and keeps each set that makes the
  // kernels choose anew.
  static std::vector<int64_t> Sets() {
    std::vector<int64_t> sets;
    std::set<std::string> seen;
    for (int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
      if (seen.insert(NameOf(left)).second) sets.push_back(left);
    }
    return sets;
  }

  static std::string NameOf(int64_t set) {
    hwy::SetSupportedTargetsForTest(set);
    const std::string name = cpu::InstructionSet();
    hwy::SetSupportedTargetsForTest(0);
    return absl::StrReplaceAll(name, {{"-", ""}});
  }

 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  static TensorMap RunFused(const Graph& graph, const TensorMap& inputs) {
    Session session = Must(Session::CreateFor(
        graph, inputs, Must(OpenDevice("cpu")), ArmPolicy::kFused));
    EXPECT_EQ(session.fused_sites(), 1);
    // A first run on NaN leaves the outputs and all scratch poisoned.
    TensorMap poisoned = inputs;
    for (auto& [name, tensor] : poisoned) {
      if (IsFloat(tensor.dtype()))
        tensor = Tensor::FromDoubles(tensor.dtype(), tensor.shape(), {kNan});
    }
    Must(session.Run(poisoned));
    return Must(session.Run(inputs));
  }

  static testing::AssertionResult Matches(const AttentionCase& c) {
    testing::AssertionResult near =
        Near(RunFused(c.ToGraph(), c.Inputs()).at("out"), c.Expected(),
             reference::Tolerance(c.operands[0].dtype()));
    return near ? near : near << "\n" << c.ToString();
  }
};

}  // namespace graft::test

#define GRAFT_ON_EVERY_INSTRUCTION_SET(suite)                               \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(suite::Sets()),       \
                           [](const testing::TestParamInfo<int64_t>& set) { \
                             return suite::NameOf(set.param);               \
                           })

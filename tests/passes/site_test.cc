// Sites with several roots.
#include "graft/passes/site.h"

#include "graft/ir/text.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

// Nodes 1 and 3 are the roots, and both arms are the same.
absl::StatusOr<Graph> BranchAtBothRoots(const Graph& graph) {
  const Region& body = graph.body;
  ArmBuilder arm(body);
  const Value first = arm.Add(body.nodes[1].op, {arm.Capture({0})});
  const Value other = body.nodes[3].operands[1];
  const Value second = arm.Add(body.nodes[3].op, {first, arm.Capture(other)});
  GRAFT_ASSIGN_OR_RETURN(
      const Site site,
      MakeSite(body, FindUsers(body), {{1}, {3}}, {}, arm, {first, second}));
  return EmitBranches(graph, {{site, {}}});
}

TEST(SiteTest, AReaderOfTheFirstRootMovesBehindTheBranch) {
  const Graph graph = ParseGraph(R"(graph(%x: f32[4]) {
    %state = exp(%x)  %reader = neg(%state)  %out = add(%state, %x)
    return %reader, %out })");
  const Graph emitted = Must(BranchAtBothRoots(graph));
  ASSERT_EQ(emitted.body.nodes.size(), 3);
  EXPECT_EQ(emitted.body.nodes[1].types.size(), 2);
  const TensorMap inputs = Random(1).InputsFor(graph);
  for (const int i : {0, 1})
    EXPECT_EQ(Expected(emitted, inputs)[i].values,
              Expected(graph, inputs)[i].values);
}

TEST(SiteTest, ASiteThatNeedsItsOwnResultIsRefused) {
  EXPECT_ERROR(BranchAtBothRoots(ParseGraph(R"(graph(%x: f32[4]) {
    %state = exp(%x)  %reader = neg(%state)  %out = add(%state, %reader)
    return %out })")),
               "would need its own result");
}

}  // namespace
}  // namespace graft::test

// One token of a recurrence is found by its meaning.
#include "graft/tests/passes/recognised.h"

namespace graft::test {
namespace {

// The body makes %next [b,2,4,3] and %o. A name that ends in c is a column,
// and one that ends in r a row.
std::string Token(const std::string& body) {
  Graph graph = ParseGraph(R"(
    graph(%s: f32[b,2,4,3], %q: f32[b,2,4], %k: f32[b,2,4], %v: f32[b,2,3],
          %g: f32[b,2,1,1], %h: f32[b,2,4,1], %beta: f32[b,2,1,1]) {
      %qc = reshape(%q) {shape=[b,2,4,1]} %qr = reshape(%q) {shape=[b,2,1,4]}
      %kc = reshape(%k) {shape=[b,2,4,1]} %kr = reshape(%k) {shape=[b,2,1,4]}
      %vr = reshape(%v) {shape=[b,2,1,3]} %vc = reshape(%v) {shape=[b,2,3,1]}
      %by_head = exp(%g) %by_channel = exp(%h))" +
                           body + " return %o, %next }");
  graph.body = RemoveDeadNodes(std::move(graph.body));
  return Print(graph);
}

constexpr const char* kBySums = R"(
    %d = mul(%s, %by_head)
    %kd = mul(%d, %kc) %held = reduce(%kd) {kind=sum, axis=2}
    %error = sub(%vr, %held) %u = mul(%error, %beta)
    %write = mul(%kc, %u) %next = add(%d, %write)
    %qs = mul(%next, %qc) %o = reduce(%qs) {kind=sum, axis=2})";

TEST(RecurrenceTest, EachRuleInSeveralSpellings) {
  for (const auto& [body, features] : std::vector<std::array<std::string, 2>>{
           {kBySums, "state, decay, delta"},
           {Replaced(kBySums, "%by_head", "%by_channel"),
            "state, channel_decay, delta"},
           {Replaced(kBySums, "mul(%s, %by_head)", "cast(%s) {to=f32}"),
            "state, delta"},
           {R"(%d = mul(%by_head, %s) %held = matmul(%kr, %d)
               %bk = mul(%beta, %kc) %lost = matmul(%bk, %held)
               %bv = mul(%vr, %beta) %won = matmul(%kc, %bv)
               %kept = sub(%d, %lost) %next = add(%won, %kept)
               %o = matmul(%qr, %next))",
            "state, decay, delta"},
           {R"(%i = iota() {length=4} %j = reshape(%i) {shape=[4,1]}
               %same = eq(%i, %j) %eye = cast(%same) {to=f32}
               %kk = matmul(%kc, %kr) %bkk = mul(%kk, %beta)
               %house = sub(%eye, %bkk) %a = mul(%house, %by_head)
               %moved = matmul(%a, %s) %kv = matmul(%kc, %vr)
               %won = mul(%beta, %kv) %next = add(%moved, %won)
               %o = matmul(%qr, %next))",
            "state, decay, delta"},
           {R"(%gate = sigmoid(%h) %d = mul(%gate, %s) %kv = mul(%kc, %vr)
               %next = add(%kv, %d) %o = matmul(%qr, %next))",
            "state, channel_decay"},
           // Mamba2, whose state lies the other way round.
           {R"(%t = transpose(%s) {order=[0,1,3,2]} %d = mul(%t, %by_head)
               %bk = mul(%beta, %kr) %vk = mul(%bk, %vc) %new = add(%d, %vk)
               %next = transpose(%new) {order=[0,1,3,2]}
               %o = matmul(%new, %qc))",
            "state, decay"},
           {R"(%kv = matmul(%kc, %vr) %next = add(%s, %kv)
               %o = matmul(%qr, %next))",
            "state"}}) {
    const Outcome outcome = Fused(Token(body));
    EXPECT_EQ(outcome.features(), "value_dim, " + features) << body;
  }
}

TEST(RecurrenceTest, ANearMissSaysWhy) {
  for (const auto& [from, to] : {std::pair("mul(%s, %by_head)", "mul(%s, %g)"),
                                 {"mul(%d, %kc)", "mul(%s, %kc)"},
                                 {"mul(%d, %kc)", "mul(%d, %qc)"}})
    ExpectMiss(Token(Replaced(kBySums, from, to)), Reason::kScoreFunction,
               "next");
}

TEST(RecurrenceTest, AStateThatIsNotLinearIsNoSite) {
  Graph graph = ParseGraph(
      Token(Replaced(kBySums, "%u = mul(%error, %beta)", "%u = tanh(%error)")));
  Must(FuseAttention(graph, WithAnyKernels()));
  EXPECT_EQ(CountBranches(graph), 0);
}

}  // namespace
}  // namespace graft::test

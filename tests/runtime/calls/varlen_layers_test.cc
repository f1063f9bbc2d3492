// Packed ops of one graph on the same indices, which a GPU checks only once.
#include "graft/ir/builder.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

constexpr int kLayers = 3;

// Each layer has a copy of the query of its own.
Graph InLayers(const Graph& one) {
  Builder b;
  std::vector<Value> inputs;
  for (const Value input : one.body.parameters())
    inputs.push_back(b.Input(one.body.node(input).name, one.body.type(input)));
  std::vector<std::pair<std::string, Value>> outputs;
  for (int layer = 0; layer < kLayers; ++layer) {
    inputs[0] = b.Apply(Fn::kNeg, {inputs[0]});
    const std::vector<Value> results = b.Inline(one.body, inputs);
    outputs.emplace_back(std::to_string(layer), results[0]);
    if (layer > 0) continue;
    outputs.emplace_back("keys", results[1]);
    outputs.emplace_back("values", results[2]);
  }
  return Must(b.Finish(outputs));
}

class VarlenLayersTest : public DeviceTest {
 protected:
  // Long enough to be split, on pages of 16.
  static VarlenCase Paged(Random& random, int64_t queries) {
    using enum VarlenInput;
    constexpr int64_t kPages = 80;
    VarlenCase c{random.Values(DType::kBF16, {queries + 2, 4, 32})};
    c.SetLengths({{1, 1270}, {queries, 900}, {1, 3}});
    c.options.max_seqlen_q = queries;
    c.inputs[kKey] = random.Values(DType::kBF16, {queries + 2, 1, 32});
    c.inputs[kValue] = random.Values(DType::kBF16, {queries + 2, 1, 32});
    for (const VarlenInput pool : {kPastKey, kPastValue})
      c.inputs[pool] = random.Values(DType::kBF16, {3 * kPages, 16, 1, 32});
    Tensor& table = c.inputs[kKvcacheStart] = Tensor(DType::kI32, {3, kPages});
    for (int64_t i = 0; i < table.size(); ++i)
      table.SetDouble(i, static_cast<double>(i * 7 % table.size()));
    return c;
  }
};

TEST_P(VarlenLayersTest, EachLayerIsRightAndABadIndexStopsAll) {
  Random random(1);
  for (const int64_t queries : {1, 3, 20}) {
    const VarlenCase c = Paged(random, queries);
    const Graph graph = InLayers(c.ToGraph());
    VarlenCase bad = c;
    bad.inputs[VarlenInput::kKvcacheStart] = Tensor(DType::kI32, {3, 80});
    bad.inputs[VarlenInput::kKvcacheStart].SetDouble(0, 1e9);
    Session session = Must(
        Session::CreateFor(graph, c.Inputs(), device(), ArmPolicy::kFused));
    EXPECT_EQ(std::ranges::count(session.fusions(), "append", &Remark::kind),
              queries == 1 ? kLayers : 0);
    EXPECT_ERROR(session.Run(bad.Inputs()), "kvcache_start names block");
    const std::vector<reference::Array> expected = Expected(graph, c.Inputs());
    for (int run = 0; run < 2; ++run) {
      const TensorMap outputs = Must(session.Run(c.Inputs()));
      for (size_t i = 0; i < expected.size(); ++i)
        EXPECT_TRUE(
            Near(outputs.at(graph.result_names[i]), expected[i], 2.5e-2));
    }
  }
}

GRAFT_ON_BOTH_BACKENDS(VarlenLayersTest);

}  // namespace
}  // namespace graft::test

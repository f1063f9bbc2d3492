// What a session does with inputs that do not fit.
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

constexpr const char* kLookup = R"(
  graph(%table: f32[rows,2], %index: i32[n], %gain: f32[n,1]) {
    %picked = gather(%table, %index)
    %y = mul(%picked, %gain)
    return %y
  })";

class SessionTest : public DeviceTest {
 protected:
  Session Start() const {
    return Must(Session::Create(ParseGraph(kLookup), device(),
                                {.bounds = {{"rows", {1, 8}}, {"n", {0, 4}}}}));
  }

  static TensorMap Inputs(const TensorMap& changed = {}) {
    TensorMap inputs = changed;
    inputs.insert(
        {{"table",
          Tensor::FromDoubles(DType::kF32, {3, 2}, {1, 2, 3, 4, 5, 6})},
         {"index", Tensor::FromInts(DType::kI32, {2}, {2, 0})},
         {"gain", Tensor::FromDoubles(DType::kF32, {2, 1}, {1, 10})}});
    return inputs;
  }

  static Tensor Answer() {
    return Tensor::FromDoubles(DType::kF32, {2, 2}, {5, 6, 10, 20});
  }
};

TEST_P(SessionTest, BadInputIsNamedAndTheSessionGoesOn) {
  Session session = Start();
  const std::vector<std::tuple<std::string, Tensor, std::string>> cases = {
      {"gain", Tensor(DType::kF32, {3, 1}),
       "input \"gain\" has shape [3,1], but the model takes [n,1], here [2,1]"},
      {"table", Tensor(DType::kF32, {6}),
       "input \"table\" has shape [6], but the model takes [rows,2]"},
      {"table", Tensor(DType::kF32, {9, 2}), "rows must be in 1..8"},
      {"table", Tensor(DType::kF64, {3, 2}),
       "input \"table\": is f64, but the model takes f32"},
      {"index", Tensor(DType::kF32, {2}), "is f32, but the model takes i32"},
      {"index", Tensor::FromInts(DType::kI64, {2}, {0, int64_t{1} << 32}),
       "input \"index\": is i64, but the model takes i32"},
      {"index", Tensor::FromInts(DType::kI32, {2}, {0, 3}),
       "%picked = gather: index 3 is outside an axis of 3 entries"},
      {"index", Tensor::FromInts(DType::kI32, {2}, {-1, 0}),
       "index -1 is outside"},
  };
  for (const auto& [name, tensor, message] : cases) {
    EXPECT_ERROR(session.Run(Inputs({{name, tensor}})), message);
    EXPECT_EQ(Must(session.Run(Inputs())).at("y"), Answer());
  }
  EXPECT_ERROR(session.Run({{"index", Tensor()}}),
               "missing inputs: \"table\", \"gain\"");
}

TEST_P(SessionTest, TakesOtherIntegerTypesAndIgnoresOtherNames) {
  EXPECT_EQ(Must(Start().Run(Inputs(
                     {{"index", Tensor::FromInts(DType::kI64, {2}, {2, 0})},
                      {"spare", Tensor()}})))
                .at("y"),
            Answer());
}

TEST_P(SessionTest, RunsAtAnySizeWithinItsBounds) {
  Session session = Start();
  const Graph graph = ParseGraph(kLookup);
  for (const int64_t n : {4, 0, 1}) {
    const SymbolValues sizes = {{"rows", 8}, {"n", n}};
    TensorMap inputs = Random(n).InputsFor(graph, sizes);
    inputs["index"] = Tensor::FromInts(DType::kI32, {n}, {7});
    EXPECT_TRUE(Near(Must(session.Run(inputs)).at("y"),
                     Expected(graph, inputs, sizes)[0], 1e-7));
  }
}

TEST_P(SessionTest, MemoryThatRunsOutIsAnErrorThatLosesNothing) {
  Session session = Start();
  // Within the limit for a buffer, and above any device's memory.
  const absl::StatusOr<Session> large = Session::Create(
      ParseGraph("graph(%x: f32[1]) { %a = broadcast(%x) "
                 "{shape=[500000,1000000]} %b = cumsum(%a) {axis=1} "
                 "%y = reduce(%b) {kind=max, axis=0} return %y }"),
      device());
  EXPECT_TRUE(absl::IsResourceExhausted(large.status())) << large.status();
  EXPECT_ERROR(large, "intermediate results: cannot allocate");
  EXPECT_EQ(Must(session.Run(Inputs())).at("y"), Answer());
  EXPECT_EQ(Must(Start().Run(Inputs())).at("y"), Answer());
}

TEST_P(SessionTest, MemoryOfTheCallersOwn) {
  const std::array<int32_t, 2> given = {7, 9};
  std::array<int32_t, 3> taken = {1, 1, 1};
  const Buffer buffer = Must(Allocate(*device(), sizeof(taken)));
  ASSERT_OK(CopyToDevice(*device(), buffer.get(), &given, sizeof(given)));
  ASSERT_OK(CopyToHost(*device(), &taken, buffer.get(), sizeof(taken)));
  EXPECT_THAT(taken, testing::ElementsAre(7, 9, 0));
  EXPECT_ERROR(Allocate(*device(), -1), "negative");
}

TEST_P(SessionTest, BoundsMustBeUsable) {
  const Graph square = ParseGraph(
      "symbol n in [2, 1000000000] graph(%x: f32[n,n]) { return %x }");
  EXPECT_ERROR(Session::Create(square, device()),
               "f32[n,n] is too large to plan for; bound its sizes");
  EXPECT_ERROR(Session::Create(square, device(), {.bounds = {{"n", {5, 4}}}}),
               "the bounds 5..4 of n leave none of the model's 2..1000000000");
  EXPECT_ERROR(Session::Create(square, device(), {.bounds = {{"n", {0, 1}}}}),
               "the bounds 0..1 of n");
}

TEST_P(SessionTest, SizeThatNoInputGivesIsAnError) {
  for (const char* text :
       {"symbol n in [0, 4] graph(%x: f32[2]) { %y = iota() {length=n} return "
        "%y }",
        "symbol n in [0, 4] graph(%x: f32[2*n]) { return %x }"}) {
    Session session = Must(Session::Create(ParseGraph(text), device()));
    EXPECT_ERROR(session.Run({{"x", Tensor(DType::kF32, {2})}}),
                 "no input gives the size n");
  }
}

TEST_P(SessionTest, SizeThatTheGraphFixesNeedsNoInput) {
  const Graph graph = ParseGraph(
      "symbol n in [3, 3] graph() { %y = iota() {length=n} return %y }");
  EXPECT_EQ(Run(graph, {}).at("y"),
            Tensor::FromInts(DType::kI64, {3}, {0, 1, 2}));
}

GRAFT_ON_BOTH_BACKENDS(SessionTest);

TEST(DevicesTest, UnknownNameListsTheKnownOnes) {
  for (const char* name : {"", "gpu", "cuda:", "cuda:0x"})
    EXPECT_ERROR(OpenDevice(name), "is not auto, cpu, cuda or cuda:N");
  EXPECT_ERROR(OpenDevice("cuda:4096"), "device cuda:4096: ");
}

}  // namespace
}  // namespace graft::test

// Whatever is recognised must compute what the graph does, so each test runs
// arm 1 against arm 0 in the fp64 reference.
#include <cmath>
#include <numeric>

#include "graft/ir/builder.h"
#include "graft/tests/passes/fixtures.h"

namespace graft::test {
namespace {

using Numbers = std::vector<double>;
using Given = std::map<std::string, Numbers>;

struct Outcome {
  Decision decision;
  std::string description;
  Numbers output;  // The first one, through arm 1 if there is one.
};

// Runs the pass on a graph with one candidate. Inputs that are not given are
// random, and every symbol is 3.
Outcome Recognise(const Graph& original, const Given& given = {}) {
  Graph graph = original;
  const std::vector<Remark> remarks =
      Must(FuseAttention(graph, With({AnyKernel()})));
  EXPECT_EQ(remarks.size(), 1);
  const Decision& decision = remarks.at(0).phases.at(0).decision;
  EXPECT_EQ(CountBranches(graph), decision.admitted() ? 1 : 0);
  if (!decision.admitted()) {
    EXPECT_EQ(Print(graph), Print(original));
  }
  const SymbolValues sizes = {{"b", 3}, {"n", 3}, {"t", 3}};
  TensorMap inputs = Random(1).InputsFor(graph, sizes);
  for (const auto& [name, values] : given) {
    Tensor& tensor = inputs.at(name);
    tensor = Tensor::FromDoubles(tensor.dtype(), tensor.shape(), values);
  }
  EXPECT_TRUE(ArmsAgree(original, graph, inputs, sizes));
  return {decision, remarks[0].description,
          Expected(WithArmsSwapped(graph), inputs, sizes)[0].values};
}

Outcome Recognise(const std::string& text, const Given& given = {}) {
  return Recognise(ParseGraph(text), given);
}

// The values that a fused site gives.
Numbers Fused(const std::string& text, const Given& given = {}) {
  Outcome outcome = Recognise(text, given);
  EXPECT_TRUE(outcome.decision.admitted()) << outcome.decision.text << "\n"
                                           << text;
  return std::move(outcome.output);
}

// Inputs are rounded to f32.
auto Is(const Numbers& values) {
  return testing::Pointwise(testing::NanSensitiveDoubleNear(1e-6), values);
}

// Two queries. `chain` makes %s of %dots; `weights` makes %w of %p.
std::string Simple(int keys, const std::string& chain,
                   const std::string& weights = "%w = cast(%p) {to=f32}") {
  return fmt::format(R"(
    graph(%q: f32[2,64], %k: f32[{0},64], %v: f32[{0},1], %bias: f32[2,{0}],
          %keep: bool[{0}], %more: bool[2,1], %factor: f32[]) {{
      %zero = constant() {{value=f32[] [0]}}
      %two = constant() {{value=f32[] [2]}}
      %hide = constant() {{value=f32[] [-inf]}}
      %kt = transpose(%k) {{order=[1,0]}}
      %dots = matmul(%q, %kt)
      {1}
      %p = softmax(%s) {{axis=1}}
      {2}
      %o = matmul(%w, %v)
      return %o
    }})",
                     keys, chain, weights);
}

constexpr const char* kPlain = "%s = cast(%dots) {to=f32}";
constexpr const char* kMasked = "%s = select(%keep, %dots, %hide)";

TEST(RecognitionTest, SoftmaxOverQueriesIsNotAttention) {
  const std::string text = Replaced(Simple(3, kPlain), "axis=1", "axis=0");
  const Outcome outcome = Recognise(text, {{"q", {0}}, {"v", {1, 2, 3}}});
  EXPECT_EQ(outcome.decision.reason, Reason::kSoftmaxAxis);
  EXPECT_EQ(outcome.decision.node, "p");
  EXPECT_THAT(outcome.output, Is({3, 3}));
  EXPECT_EQ(Recognise(Replaced(Simple(2, kPlain), "axis=1", "axis=0"))
                .decision.reason,
            Reason::kSoftmaxAxis);
}

TEST(RecognitionTest, ScaleIsTheGraphsOwn) {
  Numbers keys(128);
  keys[64] = std::log(3);
  const Given given = {{"q", {1}}, {"k", keys}, {"v", {0, 4}}, {"factor", {1}}};
  EXPECT_THAT(Fused(Simple(2, kPlain), given), Is({3, 3}));
  EXPECT_THAT(Recognise(Simple(2, "%s = mul(%dots, %factor)"), given).output,
              Is({3, 3}));
}

TEST(RecognitionTest, AxesComeFromPermutationsNotFromSizes) {
  std::array order = {0, 1, 2, 3};
  do {
    Fused(fmt::format(R"(
      graph(%q: f32[3,3,3,3], %k: f32[3,3,3,3], %v: f32[3,3,3,3]) {{
        %kt = transpose(%k) {{order=[{0},{1},{2},{3}]}}
        %dots = matmul(%q, %kt)
        %p = softmax(%dots) {{axis=3}}
        %vt = transpose(%v) {{order=[{1},{3},{0},{2}]}}
        %o = matmul(%p, %vt)
        return %o
      }})",
                      order[0], order[1], order[2], order[3]));
  } while (std::ranges::next_permutation(order).found);
}

TEST(RecognitionTest, ScoresAndProbabilitiesMustBePrivate) {
  for (const std::string name : {"dots", "s", "p"}) {
    const Decision decision =
        Recognise(
            Replaced(Simple(3, kMasked), "return %o", "return %o, %" + name))
            .decision;
    EXPECT_EQ(decision.reason, Reason::kIntermediateEscapes);
    EXPECT_EQ(decision.node, name);
  }
  EXPECT_EQ(Recognise(Simple(3, "%s = add(%dots, %dots)")).decision.reason,
            Reason::kIntermediateEscapes);
  EXPECT_EQ(Recognise(Replaced(Simple(2, kPlain), "(%w, %v)", "(%w, %w)"))
                .decision.reason,
            Reason::kIntermediateEscapes);
  // The transposed keys are no secret of the site.
  Fused(Replaced(Simple(3, kMasked), "return %o", "return %o, %kt"));
}

TEST(RecognitionTest, MaskIsNeitherALengthNorCausal) {
  Given given = {{"q", {0}}, {"v", {1, 2, 3}}, {"keep", {0, 1, 1}}};
  EXPECT_THAT(Fused(Simple(3, kMasked), given), Is({2.5, 2.5}));
  given["keep"] = {1, 0, 1};
  EXPECT_THAT(Fused(Simple(3, kMasked), given), Is({2, 2}));
  EXPECT_THAT(Fused(Simple(2, "%s = add(%dots, %bias)"),
                    {{"q", {0}}, {"v", {1, 3}}, {"bias", {0}}}),
              Is({2, 2}));
}

TEST(RecognitionTest, RowWithoutAVisibleKeyIsWhatTheGraphMakesIt) {
  const Given given = {{"v", {1, 3}}, {"keep", {0}}};
  EXPECT_THAT(Fused(Simple(2, kMasked), given), Is({kNan, kNan}));
  EXPECT_THAT(Fused(Replaced(Simple(2, kMasked), "-inf", "-3.4e38"), given),
              Is({2, 2}));
  EXPECT_THAT(
      Fused(Simple(2, kMasked, "%bad = isnan(%p) %w = select(%bad, %zero, %p)"),
            given),
      Is({0, 0}));
}

TEST(RecognitionTest, MaskBroadcastsAlongItsOwnAxes) {
  const std::string text = R"(
    graph(%q: f32[2,2,2,4], %kt: f32[2,2,4,2], %v: f32[2,2,2,1],
          %keep: bool[2,1,1,2]) {
      %hide = constant() {value=f32[] [-inf]}
      %dots = matmul(%q, %kt)
      %s = select(%keep, %dots, %hide)
      %p = softmax(%s) {axis=3}
      %o = matmul(%p, %v)
      return %o
    })";
  const Given given = {{"v", {1, 3, 1, 3, 1, 3, 1, 3}}, {"keep", {1, 0, 0, 1}}};
  EXPECT_THAT(Fused(text, given), Is({1, 1, 1, 1, 3, 3, 3, 3}));
  EXPECT_THAT(Fused(Replaced(text, "bool[2,1,1,2]", "bool[2,1,2]"), given),
              Is({1, 1, 3, 3, 1, 1, 3, 3}));
}

// Four query heads. The shapes say where the two KV heads go before repeating.
std::string Grouped(const std::string& key_heads,
                    const std::string& value_heads) {
  return fmt::format(R"(
    graph(%q: f32[1,4,1,5], %k: f32[1,2,3,5], %v: f32[1,2,3,1]) {{
      %k1 = reshape(%k) {{shape=[1,{},3,5]}}
      %k2 = broadcast(%k1) {{shape=[1,2,2,3,5]}}
      %k3 = reshape(%k2) {{shape=[1,4,3,5]}}
      %v1 = reshape(%v) {{shape=[1,{},3,1]}}
      %v2 = broadcast(%v1) {{shape=[1,2,2,3,1]}}
      %v3 = reshape(%v2) {{shape=[1,4,3,1]}}
      %kt = transpose(%k3) {{order=[0,1,3,2]}}
      %dots = matmul(%q, %kt)
      %p = softmax(%dots) {{axis=3}}
      %o = matmul(%p, %v3)
      return %o
    }})",
                     key_heads, value_heads);
}

TEST(RecognitionTest, HeadsAreRepeatedAsTheGraphRepeatsThem) {
  const Given given = {{"v", {10, 10, 10, 20, 20, 20}}};
  EXPECT_THAT(Fused(Grouped("2,1", "2,1"), given), Is({10, 10, 20, 20}));
  EXPECT_THAT(Fused(Grouped("1,2", "1,2"), given), Is({10, 20, 10, 20}));
  for (const char* heads : {"2,1", "1,2"}) {
    EXPECT_THAT(Recognise(Grouped(heads, heads)).description,
                testing::HasSubstr("heads 4/2"));
  }
  Fused(Grouped("1,2", "2,1"));
}

TEST(RecognitionTest, SoftcapAndMaskKeepTheirOrder) {
  const Given given = {{"q", {0}}, {"v", {1, 100}}, {"keep", {1, 0}}};
  EXPECT_THAT(
      Fused(Simple(2, "%c = tanh(%dots) %s = select(%keep, %c, %hide)"), given),
      Is({1, 1}));
  const Outcome late = Recognise(
      Simple(2, "%m = select(%keep, %dots, %hide) %s = tanh(%m)"), given);
  EXPECT_EQ(late.decision.reason, Reason::kScoreFunction);
  EXPECT_NEAR(late.output[0], 27.6, 0.05);
}

TEST(RecognitionTest, NearMissesNameTheirNodeAndARemedy) {
  const std::vector<std::tuple<std::string, Reason, std::string>> cases = {
      {Simple(3, "%s = div(%two, %dots)"), Reason::kScoreFunction, "s"},
      {Simple(3, "%s = sub(%bias, %dots)"), Reason::kScoreFunction, "s"},
      {Simple(3, "%s = select(%keep, %dots, %bias)"), Reason::kScoreFunction,
       "s"},
      {Simple(3, "%i = cast(%dots) {to=i32} %s = cast(%i) {to=f32}"),
       Reason::kScoreFunction, "i"},
      {Simple(3, "%s = cumsum(%dots) {axis=1}"), Reason::kNoContraction, "s"},
      {Simple(3, kPlain, "%w = mul(%p, %bias)"), Reason::kNoContraction, "w"},
      {Simple(3, kPlain, "%bad = isnan(%p) %w = select(%bad, %two, %p)"),
       Reason::kNoContraction, "w"},
      {Simple(3,
              "%r = reshape(%dots) {shape=[3,2]} %s = transpose(%r) "
              "{order=[1,0]}"),
       Reason::kLayout, "r"},
  };
  for (const auto& [text, reason, node] : cases) {
    const Decision decision = Recognise(text).decision;
    EXPECT_EQ(decision.reason, reason) << text;
    EXPECT_EQ(decision.node, node) << text;
    EXPECT_NE(decision.remedy, "");
  }
}

TEST(RecognitionTest, ClassifierIsNoCandidate) {
  Graph graph =
      ParseGraph(Replaced(Simple(3, kPlain), "matmul(%w, %v)", "log(%w)"));
  EXPECT_THAT(Must(FuseAttention(graph, With({AnyKernel()}))),
              testing::IsEmpty());
}

TEST(RecognitionTest, SitesNeverShareAProduct) {
  for (const std::string rest :
       {"%p2 = softmax(%o) {axis=1} %y = matmul(%p2, %x)",
        "%d2 = matmul(%x, %x) %p2 = softmax(%d2) {axis=0} %y = matmul(%p, "
        "%p2)"}) {
    Graph graph = ParseGraph(
        R"(
      graph(%x: f32[3,3]) {
        %dots = matmul(%x, %x)
        %p = softmax(%dots) {axis=1})" +
        std::string(rest.starts_with("%p2") ? "%o = matmul(%p, %x)" : "") +
        rest + " return %y }");
    const Graph original = graph;
    const std::vector<Remark> remarks =
        Must(FuseAttention(graph, With({AnyKernel()})));
    ASSERT_EQ(remarks.size(), 2);
    EXPECT_EQ(CountBranches(graph), 1);
    EXPECT_NE(remarks[0].fused(), remarks[1].fused());
    EXPECT_TRUE(ArmsAgree(original, graph, Random(1).InputsFor(graph)));
  }
}

TEST(RecognitionTest, RandomScoreChainsAreFusedRightOrDeclined) {
  Random random(2);
  int fused = 0;
  for (int trial = 0; trial < 400; ++trial) {
    std::string chain = "%s0 = cast(%dots) {to=f32} ";
    const int64_t steps = random.Int(1, 4);
    for (int64_t i = 0; i < steps; ++i) {
      const std::string step = random.Pick(
          {"mul(X, %two)", "mul(%zero, X)", "div(X, %two)", "neg(X)", "tanh(X)",
           "add(X, %bias)", "add(%two, X)", "sub(X, %bias)", "sub(%two, X)",
           "select(%keep, X, %hide)", "select(%more, %hide, X)",
           "select(%keep, %two, X)", "select(%more, X, %two)"});
      chain += fmt::format("%s{} = {} ", i + 1,
                           Replaced(step, "X", fmt::format("%s{}", i)));
    }
    chain += fmt::format("%s = cast(%s{}) {{to=f32}}", steps);
    fused +=
        Recognise(Simple(3, chain), {{"keep", {1, 0, 1}}, {"more", {0, 1}}})
                .decision.admitted()
            ? 1
            : 0;
    ASSERT_FALSE(HasFailure()) << chain;
  }
  EXPECT_GT(fused, 150);
}

// Spells grouped-query attention in one of many ways.
class Speller {
 public:
  explicit Speller(Random& random) : random_(random) {}

  Graph Spell() {
    const Dim batch = Size("b");
    const Dim queries = Size("n");
    const Dim keys = Size("t");
    const Dim width = random_.Int(1, 3);
    const Shape scores = {batch, kv_heads_ * group_, queries, keys};
    const Value q = Scaled(Stored("q", {batch, scores[1], queries, width}));
    const Value k =
        Scaled(Repeated(Stored("k", {batch, kv_heads_, keys, width})));
    const Value v = Repeated(Stored("v", {batch, kv_heads_, keys, 2}));
    Value s = Scaled(Product(q, Turned(k)));
    if (random_.OneIn(2))
      s = b_.Apply(Fn::kAdd, {Stored("bias", Thinned(scores)), s});
    if (random_.OneIn(2)) {
      s = b_.Apply(Fn::kSelect,
                   {b_.Input("keep", {DType::kBool, Thinned(scores)}), s,
                    b_.Scalar(DType::kF32, random_.Pick({-kInfinity, -9.0}))});
    }
    return Must(b_.Finish({{"o", Product(Normalised(s), v)}}));
  }

 private:
  Dim Size(const char* symbol) {
    return random_.OneIn(2) ? Dim::Symbol(symbol) : random_.Int(1, 3);
  }

  Shape Thinned(Shape shape) {
    for (Dim& extent : shape) extent = random_.OneIn(2) ? extent : 1;
    return shape;
  }

  // An input that is kept with its axes in any order.
  Value Stored(const char* name, const Shape& shape) {
    Extents order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_.engine());
    Shape stored(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis)
      stored[order[axis]] = shape[axis];
    return b_.Permute(b_.Input(name, {DType::kF32, stored}), order);
  }

  Value Scaled(Value x) {
    return random_.OneIn(2)
               ? x
               : b_.Apply(random_.Pick({Fn::kMul, Fn::kDiv}), x, -1.5);
  }

  Value Repeated(Value x) {
    const Shape from = b_.type(x).shape;
    Shape split = from;
    const int64_t axis = random_.Int(1, 2);
    split.insert(split.begin() + axis, 1);
    x = b_.ReshapeTo(x, split);
    split[axis] = group_;
    return b_.ReshapeTo(b_.Add(Broadcast{split}, {x}),
                        {from[0], from[1] * group_, from[2], from[3]});
  }

  Value Turned(Value x) { return b_.Permute(x, {0, 1, 3, 2}); }

  Value Merged(Value x) {
    const Shape shape = b_.type(x).shape;
    return b_.ReshapeTo(x, {shape[0] * shape[1], shape[2], shape[3]});
  }

  Value Product(Value left, Value right) {
    if (random_.OneIn(3)) return b_.Add(MatMul{}, {left, right});
    if (random_.OneIn(2))
      return Turned(b_.Add(MatMul{}, {Turned(right), Turned(left)}));
    Shape shape = b_.type(left).shape;
    shape.back() = b_.type(right).shape.back();
    return b_.ReshapeTo(b_.Add(MatMul{}, {Merged(left), Merged(right)}), shape);
  }

  Value Normalised(Value s) {
    if (random_.OneIn(3)) return b_.Add(Softmax{3}, {s});
    if (random_.OneIn(2)) return Turned(b_.Add(Softmax{2}, {Turned(s)}));
    const Shape shape = b_.type(s).shape;
    const Value rows =
        b_.ReshapeTo(s, {shape[0] * shape[1] * shape[2], shape[3]});
    return b_.ReshapeTo(b_.Add(Softmax{1}, {rows}), shape);
  }

  Random& random_;
  Builder b_;
  Dim kv_heads_ = random_.Int(1, 3);
  Dim group_ = random_.Int(1, 3);
};

TEST(RecognitionTest, EveryRespellingIsFused) {
  Random random(3);
  for (int trial = 0; trial < 500; ++trial) {
    const Graph graph = Speller(random).Spell();
    const Decision decision = Recognise(graph).decision;
    ASSERT_TRUE(decision.admitted() && !HasFailure())
        << decision.node << ": " << decision.text << "\n"
        << Print(graph);
  }
}

}  // namespace
}  // namespace graft::test

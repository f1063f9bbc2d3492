// What is proved of masks and biases, in the spellings that exporters use.
#include "graft/ir/support/text.h"
#include "graft/tests/passes/recognised.h"

namespace graft::test {
namespace {

// n queries after t earlier keys. `chain` makes %s of %dots, and `weights`
// makes %w of %p.
std::string Decoder(const std::string& chain,
                    const std::string& weights = "%w = cast(%p) {to=f32}") {
  return fmt::format(R"(
    graph(%q: f32[b,2,n,4], %kt: f32[b,2,4,n + t], %v: f32[b,2,n + t,4],
          %mask: i64[b,1,1,n + t], %extra: f32[b,1,1,n + t], %len: i64[b,1,1,1],
          %at: i64[n,1], %past: f32[t]) {{
      %zero = constant() {{value=f32[] [0]}}
      %one = constant() {{value=f32[] [1]}}
      %two = constant() {{value=i64[] [2]}}
      %hide = constant() {{value=f32[] [-inf]}}
      %low = constant() {{value=f32[] [-3.4028234e38]}}
      %small = constant() {{value=f32[] [-10000]}}
      %slopes = constant() {{value=f32[2,1,1] [0.5, 0.25]}}
      %key = iota() {{length=n + t}}
      %rows = iota() {{length=n}}
      %row = reshape(%rows) {{shape=[n,1]}}
      %earlier = size() {{value=t}}
      %position = add(%row, %earlier)
      %ahead = sub(%key, %position)
      %causal = le(%key, %position)
      %padding = cast(%mask) {{to=bool}}
      %keep = and(%causal, %padding)
      %dots = matmul(%q, %kt)
      {}
      %p = softmax(%s) {{axis=3}}
      {}
      %o = matmul(%w, %v)
      return %o
    }})",
                     chain, weights);
}

// The first sequence is padded so far that two of its rows see no key, and the
// last is all padding.
const Given kLeftPadded = {
    {"mask", {0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0}}};

constexpr const char* kNanGuard =
    "%bad = isnan(%p) %w = select(%bad, %zero, %p)";

Outcome ExpectProved(const std::string& text, const std::string& features,
                     const Given& given = kLeftPadded) {
  Outcome outcome = Fused(text, given);
  EXPECT_EQ(outcome.features(), features) << text;
  EXPECT_TRUE(outcome.linear_memory) << text;
  return outcome;
}

TEST(MasksTest, RowWithoutAVisibleKeyKeepsItsValueUnderACausalAttribute) {
  const std::string added =
      "%m = select(%keep, %zero, FILL) %s = add(%dots, %m)";
  const auto rule = [&](const char* fill, const char* weights) {
    return ExpectProved(Decoder(Replaced(added, "FILL", fill), weights),
                        "causal, mask")
        .op.empty_row;
  };
  const char* plain = "%w = cast(%p) {to=f32}";
  EXPECT_EQ(rule("%hide", plain), EmptyRow::kNan);
  EXPECT_EQ(rule("%low", plain), EmptyRow::kMean);
  EXPECT_EQ(rule("%hide", kNanGuard), EmptyRow::kGuarded);
  EXPECT_EQ(rule("%low", kNanGuard), EmptyRow::kGuardedMean);
  EXPECT_EQ(rule("%low", "%w = select(%keep, %p, %zero)"), EmptyRow::kZero);
  EXPECT_EQ(rule("%low", "%f = cast(%keep) {to=f32} %w = mul(%p, %f)"),
            EmptyRow::kZero);
  EXPECT_EQ(rule("%hide", "%f = cast(%keep) {to=f32} %w = mul(%p, %f)"),
            EmptyRow::kNan);
  EXPECT_EQ(rule("%hide", R"(%top = reduce(%m) {kind=max, axis=3}
      %none = eq(%top, %hide) %w = select(%none, %zero, %p))"),
            EmptyRow::kZero);
}

TEST(MasksTest, GuardStillRemovesTheNanOfAQuery) {
  Given given = kLeftPadded;
  given["q"] = {kNan};
  given["mask"] = {1};
  EXPECT_THAT(
      Fused(Decoder("%s = select(%keep, %dots, %low)", kNanGuard), given),
      Gives(Numbers(72)));
}

TEST(MasksTest, PaddingReachesTheScoresByAnyArithmetic) {
  for (
      const char* chain : {
          R"(%f = cast(%mask) {to=f32} %inverted = sub(%one, %f)
              %padded = cast(%inverted) {to=bool}
              %c = select(%causal, %zero, %low) %m = select(%padded, %low, %c)
              %s = add(%dots, %m))",
          R"(%c = select(%causal, %zero, %low) %f = cast(%mask) {to=f32}
              %sum = add(%c, %f) %padded = eq(%sum, %zero)
              %m = select(%padded, %low, %c) %s = add(%m, %dots))",
          R"(%c = select(%causal, %zero, %low) %d = select(%padding, %zero, %low)
              %m = add(%c, %d) %t = add(%dots, %m) %s = max(%t, %low))",
          R"(%above = gt(%key, %row) %upper = select(%above, %low, %zero)
              %later = gt(%key, %position) %f = cast(%later) {to=f32}
              %c = mul(%upper, %f) %m = select(%padding, %c, %low)
              %s = add(%dots, %m))",
          R"(%f = cast(%keep) {to=f32} %l = log(%f) %s = add(%dots, %l))",
          R"(%square = reshape(%rows) {shape=[1,n]} %lower = le(%square, %row)
              %corner = select(%lower, %zero, %low)
              %zeros = broadcast(%zero) {shape=[n,t]}
              %c = concat(%zeros, %corner) {axis=1}
              %m = select(%padding, %c, %low) %s = add(%dots, %m))"})
    ExpectProved(Decoder(chain), "causal, mask");
}

TEST(MasksTest, AssignmentToAWholeTensorIsSeenThrough) {
  const std::string text = Decoder(R"(
      %new = select(%keep, %zero, %low)
      %old = broadcast(%zero) {shape=[b,1,n,n + t]}
      %places = broadcast(%key) {shape=[b,1,n,n + t]}
      %m = scatter(%old, %places, %new) {axis=3} %s = add(%dots, %m))");
  ExpectProved(text, "causal, mask");
  const std::string reversed =
      Replaced(text, "%places = broadcast(%key)",
               "%back = slice(%key) {start=n + t - 1, length=n + t, step=-1} "
               "%places = broadcast(%back)");
  EXPECT_EQ(Fused(reversed).features(), "bias");
}

TEST(MasksTest, MaskOfOnesIsNoMask) {
  const std::string text = Decoder("%s = select(%keep, %dots, %low)");
  const Outcome outcome =
      ExpectProved(Replaced(text, "%padding = cast(%mask)",
                            "%ones = broadcast(%two) {shape=[b,1,1,n + t]} "
                            "%padding = cast(%ones)"),
                   "causal");
  EXPECT_EQ(outcome.op.empty_row, EmptyRow::kNan);
}

TEST(MasksTest, LowestF16HidesOnlyWhereItIsAddedInF16) {
  const std::string added =
      "%m = select(%causal, %none, %fill) %sum = add(%x, %m) %s = cast(%sum) "
      "{to=f32}";
  const std::string operands = R"(
      %none = constant() {value=T[] [0]} %fill = constant() {value=T[] [-65504]}
      %x = cast(%dots) {to=T} )";
  ExpectProved(Decoder(Replaced(operands, "T", "f16") + added), "causal");
  ExpectProved(Decoder(Replaced(operands, "T", "f32") + added),
               "score_program");
}

TEST(MasksTest, FillThatAScoreCouldOutweighIsNotInfinite) {
  Given given = kLeftPadded;
  given["q"] = {100};
  given["kt"] = Random(2).Values(DType::kF32, {144}, 100).ToDoubles();
  ExpectProved(Decoder("%s = select(%causal, %dots, %small)"), "score_program",
               given);
  ExpectProved(Decoder("%m = select(%keep, %zero, %small) %s = add(%dots, %m)"),
               "score_program", given);
}

TEST(MasksTest, BiasThatMayBeAsLowAsTheFillKeepsHiddenKeysInPlay) {
  const Given given = {{"extra", {std::numeric_limits<float>::lowest()}}};
  ExpectProved(
      Decoder("%t = add(%dots, %extra) %s = select(%causal, %t, %low)"),
      "bias, score_program", given);
  ExpectProved(
      Decoder("%t = add(%dots, %extra) %s = select(%causal, %t, %hide)"),
      "causal, bias", given);
}

TEST(MasksTest, WindowsAreCountedExactly) {
  const auto windowed = [](const std::string& shown,
                           const std::string& features) {
    return ExpectProved(Decoder(shown + " %s = select(%shown, %dots, %low)"),
                        features)
        .op;
  };
  const std::string near = "%back = neg(%ahead) %near = lt(%back, %two) ";
  EXPECT_EQ(
      windowed(near + "%shown = and(%near, %causal)", "causal, window").window,
      2);
  const Attention around = windowed(
      "%far = abs(%ahead) %shown = le(%far, %two)", "causal, window, offset");
  EXPECT_EQ(around.window, 5);
  EXPECT_EQ(around.offset, 2);
  EXPECT_EQ(windowed(near + "%first = lt(%key, %two) %either = or(%first, "
                            "%near) %shown = and(%either, %causal)",
                     "causal, window, kept_prefix")
                .kept_prefix,
            2);
  EXPECT_FALSE(
      windowed(near + "%shown = cast(%near) {to=bool}", "window").causal);
}

TEST(MasksTest, PredicateThatIsNoBandIsCompiled) {
  const Outcome chunked = ExpectProved(Decoder(R"(
      %own = div(%position, %two) %other = div(%key, %two) %same = eq(%own, %other)
      %shown = and(%same, %keep) %s = select(%shown, %dots, %hide))"),
                                       "causal, score_program");
  EXPECT_EQ(
      std::ranges::count(chunked.op.program, DType::kI64, &ScoreTerm::type), 0);
}

TEST(MasksTest, OffsetThatFollowsASizeBecomesALiveLength) {
  const Outcome top_left =
      ExpectProved(Decoder("%c = le(%key, %row) %s = select(%c, %dots, %low)"),
                   "causal, capacity_kv");
  EXPECT_EQ(top_left.op.offset, 0);
}

TEST(MasksTest, LengthFromATensorMayBeOutOfRange) {
  const Given given = {{"len", {-4, 2, 99}}, {"at", {-1, 9, 2}}};
  const std::string live =
      "%live = lt(%key, %len) %s = select(%live, %dots, %hide)";
  ExpectProved(Decoder(live), "capacity_kv", given);
  ExpectProved(Decoder(Replaced(live, "%hide", "%low")), "mask, capacity_kv",
               given);
  for (const char* fill : {"%hide", "%low"})
    ExpectProved(
        Decoder(fmt::format(
            "%late = gt(%key, %at) %s = select(%late, {}, %dots)", fill)),
        "capacity_kv, score_program", given);
}

TEST(MasksTest, DistancesBecomeAlibiOrATableOfDiagonals) {
  const std::string penalty = R"(
      %far = abs(%ahead) %x = cast(%far) {to=f32} %y = mul(%x, %slopes)
      %t = sub(%dots, %y) %s = select(%causal, %t, %hide))";
  ExpectProved(Decoder(penalty), "causal, alibi");
  ExpectProved(Decoder(Replaced(penalty, "%causal", "%padding")),
               "score_program");
  const Outcome buckets = ExpectProved(Decoder(R"(
      %table = constant() {value=f32[3,2] [0.3, -1, 2, 0.7, -0.2, 1.5]}
      %far = abs(%ahead) %x = cast(%far) {to=f32} %root = sqrt(%x)
      %whole = cast(%root) {to=i64} %bucket = min(%whole, %two)
      %picked = gather(%table, %bucket) %bias = transpose(%picked) {order=[2,0,1]}
      %s = add(%dots, %bias))"),
                                       "score_program");
  EXPECT_EQ(std::ranges::count(buckets.op.program, Fn::kSqrt, &ScoreTerm::fn),
            0);
}

TEST(MasksTest, TableIsReadInRangeAtHiddenKeysToo) {
  ExpectProved(Decoder(R"(
      %table = constant() {value=f32[3] [0.3, -1, 2]}
      %far = abs(%ahead) %bucket = min(%far, %two)
      %bias = gather(%table, %bucket) %t = add(%dots, %bias)
      %s = select(%causal, %t, %hide))"),
               "causal, score_program");
}

std::string Triangle(int side, int hole = -1) {
  std::vector<int> cells(side * side);
  for (int i = 0; i < side * side; ++i)
    cells[i] = i % side <= i / side && i != hole ? 1 : 0;
  return fmt::format("%table = constant() {{value=bool[{0},{0}] [{1}]}}", side,
                     Join(cells, ", "));
}

TEST(MasksTest, ConstantsAreInspectedCellByCell) {
  const std::string sliced = R"(
      %some = slice(%table) {axis=0, start=min(t, 8), length=min(n + t, 8) - min(t, 8)}
      %part = slice(%some) {axis=1, length=min(n + t, 8)}
      %c = reshape(%part) {shape=[n,n + t]} %s = select(%c, %dots, %low))";
  ExpectProved(Decoder(Triangle(8) + sliced), "causal");
  EXPECT_FALSE(Fused(Decoder(Triangle(8, 4 * 8 + 2) + sliced)).op.causal);
}

TEST(MasksTest, PositionsThatCountUpAreOneSequence) {
  ExpectProved(Decoder(R"(
      %start = constant() {value=i64[1] [-1]} %shifted = concat(%start, %key)
      %before = slice(%shifted) {length=n + t} %steps = sub(%key, %before)
      %unit = constant() {value=i64[] [1]} %jumps = ne(%steps, %unit)
      %starts = cast(%jumps) {to=i64} %sequence = cumsum(%starts)
      %own = gather(%sequence, %position) %same = eq(%own, %sequence)
      %shown = and(%same, %causal) %s = select(%shown, %dots, %low))"),
               "causal");
}

TEST(MasksTest, RowsThatAreUnmaskedForBeingEmptySeeEveryKey) {
  const Outcome outcome = Fused(Decoder(R"(
      %count = cast(%keep) {to=i32} %most = reduce(%count) {kind=max, axis=3}
      %any = cast(%most) {to=bool} %none = not(%any) %shown = or(%keep, %none)
      %s = select(%shown, %dots, %hide))"),
                                kLeftPadded);
  EXPECT_FALSE(outcome.op.causal);
}

TEST(MasksTest, OperandsOfAnAttentionOpAreProvedToo) {
  const std::string text =
      Decoder("%m = select(%keep, %zero, %low) %s = cast(%dots) {to=f32}");
  ExpectProved(Replaced(text, "%o = matmul(%w, %v)", R"(
      %k = transpose(%kt) {order=[0,1,3,2]}
      %o = attention(%q, %k, %v, %m) {inputs=[bias], scale=0.5})"),
               "causal, mask");
}

}  // namespace
}  // namespace graft::test

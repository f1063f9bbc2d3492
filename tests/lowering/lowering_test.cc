// Views, lowering and the memory plan. No device is involved.
#include "graft/lowering/lowering.h"

#include "graft/lowering/memory_plan.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

const Dim kPast = Dim::Symbol("past");

// Where each element of a view with constant sizes is, in row-major order.
Extents Addresses(const View& view) {
  const Extents shape = ConstantExtents(view.shape).value();
  Extents addresses;
  Extents index(shape.size());
  do {
    int64_t& address = addresses.emplace_back(view.offset.offset());
    for (size_t axis = 0; axis < index.size(); ++axis)
      address += index[axis] * view.strides[axis].offset();
  } while (NextIndex(index, shape));
  return addresses;
}

TEST(ViewTest, ReshapedViewKeepsEveryElementInItsPlace) {
  Random random(1);
  int kept = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const Shape shape = {random.Int(1, 4), random.Int(1, 4), 1, 6};
    const View dense{.shape = shape, .strides = DenseStrides(shape)};
    View view = dense;
    if (random.OneIn(3))
      view = view.Sliced(random.Pick({Slice{3, 1, 4}, Slice{3, 5, 3, -2}}));
    if (random.OneIn(3))
      view = view.BroadcastTo({shape[0], shape[1], 2, view.shape[3]});
    if (random.OneIn(3)) view = view.WithAxisLast(random.Int(0, 3));
    Shape target;
    int64_t rest = ElementCount(view.shape).offset();
    for (int i = 0; i < 3; ++i) {
      const int64_t factor = random.Int(1, 6);
      if (rest % factor != 0) continue;
      target.emplace_back(factor);
      rest /= factor;
    }
    target.emplace_back(rest);
    const std::optional<View> reshaped = view.Reshaped(target);
    ASSERT_TRUE(reshaped || view != dense);
    if (!reshaped) continue;
    ++kept;
    ASSERT_EQ(Addresses(*reshaped), Addresses(view));
  }
  EXPECT_GT(kept, 400);
}

// With a buffer of its own for each input and output.
Program LowerApart(const Graph& graph) {
  LoweringOptions options;
  int buffer = 0;
  while (options.inputs.size() < graph.body.parameters().size())
    options.inputs.push_back({buffer++});
  while (options.outputs.size() < graph.body.results.size())
    options.outputs.push_back({buffer++});
  return Must(Lower(graph, options));
}

TEST(LoweringTest, LayoutOpsCostNoInstruction) {
  const Program program = LowerApart(ParseGraph(R"(
    graph(%x: f32[n,12]) {
      %split = reshape(%x) {shape=[n,3,4]}
      %part = slice(%split) {axis=1, start=1, length=2}
      %turned = transpose(%part) {order=[2,0,1]}
      %wide = broadcast(%turned) {shape=[5,4,n,2]}
      %y = exp(%wide)
      return %y
    })"));
  ASSERT_EQ(program.instructions.size(), 1);
  EXPECT_EQ(program.instructions[0].inputs[0].offset, 4);
  EXPECT_EQ(program.instructions[0].inputs[0].strides, (Shape{0, 1, 12, 4}));
  EXPECT_EQ(program.instructions[0].output.buffer, 1);
  EXPECT_EQ(program.arena_bytes, 0);
}

constexpr const char* kAppend = R"(
  symbol past in [0, 99]
  graph(%cache: f16[2,past,8], %fresh: f16[2,1,8]) {
    %all = concat(%cache, %fresh) {axis=1}
    %squares = mul(%all, %all)
    %sum = reduce(%squares) {axis=1}
    return %all, %sum
  })";

Program LowerInPlace(const std::string& text) {
  const Placement cache{0, 0, {800, 8, 1}};
  return Must(Lower(ParseGraph(text), {{cache, {1}}, {cache, {2}}, {"past"}}));
}

TEST(LoweringTest, AppendWritesOnlyTheNewPart) {
  const Program program = LowerInPlace(kAppend);
  ASSERT_EQ(program.instructions.size(), 3);
  EXPECT_EQ(program.instructions[0].output,
            (View{0, DType::kF16, kPast * 8, {2, 1, 8}, {800, 8, 1}}));
  EXPECT_EQ(program.instructions[1].inputs[0].buffer, 0);
  EXPECT_EQ(program.instructions[1].output.shape[1], kPast + 1);
  EXPECT_EQ(program.instructions[1].output.strides, (Shape{800, 8, 1}));
}

TEST(LoweringTest, AnyOtherOverwriteOfAnInputComesLast) {
  const Program program =
      LowerInPlace(Replaced(kAppend, "(%cache, %fresh)", "(%fresh, %cache)"));
  for (const Instruction& instruction : program.instructions) {
    EXPECT_EQ(instruction.commits,
              &instruction == &program.instructions.back());
    EXPECT_EQ(instruction.commits, instruction.output.buffer == 0);
  }
}

TEST(LoweringTest, UnprovedSizesBecomeChecks) {
  const Program program = LowerApart(ParseGraph(R"(
    symbol n in [0, 64]
    graph(%x: f32[n]) {
      %head = slice(%x) {length=3}
      %pairs = reshape(%x) {shape=[floordiv(n, 2),2]}
      return %head, %pairs
    })"));
  EXPECT_OK(program.Admits({{"n", 4}}));
  EXPECT_ERROR(program.Admits({{"n", 2}}),
               "%head = slice: 3 entries from 0 on are outside an axis of n, "
               "with n = 2");
  EXPECT_ERROR(program.Admits({{"n", 5}}), "%pairs = reshape: cannot reshape");
  EXPECT_ERROR(program.Admits({{"n", 66}}), "outside the planned 0..64");
  EXPECT_ERROR(program.Admits({}), "no input gives the size n");
}

TEST(LoweringTest, RefusesWhatNoDeviceCouldRun) {
  const auto lower = [](const std::string& node) {
    return Lower(ParseGraph("graph(%x: f32[n,n]) { %t = " + node +
                            " %y = neg(%t) return %y }"),
                 {{{0}}, {{1}}});
  };
  EXPECT_ERROR(lower("exp(%x)"),
               "%t = exp: a result of shape [n,n] is too large");
  EXPECT_ERROR(lower("opaque(%x) {types=[f32[]]}"),
               "%t = opaque: no backend runs this op");
}

void ExpectLiveBuffersApart(const Program& program) {
  std::map<int, Range> lives;
  for (int64_t i = 0; i < std::ssize(program.instructions); ++i) {
    std::vector<View> views = program.instructions[i].inputs;
    views.push_back(program.instructions[i].output);
    for (const View& view : views) {
      if (program.buffers[view.buffer].kind == BufferPlan::Kind::kScratch)
        lives.try_emplace(view.buffer, Range{i, i}).first->second.max = i;
    }
  }
  ASSERT_FALSE(lives.empty());
  for (const auto& [id, life] : lives) {
    const BufferPlan& a = program.buffers[id];
    ASSERT_EQ(a.arena_offset % kBufferAlignment, 0);
    ASSERT_LE(a.arena_offset + a.bytes, program.arena_bytes);
    for (const auto& [other, other_life] : lives) {
      if (other <= id || life.max < other_life.min || other_life.max < life.min)
        continue;
      const BufferPlan& b = program.buffers[other];
      ASSERT_TRUE(a.arena_offset + a.bytes <= b.arena_offset ||
                  b.arena_offset + b.bytes <= a.arena_offset)
          << id << " and " << other;
    }
  }
}

TEST(MemoryPlanTest, LiveBuffersNeverOverlap) {
  Random random(2);
  for (int trial = 0; trial < 100; ++trial) {
    Program program;
    int64_t total = 0;
    for (int id = 0; id < 60; ++id) {
      program.buffers.push_back({.bytes = random.Int(0, 3000)});
      total += program.buffers.back().bytes;
      // A buffer may be written in parts, as that of a concat is.
      for (int64_t parts = random.Int(1, 2); parts > 0; --parts) {
        const int64_t input =
            std::max<int64_t>(0, id - random.Int(1, random.Pick({2, 20})));
        program.instructions.push_back(
            {.inputs = {{static_cast<int>(input)}}, .output = {id}});
      }
    }
    ASSERT_OK(PlanMemory(program));
    ExpectLiveBuffersApart(program);
    EXPECT_LT(program.arena_bytes, total / 2);
  }
}

}  // namespace
}  // namespace graft::test

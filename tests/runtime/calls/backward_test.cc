// The gradients of attention, by each kernel.
#include <cmath>
#include <numeric>
#include <thread>

#include "graft/ir/support/parallel.h"
#include "graft/runtime/calls/direct_call.h"
#include "graft/tests/support/gradient_case.h"

namespace graft::test {
namespace {

using reference::Array;

GradientCase RandomGradientCase(Random& random) {
  Sizes s{.batch = random.Int(1, 2), .kv_heads = random.Int(1, 2)};
  s.heads = s.kv_heads * random.Pick({1, 1, 2, 3});
  s.queries = random.Int(1, random.Pick({20, 150, 300}));
  s.keys = random.OneIn(3) ? s.queries : random.Int(1, 300);
  s.head_dim = random.Pick({32, 64, 128, 80, 19});
  s.value_dim = random.OneIn(4) ? random.Pick({8, 64, 100}) : s.head_dim;
  Attention op{.scale = random.Pick({1, 1, 1, -1}) / std::sqrt(s.head_dim),
               .softcap = random.OneIn(4) ? 2.0 : 0,
               .causal = !random.OneIn(3),
               .window = random.OneIn(3) ? random.Int(2, 150) : 0,
               .offset = random.OneIn(5) ? random.Int(-70, 70) : 0};
  if (random.OneIn(4)) op.head_order = HeadOrder::kTiled;
  return {random.Pick({DType::kF16, DType::kBF16, DType::kF32}), s, op,
          random.engine()()};
}

class BackwardTest : public DeviceTest {
 protected:
  // Each on a device of its own, so that their kernels compile side by side.
  void InParallel(size_t count,
                  const std::function<void(Calls&, size_t)>& check) const {
    ParallelFor(count, [&](size_t i) {
      Calls calls(OpenAnother());
      check(calls, i);
    });
  }

  void ExpectRightWithCudnn(const std::vector<GradientCase>& cases) const {
    InParallel(cases.size(), [&](Calls& calls, size_t i) {
      calls.ExpectRight(cases[i], WithCudnn(calls.Forward(cases[i])));
    });
  }

  void ExpectLateWritesSeen(int64_t keys) const;
};

TEST(BackwardReferenceTest, AgreesWithFiniteDifferences) {
  constexpr double kStep = 1e-5;
  for (const Attention& op :
       {Attention{.scale = 0.7},
        Attention{.scale = -0.9, .softcap = 1.5, .causal = true, .window = 3},
        Attention{
            .causal = true, .offset = -3, .head_order = HeadOrder::kTiled}}) {
    GradientCase c(DType::kF64, {2, 4, 2, 4, 6, 3, 2}, op);
    if (op.softcap > 0) {
      c.Add(AttentionInput::kBias, Random(2).Values(DType::kF64, {1, 4, 4, 6}));
      c.Add(AttentionInput::kMask,
            Random(3).Values(DType::kBool, {2, 1, 1, 6}));
    }
    const std::vector<Array> expected = c.Expected();
    const auto loss = [&](size_t operand, size_t element, double step) {
      std::vector<Array> operands = c.Operands();
      operands[operand].values[element] += step;
      const std::vector<double> output =
          Must(reference::Attend(c.op, operands)).values;
      return std::inner_product(output.begin(), output.end(),
                                c.upstream.ToDoubles().begin(), 0.0);
    };
    for (size_t i = 0; i < expected.size(); ++i) {
      for (size_t j = 0; j < expected[i].values.size(); ++j) {
        ASSERT_NEAR((loss(i, j, kStep) - loss(i, j, -kStep)) / (2 * kStep),
                    expected[i].values[j], 1e-8)
            << c.ToString();
      }
    }
  }
}

TEST_P(BackwardTest, EachTypeAndHeadDim) {
  std::vector<GradientCase> cases;
  for (const bool causal : {false, true}) {
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const int64_t width : {32, 64, 128}) {
        cases.push_back({dtype,
                         {1, 2, 2, 200, 200, width},
                         {.scale = 1 / std::sqrt(width), .causal = causal}});
      }
    }
  }
  ExpectRightWithCudnn(cases);
}

TEST_P(BackwardTest, RandomOptions) {
  Random random(as_sm() + 1);
  const size_t count = as_sm() > 0 ? 6 : on_gpu() ? 16 : 40;
  std::vector<GradientCase> cases;
  while (cases.size() < count) cases.push_back(RandomGradientCase(random));
  ExpectRightWithCudnn(cases);
}

TEST_P(BackwardTest, RandomBiasesAndMasks) {
  Random random(as_sm() + 2);
  std::vector<GradientCase> cases;
  for (int i = 0; i < (as_sm() > 0 ? 3 : on_gpu() ? 9 : 24); ++i) {
    GradientCase& c = cases.emplace_back(RandomGradientCase(random));
    const auto side = [&](DType dtype) {
      Extents shape = c.query.shape();
      for (int64_t& extent : shape) extent = random.OneIn(2) ? 1 : extent;
      shape[3] = c.key.shape()[2];
      return random.Values(dtype, shape);
    };
    if (i % 3 != 0)
      c.Add(AttentionInput::kBias,
            side(random.Pick({DType::kF32, c.query.dtype()})));
    if (i % 3 != 1) c.Add(AttentionInput::kMask, side(DType::kBool));
  }
  ExpectRightWithCudnn(cases);
}

// Left padding hides whole tiles, and under a causal mask all of some rows.
TEST_P(BackwardTest, PaddedBatches) {
  std::vector<GradientCase> cases;
  for (const double fill : {-kInfinity, -3e38}) {
    GradientCase& c = cases.emplace_back(
        DType::kBF16, Sizes{2, 2, 1, 150, 150},
        Attention{.scale = 0.125, .causal = fill == -kInfinity});
    Tensor bias(DType::kF32, {2, 1, 1, 150});
    for (int key = 0; key < 100; ++key) bias.SetDouble(150 + key, fill);
    c.Add(AttentionInput::kBias, bias);
  }
  ExpectRightWithCudnn(cases);
}

// The first has more jobs than a GPU runs at once. The others have so few keys
// that their queries are split.
TEST_P(BackwardTest, ManyBlocksAndFew) {
  const Attention causal{.scale = 0.1, .causal = true};
  ExpectRightWithCudnn(
      {{DType::kBF16, {on_gpu() ? 75 : 3, 2, 2, 130, 130, 32}, causal},
       {DType::kBF16, {2, 4, 1, 700, 77, 128}, {.scale = 0.1}},
       {DType::kF32, {1, 6, 2, 400, 400, 32}, causal}});
}

// Every stage of a block's ring of tiles is filled more than once.
TEST_P(BackwardTest, LongRows) {
  ExpectRightWithCudnn(
      {{DType::kBF16, {1, 1, 1, 40, 1100, 64}, {.scale = 0.1}},
       {DType::kBF16, {1, 1, 1, 1000, 40, 64}, {.scale = 0.1}},
       {DType::kBF16, {1, 1, 1, 400, 400, 128}, {.scale = 0.1}}});
}

// A grid's second and third axes end at 65,535.
TEST_P(BackwardTest, AHugeBatch) {
  ExpectRightWithCudnn(
      {{DType::kF16, {on_gpu() ? 65536 : 99, 1, 1, 1, 2, 8}, {.scale = 0.3}}});
}

TEST_P(BackwardTest, OffsetsBeyond32Bits) {
  if (!on_gpu()) GTEST_SKIP() << "needs 4 GiB";
  constexpr int64_t kFar = int64_t{1} << 31;
  constexpr int64_t kHead = int64_t{70} * 64;
  Calls calls(device());
  const GradientCase c(DType::kF16, {2, 1, 1, 70, 70}, {.scale = 0.125});
  const Buffer memory = Must(device()->Allocate(2 * (kFar + 8 * kHead)));
  for (BackwardArguments& a : calls.ByEachKernel(calls.Forward(c))) {
    auto* next = static_cast<uint16_t*>(memory.get());
    for (TensorRef* tensor :
         {&a.query, &a.key, &a.value, &a.output, &a.output_gradient,
          &a.query_gradient, &a.key_gradient, &a.value_gradient}) {
      const Tensor values = calls.memory().Get(*tensor);
      tensor->data = std::exchange(next, next + kHead);
      tensor->strides[0] = kFar;
      for (int64_t batch = 0; batch < 2; ++batch) {
        ASSERT_OK(device()->Write(tensor->At(batch * kFar),
                                  &values.bytes()[batch * 2 * kHead],
                                  2 * kHead));
      }
    }
    ASSERT_OK(AttendBackward(*device(), a, calls.ContextFor(a)));
    std::vector<Array> expected = c.Expected();
    for (Array& array : expected) {
      array.shape[0] = 1;
      array.values.erase(array.values.begin(), array.values.begin() + kHead);
    }
    for (TensorRef* far :
         {&a.query_gradient, &a.key_gradient, &a.value_gradient})
      *far = TensorRef::Dense(far->At(kFar), DType::kF16, expected[0].shape);
    SCOPED_TRACE(a.options.kernel);
    ExpectNear(calls.Gradients(a), expected);
  }
}

// With one key its weight is 1 whatever the score, so only the value has a
// gradient. The reference is exactly zero for the others, and so must they be.
TEST_P(BackwardTest, OneKeyWithAHugeScore) {
  Calls calls(device());
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    for (const double size : {40.0, -40.0, 9999.0, -9999.0}) {
      GradientCase c(dtype, {.head_dim = 128}, {.scale = 0.3});
      for (int64_t i = 0; i < c.key.size(); ++i) {
        c.query.SetDouble(i, size * c.key.GetDouble(i));
        c.key.SetDouble(i, std::abs(size) * c.key.GetDouble(i));
      }
      BackwardArguments base = WithCudnn(calls.Forward(c));
      // A forward call in 3xTF32 drops the last bits of the value.
      if (dtype == DType::kF32) base.output = base.value;
      for (const BackwardArguments& a : calls.ByEachKernel(base)) {
        SCOPED_TRACE(fmt::format("{}, {}", a.options.kernel, size));
        const Array zeros = Array::From(Tensor(dtype, c.key.shape()));
        ExpectNear(calls.Backward(a), {zeros, zeros, Array::From(c.upstream)});
      }
    }
  }
}

// One f32 log-sum-exp cannot tell these scores from themselves plus ln 3.
TEST_P(BackwardTest, EqualHugeScoresShareTheirWeight) {
  Calls calls(device());
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    GradientCase c(dtype, {.keys = 3}, {.scale = 0.3});
    c.query = Tensor::FromDoubles(dtype, c.query.shape(), {133120});
    c.key = Tensor::FromDoubles(dtype, c.key.shape(), {-133120});
    for (const BackwardArguments& a : calls.ByEachKernel(calls.Forward(c))) {
      EXPECT_TRUE(Near(calls.Backward(a)[2], c.Expected()[2],
                       reference::Tolerance(dtype)))
          << a.options.kernel;
    }
  }
}

// Loss scaling takes f16 gradients near the top of their range, and scores that
// keep rising take the online softmax's weights to the top of theirs.
TEST_P(BackwardTest, ScaledLossesDoNotOverflow) {
  Calls calls(device());
  GradientCase c(DType::kF16, {1, 1, 1, 40, 600}, {.scale = 0.125});
  c.upstream = Random(2).Values(DType::kF16, c.upstream.shape(), 1000);
  for (int64_t query = 0; query < 40; ++query) c.query.SetDouble(64 * query, 8);
  for (int64_t key = 0; key < 600; ++key)
    c.key.SetDouble(64 * key, static_cast<double>(key - 600) / 50);
  calls.ExpectRight(c);
}

TEST_P(BackwardTest, RowsThatMeetNothingGetZeros) {
  Calls calls(device());
  // Queries before the first key; keys before every window; no keys; no
  // queries; no heads; no batch.
  for (const auto& [sizes, window] : {std::pair(Sizes{1, 2, 1, 300, 40}, 0),
                                      {{1, 2, 1, 40, 500}, 30},
                                      {{1, 2, 1, 70, 0}, 0},
                                      {{1, 2, 1, 0, 70}, 0},
                                      {{1, 0, 1, 70, 70}, 0},
                                      {{0, 2, 1, 70, 70}, 0}}) {
    const GradientCase c(DType::kF16, sizes,
                         {.scale = 0.125, .causal = true, .window = window});
    const std::vector<Array> expected = c.Expected();
    for (const BackwardArguments& a :
         calls.ByEachKernel(WithCudnn(calls.Forward(c)))) {
      SCOPED_TRACE(a.options.kernel + ": " + c.ToString());
      const std::vector<Tensor> gradients = calls.Backward(a);
      ExpectNear(gradients, expected);
      const size_t unmet = window > 0 ? 1 : 0;
      for (int64_t i = 0;
           i < std::min<int64_t>(gradients[unmet].size(), 260 * 64); ++i)
        ASSERT_EQ(gradients[unmet].GetDouble(i), 0);
    }
  }
}

TEST_P(BackwardTest, AScaleOfZeroLeavesOnlyTheValues) {
  Calls calls(device());
  calls.ExpectRight(
      {DType::kF16, {1, 1, 1, 70, 70}, {.scale = 0, .causal = true}});
}

TEST_P(BackwardTest, NanStaysInItsHead) {
  Calls calls(device());
  GradientCase c(DType::kF16, {1, 2, 2, 70, 70}, {.scale = 0.125});
  c.query.SetDouble(5, kNan);
  calls.ExpectRight(c);
}

// The layouts follow each other on one device, so a cached plan would show.
TEST_P(BackwardTest, EachTensorHasItsOwnStrides) {
  Calls calls(device());
  const Layout plain;
  const Layout tokens_first{{0, 2, 1, 3}, 8};
  const Layout odd{{2, 0, 1, 3}, 1};
  const Layout transposed{{0, 1, 3, 2}, 0};
  for (const auto& [dtype, layouts] :
       {std::pair(DType::kF16, std::vector{plain}),
        {DType::kF16, {tokens_first}},
        {DType::kF16, {plain, tokens_first, {{1, 0, 2, 3}, 16}}},
        {DType::kBF16, {plain}},
        {DType::kF16, {odd, plain, transposed}},
        {DType::kF32, {transposed, tokens_first, odd}}}) {
    const GradientCase c(dtype, {2, 4, 2, 130, 200},
                         {.scale = 0.125, .causal = true, .window = 150});
    calls.ExpectRight(c, WithCudnn(calls.Forward(c, layouts)));
  }
}

// As the gradient of a sum or a mean over some axes is.
TEST_P(BackwardTest, TheOutputGradientMayBroadcast) {
  Calls calls(device());
  for (const Extents& strides :
       {Extents{0, 0, 0, 0}, Extents{0, 0, 64, 1}, Extents{128, 64, 0, 1}}) {
    GradientCase c(DType::kBF16, {2, 2, 1, 130, 130}, {.scale = 0.125});
    BackwardArguments a = WithCudnn(calls.Forward(c));
    a.output_gradient.strides = strides;
    const std::vector<double> stored = c.upstream.ToDoubles();
    Extents index(4);
    for (int64_t i = 0; i < c.upstream.size(); ++i) {
      c.upstream.SetDouble(
          i, stored[std::inner_product(index.begin(), index.end(),
                                       strides.begin(), int64_t{0})]);
      NextIndex(index, c.upstream.shape());
    }
    calls.ExpectRight(c, a);
  }
}

TEST_P(BackwardTest, ReplaysAndThreadsGiveTheSameBits) {
  Calls calls(device());
  const GradientCase c(DType::kBF16, {1, 4, 1, 520, 520},
                       {.scale = 0.125, .causal = true});
  for (const BackwardArguments& a : calls.ByEachKernel(calls.Forward(c))) {
    SCOPED_TRACE(a.options.kernel);
    const std::vector<Tensor> first = calls.Backward(a);
    BackwardArguments again = calls.Fresh(a);
    again.log_sum_exp = {};
    const CallContext context = calls.ContextFor(again);
    const Queued replay = Must(device()->Record(
        [&] { return AttendBackward(*device(), again, context); }));
    ASSERT_OK(replay());
    ASSERT_OK(replay());
    EXPECT_TRUE(calls.Gradients(again) == first);

    // The other devices only lend their streams.
    std::vector<
        std::tuple<std::shared_ptr<Device>, BackwardArguments, CallContext>>
        others;
    while (others.size() < 8)
      others.emplace_back(OpenAnother(), calls.Fresh(a), calls.ContextFor(a));
    calls.Gradients(a);  // Waits for the poison.
    std::vector<std::thread> threads;
    threads.reserve(others.size());
    for (auto& call : others) {
      threads.emplace_back([&] {
        auto& [other, own, own_context] = call;
        own_context.stream = other->queue();
        EXPECT_OK(AttendBackward(*device(), own, own_context));
        char byte = 0;
        EXPECT_OK(other->Read(&byte, own.query.data, 1));
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (const auto& call : others)
      EXPECT_TRUE(calls.Gradients(std::get<1>(call)) == first);
  }
}

TEST_P(BackwardTest, SeesWhatItsStreamWroteLate) {
  // cuDNN treats keys that do not fill its tiles in a way of its own.
  ExpectLateWritesSeen(200);
  ExpectLateWritesSeen(256);
}

void BackwardTest::ExpectLateWritesSeen(int64_t keys) const {
  Calls calls(device());
  GradientCase c(DType::kBF16, {1, 2, 2, 200, keys}, {.scale = 0.125});
  const BackwardArguments base = WithCudnn(calls.Forward(c));
  const Tensor early = std::exchange(
      c.upstream, Random(9).Values(DType::kBF16, c.upstream.shape()));
  const std::shared_ptr<Device> other = OpenAnother();
  const int64_t ballast_bytes = on_gpu() ? int64_t{1} << 30 : 1;
  const Buffer ballast = Must(other->Allocate(ballast_bytes));
  for (const BackwardArguments& a : calls.ByEachKernel(base)) {
    SCOPED_TRACE(a.options.kernel);
    calls.memory().Overwrite(a.output_gradient, early);
    CallContext context = calls.ContextFor(a);
    calls.Backward(a);  // Compiles, and waits for the writes.
    context.stream = other->queue();
    const auto call = [&] { return AttendBackward(*device(), a, context); };
    for (const Queued& run : {Queued(call), Must(other->Record(call))}) {
      ASSERT_OK(other->Write(a.output_gradient.data, early.data(),
                             early.byte_size()));
      ASSERT_OK(other->Zero(a.key_gradient.data, c.key.byte_size()));
      // Long fills hold the stream up; on any other the call would run first.
      for (int i = 0; i < 30; ++i)
        ASSERT_OK(other->Zero(ballast.get(), ballast_bytes));
      ASSERT_OK(other->Write(a.output_gradient.data, c.upstream.data(),
                             c.upstream.byte_size()));
      ASSERT_OK(run());
      char byte = 0;
      ASSERT_OK(other->Read(&byte, ballast.get(), 1));
      ExpectNear(calls.Gradients(a), c.Expected());
    }
  }
}

TEST_P(BackwardTest, ErrorsNameTheirCause) {
  Calls calls(device());
  const GradientCase c(DType::kF16, {1, 2, 1, 5, 7}, {});
  const BackwardArguments good = calls.Fresh(calls.Forward(c));
  const CallContext context = calls.ContextFor(good);
  const auto with = [&](const std::function<void(BackwardArguments&)>& change) {
    BackwardArguments a = good;
    change(a);
    return AttendBackward(*device(), a, context);
  };
  EXPECT_ERROR(with([](auto& a) { a.output = {}; }), "output is missing");
  EXPECT_ERROR(with([](auto& a) { a.output_gradient.data = nullptr; }),
               "attention backward: output_gradient is at 0x0");
  EXPECT_ERROR(with([](auto& a) { a.key_gradient = a.query_gradient; }),
               "key_gradient is f16[1,2,5,64], not f16[1,1,7,64]");
  EXPECT_ERROR(with([](auto& a) { a.query_gradient.strides[1] = 0; }),
               "query_gradient has stride 0 on axis 1");
  EXPECT_ERROR(with([](auto& a) { a.log_sum_exp.dtype = DType::kF16; }),
               "log_sum_exp is f16[1,2,5], not f32[1,2,5]");
  EXPECT_ERROR(
      with([](auto& a) { a.options.window = a.options.kept_prefix = 2; }),
      "does not take kept_prefix");
  EXPECT_ERROR(with([](auto& a) { a.options.empty_row = EmptyRow::kMean; }),
               "empty_row is mean");
  EXPECT_ERROR(with([](auto& a) { a.options.kernel = kFlashPrompt; }),
               "no backward attention kernel named \"flash_prompt\"");
  EXPECT_ERROR(AttendBackward(*device(), good, {}), "the workspace is 0 bytes");
  for (const Tensor& gradient : calls.Gradients(good))
    EXPECT_TRUE(std::isnan(gradient.GetDouble(0)));
}

GRAFT_ON_EVERY_ARCHITECTURE(BackwardTest);

TEST(BackwardGateTest, CudnnNeedsLeaveToVaryAndTheLogSumExp) {
  alignas(16) std::array<char, 16> memory = {};
  const auto route =
      [&](int sm, DType dtype, int64_t width,
          const std::function<void(BackwardArguments&)>& change) {
        const TensorRef x =
            TensorRef::Dense(&memory, dtype, {2, 16, 8192, width});
        BackwardArguments a{
            x, x, x, x, TensorRef::Dense(&memory, DType::kF32, {2, 16, 8192}),
            x, x, x, x};
        change(a);
        DeviceInfo gpu = TypicalGpu(sm);
        gpu.libraries.emplace(kCudnn);
        const auto kernels = Candidates(Must(CheckCall(a)), gpu);
        return kernels.ok() ? kernels->front() : Message(kernels.status());
      };
  const auto as_is = [](BackwardArguments&) {};
  const auto varying = [](BackwardArguments& a) { a.deterministic = false; };
  EXPECT_EQ(route(90, DType::kBF16, 128, as_is), kBackwardHopper);
  EXPECT_EQ(route(90, DType::kBF16, 128, varying), kBackwardCudnn);
  EXPECT_EQ(route(90, DType::kBF16, 128,
                  [&](BackwardArguments& a) {
                    varying(a);
                    for (TensorRef* tensor :
                         {&a.query, &a.key, &a.value, &a.output, &a.log_sum_exp,
                          &a.output_gradient, &a.query_gradient,
                          &a.key_gradient, &a.value_gradient})
                      tensor->shape[2] = 1024;
                  }),
            kBackwardHopper);
  EXPECT_EQ(route(100, DType::kF16, 64, as_is), kBackwardMma);
  EXPECT_EQ(route(100, DType::kF16, 64, varying), kBackwardCudnn);
  EXPECT_EQ(route(80, DType::kF32, 32, varying), kBackwardTf32);
  EXPECT_EQ(route(75, DType::kF16, 64, varying), kBackwardGeneral);
  EXPECT_EQ(route(100, DType::kF16, 64,
                  [&](BackwardArguments& a) {
                    varying(a);
                    a.log_sum_exp = {};
                  }),
            kBackwardMma);
  EXPECT_EQ(route(90, DType::kF16, 64,
                  [](auto& a) { a.options.kernel = kBackwardCudnn; }),
            "backward_cudnn does not take deterministic");
  EXPECT_THAT(route(90, DType::kF16, 256, as_is),
              testing::HasSubstr("takes head dim"));
}

}  // namespace
}  // namespace graft::test

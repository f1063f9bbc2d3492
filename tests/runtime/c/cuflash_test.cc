// The CuFlash interface, through libgraft.
#include <cmath>
#include <latch>
#include <numeric>
#include <thread>

#include "cuflash/flash_attention.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/c_api.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

using cuflash::FlashAttentionError;
using enum FlashAttentionError;

struct FlashSizes {
  int batch = 1;
  int heads = 1;
  int length = 1;
  int head_dim = 32;
  float scale = 1;
  bool causal = false;
};

// Q, K, V, O, L, dO, dQ, dK and dV.
using FlashPointers = std::array<void*, 9>;

template <class T, class L>
struct FlashForm {
  static FlashAttentionError Forward(const FlashPointers& p,
                                     const FlashSizes& s, cudaStream_t stream) {
    const auto at = [&](int i) { return static_cast<T*>(p[i]); };
    return cuflash::flash_attention_forward(
        at(0), at(1), at(2), at(3), static_cast<L*>(p[4]), s.batch, s.heads,
        s.length, s.head_dim, s.scale, s.causal, stream);
  }
  static FlashAttentionError Backward(const FlashPointers& p,
                                      const FlashSizes& s,
                                      cudaStream_t stream) {
    const auto at = [&](int i) { return static_cast<T*>(p[i]); };
    return cuflash::flash_attention_backward(
        at(0), at(1), at(2), at(3), static_cast<L*>(p[4]), at(5), at(6), at(7),
        at(8), s.batch, s.heads, s.length, s.head_dim, s.scale, s.causal,
        stream);
  }
};

struct Overload {
  DType dtype;
  DType sum_dtype;
  decltype(&FlashForm<float, float>::Forward) forward;
  decltype(forward) backward;

  template <class T, class L>
  static constexpr Overload Of(DType dtype, DType sum_dtype) {
    return {dtype, sum_dtype, FlashForm<T, L>::Forward,
            FlashForm<T, L>::Backward};
  }
};

constexpr std::array kOverloads = {
    Overload::Of<float, float>(DType::kF32, DType::kF32),
    Overload::Of<half, half>(DType::kF16, DType::kF16),
    Overload::Of<half, float>(DType::kF16, DType::kF32),
    Overload::Of<__nv_bfloat16, __nv_bfloat16>(DType::kBF16, DType::kBF16),
    Overload::Of<__nv_bfloat16, float>(DType::kBF16, DType::kF32)};
constexpr Overload kAllHalf = kOverloads[1];

// For calls that are refused before any tensor is touched.
FlashPointers Untouched() {
  FlashPointers pointers;
  pointers.fill(reinterpret_cast<void*>(256));
  return pointers;
}

TEST(CuflashErrorTest, CodesHaveTheirValuesAndDistinctTexts) {
  std::set<std::string> texts;
  int value = 0;
  for (const FlashAttentionError error :
       {SUCCESS, INVALID_DIMENSION, DIMENSION_MISMATCH, NULL_POINTER,
        CUDA_ERROR, OUT_OF_MEMORY, UNSUPPORTED_HEAD_DIM, UNSUPPORTED_DTYPE}) {
    EXPECT_EQ(static_cast<int>(error), value++);
    texts.insert(cuflash::get_error_string(error));
  }
  texts.insert(cuflash::get_error_string(static_cast<FlashAttentionError>(-1)));
  EXPECT_EQ(texts.size(), 9);
}

TEST(CuflashErrorTest, ANullPointerComesBeforeEveryOtherFault) {
  for (const Overload& form : kOverloads) {
    for (size_t i = 0; i < 9; ++i) {
      FlashPointers pointers = Untouched();
      pointers[i] = nullptr;
      const FlashSizes bad = {0, 1, 1, 48, -1};
      EXPECT_EQ(form.forward(pointers, bad, nullptr),
                i < 5 ? NULL_POINTER : INVALID_DIMENSION);
      EXPECT_EQ(form.backward(pointers, bad, nullptr), NULL_POINTER);
    }
  }
  EXPECT_STREQ(graft_last_error(), "dV is null");
  half* const x = static_cast<half*>(Untouched()[0]);
  EXPECT_EQ(cuflash::flash_attention_forward(x, x, x, x, nullptr, 1, 1, 1, 32,
                                             1, true),
            NULL_POINTER);
}

TEST(CuflashErrorTest, SizesComeBeforeTheHeadDimAndThatBeforeTheScale) {
  for (const auto& [sizes, expected] :
       {std::pair(FlashSizes{0, 1, 1, 48}, INVALID_DIMENSION),
        {{1, -1, 1, 48}, INVALID_DIMENSION},
        {{1, 1, 0, 48}, INVALID_DIMENSION},
        {{1, 1, 1, 0}, INVALID_DIMENSION},
        {{1, 1, 1, 48, -1}, UNSUPPORTED_HEAD_DIM},
        {{1, 1, 1, 256}, UNSUPPORTED_HEAD_DIM},
        {{1, 1, 1, 64, -1}, INVALID_DIMENSION},
        {{1, 1, 1, 64, NAN}, INVALID_DIMENSION},
        {{1, 1, 1, 64, INFINITY}, INVALID_DIMENSION},
        {{INT32_MAX, INT32_MAX, INT32_MAX, 64}, INVALID_DIMENSION}}) {
    for (const Overload& form : kOverloads) {
      EXPECT_EQ(form.forward(Untouched(), sizes, nullptr), expected);
      EXPECT_EQ(form.backward(Untouched(), sizes, nullptr), expected);
    }
  }
}

TEST(CuflashErrorTest, TheCSymbolsReturnTheSameValues) {
  auto* const f = static_cast<float*>(Untouched()[0]);
  auto* const h = static_cast<half*>(Untouched()[0]);
  EXPECT_EQ(cuflash_attention_forward_f32(f, f, f, f, f, 1, 1, 1, 7, 1, true,
                                          nullptr),
            6);
  EXPECT_EQ(cuflash_attention_forward_f16(h, h, h, h, h, 0, 1, 1, 32, 1, true,
                                          nullptr),
            1);
  EXPECT_EQ(cuflash_attention_backward_f32(f, f, f, f, f, f, f, f, nullptr, 1,
                                           1, 1, 32, 1, true, nullptr),
            3);
  EXPECT_EQ(cuflash::cuflash_attention_backward_f16(
                h, h, h, h, h, h, h, h, h, 1, 1, 1, 32, -1, true, nullptr),
            1);
}

TEST(CuflashErrorTest, WithoutAGpuASoundCallIsACudaError) {
  if (!cuda::UsableGpus().empty()) GTEST_SKIP() << "there is a GPU";
  EXPECT_EQ(kAllHalf.forward(Untouched(), {}, nullptr), CUDA_ERROR);
  EXPECT_THAT(graft_last_error(), testing::ContainsRegex("driver|NVRTC"));
}

// Random inputs and poisoned outputs of both passes.
class TrainingStep {
 public:
  TrainingStep(Device& device, const Overload& form, const FlashSizes& sizes,
               uint64_t seed = 0)
      : memory_(device), form_(form), sizes_(sizes) {
    Random random(seed);
    const Extents rows = {sizes.batch, sizes.heads, sizes.length};
    const Extents shape = {rows[0], rows[1], rows[2], sizes.head_dim};
    for (size_t i = 0; i < tensors_.size(); ++i) {
      tensors_[i] = i < 3 || i == 5
                        ? memory_.Put(random.Values(form.dtype, shape))
                    : i == 4 ? memory_.Poisoned(form.sum_dtype, rows)
                             : memory_.Poisoned(form.dtype, shape);
    }
    // A read waits for the writes, which are on the device's own queue.
    memory_.Get(tensors_[4]);
  }

  FlashAttentionError Queue(cudaStream_t stream) const {
    FlashPointers pointers;
    for (size_t i = 0; i < pointers.size(); ++i) pointers[i] = tensors_[i].data;
    const FlashAttentionError error = form_.forward(pointers, sizes_, stream);
    return error != SUCCESS ? error : form_.backward(pointers, sizes_, stream);
  }

  const TensorRef& query() const { return tensors_[0]; }
  std::vector<Tensor> Read() {
    std::vector<Tensor> all;
    all.reserve(tensors_.size());
    for (const TensorRef& tensor : tensors_) all.push_back(memory_.Get(tensor));
    return all;
  }

  void ExpectRight() {
    const std::vector<Tensor> got = Read();
    std::array<reference::Array, 3> inputs;
    for (size_t i = 0; i < inputs.size(); ++i)
      inputs[i] = reference::Array::From(got[i]);
    const Attention op{.scale = sizes_.scale, .causal = sizes_.causal};
    const std::vector<reference::Array> gradients =
        reference::AttendBackward(op, inputs, reference::Array::From(got[5]));
    for (const auto& [i, expected] :
         {std::pair(3, Must(reference::Attend(op, inputs))),
          {4, LogSumExp(inputs[0], inputs[1])},
          {6, gradients[0]},
          {7, gradients[1]},
          {8, gradients[2]}}) {
      EXPECT_TRUE(Near(got[i], expected, reference::Tolerance(form_.dtype)))
          << "tensor " << i << " of " << got[0].type().ToString();
    }
  }

 private:
  reference::Array LogSumExp(const reference::Array& query,
                             const reference::Array& key) const {
    reference::Array sums{tensors_[4].shape};
    const int64_t width = sizes_.head_dim;
    for (int64_t row = 0; row < tensors_[4].size(); ++row) {
      const double* q = &query.values[row * width];
      const int64_t first = row - row % sizes_.length;
      const int64_t end = sizes_.causal ? row + 1 : first + sizes_.length;
      double sum = 0;
      for (int64_t j = first; j < end; ++j) {
        sum += std::exp(
            sizes_.scale *
            std::inner_product(q, q + width, &key.values[j * width], 0.0));
      }
      sums.values.push_back(std::log(sum));
    }
    return sums;
  }

  DeviceTensors memory_;
  Overload form_;
  FlashSizes sizes_;
  std::array<TensorRef, 9> tensors_;
};

class CuflashTest : public DeviceTest {
 protected:
  static constexpr FlashSizes kSizes = {2, 1, 77, 64, 0.125, true};

  static cuda::Gpu& gpu() { return *Must(cuda::Gpu::Open(0)); }
};

TEST_P(CuflashTest, EveryOverloadMatchesTheReferenceOnTheDefaultStream) {
  for (const auto& [form, sizes] :
       {std::pair(kOverloads[0], FlashSizes{1, 2, 45, 32, 0.2, true}),
        {kOverloads[1], kSizes},
        {kOverloads[2], {1, 2, 130, 64, 0.125, false}},
        {kOverloads[3], {1, 1, 70, 128, 0.09, true}},
        {kOverloads[4], {2, 1, 33, 128, 0.09, false}}}) {
    TrainingStep step(*device(), form, sizes);
    ASSERT_EQ(step.Queue(nullptr), SUCCESS) << graft_last_error();
    ASSERT_OK(gpu().Wait(nullptr));
    step.ExpectRight();
  }
}

TEST_P(CuflashTest, AScaleOfZeroIsTakenAsGiven) {
  TrainingStep step(*device(), kOverloads[0], {1, 2, 45, 32, 0, true});
  ASSERT_EQ(step.Queue(nullptr), SUCCESS) << graft_last_error();
  ASSERT_OK(gpu().Wait(nullptr));
  step.ExpectRight();
}

TEST_P(CuflashTest, SeesWhatItsStreamWroteLate) {
  const auto stream = Must(gpu().NewStream());
  TrainingStep step(*device(), kAllHalf, kSizes);
  ASSERT_EQ(step.Queue(stream.get()), SUCCESS) << graft_last_error();
  // Long fills hold the stream up; on any other the calls would run first.
  constexpr int64_t kBytes = int64_t{1} << 30;
  const Buffer ballast = Must(gpu().Allocate(kBytes));
  for (int i = 0; i < 30; ++i)
    ASSERT_OK(gpu().Fill(ballast.get(), 0, kBytes, stream.get()));
  ASSERT_OK(gpu().Fill(step.query().data, 0x34, step.query().size() * 2,
                       stream.get()));
  ASSERT_EQ(step.Queue(stream.get()), SUCCESS);
  ASSERT_OK(gpu().Wait(stream.get()));
  step.ExpectRight();
}

TEST_P(CuflashTest, AFirstCallCanBeCapturedAndReplayed) {
  const auto stream = Must(gpu().NewStream());
  TrainingStep step(*device(), kAllHalf, kSizes);
  const cuda::Recording recording = Must(gpu().Record(stream.get(), [&] {
    return step.Queue(stream.get()) == SUCCESS
               ? absl::OkStatus()
               : absl::InternalError(graft_last_error());
  }));
  EXPECT_TRUE(std::isnan(step.Read()[3].GetDouble(0)));
  for (const uint8_t byte : {0x34, 0xb0}) {
    ASSERT_OK(gpu().Fill(step.query().data, byte, step.query().size() * 2,
                         stream.get()));
    ASSERT_OK(gpu().Replay(recording, stream.get()));
    ASSERT_OK(gpu().Wait(stream.get()));
    step.ExpectRight();
  }
}

// The threads go first, so that they also meet at the library's first use.
TEST_P(CuflashTest, EightThreadsOnEightStreamsGiveTheBitsOfOne) {
  constexpr int kThreads = 8;
  std::vector<TrainingStep> steps;
  steps.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i)
    steps.emplace_back(*device(), kAllHalf, kSizes, i);
  std::latch start(kThreads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (const TrainingStep& step : steps) {
    threads.emplace_back([&] {
      const auto stream = Must(gpu().NewStream());
      start.arrive_and_wait();
      for (int i = 0; i < 10; ++i)
        EXPECT_EQ(step.Queue(stream.get()), SUCCESS) << graft_last_error();
      EXPECT_OK(gpu().Wait(stream.get()));
    });
  }
  threads.clear();
  for (int i = 0; i < kThreads; ++i) {
    TrainingStep alone(*device(), kAllHalf, kSizes, i);
    ASSERT_EQ(alone.Queue(nullptr), SUCCESS);
    ASSERT_OK(gpu().Wait(nullptr));
    EXPECT_TRUE(steps[i].Read() == alone.Read()) << "thread " << i;
  }
}

TEST_P(CuflashTest, OutOfMemoryIsReportedAndLeavesTheGpuUsable) {
  // The f32 copy of L would take 512 GiB.
  EXPECT_EQ(kAllHalf.forward(Untouched(), {1 << 12, 32, 1 << 20, 32}, nullptr),
            OUT_OF_MEMORY);
  EXPECT_THAT(graft_last_error(), testing::HasSubstr("549755813888 bytes"));
  TrainingStep step(*device(), kAllHalf, kSizes);
  ASSERT_EQ(step.Queue(nullptr), SUCCESS) << graft_last_error();
  ASSERT_OK(gpu().Wait(nullptr));
  step.ExpectRight();
}

INSTANTIATE_TEST_SUITE_P(, CuflashTest, testing::Values("cuda"), DeviceName);

}  // namespace
}  // namespace graft::test

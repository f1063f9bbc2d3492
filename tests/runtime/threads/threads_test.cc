// Sessions, decoders and direct calls on several threads at once. The `thread`
// preset builds this with ThreadSanitizer.
#include <future>

#include "graft/frontends/model_file.h"
#include "graft/runtime/calls/managed_call.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/verify/sample_inputs.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

constexpr int kThreads = 4;

// The first calls are the concurrent ones, so that they also race to set up
// whatever the process shares.
template <class Work>
void ExpectTheSameTogetherAsAlone(Work work) {
  std::vector<std::future<decltype(work(0))>> running;
  running.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i)
    running.push_back(std::async(std::launch::async, work, i));
  for (const auto& one : running) one.wait();
  for (int i = 0; i < kThreads; ++i) EXPECT_EQ(running[i].get(), work(i)) << i;
}

ArmPolicy ArmOf(int thread) {
  return thread % 2 == 0 ? ArmPolicy::kFused : ArmPolicy::kDecomposed;
}

class ThreadsTest : public DeviceTest {
 protected:
  const Graph model_ = Must(LoadModel(Example("tiny-llama/model.onnx")));
};

TEST_P(ThreadsTest, SessionsShareAModel) {
  const TensorMap inputs = Must(SampleInputs(
      model_, SampleSizes(model_, DefaultPhases(model_)[0], {2, 9, 40}), 9));
  ExpectTheSameTogetherAsAlone([&](int thread) {
    Session session =
        Must(Session::CreateFor(model_, inputs, OpenAnother(), ArmOf(thread)));
    Must(session.Run(inputs));
    return Must(session.Run(inputs));
  });
}

TEST_P(ThreadsTest, DecodersShareAModel) {
  ExpectTheSameTogetherAsAlone([&](int thread) {
    Decoder decoder = Must(Decoder::Create(
        model_, OpenAnother(), {.arm = ArmOf(thread), .capacity = 64}));
    Must(decoder.Feed(Tokens(10, thread)));
    return Must(decoder.Generate(12, {.sampling = {.temperature = 1}}));
  });
}

GRAFT_ON_BOTH_BACKENDS(ThreadsTest);

TEST(DirectThreadsTest, CallsShareTheCpu) {
  ExpectTheSameTogetherAsAlone([](int thread) {
    Tensor x = Random(thread).Values(DType::kF32, {1, 4, 150, 32});
    Tensor y(DType::kF32, x.shape());
    const auto view = [](Tensor& tensor) {
      return TensorRef::Dense(tensor.mutable_data(), tensor.dtype(),
                              tensor.shape());
    };
    Must(ManagedCall(*Must(SharedDevice(Backend::kCpu, 0)),
                     FlashArguments{.query = view(x),
                                    .key = view(x),
                                    .value = view(x),
                                    .output = view(y)},
                     nullptr));
    return y;
  });
}

}  // namespace
}  // namespace graft::test

// The engine of the C interface, through libgraft.
#include <map>

#include "graft/c_api.h"
#include "graft/frontends/model_file.h"
#include "graft/runtime/decoder.h"
#include "graft/tests/support/c_tensors.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

class CEngineTest : public DeviceTest {
 protected:
  static std::string Path() { return Example("tiny-llama/model.onnx"); }

  graft_status Open(const graft_engine_options* own = nullptr) {
    const graft_options options = {
        .size = sizeof(options), .device = GetParam(), .capacity = 48};
    graft_engine* made = nullptr;
    const graft_status status =
        graft_engine_open(Path().c_str(), nullptr, &options, own, &made);
    engine_.reset(made);
    return status;
  }

  int64_t Add(const Tokens& prompt, graft_request_options options) {
    options.size = sizeof(options);
    int64_t request = -1;
    EXPECT_EQ(graft_engine_add(engine(), prompt.data(), prompt.size(), &options,
                               &request),
              GRAFT_OK)
        << graft_last_error();
    return request;
  }

  // Until there is an event.
  const graft_event& Next() {
    do {
      if (graft_engine_idle(engine()) != 0 ||
          graft_engine_step(engine()) != GRAFT_OK)
        throw std::runtime_error(graft_last_error());
    } while (graft_engine_event(engine(), 0) == nullptr);
    return *graft_engine_event(engine(), 0);
  }

  std::map<int64_t, Tokens> RunAll() {
    std::map<int64_t, Tokens> tokens;
    while (graft_engine_idle(engine()) == 0) {
      Next();
      for (size_t i = 0; const auto* e = graft_engine_event(engine(), i); ++i) {
        tokens[e->request].push_back(e->token);
        finishes_[e->request] = e->finish;
      }
    }
    return tokens;
  }

  Tokens Alone(const Tokens& prompt, int64_t count,
               const Sampling& sampling = {}) {
    Decoder decoder = Must(
        Decoder::Create(Must(LoadModel(Path())), device(), {.capacity = 48}));
    Must(decoder.Feed(prompt));
    return Must(decoder.Generate(count, {.sampling = sampling}))[0];
  }

  graft_engine* engine() { return engine_.get(); }

  std::unique_ptr<graft_engine, void (*)(graft_engine*)> engine_{
      nullptr, graft_engine_free};
  std::map<int64_t, graft_finish> finishes_;
};

TEST_P(CEngineTest, GivesEachRequestTheTokensOfADecoder) {
  ASSERT_EQ(Open(), GRAFT_OK) << graft_last_error();
  EXPECT_EQ(graft_engine_capacity(engine()), 48);
  EXPECT_STREQ(graft_engine_why_unpacked(engine()), "");
  const int64_t stop = 61;
  const int64_t stopped = Add({5, 17, 42}, {.stop = &stop, .stop_count = 1});
  const int64_t sampled = Add({9}, {.max_new = 6,
                                    .temperature = 1.5,
                                    .top_k = 20,
                                    .top_p = 0.9,
                                    .min_p = 0.01,
                                    .repetition_penalty = 1.3,
                                    .seed = 7});
  std::map<int64_t, Tokens> tokens = RunAll();
  EXPECT_EQ(tokens[stopped], (Tokens{77, 16, 61}));
  EXPECT_EQ(finishes_[stopped], GRAFT_FINISH_STOP);
  EXPECT_EQ(tokens[sampled], Alone({9}, 6, {1.5, 20, 0.9, 7, 0.01, 1.3}));
  EXPECT_EQ(finishes_[sampled], GRAFT_FINISH_LENGTH);
  const graft_stats& stats = *graft_engine_stats(engine());
  EXPECT_EQ(stats.generated_tokens, 9);
  EXPECT_EQ(stats.running + stats.waiting + stats.used_pages, 0);
}

TEST_P(CEngineTest, BiasesMasksScoresAndCancels) {
  ASSERT_EQ(Open(), GRAFT_OK) << graft_last_error();
  const int64_t favoured = 3;
  const double bias = 100;
  const int64_t request = Add({5, 17, 42}, {.bias_tokens = &favoured,
                                            .biases = &bias,
                                            .bias_count = 1,
                                            .top_count = 2});
  const graft_event& first = Next();
  EXPECT_EQ(first.token, favoured);
  EXPECT_EQ(first.error, GRAFT_OK);
  EXPECT_STREQ(first.message, "");
  ASSERT_EQ(first.top_count, 2);
  EXPECT_EQ(first.top[0].token, 77);
  EXPECT_GT(first.top[0].logprob, first.logprob);

  const std::array<uint32_t, 2> only_33 = {0, 2};
  EXPECT_EQ(graft_engine_allow(engine(), request, only_33.data(), 2), GRAFT_OK);
  EXPECT_EQ(Next().token, 33);
  EXPECT_EQ(graft_engine_allow(engine(), request, nullptr, 0), GRAFT_OK);
  EXPECT_EQ(Next().token, favoured);

  EXPECT_EQ(graft_engine_cancel(engine(), request), GRAFT_OK);
  EXPECT_NE(graft_engine_idle(engine()), 0);
  EXPECT_C_ERROR(graft_engine_cancel(engine(), request), GRAFT_NOT_FOUND,
                 "not running");
  EXPECT_EQ(graft_engine_allow(engine(), request, nullptr, 0), GRAFT_NOT_FOUND);
}

TEST_P(CEngineTest, TakesADraftModel) {
  const std::string path = Path();
  graft_engine_options own = {
      .size = sizeof(own), .draft_tokens = 3, .draft_path = path.c_str()};
  ASSERT_EQ(Open(&own), GRAFT_OK) << graft_last_error();
  const int64_t request = Add({5, 17, 42}, {.max_new = 12});
  EXPECT_EQ(RunAll()[request], Alone({5, 17, 42}, 12));
  EXPECT_GT(graft_engine_stats(engine())->accepted_tokens, 0);

  own.draft_path = "absent.onnx";
  EXPECT_C_ERROR(Open(&own), GRAFT_NOT_FOUND, "the draft model");
  EXPECT_EQ(engine(), nullptr);
}

TEST_P(CEngineTest, BadArgumentsAreNamedAndChangeNothing) {
  const graft_engine_options unsized = {};
  EXPECT_C_ERROR(Open(&unsized), GRAFT_INVALID_ARGUMENT, "engine_options.size");
  graft_engine* none = nullptr;
  EXPECT_C_ERROR(graft_engine_create(nullptr, nullptr, nullptr, &none),
                 GRAFT_INVALID_ARGUMENT, "model is null");
  EXPECT_C_ERROR(graft_engine_step(nullptr), GRAFT_INVALID_ARGUMENT,
                 "engine is null");

  ASSERT_EQ(Open(), GRAFT_OK) << graft_last_error();
  const Tokens twice = {4, 4};
  const std::array<double, 2> biases = {1, 2};
  graft_request_options options = {
      .size = sizeof(options), .bias_tokens = twice.data(), .bias_count = 2};
  int64_t request = 0;
  const auto add = [&](const int64_t* prompt) {
    return graft_engine_add(engine(), prompt, 1, &options, &request);
  };
  EXPECT_C_ERROR(add(nullptr), GRAFT_INVALID_ARGUMENT, "prompt is null");
  EXPECT_C_ERROR(add(twice.data()), GRAFT_INVALID_ARGUMENT, "biases is null");
  options.biases = biases.data();
  EXPECT_C_ERROR(add(twice.data()), GRAFT_INVALID_ARGUMENT, "has 4 twice");
  options.bias_count = 0;
  const int64_t outside = graft_engine_vocabulary(engine());
  EXPECT_NE(add(&outside), GRAFT_OK);
  EXPECT_EQ(request, -1);
  EXPECT_NE(graft_engine_idle(engine()), 0);
}

GRAFT_ON_BOTH_BACKENDS(CEngineTest);

}  // namespace
}  // namespace graft::test

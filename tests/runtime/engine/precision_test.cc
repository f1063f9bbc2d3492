// An exported model in narrow types, on the kernels that real ones take.
#include "graft/frontends/quantise_weights.h"
#include "graft/passes/convert_precision.h"
#include "graft/tests/runtime/engine/engine_case.h"

namespace graft::test {
namespace {

class PrecisionTest : public EngineCase {
 protected:
  static double LogProbability(const std::vector<double>& logits,
                               int64_t token) {
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    return logits[token] - std::log(total);
  }

  // The error of the log-probabilities against f32, over that of the model in
  // bf16 with nothing fused.
  double ErrorRatio(Tokens text, const std::vector<Event>& events) {
    double own = 0;
    double plain = 0;
    for (const Event& event : events) {
      Must(event.error);
      const std::vector<double> exact = oracle_.Logits(text);
      const std::vector<double> rounded = half_oracle_.Logits(text);
      for (const auto& [token, logprob] : event.top) {
        const double wanted = LogProbability(exact, token);
        own = std::hypot(own, logprob - wanted);
        plain = std::hypot(plain, LogProbability(rounded, token) - wanted);
      }
      text.push_back(event.token);
    }
    return own / plain;
  }

  const Graph model_ =
      Must(LoadGenerativeModel(Example("tiny-llama/model.onnx"))).decoder;
  const Graph half_ = Must(ConvertPrecision(model_, DType::kBF16));
  Oracle oracle_{{model_}};
  Oracle half_oracle_{{half_}};
};

TEST_P(PrecisionTest, EveryBucketGivesTheModelsLogits) {
  Engine engine =
      Make(half_, {.capacity = 128, .max_requests = 150, .step_tokens = 300});
  Random random(1);
  std::vector<Tokens> prompts;
  for (int64_t i = 0; i < 150; ++i) {
    prompts.push_back(RandomTokens(random, i % 25 == 0 ? 90 : random.Int(1, 9),
                                   engine.vocabulary()));
    Must(engine.Add(prompts.back(),
                    {.max_new = 300 / (160 - i) + 5, .logprobs = 20}));
  }
  for (const auto& [id, events] : Drain(engine)) {
    if (id % 25 == 0 || id > 146) {
      EXPECT_LT(ErrorRatio(prompts[id], events), 1.5) << id;
    }
  }
}

TEST_P(PrecisionTest, AnFp8CacheTakesHalfTheMemory) {
  EngineOptions options = Small();
  options.page_tokens = 16;
  const int64_t whole = Make(half_, options).stats().cache_bytes;
  options.fp8_cache = true;
  Engine engine = Make(half_, options);
  EXPECT_EQ(2 * engine.stats().cache_bytes, whole);
  Random random(2);
  const Tokens prompt = RandomTokens(random, 60, engine.vocabulary());
  // It has four bits fewer.
  EXPECT_LT(ErrorRatio(prompt,
                       Answer(engine, prompt, {.max_new = 8, .logprobs = 20})),
            16);
}

TEST_P(PrecisionTest, AnInvariantRequestHasTheSameBitsInAnyCompany) {
  using namespace layered;  // NOLINT(google-build-using-namespace)
  const Graph models[] = {
      model_, half_, Must(QuantiseWeights(half_, "int4:32")),
      Model{{kWideWindow, kExperts, kConvolution, kDeltaRule, kFull}, true}
          .Build()};
  for (const Graph& model : models) {
    Engine engine = Make(model, {.capacity = 100,
                                 .max_requests = 24,
                                 .step_tokens = 70,
                                 .page_tokens = 8,
                                 .cache_tokens = 400,
                                 .batch_invariant = true});
    Random random(3);
    const Tokens prompt = RandomTokens(random, 45, engine.vocabulary());
    const RequestOptions options{
        .max_new = 20, .sampling = {.temperature = 1}, .logprobs = 16};
    const std::vector<Event> alone = Answer(engine, prompt, options);
    for (const int64_t others : {0, 3, 23}) {
      for (int64_t i = 0; i < others; ++i)
        Must(engine.Add(
            RandomTokens(random, random.Int(1, 30), engine.vocabulary()),
            {random.Int(1, 60)}));
      const std::vector<Event> beside = Answer(engine, prompt, options);
      ASSERT_EQ(TokensOf(beside), TokensOf(alone));
      for (size_t i = 0; i < alone.size(); ++i)
        ASSERT_EQ(beside[i].top, alone[i].top) << &model - models << ", " << i;
    }
    EXPECT_GT(engine.stats().cached_tokens, 0);
    EXPECT_GT(engine.stats().preemptions, 0);
  }
}

TEST_P(PrecisionTest, StepsOfKnownSizesSetNothingUp) {
  Engine engine = Make(half_);
  const auto serve = [&](int64_t token) {
    for (const int64_t count : {30, 20, 10})
      Must(engine.Add(Tokens(count, token + count), {count}));
    Drain(engine);
    return device()->counts();
  };
  serve(1);
  const DeviceCounts warm = serve(2);
  EXPECT_EQ(serve(3), warm);
  EXPECT_EQ(engine.stats().recordings > 0, on_gpu());
}

GRAFT_ON_BOTH_BACKENDS(PrecisionTest);

}  // namespace
}  // namespace graft::test

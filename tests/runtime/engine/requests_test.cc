// What a request may ask for, and what becomes of a bad one.
#include <cmath>
#include <numeric>

#include "graft/runtime/engine/drafts.h"
#include "graft/tests/runtime/engine/engine_case.h"

namespace graft::test {
namespace {

using namespace layered;  // NOLINT(google-build-using-namespace)

class RequestTest : public EngineCase {
 protected:
  const Graph model_ = Model{{kPositions, kFull}}.Build();
  const Tokens prompt_ = {3, 1, 4, 1, 5};
};

TEST_P(RequestTest, PenaltiesAndBiasesApplyInTheirOrder) {
  const RequestOptions options{.max_new = 40,
                               .sampling = {.repetition_penalty = 1.2},
                               .frequency_penalty = 0.3,
                               .presence_penalty = -0.5,
                               .logit_bias = {{2, 1.5}, {4, -kInfinity}}};
  Oracle oracle({model_});
  Tokens text = prompt_;
  Tokens wanted;
  while (std::ssize(wanted) < options.max_new) {
    std::vector<double> logits = oracle.Logits(text);
    for (int64_t token = 0; token < kVocabulary; ++token) {
      double& logit = logits[token];
      const auto count = static_cast<double>(std::ranges::count(wanted, token));
      if (std::ranges::count(text, token) > 0)
        logit *= logit < 0 ? 1.2 : 1 / 1.2;
      logit -= 0.3 * count - (count > 0 ? 0.5 : 0);
    }
    logits[2] += 1.5;
    logits[4] = -kInfinity;
    wanted.push_back(std::ranges::max_element(logits) - logits.begin());
    text.push_back(wanted.back());
  }
  for (const int64_t guesses : {0, 3}) {
    EngineOptions engine_options = Small();
    engine_options.draft_tokens = guesses;
    Engine engine = Make(model_, engine_options);
    Must(engine.Add(prompt_, {.max_new = 20}));
    EXPECT_EQ(TokensOf(Answer(engine, prompt_, options)), wanted);
  }
}

TEST_P(RequestTest, LogProbabilitiesAreTheModels) {
  Engine engine = Make(model_);
  Must(engine.Add(Tokens{7}, {.max_new = 3, .logprobs = 9}));
  Must(engine.Add(Tokens{8}, {.max_new = 5}));
  Oracle oracle({model_});
  Tokens text = prompt_;
  for (const Event& event : Answer(engine, prompt_,
                                   {.max_new = 6,
                                    .sampling = {.temperature = 4},
                                    .logit_bias = {{0, 3}},
                                    .logprobs = 3})) {
    const std::vector<double> logits = oracle.Logits(text);
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    EXPECT_NEAR(event.logprob, logits[event.token] - std::log(total), 1e-4);
    std::vector<double> sorted = logits;
    std::ranges::sort(sorted, std::greater());
    ASSERT_EQ(event.top.size(), 3);
    for (size_t i = 0; i < 3; ++i) {
      EXPECT_EQ(logits[event.top[i].token], sorted[i]);
      EXPECT_NEAR(event.top[i].logprob, sorted[i] - std::log(total), 1e-4);
    }
    text.push_back(event.token);
  }
}

TEST_P(RequestTest, AMaskHoldsFromTheNextTokenOn) {
  Engine engine = Make(model_);
  const RequestId free = Must(engine.Add(prompt_, {.max_new = 12}));
  const RequestId held =
      Must(engine.Add(prompt_, {.max_new = 12, .allowed = {1}}));
  Events events;
  while (!engine.idle()) {
    Collect(engine, events);
    const size_t next = events[held].size();
    if (next < 12) {
      ASSERT_OK(engine.Allow(held, {1U << next}));
    }
  }
  Tokens counted(12);
  std::iota(counted.begin(), counted.end(), 0);
  EXPECT_EQ(TokensOf(events[held]), counted);
  EXPECT_EQ(TokensOf(events[free]), Oracle({model_}).Answer(prompt_, {12}));
  EXPECT_TRUE(absl::IsNotFound(engine.Allow(held, {1})));
}

TEST_P(RequestTest, TheGenerationConfigIsFollowed) {
  const GenerativeModel model{.decoder = model_,
                              .config = {.stop = {5, 6, 7, 99},
                                         .suppressed = {1},
                                         .suppressed_first = {2, 3},
                                         .forced_first = 9,
                                         .forced_last = 8,
                                         .min_new = 4,
                                         .repetition_penalty = 1.1}};
  Engine engine = Must(Engine::Create(model, device(), Small()));
  Oracle oracle(model);
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const Tokens prompt(1 + seed % 2, 4);
    const RequestOptions options{7, {.temperature = 5, .seed = seed}};
    EXPECT_EQ(TokensOf(Answer(engine, prompt, options)),
              oracle.Answer(prompt, options));
  }
  const std::vector<Event> all = Answer(
      engine, prompt_, {.sampling = {.temperature = 9}, .ignore_eos = true});
  EXPECT_EQ(std::ssize(all), engine.capacity() - std::ssize(prompt_));
  EXPECT_EQ(all.back().finish, Finish::kLength);
}

TEST_P(RequestTest, NoStopTokenComesBeforeTheLeastTokens) {
  for (const int64_t guesses : {0, 3}) {
    EngineOptions options = Small();
    options.draft_tokens = guesses;
    Engine engine = Must(Engine::Create(
        {.decoder = model_, .config = {.stop = {6}}}, device(), options));
    const RequestOptions request{.logit_bias = {{5, 300}, {6, 200}, {7, 100}},
                                 .stop = {5},
                                 .min_new = 6};
    EXPECT_EQ(TokensOf(Answer(engine, prompt_, request)),
              (Tokens{7, 7, 7, 7, 7, 7, 5}));
  }
}

TEST_P(RequestTest, ABadRequestIsRefusedByName) {
  Engine engine = Make(model_);
  EXPECT_ERROR(engine.Add({}), "the prompt is empty");
  EXPECT_ERROR(engine.Add(Tokens(96, 1)), "96 tokens leaves no room");
  EXPECT_ERROR(engine.Add(Tokens{16}), "token 16 is outside the vocabulary");
  for (const auto& [options, text] :
       std::vector<std::pair<RequestOptions, std::string>>{
           {{.max_new = 0}, "cannot generate 0 tokens"},
           {{.sampling = {.temperature = kNan}}, "temperature nan"},
           {{.presence_penalty = kInfinity}, "presence penalty inf"},
           {{.logit_bias = {{-1, 1}}}, "biased token -1"},
           {{.logit_bias = {{1, kNan}}}, "the bias of token 1"},
           {{.stop = {16}}, "stop token 16"},
           {{.min_new = -1}, "min_new -1"},
           {{.logprobs = 17}, "logprobs 17"},
           {{.allowed = {1U << 16}}, "allows none of the 16 tokens"}})
    EXPECT_ERROR(engine.Add(prompt_, options), text);
  EXPECT_TRUE(engine.idle());
  EXPECT_TRUE(Must(engine.Step()).empty());
}

TEST_P(RequestTest, ARequestThatFailsHarmsNoOther) {
  // Token 15 is a bad index, and token 14 gives NaN.
  constexpr Layer kTraps = {"traps", "", R"(
      %short$ = slice(%table) {axis=0, length=15}
      %own$ = gather(%short$, %input_ids) %id$ = cast(%input_ids) {to=f32}
      %limit$ = constant() {value=f32[] [13.5]} %gap$ = sub(%limit$, %id$)
      %root$ = sqrt(%gap$) %each$ = reshape(%root$) {shape=[b,N,1]}
      %y$ = mul(%own$, %each$))"};
  const Graph model = Model{{kTraps, kFull}}.Build();
  Engine engine = Make(model);
  const RequestOptions safe{.max_new = 20,
                            .sampling = {.temperature = 2},
                            .allowed = {(1U << 14) - 1}};
  const Tokens wanted = TokensOf(Answer(engine, prompt_, safe));
  const RequestId before = Must(engine.Add(prompt_, safe));
  const RequestId index = Must(engine.Add(Tokens{1, 15, 2}));
  const RequestId nan = Must(engine.Add(Tokens{1, 2, 3, 4, 14, 2, 2, 2, 2}));
  const RequestId later =
      Must(engine.Add(prompt_, {.max_new = 5, .allowed = {1U << 15}}));
  const RequestId nothing = Must(
      engine.Add(prompt_, {.logit_bias = {{0, -kInfinity}}, .allowed = {1}}));
  const RequestId after = Must(engine.Add(prompt_, safe));
  const Events events = Drain(engine);
  EXPECT_EQ(TokensOf(events.at(before)), wanted);
  EXPECT_EQ(TokensOf(events.at(after)), wanted);
  EXPECT_ERROR(events.at(index).back().error, "index 15");
  EXPECT_ERROR(events.at(later).at(1).error, "index 15");
  EXPECT_ERROR(events.at(nan).back().error, "NaN or -inf");
  EXPECT_EQ(events.at(nothing).back().finish, Finish::kError);
  EXPECT_EQ(engine.stats().used_pages, 0);
}

TEST_P(RequestTest, BadOptionsAreRefusedByName) {
  const auto create = [&](const Graph& model, const EngineOptions& options) {
    return Engine::Create({model}, device(), options);
  };
  EXPECT_ERROR(create(model_, {.max_requests = 0}), "max_requests 0");
  EXPECT_ERROR(create(model_, {.draft_tokens = 16}), "draft_tokens 16");
  EXPECT_ERROR(create(Model{{kRecurrence}}.Build(), {.draft_tokens = 1}),
               "recurrent state");
  EXPECT_ERROR(create(Model{{kFixed}}.Build(), {.fp8_cache = true}),
               "has a fixed size");
}

GRAFT_ON_BOTH_BACKENDS(RequestTest);

TEST(NgramTest, TheLongestAndThenLatestEndGoesOn) {
  const auto guess = [](const Tokens& tokens) {
    return engine::GuessFromNgrams(tokens, 3);
  };
  EXPECT_EQ(guess({1, 2, 3, 4, 5, 6, 2, 3, 7, 1, 2, 3}), Tokens({4, 5, 6}));
  EXPECT_EQ(guess({2, 3, 4, 2, 3, 5, 6, 7, 2, 3}), Tokens({5, 6, 7}));
  EXPECT_EQ(guess({1, 2, 1, 2}), Tokens({1, 2, 1}));
  EXPECT_EQ(guess({1, 2, 3, 2}), Tokens());
}

}  // namespace
}  // namespace graft::test

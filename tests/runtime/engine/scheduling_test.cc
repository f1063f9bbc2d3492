// Whatever runs beside a request, it gets the tokens that it gets alone.
#include "graft/tests/runtime/engine/engine_case.h"
#include "graft/tests/support/toy_decoder.h"

namespace graft::test {
namespace {

using namespace layered;  // NOLINT(google-build-using-namespace)

// Random arrivals, cancels and shared prefixes.
class Crowd {
 public:
  Crowd(Engine& engine, Oracle& oracle, uint64_t seed)
      : engine_(engine), oracle_(oracle), random_(seed) {}

  void Run(int64_t requests) {
    while (std::ssize(wanted_) < requests || !engine_.idle()) {
      while (std::ssize(wanted_) < requests && random_.OneIn(3)) Arrive();
      if (!wanted_.empty() && random_.OneIn(12)) Cancel();
      Collect(engine_, events_);
    }
    for (auto& [id, wanted] : wanted_) {
      const std::vector<Event>& events = events_[id];
      if (cancelled_.contains(id)) wanted.resize(cancelled_[id]);
      EXPECT_EQ(TokensOf(events), wanted) << "request " << id;
      EXPECT_EQ(std::ranges::count(events, Finish::kNone, &Event::finish),
                std::ssize(events) - (cancelled_.contains(id) ? 0 : 1));
    }
    EXPECT_EQ(engine_.stats().used_pages, 0);
  }

 private:
  void Arrive() {
    const int64_t half = engine_.capacity() / 2;
    Tokens prompt;
    if (!texts_.empty() && !random_.OneIn(3)) {
      prompt = texts_[random_.Int(0, std::ssize(texts_) - 1)];
      prompt.resize(random_.Int(1, std::min(std::ssize(prompt), half)));
    }
    for (const int64_t token :
         RandomTokens(random_, random_.Int(prompt.empty(), half / 2),
                      engine_.vocabulary()))
      prompt.push_back(token);
    RequestOptions options{
        .max_new = random_.Int(1, engine_.capacity() - std::ssize(prompt)),
        .sampling = {.temperature = random_.Pick({0.0, 1.0, 3.0}),
                     .top_k = random_.Pick({0, 5}),
                     .seed = static_cast<uint64_t>(random_.Int(0, 999)),
                     .repetition_penalty = random_.Pick({1.0, 1.0, 1.5})}};
    if (random_.OneIn(3)) options.stop = {random_.Int(0, 9)};
    const Tokens& wanted = wanted_[Must(engine_.Add(prompt, options))] =
        oracle_.Answer(prompt, options);
    prompt.insert(prompt.end(), wanted.begin(), wanted.end());
    texts_.push_back(std::move(prompt));
  }

  void Cancel() {
    const RequestId id =
        std::next(wanted_.begin(), random_.Int(0, std::ssize(wanted_) - 1))
            ->first;
    if (engine_.Cancel(id)) cancelled_[id] = events_[id].size();
  }

  Engine& engine_;
  Oracle& oracle_;
  Random random_;
  std::vector<Tokens> texts_;
  std::map<RequestId, Tokens> wanted_;
  std::map<RequestId, size_t> cancelled_;
  Events events_;
};

class SchedulingTest : public EngineCase {
 protected:
  EngineStats Serve(const Graph& model, const EngineOptions& options,
                    uint64_t seed, int64_t requests = 30) {
    Engine engine = Make(model, options);
    Oracle oracle({model});
    Crowd(engine, oracle, seed).Run(requests);
    return engine.stats();
  }

  static EngineOptions Cramped() {
    EngineOptions options = Small();
    options.capacity = 48;
    options.cache_tokens = 72;
    return options;
  }
};

TEST_P(SchedulingTest, TooFewPagesChangeNoTokenAndLeakNoPage) {
  uint64_t seed = 0;
  for (const Model& model : std::vector<Model>{
           {{kPositions, kFull, kFull}},
           {{kWindow, kFull, kWideWindow}},
           {{kFull, kSharedFull, kSharedWindow, kTurnedWindow}},
           {{kTrimmed, kStateless, kLatent}},
           {{kTrimmedWithoutMask, kExperts, kFull}, true},
           {{kUnpadded, kConvolution, kRecurrence, kFull}},
           {{kGatheredConvolution, kDeltaRule, kWindow, kFull}, true},
           {{kRunningSum, kChecksum, kCounter, kFull}, true}}) {
    SCOPED_TRACE(model.name());
    const EngineStats stats = Serve(model.Build(), Cramped(), ++seed);
    EXPECT_GT(stats.preemptions, 0);
    EXPECT_GT(stats.cached_tokens, 0);
  }
}

TEST_P(SchedulingTest, AnyLimitsDo) {
  const Graph models[] = {Model{{kPositions, kWindow, kFull}}.Build(),
                          Model{{kWideWindow}}.Build(),
                          Model{{kConvolution, kDeltaRule}, true}.Build()};
  Random random(2);
  for (int round = 0; round < (on_gpu() ? 3 : 30); ++round) {
    const EngineOptions options{
        .capacity = random.Int(8, 60),
        .max_requests = random.Int(1, 9),
        .step_tokens = random.Pick({1, 3, 16, 200}),
        .page_tokens = random.Pick({1, 3, 8, 16}),
        .cache_tokens = random.Pick({0, 16, 90}),
        .prefix_cache = !random.OneIn(4),
        .batch_invariant = random.OneIn(4),
        .draft_tokens = round % 3 == 2 ? 0 : random.Pick({0, 1, 4})};
    SCOPED_TRACE(round);
    Serve(models[round % 3], options, round, 15);
  }
}

TEST_P(SchedulingTest, GuessesChangeNoToken) {
  const Graph model = Model{{kWindow, kFull}}.Build();
  const GenerativeModel other{Model{{kWideWindow, kFull}}.Build()};
  for (const GenerativeModel* draft : {&other, {}}) {
    EngineOptions options = Cramped();
    options.draft_tokens = 3;
    options.draft = draft;
    const EngineStats stats = Serve(model, options, 3);
    EXPECT_GT(stats.accepted_tokens, 0);
    EXPECT_LT(stats.accepted_tokens, stats.drafted_tokens);
  }
}

TEST_P(SchedulingTest, ADraftDrawsAsTheModelDoes) {
  const GenerativeModel model{Model{{kPositions, kFull}}.Build()};
  EngineOptions options = Small();
  options.draft_tokens = 4;
  options.draft = &model;
  Engine engine = Make(model.decoder, options);
  const RequestOptions request{.max_new = 41, .sampling = {.temperature = 2}};
  EXPECT_EQ(TokensOf(Answer(engine, {1, 2, 3}, request)),
            Oracle(model).Answer({1, 2, 3}, request));
  EXPECT_EQ(engine.stats().steps, 1 + 40 / 5);
}

TEST_P(SchedulingTest, AModelIsPackedOnlyIfItsTokensKeepApart) {
  std::vector<toy::Recipe> recipes = {{toy::Cache::kAbsent},
                                      {toy::Cache::kFixed}};
  for (const toy::Part& part : toy::kMasks) recipes.push_back({.mask = part});
  for (const toy::Part& part : toy::kPlaces) recipes.push_back({.place = part});
  for (const toy::Part& part : toy::kMixers) recipes.push_back({.mixer = part});
  for (const toy::Part& part : toy::kSoftmaxes)
    recipes.push_back({.softmax = part});
  if (on_gpu()) recipes.resize(6);
  int packed = 0;
  for (const toy::Recipe& recipe : recipes) {
    SCOPED_TRACE(recipe.name());
    const Graph model = recipe.Build();
    EngineOptions options = Small();
    options.capacity = toy::kRoom;
    Engine engine = Must(Engine::Create({model}, device(), options));
    if (std::ranges::any_of(recipe.parts(), &toy::Part::parts)) {
      EXPECT_THAT(engine.why_unpacked(), testing::HasSubstr("%"));
    }
    packed += engine.why_unpacked().empty() ? 1 : 0;
    Oracle oracle({model}, toy::kRoom);
    Crowd(engine, oracle, 4).Run(6);
  }
  EXPECT_GE(packed, on_gpu() ? 3 : 12);
}

TEST_P(SchedulingTest, ACacheThatIsWidenedAtItsEdgesStaysNarrow) {
  constexpr Layer kWidened = {"widened", kCaches, R"(
      %old_k$ = cast(%past_key_values.$.key) {to=f16}
      %old_v$ = cast(%past_key_values.$.value) {to=f16}
      %new_k$ = cast(%key$) {to=f16} %new_v$ = cast(%value$) {to=f16}
      %all_k$ = concat(%old_k$, %new_k$) {axis=2}
      %all_v$ = concat(%old_v$, %new_v$) {axis=2}
      %k$ = cast(%all_k$) {to=f32} %v$ = cast(%all_v$) {to=f32})",
                              kPresent, "p + N"};
  const Graph model = Model{{kWidened}}.Build();
  const Decoder decoder =
      Must(Decoder::Create({model}, device(), {.capacity = 32}));
  EXPECT_THAT(decoder.state(), testing::Each(testing::Field(
                                   &StateTensor::type,
                                   testing::Field(&Type::dtype, DType::kF16))));
  Engine engine = Make(model);
  const Tokens prompt = {3, 9, 4, 1, 7};
  EXPECT_EQ(TokensOf(Answer(engine, prompt, {.max_new = 9})),
            Oracle({Model{{kFull}}.Build()}).Answer(prompt, {.max_new = 9}));
}

// As an exporter traces it without a cache.
Graph ForFirstCall(std::vector<Layer> layers, const char* from,
                   const char* to) {
  for (Layer& layer : layers) {
    layer.inputs = "";
    layer.text = "%k$ = cast(%key$) {to=f32} %v$ = cast(%value$) {to=f32}";
    layer.keys = "N";
  }
  return ParseGraph(absl::StrReplaceAll(Model{layers}.Text(), {{from, to}}));
}

TEST_P(SchedulingTest, AGraphForTheFirstCallIsLeftOutOnlyIfItIsTheSame) {
  const Model later{{kFull, kWindow}, true};
  for (const auto& [from, to, parting] :
       {std::tuple{"", "", ""},
        {"%x2 = sin", "%x2 = cos", "%x2"},
        {"[0.25]", "[0.5]", "attention"},
        {"i64[] [4]", "i64[] [2]", "attention"}}) {
    SCOPED_TRACE(to);
    const GenerativeModel model{later.Build(),
                                ForFirstCall(later.layers, from, to)};
    Engine engine = Must(Engine::Create(model, device(), Small()));
    EXPECT_EQ(engine.why_unpacked().empty(), *parting == 0);
    EXPECT_THAT(engine.why_unpacked(), testing::HasSubstr(parting));
    Oracle oracle(model);
    Crowd(engine, oracle, 5).Run(8);
  }
}

TEST_P(SchedulingTest, AGraphThatNeedsACacheKeepsThatOfTheFirstCall) {
  const std::string later = Replaced(
      Model{{kFull}, true}.Text(), "%x1 = sin(%y0)",
      R"(%before = slice(%past_key_values.0.key) {axis=2, start=p - 1, length=1}
      %row = reshape(%before) {shape=[b,1,16]} %x1 = add(%y0, %row))");
  const GenerativeModel model{ParseGraph(later), ForFirstCall({kFull}, "", "")};
  Engine engine = Must(Engine::Create(model, device(), Small()));
  EXPECT_THAT(engine.why_unpacked(), testing::HasSubstr("no empty cache"));
  Oracle oracle(model);
  Crowd(engine, oracle, 6).Run(4);
}

TEST_P(SchedulingTest, ANewRequestCostsOnlyItsOwnTokens) {
  Engine engine = Make(Model{{kFull}}.Build());
  Must(engine.Add(Tokens(40, 3), {.max_new = 30}));
  Events events;
  while (events[0].size() < 5) Collect(engine, events);
  Must(engine.Add(Tokens(10, 7), {.max_new = 1}));
  Drain(engine);
  EXPECT_EQ(engine.stats().computed_tokens, 40 + 29 + 10);
  EXPECT_EQ(engine.stats().steps, 2 + 29);
}

TEST_P(SchedulingTest, EachKindOfLayerGoesOnFromACachedPrefix) {
  for (const Model& model :
       std::vector<Model>{{{kFull}},
                          {{kWindow, kFull}},
                          {{kWideWindow}},
                          {{kConvolution, kDeltaRule, kFull}, true},
                          {{kRunningSum}, true}}) {
    SCOPED_TRACE(model.name());
    const Graph graph = model.Build();
    Engine engine = Make(graph);
    Oracle oracle({graph});
    const auto found = [&](Tokens& text, int64_t max_new) {
      const std::vector<Event> events = Answer(engine, text, {max_new});
      EXPECT_EQ(TokensOf(events), oracle.Answer(text, {max_new}));
      for (const Event& event : events) text.push_back(event.token);
      return events[0].cached_tokens;
    };
    Random random(6);
    Tokens talk = RandomTokens(random, 50, kVocabulary);
    const Tokens start(talk.begin(), talk.begin() + 22);
    EXPECT_EQ(found(talk, 12), 0);
    EXPECT_EQ(found(talk, 1), 60);
    // A recurrent state is kept at a fork once a second request has found it.
    for (const int64_t token : {1, 2}) {
      Tokens fork = start;
      fork.resize(40, token);
      const int64_t cached = found(fork, 1);
      if (token == 2 || !model.one_token) {
        EXPECT_EQ(cached, 20);
      }
    }
    ++talk[0] %= kVocabulary;
    EXPECT_EQ(found(talk, 1), 0);
  }
}

TEST_P(SchedulingTest, AWindowLeavesItsPagesBehind) {
  Engine engine = Make(Model{{kWindow}}.Build());
  Must(engine.Add(Tokens{1}, {.max_new = 90}));
  while (!engine.idle()) {
    Must(engine.Step());
    EXPECT_LE(engine.stats().used_pages, 3);
  }
}

GRAFT_ON_BOTH_BACKENDS(SchedulingTest);

}  // namespace
}  // namespace graft::test

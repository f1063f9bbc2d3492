// Whatever state a model keeps, a sequence gets what the plain loop gives it.
#include <absl/strings/match.h>

#include "graft/backends/reference/sample.h"
#include "graft/ir/builder.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/interrupt.h"
#include "graft/passes/convert_precision.h"
#include "graft/runtime/decoder.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/layered_decoder.h"

namespace graft::test::layered {
namespace {

using ::testing::ElementsAre;

// The fp64 reference on a sequence alone, with a call for each token.
class TokenByToken {
 public:
  explicit TokenByToken(Graph model) : model_(std::move(model)) {
    TensorMap& state = after_[{}].state;
    for (const CachePair& cache : FindCachePairs(model_)) {
      const Type& type = model_.body.type(cache.past);
      std::vector<int64_t> shape;
      for (const Dim& extent : type.shape)
        shape.push_back(extent.Evaluate({{"b", 1}}).value_or(0));
      state[cache.past_name] = Tensor(type.dtype, shape);
    }
  }

  const std::vector<double>& Logits(const Tokens& tokens) {
    return After(tokens).logits;
  }

 private:
  struct Outcome {
    TensorMap state;
    std::vector<double> logits;
  };

  const Outcome& After(const Tokens& tokens) {
    if (const auto found = after_.find(tokens); found != after_.end())
      return found->second;
    TensorMap inputs = After({tokens.begin(), tokens.end() - 1}).state;
    const auto give = [&](const char* name, const Tokens& row) {
      if (model_.FindParameter(name).valid())
        inputs[name] = Tensor::FromInts(DType::kI64, {1, std::ssize(row)}, row);
    };
    give("input_ids", {tokens.back()});
    give("position_ids", {std::ssize(tokens) - 1});
    give("attention_mask", Tokens(tokens.size(), 1));
    const std::vector<reference::Array> results =
        Expected(model_, inputs, Must(BindSizes(model_, inputs)));
    Outcome outcome{.logits = results[0].values};
    for (size_t i = 1; i < results.size(); ++i) {
      const std::string name = PastName(model_.result_names[i]);
      outcome.state[name] = Tensor::FromDoubles(
          inputs[name].dtype(), results[i].shape, results[i].values);
    }
    return after_[tokens] = std::move(outcome);
  }

  const Graph model_;
  std::map<Tokens, Outcome> after_;
};

// Whether the reference picks it, if the logits may be off by their rounding.
bool IsPicked(int64_t token, std::vector<double> logits, const Tokens& before,
              const Sampling& sampling) {
  constexpr double kRounding = 1e-3;
  const double penalty = sampling.repetition_penalty.value_or(1);
  for (const int64_t seen : std::set(before.begin(), before.end()))
    logits[seen] *= logits[seen] < 0 ? penalty : 1 / penalty;
  if (sampling.temperature == 0)
    return logits[token] >= std::ranges::max(logits) - kRounding;
  const double u = reference::Uniform(sampling.seed, before.size());
  return std::ranges::any_of(
      std::array{-kRounding, kRounding}, [&](double off) {
        const std::vector<double> chances =
            reference::Chances(logits, sampling.temperature, 1, 0,
                               sampling.min_p.value_or(0) * (1 + off));
        return token >=
                   reference::TokenAt(chances, std::max(u - kRounding, 0.0)) &&
               token <= reference::TokenAt(chances, u + kRounding) &&
               chances[token] > 0;
      });
}

// Calls a decoder at random, and checks every token and the logits.
class RandomCaller {
 public:
  RandomCaller(Decoder& decoder, const Graph& model, Random& random)
      : decoder_(decoder), plain_(model), random_(random) {}

  void Feed(int64_t most) {
    const int64_t common = random_.OneIn(2) ? random_.Int(1, most) : 0;
    std::vector<Tokens> tokens(rows());
    for (Tokens& row : tokens) {
      row.resize(common > 0 ? common : random_.Int(1, most));
      for (int64_t& token : row) token = AnyToken();
    }
    ASSERT_OK(decoder_.FeedEach(tokens));
  }

  void Generate(int64_t most) {
    GenerateOptions options{{.temperature = random_.Pick({0.0, 3.0}),
                             .seed = random_.engine()() / 2}};
    if (random_.OneIn(3)) options.sampling.repetition_penalty = 1.7;
    if (random_.OneIn(3)) options.sampling.min_p = 0.4;
    if (random_.OneIn(2)) options.stop = {AnyToken()};
    int64_t wanted = random_.Int(1, most);
    if (random_.OneIn(2))
      options.on_token = [&](int64_t, int64_t) { return --wanted != 0; };
    std::vector<Tokens> sequences = decoder_.sequences();
    const std::vector<Tokens> added = Must(decoder_.Generate(most, options));
    for (size_t row = 0; row < rows(); ++row, ++options.sampling.seed) {
      for (const int64_t token : added[row]) {
        ASSERT_TRUE(IsPicked(token, plain_.Logits(sequences[row]),
                             sequences[row], options.sampling))
            << "after " << sequences[row].size() << " tokens of row " << row;
        sequences[row].push_back(token);
      }
    }
    EXPECT_EQ(decoder_.sequences(), sequences);
  }

  void FailToGenerate() {
    const std::vector<Tokens> before = decoder_.sequences();
    int64_t left = random_.Int(1, 5);
    const auto fail = [&](int64_t, int64_t) {
      return --left > 0 ? true : throw std::bad_alloc();
    };
    EXPECT_THROW(decoder_.Generate(9, {.on_token = fail}).IgnoreError(),
                 std::bad_alloc);
    EXPECT_EQ(decoder_.sequences(), before);
  }

  void RollBack(int64_t most) {
    const int64_t count = random_.Int(1, most);
    const bool all = random_.OneIn(2);
    for (size_t row = 0; row < (all ? rows() : 1); ++row) {
      const int64_t length = std::ssize(decoder_.sequences()[row]);
      ASSERT_OK(decoder_.RollBack(row, std::max<int64_t>(length - count, 1)));
    }
  }

  void Check() {
    std::vector<double> wanted;
    for (const Tokens& sequence : decoder_.sequences())
      std::ranges::copy(plain_.Logits(sequence), std::back_inserter(wanted));
    EXPECT_TRUE(Near(Must(decoder_.Logits()),
                     {{static_cast<int64_t>(rows()), kVocabulary}, wanted},
                     1e-4));
  }

  void Converse(int turns) {
    Feed(12);
    for (int turn = 0; turn < turns && !testing::Test::HasFailure(); ++turn) {
      const int64_t choice = random_.Int(0, 9);
      SCOPED_TRACE(fmt::format("turn {}, choice {}", turn, choice));
      if (choice < 3) {
        Generate(8);
      } else if (choice < 6) {
        Feed(12);
      } else if (choice < 8) {
        RollBack(choice == 6 ? 3 : 15);
      } else if (choice == 8) {
        FailToGenerate();
      } else {
        ASSERT_OK(decoder_.Reset());
        Feed(12);
      }
      if (random_.OneIn(2)) Check();
    }
    Check();
  }

 private:
  size_t rows() const { return decoder_.sequences().size(); }
  int64_t AnyToken() { return random_.Int(0, kVocabulary - 1); }

  Decoder& decoder_;
  TokenByToken plain_;
  Random& random_;
};

std::vector<std::string> Describe(const StateTable& table) {
  std::vector<std::string> rows;
  for (const StateTensor& tensor : table) {
    rows.push_back(fmt::format("{} {} {} {}", Name(tensor.kind), tensor.window,
                               tensor.type.ToString(), tensor.bytes));
  }
  return rows;
}

std::vector<std::string> TableOf(const Model& model,
                                 const DecoderOptions& options = {}) {
  return Describe(Must(DescribeState({model.Build()}, options)));
}

TEST(StateTableTest, EachTensorHasItsOwnKind) {
  for (const bool one_token : {false, true}) {
    EXPECT_THAT(
        TableOf({{kWindow, kFull, kStateless, kTrimmed, kFixed, kConvolution,
                  kTurnedWindow},
                 one_token},
                {.prompt_chunk = 8, .batch = 2}),
        ElementsAre(
            "windowed 4 f32[2,1,11,16] 1408", "windowed 4 f32[2,1,11,32] 2816",
            "growing 0 f32[2,1,200,16] 25600",
            "growing 0 f32[2,1,200,32] 51200", "windowed 6 f32[2,1,13,16] 1664",
            "windowed 6 f32[2,1,13,32] 3328", "fixed 0 f32[2,1,200,16] 25600",
            "fixed 0 f32[2,1,200,32] 51200", "recurrent 0 f32[2,16,2] 256",
            "windowed 4 f32[2,11,48] 4224"));
  }
  EXPECT_THAT(TableOf({{kChecksum, kCounter}, true}),
              ElementsAre("recurrent 0 i64[1] 8", "recurrent 0 i32[] 4"));
  EXPECT_THAT(TableOf({{kStateless}}), ElementsAre());
}

TEST(StateTableTest, AWindowIsTheWidestOfItsReaders) {
  const auto first = [](const Model& model,
                        const DecoderOptions& options = {}) {
    return TableOf(model, options).at(0);
  };
  EXPECT_EQ(first({{kWindow, kSharedWindow}}, {.capacity = 1 << 20}),
            "windowed 7 f32[1,1,518,16] 33152");
  const char* whole = "growing 0 f32[1,1,2048,16] 131072";
  EXPECT_EQ(first({{kWindow, kSharedFull}}), whole);
  EXPECT_EQ(first({{kWindow}}, {.prompt_chunk = 2045}), whole);
  EXPECT_EQ(first({{kWindow}}, {.arm = ArmPolicy::kDecomposed}), whole);
  // A mean of all keys so far reads them all.
  const std::string text =
      Replaced(Model{{kWindow}, true}.Text(), "%x1 = sin(%y0)",
               "%mean = reduce(%k0) {kind=mean, axis=2} "
               "%flat = reshape(%mean) {shape=[b,1,16]} %x1 = add(%y0, %flat)");
  EXPECT_EQ(Describe(Must(DescribeState({ParseGraph(text)}))).at(0), whole);
  EXPECT_ERROR(
      DescribeState({Model{{kTrimmedWithoutMask}}.Build()}),
      "keeps its last 5 rows, but %weights0 = attention is not proved");
}

// As transformers' sliding layer is exported.
TEST(StateTableTest, AnOffsetThatTheKeptRowsMakeZeroStaysZero) {
  const std::string text =
      Replaced(Model{{kTrimmed}}.Text(), "size() {value=q + n - n}",
               "size() {value=min(q, 5)}");
  EXPECT_EQ(Must(DescribeState({ParseGraph(text)})).at(0).window, 6);
}

TEST(StateTableTest, HalfPrecisionLeavesARecurrentStateWide) {
  const Graph model = Model{{kFull, kRunningSum}}.Build();
  const StateTable table =
      Must(DescribeState({Must(ConvertPrecision(model, DType::kBF16))}));
  EXPECT_EQ(table.front().type.dtype, DType::kBF16);
  EXPECT_EQ(table.back().type.dtype, DType::kF32);
}

class StateTest : public DeviceTest {
 protected:
  Decoder Make(const Graph& model, int64_t batch, int64_t chunk,
               const ArmRequest& arm = ArmPolicy::kFused) {
    return Must(Decoder::Create(model, device(), {arm, kRoom, chunk, batch}));
  }

  // The positions that the model is run on, for the logits after `work`.
  template <class Work>
  static int64_t CostOf(Decoder& decoder, Work work) {
    const int64_t before = decoder.stats().positions;
    work();
    Must(decoder.Logits());
    return decoder.stats().positions - before;
  }
};

TEST_P(StateTest, AnyCallsGiveWhatThePlainLoopDoes) {
  const Model models[] = {
      {{kWindow, kFull, kWideWindow}},
      {{kWindow, kSharedWindow, kTurnedWindow}},
      {{kTrimmed, kStateless, kFull}},
      {{kTrimmedWithoutMask, kWindow}, true},
      {{kConvolution, kWindow, kGatheredConvolution}},
      {{kRunningSum, kLatent}},
      {{kConvolution, kRunningSum, kChecksum}, true},
      {{kRunningSum, kFull, kConvolution, kWindow}, true},
      {{kCounter, kFull}, true},
      {{kFixed, kRunningSum, kWindow}, true},
  };
  Random random(1);
  for (const Model& model : models) {
    const Graph graph = model.Build();
    for (const int64_t batch : {1, 2}) {
      const int64_t chunk = random.Pick({1, 3, 8});
      SCOPED_TRACE(
          fmt::format("{}; batch {}, chunk {}", model.name(), batch, chunk));
      Decoder decoder =
          Make(graph, batch, chunk, InDenseRows(ArmPolicy::kFused));
      RandomCaller(decoder, graph, random).Converse(batch == 1 ? 10 : 6);
    }
  }
}

TEST_P(StateTest, AnyCallsOnPagesGiveWhatThePlainLoopDoes) {
  Random random(11);
  for (const Model& model : {Model{{kWindow, kFull, kWideWindow}},
                             Model{{kWindow, kSharedWindow, kTurnedWindow}},
                             Model{{kPositions, kTrimmedWithoutMask}, true}}) {
    SCOPED_TRACE(model.name());
    const Graph graph = model.Build();
    Decoder decoder = Make(graph, 3, random.Pick({1, 3, 8}), ArmPolicy::kAuto);
    RandomCaller(decoder, graph, random).Converse(12);
    EXPECT_EQ(decoder.stats().allocations + decoder.stats().kernel_loads, 0);
  }
}

TEST_P(StateTest, ASequenceOnPagesCostsOnlyItsOwnTokens) {
  const Graph model = Model{{kWindow, kFull}}.Build();
  Decoder decoder = Make(model, 2, 16, ArmPolicy::kAuto);
  ASSERT_OK(
      decoder.FeedEach(std::vector<Tokens>{Tokens(150, 3), Tokens(140, 1)}));
  Random random(12);
  // Each position stands for a token of both.
  for (const auto& [kept, cost] : {std::pair(134, 10), {70, 80}, {0, 10}}) {
    EXPECT_EQ(2 * CostOf(decoder,
                         [&] {
                           Must(decoder.RollBack(1, kept));
                           Must(decoder.FeedEach(
                               std::vector<Tokens>{{}, Tokens(10, 7)}));
                         }),
              cost);
    RandomCaller(decoder, model, random).Check();
  }
}

TEST_P(StateTest, APromptIsDerivedFromARecurrentStep) {
  Random random(8);
  for (const auto& [layers, sites, batch] :
       {std::tuple(std::vector{kConvolution, kDeltaRule, kFull}, 2, 2),
        {{kPositions, kLatent, kExperts, kDeltaRule, kGatheredConvolution},
         2,
         1}}) {
    const Graph graph = Model{layers, true}.Build();
    Decoder decoder = Make(graph, batch, 5);
    EXPECT_TRUE(decoder.precautions().empty()) << decoder.precautions()[0].text;
    EXPECT_EQ(decoder.stats().prompt_fused_sites, sites);
    EXPECT_EQ(decoder.remarks().at(0).phases.at(0).phase, kPromptPhase);
    RandomCaller caller(decoder, graph, random);
    ASSERT_OK(decoder.Feed(Tokens{3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8}));
    caller.Check();
    caller.Converse(10);
  }
}

TEST_P(StateTest, PaddingLeavesNoTraceInADerivedPrompt) {
  const Graph graph =
      Model{{kPositions, kFull, kConvolution, kDeltaRule}, true}.Build();
  Decoder decoder = Make(graph, 3, 4);
  EXPECT_TRUE(decoder.precautions().empty()) << decoder.precautions()[0].text;
  Random random(10);
  RandomCaller caller(decoder, graph, random);
  for (const std::vector<Tokens>& prompts :
       {std::vector{Tokens(11, 2), Tokens{7, 1}, Tokens(6, 9)},
        {Tokens{1, 2}, Tokens{3}, Tokens{4}}}) {
    ASSERT_OK(decoder.Reset());
    ASSERT_OK(decoder.FeedEach(prompts));
    caller.Check();
    caller.Generate(3);
    EXPECT_FALSE(decoder.stats().ran_apart);
  }
}

TEST_P(StateTest, NoPromptIsDerivedFromAStepThatDoesMoreWithItsState) {
  const std::string text =
      Model{{kConvolution, kDeltaRule, kFull}, true}.Text();
  Random random(9);
  using Edits = std::vector<std::pair<const char*, const char*>>;
  const char* kept = "transpose(%new1) {order=[0,1,3,2]}";
  const char* keys = "%turned2 = transpose(%k2)";
  for (const Edits& edits : std::vector<Edits>{
           {{kept, "cast(%new1) {to=f32}"}},
           {{kept, "tanh(%new1)"}},
           {{"{axis=2, start=1, length=2}", "{axis=2, length=2, step=2}"}},
           // Earlier keys change with the new token.
           {{keys, "%moved = add(%k2, %q2) %turned2 = transpose(%moved)"}},
           // It attends to another key than it keeps.
           {{keys, R"(%other = concat(%past_key_values.2.key, %q2) {axis=2}
                      %turned2 = transpose(%other))"}},
           // A second recurrence starts from the same state at each token.
           {{"%centred1 = sub(%o1, %mean1)", R"(
                %key = reshape(%k1) {shape=[b,2,1,8]}
                %own = linear_attention(%v1, %key, %v1, %s1) {update_rule=linear}
                %also = linear_attention(%key, %v1, %v1, %s1) {update_rule=linear}
                %centred1 = sub(%own, %also))"},
            {"transpose(%new1)", "transpose(%own#1)"}}}) {
    std::string changed = text;
    for (const auto& [from, to] : edits) changed = Replaced(changed, from, to);
    const Graph graph = ParseGraph(changed);
    Decoder decoder = Make(graph, 1, 5);
    EXPECT_THAT(decoder.precautions().at(0).text,
                testing::HasSubstr("may need the tokens one after another"));
    RandomCaller(decoder, graph, random).Converse(1);
  }
}

TEST_P(StateTest, WindowsSlideWithinOneRecording) {
  const Graph model = Model{{kWindow, kFull, kTrimmed}}.Build();
  Random random(2);
  for (const Tokens& other : {Tokens(9, 1), Tokens{2}}) {
    Decoder decoder = Make(model, 2, 8, InDenseRows(ArmPolicy::kFused));
    ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{Tokens(9, 3), other}));
    ASSERT_OK(decoder.Generate(24, {{.temperature = 3}}));
    RandomCaller(decoder, model, random).Check();
    const DecoderStats stats = decoder.stats();
    EXPECT_FALSE(stats.ran_apart);
    EXPECT_EQ(stats.positions, 33);
    EXPECT_EQ(stats.decode_fused_sites, 3);
    EXPECT_EQ(stats.prompt_fused_sites, 3);
    EXPECT_EQ(stats.recordings, on_gpu() ? 1 : 0);
    EXPECT_EQ(stats.allocations + stats.kernel_loads, 0);
  }
}

TEST_P(StateTest, AConversationGoesOnFromItsState) {
  for (const Model& model :
       {Model{{kWindow}}, Model{{kRunningSum}}, Model{{kRunningSum}, true}}) {
    SCOPED_TRACE(model.name());
    const Graph graph = model.Build();
    Decoder decoder = Make(graph, 1, 16);
    const auto take_back = [&](int64_t count) {
      return CostOf(decoder, [&] {
        Must(decoder.RollBack(0, std::ssize(decoder.sequences()[0]) - count));
      });
    };
    const auto feed = [&](int64_t count) {
      return CostOf(decoder, [&] { Must(decoder.Feed(Tokens(count, 7))); });
    };
    EXPECT_EQ(feed(20), 20);
    // Each call ends with steps in the queue.
    int64_t left = 110;
    ASSERT_OK(decoder.Generate(
        150, {{.temperature = 3}, {}, [&](auto, auto) { return --left > 0; }}));
    EXPECT_LE(feed(5), 6);
    EXPECT_LE(take_back(7), model.layers[0].window > 0 ? 1 : 64);
    EXPECT_EQ(feed(40), 40);
    ASSERT_OK(decoder.Generate(3));
    // As a chat template does, that rewrites the last answer.
    EXPECT_LE(take_back(6), 16);
    Random random(3);
    RandomCaller(decoder, graph, random).Check();
  }
}

TEST_P(StateTest, AShortConvolutionIsProvedToTakeParts) {
  const std::string text =
      Model{{kConvolution, kFull, kGatheredConvolution}}.Text();
  const auto takes_parts = [&](const std::string& model) {
    return Make(ParseGraph(model), 1, 4).precautions().empty();
  };
  EXPECT_TRUE(takes_parts(text));
  // These read the padding on either side, read the first token of the call,
  // and keep other columns.
  const char* own = "slice(%causal2) {axis=1, start=3,";
  EXPECT_FALSE(
      takes_parts(Replaced(text, own, "slice(%all2) {axis=1, start=1,")));
  EXPECT_FALSE(
      takes_parts(Replaced(text, own, "slice(%all2) {axis=1, start=4,")));
  EXPECT_FALSE(takes_parts(
      Replaced(text, "%far0 = slice(%line0) {axis=2, length=n}",
               "%far0 = slice(%line0) {axis=2, start=2, length=1}")));
  EXPECT_FALSE(
      takes_parts(Replaced(text, "start=n, length=2", "start=1, length=2")));
}

TEST_P(StateTest, ARecurrenceOpIsProvedToTakeParts) {
  const std::string text = Model{{kConvolution, kRecurrence, kFull}}.Text();
  const Graph graph = ParseGraph(text);
  Decoder decoder = Make(graph, 1, 4);
  EXPECT_TRUE(decoder.precautions().empty()) << decoder.precautions()[0].text;
  Random random(11);
  RandomCaller(decoder, graph, random).Converse(6);
  const char* last = "%y1 = reshape(%back1) {shape=[b,n,16]}";
  for (const auto& [from, to] :
       {// It starts from zeros in each call.
        std::pair("%g1, %past_key_values.1.recurrent)", "%g1, %none)"),
        {"transpose(%split1) {order=[0,2,1,3]}",
         "transpose(%split1) {order=[0,2,1,3]} "
         "%late = slice(%v1) {axis=2, start=n - 1, length=n, step=-1}"},
        {last,
         "%all = reshape(%o1#1) {shape=[b,8,16]} "
         "%y1 = reduce(%all) {kind=sum, axis=1} %own = add(%y1, %x1)"}}) {
    const std::string changed = absl::StrReplaceAll(
        Replaced(text, from, to),
        {{"%x0 = ", "%none = broadcast(%quarter) {shape=[b,2,8,8]} %x0 = "},
         {"(%v1, %k1,",
          absl::StrContains(to, "%late") ? "(%v1, %late," : "(%v1, %k1,"},
         {"sin(%y1)",
          absl::StrContains(to, "%own") ? "sin(%own)" : "sin(%y1)"}});
    EXPECT_FALSE(Make(ParseGraph(changed), 1, 4).precautions().empty()) << to;
  }
}

TEST_P(StateTest, SeveralPositionsOfATokenAreAllItsOwn) {
  const std::string text = Model{{kPositions, kFull}}.Text();
  const Graph streams = ParseGraph(absl::StrReplaceAll(
      text, {{"%position_ids: i64[b,n]", "%position_ids: i64[3,b,n]"},
             {"%at0 = reshape(%position_ids)",
              "%third = slice(%position_ids) {start=2, length=1} "
              "%at0 = reshape(%third)"}}));
  Decoder decoder = Make(streams, 2, 4);
  Random random(12);
  RandomCaller(decoder, ParseGraph(text), random).Converse(4);
}

TEST_P(StateTest, ACacheOfTheLastTokensGetsAMaskThatFillsFromItsEnd) {
  const Graph trimmed = Model{{kTrimmedWithoutMask}, true}.Build();
  Decoder decoder =
      Make(Must(SubstituteSymbols(trimmed, {{"q", 5}, {"t", 6}})), 1, 8);
  EXPECT_EQ(decoder.state().at(0).kind, StateKind::kRecurrent);
  Random random(7);
  RandomCaller caller(decoder, trimmed, random);
  caller.Feed(2);
  caller.Generate(8);
  caller.Converse(3);
}

TEST_P(StateTest, PaddingLeavesARecurrentStateAlone) {
  const Graph model = Model{{kRunningSum, kFull, kChecksum}, true}.Build();
  Decoder decoder = Make(model, 2, 8);
  EXPECT_THAT(decoder.precautions(),
              ElementsAre(testing::Field(&Precaution::kind,
                                         Precaution::Kind::kTokenByToken)));
  ASSERT_OK(decoder.FeedEach(std::vector<Tokens>{{1, 2, 3, 4}, {5}}));
  ASSERT_OK(decoder.Generate(3));
  Random random(4);
  RandomCaller(decoder, model, random).Check();
  EXPECT_FALSE(decoder.stats().ran_apart);
  EXPECT_EQ(decoder.stats().recordings, on_gpu() ? 1 : 0);
}

// The checksum, which has no bound, indexes a table of 16 rows.
TEST_P(StateTest, AFaultLeavesNoTraceInARecurrentState) {
  const Graph model = ParseGraph(Replaced(
      Model{{kChecksum, kRunningSum}, true}.Text(), "%wave0 = sin(%each0)",
      "%row = gather(%table, %next0) %wave0 = reshape(%row) {shape=[b,1,16]}"));
  Decoder decoder = Make(model, 1, 8);
  Random random(5);
  RandomCaller caller(decoder, model, random);
  ASSERT_OK(decoder.Feed(Tokens{1, 2}));
  EXPECT_ERROR(decoder.Feed(Tokens{3, 15, 1}), "index 21");
  caller.Check();
  for (const double penalty : {1.0, 1.5}) {
    EXPECT_ERROR(decoder.Generate(
                     30, {{.temperature = 9, .repetition_penalty = penalty}}),
                 "is outside an axis of 16");
    caller.Check();
  }
}

TEST_P(StateTest, AnInterruptKeepsTheTokensThatWereHeard) {
  const Graph model = Model{{kRunningSum, kWindow}, true}.Build();
  Decoder decoder = Make(model, 1, 2);
  ASSERT_OK(decoder.Feed(Tokens(20, 1)));
  size_t heard = 0;
  {
    Interrupt interrupt([&] { return heard >= 3; });
    const InterruptScope scope(&interrupt);
    const auto listen = [&](int64_t, int64_t) {
      for (++heard; heard == 3 && !interrupt.Poll();) std::this_thread::yield();
      return true;
    };
    // A GPU's steps are too short to look.
    const absl::Status status =
        decoder.Generate(9, {.on_token = listen}).status();
    EXPECT_TRUE(absl::IsCancelled(status) || (on_gpu() && status.ok()));
  }
  EXPECT_EQ(decoder.sequences()[0].size(), 20 + heard);
  Random random(6);
  RandomCaller(decoder, model, random).Check();
}

TEST_P(StateTest, TheGenerationConfigsPenaltyHoldsUnlessACallHasItsOwn) {
  const Graph graph = Model{{kFull}}.Build();
  const auto tokens = [&](const GenerationConfig& config,
                          const Sampling& sampling) {
    Decoder decoder =
        Must(Decoder::Create({.decoder = graph, .config = config}, device()));
    Must(decoder.Feed(Tokens{1, 2}));
    return Must(decoder.Generate(12, {sampling}))[0];
  };
  const Tokens plain = tokens({}, {});
  const Tokens penalised = tokens({}, {.repetition_penalty = 5});
  EXPECT_NE(penalised, plain);
  EXPECT_EQ(tokens({.repetition_penalty = 5}, {}), penalised);
  EXPECT_EQ(tokens({.repetition_penalty = 5}, {.repetition_penalty = 1}),
            plain);
  EXPECT_EQ(tokens({.min_p = 1}, {.temperature = 9}), plain);
  EXPECT_NE(tokens({.min_p = 1}, {.temperature = 9, .min_p = 0}), plain);
}

GRAFT_ON_BOTH_BACKENDS(StateTest);

}  // namespace
}  // namespace graft::test::layered

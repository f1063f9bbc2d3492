// Models, sessions and decoders of the C interface, through libgraft.
#include "graft/c_api.h"

#include <thread>

#include "graft/frontends/model_file.h"
#include "graft/ir/support/interrupt.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/optimise.h"
#include "graft/tests/support/c_tensors.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

template <class T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

constexpr std::string_view kTwoResults = R"(gir 1
  graph(%x: f32[rows,3], %i: i64[2]) {
    %y = softmax(%x) {axis=1}
    %picked = gather(%x, %i) {axis=0}
    return %y, %picked
  })";

void MustSucceed(graft_status status) {
  if (status != GRAFT_OK) throw std::runtime_error(graft_last_error());
}

Handle<graft_model> LoadHandle(const std::filesystem::path& path) {
  graft_model* model = nullptr;
  MustSucceed(graft_model_load(path.c_str(), &model));
  return {model, graft_model_free};
}

std::filesystem::path TinyLlama() { return Example("tiny-llama/model.onnx"); }

std::string ExplainedJson(const graft_model* model,
                          const graft_options& options) {
  char* json = nullptr;
  MustSucceed(graft_model_explain(model, &options, &json));
  return Handle<char>(json, graft_string_free).get();
}

// It owns the tensor, as a consumer of DLPack does.
Tensor Consume(DLManagedTensorVersioned* managed) {
  const std::shared_ptr<DLManagedTensorVersioned> owner(managed,
                                                        managed->deleter);
  const DLTensor& t = managed->dl_tensor;
  EXPECT_EQ(managed->version.major, 1);
  EXPECT_EQ(t.device.device_type, kDLCPU);
  EXPECT_EQ(std::pair(+t.dtype.code, +t.dtype.bits), std::pair(+kDLFloat, 32));
  const TensorRef dense =
      TensorRef::Dense(t.data, DType::kF32, {t.shape, t.shape + t.ndim});
  EXPECT_EQ(Extents(t.strides, t.strides + t.ndim), dense.strides);
  return Must(Tensor::FromBytes(
      DType::kF32, dense.shape,
      {static_cast<char*>(t.data), static_cast<size_t>(4 * dense.size())},
      owner));
}

TEST(CModelTest, NamesItsInputsAndOutputs) {
  const Handle<graft_model> model = LoadHandle(TinyLlama());
  EXPECT_STREQ(graft_model_input_name(model.get(), 0), "input_ids");
  EXPECT_STREQ(graft_model_input_name(model.get(), 6),
               "past_key_values.1.value");
  EXPECT_EQ(graft_model_input_name(model.get(), 7), nullptr);
  EXPECT_STREQ(graft_model_output_name(model.get(), 0), "logits");
  EXPECT_EQ(graft_model_output_name(model.get(), 5), nullptr);
  EXPECT_THAT(graft_version(),
              testing::MatchesRegex("[0-9]+\\.[0-9]+\\.[0-9]+"));
}

TEST(CModelTest, ExplainsWithoutChangeAndSavesWhatItOptimised) {
  const Handle<graft_model> model = LoadHandle(TinyLlama());
  const graft_options options = {.size = sizeof(options),
                                 .device = "cuda:sm_80",
                                 .arm = "fused",
                                 .kernel = "flash_general",
                                 .capacity = 99};
  Graph graph = Must(LoadModel(TinyLlama()));
  EXPECT_EQ(
      ExplainedJson(model.get(), options),
      Must(OptimiseFor(
               graph, {"cuda:sm_80", {ArmPolicy::kFused, "flash_general"}, 99}))
          .ToJson());

  const TemporaryFolder folder;
  const auto saved = [&] {
    const std::filesystem::path path = folder.path() / "the model, é.gir";
    MustSucceed(graft_model_save(model.get(), path.c_str()));
    return Must(LoadModel(path));
  };
  EXPECT_FALSE(PrintsInOrder(saved(), {"branch("}));
  MustSucceed(graft_model_convert(model.get(), {kDLBfloat, 16, 1}));
  MustSucceed(graft_model_optimise(model.get(), &options));
  EXPECT_TRUE(PrintsInOrder(saved(), {"bf16[", "branch(", "flash_general"}));
}

TEST(CModelTest, AFailureGivesACodeAMessageAndNoHandle) {
  const Handle<graft_model> model = LoadHandle(TinyLlama());
  graft_model* other = model.get();
  EXPECT_C_ERROR(graft_model_load("absent.onnx", &other), GRAFT_NOT_FOUND,
                 "absent.onnx");
  EXPECT_EQ(other, nullptr);
  EXPECT_C_ERROR(graft_model_load(nullptr, &other), GRAFT_INVALID_ARGUMENT,
                 "path is null");
  EXPECT_C_ERROR(graft_model_load("a.gir", nullptr), GRAFT_INVALID_ARGUMENT,
                 "model is null");
  EXPECT_C_ERROR(graft_model_convert(model.get(), {kDLFloat, 64, 1}),
                 GRAFT_INVALID_ARGUMENT, "f64 is not f16 or bf16");
  EXPECT_C_ERROR(graft_model_optimise(nullptr, nullptr), GRAFT_INVALID_ARGUMENT,
                 "model is null");
  EXPECT_C_ERROR(graft_decoder_reset(nullptr), GRAFT_INVALID_ARGUMENT,
                 "decoder is null");
  graft_model_free(nullptr);
  graft_session_free(nullptr);
  graft_decoder_free(nullptr);
  graft_string_free(nullptr);

  std::thread([] {
    EXPECT_STREQ(graft_last_error(), "");
    EXPECT_NE(graft_model_save(nullptr, "a.gir"), GRAFT_OK);
  }).join();
  EXPECT_STREQ(graft_last_error(), "decoder is null");
}

TEST(CModelTest, BadOptionsAreNamed) {
  const Handle<graft_model> model = LoadHandle(TinyLlama());
  constexpr size_t kSize = sizeof(graft_options);
  const graft_bound backwards = {"new", 5, 4};
  const graft_bound unknown = {"nwe", 1, 4};
  for (const auto& [options, text] :
       {std::pair(graft_options{}, "options.size is 0"),
        {{sizeof(void*)}, "options.size is 8"},
        {{SIZE_MAX}, "set it to the struct's sizeof"},
        {{.size = kSize, .device = "tpu"}, "\"tpu\" is not auto"},
        {{.size = kSize, .arm = "best"}, "\"best\" is not one of auto"},
        {{.size = kSize, .arm = "measured"}, "graft_model_optimise"},
        {{.size = kSize, .capacity = -1}, "options.capacity -1"},
        {{.size = kSize, .bound_count = 1}, "options.bounds is null"},
        {{.size = kSize, .bounds = &backwards, .bound_count = 1}, "[5, 4]"},
        {{.size = kSize, .bounds = &unknown, .bound_count = 1},
         "no size \"nwe\"; they have [batch, new, past]"}}) {
    graft_session* session = nullptr;
    EXPECT_C_ERROR(graft_session_create(model.get(), &options, &session),
                   GRAFT_INVALID_ARGUMENT, text);
  }
}

TEST(CModelTest, OptionsOfTheFirstReleaseEndBeforeThePromptChunk) {
  const Handle<graft_model> model = LoadHandle(TinyLlama());
  graft_options options = {
      .size = sizeof(options), .device = "cpu", .prompt_chunk = -1};
  graft_decoder* decoder = nullptr;
  EXPECT_C_ERROR(graft_decoder_create(model.get(), &options, &decoder),
                 GRAFT_INVALID_ARGUMENT, "prompt chunk -1");
  options.size = offsetof(graft_options, prompt_chunk);
  EXPECT_EQ(graft_decoder_create(model.get(), &options, &decoder), GRAFT_OK);
  graft_decoder_free(decoder);
}

TEST(CModelTest, OptionsOfALaterReleaseServeWhileTheirNewFieldsAreZero) {
  const Handle<graft_model> model = LoadHandle(TinyLlama());
  struct {
    graft_options known;
    int64_t later;
  } options = {{.size = sizeof(options), .device = "cpu"}, 0};
  EXPECT_EQ(graft_model_optimise(model.get(), &options.known), GRAFT_OK);
  options.later = 1;
  EXPECT_C_ERROR(graft_model_optimise(model.get(), &options.known),
                 GRAFT_UNSUPPORTED, "sets a field after");
}

class CSessionTest : public DeviceTest {
 protected:
  void Open(const graft_bound* bound = nullptr) {
    const TemporaryFolder folder;
    const graft_options options = {.size = sizeof(options),
                                   .device = GetParam(),
                                   .bounds = bound,
                                   .bound_count = bound != nullptr ? 1U : 0U};
    graft_session* session = nullptr;
    MustSucceed(graft_session_create(
        LoadHandle(folder.Write("a.gir", kTwoResults)).get(), &options,
        &session));
    session_.reset(session);
  }

  graft_status RunOn(const DLTensor& x,
                     const std::vector<int64_t>& indices = {1, 0}) {
    const std::array inputs = {
        x, *host_.Put(Tensor::FromInts(DType::kI32, {2}, indices))};
    return graft_session_run(session_.get(), input_names_.data(), inputs.data(),
                             2, output_names_.data(), outputs_.data(), 2);
  }

  void ExpectRight(const Tensor& x, const DLTensor& given) {
    ASSERT_EQ(RunOn(given), GRAFT_OK) << graft_last_error();
    const std::vector<reference::Array> expected =
        Expected(ParseGraph(kTwoResults),
                 {{"x", x}, {"i", Tensor::FromInts(DType::kI64, {2}, {1, 0})}},
                 {{"rows", x.shape()[0]}});
    EXPECT_TRUE(Near(Consume(outputs_[0]), expected[1], 0));
    EXPECT_TRUE(Near(Consume(outputs_[1]), expected[0], 1e-6));
  }

  static Tensor Rows(int64_t count) {
    return Random(count).Values(DType::kF32, {count, 3});
  }

  std::shared_ptr<Device> cpu_ = Must(OpenDevice("cpu"));
  CTensors host_{*cpu_};
  Handle<graft_session> session_{nullptr, graft_session_free};
  std::array<const char*, 2> input_names_ = {"x", "i"};
  std::array<const char*, 2> output_names_ = {"picked", "y"};
  std::array<DLManagedTensorVersioned*, 2> outputs_ = {};
};

TEST_P(CSessionTest, RunsOnAnyLayoutAndReplansForNewSizes) {
  Open();
  ExpectRight(Rows(4), *host_.Put(Rows(4)));
  ExpectRight(Rows(9), *host_.Put(Rows(9), {1, 0}));
  DLTensor old_style = *host_.Put(Rows(2));
  old_style.strides = nullptr;
  old_style.data = static_cast<char*>(old_style.data) - 12;
  old_style.byte_offset = 12;
  ExpectRight(Rows(2), old_style);
}

TEST_P(CSessionTest, OutputsOutliveTheSession) {
  Open();
  ASSERT_EQ(RunOn(*host_.Put(Rows(2)), {0, 1}), GRAFT_OK);
  session_.reset();
  EXPECT_EQ(Consume(outputs_[0]), Rows(2));
  Consume(outputs_[1]);
}

TEST_P(CSessionTest, BadInputsAreNamedAndLeaveItUsable) {
  const graft_bound bound = {"rows", 2, 5};
  Open(&bound);
  const DLTensor good = *host_.Put(Rows(4));
  ExpectRight(Rows(4), good);
  EXPECT_C_ERROR(RunOn(*host_.Put(Rows(6))), GRAFT_OUT_OF_RANGE, "2..5");
  EXPECT_THAT(outputs_, testing::Each(nullptr));
  EXPECT_C_ERROR(RunOn(good, {0, 4}), GRAFT_INVALID_ARGUMENT, "4");

  const auto changed = [&](void (*change)(DLTensor&)) {
    DLTensor tensor = *host_.Put(Rows(4));
    change(tensor);
    return RunOn(tensor);
  };
  EXPECT_C_ERROR(changed([](DLTensor& x) { x.device.device_type = kDLCUDA; }),
                 GRAFT_UNSUPPORTED, "input \"x\": it is on a GPU");
  EXPECT_C_ERROR(changed([](DLTensor& x) { x.dtype.code = kDLComplex; }),
                 GRAFT_UNSUPPORTED, "DLPack type 5 of 32 bits");
  EXPECT_C_ERROR(changed([](DLTensor& x) { x.dtype.bits = 16; }),
                 GRAFT_INVALID_ARGUMENT, "is f16, but the model takes f32");
  EXPECT_C_ERROR(changed([](DLTensor& x) { x.data = nullptr; }),
                 GRAFT_INVALID_ARGUMENT, "the data is null");
  EXPECT_C_ERROR(changed([](DLTensor& x) { x.ndim = -1; }),
                 GRAFT_INVALID_ARGUMENT, "rank -1");
  EXPECT_C_ERROR(changed([](DLTensor& x) { x.shape[0] = INT64_MAX; }),
                 GRAFT_INVALID_ARGUMENT, "too large");

  input_names_[1] = "x";
  EXPECT_C_ERROR(RunOn(good), GRAFT_INVALID_ARGUMENT, "\"x\" is given twice");
  input_names_[1] = "j";
  EXPECT_C_ERROR(RunOn(good), GRAFT_INVALID_ARGUMENT, "no input \"j\"");
  input_names_[1] = "i";
  output_names_[1] = "z";
  EXPECT_C_ERROR(RunOn(good), GRAFT_INVALID_ARGUMENT, "no output \"z\"");
  output_names_[1] = "y";
  ExpectRight(Rows(5), *host_.Put(Rows(5)));
}

GRAFT_ON_BOTH_BACKENDS(CSessionTest);

// Two sequences, beside the same through the C++ interface.
class CDecoderTest : public DeviceTest {
 protected:
  void Open() {
    const graft_options options = {.size = sizeof(options),
                                   .device = GetParam(),
                                   .capacity = 16,
                                   .batch = 2};
    graft_decoder* made = nullptr;
    MustSucceed(
        graft_decoder_create(LoadHandle(TinyLlama()).get(), &options, &made));
    decoder_.reset(made);
    FeedPrompts();
    twin_ = Must(Decoder::Create(Must(LoadModel(TinyLlama())), device(),
                                 {.capacity = 16, .batch = 2}));
    Must(twin_->FeedEach(std::vector<Tokens>{{5, 17, 42}, {9}}));
  }

  void FeedPrompts() {
    const std::array<size_t, 2> counts = {3, 1};
    MustSucceed(graft_decoder_feed(decoder_.get(), Tokens{5, 17, 42, 9}.data(),
                                   counts.data()));
  }

  std::vector<Tokens> Generated(const graft_generate_options* options) {
    Tokens tokens(12, -1);
    std::array<size_t, 2> counts = {};
    MustSucceed(graft_decoder_generate(decoder_.get(), 6, options,
                                       tokens.data(), counts.data()));
    return {Tokens(&tokens[0], &tokens[0] + counts[0]),
            Tokens(&tokens[6], &tokens[6] + counts[1])};
  }

  Handle<graft_decoder> decoder_{nullptr, graft_decoder_free};
  std::optional<Decoder> twin_;
};

TEST_P(CDecoderTest, SamplesAsTheDecoderDoes) {
  Open();
  DLManagedTensorVersioned* logits = nullptr;
  MustSucceed(graft_decoder_logits(decoder_.get(), &logits));
  EXPECT_EQ(Consume(logits), Must(twin_->Logits()));
  const graft_generate_options options = {sizeof(options), 1.5, 40, 0.9, 7};
  EXPECT_EQ(Generated(&options),
            Must(twin_->Generate(6, {.sampling = {1.5, 40, 0.9, 7}})));
}

TEST_P(CDecoderTest, TakesAPenaltyAndMinPUnlessItsOptionsEndBeforeThem) {
  Open();
  graft_generate_options options = {.size = sizeof(options),
                                    .temperature = 2,
                                    .min_p = 0.3,
                                    .repetition_penalty = 4};
  EXPECT_EQ(
      Generated(&options),
      Must(twin_->Generate(
          6, {{.temperature = 2, .min_p = 0.3, .repetition_penalty = 4}})));
  options.size = offsetof(graft_generate_options, min_p);
  EXPECT_EQ(Generated(&options),
            Must(twin_->Generate(6, {{.temperature = 2}})));
}

TEST_P(CDecoderTest, ListsItsState) {
  Open();
  const graft_state_tensor* last = graft_decoder_state(decoder_.get(), 3);
  ASSERT_NE(last, nullptr);
  EXPECT_STREQ(last->name, "past_key_values.1.value");
  EXPECT_STREQ(last->kind, "growing");
  EXPECT_EQ(last->bytes, twin_->state()[3].bytes);
  EXPECT_EQ(graft_decoder_state(decoder_.get(), 4), nullptr);
}

TEST_P(CDecoderTest, StreamsStopsAndSurvivesErrors) {
  Open();
  const std::vector<Tokens> greedy = Must(twin_->Generate(6));
  EXPECT_C_ERROR(
      graft_decoder_generate(decoder_.get(), 99, nullptr, nullptr, nullptr),
      GRAFT_OUT_OF_RANGE, "16");
  const std::array<size_t, 2> counts = {1, 1};
  EXPECT_C_ERROR(graft_decoder_feed(decoder_.get(), nullptr, counts.data()),
                 GRAFT_INVALID_ARGUMENT, "tokens is null");
  EXPECT_EQ(Generated(nullptr), greedy);

  MustSucceed(graft_decoder_reset(decoder_.get()));
  FeedPrompts();
  std::vector<Tokens> streamed(2);
  const graft_generate_options options = {
      .size = sizeof(options),
      .stop = &greedy[0][2],
      .stop_count = 1,
      .on_token =
          [](void* context, size_t sequence, int64_t token) {
            static_cast<Tokens*>(context)[sequence].push_back(token);
            return sequence == 1 ? 1 : 0;
          },
      .context = streamed.data()};
  const std::vector<Tokens> expected = {
      {greedy[0].begin(), greedy[0].begin() + 3}, {greedy[1][0]}};
  EXPECT_EQ(Generated(&options), expected);
  EXPECT_EQ(streamed, expected);
}

TEST_P(CDecoderTest, AnExceptionBecomesACode) {
  Open();
  const graft_generate_options options = {
      .size = sizeof(options), .on_token = [](void*, size_t, int64_t) -> int {
        throw std::bad_alloc();
      }};
  EXPECT_C_ERROR(
      graft_decoder_generate(decoder_.get(), 6, &options, nullptr, nullptr),
      GRAFT_OUT_OF_MEMORY, "out of host memory");
  MustSucceed(graft_decoder_reset(decoder_.get()));
  FeedPrompts();
  EXPECT_EQ(Generated(nullptr), Must(twin_->Generate(6)));
}

TEST_P(CDecoderTest, GivesItsSequences) {
  Open();
  Generated(nullptr);
  Must(twin_->Generate(6));
  const int64_t* tokens = nullptr;
  size_t count = 0;
  for (const int64_t row : {0, 1}) {
    MustSucceed(graft_decoder_sequence(decoder_.get(), row, &tokens, &count));
    EXPECT_EQ(Tokens(tokens, tokens + count), twin_->sequences()[row]);
  }
  EXPECT_C_ERROR(graft_decoder_sequence(decoder_.get(), 2, &tokens, &count),
                 GRAFT_OUT_OF_RANGE, "no sequence 2");
  EXPECT_EQ(tokens, nullptr);
}

TEST_P(CDecoderTest, AnInterruptKeepsTheTokensThatWereHeard) {
  Open();
  const std::vector<Tokens> greedy = Must(twin_->Generate(12));
  Tokens heard;
  const graft_generate_options options = {
      .size = sizeof(options),
      .on_token =
          [](void* context, size_t sequence, int64_t token) {
            if (sequence == 0) static_cast<Tokens*>(context)->push_back(token);
            std::this_thread::sleep_for(Interrupt::kInterval);
            return 0;
          },
      .context = &heard};
  graft_set_interrupt_handler(
      [](void* context) {
        EXPECT_C_ERROR(graft_decoder_reset(nullptr), GRAFT_INVALID_ARGUMENT,
                       "cannot make another");
        return static_cast<Tokens*>(context)->empty() ? 0 : 1;
      },
      &heard);
  EXPECT_C_ERROR(
      graft_decoder_generate(decoder_.get(), 12, &options, nullptr, nullptr),
      GRAFT_INTERRUPTED, "interrupted");
  graft_set_interrupt_handler(nullptr, nullptr);
  ASSERT_THAT(heard.size(), testing::AllOf(testing::Ge(1), testing::Le(6)));
  const auto next = greedy[0].begin() + std::ssize(heard);
  EXPECT_EQ(heard, Tokens(greedy[0].begin(), next));
  EXPECT_EQ(Generated(nullptr)[0], Tokens(next, next + 6));
}

GRAFT_ON_BOTH_BACKENDS(CDecoderTest);

}  // namespace
}  // namespace graft::test

// Sessions, decoders and engines on several ranks give what one device does.
#include <cstdlib>

#include "graft/frontends/model_file.h"
#include "graft/frontends/quantise_weights.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/text.h"
#include "graft/passes/convert_precision.h"
#include "graft/runtime/rank_report.h"
#include "graft/runtime/ranks/group.h"
#include "graft/tests/runtime/engine/engine_case.h"
#include "graft/tests/support/split_decoder.h"

namespace graft::test {
namespace {

using split::Design;
using enum split::Mixer;

constexpr int64_t kCapacity = 96;
constexpr double kRounding = 1e-4;

// The parameter is "cuda" for two ranks on NCCL, or else a number of ranks on
// the CPU.
class RanksTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (!on_gpu()) return;
    const size_t gpus = cuda::UsableGpus().size();
    if (gpus == 0 && !GpuIsRequired()) GTEST_SKIP() << "needs a GPU";
    if (gpus > 1) return;
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    setenv("NCCL_MAX_CTAS", "2", 0);
    if (const absl::Status shares = cuda::CheckNccl(true);
        gpus == 1 && absl::IsInvalidArgument(shares))
      GTEST_SKIP() << shares.message();
  }

  static bool on_gpu() { return GetParam() == std::string_view("cuda"); }
  static int ranks() { return on_gpu() ? 2 : std::stoi(GetParam()); }

  static std::shared_ptr<Device> Open(std::optional<bool> split_keys = {}) {
    const char* gpus = cuda::UsableGpus().size() > 1 ? "0,1" : "0,0";
    return Must(OpenDevices(on_gpu() ? gpus : GetParam(), {60, split_keys}));
  }

  // A conversation of random calls, beside the whole model on the CPU.
  void Converse(const Graph& model, Decoder& decoder,
                double tolerance = kRounding) {
    Oracle oracle({model}, kCapacity);
    const int64_t vocabulary = decoder.stats().vocabulary;
    const int64_t rows = std::ssize(decoder.sequences());
    for (int turn = 0; turn < 3; ++turn) {
      std::vector<Tokens> fed(rows);
      for (Tokens& row : fed)
        row = RandomTokens(random_, random_.Int(4, 19), vocabulary);
      ASSERT_OK(decoder.FeedEach(fed));
      const std::vector<Tokens> before = decoder.sequences();
      const std::vector<Tokens> added = Must(decoder.Generate(5));
      for (int64_t row = 0; row < rows && tolerance <= kRounding; ++row)
        EXPECT_EQ(added[row], oracle.Answer(before[row], {.max_new = 5}));
      ASSERT_OK(
          decoder.RollBack(0, std::ssize(before[0]) + random_.Int(-3, 5)));
      std::vector<double> wanted;
      for (const Tokens& sequence : decoder.sequences())
        std::ranges::copy(oracle.Logits(sequence), std::back_inserter(wanted));
      EXPECT_TRUE(Near(Must(decoder.Logits()), {{rows, vocabulary}, wanted},
                       tolerance));
    }
  }

  Random random_{1};
};

INSTANTIATE_TEST_SUITE_P(, RanksTest,
                         testing::Values("2xcpu", "3xcpu", "4xcpu", "8xcpu",
                                         "cuda"),
                         DeviceName);

TEST_P(RanksTest, ASessionGivesTheWholeOutputs) {
  const Graph model = Design{{kFused, kRecurrent}, 4, 2, 64, 3}.Build();
  const SymbolValues sizes = {{"b", 2}, {"n", 3}, {"p", 4}};
  TensorMap inputs = random_.InputsFor(model, sizes);
  for (const char* name : {"input_ids", "position_ids"})
    inputs[name] = Tensor::FromInts(DType::kI64, {2, 3}, {5, 1, 9, 70, 2, 3});
  Session session = Must(Session::CreateFor(model, inputs, Open()));
  const Tensor good = std::exchange(
      inputs["input_ids"], Tensor::FromInts(DType::kI64, {2, 3}, {131}));
  EXPECT_ERROR(session.Run(inputs), "131");
  inputs["input_ids"] = good;
  const TensorMap outputs = Must(session.Run(inputs));
  const std::vector<reference::Array> wanted = Expected(model, inputs, sizes);
  for (size_t i = 0; i < wanted.size(); ++i)
    EXPECT_TRUE(Near(outputs.at(model.result_names[i]), wanted[i], kRounding));
}

TEST_P(RanksTest, DenseExpertAndHybridDecodersGiveTheSameTokens) {
  const std::shared_ptr<Device> device = Open();
  for (const auto& [model, batch] :
       {std::pair(Must(LoadModel(Example("tiny-llama/model.onnx"))), 1),
        {Design{{kFused, kWindow}}.Build(), 2},
        {Design{.layers = {kLatent}, .experts = 4}.Build(), 1},
        {Design{.layers = {kRecurrent, kAttention}, .one_token = true}.Build(),
         1}}) {
    Decoder decoder = Must(Decoder::Create(
        model, device, {ArmPolicy::kFused, kCapacity, 8, batch}));
    EXPECT_THAT(decoder.precautions(), testing::IsEmpty());
    Converse(model, decoder);
    EXPECT_EQ(decoder.stats().recordings > 0, on_gpu());
  }
}

TEST_P(RanksTest, PackedWeightsStayPacked) {
  const Design design{
      .layers = {kFused}, .inner = 256, .experts = 3, .vocabulary = 128};
  const Graph model = Must(QuantiseWeights(design.Build(), "int4:32"));
  const auto products = [](const Decoder& decoder) {
    return std::ranges::count_if(decoder.fusions(), [](const Remark& remark) {
      return remark.kind.ends_with("_product") && remark.fused();
    });
  };
  const DecoderOptions options{ArmPolicy::kFused, kCapacity};
  Decoder decoder = Must(Decoder::Create(model, Open(), options));
  Converse(model, decoder);
  const Decoder whole = Must(Decoder::Create(
      model, Must(OpenDevice(on_gpu() ? "cuda" : "cpu")), options));
  EXPECT_GE(products(whole), 2);
  EXPECT_EQ(products(decoder), products(whole));
}

TEST_P(RanksTest, RanksWithTheSameHeadsDivideTheKeys) {
  const std::shared_ptr<Device> device = Open(true);
  for (const Design& design : {Design{{kFused, kWindow, kLatent}, 4, 1},
                               Design{.layers = {kRecurrent, kAttention},
                                      .kv_heads = 1,
                                      .one_token = true}}) {
    const Graph model = design.Build();
    Decoder decoder =
        Must(Decoder::Create(model, device, {ArmPolicy::kFused, kCapacity, 4}));
    EXPECT_THAT(decoder.precautions(), testing::IsEmpty());
    for (const StateTensor& tensor : decoder.state()) {
      if (tensor.kind != StateKind::kGrowing) continue;
      EXPECT_LE(tensor.type.shape.end()[-2].offset(), kCapacity / ranks() + 4);
    }
    EXPECT_EQ(decoder.stats().decode_fused_sites, std::ssize(design.layers));
    Converse(model, decoder);
  }
}

TEST_P(RanksTest, HalfPrecisionKeepsItsAccuracy) {
  const Graph model = Design{.kv_heads = 1}.Build();
  for (const bool split_keys : {false, true}) {
    Decoder decoder = Must(
        Decoder::Create(Must(ConvertPrecision(model, DType::kBF16)),
                        Open(split_keys), {ArmPolicy::kAuto, kCapacity, 16}));
    Converse(model, decoder, 0.05);
  }
}

TEST_P(RanksTest, AnEngineGivesEachRequestItsOwnTokens) {
  const GenerativeModel model{Design{}.Build()};
  Engine engine = Must(Engine::Create(model, Open(),
                                      {.capacity = 48,
                                       .max_requests = 4,
                                       .step_tokens = 16,
                                       .page_tokens = 16,
                                       .cache_tokens = 96}));
  EXPECT_EQ(engine.why_unpacked(), "");
  std::map<RequestId, Tokens> prompts;
  for (int i = 0; i < 6; ++i) {
    const Tokens prompt = RandomTokens(random_, random_.Int(1, 30), 131);
    prompts[Must(engine.Add(prompt, {.max_new = 9}))] = prompt;
  }
  EXPECT_ERROR(engine.Add(Tokens{131}), "outside the vocabulary");
  EXPECT_TRUE(engine.Cancel(prompts.extract(prompts.begin()).key()));
  const Events events = Drain(engine);
  EXPECT_EQ(events.size(), prompts.size());
  Oracle oracle(model);
  for (auto [request, tokens] : prompts) {
    for (const int64_t token : TokensOf(events.at(request))) {
      const std::vector<double> logits = oracle.Logits(tokens);
      EXPECT_GE(logits[token], std::ranges::max(logits) - 1e-3);
      tokens.push_back(token);
    }
    EXPECT_EQ(tokens.size(), prompts[request].size() + 9);
  }
  EXPECT_EQ(engine.stats().used_pages, 0);
}

TEST_P(RanksTest, ACallbackStopsEveryRankAtTheSameToken) {
  const Graph model = Design{}.Build();
  Decoder decoder = Must(Decoder::Create(model, Open(), {{}, kCapacity}));
  ASSERT_OK(decoder.Feed(Tokens{1, 2}));
  const auto length = [&] { return std::ssize(decoder.sequences()[0]); };
  const std::thread::id caller = std::this_thread::get_id();
  const auto until_five = [&](int64_t, int64_t) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    return length() < 5;
  };
  EXPECT_EQ(Must(decoder.Generate(9, {.on_token = until_five}))[0].size(), 3);
  const auto fail = [&](int64_t, int64_t) {
    return length() < 7 ? true : throw std::bad_alloc();
  };
  EXPECT_THROW(decoder.Generate(9, {.on_token = fail}).IgnoreError(),
               std::bad_alloc);
  EXPECT_EQ(length(), 5);
  {
    Interrupt interrupt([&] { return length() >= 7; });
    const InterruptScope scope(&interrupt);
    const auto slowly = [](int64_t, int64_t) {
      std::this_thread::sleep_for(2 * Interrupt::kInterval);
      return true;
    };
    EXPECT_TRUE(
        absl::IsCancelled(decoder.Generate(9, {.on_token = slowly}).status()));
  }
  EXPECT_EQ(length(), 7);
  Converse(model, decoder);
}

TEST_P(RanksTest, ARankThatFailsEndsACollective) {
  const std::shared_ptr<Device> device = Open();
  ranks::Group& group = *ranks::Group::Of(*device);
  const Buffer memory = Must(Allocate(*device, sizeof(float)));
  const auto sum_alone = [&](size_t local, std::string&) -> absl::Status {
    if (local > 0) return Internal("no luck");
    GRAFT_RETURN_IF_ERROR(group.rank(0).collectives().AllReduce(
        TensorRef::Dense(memory.get(), DType::kF32, {1}), device->queue()));
    float sum = 0;
    return CopyToHost(*device, &sum, memory.get(), sizeof(sum));
  };
  EXPECT_ERROR(group.Run({"a sum"}, sum_alone), "rank 1 failed: no luck");
  EXPECT_ERROR(Decoder::Create(Design{}.Build(), device), "rank 1 failed");
}

TEST(RankReportTest, KeysAreSplitOnlyWhenTheCacheDoesNotFit) {
  const Graph model = Design{.layers = {kAttention}, .kv_heads = 1}.Build();
  const auto report = [&](int64_t memory) {
    return ReportRanks(model, {.memory_bytes = memory}, 4, {.capacity = 8192},
                       std::nullopt);
  };
  const RankReport roomy = Must(report(3'000'000));
  EXPECT_EQ(roomy.key_parts, 1);
  EXPECT_EQ(BytesOf(roomy.state), 2 * 8192 * 32 * 4);
  // Two sums of 64 floats, two rows of tables, and 4 x 33 logits.
  EXPECT_EQ(roomy.sent_bytes, (2 * 2 * 64 + 2 * 64 + 132) * 4 * 3 / 4);
  const RankReport tight = Must(report(1'000'000));
  EXPECT_EQ(tight.key_parts, 4);
  EXPECT_EQ(BytesOf(tight.state), 2 * (2048 + 512) * 32 * 4);
  EXPECT_ERROR(report(500'000), "of cache, but has room for 500.0 kB");
  EXPECT_ERROR(report(1'000), "or quantise the weights");
}

TEST(RankGraphTest, ItRunsOnlyAmongItsRanks) {
  const Graph own = Must(Shard(Design{}.Build(), {2, {0}, true})).graphs[0];
  EXPECT_ERROR(Decoder::Create(own, Must(OpenDevice("cpu"))),
               "it needs a device of 2 ranks");
}

}  // namespace
}  // namespace graft::test

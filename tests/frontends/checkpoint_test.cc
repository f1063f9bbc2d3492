#include "graft/frontends/checkpoint.h"

#include <cstdlib>
#include <fstream>

#include "graft/frontends/generative_model.h"
#include "graft/frontends/model_file.h"
#include "graft/frontends/safetensors.h"
#include "graft/ir/builder.h"
#include "graft/ir/support/file.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

class CheckpointTest : public testing::Test {
 protected:
  CheckpointTest() {
    if (const char* folder = std::getenv(kVariable)) earlier_ = folder;
    setenv(kVariable, cache_.path().c_str(), 1);
    folder_.Write("config.json", R"({"model_type": "a/b", "top": Infinity})");
    Save(tensors_);
  }
  ~CheckpointTest() override { setenv(kVariable, earlier_.c_str(), 1); }

  void Save(const TensorMap& tensors, const char* name = "model.safetensors") {
    ASSERT_OK(WriteSafetensors(folder_.path() / name, tensors));
  }
  std::filesystem::path Place() const {
    return Must(KeptGraphPath(folder_.path(), "own.test"));
  }
  void Keep(const Graph& graph) const { ASSERT_OK(KeepGraph(graph, Place())); }

  // It multiplies by `w`, and adds `b` and a constant that has a file.
  Graph Linear() {
    Builder b;
    const Value x = b.Input("past_key_values.x", {DType::kF32, {2, 3}});
    const Value w = b.Input("w", tensors_["w"].type());
    const Value bias =
        b.CastTo(b.Input("b", tensors_["b"].type()), DType::kF32);
    const Value y = b.Add(MatMul{}, {x, b.Permute(w, {1, 0})});
    const Value table = b.Add(Constant{random_.Values(DType::kF32, {70})});
    return Must(b.Finish(
        {{"y", b.Apply(Fn::kAdd, {b.Apply(Fn::kAdd, {y, bias}), table})}}));
  }

  void ExpectComputes(const Graph& loaded, const Graph& kept) {
    TensorMap inputs = random_.InputsFor(loaded);
    const auto bound = Expected(loaded, inputs);
    inputs.insert(tensors_.begin(), tensors_.end());
    EXPECT_EQ(bound[0].values, Expected(kept, inputs)[0].values);
  }

  static constexpr const char* kVariable = "GRAFT_CACHE_DIR";
  std::string earlier_;
  TemporaryFolder cache_;
  TemporaryFolder folder_;
  Random random_{1};
  TensorMap tensors_ = {{"w", random_.Values(DType::kF32, {70, 3})},
                        {"b", random_.Values(DType::kBF16, {70})}};
};

TEST_F(CheckpointTest, BindsTheKeptGraphAndLeavesATransposeAsAView) {
  EXPECT_ERROR(LoadModel(folder_.path()), "run: python -m graft explain");
  const Graph kept = Linear();
  Keep(kept);
  const Graph loaded = Must(LoadModel(folder_.path()));
  EXPECT_EQ(loaded.body.parameters().size(), 1);
  EXPECT_TRUE(PrintsInOrder(loaded, {"transpose(%w)"}));
  EXPECT_FALSE(PrintsInOrder(loaded, {"cast("}));
  Save({});
  ExpectComputes(loaded, kept);
}

TEST_F(CheckpointTest, AModelOutlivesAFileThatIsWrittenInPlace) {
  const Graph kept = Linear();
  Keep(kept);
  const Graph loaded = Must(LoadModel(folder_.path()));
  const std::filesystem::path file = folder_.path() / "model.safetensors";
  const std::string zeros(file_size(file), '\0');
  std::fstream(file, std::ios::in | std::ios::out) << zeros;
  ExpectComputes(loaded, kept);
  resize_file(file, 0);
  ExpectComputes(loaded, kept);
}

TEST_F(CheckpointTest, AFineTuneInLinkedShardsSharesTheGraph) {
  const Graph kept = Linear();
  Keep(kept);
  std::filesystem::remove(folder_.path() / "model.safetensors");
  tensors_["w"] = random_.Values(DType::kF32, {70, 3});
  ASSERT_OK(WriteSafetensors(cache_.path() / "blob", {{"w", tensors_["w"]}}));
  create_symlink(cache_.path() / "blob", folder_.path() / "1.safetensors");
  Save({{"b", tensors_["b"]}}, "2.safetensors");
  const auto index = [&](const std::string& second) {
    folder_.Write(
        "model.safetensors.index.json",
        R"({"weight_map": {"w": "1.safetensors", "b": ")" + second + "\"}}");
  };
  index("2.safetensors");
  folder_.Write("config.json", R"({"top": Infinity, "_name_or_path": "mine",
      "model_type": "a/b", "eos_token_id": null})");
  EXPECT_ERROR(LoadModel(folder_.path()), "no graph is kept");
  folder_.Write("config.json", R"({"top": Infinity, "_name_or_path": "mine",
      "model_type": "a/b"})");
  folder_.Write("generation_config.json", R"({"eos_token_id": 7})");
  const GenerativeModel model = Must(LoadGenerativeModel(folder_.path()));
  ExpectComputes(model.decoder, kept);
  EXPECT_EQ(model.config.stop, std::vector<int64_t>{7});
  index("3.safetensors");
  EXPECT_ERROR(LoadModel(folder_.path()), "3.safetensors: No such file");
  index("../2.safetensors");
  EXPECT_ERROR(LoadModel(folder_.path()), "is not a file in the folder");
}

TEST_F(CheckpointTest, OtherTensorsHaveAnotherPlaceAndAreNamed) {
  Keep(Linear());
  const std::filesystem::path graph = Place();
  const Tensor w = tensors_["w"];
  for (const auto& [tensors, cause] :
       std::vector<std::pair<TensorMap, const char*>>{
           {{{"w", w}, {"c", tensors_["b"]}}, "has no tensor \"b\""},
           {{{"w", w}, {"b", Tensor(DType::kF16, {70})}},
            "tensor \"b\" is f16[70], but the graph takes bf16[70]"},
           {{{"w", w}, {"b", Tensor(DType::kBF16, {7})}}, "is bf16[7]"}}) {
    Save(tensors);
    EXPECT_NE(Place(), graph);
    EXPECT_ERROR(LoadCheckpoint(folder_.path(), graph), cause);
  }
  folder_.Write("model.safetensors", "");
  EXPECT_ERROR(LoadModel(folder_.path()), "model.safetensors: too short");
}

TEST_F(CheckpointTest, ADamagedGraphIsNotKept) {
  const Graph kept = Linear();
  Keep(kept);
  const std::vector<std::filesystem::path> files(
      std::filesystem::directory_iterator(Place().parent_path()), {});
  ASSERT_EQ(files.size(), 2);
  for (const std::filesystem::path& file : files) {
    const std::string sound = Must(ReadFile(file));
    std::string flipped = sound;
    flipped.end()[-9] ^= 1;
    for (const std::string& bytes : {flipped, sound.substr(0, 20), {}}) {
      std::ofstream(file) << bytes;
      EXPECT_FALSE(IsKept(Place()));
      EXPECT_ERROR(LoadModel(folder_.path()), "no graph is kept");
      Keep(kept);
      EXPECT_TRUE(IsKept(Place()));
    }
  }
}

// A random op on `x`, whose values stay small whole numbers.
Value RandomWeightOp(Builder& b, Value x, Random& random) {
  const Type type = b.type(x);
  const int64_t axis = random.Int(0, 2);
  const int64_t extent = type.shape[axis].offset();
  std::vector<int64_t> order = {0, 1, 2};
  std::ranges::shuffle(order, random.engine());
  const Value line = b.Add(Slice{axis, extent - 1, 1}, {x});
  switch (random.Int(0, 7)) {
    case 0:
      return b.Permute(x, order);
    case 1:
      return b.ReshapeTo(x, {type.shape[order[0]], type.shape[order[1]],
                             type.shape[order[2]]});
    case 2:
      return b.Add(random.OneIn(2) ? Slice{axis, extent - 1, extent, -1}
                                   : Slice{axis, 0, (extent + 1) / 2, 2},
                   {x});
    case 3:
      return b.Add(Concat{axis}, {x, line, b.Apply(Fn::kNeg, {x})});
    case 4:
      return b.CastTo(
          x, random.Pick({DType::kF32, DType::kF16, DType::kI32, DType::kF64}));
    case 5:
      return b.Apply(Fn::kSelect, {b.Apply(Fn::kGt, x, 0), x,
                                   b.Add(Broadcast{type.shape}, {line})});
    case 6: {
      Extents list = {random.Int(0, extent - 1)};
      while (std::ssize(list) <= extent)
        list.push_back((list.back() + random.Pick({1, 1, 0, 2})) % extent);
      return b.Add(Gather{axis}, {x, b.Add(Constant{Tensor::FromInts(
                                         DType::kI64, {extent + 1}, list)})});
    }
    default:
      return b.Apply(Fn::kSub, {b.Apply(Fn::kAdd, x, 1), line});
  }
}

TEST_F(CheckpointTest, FoldedOpsGiveWhatTheyWould) {
  tensors_ = {{"w", random_.Values(DType::kI8, {3, 4, 5})}};
  Save(tensors_);
  Builder b;
  const Value w = b.Input("w", tensors_["w"].type());
  std::vector<std::pair<std::string, Value>> results;
  for (int i = 0; i < 150; ++i) {
    Value x = b.CastTo(w, DType::kF32);
    for (int op = 0; op < 5; ++op) x = RandomWeightOp(b, x, random_);
    results.emplace_back(std::to_string(i), b.CastTo(x, DType::kI64));
  }
  // Longer than a piece, and than what one thread fetches.
  const Value wide = b.Add(Broadcast{{4500, 3, 4, 5}}, {w});
  results.emplace_back("long",
                       b.CastTo(b.Permute(wide, {1, 2, 3, 0}), DType::kI64));
  const Graph kept = Must(b.Finish(results));
  Keep(kept);
  const Graph loaded = Must(LoadCheckpoint(folder_.path()));
  const auto expected = Expected(kept, tensors_);
  for (size_t i = 0; i < results.size(); ++i) {
    const auto* folded =
        loaded.body.node(loaded.body.results[i]).As<Constant>();
    ASSERT_NE(folded, nullptr) << i;
    ASSERT_EQ(folded->value.ToDoubles(), expected[i].values) << i;
  }
}

}  // namespace
}  // namespace graft::test

// safetensors and .gir files. tests/tools checks the ONNX importer.
#include <fstream>

#include "graft/frontends/model_file.h"
#include "graft/frontends/safetensors.h"
#include "graft/ir/builder.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/text.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

namespace fs = std::filesystem;

std::string Contents(const fs::path& path) { return Must(ReadFile(path)); }

std::string Safetensors(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) +
         header + data;
}

TEST(SafetensorsTest, EveryTypeRoundTrips) {
  const TemporaryFolder folder;
  Random random(1);
  TensorMap tensors = {{"empty", Tensor(DType::kF32, {3, 0})},
                       {"\"é\"\n", random.Values(DType::kF64, {})}};
  for (size_t i = 0; i < EnumNames(DType{}).size(); ++i)
    tensors[EnumNames(DType{})[i]] =
        random.Values(static_cast<DType>(i), {3, 5});
  ASSERT_OK(WriteSafetensors(folder.path() / "t", tensors));
  EXPECT_EQ(Must(ReadSafetensors(folder.path() / "t")), tensors);
  EXPECT_EQ(folder.Files().size(), 1);
}

TEST(SafetensorsTest, ReadsUnalignedDataAndSkipsMetadata) {
  const TemporaryFolder folder;
  std::string header = R"({"__metadata__": {"a": "b"},
      "x": {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]}})";
  header.resize(129, ' ');
  const TensorMap read =
      Must(ReadSafetensors(folder.Write("t", Safetensors(header, "\1\1\1\1"))));
  EXPECT_EQ(
      read,
      (TensorMap{{"x", Tensor::FromInts(DType::kI32, {1}, {0x01010101})}}));
}

TEST(SafetensorsTest, DamagedHeaderNamesTheCause) {
  const TemporaryFolder folder;
  const std::string sound =
      R"({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})";
  const std::vector<std::array<const char*, 3>> cases = {
      {"}}", "}", "not a JSON object"},
      {"dtype", "type", "tensor \"x\": has no dtype"},
      {"F32", "C64", "dtype \"C64\" is not one of"},
      {"[2]", "[-2]", "shape is not a list of non-negative integers"},
      {"[2]", "[18446744073709551615]", "shape is not a list"},
      {"[2]", "[3]", "f32[3] needs 12 bytes, but has 8"},
      {"[2]", "[4294967296, 4294967296, 0]", "is too large"},
      {"[2]", "[2,1,1,1,1,1,1,1,1]", "rank 9"},
      {"[0, 8]", "[4, 12]", "outside the 8 bytes of data"},
      {"[0, 8]", "[8, 0]", "outside the 8 bytes of data"},
  };
  for (const auto& [from, to, message] : cases) {
    EXPECT_ERROR(ReadSafetensors(folder.Write(
                     "t", Safetensors(Replaced(sound, from, to), "12345678"))),
                 message);
  }
  const std::string whole = Safetensors(sound, "12345678");
  for (size_t size = 0; size < whole.size(); size += 7)
    EXPECT_FALSE(
        ReadSafetensors(folder.Write("t", whole.substr(0, size))).ok());
}

TEST(SafetensorsTest, FailedWriteLeavesNothingBehind) {
  const TemporaryFolder folder;
  EXPECT_ERROR(WriteSafetensors(folder.path() / "no/t", {}), "cannot write");
  EXPECT_ERROR(WriteSafetensors(folder.path(), {}), "not a regular file");
  EXPECT_ERROR(
      WriteSafetensors(folder.path() / "t", {{"__metadata__", Tensor()}}),
      "reserves the name");
  EXPECT_THAT(folder.Files(), testing::IsEmpty());
}

Graph WithWeights(uint64_t seed) {
  Builder b;
  const Value w = b.Add(Constant{Random(seed).Values(DType::kBF16, {10, 10})});
  return Must(b.Finish({{"y", b.Apply(Fn::kMul, w, 2)}}));
}

fs::path WeightsFile(const TemporaryFolder& folder) {
  for (const fs::path& path : folder.Files()) {
    if (path.extension() == ".safetensors") return path;
  }
  return {};
}

TEST(ModelFileTest, SavedModelLoadsFromAnotherFolder) {
  const TemporaryFolder folder;
  const Graph graph = Must(LoadModel(Example("tiny-llama/model.onnx")));
  fs::create_directory(folder.path() / "a");
  ASSERT_OK(SaveModel(graph, folder.path() / "a/my model.gir"));
  fs::rename(folder.path() / "a", folder.path() / "b");
  EXPECT_EQ(Print(Must(LoadModel(folder.path() / "b/my model.gir"))),
            Print(graph));
}

TEST(ModelFileTest, OnlyLargeConstantsGoBesideTheGraph) {
  const TemporaryFolder folder;
  ASSERT_OK(SaveModel(WithWeights(1), folder.path() / "m.gir"));
  EXPECT_THAT(Contents(folder.path() / "m.gir"),
              testing::AllOf(testing::HasSubstr("bf16[10,10] @w0"),
                             testing::HasSubstr("bf16[] [2]")));
  EXPECT_EQ(Must(ReadSafetensors(WeightsFile(folder))).size(), 1);
}

TEST(ModelFileTest, SavingAgainKeepsTheWeightsOfARenamedModel) {
  const TemporaryFolder folder;
  ASSERT_OK(SaveModel(WithWeights(1), folder.path() / "m.gir"));
  fs::rename(folder.path() / "m.gir", folder.path() / "old.gir");
  ASSERT_OK(SaveModel(WithWeights(2), folder.path() / "m.gir"));
  EXPECT_EQ(Print(Must(LoadModel(folder.path() / "old.gir"))),
            Print(WithWeights(1)));
  EXPECT_EQ(Print(Must(LoadModel(folder.path() / "m.gir"))),
            Print(WithWeights(2)));
}

TEST(ModelFileTest, DamagedWeightsNameTheCause) {
  const TemporaryFolder folder;
  const fs::path model = folder.path() / "m.gir";
  ASSERT_OK(SaveModel(WithWeights(1), model));
  const fs::path weights = WeightsFile(folder);
  EXPECT_ERROR(
      LoadModel(folder.Write(
          "up.gir", Replaced(Contents(model), "weights \"", "weights \"../"))),
      "is not beside the graph");
  fs::resize_file(weights, fs::file_size(weights) - 1);
  EXPECT_ERROR(LoadModel(model), "outside the 199 bytes of data");
  ASSERT_OK(WriteSafetensors(weights, {{"w0", Tensor(DType::kF32, {1})}}));
  EXPECT_ERROR(LoadModel(model), "@w0 is stored as f32[1], not bf16[10,10]");
  fs::remove(weights);
  EXPECT_ERROR(LoadModel(model), "cannot read " + weights.string());
}

// Keeps the file and its size, as a program does that saves in place.
void OverwriteWithZeros(const fs::path& path) {
  const fs::file_time_type before = fs::last_write_time(path);
  const std::string zeros(fs::file_size(path), 0);
  std::ofstream(path) << zeros;
  fs::last_write_time(path, before + std::chrono::seconds(1));
}

TEST(ModelFileTest, LoadedModelOutlivesItsFiles) {
  const TemporaryFolder folder;
  const fs::path onnx =
      folder.Write("m.onnx", Contents(Example("tiny-llama/model.onnx")));
  ASSERT_OK(SaveModel(WithWeights(1), folder.path() / "m.gir"));
  const Graph imported = Must(LoadModel(onnx));
  const Graph parsed = Must(LoadModel(folder.path() / "m.gir"));
  const TensorMap tensors = Must(ReadSafetensors(WeightsFile(folder)));
  OverwriteWithZeros(WeightsFile(folder));
  fs::resize_file(onnx, 0);
  EXPECT_EQ(Print(imported),
            Print(Must(LoadModel(Example("tiny-llama/model.onnx")))));
  EXPECT_EQ(Print(parsed), Print(WithWeights(1)));
  EXPECT_EQ(tensors.at("w0"), Random(1).Values(DType::kBF16, {10, 10}));
}

TEST(ModelFileTest, ChangeDuringTheLoadIsAnError) {
  const TemporaryFolder folder;
  const std::string whole = Contents(Example("tiny-llama/model.onnx"));
  for (const std::string_view when : {"Reading the model", "Reading weights"}) {
    for (const bool cut : {false, true}) {
      const fs::path path = folder.Write("m.onnx", whole);
      const ProgressListener listener([&](std::string_view task, double share) {
        if (task == when && share == 0)
          cut ? fs::resize_file(path, 9) : OverwriteWithZeros(path);
      });
      EXPECT_ERROR(LoadModel(path),
                   "m.onnx: it changed while it was being read");
    }
  }
}

TEST(ModelFileTest, RenameDuringTheLoadLeavesTheEarlierModel) {
  const TemporaryFolder folder;
  const fs::path model = Example("tiny-llama/model.onnx");
  const std::string expected = Print(Must(LoadModel(model)));
  const fs::path path = folder.Write("m.onnx", Contents(model));
  const ProgressListener listener([&](std::string_view, double share) {
    if (share == 0) folder.Write("m.onnx", "another");
  });
  EXPECT_EQ(Print(Must(LoadModel(path))), expected);
}

TEST(DeferredTensorTest, ConvertsInPiecesAndThenFreesItsSource) {
  Tensor values = Random(1).Values(DType::kF32, {1'100'001});
  values.SetDouble(1'000'000, -300);
  values.SetDouble(5, std::numeric_limits<double>::infinity());
  auto held = std::make_shared<Tensor>(values);
  const std::weak_ptr<Tensor> source = held;
  const Tensor narrow =
      Must(Tensor::Deferred(
               DType::kF32, values.shape(), values.byte_size(),
               [held = std::move(held)](int64_t offset, std::span<char> to) {
                 held->bytes().copy(to.data(), to.size(), offset);
               }))
          .CastLater(DType::kBF16);
  EXPECT_EQ(narrow.LargestFinite(), 300);
  EXPECT_FALSE(source.expired());
  EXPECT_TRUE(narrow == values.Cast(DType::kBF16));
  EXPECT_TRUE(source.expired());
}

TEST(ModelFileTest, ReadingReportsItsProgress) {
  std::vector<double> shares;
  {
    const ProgressListener listener([&](std::string_view task, double share) {
      if (task == "Reading the model") shares.push_back(share);
    });
    ASSERT_OK(LoadModel(Example("tiny-llama/model.onnx")));
  }
  const size_t reports = shares.size();
  const auto end = std::ranges::find(shares, 1);
  ASSERT_GT(end - shares.begin(), 100);
  EXPECT_TRUE(std::is_sorted(shares.begin(), end));
  EXPECT_EQ(shares.front(), 0);
  EXPECT_GT(end[-1], 0.99);
  EXPECT_EQ(shares.back(), 1);
  ASSERT_OK(LoadModel(Example("tiny-llama/model.onnx")));
  EXPECT_EQ(shares.size(), reports);
}

TEST(ModelFileTest, GoesByTheExtension) {
  const TemporaryFolder folder;
  EXPECT_OK(LoadModel(folder.Write("M.GIR", Print(WithWeights(1)))));
  EXPECT_ERROR(LoadModel(folder.Write("m.txt", "")), "ends in .onnx or .gir");
  EXPECT_ERROR(LoadModel(folder.Write("m.gir", "")),
               "m.gir:1:1: expected \"graph\"");
  EXPECT_ERROR(LoadModel(folder.Write("m.onnx", "")), "not an ONNX model");
  EXPECT_ERROR(SaveModel(WithWeights(1), folder.path() / "m.onnx"),
               "ends in .gir");
}

}  // namespace
}  // namespace graft::test

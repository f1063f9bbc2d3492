// Keeps the fuzzers' targets working, on a few mutants of valid files.
#include "graft/frontends/safetensors.h"
#include "graft/ir/support/file.h"
#include "graft/ir/text.h"
#include "graft/tests/fuzz/targets.h"
#include "graft/tests/support/every_op.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

using Target = bool (*)(std::string_view);

std::string Contents(const std::filesystem::path& path) {
  return Must(ReadFile(path));
}

// The target aborts if one of them breaks a promise.
int CountMutantsThatLoad(Target target, const std::string& original,
                         int count) {
  EXPECT_TRUE(target(original));
  Random random(original.size());
  int loaded = 0;
  for (int i = 0; i < count; ++i) {
    std::string bytes = original;
    const auto place = [&] { return random.Int(0, std::ssize(bytes) - 1); };
    const char copied = bytes[place()];
    bytes[place()] = copied;
    loaded += target(bytes) ? 1 : 0;
  }
  return loaded;
}

TEST(FuzzTest, MutantsLoadOrAreRefused) {
  const TemporaryFolder folder;
  Must(WriteSafetensors(folder.path() / "t",
                        {{"a", Tensor(DType::kF16, {9, 3})}, {"b", Tensor()}}));
  EXPECT_GT(CountMutantsThatLoad(fuzz::Safetensors,
                                 Contents(folder.path() / "t"), 300),
            0);
  EXPECT_GT(CountMutantsThatLoad(fuzz::Gir,
                                 Print(EveryStructuralOp(DType::kF32)), 200),
            0);
  EXPECT_GT(CountMutantsThatLoad(fuzz::Onnx,
                                 Contents(Example("tiny-llama/model.onnx")), 3),
            0);
}

// A table in Q8_0, and a list among the metadata.
std::string SmallGguf() {
  std::string bytes = "GGUF";
  const auto add = [&](auto... numbers) {
    (bytes.append(reinterpret_cast<const char*>(&numbers), sizeof(numbers)),
     ...);
  };
  const auto add_text = [&](std::string_view text) {
    add(text.size());
    bytes += text;
  };
  add(3, int64_t{1}, int64_t{1});
  add_text("list");
  add(9, 8, int64_t{1});
  add_text("entry");
  add_text("table");
  add(2, int64_t{32}, int64_t{2}, 8, int64_t{0});
  bytes.resize(128 + 2 * 34, 1);
  return bytes;
}

TEST(FuzzTest, QuantisedMutantsLoadOrAreRefused) {
  EXPECT_GT(CountMutantsThatLoad(fuzz::Gguf, SmallGguf(), 1000), 0);
  EXPECT_GT(CountMutantsThatLoad(fuzz::Gir, R"(
    graph(%x: f32[n,20], %c: u8[1,1,4,16,4], %s: f16[1,2,16]) {
      %w = dequantize(%c, %s) {rows=9, depth=20, group=16, zero=8, inputs=[scales]}
      %t = transpose(%w) {order=[1,0]}  %y = matmul(%x, %t)  return %y })",
                                 300),
            0);
}

}  // namespace
}  // namespace graft::test

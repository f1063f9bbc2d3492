// Compiles the flash kernels that only long or particular calls get. It needs
// NVRTC, but no GPU.
#include "graft/backends/cuda/flash/varlen.h"
#include "graft/backends/cuda/jit/compiler.h"
#include "graft/tests/support/filled_attention.h"
#include "graft/tests/support/gpu_program.h"

namespace graft::test {
namespace {

using testing::HasSubstr;
using testing::Not;

void ExpectCleanCompile(const cuda::KernelSource& source, int sm) {
  EXPECT_THAT(Must(cuda::Compile(source.text, {sm})).log,
              testing::AllOf(Not(HasSubstr("warning")),
                             Not(HasSubstr("Performance Loss"))));
}

// Those of the attention instruction.
std::vector<cuda::KernelSource> FilledSources(Filling filling, DType dtype,
                                              int64_t length, int sm) {
  std::vector<cuda::KernelSource> sources = SourcesFor(
      FilledAttention(filling, {dtype, {2, 8, length, 64}}, -1e4), sm);
  std::erase_if(sources, [](const cuda::KernelSource& source) {
    return source.text.find("/flash/") == std::string::npos;
  });
  return sources;
}

TEST(FlashVariantsTest, OnlyLongPromptsAreSurveyed) {
  for (size_t i = 0; i < EnumNames(Filling{}).size(); ++i) {
    const auto filling = static_cast<Filling>(i);
    EXPECT_THAT(FilledSources(filling, DType::kF16, 8192, 90).back().text,
                HasSubstr("Survey<Config>"))
        << Name(filling);
    EXPECT_THAT(FilledSources(filling, DType::kF16, 256, 90).back().text,
                Not(HasSubstr("Survey<Config>")))
        << Name(filling);
  }
}

TEST(FlashVariantsTest, SurveysCompile) {
  for (const auto& [filling, dtype, sm] :
       {std::tuple(Filling::kSelectedCausalAndPadding, DType::kBF16, 90),
        {Filling::kAddedTensor, DType::kF16, 80},
        {Filling::kBlendedWindow, DType::kF32, 75}}) {
    for (const cuda::KernelSource& source :
         FilledSources(filling, dtype, 8192, sm))
      ExpectCleanCompile(source, sm);
  }
}

TEST(FlashVariantsTest, OneWaveOfDecodeBlocksDealsForItself) {
  alignas(16) std::array<char, 16> memory = {};
  const auto tensor = [&](DType dtype, Extents shape) {
    return TensorRef::Dense(memory.data(), dtype, std::move(shape));
  };
  const auto attention_of = [&](int64_t batch, int sm) {
    const TensorRef rows = tensor(DType::kBF16, {batch, 32, 128});
    const TensorRef starts = tensor(DType::kI32, {batch + 1});
    const TensorRef pool = tensor(DType::kBF16, {9999, 16, 8, 128});
    using enum VarlenInput;
    const attention::VarlenCall packed = Must(attention::MakeVarlenCall(
        {{kPastKey, kPastValue, kKvcacheStart}, {.max_seqlen_q = 1}},
        std::array{rows, starts, starts, pool, pool,
                   tensor(DType::kI32, {batch, 99})},
        {rows}));
    return cuda::PlanPacked(packed, kFlashDecode, TypicalGpu(sm)).sources.at(1);
  };
  EXPECT_THAT(attention_of(40, 90).text, HasSubstr("kDealtPerLane = 2"));
  EXPECT_THAT(attention_of(60, 90).text, HasSubstr("kDealtPerLane = 0"));
  EXPECT_THAT(attention_of(8, 80).text, HasSubstr("kDealtPerLane = 0"));
  ExpectCleanCompile(attention_of(40, 90), 90);
}

}  // namespace
}  // namespace graft::test

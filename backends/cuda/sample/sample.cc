#include "graft/backends/cuda/sample/sample.h"

#include <algorithm>

#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/sample/launch.h"

namespace graft::cuda {
namespace {

using attention::Int64;

// The workspace holds the counters, then the summaries.
constexpr int64_t kCounterBytesPerRow = alignof(TileSummary);
static_assert(kCounterBytesPerRow >= sizeof(CounterWord));

// What the op's offset and that of its output gain with a live symbol.
struct Slopes {
  int64_t offset = 0;
  int64_t tokens = 0;
  std::string live;  // Empty if they follow none.
};

// Empty if anything else follows a live symbol, or those two follow several or
// not linearly.
std::optional<Slopes> FindSlopes(const Instruction& instruction,
                                 const LiveSymbols& symbols) {
  Slopes slopes;
  for (const std::string& live : symbols) {
    const auto slope = [&](const Dim& dim) {
      return dim.Substitute({{live, Dim::Symbol(live) + 1}}) - dim;
    };
    const Dim offset = slope(std::get<Sample>(instruction.op).offset);
    const Dim tokens = slope(instruction.output.offset);
    if (!offset.is_constant() || !tokens.is_constant() ||
        std::ranges::any_of(instruction.inputs,
                            [&](const View& view) { return view.Uses(live); }))
      return std::nullopt;
    if (offset == 0 && tokens == 0) continue;
    if (!slopes.live.empty()) return std::nullopt;
    slopes = {offset.offset(), tokens.offset(), live};
  }
  return slopes;
}

template <class T>
PerRow<T> Column(const TensorRef& tensor) {
  return {static_cast<T*>(tensor.data), tensor.strides[0]};
}

// A warp for each tile, as far as one wave of blocks goes.
int BlocksPerRow(int64_t rows, int64_t vocabulary, const DeviceInfo& gpu) {
  return static_cast<int>(std::max<int64_t>(
      std::min(CeilDiv(vocabulary, kLogitsPerTile * kSampleWarps),
               gpu.multiprocessors / std::max<int64_t>(rows, 1)),
      1));
}

absl::Status Launch(const Instruction& instruction, const Program& program,
                    const Slopes& slopes, const LaunchContext& context,
                    SymbolValues sizes) {
  const Int64* live = nullptr;
  if (!slopes.live.empty()) {
    live = context.sizes + SymbolPosition(program, slopes.live);
    sizes[slopes.live] = 0;
  }
  const auto input = [&](Sample::Operand which) {
    return instruction.inputs[which].Resolve(context.buffers, sizes);
  };
  const TensorRef logits = input(Sample::kLogits);
  const SampleLaunch launch{
      .logits = logits.data,
      .row_stride = logits.strides[0],
      .token_stride = logits.strides[1],
      .vocabulary = static_cast<int>(logits.shape[1]),
      .blocks_per_row =
          BlocksPerRow(logits.shape[0], logits.shape[1], context.gpu->info()),
      .temperature = Column<const float>(input(Sample::kTemperature)),
      .top_p = Column<const float>(input(Sample::kTopP)),
      .top_k = Column<const Int64>(input(Sample::kTopK)),
      .seed = Column<const Int64>(input(Sample::kSeed)),
      .draw = Column<const Int64>(input(Sample::kDraw)),
      .min_p = instruction.inputs.size() > Sample::kMinP
                   ? Column<const float>(input(Sample::kMinP))
                   : PerRow<const float>{},
      .offset =
          std::get<Sample>(instruction.op).offset.Evaluate(sizes).value_or(0),
      .tokens =
          Column<Int64>(instruction.output.Resolve(context.buffers, sizes)),
      .live = live,
      .offset_slope = slopes.offset,
      .tokens_slope = slopes.tokens,
      .summaries = static_cast<TileSummary*>(
          context.WorkspaceAt(kCounterBytesPerRow * logits.shape[0])),
      .counters = static_cast<CounterWord*>(context.workspace),
      .fault = context.fault};
  return context.Launch(0, logits.shape[0] * launch.blocks_per_row, launch);
}

}  // namespace

Launcher SampleLauncher(const Instruction& instruction,
                        const Program& program) {
  const View& logits = instruction.inputs[Sample::kLogits];
  const std::optional<Slopes> slopes = FindSlopes(instruction, program.live);
  const Dim tiles =
      FloorDiv(logits.shape[1] + (kLogitsPerTile - 1), kLogitsPerTile);
  ConfigText config;
  config.AddTypes({{"Logit", logits.dtype}});
  config.AddFlags({{"Strict", std::get<Sample>(instruction.op).strict}});
  return {.sources = {EntrySource({"sample/sample", "SampleRows<Config>",
                                   "SampleLaunch", kSampleThreads},
                                  config)},
          .launch =
              [&instruction, &program, slopes = slopes.value_or(Slopes{})](
                  const LaunchContext& context, const SymbolValues& sizes) {
                return Launch(instruction, program, slopes, context, sizes);
              },
          .workspace_bytes = (logits.shape[0] * (tiles * sizeof(TileSummary) +
                                                 kCounterBytesPerRow))
                                 .Bounds(program.symbols)
                                 .max,
          .replayable = slopes.has_value()};
}

}  // namespace graft::cuda

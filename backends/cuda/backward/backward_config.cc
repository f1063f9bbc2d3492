#include "graft/backends/cuda/backward/backward_config.h"

#include <algorithm>

#include "graft/backends/cuda/backward/launch.h"
#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/flash/hopper.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

bool IsWide(const BackwardConfig& config) {
  return std::max(config.widths[0], config.widths[1]) > 64;
}

// The blocks were chosen from sweeps by bench/tune_backward on an H100.
BackwardBlock HopperBlock(const BackwardConfig& config) {
  if (IsWide(config))
    return {.warps = 8, .tile = 64, .stages = 3, .own_stages = 2};
  return {.warps = 8, .tile = 128, .stages = 4, .own_stages = 2};
}

// A warp's sums and scores take about three quarters of its registers.
BackwardBlock WarpBlock(const BackwardConfig& config) {
  const bool wide = IsWide(config);
  if (config.products == Products::kCores)
    return {.warp_rows = wide && config.pass == Pass::kKeys ? 8 : 16,
            .tile = 16};
  // Two blocks of one stage each hide each other's loads.
  if (config.products == Products::kTf32)
    return {.tile = 32, .stages = wide ? 1 : 2};
  return wide ? BackwardBlock{.warp_rows = 16, .tile = 64}
              : BackwardBlock{.warp_rows = 32, .tile = 32, .stages = 3};
}

// Gives up what matters least until a block fits in `budget` bytes.
void Shrink(BackwardConfig& config, int budget) {
  BackwardBlock& block = config.block;
  while (config.shared_bytes() > budget) {
    if (block.stages > 2) {
      --block.stages;
    } else if (block.tile > 16) {
      block.tile /= 2;
    } else if (block.stages > 1) {
      block.stages = 1;
    } else if (block.warps > 1) {
      block.warps /= 2;
    } else {
      return;
    }
  }
}

std::string Array(std::string_view name, int first, int second) {
  return fmt::format("  static constexpr int k{}[] = {{{}, {}}};\n", name,
                     first, second);
}

std::string MathOf(const BackwardConfig& c) {
  if (c.products == Products::kCores) return "CoreMath<Pair>";
  if (c.products == Products::kTf32)
    return fmt::format("Tf32Math<Pair, {}>", c.pass == Pass::kKeys);
  if (c.hopper()) return "ChannelsInOrder";
  // Only queries leave enough registers to hold their own rows.
  return c.pass == Pass::kKeys ? "TensorMath<Pair, 0>" : "TensorMath<Pair>";
}

ConfigText Text(const BackwardConfig& c) {
  const BackwardBlock& block = c.block;
  const auto padded = [&](int pair) {
    return PaddedWidth(c.products, c.widths[pair]);
  };
  ConfigText text;
  text.AddTypes({{"Element", c.dtype}, {"Bias", c.bias.value_or(c.dtype)}});
  text.AddIntegers({{"WarpRows", block.warp_rows},
                    {"BlockRows", block.rows()},
                    {"Threads", block.threads()},
                    {"TileKeys", block.tile},
                    {"Stages", block.stages},
                    {"ForwardCopyBytes", c.forward_copy_bytes},
                    {"OutputCopyBytes", c.gradient_copy_bytes},
                    {"SharedBytes", c.shared_bytes()}});
  text.AddFlags({{"OwnsKeys", c.pass == Pass::kKeys},
                 {"Hopper", c.hopper()},
                 {"HalfProducts", c.half_products()},
                 {"Window", c.window},
                 {"Softcap", c.softcap},
                 {"Bias", c.bias.has_value()},
                 {"Mask", c.mask},
                 {"FastTanh", c.fast_tanh},
                 {"FoldsScale", c.folds_scale}});
  text.AddFunction(
      Array("Widths", c.widths[0], c.widths[1]) +
      Array("PaddedWidths", padded(0), padded(1)) +
      Array("OwnCopyBytes", c.own_copy_bytes[0], c.own_copy_bytes[1]) +
      Array("StreamedCopyBytes", c.streamed_copy_bytes[0],
            c.streamed_copy_bytes[1]) +
      fmt::format("  template <class Pair> using Math = {};\n", MathOf(c)));
  if (!c.hopper()) return text;
  // The block has 504 registers for each three threads, or 512 for each four.
  text.AddIntegers({{"OwnStages", block.own_stages},
                    {"ProducerRegisters", block.warps > 8 ? 32 : 24},
                    {"ConsumerRegisters", block.warps > 8 ? 160 : 240}});
  text.AddFunction(KeyProductSource(c.dtype, block.tile));
  text.AddFunction(ValueProductSource(c.dtype, padded(0)));
  if (padded(1) != padded(0))
    text.AddFunction(ValueProductSource(c.dtype, padded(1)));
  return text;
}

}  // namespace

PassTensors TensorsOf(const attention::BackwardCall& call, Pass pass) {
  const attention::Params& p = call.forward.params;
  const std::array queries = {p.query, call.output_gradient};
  const std::array keys = {p.key, p.value};
  if (pass == Pass::kQueries) return {queries, keys, {call.query_gradient}};
  return {keys, queries, {call.key_gradient, call.value_gradient}};
}

int BackwardConfig::Pitch(int pair) const {
  return RowPitch(PaddedWidth(products, widths[pair]) *
                  static_cast<int>(SizeOf(dtype)));
}

int BackwardConfig::shared_bytes() const {
  // For the barriers and the descriptions of jobs.
  constexpr int kHopperBytes = 256;
  const int row = Pitch(0) + Pitch(1);
  const int summary =
      pass == Pass::kKeys ? sizeof(Summaries) / Summaries::kQueries : 0;
  const int own = block.own_stages * block.rows() * row;
  const int ring = block.stages * block.tile * (row + summary);
  if (hopper()) return own + ring + kHopperBytes;
  // The outputs pass through the ring's memory.
  return own +
         std::max(ring, pass == Pass::kKeys ? 0 : block.rows() * Pitch(1));
}

int64_t BackwardConfig::Slots(const DeviceInfo& gpu) const {
  // Registers allow about eight warps.
  return int64_t{gpu.multiprocessors} *
         std::clamp(8 / block.warps, 1, gpu.BlocksSharing(shared_bytes()));
}

BackwardConfig ChooseBackwardConfig(const attention::BackwardCall& call,
                                    Pass pass, Products products,
                                    const DeviceInfo& gpu,
                                    const std::optional<BackwardBlock>& block) {
  const attention::Call& forward = call.forward;
  const attention::Params& p = forward.params;
  const PassTensors tensors = TensorsOf(call, pass);
  BackwardConfig config{.pass = pass,
                        .products = products,
                        .dtype = forward.dtype,
                        .widths = {forward.head_dim, forward.value_dim},
                        .window = p.window > 0,
                        .softcap = p.softcap > 0,
                        .mask = p.mask.data != nullptr,
                        .fast_tanh = TakesFastTanh(forward)};
  const auto copy_bytes = [&](const std::array<attention::Strided, 2>& two) {
    return std::array{CopyBytes(two[0], config.dtype, config.widths[0]),
                      CopyBytes(two[1], config.dtype, config.widths[1])};
  };
  config.own_copy_bytes = copy_bytes(tensors.own);
  config.streamed_copy_bytes = copy_bytes(tensors.streamed);
  const auto [first, second] = copy_bytes(tensors.gradients);
  config.gradient_copy_bytes =
      pass == Pass::kKeys ? std::min(first, second) : first;
  if (pass == Pass::kQueries)
    config.forward_copy_bytes =
        CopyBytes(p.output, config.dtype, config.widths[1]);
  if (p.bias.data != nullptr) config.bias = forward.bias_dtype;
  config.folds_scale =
      config.half_products() && CanFoldScale(p) && !config.bias;
  config.block =
      block.value_or(config.hopper() ? HopperBlock(config) : WarpBlock(config));
  Shrink(config, gpu.shared_per_block);
  return config;
}

KernelSource BackwardSource(const BackwardConfig& config) {
  const Entry entry = config.hopper() ? Entry{"backward/hopper",
                                              "BackwardOnHopper<Config>",
                                              "BackwardHopperLaunch",
                                              config.block.threads() + 128,
                                              1,
                                              config.shared_bytes()}
                                      : Entry{"backward/pass",
                                              "BackwardPass<Config>",
                                              "BackwardLaunch",
                                              config.block.threads(),
                                              1,
                                              config.shared_bytes()};
  return EntrySource(entry, Text(config));
}

KernelSource SumSplitsSource(const BackwardConfig& config) {
  ConfigText text;
  text.AddTypes({{"Element", config.dtype}});
  text.AddFunction(Array("Widths", config.widths[0], config.widths[1]));
  return EntrySource({"backward/store", "SumSplits<Config>", "BackwardLaunch",
                      kSumSplitsThreads},
                     text);
}

}  // namespace graft::cuda

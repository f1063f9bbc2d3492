// Chooses the compile-time shape of a backward pass, and writes its source.
#pragma once

#include <array>
#include <optional>

#include "graft/backends/calls/backward_call.h"
#include "graft/backends/cuda/flash/flash_config.h"

namespace graft::cuda {

// What a block of the pass owns; see backward/launch.h.
enum class Pass : uint8_t { kQueries, kKeys };

// The tensors of a pass. The first of each two is as wide as the keys, and the
// second as the values.
struct PassTensors {
  std::array<attention::Strided, 2> own;
  std::array<attention::Strided, 2> streamed;
  std::array<attention::Strided, 2> gradients;
};

PassTensors TensorsOf(const attention::BackwardCall& call, Pass pass);

struct BackwardBlock {
  int warps = 4;  // Those that compute.
  int warp_rows = 16;
  int tile = 32;  // The columns of a round.
  int stages = 2;
  int own_stages = 1;  // On Hopper: the jobs whose own rows fit at once.

  int threads() const { return 32 * warps; }
  int rows() const { return warps * warp_rows; }
};

struct BackwardConfig {
  Pass pass = Pass::kQueries;
  Products products = Products::kCores;
  DType dtype = DType::kF32;
  std::array<int, 2> widths = {};
  std::array<int, 2> own_copy_bytes = {};
  std::array<int, 2> streamed_copy_bytes = {};
  int forward_copy_bytes = 0;  // Of the forward call's output.
  int gradient_copy_bytes = 0;
  bool window = false;
  bool softcap = false;
  std::optional<DType> bias;
  bool mask = false;
  bool fast_tanh = false;
  bool folds_scale = false;
  BackwardBlock block;

  bool hopper() const { return products == Products::kWarpGroups; }
  bool half_products() const {
    return hopper() || products == Products::kTensorCores;
  }
  // Of a row in shared memory.
  int Pitch(int pair) const;
  int shared_bytes() const;
  // Blocks that the GPU runs at once.
  int64_t Slots(const DeviceInfo& gpu) const;
};

// It does not depend on the lengths. `block` overrides the choice, for the
// tuning sweep.
BackwardConfig ChooseBackwardConfig(
    const attention::BackwardCall& call, Pass pass, Products products,
    const DeviceInfo& gpu, const std::optional<BackwardBlock>& block = {});

KernelSource BackwardSource(const BackwardConfig& config);
// The launch that follows a pass with splits.
KernelSource SumSplitsSource(const BackwardConfig& config);

}  // namespace graft::cuda

// What a program's launches are made of.
#pragma once

#include "graft/backends/cuda/plan/launches.h"
#include "graft/lowering/program.h"

namespace graft::cuda {

struct Blas;

// What the launches of one program share. The site's kernels and `instruction`
// are those of the current launcher, and its workspace is as large as any asks
// for.
struct LaunchContext : LaunchSite {
  std::span<void* const> buffers;
  attention::Int64* sizes = nullptr;  // The symbols' values, on the device.
  const Blas* blas = nullptr;
  Communicator* peers = nullptr;
};

struct Launcher {
  std::vector<KernelSource> sources;
  std::function<absl::Status(const LaunchContext&, const SymbolValues&)> launch;
  bool uses_blas = false;
  int64_t workspace_bytes = 0;
  // It reads the live symbol on the device, so one recording serves any value.
  bool replayable = true;
  // Of the site's kept memory, which it shares with that instruction.
  int64_t kept_bytes = 0;
  const Instruction* keeper = nullptr;
};

// What an instruction brings into the L2 cache before it starts: two runs of
// memory.
struct ReadAhead {
  std::array<View, 2> starts;
  int bytes = 0;  // Of each.
};

// `dim` for sizing a launch: at its largest over the live symbols' ranges.
int64_t Bound(const Dim& dim, const Program& program,
              const SymbolValues& sizes);

// With the instruction's first `inputs`.
InstructionParams ParamsOf(const Instruction& instruction, size_t inputs,
                           const LaunchContext& context,
                           const ReadAhead& ahead = {});

// The index of a symbol in LaunchContext::sizes.
inline int64_t SymbolPosition(const Program& program, const std::string& name) {
  return std::distance(program.symbols.begin(), program.symbols.find(name));
}

}  // namespace graft::cuda

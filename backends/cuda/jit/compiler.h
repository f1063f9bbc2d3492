// Compiles kernels with NVRTC. It needs no GPU.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace graft::cuda {

struct EmbeddedFile {
  const char* name;
  const char* text;
};

// The headers that kernel sources may include, embedded at build time.
std::span<const EmbeddedFile> KernelHeaders();

struct CompilerInfo {
  std::string version;
  std::vector<int> architectures;
};

// A process uses one NVRTC: 13, unless that is missing, or 12 suits the driver
// or the GPUs better.
absl::StatusOr<CompilerInfo> DescribeCompiler();

struct CompileTarget {
  int sm = 0;
  // PTX in place of machine code, for a newer GPU to run.
  bool portable = false;
};

// Machine code if NVRTC knows the GPU; PTX if the GPU is newer than NVRTC.
absl::StatusOr<CompileTarget> TargetFor(int sm);

struct Compiled {
  std::string image;
  std::string log;  // Registers, shared memory and spills.
};

// A failure includes the compiler's log.
absl::StatusOr<Compiled> Compile(const std::string& source,
                                 const CompileTarget& target);

// A kernel that was compiled when the library was built.
struct PrecompiledKernel {
  std::string_view key;
  std::string_view image;
};

// Those for CMAKE_CUDA_ARCHITECTURES; none by default.
std::span<const PrecompiledKernel> PrecompiledKernels();

// For an image of the loaded NVRTC. Any driver that can load it will find it.
absl::StatusOr<std::string> PrecompiledKey(const std::string& source,
                                           const CompileTarget& target);

// The precompiled image, or else the one from the cache in `folder`, compiled
// and stored if it is missing or damaged. A folder that cannot be written only
// costs time.
absl::StatusOr<std::string> CompileCached(const std::string& source,
                                          const CompileTarget& target,
                                          const std::filesystem::path& folder);

}  // namespace graft::cuda

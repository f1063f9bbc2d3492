// A step of the build: compiles the common kernels with NVRTC, and writes a C++
// source that embeds them as PrecompiledKernels().
//
// Usage: make_kernels OUTPUT CACHE_FOLDER ARCHITECTURE,... [TEXT]
#include <absl/strings/str_split.h>

#include <algorithm>
#include <charconv>

#include "graft/backends/cuda/cuda_device.h"
#include "graft/backends/cuda/jit/compiler.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/precompile/common_kernels.h"

namespace graft {
namespace {

// The forms of CMAKE_CUDA_ARCHITECTURES. A suffix, as in 90a or 86-real, makes
// no difference: Graft has one way to compile for a GPU.
absl::StatusOr<std::set<int>> ParseArchitectures(const std::string& list) {
  GRAFT_ASSIGN_OR_RETURN(const cuda::CompilerInfo nvrtc,
                         cuda::DescribeCompiler());
  std::set<int> wanted;
  const std::vector<std::string> words = absl::StrSplit(list, ',');
  for (const std::string& word : words) {
    int sm = 0;
    if (word == "native") {
      for (const DeviceInfo& gpu : cuda::UsableGpus()) wanted.insert(gpu.sm);
      if (wanted.empty()) return Unavailable("native: there is no usable GPU");
    } else if (word == "all" || word == "all-major") {
      for (const int known : nvrtc.architectures) {
        if (known >= 70 && (word == "all" || known % 10 == 0 ||
                            known == nvrtc.architectures[0]))
          wanted.insert(known);
      }
    } else if (std::from_chars(word.data(), word.data() + word.size(), sm).ec ==
               std::errc()) {
      wanted.insert(sm);
    } else {
      return InvalidArgument("{} is not a number, all, all-major or native",
                             Quote(word));
    }
  }
  std::erase_if(wanted, [&](int sm) {
    if (sm >= 70 && std::ranges::count(nvrtc.architectures, sm) > 0)
      return false;
    fmt::print(stderr, "warning: sm_{} is left out: {}\n", sm,
               sm < 70 ? "the kernels need sm_70 or newer"
                       : "NVRTC " + nvrtc.version + " does not compile for it");
    return true;
  });
  return wanted;
}

struct Job {
  std::string source;
  cuda::CompileTarget target;
  absl::StatusOr<std::string> image = "";
};

// The assembler reads the images: as C++ literals they would take minutes.
absl::Status WriteSource(const std::string& path, std::span<const Job> jobs) {
  std::string images;
  std::string table;
  for (const Job& job : jobs) {
    GRAFT_RETURN_IF_ERROR(job.image.status());
    GRAFT_ASSIGN_OR_RETURN(const std::string key,
                           cuda::PrecompiledKey(job.source, job.target));
    table += fmt::format("{{\"{}\", {{graft_images + {}, {}}}}},\n", key,
                         images.size(), job.image->size());
    images += *job.image;
  }
  const std::string source = fmt::format(
      R"source(#include <array>
#include "graft/backends/cuda/jit/compiler.h"
asm(R"asm(.pushsection .rodata
.globl graft_images
.hidden graft_images
graft_images: .incbin {}
.popsection)asm");
extern "C" __attribute__((visibility("hidden"))) const char graft_images[];
namespace graft::cuda {{
std::span<const PrecompiledKernel> PrecompiledKernels() {{
static const std::array<PrecompiledKernel, {}> kKernels = {{{{
{}}}}};
return kKernels;
}}
}}
)source",
      Quote(path + ".images"), jobs.size(), table);
  GRAFT_RETURN_IF_ERROR(WriteFileAtomically(
      path + ".images", std::array<std::string_view, 1>{images}));
  fmt::print("{} kernels, {} bytes\n", jobs.size(), images.size());
  return WriteFileAtomically(path, std::array<std::string_view, 1>{source});
}

absl::Status MakeKernels(std::span<char* const> arguments) {
  if (arguments.size() < 3 || arguments.size() > 4)
    return InvalidArgument("takes OUTPUT CACHE_FOLDER ARCHITECTURES [TEXT]");
  GRAFT_ASSIGN_OR_RETURN(
      const std::set<int> architectures,
      In("CMAKE_CUDA_ARCHITECTURES", ParseArchitectures(arguments[2])));
  const char* text = arguments.size() > 3 ? arguments[3] : "";
  std::vector<Job> jobs;
  for (const int sm : architectures) {
    GRAFT_ASSIGN_OR_RETURN(const std::set<std::string> sources,
                           CommonKernelSources(sm));
    for (const std::string& source : sources) {
      if (source.find(text) != std::string::npos)
        jobs.push_back({source, {sm}});
    }
  }
  ParallelFor(jobs.size(), [&](size_t i) {
    jobs[i].image =
        cuda::CompileCached(jobs[i].source, jobs[i].target, arguments[1]);
  });
  return WriteSource(std::filesystem::absolute(arguments[0]), jobs);
}

}  // namespace
}  // namespace graft

// NOLINTNEXTLINE(bugprone-exception-escape): only out of memory.
int main(int argc, char** argv) {
  const absl::Status status = graft::MakeKernels({argv + 1, argv + argc});
  if (!status.ok())
    fmt::print(stderr, "make_kernels: {}\n", graft::Message(status));
  return status.ok() ? 0 : 1;
}

#include "graft/backends/cuda/jit/compiler.h"

#include <absl/cleanup/cleanup.h>
#include <nvrtc.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "graft/backends/cuda/driver/driver.h"
#include "graft/ir/support/digest.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

// clang-format off
#define GRAFT_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcGetNumSupportedArchs) \
  X(nvrtcGetSupportedArchs) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) \
  X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)
// clang-format on

struct Nvrtc {
  GRAFT_NVRTC_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
  CompilerInfo info;
  std::string major_version;
  std::string digest;  // Of the headers.
};

// The oldest GPUs that the kernels are written for.
constexpr int kLeastArchitecture = 70;

absl::StatusOr<CompileTarget> TargetOf(const CompilerInfo& compiler, int sm) {
  if (sm < kLeastArchitecture)
    return Unavailable("Graft needs sm_{} or newer", kLeastArchitecture);
  int best = 0;
  for (const int known : compiler.architectures) {
    if (known <= sm) best = std::max(best, known);
  }
  if (best == 0) {
    return Unavailable("NVRTC {} does not compile for sm_{}; install NVRTC 12",
                       compiler.version, sm);
  }
  return CompileTarget{best, best != sm};
}

// How many of the machine's GPUs it has no code for, then how many only PTX.
std::pair<int, int> Shortfall(const CompilerInfo& compiler) {
  std::pair<int, int> counts;
  for (const int sm : GpuArchitectures()) {
    if (sm < kLeastArchitecture) continue;
    const absl::StatusOr<CompileTarget> target = TargetOf(compiler, sm);
    counts.first += !target.ok();
    counts.second += target.ok() && target->portable;
  }
  return counts;
}

absl::StatusOr<Nvrtc> OpenNvrtc(int release) {
  GRAFT_ASSIGN_OR_RETURN(
      DynamicLibrary library,
      DynamicLibrary::Open({fmt::format("libnvrtc.so.{}", release)}));
  Nvrtc api;
  GRAFT_NVRTC_FUNCTIONS(GRAFT_BIND_FUNCTION)
  GRAFT_RETURN_IF_ERROR(library.status());
  int major = 0;
  int minor = 0;
  int count = 0;
  api.nvrtcVersion(&major, &minor);
  // NVRTC opens this by bare name, which fails outside the loader's own folders
  // unless it is already loaded.
  DynamicLibrary::Open(
      {fmt::format("libnvrtc-builtins.so.{}.{}", major, minor)})
      .IgnoreError();
  api.nvrtcGetNumSupportedArchs(&count);
  api.info = {fmt::format("{}.{}", major, minor), std::vector<int>(count)};
  api.nvrtcGetSupportedArchs(api.info.architectures.data());
  api.major_version = std::to_string(major);
  Digest digest;
  for (const EmbeddedFile& header : KernelHeaders())
    digest.Add(header.name).Add(header.text);
  api.digest = digest.Hex();
  return api;
}

// The newest of those that serve the machine's GPUs best.
absl::StatusOr<Nvrtc> ChooseNvrtc() {
  std::optional<Nvrtc> best;
  std::vector<std::string> causes;
  for (const int release : {13, 12}) {
    // A driver loads only code from its own major version or an older one.
    if (LoadDriver().ok() && Driver().version / 1000 < release) {
      causes.push_back(fmt::format("a driver for CUDA {} cannot use NVRTC {}",
                                   CudaVersionText(Driver().version), release));
      continue;
    }
    absl::StatusOr<Nvrtc> api = OpenNvrtc(release);
    if (!api.ok()) {
      causes.push_back(Message(api.status()));
    } else if (!best || Shortfall(api->info) < Shortfall(best->info)) {
      best = *std::move(api);
      if (Shortfall(best->info) == std::pair(0, 0)) break;
    }
  }
  if (!best) return Unavailable("no NVRTC: {}", Join(causes, "; "));
  return *std::move(best);
}

const absl::StatusOr<Nvrtc>& LoadNvrtc() {
  static const auto* const kApi = new absl::StatusOr<Nvrtc>(ChooseNvrtc());
  return *kApi;
}

std::vector<std::string> Options(const CompileTarget& target) {
  // The suffix admits the instructions that only Hopper has.
  return {fmt::format("--gpu-architecture={}_{}{}",
                      target.portable ? "compute" : "sm", target.sm,
                      target.sm == 90 && !target.portable ? "a" : ""),
#ifdef GRAFT_FAST_MATH
          "--use_fast_math",
#endif
          "--std=c++20",
          "--device-as-default-execution-space",
          "--pre-include=graft/backends/cuda/jit/prelude.cuh",
          "--ptxas-options=-v"};
}

template <class GetSize, class Get>
std::string Fetch(nvrtcProgram program, GetSize get_size, Get get) {
  size_t size = 0;
  get_size(program, &size);
  std::string bytes(size, '\0');
  get(program, bytes.data());
  return bytes;
}

}  // namespace

absl::StatusOr<CompilerInfo> DescribeCompiler() {
  GRAFT_RETURN_IF_ERROR(LoadNvrtc().status());
  return LoadNvrtc()->info;
}

absl::StatusOr<CompileTarget> TargetFor(int sm) {
  GRAFT_RETURN_IF_ERROR(LoadNvrtc().status());
  return TargetOf(LoadNvrtc()->info, sm);
}

absl::StatusOr<Compiled> Compile(const std::string& source,
                                 const CompileTarget& target) {
  GRAFT_RETURN_IF_ERROR(LoadNvrtc().status());
  const Nvrtc& api = *LoadNvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedFile& header : KernelHeaders()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  nvrtcResult result = api.nvrtcCreateProgram(
      &program, source.c_str(), "kernel.cu", static_cast<int>(names.size()),
      texts.data(), names.data());
  if (result != NVRTC_SUCCESS)
    return Internal("NVRTC: {}", api.nvrtcGetErrorString(result));
  const absl::Cleanup destroy = [&] { api.nvrtcDestroyProgram(&program); };
  const std::vector<std::string> options = Options(target);
  std::vector<const char*> words;
  words.reserve(options.size());
  for (const std::string& option : options) words.push_back(option.c_str());
  result = api.nvrtcCompileProgram(program, static_cast<int>(words.size()),
                                   words.data());
  std::string log =
      Fetch(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
  std::erase(log, '\0');
  if (result != NVRTC_SUCCESS)
    return Internal("NVRTC for sm_{}: {}\n{}", target.sm,
                    api.nvrtcGetErrorString(result), log);
  return Compiled{
      target.portable
          ? Fetch(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX)
          : Fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
      log};
}

std::filesystem::path DefaultCacheFolder() {
  for (const auto& [variable, below] : {std::pair("GRAFT_CACHE_DIR", ""),
                                        {"XDG_CACHE_HOME", "graft"},
                                        {"HOME", ".cache/graft"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0')
      return std::filesystem::path(root) / below;
  }
  return {};
}

absl::StatusOr<std::string> PrecompiledKey(const std::string& source,
                                           const CompileTarget& target) {
  GRAFT_RETURN_IF_ERROR(LoadNvrtc().status());
  return Digest()
      .Add(LoadNvrtc()->major_version)
      .Add(LoadNvrtc()->digest)
      .Add(Join(Options(target), " "))
      .Add(source)
      .Hex();
}

absl::StatusOr<std::string> CompileCached(const std::string& source,
                                          const CompileTarget& target,
                                          const std::filesystem::path& folder) {
  GRAFT_ASSIGN_OR_RETURN(const std::string wanted,
                         PrecompiledKey(source, target));
  for (const PrecompiledKernel& kernel : PrecompiledKernels()) {
    if (kernel.key == wanted) return std::string(kernel.image);
  }
  const std::string key =
      Digest().Add(wanted).Add(LoadNvrtc()->info.version).Hex();
  const std::filesystem::path path = folder / (key + ".kernel");
  // An entry is a digest of its key and its image, then the image.
  const auto seal = [&](std::string_view image) {
    return Digest().Add(key).Add(image).Hex();
  };
  if (const absl::StatusOr<std::string> entry = ReadFile(path);
      !folder.empty() && entry.ok() && entry->size() > key.size()) {
    std::string image = entry->substr(key.size());
    if (entry->starts_with(seal(image))) return image;
  }
  GRAFT_ASSIGN_OR_RETURN(Compiled compiled, Compile(source, target));
  if (!folder.empty()) {
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
    const std::string digest = seal(compiled.image);
    const absl::Status stored = WriteFileAtomically(
        path, std::array<std::string_view, 2>{digest, compiled.image});
    if (!stored.ok())
      spdlog::debug("the kernel cache is not updated: {}", Message(stored));
  }
  return std::move(compiled.image);
}

}  // namespace graft::cuda

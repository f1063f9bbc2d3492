#include "graft/backends/cuda/jit/compiler.h"

#include <absl/cleanup/cleanup.h>
#include <nvrtc.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <set>

#include "graft/backends/cuda/driver/driver.h"
#include "graft/backends/cuda/jit/waiting.h"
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
  // Null before NVRTC 12.8, whose compilations cannot be cancelled.
  nvrtcResult (*set_flow_callback)(nvrtcProgram, int (*)(void*, void*),
                                   void*) = nullptr;
  CompilerInfo info;
  int release = 0;
};

// CUDA's major versions, the best first.
constexpr std::array kReleases = {13, 12};

constexpr std::string_view kPrelude = "graft/backends/cuda/jit/prelude.cuh";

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
  library.Bind(api.set_flow_callback, "nvrtcSetFlowCallback");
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
  api.release = major;
  return api;
}

// A driver loads only code from its own major version or an older one.
bool DriverLoads(int release) {
  return !LoadDriver().ok() || Driver().version / 1000 >= release;
}

// The newest of those that serve the machine's GPUs best.
absl::StatusOr<Nvrtc> ChooseNvrtc() {
  std::optional<Nvrtc> best;
  std::vector<std::string> causes;
  for (const int release : kReleases) {
    if (!DriverLoads(release)) {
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
  if (!best) {
    return Unavailable(
        "no NVRTC: {}. It comes with a CUDA toolkit, or with the Python "
        "package's extra: pip install 'graft-attention[cuda]'",
        Join(causes, "; "));
  }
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
          fmt::format("--pre-include={}", kPrelude),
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

absl::StatusOr<Compiled> CompileUnless(const std::atomic<bool>& cancelled,
                                       const std::string& source,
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
  if (api.set_flow_callback != nullptr) {
    api.set_flow_callback(
        program,
        [](void* flag, void*) {
          return *static_cast<std::atomic<bool>*>(flag) ? 1 : 0;
        },
        const_cast<std::atomic<bool>*>(&cancelled));
  }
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

// Adds the embedded headers that `text` names, and those that they name. The
// others may change without making a kernel stale.
void AddHeaders(std::string_view text, std::set<std::string_view>& seen,
                Digest& digest) {
  constexpr std::string_view kRoot = "graft/";
  for (size_t at = text.find(kRoot); at != std::string_view::npos;
       at = text.find(kRoot, at + 1)) {
    for (const EmbeddedFile& header : KernelHeaders()) {
      if (!text.substr(at).starts_with(header.name) ||
          !seen.insert(header.name).second)
        continue;
      digest.Add(header.name).Add(header.text);
      AddHeaders(header.text, seen, digest);
    }
  }
}

// All that decides an image, but for the compiler.
Digest InputDigest(const std::string& source, const CompileTarget& target) {
  Digest digest;
  std::set<std::string_view> seen;
  AddHeaders(kPrelude, seen, digest);
  AddHeaders(source, seen, digest);
  return digest.Add(Join(Options(target), " ")).Add(source);
}

std::string KeyFor(Digest input, std::string_view compiler) {
  return input.Add(compiler).Hex();
}

std::optional<std::string_view> FindPrecompiled(const Digest& input) {
  for (const int release : kReleases) {
    if (!DriverLoads(release)) continue;
    const std::string key = KeyFor(input, std::to_string(release));
    for (const PrecompiledKernel& kernel : PrecompiledKernels()) {
      if (kernel.key == key) return kernel.image;
    }
  }
  return std::nullopt;
}

// A file that holds a digest of its key and its image, then the image.
class CacheEntry {
 public:
  CacheEntry(std::filesystem::path folder, std::string key)
      : folder_(std::move(folder)), key_(std::move(key)) {}

  std::optional<std::string> Read() const {
    if (folder_.empty()) return std::nullopt;
    const absl::StatusOr<std::string> entry = ReadFile(Path());
    if (!entry.ok() || entry->size() <= key_.size()) return std::nullopt;
    std::string image = entry->substr(key_.size());
    if (!entry->starts_with(Seal(image))) return std::nullopt;
    return image;
  }

  void Write(std::string_view image) const {
    if (folder_.empty()) return;
    std::error_code ignored;
    std::filesystem::create_directories(folder_, ignored);
    const std::string seal = Seal(image);
    const absl::Status stored = WriteFileAtomically(
        Path(), std::array<std::string_view, 2>{seal, image});
    if (!stored.ok())
      spdlog::debug("the kernel cache is not updated: {}", Message(stored));
  }

 private:
  std::filesystem::path Path() const { return folder_ / (key_ + ".kernel"); }
  std::string Seal(std::string_view image) const {
    return Digest().Add(key_).Add(image).Hex();
  }

  std::filesystem::path folder_;
  std::string key_;
};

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
  return CompileUnless(std::atomic<bool>(false), source, target);
}

absl::StatusOr<std::string> PrecompiledKey(const std::string& source,
                                           const CompileTarget& target) {
  GRAFT_RETURN_IF_ERROR(LoadNvrtc().status());
  return KeyFor(InputDigest(source, target),
                std::to_string(LoadNvrtc()->release));
}

absl::StatusOr<std::string> CompileCached(const std::string& source,
                                          const CompileTarget& target,
                                          const std::filesystem::path& folder) {
  GRAFT_RETURN_IF_ERROR(LoadNvrtc().status());
  const Digest input = InputDigest(source, target);
  if (const auto image = FindPrecompiled(input)) return std::string(*image);
  const CacheEntry entry(folder, KeyFor(input, LoadNvrtc()->info.version));
  if (std::optional<std::string> image = entry.Read()) return *std::move(image);
  absl::StatusOr<Compiled> compiled;
  AwaitCompilation(folder, [&](const std::atomic<bool>& cancelled) {
    compiled = CompileUnless(cancelled, source, target);
    if (compiled.ok()) entry.Write(compiled->image);
  });
  GRAFT_RETURN_IF_ERROR(compiled.status());
  return std::move(compiled->image);
}

}  // namespace graft::cuda

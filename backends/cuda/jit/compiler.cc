#include "graft/backends/cuda/jit/compiler.h"

#include <absl/cleanup/cleanup.h>
#include <nvrtc.h>
#include <spdlog/spdlog.h>

#include <cstdlib>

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

absl::StatusOr<Nvrtc> Load() {
  // A driver loads only code from its own major version or an older one.
  int driver = CUDA_VERSION;
  if (LoadDriver().ok()) Driver().cuDriverGetVersion(&driver);
  std::vector<std::string> names = {"libnvrtc.so.12"};
  if (driver >= 13000) names.insert(names.begin(), "libnvrtc.so.13");
  GRAFT_ASSIGN_OR_RETURN(DynamicLibrary library,
                         In("no NVRTC", DynamicLibrary::Open(names)));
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

const absl::StatusOr<Nvrtc>& LoadNvrtc() {
  static const auto* const kApi = new absl::StatusOr<Nvrtc>(Load());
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
          "--std=c++20", "--device-as-default-execution-space",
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
  if (const absl::StatusOr<MappedFile> entry = MapFile(path);
      !folder.empty() && entry.ok() && entry->bytes.size() > key.size()) {
    const std::string_view image = entry->bytes.substr(key.size());
    if (entry->bytes.starts_with(seal(image))) return std::string(image);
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

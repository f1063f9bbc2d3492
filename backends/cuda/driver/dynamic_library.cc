#include "graft/backends/cuda/driver/dynamic_library.h"

#include <absl/strings/str_split.h>
#include <dlfcn.h>

#include <cstdlib>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {

absl::StatusOr<DynamicLibrary> DynamicLibrary::Open(
    const std::vector<std::string>& names) {
  std::vector<std::string> folders;
  if (const char* path = std::getenv("GRAFT_LIBRARY_PATH")) {
    for (const auto folder : absl::StrSplit(path, ':', absl::SkipEmpty()))
      folders.push_back(std::string(folder) + "/");
  }
  folders.emplace_back();
  const char* home = std::getenv("CUDA_HOME");
  const std::string roots =
      fmt::format("{}:{}:/usr/local/cuda:/usr/local/cuda-13:/usr/local/cuda-12",
                  home == nullptr ? "" : home, GRAFT_CUDA_ROOTS);
  for (const auto root : absl::StrSplit(roots, ':', absl::SkipEmpty())) {
    for (const char* below : {"/lib64/", "/lib/"})
      folders.push_back(std::string(root) + below);
  }
  for (const std::string& name : names) {
    for (const std::string& folder : folders) {
      if (void* handle = dlopen((folder + name).c_str(), RTLD_NOW | RTLD_LOCAL))
        return DynamicLibrary(handle, name);
    }
  }
  return Unavailable("cannot load {}", Join(names, " or "));
}

void* DynamicLibrary::Find(const char* name) {
  void* symbol = dlsym(handle_, name);
  if (symbol == nullptr) missing_ = name;
  return symbol;
}

absl::Status DynamicLibrary::status() const {
  return missing_.empty()
             ? absl::OkStatus()
             : Unavailable("{} is too old: it has no {}", name_, missing_);
}

}  // namespace graft::cuda

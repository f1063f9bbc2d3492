// NVIDIA's libraries are loaded at run time, so one binary works without them.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

namespace graft::cuda {

// A library that stays loaded for the life of the process.
class DynamicLibrary {
 public:
  // The first of `names` that is in a folder of $GRAFT_LIBRARY_PATH, that the
  // loader finds, or that is in a toolkit folder: under $CUDA_HOME, those
  // this was built with, or /usr/local/cuda and its siblings for 13 and 12.
  static absl::StatusOr<DynamicLibrary> Open(
      const std::vector<std::string>& names);

  template <class Function>
  void Bind(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(Find(name));
  }

  // An error if a function could not be bound.
  absl::Status status() const;
  void* handle() const { return handle_; }

 private:
  DynamicLibrary(void* handle, std::string name)
      : handle_(handle), name_(std::move(name)) {}
  void* Find(const char* name);

  void* handle_;
  std::string name_;
  std::string missing_;
};

}  // namespace graft::cuda

// For lists of functions: a member for each, and the statement that binds it.
// NVIDIA's headers rename some functions by macro, hence the indirection.
#define GRAFT_SYMBOL_NAME(name) #name
#define GRAFT_DECLARE_FUNCTION(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
#define GRAFT_BIND_FUNCTION(name) \
  library.Bind(api.name, GRAFT_SYMBOL_NAME(name));

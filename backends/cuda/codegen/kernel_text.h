// Writes the few lines that turn a kernel template into a kernel.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "graft/backends/calls/params.h"
#include "graft/backends/cuda/context/gpu.h"

namespace graft::cuda {

// The members of the `struct Config` that a kernel template takes. Constants
// get a `k` before their names.
class ConfigText {
 public:
  template <class T>
  using Members = std::initializer_list<std::pair<std::string_view, T>>;

  void AddTypes(Members<DType> types);
  void AddIntegers(Members<int64_t> integers);
  void AddFlags(Members<bool> flags);
  void AddFunction(std::string_view definition) { text_ += definition; }

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

struct Entry {
  std::string header;  // Under backends/cuda/, without its extension.
  std::string function;
  std::string launch;  // The type of the function's argument.
  int threads = 0;
  int resident = 1;  // Blocks that must fit a multiprocessor's registers.
  int shared_bytes = 0;
  int cluster = 1;  // Blocks in one, which needs sm_90.
};

KernelSource EntrySource(const Entry& entry, const ConfigText& config = {});

// The widest copy, up to 16 bytes, that suits every row of a tensor.
int CopyBytes(const attention::Strided& tensor, DType dtype, int width);

}  // namespace graft::cuda

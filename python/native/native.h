// What the parts of graft._native share. The module is a thin layer over the C
// interface; names, defaults and array types are settled in Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <string_view>

#include "graft/c_api.h"

namespace graft::python {

namespace nb = nanobind;

using Text = std::optional<std::string>;

inline const char* OrNull(const Text& text) {
  return text ? text->c_str() : nullptr;
}

// Raises graft.Error with the thread's last message.
void Check(graft_status status);

// Lets other Python threads run during the call.
template <class Function, class... Arguments>
void Call(Function function, Arguments... arguments) {
  graft_status status = GRAFT_OK;
  {
    const nb::gil_scoped_release release;
    status = function(arguments...);
  }
  Check(status);
}

// An array, and the DLPack type code that its elements really have if NumPy
// cannot say it.
using Operand = std::tuple<nb::ndarray<nb::ro>, std::optional<uint8_t>>;
using Operands = std::map<std::string, Operand>;

// Views of operands, which must outlive this.
class Tensors {
 public:
  explicit Tensors(const Operands& operands);

  // Null if there is none of that name.
  const DLTensor* operator[](std::string_view name) const;

  const char* const* names() const { return names_.data(); }
  const DLTensor* data() const { return tensors_.data(); }
  size_t size() const { return tensors_.size(); }

 private:
  std::vector<const char*> names_;
  std::vector<DLTensor> tensors_;
};

struct Release {
  void operator()(DLManagedTensorVersioned* tensor) const {
    tensor->deleter(tensor);
  }
};
using Result = std::unique_ptr<DLManagedTensorVersioned, Release>;

// (bytes as a NumPy array that owns the tensor, type code, bits, shape)
nb::tuple ToPython(Result result);

void BindKernels(nb::module_& module);
void BindModels(nb::module_& module);

}  // namespace graft::python

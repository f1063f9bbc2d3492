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

#include <algorithm>
#include <memory>
#include <span>
#include <string_view>

#include "graft/c_api.h"

namespace graft::python {

namespace nb = nanobind;

using Text = std::optional<std::string>;

inline const char* OrNull(const Text& text) {
  return text ? text->c_str() : nullptr;
}

// The time that a thread spends in the library. Other Python threads run, the
// main thread's signal handlers can end the call by raising, and the
// interpreter's exit ends it too.
class Detached {
 public:
  Detached();
  Detached(const Detached&) = delete;
  Detached& operator=(const Detached&) = delete;
  ~Detached();

  // For a callback from the library: runs `work`, which must not throw, with
  // the GIL.
  template <class Work>
  static auto Attached(Work work) {
    Detached& self = *Innermost();
    self.Attach();
    const auto result = work();
    self.Detach();
    return result;
  }

  // Once, at import.
  static void WatchForExit();

 private:
  static Detached*& Innermost();
  static void Listen(Detached* call);
  void Detach();
  void Attach();

  Detached* outer_;
  PyThreadState* state_ = nullptr;
};

// Python code is run only through this, since a daemon thread can be ended
// anywhere in it. Null if it raises.
nb::object CallPython(nb::handle function, const nb::tuple& arguments);

// As CallPython, but throws what the function raises.
template <class... Arguments>
nb::object Evaluate(nb::handle function, const Arguments&... arguments) {
  nb::object result = CallPython(function, nb::make_tuple(arguments...));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

// Raises what a signal handler or a callback has raised, or else graft.Error
// with the thread's last message.
void Check(graft_status status);
[[noreturn]] void Raise(const char* message,
                        graft_status status = GRAFT_INVALID_ARGUMENT);

template <class Function, class... Arguments>
graft_status TryCall(Function function, Arguments... arguments) {
  const Detached detached;
  return function(arguments...);
}

template <class Function, class... Arguments>
void Call(Function function, Arguments... arguments) {
  Check(TryCall(function, arguments...));
}

template <class T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

template <class T, class Create, class... Arguments>
Handle<T> Make(Create create, void (*free)(T*), Arguments... arguments) {
  T* made = nullptr;
  const graft_status status = TryCall(create, arguments..., &made);
  Handle<T> handle(made, free);
  Check(status);
  return handle;
}

// An array, and the DLPack type code that its elements really have if NumPy
// cannot say it.
using Operand = std::tuple<nb::ndarray<nb::ro>, std::optional<uint8_t>>;
using Operands = std::map<std::string, Operand>;

// Arrays and tensors themselves, none of them None. A name ends with a zero.
using Given = std::vector<std::pair<std::string_view, nb::object>>;

// Refuses what PyTorch's own functions refuse when they are given `out=`.
class Writes {
 public:
  Writes(const Given& tensors, std::span<const std::string> written);

  // Then a backward pass refuses the old values. A refused call has written
  // nothing; an interrupted one may have.
  template <class Work>
  void Make(Work work) const {
    try {
      work();
    } catch (const nb::python_error& raised) {
      NoteUnlessRefused(raised);
      throw;
    }
    Note();
  }

 private:
  struct PyTorch;

  void Note() const;
  void NoteUnlessRefused(const nb::python_error& raised) const;

  const PyTorch* torch_;
  nb::list written_;
};

// Views of operands, which must outlive this.
class Tensors {
 public:
  explicit Tensors(const Operands& operands);
  Tensors(const Given& given, std::span<const std::string> written);

  // Null if there is none of that name.
  const DLTensor* operator[](std::string_view name) const;

  const char* const* names() const { return names_.data(); }
  const DLTensor* data() const { return tensors_.data(); }
  size_t size() const { return tensors_.size(); }

 private:
  void Add(const char* name, const Operand& operand);

  std::vector<const char*> names_;
  std::vector<DLTensor> tensors_;
  std::vector<Operand> converted_;
};

struct Release {
  void operator()(DLManagedTensorVersioned* tensor) const {
    tensor->deleter(tensor);
  }
};
using Result = std::unique_ptr<DLManagedTensorVersioned, Release>;

// (bytes as a NumPy array that owns the tensor, type code, bits, shape)
nb::tuple ToPython(Result result);

// As a _native.Model.
nb::object ToPython(Handle<graft_model> model);
// Of a _native.Model.
const graft_model* ModelOf(nb::handle model);

void BindBuilder(nb::module_& module);
void BindEngine(nb::module_& module);
void BindKernels(nb::module_& module);
void BindModels(nb::module_& module);

}  // namespace graft::python

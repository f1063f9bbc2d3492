// What PyTorch asks of a call that works on its tensors outside autograd.
#include "native.h"

namespace graft::python {

// A launch takes a few microseconds, so nothing is looked up twice.
struct Writes::PyTorch {
  explicit PyTorch(nb::handle torch)
      : tensor(torch.attr("Tensor")),
        is_grad_enabled(torch.attr("is_grad_enabled")),
        is_inference(tensor.attr("is_inference")),
        is_inference_mode(torch.attr("is_inference_mode_enabled")),
        increment_version(torch.attr("_C").attr("_increment_version")),
        forward(torch.attr("autograd").attr("forward_ad")) {}

  // Null until something imports it.
  static const PyTorch* Find() {
    static const PyTorch* found = nullptr;
    if (found != nullptr) return found;
    const nb::handle torch =
        PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (torch.is_valid() && !torch.is_none()) found = new PyTorch(torch);
    return found;
  }

  static nb::str Interned(const char* name) {
    return nb::steal<nb::str>(PyUnicode_InternFromString(name));
  }

  bool HasTangent(nb::handle x) const {
    return !Evaluate(forward.attr("unpack_dual"), x).attr("tangent").is_none();
  }

  nb::object tensor;
  nb::object is_grad_enabled;
  nb::object is_inference;
  nb::object is_inference_mode;
  nb::object increment_version;
  nb::object forward;
  nb::str requires_grad = Interned("requires_grad");
  nb::str current_level = Interned("_current_level");
};

Writes::Writes(const Given& tensors, std::span<const std::string> written)
    : torch_(PyTorch::Find()) {
  if (torch_ == nullptr) return;
  const auto holds = [](nb::handle truth) { return truth.ptr() == Py_True; };
  const bool records = holds(Evaluate(torch_->is_grad_enabled));
  const bool tangents =
      nb::cast<int>(nb::getattr(torch_->forward, torch_->current_level)) >= 0;
  for (const auto& [name, x] : tensors) {
    if (!nb::isinstance(x, torch_->tensor)) continue;
    const char* fault = nullptr;
    if (records && holds(nb::getattr(x, torch_->requires_grad))) {
      fault =
          " requires a gradient, but this call records no gradients; use "
          "graft.torch.attention, or torch.no_grad()";
    } else if (tangents && torch_->HasTangent(x)) {
      fault = " has a tangent, but this call computes none";
    } else if (std::ranges::count(written, name) > 0) {
      if (holds(Evaluate(torch_->is_inference, x)) &&
          !holds(Evaluate(torch_->is_inference_mode)))
        fault = " was made in inference mode, and cannot be written outside it";
      written_.append(x);
    }
    if (fault != nullptr) Raise((std::string(name) + fault).c_str());
  }
}

void Writes::Note() const {
  if (!written_.empty()) Evaluate(torch_->increment_version, written_);
}

void Writes::NoteUnlessRefused(const nb::python_error& raised) const {
  if (!raised.matches(nb::module_::import_("graft._errors").attr("Error")) &&
      !raised.matches(PyExc_TypeError))
    Note();
}

}  // namespace graft::python

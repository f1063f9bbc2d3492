// The module itself, and its tensors.
#include "native.h"

namespace graft::python {

Tensors::Tensors(const Operands& operands) {
  for (const auto& [name, operand] : operands) {
    const auto& [array, code] = operand;
    const nb::dlpack::dtype type = array.dtype();
    names_.push_back(name.c_str());
    tensors_.push_back(
        {.data = const_cast<void*>(array.data()),
         .device = {static_cast<DLDeviceType>(array.device_type()),
                    array.device_id()},
         .ndim = static_cast<int32_t>(array.ndim()),
         .dtype = {code.value_or(type.code), type.bits, type.lanes},
         .shape = const_cast<int64_t*>(array.shape_ptr()),
         .strides = const_cast<int64_t*>(array.stride_ptr())});
  }
}

const DLTensor* Tensors::operator[](std::string_view name) const {
  for (size_t i = 0; i < names_.size(); ++i) {
    if (names_[i] == name) return &tensors_[i];
  }
  return nullptr;
}

nb::tuple ToPython(Result result) {
  const DLTensor& tensor = result->dl_tensor;
  const bool shared = (result->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  const std::vector<int64_t> shape(tensor.shape, tensor.shape + tensor.ndim);
  size_t size = tensor.dtype.bits / 8;
  for (const int64_t extent : shape) size *= extent;
  const nb::capsule owner(result.release(), [](void* managed) noexcept {
    Release()(static_cast<DLManagedTensorVersioned*>(managed));
  });
  nb::ndarray<nb::numpy, uint8_t> bytes(tensor.data, {size}, owner);
  nb::object array = bytes.cast();
  if (shared) array = CallPython(array.attr("copy"), nb::tuple());
  if (!array.is_valid()) throw nb::python_error();
  return nb::make_tuple(array, tensor.dtype.code, tensor.dtype.bits, shape);
}

}  // namespace graft::python

NB_MODULE(_native, module) {  // NOLINT
  // What a daemon thread holds at exit is never freed, and is no leak.
  nanobind::set_leak_warnings(false);
  graft::python::Detached::WatchForExit();
  module.def("version", graft_version);
  graft::python::BindBuilder(module);
  graft::python::BindKernels(module);
  graft::python::BindModels(module);
}

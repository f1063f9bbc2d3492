// The module itself, and its tensors.
#include <algorithm>
#include <utility>

#include "native.h"

namespace graft::python {
namespace {

// Null for a type that has none. Asking takes longer than a view does, so the
// last answer is kept, with its type alive. The GIL guards it.
const DLPackExchangeAPI* ExchangeOf(nb::handle type) {
  static nb::handle last;
  static const DLPackExchangeAPI* answer = nullptr;
  if (type.is(last)) return answer;
  const nb::object capsule =
      nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  const auto* api = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_IsValid(capsule.ptr(), kName) != 0
          ? PyCapsule_GetPointer(capsule.ptr(), kName)
          : nullptr);
  if (api != nullptr && (api->header.version.major != DLPACK_MAJOR_VERSION ||
                         api->dltensor_from_py_object_no_sync == nullptr))
    api = nullptr;
  answer = api;
  std::exchange(last, type.inc_ref()).dec_ref();
  return api;
}

Operand Converted(const char* name, nb::handle value, bool written) {
  return nb::cast<Operand>(
      Evaluate(nb::module_::import_("graft._arrays").attr("operand"), name,
               value, written));
}

}  // namespace

Tensors::Tensors(const Operands& operands) {
  for (const auto& [name, operand] : operands) Add(name.c_str(), operand);
}

Tensors::Tensors(const Given& given, std::span<const std::string> written) {
  names_.reserve(given.size());
  tensors_.reserve(given.size());
  for (const auto& [key, value] : given) {
    const char* name = key.data();  // NOLINT(*-stringview-data-usage)
    if (const DLPackExchangeAPI* api = ExchangeOf(value.type())) {
      names_.push_back(name);
      if (api->dltensor_from_py_object_no_sync(value.ptr(),
                                               &tensors_.emplace_back()) != 0)
        throw nb::python_error();
    } else {
      Add(name,
          converted_.emplace_back(Converted(
              name, value,
              key == "workspace" || std::ranges::count(written, key) > 0)));
    }
  }
}

void Tensors::Add(const char* name, const Operand& operand) {
  const auto& [array, code] = operand;
  const nb::dlpack::dtype type = array.dtype();
  names_.push_back(name);
  tensors_.push_back(
      {.data = const_cast<void*>(array.data()),
       .device = {static_cast<DLDeviceType>(array.device_type()),
                  array.device_id()},
       .ndim = static_cast<int32_t>(array.ndim()),
       .dtype = {code.value_or(type.code), type.bits, type.lanes},
       .shape = const_cast<int64_t*>(array.shape_ptr()),
       .strides = const_cast<int64_t*>(array.stride_ptr())});
}

const DLTensor* Tensors::operator[](std::string_view name) const {
  for (size_t i = 0; i < names_.size(); ++i) {
    if (names_[i][0] == name[0] && names_[i] == name) return &tensors_[i];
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
  graft::python::BindEngine(module);
  graft::python::BindKernels(module);
  graft::python::BindModels(module);
}

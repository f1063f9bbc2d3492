// The graph builder.
#include "graft/c_builder.h"
#include "native.h"

namespace graft::python {
namespace {

using Bounds = std::vector<std::tuple<std::string, int64_t, int64_t>>;
using Values = std::vector<graft_value>;

// Keeps an array alive for as long as the library wants it.
struct Lent {
  explicit Lent(Operands given)
      : operands(std::move(given)),
        managed{.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                .manager_ctx = this,
                .deleter =
                    [](DLManagedTensorVersioned* self) {
                      delete static_cast<Lent*>(self->manager_ctx);
                    },
                .dl_tensor = *Tensors(operands).data()} {}

  Operands operands;
  DLManagedTensorVersioned managed;
};

Handle<graft_builder> NewBuilder(const Bounds& symbols) {
  std::vector<graft_bound> bounds;
  for (const auto& [symbol, min, max] : symbols)
    bounds.push_back({symbol.c_str(), min, max});
  return Make(graft_builder_create, graft_builder_free, bounds.data(),
              bounds.size());
}

struct GraphBuilder {
  explicit GraphBuilder(const Bounds& symbols) : handle(NewBuilder(symbols)) {}

  template <class Function, class... Arguments>
  graft_value Add(Function add, const std::string& name,
                  Arguments... arguments) const {
    graft_value value = 0;
    Call(add, handle.get(), name.c_str(), arguments..., &value);
    return value;
  }

  graft_value Input(const std::string& name, const std::string& type) const {
    return Add(graft_builder_input, name, type.c_str());
  }

  graft_value Constant(const std::string& name, const Operand& array) const {
    return Add(graft_builder_constant, name,
               &(new Lent({{name, array}}))->managed);
  }

  graft_value Node(const std::string& name, const std::string& op,
                   const std::string& attributes,
                   const Values& operands) const {
    return Add(graft_builder_node, name, op.c_str(), attributes.c_str(),
               operands.data(), operands.size());
  }

  std::string Type(graft_value value) const {
    return Make(graft_builder_type, graft_string_free, handle.get(), value)
        .get();
  }

  void Output(const std::string& name, graft_value value) const {
    Call(graft_builder_output, handle.get(), name.c_str(), value);
  }

  nb::object Finish() const {
    return ToPython(Make(graft_builder_model, graft_model_free, handle.get()));
  }

  std::string Sites(const std::string& target, const Values& held) const {
    const graft_options options = {.size = sizeof(options),
                                   .device = target.c_str()};
    return graft_sites_json(Make(graft_builder_sites, graft_sites_free,
                                 handle.get(), &options, held.data(),
                                 held.size())
                                .get());
  }

  Handle<graft_builder> handle;
};

}  // namespace

void BindBuilder(nb::module_& module) {
  nb::class_<GraphBuilder>(module, "Builder")
      .def(nb::init<const Bounds&>())
      .def("input", &GraphBuilder::Input)
      .def("constant", &GraphBuilder::Constant)
      .def("node", &GraphBuilder::Node)
      .def("type", &GraphBuilder::Type)
      .def("output", &GraphBuilder::Output)
      .def("model", &GraphBuilder::Finish)
      .def("sites", &GraphBuilder::Sites);
}

}  // namespace graft::python

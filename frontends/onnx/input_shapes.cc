#include "graft/frontends/onnx/input_shapes.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "onnx.pb.h"

namespace graft::onnx {
namespace {

// Exports often give an encoder's length and its decoder's one name, which ONNX
// Runtime does not hold them to.
std::string OwnName(const std::string& size, const pb::ValueInfoProto& input,
                    const pb::GraphProto& graph) {
  const auto has_that_length = [&](const pb::ValueInfoProto& other) {
    const auto& dims = other.type().tensor_type().shape().dim();
    return other.name() == kInputIds && dims.size() == 2 &&
           dims[1].dim_param() == size;
  };
  return input.name().starts_with(kDecoderPrefix) &&
                 std::ranges::any_of(graph.input(), has_that_length)
             ? std::string(kDecoderPrefix) + size
             : size;
}

}  // namespace

InputShapes ShapesOfAllInputs(const pb::ModelProto& model) {
  InputShapes shapes;
  for (const pb::ValueInfoProto& input : model.graph().input()) {
    Shape shape;
    for (const auto& dim : input.type().tensor_type().shape().dim()) {
      if (dim.has_dim_value() && dim.dim_value() >= 0) {
        shape.emplace_back(dim.dim_value());
      } else {
        const bool named = !dim.dim_param().empty() && dim.dim_param() != "?";
        shape.push_back(Dim::Symbol(
            named ? OwnName(dim.dim_param(), input, model.graph())
                  : fmt::format("{}.{}", input.name(), shape.size())));
      }
    }
    shapes.try_emplace(input.name(), std::move(shape));
  }
  for (const pb::SparseTensorProto& proto : model.graph().sparse_initializer())
    shapes.erase(proto.values().name());
  return shapes;
}

InputShapes DeclaredShapes(const pb::ModelProto& model) {
  InputShapes shapes = ShapesOfAllInputs(model);
  for (const pb::TensorProto& proto : model.graph().initializer())
    shapes.erase(proto.name());
  return shapes;
}

void AttachOrigin(std::shared_ptr<const pb::ModelProto> model,
                  const TensorReader& tensors, ImportParsed import,
                  Graph& graph) {
  Origin origin;
  origin.declared = DeclaredShapes(*model);
  if (std::ranges::all_of(origin.declared, [](const auto& input) {
        return ConstantExtents(input.second).has_value();
      }))
    return;
  std::vector<const pb::TensorProto*> protos;
  TensorReader::Known unread;
  for (const auto& [proto, tensor] : tensors.known()) {
    if (tensors.IsPacked(tensor)) {
      unread[proto] = tensor;
    } else {
      protos.push_back(proto);
      origin.tensors.push_back(tensor);
    }
  }
  tensors.packed()->sealed = true;
  origin.import = [model = std::move(model), protos, unread, import,
                   packed = tensors.packed()](
                      const InputShapes& shapes,
                      const std::vector<Tensor>& given) {
    TensorReader::Known known = unread;
    for (size_t i = 0; i < protos.size(); ++i) known[protos[i]] = given[i];
    TensorReader reader(model, std::move(known), packed);
    return import(*model, shapes, reader);
  };
  origin.AttachTo(graph);
}

}  // namespace graft::onnx

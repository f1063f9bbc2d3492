#include "graft/runtime/provider/host_graph.h"

#include <cstring>

#include "graft/ir/support/status.h"

namespace graft::onnx {
namespace {

pb::ValueInfoProto InfoOf(const Ort::ConstValueInfo& value) {
  pb::ValueInfoProto info;
  info.set_name(value.GetName());
  const OrtTypeInfo* known = nullptr;
  if (!Ort::Status(Ort::GetApi().GetValueInfoTypeInfo(value, &known)).IsOK() ||
      known == nullptr || value.TypeInfo().GetONNXType() != ONNX_TYPE_TENSOR)
    return info;
  const auto given = value.TypeInfo().GetTensorTypeAndShapeInfo();
  auto& type = *info.mutable_type()->mutable_tensor_type();
  type.set_elem_type(given.GetElementType());
  if (!given.HasShape()) return info;
  const std::vector<int64_t> extents = given.GetShape();
  const std::vector<const char*> names = given.GetSymbolicDimensions();
  pb::TensorShapeProto& shape = *type.mutable_shape();
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    auto& dim = *shape.add_dim();
    if (extents[axis] >= 0) {
      dim.set_dim_value(extents[axis]);
    } else if (names[axis] != nullptr && *names[axis] != 0) {
      dim.set_dim_param(names[axis]);
    }
  }
  return info;
}

template <class T>
T Single(const Ort::ConstOpAttr& attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value).release());
  return value;
}

template <class T>
std::vector<T> Several(const Ort::ConstOpAttr& attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values).release());
  return values;
}

void CopyTensor(const Ort::ConstOpAttr& attribute, pb::TensorProto& proto) {
  Ort::Value value;
  Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(value).release());
  const auto type = value.GetTensorTypeAndShapeInfo();
  proto.set_data_type(type.GetElementType());
  for (const int64_t extent : type.GetShape()) proto.add_dims(extent);
  if (ToDType(proto.data_type()).ok())
    proto.set_raw_data(value.GetTensorRawData(), value.GetTensorSizeInBytes());
}

pb::AttributeProto AttributeOf(const Ort::ConstOpAttr& attribute) {
  const std::string name = attribute.GetName();
  pb::AttributeProto proto;
  proto.set_name(name);
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_INT:
      return IntAttribute(name, Single<int64_t>(attribute));
    case ORT_OP_ATTR_INTS:
      return IntsAttribute(name, Several<int64_t>(attribute));
    case ORT_OP_ATTR_FLOAT:
      return FloatAttribute(name, Single<float>(attribute));
    case ORT_OP_ATTR_STRING:
      return StringAttribute(name, Single<std::string>(attribute));
    case ORT_OP_ATTR_FLOATS:
      proto.set_type(pb::AttributeProto::FLOATS);
      for (const float value : Several<float>(attribute))
        proto.add_floats(value);
      break;
    case ORT_OP_ATTR_STRINGS:
      proto.set_type(pb::AttributeProto::STRINGS);
      for (const std::string& text : Several<std::string>(attribute))
        proto.add_strings(text);
      break;
    case ORT_OP_ATTR_TENSOR:
      proto.set_type(pb::AttributeProto::TENSOR);
      CopyTensor(attribute, *proto.mutable_t());
      break;
    default:
      break;
  }
  return proto;
}

void AddWeight(const Ort::ConstValueInfo& value, pb::GraphProto& graph,
               TensorReader::Known& weights) {
  const auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
  const Extents shape = type.GetShape();
  pb::TensorProto& proto = *graph.add_initializer();
  proto.set_name(value.GetName());
  proto.set_data_type(type.GetElementType());
  for (const int64_t extent : shape) proto.add_dims(extent);
  const absl::StatusOr<DType> dtype = ToDType(proto.data_type());
  if (!dtype.ok()) return;
  const auto fetch = [value](int64_t offset, std::span<char> to) {
    Ort::ConstValue data;
    Ort::ThrowOnError(value.GetInitializer(data).release());
    if (!to.empty())
      std::memcpy(to.data(),
                  static_cast<const char*>(data.GetTensorRawData()) + offset,
                  to.size());
  };
  absl::StatusOr<Tensor> tensor =
      Tensor::Deferred(*dtype, shape, Product(shape) * SizeOf(*dtype), fetch);
  if (tensor.ok()) weights[&proto] = *std::move(tensor);
}

class GraphCopier {
 public:
  GraphCopier(pb::GraphProto& proto, TensorReader::Known& weights,
              const GraphCopier* outer)
      : proto_(proto), weights_(weights), outer_(outer) {}

  void Copy(const Ort::ConstGraph& graph) {
    for (const Ort::ConstValueInfo& input : graph.GetInputs()) Declare(input);
    for (const Ort::ConstNode& node : graph.GetNodes()) Add(node);
    for (const Ort::ConstValueInfo& output : graph.GetOutputs()) {
      Read(output);
      *proto_.add_output() = InfoOf(output);
    }
  }

 private:
  void Declare(const Ort::ConstValueInfo& value) {
    defined_.insert(value.GetName());
    if (value.IsConstantInitializer())
      return AddWeight(value, proto_, weights_);
    *proto_.add_input() = InfoOf(value);
  }

  // An omitted input has the empty name.
  std::string Read(const Ort::ConstValueInfo& value) {
    if (value == nullptr) return "";
    std::string name = value.GetName();
    if (!defined_.contains(name) &&
        (outer_ == nullptr || !value.IsFromOuterScope()))
      Declare(value);
    return name;
  }

  void Add(const Ort::ConstNode& node) {
    pb::NodeProto& proto = *proto_.add_node();
    proto.set_name(node.GetName());
    proto.set_op_type(node.GetOperatorType());
    proto.set_domain(node.GetDomain());
    for (const Ort::ConstValueInfo& input : node.GetInputs())
      proto.add_input(Read(input));
    for (const Ort::ConstValueInfo& input : node.GetImplicitInputs())
      Read(input);
    for (const Ort::ConstValueInfo& output : node.GetOutputs()) {
      proto.add_output(output == nullptr ? "" : output.GetName());
      if (output == nullptr) continue;
      defined_.insert(output.GetName());
      *proto_.add_value_info() = InfoOf(output);
    }
    for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
      if (attribute.GetType() != ORT_OP_ATTR_GRAPH)
        *proto.add_attribute() = AttributeOf(attribute);
    }
    for (const auto& [name, graph] : node.GetSubgraphs()) {
      pb::AttributeProto& attribute = *proto.add_attribute();
      attribute.set_name(name);
      attribute.set_type(pb::AttributeProto::GRAPH);
      GraphCopier(*attribute.mutable_g(), weights_, this).Copy(graph);
    }
  }

  pb::GraphProto& proto_;
  TensorReader::Known& weights_;
  const GraphCopier* outer_;
  std::set<std::string> defined_;
};

}  // namespace

HostGraph::HostGraph(const Ort::ConstGraph& graph) : nodes(graph.GetNodes()) {
  model->set_ir_version(graph.GetOnnxIRVersion());
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    pb::OperatorSetIdProto& entry = *model->add_opset_import();
    entry.set_domain(domain);
    entry.set_version(version);
  }
  GraphCopier(*model->mutable_graph(), weights, nullptr).Copy(graph);
}

}  // namespace graft::onnx

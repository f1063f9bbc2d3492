#include "graft/frontends/onnx/value_types.h"

namespace graft::onnx {
namespace {

// Starts the name of a size of ours.
constexpr char kSizeMark = '=';

bool IsStated(const pb::TensorShapeProto::Dimension& dim) {
  return dim.has_dim_value() ? dim.dim_value() >= 0
                             : dim.dim_param().starts_with(kSizeMark);
}

}  // namespace

std::string DescribeType(const pb::TypeProto& type) {
  if (type.has_sequence_type()) return "a sequence";
  if (type.has_optional_type()) return "an optional";
  if (type.has_map_type()) return "a map";
  if (type.has_sparse_tensor_type()) return "a sparse tensor";
  const auto& tensor = type.tensor_type();
  if (tensor.elem_type() == 0) return "of unknown type";
  if (!ToDType(tensor.elem_type()).ok())
    return "a tensor of " + pb::TensorProto::DataType_Name(tensor.elem_type());
  return tensor.has_shape()
             ? fmt::format("a tensor of rank {}", tensor.shape().dim_size())
             : "a tensor of unknown rank";
}

pb::TypeProto TensorType(int32_t element, absl::Span<const int64_t> extents) {
  pb::TypeProto type;
  type.mutable_tensor_type()->set_elem_type(element);
  pb::TensorShapeProto& shape = *type.mutable_tensor_type()->mutable_shape();
  for (const int64_t extent : extents) shape.add_dim()->set_dim_value(extent);
  return type;
}

void CompleteType(pb::TypeProto& type, const pb::TypeProto& other) {
  if (type.value_case() == pb::TypeProto::VALUE_NOT_SET) type = other;
  if (!type.has_tensor_type() || !other.has_tensor_type()) return;
  auto& own = *type.mutable_tensor_type();
  const auto& given = other.tensor_type();
  if (own.elem_type() == 0) own.set_elem_type(given.elem_type());
  if (!given.has_shape()) return;
  if (!own.has_shape()) *own.mutable_shape() = given.shape();
  if (own.shape().dim_size() != given.shape().dim_size()) return;
  for (int axis = 0; axis < own.shape().dim_size(); ++axis) {
    if (!IsStated(own.shape().dim(axis)))
      *own.mutable_shape()->mutable_dim(axis) = given.shape().dim(axis);
  }
}

pb::TypeProto TypeTranslator::ToProto(const Type& type) {
  pb::TypeProto proto;
  proto.mutable_tensor_type()->set_elem_type(ToElementType(type.dtype));
  pb::TensorShapeProto& shape = *proto.mutable_tensor_type()->mutable_shape();
  for (const Dim& extent : type.shape) {
    if (extent.is_constant()) {
      shape.add_dim()->set_dim_value(extent.offset());
    } else {
      shape.add_dim()->set_dim_param(
          sizes_.emplace(kSizeMark + extent.ToString(), extent).first->first);
    }
  }
  return proto;
}

Shape TypeTranslator::ShapeOf(NodeContext& c, const pb::TypeProto& type) const {
  SizeSolver& solver = c.solver();
  Shape shape;
  for (const auto& dim : type.tensor_type().shape().dim()) {
    const auto ours = sizes_.find(dim.dim_param());
    Dim extent =
        ours != sizes_.end() ? ours->second : Dim::Symbol(dim.dim_param());
    if (dim.has_dim_value() && dim.dim_value() >= 0) extent = dim.dim_value();
    shape.push_back(extent.valid() && solver.CanSee(extent)
                        ? solver.Resolve(extent)
                        : solver.Fresh(c.name()));
  }
  return shape;
}

std::optional<Type> TypeTranslator::FromProto(NodeContext& c,
                                              const pb::TypeProto& type) const {
  const auto& tensor = type.tensor_type();
  const absl::StatusOr<DType> dtype = ToDType(tensor.elem_type());
  if (!dtype.ok() || !tensor.has_shape() ||
      tensor.shape().dim_size() > kMaxRank)
    return std::nullopt;
  return Type{*dtype, ShapeOf(c, type)};
}

DeclaredTypes::DeclaredTypes(const pb::ModelProto& model) {
  Note(model.graph());
  for (const pb::FunctionProto& function : model.functions()) Note(function);
}

template <class Body>
void DeclaredTypes::Note(const Body& body) {
  absl::flat_hash_map<std::string_view, pb::TypeProto> named;
  const auto add = [&](const auto& values) {
    for (const pb::ValueInfoProto& value : values)
      CompleteType(named[value.name()], value.type());
  };
  if constexpr (std::is_same_v<Body, pb::GraphProto>) add(body.output());
  add(body.value_info());
  for (const pb::NodeProto& node : body.node()) {
    for (const std::string& output : node.output()) {
      if (const auto found = named.find(output); found != named.end())
        types_[&output] = found->second;
    }
    for (const pb::AttributeProto& attribute : node.attribute()) {
      if (attribute.has_g()) Note(attribute.g());
    }
  }
}

const pb::TypeProto& DeclaredTypes::Of(const pb::NodeProto& node,
                                       int output) const {
  const auto found = types_.find(&node.output(output));
  return found == types_.end() ? pb::TypeProto::default_instance()
                               : found->second;
}

}  // namespace graft::onnx

#include "graft/frontends/onnx/opaque_writer.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/escaping.h>

#include <algorithm>
#include <climits>

#include "graft/frontends/onnx/contrib_types.h"
#include "graft/frontends/onnx/op_index.h"
#include "graft/frontends/onnx/protos.h"
#include "graft/frontends/onnx/schemas.h"

namespace graft::onnx {
namespace {

Type BytesType(NodeContext& c) {
  return {DType::kU8, {c.solver().Fresh(c.name())}};
}

std::vector<Value> TensorsOf(const Sequence& sequence) {
  std::vector<Value> tensors = sequence.items;
  if (const auto& packed = sequence.packed) {
    if (packed->lengths.valid())
      tensors.insert(tensors.begin(), packed->lengths);
    tensors.insert(tensors.begin(), packed->data);
  }
  return tensors;
}

Value AsOperand(NodeContext& c, const Item& item) {
  if (!item.sequence) return item.tensor;
  return c.builder().Add(Opaque{.target = "sequence", .types = {BytesType(c)}},
                         TensorsOf(*item.sequence));
}

// Leaves the extents unknown, for the ops that follow to tell.
pb::TypeProto AssumedType(NodeContext& c, const Items& operands) {
  std::vector<Value> tensors;
  for (const Item& item : operands) {
    if (item.tensor.valid() && !item.foreign) tensors.push_back(item.tensor);
  }
  if (tensors.empty()) return {};
  std::ranges::stable_partition(tensors, [&](Value x) {
    return !c.builder().region().node(x).Is<Constant>();
  });
  const auto real = std::ranges::find_if(
      tensors, [&](Value x) { return IsFloat(c.dtype(x)); });
  return TensorType(
      ToElementType(c.dtype(real != tensors.end() ? *real : tensors[0])),
      Extents(c.rank(tensors[0]), -1));
}

bool IsOpen(const pb::TypeProto& type) {
  const auto& tensor = type.tensor_type();
  return type.value_case() == pb::TypeProto::VALUE_NOT_SET ||
         (type.has_tensor_type() &&
          (tensor.elem_type() == 0 || !tensor.has_shape()));
}

}  // namespace

Item Foreign(Value bytes, pb::TypeProto type) {
  return {.tensor = bytes,
          .foreign = std::make_shared<const pb::TypeProto>(std::move(type))};
}

absl::Status CheckNoneIsForeign(const Items& items, std::string_view role) {
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].foreign) {
      return Unimplemented("{} {} is {}, which is not supported", role, i,
                           DescribeType(*items[i].foreign));
    }
  }
  return absl::OkStatus();
}

bool OpaqueWriter::Takes(const absl::Status& failure,
                         const Items& inputs) const {
  // The loop around such a sequence has another way to carry it.
  const auto grows = [](const Item& item) {
    return item.sequence && item.sequence->continues;
  };
  return std::ranges::none_of(inputs, grows) &&
         (absl::IsUnimplemented(failure) ||
          (has_made_up_ && absl::IsInvalidArgument(failure)));
}

pb::TypeProto OpaqueWriter::TypeOf(NodeContext& c, const Item& item) {
  if (item.foreign) return *item.foreign;
  if (item.tensor.valid()) return translator_.ToProto(c.type(item.tensor));
  pb::TypeProto type;
  if (!item.sequence) {
    type.mutable_optional_type();
    return type;
  }
  auto& entry = *type.mutable_sequence_type()->mutable_elem_type();
  if (const std::vector<Value> all = TensorsOf(*item.sequence); !all.empty())
    entry.mutable_tensor_type()->set_elem_type(ToElementType(c.dtype(all[0])));
  return type;
}

absl::StatusOr<pb::GraphProto> OpaqueWriter::Isolate(NodeContext& c,
                                                     const pb::NodeProto& node,
                                                     const Finder& find,
                                                     Items& operands) {
  pb::GraphProto graph;
  pb::NodeProto& bound = *graph.add_node() = node;
  if (bound.domain() == "ai.onnx") bound.clear_domain();
  bound.clear_attribute();
  for (const auto& [name, attribute] : c.attributes())
    (*bound.add_attribute() = *attribute).set_name(std::string(name));
  const pb::NodeProto whole = bound;
  const std::vector<std::string_view> names = NamesRead(whole);
  absl::flat_hash_set<std::string_view> seen;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i].empty()) continue;
    GRAFT_ASSIGN_OR_RETURN(const Item item, find(names[i]));
    if (!item.tensor.valid() && !item.sequence) {
      if (std::cmp_less(i, node.input_size()))
        bound.set_input(static_cast<int>(i), "");
      continue;
    }
    operands.push_back(item);
    if (!seen.insert(names[i]).second) continue;
    pb::ValueInfoProto& input = *graph.add_input();
    input.set_name(std::string(names[i]));
    *input.mutable_type() = TypeOf(c, item);
    const KnownTensor* known =
        item.foreign ? nullptr : c.builder().Known(item.tensor);
    if (const std::optional<Tensor> value =
            known ? known->ToTensor() : std::nullopt) {
      (*graph.add_initializer() = ToProto(*value)).set_name(input.name());
    }
  }
  return graph;
}

std::vector<pb::TypeProto> OpaqueWriter::Infer(NodeContext& c,
                                               pb::GraphProto graph) {
  const pb::NodeProto& node = graph.node(0);
  std::vector<pb::TypeProto> types(node.output_size());
  if (node.domain() == "com.microsoft") {
    std::vector<Type> inputs(node.input_size());
    for (const pb::ValueInfoProto& input : graph.input()) {
      const Type type{
          ToDType(input.type().tensor_type().elem_type()).value_or(DType::kI8),
          translator_.ShapeOf(c, input.type())};
      for (int i = 0; i < node.input_size(); ++i) {
        if (node.input(i) == input.name()) inputs[i] = type;
      }
    }
    if (const std::optional<Type> type = ContribType(node.op_type(), c, inputs))
      types[0] = translator_.ToProto(*type);
    return types;
  }
  std::unordered_map<std::string, int> opsets = {
      {"", static_cast<int>(c.opset())}};
  for (const pb::OperatorSetIdProto& entry : model_.opset_import())
    opsets.emplace(entry.domain(),
                   std::clamp<int64_t>(entry.version(), 0, INT_MAX));
  InferValueInfo(graph, opsets);
  for (const pb::ValueInfoProto& value : graph.value_info()) {
    for (int i = 0; i < node.output_size(); ++i) {
      if (node.output(i) == value.name()) types[i] = value.type();
    }
  }
  return types;
}

absl::StatusOr<Items> OpaqueWriter::AddNode(NodeContext c,
                                            const pb::NodeProto& node,
                                            const Finder& find,
                                            std::string reason) {
  const size_t symbols = c.solver().symbols().size();
  Items operands;
  GRAFT_ASSIGN_OR_RETURN(pb::GraphProto graph,
                         Isolate(c, node, find, operands));
  Opaque op{QualifiedType(node),
            absl::Base64Escape(graph.node(0).SerializeAsString())};
  std::vector<pb::TypeProto> types = Infer(c, std::move(graph));
  Items results(types.size());
  bool assumed = false;
  for (int i = 0; i < node.output_size(); ++i) {
    CompleteType(types[i], declared_.Of(node, i));
    if (!node.output(i).empty() && IsOpen(types[i])) {
      CompleteType(types[i], AssumedType(c, operands));
      assumed = assumed || !IsOpen(types[i]);
    }
    const std::optional<Type> type = translator_.FromProto(c, types[i]);
    op.types.push_back(type ? *type : BytesType(c));
    if (!type) results[i] = Foreign({}, std::move(types[i]));
  }
  has_made_up_ =
      has_made_up_ || assumed || c.solver().symbols().size() > symbols;
  op.reason = std::move(reason) + (assumed ? " (its type is assumed)" : "");
  Node written{std::move(op)};
  for (const Item& item : operands)
    written.operands.push_back(AsOperand(c, item));
  const std::vector<Value> values = c.builder().AddNode(std::move(written));
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  for (size_t i = 0; i < results.size(); ++i) results[i].tensor = values[i];
  return results;
}

Item OpaqueWriter::AddInput(NodeContext c, const pb::ValueInfoProto& input) {
  const Type bytes{DType::kU8, {c.solver().Declare(input.name() + ".bytes")}};
  const Opaque op{
      "input",
      "",
      {bytes},
      fmt::format("is {}, which is not supported", DescribeType(input.type()))};
  const Value given = c.builder().Input(input.name(), bytes);
  return Foreign(c.builder().Add(op, {given}, input.name()), input.type());
}

Value OpaqueWriter::AddOutput(NodeContext c, const Item& item) {
  Value bytes = AsOperand(c, item);
  if (!bytes.valid()) bytes = c.Filled({DType::kU8, {0}}, 0);
  const Node& source = c.builder().region().node(bytes);
  if (const auto* op = source.As<Opaque>();
      op != nullptr && !op->reason.empty())
    return bytes;
  return c.builder().Add(Opaque{"output",
                                "",
                                {c.type(bytes)},
                                fmt::format("is {}, which is not supported",
                                            DescribeType(TypeOf(c, item)))},
                         {bytes}, c.name());
}

Item OpaqueWriter::AddSparse(NodeContext c,
                             const pb::SparseTensorProto& proto) {
  pb::TypeProto dense = TensorType(proto.values().data_type(), proto.dims());
  const std::optional<Type> type = translator_.FromProto(c, dense);
  const Value value =
      c.builder().Add(Opaque{"initializer",
                             absl::Base64Escape(proto.SerializeAsString()),
                             {type ? *type : BytesType(c)},
                             "is sparse, which is not supported"},
                      {}, proto.values().name());
  return type ? Item{value} : Foreign(value, std::move(dense));
}

}  // namespace graft::onnx

// The graft_builder functions.
#include "graft/runtime/c/builder.h"

#include <algorithm>

#include "graft/ir/support/text.h"
#include "graft/ir/text/pieces.h"
#include "graft/ir/verifier.h"
#include "graft/runtime/c/arguments.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/c/tensors.h"

namespace graft::c {
namespace {

// A value's number has its node above these bits, and its index in them.
constexpr int kIndexBits = 32;

absl::Status CreateBuilder(const graft_bound* symbols, size_t count,
                           graft_builder** builder) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("builder", builder));
  if (count > 0) GRAFT_RETURN_IF_ERROR(NotNull({{"symbols", symbols}}));
  const graft_options given = {
      .size = sizeof(given), .bounds = symbols, .bound_count = count};
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadOptions(&given));
  *builder = new graft_builder(options.bounds);
  return absl::OkStatus();
}

absl::Status AddTo(graft_builder& builder, Node node, graft_value* value) {
  const Value added = builder.nodes.AddNode(std::move(node))[0];
  GRAFT_RETURN_IF_ERROR(builder.nodes.TakeError());
  *value = NumberOf(added);
  return absl::OkStatus();
}

absl::Status AddInput(graft_builder* builder, const char* name,
                      const char* type, graft_value* value) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"builder", builder},
                                 {"name", name},
                                 {"type", type},
                                 {"value", value}}));
  if (*name == '\0') return InvalidArgument("an input has no name");
  if (builder->input_names.contains(name))
    return InvalidArgument("two inputs are named {}", Quote(name));
  GRAFT_ASSIGN_OR_RETURN(Type parsed,
                         In("input " + Quote(name), ParseType(type)));
  GRAFT_RETURN_IF_ERROR(AddTo(
      *builder, {.op = Parameter{std::move(parsed)}, .name = name}, value));
  builder->input_names.emplace(name);
  return absl::OkStatus();
}

absl::Status AddConstant(
    graft_builder* builder, const char* name,
    const std::shared_ptr<DLManagedTensorVersioned>& tensor,
    graft_value* value) {
  GRAFT_RETURN_IF_ERROR(NotNull(
      {{"builder", builder}, {"tensor", tensor.get()}, {"value", value}}));
  if (tensor->version.major != DLPACK_MAJOR_VERSION)
    return Unimplemented("the tensor is of DLPack {}", tensor->version.major);
  GRAFT_ASSIGN_OR_RETURN(Tensor held, WeightOf(tensor->dl_tensor, tensor));
  return AddTo(*builder,
               {.op = Constant{std::move(held)}, .name = TextOr(name)}, value);
}

absl::Status AddOp(graft_builder* builder, const char* name, const char* op,
                   const char* attributes, const graft_value* operands,
                   size_t count, graft_value* value) {
  GRAFT_RETURN_IF_ERROR(
      NotNull({{"builder", builder}, {"op", op}, {"value", value}}));
  if (count > 0) GRAFT_RETURN_IF_ERROR(NotNull({{"operands", operands}}));
  Node node{.name = TextOr(name)};
  GRAFT_ASSIGN_OR_RETURN(node.op, ParseOp(op, TextOr(attributes)));
  for (size_t i = 0; i < count; ++i) {
    GRAFT_ASSIGN_OR_RETURN(node.operands.emplace_back(),
                           ValueOf(*builder, operands[i]));
  }
  return AddTo(*builder, std::move(node), value);
}

absl::Status ReadType(const graft_builder* builder, graft_value number,
                      char** type) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("type", type));
  GRAFT_RETURN_IF_ERROR(NotNull({{"builder", builder}}));
  GRAFT_ASSIGN_OR_RETURN(const Value value, ValueOf(*builder, number));
  *type = NewString(builder->nodes.type(value).ToString());
  return absl::OkStatus();
}

absl::Status AddOutput(graft_builder* builder, const char* name,
                       graft_value number) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"builder", builder}, {"name", name}}));
  GRAFT_ASSIGN_OR_RETURN(const Value value, ValueOf(*builder, number));
  if (*name == '\0') return InvalidArgument("an output has no name");
  if (std::ranges::count(builder->output_names, name) > 0)
    return InvalidArgument("two outputs are named {}", Quote(name));
  builder->output_names.emplace_back(name);
  builder->outputs.push_back(value);
  return absl::OkStatus();
}

absl::Status BuildModel(const graft_builder* builder, graft_model** model) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("model", model));
  GRAFT_RETURN_IF_ERROR(NotNull({{"builder", builder}}));
  GRAFT_ASSIGN_OR_RETURN(Built built, Snapshot(*builder));
  *model = NewModel(std::move(built.graph));
  return absl::OkStatus();
}

}  // namespace

graft_value NumberOf(Value value) {
  return graft_value{value.node} << kIndexBits | value.index;
}

absl::StatusOr<Value> ValueOf(const graft_builder& builder,
                              graft_value number) {
  const std::vector<Node>& nodes = builder.nodes.region().nodes;
  const int64_t node = number >> kIndexBits;
  const int64_t index = number - (node << kIndexBits);
  if (number < 0 || node >= std::ssize(nodes) ||
      index >= std::ssize(nodes[node].types))
    return InvalidArgument("{} is no value of this builder", number);
  return Value{static_cast<int>(node), static_cast<int>(index)};
}

absl::StatusOr<Built> Snapshot(const graft_builder& builder) {
  const Region& all = builder.nodes.region();
  // Each node carries its place through the removal, as its name.
  Region body = all;
  body.results = builder.outputs;
  for (size_t id = 0; id < body.nodes.size(); ++id)
    body.nodes[id].name = std::to_string(id);
  Built built{{RemoveDeadNodes(std::move(body)), builder.output_names,
               builder.symbols}};
  for (Node& node : built.graph.body.nodes)
    node.name =
        all.nodes[built.origins.emplace_back(std::stoi(node.name))].name;
  GRAFT_RETURN_IF_ERROR(Verify(built.graph));
  return built;
}

}  // namespace graft::c

using graft::c::Guard;

graft_status graft_builder_create(const graft_bound* symbols, size_t count,
                                  graft_builder** builder) {
  return Guard(
      [&] { return graft::c::CreateBuilder(symbols, count, builder); });
}

void graft_builder_free(graft_builder* builder) { delete builder; }

graft_status graft_builder_input(graft_builder* builder, const char* name,
                                 const char* type, graft_value* value) {
  return Guard([&] { return graft::c::AddInput(builder, name, type, value); });
}

graft_status graft_builder_constant(graft_builder* builder, const char* name,
                                    DLManagedTensorVersioned* tensor,
                                    graft_value* value) {
  graft::c::Exported owned(tensor);
  return Guard([&] {
    return graft::c::AddConstant(builder, name, std::move(owned), value);
  });
}

graft_status graft_builder_node(graft_builder* builder, const char* name,
                                const char* op, const char* attributes,
                                const graft_value* operands, size_t count,
                                graft_value* value) {
  return Guard([&] {
    return graft::c::AddOp(builder, name, op, attributes, operands, count,
                           value);
  });
}

graft_status graft_builder_type(const graft_builder* builder, graft_value value,
                                char** type) {
  return Guard([&] { return graft::c::ReadType(builder, value, type); });
}

graft_status graft_builder_output(graft_builder* builder, const char* name,
                                  graft_value value) {
  return Guard([&] { return graft::c::AddOutput(builder, name, value); });
}

graft_status graft_builder_model(const graft_builder* builder,
                                 graft_model** model) {
  return Guard([&] { return graft::c::BuildModel(builder, model); });
}

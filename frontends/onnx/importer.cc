#include "graft/frontends/onnx/importer.h"

#include <absl/container/flat_hash_map.h>

#include "graft/frontends/onnx/op_index.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace onnx {
namespace {

// Real exports settle in two or three rounds. After the last, what is still
// unsolved is checked when inputs bind.
constexpr int kMaxRounds = 8;
// Of the names of the calls around a node, which open its own name.
constexpr size_t kMaxPrefix = 256;

// What a name stands for. An omitted input of a function is neither.
struct Item {
  Value tensor;
  std::optional<Sequence> sequence;
};

using Items = std::vector<Item>;

// The main graph, the body of a function or a branch of an If.
struct Scope {
  const Scope* outer = nullptr;  // A branch sees the names around it.
  int64_t opset = 0;
  Attributes attributes;  // Those of the function.
  std::string prefix;
  absl::flat_hash_map<std::string_view, Item> items;

  bool is_main() const { return outer == nullptr && prefix.empty(); }

  absl::StatusOr<Item> Find(std::string_view name) const {
    if (const auto found = items.find(name); found != items.end())
      return found->second;
    if (outer != nullptr) return outer->Find(name);
    return InvalidArgument("{} is read before anything defines it",
                           Quote(name));
  }

  absl::Status Define(std::string_view name, const Item& item) {
    return items.emplace(name, item).second
               ? absl::OkStatus()
               : InvalidArgument("{} is defined twice", Quote(name));
  }

  // The node's attributes, with references to the function's looked up.
  absl::StatusOr<Attributes> AttributesOf(const pb::NodeProto& node) const {
    Attributes bound;
    for (const pb::AttributeProto& attribute : node.attribute()) {
      if (attribute.ref_attr_name().empty()) {
        bound.emplace(attribute.name(), &attribute);
      } else if (const auto found = attributes.find(attribute.ref_attr_name());
                 found != attributes.end()) {
        if (found->second->has_g())
          return Unimplemented("a function cannot take a graph");
        bound.emplace(attribute.name(), found->second);
      }
    }
    return bound;
  }
};

// 1 where the condition holds and else 0, if it orders two sizes.
std::optional<Dim> AsIndicator(NodeContext& c, Value condition) {
  const Region& region = c.builder().region();
  while (region.node(condition).Is<Reshape>() ||
         region.node(condition).Is<Cast>())
    condition = region.node(condition).operands[0];
  const Node& node = region.node(condition);
  const bool above = node.Is(Fn::kGt) || node.Is(Fn::kGe);
  if (!above && !node.Is(Fn::kLt) && !node.Is(Fn::kLe)) return std::nullopt;
  const std::optional<Dim> high = c.AsSize(node.operands[above ? 0 : 1]);
  const std::optional<Dim> low = c.AsSize(node.operands[above ? 1 : 0]);
  if (!high || !low) return std::nullopt;
  const int tie = node.Is(Fn::kGe) || node.Is(Fn::kLe) ? 1 : 0;
  return Min(Max(*high - *low + tie, 0), 1);
}

// Long-context models pick a rotary table by the length so far. With both
// tables in one constant, that is a slice, and no step copies either.
std::optional<Value> ChooseTable(NodeContext& c, Value condition, Value then,
                                 Value other) {
  const auto* first = c.builder().region().node(then).As<Constant>();
  const auto* second = c.builder().region().node(other).As<Constant>();
  const std::optional<Dim> holds = AsIndicator(c, condition);
  if (first == nullptr || second == nullptr || !holds) return std::nullopt;
  const Tensor& a = first->value;
  const Tensor& b = second->value;
  if (a.dtype() != b.dtype() || a.shape().empty() || b.shape().empty() ||
      !std::equal(a.shape().begin() + 1, a.shape().end(), b.shape().begin() + 1,
                  b.shape().end()) ||
      a.size() == 0 || b.size() == 0)
    return std::nullopt;
  const Dim rows = a.shape()[0];
  const Dim other_rows = b.shape()[0];
  Extents shape = a.shape();
  shape[0] += b.shape()[0];
  Tensor both(a.dtype(), shape);
  char* bytes = static_cast<char*>(both.mutable_data());
  b.bytes().copy(bytes + a.bytes().copy(bytes, a.byte_size()), b.byte_size());
  return c.Part(c.builder().Add(Constant{both}), 0, rows - *holds * rows,
                other_rows + *holds * (rows - other_rows));
}

// A result of an If whose condition does not fold.
Result Choose(NodeContext& c, Value condition, Value then, Value other) {
  if (!then.valid() || !other.valid())
    return Unimplemented("only a condition that folds can choose a sequence");
  if (const std::optional<Value> table = ChooseTable(c, condition, then, other))
    return *table;
  if (c.type(then) != c.type(other)) {
    return Unimplemented(
        "the branches give {} and {}, so the condition must be the same for "
        "all inputs",
        c.type(then).ToString(), c.type(other).ToString());
  }
  return c.builder().Apply(Fn::kSelect, {condition, then, other});
}

// One walk over the model, with the sizes as the solver knows them now.
class ImportRound {
 public:
  ImportRound(const Functions& functions, SizeSolver& solver,
              TensorReader& tensors, Progress& progress)
      : builder_(solver.ranges()),
        functions_(functions),
        solver_(solver),
        tensors_(tensors),
        progress_(progress) {}

  absl::StatusOr<Graph> Import(const pb::ModelProto& model) {
    const pb::GraphProto& graph = model.graph();
    Scope scope{.opset = DefaultOpset(model.opset_import(), 0)};
    std::set<std::string_view> initialized;
    for (const pb::TensorProto& proto : graph.initializer())
      initialized.insert(proto.name());
    for (const pb::ValueInfoProto& input : graph.input()) {
      if (!initialized.contains(input.name()))
        GRAFT_RETURN_IF_ERROR(
            In("input " + Quote(input.name()), AddInput(input, scope)));
    }
    GRAFT_ASSIGN_OR_RETURN(const Items results, AddGraph(graph, scope));
    std::vector<std::pair<std::string, Value>> outputs;
    for (int i = 0; i < graph.output_size(); ++i) {
      const std::string& name = graph.output(i).name();
      if (!results[i].tensor.valid())
        return Unimplemented("output {} must be a tensor", Quote(name));
      outputs.emplace_back(name, results[i].tensor);
    }
    if (outputs.empty()) return InvalidArgument("the graph has no outputs");
    return builder_.Finish(outputs, solver_.ranges());
  }

 private:
  absl::Status AddInput(const pb::ValueInfoProto& input, Scope& scope) {
    const auto& declared = input.type().tensor_type();
    if (!declared.has_shape())
      return Unimplemented("must be a tensor of known rank");
    Type type;
    GRAFT_ASSIGN_OR_RETURN(type.dtype, ToDType(declared.elem_type()));
    for (const auto& dim : declared.shape().dim()) {
      if (dim.has_dim_value() && dim.dim_value() >= 0) {
        type.shape.emplace_back(dim.dim_value());
      } else {
        const bool named = !dim.dim_param().empty() && dim.dim_param() != "?";
        type.shape.push_back(solver_.Declare(
            named ? dim.dim_param()
                  : fmt::format("{}.{}", input.name(), type.rank())));
      }
    }
    const Value value = builder_.Input(input.name(), type);
    GRAFT_RETURN_IF_ERROR(builder_.status());
    return scope.Define(input.name(), {value});
  }

  absl::StatusOr<Items> AddGraph(const pb::GraphProto& graph, Scope& scope) {
    for (const pb::TensorProto& proto : graph.initializer()) {
      GRAFT_ASSIGN_OR_RETURN(
          Tensor tensor,
          In("initializer " + Quote(proto.name()), tensors_.Read(proto)));
      const Value value =
          builder_.Add(Constant{std::move(tensor)}, {}, proto.name());
      GRAFT_RETURN_IF_ERROR(builder_.status());
      GRAFT_RETURN_IF_ERROR(scope.Define(proto.name(), {value}));
      if (scope.is_main()) progress_.Advance();
    }
    GRAFT_RETURN_IF_ERROR(AddNodes(graph.node(), scope));
    Items results;
    for (const pb::ValueInfoProto& output : graph.output()) {
      GRAFT_ASSIGN_OR_RETURN(results.emplace_back(),
                             In("outputs", scope.Find(output.name())));
    }
    return results;
  }

  absl::Status AddNodes(const Nodes& nodes, Scope& scope) {
    scope.items.reserve(nodes.size());
    for (const pb::NodeProto& node : nodes) {
      const std::string& name = node.name().empty() && node.output_size() > 0
                                    ? node.output(0)
                                    : node.name();
      if (const absl::Status status = AddNode(node, scope.prefix + name, scope);
          !status.ok()) {
        return In(fmt::format("node {} ({})", Quote(name),
                              QuoteIfNeeded(node.op_type())),
                  status);
      }
      if (scope.is_main()) progress_.Advance();
    }
    return absl::OkStatus();
  }

  absl::Status AddNode(const pb::NodeProto& node, const std::string& name,
                       Scope& scope) {
    Items inputs(node.input_size());
    for (int i = 0; i < node.input_size(); ++i) {
      if (node.input(i).empty()) continue;
      GRAFT_ASSIGN_OR_RETURN(inputs[i], scope.Find(node.input(i)));
    }
    if (node.output_size() == 0) return InvalidArgument("has no outputs");
    GRAFT_ASSIGN_OR_RETURN(Attributes attributes, scope.AttributesOf(node));
    BoundNode bound{scope.opset, std::move(attributes)};
    for (const std::string& output : node.output())
      bound.outputs.push_back(!output.empty());
    builder_.set_default_name(name);
    absl::StatusOr<Items> results;
    if (const pb::FunctionProto* function = functions_.Find(node)) {
      results = AddCall(*function, name, std::move(bound), inputs);
    } else if (const Lowering* lowering = FindLowering(node)) {
      results = AddOp(*lowering, std::move(bound), inputs);
    } else {
      results = AddIf(name, bound, inputs, scope);
    }
    GRAFT_RETURN_IF_ERROR(results.status());
    for (int i = 0; i < node.output_size(); ++i) {
      if (node.output(i).empty()) continue;
      if (i >= std::ssize(*results))
        return InvalidArgument("has no output {}", i);
      GRAFT_RETURN_IF_ERROR(scope.Define(node.output(i), (*results)[i]));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Items> AddOp(const Lowering& lowering, BoundNode node,
                              const Items& inputs) {
    for (const Item& input : inputs) {
      if (input.sequence) {
        if (!lowering.takes_sequence || !node.inputs.empty())
          return InvalidArgument("input {} is a sequence", node.inputs.size());
        node.sequence = input.sequence;
      }
      node.inputs.push_back(input.tensor);
    }
    NodeContext context(std::move(node), builder_, solver_, tensors_);
    for (int i = context.sequence() ? 1 : 0; i < lowering.required_inputs;
         ++i) {
      if (!context.has(i)) return InvalidArgument("input {} is missing", i);
    }
    const Result first = lowering.lower(context);
    GRAFT_RETURN_IF_ERROR(builder_.status());
    GRAFT_RETURN_IF_ERROR(first.status());
    Items results = {first->valid() ? Item{*first}
                                    : Item{.sequence = context.sequence()}};
    for (const Value further : context.further_outputs())
      results.push_back({further});
    return results;
  }

  absl::StatusOr<Items> AddCall(const pb::FunctionProto& function,
                                std::string_view name, BoundNode call,
                                Items inputs) {
    if (std::ssize(inputs) > function.input_size()) {
      return InvalidArgument("has {} inputs, but the function takes {}",
                             inputs.size(), function.input_size());
    }
    name.remove_prefix(name.size() - std::min(name.size(), kMaxPrefix));
    Scope scope{.opset = DefaultOpset(function.opset_import(), call.opset),
                .attributes = std::move(call.attributes),
                .prefix = std::string(name) + "/"};
    for (const pb::AttributeProto& fallback : function.attribute_proto())
      scope.attributes.emplace(fallback.name(), &fallback);
    inputs.resize(function.input_size());
    for (int i = 0; i < function.input_size(); ++i)
      GRAFT_RETURN_IF_ERROR(scope.Define(function.input(i), inputs[i]));
    GRAFT_RETURN_IF_ERROR(AddNodes(function.node(), scope));
    Items results;
    for (const std::string& output : function.output()) {
      GRAFT_ASSIGN_OR_RETURN(results.emplace_back(),
                             In("outputs", scope.Find(output)));
    }
    return results;
  }

  absl::StatusOr<Items> AddBranch(const BoundNode& node, const char* which,
                                  const Scope& outer) {
    const auto found = node.attributes.find(which);
    if (found == node.attributes.end())
      return InvalidArgument("has no {}", which);
    Scope scope{&outer, outer.opset, outer.attributes, outer.prefix};
    return In(which, AddGraph(found->second->g(), scope));
  }

  // A condition that folds picks a branch. Otherwise both run.
  absl::StatusOr<Items> AddIf(const std::string& name, const BoundNode& node,
                              const Items& inputs, const Scope& scope) {
    NodeContext c(node, builder_, solver_, tensors_);
    const Value given = inputs.empty() ? Value{} : inputs[0].tensor;
    if (c.dtype(given) != DType::kBool)
      return InvalidArgument("the condition must be a bool");
    const Value condition = builder_.ReshapeTo(given, {});
    GRAFT_RETURN_IF_ERROR(builder_.status());
    if (const std::optional<Dim> known = c.AsSize(condition))
      return AddBranch(node, *known == 0 ? "else_branch" : "then_branch",
                       scope);
    GRAFT_ASSIGN_OR_RETURN(Items results,
                           AddBranch(node, "then_branch", scope));
    GRAFT_ASSIGN_OR_RETURN(const Items others,
                           AddBranch(node, "else_branch", scope));
    builder_.set_default_name(name);
    results.resize(std::min(results.size(), others.size()));
    for (size_t i = 0; i < results.size(); ++i) {
      GRAFT_ASSIGN_OR_RETURN(
          results[i].tensor,
          Choose(c, condition, results[i].tensor, others[i].tensor));
      GRAFT_RETURN_IF_ERROR(builder_.status());
    }
    return results;
  }

  FoldingBuilder builder_;
  const Functions& functions_;
  SizeSolver& solver_;
  TensorReader& tensors_;
  Progress& progress_;
};

// A decoder's mask covers its past and new tokens, though exports only index
// it, which would allow a longer one.
void AssumeDecoderSizes(const Graph& graph, SizeSolver& solver) {
  const Value mask = graph.FindParameter(kAttentionMask);
  if (!mask.valid() || graph.body.type(mask).rank() != 2) return;
  const Shape& covered = graph.body.type(mask).shape;
  for (const CachePair& pair : FindCachePairs(graph)) {
    const Shape& past = graph.body.type(pair.past).shape;
    const Shape& present = graph.body.type(pair.present).shape;
    for (size_t axis = 0; axis < past.size() && past.size() == present.size();
         ++axis) {
      const Dim added = present[axis] - past[axis];
      if (added == 0 || !ProveLessEqual(0, added, solver.ranges())) continue;
      if (covered[1].AsSymbol() != nullptr)
        solver.AssumeEqual(covered[1], present[axis]);
    }
  }
}

absl::StatusOr<Graph> Import(const std::filesystem::path& path,
                             const FileRange& file, InputFiles& files,
                             const StandIn& stand_in) {
  auto model = std::make_shared<pb::ModelProto>();
  RawData raw;
  if (!ParseModel(file, *model, raw))
    return InvalidArgument("not an ONNX model, or cut short");
  if (!model->has_graph())
    return InvalidArgument("not an ONNX model: it holds no graph");
  GRAFT_ASSIGN_OR_RETURN(const Functions functions, Functions::Of(*model));
  TensorReader tensors(path, model, files, std::move(raw), stand_in);
  SizeSolver solver;
  for (int round = 1;; ++round) {
    const int64_t facts = solver.facts();
    Progress progress("Reading the model",
                      int64_t{model->graph().initializer_size()} +
                          model->graph().node_size());
    absl::StatusOr<Graph> graph =
        ImportRound(functions, solver, tensors, progress).Import(*model);
    if (graph.ok() && solver.facts() == facts)
      AssumeDecoderSizes(*graph, solver);
    if (solver.facts() == facts || round == kMaxRounds) return graph;
  }
}

}  // namespace
}  // namespace onnx

absl::StatusOr<Graph> ImportOnnx(const std::filesystem::path& path,
                                 InputFiles& files, const StandIn& stand_in) {
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, FileRange::Open(path, files));
  return In(path.string(), onnx::Import(path, file, files, stand_in));
}

}  // namespace graft

#include "graft/frontends/onnx/importer.h"

#include "graft/frontends/onnx/input_shapes.h"
#include "graft/frontends/onnx/opaque_writer.h"
#include "graft/frontends/onnx/parsed_model.h"
#include "graft/frontends/onnx/scope.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace onnx {
namespace {

// Of the names of the calls around a node, which open its own name.
constexpr size_t kMaxPrefix = 256;

// Nested control ops multiply their rounds.
constexpr int kMaxVisits = 4096;

std::string FirstOutput(const pb::NodeProto& node) {
  for (const std::string& output : node.output()) {
    if (!output.empty()) return output;
  }
  return node.op_type();
}

// Which branch to import where only one can be.
struct Presumption {
  bool unit_sizes = false;
  bool made = false;
};

// What an import does beside making the graph; either may be null.
struct Extras {
  OpaqueWriter* opaque = nullptr;
  MapKeeper* keeper = nullptr;
};

// One walk over the model, with the sizes as the solver knows them now. Without
// an OpaqueWriter it stops at the first thing that is not supported.
class ImportRound {
 public:
  ImportRound(const Functions& functions, SizeSolver& solver,
              TensorReader& tensors, Presumption& presumption,
              const Extras& extras, Progress& progress)
      : functions_(functions),
        solver_(solver),
        tensors_(tensors),
        presumption_(presumption),
        opaque_(extras.opaque),
        keeper_(extras.keeper),
        progress_(progress) {}

  absl::StatusOr<Graph> Import(const pb::ModelProto& model,
                               const InputShapes& shapes) {
    const pb::GraphProto& graph = model.graph();
    solver_.StartRound();
    if (keeper_ != nullptr) keeper_->maps.clear();
    FoldingBuilder builder(solver_.ranges());
    Scope scope{builder, solver_};
    scope.opset = DefaultOpset(model.opset_import(), 0);
    for (const pb::ValueInfoProto& input : graph.input()) {
      if (const auto found = shapes.find(input.name()); found != shapes.end())
        GRAFT_RETURN_IF_ERROR(In("input " + Quote(input.name()),
                                 AddInput(input, found->second, scope)));
    }
    GRAFT_RETURN_IF_ERROR(MeasureInputs(scope));
    GRAFT_ASSIGN_OR_RETURN(const Items results, AddGraph(graph, scope));
    std::vector<std::pair<std::string, Value>> outputs;
    for (int i = 0; i < graph.output_size(); ++i) {
      const std::string& name = graph.output(i).name();
      Value result = results[i].tensor;
      if (!result.valid() || results[i].foreign) {
        if (opaque_ == nullptr)
          return Unimplemented("output {} must be a tensor", Quote(name));
        result = opaque_->AddOutput(ContextOf(name, scope), results[i]);
      }
      outputs.emplace_back(name, result);
    }
    if (outputs.empty()) return InvalidArgument("the graph has no outputs");
    return builder.Finish(outputs, solver_.AllRanges());
  }

 private:
  class NodeGraphs : public Subgraphs {
   public:
    NodeGraphs(ImportRound& round, const NodeContext& node, const Scope& scope)
        : round_(round), node_(node), scope_(scope) {}

    absl::StatusOr<Items> Add(std::string_view attribute, RegionWriter* region,
                              const Items& inputs) override {
      const auto found = node_.attributes().find(attribute);
      if (found == node_.attributes().end() || !found->second->has_g())
        return InvalidArgument("has no {}", attribute);
      Scope scope{
          region != nullptr ? region->context().builder() : scope_.builder,
          region != nullptr ? region->context().solver() : scope_.solver,
          &scope_,
          region,
          scope_.opset,
          scope_.attributes,
          scope_.prefix,
          scope_.call};
      return In(std::string(attribute),
                round_.AddSubgraph(found->second->g(), inputs, scope));
    }

    bool PresumeUnitSizes() override {
      round_.presumption_.made = true;
      return round_.presumption_.unit_sizes;
    }

   private:
    ImportRound& round_;
    const NodeContext& node_;
    const Scope& scope_;
  };

  absl::StatusOr<Items> AddSubgraph(const pb::GraphProto& graph,
                                    const Items& inputs, Scope& scope) {
    if (++visits_[{&graph, scope.prefix}] > kMaxVisits)
      return ResourceExhausted(
          "control ops nest too deeply to infer their sizes");
    if (graph.input_size() != std::ssize(inputs))
      return InvalidArgument("takes {} inputs, not {}", graph.input_size(),
                             inputs.size());
    for (int i = 0; i < graph.input_size(); ++i)
      GRAFT_RETURN_IF_ERROR(scope.Define(graph.input(i).name(), inputs[i]));
    GRAFT_ASSIGN_OR_RETURN(Items results, AddGraph(graph, scope));
    GRAFT_RETURN_IF_ERROR(CheckNoneIsForeign(results, "output"));
    return results;
  }

  NodeContext ContextOf(const std::string& name, const Scope& scope) {
    return {{.name = name}, scope.builder, scope.solver, tensors_};
  }

  // An input whose value an earlier round needed as a size is that size to all
  // its readers, so that masks which depend on it can be proved.
  absl::Status MeasureInputs(Scope& scope) {
    for (const auto& [name, signs] : solver_.measured()) {
      Value& value = scope.items[name].tensor;
      scope.builder.set_default_name(name);
      NodeContext c({}, scope.builder, solver_, tensors_);
      GRAFT_RETURN_IF_ERROR(c.SizesOf(value, signs).status());
      value = c.Spelled(*scope.builder.Known(value));
    }
    return scope.builder.status();
  }

  absl::Status AddInput(const pb::ValueInfoProto& input, const Shape& shape,
                        Scope& scope) {
    const auto& declared = input.type().tensor_type();
    const absl::StatusOr<DType> dtype = ToDType(declared.elem_type());
    if (!declared.has_shape() || !dtype.ok()) {
      if (opaque_ == nullptr)
        return Unimplemented("is {}", DescribeType(input.type()));
      return scope.Define(
          input.name(),
          opaque_->AddInput(ContextOf(input.name(), scope), input));
    }
    Type type{*dtype};
    for (const Dim& extent : shape) {
      const std::string* name = extent.AsSymbol();
      type.shape.push_back(name != nullptr ? solver_.Declare(*name) : extent);
    }
    const Value value = scope.builder.Input(input.name(), type);
    GRAFT_RETURN_IF_ERROR(scope.builder.status());
    return scope.Define(input.name(), {value});
  }

  absl::StatusOr<Item> AddInitializer(const pb::TensorProto& proto,
                                      Scope& scope) {
    absl::StatusOr<Tensor> tensor = tensors_.Read(proto);
    const bool foreign = absl::IsUnimplemented(tensor.status());
    if (foreign) tensor = tensors_.ReadBytes(proto);
    GRAFT_RETURN_IF_ERROR(tensor.status());
    const Value value =
        scope.builder.Add(Constant{*std::move(tensor)}, {}, proto.name());
    GRAFT_RETURN_IF_ERROR(scope.builder.status());
    return foreign ? Foreign(value, TensorType(proto.data_type(), proto.dims()))
                   : Item{value};
  }

  absl::StatusOr<Items> AddGraph(const pb::GraphProto& graph, Scope& scope) {
    for (const pb::TensorProto& proto : graph.initializer()) {
      if (keeper_ != nullptr && scope.items.contains(proto.name())) continue;
      GRAFT_ASSIGN_OR_RETURN(const Item item,
                             In("initializer " + Quote(proto.name()),
                                AddInitializer(proto, scope)));
      GRAFT_RETURN_IF_ERROR(scope.Define(proto.name(), item));
      if (scope.is_main()) progress_.Advance();
    }
    for (const pb::SparseTensorProto& proto : graph.sparse_initializer()) {
      const std::string& name = proto.values().name();
      if (opaque_ == nullptr) return Unimplemented("{} is sparse", Quote(name));
      GRAFT_RETURN_IF_ERROR(scope.Define(
          name, opaque_->AddSparse(ContextOf(name, scope), proto)));
    }
    GRAFT_ASSIGN_OR_RETURN(const std::vector<int> starts,
                           AddNodes(graph.node(), scope));
    Items results;
    for (const pb::ValueInfoProto& output : graph.output()) {
      GRAFT_ASSIGN_OR_RETURN(results.emplace_back(),
                             In("outputs", scope.Find(output.name())));
    }
    if (keeper_ != nullptr) keeper_->Note(graph, scope, starts, results);
    return results;
  }

  // Returns the size of the region before each node, and after the last.
  absl::StatusOr<std::vector<int>> AddNodes(const Nodes& nodes, Scope& scope) {
    const std::vector<Node>& written = scope.builder.region().nodes;
    std::vector starts = {static_cast<int>(written.size())};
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
      starts.push_back(static_cast<int>(written.size()));
      if (scope.is_main()) progress_.Advance();
    }
    return starts;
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
    bound.name = scope.prefix + FirstOutput(node);
    scope.builder.set_default_name(name);
    GRAFT_RETURN_IF_ERROR(scope.builder.status());
    absl::StatusOr<Items> results = Lower(node, name, bound, inputs, scope);
    if (keeper_ != nullptr && !results.ok()) keeper_->Forget(node);
    if (opaque_ != nullptr && opaque_->Takes(results.status(), inputs)) {
      scope.builder.TakeError().IgnoreError();
      scope.builder.set_default_name(name);
      results = opaque_->AddNode(
          {std::move(bound), scope.builder, scope.solver, tensors_}, node,
          [&](std::string_view read) { return scope.Find(read); },
          Message(results.status()));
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

  absl::StatusOr<Items> Lower(const pb::NodeProto& node,
                              const std::string& name, const BoundNode& bound,
                              const Items& inputs, const Scope& scope) {
    if (const pb::FunctionProto* function = functions_.Find(node))
      return AddCall(node, *function, name, bound, inputs, scope);
    const Lowering* lowering = FindLowering(node);
    const ControlLowering control =
        lowering != nullptr ? nullptr : FindControlLowering(node);
    if (lowering == nullptr && control == nullptr)
      return Unimplemented("{}", kUnknownOp);
    GRAFT_RETURN_IF_ERROR(CheckNotTooOld(node, scope.opset));
    if (lowering == nullptr || !lowering->takes_foreign)
      GRAFT_RETURN_IF_ERROR(CheckNoneIsForeign(inputs, "input"));
    return lowering != nullptr ? AddOp(*lowering, bound, inputs, scope)
                               : AddControlOp(control, bound, inputs, scope);
  }

  absl::StatusOr<Items> AddOp(const Lowering& lowering, BoundNode node,
                              const Items& inputs, const Scope& scope) {
    for (const Item& input : inputs) {
      if (input.sequence) {
        if (!lowering.takes_sequence || !node.inputs.empty())
          return InvalidArgument("input {} is a sequence", node.inputs.size());
        node.sequence = input.sequence;
      }
      if (input.foreign) node.foreign[node.inputs.size()] = input.foreign.get();
      node.inputs.push_back(input.tensor);
    }
    NodeContext context(std::move(node), scope.builder, scope.solver, tensors_);
    for (int i = context.sequence() ? 1 : 0; i < lowering.required_inputs;
         ++i) {
      if (!context.has(i)) return InvalidArgument("input {} is missing", i);
    }
    const Result first = lowering.lower(context);
    GRAFT_RETURN_IF_ERROR(scope.builder.status());
    GRAFT_RETURN_IF_ERROR(first.status());
    Items results = {first->valid() ? Item{*first}
                                    : Item{.sequence = context.sequence()}};
    for (const Value further : context.further_outputs())
      results.push_back({further});
    return results;
  }

  absl::StatusOr<Items> AddCall(const pb::NodeProto& node,
                                const pb::FunctionProto& function,
                                std::string_view name, BoundNode call,
                                Items inputs, const Scope& caller) {
    if (std::ssize(inputs) > function.input_size()) {
      return InvalidArgument("has {} inputs, but the function takes {}",
                             inputs.size(), function.input_size());
    }
    name.remove_prefix(name.size() - std::min(name.size(), kMaxPrefix));
    Scope scope{.builder = caller.builder,
                .solver = caller.solver,
                .opset = DefaultOpset(function.opset_import(), call.opset),
                .attributes = std::move(call.attributes),
                .prefix = std::string(name) + "/",
                .call = caller.call != nullptr ? caller.call : &node};
    for (const pb::AttributeProto& fallback : function.attribute_proto())
      scope.attributes.emplace(fallback.name(), &fallback);
    inputs.resize(function.input_size());
    for (int i = 0; i < function.input_size(); ++i)
      GRAFT_RETURN_IF_ERROR(scope.Define(function.input(i), inputs[i]));
    GRAFT_RETURN_IF_ERROR(AddNodes(function.node(), scope).status());
    Items results;
    for (const std::string& output : function.output()) {
      GRAFT_ASSIGN_OR_RETURN(results.emplace_back(),
                             In("outputs", scope.Find(output)));
    }
    return results;
  }

  absl::StatusOr<Items> AddControlOp(ControlLowering lower, BoundNode node,
                                     const Items& inputs, const Scope& scope) {
    for (const Item& input : inputs) node.inputs.push_back(input.tensor);
    NodeContext context(std::move(node), scope.builder, scope.solver, tensors_);
    NodeGraphs subgraphs(*this, context, scope);
    absl::StatusOr<Items> results = lower(context, inputs, subgraphs);
    GRAFT_RETURN_IF_ERROR(scope.builder.status());
    return results;
  }

  const Functions& functions_;
  SizeSolver& solver_;
  TensorReader& tensors_;
  Presumption& presumption_;
  OpaqueWriter* opaque_;
  MapKeeper* keeper_;
  Progress& progress_;
  std::map<std::pair<const pb::GraphProto*, std::string>, int> visits_;
};

// A decoder's mask covers its past and new tokens, though exports only index
// it, which would allow a longer one.
void AssumeDecoderSizes(const Graph& graph, SizeSolver& solver) {
  const Value mask = FindDecoderInput(graph, kAttentionMask);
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

absl::StatusOr<Graph> Settle(const pb::ModelProto& model,
                             const InputShapes& shapes,
                             const Functions& functions, TensorReader& tensors,
                             Presumption& presumption, const Extras& extras) {
  SizeSolver solver;
  for (int round = 1;; ++round) {
    const int64_t facts = solver.facts();
    Progress progress(
        "Reading the model",
        int64_t{model.graph().initializer_size()} + model.graph().node_size());
    absl::StatusOr<Graph> graph =
        ImportRound(functions, solver, tensors, presumption, extras, progress)
            .Import(model, shapes);
    if (graph.ok() && solver.facts() == facts)
      AssumeDecoderSizes(*graph, solver);
    if (solver.facts() == facts || round == kMaxRounds) return graph;
  }
}

absl::StatusOr<Graph> ImportWith(const pb::ModelProto& model,
                                 const InputShapes& shapes,
                                 TensorReader& tensors, const Extras& extras) {
  GRAFT_ASSIGN_OR_RETURN(const Functions functions, Functions::Of(model));
  Presumption presumption;
  absl::StatusOr<Graph> graph =
      Settle(model, shapes, functions, tensors, presumption, extras);
  if (graph.ok() || !presumption.made) return graph;
  presumption.unit_sizes = true;
  absl::StatusOr<Graph> other =
      Settle(model, shapes, functions, tensors, presumption, extras);
  return other.ok() ? std::move(other) : std::move(graph);
}

absl::StatusOr<Graph> Packed(absl::StatusOr<Graph> graph,
                             TensorReader& tensors) {
  GRAFT_RETURN_IF_ERROR(graph.status());
  GRAFT_ASSIGN_OR_RETURN(
      graph->body,
      quantised::PackQuantised(std::move(graph->body), *tensors.packed()));
  return graph;
}

absl::StatusOr<Graph> ImportStrictly(const pb::ModelProto& model,
                                     const InputShapes& shapes,
                                     TensorReader& tensors) {
  return Packed(ImportWith(model, shapes, tensors, {}), tensors);
}

absl::StatusOr<Graph> Import(const std::filesystem::path& path,
                             const FileRange& file, InputFiles& files,
                             const StandIn& stand_in,
                             const TensorMap& weights) {
  auto model = std::make_shared<pb::ModelProto>();
  GRAFT_ASSIGN_OR_RETURN(RawData raw, ParseModel(file, *model));
  TensorReader tensors(path, model, files, std::move(raw), stand_in);
  GRAFT_RETURN_IF_ERROR(tensors.Replace(model->graph(), weights));
  return ImportModel(model, tensors);
}

}  // namespace

absl::StatusOr<Graph> ImportModel(std::shared_ptr<const pb::ModelProto> model,
                                  TensorReader& tensors) {
  const InputShapes shapes = DeclaredShapes(*model);
  // What one round cannot lower, a later one may, by the sizes that it knows.
  absl::StatusOr<Graph> graph = ImportStrictly(*model, shapes, tensors);
  if (absl::IsUnimplemented(graph.status())) {
    OpaqueWriter opaque(*model);
    return Packed(ImportWith(*model, shapes, tensors, {&opaque}), tensors);
  }
  if (graph.ok())
    AttachOrigin(std::move(model), tensors, ImportStrictly, *graph);
  return graph;
}

absl::StatusOr<ModelMap> MapModel(const pb::ModelProto& model,
                                  TensorReader& tensors) {
  const InputShapes shapes = model.ir_version() < kOverridingIrVersion
                                 ? DeclaredShapes(model)
                                 : ShapesOfAllInputs(model);
  GRAFT_ASSIGN_OR_RETURN(Functions functions, Functions::Of(model));
  MapKeeper keeper(std::move(functions));
  absl::Status status =
      ImportWith(model, shapes, tensors, {.keeper = &keeper}).status();
  if (absl::IsUnimplemented(status)) {
    OpaqueWriter opaque(model);
    status = ImportWith(model, shapes, tensors, {&opaque, &keeper}).status();
  }
  GRAFT_RETURN_IF_ERROR(status);
  return std::move(keeper.maps);
}

}  // namespace onnx

absl::StatusOr<Graph> ImportOnnx(const std::filesystem::path& path,
                                 InputFiles& files, const StandIn& stand_in,
                                 const TensorMap& weights) {
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, FileRange::Open(path, files));
  return In(path.string(), onnx::Import(path, file, files, stand_in, weights));
}

}  // namespace graft

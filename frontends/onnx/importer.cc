#include "graft/frontends/onnx/importer.h"

#include <absl/container/flat_hash_map.h>

#include <climits>

#include "graft/frontends/onnx/node_context.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace onnx {
namespace {

constexpr int64_t kOldestOpset = 13;
// Real exports settle in two or three rounds. After the last, what is still
// unsolved is checked when inputs bind.
constexpr int kMaxRounds = 8;

bool IsDefaultDomain(const std::string& domain) {
  return domain.empty() || domain == "ai.onnx";
}

const Lowering* FindLowering(const pb::NodeProto& node) {
  static const Lowerings kAll = [] {
    Lowerings all = ElementwiseLowerings();
    all.merge(LayoutLowerings());
    all.merge(IndexingLowerings());
    all.merge(ReductionLowerings());
    return all;
  }();
  const auto found = kAll.find(node.op_type());
  return IsDefaultDomain(node.domain()) && found != kAll.end() ? &found->second
                                                               : nullptr;
}

absl::Status CheckSupported(const pb::ModelProto& model) {
  if (!model.has_graph())
    return InvalidArgument("not an ONNX model: it holds no graph");
  int64_t opset = 0;
  for (const auto& entry : model.opset_import()) {
    if (IsDefaultDomain(entry.domain())) opset = entry.version();
  }
  if (opset < kOldestOpset) {
    return Unimplemented(
        "opset {} is too old; export with opset {} or later, or use "
        "onnx.version_converter",
        opset, kOldestOpset);
  }
  std::map<std::string, int> unsupported;
  for (const pb::NodeProto& node : model.graph().node()) {
    if (FindLowering(node) != nullptr) continue;
    ++unsupported[QuoteIfNeeded(
        (IsDefaultDomain(node.domain()) ? "" : node.domain() + ".") +
        node.op_type())];
  }
  if (unsupported.empty()) return absl::OkStatus();
  return Unimplemented(
      "unsupported ops: {}", Join(unsupported, ", ", [](const auto& entry) {
        return fmt::format("{} ({})", entry.first, entry.second);
      }));
}

// One walk over the model, with the sizes as the solver knows them now.
class Round {
 public:
  Round(SizeSolver& solver, TensorReader& tensors)
      : builder_(solver.ranges()), solver_(solver), tensors_(tensors) {}

  absl::StatusOr<Graph> Import(const pb::GraphProto& graph) {
    std::set<std::string> initialized;
    for (const pb::TensorProto& proto : graph.initializer())
      initialized.insert(proto.name());
    for (const pb::ValueInfoProto& input : graph.input()) {
      if (!initialized.contains(input.name()))
        GRAFT_RETURN_IF_ERROR(
            In("input " + Quote(input.name()), AddInput(input)));
    }
    for (const pb::TensorProto& proto : graph.initializer()) {
      GRAFT_ASSIGN_OR_RETURN(
          Tensor tensor,
          In("initializer " + Quote(proto.name()), tensors_.Read(proto)));
      GRAFT_RETURN_IF_ERROR(
          Define(proto.name(),
                 builder_.Add(Constant{std::move(tensor)}, {}, proto.name())));
    }
    for (const pb::NodeProto& node : graph.node()) {
      const std::string& name = node.name().empty() && node.output_size() > 0
                                    ? node.output(0)
                                    : node.name();
      builder_.set_default_name(name);
      if (const absl::Status status = AddNode(node); !status.ok()) {
        return In(fmt::format("node {} ({})", Quote(name), node.op_type()),
                  status);
      }
    }
    std::vector<std::pair<std::string, Value>> outputs;
    for (const pb::ValueInfoProto& output : graph.output()) {
      GRAFT_ASSIGN_OR_RETURN(const Value value,
                             In("outputs", Find(output.name())));
      outputs.emplace_back(output.name(), value);
    }
    if (outputs.empty()) return InvalidArgument("the graph has no outputs");
    return builder_.Finish(outputs, solver_.ranges());
  }

 private:
  absl::Status Define(const std::string& name, Value value) {
    GRAFT_RETURN_IF_ERROR(builder_.status());
    return values_.emplace(name, value).second
               ? absl::OkStatus()
               : InvalidArgument("{} is defined twice", Quote(name));
  }

  absl::StatusOr<Value> Find(const std::string& name) const {
    const auto found = values_.find(name);
    if (found == values_.end())
      return InvalidArgument("{} is read before anything defines it",
                             Quote(name));
    return found->second;
  }

  absl::Status AddInput(const pb::ValueInfoProto& input) {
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
    return Define(input.name(), builder_.Input(input.name(), type));
  }

  absl::Status AddNode(const pb::NodeProto& node) {
    const Lowering& lowering = *FindLowering(node);
    std::vector<Value> inputs(node.input_size());
    for (int i = 0; i < node.input_size(); ++i) {
      if (node.input(i).empty()) continue;
      GRAFT_ASSIGN_OR_RETURN(inputs[i], Find(node.input(i)));
    }
    NodeContext context(node, std::move(inputs), builder_, solver_, tensors_);
    for (int i = 0; i < lowering.required_inputs; ++i) {
      if (!context.input(i).valid())
        return InvalidArgument("input {} is missing", i);
    }
    if (node.output_size() == 0) return InvalidArgument("has no outputs");
    const absl::StatusOr<Value> first = lowering.lower(context);
    GRAFT_RETURN_IF_ERROR(builder_.status());
    GRAFT_RETURN_IF_ERROR(first.status());
    const std::vector<Value>& further = context.further_outputs();
    for (int i = 0; i < node.output_size(); ++i) {
      if (node.output(i).empty()) continue;
      if (i > std::ssize(further))
        return InvalidArgument("has no output {}", i);
      GRAFT_RETURN_IF_ERROR(
          Define(node.output(i), i == 0 ? *first : further[i - 1]));
    }
    return absl::OkStatus();
  }

  FoldingBuilder builder_;
  SizeSolver& solver_;
  TensorReader& tensors_;
  absl::flat_hash_map<std::string, Value> values_;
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
                             const MappedFile& file) {
  auto model = std::make_shared<pb::ModelProto>();
  if (file.bytes.size() > INT_MAX ||
      !model->ParseFromArray(file.bytes.data(),
                             static_cast<int>(file.bytes.size()))) {
    if (file.bytes.starts_with("version https://git-lfs")) {
      return InvalidArgument(
          "this is a Git LFS pointer; fetch the model with `git lfs pull`");
    }
    return InvalidArgument("not an ONNX model, or cut short");
  }
  GRAFT_RETURN_IF_ERROR(CheckSupported(*model));
  TensorReader tensors(path, model);
  SizeSolver solver;
  for (int round = 1;; ++round) {
    const int64_t facts = solver.facts();
    absl::StatusOr<Graph> graph = Round(solver, tensors).Import(model->graph());
    if (graph.ok() && solver.facts() == facts)
      AssumeDecoderSizes(*graph, solver);
    if (solver.facts() == facts || round == kMaxRounds) return graph;
  }
}

}  // namespace
}  // namespace onnx

absl::StatusOr<Graph> ImportOnnx(const std::filesystem::path& path) {
  GRAFT_ASSIGN_OR_RETURN(const MappedFile file, MapFile(path));
  return In(path.string(), onnx::Import(path, file));
}

}  // namespace graft

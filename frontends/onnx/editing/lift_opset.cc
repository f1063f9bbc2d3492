#include "graft/frontends/onnx/editing/lift_opset.h"

#include <algorithm>
#include <set>

#include "graft/frontends/onnx/editing/calls.h"
#include "graft/frontends/onnx/editing/node_list.h"
#include "graft/frontends/onnx/model_parser.h"
#include "graft/frontends/onnx/op_index.h"
#include "graft/frontends/onnx/schemas.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// The first in which operands broadcast as they do today.
constexpr int64_t kLeastLifted = 7;
constexpr int64_t kWrittenIrVersion = 11;

// What is known of the inputs of a node, by the name of its first output.
using Facts = std::map<std::string, std::vector<std::optional<NamedValue>>>;

// One node on its way up. It goes in `out` after what it needs.
struct Lifted {
  pb::NodeProto& node;
  NodeList& out;
  const Facts& facts;
  int64_t opset = 0;
  std::vector<pb::NodeProto> after;

  std::optional<pb::AttributeProto> Take(std::string_view name) {
    std::optional<pb::AttributeProto> taken;
    EraseIf(*node.mutable_attribute(),
            [&](const pb::AttributeProto& attribute) {
              if (attribute.name() == name) taken = attribute;
              return attribute.name() == name;
            });
    return taken;
  }
  int64_t TakeInt(std::string_view name, int64_t otherwise) {
    const auto taken = Take(name);
    return taken ? taken->i() : otherwise;
  }
  std::string TakeString(std::string_view name, const char* otherwise) {
    const auto taken = Take(name);
    return taken ? taken->s() : otherwise;
  }
  void Set(const pb::AttributeProto& attribute) {
    *node.add_attribute() = attribute;
  }
  bool HasInput(int index) const {
    return index < node.input_size() && !node.input(index).empty();
  }
  bool HasFurtherOutputs() const {
    return std::any_of(node.output().begin() + 1, node.output().end(),
                       [](const std::string& name) { return !name.empty(); });
  }
  void SetInput(int index, const std::string& name) {
    while (node.input_size() <= index) node.add_input();
    node.set_input(index, name);
  }
  void MoveInts(std::string_view name, int index) {
    if (const auto taken = Take(name); taken && taken->ints_size() > 0)
      SetInput(index, out.Ints({taken->ints().begin(), taken->ints().end()}));
  }
  void MoveFloat(std::string_view name, int index) {
    const auto taken = Take(name);
    if (!taken) return;
    const std::string value =
        out.Constant(Tensor::FromDoubles(DType::kF32, {}, {taken->f()}));
    SetInput(index, out.Add("CastLike", {value, node.input(0)}));
  }
  const NamedValue* Input(int index) const {
    const auto found = facts.find(node.output(0));
    if (found == facts.end() || index >= std::ssize(found->second))
      return nullptr;
    const std::optional<NamedValue>& input = found->second[index];
    return input ? &*input : nullptr;
  }
};

absl::Status LiftAxes(Lifted& n) {
  n.MoveInts("axes", 1);
  return absl::OkStatus();
}

absl::Status LiftBatchNormalization(Lifted& n) {
  if (n.TakeInt("spatial", 1) != 1 || n.HasFurtherOutputs())
    return Unimplemented("it is in training mode, or not spatial");
  n.node.mutable_output()->DeleteSubrange(1, n.node.output_size() - 1);
  return absl::OkStatus();
}

absl::Status LiftClip(Lifted& n) {
  n.MoveFloat("min", 1);
  n.MoveFloat("max", 2);
  return absl::OkStatus();
}

absl::Status LiftDft(Lifted& n) {
  n.SetInput(2, n.out.Constant(
                    Tensor::FromInts(DType::kI64, {}, {n.TakeInt("axis", 1)})));
  return absl::OkStatus();
}

// Outside training, the ratio means nothing.
absl::Status LiftDropout(Lifted& n) {
  n.Take("ratio");
  if (n.opset < 10 && n.HasFurtherOutputs()) {
    const std::string name = n.node.output(1);
    n.node.set_output(1, n.out.names().Fresh("mask"));
    NodeList after(n.out.names());
    after.Add("CastLike", {n.node.output(1), n.node.input(0)});
    after.nodes.back().set_output(0, name);
    n.after = after.nodes;
  }
  return absl::OkStatus();
}

absl::Status LiftGridSample(Lifted& n) {
  const std::string mode = n.TakeString("mode", "bilinear");
  n.Set(
      StringAttribute("mode", mode.starts_with("bi") ? mode.substr(2) : mode));
  return absl::OkStatus();
}

// Its scale and bias were for each group, and are now for each channel.
absl::Status LiftGroupNormalization(Lifted& n) {
  NodeList& out = n.out;
  const std::string channels =
      out.Add("Shape", {n.node.input(0)},
              {IntAttribute("start", 1), IntAttribute("end", 2)});
  for (int i = 1; i < n.node.input_size(); ++i) {
    const std::string each =
        out.Add("Div", {channels, out.Add("Shape", {n.node.input(i)})});
    const std::string column =
        out.Add("Unsqueeze", {n.node.input(i), out.Ints({1})});
    n.SetInput(
        i, out.Add("Reshape", {out.Add("Expand", {column, each}), channels}));
  }
  return absl::OkStatus();
}

absl::Status LiftPad(Lifted& n) {
  n.MoveInts("pads", 1);
  n.MoveFloat("value", 2);
  return absl::OkStatus();
}

// Before opset 11 the nearest element is the one below, but the one above where
// an axis shrinks.
absl::Status LiftUpsample(Lifted& n) {
  const bool nearest = n.TakeString("mode", "nearest") == "nearest";
  bool shrinks = false;
  if (nearest && n.node.op_type() == "Resize") {
    const NamedValue* scales = n.Input(1);
    if (scales == nullptr || !scales->known)
      return Unimplemented("its scales are not constant");
    const auto [least, most] =
        std::ranges::minmax(scales->known->elements, {}, &KnownElement::real);
    shrinks = least.real < 1;
    if (shrinks && most.real > 1)
      return Unimplemented("it both shrinks and grows");
  }
  if (const auto stated = n.Take("scales")) {
    n.SetInput(1, n.out.Constant(Tensor::FromDoubles(
                      DType::kF32, {stated->floats_size()},
                      {stated->floats().begin(), stated->floats().end()})));
  }
  if (!n.HasInput(1)) return InvalidArgument("it has no scales");
  n.SetInput(2, std::string(n.node.input(1)));
  n.SetInput(1, "");
  n.node.set_op_type("Resize");
  n.Set(StringAttribute("mode", nearest ? "nearest" : "linear"));
  n.Set(StringAttribute("coordinate_transformation_mode", "asymmetric"));
  n.Set(StringAttribute("nearest_mode", shrinks ? "ceil" : "floor"));
  return absl::OkStatus();
}

absl::Status LiftResize(Lifted& n) {
  if (n.opset < 11) return LiftUpsample(n);
  for (const pb::AttributeProto& attribute : n.node.attribute()) {
    if (attribute.s() == "tf_half_pixel_for_nn")
      return Unimplemented("later opsets have no {}", attribute.s());
  }
  if (n.HasInput(3)) n.SetInput(2, "");
  return absl::OkStatus();
}

absl::Status LiftScan(Lifted&) { return Unimplemented("it has a batch axis"); }

absl::Status LiftScatter(Lifted& n) {
  n.node.set_op_type("ScatterElements");
  return absl::OkStatus();
}

absl::Status LiftSlice(Lifted& n) {
  n.MoveInts("starts", 1);
  n.MoveInts("ends", 2);
  n.MoveInts("axes", 3);
  return absl::OkStatus();
}

// It was over all axes from its own on.
absl::Status LiftSoftmax(Lifted& n) {
  const int64_t axis = n.TakeInt("axis", 1);
  n.Set(IntAttribute("axis", -1));
  const NamedValue* x = n.Input(0);
  if (axis == -1 || (x != nullptr && axis == x->type.rank() - 1))
    return absl::OkStatus();
  const std::string shape = n.out.Add("Shape", {n.node.input(0)});
  n.SetInput(
      0, n.out.Add("Flatten", {n.node.input(0)}, {IntAttribute("axis", axis)}));
  const std::string name = n.node.output(0);
  n.node.set_output(0, n.out.names().Fresh("flat"));
  NodeList after(n.out.names());
  after.Add("Reshape", {n.node.output(0), shape},
            {IntAttribute("allowzero", 1)});
  after.nodes.back().set_output(0, name);
  n.after = after.nodes;
  return absl::OkStatus();
}

absl::Status LiftSplit(Lifted& n) {
  n.MoveInts("split", 1);
  if (!n.HasInput(1)) n.Set(IntAttribute("num_outputs", n.node.output_size()));
  return absl::OkStatus();
}

absl::Status LiftTopK(Lifted& n) {
  n.SetInput(1, n.out.Ints({n.TakeInt("k", 0)}));
  return absl::OkStatus();
}

// A lifted file must load wherever the original did.
absl::Status KeepForRuntime(Lifted&) {
  return Unimplemented("ONNX Runtime lacks this op from opset 22 on");
}

struct Change {
  int64_t since = 0;  // The opset from which on the op is as today.
  absl::Status (*lift)(Lifted&) = nullptr;
};

// Every other op has only gained types, and options whose defaults change
// nothing.
const Change* FindChange(const pb::NodeProto& node, int64_t opset) {
  static const auto& changes = *new std::map<std::string, Change>{
      {"BatchNormalization", {14, LiftBatchNormalization}},
      {"Bernoulli", {22, KeepForRuntime}},
      {"Clip", {11, LiftClip}},
      {"DFT", {20, LiftDft}},
      {"Dropout", {12, LiftDropout}},
      {"GlobalLpPool", {22, KeepForRuntime}},
      {"GridSample", {20, LiftGridSample}},
      {"GroupNormalization", {21, LiftGroupNormalization}},
      {"Hardmax", {13, LiftSoftmax}},
      {"LogSoftmax", {13, LiftSoftmax}},
      {"MaxRoiPool", {22, KeepForRuntime}},
      {"Multinomial", {22, KeepForRuntime}},
      {"Pad", {11, LiftPad}},
      {"ReduceL1", {18, LiftAxes}},
      {"ReduceL2", {18, LiftAxes}},
      {"ReduceLogSum", {18, LiftAxes}},
      {"ReduceLogSumExp", {18, LiftAxes}},
      {"ReduceMax", {18, LiftAxes}},
      {"ReduceMean", {18, LiftAxes}},
      {"ReduceMin", {18, LiftAxes}},
      {"ReduceProd", {18, LiftAxes}},
      {"ReduceSum", {13, LiftAxes}},
      {"ReduceSumSquare", {18, LiftAxes}},
      {"Resize", {18, LiftResize}},
      {"RandomNormal", {22, KeepForRuntime}},
      {"RandomNormalLike", {22, KeepForRuntime}},
      {"RandomUniform", {22, KeepForRuntime}},
      {"RandomUniformLike", {22, KeepForRuntime}},
      {"RoiAlign", {22, KeepForRuntime}},
      {"Scan", {9, LiftScan}},
      {"Scatter", {kWrittenOpset, LiftScatter}},
      {"Slice", {10, LiftSlice}},
      {"Softmax", {13, LiftSoftmax}},
      {"Split", {18, LiftSplit}},
      {"Squeeze", {13, LiftAxes}},
      {"TopK", {10, LiftTopK}},
      {"Unsqueeze", {13, LiftAxes}},
      {"Upsample", {kWrittenOpset, LiftUpsample}}};
  const auto found = changes.find(QualifiedType(node));
  return found != changes.end() && opset < found->second.since ? &found->second
                                                               : nullptr;
}

absl::Status LiftNodes(Nodes& nodes, int64_t opset, const Facts& facts,
                       Names& names) {
  Nodes lifted;
  for (pb::NodeProto& node : nodes) {
    NodeList before(names);
    Lifted n{node, before, facts, opset};
    if (const Change* change = FindChange(node, opset)) {
      GRAFT_RETURN_IF_ERROR(
          In(fmt::format("node {} ({})", Quote(node.name()), node.op_type()),
             (n.HasInput(0) || change->lift == KeepForRuntime) &&
                     node.output_size() > 0
                 ? change->lift(n)
                 : InvalidArgument("it is incomplete")));
    }
    for (pb::NodeProto& added : before.nodes) lifted.Add(std::move(added));
    lifted.Add(std::move(node));
    for (pb::NodeProto& added : n.after) lifted.Add(std::move(added));
  }
  nodes.Swap(&lifted);
  return absl::OkStatus();
}

template <class Body>
absl::Status LiftBody(Body& body, Opsets& opsets, int64_t opset, int64_t target,
                      const Facts& facts, Names& names) {
  if (opset < kLeastLifted)
    return Unimplemented("opset {} is older than {}", opset, kLeastLifted);
  absl::Status status;
  ForEachBody(body, [&](auto& inner) {
    if (status.ok())
      status = LiftNodes(*inner.mutable_node(), opset, facts, names);
  });
  const auto is_default = [](const pb::OperatorSetIdProto& entry) {
    return entry.domain().empty() || entry.domain() == "ai.onnx";
  };
  if (std::ranges::none_of(opsets, is_default)) opsets.Add();
  for (pb::OperatorSetIdProto& entry : opsets) {
    if (is_default(entry)) entry.set_version(target);
  }
  return status;
}

// A name that several graphs use tells nothing.
Facts FactsOf(pb::ModelProto& model, const ModelMap& maps) {
  std::map<std::string, int> uses;
  ForEachBody(*model.mutable_graph(), [&](const pb::GraphProto& graph) {
    for (const pb::NodeProto& node : graph.node()) {
      if (node.output_size() > 0) ++uses[node.output(0)];
    }
  });
  Facts facts;
  for (const GraphMap& map : maps) {
    for (const pb::NodeProto& node : map.proto->node()) {
      if (map.call != nullptr || uses[node.output(0)] != 1 ||
          FindChange(node, 0) == nullptr)
        continue;
      for (const std::string& name : node.input()) {
        const auto found = map.values.find(name);
        facts[node.output(0)].push_back(found != map.values.end()
                                            ? std::optional(found->second)
                                            : std::nullopt);
      }
    }
  }
  return facts;
}

// Whether a node that must change takes an attribute from the function's
// caller.
bool DependsOnCaller(pb::FunctionProto& function, int64_t opset) {
  bool depends = false;
  ForEachBody(function, [&](const auto& body) {
    for (const pb::NodeProto& node : body.node()) {
      for (const pb::AttributeProto& attribute : node.attribute())
        depends = depends || (!attribute.ref_attr_name().empty() &&
                              FindChange(node, opset) != nullptr);
    }
  });
  return depends;
}

// Such initializers were constants, and would now be defaults of inputs.
void DropConstantInputs(pb::GraphProto& graph) {
  std::set<std::string> constants;
  for (const pb::TensorProto& data : graph.initializer())
    constants.insert(data.name());
  EraseIf(*graph.mutable_input(), [&](const pb::ValueInfoProto& input) {
    return constants.contains(input.name());
  });
}

}  // namespace

absl::Status LiftOpset(pb::ModelProto& model, const ModelMap& maps) {
  const auto opset_of = [&](const pb::FunctionProto& function) {
    return DefaultOpset(function.opset_import(),
                        DefaultOpset(model.opset_import(), kWrittenOpset));
  };
  const Facts facts = FactsOf(model, maps);
  GRAFT_RETURN_IF_ERROR(
      InlineFunctions(model, [&](pb::FunctionProto& function) {
        return DependsOnCaller(function, opset_of(function));
      }));
  const int64_t opset = DefaultOpset(model.opset_import(), kWrittenOpset);
  const int64_t target = std::max(opset, kWrittenOpset);
  Names names(model);
  for (pb::FunctionProto& function : *model.mutable_functions()) {
    GRAFT_RETURN_IF_ERROR(LiftBody(function, *function.mutable_opset_import(),
                                   opset_of(function), target, {}, names));
  }
  if (model.ir_version() < kOverridingIrVersion)
    ForEachBody(*model.mutable_graph(), DropConstantInputs);
  model.set_ir_version(std::max(model.ir_version(), kWrittenIrVersion));
  return LiftBody(*model.mutable_graph(), *model.mutable_opset_import(), opset,
                  target, facts, names);
}

}  // namespace graft::onnx

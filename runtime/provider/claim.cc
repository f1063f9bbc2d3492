#include "graft/runtime/provider/claim.h"

#include <algorithm>

#include "graft/frontends/onnx/editing/lift_opset.h"
#include "graft/frontends/onnx/editing/node_writer.h"
#include "graft/frontends/onnx/op_index.h"
#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/text.h"
#include "graft/passes/fuse_attention.h"
#include "graft/passes/site.h"
#include "graft/runtime/optimise.h"

namespace graft::onnx {
namespace {

bool Fits(const Type& type, const TensorRef& input) {
  return type.dtype == input.dtype &&
         std::ranges::equal(type.shape, input.shape,
                            [](const Dim& wanted, int64_t given) {
                              return !wanted.is_constant() || wanted == given;
                            });
}

void Declare(const std::string& name, const Type& type, pb::GraphProto& graph) {
  pb::ValueInfoProto& input = *graph.add_input();
  input.set_name(name);
  auto& tensor = *input.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(ToElementType(type.dtype));
  pb::TensorShapeProto& shape = *tensor.mutable_shape();
  for (const Dim& extent : type.shape) {
    auto& dim = *shape.add_dim();
    extent.is_constant() ? dim.set_dim_value(extent.offset())
                         : dim.set_dim_param(extent.ToString());
  }
}

// Each extent is a symbol of its own to the claim. So one that follows from
// others, as `heads * batch` does, is no source: recognition needs the
// relation.
SizeSources SourcesAmong(const std::map<std::string, Type>& inputs,
                         const PlacedSite& site) {
  std::vector<SizeSource> extents;
  const auto add = [&](const std::string& name) {
    const auto found = inputs.find(name);
    for (int axis = 0; found != inputs.end() && axis < found->second.rank();
         ++axis)
      extents.push_back({name, axis, found->second.shape[axis]});
  };
  std::ranges::for_each(site.operands, add);
  for (const auto& [name, type] : inputs) add(name);
  std::ranges::stable_partition(extents, [](const SizeSource& extent) {
    return extent.size.AsSymbol() != nullptr;
  });
  SizeSources sources;
  for (SizeSource& extent : extents) {
    if (!sources.Express(extent.size)) sources.Add(std::move(extent));
  }
  return sources;
}

pb::ModelProto After(const std::vector<pb::NodeProto>& first,
                     const pb::ModelProto& model) {
  pb::ModelProto joined = model;
  Nodes& nodes = *joined.mutable_graph()->mutable_node();
  nodes.Clear();
  for (const pb::NodeProto& node : first) *nodes.Add() = node;
  nodes.MergeFrom(model.graph().node());
  return joined;
}

absl::Status CheckFused(Graph graph) {
  GRAFT_RETURN_IF_ERROR(CheckSupported({&graph}));
  GRAFT_ASSIGN_OR_RETURN(FuseOptions options, FuseOptionsFor("cpu"));
  options.arm = ArmPolicy::kFused;
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Remark> remarks,
                         FuseAttention(graph, options));
  if (remarks.empty()) return Unimplemented("other nodes need a part of it");
  for (const Remark& remark : remarks) {
    if (!remark.fused())
      return Unimplemented("{}", remark.phases[0].decision.text);
  }
  return absl::OkStatus();
}

}  // namespace

Tensor ElementsOf(const TensorRef& input) {
  const std::string_view bytes(static_cast<const char*>(input.data),
                               input.size() * SizeOf(input.dtype));
  return Tensor::FromBytes(input.dtype, input.shape, bytes, nullptr)
      .value_or(Tensor());
}

void Claim::Copy(const GraphMap& map, const PlacedSite& site,
                 const TensorMap& constants) {
  pb::GraphProto& graph = *model_.mutable_graph();
  std::set<std::string_view> read_outside;
  for (const auto& output : map.proto->output())
    read_outside.insert(output.name());
  for (int i = site.nodes.front(); i < map.proto->node_size(); ++i) {
    if (std::ranges::binary_search(site.nodes, i)) continue;
    for (const std::string_view name : NamesRead(map.proto->node(i)))
      read_outside.insert(name);
  }
  for (const int index : site.nodes) {
    const pb::NodeProto& node = *graph.add_node() = map.proto->node(index);
    for (const std::string& name : node.output()) {
      if (!name.empty() && read_outside.contains(name))
        graph.add_output()->set_name(name);
    }
    for (const std::string& name : node.input()) {
      const auto found = map.values.find(name);
      if (found == map.values.end() ||
          std::ranges::binary_search(site.nodes, found->second.producer))
        continue;
      if (const auto constant = constants.find(name);
          constant != constants.end()) {
        constants_.insert(*constant).first->second.data();
      } else {
        inputs_.emplace(name, found->second.type);
      }
    }
  }
}

void Claim::Presume(const GraphMap& map, const PlacedSite& site) {
  sources_ = SourcesAmong(inputs_, site);
  Names names(model_);
  NodeList out(names);
  const Region none;
  NodeWriter writer(none, out);
  writer.sources = sources_;
  for (const auto& [name, type] : inputs_) {
    std::optional<KnownTensor> known = map.values.at(name).known;
    if (!known) continue;
    const std::optional<Tensor> constant = known->ToTensor();
    Shape sizes;
    for (KnownElement& element : known->elements) {
      const std::optional<Dim> expressed = sources_.Express(element.integer);
      if (expressed)
        sizes.push_back(std::exchange(element.integer, *expressed));
    }
    if (sizes.size() < known->elements.size()) continue;
    if (constant) {
      out.Constant(*constant);
    } else {
      const std::string shaped = out.Add(
          "Reshape", {writer.WriteSizes(sizes), out.Ints(known->shape)});
      out.Add("Cast", {shaped},
              {IntAttribute("to", ToElementType(type.dtype))});
    }
    out.nodes.back().set_output(0, name);
    presumed_[name] = *std::move(known);
  }
  presuming_ = After(out.nodes, model_);
}

void Claim::FindSharedMask(const PlacedSite& site) {
  const Region& arm = site.arm.body;
  const Node* node = FindAttention(arm);
  const auto* op = node->As<Attention>();
  if (op == nullptr || !op->offset.is_constant()) return;
  const Shape sheet = {arm.type(node->operands[0]).shape[2],
                       arm.type(node->operands[1]).shape[2]};
  for (const auto& [name, type] : inputs_) {
    if (type.rank() < 2 || IsInteger(type.dtype) || presumed_.contains(name) ||
        !std::equal(sheet.begin(), sheet.end(), type.shape.end() - 2) ||
        std::ranges::count(site.operands, name) > 0)
      continue;
    mask_.emplace(name, type, *op);
    kept_ = Names(presuming_).Fresh("kept");
  }
}

absl::StatusOr<Graph> Claim::Import(pb::ModelProto nodes,
                                    const std::map<std::string, Type>& inputs,
                                    const TensorMap& values) const {
  auto model = std::make_shared<pb::ModelProto>(std::move(nodes));
  pb::GraphProto& graph = *model->mutable_graph();
  for (const auto& [name, type] : inputs) {
    if (!presumed_.contains(name)) Declare(name, type, graph);
  }
  TensorReader::Known known;
  for (const auto& [name, tensor] : values) {
    pb::TensorProto& data = *graph.add_initializer();
    data.set_name(name);
    known[&data] = tensor;
  }
  TensorReader tensors(model, std::move(known));
  return ImportModel(model, tensors);
}

absl::StatusOr<Claim> Claim::Of(const pb::ModelProto& model,
                                const ModelMap& maps,
                                const TensorMap& constants,
                                const PlacedSite& site) {
  const GraphMap& map = maps.back();
  Claim claim;
  *claim.model_.mutable_opset_import() = model.opset_import();
  claim.Copy(map, site, constants);
  // Their caches may be written in place, and a session's outputs overlap no
  // input.
  if (site.op != nullptr && QualifiedType(*site.op) != "Attention" &&
      site.op->output_size() > 1)
    return Unimplemented("it is one {} op with a cache",
                         QualifiedType(*site.op));
  GRAFT_RETURN_IF_ERROR(LiftOpset(claim.model_, maps));
  claim.Presume(map, site);
  claim.FindSharedMask(site);
  GRAFT_ASSIGN_OR_RETURN(
      claim.graph_,
      claim.Import(claim.presuming_, claim.inputs_, claim.constants_));
  GRAFT_RETURN_IF_ERROR(CheckFused(claim.graph_));
  return claim;
}

bool Claim::Expects(const Inputs& inputs) const {
  for (const auto& [name, type] : inputs_) {
    if (!Fits(type, inputs.at(name))) return false;
  }
  SymbolValues sizes;
  for (const auto& [name, known] : presumed_) {
    if (IsFloat(known.dtype)) continue;
    const Tensor given = ElementsOf(inputs.at(name));
    for (int64_t i = 0; i < given.size(); ++i) {
      const Dim& size = known.elements[i].integer;
      for (const std::string& symbol : size.Symbols()) {
        const SizeSource& source = sources_.Find(symbol);
        sizes[symbol] = inputs.at(source.value).shape[source.axis];
      }
      if (size.Evaluate(sizes) != given.GetInt(i)) return false;
    }
  }
  return true;
}

Claim::Variant Claim::Choose(Inputs& inputs) const {
  Variant variant{.exact = !Expects(inputs)};
  if (variant.exact) {
    for (const auto& [name, input] : inputs) {
      variant.key += input.type().ToString();
      if (presumed_.contains(name)) variant.key += ElementsOf(input).bytes();
    }
  } else if (mask_) {
    variant.mask = mask_->Compress(inputs.at(mask_->name()));
  }
  if (variant.mask) {
    Tensor& kept = variant.mask->kept;
    inputs[kept_] =
        TensorRef::Dense(kept.mutable_data(), kept.dtype(), kept.shape());
    variant.key = " " + variant.mask->key();
  }
  return variant;
}

absl::StatusOr<Graph> Claim::GraphFor(const Variant& variant,
                                      const Inputs& inputs) const {
  if (variant.exact) return ImportExactly(inputs);
  return variant.mask ? ImportWith(*variant.mask) : graph_;
}

absl::StatusOr<Graph> Claim::ImportWith(const CompactMask& mask) const {
  pb::ModelProto model = presuming_;
  Names names(model);
  NodeList out(names);
  GRAFT_ASSIGN_OR_RETURN(const std::string remade,
                         mask_->Write(mask, kept_, out));
  for (pb::NodeProto& node : *model.mutable_graph()->mutable_node())
    std::ranges::replace(*node.mutable_input(), mask_->name(), remade);
  std::map<std::string, Type> types = inputs_;
  types[kept_] = mask_->KeptType();
  return Import(After(out.nodes, model), types, constants_);
}

absl::StatusOr<Graph> Claim::ImportExactly(const Inputs& inputs) const {
  std::map<std::string, Type> types;
  TensorMap values = constants_;
  for (const auto& [name, input] : inputs) {
    types[name] = input.type();
    if (!presumed_.contains(name)) continue;
    Tensor& copy = values[name] = Tensor(input.dtype, input.shape);
    ElementsOf(input).bytes().copy(static_cast<char*>(copy.mutable_data()),
                                   copy.byte_size());
  }
  return Import(model_, types, values);
}

}  // namespace graft::onnx

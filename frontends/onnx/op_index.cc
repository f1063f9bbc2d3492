#include "graft/frontends/onnx/op_index.h"

#include "graft/frontends/onnx/schemas.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

constexpr Range kOpsets = {7, 29};

std::string_view Domain(const std::string& domain) {
  return domain == "ai.onnx" ? std::string_view() : domain;
}

absl::Status UnknownOpset(int64_t opset) {
  return Unimplemented(
      "opset {} is too {}; export with an opset in {}, or use "
      "onnx.version_converter",
      opset, opset < kOpsets.min ? "old" : "new", kOpsets.ToString());
}

absl::Status CheckNotTooNew(int64_t opset) {
  return opset > kOpsets.max ? UnknownOpset(opset) : absl::OkStatus();
}

// Visits every function that is called once, however often it is called.
class Survey {
 public:
  // Of some nodes once they are inlined.
  struct Bulk {
    int64_t nodes = 0;
    int nesting = 0;
  };

  explicit Survey(const Functions& functions) : functions_(functions) {}

  absl::StatusOr<Bulk> Visit(const Nodes& nodes, int depth) {
    if (depth > kMaxNesting) return TooDeep();
    Bulk total{nodes.size()};
    const auto add = [&](const Bulk& inner) {
      total.nodes += inner.nodes;
      total.nesting = std::max(total.nesting, inner.nesting + 1);
    };
    for (const pb::NodeProto& node : nodes) {
      if (const pb::FunctionProto* function = functions_.Find(node)) {
        GRAFT_ASSIGN_OR_RETURN(const Bulk inner, Call(*function, depth + 1));
        add(inner);
      }
      for (const pb::AttributeProto& attribute : node.attribute()) {
        if (!attribute.has_g()) continue;
        GRAFT_ASSIGN_OR_RETURN(const Bulk inner,
                               Visit(attribute.g().node(), depth + 1));
        add(inner);
      }
    }
    if (total.nesting > kMaxNesting) return TooDeep();
    if (total.nodes > kMaxNodes) {
      return InvalidArgument(
          "with its functions inlined, the model has more nodes than the "
          "limit of {}",
          kMaxNodes);
    }
    return total;
  }

 private:
  static absl::Status TooDeep() {
    return InvalidArgument(
        "functions and subgraphs nest deeper than the limit of {}",
        kMaxNesting);
  }

  absl::StatusOr<Bulk> Call(const pb::FunctionProto& function, int depth) {
    const auto [entry, first] = visited_.try_emplace(&function);
    std::optional<Bulk>& bulk = entry->second;
    if (first) {
      GRAFT_RETURN_IF_ERROR(In(
          "function " + Quote(function.name()),
          CheckNotTooNew(DefaultOpset(function.opset_import(), kOpsets.min))));
      GRAFT_ASSIGN_OR_RETURN(bulk, Visit(function.node(), depth));
    }
    if (!bulk)
      return InvalidArgument("function {} calls itself",
                             Quote(function.name()));
    return *bulk;
  }

  const Functions& functions_;
  // Empty while the function is being visited.
  std::map<const pb::FunctionProto*, std::optional<Bulk>> visited_;
};

}  // namespace

std::string QualifiedType(const pb::NodeProto& node) {
  return Domain(node.domain()).empty() ? node.op_type()
                                       : node.domain() + "." + node.op_type();
}

int64_t DefaultOpset(const Opsets& opsets, int64_t otherwise) {
  for (const pb::OperatorSetIdProto& entry : opsets) {
    if (Domain(entry.domain()).empty()) return entry.version();
  }
  return otherwise;
}

absl::Status CheckNotTooOld(const pb::NodeProto& node, int64_t opset) {
  return opset >= kOpsets.min || !Domain(node.domain()).empty() ||
                 (opset > 0 &&
                  IsSameVersion(node.op_type(), opset, kOpsets.min))
             ? absl::OkStatus()
             : UnknownOpset(opset);
}

const Lowering* FindLowering(const pb::NodeProto& node) {
  static const Lowerings kAll = [] {
    Lowerings all;
    for (const auto some :
         {ElementwiseLowerings, ActivationLowerings,      LayoutLowerings,
          IndexingLowerings,    SelectionLowerings,       SequenceLowerings,
          ReductionLowerings,   RunningLowerings,         SuppressionLowerings,
          NormLowerings,        ProductLowerings,         RecurrentLowerings,
          RandomLowerings,      SignalLowerings,          PadLowerings,
          ConvLowerings,        TransposedLowerings,      PoolLowerings,
          SamplingLowerings,    RoiAlignLowerings,        ResizeLowerings,
          AttentionLowerings,   MultiHeadLowerings,       GroupQueryLowerings,
          PackedLowerings,      PositionBiasLowerings,    FusedLowerings,
          QuantisingLowerings,  IntegerLowerings,         BlockedLowerings,
          ExpertLowerings,      LinearAttentionLowerings, CausalConvLowerings})
      all.merge(some());
    return all;
  }();
  const auto found = kAll.find(QualifiedType(node));
  return found == kAll.end() ? nullptr : &found->second;
}

absl::StatusOr<Functions> Functions::Of(const pb::ModelProto& model) {
  GRAFT_RETURN_IF_ERROR(CheckNotTooNew(DefaultOpset(model.opset_import(), 0)));
  Functions result;
  for (const pb::FunctionProto& function : model.functions()) {
    const Key key{Domain(function.domain()), function.name(),
                  function.overload()};
    if (!result.functions_.emplace(key, &function).second) {
      return InvalidArgument("function {} is defined twice",
                             Quote(function.name()));
    }
  }
  GRAFT_RETURN_IF_ERROR(Survey(result).Visit(model.graph().node(), 0).status());
  return result;
}

const pb::FunctionProto* Functions::Find(const pb::NodeProto& node) const {
  const auto found =
      functions_.find({Domain(node.domain()), node.op_type(), node.overload()});
  return found == functions_.end() ? nullptr : found->second;
}

}  // namespace graft::onnx

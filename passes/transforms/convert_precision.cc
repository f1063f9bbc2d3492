#include "graft/passes/convert_precision.h"

#include <cmath>
#include <map>
#include <set>

#include "graft/ir/decoder_names.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

constexpr int kMaxLayoutDepth = 8;

std::vector<bool> FindAngles(const Region& region) {
  std::vector<bool> angle(region.nodes.size());
  for (size_t id = angle.size(); id-- > 0;) {
    const Node& node = region.nodes[id];
    if (!angle[id] && !node.Is(Fn::kSin) && !node.Is(Fn::kCos)) continue;
    for (const Value operand : node.operands)
      angle[operand.node] = IsFloat(region.type(operand).dtype);
  }
  return angle;
}

// No finite element may overflow. For f16 the largest must also be a normal
// number, and all be finite, so that a product's infinity means an overflow.
bool Fits(const Tensor& weight, DType half) {
  constexpr double kLeastNormalF16 = 0x1p-14;
  const auto [largest, all_finite] = weight.Measure();
  return std::isfinite(RoundTo(half, largest)) &&
         (half != DType::kF16 ||
          (all_finite && (largest == 0 || largest >= kLeastNormalF16)));
}

class Converter {
 public:
  Converter(const Graph& graph, DType half)
      : graph_(graph), half_(half), angle_(FindAngles(graph.body)) {}

  absl::StatusOr<Graph> Run() {
    const Region& body = graph_.body;
    std::set<std::string> cached;
    for (const CachePair& pair : FindCachePairs(graph_)) {
      if (Converts(body.type(pair.past).dtype))
        cached.insert({pair.past_name, pair.present_name});
    }
    std::vector<Value> inputs;
    for (const Value parameter : body.parameters()) {
      const std::string& name = body.node(parameter).name;
      const Type& type = body.type(parameter);
      inputs.push_back(b_.Input(
          name, {cached.contains(name) ? half_ : type.dtype, type.shape}));
      if (cached.contains(name)) caches_.insert(inputs.back());
    }
    Progress progress("Converting weights", std::ssize(body.nodes));
    const std::vector<Value> results =
        b_.Inline(body, inputs, [&](int id, const Node& node) {
          progress.Advance();
          return Convert(id, node);
        });
    std::vector<std::pair<std::string, Value>> outputs;
    for (size_t i = 0; i < results.size(); ++i) {
      const std::string& name = graph_.result_names[i];
      outputs.emplace_back(
          name,
          As(results[i],
             cached.contains(name) ? half_ : body.type(body.results[i]).dtype));
    }
    return b_.Finish(outputs, graph_.symbols);
  }

 private:
  bool Converts(DType dtype) const {
    return dtype != half_ && (dtype == DType::kF32 || IsHalf(dtype));
  }

  // The constant behind some layout ops, converted; nothing if there is none or
  // it does not fit.
  std::optional<Value> AsWeight(Value value, int depth = 0) {
    if (!value.valid() || depth > kMaxLayoutDepth) return std::nullopt;
    const Node node = b_.region().node(value);
    if (node.IsLayout()) {
      const std::optional<Value> inner = AsWeight(node.operands[0], depth + 1);
      return inner ? std::optional(b_.Add(node.op, {*inner}, node.name))
                   : std::nullopt;
    }
    if (!node.Is<Constant>()) return std::nullopt;
    const auto [entry, added] = weights_.try_emplace(value);
    if (added) {
      const Tensor& wide = node.As<Constant>()->value;
      if (Fits(wide, half_))
        entry->second = b_.Add(Constant{wide.CastLater(half_)}, {}, node.name);
    }
    return entry->second;
  }

  Value As(Value value, DType dtype) {
    if (!value.valid() || b_.type(value).dtype == dtype) return value;
    const Node& node = b_.region().node(value);
    if (node.Is<Cast>() && b_.type(value).dtype == DType::kF32 &&
        b_.type(node.operands[0]).dtype == dtype) {
      return node.operands[0];
    }
    const std::optional<Value> weight =
        dtype == half_ ? AsWeight(value) : std::nullopt;
    if (weight) return *weight;
    // bf16 has the range of f32.
    return b_.Add(Cast{dtype, half_ == DType::kF16}, {value});
  }

  bool IsUnfitWeight(Value source) {
    for (int depth = 0; depth < kMaxLayoutDepth && source.valid() &&
                        b_.region().node(source).IsLayout();
         ++depth) {
      source = b_.region().node(source).operands[0];
    }
    return source.valid() && b_.region().node(source).Is<Constant>() &&
           !AsWeight(source);
  }

  // Whether a product's factors go to the half type.
  bool Narrows(int id, const Node& node) {
    const auto factors =
        std::span(node.operands).first(node.Is<MatMul>() ? 2 : 3);
    return !angle_[id] &&
           std::none_of(factors.begin(), factors.end(),
                        [this](Value value) { return IsUnfitWeight(value); });
  }

  // Operand i of the node, whose original type is one that converts.
  Value Operand(int id, const Node& node, size_t i) {
    const Value value = node.operands[i];
    if (node.Is<Opaque>() || node.Is<VarlenAttention>())
      return As(value,
                graph_.body.type(graph_.body.nodes[id].operands[i]).dtype);
    if (node.IsLayout() || node.Is<Cast>()) return value;
    if (node.Is<Gather>())
      return angle_[id] ? value : AsWeight(value).value_or(value);
    const bool product = node.Is<MatMul>() || (node.IsAttention() && i < 3);
    const bool append = (node.Is<Concat>() || node.Is<Scatter>()) &&
                        caches_.contains(node.operands[0]);
    return As(value,
              (product && Narrows(id, node)) || append ? half_ : DType::kF32);
  }

  std::vector<Value> Convert(int id, Node node) {
    const Node& original = graph_.body.nodes[id];
    b_.set_default_name(node.name);
    std::vector<Value> operands = node.operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (Converts(graph_.body.type(original.operands[i]).dtype))
        operands[i] = Operand(id, node, i);
    }
    node.operands = std::move(operands);
    if (node.Is<Cast>() && Converts(node.types[0].dtype))
      node.op = Cast{DType::kF32};
    return b_.AddNode(std::move(node));
  }

  const Graph& graph_;
  DType half_;
  std::vector<bool> angle_;
  FoldingBuilder b_{graph_.symbols};
  std::set<Value> caches_;
  std::map<Value, std::optional<Value>> weights_;
};

}  // namespace

absl::StatusOr<Graph> ConvertPrecision(const Graph& graph, DType dtype) {
  if (!IsHalf(dtype))
    return InvalidArgument("a model converts to f16 or bf16, not {}",
                           Name(dtype));
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  Builder builder;
  Builder::Rewriter original =
      [&](int, const Node& node) -> std::optional<std::vector<Value>> {
    if (node.regions.empty()) return std::nullopt;
    return builder.Inline(node.regions[0], node.operands, original);
  };
  GRAFT_ASSIGN_OR_RETURN(const Graph plain, Rewrite(graph, builder, original));
  return Converter(plain, dtype).Run();
}

}  // namespace graft

#include "graft/passes/convert_precision.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <set>

#include "graft/ir/decoder_names.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/origin.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"
#include "graft/passes/decoder/state_kinds.h"
#include "graft/passes/site.h"
#include "graft/passes/stages.h"

namespace graft {
namespace {

constexpr int kMaxLayoutDepth = 8;

// Which operand of a control op a parameter of its regions stands for.
size_t OperandOf(const Node& control, size_t parameter) {
  return parameter + SteeringOperands(control);
}

// By node: whether a sine or a cosine is taken of what it leads to.
std::vector<bool> FindAngles(const Region& region, bool results_are_angles) {
  std::vector<bool> angle(region.nodes.size());
  const auto mark = [&](Value value) {
    angle[value.node] = angle[value.node] || IsFloat(region.type(value).dtype);
  };
  if (results_are_angles) std::ranges::for_each(region.results, mark);
  for (size_t id = angle.size(); id-- > 0;) {
    const Node& node = region.nodes[id];
    if (angle[id] || node.Is(Fn::kSin) || node.Is(Fn::kCos)) {
      std::ranges::for_each(node.operands, mark);
      continue;
    }
    for (const Region& inner : node.regions) {
      const std::vector<bool> within = FindAngles(inner, false);
      const std::vector<Value> parameters = inner.parameters();
      for (size_t i = 0; i < parameters.size(); ++i) {
        if (within[parameters[i].node]) mark(node.operands[OperandOf(node, i)]);
      }
    }
  }
  return angle;
}

// The region with arm 0 of each Branch, and the region of each fused op.
absl::StatusOr<Region> Original(const Region& region) {
  Builder b;
  Builder::Rewriter original =
      [&](int, const Node& node) -> std::optional<std::vector<Value>> {
    if (node.regions.empty() || node.IsControl()) return std::nullopt;
    return b.Inline(node.regions[0], node.operands, original);
  };
  return b.FinishRegion(
      b.Inline(region, Declare(b, region, region.parameters()), original));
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

bool Converts(DType dtype, DType half) {
  return dtype != half && (dtype == DType::kF32 || IsHalf(dtype));
}

// The type to convert to, and the weights that have been.
struct Narrowing {
  DType half;
  // By the identity of the wide one, which must outlive this.
  std::map<const void*, Tensor> weights;

  // Nothing if it does not fit.
  std::optional<Tensor> Of(const Tensor& wide) {
    const auto found = weights.find(wide.identity());
    if (found != weights.end() && found->second.shape() == wide.shape())
      return found->second;
    if (!Fits(wide, half)) return std::nullopt;
    Tensor narrow = wide.CastLater(half);
    // A small one may be folded, and gone.
    if (wide.size() > kMaxKnownElements) weights[wide.identity()] = narrow;
    return narrow;
  }
};

// What a region is to the rest of the model.
struct Role {
  // By number: the parameters and results that are a cache, and so narrow.
  std::set<size_t> cached_parameters;
  std::set<size_t> cached_results;
  bool gives_angles = false;
  bool is_branch = false;
};

absl::StatusOr<Region> ConvertRegion(const Region& region, const Role& role,
                                     const SymbolRanges& symbols,
                                     Narrowing& narrowing);

class Converter {
 public:
  Converter(const Region& body, const Role& role, const SymbolRanges& symbols,
            Narrowing& narrowing)
      : body_(body),
        role_(role),
        symbols_(symbols),
        narrowing_(narrowing),
        half_(narrowing.half),
        angle_(FindAngles(body, role.gives_angles)) {}

  absl::StatusOr<Region> Run() {
    std::vector<Value> inputs;
    for (const Value parameter : body_.parameters()) {
      const bool cached = role_.cached_parameters.contains(inputs.size());
      const Type& type = body_.type(parameter);
      inputs.push_back(b_.Input(body_.node(parameter).name,
                                {cached ? half_ : type.dtype, type.shape}));
      if (cached) caches_.insert(inputs.back());
    }
    Progress progress("Converting weights", std::ssize(body_.nodes));
    std::vector<Value> results =
        b_.Inline(body_, inputs, [&](int id, const Node& node) {
          progress.Advance();
          return node.IsControl() ? ConvertControl(id, node)
                                  : Convert(id, node);
        });
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = As(results[i], role_.cached_results.contains(i)
                                      ? half_
                                      : body_.type(body_.results[i]).dtype);
    }
    return b_.FinishRegion(std::move(results));
  }

 private:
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
    if (const auto* packed = node.As<Dequantize>()) {
      Dequantize narrow = *packed;
      narrow.to = half_;
      return b_.Add(narrow, node.operands, node.name);
    }
    if (!node.Is<Constant>()) return std::nullopt;
    const auto [entry, added] = weights_.try_emplace(value);
    if (added) {
      if (const auto narrow = narrowing_.Of(node.As<Constant>()->value))
        entry->second = b_.Add(Constant{*narrow}, {}, node.name);
    }
    return entry->second;
  }

  bool IsRepeated(Value value) const {
    for (int depth = 0; depth < kMaxLayoutDepth; ++depth) {
      const Node& node = b_.region().node(value);
      if (!node.IsLayout() || node.Is<Broadcast>()) return node.Is<Broadcast>();
      value = node.operands[0];
    }
    return false;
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
    // A cast after it would copy KV heads for each of their query heads.
    if (dtype == half_ && IsRepeated(value)) {
      const Node layout = b_.region().node(value);
      return b_.Add(layout.op, {As(layout.operands[0], dtype)}, layout.name);
    }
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
      return As(value, body_.type(body_.nodes[id].operands[i]).dtype);
    if (node.IsLayout() || node.Is<Cast>() || node.Is<Dequantize>())
      return value;
    if (node.Is<Gather>())
      return angle_[id] ? value : AsWeight(value).value_or(value);
    const bool product = node.Is<MatMul>() || (node.IsAttention() && i < 3);
    const bool append = (node.Is<Concat>() || node.Is<Scatter>()) &&
                        caches_.contains(node.operands[0]);
    return As(value,
              (product && Narrows(id, node)) || append ? half_ : DType::kF32);
  }

  std::vector<Value> Convert(int id, Node node) {
    const Node& original = body_.nodes[id];
    b_.set_default_name(node.name);
    std::vector<Value> operands = node.operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (Converts(body_.type(original.operands[i]).dtype, half_))
        operands[i] = Operand(id, node, i);
    }
    node.operands = std::move(operands);
    if (node.Is<Cast>() && Converts(node.types[0].dtype, half_))
      node.op = Cast{DType::kF32};
    std::vector<Value> results = b_.AddNode(std::move(node));
    if (!role_.is_branch) return results;
    // The branch for a first call reads its keys as the other will find them.
    for (const size_t result : role_.cached_results) {
      const Value value = body_.results[result];
      if (value.node == id)
        results[value.index] = As(results[value.index], half_);
    }
    return results;
  }

  // Values cross the edge of a region in their own types, but for a cache that
  // an `if` reads or gives.
  std::vector<Value> ConvertControl(int id, Node node) {
    b_.set_default_name(node.name);
    auto* choice = std::get_if<If>(&node.op);
    Role role{.gives_angles = angle_[id], .is_branch = choice != nullptr};
    for (size_t i = 0; OperandOf(node, i) < node.operands.size(); ++i) {
      Value& operand = node.operands[OperandOf(node, i)];
      if (choice != nullptr && caches_.contains(operand)) {
        role.cached_parameters.insert(i);
      } else {
        operand =
            As(operand,
               body_.type(body_.nodes[id].operands[OperandOf(node, i)]).dtype);
      }
    }
    for (const size_t result : role_.cached_results) {
      const Value value = body_.results[result];
      if (choice == nullptr || value.node != id) continue;
      role.cached_results.insert(value.index);
      choice->types[value.index].dtype = half_;
    }
    for (Region& region : node.regions) {
      absl::StatusOr<Region> converted =
          ConvertRegion(region, role, symbols_, narrowing_);
      b_.Fail(converted.status());
      if (converted.ok()) region = *std::move(converted);
    }
    return b_.AddNode(std::move(node));
  }

  const Region& body_;
  const Role& role_;
  const SymbolRanges& symbols_;
  Narrowing& narrowing_;
  DType half_;
  std::vector<bool> angle_;
  FoldingBuilder b_{symbols_};
  std::set<Value> caches_;
  std::map<Value, std::optional<Value>> weights_;
};

absl::StatusOr<Region> ConvertRegion(const Region& region, const Role& role,
                                     const SymbolRanges& symbols,
                                     Narrowing& narrowing) {
  return Converter(region, role, symbols, narrowing).Run();
}

absl::StatusOr<Graph> ConvertGraph(const Graph& graph, Narrowing& narrowing) {
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  Graph plain{graph.body, graph.result_names, graph.symbols};
  const std::vector<Region*> scopes = ScopesOf(plain.body);
  for (Region* scope : std::views::reverse(scopes)) {
    GRAFT_ASSIGN_OR_RETURN(*scope, Original(*scope));
  }
  Role role;
  const std::vector<Value> parameters = plain.body.parameters();
  const StateForms forms = FindStateForms(plain);
  for (const CachePair& pair : FindCachePairs(plain)) {
    // Rounding errors would add up in a recurrent state. What keeps its shape
    // beside an encoder is the cache of cross-attention.
    if (!Converts(plain.body.type(pair.past).dtype, narrowing.half) ||
        (forms.at(pair.past_name).kind == StateKind::kRecurrent &&
         !NeedsEncoder(plain)))
      continue;
    role.cached_parameters.insert(std::ranges::find(parameters, pair.past) -
                                  parameters.begin());
    role.cached_results.insert(
        std::ranges::find(plain.result_names, pair.present_name) -
        plain.result_names.begin());
  }
  GRAFT_ASSIGN_OR_RETURN(
      plain.body, ConvertRegion(plain.body, role, plain.symbols, narrowing));
  GRAFT_RETURN_IF_ERROR(Verify(plain));
  return plain;
}

// An origin whose graphs are converted too, and share the weights of
// `converted`. It lets go of the wide ones that only it would hold.
Origin Narrowed(Origin origin, const Narrowing& narrowing,
                const Graph& converted) {
  struct Weight {
    size_t wide;  // Both are places among the tensors.
    size_t narrow;
    std::optional<DType> dropped;  // The wide one's type, if it is gone.
  };
  std::set<const void*> used;
  ForEachConstant(converted.body, [&](const Tensor& tensor) {
    used.insert(tensor.identity());
  });
  std::vector<Weight> weights;
  for (size_t i = 0, count = origin.tensors.size(); i < count; ++i) {
    Tensor& wide = origin.tensors[i];
    const auto found = narrowing.weights.find(wide.identity());
    if (found == narrowing.weights.end() ||
        found->second.shape() != wide.shape() ||
        !used.contains(found->second.identity()))
      continue;
    weights.push_back({i, origin.tensors.size()});
    if (!used.contains(wide.identity()))
      weights.back().dropped = std::exchange(wide, {}).dtype();
    origin.tensors.push_back(found->second);
  }
  origin.import = [import = origin.import, half = narrowing.half, weights](
                      const InputShapes& shapes,
                      std::vector<Tensor> tensors) -> absl::StatusOr<Graph> {
    Narrowing known{half};
    for (const auto& [wide, narrow, dropped] : weights) {
      if (dropped) tensors[wide] = tensors[narrow].CastLater(*dropped);
      known.weights[tensors[wide].identity()] = tensors[narrow];
    }
    GRAFT_ASSIGN_OR_RETURN(const Graph graph, import(shapes, tensors));
    return ConvertGraph(graph, known);
  };
  return origin;
}

}  // namespace

absl::StatusOr<Graph> ConvertPrecision(const Graph& graph, DType dtype) {
  if (!IsHalf(dtype))
    return InvalidArgument("a model converts to f16 or bf16, not {}",
                           Name(dtype));
  Narrowing narrowing{dtype};
  GRAFT_ASSIGN_OR_RETURN(Graph converted, ConvertGraph(graph, narrowing));
  if (const Origin* origin = Origin::Of(graph))
    Narrowed(*origin, narrowing, converted).AttachTo(converted);
  return converted;
}

}  // namespace graft

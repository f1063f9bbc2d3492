// ONNX's FlexAttention. Its two graphs work on whole tensors of scores, so it
// is written out around them, and recognition makes them a score program.
#include <algorithm>
#include <cmath>

#include "graft/frontends/onnx/attention_parts.h"
#include "graft/frontends/onnx/control_ops.h"

namespace graft::onnx {
namespace {

Result Modified(NodeContext& c, Subgraphs& subgraphs, const char* graph,
                Value x) {
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  if (!c.Has(graph)) return x;
  GRAFT_ASSIGN_OR_RETURN(const Items results,
                         subgraphs.Add(graph, nullptr, {{x}}));
  c.builder().set_default_name(c.name());
  if (results.size() != 1 || !results[0].tensor.valid())
    return InvalidArgument("{} must give one tensor", graph);
  return c.Expect(c.builder().CastTo(results[0].tensor, c.dtype(x)), c.shape(x),
                  graph);
}

// Keys or values, with a head for each of the query's.
Value Repeated(NodeContext& c, Value x, const Dim& heads) {
  Builder& b = c.builder();
  Shape shape = c.shape(x);
  if (shape.size() != 4 || shape[1] == heads) return x;
  Shape groups = shape;
  groups.insert(groups.begin() + 2, FloorDiv(heads, shape[1]));
  shape[1] = heads;
  return b.ReshapeTo(b.Add(Broadcast{groups}, {c.WithAxis(x, 2)}), shape);
}

// The scale's power of two comes first, so that f16 products do not overflow.
Value ScaledProducts(NodeContext& c, AttentionCall& call, DType dtype) {
  Builder& b = c.builder();
  const double scale = call.op().scale;
  const double early = std::ldexp(1, std::clamp(std::ilogb(scale), -8, 0));
  const Value keys = Repeated(c, call.key(), c.extent(call.query(), 1));
  const Value products = b.Add(
      MatMul{},
      {b.Apply(Fn::kMul, call.query(), early), b.Permute(keys, {0, 1, 3, 2})});
  return b.Apply(Fn::kMul, b.CastTo(products, dtype), scale / early);
}

}  // namespace

absl::StatusOr<Items> FlexAttentionOp(NodeContext& c, const Items&,
                                      Subgraphs& subgraphs) {
  Builder& b = c.builder();
  if (!c.has(0) || !c.has(1) || !c.has(2))
    return InvalidArgument("takes a query, a key and a value");
  AttentionCall call(c, c.input(0), c.input(1), c.input(2));
  call.SetScale(c.Has("scale") ? std::optional(c.Float("scale", 1))
                               : std::nullopt);
  const DType dtype = c.dtype(call.query());
  GRAFT_ASSIGN_OR_RETURN(const DType soft,
                         c.Has("softmax_precision")
                             ? ToDType(c.Int("softmax_precision", 0))
                             : AtLeastF32(dtype));
  call.op().empty_row = EmptyRow::kNan;
  const Value plain = call.Output();
  GRAFT_RETURN_IF_ERROR(b.status());
  if (!c.Has("score_mod") && !c.Has("prob_mod") &&
      SizeOf(soft) <= SizeOf(AtLeastF32(dtype)))
    return Items{{plain}};
  GRAFT_ASSIGN_OR_RETURN(
      const Value scores,
      Modified(c, subgraphs, "score_mod", ScaledProducts(c, call, soft)));
  GRAFT_ASSIGN_OR_RETURN(
      const Value weights,
      Modified(c, subgraphs, "prob_mod", b.Add(Softmax{3}, {scores})));
  // Half products stay half, for the tensor cores.
  const DType summed = IsHalf(dtype) && soft != DType::kF64 ? dtype : soft;
  const Value values = Repeated(c, call.value(), c.extent(call.query(), 1));
  return Items{{b.CastTo(
      b.Add(MatMul{}, {b.CastTo(weights, summed), b.CastTo(values, summed)}),
      dtype)}};
}

}  // namespace graft::onnx

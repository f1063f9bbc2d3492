#include "graft/lowering/lower_fused.h"

namespace graft {
namespace {

bool HasAlignedRows(const View& view) {
  const Dim rows = ElementCount({view.shape.begin(), view.shape.end() - 1});
  const std::optional<View> matrix = view.Reshaped({rows, view.shape.back()});
  return matrix && view.VectorWidth() * SizeOf(view.dtype) == kPieceBytes &&
         (rows == 1 || matrix->strides[0] == view.shape.back());
}

// A projection reads rows that it does not stage in aligned pieces.
void AlignRows(Emitter& e, const FusedRegion& fused,
               std::vector<View>& inputs) {
  const Value rows =
      fused.region.nodes[fused.bundles[0].products[0]].operands[0];
  const Type& type = fused.region.type(rows);
  if (IsStaged(type)) return;
  View& view = inputs[fused.PositionOf(rows)];
  if (view.VectorWidth() * SizeOf(type.dtype) != kPieceBytes)
    view = e.Copy(view, e.NewScratch(type));
}

// All but its weights are matrices of aligned rows.
View LowerAddmm(Emitter& e, FusedRegion fused, std::vector<View> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i != fused.addmm.weights && !HasAlignedRows(inputs[i]))
      inputs[i] =
          e.Copy(inputs[i], e.NewScratch({inputs[i].dtype, inputs[i].shape}));
  }
  const View result = e.NewResult();
  return e.Emit(std::move(fused), std::move(inputs),
                HasAlignedRows(result) ? result : e.NewScratch(e.ResultType()));
}

View LowerProduct(Emitter& e, FusedRegion fused, std::vector<View> inputs) {
  if (fused.product->gather) {
    View& indices = inputs[fused.PositionOf(fused.product->indices)];
    const std::optional<View> flat =
        indices.Reshaped({ElementCount(indices.shape)});
    if (!flat || (flat->shape[0] != 1 && flat->strides[0] != 1))
      indices = e.Copy(indices, e.NewDense({indices.dtype, indices.shape}));
  }
  View result = e.NewResult();
  ProductViews views = ViewsOfProduct(fused, inputs, result);
  e.Emit(std::move(fused), std::move(views.inputs), views.output);
  return result;
}

// The launch writes the last key and value, and reads the caches whole.
std::vector<View> LowerAppend(Emitter& e, FusedRegion fused,
                              std::vector<View> inputs) {
  const Region& region = e.node().regions[0];
  const std::vector<Value>& operands = region.node(region.results[0]).operands;
  std::vector<View> results = {e.NewResult()};
  std::vector<View> tokens;
  inputs.push_back(Place({results[0].buffer}, region.type(operands[0])));
  for (const int i : {1, 2}) {
    const View& past =
        e.ViewOf(OperandBehind(e.node(), region.node(operands[i]).operands[0]));
    inputs.push_back(results.emplace_back(e.BeginConcat(past, 2, i)));
    tokens.push_back(results[i].Sliced({2, past.shape[2], 1}));
  }
  for (size_t i = 3; i < operands.size(); ++i)
    inputs.push_back(e.ViewOf(OperandBehind(e.node(), operands[i])));
  e.Emit(std::move(fused), std::move(inputs), results[0], std::move(tokens));
  return results;
}

// The launch writes the new keys and values to the caches that it reads.
std::vector<View> LowerPackedAppend(Emitter& e, FusedRegion fused,
                                    std::vector<View> inputs) {
  using enum VarlenInput;
  const Region& region = e.node().regions[0];
  const Node& node = region.node(region.results[0]);
  const VarlenAttention& op = *node.As<VarlenAttention>();
  std::vector<View> results = {e.NewResult(), {}, {}};
  for (const Value& operand : node.operands) {
    const auto is = [&](VarlenInput input) {
      return &operand == op.Find(input, node.operands);
    };
    if (&operand == node.operands.data() || is(kKey) || is(kValue)) {
      inputs.push_back(Place({results[0].buffer}, region.type(operand)));
    } else if (is(kPastKey) || is(kPastValue)) {
      const int result = is(kPastKey) ? 1 : 2;
      inputs.push_back(results[result] = e.ToUpdate(
                           OperandBehind(e.node(), operand), result));
    } else {
      inputs.push_back(e.ViewOf(OperandBehind(e.node(), operand)));
    }
  }
  e.Emit(std::move(fused), std::move(inputs), results[0]);
  return results;
}

std::vector<View> LowerToken(Emitter& e, FusedRegion fused,
                             std::vector<View> inputs) {
  const Value state = fused.region.nodes[fused.recurrence].operands.back();
  const View updated = inputs[fused.PositionOf(state)] =
      e.ToUpdate(OperandBehind(e.node(), state), 1);
  return {e.Emit(std::move(fused), std::move(inputs), e.NewResult(), {updated}),
          updated};
}

}  // namespace

std::vector<View> LowerFused(Emitter& e) {
  const Fused& op = *e.node().As<Fused>();
  std::vector<Value> operands;
  FusedRegion fused = KernelFormOf(e.node(), operands);
  std::vector<View> inputs;
  inputs.reserve(operands.size());
  for (const Value operand : operands) inputs.push_back(e.ViewOf(operand));
  if (std::holds_alternative<VarlenAttention>(fused.attention))
    return LowerPackedAppend(e, std::move(fused), std::move(inputs));
  if (op.kind == Fused::Kind::kAppend)
    return LowerAppend(e, std::move(fused), std::move(inputs));
  if (op.kind == Fused::Kind::kRecurrence)
    return LowerToken(e, std::move(fused), std::move(inputs));
  if (op.kind == Fused::Kind::kAddmm)
    return {LowerAddmm(e, std::move(fused), std::move(inputs))};
  if (fused.product)
    return {LowerProduct(e, std::move(fused), std::move(inputs))};
  std::vector<View> results(e.node().types.size());
  for (int i = 0; i < std::ssize(results); ++i) results[i] = e.NewResult(i);
  if (op.kind == Fused::Kind::kProjection) AlignRows(e, fused, inputs);
  e.Emit(std::move(fused), std::move(inputs), results[0],
         {results.begin() + 1, results.end()});
  return results;
}

}  // namespace graft

#include "graft/backends/reference/control.h"

#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"

namespace graft::reference {
namespace {

using Arrays = std::vector<Array>;

absl::Status Meet(const std::vector<Type>& types, const Arrays& arrays,
                  SymbolValues& sizes) {
  std::vector<Extents> shapes;
  shapes.reserve(arrays.size());
  for (const Array& array : arrays) shapes.push_back(array.shape);
  return BindShapes(types, shapes, {}, sizes);
}

absl::StatusOr<Arrays> Enter(const Region& region, const Arrays& arguments,
                             SymbolValues sizes) {
  GRAFT_RETURN_IF_ERROR(
      Meet(region.types(region.parameters()), arguments, sizes));
  return EvaluateBinding(region, arguments, sizes);
}

absl::Status Extend(Array& joined, const Array& piece) {
  Extents shape = piece.shape;
  shape[0] = joined.shape[0];
  if (shape != joined.shape) return InvalidArgument("the pieces do not join");
  joined.shape[0] += piece.shape[0];
  joined.values.insert(joined.values.end(), piece.values.begin(),
                       piece.values.end());
  return absl::OkStatus();
}

absl::StatusOr<Arrays> Iterate(const Node& node, const Arrays& operands,
                               const SymbolValues& sizes) {
  const Loop& op = *node.As<Loop>();
  Arrays state(operands.begin() + Loop::kFirstCarried, operands.end());
  Arrays results(state.begin(), state.begin() + op.carried);
  for (const Type& type : std::span(op.types).subspan(op.carried)) {
    Extents& shape = results.emplace_back().shape;
    for (const Dim& extent : type.shape)
      shape.push_back(shape.empty() ? 0 : extent.Evaluate(sizes).value_or(0));
  }
  bool more = operands[1].values[0] != 0;
  for (int64_t i = 0; more && static_cast<double>(i) < operands[0].values[0];
       ++i) {
    CheckInterrupt();
    SymbolValues own = sizes;
    GRAFT_RETURN_IF_ERROR(BindSize(op.index, i, {}, own));
    GRAFT_ASSIGN_OR_RETURN(const Arrays given,
                           Enter(node.regions[0], state, own));
    more = given[0].values[0] != 0;
    for (int64_t k = 0; k < std::ssize(results); ++k) {
      if (k < op.carried) state[k] = given[k + 1];
      if (k < op.carried || i == 0) {
        results[k] = given[k + 1];
      } else {
        GRAFT_RETURN_IF_ERROR(Extend(results[k], given[k + 1]));
      }
    }
  }
  return results;
}

}  // namespace

absl::StatusOr<Arrays> EvaluateControl(const Node& node, Arrays operands,
                                       SymbolValues& sizes) {
  if (const auto* measure = node.As<Measure>()) {
    const double value = std::clamp(operands[0].values[0], -0x1p62, 0x1p62);
    GRAFT_RETURN_IF_ERROR(
        BindSize(measure->size, static_cast<int64_t>(value), {}, sizes));
    return operands;
  }
  GRAFT_ASSIGN_OR_RETURN(
      Arrays results,
      node.Is<Loop>() ? Iterate(node, operands, sizes)
                      : Enter(node.regions[operands[0].values[0] != 0 ? 0 : 1],
                              {operands.begin() + 1, operands.end()}, sizes));
  GRAFT_RETURN_IF_ERROR(Meet(node.types, results, sizes));
  return results;
}

}  // namespace graft::reference

#include "graft/passes/recognition/score_function.h"

namespace graft {

bool ScoreFunction::Absorb(const Region& region, const ScoreStep& step) {
  const Node& node = region.nodes[step.node];
  if (node.Is<Cast>()) return IsPrecisionCast(region, node);
  if (!node.Is<Elementwise>()) return true;
  const auto side = [&](int operand, bool negated) {
    const Value value = node.operands[operand];
    return SideTensor{{value, Unbroadcast(step.map, region.type(value).shape)},
                      negated};
  };
  const bool bare = biases.empty() && masks.empty();
  if (const std::optional<Scaling> scaling = AsScaling(region, node)) {
    (has_tanh ? gain : scale) *= scaling->factor;
    return (bare || scaling->factor == 1) && gain != 0;
  }
  if (node.Is(Fn::kTanh)) return bare && !std::exchange(has_tanh, true);
  if (node.Is(Fn::kAdd) || (node.Is(Fn::kSub) && step.scores_operand == 0)) {
    biases.push_back(side(1 - step.scores_operand, node.Is(Fn::kSub)));
    // Only -inf is the same before and after a bias.
    return masks.empty() ||
           mask_fill == -std::numeric_limits<double>::infinity();
  }
  if (node.Is(Fn::kSelect)) {
    const std::optional<double> fill =
        UniformConstant(region, node.operands[3 - step.scores_operand]);
    if (!fill || (!masks.empty() && *fill != mask_fill)) return false;
    mask_fill = *fill;
    masks.push_back(side(0, step.scores_operand == 2));
    return true;
  }
  return false;
}

}  // namespace graft

#include "graft/passes/sharding/weights.h"

#include <algorithm>

namespace graft::sharding {
namespace {

// It bounds the work of following a value back to its constants.
constexpr int kMostOps = 32;

}  // namespace

Weights::Weights(const Region& body, int ranks) : body_(body), ranks_(ranks) {
  for (const Node& node : body.nodes) {
    const bool chooses =
        node.Is<Gather>() && body.type(node.operands[0]).rank() > 2;
    bool known = node.Is<Gather>() || node.Is<Constant>() || node.IsLayout() ||
                 node.Is<Cast>() || node.Is<Elementwise>() ||
                 node.Is<Concat>() || node.Is<Dequantize>();
    int ops = 1;
    for (size_t i = 0; known && i < (chooses ? 1 : node.operands.size()); ++i) {
      known = Has(node.operands[i]);
      ops += ops_[node.operands[i].node];
    }
    ops_.push_back(known && ops <= kMostOps ? ops : 0);
  }
}

std::optional<double> Weights::Saved(Value value, const Cut& cut) const {
  const Cut wanted = Dividing(cut);
  if (wanted.empty()) return 0;
  const Node& node = body_.node(value);
  if (const auto* op = node.As<Constant>())
    return static_cast<double>(op->value.byte_size()) *
           (1 - FractionOf(wanted));
  const Share share =
      ShareOfNode(body_, node, ranks_, std::array{std::optional(wanted)});
  if (share.results[0] != wanted) return std::nullopt;
  double bytes = 0;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const std::optional<double> own =
        Has(node.operands[i]) ? Saved(node.operands[i], share.operands[i]) : 0;
    if (!own) return std::nullopt;
    bytes += *own;
  }
  return bytes;
}

double Weights::MatrixBytes(Value value) const {
  const Type& type = body_.type(value);
  if (!Has(value) || type.rank() < 2) return 0;
  const Dim count = type.shape.back() * type.shape.end()[-2];
  const Node& source = body_.BehindLayout(value);
  const int64_t bits =
      source.Is<Dequantize>()
          ? body_.type(source.operands[0]).shape.end()[-3].offset()
          : 8 * SizeOf(type.dtype);
  return count.is_constant() ? static_cast<double>(count.offset() * bits) / 8
                             : 0;
}

bool Weights::AreChosen(Value value) const {
  const Node& node = body_.node(value);
  return !Has(value) || std::ranges::any_of(node.operands, [&](Value operand) {
    return AreChosen(operand);
  });
}

}  // namespace graft::sharding

#include "graft/passes/decoder/first_call.h"

#include <algorithm>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/binding.h"

namespace graft {
namespace {

std::set<const void*> ConstantsOf(const Graph& graph) {
  std::set<const void*> all;
  for (const Node& node : graph.body.nodes) {
    if (const auto* op = node.As<Constant>()) all.insert(op->value.identity());
  }
  return all;
}

bool MovesNoElement(const Transpose& op, const Shape& shape) {
  std::vector<int64_t> order = op.order;
  std::erase_if(order, [&](int64_t axis) { return shape[axis] == 1; });
  return std::ranges::is_sorted(order);
}

// Writes both graphs into one, in which equal work is one node.
class FirstTokenProof {
 public:
  FirstTokenProof(const Graph& first, const Graph& later)
      : first_(first),
        later_(later),
        of_first_(ConstantsOf(first)),
        of_later_(ConstantsOf(later)) {}

  absl::Status Run() {
    GRAFT_ASSIGN_OR_RETURN(const auto opened, Write(first_));
    GRAFT_ASSIGN_OR_RETURN(const auto continued, Write(later_));
    for (const std::string& name : later_.result_names) {
      if (opened.at(name) != continued.at(name))
        return Unimplemented(
            "its first call has a graph of its own, which may differ at {}",
            Parting(continued.at(name), opened.at(name)).ToString());
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::map<std::string, Value>> Write(const Graph& step) {
    GRAFT_ASSIGN_OR_RETURN(
        const Graph graph,
        SubstituteSymbols(step, {{kPastSymbol, 0}, {kLastSymbol, 1}}));
    std::vector<Value> arguments;
    for (const Value input : graph.body.parameters()) {
      const Node& node = graph.body.node(input);
      Value& own = inputs_[node.name];
      if (!own.valid()) own = b_.Input(node.name, node.types[0]);
      arguments.push_back(own);
    }
    const std::vector<Value> results = b_.Inline(
        graph.body, arguments,
        [&](int, const Node& node) { return b_.AddNode(Respelled(node)); });
    GRAFT_RETURN_IF_ERROR(b_.status());
    std::map<std::string, Value> named;
    for (size_t i = 0; i < results.size(); ++i)
      named[graph.result_names[i]] = results[i];
    return named;
  }

  // In one way, of those that are the same for one token and no cache.
  Node Respelled(Node node) {
    if (auto* op = std::get_if<Constant>(&node.op)) {
      op->value = FirstEqual(op->value);
    } else if (auto* attention = std::get_if<Attention>(&node.op)) {
      if (attention->offset == 0 && node.types[0].shape[2] == 1)
        attention->causal = false;
    } else if (const auto* transpose = node.As<Transpose>()) {
      if (MovesNoElement(*transpose, b_.type(node.operands[0]).shape))
        node.op = Reshape{node.types[0].shape};
    } else if (node.Is<Cast>()) {
      const Node& from = b_.region().node(node.operands[0]);
      if (from.Is<Reshape>()) {
        node.operands =
            b_.AddNode(Respelled({node.op, from.operands, node.name}));
        node.op = Reshape{node.types[0].shape};
      } else if (from.Is<Cast>() && from.types[0].dtype == DType::kF32 &&
                 IsHalf(b_.type(from.operands[0]).dtype)) {
        node.operands = from.operands;
      }
    } else if (node.Is<Concat>() && ElementCount(node.types[0].shape) != 0) {
      std::erase_if(node.operands, [&](Value part) {
        return ElementCount(b_.type(part).shape) == 0;
      });
    }
    return node;
  }

  // Weights that the graphs share need not be read.
  Tensor FirstEqual(const Tensor& tensor) {
    if (of_first_.contains(tensor.identity()) &&
        of_later_.contains(tensor.identity()))
      return tensor;
    const auto equal = std::ranges::find(unshared_, tensor);
    return equal != unshared_.end() ? *equal : unshared_.emplace_back(tensor);
  }

  // A node that `own` depends on, and in which `other` parts from it.
  const Node& Parting(Value own, Value other) const {
    while (true) {
      const Node& a = b_.region().node(own);
      const Node& b = b_.region().node(other);
      if (a.op.index() != b.op.index() ||
          a.operands.size() != b.operands.size() || a.operands == b.operands)
        return a;
      const auto [x, y] = std::ranges::mismatch(a.operands, b.operands);
      own = *x;
      other = *y;
    }
  }

  const Graph& first_;
  const Graph& later_;
  const std::set<const void*> of_first_;
  const std::set<const void*> of_later_;
  std::vector<Tensor> unshared_;
  std::map<std::string, Value> inputs_;
  FoldingBuilder b_{{}};
};

}  // namespace

absl::Status ProveSameFirstToken(const Graph& first, const Graph& later) {
  absl::Status proof = FirstTokenProof(first, later).Run();
  if (absl::IsInvalidArgument(proof) ||
      !Dim::Symbol(kPastSymbol).Bounds(later.symbols).Contains(0))
    return Unimplemented("its graph for later calls takes no empty cache");
  return proof;
}

}  // namespace graft

#include "graft/ir/graph.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

absl::Status CheckTakes(const Region& region, OperandTypes operands,
                        std::string_view what) {
  const std::vector<Type> taken = region.types(region.parameters());
  if (std::ranges::equal(taken, operands)) return absl::OkStatus();
  return InvalidArgument("{} takes ({}), but the operands are ({})", what,
                         Join(taken, ", "), Join(operands, ", "));
}

absl::StatusOr<std::vector<Type>> InferFused(OperandTypes operands,
                                             std::span<const Region> regions) {
  if (regions.size() != 1)
    return InvalidArgument("has {} regions, not 1", regions.size());
  GRAFT_RETURN_IF_ERROR(CheckTakes(regions[0], operands, "its region"));
  return regions[0].types(regions[0].results);
}

absl::StatusOr<std::vector<Type>> InferBranch(const Branch& branch,
                                              OperandTypes operands,
                                              std::span<const Region> arms) {
  if (arms.size() != 2)
    return InvalidArgument("has {} arms, not 2", arms.size());
  GRAFT_RETURN_IF_ERROR(CheckTakes(arms[0], operands, "arm 0"));
  GRAFT_RETURN_IF_ERROR(CheckTakes(arms[1], operands, "arm 1"));
  for (const ArmChoice& choice : branch.choices) {
    if (choice.arm != 0 && choice.arm != 1)
      return InvalidArgument("there is no arm {}", choice.arm);
  }
  std::vector<Type> types = arms[0].types(arms[0].results);
  if (const std::vector<Type> fused = arms[1].types(arms[1].results);
      fused != types) {
    return InvalidArgument("arms yield {} and {}", Join(types, ", "),
                           Join(fused, ", "));
  }
  return types;
}

// Types on the two sides of the edge of a control op's region.
absl::Status CheckCross(OperandTypes given, OperandTypes taken,
                        std::string_view what) {
  const auto alike = [](const Type& a, const Type& b) {
    return a.dtype == b.dtype && a.rank() == b.rank();
  };
  if (std::ranges::equal(given, taken, alike)) return absl::OkStatus();
  return InvalidArgument("{} are ({}), which cannot stand for ({})", what,
                         Join(given, ", "), Join(taken, ", "));
}

absl::StatusOr<std::vector<Type>> InferIf(const If& op, OperandTypes operands,
                                          std::span<const Region> regions) {
  if (regions.size() != 2)
    return InvalidArgument("has {} regions, not 2", regions.size());
  if (operands.empty() || operands[0] != Type{DType::kBool, {}})
    return InvalidArgument("the condition must be a bool[]");
  for (const Region& region : regions) {
    GRAFT_RETURN_IF_ERROR(CheckCross(operands.subspan(1),
                                     region.types(region.parameters()),
                                     "the operands after the condition"));
    GRAFT_RETURN_IF_ERROR(CheckCross(region.types(region.results), op.types,
                                     "a region's results"));
  }
  return op.types;
}

absl::StatusOr<std::vector<Type>> InferLoop(const Loop& op,
                                            OperandTypes operands,
                                            std::span<const Region> regions) {
  if (regions.size() != 1)
    return InvalidArgument("has {} regions, not 1", regions.size());
  const Type condition{DType::kBool, {}};
  if (std::ssize(operands) < Loop::kFirstCarried ||
      operands[0] != Type{DType::kI64, {}} || operands[1] != condition)
    return InvalidArgument("must start with an i64[] and a bool[]");
  operands = operands.subspan(Loop::kFirstCarried);
  if (!Range{0, std::min(std::ssize(operands), std::ssize(op.types))}.Contains(
          op.carried))
    return InvalidArgument("cannot carry {} values", op.carried);
  const Region& body = regions[0];
  GRAFT_RETURN_IF_ERROR(CheckCross(operands, body.types(body.parameters()),
                                   "the operands after the condition"));
  const OperandTypes results = op.types;
  GRAFT_RETURN_IF_ERROR(CheckCross(operands.first(op.carried),
                                   results.first(op.carried),
                                   "the carried operands"));
  std::vector<Type> yielded = op.types;
  yielded.insert(yielded.begin(), condition);
  GRAFT_RETURN_IF_ERROR(
      CheckCross(body.types(body.results), yielded, "the region's results"));
  for (const Type& joined : results.subspan(op.carried)) {
    if (joined.rank() == 0) return InvalidArgument("a piece has no axis 0");
  }
  return op.types;
}

template <class T>
absl::StatusOr<std::vector<Type>> InferOp(const T& op, OperandTypes operands,
                                          std::span<const Region> regions) {
  if constexpr (std::is_same_v<T, Branch>) {
    return InferBranch(op, operands, regions);
  } else if constexpr (std::is_same_v<T, Fused>) {
    return InferFused(operands, regions);
  } else if constexpr (std::is_same_v<T, If>) {
    return InferIf(op, operands, regions);
  } else if constexpr (std::is_same_v<T, Loop>) {
    return InferLoop(op, operands, regions);
  } else if constexpr (std::is_same_v<T, Attention>) {
    if (!regions.empty()) return InvalidArgument("takes no arms");
    return op.InferResults(operands);
  } else {
    if (!regions.empty()) return InvalidArgument("takes no arms");
    if (T::kArity != kVariadic && std::ssize(operands) != T::kArity) {
      return InvalidArgument("takes {} operands, not {}", T::kArity,
                             operands.size());
    }
    GRAFT_ASSIGN_OR_RETURN(auto result, op.Infer(operands));
    return std::vector<Type>{std::move(result)};
  }
}

absl::Status CheckType(const Type& type) {
  if (type.rank() > kMaxRank)
    return InvalidArgument("rank {} is above the limit of {}", type.rank(),
                           kMaxRank);
  // Strides skip empty axes, so those must not hide an overflow.
  Dim bytes = SizeOf(type.dtype);
  for (const Dim& extent : type.shape) {
    if (extent.is_constant() && extent.offset() < 0)
      return InvalidArgument("{} has a negative extent", type.ToString());
    if (extent != 0 && extent.terms().empty()) bytes = bytes * extent;
  }
  return bytes.valid() ? absl::OkStatus()
                       : InvalidArgument("{} is too large", type.ToString());
}

template <class T>
void VisitDims(T& value, const std::function<void(Dim&)>& visit) {
  if constexpr (std::is_same_v<T, Dim>) {
    visit(value);
  } else if constexpr (std::is_same_v<T, Type>) {
    VisitDims(value.shape, visit);
  } else if constexpr (std::is_same_v<T, Shape> ||
                       std::is_same_v<T, std::vector<Type>>) {
    for (auto& item : value) VisitDims(item, visit);
  } else {
    ForEachAttribute<T>(
        [&](auto attribute) { VisitDims(value.*attribute.member, visit); });
  }
}

bool IsAlwaysLive(const Node& node) {
  const auto* opaque = node.As<Opaque>();
  return node.Is<Parameter>() || node.IsControl() ||
         (opaque != nullptr && !opaque->reason.empty());
}

// The names that are taken, each with its last suffix.
using NameUses = absl::flat_hash_map<std::string, int>;

std::vector<std::string> NamesBeside(const Region& region, NameUses& uses) {
  // Of the nodes that share a name, the one that users refer to keeps it:
  // inputs bind by name, and pins name attention or a product.
  const auto rank = [](const Node& node) {
    if (node.Is<Parameter>()) return 0;
    if (node.Is<Softmax>() || (node.HasDecomposition() && !node.IsWeights()))
      return 1;
    return node.Is<MatMul>() ? 2 : 3;
  };
  std::vector<std::string> names(region.nodes.size());
  for (const int turn : {0, 1, 2, 3}) {
    for (size_t id = 0; id < names.size(); ++id) {
      const Node& node = region.nodes[id];
      if (rank(node) == turn && !node.name.empty() &&
          uses.emplace(node.name, 0).second)
        names[id] = node.name;
    }
  }
  for (size_t id = 0; id < names.size(); ++id) {
    if (!names[id].empty()) continue;
    const Node& node = region.nodes[id];
    const std::string base =
        node.name.empty() ? std::string(OpName(node.op)) : node.name;
    names[id] = base;
    while (!uses.emplace(names[id], 0).second)
      names[id] = fmt::format("{}.{}", base, ++uses[base]);
  }
  return names;
}

}  // namespace

const Node& Region::node(Value value) const { return nodes[value.node]; }

const Type& Region::type(Value value) const {
  return nodes[value.node].types[value.index];
}

std::vector<Type> Region::types(std::span<const Value> values) const {
  std::vector<Type> result;
  result.reserve(values.size());
  for (const Value value : values) result.push_back(type(value));
  return result;
}

const Node& Region::BehindLayout(Value value) const {
  while (node(value).IsLayout()) value = node(value).operands[0];
  return node(value);
}

std::vector<Value> Region::parameters() const {
  std::vector<Value> result;
  for (int id = 0; id < std::ssize(nodes); ++id) {
    if (nodes[id].Is<Parameter>()) result.push_back({id});
  }
  return result;
}

std::vector<Value> Region::ResultsOf(int node) const {
  std::vector<Value> values(nodes[node].types.size());
  for (int i = 0; i < std::ssize(values); ++i) values[i] = {node, i};
  return values;
}

bool Node::HasDecomposition() const {
  return std::visit([](const auto& held) { return FastOp<decltype(held)>; },
                    op);
}

bool Node::IsAttention() const {
  return std::visit([](const auto& held) { return requires { held.kernel; }; },
                    op);
}

std::string Node::ToString() const {
  if (name.empty()) return std::string(OpName(op));
  return fmt::format("%{} = {}", QuoteIfNeeded(name), OpName(op));
}

Value Graph::FindParameter(std::string_view name) const {
  for (int id = 0; id < std::ssize(body.nodes); ++id) {
    if (body.nodes[id].Is<Parameter>() && body.nodes[id].name == name)
      return {id};
  }
  return {};
}

Value Graph::FindResult(std::string_view name) const {
  const auto found = std::find(result_names.begin(), result_names.end(), name);
  return found == result_names.end()
             ? Value{}
             : body.results[found - result_names.begin()];
}

std::string_view OpName(const Op& op) {
  if (const auto* elementwise = std::get_if<Elementwise>(&op))
    return Name(elementwise->fn);
  return std::visit([](const auto& held) { return held.kName; }, op);
}

std::string RegionName(const Op& op, size_t index) {
  if (std::holds_alternative<If>(op)) return index == 0 ? "then" : "else";
  if (std::holds_alternative<Fused>(op) || std::holds_alternative<Loop>(op))
    return "region";
  return fmt::format("arm {}", index);
}

absl::StatusOr<std::vector<Type>> InferTypes(const Op& op,
                                             OperandTypes operands,
                                             std::span<const Region> regions) {
  GRAFT_ASSIGN_OR_RETURN(
      std::vector<Type> types,
      std::visit(
          [&](const auto& held) { return InferOp(held, operands, regions); },
          op));
  if (types.empty()) return InvalidArgument("has no results");
  for (const Type& type : types) GRAFT_RETURN_IF_ERROR(CheckType(type));
  return types;
}

void ForEachDim(Op& op, const std::function<void(Dim&)>& visit) {
  std::visit([&](auto& held) { VisitDims(held, visit); }, op);
}

std::set<std::string> SymbolsOf(const Node& node) {
  std::set<std::string> names;
  Op op = node.op;
  ForEachDim(op, [&](const Dim& dim) { names.merge(dim.Symbols()); });
  for (const Type& type : node.types) {
    for (const Dim& extent : type.shape) names.merge(extent.Symbols());
  }
  for (const Region& region : node.regions) {
    for (const Node& inner : region.nodes) names.merge(SymbolsOf(inner));
  }
  return names;
}

std::vector<std::vector<int>> FindUsers(const Region& region) {
  std::vector<std::vector<int>> users(region.nodes.size());
  for (int id = 0; id < std::ssize(region.nodes); ++id) {
    for (const Value operand : region.nodes[id].operands)
      users[operand.node].push_back(id);
  }
  for (const Value result : region.results)
    users[result.node].push_back(kReturned);
  return users;
}

std::vector<std::string> DistinctNames(const Region& region) {
  NameUses uses;
  return NamesBeside(region, uses);
}

Graph WithDistinctNames(Graph graph) {
  NameUses uses;
  for (Region* scope : ScopesOf(graph.body)) {
    std::vector<std::string> names = NamesBeside(*scope, uses);
    for (size_t id = 0; id < names.size(); ++id)
      scope->nodes[id].name = std::move(names[id]);
  }
  return graph;
}

std::vector<Region*> ScopesOf(Region& body) {
  std::vector<Region*> scopes = {&body};
  for (size_t i = 0; i < scopes.size(); ++i) {
    for (Node& node : scopes[i]->nodes) {
      if (!node.IsControl()) continue;
      for (Region& region : node.regions) scopes.push_back(&region);
    }
  }
  return scopes;
}

bool IsStraight(const Region& region) {
  return std::ranges::none_of(region.nodes, &Node::IsControl);
}

Graph AsGraph(Region region, SymbolRanges symbols) {
  Graph graph{std::move(region), {}, std::move(symbols)};
  for (size_t i = 0; i < graph.body.results.size(); ++i)
    graph.result_names.push_back(std::to_string(i));
  const std::vector<std::string> names = DistinctNames(graph.body);
  for (const Value parameter : graph.body.parameters())
    graph.body.nodes[parameter.node].name = names[parameter.node];
  return graph;
}

Region RemoveDeadNodes(Region region) {
  std::vector<bool> live(region.nodes.size());
  for (const Value result : region.results) live[result.node] = true;
  for (size_t id = region.nodes.size(); id-- > 0;) {
    if (IsAlwaysLive(region.nodes[id])) live[id] = true;
    if (!live[id]) continue;
    for (const Value operand : region.nodes[id].operands)
      live[operand.node] = true;
  }
  Region kept;
  std::vector<int> new_id(region.nodes.size());
  for (size_t id = 0; id < region.nodes.size(); ++id) {
    if (!live[id]) continue;
    new_id[id] = static_cast<int>(kept.nodes.size());
    Node& node = kept.nodes.emplace_back(std::move(region.nodes[id]));
    for (Value& operand : node.operands) operand.node = new_id[operand.node];
  }
  for (const Value result : region.results)
    kept.results.push_back({new_id[result.node], result.index});
  return kept;
}

}  // namespace graft

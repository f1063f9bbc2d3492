#include "graft/passes/recognition/index_map.h"

#include <algorithm>

namespace graft {

bool Contains(const Factors& factors, Factor factor) {
  return std::find(factors.begin(), factors.end(), factor) != factors.end();
}

IndexMap Unbroadcast(const IndexMap& map, const Shape& shape) {
  IndexMap result(map.end() - std::ssize(shape), map.end());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) result[axis].clear();
  }
  return result;
}

Factors FactorTable::NewAxis(const Dim& extent) {
  if (extent == 1) return {};
  entries_.push_back({extent, {}});
  return {static_cast<Factor>(entries_.size() - 1)};
}

IndexMap FactorTable::NewMap(const Shape& shape) {
  IndexMap map;
  for (const Dim& extent : shape) map.push_back(NewAxis(extent));
  return map;
}

Factors FactorTable::Leaves(const Factors& factors) const {
  Factors leaves;
  Factors pending(factors.rbegin(), factors.rend());
  while (!pending.empty()) {
    const Factor factor = pending.back();
    pending.pop_back();
    const Factors& parts = entries_[factor].parts;
    if (parts.empty()) leaves.push_back(factor);
    pending.insert(pending.end(), parts.rbegin(), parts.rend());
  }
  return leaves;
}

Factors FactorTable::Leaves(const IndexMap& map) const {
  Factors all;
  for (const Factors& axis : map)
    all.insert(all.end(), axis.begin(), axis.end());
  return Leaves(all);
}

Dim FactorTable::Extent(const Factors& factors) const {
  Dim extent = 1;
  for (const Factor factor : factors) extent = extent * entries_[factor].extent;
  return extent;
}

std::optional<IndexMap> FactorTable::Regroup(const IndexMap& map,
                                             const Shape& shape) {
  Factors digits = Leaves(map);
  auto next = digits.begin();
  IndexMap result;
  for (Dim wanted : shape) {
    Factors& axis = result.emplace_back();
    while (wanted != 1) {
      if (next == digits.end()) return std::nullopt;
      const Dim extent = entries_[*next].extent;
      if (const std::optional<Dim> rest = DivideExactly(wanted, extent);
          rest && *rest != 0) {
        axis.push_back(*next++);
        wanted = *rest;
      } else if (const std::optional<Dim> minor = DivideExactly(extent, wanted);
                 minor && *minor != 0) {
        const Factors parts = {NewAxis(wanted)[0], NewAxis(*minor)[0]};
        entries_[*next].parts = parts;
        axis.push_back(parts[0]);
        *next = parts[1];
        wanted = 1;
      } else {
        return std::nullopt;
      }
    }
  }
  return next == digits.end() ? std::optional(result) : std::nullopt;
}

std::optional<IndexMap> FactorTable::ToOperand(const Node& node,
                                               const IndexMap& result,
                                               const Shape& operand) {
  if (node.Is<Reshape>()) return Regroup(result, operand);
  if (const auto* transpose = node.As<Transpose>()) {
    IndexMap map(result.size());
    for (size_t axis = 0; axis < map.size(); ++axis)
      map[transpose->order[axis]] = result[axis];
    return map;
  }
  if (node.Is<Elementwise>() || node.Is<Cast>() || node.Is<Broadcast>())
    return Unbroadcast(result, operand);
  return std::nullopt;
}

std::optional<IndexMap> FactorTable::ToResult(const Node& node,
                                              const IndexMap& operand) {
  if (const auto* transpose = node.As<Transpose>()) {
    IndexMap map;
    for (const int64_t axis : transpose->order) map.push_back(operand[axis]);
    return map;
  }
  // What keeps the number of elements keeps their order, too.
  if (node.Is<Reshape>() || node.Is<Elementwise>() || node.Is<Cast>() ||
      node.Is<Broadcast>()) {
    return Regroup(operand, node.types[0].shape);
  }
  return std::nullopt;
}

Value FactorTable::Arrange(Builder& builder, Value value, const IndexMap& from,
                           const IndexMap& to) const {
  const Factors have = Leaves(from);
  Shape split;
  for (const Factor factor : have) split.push_back(Extent({factor}));
  std::vector<int64_t> order;
  Shape thin;
  Shape full;
  for (const Factor factor : Leaves(to)) {
    const auto found = std::find(have.begin(), have.end(), factor);
    if (found != have.end()) order.push_back(found - have.begin());
    full.push_back(Extent({factor}));
    thin.push_back(found != have.end() ? full.back() : 1);
  }
  if (order.size() != have.size() ||
      !std::is_sorted(order.begin(), order.end())) {
    value = builder.Add(Transpose{order}, {builder.ReshapeTo(value, split)});
  }
  if (thin != full)
    value = builder.Add(Broadcast{full}, {builder.ReshapeTo(value, thin)});
  Shape merged;
  for (const Factors& axis : to) merged.push_back(Extent(axis));
  return builder.ReshapeTo(value, merged);
}

}  // namespace graft

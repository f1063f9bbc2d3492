// ONNX's If: folded, selected from, or the IR's `if`.
#include <algorithm>

#include "graft/frontends/onnx/control_ops.h"
#include "graft/ir/size_checks.h"

namespace graft::onnx {
namespace {

// A size far from those that exports single out.
constexpr int64_t kOrdinarySize = 1009;

const char* BranchName(bool taken) {
  return taken ? "then_branch" : "else_branch";
}

struct WrittenBranch : WrittenRegion {
  ItemLengths lengths;

  std::vector<int> Ranks() const {
    std::vector<int> ranks;
    ranks.reserve(region.results.size());
    for (const Value result : region.results)
      ranks.push_back(region.type(result).rank());
    return ranks;
  }
};

absl::StatusOr<WrittenBranch> WriteBranch(NodeContext& c, bool taken,
                                          Subgraphs& subgraphs) {
  ItemLengths lengths;
  GRAFT_ASSIGN_OR_RETURN(WrittenRegion written,
                         WriteRegion(c, [&](RegionWriter& region) -> Values {
                           GRAFT_ASSIGN_OR_RETURN(
                               const Items items,
                               subgraphs.Add(BranchName(taken), &region, {}));
                           lengths.clear();
                           return Flatten(items, lengths);
                         }));
  c.solver().NoteInner(written.solver);
  return WrittenBranch{std::move(written), std::move(lengths)};
}

// Whether running it in vain costs little, and cannot fail.
bool IsHarmless(const Region& region, const SymbolRanges& ranges) {
  SizeChecks checks(ranges);
  for (const Node& node : region.nodes) {
    if (node.IsControl() || node.HasDecomposition() || node.Is<MatMul>() ||
        node.Is<Gather>() || node.Is<Scatter>() || node.Is<Opaque>())
      return false;
    checks.CheckNode(region, node);
  }
  return checks.checks().empty();
}

// Long-context models pick a rotary table by the length so far. With both
// tables in one constant, that is a slice, and no step copies either.
std::optional<Value> ChooseTable(NodeContext& c, Value condition, Value then,
                                 Value other) {
  const auto* first = c.builder().region().node(then).As<Constant>();
  const auto* second = c.builder().region().node(other).As<Constant>();
  const std::optional<Dim> holds = c.AsSize(condition);
  if (first == nullptr || second == nullptr || !holds) return std::nullopt;
  const Tensor& a = first->value;
  const Tensor& b = second->value;
  if (a.dtype() != b.dtype() || a.shape().empty() || b.shape().empty() ||
      !std::equal(a.shape().begin() + 1, a.shape().end(), b.shape().begin() + 1,
                  b.shape().end()) ||
      a.size() == 0 || b.size() == 0)
    return std::nullopt;
  const Dim rows = a.shape()[0];
  const Dim other_rows = b.shape()[0];
  Extents shape = a.shape();
  shape[0] += b.shape()[0];
  Tensor both(a.dtype(), shape);
  char* bytes = static_cast<char*>(both.mutable_data());
  b.bytes().copy(bytes + a.bytes().copy(bytes, a.byte_size()), b.byte_size());
  return c.Part(c.builder().Add(Constant{both}), 0, rows - *holds * rows,
                other_rows + *holds * (rows - other_rows));
}

// Both branches, and a choice for each result. That keeps the graph straight.
std::optional<std::vector<Value>> Select(NodeContext& c, Value condition,
                                         const WrittenRegion& then,
                                         const WrittenRegion& otherwise) {
  Builder& b = c.builder();
  if (!IsHarmless(then.region, c.solver().ranges()) ||
      !IsHarmless(otherwise.region, c.solver().ranges()))
    return std::nullopt;
  std::vector<Value> results = b.Inline(then.region, then.captured);
  const std::vector<Value> others =
      b.Inline(otherwise.region, otherwise.captured);
  b.set_default_name(c.name());
  for (size_t i = 0; i < results.size() && b.status().ok(); ++i) {
    if (const std::optional<Value> table =
            ChooseTable(c, condition, results[i], others[i])) {
      results[i] = *table;
    } else if (c.type(results[i]) == c.type(others[i])) {
      results[i] = b.Apply(Fn::kSelect, {condition, results[i], others[i]});
    } else {
      return std::nullopt;
    }
  }
  return results;
}

// One branch alone. Inputs that would take the other are refused.
absl::StatusOr<Items> Presume(NodeContext& c, Value condition, bool taken,
                              Subgraphs& subgraphs) {
  Builder& b = c.builder();
  const std::optional<Dim> size = c.AsSize(condition);
  if (!size || !c.solver().AssumeHolds(*size, taken))
    b.Add(Measure{taken ? 1 : 0}, {b.CastTo(condition, DType::kI64)});
  return subgraphs.Add(BranchName(taken), nullptr, {});
}

absl::StatusOr<Items> PresumeBySize(NodeContext& c, Value condition,
                                    Subgraphs& subgraphs) {
  const std::optional<Dim> size = c.AsSize(condition);
  if (!size) {
    return Unimplemented(
        "the branches' results differ in rank or length, so the condition must "
        "follow from sizes");
  }
  const int64_t value = subgraphs.PresumeUnitSizes() ? 1 : kOrdinarySize;
  SymbolValues sizes;
  for (const std::string& name : size->Symbols()) sizes[name] = value;
  return Presume(c, condition, size->Evaluate(sizes) != 0, subgraphs);
}

}  // namespace

absl::StatusOr<Items> IfOp(NodeContext& c, const Items&, Subgraphs& subgraphs) {
  if (c.dtype(c.input(0)) != DType::kBool)
    return InvalidArgument("the condition must be a bool");
  const Value condition = c.builder().ReshapeTo(c.input(0), {});
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const std::optional<Dim> size = c.AsSize(condition);
  if (size && size->is_constant())
    return subgraphs.Add(BranchName(*size != 0), nullptr, {});
  const auto then = WriteBranch(c, true, subgraphs);
  const auto otherwise = WriteBranch(c, false, subgraphs);
  // Exporters leave branches that are only valid for shapes that never come.
  if (size && then.ok() != otherwise.ok() &&
      absl::IsInvalidArgument((then.ok() ? otherwise : then).status()))
    return Presume(c, condition, then.ok(), subgraphs);
  GRAFT_RETURN_IF_ERROR(then.status());
  GRAFT_RETURN_IF_ERROR(otherwise.status());
  if (then->lengths != otherwise->lengths ||
      then->Ranks() != otherwise->Ranks())
    return PresumeBySize(c, condition, subgraphs);
  std::optional<std::vector<Value>> results =
      Select(c, condition, *then, *otherwise);
  if (!results) {
    GRAFT_ASSIGN_OR_RETURN(results, AddIf(c, condition, *then, *otherwise));
  }
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  return Unflatten(*results, then->lengths);
}

}  // namespace graft::onnx

#include "graft/passes/decode_flash.h"

#include <algorithm>
#include <set>

#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"
#include "graft/passes/gate/selection.h"

namespace graft {
namespace {

absl::Status CheckValue(const Region& region, Value value,
                        std::string_view role) {
  if (value.valid() && value.node < std::ssize(region.nodes) &&
      value.index >= 0 && value.index < std::ssize(region.node(value).types)) {
    return absl::OkStatus();
  }
  return InvalidArgument("{} is not a value of the graph", role);
}

// The nodes that lie on a path from the query, key or value to the output.
absl::StatusOr<std::vector<int>> NodesBetween(const Region& region,
                                              const DecodeFlashSpec& spec) {
  const std::array<Value, 3> sources = {spec.query, spec.key, spec.value};
  const int first = std::min({spec.query.node, spec.key.node, spec.value.node});
  std::set<int> ancestors = {spec.output.node};
  std::set<Value> reached;
  for (auto id = ancestors.rbegin(); id != ancestors.rend(); ++id) {
    for (const Value operand : region.nodes[*id].operands) {
      if (std::find(sources.begin(), sources.end(), operand) != sources.end()) {
        reached.insert(operand);
      } else if (operand.node > first) {
        ancestors.insert(operand.node);
      }
    }
  }
  if (reached != std::set(sources.begin(), sources.end())) {
    return InvalidArgument(
        "the output does not depend on each of query, key and value");
  }
  std::set<int> between;
  for (const int id : ancestors) {
    const std::vector<Value>& operands = region.nodes[id].operands;
    if (std::any_of(operands.begin(), operands.end(), [&](Value v) {
          return reached.contains(v) || between.contains(v.node);
        })) {
      between.insert(id);
    }
  }
  return std::vector(between.begin(), between.end());
}

absl::StatusOr<Site> SiteOf(const Region& region,
                            const std::vector<std::vector<int>>& users,
                            const DecodeFlashSpec& spec) {
  Attention op{.scale = spec.scale,
               .softcap = spec.softcap,
               .causal = spec.causal,
               .window = spec.window,
               .empty_row = spec.empty_row};
  std::vector<std::pair<Value, std::string_view>> given = {
      {spec.query, "query"}, {spec.key, "key"}, {spec.value, "value"}};
  for (const auto& [value, input] :
       {std::pair(spec.k_len, AttentionInput::kKeyLength),
        {spec.alibi_slopes, AttentionInput::kAlibi}}) {
    if (!value.valid()) continue;
    op.inputs.push_back(input);
    given.emplace_back(value, Name(input));
  }
  ArmBuilder arm(region);
  std::vector<Value> operands;
  for (const auto& [value, role] : given) {
    GRAFT_RETURN_IF_ERROR(CheckValue(region, value, role));
    operands.push_back(arm.Capture(value));
  }
  GRAFT_RETURN_IF_ERROR(CheckValue(region, spec.output, "output"));
  const Node& root = region.node(spec.output);
  const Value result = arm.Add(op, operands, root.name);
  GRAFT_RETURN_IF_ERROR(arm.status());
  if (root.Is<Branch>())
    return InvalidArgument("{} has its arms already", root.ToString());
  if (root.types != std::vector{arm.type(result)}) {
    return InvalidArgument("the output is {}, but attention yields {}",
                           region.type(spec.output).ToString(),
                           arm.type(result).ToString());
  }
  GRAFT_ASSIGN_OR_RETURN(std::vector<int> nodes, NodesBetween(region, spec));
  return MakeSite(region, users, {spec.output}, std::move(nodes), arm,
                  {result});
}

FuseOptions OptionsFor(const FlashArmCapability& capability) {
  return {.backend = Backend::kCuda,
          .capability = capability,
          .phases = {Phase{kDecodePhase, {}}}};
}

}  // namespace

absl::StatusOr<Decision> FlashDecodeAdmissible(
    const Graph& graph, const DecodeFlashSpec& spec,
    const FlashArmCapability& capability) {
  GRAFT_RETURN_IF_ERROR(CheckCapability(capability));
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  GRAFT_ASSIGN_OR_RETURN(
      Site site,
      In("decode flash spec", SiteOf(graph.body, FindUsers(graph.body), spec)));
  const FuseOptions options = OptionsFor(capability);
  return Selector(graph, graph.body, options)
      .Consider("", std::move(site))
      .phases[0]
      .decision;
}

absl::StatusOr<std::vector<Remark>> OfferDecodeFlashArm(
    Graph& graph, const std::vector<DecodeFlashSpec>& specs,
    const FlashArmCapability& capability, ArmPolicy policy) {
  GRAFT_RETURN_IF_ERROR(CheckCapability(capability));
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  const FuseOptions options = OptionsFor(capability);
  const Graph named = WithDistinctNames(graph);
  const std::vector<std::vector<int>> users = FindUsers(named.body);
  Selector selector(named, named.body, options);
  std::vector<Remark> remarks;
  std::set<int> claimed;
  for (const DecodeFlashSpec& spec : specs) {
    const std::string where =
        fmt::format("decode flash spec {}", remarks.size());
    GRAFT_ASSIGN_OR_RETURN(Site site,
                           In(where, SiteOf(named.body, users, spec)));
    for (const int id : site.interior) {
      if (!claimed.insert(id).second)
        return InvalidArgument("{}: {} is in two regions", where,
                               named.body.nodes[id].ToString());
    }
    remarks.push_back(selector.Consider(named.body.node(spec.output).name,
                                        std::move(site), policy));
  }
  if (selector.emissions().empty()) return remarks;
  GRAFT_ASSIGN_OR_RETURN(graph, In("offer-decode-flash-arm",
                                   EmitBranches(named, selector.emissions())));
  return remarks;
}

}  // namespace graft

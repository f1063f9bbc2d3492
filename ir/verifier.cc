#include "graft/ir/verifier.h"

#include <set>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

absl::Status CheckDefined(const Region& region, std::span<const Value> values,
                          int64_t before) {
  for (const Value value : values) {
    if (value.node < 0 || value.node >= before || value.index < 0 ||
        value.index >= std::ssize(region.node(value).types)) {
      return InvalidArgument(
          "reads result {} of node {}, which is not defined before it",
          value.index, value.node);
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyRegion(const Region& region, int depth, int64_t& node_count);

absl::Status VerifyNode(const Region& region, int id, int depth,
                        int64_t& node_count) {
  const Node& node = region.nodes[id];
  GRAFT_RETURN_IF_ERROR(CheckDefined(region, node.operands, id));
  for (size_t i = 0; i < node.regions.size(); ++i) {
    GRAFT_RETURN_IF_ERROR(
        In(RegionName(node.op, i),
           VerifyRegion(node.regions[i], depth + 1, node_count)));
  }
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<Type> types,
      InferTypes(node.op, region.types(node.operands), node.regions));
  if (types != node.types)
    return InvalidArgument("is typed {}, but yields {}", Join(node.types, ", "),
                           Join(types, ", "));
  return absl::OkStatus();
}

absl::Status VerifyRegion(const Region& region, int depth,
                          int64_t& node_count) {
  if (depth > kMaxNesting)
    return InvalidArgument("arms nest deeper than the limit of {}",
                           kMaxNesting);
  node_count += std::ssize(region.nodes);
  if (node_count > kMaxNodes)
    return InvalidArgument("more nodes than the limit of {}", kMaxNodes);
  for (int id = 0; id < std::ssize(region.nodes); ++id) {
    if (const absl::Status status = VerifyNode(region, id, depth, node_count);
        !status.ok()) {
      return In(region.nodes[id].ToString(), status);
    }
  }
  return In("return",
            CheckDefined(region, region.results, std::ssize(region.nodes)));
}

absl::Status CheckNames(const std::vector<std::string>& names,
                        std::string_view what) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (name.empty()) return InvalidArgument("an {} has no name", what);
    if (!seen.insert(name).second)
      return InvalidArgument("two {}s are named {}", what, Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Verify(const Graph& graph) {
  int64_t node_count = 0;
  GRAFT_RETURN_IF_ERROR(VerifyRegion(graph.body, 0, node_count));
  if (graph.result_names.size() != graph.body.results.size()) {
    return InvalidArgument("{} outputs have {} names",
                           graph.body.results.size(),
                           graph.result_names.size());
  }
  std::vector<std::string> inputs;
  for (const Value parameter : graph.body.parameters())
    inputs.push_back(graph.body.node(parameter).name);
  GRAFT_RETURN_IF_ERROR(CheckNames(inputs, "input"));
  GRAFT_RETURN_IF_ERROR(CheckNames(graph.result_names, "output"));
  for (const auto& [name, range] : graph.symbols) {
    if (range.min > range.max || !Range{}.Contains(range)) {
      return InvalidArgument(
          "symbol {} has the range {}, which is empty or outside {}",
          QuoteIfNeeded(name), range.ToString(), Range{}.ToString());
    }
  }
  return absl::OkStatus();
}

}  // namespace graft

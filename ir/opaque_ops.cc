#include "graft/ir/opaque_ops.h"

#include <map>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

void CountUnsupported(const Region& region,
                      std::map<std::string, UnsupportedOp>& found) {
  for (const Node& node : region.nodes) {
    for (const Region& inner : node.regions) CountUnsupported(inner, found);
    const auto* op = node.As<Opaque>();
    if (op == nullptr || op->reason.empty()) continue;
    UnsupportedOp& entry = found[op->target];
    if (entry.count == 0) entry = {op->target, 0, node.name, op->reason};
    ++entry.count;
  }
}

}  // namespace

std::vector<UnsupportedOp> UnsupportedOps(
    const std::vector<const Graph*>& graphs) {
  std::map<std::string, UnsupportedOp> found;
  for (const Graph* graph : graphs) {
    if (graph != nullptr) CountUnsupported(graph->body, found);
  }
  std::vector<UnsupportedOp> listed;
  listed.reserve(found.size());
  for (auto& [op, entry] : found) listed.push_back(std::move(entry));
  return listed;
}

absl::Status CheckSupported(const std::vector<const Graph*>& graphs) {
  const std::vector<UnsupportedOp> ops = UnsupportedOps(graphs);
  if (ops.empty()) return absl::OkStatus();
  std::string text = Join(ops, ", ", [](const UnsupportedOp& entry) {
    return fmt::format("{} ({})", QuoteIfNeeded(entry.op), entry.count);
  });
  for (const UnsupportedOp& entry : ops) {
    if (entry.reason.starts_with(kUnknownOp)) continue;
    text += fmt::format("; node {} ({}): {}", Quote(entry.node),
                        QuoteIfNeeded(entry.op), entry.reason);
  }
  return Unimplemented("unsupported ops: {}", text);
}

}  // namespace graft

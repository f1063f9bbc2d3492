#include <absl/container/flat_hash_map.h>

#include "graft/ir/attribute_printer.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/text.h"

namespace graft {
namespace {

constexpr int64_t kMaxInlineElements = 64;

class Printer {
 public:
  explicit Printer(const WeightStore& store) : store_(store) {}

  std::string PrintGraph(const Graph& graph) {
    for (const auto& [name, range] : graph.symbols) {
      text_ += fmt::format("symbol {} in [{}, {}]\n", QuoteIfNeeded(name),
                           range.min, range.max);
    }
    text_ += "graph";
    PrintRegion(graph.body, graph.result_names, "");
    std::string head = fmt::format("gir {}\n", kTextVersion);
    if (!weights_.empty()) head += "weights " + Quote(store_(weights_)) + "\n";
    return head + text_ + "\n";
  }

 private:
  std::string Reference(const Tensor& tensor) {
    if (!store_ || tensor.size() <= kMaxInlineElements) return "";
    const auto [entry, added] = weight_names_.try_emplace(
        std::pair(tensor.data(), tensor.type().ToString()),
        fmt::format("w{}", weight_names_.size()));
    if (added) weights_[entry->second] = tensor;
    return "@" + entry->second;
  }

  void PrintRegion(const Region& region,
                   const std::vector<std::string>& result_names,
                   const std::string& indent) {
    std::vector<std::string> names = DistinctNames(region);
    for (std::string& name : names) name = "%" + QuoteIfNeeded(name);
    const auto use = [&](Value value) {
      return names[value.node] +
             (value.index == 0 ? "" : fmt::format("#{}", value.index));
    };
    const auto declare = [&](Value value) {
      return use(value) + ": " + region.type(value).ToString();
    };
    text_ += "(" +
             Join(region.parameters(), ",\n" + indent + "      ", declare) +
             ") {\n";
    const std::string inner = indent + "  ";
    for (size_t id = 0; id < names.size(); ++id) {
      const Node& node = region.nodes[id];
      if (node.Is<Parameter>()) continue;
      text_ += fmt::format("{}{} = {}({})", inner, names[id], OpName(node.op),
                           Join(node.operands, ", ", use));
      const std::string attributes = PrintAttributes(
          node.op, [&](const Tensor& tensor) { return Reference(tensor); });
      if (!attributes.empty()) text_ += " " + attributes;
      if (!node.Is<Constant>()) text_ += " : " + Join(node.types, ", ");
      for (size_t arm = 0; arm < node.regions.size(); ++arm) {
        text_ += "\n" + inner + RegionName(node.op, arm) + " ";
        PrintRegion(node.regions[arm], {}, inner);
      }
      text_ += "\n";
    }
    text_ += inner + "return";
    for (size_t i = 0; i < region.results.size(); ++i) {
      text_ += (i == 0 ? " " : ", ") + use(region.results[i]);
      if (i < result_names.size())
        text_ += " as " + QuoteIfNeeded(result_names[i]);
    }
    text_ += "\n" + indent + "}";
  }

  const WeightStore& store_;
  TensorMap weights_;
  absl::flat_hash_map<std::pair<const void*, std::string>, std::string>
      weight_names_;
  std::string text_;
};

}  // namespace

std::string Print(const Graph& graph, const WeightStore& store) {
  return Printer(store).PrintGraph(graph);
}

}  // namespace graft

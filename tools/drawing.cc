#include "graft/tools/drawing.h"

#include <absl/strings/str_replace.h>

#include "graft/ir/attribute_printer.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/stages.h"
#include "graft/tools/output.h"

namespace graft::tools {
namespace {

constexpr size_t kLongestLine = 80;

// One quoted DOT string that shows these lines as they are.
std::string Label(const std::vector<std::string>& lines) {
  std::vector<std::string> shown;
  for (std::string line : lines) {
    if (line.empty()) continue;
    if (line.size() > kLongestLine) {
      line.resize(kLongestLine);
      line += "...";
    }
    shown.push_back(
        absl::StrReplaceAll(AsUtf8(Printable(line)),
                            {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}}));
  }
  return "\"" + Join(shown, "\\n") + "\"";
}

std::string Attributes(const Node& node) {
  return PrintAttributes(node.op, [](const Tensor& tensor) {
    return tensor.size() > 4 ? "..." : "";
  });
}

class Drawing {
 public:
  std::string Of(const Graph& graph) {
    text_ = "digraph model {\nnode [shape=box, style=rounded, fontsize=10];\n";
    std::vector<std::string> inputs;
    for (const Value input : graph.body.parameters())
      inputs.push_back(
          AddEnd(graph.body.node(input).name, graph.body.type(input)));
    const std::vector<std::string> results = AddRegion(graph.body, inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      Connect(results[i], AddEnd(graph.result_names[i],
                                 graph.body.type(graph.body.results[i])));
    }
    // An edge inside a cluster would pull both of its ends into it.
    return text_ + edges_ + "}\n";
  }

 private:
  // Returns the node's identifier. Names from the model appear in labels alone.
  std::string AddNode(const std::vector<std::string>& lines,
                      std::string_view style) {
    std::string id = fmt::format("n{}", count_++);
    text_ += fmt::format("{} [label={}{}];\n", id, Label(lines), style);
    return id;
  }

  std::string AddEnd(const std::string& name, const Type& type) {
    return AddNode({name, type.ToString()}, ", shape=ellipse, style=solid");
  }

  void Connect(const std::string& from, const std::string& to) {
    edges_ += fmt::format("{} -> {};\n", from, to);
  }

  void OpenBox(const std::string& title, std::string_view style) {
    text_ += fmt::format("subgraph cluster_{} {{\nlabel={};\n{};\n", count_++,
                         Label({title}), style);
  }

  void OpenArm(const Branch& branch, int arm) {
    std::vector<std::string> uses;
    for (const ArmChoice& choice : branch.choices) {
      if (choice.arm != arm) continue;
      uses.push_back(arm == 0 || choice.kernel.empty()
                         ? choice.phase
                         : choice.phase + " by " + choice.kernel);
    }
    std::string title =
        arm == 0 ? "arm 0" : fmt::format("arm 1 ({})", Name(branch.backend));
    if (!uses.empty()) title += ": " + Join(uses, ", ");
    const bool selected = !uses.empty() || (arm == 0 && branch.choices.empty());
    OpenBox(title, selected ? "style=bold" : "style=dashed");
  }

  std::string AddWithRegions(const Node& node,
                             const std::vector<std::string>& operands) {
    OpenBox(node.name, "style=rounded");
    std::string join =
        AddNode({std::string(OpName(node.op)), Join(node.types, ", ")}, "");
    const int steering = node.IsControl() ? SteeringOperands(node) : 0;
    for (int i = 0; i < steering; ++i) Connect(operands[i], join);
    for (int arm = 0; arm < std::ssize(node.regions); ++arm) {
      node.Is<Branch>() ? OpenArm(*node.As<Branch>(), arm)
                        : OpenBox(RegionName(node.op, arm), "style=solid");
      for (const std::string& result :
           AddRegion(node.regions[arm],
                     {operands.begin() + steering, operands.end()}))
        Connect(result, join);
      text_ += "}\n";
    }
    text_ += "}\n";
    return join;
  }

  // Takes and returns identifiers: of the parameters, and of the results.
  std::vector<std::string> AddRegion(
      const Region& region, const std::vector<std::string>& arguments) {
    std::vector<std::string> ids;
    const auto look_up = [&](const std::vector<Value>& values) {
      std::vector<std::string> found;
      found.reserve(values.size());
      for (const Value value : values) found.push_back(ids[value.node]);
      return found;
    };
    auto argument = arguments.begin();
    for (const Node& node : region.nodes) {
      const std::vector<std::string> operands = look_up(node.operands);
      if (node.Is<Parameter>()) {
        ids.push_back(*argument++);
      } else if (!node.regions.empty() && !node.Is<Fused>()) {
        ids.push_back(AddWithRegions(node, operands));
      } else {
        ids.push_back(AddNode({std::string(OpName(node.op)), node.name,
                               Attributes(node), Join(node.types, ", ")},
                              node.HasDecomposition()
                                  ? ", style=\"rounded,filled\", fillcolor=gold"
                              : node.Is<Constant>()
                                  ? ", color=gray, fontcolor=gray40"
                                  : ""));
        for (const std::string& operand : operands)
          Connect(operand, ids.back());
      }
    }
    return look_up(region.results);
  }

  std::string text_;
  std::string edges_;
  int count_ = 0;
};

}  // namespace

std::string Draw(const Graph& graph) { return Drawing().Of(graph); }

}  // namespace graft::tools

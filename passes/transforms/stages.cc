#include "graft/passes/stages.h"

#include <algorithm>
#include <map>
#include <set>

#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

constexpr int kUnneeded = std::numeric_limits<int>::max();

// Whether a stage that needs the node's result makes its own.
bool IsRepeated(const Node& node) {
  return node.Is<Constant>() || node.Is<Size>() || node.Is<Iota>() ||
         node.Is<Measure>() || node.IsLayout();
}

// The sizes whose lone symbols a control op may give their values.
std::vector<Dim> SizesMet(const Node& control) {
  if (const auto* measure = control.As<Measure>()) return {measure->size};
  std::vector<Dim> sizes;
  for (const Type& type : control.types)
    sizes.insert(sizes.end(), type.shape.begin(), type.shape.end());
  return sizes;
}

class Splitter {
 public:
  Splitter(const Region& region, const SymbolRanges& symbols)
      : region_(region),
        symbols_(symbols),
        stage_of_(region.nodes.size(), kUnneeded) {}

  absl::StatusOr<std::vector<Stage>> Run() {
    PlaceControls();
    PlaceWork();
    // From the last, since each says what it needs of those before it.
    for (int stage = Last(); stage >= 0; --stage)
      GRAFT_RETURN_IF_ERROR(Fill(stage));
    return std::move(stages_);
  }

 private:
  int Last() const { return static_cast<int>(stages_.size()) - 1; }

  // Each as early as its operands and symbols allow.
  void PlaceControls() {
    std::vector<int> ready(region_.nodes.size());
    std::map<std::string, int> symbol_ready;
    for (int id = 0; id < std::ssize(region_.nodes); ++id) {
      const Node& node = region_.nodes[id];
      for (const Value operand : node.operands)
        ready[id] = std::max(ready[id], ready[operand.node]);
      const std::set<std::string> used = SymbolsOf(node);
      for (const std::string& name : used) {
        if (const auto found = symbol_ready.find(name);
            found != symbol_ready.end())
          ready[id] = std::max(ready[id], found->second);
      }
      if (node.IsControl()) {
        stages_.resize(std::max<size_t>(stages_.size(), ready[id] + 2));
        stages_[ready[id]++].controls.push_back(id);
        for (const Dim& size : SizesMet(node)) {
          if (size.AsSymbol())
            symbol_ready.emplace(*size.AsSymbol(), ready[id]);
        }
      }
      for (const std::string& name : used) symbol_ready.emplace(name, 0);
    }
  }

  // The operands that a control op reads from the device.
  std::vector<Value> DeviceOperands(const Node& control) const {
    std::vector<Value> operands;
    for (int i = 0; i < std::ssize(control.operands); ++i) {
      const Value operand = control.operands[i];
      if (i >= SteeringOperands(control) || !KnownToHost(region_, operand))
        operands.push_back(operand);
    }
    return operands;
  }

  // Each as late as its readers allow.
  void PlaceWork() {
    const auto need = [&](std::span<const Value> values, int stage) {
      for (const Value value : values)
        stage_of_[value.node] = std::min(stage_of_[value.node], stage);
    };
    need(region_.results, Last());
    for (int stage = 0; stage < Last(); ++stage) {
      for (const int id : stages_[stage].controls)
        need(DeviceOperands(region_.nodes[id]), stage);
    }
    for (size_t id = region_.nodes.size(); id-- > 0;) {
      if (!region_.nodes[id].IsControl())
        need(region_.nodes[id].operands, stage_of_[id]);
    }
    stages_.back().outputs = region_.results;
    for (int stage = 0; stage < Last(); ++stage) {
      for (const int id : stages_[stage].controls) {
        for (const Value operand : DeviceOperands(region_.nodes[id]))
          Keep(operand);
      }
    }
  }

  bool IsGiven(const Node& node) const {
    return node.Is<Parameter>() || node.Is<If>() || node.Is<Loop>();
  }

  // Has the value's stage leave it in memory.
  void Keep(Value value) {
    if (!IsGiven(region_.node(value)) && kept_.insert(value).second)
      stages_[stage_of_[value.node]].outputs.push_back(value);
  }

  // The nodes of a stage, in order. Notes its inputs.
  std::set<int> Gather(int index) {
    std::set<int> members;
    std::set<Value> inputs;
    for (std::vector<Value> pending = stages_[index].outputs;
         !pending.empty();) {
      const Value value = pending.back();
      pending.pop_back();
      const Node& node = region_.node(value);
      if (IsGiven(node) ||
          (!IsRepeated(node) && stage_of_[value.node] != index)) {
        inputs.insert(value);
        Keep(value);
      } else if (members.insert(value.node).second && !node.Is<Measure>()) {
        pending.insert(pending.end(), node.operands.begin(),
                       node.operands.end());
      }
    }
    stages_[index].inputs.assign(inputs.begin(), inputs.end());
    return members;
  }

  absl::Status Fill(int index) {
    const std::set<int> members = Gather(index);
    Stage& stage = stages_[index];
    Builder b;
    std::map<Value, Value> copies;
    for (const Value input : stage.inputs)
      copies[input] = b.Input(region_.node(input).name, region_.type(input));
    for (const int id : members) {
      Node node = region_.nodes[id];
      if (const auto* measure = node.As<Measure>())
        node = {Size{measure->size}, {}, node.name};
      for (Value& operand : node.operands) operand = copies[operand];
      for (const Value copy : b.AddNode(std::move(node)))
        copies[{id, copy.index}] = copy;
    }
    std::vector<Value> results = stage.outputs;
    for (Value& result : results) result = copies[result];
    GRAFT_ASSIGN_OR_RETURN(Region body, b.FinishRegion(std::move(results)));
    stage.graph = AsGraph(std::move(body), symbols_);
    return absl::OkStatus();
  }

  const Region& region_;
  const SymbolRanges& symbols_;
  std::vector<Stage> stages_;
  std::vector<int> stage_of_;  // By node: the first stage that needs it.
  std::set<Value> kept_;
};

}  // namespace

absl::StatusOr<std::vector<Stage>> SplitIntoStages(const Graph& graph) {
  if (!IsStraight(graph.body)) return Splitter(graph.body, graph.symbols).Run();
  return std::vector<Stage>{
      {graph, graph.body.parameters(), graph.body.results}};
}

absl::StatusOr<std::vector<Graph>> StraightParts(const Graph& graph) {
  if (IsStraight(graph.body)) return std::vector{graph};
  Region body = graph.body;
  std::vector<Graph> parts;
  for (const Region* scope : ScopesOf(body)) {
    GRAFT_ASSIGN_OR_RETURN(std::vector<Stage> stages,
                           SplitIntoStages(AsGraph(*scope, graph.symbols)));
    for (Stage& stage : stages) {
      if (!stage.outputs.empty()) parts.push_back(std::move(stage.graph));
    }
  }
  return parts;
}

std::optional<Dim> KnownToHost(const Region& region, Value value) {
  const Node& node = region.node(value);
  if (const auto* size = node.As<Size>()) return size->value;
  if (const auto* measure = node.As<Measure>()) return measure->size;
  if (const auto* constant = node.As<Constant>())
    return constant->value.GetInt(0);
  return std::nullopt;
}

int SteeringOperands(const Node& control) {
  return control.Is<Loop>() ? Loop::kFirstCarried : 1;
}

}  // namespace graft

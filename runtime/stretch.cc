#include "graft/runtime/stretch.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/runtime/session.h"

namespace graft {
namespace {

constexpr size_t kMostVersions = 16;

// Empty unless the inputs have the declared ranks and constant extents.
InputShapes ShapesOf(const TensorMap& inputs, const InputShapes& declared) {
  InputShapes shapes;
  for (const auto& [name, shape] : declared) {
    const auto found = inputs.find(name);
    if (found == inputs.end() ||
        !std::ranges::equal(shape, found->second.shape(),
                            [](const Dim& wanted, int64_t given) {
                              return !wanted.is_constant() || wanted == given;
                            }))
      return {};
    shapes[name] = found->second.type().shape;
  }
  return shapes;
}

// `declared` with the axes of 1 as constants, and a further symbol for each
// further value that a name has.
InputShapes Pattern(const InputShapes& given, InputShapes declared) {
  std::map<std::string, std::map<int64_t, std::string>> symbols;
  for (auto& [input, shape] : declared) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const Dim& extent = given.at(input)[axis];
      if (extent == 1) shape[axis] = 1;
      if (shape[axis].is_constant()) continue;
      const std::string name = *shape[axis].AsSymbol();
      std::map<int64_t, std::string>& by_value = symbols[name];
      by_value.try_emplace(
          extent.offset(),
          by_value.empty() ? name : fmt::format("{}.{}", input, axis));
      shape[axis] = Dim::Symbol(by_value[extent.offset()]);
    }
  }
  return declared;
}

// Whether some symbol is 1 on one axis, and has one other value elsewhere.
bool HasStrayOne(const Graph& graph, const TensorMap& inputs) {
  std::map<std::string, std::set<int64_t>> values;
  for (const Value parameter : graph.body.parameters()) {
    const Shape& shape = graph.body.type(parameter).shape;
    const auto found = inputs.find(graph.body.node(parameter).name);
    if (found == inputs.end() || found->second.shape().size() != shape.size())
      return false;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const std::string* name = shape[axis].AsSymbol())
        values[*name].insert(found->second.shape()[axis]);
    }
  }
  return std::ranges::any_of(values, [](const auto& symbol) {
    return symbol.second.size() == 2 && symbol.second.contains(1);
  });
}

void ListJoined(const Region& region,
                std::vector<std::pair<Dim, Dim>>& joined) {
  for (const Node& node : region.nodes) {
    for (const Region& inner : node.regions) ListJoined(inner, joined);
    const auto* measure = node.As<Measure>();
    if (measure == nullptr || measure->size.is_constant()) continue;
    const auto* size = region.node(node.operands[0]).As<Size>();
    if (size != nullptr && !size->value.is_constant())
      joined.emplace_back(measure->size, size->value);
  }
}

}  // namespace

Stretcher::Version::Version(Graph made)
    : graph(std::make_shared<const Graph>(std::move(made))) {
  SizeChecks found(graph->symbols);
  for (const Node& node : graph->body.nodes) {
    // What is within a control op may never run.
    if (!node.IsControl()) found.CheckNode(graph->body, node);
  }
  checks = found.checks();
  ListJoined(graph->body, joined);
}

bool Stretcher::Version::Takes(const TensorMap& inputs) const {
  const absl::StatusOr<SymbolValues> sizes = BindSizes(*graph, inputs);
  const auto holds = [&](const SizeCheck& check) {
    return check.non_negative.Evaluate(*sizes).value_or(0) >= 0;
  };
  const auto stretches = [&](const std::pair<Dim, Dim>& pair) {
    const std::optional<int64_t> a = pair.first.Evaluate(*sizes);
    const std::optional<int64_t> b = pair.second.Evaluate(*sizes);
    return a && b && (a == 1) != (b == 1);
  };
  return sizes.ok() && std::ranges::all_of(checks, holds) &&
         std::ranges::none_of(joined, stretches);
}

Stretcher::Stretcher(Graph model) : model_(std::move(model)) {}

const Stretcher::Version* Stretcher::VersionFor(const InputShapes& shapes) {
  auto found =
      std::ranges::find(others_, shapes, &decltype(others_)::value_type::first);
  if (found == others_.end()) {
    const Origin* origin = Origin::Of(model());
    if (origin == nullptr) return nullptr;
    absl::StatusOr<Graph> graph = origin->import(shapes, origin->tensors);
    if (others_.size() == kMostVersions) others_.pop_back();
    found = others_.emplace(
        others_.end(), shapes,
        graph.ok() ? std::optional(Version(*std::move(graph))) : std::nullopt);
  }
  others_.splice(others_.begin(), others_, found);
  return found->second ? &*found->second : nullptr;
}

absl::StatusOr<std::shared_ptr<const Graph>> Stretcher::For(
    const TensorMap& inputs) {
  if (model_.Takes(inputs)) return model_.graph;
  if (const Origin* origin = model().origin.get()) {
    const InputShapes exact = ShapesOf(inputs, origin->declared);
    if (exact.empty()) return model_.graph;
    for (const InputShapes& shapes :
         {Pattern(exact, origin->declared), exact}) {
      const Version* version =
          shapes == origin->declared ? nullptr : VersionFor(shapes);
      if (version != nullptr && version->Takes(inputs)) return version->graph;
    }
  }
  if (Origin::Of(model()) == nullptr) {
    GRAFT_RETURN_IF_ERROR(
        BindOrAdvise(
            model(), inputs,
            "a graph that was saved or edited cannot stretch an axis of 1, so "
            "load the ONNX file, or repeat the input along that axis")
            .status());
  }
  return model_.graph;
}

absl::StatusOr<Graph> Stretched(Graph model, const TensorMap& inputs) {
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<const Graph> graph,
                         Stretcher(std::move(model)).For(inputs));
  return *graph;
}

absl::StatusOr<SymbolValues> BindOrAdvise(const Graph& graph,
                                          const TensorMap& inputs,
                                          std::string_view advice) {
  absl::StatusOr<SymbolValues> sizes = BindSizes(graph, inputs);
  if (sizes.ok() || !HasStrayOne(graph, inputs)) return sizes;
  return InvalidArgument("{}; {}", std::string(sizes.status().message()),
                         advice);
}

}  // namespace graft

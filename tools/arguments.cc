#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "graft/frontends/safetensors.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/convert_precision.h"
#include "graft/tools/commands.h"

namespace graft::tools {
namespace {

// `[NAME=]VALUE`. Names come from models, and may hold an equals sign.
std::pair<std::optional<std::string>, std::string> SplitAssignment(
    const std::string& text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string::npos) return {std::nullopt, text};
  return {text.substr(0, equals), text.substr(equals + 1)};
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> ParseIntegers(const std::string& text) {
  std::vector<int64_t> numbers;
  const std::vector<std::string> words =
      absl::StrSplit(text, absl::ByAnyChar(",; \t\r\n[]()"), absl::SkipEmpty());
  for (const std::string& word : words) {
    if (!absl::SimpleAtoi(word, &numbers.emplace_back()))
      return InvalidArgument("{} is not a whole number", Quote(word));
  }
  return numbers;
}

absl::StatusOr<VerifyOptions> ParseRequest(const Arguments& arguments) {
  VerifyOptions options;
  ArmRequest& request = options.arm;
  for (const std::string& text : arguments.arms) {
    const auto [sites, name] = SplitAssignment(text);
    const std::optional<ArmPolicy> policy = EnumFromName<ArmPolicy>(name);
    if (!policy) {
      return InvalidArgument("--arm: {} is not one of {}", Quote(name),
                             Join(EnumNames(ArmPolicy{}), ", "));
    }
    if (sites) request.pins.push_back({*sites, policy});
    if (!sites) request.policy = *policy;
  }
  for (const std::string& text : arguments.kernels) {
    const auto [sites, name] = SplitAssignment(text);
    if (sites) request.pins.push_back({*sites, std::nullopt, name});
    if (!sites) request.kernel = name;
  }
  for (const std::string& text : arguments.sizes) {
    const auto [name, value] = SplitAssignment(text);
    if (!name || !absl::SimpleAtoi(value, &options.sizes[*name]))
      return InvalidArgument("--size: {} is not of the form NAME=N",
                             Quote(text));
  }
  return options;
}

Fusions ChosenFusions(const Arguments& arguments) {
  Fusions fusions = AllFusions();
  for (const std::string& name : arguments.fusions_off)
    std::erase_if(fusions, [&](Fusion fusion) {
      return name == "all" || name == Name(fusion);
    });
  return fusions;
}

absl::StatusOr<Graph> WithPrecision(Graph graph, const Arguments& arguments) {
  const std::optional<DType> dtype = EnumFromName<DType>(arguments.dtype);
  if (!dtype) return graph;
  return ConvertPrecision(graph, *dtype);
}

absl::StatusOr<std::optional<TensorMap>> ReadInputs(const Arguments& arguments,
                                                    const Graph& model,
                                                    const Graph& converted) {
  if (!arguments.inputs) return std::nullopt;
  GRAFT_ASSIGN_OR_RETURN(TensorMap inputs, ReadSafetensors(*arguments.inputs));
  for (auto& [name, tensor] : inputs) {
    const Value declared = model.FindParameter(name);
    if (declared.valid() && tensor.dtype() == model.body.type(declared).dtype) {
      tensor =
          tensor.Cast(converted.body.type(converted.FindParameter(name)).dtype);
    }
  }
  return inputs;
}

}  // namespace graft::tools

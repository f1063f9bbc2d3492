#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "graft/frontends/generative_model.h"
#include "graft/frontends/open_files.h"
#include "graft/frontends/quantise_weights.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/text.h"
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

// Inputs have the types of `model`, and get those that --dtype gave to
// `converted`.
absl::Status ConvertInputs(TensorMap& inputs, const Graph& model,
                           const Graph& converted) {
  for (auto& [name, tensor] : inputs) {
    const Value declared = model.FindParameter(name);
    if (!declared.valid() || tensor.dtype() != model.body.type(declared).dtype)
      continue;
    const DType dtype =
        converted.body.type(converted.FindParameter(name)).dtype;
    if (dtype == DType::kF16 && dtype != tensor.dtype() &&
        std::isinf(RoundTo(dtype, tensor.LargestFinite()))) {
      return OutOfRange(
          "input {} holds {:g}, which overflows f16; use bf16, or the model's "
          "own types",
          Quote(name), tensor.LargestFinite());
    }
    tensor = tensor.Cast(dtype);
  }
  return absl::OkStatus();
}

// ONNX lets an input stand in for an initializer. Here that is a constant.
absl::Status CheckNoneIsConstant(const TensorMap& inputs, const Graph& model) {
  for (const Node& node : model.body.nodes) {
    const auto given =
        node.Is<Constant>() ? inputs.find(node.name) : inputs.end();
    if (given == inputs.end() || model.FindParameter(node.name).valid() ||
        model.FindResult(node.name).valid() ||
        given->second == node.As<Constant>()->value)
      continue;
    return InvalidArgument(
        "input {} differs from the model's constant of that name, which it "
        "cannot replace",
        Quote(node.name));
  }
  return absl::OkStatus();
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

absl::StatusOr<std::optional<uint64_t>> ParseSeed(const Arguments& arguments) {
  if (!arguments.seed) return std::nullopt;
  if (uint64_t seed = 0; absl::SimpleAtoi(*arguments.seed, &seed)) return seed;
  return InvalidArgument("--seed: {} is not a whole number from 0 to {}",
                         Quote(*arguments.seed), UINT64_MAX);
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

PassObserver Dumper(const Arguments& arguments) {
  return [passes = arguments.dump_after](std::string_view pass,
                                         std::string_view phase,
                                         const Graph& graph) {
    if (std::ranges::count(passes, pass) + std::ranges::count(passes, "all") ==
        0)
      return;
    fmt::print(stderr, "// After {}{}{}\n{}", pass,
               phase.empty() ? "" : ", in the phase ", phase,
               Print(graph, [](const TensorMap&) { return "not written"; }));
  };
}

absl::StatusOr<Graph> WithPrecision(Graph graph, const Arguments& arguments) {
  if (arguments.weights) {
    GRAFT_ASSIGN_OR_RETURN(graph, QuantiseWeights(graph, *arguments.weights));
  }
  return Pipeline{.precision = EnumFromName<DType>(arguments.dtype),
                  .observer = Dumper(arguments)}
      .Convert(std::move(graph));
}

absl::StatusOr<ChosenModel> OpenChosenModel(const Arguments& arguments,
                                            const StandIn& stand_in) {
  ChosenModel chosen;
  GRAFT_ASSIGN_OR_RETURN(const std::filesystem::path file,
                         SoleGraphOf(arguments.model));
  GRAFT_ASSIGN_OR_RETURN(
      const Graph model,
      arguments.graph.empty()
          ? OpenModel(file, chosen.files, stand_in)
          : OpenCheckpoint(arguments.model, arguments.graph, chosen.files));
  chosen.declared_results = model.body.types(model.body.results);
  GRAFT_ASSIGN_OR_RETURN(chosen.graph, WithPrecision(model, arguments));
  if (!arguments.inputs) return chosen;
  GRAFT_ASSIGN_OR_RETURN(chosen.inputs,
                         OpenSafetensors(*arguments.inputs, chosen.files));
  for (const auto& [name, tensor] : *chosen.inputs) tensor.data();
  GRAFT_RETURN_IF_ERROR(CheckNoneIsConstant(*chosen.inputs, model));
  GRAFT_RETURN_IF_ERROR(ConvertInputs(*chosen.inputs, model, chosen.graph));
  return chosen;
}

absl::StatusOr<ChosenModel> ReadChosenModel(const Arguments& arguments,
                                            const StandIn& stand_in) {
  GRAFT_ASSIGN_OR_RETURN(ChosenModel chosen,
                         OpenChosenModel(arguments, stand_in));
  GRAFT_RETURN_IF_ERROR(ReadWeights(chosen.graph, chosen.files));
  return chosen;
}

absl::Status CheckOutput(const Arguments& arguments, const InputFiles& files) {
  GRAFT_RETURN_IF_ERROR(files.CheckSpared(arguments.output));
  if (arguments.json && WritesToStdout(arguments)) {
    return InvalidArgument(
        "cannot write {}: with --json, stdout holds only JSON",
        arguments.output);
  }
  return CheckWritable(arguments.output);
}

bool WritesToStdout(const Arguments& arguments) {
  struct stat output = {};
  struct stat standard = {};
  return stat(arguments.output.c_str(), &output) == 0 &&
         fstat(fileno(stdout), &standard) == 0 &&
         output.st_dev == standard.st_dev && output.st_ino == standard.st_ino &&
         !S_ISCHR(output.st_mode);
}

}  // namespace graft::tools

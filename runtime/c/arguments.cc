#include "graft/runtime/c/arguments.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "graft/frontends/open_files.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/c/tensors.h"
#include "graft/runtime/optimise.h"

namespace graft::c {
namespace {

// A larger size is a field that was never set, and must not be read that far.
constexpr size_t kMostStructBytes = 4096;

absl::StatusOr<SymbolRanges> ReadBounds(const graft_options& given) {
  SymbolRanges bounds;
  if (given.bound_count == 0) return bounds;
  GRAFT_RETURN_IF_ERROR(NotNull({{"options.bounds", given.bounds}}));
  for (const graft_bound& bound : std::span(given.bounds, given.bound_count)) {
    GRAFT_RETURN_IF_ERROR(NotNull({{"a bound's symbol", bound.symbol}}));
    if (bound.min < 0 || bound.min > bound.max || bound.max > kMaxSymbolValue) {
      return InvalidArgument(
          "the bounds [{}, {}] of {} are no range in [0, {}]", bound.min,
          bound.max, Quote(bound.symbol), kMaxSymbolValue);
    }
    bounds[bound.symbol] = {bound.min, bound.max};
  }
  return bounds;
}

absl::StatusOr<ArmPolicy> ReadPolicy(const char* field, const char* arm) {
  if (const auto policy = EnumFromName<ArmPolicy>(arm)) return *policy;
  return InvalidArgument("{} {} is not one of {}", field, Quote(arm),
                         Join(EnumNames(ArmPolicy{}), ", "));
}

absl::StatusOr<ArmRequest> ReadRequest(const graft_options& given) {
  ArmRequest request(ArmPolicy::kAuto, TextOr(given.kernel));
  if (given.arm != nullptr) {
    GRAFT_ASSIGN_OR_RETURN(request.policy,
                           ReadPolicy("options.arm", given.arm));
  }
  if (given.pin_count == 0) return request;
  GRAFT_RETURN_IF_ERROR(NotNull({{"options.pins", given.pins}}));
  for (const graft_pin& pin : std::span(given.pins, given.pin_count)) {
    GRAFT_RETURN_IF_ERROR(NotNull({{"a pin's sites", pin.sites}}));
    SitePin& read = request.pins.emplace_back(SitePin{pin.sites});
    if (pin.kernel != nullptr) read.kernel = pin.kernel;
    if (pin.arm == nullptr) continue;
    GRAFT_ASSIGN_OR_RETURN(read.policy, ReadPolicy("a pin's arm", pin.arm));
  }
  return request;
}

}  // namespace

graft_model* NewModel(Graph graph) {
  std::vector<std::string> names;
  for (const Value parameter : graph.body.parameters())
    names.push_back(graph.body.node(parameter).name);
  return new graft_model{std::move(graph), std::move(names)};
}

absl::Status ReadOpenWeights(const graft_model& model) {
  return model.files != nullptr ? ReadWeights(model.graph, *model.files)
                                : absl::OkStatus();
}

char* NewString(const std::string& text) {
  return std::strcpy(new char[text.size() + 1], text.c_str());
}

absl::Status NotNull(
    std::initializer_list<std::pair<const char*, const void*>> pointers) {
  for (const auto& [name, pointer] : pointers) {
    if (pointer == nullptr) return InvalidArgument("{} is null", name);
  }
  return absl::OkStatus();
}

absl::Status CopySized(const char* name, const void* from, void* to,
                       size_t first_bytes, size_t known_bytes) {
  const size_t size = *static_cast<const size_t*>(from);
  if (size < first_bytes || size > kMostStructBytes)
    return InvalidArgument("{}.size is {}; set it to the struct's sizeof", name,
                           size);
  const std::string_view bytes(static_cast<const char*>(from), size);
  if (bytes.find_first_not_of('\0', known_bytes) != std::string_view::npos) {
    return Unimplemented(
        "{} sets a field after the {} bytes that Graft {} knows", name,
        known_bytes, graft_version());
  }
  std::memcpy(to, from, std::min(size, known_bytes));
  return absl::OkStatus();
}

absl::StatusOr<Options> ReadOptions(const graft_options* given) {
  GRAFT_ASSIGN_OR_RETURN(const graft_options known,
                         ReadSized("options", given));
  if (known.capacity < 0 || known.capacity > kMaxSymbolValue)
    return InvalidArgument("options.capacity {} is not in [0, {}]",
                           known.capacity, kMaxSymbolValue);
  Options options{TextOr(known.device, "auto")};
  GRAFT_ASSIGN_OR_RETURN(options.arm, ReadRequest(known));
  if (known.capacity > 0) options.capacity = known.capacity;
  if (known.prompt_chunk != 0) options.prompt_chunk = known.prompt_chunk;
  options.no_copies = known.no_copies != 0;
  if (known.seed != nullptr) options.seed = *known.seed;
  if (known.devices != nullptr) options.devices = known.devices;
  if (known.split_keys != 0) options.split_keys = known.split_keys > 0;
  if (known.batch != 0) options.batch = known.batch;
  GRAFT_ASSIGN_OR_RETURN(options.bounds, ReadBounds(known));
  return options;
}

absl::Status ForEachInput(
    const Graph& graph, const char* const* names, const DLTensor* tensors,
    size_t count,
    absl::FunctionRef<absl::Status(const Node& parameter, const DLTensor&)>
        read) {
  std::set<Value> given;
  for (size_t i = 0; i < count; ++i) {
    GRAFT_RETURN_IF_ERROR(
        NotNull({{"input_names", names}, {"inputs", tensors}}));
    GRAFT_RETURN_IF_ERROR(NotNull({{"an input's name", names[i]}}));
    const auto where = [&] { return "input " + Quote(names[i]); };
    const Value parameter = graph.FindParameter(names[i]);
    if (!parameter.valid())
      return InvalidArgument("the model has no {}", where());
    if (!given.insert(parameter).second)
      return InvalidArgument("{} is given twice", where());
    if (const absl::Status status =
            read(graph.body.node(parameter), tensors[i]);
        !status.ok())
      return In(where(), status);
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorMap> ReadInputs(const Graph& graph,
                                     const char* const* names,
                                     const DLTensor* tensors, size_t count) {
  TensorMap inputs;
  GRAFT_RETURN_IF_ERROR(ForEachInput(
      graph, names, tensors, count,
      [&](const Node& parameter, const DLTensor& tensor) -> absl::Status {
        GRAFT_ASSIGN_OR_RETURN(inputs[parameter.name], HostTensorOf(tensor));
        return absl::OkStatus();
      }));
  return inputs;
}

absl::StatusOr<Options> ReadRunOptions(const graft_options* given) {
  GRAFT_ASSIGN_OR_RETURN(Options options, ReadOptions(given));
  if (options.devices && options.device != "auto")
    return InvalidArgument("options has both device and devices");
  if (!AsksToMeasure(options.arm)) return options;
  return InvalidArgument(
      "options.arm is measured: give that to graft_model_optimise, and run the "
      "result with auto");
}

}  // namespace graft::c

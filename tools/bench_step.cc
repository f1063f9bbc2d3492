// `graft bench step`.
#include "graft/bench/suites.h"
#include "graft/frontends/open_files.h"
#include "graft/ir/support/status.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"
#include "graft/tools/random_weights.h"

namespace graft::tools {
namespace {

void PrintProfile(const bench::StepResult& result) {
  std::vector<Row> rows = {{"kernel", "launches", "us each", "us in all",
                            "MB each", "of the limit"}};
  for (const auto& [name, launches, bytes, time] : result.kernels) {
    const auto count = static_cast<double>(launches);
    const double read = static_cast<double>(bytes) / result.bytes_per_us;
    rows.push_back(
        {name, std::to_string(launches), fmt::format("{:.1f}", time / count),
         fmt::format("{:.1f}", time),
         fmt::format("{:.2f}", static_cast<double>(bytes) / 1e6 / count),
         time > 0 ? fmt::format("{:.0f}%", 100 * read / time) : "-"});
  }
  fmt::print("\n");
  PrintTable(rows);
  fmt::print(
      "\nA kernel's time is what it adds to those before it. One that reads "
      "its weights\n"
      "while they run can be above 100%.\n");
}

}  // namespace

absl::Status BenchStep(const DeviceInfo& gpu, const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const VerifyOptions request, ParseRequest(arguments));
  GRAFT_ASSIGN_OR_RETURN(ChosenModel model,
                         OpenChosenModel(arguments, StandInFor(arguments)));
  if (arguments.ranks > 1) {
    GRAFT_ASSIGN_OR_RETURN(Sharding sharding,
                           Shard(model.graph, {arguments.ranks, {0}, true}));
    model.graph = std::move(sharding.graphs[0]);
  }
  if (arguments.random_weights) RepeatPackedWeights(model.graph);
  GRAFT_RETURN_IF_ERROR(ReadWeights(model.graph, model.files));
  GRAFT_ASSIGN_OR_RETURN(
      const bench::StepResult result,
      In(arguments.model,
         bench::MeasureStep(gpu.ordinal, model.graph,
                            {{.arm = request.arm,
                              .capacity = arguments.capacity.value_or(1),
                              .prompt_chunk = arguments.prompt_chunk.value_or(
                                  DecoderOptions().prompt_chunk),
                              .batch = arguments.batch,
                              .fusions = ChosenFusions(arguments)},
                             arguments.context,
                             arguments.profile,
                             arguments.ranks,
                             !arguments.unchecked})));
  const double read = static_cast<double>(result.bytes) / result.bytes_per_us;
  int64_t launches = 0;
  Json kernels = Json::array();
  for (const bench::KernelProfile& kernel : result.kernels) {
    launches += kernel.launches;
    kernels.push_back({{"kernel", kernel.name},
                       {"launches", kernel.launches},
                       {"bytes", kernel.bytes},
                       {"us", arguments.profile ? Json(kernel.time) : Json()}});
  }
  if (arguments.json) {
    PrintJson({{"device", gpu.name},
               {"batch", arguments.batch},
               {"ranks", arguments.ranks},
               {"context", result.context},
               {"bytes", result.bytes},
               {"read_us", read},
               {"graft_us", result.time},
               {"launches", launches},
               {"prompt_tokens", result.prompt_tokens},
               {"prompt_us", result.prompt_time},
               {"checked_tokens", result.checked_tokens},
               {"kernels", kernels}});
    return absl::OkStatus();
  }
  fmt::print(
      "A decode step on {}, batch {}, {} tokens of context\n\n"
      "{:.0f} us in {} launches, {:.0f} tokens/s\n"
      "{:.0f} us to read its {:.0f} MB of weights and cache; the step takes "
      "{:.2f} times that\n"
      "{} of its tokens were checked against the decomposed model\n"
      "{:.1f} ms for the {} tokens before them\n",
      gpu.name, arguments.batch, result.context, result.time, launches,
      1e6 * static_cast<double>(arguments.batch) / result.time, read,
      static_cast<double>(result.bytes) / 1e6, result.time / read,
      result.checked_tokens, result.prompt_time / 1e3, result.prompt_tokens);
  if (arguments.ranks > 1)
    fmt::print("This is one rank of {}, without its collectives.\n",
               arguments.ranks);
  if (arguments.profile) PrintProfile(result);
  return absl::OkStatus();
}

}  // namespace graft::tools

// `graft bench engine`.
#include "graft/bench/engine.h"
#include "graft/ir/support/status.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"
#include "graft/tools/random_weights.h"

namespace graft::tools {
namespace {

Json AsJson(const bench::EngineResult& result) {
  Json requests = Json::array();
  for (const auto& [prompt, answer] : result.requests)
    requests.push_back({prompt, answer});
  return {{"bytes_per_us", result.bytes_per_us},
          {"flops_per_us", result.flops_per_us},
          {"graft_us", result.time},
          {"roofline_us", result.roofline},
          {"steps", result.stats.steps},
          {"preemptions", result.stats.preemptions},
          {"recordings", result.stats.recordings},
          {"step_us", result.step_time},
          {"decoder_step_us", result.decoder_step_time},
          {"prompt_us", result.prompt_time},
          {"prompt_flops", result.prompt_flops},
          {"cached_prompt_us", result.cached_time},
          {"crowd", result.crowd},
          {"crowd_step_us", result.crowd_time},
          {"host_us", result.host_time},
          {"checked_tokens", result.checked_tokens},
          {"requests", requests}};
}

void Print(const bench::EngineResult& result,
           const bench::EngineSettings& settings) {
  double tokens = 0;
  for (const auto& [prompt, answer] : result.requests)
    tokens += static_cast<double>(prompt + answer);
  fmt::print(
      "{:.0f} tokens/s for {} requests, prompts and answers together: {:.2f} s "
      "in {} steps\n"
      "{:.0f}% of the roofline of those steps, at {:.0f} TFLOP/s and {:.2f} "
      "TB/s\n",
      1e6 * tokens / result.time, result.requests.size(), result.time / 1e6,
      result.stats.steps, 100 * result.roofline / result.time,
      result.flops_per_us / 1e6, result.bytes_per_us / 1e6);
  fmt::print("{:.0f} us a step for one request; a decoder takes {:.0f}\n",
             result.step_time, result.decoder_step_time);
  fmt::print(
      "{:.1f} ms for a prompt of {} tokens, {:.0f} TFLOP/s; {:.1f} ms with 90% "
      "cached\n",
      result.prompt_time / 1e3, settings.long_prompt,
      result.prompt_flops / result.prompt_time / 1e6, result.cached_time / 1e3);
  fmt::print(
      "{:.0f} us a step for {} requests, in which the host works {:.0f}\n"
      "{} of their tokens were checked against the decomposed model\n",
      result.crowd_time, result.crowd, result.host_time, result.checked_tokens);
}

}  // namespace

absl::Status BenchEngine(const DeviceInfo& gpu, const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const VerifyOptions request, ParseRequest(arguments));
  GRAFT_ASSIGN_OR_RETURN(const ChosenModel model,
                         ReadChosenModel(arguments, StandInFor(arguments)));
  bench::EngineSettings settings{arguments.engine, arguments.requests,
                                 arguments.context, arguments.long_prompt};
  settings.engine.arm = request.arm;
  settings.engine.fusions = ChosenFusions(arguments);
  GRAFT_ASSIGN_OR_RETURN(
      const bench::EngineResult result,
      In(arguments.model,
         bench::MeasureEngine(gpu.ordinal, model.graph, settings)));
  if (arguments.json) {
    Json report = {{"device", gpu.name}};
    report.update(AsJson(result));
    PrintJson(report);
  } else {
    fmt::print("An engine on {}\n\n", gpu.name);
    Print(result, settings);
  }
  return absl::OkStatus();
}

}  // namespace graft::tools

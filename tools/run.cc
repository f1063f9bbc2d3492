// `graft run` and `graft generate`.
#include <algorithm>
#include <bit>
#include <chrono>

#include "graft/frontends/model_file.h"
#include "graft/frontends/safetensors.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/sample_inputs.h"
#include "graft/runtime/session.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {
namespace {

constexpr int64_t kLeastCapacity = 256;

class Stopwatch {
 public:
  // Milliseconds since the last call, or since the start.
  double Lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double, std::milli>(now -
                                                     std::exchange(start_, now))
        .count();
  }

 private:
  std::chrono::steady_clock::time_point start_ =
      std::chrono::steady_clock::now();
};

// Kernels are compiled for a capacity, so powers of two let runs share them.
int64_t DefaultCapacity(int64_t prompt, int64_t max_new) {
  const int64_t needed =
      std::max(prompt + std::min(max_new, kMaxSymbolValue), kLeastCapacity);
  return std::min(
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(needed))),
      kMaxSymbolValue);
}

// At the sizes of this prompt, and of the step halfway through.
absl::Status MeasureDecoder(const Graph& model,
                            const std::shared_ptr<Device>& device,
                            int64_t prompt, int64_t max_new,
                            ArmRequest& request) {
  const int64_t chunk = std::min(prompt, DecoderOptions().prompt_chunk);
  const std::vector<Phase> phases = DefaultPhases(model);
  for (const auto& [name, shape] :
       {std::pair(kPromptPhase,
                  SampleShape{1, chunk, std::max<int64_t>(prompt - chunk, 1)}),
        {kDecodePhase, {1, 1, prompt + max_new / 2}}}) {
    Phase phase =
        std::string_view(name) == kPromptPhase ? phases.front() : phases.back();
    phase.name = name;
    GRAFT_ASSIGN_OR_RETURN(
        const std::vector<Measurement> times,
        MeasureSites(model, device,
                     {.arm = request,
                      .phases = {phase},
                      .sizes = SampleSizes(model, phase, shape)}));
    request.measurements.insert(request.measurements.end(), times.begin(),
                                times.end());
  }
  return absl::OkStatus();
}

// Arm 0 runs where a named kernel does not, which must not pass unnoticed.
absl::Status CheckNamedKernels(const ArmRequest& request,
                               const std::vector<Remark>& remarks) {
  std::vector<std::string> names;
  names.reserve(remarks.size());
  for (const Remark& remark : remarks) names.push_back(remark.node);
  GRAFT_ASSIGN_OR_RETURN(const std::vector<ArmRequest> requests,
                         RequestsBySite(request, names));
  const auto unnamed = [&](size_t site) {
    return requests[site].kernel.empty() ||
           requests[site].policy == ArmPolicy::kDecomposed;
  };
  std::vector<Refusal> refusals = RefusalsIn(remarks);
  std::erase_if(refusals,
                [&](const Refusal& one) { return unnamed(one.site); });
  if (refusals.empty()) return absl::OkStatus();
  for (size_t site = 0; site < remarks.size(); ++site) {
    for (const PhaseOutcome& outcome : remarks[site].phases) {
      if (unnamed(site) || !outcome.decision.admitted()) continue;
      fmt::print(stderr, "Arm 0 runs where --kernel does not apply:{}",
                 ListRefusals(refusals, false));
      return absl::OkStatus();
    }
  }
  return InvalidArgument("--kernel applies nowhere: at site {} ({}), {}",
                         refusals[0].site, Printable(refusals[0].node),
                         Printable(refusals[0].decision.text));
}

}  // namespace

absl::Status Run(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(VerifyOptions options, ParseRequest(arguments));
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(arguments.device));
  GRAFT_ASSIGN_OR_RETURN(const Graph model, LoadModel(arguments.model));
  GRAFT_ASSIGN_OR_RETURN(const Graph graph, WithPrecision(model, arguments));
  GRAFT_ASSIGN_OR_RETURN(options.inputs, ReadInputs(arguments, model, graph));
  const TensorMap& inputs = *options.inputs;
  if (AsksToMeasure(options.arm)) {
    GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(graph, inputs));
    Phase& exact = options.phases.emplace_back();
    for (const auto& [name, value] : sizes) exact.ranges[name] = {value, value};
    GRAFT_ASSIGN_OR_RETURN(options.arm.measurements,
                           MeasureSites(graph, device, options));
  }
  GRAFT_ASSIGN_OR_RETURN(
      Session session, Session::CreateFor(graph, inputs, device, options.arm));
  GRAFT_RETURN_IF_ERROR(CheckNamedKernels(options.arm, session.remarks()));
  GRAFT_ASSIGN_OR_RETURN(TensorMap outputs, session.Run(inputs));
  Json types = Json::object();
  std::vector<Row> rows;
  for (const std::string& name : model.result_names) {
    Tensor& tensor = outputs[name];
    tensor = tensor.Cast(model.body.type(model.FindResult(name)).dtype);
    types[name] = tensor.type().ToString();
    rows.push_back({Printable(name), tensor.type().ToString()});
  }
  GRAFT_RETURN_IF_ERROR(WriteSafetensors(arguments.output, outputs));
  const std::string where = Describe(*device).ToString();
  if (arguments.json) {
    PrintJson({{"device", where},
               {"sites", session.remarks().size()},
               {"fused_sites", session.fused_sites()},
               {"outputs", types}});
  } else {
    PrintTable(rows);
    fmt::print("\nRan on {}, {} of {} sites fused. Wrote {}.\n", where,
               session.fused_sites(), session.remarks().size(),
               arguments.output);
  }
  return absl::OkStatus();
}

absl::Status Generate(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<int64_t> prompt,
      In("--tokens", ParseIntegers(Join(arguments.tokens, ","))));
  if (prompt.empty()) return InvalidArgument("--tokens: the prompt is empty");
  GRAFT_ASSIGN_OR_RETURN(VerifyOptions options, ParseRequest(arguments));
  Stopwatch stopwatch;
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(arguments.device));
  GRAFT_ASSIGN_OR_RETURN(Graph graph, LoadModel(arguments.model));
  GRAFT_ASSIGN_OR_RETURN(graph, WithPrecision(std::move(graph), arguments));
  const int64_t capacity = arguments.capacity.value_or(
      DefaultCapacity(std::ssize(prompt), arguments.max_new));
  if (AsksToMeasure(options.arm)) {
    GRAFT_RETURN_IF_ERROR(MeasureDecoder(graph, device, std::ssize(prompt),
                                         std::min(arguments.max_new, capacity),
                                         options.arm));
  }
  GRAFT_ASSIGN_OR_RETURN(
      Decoder decoder,
      In(arguments.model,
         Decoder::Create(graph, device, {options.arm, capacity})));
  GRAFT_RETURN_IF_ERROR(CheckNamedKernels(options.arm, decoder.remarks()));
  const double load_ms = stopwatch.Lap();
  GRAFT_RETURN_IF_ERROR(decoder.Feed(prompt));
  const double prompt_ms = stopwatch.Lap();
  GRAFT_ASSIGN_OR_RETURN(const std::vector<int64_t> tokens,
                         decoder.Generate(arguments.max_new));
  const double decode_ms = stopwatch.Lap();
  // The first token comes from the prompt's pass.
  const double rate =
      tokens.size() < 2
          ? 0
          : 1e3 * static_cast<double>(tokens.size() - 1) / decode_ms;
  const DecoderStats stats = decoder.stats();
  const std::string where = Describe(*device).ToString();
  if (arguments.json) {
    PrintJson({{"tokens", tokens},
               {"device", where},
               {"capacity", stats.capacity},
               {"sites", decoder.remarks().size()},
               {"fused_sites", stats.decode_fused_sites},
               {"prompt_fused_sites", stats.prompt_fused_sites},
               {"cuda_graphs", stats.recordings},
               {"load_ms", load_ms},
               {"prompt_ms", prompt_ms},
               {"decode_ms", decode_ms},
               {"tokens_per_second", rate}});
  } else {
    fmt::print("{}\n", Join(tokens, ","));
    std::fflush(stdout);
    fmt::print(stderr,
               "{}: {} of {} sites fused; load {:.0f} ms, prompt {:.1f} ms, "
               "{:.0f} tokens/s\n",
               where, stats.decode_fused_sites, decoder.remarks().size(),
               load_ms, prompt_ms, rate);
  }
  return absl::OkStatus();
}

}  // namespace graft::tools

// `graft run` and `graft generate`.
#include <bit>
#include <chrono>

#include "graft/frontends/model_file.h"
#include "graft/frontends/safetensors.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/session.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"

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

}  // namespace

absl::Status Run(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(arguments.device));
  GRAFT_ASSIGN_OR_RETURN(const Graph model, LoadModel(arguments.model));
  GRAFT_ASSIGN_OR_RETURN(const Graph graph, WithPrecision(model, arguments));
  GRAFT_ASSIGN_OR_RETURN(TensorMap inputs, ReadSafetensors(arguments.inputs));
  // Files keep the model's own types, whatever --dtype made of its cache.
  for (auto& [name, tensor] : inputs) {
    const Value declared = model.FindParameter(name);
    if (declared.valid() && tensor.dtype() == model.body.type(declared).dtype) {
      tensor = tensor.Cast(graph.body.type(graph.FindParameter(name)).dtype);
    }
  }
  GRAFT_ASSIGN_OR_RETURN(
      Session session,
      Session::CreateFor(graph, inputs, device, arguments.policy()));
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
  Stopwatch stopwatch;
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(arguments.device));
  GRAFT_ASSIGN_OR_RETURN(Graph graph, LoadModel(arguments.model));
  GRAFT_ASSIGN_OR_RETURN(graph, WithPrecision(std::move(graph), arguments));
  const int64_t capacity = arguments.capacity.value_or(
      DefaultCapacity(std::ssize(prompt), arguments.max_new));
  GRAFT_ASSIGN_OR_RETURN(
      Decoder decoder,
      In(arguments.model,
         Decoder::Create(graph, device, {arguments.policy(), capacity})));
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

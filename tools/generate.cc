// `graft generate`.
#include <absl/strings/str_split.h>

#include <algorithm>
#include <bit>
#include <chrono>

#include "graft/frontends/safetensors.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/decoder.h"
#include "graft/runtime/state_json.h"
#include "graft/runtime/verify/sample_inputs.h"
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

bool HasEncoder(const GenerativeModel& model) {
  return NeedsEncoder(model.first ? *model.first : model.decoder);
}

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
                            DecoderOptions& options) {
  ArmRequest& request = options.arm;
  const int64_t chunk = std::min(prompt, options.prompt_chunk);
  const std::vector<Phase> phases = DefaultPhases(model);
  for (const auto& [name, shape] :
       {std::pair(kPromptPhase,
                  SampleShape{options.batch, chunk,
                              std::max<int64_t>(prompt - chunk, 1)}),
        {kDecodePhase, {options.batch, 1, prompt + max_new / 2}}}) {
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

absl::StatusOr<std::vector<Tokens>> ParsePrompts(
    const std::vector<std::vector<std::string>>& flags) {
  std::vector<Tokens> prompts;
  for (const std::vector<std::string>& words : flags) {
    const std::vector<std::string> texts =
        absl::StrSplit(Join(words, ","), ';');
    for (const std::string& text : texts) {
      if (text.find_first_of("0123456789", text.find(']')) != std::string::npos)
        return InvalidArgument("give one list; repeat the flag for a batch");
      GRAFT_ASSIGN_OR_RETURN(prompts.emplace_back(), ParseIntegers(text));
      if (prompts.back().empty()) return InvalidArgument("the prompt is empty");
    }
  }
  return prompts;
}

absl::StatusOr<GenerateOptions> ParseOptions(const Arguments& arguments) {
  const bool filters = arguments.top_k || arguments.top_p || arguments.min_p;
  GenerateOptions options{
      .sampling = {arguments.temperature.value_or(filters ? 1 : 0),
                   arguments.top_k.value_or(0), arguments.top_p.value_or(1)}};
  GRAFT_ASSIGN_OR_RETURN(const std::optional<uint64_t> seed,
                         ParseSeed(arguments));
  options.sampling.seed = seed.value_or(0);
  options.sampling.min_p = arguments.min_p;
  options.sampling.repetition_penalty = arguments.repetition_penalty;
  GRAFT_RETURN_IF_ERROR(options.sampling.Check());
  GRAFT_ASSIGN_OR_RETURN(
      options.stop, In("--stop", ParseIntegers(Join(arguments.stop, ","))));
  return options;
}

// What the flags give the model to start from.
struct Given {
  std::vector<Tokens> prompts;  // The decoder's.
  std::vector<Tokens> texts;    // An encoder's input_ids.
  std::optional<TensorMap> inputs;

  int64_t rows() const {
    if (!texts.empty()) return std::ssize(texts);
    for (const auto& [name, tensor] : inputs.value_or(TensorMap())) {
      if (tensor.shape().size() > 1) return tensor.shape()[0];
    }
    return std::max<int64_t>(std::ssize(prompts), 1);
  }
};

// The rows of decoder_input_ids, which a file for `run` has too.
std::vector<Tokens> PromptsIn(const TensorMap& inputs) {
  const auto found = inputs.find(std::string(kDecoderInputIds));
  if (found == inputs.end() || found->second.shape().size() != 2 ||
      found->second.size() == 0)
    return {};
  const Tensor& ids = found->second;
  std::vector<Tokens> prompts(ids.shape()[0]);
  for (int64_t i = 0; i < ids.size(); ++i)
    prompts[i / ids.shape()[1]].push_back(ids.GetInt(i));
  return prompts;
}

// --tokens is the model's input_ids: the encoder's, unless it has --inputs.
absl::StatusOr<Given> ReadGiven(const Arguments& arguments,
                                std::vector<Tokens> tokens, bool has_encoder) {
  Given given;
  GRAFT_ASSIGN_OR_RETURN(
      given.prompts,
      In("--decoder-tokens", ParsePrompts(arguments.decoder_tokens)));
  if (!has_encoder && (arguments.inputs || !given.prompts.empty())) {
    return InvalidArgument("{} has no encoder, so it takes only --tokens",
                           arguments.model);
  }
  if (has_encoder && !arguments.inputs) {
    given.texts = std::move(tokens);
  } else if (!tokens.empty()) {
    if (!given.prompts.empty()) {
      return InvalidArgument(
          "beside --inputs, give --tokens or --decoder-tokens, not both");
    }
    given.prompts = std::move(tokens);
  }
  if (arguments.inputs) {
    GRAFT_ASSIGN_OR_RETURN(given.inputs, ReadSafetensors(*arguments.inputs));
    if (given.prompts.empty()) given.prompts = PromptsIn(*given.inputs);
  }
  if (given.prompts.size() == 1)
    given.prompts.resize(std::max<int64_t>(given.rows(), 1),
                         Tokens(given.prompts[0]));
  return given;
}

absl::StatusOr<Decoder> MakeDecoder(const Arguments& arguments,
                                    const GenerativeModel& model,
                                    const Given& given,
                                    const std::shared_ptr<Device>& device) {
  GRAFT_ASSIGN_OR_RETURN(const VerifyOptions request, ParseRequest(arguments));
  int64_t longest = given.prompts.empty() ? std::ssize(model.config.start) : 0;
  for (const Tokens& prompt : given.prompts)
    longest = std::max(longest, std::ssize(prompt));
  DecoderOptions options{.arm = request.arm,
                         .capacity = arguments.capacity.value_or(
                             DefaultCapacity(longest, arguments.max_new)),
                         .batch = given.rows()};
  options.prompt_chunk = arguments.prompt_chunk.value_or(options.prompt_chunk);
  if (AsksToMeasure(options.arm)) {
    if (model.first || HasEncoder(model)) {
      return Unimplemented(
          "--arm measured takes a model of one graph, without an encoder");
    }
    GRAFT_RETURN_IF_ERROR(
        MeasureDecoder(model.decoder, device, longest,
                       std::min(arguments.max_new, options.capacity), options));
  }
  options.fusions = ChosenFusions(arguments);
  options.observer = Dumper(arguments);
  GRAFT_ASSIGN_OR_RETURN(
      Decoder decoder,
      In(arguments.model, Decoder::Create(model, device, options)));
  if (given.inputs) {
    GRAFT_RETURN_IF_ERROR(decoder.Encode(*given.inputs));
  } else if (!given.texts.empty()) {
    GRAFT_RETURN_IF_ERROR(decoder.EncodeEach(given.texts));
  }
  GRAFT_RETURN_IF_ERROR(CheckNamedKernels(options.arm, decoder.remarks()));
  return decoder;
}

struct Loaded {
  Decoder decoder;  // Its encoder has run.
  std::vector<Tokens> prompts;
  GenerationConfig config;
};

absl::StatusOr<Loaded> Load(const Arguments& arguments,
                            std::vector<Tokens> tokens,
                            const std::shared_ptr<Device>& device) {
  const auto open =
      PlaceOf(*device).ranks > 1 ? OpenGenerativeModel : LoadGenerativeModel;
  const auto convert = [&](Graph graph) {
    return WithPrecision(std::move(graph), arguments);
  };
  GRAFT_ASSIGN_OR_RETURN(const GenerativeModel model,
                         open(arguments.model, convert, arguments.graph));
  GRAFT_ASSIGN_OR_RETURN(
      const Given given,
      ReadGiven(arguments, std::move(tokens), HasEncoder(model)));
  GRAFT_ASSIGN_OR_RETURN(Decoder decoder,
                         MakeDecoder(arguments, model, given, device));
  return Loaded{std::move(decoder), given.prompts, model.config};
}

// A line for each sequence. That of a lone sequence grows token by token.
absl::StatusOr<std::vector<Tokens>> GenerateAndPrint(Decoder& decoder,
                                                     int64_t count,
                                                     GenerateOptions options) {
  bool begun = false;
  if (decoder.sequences().size() == 1) {
    options.on_token = [&](int64_t, int64_t token) {
      return std::fputs(
                 fmt::format("{}{}", std::exchange(begun, true) ? "," : "",
                             token)
                     .c_str(),
                 stdout) >= 0 &&
             std::fflush(stdout) == 0;
    };
  }
  absl::StatusOr<std::vector<Tokens>> added = decoder.Generate(count, options);
  if (begun) {
    std::fputc('\n', stdout);
  } else if (added.ok()) {
    for (const Tokens& tokens : *added) fmt::print("{}\n", Join(tokens, ","));
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    return Unavailable("cannot write to stdout");
  return added;
}

struct Timings {
  double load_ms = 0;
  double prompt_ms = 0;
  double decode_ms = 0;

  // The first token of each sequence comes from the prompt's pass.
  double Rate(const std::vector<Tokens>& added) const {
    double count = 0;
    for (const Tokens& tokens : added)
      count += std::max(static_cast<double>(tokens.size()) - 1, 0.0);
    return count == 0 ? 0 : 1e3 * count / decode_ms;
  }
};

Json Report(const Decoder& decoder, const std::vector<Tokens>& added,
            const GenerateOptions& options, const std::string& where,
            const Timings& timings) {
  Json sequences = Json::array();
  for (const Tokens& tokens : added) {
    Tokens prompt = decoder.sequences()[sequences.size()];
    prompt.resize(prompt.size() - tokens.size());
    const bool stopped =
        !tokens.empty() && std::ranges::count(options.stop, tokens.back()) > 0;
    sequences.push_back(
        {{"tokens", tokens}, {"stopped", stopped}, {"prompt", prompt}});
  }
  Json precautions = Json::array();
  for (const Precaution& each : decoder.precautions())
    precautions.push_back({{"kind", Name(each.kind)}, {"text", each.text}});
  const DecoderStats stats = decoder.stats();
  return {
      {"tokens", added[0]},
      {"sequences", sequences},
      {"sampling",
       {{"temperature", options.sampling.temperature},
        {"top_k", options.sampling.top_k},
        {"top_p", options.sampling.top_p},
        {"min_p", options.sampling.min_p.value_or(0)},
        {"repetition_penalty", options.sampling.repetition_penalty.value_or(1)},
        {"seed", options.sampling.seed}}},
      {"device", where},
      {"capacity", stats.capacity},
      {"state", StateAsJson(decoder.state())},
      {"sites", decoder.remarks().size()},
      {"fused_sites", stats.decode_fused_sites},
      {"prompt_fused_sites", stats.prompt_fused_sites},
      {"encoder_sites", decoder.encoder_remarks().size()},
      {"encoder_fused_sites", stats.encoder_fused_sites},
      {"precautions", precautions},
      {"ran_apart", stats.ran_apart},
      {"cuda_graphs", stats.recordings},
      {"allocations", stats.allocations},
      {"kernel_loads", stats.kernel_loads},
      {"load_ms", timings.load_ms},
      {"prompt_ms", timings.prompt_ms},
      {"decode_ms", timings.decode_ms},
      {"tokens_per_second", timings.Rate(added)}};
}

void PrintSummary(const Decoder& decoder, const std::vector<Tokens>& added,
                  const std::string& where, const Timings& timings) {
  for (const Precaution& precaution : decoder.precautions())
    fmt::print(stderr, "note: {}\n", precaution.text);
  const DecoderStats stats = decoder.stats();
  fmt::print(stderr,
             "{}: {} of {} sites fused; load {:.0f} ms, prompt {:.1f} ms, "
             "{:.0f} tokens/s\n",
             where, stats.decode_fused_sites + stats.encoder_fused_sites,
             decoder.remarks().size() + decoder.encoder_remarks().size(),
             timings.load_ms, timings.prompt_ms, timings.Rate(added));
}

}  // namespace

absl::Status Generate(const Arguments& arguments) {
  if (arguments.tokens.empty() && !arguments.inputs)
    return InvalidArgument("--tokens is required, or --inputs for an encoder");
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Tokens> tokens,
                         In("--tokens", ParsePrompts(arguments.tokens)));
  GRAFT_ASSIGN_OR_RETURN(GenerateOptions options, ParseOptions(arguments));
  Stopwatch stopwatch;
  Timings timings;
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         ChosenDevice(arguments));
  GRAFT_ASSIGN_OR_RETURN(Loaded loaded, Load(arguments, tokens, device));
  Decoder& decoder = loaded.decoder;
  timings.load_ms = stopwatch.Lap();
  // Without a prompt, that of the generation config is fed.
  GRAFT_RETURN_IF_ERROR(loaded.prompts.empty()
                            ? decoder.Generate(0).status()
                            : decoder.FeedEach(loaded.prompts));
  timings.prompt_ms = stopwatch.Lap();
  if (PlaceOf(*device).rank > 0)
    return decoder.Generate(arguments.max_new, options).status();
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<Tokens> added,
      arguments.json ? decoder.Generate(arguments.max_new, options)
                     : GenerateAndPrint(decoder, arguments.max_new, options));
  timings.decode_ms = stopwatch.Lap();
  const std::string where = NameOf(*device);
  if (arguments.json) {
    PrintJson(
        Report(decoder, added, options.Under(loaded.config), where, timings));
  } else {
    PrintSummary(decoder, added, where, timings);
  }
  return absl::OkStatus();
}

}  // namespace graft::tools

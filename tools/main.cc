// The `graft` command: its flags and exit codes.
#include <CLI/CLI.hpp>

#include "graft/ir/support/status.h"
#include "graft/passes/decoder/pack_tokens.h"
#include "graft/tools/commands.h"
#include "graft/tools/progress_line.h"

namespace graft::tools {
namespace {

constexpr int kFailedCheck = 1;
constexpr int kBadInput = 2;

using Command = std::function<absl::Status(const Arguments&)>;

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "graft " GRAFT_VERSION);
    app_.require_subcommand(0, 1);
    AddSplitKeys(AddDevices(
        AddTarget(AddModel(Add(
            "explain", "Show each attention site, and what was decided for it",
            Explain))),
        "Show the split among these, as 0,1 or an assumed 8xsm_90"));
    CLI::App* opt = AddTarget(AddModel(
        Add("opt", "Write the optimised graph, with both arms", Optimise)));
    opt->add_option("-o,--output", a_.output,
                    "The .gir file to write, an .onnx file to give Attention "
                    "ops, or a .dot file to draw the graph in")
        ->required();

    CLI::App* run =
        AddDump(AddRanks(AddModel(Add("run", "Run a model once", Run))));
    run->add_option("--inputs", a_.inputs,
                    "A safetensors file with the model's inputs, by name")
        ->required();
    run->add_option("--outputs", a_.output, "The safetensors file to write")
        ->required();
    run->add_option("--seed", a_.seed,
                    "For random ops (default: another each time)")
        ->type_name("UINT");

    AddGenerate();

    CLI::App* verify = AddReport(AddDevice(AddModel(
        Add("verify", "Check each site's arms against fp64, and time them",
            VerifyArms))));
    AddSamples(verify, "check");
    verify->get_option("--arm")->description(
        "SITES=decomposed leaves those sites out; SITES=fused takes them in");

    AddFromPython("chat", "Talk with a Hugging Face model");
    AddFromPython("serve", "Serve a model over OpenAI's HTTP interface");
    AddCache();

    Add("devices", "List GPUs, libraries and kernels, and why any is missing",
        Devices);

    CLI::App* bench = AddDevice(
        Add("bench", "Time kernels beside the memory limit and cuDNN", Bench));
    bench->add_option("suite", a_.suite, "Which of the GPU's kernels to time")
        ->check(CLI::IsMember(
            {"decode", "caches", "prefill", "backward", "linear"}));
    bench
        ->add_option("--shape", a_.shapes,
                     "batch,heads,kv_heads,d,keys[,queries] in place of the "
                     "usual shapes; may repeat")
        ->allow_extra_args(false);
    bench->add_option("--dtype", a_.dtype, "Element type (default: bf16)")
        ->check(CLI::IsMember({"f16", "bf16", "f32"}));
    AddBenchStep(bench);
    AddBenchEngine(bench);
    AddBenchCpu(bench);
  }

  int Main(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      return Fail(kBadInput, fmt::format("{} (see --help)", error.what()));
    }
    if (command_ == nullptr) {
      fmt::print(stderr, "{}", app_.help());
      return kBadInput;
    }
    const ProgressListener listener(ProgressLine());
    const absl::Status status = command_(a_);
    if (!status.ok())
      return Fail(absl::IsDataLoss(status) ? kFailedCheck : kBadInput,
                  Message(status));
    return std::fflush(stdout) == 0 ? 0
                                    : Fail(kBadInput, "cannot write to stdout");
  }

  static int Fail(int code, const std::string& message) {
    std::fflush(stdout);
    std::fputs(("graft: " + message + "\n").c_str(), stderr);
    return code;
  }

 private:
  CLI::App* Add(const char* name, const char* summary, const Command& command) {
    CLI::App* app =
        app_.add_subcommand(name, summary)->callback([this, command] {
          command_ = command;
        });
    app->add_flag("--json", a_.json, "Print JSON, and nothing else, on stdout");
    return app;
  }

  // The Python package's launcher takes these before they get here. Each has an
  // extra of its name.
  void AddFromPython(const char* name, const char* summary) {
    const auto refuse = [name](const Arguments&) {
      return Unavailable(
          "{0} comes with the Python package; in Graft's source folder, run: "
          "pip install '.[{0}]'",
          name);
    };
    app_.add_subcommand(name, summary)
        ->prefix_command()
        ->callback([this, refuse] { command_ = refuse; })
        ->set_help_flag();
  }

  void AddCache() {
    CLI::App* cache =
        Add("cache", "List or clear the kept graphs and kernels", ListCache);
    cache->add_subcommand("list", "List them (the default)")->fallthrough();
    CLI::App* clear =
        cache->add_subcommand("clear", "Delete them")->fallthrough();
    clear->add_option("what", a_.kept,
                      "Kinds or names from the list (default: all)");
    cache->callback(
        [this, clear] { command_ = clear->parsed() ? ClearCache : ListCache; });
  }

  void AddGenerate() {
    CLI::App* app = AddSplitKeys(AddRanks(AddModel(Add(
        "generate", "Continue prompts, greedily or by sampling", Generate))));
    app->add_option_function<std::vector<std::string>>(
           "--tokens",
           [this](const auto& words) { a_.tokens.push_back(words); },
           "A prompt's token ids, as in 5,17,42; repeat for a batch")
        ->trigger_on_parse()
        ->type_name("IDS");
    app->add_option("--inputs", a_.inputs,
                    "A safetensors file with an encoder's inputs, by name");
    app->add_option_function<std::vector<std::string>>(
           "--decoder-tokens",
           [this](const auto& words) { a_.decoder_tokens.push_back(words); },
           "The prompt after an encoder (default: the generation config's)")
        ->trigger_on_parse()
        ->type_name("IDS");
    app->get_option("model")->description(
        "A .onnx, .gir or .gguf file, a checkpoint, or a folder as Optimum "
        "writes it");
    app->add_option("--max-new", a_.max_new, "The most tokens to add to each")
        ->check(CLI::Range(int64_t{0}, kMaxSymbolValue))
        ->capture_default_str();
    AddList(app, "--stop", a_.stop, "IDS", "Tokens that end a sequence");
    app->add_option("--temperature", a_.temperature,
                    "0 is greedy (default: 0, or 1 with a filter below)");
    app->add_option("--top-k", a_.top_k, "Sample from the K likeliest tokens");
    app->add_option("--top-p", a_.top_p,
                    "Sample from the likeliest tokens that hold this share");
    app->add_option("--min-p", a_.min_p,
                    "Drop the tokens below this times the greatest chance");
    app->add_option("--repetition-penalty", a_.repetition_penalty,
                    "Above 1, makes the tokens so far less likely");
    app->add_option("--seed", a_.seed, "Prompt i draws with this seed plus i")
        ->type_name("UINT")
        ->default_str("0");
    AddPromptChunk(app);
    AddCapacity(app, "Tokens that the KV cache holds (default: enough)");
    AddDump(app);
  }

  void AddPromptChunk(CLI::App* app) {
    app->add_option("--prompt-chunk", a_.prompt_chunk,
                    "Feed prompts in parts of this many tokens (default: 512)")
        ->check(CLI::Range(int64_t{1}, kMaxSymbolValue));
  }

  CLI::App* AddModelBench(CLI::App* bench, const char* name,
                          const char* purpose) {
    CLI::App* app = AddModel(bench->add_subcommand(name, purpose));
    app->fallthrough()->parse_complete_callback(
        [this, name] { a_.suite = name; });
    app->add_option("--context", a_.context, "Tokens in the cache")
        ->check(CLI::Range(int64_t{1}, kMaxSymbolValue))
        ->capture_default_str();
    app->add_flag("--random-weights", a_.random_weights,
                  "Make up the weights that a .onnx file keeps in another");
    return app;
  }

  void AddBenchStep(CLI::App* bench) {
    CLI::App* app = AddModelBench(bench, "step", "Time a decoder's whole step");
    app->add_option("--batch", a_.batch, "Sequences")->capture_default_str();
    AddCapacity(app, "Tokens that the KV cache holds (default: enough)");
    AddPromptChunk(app);
    app->add_option(
           "--ranks", a_.ranks,
           "Time the shard of one of so many ranks, without collectives")
        ->check(CLI::Range(int64_t{1}, kMaxRanks));
    app->add_flag("--unchecked", a_.unchecked,
                  "Do not check the tokens, which is slow on a large model");
    app->add_flag("--profile", a_.profile,
                  "Give each kernel's time, bytes and share of the limit");
  }

  void AddBenchEngine(CLI::App* bench) {
    CLI::App* app = AddModelBench(bench, "engine", "Time continuous batching");
    for (const auto& [flag, number, purpose] :
         {std::tuple{"--requests", &a_.requests, "That arrive at once"},
          {"--long-prompt", &a_.long_prompt, "Tokens of the long prompt"},
          {"--max-requests", &a_.engine.max_requests, "That run at a time"},
          {"--page-tokens", &a_.engine.page_tokens, "That a page holds"},
          {"--step-tokens", &a_.engine.step_tokens, "The budget of a step"}}) {
      app->add_option(flag, *number, purpose)
          ->check(CLI::Range(int64_t{1}, int64_t{1} << 20));
    }
    app->add_flag("--fp8-cache", a_.engine.fp8_cache,
                  "Keep keys and values in fp8");
    app->add_flag("--batch-invariant", a_.engine.batch_invariant,
                  "Give a request the same bits in any batch");
  }

  CLI::App* AddFusions(CLI::App* app) {
    constexpr auto kNames = EnumNames(Fusion{});
    std::vector<std::string> names(kNames.begin(), kNames.end());
    names.emplace_back("all");
    AddList(app, "--no-fusion", a_.fusions_off, "NAME",
            "Switch off a way in which ops share a GPU launch")
        ->delimiter(',')
        ->check(CLI::IsMember(names));
    return app;
  }

  CLI::Option* AddSource(CLI::App* app) {
    CLI::Option* model = app->add_option(
        "model", a_.model, "A .onnx, .gir or .gguf file, or a checkpoint");
    app->add_option("--graph", a_.graph,
                    "A .gir file for the checkpoint, in place of the kept one")
        ->needs(model);
    app->add_option("--weights", a_.weights,
                    "Quantise float weights: int8, fp8, int4, or int4:N for "
                    "groups of N (default: 128)")
        ->needs(model);
    return model;
  }

  CLI::App* AddModel(CLI::App* app) {
    AddSource(app)->required();
    app->add_option("--dtype", a_.dtype,
                    "Convert products, weights and the cache to this type")
        ->check(CLI::IsMember({"f16", "bf16"}));
    AddList(app, "--arm", a_.arms, "[SITES=]ARM",
            "auto (by cost), decomposed, fused or measured (by timing). SITES "
            "is a number or range from explain, or a name with any * in it; "
            "KIND:NAME picks other fusions, as in projection:*");
    AddList(app, "--kernel", a_.kernels, "[SITES=]NAME",
            "Use this kernel, and no other, for arm 1 (see: graft devices)");
    return AddFusions(app);
  }

  CLI::App* AddDump(CLI::App* app) {
    std::vector<std::string_view> passes = Pipeline::PassNames();
    passes.insert(passes.end(), {kShardPass, kPackTokensPass});
    std::vector<std::string> names(passes.begin(), passes.end());
    names.emplace_back("all");
    AddList(app, "--dump-after", a_.dump_after, "PASS",
            "Print the graph to stderr after this pass")
        ->delimiter(',')
        ->check(CLI::IsMember(names));
    return app;
  }

  void AddBenchCpu(CLI::App* bench) {
    CLI::App* app = bench->add_subcommand(
        "cpu", "Time the CPU's kernels, or a decoder with each arm");
    app->fallthrough()->parse_complete_callback([this] { a_.suite = "cpu"; });
    CLI::Option* model = AddSource(app);
    for (CLI::Option* count :
         {app->add_option("--context", a_.context, "Tokens in the prompt"),
          app->add_option("--max-new", a_.max_new, "Tokens to generate")}) {
      count->check(CLI::Range(int64_t{1}, kMaxSymbolValue))
          ->capture_default_str()
          ->needs(model);
    }
  }

  CLI::App* AddTarget(CLI::App* app) {
    app->add_option("--target", a_.target,
                    "auto, cpu, cuda, or an assumed GPU such as cuda:sm_90")
        ->capture_default_str();
    AddSamples(app, "plan for, and to time for --arm measured");
    return AddReport(AddDump(app));
  }

  CLI::App* AddReport(CLI::App* app) {
    app->add_flag("--all", a_.all, "List each site, however many are alike");
    app->add_flag(
        "--require-fused", a_.require_fused,
        "Exit with 1 unless there are sites and all have a fused arm");
    AddCapacity(app, "The most tokens that a decoder will hold");
    return app;
  }

  CLI::App* AddDevice(CLI::App* app) {
    app->add_option("--device", a_.device, "auto, cpu, cuda or cuda:N")
        ->capture_default_str();
    return app;
  }

  CLI::App* AddDevices(CLI::App* app, const char* help) {
    app->add_option("--devices", a_.devices, help)->type_name("LIST");
    return app;
  }

  CLI::App* AddRanks(CLI::App* app) {
    AddDevices(AddDevice(app),
               "Split the model among these, as 0,1,2,3 or cpu,cpu")
        ->get_option("--devices")
        ->excludes("--device");
    return app;
  }

  CLI::App* AddSplitKeys(CLI::App* app) {
    app->add_flag(
           "--split-keys,!--no-split-keys",
           [this](int64_t count) { a_.split_keys = count > 0; },
           "Whether ranks with copies of a cache divide its keys "
           "(default: if it does not fit otherwise)")
        ->needs("--devices");
    return app;
  }

  void AddSamples(CLI::App* app, const std::string& purpose) {
    CLI::Option* inputs = app->add_option(
        "--inputs", a_.inputs,
        "A safetensors file of inputs to " + purpose + " (default: made up)");
    AddList(app, "--size", a_.sizes, "NAME=N",
            "Set a size of the made-up inputs")
        ->excludes(inputs);
  }

  static CLI::Option* AddList(CLI::App* app, const char* flag,
                              std::vector<std::string>& values,
                              const char* form, const std::string& help) {
    return app->add_option(flag, values, help + "; may repeat")
        ->type_name(form)
        ->allow_extra_args(false);
  }

  void AddCapacity(CLI::App* app, const char* help) {
    app->add_option("--capacity", a_.capacity, help)
        ->check(CLI::Range(int64_t{1}, kMaxSymbolValue));
  }

  CLI::App app_{
      "Finds the attention in a model and grafts a fused kernel beside it.",
      "graft"};
  Arguments a_;
  Command command_ = nullptr;
};

}  // namespace
}  // namespace graft::tools

int main(int argc, char** argv) {
  using graft::tools::CommandLine;
  try {
    return CommandLine().Main(argc, argv);
  } catch (const std::bad_alloc&) {
    return CommandLine::Fail(graft::tools::kBadInput, "out of memory");
  } catch (const std::exception& error) {
    return CommandLine::Fail(graft::tools::kBadInput, error.what());
  }
}

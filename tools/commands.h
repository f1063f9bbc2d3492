// The subcommands of `graft`. Each prints its own result to stdout.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "graft/backends/fusion.h"
#include "graft/ir/support/file.h"
#include "graft/runtime/engine.h"
#include "graft/runtime/optimise.h"
#include "graft/runtime/verify.h"

namespace graft::tools {

struct Arguments {
  std::string model;
  std::string graph;
  std::string target = "auto";
  std::string device = "auto";
  std::optional<std::string> devices;
  std::optional<bool> split_keys;
  int ranks = 1;
  std::vector<std::string> arms;
  std::vector<std::string> kernels;
  std::vector<std::string> sizes;
  std::string dtype;
  std::optional<std::string> weights;
  std::optional<int64_t> capacity;
  std::optional<std::string> inputs;
  std::string output;
  std::vector<std::vector<std::string>> tokens;
  std::vector<std::vector<std::string>> decoder_tokens;
  int64_t max_new = 32;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<std::string> seed;
  std::vector<std::string> stop;
  std::optional<int64_t> prompt_chunk;
  std::vector<std::string> kept;
  std::string suite;
  std::vector<std::string> shapes;
  std::vector<std::string> fusions_off;
  std::vector<std::string> dump_after;
  int64_t batch = 1;
  int64_t context = 1024;
  EngineOptions engine;
  int64_t requests = 1000;
  int64_t long_prompt = 8192;
  bool random_weights = false;
  bool profile = false;
  bool unchecked = false;
  bool require_fused = false;
  bool all = false;
  bool json = false;
};

// A check that fails is a DataLoss status, and exit code 1; other errors are 2.
absl::Status Explain(const Arguments& arguments);
absl::Status Optimise(const Arguments& arguments);
absl::Status Run(const Arguments& arguments);
absl::Status Generate(const Arguments& arguments);
absl::Status VerifyArms(const Arguments& arguments);
absl::Status Devices(const Arguments& arguments);
absl::Status ListCache(const Arguments& arguments);
absl::Status ClearCache(const Arguments& arguments);
absl::Status Bench(const Arguments& arguments);
absl::Status BenchEngine(const DeviceInfo& gpu, const Arguments& arguments);
absl::Status BenchStep(const DeviceInfo& gpu, const Arguments& arguments);

// Whole numbers, separated by commas or spaces, with or without brackets.
absl::StatusOr<std::vector<int64_t>> ParseIntegers(const std::string& text);

absl::StatusOr<std::optional<uint64_t>> ParseSeed(const Arguments& arguments);

// What --arm, --kernel and --size ask for.
absl::StatusOr<VerifyOptions> ParseRequest(const Arguments& arguments);

// Arm 0 runs where a named kernel does not, which must not pass unnoticed.
absl::Status CheckNamedKernels(const ArmRequest& request,
                               const std::vector<Remark>& remarks);

// That of --device or --devices. If `auto` must pass over a GPU, stderr says
// why.
absl::StatusOr<std::shared_ptr<Device>> ChosenDevice(
    const Arguments& arguments);

// As "cpu", or "4 ranks, the first on cuda:0 (sm_90)".
std::string NameOf(const Device& device);

// All but those of --no-fusion.
Fusions ChosenFusions(const Arguments& arguments);

// The model in the precision that --weights and --dtype ask for.
absl::StatusOr<Graph> WithPrecision(Graph graph, const Arguments& arguments);

// MODEL and --inputs, in the precision that --dtype asks for.
struct ChosenModel {
  Graph graph;
  std::optional<TensorMap> inputs;
  std::vector<Type> declared_results;  // As they were before --dtype.
  InputFiles files;
};

// Leaves the weights in their files until they are looked at. Whatever follows
// from them holds only if the files are unchanged afterwards.
absl::StatusOr<ChosenModel> OpenChosenModel(const Arguments& arguments,
                                            const StandIn& stand_in = nullptr);
// Reads the weights too, straight into their new type.
absl::StatusOr<ChosenModel> ReadChosenModel(const Arguments& arguments,
                                            const StandIn& stand_in = nullptr);

// Refuses, before any work, an output that cannot be written or would replace
// one of `files`.
absl::Status CheckOutput(const Arguments& arguments, const InputFiles& files);
// Whether the output is the pipe or file of stdout, which a report would spoil.
bool WritesToStdout(const Arguments& arguments);
// Prints the graph to stderr after the passes of --dump-after.
PassObserver Dumper(const Arguments& arguments);

}  // namespace graft::tools

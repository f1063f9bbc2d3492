#include "graft/tests/fuzz/targets.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "graft/frontends/gguf_file.h"
#include "graft/frontends/onnx/importer.h"
#include "graft/frontends/safetensors.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"
#include "graft/ir/text.h"
#include "graft/ir/verifier.h"
#include "graft/runtime/optimise.h"
#include "graft/runtime/session.h"
#include "graft/runtime/verify/sample_inputs.h"

namespace graft::fuzz {
namespace {

// Larger models are valid, but only slow.
constexpr int64_t kMostElements = 1 << 14;

void Require(bool holds, std::string_view what) {
  if (holds) return;
  fmt::print(stderr, "a promise is broken: {}\n", what);
  std::abort();
}

void RequireOk(const absl::Status& status) {
  Require(status.ok(), Message(status));
}

// An internal error blames Graft, and not the input.
template <class T>
bool Accepted(const absl::StatusOr<T>& result) {
  Require(!absl::IsInternal(result.status()), Message(result.status()));
  return result.ok();
}

// A file in memory. The next call replaces it.
std::filesystem::path AsFile(std::string_view bytes) {
  static const int kFile = memfd_create("input", 0);
  Require(ftruncate(kFile, 0) == 0 &&
              pwrite(kFile, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "the input can be stored");
  return fmt::format("/proc/self/fd/{}", kFile);
}

bool IsSmall(const Region& region, const SymbolValues& sizes) {
  return std::ranges::all_of(region.nodes, [&](const Node& node) {
    return std::ranges::all_of(
               node.regions,
               [&](const Region& arm) { return IsSmall(arm, sizes); }) &&
           std::ranges::all_of(node.types, [&](const Type& type) {
             Dim span = 1;
             for (const Dim& extent : type.shape)
               span = span * Max(extent.Evaluate(sizes).value_or(INT64_MAX), 1);
             return span.valid() && span.offset() <= kMostElements;
           });
  });
}

void CheckText(const Graph& graph) {
  const std::string text = Print(graph);
  const absl::StatusOr<Graph> parsed = Parse(text);
  RequireOk(parsed.status());
  Require(Print(*parsed) == text, "the text form round-trips");
}

void RunBothArms(const Graph& graph) {
  const SymbolValues sizes =
      SampleSizes(graph, DefaultPhases(graph).front(), {2, 3, 5});
  // Any other symbol comes from data, and is an error above this.
  constexpr int64_t kMostFromData = 6;
  SessionOptions options;
  SymbolValues largest = sizes;
  for (const auto& [name, typical] : TypicalSizes(graph, {})) {
    if (name != kDrawSymbol && name != kSeedSymbol &&
        largest.emplace(name, kMostFromData).second)
      options.bounds[name] = {0, kMostFromData};
  }
  if (!IsSmall(graph.body, largest)) return;
  const absl::StatusOr<TensorMap> inputs = SampleInputs(graph, sizes, 2);
  if (!Accepted(inputs)) return;
  const std::shared_ptr<Device> cpu = OpenDevice("cpu").value();
  for (const ArmPolicy arm : {ArmPolicy::kFused, ArmPolicy::kDecomposed}) {
    options.arm = arm;
    absl::StatusOr<Session> session =
        Session::CreateFor(graph, *inputs, cpu, options);
    // Loops within loops may take any time.
    Interrupt impatience([] { return true; });
    const InterruptScope scope(&impatience);
    if (!Accepted(session) || !Accepted(session->Run(*inputs)) ||
        session->fused_sites() == 0)
      return;
  }
}

bool Exercise(const absl::StatusOr<Graph>& graph) {
  if (!Accepted(graph)) return false;
  RequireOk(Verify(*graph));
  Graph optimised = *graph;
  if (Accepted(OptimiseFor(optimised, {.target = "cuda:sm_90"})))
    RequireOk(Verify(optimised));
  CheckText(optimised);
  RunBothArms(*graph);
  return true;
}

}  // namespace

bool Gir(std::string_view bytes) { return Exercise(Parse(bytes)); }

bool Gguf(std::string_view bytes) {
  InputFiles files;
  const absl::StatusOr<GgufFile> file = OpenGguf(AsFile(bytes), files);
  if (!Accepted(file)) return false;
  for (const auto& [name, tensor] : file->tensors) {
    Require(tensor.size() <= 8 * std::ssize(bytes) &&
                std::ssize(tensor.ToDoubles()) == tensor.size(),
            "a tensor lies within its file");
  }
  return true;
}

bool Onnx(std::string_view bytes) {
  InputFiles files;
  return Exercise(ImportOnnx(AsFile(bytes), files));
}

bool Safetensors(std::string_view bytes) {
  const absl::StatusOr<TensorMap> tensors = ReadSafetensors(AsFile(bytes));
  if (!Accepted(tensors)) return false;
  for (const auto& [name, tensor] : *tensors) {
    Require(tensor.byte_size() <= std::ssize(bytes) &&
                std::ssize(tensor.ToDoubles()) == tensor.size(),
            "a tensor lies within its file");
  }
  return true;
}

}  // namespace graft::fuzz

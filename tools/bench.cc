// `graft bench`.
#include <algorithm>
#include <cmath>

#include "graft/backends/catalog.h"
#include "graft/bench/suites.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/devices.h"
#include "graft/tools/bench_cpu.h"
#include "graft/tools/bench_prompt.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"

namespace graft::tools {
namespace {

using bench::DecodeResult;
using bench::DecodeShape;

constexpr int64_t kMaxBenchElements = int64_t{1} << 36;

absl::StatusOr<DecodeShape> ParseShape(const std::string& text) {
  GRAFT_ASSIGN_OR_RETURN(std::vector<int64_t> n, ParseIntegers(text));
  if (n.size() == 5) n.push_back(1);
  const Dim elements = ElementCount(Shape(n.begin(), n.end()));
  if (n.size() != 6 || *std::min_element(n.begin(), n.end()) < 1 ||
      n[1] % n[2] != 0 || n[3] > kMaxHeadDim ||
      *std::max_element(n.begin(), n.end()) > kMaxSymbolValue ||
      !elements.valid() || elements.offset() / n[1] > kMaxBenchElements) {
    return InvalidArgument(
        "{} is not batch,heads,kv_heads,d,keys[,queries] of sizes that fit a "
        "GPU, with kv_heads dividing heads and d up to {}",
        Quote(text), kMaxHeadDim);
  }
  return DecodeShape{n[0], n[1], n[2], n[3], n[4], n[5]};
}

Json ToJson(const DecodeResult& r) {
  const DecodeShape& s = r.shape;
  return {
      {"batch", s.batch},       {"heads", s.heads},
      {"kv_heads", s.kv_heads}, {"head_dim", s.head_dim},
      {"keys", s.keys},         {"queries", s.queries},
      {"dtype", Name(s.dtype)}, {"read_us", r.read},
      {"graft_us", r.graft},    {"cudnn_us", r.cudnn ? Json(*r.cudnn) : Json()},
      {"error", r.error}};
}

Row ToRow(const DecodeResult& r) {
  const DecodeShape& s = r.shape;
  const auto fixed = [](double value, int digits) {
    return fmt::format("{:.{}f}", value, digits);
  };
  return {
      std::to_string(s.batch),    fmt::format("{}/{}", s.heads, s.kv_heads),
      std::to_string(s.head_dim), std::to_string(s.keys),
      std::to_string(s.queries),  fixed(r.read, 1),
      fixed(r.graft, 1),          r.cudnn ? fixed(*r.cudnn, 1) : "-",
      fixed(r.graft / r.read, 2), r.cudnn ? fixed(*r.cudnn / r.graft, 2) : "-"};
}

// Of cuDNN's time over Graft's, on the rows of one query that cuDNN ran.
std::optional<double> GeometricMeanSpeedup(
    const std::vector<DecodeResult>& results) {
  double sum = 0;
  int count = 0;
  for (const DecodeResult& result : results) {
    if (result.shape.queries != 1 || !result.cudnn) continue;
    sum += std::log(*result.cudnn / result.graft);
    ++count;
  }
  return count == 0 ? std::nullopt : std::optional(std::exp(sum / count));
}

absl::Status BenchCaches(const DeviceInfo& gpu, const Arguments& arguments) {
  if (!arguments.shapes.empty() || !arguments.dtype.empty())
    return InvalidArgument("bench caches takes neither --shape nor --dtype");
  GRAFT_ASSIGN_OR_RETURN(const std::vector<bench::Comparison> results,
                         bench::MeasureCacheCases(gpu.ordinal));
  Json json = {{"device", gpu.name}, {"rows", Json::array()}};
  std::vector<Row> rows = {
      {"requests x keys", "time", "against", "its time", "ratio"}};
  for (const auto& [name, time, against, baseline] : results) {
    json["rows"].push_back({{"case", name},
                            {"graft_us", time},
                            {"baseline", against},
                            {"baseline_us", baseline}});
    rows.push_back({name, fmt::format("{:.1f}", time), against,
                    fmt::format("{:.1f}", baseline),
                    fmt::format("{:.2f}", time / baseline)});
  }
  if (!arguments.json)
    fmt::print(
        "Decode attention on {}, 32/8 heads of 128, microseconds a call\n\n",
        gpu.name);
  arguments.json ? PrintJson(json) : PrintTable(rows);
  return absl::OkStatus();
}

void Print(const DeviceInfo& gpu, const std::vector<DecodeResult>& results,
           const Arguments& arguments) {
  const std::optional<double> speedup = GeometricMeanSpeedup(results);
  Json json = {{"device", gpu.name},
               {"rows", Json::array()},
               {"speedup_over_cudnn", speedup ? Json(*speedup) : Json()}};
  std::vector<Row> rows = {{"batch", "heads", "d", "keys", "queries", "read",
                            "Graft", "cuDNN", "Graft/read", "cuDNN/Graft"}};
  std::set<std::string> refusals;
  for (const DecodeResult& result : results) {
    json["rows"].push_back(ToJson(result));
    rows.push_back(ToRow(result));
    if (!result.cudnn) refusals.insert(result.cudnn_refusal);
  }
  for (const std::string& refusal : refusals)
    fmt::print(stderr, "cuDNN was not timed: {}\n", refusal);
  if (arguments.json) return PrintJson(json);
  fmt::print("Decode attention on {}, {}, microseconds a call\n\n", gpu.name,
             Name(results[0].shape.dtype));
  PrintTable(rows);
  if (speedup)
    fmt::print(
        "\nOn the one-query rows Graft is {:.2f} times as fast as cuDNN "
        "(geometric mean).\n",
        *speedup);
}

}  // namespace

absl::Status Bench(const Arguments& arguments) {
  if (arguments.suite.empty())
    return InvalidArgument(
        "bench needs a suite, cpu, or step MODEL (see --help)");
  std::vector<DecodeShape> shapes;
  for (const std::string& text : arguments.shapes) {
    GRAFT_ASSIGN_OR_RETURN(shapes.emplace_back(),
                           In("--shape", ParseShape(text)));
  }
  if (arguments.suite == "cpu") return BenchCpu(shapes, arguments);
  GRAFT_ASSIGN_OR_RETURN(
      const std::shared_ptr<Device> device,
      OpenDevice(arguments.device == "auto" ? "cuda" : arguments.device));
  const DeviceInfo& gpu = Describe(*device);
  if (gpu.backend != Backend::kCuda)
    return InvalidArgument("bench {} needs a GPU", arguments.suite);
  if (arguments.suite == "step") return BenchStep(gpu, arguments);
  if (arguments.suite == "caches") return BenchCaches(gpu, arguments);
  if (arguments.suite != "decode") return BenchPrompts(gpu, shapes, arguments);
  if (shapes.empty()) shapes = bench::DecodeYardstick();
  std::vector<DecodeResult> results;
  for (DecodeShape& shape : shapes) {
    shape.dtype = EnumFromName<DType>(arguments.dtype).value_or(shape.dtype);
    GRAFT_ASSIGN_OR_RETURN(results.emplace_back(),
                           In(fmt::format("row {}", results.size() + 1),
                              bench::MeasureDecode(gpu.ordinal, shape)));
  }
  Print(gpu, results, arguments);
  return absl::OkStatus();
}

}  // namespace graft::tools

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
constexpr std::string_view kUnits =
    "microseconds a call\n(in brackets: with an ordinary kernel between calls)";

absl::StatusOr<DecodeShape> ParseShape(const std::string& text) {
  GRAFT_ASSIGN_OR_RETURN(std::vector<int64_t> n, ParseIntegers(text));
  if (n.size() == 5) n.push_back(1);
  const Dim elements = ElementCount(Shape(n.begin(), n.end()));
  if (n.size() != 6 || *std::min_element(n.begin(), n.end()) < 1 ||
      n[1] % n[2] != 0 || n[3] > kMaxWideValueDim ||
      *std::max_element(n.begin(), n.end()) > kMaxSymbolValue ||
      !elements.valid() || elements.offset() / n[1] > kMaxBenchElements) {
    return InvalidArgument(
        "{} is not batch,heads,kv_heads,d,keys[,queries] of sizes that fit a "
        "GPU, with kv_heads dividing heads and d up to {}",
        Quote(text), kMaxWideValueDim);
  }
  return DecodeShape{n[0], n[1], n[2], n[3], n[4], n[5]};
}

// Adds NAME_us and NAME_apart_us.
void AddTimes(Json& json, const std::string& name,
              const std::optional<bench::CallTimes>& times) {
  json[name + "_us"] = times ? Json(times->back_to_back) : Json();
  json[name + "_apart_us"] = times ? Json(times->apart) : Json();
}

std::string TimesText(const std::optional<bench::CallTimes>& times) {
  return times
             ? fmt::format("{:.1f} ({:.1f})", times->back_to_back, times->apart)
             : "-";
}

Json ToJson(const DecodeResult& r) {
  const DecodeShape& s = r.shape;
  Json json = {{"batch", s.batch},       {"heads", s.heads},
               {"kv_heads", s.kv_heads}, {"head_dim", s.head_dim},
               {"keys", s.keys},         {"queries", s.queries},
               {"dtype", Name(s.dtype)}, {"kernel", r.kernel},
               {"read_us", r.read},      {"error", r.error}};
  AddTimes(json, "graft", r.graft);
  AddTimes(json, "paged", r.paged);
  AddTimes(json, "cudnn", r.cudnn);
  return json;
}

Row ToRow(const DecodeResult& r) {
  const DecodeShape& s = r.shape;
  const double own = r.graft.back_to_back;
  return {std::to_string(s.batch),
          fmt::format("{}/{}", s.heads, s.kv_heads),
          std::to_string(s.head_dim),
          std::to_string(s.keys),
          std::to_string(s.queries),
          fmt::format("{:.1f}", r.read),
          TimesText(r.graft),
          TimesText(r.paged),
          TimesText(r.cudnn),
          fmt::format("{:.2f}", own / r.read),
          r.cudnn ? fmt::format("{:.2f}", r.cudnn->back_to_back / own) : "-"};
}

// Of cuDNN's time over Graft's, on the rows of one query that cuDNN ran.
std::optional<double> GeometricMeanSpeedup(
    const std::vector<DecodeResult>& results) {
  double sum = 0;
  int count = 0;
  for (const DecodeResult& result : results) {
    if (result.shape.queries != 1 || !result.cudnn) continue;
    sum += std::log(result.cudnn->back_to_back / result.graft.back_to_back);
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
    Json row = {{"case", name}, {"baseline", against}};
    AddTimes(row, "graft", time);
    AddTimes(row, "baseline", baseline);
    json["rows"].push_back(std::move(row));
    rows.push_back(
        {name, TimesText(time), against, TimesText(baseline),
         fmt::format("{:.2f}", time.back_to_back / baseline.back_to_back)});
  }
  if (!arguments.json)
    fmt::print("Decode attention on {}, 32/8 heads of 128, {}\n\n", gpu.name,
               kUnits);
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
                            "Graft", "paged", "cuDNN", "Graft/read",
                            "cuDNN/Graft"}};
  std::set<std::string> refusals;
  for (const DecodeResult& result : results) {
    json["rows"].push_back(ToJson(result));
    rows.push_back(ToRow(result));
    if (!result.cudnn) refusals.insert(result.cudnn_refusal);
  }
  for (const std::string& refusal : refusals)
    fmt::print(stderr, "cuDNN was not timed: {}\n", refusal);
  if (arguments.json) return PrintJson(json);
  fmt::print("Decode attention on {}, {}, {}\n\n", gpu.name,
             Name(results[0].shape.dtype), kUnits);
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
  if (arguments.suite == "engine") return BenchEngine(gpu, arguments);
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

// `graft bench prefill`, `backward` and `linear`.
#include "graft/tools/bench_prompt.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/tools/output.h"

namespace graft::tools {
namespace {

using bench::PromptResult;
using bench::PromptShape;

Json ToJson(const PromptResult& result) {
  const PromptShape& s = result.shape;
  return {{"batch", s.batch},
          {"heads", s.heads},
          {"kv_heads", s.kv_heads},
          {"head_dim", s.head_dim},
          {"length", s.length},
          {"dtype", Name(s.dtype)},
          {"causal", s.causal},
          {"score", Name(s.score)},
          {"routed", result.routed},
          {"us", result.times},
          {"routed_apart_us", result.routed_apart}};
}

// Flash attention is shown as TFLOP/s, where a causal mask halves the work.
// Gradients count as five products to the forward call's two, however many a
// kernel takes.
std::string Figure(const PromptShape& s, double microseconds) {
  if (s.kind == AttentionKind::kLinear ||
      s.score != bench::ScoreFunction::kPlain)
    return fmt::format("{:.0f} us", microseconds);
  const double flops =
      (s.kind == AttentionKind::kBackward ? 5 : 2) * (s.causal ? 1.0 : 2.0) *
      static_cast<double>(s.batch * s.heads * s.length * s.head_dim) *
      static_cast<double>(s.length);
  return fmt::format("{:.0f}", flops / microseconds / 1e6);
}

std::vector<Row> ToTable(const std::vector<PromptResult>& results) {
  std::set<std::string> columns;
  for (const PromptResult& result : results) {
    for (const auto& [name, time] : result.times) columns.insert(name);
  }
  std::vector<Row> rows = {
      {"batch x length, heads x d", "routed to", "between kernels"}};
  rows[0].insert(rows[0].end(), columns.begin(), columns.end());
  for (const PromptResult& result : results) {
    Row& row =
        rows.emplace_back(Row{result.shape.ToString(), result.routed,
                              Figure(result.shape, result.routed_apart)});
    for (const std::string& column : columns)
      row.push_back(result.times.contains(column)
                        ? Figure(result.shape, result.times.at(column))
                        : "-");
  }
  return rows;
}

struct Suite {
  AttentionKind kind;
  const char* title;
  std::vector<PromptShape> (*shapes)();
  absl::StatusOr<PromptResult> (*measure)(int gpu, const PromptShape&);
};

Suite SuiteNamed(std::string_view name) {
  if (name == "linear")
    return {AttentionKind::kLinear, "Linear attention", bench::LinearYardstick,
            bench::MeasurePrompt};
  if (name == "backward")
    return {AttentionKind::kBackward,
            "Gradients of attention, in TFLOP/s unless marked,",
            bench::BackwardYardstick, bench::MeasureBackward};
  return {AttentionKind::kSoftmax,
          "Prompt attention, in TFLOP/s unless marked,",
          bench::PrefillYardstick, bench::MeasurePrompt};
}

}  // namespace

absl::Status BenchPrompts(const DeviceInfo& gpu,
                          const std::vector<bench::DecodeShape>& sizes,
                          const Arguments& arguments) {
  const Suite suite = SuiteNamed(arguments.suite);
  std::vector<PromptShape> shapes;
  for (const bench::DecodeShape& s : sizes) {
    if (s.queries != 1)
      return InvalidArgument(
          "--shape: bench {} has a query for each key, so it takes five "
          "numbers",
          arguments.suite);
    for (const bool causal : {false, true}) {
      shapes.push_back({s.batch, s.heads, s.kv_heads, s.head_dim, s.keys,
                        causal, s.dtype, suite.kind});
    }
  }
  if (sizes.empty()) shapes = suite.shapes();
  std::vector<PromptResult> results;
  Json json = {{"device", gpu.name}, {"rows", Json::array()}};
  for (PromptShape& shape : shapes) {
    shape.dtype = EnumFromName<DType>(arguments.dtype).value_or(shape.dtype);
    GRAFT_ASSIGN_OR_RETURN(
        results.emplace_back(),
        In(shape.ToString(), suite.measure(gpu.ordinal, shape)));
    json["rows"].push_back(ToJson(results.back()));
  }
  if (arguments.json) {
    PrintJson(json);
    return absl::OkStatus();
  }
  fmt::print("{} on {}\n\n", suite.title, gpu.name);
  PrintTable(ToTable(results));
  return absl::OkStatus();
}

}  // namespace graft::tools

// `graft bench cpu`.
#include "graft/tools/bench_cpu.h"

#include <sys/resource.h>

#include "graft/backends/cpu/vector/vector.h"
#include "graft/bench/cpu.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"
#include "graft/tools/output.h"

namespace graft::tools {
namespace {

std::string Fixed(double value) { return fmt::format("{:.1f}", value); }

// Adds the times to a row of each form.
void AddTimes(const bench::CpuTimes& times, double multiply_adds, Json& json,
              Row& row) {
  json["read_us"] = times.read;
  json["graft_us"] = times.graft;
  row.insert(row.end(), {Fixed(times.read), Fixed(times.graft),
                         fmt::format("{:.0f}%", 100 * times.read / times.graft),
                         Fixed(2e-3 * multiply_adds / times.graft)});
}

std::vector<Row> TableOf(Row heading) {
  heading.insert(heading.end(), {"read", "Graft", "bandwidth", "GFLOP/s"});
  return {heading};
}

class CpuReport {
 public:
  absl::Status AddAttention(const std::vector<bench::DecodeShape>& shapes) {
    std::vector<Row> table =
        TableOf({"type", "batch", "heads", "d", "keys", "queries"});
    for (const bench::DecodeShape& s : shapes) {
      if (s.queries > s.keys)
        return InvalidArgument("{} queries need as many keys, not {}",
                               s.queries, s.keys);
      GRAFT_ASSIGN_OR_RETURN(const bench::CpuTimes times,
                             bench::MeasureCpuAttention(s));
      Json json = {{"dtype", Name(s.dtype)}, {"batch", s.batch},
                   {"heads", s.heads},       {"kv_heads", s.kv_heads},
                   {"head_dim", s.head_dim}, {"keys", s.keys},
                   {"queries", s.queries}};
      Row row = {std::string(Name(s.dtype)),
                 std::to_string(s.batch),
                 fmt::format("{}/{}", s.heads, s.kv_heads),
                 std::to_string(s.head_dim),
                 std::to_string(s.keys),
                 std::to_string(s.queries)};
      const int64_t pairs =
          s.queries * s.keys - s.queries * (s.queries - 1) / 2;
      AddTimes(times,
               2 * static_cast<double>(s.batch * s.heads * s.head_dim) *
                   static_cast<double>(pairs),
               json, row);
      json_["attention"].push_back(json);
      table.push_back(row);
    }
    tables_.push_back(table);
    return absl::OkStatus();
  }

  absl::Status AddProducts(const std::vector<bench::ProductShape>& shapes) {
    json_["products"] = Json::array();
    std::vector<Row> table = TableOf({"type", "rows", "K", "N", "weights"});
    for (const bench::ProductShape& s : shapes) {
      GRAFT_ASSIGN_OR_RETURN(const bench::CpuTimes times,
                             bench::MeasureCpuProduct(s));
      Json json = {{"dtype", Name(s.dtype)},
                   {"rows", s.rows},
                   {"depth", s.depth},
                   {"columns", s.columns},
                   {"transposed", s.transposed}};
      Row row = {std::string(Name(s.dtype)), std::to_string(s.rows),
                 std::to_string(s.depth), std::to_string(s.columns),
                 s.transposed ? "[N,K]" : "[K,N]"};
      AddTimes(times, static_cast<double>(s.rows * s.depth * s.columns), json,
               row);
      json_["products"].push_back(json);
      table.push_back(row);
    }
    if (!shapes.empty()) tables_.push_back(table);
    return absl::OkStatus();
  }

  absl::Status AddModel(const Arguments& arguments) {
    Arguments wanted = arguments;
    if (wanted.dtype == Name(DType::kF32)) wanted.dtype.clear();
    GRAFT_ASSIGN_OR_RETURN(const ChosenModel chosen, ReadChosenModel(wanted));
    const Graph& model = chosen.graph;
    const int64_t context = arguments.context;
    std::vector<Row> table = {
        {"", "prompt", "tokens/s", "a token", "tokens/s"}};
    for (const ArmPolicy arm : {ArmPolicy::kDecomposed, ArmPolicy::kFused}) {
      // Arm 0 of these would hide all other times.
      ArmRequest request = arm;
      request.pins = {{"packed_product:*", ArmPolicy::kFused},
                      {"expert_product:*", ArmPolicy::kFused}};
      GRAFT_ASSIGN_OR_RETURN(
          const bench::Generation run,
          In(arguments.model, bench::MeasureCpuGeneration(
                                  model, request, context, arguments.max_new)));
      json_["prompt"] = run.prompt_tokens;
      json_["arms"].push_back({{"arm", Name(arm)},
                               {"fused_sites", run.fused_sites},
                               {"prompt_us", run.prompt},
                               {"token_us", run.token},
                               {"tokens", run.tokens}});
      table.push_back({std::string(Name(arm)), Fixed(run.prompt),
                       Fixed(1e6 * static_cast<double>(context) / run.prompt),
                       Fixed(run.token), Fixed(1e6 / run.token)});
    }
    // Before the read, which takes memory of its own.
    const int64_t peak = PeakBytes();
    const int64_t weights = WeightBytes(model);
    GRAFT_ASSIGN_OR_RETURN(const double read, bench::CpuReadTime(weights));
    json_.update({{"new_tokens", arguments.max_new},
                  {"weight_bytes", weights},
                  {"peak_bytes", peak},
                  {"read_us", read}});
    table.push_back({"read", "", "", Fixed(read), Fixed(1e6 / read)});
    tables_ = {table,
               {{"weights", Fixed(1e-6 * static_cast<double>(weights)) + " MB"},
                {"peak resident set",
                 Fixed(1e-6 * static_cast<double>(peak)) + " MB"}}};
    return absl::OkStatus();
  }

  void Print(const Arguments& arguments) const {
    if (arguments.json) return PrintJson(json_);
    fmt::print("Microseconds on the CPU ({}, threads: {})\n",
               cpu::InstructionSet(), ThreadCount());
    for (const std::vector<Row>& table : tables_) {
      fmt::print("\n");
      PrintTable(table);
    }
  }

 private:
  static int64_t PeakBytes() {
    rusage usage = {};
    getrusage(RUSAGE_SELF, &usage);
    return int64_t{usage.ru_maxrss} * 1024;
  }

  static int64_t WeightBytes(const Graph& model) {
    int64_t bytes = 0;
    std::set<const void*> seen;
    for (const Node& node : model.body.nodes) {
      const auto* constant = node.As<Constant>();
      if (constant != nullptr && seen.insert(constant->value.identity()).second)
        bytes += constant->value.byte_size();
    }
    return bytes;
  }

  Json json_ = {{"threads", ThreadCount()}, {"vectors", cpu::InstructionSet()}};
  std::vector<std::vector<Row>> tables_;
};

}  // namespace

absl::Status BenchCpu(std::vector<bench::DecodeShape> shapes,
                      const Arguments& arguments) {
  if (arguments.device != "auto" && arguments.device != "cpu")
    return InvalidArgument("bench cpu does not run on --device {}",
                           arguments.device);
  const std::optional<DType> dtype = EnumFromName<DType>(arguments.dtype);
  CpuReport report;
  if (!arguments.model.empty()) {
    if (!shapes.empty())
      return InvalidArgument("bench cpu takes a model or --shape, not both");
    GRAFT_RETURN_IF_ERROR(report.AddModel(arguments));
  } else if (!shapes.empty()) {
    for (bench::DecodeShape& shape : shapes)
      shape.dtype = dtype.value_or(DType::kF32);
    GRAFT_RETURN_IF_ERROR(report.AddAttention(shapes));
    GRAFT_RETURN_IF_ERROR(report.AddProducts({}));
  } else if (dtype) {
    return InvalidArgument(
        "bench cpu takes --dtype only with a model or --shape");
  } else {
    GRAFT_RETURN_IF_ERROR(report.AddAttention(bench::CpuAttentionYardstick()));
    GRAFT_RETURN_IF_ERROR(report.AddProducts(bench::CpuProductYardstick()));
  }
  report.Print(arguments);
  return absl::OkStatus();
}

}  // namespace graft::tools

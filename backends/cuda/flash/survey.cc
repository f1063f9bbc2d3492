#include "graft/backends/cuda/flash/survey.h"

#include <algorithm>
#include <bit>

#include "graft/backends/calls/program_bounds.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

using attention::Call;

// The pass over queries and keys takes about a tenth of so short a prompt.
constexpr int64_t kLeastSurveyedLength = 512;
constexpr double kLeastSurveyedUs = 30;
constexpr double kMostSurveyBytes = 32 << 20;

// The extents of the tensors that get cells, and 0 for the others.
std::array<CellTable, kSurveyedTensors> TablesOf(const Call& call) {
  const attention::Params& p = call.params;
  const int heads = p.kv_heads * p.group;
  std::array<CellTable, kSurveyedTensors> tables;
  for (int tensor = 0; tensor < attention::kScoreTensors; ++tensor) {
    const attention::Strided& at = ScoreTensor(p, tensor);
    if (!IsWorthASurvey(at)) continue;
    std::array last = {p.batch - 1, heads - 1, p.queries - 1, p.keys - 1};
    if (tensor < attention::kSides)
      std::ranges::copy(p.sides[tensor].last, last.begin());
    const std::array strides = {at.batch, at.head, at.token, at.channel};
    for (size_t axis = 0; axis < last.size(); ++axis)
      tables[tensor].extents[axis] = strides[axis] == 0 ? 1 : last[axis] + 1;
  }
  if (MayHideFinitely(call)) {
    tables[kQueryNorms] = {{p.batch, heads, p.queries, 1}};
    tables[kKeyNorms] = {{p.batch, p.kv_heads, 1, p.keys}};
  }
  return tables;
}

// These are doubles, since the bounds that a plan is made for may be huge.
double CellCount(const CellTable& table) {
  return static_cast<double>(table.extents[0]) * table.extents[1] *
         table.Cells(2) * table.Cells(3);
}

double BytesFor(std::span<const CellTable> tables, double plans) {
  double bytes = plans * sizeof(TilePlan);
  for (const CellTable& table : tables)
    bytes += CellCount(table) * sizeof(Cell);
  return bytes;
}

std::string TermBoundsSource(const ScoreProgram& program,
                             const ScoreTerm& term) {
  std::vector<std::string> of;
  of.reserve(term.of.size());
  for (const int64_t earlier : term.of)
    of.push_back(fmt::format("t{}", earlier));
  const auto apply = [&](attention::bounds::Operation operation, DType from,
                         const std::string& operands) {
    return fmt::format(
        "bounds::Apply(bounds::Operation{{{}}}, bounds::Type{{{}}}, "
        "bounds::Type{{{}}}, {})",
        +operation, +attention::BoundsType(term.type),
        +attention::BoundsType(from), operands);
  };
  constexpr auto kCast = attention::bounds::kCast;
  switch (term.kind) {
    case TermKind::kScore:
      return "score";
    case TermKind::kPosition:
      return apply(kCast, DType::kI64, "at.position");
    case TermKind::kConstant:
      return apply(
          kCast, DType::kI64,
          fmt::format("bounds::Exactly(__longlong_as_double({:#x}ULL))",
                      std::bit_cast<uint64_t>(attention::ValueOf(term))));
    case TermKind::kSide:
      return apply(
          kCast, DType::kF32,
          fmt::format("survey.Elements({0}, PartOf(p.sides[{0}]{1}))",
                      term.side,
                      of.empty() ? ".at, at.box" : ", " + Join(of, ", ")));
    case TermKind::kCast:
    case TermKind::kApply:
      return apply(attention::BoundsOperation(term),
                   program[term.of.back()].type, Join(of, ", "));
    case TermKind::kBatch:
    case TermKind::kHead:
    case TermKind::kQuery:
    case TermKind::kKey:
      break;
  }
  return fmt::format("at.box.along[{}].bounds()", attention::AxisOf(term.kind));
}

}  // namespace

bool RepaysSurvey(const Call& call, Products products, const DeviceInfo& gpu) {
  const attention::Params& p = call.params;
  const double rows = static_cast<double>(p.group) * call.max_queries;
  const double row_bytes = rows * p.batch * p.kv_heads * call.max_keys *
                           (call.head_dim + call.value_dim) *
                           static_cast<double>(SizeOf(call.dtype));
  return MayHideTiles(call) &&
         std::min<double>(rows, call.max_keys) >= kLeastSurveyedLength &&
         row_bytes >=
             kLeastSurveyedUs * RowBytesPerUs(products) * gpu.multiprocessors;
}

std::string BoundsSource(const Call& call) {
  std::string text =
      "  template <class Visit>\n"
      "  static auto WithElements(int tensor, const void* data, Visit visit) "
      "{\n";
  for (int tensor = 0; tensor < attention::kScoreTensors; ++tensor) {
    if (const std::optional<DType> dtype = ScoreTensorType(call, tensor)) {
      text += fmt::format(
          "    if (tensor == {}) return visit(static_cast<const {}*>(data));\n",
          tensor, DeviceType(*dtype));
    }
  }
  text +=
      "    return decltype(visit(static_cast<const float*>(data))){};\n  }\n"
      "  template <class Survey>\n"
      "  static Bounds BoundProgram(const Params& p, const TilePlace& at, "
      "Bounds score, const Survey& survey) {\n";
  std::string result = "score";
  for (size_t i = 0; i < call.program.size(); ++i) {
    result = fmt::format("t{}", i);
    text += fmt::format("    [[maybe_unused]] const Bounds {} = {};\n", result,
                        TermBoundsSource(call.program, call.program[i]));
  }
  return text + fmt::format("    return {};\n  }}\n", result);
}

int64_t SurveyBytes(const Call& call, const FlashConfig& config) {
  const attention::Params& p = call.params;
  const auto row_tiles = static_cast<double>(
      CeilDiv(int64_t{p.group} * call.max_queries, config.block_rows()));
  return static_cast<int64_t>(
      std::min(BytesFor(TablesOf(call),
                        row_tiles * p.batch * p.kv_heads * config.plans()),
               kMostSurveyBytes));
}

absl::StatusOr<const TilePlan*> QueueSurvey(const Call& call,
                                            const FlashConfig& config,
                                            FlashLaunch flash,
                                            const LaunchSite& site,
                                            std::span<std::byte> memory) {
  const attention::Params& p = call.params;
  const std::array tables = TablesOf(call);
  const int64_t count =
      int64_t{flash.row_tiles} * p.batch * p.kv_heads * config.plans();
  if (BytesFor(tables, static_cast<double>(count)) >
      static_cast<double>(memory.size()))
    return nullptr;
  auto* plans = reinterpret_cast<TilePlan*>(memory.data());
  flash.splits = 1;
  SurveyLaunch launch{.cells = reinterpret_cast<Cell*>(plans + count),
                      .plan_count = static_cast<unsigned>(count),
                      .flash = flash};
  for (size_t i = 0; i < tables.size(); ++i) {
    launch.tables[i] = tables[i];
    launch.tables[i].first = launch.cell_count;
    launch.cell_count += static_cast<unsigned>(CellCount(tables[i]));
  }
  const size_t kernel = site.kernels.size() - 1;
  GRAFT_RETURN_IF_ERROR(site.Launch(
      kernel, CeilDiv(launch.cell_count, kSurveyThreads / 32), launch));
  launch.plans = plans;
  GRAFT_RETURN_IF_ERROR(
      site.Launch(kernel, CeilDiv(count, kSurveyThreads / 32), launch));
  return plans;
}

}  // namespace graft::cuda

// Sweeps the blocks of each backward pass over the yardstick, while the other
// pass keeps its own. The first of each list is the one that Graft picks. With
// an argument, it sweeps only the kernel of that name.
#include "graft/backends/catalog.h"
#include "graft/bench/backward.h"
#include "graft/bench/sweep.h"

namespace graft::bench {
namespace {

using cuda::BackwardBlock;
using cuda::Pass;

std::vector<BackwardBlock> Blocks(std::string_view kernel, Pass pass,
                                  int64_t width) {
  const bool wide = width > 64;
  if (kernel == kBackwardTf32) return {{8, 16, 32, 2}};
  if (kernel == kBackwardMma)
    return {wide ? BackwardBlock{8, 16, 64, 2} : BackwardBlock{4, 16, 64, 2}};
  if (pass == Pass::kQueries) {
    if (wide) return {{8, 16, 96, 3, 1}, {8, 16, 64, 5, 1}};
    return {{8, 16, 128, 5, 2}, {12, 16, 64, 8, 2}};
  }
  if (wide) return {{8, 16, 64, 4, 1}, {8, 16, 80, 3, 1}};
  return {{8, 16, 96, 5, 2}, {12, 16, 64, 6, 2}};
}

void AddRows(Backward& backward, const PromptShape& shape,
             std::string_view kernel, std::vector<SweepRow>& rows) {
  const absl::StatusOr<cuda::Launches> chosen = backward.Tune(kernel, {});
  if (!chosen.ok()) return;
  for (const Pass pass : {Pass::kQueries, Pass::kKeys}) {
    SweepRow& row = rows.emplace_back(
        SweepRow{fmt::format("{} {}, {}", shape.ToString(), kernel,
                             pass == Pass::kKeys ? "keys" : "queries")});
    row.Add(backward, chosen);
    for (const BackwardBlock& block : Blocks(kernel, pass, shape.head_dim)) {
      cuda::BackwardTuning tuning;
      tuning[static_cast<size_t>(pass)] = block;
      row.Add(backward, backward.Tune(kernel, tuning));
    }
  }
}

absl::Status SweepAll(Harness& harness, std::string_view only) {
  const std::vector<PromptShape> shapes = BackwardYardstick();
  std::vector<Backward> cases;
  cases.reserve(shapes.size());
  std::vector<SweepRow> rows;
  for (const PromptShape& shape : shapes) {
    if (shape.score != ScoreFunction::kPlain) continue;
    GRAFT_ASSIGN_OR_RETURN(Backward backward, Backward::Create(harness, shape));
    cases.push_back(std::move(backward));
    for (const auto kernel : {kBackwardHopper, kBackwardMma, kBackwardTf32}) {
      if (only.empty() || kernel == only)
        AddRows(cases.back(), shape, kernel, rows);
    }
  }
  return PrintSweep(harness, rows);
}

}  // namespace
}  // namespace graft::bench

int main(int argc, char** argv) {
  return graft::bench::RunSweep([&](graft::bench::Harness& harness) {
    return graft::bench::SweepAll(harness, argc > 1 ? argv[1] : "");
  });
}

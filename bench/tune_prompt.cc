// Sweeps the configurations of the prompt and linear attention kernels over
// their yardsticks. The first of each list is the one that Graft picks. With an
// argument, it sweeps only the kernels whose names start with that.
#include "graft/backends/catalog.h"
#include "graft/bench/prompt.h"
#include "graft/bench/sweep.h"

namespace graft::bench {
namespace {

std::vector<cuda::FlashTuning> Blocks(std::string_view kernel, int64_t width) {
  if (kernel == kFlashTf32)
    return {{}, {.tile_keys = 16}, {.warps = 8}, {.warps = 8, .tile_keys = 64}};
  if (kernel == kFlashPrompt) {
    if (width > 128) return {{}, {.warps = 4, .tile_keys = 32}};
    return {
        {}, {.tile_keys = 32, .stages = 3}, {.warps = 8}, {.warp_rows = 16}};
  }
  if (width > 128) return {{}, {.tile_keys = 64}};
  if (width > 64)
    return {{}, {.stages = 3, .query_stages = 1}, {.tile_keys = 176}};
  return {{}, {.warps = 8}, {.warps = 12}};
}

std::vector<cuda::LinearTuning> Walks(std::string_view kernel, int64_t width) {
  std::vector<cuda::LinearTuning> all = {
      {}, {.opening_share = 0.3}, {.opening_share = 0.6}};
  if (kernel == kLinearChunked) {
    all.insert(all.end(), {{0, 1}, {0, 3, 2}, {64, 1, 3}, {64, 2, 2}});
  } else if (width <= 64) {
    all.insert(all.end(), {{0, 2, 2}, {0, 4, 1}, {0, 6, 1}});
  } else {
    all.push_back({.stages = 2});
  }
  return all;
}

SweepRow Row(Prompt& prompt, const PromptShape& shape,
             const std::string& kernel) {
  SweepRow row{fmt::format("{} {}", shape.ToString(), kernel)};
  if (kernel == kLinearChunked || kernel == kLinearHopper) {
    for (const cuda::LinearTuning& tuning : Walks(kernel, shape.head_dim))
      row.Add(prompt, prompt.Tune(kernel, {.linear = tuning}));
  } else if (kernel == kCudnn || kernel == kCudnnPadded) {
    if (prompt.Runs(kernel))
      row.variants.push_back(
          {kernel, {}, [&prompt, kernel] { return prompt.TimeCall(kernel); }});
  } else if (kernel != kFlashGeneral && kernel != kLinearRecurrent) {
    for (const cuda::FlashTuning& tuning : Blocks(kernel, shape.head_dim)) {
      row.Add(prompt, prompt.Tune(kernel, {.dense = {.tuning = tuning}}));
      if (shape.score != ScoreFunction::kPlain) break;
    }
  }
  return row;
}

absl::Status SweepAll(Harness& harness, std::string_view only) {
  std::vector<PromptShape> shapes = PrefillYardstick();
  for (const PromptShape& shape : LinearYardstick()) shapes.push_back(shape);
  std::vector<Prompt> prompts;
  prompts.reserve(shapes.size());
  std::vector<SweepRow> rows;
  for (const PromptShape& shape : shapes) {
    if (!only.empty() &&
        only.starts_with("linear") != (shape.kind == AttentionKind::kLinear))
      continue;
    GRAFT_ASSIGN_OR_RETURN(Prompt prompt, Prompt::Create(harness, shape));
    prompts.push_back(std::move(prompt));
    GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> kernels,
                           prompts.back().Admitted());
    for (const std::string& kernel : kernels) {
      if (kernel.starts_with(only))
        rows.push_back(Row(prompts.back(), shape, kernel));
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

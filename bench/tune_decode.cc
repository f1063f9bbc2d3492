// Sweeps the flash kernel's configurations over decode shapes. The first of
// each list is the one that the cost model picks; the constants of
// flash_config.cc and flash.cc are fitted to the output. With the argument
// "merge", it sweeps the splits and their merge for shapes with few KV heads.
#include <algorithm>
#include <set>

#include "graft/bench/dense_decode.h"
#include "graft/bench/sweep.h"

namespace graft::bench {
namespace {

using cuda::FlashTuning;

std::vector<DecodeShape> FewKvHeads() {
  return {{1, 32, 1, 128, 32768},   {1, 32, 1, 128, 2048},
          {1, 8, 1, 128, 32768},    {1, 4, 1, 256, 8192},
          {1, 71, 1, 64, 2048},     {1, 12, 2, 128, 32768},
          {1, 28, 4, 128, 16384},   {4, 48, 1, 128, 8192},
          {1, 32, 8, 128, 8192, 4}, {1, 32, 8, 128, 8192, 16}};
}

SweepRow Row(DenseDecode& bench, const DecodeShape& s, bool merge,
             int64_t multiprocessors) {
  SweepRow row{fmt::format("B={} H={}/{} D={} L={} q={}", s.batch, s.heads,
                           s.kv_heads, s.head_dim, s.keys, s.queries)};
  std::set<std::string> seen;
  const auto add = [&](const FlashTuning& tuning) {
    const cuda::DensePlan plan = bench.Plan(tuning);
    const cuda::FlashConfig& config = plan.config();
    const std::string label =
        fmt::format("w{}k{}s{}/{}{}", config.threads() / 32, config.tile_keys,
                    config.stages, plan.grid().splits,
                    plan.grid().merges_apart ? "+merge" : "");
    if (seen.insert(label).second)
      row.variants.push_back({label, plan.Sources(), [&bench, tuning] {
                                return bench.TimeGraft(tuning);
                              }});
  };
  const auto splits = [&](int64_t eighths) {
    return static_cast<int>(std::max<int64_t>(
        eighths * multiprocessors / 8 / (s.batch * s.kv_heads), 1));
  };
  add({});
  if (merge) {
    for (const int64_t eighths : {1, 2, 4, 8}) {
      for (const int launches : {1, 2})
        add({.splits = splits(eighths), .launches = launches});
    }
  } else {
    for (FlashTuning tuning : {FlashTuning{4, 16, 3},
                               {4, 32, 2},
                               {8, 16, 2},
                               {8, 32, 2},
                               {6, 16, 2},
                               {12, 16, 2}}) {
      for (const int64_t eighths : {4, 8, 16}) {
        tuning.splits = splits(eighths);
        add(tuning);
      }
    }
  }
  row.variants.push_back({"read", {}, [&bench] { return bench.TimeRead(); }});
  return row;
}

absl::Status SweepAll(Harness& harness, std::string_view only) {
  const bool merge = only == "merge";
  const std::vector<DecodeShape> shapes =
      merge ? FewKvHeads() : DecodeYardstick();
  std::vector<DenseDecode> cases;
  cases.reserve(shapes.size());
  std::vector<SweepRow> rows;
  for (const DecodeShape& shape : shapes) {
    GRAFT_ASSIGN_OR_RETURN(DenseDecode bench,
                           DenseDecode::Create(harness, shape, shape.keys));
    rows.push_back(Row(cases.emplace_back(std::move(bench)), shape, merge,
                       harness.gpu().limits().multiprocessors));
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

// Sweeps the flash kernel's configurations over the decode yardstick, beside
// the one that the cost model picks. The constants of flash_config.cc and
// flash.cc are fitted to its output.
#include <algorithm>
#include <set>

#include "graft/bench/dense_decode.h"
#include "graft/ir/support/status.h"

namespace graft::bench {
namespace {

std::vector<cuda::FlashTuning> Blocks() {
  return {{4, 16, 3}, {4, 32, 2}, {8, 16, 2},
          {8, 32, 2}, {6, 16, 2}, {12, 16, 2}};
}

absl::Status Sweep(Harness& harness, const DecodeShape& s) {
  GRAFT_ASSIGN_OR_RETURN(DenseDecode bench,
                         DenseDecode::Create(harness, s, s.keys));
  std::vector<cuda::KernelSource> sources;
  for (const cuda::FlashTuning& block : Blocks())
    sources.push_back(FlashSource(bench.Config(block)));
  GRAFT_RETURN_IF_ERROR(harness.gpu().Load(sources).status());
  const auto label = [&](const cuda::FlashTuning& tuning) {
    const cuda::FlashConfig config = bench.Config(tuning);
    return fmt::format("w{}k{}s{}/{}", config.threads() / 32, config.tile_keys,
                       config.stages, bench.Grid(tuning).splits);
  };
  std::set<std::string> seen;
  std::multimap<double, std::string> times;
  for (cuda::FlashTuning tuning : Blocks()) {
    for (const int64_t blocks : {1, 2, 4}) {
      tuning.splits = static_cast<int>(
          std::max<int64_t>(blocks * harness.gpu().limits().multiprocessors /
                                2 / (s.batch * s.kv_heads),
                            1));
      if (!seen.insert(label(tuning)).second) continue;
      GRAFT_ASSIGN_OR_RETURN(const double time,
                             In(label(tuning), bench.TimeGraft(tuning)));
      times.emplace(time, label(tuning));
    }
  }
  GRAFT_ASSIGN_OR_RETURN(const double read, bench.TimeRead());
  GRAFT_ASSIGN_OR_RETURN(const double chosen, bench.TimeGraft());
  fmt::print("B={} H={}/{} D={} L={} q={} read={:.2f} chosen {}={:.2f} |",
             s.batch, s.heads, s.kv_heads, s.head_dim, s.keys, s.queries, read,
             label({}), chosen);
  for (const auto& [time, name] : times) fmt::print(" {}={:.2f}", name, time);
  fmt::print("\n");
  std::fflush(stdout);
  return absl::OkStatus();
}

absl::Status SweepAll() {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(0));
  for (const DecodeShape& shape : DecodeYardstick())
    GRAFT_RETURN_IF_ERROR(Sweep(harness, shape));
  return absl::OkStatus();
}

}  // namespace
}  // namespace graft::bench

int main() {
  const absl::Status status = graft::bench::SweepAll();
  if (!status.ok()) fmt::print(stderr, "{}\n", graft::Message(status));
  return status.ok() ? 0 : 1;
}

// Sweeps the flash kernels over decode shapes. The first of each list is the
// one that the cost model picks; the constants of flash_config.cc, flash.cc,
// ir/split_model.cc and the catalog are fitted to the output.
//
// Usage: tune_decode [blocks | merge | batches | kernels | pages]
#include <deque>

#include "graft/backends/catalog.h"
#include "graft/bench/dense_decode.h"
#include "graft/bench/packed_decode.h"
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

// Batches that do not divide the multiprocessors.
std::vector<DecodeShape> UnevenBatches() {
  std::vector<DecodeShape> shapes = {{17, 32, 4, 128, 2500},
                                     {5, 16, 8, 128, 3000},
                                     {48, 40, 8, 128, 1500},
                                     {9, 32, 8, 64, 8192},
                                     {9, 32, 8, 128, 32768}};
  for (const int64_t batch : {3, 6, 7, 9, 10, 11, 13, 17, 19, 23, 28, 35}) {
    for (const int64_t keys : {2048, 8192})
      shapes.push_back({batch, 32, 8, 128, keys});
  }
  return shapes;
}

// From a few speculative tokens to a short prompt.
std::vector<DecodeShape> ManyRows() {
  std::vector<DecodeShape> shapes;
  for (const auto& [batch, keys] :
       {std::pair(1, 512), {1, 8192}, {8, 1024}, {8, 8192}, {40, 2048}}) {
    for (const auto& [heads, queries] :
         {std::pair(32, 8), {32, 16}, {48, 16}, {64, 16}, {32, 32}, {32, 64}})
      shapes.push_back({batch, heads, 8, 128, keys, queries});
  }
  return shapes;
}

std::string NameOf(const DecodeShape& s) {
  return fmt::format("B={} H={}/{} D={} L={} q={}", s.batch, s.heads,
                     s.kv_heads, s.head_dim, s.keys, s.queries);
}

class DecodeRow {
 public:
  DecodeRow(DenseDecode& bench, const DecodeShape& s, const DeviceInfo& gpu)
      : row{NameOf(s)},
        bench_(bench),
        gpu_(gpu),
        units_(s.batch * s.kv_heads) {}

  void Blocks() {
    Add({});
    for (FlashTuning tuning : {FlashTuning{4, 16, 3},
                               {4, 32, 2},
                               {8, 16, 2},
                               {8, 32, 2},
                               {6, 16, 2},
                               {12, 16, 2}}) {
      for (const int64_t eighths : {4, 8, 16}) {
        tuning.splits = Splits(eighths);
        Add(tuning);
      }
    }
  }

  void Merge() {
    Add({});
    for (const int64_t eighths : {1, 2, 4, 8}) {
      for (const MergePlace merge :
           {MergePlace::kSameLaunch, MergePlace::kOwnLaunch})
        Add({.splits = Splits(eighths), .merge = merge});
    }
  }

  void Batches() {
    Add({});
    for (FlashTuning tuning :
         {FlashTuning{}, {4, 32, 3}, {4, 16, 3}, {4, 16, 2}}) {
      for (const int64_t eighths : {8, 16, 24, 32, 48}) {
        tuning.splits = Splits(eighths);
        Add(tuning);
      }
    }
  }

  // The gate's list, with each estimate.
  void Kernels() {
    const absl::StatusOr<CheckedCall> checked = CheckCall(bench_.Arguments(0));
    if (!checked.ok()) return;
    for (const Admission& each :
         RankKernels(checked->problem, BuiltinKernels(), gpu_)) {
      if (each.kernel == kFlashGeneral || each.kernel.starts_with(kCudnn))
        continue;
      row.Add(bench_, bench_.Tune({}, each.kernel),
              fmt::format("{}~{:.1f}:", each.kernel,
                          each.microseconds.value_or(0)));
    }
  }

  SweepRow row;

 private:
  void Add(const FlashTuning& tuning) { row.Add(bench_, bench_.Tune(tuning)); }
  // Those that give each multiprocessor so many eighths of a block.
  int Splits(int64_t eighths) const {
    return static_cast<int>(
        std::max<int64_t>(eighths * gpu_.multiprocessors / 8 / units_, 1));
  }

  DenseDecode& bench_;
  const DeviceInfo& gpu_;
  int64_t units_;
};

absl::Status Sweep(Harness& harness, const std::vector<DecodeShape>& shapes,
                   void (DecodeRow::*fill)()) {
  std::vector<DenseDecode> cases;
  cases.reserve(shapes.size());
  std::vector<SweepRow> rows;
  for (const DecodeShape& shape : shapes) {
    GRAFT_ASSIGN_OR_RETURN(DenseDecode bench,
                           DenseDecode::Create(harness, shape, shape.keys));
    GRAFT_ASSIGN_OR_RETURN(const double read, bench.TimeRead());
    DecodeRow row(cases.emplace_back(std::move(bench)), shape,
                  harness.gpu().info());
    (row.*fill)();
    row.row.name += fmt::format(" read={:.2f}", read);
    rows.push_back(std::move(row.row));
  }
  return PrintSweep(harness, rows);
}

// Shuffled pages of 16, with one length and with lengths from a tenth of it on.
absl::Status SweepPages(Harness& harness) {
  std::deque<PackedDecode> cases;
  std::vector<SweepRow> rows;
  for (const DecodeShape& s : UnevenBatches()) {
    for (const bool mixed : {false, true}) {
      Extents lengths(s.batch, s.keys);
      for (int64_t i = 0; mixed && i < s.batch; ++i)
        lengths[i] = s.keys * (10 - i * 7 % 10) / 10;
      PackedDecode& bench = cases.emplace_back(
          harness, PackedShape{.lengths = lengths, .page_size = 16, .rows = s});
      GRAFT_RETURN_IF_ERROR(bench.Prepare());
      SweepRow& row =
          rows.emplace_back(SweepRow{NameOf(s) + (mixed ? " mixed" : "")});
      for (const FlashTuning& tuning :
           {FlashTuning{}, {8, 16, 2}, {4, 32, 2}, {4, 16, 3}, {4, 16, 2}})
        row.Add(bench, bench.Tune(tuning));
    }
  }
  return PrintSweep(harness, rows);
}

absl::Status SweepNamed(Harness& harness, std::string_view name) {
  if (name == "blocks")
    return Sweep(harness, DecodeYardstick(), &DecodeRow::Blocks);
  if (name == "merge") return Sweep(harness, FewKvHeads(), &DecodeRow::Merge);
  if (name == "batches")
    return Sweep(harness, UnevenBatches(), &DecodeRow::Batches);
  if (name == "kernels") return Sweep(harness, ManyRows(), &DecodeRow::Kernels);
  if (name == "pages") return SweepPages(harness);
  return InvalidArgument("takes blocks, merge, batches, kernels or pages");
}

}  // namespace
}  // namespace graft::bench

int main(int argc, char** argv) {
  return graft::bench::RunSweep([&](graft::bench::Harness& harness) {
    return graft::bench::SweepNamed(harness, argc > 1 ? argv[1] : "blocks");
  });
}

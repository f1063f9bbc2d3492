#include "graft/ir/split_model.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/arithmetic.h"

namespace graft {
namespace {

// Fitted to sweeps by bench/tune_decode on an H100.
constexpr double kBandwidthShare = 0.95;
constexpr double kBlockBytesPerUs = 50e3;
// How sharply a wave turns from the blocks' limit to the memory's.
constexpr double kSharpness = 48;
constexpr double kUnevenPairs = 0.45;
constexpr double kWaveUs = 1.5;
// A launch that waits starts this much later, on multiprocessors in turn.
constexpr double kWaitUs = 1;
constexpr double kEvenEnough = 1.02;
constexpr double kSpreadBlockBytesPerUs = 60e3;
// An overlapping launch of little more than a block for each doubles up on more
// of them than it must.
constexpr double kCrowding = 1.15;
// A last wave with few blocks starts while others still run, so only this share
// of what it would lose by itself is lost. Fitted on an H200.
constexpr double kLastWaveLoss = 0.6;
constexpr double kArrivalUs = 0.7;
constexpr double kMergeRoundUs = 0.5;
constexpr double kMergeStateUs = 0.02;
// Above the 0.8 measured: the launch also costs when live lengths need no
// split.
constexpr double kMergeLaunchUs = 1.2;
// A merge fetches this many states in a round. In a launch of its own, up to
// kMostLanes lanes share them, so that each has half a round.
constexpr int64_t kRoundStates = 16;
constexpr int64_t kMostLanes = 8;
// With more slices for each thread, the states' bytes count, at this rate, and
// a merge no longer hides behind other work. Fitted to bench/sweep_shapes.py.
constexpr int64_t kFewSlices = 2;
constexpr double kSlicesPerUs = 1.5e6 / 16;

bool HasManySlices(const SplitWork& work) {
  return work.slices > kFewSlices * work.threads;
}

double MergeMicroseconds(const SplitWork& work, int splits, MergePlace merge) {
  if (splits == 1) return 0;
  const bool apart = merge == MergePlace::kOwnLaunch;
  int64_t lanes = 1;
  while (apart && lanes < kMostLanes && lanes * (kRoundStates / 2) < splits)
    lanes *= 2;
  const int64_t states = CeilDiv(splits, lanes);
  const double round =
      kMergeRoundUs * static_cast<double>(CeilDiv(states, kRoundStates)) +
      kMergeStateUs * static_cast<double>(states);
  const int64_t rounds =
      CeilDiv(work.slices * lanes, work.threads * (apart ? splits : 1));
  const int64_t stored =
      HasManySlices(work) ? work.units * splits * work.slices : 0;
  return (apart ? kMergeLaunchUs : kArrivalUs) +
         static_cast<double>(stored) / kSlicesPerUs +
         static_cast<double>(rounds) * round;
}

// With several waves, merges within the launch hide behind other blocks' work.
MergePlace CheapestMerge(const SplitWork& work, int splits) {
  using enum MergePlace;
  return (work.units * splits <= work.slots || HasManySlices(work)) &&
                 MergeMicroseconds(work, splits, kOwnLaunch) <
                     MergeMicroseconds(work, splits, kSameLaunch)
             ? kOwnLaunch
             : kSameLaunch;
}

// The larger of 1 and `demand`, with the corner rounded.
double Saturation(double demand) {
  if (demand < 0.8 || demand > 1.25) return std::max(demand, 1.0);
  return std::pow(1 + std::pow(demand, kSharpness), 1 / kSharpness);
}

double StreamingMicroseconds(const SplitWork& work, const DeviceInfo& gpu,
                             int splits, int64_t blocks, double block_rate) {
  const double rate =
      std::min(block_rate * work.filled, work.computed_bytes_per_us);
  const double demand =
      static_cast<double>(blocks) * rate /
      (kBandwidthShare * gpu.speed.value_or(DeviceSpeed{}).bytes_per_us);
  return work.unit_bytes / splits / rate * Saturation(demand);
}

// How much longer a wave of an overlapping launch takes for where its blocks
// go.
double Unevenness(const SplitWork& work, const DeviceInfo& gpu, int splits,
                  int64_t blocks) {
  const double share = static_cast<double>(blocks) / gpu.multiprocessors;
  if (work.may_wait && blocks == work.units * splits && share > 1 &&
      share < 1.5)
    return kCrowding;
  // Multiprocessors come in pairs that share a path to memory. With some pairs
  // running two blocks and others one, the former finish late.
  const double single = std::max(2 - 2 * share, 0.0);
  return single < 1 ? 1 + kUnevenPairs * single * single : 1;
}

double WaveMicroseconds(const SplitWork& work, const DeviceInfo& gpu,
                        int splits, int64_t blocks) {
  if (blocks == 0) return 0;
  return kWaveUs +
         Unevenness(work, gpu, splits, blocks) *
             StreamingMicroseconds(work, gpu, splits, blocks, kBlockBytesPerUs);
}

}  // namespace

SplitChoice CostOfSplits(const SplitWork& work, const DeviceInfo& gpu,
                         int splits, MergePlace merge) {
  if (merge == MergePlace::kCheapest) merge = CheapestMerge(work, splits);
  const int64_t blocks = work.units * splits;
  const int64_t full_waves = blocks / work.slots;
  const int64_t rest = blocks % work.slots;
  double time = WaveMicroseconds(work, gpu, splits, rest);
  if (full_waves > 0) {
    const double full = WaveMicroseconds(work, gpu, splits, work.slots);
    const double even =
        full * static_cast<double>(rest) / static_cast<double>(work.slots);
    time = full * static_cast<double>(full_waves) + even +
           kLastWaveLoss * (time - even);
  }
  bool waits = false;
  if (work.may_wait && full_waves == 0 &&
      Unevenness(work, gpu, splits, blocks) > kEvenEnough) {
    const double spread = kWaitUs + kWaveUs +
                          StreamingMicroseconds(work, gpu, splits, blocks,
                                                kSpreadBlockBytesPerUs);
    waits = spread < time;
    time = std::min(time, spread);
  }
  return {splits, splits > 1 && merge == MergePlace::kOwnLaunch,
          time + MergeMicroseconds(work, splits, merge), waits};
}

SplitChoice CheapestSplits(const SplitWork& work, const DeviceInfo& gpu,
                           int64_t most_splits, MergePlace merge) {
  SplitChoice best = CostOfSplits(work, gpu, 1, merge);
  for (int splits = 2; splits <= std::min(most_splits, work.slots); ++splits) {
    const SplitChoice choice = CostOfSplits(work, gpu, splits, merge);
    if (choice.microseconds < best.microseconds) best = choice;
  }
  return best;
}

}  // namespace graft

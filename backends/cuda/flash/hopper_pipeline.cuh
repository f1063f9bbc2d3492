// The rings through which the warps of the Hopper kernel hand each other work.
#pragma once

#include "graft/backends/cuda/flash/loader.cuh"
#include "graft/backends/cuda/tile/hopper_ptx.cuh"

namespace graft::cuda {

// Half of the producer warpgroup fills each ring.
inline constexpr int kLoadingWarps = 2;

// One thread's place in a ring of buffers. Each has a barrier for "full" and
// one for "empty", at which `kLanes` lanes of each warp arrive. One is enough
// where only asynchronous units use the data; racecheck follows ordinary
// accesses only through a thread's own arrival.
template <int kStages, int kStageBytes, int kLanes = 1>
class BarrierRing {
 public:
  static constexpr int kBytes = kStages * kStageBytes;
  static constexpr int kBarrierBytes = 16 * kStages;

  BarrierRing(char* buffers, char* barriers)
      : buffers_(buffers), barriers_(SharedAddress(barriers)) {}

  void Init(int reading_warps, int loading_warps = kLoadingWarps) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      InitBarrier(barriers_ + 16 * stage, kLanes * loading_warps);
      InitBarrier(barriers_ + 16 * stage + 8, kLanes * reading_warps);
    }
  }

  unsigned stage() const { return turn_ % kStages; }
  char* buffer() const { return buffers_ + stage() * kStageBytes; }
  unsigned address() const {
    return SharedAddress(buffers_) + stage() * kStageBytes;
  }
  unsigned full() const { return barriers_ + 16 * stage(); }

  void AwaitFull() const { AwaitPhase(full(), turn_ >= kStages); }
  void AwaitEmpty() const { AwaitPhase(full() + 8, turn_ < kStages); }

  // Both move on to the next buffer. TMA may still owe `bytes`.
  void Publish(unsigned bytes = 0) {
    __syncwarp();
    if (threadIdx.x % 32 < kLanes) ArriveExpecting(full(), bytes);
    Advance();
  }
  void Release() {
    __syncwarp();
    ArriveIf(threadIdx.x % 32 < kLanes, full() + 8);
    Advance();
  }

  // For a reader that releases its buffers later, through a copy of the ring.
  void Advance() { turn_ = (turn_ + 1) % (2 * kStages); }

 private:
  char* buffers_;
  unsigned barriers_;
  unsigned turn_ = 0;
};

// A piece of work, with the number of its tiles. The last of those may be
// hidden from all rows of a warpgroup.
template <class Config>
struct Task {
  Work<Config> work;  // No rows: the block is done.
  int tiles;
  int seen[Config::kRowWarps / 4];
  PlainKeys plain[Config::kRowWarps / 4];
};

// The block's shared memory, as one thread sees it.
template <class Config>
struct Pipeline {
  using QueryRing =
      BarrierRing<Config::kQueryStages,
                  Config::kBlockRows * QueryRows<Config>::kPitch, 32>;
  using KeyRing =
      BarrierRing<Config::kStages, Config::kTileKeys * KeyRows<Config>::kPitch>;
  using ValueRing = BarrierRing<Config::kStages,
                                Config::kTileKeys * ValueRows<Config>::kPitch>;
  using Notice = BarrierRing<1, 0, 32>;
  static constexpr int kValues = QueryRing::kBytes + KeyRing::kBytes;
  static constexpr int kBarriers = kValues + ValueRing::kBytes;
  static constexpr int kNotice =
      kBarriers + QueryRing::kBarrierBytes + 2 * KeyRing::kBarrierBytes;
  static constexpr int kTasks = kNotice + Notice::kBarrierBytes;
  // A task is written before its queries have a buffer, and still read after
  // they have given it up.
  static constexpr int kTaskSlots = 4;
  static_assert(kTaskSlots >= Config::kQueryStages + 2 && Config::kStages >= 2);
  static constexpr int kBytes = kBarriers + kHopperNoteBytes;
  static_assert(kTasks + kTaskSlots * sizeof(Task<Config>) <= kBytes);

  explicit Pipeline(char* shared)
      : queries(shared, shared + kBarriers),
        keys(shared + QueryRing::kBytes,
             shared + kNotice - 2 * KeyRing::kBarrierBytes),
        values(shared + kValues, shared + kNotice - KeyRing::kBarrierBytes),
        notice(shared, shared + kNotice),
        tasks(reinterpret_cast<Task<Config>*>(shared + kTasks)) {}

  void Init() const {
    queries.Init(Config::kTeamWarps);
    keys.Init(Config::kRowWarps);
    values.Init(Config::kTeamWarps);
    notice.Init(kLoadingWarps);
    ShowToAsyncUnits();
  }

  Task<Config>& task(unsigned number) const {
    return tasks[number % kTaskSlots];
  }

  // Consumers learn of a task through its queries, and the warps that load
  // tiles through `notice`. Those release it when they will soon want another.
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  Notice notice;
  Task<Config>* tasks;
};

// TMA puts zeros beyond a tensor's end, but knows no live length. A
// tile that runs past that goes by CopyChunk: a stale NaN would survive a zero
// weight.
template <class Config>
bool GoesByTma(const HopperLaunch& launch, int keys, int first_key) {
  return Config::kBoxKeys > 0 && launch.maps_cache &&
         (!Config::kLiveLengths || keys - first_key >= Config::kTileKeys);
}

}  // namespace graft::cuda

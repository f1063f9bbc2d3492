// Bring weights into shared memory for projection.cuh, a stage at a time. The
// blocks take tiles in turn, and a stage is a part of a tile's depth. `Stage`
// lays one out.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/tile/hopper_ptx.cuh"

namespace graft::cuda {

template <class Config>
inline constexpr int kTileParts =
    (Config::kDepth + Config::kStageDepth - 1) / Config::kStageDepth;

// A block's place among its stages.
template <class Config>
struct StageCursor {
  bool has() const { return tile < Config::kTiles; }
  void Advance() {
    if (++part < kTileParts<Config>) return;
    part = 0;
    tile += gridDim.x;
  }

  int tile = blockIdx.x;
  int part = 0;
};

// Each warp copies its share of the depth into a ring of its own.
template <class Config, class Stage, bool kInBulk = Config::kInBulk>
class Ring {
 public:
  static constexpr int kBytes =
      Config::kWarps * Config::kStages * Stage::kBytes;

  Ring(const InstructionParams& p, char* shared)
      : p_(p),
        ring_(shared + threadIdx.x / 32 * Config::kStages * Stage::kBytes) {}

  // Returns whether this thread goes on to multiply.
  bool Start() {
#pragma unroll 1
    for (int stage = 0; stage < Config::kStages; ++stage) Release();
    return true;
  }
  void Hurry() const {}

  const char* AwaitOldest() const {
    AwaitCopies<Config::kStages - 1>();
    __syncwarp();
    return ring_ + oldest_ * Stage::kBytes;
  }

  void Release() {
    __syncwarp();
    if (next_.has()) {
      Stage::Request(p_, next_.tile, next_.part,
                     ring_ + oldest_ * Stage::kBytes);
      next_.Advance();
    }
    CommitCopies();
    oldest_ = oldest_ + 1 == Config::kStages ? 0 : oldest_ + 1;
  }

 private:
  const InstructionParams& p_;
  char* ring_;
  StageCursor<Config> next_;
  int oldest_ = 0;
};

// One more warp has TMA copy the block's stages. A warp's own copies would hold
// up its loads of the rows, and keep it from catching up with the memory.
//
// Weights never change, so they are read while earlier kernels run: a stage at
// a time, which keeps memory busy without delaying those kernels' own reads.
template <class Config, class Stage>
class Ring<Config, Stage, true> {
  static constexpr int kStages = Config::kStages;

 public:
  static constexpr int kBytes = kStages * Stage::kBytes;

  Ring(const InstructionParams& p, char* shared) : p_(p), ring_(shared) {
    __shared__ UInt64 barriers[2 * kStages + 1];
    barriers_ = SharedAddress(barriers);
  }

  bool Start() {
    const bool produces = Uniform(threadIdx.x / 32) == Config::kWarps;
    if (produces && IsElected()) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        InitBarrier(filled(stage), 1);
        InitBarrier(emptied(stage), 32 * Config::kWarps);
      }
      InitBarrier(hurried(), Config::kWarps);
      ShowToAsyncUnits();
    }
    __syncthreads();
    if (produces) Produce();
    return !produces;
  }

  // The rows are there, so the weights are now wanted at full speed.
  void Hurry() const { ArriveIf(threadIdx.x % 32 == 0, hurried()); }

  const char* AwaitOldest() const {
    AwaitPhase(filled(stage_), parity_);
    return ring_ + stage_ * Stage::kBytes;
  }

  void Release() {
    ArriveIf(true, emptied(stage_));
    if (++stage_ < kStages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  unsigned filled(int stage) const { return barriers_ + 8 * stage; }
  unsigned emptied(int stage) const { return filled(kStages + stage); }
  unsigned hurried() const { return filled(2 * kStages); }

  void Produce() const {
    StageCursor<Config> next;
#pragma unroll 1
    for (unsigned count = 0; next.has(); ++count) {
      if (count >= Config::kInFlight) {
        const unsigned earlier = count - Config::kInFlight;
        AwaitPhase(filled(earlier % kStages), earlier / kStages % 2);
      }
      const unsigned stage = count % kStages;
      AwaitPhase(emptied(stage), (count / kStages + 1) % 2);
      if (IsElected()) Fill(stage, next);
      __syncwarp();
      next.Advance();
      if (count >= kStages) continue;
      while (!HasEnded(hurried(), 0) && !HasEnded(filled(stage), 0))
        __nanosleep(30);
      if (count + 1 == kStages || !next.has()) ReadAhead();
      __syncwarp();
    }
  }

  void Fill(unsigned stage, const StageCursor<Config>& at) const {
    const unsigned to = SharedAddress(ring_) + stage * Stage::kBytes;
    unsigned total = 0;
    Stage::EachRun(p_, at.tile, at.part,
                   [&](unsigned offset, const char* from, unsigned bytes) {
                     StreamRun(to + offset, from, bytes, filled(stage));
                     total += bytes;
                   });
    ArriveExpecting(filled(stage), total);
  }

  // Keeps memory busy with a later kernel's weights, while a previous one that
  // reads little is running. Only the first blocks have room beside that. Each
  // waits for one round of lines before it asks for the next.
  void ReadAhead() const {
    constexpr int kRow = 32 * 128;  // Of a line for each lane.
    if (blockIdx.x >= Config::kFirstBlocks) return;
    const auto* first = static_cast<const char*>(p_.ahead[0]);
    const auto* second = static_cast<const char*>(p_.ahead[1]);
#pragma unroll 1
    for (int byte = blockIdx.x * 2 * kRow + threadIdx.x % 32 * 128;
         byte + kRow < p_.ahead_bytes && !HasEnded(hurried(), 0);
         byte += Config::kFirstBlocks * 2 * kRow) {
      PrefetchAndWait(first + byte, first + byte + kRow, second + byte,
                      second + byte + kRow);
    }
  }

  const InstructionParams& p_;
  char* ring_;
  unsigned barriers_;
  int stage_ = 0;
  unsigned parity_ = 0;
};

}  // namespace graft::cuda

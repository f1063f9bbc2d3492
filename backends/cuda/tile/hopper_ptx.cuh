// Wrappers for the instructions that came with Hopper. Later GPUs keep those
// for barriers and copies, and the rest need sm_90a.
#pragma once

#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

inline constexpr int kGroupThreads = 128;  // Of a warpgroup.

// True in one lane of a whole warp. The compiler then knows that there is only
// one, and needs no loop over the lanes around a bulk copy.
inline bool IsElected() {
  unsigned elected;
  asm volatile(
      "{ .reg .pred one; elect.sync _|one, 0xffffffff;\n"
      "selp.u32 %0, 1, 0, one; }"
      : "=r"(elected));
  return elected != 0;
}

// Barriers in shared memory, named by their address there. A phase ends when
// `count` threads have arrived and the announced bytes have too.
inline void InitBarrier(unsigned barrier, unsigned count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier),
               "r"(count)
               : "memory");
}

// A branch in place of the predicate can make the compiler take the loop around
// it for divergent, and then give up its uniform registers.
inline void ArriveIf(bool arrives, unsigned barrier) {
  asm volatile(
      "{ .reg .pred own; setp.ne.u32 own, %1, 0;\n"
      "@own mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
      "r"(unsigned{arrives})
      : "memory");
}

inline void ArriveExpecting(unsigned barrier, unsigned bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
      "r"(bytes)
      : "memory");
}

// Holds the phase open until this thread's CopyChunk calls so far are done.
inline void HoldForCopies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier)
               : "memory");
}

// Returns once the latest phase of this parity has ended. A new barrier counts
// as having ended an odd one.
inline void AwaitPhase(unsigned barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Whether AwaitPhase would return at once.
inline bool HasEnded(unsigned barrier, unsigned parity) {
  unsigned ended;
  asm volatile(
      "{ .reg .pred ended;\n"
      "mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
      "selp.u32 %0, 1, 0, ended; }"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ended != 0;
}

// Counts towards SyncThreadsOf without waiting.
template <int kThreads>
void SignalThreadsOf(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// A barrier for all the threads of a cluster.
inline void SyncCluster() {
  asm volatile(
      "barrier.cluster.arrive.release;\n"
      "barrier.cluster.wait.acquire;" ::
          : "memory");
}

// The same place in the shared memory of that block.
template <class T>
T* InBlockOfCluster(T* own, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
  return own;
}

// Has TMA fetch the box of a tensor map that starts at these
// coordinates, innermost first. Its bytes arrive at the barrier.
inline void CopyBox(unsigned to, const void* map, int x, int y, int z, int w,
                    unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::"
      "bytes [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
      : "memory");
}

// Likewise for a run of bytes, all in multiples of 16.
inline void CopyRun(unsigned to, const void* from, unsigned bytes,
                    unsigned barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// The same for bytes that are read once, and so should leave the L2 cache
// first.
inline void StreamRun(unsigned to, const void* from, unsigned bytes,
                      unsigned barrier) {
  asm volatile(
      "{ .reg .b64 policy;\n"
      "createpolicy.fractional.L2::evict_first.b64 policy;\n"
#if __CUDA_ARCH__ >= 1000
      "cp.async.bulk.shared::cta"
#else
      "cp.async.bulk.shared::cluster"
#endif
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], policy; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// The reverse of LoadMatrices.
inline void StoreMatrices(unsigned row, const uint4& r) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
          row),
      "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w)
      : "memory");
}

// Makes ordinary writes to shared memory, which this thread can see, visible to
// TMA and to warpgroup products.
inline void ShowToAsyncUnits() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Each warpgroup calls one, to move registers from the producer to the others.
template <int kCount>
void LowerRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
void RaiseRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Warpgroup products are issued between these two, and run asynchronously.
inline void BeginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `kPending` committed groups are unfinished.
template <int kPending>
void AwaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across this point.
template <int kGroups>
void Pin(float (&accumulator)[kGroups][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i)
    asm volatile("" : "+f"(accumulator[i / 4][i % 4])::"memory");
}

// Likewise, so that a left factor is written before the next BeginProducts.
inline void Pin(uint4& factor) {
  asm volatile(""
               : "+r"(factor.x), "+r"(factor.y), "+r"(factor.z),
                 "+r"(factor.w));
}

// A product's operand in panels of swizzled 128-byte rows. Only a transposed
// operand spans panels, which are `panel_bytes` apart.
inline UInt64 DescribeOperand(unsigned address, unsigned panel_bytes = 16) {
  constexpr UInt64 kSwizzle128 = UInt64{1} << 62;
  constexpr UInt64 kEightRows = UInt64{8 * 128 / 16} << 32;
  return kSwizzle128 | kEightRows | (address / 16 + (panel_bytes / 16 << 16));
}

}  // namespace graft::cuda

// Wrappers for the PTX instructions that the attention kernels use.
#pragma once

#include "graft/backends/cuda/tile/scalar.cuh"

namespace graft::cuda {

// Lets the next kernel of the stream take its place on the SMs.
inline void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the previous kernel to finish. Before this, the only global memory
// that may be touched is what no running kernel writes.
// The arguments are values that must be computed before the wait, not after.
inline void AwaitPreviousKernelAlone(int a = 0, int b = 0, int c = 0) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::"r"(a), "r"(b), "r"(c) : "memory");
#endif
}

// Both, as most kernels start.
inline void AwaitPreviousKernel(int a = 0, int b = 0, int c = 0) {
  LetNextKernelStart();
  AwaitPreviousKernelAlone(a, b, c);
}

inline unsigned SharedAddress(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// A value that moves in one load or store of `kBytes`.
template <int kBytes>
auto ZeroChunk() {
  if constexpr (kBytes == 16) {
    return uint4{};
  } else if constexpr (kBytes == 8) {
    return uint2{};
  } else if constexpr (kBytes == 4) {
    return 0U;
  } else if constexpr (kBytes == 2) {
    return short{};
  } else {
    return char{};
  }
}

// Copies global to shared memory, or writes zeros without reading if not
// `valid`. Asynchronous where the hardware allows; see AwaitCopies.
template <int kBytes>
void CopyChunk(char* tile, unsigned offset, const char* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global "
        "[%0], [%1], 16, skip; }" ::"r"(SharedAddress(tile) + offset),
        "l"(from), "r"(unsigned{valid})
        : "memory");
  } else if constexpr (kBytes >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(
                     SharedAddress(tile) + offset),
                 "l"(from), "n"(kBytes), "r"(valid ? kBytes : 0)
                 : "memory");
  } else
#endif
  {
    using Chunk = decltype(ZeroChunk<kBytes>());
    *reinterpret_cast<Chunk*>(tile + offset) =
        valid ? *reinterpret_cast<const Chunk*>(from) : Chunk{};
  }
}

// The same for 16 bytes that are read once, and so should leave the L2 cache
// first. `more` is a constant, or differs among the lanes.
inline void StreamChunk(char* tile, unsigned offset, const char* from,
                        bool valid, unsigned more = 0) {
#if __CUDA_ARCH__ >= 800
  UInt64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  // ptxas 13.0 emits an illegal instruction for a hinted copy whose address it
  // takes as a register plus a uniform one. An exclusive or with the thread's
  // second index, which is zero, keeps the address whole.
  const unsigned to = ((SharedAddress(tile) + offset) ^ threadIdx.y) + more;
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
          to),
      "l"(from), "r"(valid ? 16 : 0), "l"(policy)
      : "memory");
#else
  CopyChunk<16>(tile, offset + more, from, valid);
#endif
}

// Has the L2 cache fetch a line.
inline void Prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line) : "memory");
}

// The same for a whole warp, which goes on only once its lines are there.
template <class... Lines>
void PrefetchAndWait(Lines... lines) {
#if __CUDA_ARCH__ >= 800
  const auto load = [](const void* line) {
    unsigned word;
    asm volatile("ld.volatile.global.L2::128B.u32 %0, [%1];"
                 : "=r"(word)
                 : "l"(line)
                 : "memory");
    return word;
  };
  __any_sync(__activemask(), (load(lines) | ...) != 0);
#endif
}

// Closes a group of this thread's copies.
inline void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `kPending` of this thread's groups are unfinished.
template <int kPending>
void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// A barrier for the `kThreads` threads that name the same `id`, from 1 to 15.
template <int kThreads>
void SyncThreadsOf(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// The same, and whether `vote` holds for any of those threads.
template <int kThreads>
bool AnyThreadOf(int id, bool vote) {
  unsigned any;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.u32 own, %1, 0; bar.red.or.pred any, %2, "
      "%3, own; selp.u32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(unsigned{vote}), "r"(id), "n"(kThreads)
      : "memory");
  return any != 0;
}

// Tells the compiler that all lanes have the same value.
inline int Uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

inline constexpr float kLog2E = 1.44269504088896341F;

// 2^x and e^x to about 2 ulp of the exponent.
inline float FastExp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
inline float FastExp(float x) { return FastExp2(x * kLog2E); }

#if __CUDA_ARCH__ >= 800

// Four 8x8 matrices of 16-bit words; each lane gives the address of one row.
inline uint4 LoadMatrices(unsigned row) {
  uint4 r;
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
      : "r"(row)
      : "memory");
  return r;
}

inline uint4 LoadMatricesTransposed(unsigned row) {
  uint4 r;
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
      : "r"(row)
      : "memory");
  return r;
}

inline unsigned TransposeMatrix(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// c[16x8] += a[16x16] * b[16x8]. Floats count as TF32, and go eight deep.
template <class T>
void MultiplyAdd(float* c, const uint4& a, unsigned b0, unsigned b1) {
  if constexpr (kSame<T, float>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else if constexpr (kSame<T, Float16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
}

// c[16x8] += a[16x32] * b[32x8], of unsigned and signed bytes. The sums wrap.
inline void MultiplyAddBytes(unsigned* c, const uint4& a, const uint2& b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

template <class Half>
unsigned PackPair(float low, float high) {
  unsigned pair;
  if constexpr (kSame<Half, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

#if __CUDA_ARCH__ >= 890
// The low two bytes, of fp8, as two f16.
inline unsigned WidenFloat8Pair(unsigned word) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(word)
      : "h"(static_cast<unsigned short>(word)));
  return word;
}
#endif

// Bytes `kFirst` and `kFirst + 2` of a word of int8 or fp8, exactly, as two
// f16.
template <class Byte, int kFirst>
unsigned WidenAlternateBytes(unsigned word) {
  unsigned pair;
  if constexpr (kSame<Byte, Int8>) {
    // The byte, offset by 128, as the mantissa of 1024; then minus 1152.
    pair = __byte_perm(word ^ 0x80808080, 0x64646464, 0x4240 + 0x0101 * kFirst);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
  } else {
#if __CUDA_ARCH__ >= 890
    pair = WidenFloat8Pair(__byte_perm(word, 0, 0x3120) >> 16 * kFirst);
#else
    // The fields move into place, 2^8 too small; only NaN carries into bit 14.
    const unsigned high = word << 8 * (1 - kFirst);
    const unsigned size = (high & 0x7f007f00) >> 1;
    pair = (high & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
#endif
  }
  return pair;
}

#endif

}  // namespace graft::cuda

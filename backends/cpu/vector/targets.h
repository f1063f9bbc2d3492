// Picks the instruction sets that Highway compiles for; include it first.
//
// These are AVX-512, AVX2, NEON and the compiler's baseline. The others would
// gain little for their build time, or have vectors that cannot be put in
// arrays. In every release, a better target has a lower bit.
#pragma once

#if defined(__x86_64__)
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSE4 | HWY_SSSE3)
#elif defined(__aarch64__)
#define HWY_DISABLED_TARGETS (HWY_NEON - 1)
#else
#define HWY_COMPILE_ONLY_SCALAR
#endif

// Comes before every kernel, and gives NVRTC 12.0 to 12.2 what they lack.
#pragma once

#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 3
namespace graft::cuda {

template <class To, class From>
To CopyBits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace graft::cuda

#define __builtin_bit_cast(To, ...) ::graft::cuda::CopyBits<To>(__VA_ARGS__)
#endif

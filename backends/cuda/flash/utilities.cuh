// The small kernels around a direct attention call.
#pragma once

#include "graft/backends/cuda/flash/schedule.cuh"

namespace graft::cuda {

template <class T>
void Copy(const CopyLaunch& launch) {
  AwaitPreviousKernel();
  if (launch.verdicts != nullptr && Refused(launch.verdicts)) return;
  for (Int64 i = Int64{blockIdx.x} * blockDim.x + threadIdx.x; i < launch.count;
       i += Int64{gridDim.x} * blockDim.x) {
    const Int64 row = i / launch.d;
    const Int64 plane = row / launch.c;
    const auto at = [&](const attention::Strided& t) {
      return static_cast<T*>(t.data) + plane / launch.b * t.batch +
             plane % launch.b * t.head + row % launch.c * t.token +
             i % launch.d * t.channel;
    };
    *at(launch.to) = row % launch.c < launch.length ? *at(launch.from) : T{};
    if (launch.lengths != nullptr && row % launch.c == 0 && i % launch.d == 0 &&
        plane % launch.b == 0)
      launch.lengths[plane / launch.b] = launch.length;
  }
}

// A warp to each vector.
template <class T>
void RmsNorm(const NormLaunch& launch) {
  AwaitPreviousKernel();
  const Int64 row = (Int64{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  if (row >= launch.rows) return;
  const auto at = [&](const attention::Strided& t, int channel) {
    return static_cast<T*>(t.data) + row / launch.heads * t.token +
           row % launch.heads * t.head + channel * t.channel;
  };
  float squares = 0;
  for (int channel = threadIdx.x % 32; channel < launch.width; channel += 32) {
    const float x = ToFloat(*at(launch.from, channel));
    squares += x * x;
  }
  const float inverse =
      rsqrtf(SumAcrossLanes(squares) / launch.width + launch.epsilon);
  for (int channel = threadIdx.x % 32; channel < launch.width; channel += 32) {
    *at(launch.to, channel) = Narrow<T>(ToFloat(*at(launch.from, channel)) *
                                        inverse * launch.gain.At(channel));
  }
}

}  // namespace graft::cuda

// A forward and a backward pass through the CuFlash interface. Nothing in it
// names Graft.
#include <algorithm>
#include <iostream>

#include "cuflash/flash_attention.h"

namespace {

constexpr int kBatch = 2;
constexpr int kHeads = 4;
constexpr int kLength = 256;
constexpr int kHeadDim = 64;
constexpr size_t kRows = size_t{kBatch} * kHeads * kLength;
constexpr size_t kSize = kRows * kHeadDim;

bool Succeeded(cuflash::FlashAttentionError error) {
  if (error == cuflash::FlashAttentionError::SUCCESS) return true;
  std::cerr << cuflash::get_error_string(error) << "\n";
  return false;
}

}  // namespace

int main() {
  half* q = nullptr;
  if (const cudaError_t error =
          cudaMallocManaged(&q, (8 * kSize + kRows) * sizeof(half));
      error != cudaSuccess) {
    std::cerr << "no usable GPU: " << cudaGetErrorString(error) << "\n";
    return 2;
  }
  half *k = q + kSize, *v = k + kSize, *d_o = v + kSize, *o = d_o + kSize;
  half *d_q = o + kSize, *d_k = d_q + kSize, *d_v = d_k + kSize;
  half* l = d_v + kSize;
  for (size_t i = 0; i < 3 * kSize; ++i)
    q[i] = __float2half(std::sin(static_cast<float>(i)));
  std::fill_n(d_o, kSize, __float2half(1));

  const float scale = 1.0F / std::sqrt(static_cast<float>(kHeadDim));
  if (!Succeeded(cuflash::flash_attention_forward(q, k, v, o, l, kBatch, kHeads,
                                                  kLength, kHeadDim, scale,
                                                  /*causal=*/true)) ||
      !Succeeded(cuflash::flash_attention_backward(
          q, k, v, o, l, d_o, d_q, d_k, d_v, kBatch, kHeads, kLength, kHeadDim,
          scale, /*causal=*/true)) ||
      cudaDeviceSynchronize() != cudaSuccess)
    return 1;

  // Each query's weights sum to 1, so with dO = 1 the mean of dV is 1.
  double sum = 0;
  for (size_t i = 0; i < kSize; ++i) sum += __half2float(d_v[i]);
  std::cout << "the mean of dV is " << sum / kSize << "\n";
  cudaFree(q);
  return std::abs(sum / kSize - 1) < 1e-3 ? 0 : 1;
}

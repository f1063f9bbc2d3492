// The benchmarks behind `graft bench cpu`. Times are in microseconds, the best
// of many calls on data that rotates past the caches.
#pragma once

#include <vector>

#include "graft/bench/suites.h"
#include "graft/ir/graph.h"
#include "graft/passes/arm_request.h"

namespace graft::bench {

struct CpuTimes {
  double read = 0;  // Of the cache or the weights, and nothing else.
  double graft = 0;
};

// [rows, depth] times weights of [depth, columns].
struct ProductShape {
  int64_t rows = 1;
  int64_t depth = 0;
  int64_t columns = 0;
  DType dtype = DType::kF32;
  bool transposed = false;  // The weights are stored as [columns, depth].
};

std::vector<DecodeShape> CpuAttentionYardstick();
std::vector<ProductShape> CpuProductYardstick();

// Both check their result against fp64 first; a wrong one is a DataLoss error.
// Attention is causal.
absl::StatusOr<CpuTimes> MeasureCpuAttention(const DecodeShape& shape);
absl::StatusOr<CpuTimes> MeasureCpuProduct(const ProductShape& shape);

// The time to read this many bytes from main memory, on all threads.
absl::StatusOr<double> CpuReadTime(int64_t bytes);

struct Generation {
  int fused_sites = 0;
  double prompt = 0;  // Until the first token.
  double token = 0;   // The mean of a run.
  std::vector<int64_t> prompt_tokens;
  std::vector<int64_t> tokens;
};

// Feeds the tokens 1, 2, 3 and so on, then generates greedily.
absl::StatusOr<Generation> MeasureCpuGeneration(const Graph& model,
                                                const ArmRequest& arm,
                                                int64_t prompt, int64_t count);

}  // namespace graft::bench

// Times an engine on a GPU. Times are in microseconds, by the host's clock.
#pragma once

#include "graft/runtime/engine.h"

namespace graft::bench {

struct EngineSettings {
  EngineOptions engine;  // The capacity grows to what is needed.
  int64_t requests = 1000;
  int64_t context = 1024;  // Of the request that runs alone.
  int64_t long_prompt = 8192;
};

struct RequestLengths {
  int64_t prompt = 0;
  int64_t answer = 0;
};

struct EngineResult {
  // What the GPU reaches with a plain read, and with a large product.
  double bytes_per_us = 0;
  double flops_per_us = 0;

  // All requests arrive at once.
  std::vector<RequestLengths> requests;
  double time = 0;
  // For each step, the longer of its products and a read of the weights, and
  // then a read of the keys and values that it attends to.
  double roofline = 0;
  EngineStats stats;

  // A step of one request, and a decoder's.
  double step_time = 0;
  double decoder_step_time = 0;
  // To the first token of the long prompt; and with its first 90% cached.
  double prompt_time = 0;
  double prompt_flops = 0;
  double cached_time = 0;
  // A step of many requests, and how much of it the host works.
  int64_t crowd = 0;
  double crowd_time = 0;
  double host_time = 0;
  int64_t checked_tokens = 0;  // Of those steps.
};

absl::StatusOr<EngineResult> MeasureEngine(int gpu, const Graph& model,
                                           const EngineSettings& settings);

}  // namespace graft::bench

// Decode attention over contiguous caches.
#pragma once

#include "graft/bench/harness.h"

namespace graft::bench {

class DenseDecode {
 public:
  // `capacity` is the length of the key axis, of which `shape.keys` are live.
  static absl::StatusOr<DenseDecode> Create(Harness& harness,
                                            const DecodeShape& shape,
                                            int64_t capacity);

  FlashArguments Arguments(int64_t turn, std::string_view kernel = "") const;
  // Below the capacity, these read the live length from device memory, as the
  // `attention` op does.
  absl::StatusOr<cuda::Launches> Tune(const cuda::FlashTuning& tuning,
                                      std::string_view kernel = "") const;

  // Each checks its result first. The first is the public call, on all keys.
  absl::StatusOr<CallTimes> TimeCall(std::string_view kernel = "");
  absl::StatusOr<CallTimes> Time(const cuda::Launches& launches);
  absl::StatusOr<double> TimeRead();
  // Of the last result checked.
  double error() const { return error_; }

 private:
  DenseDecode(Harness& harness, const DecodeShape& shape, int64_t capacity)
      : harness_(&harness), shape_(shape), capacity_(capacity) {}

  KernelCall WithLiveLength(KernelCall call) const;
  absl::Status ComputeExpected();
  absl::StatusOr<CallTimes> CheckAndTime(const Turn& call);

  Harness* harness_;
  DecodeShape shape_;
  int64_t capacity_;
  Rotation caches_;  // Keys, then values.
  Buffer query_;
  Buffer output_;
  Buffer length_;

  // For the first and the last KV head of the batch.
  std::vector<std::vector<double>> expected_;
  double error_ = 0;
};

}  // namespace graft::bench

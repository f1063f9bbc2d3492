// Decode attention over contiguous caches, as the `attention` op runs it.
#pragma once

#include "graft/bench/harness.h"
#include "graft/bench/suites.h"

namespace graft::bench {

class DenseDecode {
 public:
  // `capacity` is the length of the key axis, of which `shape.keys` are live.
  // If they differ, the kernel reads the live length from device memory.
  static absl::StatusOr<DenseDecode> Create(Harness& harness,
                                            const DecodeShape& shape,
                                            int64_t capacity);

  cuda::DensePlan Plan(const cuda::FlashTuning& tuning) const;

  // Each checks its result first.
  absl::StatusOr<double> TimeGraft(const cuda::FlashTuning& tuning = {});
  absl::StatusOr<double> TimeCudnn();
  absl::StatusOr<double> TimeRead();
  // Of the last result checked.
  double error() const { return error_; }

 private:
  DenseDecode(Harness& harness, const DecodeShape& shape, int64_t capacity)
      : harness_(&harness), shape_(shape), capacity_(capacity) {}

  struct Tensors {
    TensorRef query;
    TensorRef key;
    TensorRef value;
    TensorRef output;
  };

  Tensors Operands(int64_t turn) const;
  attention::Call Call(int64_t turn) const;
  float scale() const;
  absl::Status ComputeExpected();
  absl::StatusOr<double> CheckAndTime(const cuda::DensePlan& plan);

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

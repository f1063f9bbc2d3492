// One query for each request, through the packed call with its index checks.
#pragma once

#include "graft/bench/harness.h"

namespace graft::bench {

struct PackedShape {
  Extents lengths;
  int64_t page_size = 0;             // 0: continuous.
  std::optional<DType> cache_dtype;  // By default that of the queries.
  bool batch_invariant = false;
  bool appends = false;  // With rotary embedding and norm.
  DecodeShape rows;      // Only its heads, their width and its type count.
};

class PackedDecode {
 public:
  PackedDecode(Harness& harness, PackedShape shape)
      : harness_(harness), shape_(std::move(shape)) {}

  // It checks the result first.
  absl::StatusOr<CallTimes> Time();
  // For sweeps, after Prepare.
  absl::Status Prepare();
  absl::StatusOr<cuda::Launches> Tune(const cuda::FlashTuning& tuning) const {
    return harness_.Tune(CheckCall(At(0)), {.dense = {.tuning = tuning}});
  }
  absl::StatusOr<CallTimes> Time(const cuda::Launches& launches);
  // After either.
  absl::StatusOr<double> TimeRead() {
    return harness_.ReadLimit(caches_, caches_.bytes);
  }

 private:
  int64_t Batch() const { return std::ssize(shape_.lengths); }
  int64_t Longest() const { return std::ranges::max(shape_.lengths); }
  bool Quantised() const { return SizeOf(cache_dtype_) == 1; }

  absl::Status Put(TensorRef& target, const Tensor& tensor);
  absl::Status PutRandom(TensorRef& target, DType dtype, const Extents& shape,
                         float spread = 1);
  absl::Status PutTable();
  absl::StatusOr<CallTimes> CheckAndTime(const Turn& call);
  VarlenArguments At(int64_t turn) const;
  absl::StatusOr<Tensor> DownloadLastHead(const TensorRef& cache) const;
  absl::StatusOr<Tensor> DownloadLastGroup(const TensorRef& rows) const;
  absl::StatusOr<reference::Array> ExpectedOfLastGroup() const;

  Harness& harness_;
  PackedShape shape_;
  int64_t heads_ = shape_.rows.heads;
  int64_t kv_heads_ = shape_.rows.kv_heads;
  int64_t width_ = shape_.rows.head_dim;
  DType cache_dtype_ = shape_.cache_dtype.value_or(shape_.rows.dtype);
  Extents cache_shape_;
  Extents last_pages_;
  Rotation caches_;
  std::vector<Buffer> buffers_;
  VarlenArguments base_;
  reference::Array expected_;
};

}  // namespace graft::bench

// A pool of KV blocks that requests take from as they grow.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "graft/runtime/attention.h"

namespace graft {

struct PagedKvCacheOptions {
  int64_t layers = 1;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;  // 0: as head_dim.
  DType dtype = DType::kBF16;
  int64_t block_size = 16;   // In tokens.
  int64_t blocks = 0;        // Of the pool; each has room in every layer.
  int64_t max_requests = 0;  // In one step.
  int64_t max_blocks_per_request = 0;  // Held at one time.
  // If positive, blocks that no later query can see through a window of this
  // many keys go back to the pool. Those of the first `kept_prefix` keys stay.
  int64_t sliding_window = 0;
  int64_t kept_prefix = 0;
};

// It is not thread-safe. A call that fails changes nothing.
class PagedKvCache {
 public:
  using RequestId = int64_t;

  struct Growth {
    RequestId request = 0;
    int64_t tokens = 0;
  };

  // In device memory, at the same addresses in every step, so that a captured
  // call follows them.
  struct StepIndices {
    TensorRef cu_seqlens_q;
    TensorRef cu_seqlens_k;
    TensorRef kvcache_start;
    TensorRef kv_position_offset;
    TensorRef kept_prefix;
    int64_t max_seqlen_q = 0;
    int64_t max_seqlen_k = 0;
  };

  static absl::StatusOr<PagedKvCache> Create(
      std::shared_ptr<Device> device, const PagedKvCacheOptions& options);

  // A new, empty request. Ids are never used twice.
  RequestId Allocate();
  absl::Status Free(RequestId request);

  // Makes room for each request's new tokens, which are packed in this order,
  // and returns once the indices are on the device. Calls of the step before
  // must be done, or on the device's own queue. RESOURCE_EXHAUSTED if the pool
  // runs out.
  absl::StatusOr<StepIndices> Grow(std::span<const Growth> step);

  // Fills in everything of a layer's call that the cache determines.
  absl::Status Attach(const StepIndices& indices, int64_t layer,
                      VarlenArguments& arguments) const;

  // Tokens so far, dropped ones included.
  absl::StatusOr<int64_t> Length(RequestId request) const;
  int64_t free_blocks() const { return std::ssize(free_); }

 private:
  struct Request {
    std::vector<int64_t> blocks;
    int64_t length = 0;
    int64_t dropped = 0;  // In tokens.
  };

  PagedKvCache() = default;

  absl::StatusOr<const Request*> Find(RequestId request) const;
  void DropHiddenBlocks(Request& request, std::vector<int64_t>& pool) const;
  absl::StatusOr<StepIndices> Publish(
      std::span<const Growth> step,
      const std::map<RequestId, Request>& grown) const;

  std::shared_ptr<Device> device_;
  PagedKvCacheOptions options_;
  std::vector<Buffer> layers_;  // Keys, values, keys, ...
  Buffer indices_;
  std::vector<int64_t> free_;
  std::map<RequestId, Request> requests_;
  RequestId next_id_ = 0;
};

}  // namespace graft

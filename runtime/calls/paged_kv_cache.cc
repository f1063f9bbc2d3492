#include "graft/runtime/paged_kv_cache.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/plan.h"

namespace graft {
namespace {

// Where the index tensors lie in their one i64 buffer.
struct IndexLayout {
  explicit IndexLayout(const PagedKvCacheOptions& options)
      : key_starts(query_starts + options.max_requests + 1),
        offsets(key_starts + options.max_requests + 1),
        table(offsets + options.max_requests),
        size(table + options.max_requests * options.max_blocks_per_request) {}

  int64_t kept_prefix = 0;
  int64_t query_starts = 1;
  int64_t key_starts;
  int64_t offsets;
  int64_t table;
  int64_t size;
};

Extents PoolShape(const PagedKvCacheOptions& options, size_t buffer) {
  return {options.blocks, options.block_size, options.kv_heads,
          buffer % 2 == 0 ? options.head_dim : options.value_dim};
}

absl::Status CheckOptions(const PagedKvCacheOptions& o) {
  for (const auto& [name, value, least] :
       {std::tuple("layers", o.layers, 1),
        {"kv_heads", o.kv_heads, 1},
        {"head_dim", o.head_dim, 1},
        {"value_dim", o.value_dim, 0},
        {"block_size", o.block_size, 1},
        {"blocks", o.blocks, 1},
        {"max_requests", o.max_requests, 1},
        {"max_blocks_per_request", o.max_blocks_per_request, 1},
        {"sliding_window", o.sliding_window, 0},
        {"kept_prefix", o.kept_prefix, 0}}) {
    if (const Range allowed{least, kMaxSymbolValue}; !allowed.Contains(value)) {
      return InvalidArgument("paged KV cache: {} is {}, outside {}", name,
                             value, allowed.ToString());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PagedKvCache> PagedKvCache::Create(
    std::shared_ptr<Device> device, const PagedKvCacheOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckOptions(options));
  PagedKvCache cache;
  cache.options_ = options;
  if (options.value_dim == 0) cache.options_.value_dim = options.head_dim;
  while (std::ssize(cache.layers_) < 2 * options.layers) {
    const Extents shape = PoolShape(cache.options_, cache.layers_.size());
    GRAFT_ASSIGN_OR_RETURN(
        cache.layers_.emplace_back(),
        In("paged KV cache",
           AllocateFor(*device, {options.dtype, {shape.begin(), shape.end()}},
                       {})));
  }
  GRAFT_ASSIGN_OR_RETURN(
      cache.indices_,
      In("paged KV cache",
         AllocateFor(*device, {DType::kI64, {IndexLayout(options).size}}, {})));
  cache.free_.resize(options.blocks);
  std::iota(cache.free_.rbegin(), cache.free_.rend(), 0);
  cache.device_ = std::move(device);
  return cache;
}

PagedKvCache::RequestId PagedKvCache::Allocate() {
  requests_[next_id_] = {};
  return next_id_++;
}

absl::StatusOr<const PagedKvCache::Request*> PagedKvCache::Find(
    RequestId request) const {
  const auto found = requests_.find(request);
  if (found == requests_.end())
    return InvalidArgument("request {} is not in the cache", request);
  return &found->second;
}

absl::Status PagedKvCache::Free(RequestId request) {
  GRAFT_ASSIGN_OR_RETURN(const Request* found, Find(request));
  free_.insert(free_.end(), found->blocks.begin(), found->blocks.end());
  requests_.erase(request);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> PagedKvCache::Length(RequestId request) const {
  GRAFT_ASSIGN_OR_RETURN(const Request* found, Find(request));
  return found->length;
}

void PagedKvCache::DropHiddenBlocks(Request& request,
                                    std::vector<int64_t>& pool) const {
  if (options_.sliding_window == 0) return;
  const int64_t size = options_.block_size;
  const int64_t kept = CeilDiv(options_.kept_prefix, size);
  // The next query is at `length`, and sees the keys from here on.
  const int64_t first_seen =
      request.length - request.dropped - options_.sliding_window + 1;
  if (first_seen / size <= kept) return;
  const auto begin = request.blocks.begin() + kept;
  const auto end = request.blocks.begin() + first_seen / size;
  pool.insert(pool.end(), begin, end);
  request.dropped += (end - begin) * size;
  request.blocks.erase(begin, end);
}

absl::StatusOr<PagedKvCache::StepIndices> PagedKvCache::Grow(
    std::span<const Growth> step) {
  if (std::ssize(step) > options_.max_requests)
    return InvalidArgument("a step of {} requests is above max_requests {}",
                           step.size(), options_.max_requests);
  std::map<RequestId, Request> grown;
  std::vector<int64_t> returned;
  for (const auto& [id, tokens] : step) {
    GRAFT_ASSIGN_OR_RETURN(const Request* request, Find(id));
    if (!Range{}.Contains(tokens))
      return InvalidArgument("request {} cannot grow by {} tokens", id, tokens);
    if (!grown.emplace(id, *request).second)
      return InvalidArgument("request {} is in the step twice", id);
    DropHiddenBlocks(grown[id], returned);
  }
  auto unused = free_.rbegin();
  for (const auto& [id, tokens] : step) {
    Request& request = grown[id];
    request.length += tokens;
    const int64_t needed =
        (request.length - request.dropped + options_.block_size - 1) /
        options_.block_size;
    if (needed > options_.max_blocks_per_request) {
      return OutOfRange(
          "request {} would hold {} blocks, above max_blocks_per_request {}",
          id, needed, options_.max_blocks_per_request);
    }
    while (std::ssize(request.blocks) < needed) {
      if (returned.empty() && unused == free_.rend()) {
        return ResourceExhausted(
            "the pool of {} blocks runs out at request {}, with {} free before "
            "the step",
            options_.blocks, id, free_.size());
      }
      request.blocks.push_back(returned.empty() ? *unused++ : returned.back());
      if (!returned.empty()) returned.pop_back();
    }
  }
  GRAFT_ASSIGN_OR_RETURN(StepIndices indices, Publish(step, grown));
  free_.erase(unused.base(), free_.end());
  free_.insert(free_.end(), returned.begin(), returned.end());
  for (auto& [id, request] : grown) requests_[id] = std::move(request);
  return indices;
}

absl::StatusOr<PagedKvCache::StepIndices> PagedKvCache::Publish(
    std::span<const Growth> step,
    const std::map<RequestId, Request>& grown) const {
  const IndexLayout layout(options_);
  const int64_t count = std::ssize(step);
  const int64_t row = options_.max_blocks_per_request;
  // Requests beyond the step's are empty, for a call captured with more.
  std::vector<int64_t> words(layout.table);
  words.resize(layout.size, -1);
  words[layout.kept_prefix] = options_.kept_prefix;
  const auto tensor = [&](int64_t start, Extents shape) {
    return TensorRef::Dense(static_cast<int64_t*>(indices_.get()) + start,
                            DType::kI64, std::move(shape));
  };
  StepIndices indices{tensor(layout.query_starts, {count + 1}),
                      tensor(layout.key_starts, {count + 1}),
                      tensor(layout.table, {count, row}),
                      tensor(layout.offsets, {count}),
                      tensor(layout.kept_prefix, {})};
  const Request none;
  for (int64_t b = 0; b < options_.max_requests; ++b) {
    const Request& request = b < count ? grown.at(step[b].request) : none;
    const int64_t queries = b < count ? step[b].tokens : 0;
    const int64_t keys = request.length - request.dropped;
    words[layout.query_starts + b + 1] =
        words[layout.query_starts + b] + queries;
    words[layout.key_starts + b + 1] = words[layout.key_starts + b] + keys;
    words[layout.offsets + b] = request.dropped;
    std::copy(request.blocks.begin(), request.blocks.end(),
              words.begin() + layout.table + b * row);
    indices.max_seqlen_q = std::max(indices.max_seqlen_q, queries);
    indices.max_seqlen_k = std::max(indices.max_seqlen_k, keys);
  }
  GRAFT_RETURN_IF_ERROR(device_->Write(indices_.get(), words.data(),
                                       layout.size * SizeOf(DType::kI64)));
  // A read waits for the queue, so other streams see the indices too.
  GRAFT_RETURN_IF_ERROR(device_->Read(words.data(), indices_.get(), 0));
  return indices;
}

absl::Status PagedKvCache::Attach(const StepIndices& indices, int64_t layer,
                                  VarlenArguments& arguments) const {
  if (layer < 0 || layer >= options_.layers)
    return InvalidArgument("layer {} is outside the cache's {} layers", layer,
                           options_.layers);
  arguments.past_key = TensorRef::Dense(layers_[2 * layer].get(),
                                        options_.dtype, PoolShape(options_, 0));
  arguments.past_value = TensorRef::Dense(
      layers_[2 * layer + 1].get(), options_.dtype, PoolShape(options_, 1));
  if (arguments.key.present()) {
    arguments.out_present_key = arguments.past_key;
    arguments.out_present_value = arguments.past_value;
  }
  arguments.cu_seqlens_q = indices.cu_seqlens_q;
  arguments.cu_seqlens_k = indices.cu_seqlens_k;
  arguments.kvcache_start = indices.kvcache_start;
  arguments.options.max_seqlen_q = indices.max_seqlen_q;
  arguments.options.max_seqlen_k = indices.max_seqlen_k;
  if (options_.sliding_window > 0) {
    arguments.options.sliding_window = options_.sliding_window;
    arguments.kept_prefix = indices.kept_prefix;
    arguments.kv_position_offset = indices.kv_position_offset;
  }
  return absl::OkStatus();
}

}  // namespace graft

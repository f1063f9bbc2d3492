#include "graft/bench/packed_decode.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace graft::bench {
namespace {

// 8-bit caches use most of their range.
constexpr float kByteSpread = 32;

}  // namespace

absl::StatusOr<CallTimes> PackedDecode::Time() {
  GRAFT_RETURN_IF_ERROR(Prepare());
  GRAFT_RETURN_IF_ERROR(harness_.Call(At(0), IndexErrors::kReturned));
  return CheckAndTime([&](int64_t turn) { return harness_.Call(At(turn)); });
}

absl::StatusOr<CallTimes> PackedDecode::Time(const cuda::Launches& launches) {
  GRAFT_ASSIGN_OR_RETURN(const PlanRunner run, harness_.Load(launches));
  return CheckAndTime([&](int64_t turn) {
    GRAFT_ASSIGN_OR_RETURN(const KernelCall call, BindCall(At(turn)));
    return run(call);
  });
}

absl::StatusOr<CallTimes> PackedDecode::CheckAndTime(const Turn& call) {
  const TensorRef& output = base_.output;
  GRAFT_RETURN_IF_ERROR(harness_.gpu().Fill(
      output.data, 0xff, output.size() * SizeOf(output.dtype),
      harness_.stream()));
  GRAFT_RETURN_IF_ERROR(call(0));
  GRAFT_ASSIGN_OR_RETURN(const Tensor got, DownloadLastGroup(output));
  // The first call may have appended to the cache.
  if (expected_.values.empty()) {
    GRAFT_ASSIGN_OR_RETURN(expected_, ExpectedOfLastGroup());
  }
  GRAFT_RETURN_IF_ERROR(CheckResult(got, expected_).status());
  return harness_.TimeBothWays(caches_.turns(), call);
}

absl::Status PackedDecode::Put(TensorRef& target, const Tensor& tensor) {
  GRAFT_ASSIGN_OR_RETURN(buffers_.emplace_back(), harness_.Upload(tensor));
  target =
      TensorRef::Dense(buffers_.back().get(), tensor.dtype(), tensor.shape());
  return absl::OkStatus();
}

absl::Status PackedDecode::PutRandom(TensorRef& target, DType dtype,
                                     const Extents& shape, float spread) {
  GRAFT_ASSIGN_OR_RETURN(buffers_.emplace_back(),
                         harness_.Random(dtype, Product(shape), spread));
  target = TensorRef::Dense(buffers_.back().get(), dtype, shape);
  return absl::OkStatus();
}

// Hands out the pool's pages in a shuffled order.
absl::Status PackedDecode::PutTable() {
  const int64_t size = shape_.page_size;
  const int64_t entries = CeilDiv(Longest(), size);
  Extents pool;
  for (const int64_t length : shape_.lengths)
    pool.resize(pool.size() + CeilDiv(length, size));
  std::iota(pool.begin(), pool.end(), 0);
  std::shuffle(pool.begin(), pool.end(), std::mt19937(pool.size()));
  cache_shape_ = {std::ssize(pool), size, kv_heads_, width_};
  Tensor table = Tensor::FromInts(DType::kI32, {Batch(), entries}, {-1});
  auto next = pool.begin();
  for (int64_t b = 0; b < Batch(); ++b) {
    for (int64_t entry = 0; entry * size < shape_.lengths[b]; ++entry)
      table.SetInt(b * entries + entry, *next++);
  }
  last_pages_.assign(next - CeilDiv(shape_.lengths.back(), size), next);
  return Put(base_.kvcache_start, table);
}

absl::Status PackedDecode::Prepare() {
  Extents starts(Batch() + 1);
  std::iota(starts.begin(), starts.end(), 0);
  GRAFT_RETURN_IF_ERROR(
      Put(base_.cu_seqlens_q,
          Tensor::FromInts(DType::kI32, {Batch() + 1}, starts)));
  std::partial_sum(shape_.lengths.begin(), shape_.lengths.end(),
                   starts.begin() + 1);
  GRAFT_RETURN_IF_ERROR(
      Put(base_.cu_seqlens_k,
          Tensor::FromInts(DType::kI32, {Batch() + 1}, starts)));
  for (TensorRef* rows : {&base_.query, &base_.output})
    GRAFT_RETURN_IF_ERROR(
        PutRandom(*rows, shape_.rows.dtype, {Batch(), heads_, width_}));
  cache_shape_ = {Batch(), kv_heads_, Longest(), width_};
  if (shape_.page_size > 0) GRAFT_RETURN_IF_ERROR(PutTable());
  GRAFT_ASSIGN_OR_RETURN(
      caches_, harness_.RandomRotation(cache_dtype_, 2 * Product(cache_shape_),
                                       Quantised() ? kByteSpread : 1));
  if (Quantised())
    GRAFT_RETURN_IF_ERROR(
        Put(base_.k_scale,
            Tensor::FromDoubles(DType::kF32, {}, {1 / kByteSpread})));
  base_.v_scale = base_.k_scale;
  base_.options = {.max_seqlen_q = 1,
                   .batch_invariant = shape_.batch_invariant};
  if (!shape_.appends) return absl::OkStatus();
  for (TensorRef* rows : {&base_.key, &base_.value})
    GRAFT_RETURN_IF_ERROR(
        PutRandom(*rows, shape_.rows.dtype, {Batch(), kv_heads_, width_}));
  for (TensorRef* table : {&base_.rope_cos, &base_.rope_sin})
    GRAFT_RETURN_IF_ERROR(
        PutRandom(*table, DType::kF32, {Longest(), width_ / 2}));
  for (TensorRef* gain : {&base_.q_norm_gain, &base_.k_norm_gain})
    GRAFT_RETURN_IF_ERROR(PutRandom(*gain, DType::kF32, {width_}));
  base_.options.qk_norm_eps = 1e-6;
  return absl::OkStatus();
}

VarlenArguments PackedDecode::At(int64_t turn) const {
  VarlenArguments a = base_;
  a.past_key = TensorRef::Dense(caches_.At(turn), cache_dtype_, cache_shape_);
  a.past_value = TensorRef::Dense(a.past_key.At(a.past_key.size()),
                                  cache_dtype_, cache_shape_);
  if (shape_.appends)
    std::tie(a.out_present_key, a.out_present_value) =
        std::pair(a.past_key, a.past_value);
  return a;
}

// The last request's last KV head, as a continuous cache of one slot.
absl::StatusOr<Tensor> PackedDecode::DownloadLastHead(
    const TensorRef& cache) const {
  const int64_t keys = shape_.lengths.back();
  const Extents shape = {1, 1, keys, width_};
  if (shape_.page_size == 0)
    return harness_.Download(cache.At(cache.size() - cache.strides[1]),
                             cache.dtype, shape);
  Tensor head(cache.dtype, shape);
  for (int64_t first = 0; first < keys; first += shape_.page_size) {
    GRAFT_ASSIGN_OR_RETURN(
        const Tensor page,
        harness_.Download(
            cache.At(last_pages_[first / shape_.page_size] * cache.strides[0]),
            cache.dtype, {cache.strides[0]}));
    for (int64_t i = 0; i < std::min(shape_.page_size, keys - first) * width_;
         ++i) {
      head.SetDouble(
          first * width_ + i,
          page.GetDouble((i / width_ * kv_heads_ + kv_heads_ - 1) * width_ +
                         i % width_));
    }
  }
  return head;
}

absl::StatusOr<Tensor> PackedDecode::DownloadLastGroup(
    const TensorRef& rows) const {
  const Extents group = {1, heads_ / kv_heads_, width_};
  return harness_.Download(rows.At(rows.size() - Product(group)), rows.dtype,
                           group);
}

absl::StatusOr<reference::Array> PackedDecode::ExpectedOfLastGroup() const {
  const VarlenArguments a = At(0);
  std::vector<Tensor> tensors = {
      {},
      Tensor::FromInts(DType::kI32, {2}, {0, 1}),
      Tensor::FromInts(DType::kI32, {2}, {0, shape_.lengths.back()})};
  GRAFT_ASSIGN_OR_RETURN(tensors[0], DownloadLastGroup(a.query));
  GRAFT_ASSIGN_OR_RETURN(tensors.emplace_back(), DownloadLastHead(a.past_key));
  GRAFT_ASSIGN_OR_RETURN(tensors.emplace_back(),
                         DownloadLastHead(a.past_value));
  using enum VarlenInput;
  VarlenAttention op{{kPastKey, kPastValue}, a.options};
  for (const auto& [input, tensor] : {std::pair(kKScale, a.k_scale),
                                      {kVScale, a.v_scale},
                                      {kRopeCos, a.rope_cos},
                                      {kRopeSin, a.rope_sin},
                                      {kQNormGain, a.q_norm_gain}}) {
    if (!tensor.present()) continue;
    op.inputs.push_back(input);
    GRAFT_ASSIGN_OR_RETURN(
        tensors.emplace_back(),
        harness_.Download(tensor.data, tensor.dtype, tensor.shape));
  }
  std::vector<reference::Array> arrays;
  std::vector<Type> types;
  for (const Tensor& tensor : tensors) {
    arrays.push_back(reference::Array::From(tensor));
    types.push_back(tensor.type());
  }
  GRAFT_ASSIGN_OR_RETURN(const std::vector<reference::Array> expected,
                         reference::AttendPacked(op, arrays, types));
  return expected[0];
}

}  // namespace graft::bench

// Decode attention on the caches that servers use, each beside a baseline.
#include <algorithm>
#include <numeric>
#include <random>

#include "graft/backends/reference/reference.h"
#include "graft/bench/dense_decode.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/attention.h"
#include "graft/runtime/devices.h"

namespace graft::bench {
namespace {

constexpr int64_t kHeads = 32;
constexpr int64_t kKvHeads = 8;
constexpr int64_t kWidth = 128;
// 8-bit caches use most of their range.
constexpr float kByteSpread = 32;

struct PackedShape {
  Extents lengths;
  int64_t page_size = 0;  // 0: continuous.
  DType cache_dtype = DType::kBF16;
  bool batch_invariant = false;
  bool appends = false;  // With rotary embedding and norm.
};

// One query for each request, through the direct call with its index checks.
class PackedDecode {
 public:
  PackedDecode(Harness& harness, Device& device, PackedShape shape)
      : harness_(harness), device_(device), shape_(std::move(shape)) {}

  absl::StatusOr<double> Time() {
    GRAFT_RETURN_IF_ERROR(Prepare());
    GRAFT_ASSIGN_OR_RETURN(const int64_t bytes,
                           VarlenWorkspaceBytes(device_, At(0)));
    GRAFT_ASSIGN_OR_RETURN(const Buffer workspace,
                           harness_.gpu().Allocate(bytes));
    CallContext context{harness_.stream(), workspace.get(), bytes};
    GRAFT_RETURN_IF_ERROR(harness_.gpu().Fill(
        base_.output.data, 0xff, base_.output.size() * 2, harness_.stream()));
    GRAFT_RETURN_IF_ERROR(GroupQueryAttentionVarlen(device_, At(0), context));
    GRAFT_RETURN_IF_ERROR(CheckLastRequest());
    context.index_errors = IndexErrors::kDeferred;
    return harness_.Time(caches_.turns(), [&](int64_t turn) {
      return GroupQueryAttentionVarlen(device_, At(turn), context);
    });
  }

  // After Time.
  absl::StatusOr<double> TimeRead() {
    return harness_.ReadLimit(caches_, caches_.bytes);
  }

 private:
  int64_t Batch() const { return std::ssize(shape_.lengths); }
  int64_t Longest() const {
    return *std::max_element(shape_.lengths.begin(), shape_.lengths.end());
  }
  bool Quantised() const { return SizeOf(shape_.cache_dtype) == 1; }

  absl::Status Put(TensorRef& target, const Tensor& tensor) {
    GRAFT_ASSIGN_OR_RETURN(buffers_.emplace_back(), harness_.Upload(tensor));
    target =
        TensorRef::Dense(buffers_.back().get(), tensor.dtype(), tensor.shape());
    return absl::OkStatus();
  }

  absl::Status PutRandom(TensorRef& target, DType dtype, const Extents& shape,
                         float spread = 1) {
    GRAFT_ASSIGN_OR_RETURN(buffers_.emplace_back(),
                           harness_.Random(dtype, Product(shape), spread));
    target = TensorRef::Dense(buffers_.back().get(), dtype, shape);
    return absl::OkStatus();
  }

  // Hands out the pool's pages in a shuffled order.
  absl::Status PutTable() {
    const int64_t size = shape_.page_size;
    const int64_t entries = CeilDiv(Longest(), size);
    Extents pool;
    for (const int64_t length : shape_.lengths)
      pool.resize(pool.size() + CeilDiv(length, size));
    std::iota(pool.begin(), pool.end(), 0);
    std::shuffle(pool.begin(), pool.end(), std::mt19937(pool.size()));
    cache_shape_ = {std::ssize(pool), size, kKvHeads, kWidth};
    Tensor table = Tensor::FromInts(DType::kI32, {Batch(), entries}, {-1});
    auto next = pool.begin();
    for (int64_t b = 0; b < Batch(); ++b) {
      for (int64_t entry = 0; entry * size < shape_.lengths[b]; ++entry)
        table.SetInt(b * entries + entry, *next++);
    }
    last_pages_.assign(next - CeilDiv(shape_.lengths.back(), size), next);
    return Put(base_.kvcache_start, table);
  }

  absl::Status Prepare() {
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
          PutRandom(*rows, DType::kBF16, {Batch(), kHeads, kWidth}));
    cache_shape_ = {Batch(), kKvHeads, Longest(), kWidth};
    if (shape_.page_size > 0) GRAFT_RETURN_IF_ERROR(PutTable());
    GRAFT_ASSIGN_OR_RETURN(
        caches_,
        harness_.RandomRotation(shape_.cache_dtype, 2 * Product(cache_shape_),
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
          PutRandom(*rows, DType::kBF16, {Batch(), kKvHeads, kWidth}));
    for (TensorRef* table : {&base_.rope_cos, &base_.rope_sin})
      GRAFT_RETURN_IF_ERROR(
          PutRandom(*table, DType::kF32, {Longest(), kWidth / 2}));
    for (TensorRef* gain : {&base_.q_norm_gain, &base_.k_norm_gain})
      GRAFT_RETURN_IF_ERROR(PutRandom(*gain, DType::kF32, {kWidth}));
    base_.options.qk_norm_eps = 1e-6;
    return absl::OkStatus();
  }

  VarlenArguments At(int64_t turn) const {
    VarlenArguments a = base_;
    a.past_key =
        TensorRef::Dense(caches_.At(turn), shape_.cache_dtype, cache_shape_);
    a.past_value = TensorRef::Dense(a.past_key.At(a.past_key.size()),
                                    shape_.cache_dtype, cache_shape_);
    if (shape_.appends)
      std::tie(a.out_present_key, a.out_present_value) =
          std::pair(a.past_key, a.past_value);
    return a;
  }

  // The last request's last KV head, as a continuous cache of one slot.
  absl::StatusOr<Tensor> DownloadLastHead(const TensorRef& cache) const {
    const int64_t keys = shape_.lengths.back();
    const Extents shape = {1, 1, keys, kWidth};
    if (shape_.page_size == 0)
      return harness_.Download(cache.At(cache.size() - cache.strides[1]),
                               cache.dtype, shape);
    Tensor head(cache.dtype, shape);
    for (int64_t first = 0; first < keys; first += shape_.page_size) {
      GRAFT_ASSIGN_OR_RETURN(
          const Tensor page,
          harness_.Download(cache.At(last_pages_[first / shape_.page_size] *
                                     cache.strides[0]),
                            cache.dtype, {cache.strides[0]}));
      for (int64_t i = 0; i < std::min(shape_.page_size, keys - first) * kWidth;
           ++i) {
        head.SetDouble(
            first * kWidth + i,
            page.GetDouble((i / kWidth * kKvHeads + kKvHeads - 1) * kWidth +
                           i % kWidth));
      }
    }
    return head;
  }

  absl::Status CheckLastRequest() const {
    const VarlenArguments a = At(0);
    const Extents group = {1, kHeads / kKvHeads, kWidth};
    const auto last_group = [&](const TensorRef& rows) {
      return harness_.Download(rows.At(rows.size() - Product(group)),
                               rows.dtype, group);
    };
    std::vector<Tensor> tensors = {
        {},
        Tensor::FromInts(DType::kI32, {2}, {0, 1}),
        Tensor::FromInts(DType::kI32, {2}, {0, shape_.lengths.back()})};
    GRAFT_ASSIGN_OR_RETURN(tensors[0], last_group(a.query));
    GRAFT_ASSIGN_OR_RETURN(tensors.emplace_back(),
                           DownloadLastHead(a.past_key));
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
    GRAFT_ASSIGN_OR_RETURN(const Tensor output, last_group(a.output));
    return CheckResult(output, expected[0]).status();
  }

  Harness& harness_;
  Device& device_;
  PackedShape shape_;
  Extents cache_shape_;
  Extents last_pages_;
  Rotation caches_;
  std::vector<Buffer> buffers_;
  VarlenArguments base_;
};

class Cases {
 public:
  Cases(Harness& harness, Device& device)
      : harness_(harness), device_(device) {}

  absl::StatusOr<std::vector<Comparison>> Measure() {
    const Extents uniform(8, 8192);
    const DecodeShape dense{8, kHeads, kKvHeads, kWidth, 8192};
    const DecodeShape one{1, kHeads, kKvHeads, kWidth, 1024};
    GRAFT_RETURN_IF_ERROR(Add("1 x 1,024 live keys in a capacity of 131,072",
                              Dense(one, 131072), "exact size",
                              Dense(one, one.keys)));
    const absl::StatusOr<double> contiguous = Dense(dense, dense.keys);
    const absl::StatusOr<double> packed = Packed({uniform});
    GRAFT_RETURN_IF_ERROR(
        Add("8 x 8,192, packed call", packed, "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, shuffled pages of 16",
                              Packed({uniform, 16}), "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, shuffled pages of 1",
                              Packed({uniform, 1}), "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(
        Add("8 x 8,192, pages of 16, rotary, norm and append",
            Packed({.lengths = uniform, .page_size = 16, .appends = true}),
            "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, fp8 cache",
                              Packed({uniform, 0, DType::kF8E4M3}),
                              "bf16, packed", packed));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, int8 cache",
                              Packed({uniform, 0, DType::kI8}), "bf16, packed",
                              packed));
    Extents ragged(63, 512);
    ragged.push_back(100000);
    PackedDecode mixed(harness_, device_, {ragged, 16});
    GRAFT_ASSIGN_OR_RETURN(const double time, mixed.Time());
    GRAFT_RETURN_IF_ERROR(Add("63 x 512 and 1 x 100,000, pages of 16", time,
                              "read", mixed.TimeRead()));
    for (const auto& [name, lengths] : {std::pair("1 x 1,024", Extents{1024}),
                                        {"1 x 32,768", {32768}},
                                        {"8 x 8,192", uniform},
                                        {"64 x 1,024", Extents(64, 1024)},
                                        {"63 x 512 and 1 x 100,000", ragged}}) {
      GRAFT_RETURN_IF_ERROR(Add(
          fmt::format("{}, batch-invariant", name),
          Packed(
              {.lengths = lengths, .page_size = 16, .batch_invariant = true}),
          "default", Packed({lengths, 16})));
    }
    return results_;
  }

 private:
  absl::StatusOr<double> Dense(const DecodeShape& shape, int64_t capacity) {
    GRAFT_ASSIGN_OR_RETURN(DenseDecode bench,
                           DenseDecode::Create(harness_, shape, capacity));
    return bench.TimeGraft();
  }

  absl::StatusOr<double> Packed(PackedShape shape) {
    return PackedDecode(harness_, device_, std::move(shape)).Time();
  }

  absl::Status Add(const std::string& name, const absl::StatusOr<double>& time,
                   const std::string& against,
                   const absl::StatusOr<double>& baseline) {
    GRAFT_RETURN_IF_ERROR(In(name, time.status()));
    GRAFT_RETURN_IF_ERROR(In(name, baseline.status()));
    results_.push_back({name, *time, against, *baseline});
    return absl::OkStatus();
  }

  Harness& harness_;
  Device& device_;
  std::vector<Comparison> results_;
};

}  // namespace

absl::StatusOr<std::vector<Comparison>> MeasureCacheCases(int gpu) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(fmt::format("cuda:{}", gpu)));
  return Cases(harness, *device).Measure();
}

}  // namespace graft::bench

#include "graft/backends/calls/varlen_call.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"

namespace graft::attention {
namespace {

using enum VarlenInput;

int AtMost32Bits(int64_t value) {
  return static_cast<int>(std::clamp<int64_t>(value, 0, INT32_MAX));
}

int64_t StagedKeyBytes(const Call& call) {
  return (call.total_queries * call.params.kv_heads * call.head_dim *
              SizeOf(call.dtype) +
          255) /
         256 * 256;
}

// [tokens, heads, width] or [tokens, heads * width].
Strided Packed(const TensorRef& tensor, int64_t width) {
  if (!tensor.present()) return {};
  const int64_t channel = tensor.strides.back();
  return {tensor.data, 0,
          tensor.rank() == 3 ? tensor.strides[1] : width * channel,
          tensor.strides[0], channel};
}

class CallMaker {
 public:
  CallMaker(const VarlenAttention& op, std::span<const TensorRef> operands,
            const VarlenOutputs& outputs, const VarlenSizes& sizes)
      : op_(op), operands_(operands), outputs_(outputs), sizes_(sizes) {}

  absl::StatusOr<VarlenCall> Make() {
    for (const Dim& size :
         {sizes_.tokens * sizes_.heads, sizes_.requests, sizes_.capacity}) {
      if (size.offset() > INT32_MAX)
        return OutOfRange("a size of {} is above the limit of {}",
                          size.offset(), INT32_MAX);
    }
    DescribeRequests();
    DescribeScores();
    DescribePreparation();
    GRAFT_RETURN_IF_ERROR(DescribeCache());
    Call& call = result_.call;
    call.max_queries = std::min(limits_.max_queries, limits_.tokens);
    call.max_keys = std::min({p_.keys, limits_.max_keys, limits_.mask_keys});
    return std::move(result_);
  }

 private:
  TensorRef Get(VarlenInput input) const {
    const TensorRef* found = op_.Find(input, operands_);
    return found == nullptr ? TensorRef{} : *found;
  }

  void DescribeRequests() {
    Call& call = result_.call;
    call.dtype = operands_[0].dtype;
    call.cache_dtype = sizes_.cache_dtype;
    call.head_dim = AtMost32Bits(sizes_.head_dim);
    call.value_dim = AtMost32Bits(sizes_.value_dim);
    call.total_queries = limits_.tokens = AtMost32Bits(sizes_.tokens.offset());
    call.batch_invariant = op_.options.batch_invariant;
    p_.query = Packed(operands_[0], sizes_.head_dim);
    p_.output = Packed(outputs_.output, sizes_.value_dim);
    if (const TensorRef& sums = outputs_.log_sum_exp; sums.present())
      p_.log_sum_exp = {sums.data, 0, sums.strides[1], sums.strides[0]};
    p_.batch = AtMost32Bits(sizes_.requests.offset());
    p_.kv_heads = AtMost32Bits(sizes_.kv_heads);
    p_.head_step = p_.group = AtMost32Bits(sizes_.heads / sizes_.kv_heads);
    p_.group_step = 1;
    p_.keys = AtMost32Bits(sizes_.capacity.offset());
    p_.query_starts = ToIndices(operands_[1]);
    p_.key_starts = ToIndices(operands_[2]);
    limits_.has_past = sizes_.has_past;
    limits_.max_queries =
        AtMost32Bits(op_.options.max_seqlen_q.value_or(INT32_MAX));
    limits_.max_keys =
        AtMost32Bits(op_.options.max_seqlen_k.value_or(INT32_MAX));
  }

  void DescribeScores() {
    const VarlenOptions& options = op_.options;
    p_.scale = static_cast<float>(options.q_scale.value_or(
        1 / std::sqrt(static_cast<double>(sizes_.head_dim))));
    p_.softcap = static_cast<float>(std::max(options.softcap, 0.0));
    p_.mask_fill = -std::numeric_limits<float>::infinity();
    p_.window = AtMost32Bits(options.sliding_window);
    p_.causal = options.is_causal;
    p_.zero_sink = options.smooth_softmax;
    p_.kept_prefix = ToIndices(Get(kKeptPrefix));
    p_.sinks = ToTable(Get(kHeadSink));
    limits_.mask_keys = INT32_MAX;
    const TensorRef mask = Get(kAttnMask);
    if (!mask.present()) return;
    (mask.dtype == DType::kBool ? p_.mask : p_.bias) = {
        mask.data, 0, mask.shape[0] == 1 ? 0 : mask.strides[0], mask.strides[1],
        mask.strides[2]};
    if (mask.dtype != DType::kBool) result_.call.bias_dtype = mask.dtype;
    limits_.mask_keys = AtMost32Bits(mask.shape[2]);
  }

  void DescribePreparation() {
    p_.preparation = {
        .new_key = Packed(Get(kKey), sizes_.head_dim),
        .new_value = Packed(Get(kValue), sizes_.value_dim),
        .cos = ToTable(Get(kRopeCos)),
        .sin = ToTable(Get(kRopeSin)),
        .query_gain = ToTable(Get(kQNormGain)),
        .key_gain = ToTable(Get(kKNormGain)),
        .positions = ToIndices(Get(kPositionIds)),
        .position_offset = ToIndices(Get(kKvPositionOffset)),
        .interleaved = op_.options.rotary_mode == RotaryMode::kInterleaved,
        .norm_epsilon =
            static_cast<float>(op_.options.qk_norm_eps.value_or(0))};
    if (const TensorRef cos = Get(kRopeCos); cos.present()) {
      limits_.positions = AtMost32Bits(cos.shape[0]);
      p_.preparation.rotary_pairs = AtMost32Bits(cos.shape[1]);
    }
  }

  absl::StatusOr<Strided> Cache(std::string_view name, const TensorRef& past,
                                const TensorRef& present) {
    if (sizes_.appends) {
      GRAFT_RETURN_IF_ERROR(CheckOutput(name, present, past.type()));
      if (present.data != past.data) {
        result_.copies.push_back({past, present});
      } else if (present.strides != past.strides) {
        return InvalidArgument(
            "{} starts where the past does, but has other strides", name);
      }
    }
    Strided cache = ToStrided(sizes_.appends ? present : past);
    if (sizes_.page_size > 0) std::swap(cache.head, cache.token);
    // A width of 1 has no stride to speak of.
    if (past.shape[3] == 1) cache.channel = 1;
    return cache;
  }

  absl::Status DescribeCache() {
    if ((!sizes_.appends || !sizes_.has_past) &&
        (outputs_.present_key.present() || outputs_.present_value.present())) {
      return InvalidArgument(
          "out_present_key and out_present_value need {}",
          sizes_.appends
              ? "past_key and past_value, which give the cache's layout"
              : "key and value: without them the call only reads");
    }
    if (!sizes_.has_past) {
      // A request's keys start at its first token, as if that were a cache row.
      p_.slots = p_.query_starts;
      result_.call.cache_rows = result_.call.total_queries;
      result_.staging_bytes = StagedKeyBytes(result_.call) +
                              result_.call.total_queries * sizes_.kv_heads *
                                  sizes_.value_dim * SizeOf(sizes_.cache_dtype);
      result_.StageAt(nullptr);
      return absl::OkStatus();
    }
    const TensorRef past = Get(kPastKey);
    GRAFT_ASSIGN_OR_RETURN(
        p_.key, Cache("out_present_key", past, outputs_.present_key));
    GRAFT_ASSIGN_OR_RETURN(p_.value, Cache("out_present_value", Get(kPastValue),
                                           outputs_.present_value));
    p_.key_scale = ToTable(Get(kKScale));
    p_.value_scale = ToTable(Get(kVScale));
    p_.slots = ToIndices(Get(kSlotIds));
    limits_.checks_slots = Get(kSlotIds).present();
    limits_.cache_rows = AtMost32Bits(past.shape[0]);
    result_.call.cache_rows = limits_.cache_rows;
    if (sizes_.page_size > 0) {
      const TensorRef table = Get(kKvcacheStart);
      p_.page_size = AtMost32Bits(sizes_.page_size);
      p_.pages = {table.data, static_cast<int>(table.strides[1]),
                  table.dtype == DType::kI64};
      p_.pages_row = table.strides[0];
      limits_.pages_per_request = AtMost32Bits(table.shape[1]);
    } else if (!limits_.checks_slots && p_.batch > past.shape[0]) {
      return InvalidArgument("{} requests do not fit the {} slots of past_key",
                             p_.batch, past.shape[0]);
    }
    return absl::OkStatus();
  }

  const VarlenAttention& op_;
  std::span<const TensorRef> operands_;
  const VarlenOutputs& outputs_;
  const VarlenSizes& sizes_;
  VarlenCall result_;
  Params& p_ = result_.call.params;
  Limits& limits_ = result_.limits;
};

}  // namespace

void VarlenCall::StageAt(void* memory) {
  if (limits.has_past) return;
  Params& p = call.params;
  const auto packed = [&](void* data, Int64 width) {
    return Strided{data, p.kv_heads * width, width, p.kv_heads * width, 1};
  };
  p.key = packed(memory, call.head_dim);
  p.value = packed(memory == nullptr
                       ? nullptr
                       : static_cast<std::byte*>(memory) + StagedKeyBytes(call),
                   call.value_dim);
}

absl::StatusOr<VarlenCall> MakeVarlenCall(const VarlenAttention& op,
                                          std::span<const TensorRef> operands,
                                          const VarlenOutputs& outputs) {
  std::vector<Type> types;
  types.reserve(operands.size());
  for (const TensorRef& operand : operands) types.push_back(operand.type());
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Type> results, op.Infer(types));
  GRAFT_ASSIGN_OR_RETURN(const VarlenSizes sizes, op.Measure(types));
  GRAFT_RETURN_IF_ERROR(CheckOutput("output", outputs.output, results[0]));
  if (outputs.log_sum_exp.present()) {
    GRAFT_RETURN_IF_ERROR(
        CheckOutput("log_sum_exp", outputs.log_sum_exp,
                    {DType::kF32, {sizes.tokens, sizes.heads}}));
  }
  return CallMaker(op, operands, outputs, sizes).Make();
}

absl::StatusOr<VarlenCall> MakeInstructionCall(
    const VarlenAttention& op, std::span<const TensorRef> operands,
    const TensorRef& output) {
  VarlenOutputs outputs{output};
  if (op.Find(kKey, operands) != nullptr &&
      op.Find(kPastKey, operands) != nullptr) {
    outputs.present_key = *op.Find(kPastKey, operands);
    outputs.present_value = *op.Find(kPastValue, operands);
  }
  GRAFT_ASSIGN_OR_RETURN(VarlenCall packed,
                         MakeVarlenCall(op, operands, outputs));
  packed.limits.all_tokens_live = true;
  if (packed.call.params.batch == 0 && packed.limits.tokens > 0)
    return InvalidArgument("there are {} tokens, but no requests",
                           packed.limits.tokens);
  return packed;
}

absl::Status Explain(const Fault& fault) {
  // In the order of Rule; {0} is the index, {1} the extent and {2} the place.
  constexpr std::array kTexts = {
      "key_length {0} is outside 0..{1}",
      "cu_seqlens_q[{2}] is {0}; it must start at 0 and never fall",
      "cu_seqlens_q[{2}] is {0}, but query has {1} tokens",
      "request {2} has {0} queries, above max_seqlen_q {1}",
      "cu_seqlens_k[{2}] is {0}; it must start at 0 and never fall",
      "cu_seqlens_k gives request {2} {0} keys, above the cache's capacity of "
      "{1}",
      "request {2} has {0} keys, above max_seqlen_k {1}",
      "request {2} has {0} keys, but attn_mask covers {1}",
      "cu_seqlens_k gives request {2} {0} keys, fewer than its {1} new ones",
      "cu_seqlens_k gives request {2} {0} keys, but without a past it has only "
      "its {1} new ones",
      "kept_prefix is {0} for request {2}; it must not be negative",
      "kv_position_offset is {0} for request {2}; it must be from 0 to 2^62",
      "token {2} is at position {0}, outside the {1} rows of rope_cos",
      "slot_ids[{2}] is {0}, outside the cache's {1} slots",
      "slot_ids names slot {0} twice",
      "kvcache_start names block {0} for request {2}, but there are {1} blocks",
      "kvcache_start[{2}][{0}] is -1, but the request has {1} keys",
      "kvcache_start names block {0} twice for request {2}",
      "kvcache_start has two requests append to block {0}",
  };
  static_assert(kTexts.size() == kPageShared + 1);
  if (fault.what < 0 || fault.what > kPageShared)
    return InvalidArgument("the workspace holds no status of a call");
  return absl::InvalidArgumentError(
      fmt::format(fmt::runtime(kTexts[fault.what]), fault.index, fault.extent,
                  fault.where));
}

}  // namespace graft::attention

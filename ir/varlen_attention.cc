#include "graft/ir/varlen_attention.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

using enum VarlenInput;

bool IsReal(DType dtype) { return dtype == DType::kF32 || IsHalf(dtype); }
bool IsPositive(const Dim& dim) {
  return dim.is_constant() && Range{1, INT32_MAX}.Contains(dim.offset());
}

// The first error sticks.
class Checker {
 public:
  Checker(const VarlenAttention& op, OperandTypes operands)
      : op_(op), options_(op.options), operands_(operands) {}

  absl::StatusOr<VarlenSizes> Run() {
    for (const auto check :
         {&Checker::CheckPresence, &Checker::CheckOptions,
          &Checker::CheckRequests, &Checker::CheckNewKeys, &Checker::CheckCache,
          &Checker::CheckRotary, &Checker::CheckSides}) {
      (this->*check)();
      GRAFT_RETURN_IF_ERROR(status_);
    }
    return sizes_;
  }

 private:
  const Type* Find(VarlenInput input) const {
    return op_.Find(input, operands_);
  }
  bool Has(VarlenInput input) const { return Find(input) != nullptr; }

  template <class... Args>
  bool Require(bool holds, fmt::format_string<Args...> text, Args&&... args) {
    if (!holds)
      status_.Update(InvalidArgument(text, std::forward<Args>(args)...));
    return status_.ok();
  }

  void Expect(VarlenInput input, bool (*accepts)(DType),
              const std::vector<Shape>& shapes) {
    const Type* type = Find(input);
    if (type == nullptr ||
        (accepts(type->dtype) &&
         std::count(shapes.begin(), shapes.end(), type->shape) > 0))
      return;
    Require(false, "{} is {}, not {} of shape {}", Name(input),
            type->ToString(),
            accepts == IsIndex ? "i32 or i64" : "f32, f16 or bf16",
            Join(shapes, " or ",
                 [](const Shape& shape) { return ToString(shape); }));
  }

  void CheckPresence() {
    if (!Require(operands_.size() == 3 + op_.inputs.size(),
                 "takes {} operands, not {}", 3 + op_.inputs.size(),
                 operands_.size()))
      return;
    for (size_t i = 0; i < op_.inputs.size(); ++i)
      Require(Find(op_.inputs[i]) == &operands_[3 + i], "{} is given twice",
              Name(op_.inputs[i]));
    for (const auto& [a, b] : {std::pair(kKey, kValue),
                               {kPastKey, kPastValue},
                               {kRopeCos, kRopeSin},
                               {kKScale, kVScale}}) {
      Require(Has(a) == Has(b), "{} and {} go together", Name(a), Name(b));
    }
    for (const auto& [input, needed] : {std::pair(kPositionIds, kRopeCos),
                                        {kQNormGain, kRopeCos},
                                        {kKNormGain, kRopeCos},
                                        {kKvcacheStart, kPastKey},
                                        {kSlotIds, kPastKey},
                                        {kKNormGain, kKey}}) {
      Require(!Has(input) || Has(needed), "{} needs {}", Name(input),
              Name(needed));
    }
    Require(Has(kKey) || Has(kPastKey),
            "needs key and value, or past_key and past_value");
    sizes_.appends = Has(kKey);
    sizes_.has_past = Has(kPastKey);
  }

  void CheckOptions() {
    Require(std::isfinite(static_cast<float>(options_.q_scale.value_or(0))),
            "q_scale {} is not finite", options_.q_scale.value_or(0));
    Require(std::isfinite(static_cast<float>(options_.softcap)),
            "softcap {} is not finite", options_.softcap);
    Require(options_.qk_norm_eps || (!Has(kQNormGain) && !Has(kKNormGain)),
            "q_norm_gain and k_norm_gain need qk_norm_eps");
    Require(options_.qk_norm_eps.value_or(0) >= 0,
            "qk_norm_eps {} is not zero or more",
            options_.qk_norm_eps.value_or(0));
    for (const auto& [name, bound] :
         {std::pair("max_seqlen_q", options_.max_seqlen_q),
          {"max_seqlen_k", options_.max_seqlen_k}}) {
      Require(bound.value_or(0) >= 0, "{} {} is negative", name,
              bound.value_or(0));
    }
  }

  // The heads and width of [tokens, heads, d] or [tokens, heads * d].
  std::pair<int64_t, int64_t> Split(std::string_view name, const Type& type,
                                    std::string_view option,
                                    std::optional<int64_t> heads) {
    const Shape& shape = type.shape;
    if (type.rank() == 3 && IsPositive(shape[1]) && IsPositive(shape[2])) {
      Require(!heads || shape[1] == *heads, "{} is {}, but {} is {}", name,
              type.ToString(), option, heads.value_or(0));
      return {shape[1].offset(), shape[2].offset()};
    }
    if (type.rank() == 2 && IsPositive(shape[1]) && heads && *heads > 0 &&
        shape[1].offset() % *heads == 0) {
      return {*heads, shape[1].offset() / *heads};
    }
    Require(false,
            "{} is {}, not [tokens,heads,d], nor [tokens,heads*d] with {}; "
            "heads and d are positive constants",
            name, type.ToString(), option);
    return {1, 1};
  }

  void CheckRequests() {
    const Type& query = operands_[0];
    const Type& starts = operands_[1];
    std::tie(sizes_.heads, sizes_.head_dim) =
        Split("query", query, "num_heads", options_.num_heads);
    Require(IsReal(query.dtype), "query is {}, not f32, f16 or bf16",
            Name(query.dtype));
    if (!Require(IsIndex(starts.dtype) && IsIndex(operands_[2].dtype) &&
                     starts.rank() == 1 && starts.shape[0] != 0 &&
                     starts.shape == operands_[2].shape,
                 "cu_seqlens_q {} and cu_seqlens_k {} are not i32 or i64 of "
                 "one shape [requests + 1]",
                 starts.ToString(), operands_[2].ToString())) {
      return;
    }
    sizes_.requests = starts.shape[0] - 1;
    sizes_.capacity = sizes_.tokens = query.shape[0];
    sizes_.cache_dtype = query.dtype;
  }

  void CheckNewKeys() {
    if (!sizes_.appends) return;
    const Type& key = *Find(kKey);
    const Type& value = *Find(kValue);
    const auto [key_heads, key_dim] =
        Split("key", key, "kv_num_heads", options_.kv_num_heads);
    std::tie(sizes_.kv_heads, sizes_.value_dim) =
        Split("value", value, "kv_num_heads", options_.kv_num_heads);
    Require(status_.ok() && key_heads == sizes_.kv_heads &&
                key_dim == sizes_.head_dim && key.dtype == operands_[0].dtype &&
                value.dtype == key.dtype && key.shape[0] == sizes_.tokens &&
                value.shape[0] == sizes_.tokens,
            "key {} and value {} do not fit query {}", key.ToString(),
            value.ToString(), operands_[0].ToString());
  }

  void CheckPast(const Type& key, const Type& value) {
    const Type* table = Find(kKvcacheStart);
    const bool paged = table != nullptr && table->rank() == 2;
    const int head_axis = paged ? 2 : 1;
    const bool fits =
        key.rank() == 4 && value.rank() == 4 &&
        IsPositive(key.shape[head_axis]) && IsPositive(value.shape[3]) &&
        (!paged || IsPositive(key.shape[1])) &&
        key.shape[3] == sizes_.head_dim &&
        key == Type{value.dtype,
                    {value.shape[0], value.shape[1], value.shape[2],
                     key.shape[3]}} &&
        key.shape[head_axis] == (sizes_.appends
                                     ? Dim(sizes_.kv_heads)
                                     : options_.kv_num_heads.value_or(
                                           key.shape[head_axis].offset())) &&
        (!sizes_.appends || value.shape[3] == sizes_.value_dim);
    if (!Require(fits,
                 "past_key {} and past_value {} are not a {} for these "
                 "queries, keys and values",
                 key.ToString(), value.ToString(),
                 paged ? "paged cache [blocks,block size,kv_heads,d]"
                       : "continuous cache [slots,kv_heads,capacity,d]")) {
      return;
    }
    sizes_.kv_heads = key.shape[head_axis].offset();
    sizes_.value_dim = value.shape[3].offset();
    sizes_.cache_dtype = key.dtype;
    sizes_.page_size = paged ? key.shape[1].offset() : 0;
    sizes_.capacity = paged ? table->shape[1] * key.shape[1] : key.shape[2];
    if (paged)
      Expect(kKvcacheStart, IsIndex, {{sizes_.requests, table->shape[1]}});
  }

  void CheckCache() {
    if (sizes_.has_past) CheckPast(*Find(kPastKey), *Find(kPastValue));
    if (!status_.ok()) return;
    Require(sizes_.heads % sizes_.kv_heads == 0,
            "{} KV heads do not divide {} query heads", sizes_.kv_heads,
            sizes_.heads);
    const bool quantised = sizes_.cache_dtype == DType::kI8 ||
                           sizes_.cache_dtype == DType::kF8E4M3;
    Require(quantised || sizes_.cache_dtype == operands_[0].dtype,
            "the cache is {}, not i8, f8e4m3 or the query's {}",
            Name(sizes_.cache_dtype), Name(operands_[0].dtype));
    Require(quantised == Has(kKScale),
            "k_scale and v_scale go with a cache of i8 or f8e4m3, and this one "
            "is {}",
            Name(sizes_.cache_dtype));
    Require(!Has(kSlotIds) || sizes_.page_size == 0,
            "slot_ids is for a continuous cache");
    Require(!Has(kKvPositionOffset) || sizes_.page_size > 0,
            "kv_position_offset is for a paged cache");
    Expect(kKScale, IsReal,
           {{}, {1}, {sizes_.kv_heads}, {sizes_.kv_heads, sizes_.head_dim}});
    Expect(kVScale, IsReal,
           {{}, {1}, {sizes_.kv_heads}, {sizes_.kv_heads, sizes_.value_dim}});
    Expect(kSlotIds, IsIndex, {{sizes_.requests}});
    Expect(kKvPositionOffset, IsIndex, {{sizes_.requests}});
  }

  void CheckRotary() {
    const Type* cos = Find(kRopeCos);
    if (cos == nullptr) return;
    Require(cos->rank() == 2 && IsPositive(cos->shape[1]) &&
                2 * cos->shape[1].offset() <= sizes_.head_dim,
            "rope_cos is {}, not [positions,r/2] with r from 2 to {}",
            cos->ToString(), sizes_.head_dim);
    for (const VarlenInput table : {kRopeCos, kRopeSin})
      Expect(table, IsReal, {cos->shape});
    for (const VarlenInput gain : {kQNormGain, kKNormGain})
      Expect(gain, IsReal, {{sizes_.head_dim}});
    Expect(kPositionIds, IsIndex, {{sizes_.tokens}});
  }

  void CheckSides() {
    Expect(kHeadSink, IsReal, {{sizes_.heads}});
    Expect(kKeptPrefix, IsIndex, {{}, {sizes_.requests}});
    if (const Type* mask = Find(kAttnMask)) {
      Require((mask->dtype == DType::kBool || IsReal(mask->dtype)) &&
                  mask->rank() == 3 &&
                  (mask->shape[0] == 1 || mask->shape[0] == sizes_.heads) &&
                  mask->shape[1] == sizes_.tokens,
              "attn_mask is {}, not bool, f32, f16 or bf16 of shape [{} or "
              "1,{},keys]",
              mask->ToString(), sizes_.heads, sizes_.tokens.ToString());
    }
  }

  const VarlenAttention& op_;
  const VarlenOptions& options_;
  OperandTypes operands_;
  VarlenSizes sizes_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<VarlenSizes> VarlenAttention::Measure(
    OperandTypes operands) const {
  return Checker(*this, operands).Run();
}

absl::StatusOr<std::vector<Type>> VarlenAttention::Infer(
    OperandTypes operands) const {
  GRAFT_ASSIGN_OR_RETURN(const VarlenSizes sizes, Measure(operands));
  const Type& query = operands[0];
  std::vector<Type> types = {
      {query.dtype, query.rank() == 2
                        ? Shape{sizes.tokens, sizes.heads * sizes.value_dim}
                        : Shape{sizes.tokens, sizes.heads, sizes.value_dim}}};
  if (sizes.appends && sizes.has_past)
    types.insert(types.end(),
                 {*Find(kPastKey, operands), *Find(kPastValue, operands)});
  return types;
}

}  // namespace graft

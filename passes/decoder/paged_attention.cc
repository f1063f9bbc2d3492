#include "graft/passes/decoder/paged_attention.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/passes/decoder/binding.h"

namespace graft {

Value PagedAttention::Indices(const std::string& name, const Shape& shape) {
  Value& input = indices_[name];
  if (!input.valid()) input = b_.Input(name, {DType::kI32, shape});
  return input;
}

size_t PagedAttention::GroupOf(int64_t window) {
  std::vector<int64_t>& windows = packed_.windows;
  const size_t group = std::ranges::find(windows, window) - windows.begin();
  if (group == windows.size()) windows.push_back(window);
  return group;
}

Value PagedAttention::NewPool(Value entries, size_t group) {
  const Type& type = b_.type(entries);
  const Pool& pool = packed_.pools.emplace_back(
      Pool{fmt::format("pool.{}", packed_.pools.size()),
           {options_.fp8_cache ? DType::kF8E4M3 : type.dtype,
            {Dim::Symbol(PagesSymbol(group)), options_.page_tokens,
             type.shape[1], type.shape[2]}},
           group});
  return b_.Input(pool.name, pool.type);
}

Value PagedAttention::Written(Value pool, Value entries, size_t group) {
  const Type type = b_.type(pool);
  const Dim tokens = Dim::Symbol(kNewSymbol);
  const Shape shape = {tokens, type.shape[2] * type.shape[3]};
  const Value rows =
      b_.ReshapeTo(Indices(OfGroup(kCacheRows, group), {tokens}), {tokens, 1});
  return b_.ReshapeTo(
      b_.Add(Scatter{0},
             {b_.ReshapeTo(pool, {type.shape[0] * type.shape[1], shape[1]}),
              b_.Add(Broadcast{shape}, {rows}),
              b_.ReshapeTo(b_.CastTo(entries, type.dtype), shape)}),
      type.shape);
}

Value PagedAttention::Attend(const Attention& op, const Site& site) {
  if (!b_.status().ok()) return {};
  using enum VarlenInput;
  const bool counts_keys = site.bias.valid() || op.kept_prefix > 0;
  const size_t group =
      GroupOf(counts_keys || op.window >= options_.capacity ? 0 : op.window);
  const Dim requests = Dim::Symbol(kRequestsSymbol);
  VarlenAttention paged{.options = {.q_scale = op.scale,
                                    .softcap = op.softcap,
                                    .sliding_window = op.window,
                                    .max_seqlen_q = options_.tokens_apart
                                                        ? 1
                                                        : options_.most_queries,
                                    .batch_invariant = options_.tokens_apart}};
  std::vector<Value> operands = {
      site.query, Indices(kQueryStarts, {requests + 1}),
      Indices(OfGroup(kKeyStarts, group), {requests + 1})};
  const auto give = [&](VarlenInput input, Value value) {
    paged.inputs.push_back(input);
    operands.push_back(value);
  };
  const auto [entry, is_new] =
      filled_.try_emplace({site.key, site.value, group});
  std::array<Value, 2>& pools = entry->second;
  if (is_new) pools = {NewPool(site.key, group), NewPool(site.value, group)};
  if (is_new && options_.tokens_apart) {
    pools = {Written(pools[0], site.key, group),
             Written(pools[1], site.value, group)};
  } else if (is_new) {
    give(kKey, site.key);
    give(kValue, site.value);
  }
  give(kPastKey, pools[0]);
  give(kPastValue, pools[1]);
  give(kKvcacheStart, Indices(OfGroup(kPageTable, group),
                              {requests, Dim::Symbol(kWidthSymbol)}));
  if (site.bias.valid()) {
    Shape shape = b_.type(site.bias).shape;
    shape[1] = Dim::Symbol(kNewSymbol);
    give(kAttnMask, b_.Add(Broadcast{shape}, {site.bias}));
  }
  if (site.sinks.valid()) give(kHeadSink, site.sinks);
  if (op.kept_prefix > 0)
    give(kKeptPrefix,
         b_.Scalar(DType::kI64, static_cast<double>(op.kept_prefix)));
  if (options_.fp8_cache) {
    give(kKScale, b_.Scalar(DType::kF32, 1));
    give(kVScale, b_.Scalar(DType::kF32, 1));
  }
  const std::vector<Value> results = b_.AddNode({paged, operands});
  if (!b_.status().ok()) return {};
  if (results.size() > 1) pools = {results[1], results[2]};
  for (int i = 0; is_new && i < 2; ++i)
    results_.emplace_back(packed_.pools.end()[i - 2].name, pools[i]);
  return results[0];
}

}  // namespace graft
